"""Samplers that are a formula of uniform or normal numbers."""

import math
from typing import Any

import ml_dtypes

import ofx.numpy as jnp
from ofx import lax
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import Shape
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.out_sharding import with_out_sharding
from ofx.numpy.promotion import inexact
from ofx.random.arguments import as_shape, float_dtype, integer_dtype, working_dtype
from ofx.random.continuous import exponential, normal, uniform
from ofx.random.discrete import bernoulli
from ofx.random.keys import split
from ofx.random.parameters import sampler


@with_out_sharding
def cauchy(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Array:
    """Floats from the standard Cauchy distribution."""
    return _cauchy(key, shape, dtype)


@sampler
def _cauchy(key: Array, shape: Shape, dtype: DType) -> Array:
    return lax.tan(math.pi * (uniform(key, shape, dtype, float(ml_dtypes.finfo(dtype).eps)) - 0.5))


@with_out_sharding
def laplace(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Array:
    """Floats with the density `exp(-|x|) / 2`."""
    return _laplace(key, shape, dtype)


@sampler
def _laplace(key: Array, shape: Shape, dtype: DType) -> Array:
    signed = uniform(key, shape, dtype, float(ml_dtypes.finfo(dtype).epsneg) - 1)
    return lax.sign(signed) * lax.log1p(-abs(signed))


@with_out_sharding
def logistic(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Array:
    """Floats from the standard logistic distribution."""
    return _logistic(key, shape, dtype)


@sampler
def _logistic(key: Array, shape: Shape, dtype: DType) -> Array:
    share = uniform(key, shape, dtype, float(ml_dtypes.finfo(dtype).tiny))
    return lax.log(share) - lax.log1p(-share)


@with_out_sharding
def lognormal(key: ArrayLike, sigma: ArrayLike = 1.0, shape: Any = None, dtype: Any = None) -> Array:
    """Floats whose logarithms are normal, with mean 0 and standard deviation `sigma`."""
    return _lognormal(key, shape, dtype, sigma)


@sampler
def _lognormal(key: Array, shape: Shape, dtype: DType, sigma: Array) -> Array:
    return lax.exp(sigma * normal(key, shape, dtype))


@with_out_sharding
def pareto(key: ArrayLike, b: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """Floats from one upwards, with the density `b / x ** (b + 1)`."""
    return _pareto(key, shape, dtype, b)


@sampler
def _pareto(key: Array, shape: Shape, dtype: DType, b: Array) -> Array:
    return lax.exp(exponential(key, shape, dtype) / b)


@with_out_sharding
def rayleigh(key: ArrayLike, scale: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """The lengths of normal vectors in two dimensions, with standard deviation `scale`."""
    return _rayleigh(key, shape, dtype, scale)


@sampler
def _rayleigh(key: Array, shape: Shape, dtype: DType, scale: Array) -> Array:
    return scale * lax.sqrt(-2 * lax.log(_positive_uniform(key, shape, dtype)))


def _positive_uniform(key: ArrayLike, shape: Shape, dtype: DType) -> Array:
    share = uniform(key, shape, dtype)
    return lax.select(share == 0, 1, share)


@with_out_sharding
def maxwell(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Array:
    """The lengths of standard normal vectors in three dimensions."""
    return _maxwell(key, shape, dtype)


@sampler
def _maxwell(key: Array, shape: Shape, dtype: DType) -> Array:
    return lax.sqrt(lax.square(normal(key, (*shape, 3), dtype)).sum(-1))


def double_sided_maxwell(key: ArrayLike, loc: ArrayLike, scale: ArrayLike, shape: Any = (), dtype: Any = None) -> Array:
    """`maxwell` with a random sign, scaled and shifted. As in JAX, the parameters' shape is appended to `shape`."""
    own = lax.broadcast_shapes(jnp.shape(loc), jnp.shape(scale))
    return _double_sided_maxwell(key, (as_shape(shape) or own) + own, dtype, loc, scale)


@sampler
def _double_sided_maxwell(key: Array, shape: Shape, dtype: DType, loc: Array, scale: Array) -> Array:
    for_size, for_sign = split(key)
    return loc + scale * maxwell(for_size, shape, dtype) * rademacher(for_sign, shape, dtype)


def weibull_min(
    key: ArrayLike, scale: ArrayLike, concentration: ArrayLike, shape: Any = (), dtype: Any = None
) -> Array:
    """Floats that exceed `x` with the probability `exp(-(x / scale) ** concentration)`."""
    dtype = float_dtype("weibull_min", dtype)
    samples = jnp.multiply(scale, exponential(key, shape, working_dtype(dtype)) ** jnp.reciprocal(concentration))
    return samples.astype(jnp.result_type(dtype, scale, concentration))


@with_out_sharding
def triangular(
    key: ArrayLike, left: ArrayLike, mode: ArrayLike, right: ArrayLike, shape: Any = None, dtype: Any = None
) -> Array:
    """Floats whose density rises in a line from `left` to `mode`, and falls in a line to `right`."""
    return _triangular(key, shape, dtype, left, mode, right)


@sampler
def _triangular(key: Array, shape: Shape, dtype: DType, left: Array, mode: Array, right: Array) -> Array:
    share, width = uniform(key, shape, dtype), right - left
    rising, falling = lax.sqrt(share * width * (mode - left)), lax.sqrt((1 - share) * width * (right - mode))
    return lax.select(share * width < mode - left, left + rising, right - falling)


@with_out_sharding
def wald(key: ArrayLike, mean: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """Floats from the inverse Gaussian distribution with this `mean` and a shape parameter of 1."""
    return _wald(key, shape, dtype, mean)


@sampler
def _wald(key: Array, shape: Shape, dtype: DType, mean: Array) -> Array:
    # Michael, Schucany and Haas (1976) choose between two roots. These are mean / ratio and mean * ratio.
    for_roots, for_choice = split(key)
    half = mean * lax.square(normal(for_roots, shape, dtype)) / 2
    ratio = 1 + half + lax.sqrt(half) * lax.sqrt(half + 2)
    return lax.select(uniform(for_choice, shape, dtype) <= ratio / (ratio + 1), mean / ratio, mean * ratio)


@with_out_sharding
def rademacher(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Array:
    """Minus one or one, with equal probability."""
    return 2 * bernoulli(key, 0.5, shape).astype(int if dtype is None else dtype) - 1


@with_out_sharding
def geometric(key: ArrayLike, p: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """The number of trials up to and including the first success, where each succeeds with probability `p`."""
    return _geometric(key, shape, working_dtype(inexact(p).dtype), p).astype(integer_dtype("geometric", dtype))


@sampler
def _geometric(key: Array, shape: Shape, dtype: DType, p: Array) -> Array:
    return lax.floor(lax.log(_positive_uniform(key, shape, dtype)) / lax.log1p(-p)) + 1
