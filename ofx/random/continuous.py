"""Samplers of real and complex numbers."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import Shape
from ofx.core.tracing.array import Array, ArrayLike
from ofx.core.tracing.basics import convert
from ofx.lax.operands import cast
from ofx.lax.out_sharding import with_out_sharding
from ofx.lax.primitives.bits import bitcast
from ofx.random.arguments import as_shape, float_dtype, is_fine, optional_shape, result_shape
from ofx.random.keys import bits, one_key, split
from ofx.transforms.jit.deferred import deferred_jit


@with_out_sharding
def uniform(
    key: ArrayLike, shape: Any = (), dtype: Any = None, minval: ArrayLike = 0.0, maxval: ArrayLike = 1.0
) -> Array:
    """Floats spread evenly from `minval` up to, but not including, `maxval`.

    The two bounds may be arrays that broadcast to `shape`.

    >>> ofx.random.uniform(ofx.random.key(0), (3,), minval=-1, maxval=1).round(2)
    Array([ 0.9 ,  0.96, -0.34], dtype=float32)
    """
    return _uniform(key, minval, maxval, as_shape(shape), float_dtype("uniform", dtype))


@deferred_jit(static_argnums=(3, 4))
def _uniform(key: Array, minval: Array, maxval: Array, shape: Shape, dtype: DType) -> Array:
    result_shape("uniform", shape, minval.shape, maxval.shape)
    low, high = convert(minval, dtype), convert(maxval, dtype)
    # Random bits under the exponent of 1.0 make a float between 1 and 2.
    digits, unsigned = ml_dtypes.finfo(dtype).nmant, np.dtype(f"u{dtype.itemsize}")
    drawn = bits(one_key(key, "uniform"), shape, dtypes.uint8 if digits < 8 else unsigned)
    mantissa = convert(drawn >> (8 * drawn.itemsize - digits), unsigned)
    fraction = bitcast(mantissa | cast(np.ones((), dtype).view(unsigned), unsigned), dtype) - 1
    return lax.max(low, fraction * (high - low) + low)


@with_out_sharding
def normal(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Array:
    """Normally distributed numbers with mean 0 and variance 1.

    >>> ofx.random.normal(ofx.random.key(0), (3,)).round(2)
    Array([ 1.62,  2.03, -0.43], dtype=float32)
    """
    return _normal(key, as_shape(shape), float_dtype("normal", dtype, "fc"))


@deferred_jit(static_argnums=(1, 2))
def _normal(key: Array, shape: Shape, dtype: DType) -> Array:
    key = one_key(key, "normal")
    if dtype in dtypes.COMPLEX:
        return lax.complex(*[normal(part, shape, dtypes.real_part(dtype)) / math.sqrt(2) for part in split(key)])
    above_minus_one = float(ml_dtypes.finfo(dtype).epsneg) - 1
    return math.sqrt(2) * lax.erf_inv(uniform(key, shape, dtype, above_minus_one, 1.0))


@with_out_sharding
def truncated_normal(key: ArrayLike, lower: ArrayLike, upper: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """Standard normal numbers, given that they lie strictly between `lower` and `upper`."""
    return _truncated_normal(key, lower, upper, optional_shape(shape), float_dtype("truncated_normal", dtype))


@deferred_jit(static_argnums=(3, 4))
def _truncated_normal(key: Array, lower: Array, upper: Array, shape: Shape | None, dtype: DType) -> Array:
    shape = result_shape("truncated_normal", shape, lower.shape, upper.shape)
    bounds = convert(lower, dtype), convert(upper, dtype)
    within = uniform(one_key(key, "truncated_normal"), shape, dtype, *[lax.erf(x / math.sqrt(2)) for x in bounds])
    low, high = (lax.nextafter(lax.stop_gradient(x), inward) for x, inward in zip(bounds, (math.inf, -math.inf)))
    return lax.min(lax.max(math.sqrt(2) * lax.erf_inv(within), low), high)


@with_out_sharding
def exponential(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Array:
    """Exponentially distributed floats with mean 1."""
    return _exponential(key, as_shape(shape), float_dtype("exponential", dtype))


@deferred_jit(static_argnums=(1, 2))
def _exponential(key: Array, shape: Shape, dtype: DType) -> Array:
    return -lax.log1p(-uniform(one_key(key, "exponential"), shape, dtype))


@with_out_sharding
def gumbel(key: ArrayLike, shape: Any = (), dtype: Any = None, mode: str | None = None) -> Array:
    """Floats from the standard Gumbel distribution. `mode="high"` reaches further into the tail, at twice the cost."""
    return _gumbel(key, as_shape(shape), float_dtype("gumbel", dtype), is_fine(mode))


@deferred_jit(static_argnums=(1, 2, 3))
def _gumbel(key: Array, shape: Shape, dtype: DType, fine: bool) -> Array:
    key, limits = one_key(key, "gumbel"), ml_dtypes.finfo(dtype)
    if not fine:
        return -lax.log(-lax.log(uniform(key, shape, dtype, float(limits.tiny), 1.0)))
    coarse, detail = uniform(key, (2, *shape), dtype)
    refined = coarse + float(limits.eps) * detail + float(limits.tiny)
    return -lax.log(-lax.log1p(-lax.select(coarse < 0.5, refined, coarse)))
