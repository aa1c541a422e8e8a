"""Samplers of real and complex numbers."""

import math
from typing import Any

import ml_dtypes
import numpy as np

import ofx.numpy as jnp
from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import Shape
from ofx.core.tracing.array import Array, ArrayLike
from ofx.core.tracing.basics import convert
from ofx.lax.operands import cast
from ofx.lax.out_sharding import with_out_sharding
from ofx.lax.primitives.bits import bitcast
from ofx.lax.special.normal import log_ndtr_p, lower_quantile
from ofx.random.arguments import as_shape, checked_mode, float_dtype, optional_shape, result_shape, working_dtype
from ofx.random.keys import bits, one_key, split
from ofx.transforms.jit.deferred import deferred_jit

# An interval that begins this far from zero is sampled by the logarithms of its probabilities.
_TAIL = 2.0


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
    # The width may overflow where neither bound does, and rounding may reach the upper one.
    unit = lax.select(lax.is_finite(high - low), 1, lax.full_like(low, 2, shape=()))
    scaled = (fraction(one_key(key, "uniform"), shape, dtype) * (high / unit - low / unit) + low / unit) * unit
    return lax.max(low, lax.select(scaled >= high, lax.nextafter(high, -math.inf), scaled))


def fraction(key: Array, shape: Shape, dtype: DType) -> Array:
    """`uniform` from zero to one."""
    digits = ml_dtypes.finfo(dtype).nmant
    drawn = bits(key, shape, dtypes.uint8 if digits < 8 else np.dtype(f"u{dtype.itemsize}"))
    return _from_mantissa(drawn >> (8 * drawn.itemsize - digits), dtype)


def _from_mantissa(mantissa: Array, dtype: DType) -> Array:
    """Random bits under the exponent of 1.0 make a float between 1 and 2."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    return bitcast(convert(mantissa, unsigned) | cast(np.ones((), dtype).view(unsigned), unsigned), dtype) - 1


def fine_uniform(key: Array, shape: Shape, dtype: DType, low: Any = None, high: Any = 1.0) -> Array:
    """Uniform numbers to make samples of `dtype` from, in float32 at least.

    The 128 fractions of bfloat16 would cut off every tail. These begin with the same digits, and go on.
    """
    if dtype.itemsize >= 4:
        share = fraction(key, shape, dtype)
    else:
        word, used = bits(key, shape, dtypes.uint32), 8 if ml_dtypes.finfo(dtype).nmant < 8 else 16
        share = _from_mantissa((word << 32 - used | word >> used) >> 9, dtypes.float32)
    return share if low is None else lax.max(low, share * (high - cast(low, share.dtype)) + low)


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
    above_minus_one = float(np.finfo(working_dtype(dtype)).epsneg) - 1
    return convert(math.sqrt(2) * lax.erf_inv(fine_uniform(key, shape, dtype, above_minus_one)), dtype)


@with_out_sharding
def truncated_normal(key: ArrayLike, lower: ArrayLike, upper: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """Standard normal numbers, given that they lie strictly between `lower` and `upper`."""
    is_central = isinstance(lower, int | float) and isinstance(upper, int | float) and lower < _TAIL and upper > -_TAIL
    dtype = float_dtype("truncated_normal", dtype)
    return _truncated_normal(key, lower, upper, optional_shape(shape), dtype, is_central)


@deferred_jit(static_argnums=(3, 4, 5))
def _truncated_normal(
    key: Array, lower: Array, upper: Array, shape: Shape | None, dtype: DType, is_central: bool
) -> Array:
    shape = result_shape("truncated_normal", shape, lower.shape, upper.shape)
    share = fine_uniform(one_key(key, "truncated_normal"), shape, dtype)
    a, b = convert(lower, share.dtype), convert(upper, share.dtype)
    start, end = lax.erf(a / math.sqrt(2)), lax.erf(b / math.sqrt(2))
    # At exactly one, the inverse would be infinite and the sample land on a bound, however far that is.
    edge = 1 - float(np.finfo(share.dtype).epsneg)
    x = math.sqrt(2) * lax.erf_inv(lax.clamp(-edge, share * (end - start) + start, edge))
    if not is_central:
        is_left = b <= -_TAIL
        near, far = jnp.where(is_left, -b, a), jnp.where(is_left, -a, b)
        passed = jnp.where(is_left, edge - share, share)
        x = jnp.where(near >= _TAIL, _in_upper_tail(passed, near, far) * jnp.where(is_left, -1, 1), x)
    low, high = (convert(lax.stop_gradient(bound), dtype) for bound in (a, b))
    return lax.min(lax.max(convert(x, dtype), lax.nextafter(low, math.inf)), lax.nextafter(high, -math.inf))


def _in_upper_tail(share: Array, near: Array, far: Array) -> Array:
    """The quantile `share` of the normal distribution between two bounds whose erf is too close to one."""
    inner, outer = (log_ndtr_p(-lax.clamp(0, bound, 1e15)) for bound in (near, far))
    return -lower_quantile(inner + lax.log1p(share * lax.expm1(outer - inner)))


@with_out_sharding
def exponential(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Array:
    """Exponentially distributed floats with mean 1."""
    return _exponential(key, as_shape(shape), float_dtype("exponential", dtype))


@deferred_jit(static_argnums=(1, 2))
def _exponential(key: Array, shape: Shape, dtype: DType) -> Array:
    return convert(-lax.log1p(-fine_uniform(one_key(key, "exponential"), shape, dtype)), dtype)


@with_out_sharding
def gumbel(key: ArrayLike, shape: Any = (), dtype: Any = None, mode: str | None = None) -> Array:
    """Floats from the standard Gumbel distribution. The modes "high" and "highest" reach further, at twice the cost."""
    return _gumbel(key, as_shape(shape), float_dtype("gumbel", dtype), checked_mode(mode, "highest"))


@deferred_jit(static_argnums=(1, 2, 3))
def _gumbel(key: Array, shape: Shape, dtype: DType, mode: str) -> Array:
    return convert(fine_gumbel(one_key(key, "gumbel"), shape, dtype, mode), dtype)


def fine_gumbel(key: Array, shape: Shape, dtype: DType, mode: str) -> Array:
    """`gumbel` before it is rounded to `dtype`."""
    limits = np.finfo(working_dtype(dtype))
    if mode == "low":
        return -lax.log(-lax.log(fine_uniform(key, shape, dtype, float(limits.tiny))))
    if mode == "highest" and limits.bits == 32:
        upper, lower = convert(bits(key, (2, *shape), dtypes.uint32), limits.dtype)
        share = lax.min((upper + lower * 2.0**-32) * 2.0**-32, 1 - float(limits.epsneg))
    else:
        coarse, detail = fine_uniform(key, (2, *shape), dtype)
        share = lax.select(coarse < 0.5, coarse + float(limits.eps) * detail, coarse)
    return -lax.log(-lax.log1p(-(share + float(limits.tiny))))
