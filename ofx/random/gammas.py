"""The gamma distribution and those made from it. Samples can be differentiated in their parameters."""

import math
from typing import Any

from ofx import lax
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import Shape
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.out_sharding import with_out_sharding
from ofx.lax.special.incomplete import log_quantile_slope_p
from ofx.random.continuous import normal, uniform
from ofx.random.keys import split
from ofx.random.parameters import sampler
from ofx.random.transformed import rademacher
from ofx.transforms.custom import custom_jvp
from ofx.transforms.vmap import vmap


def _log_less_linear(step: Array) -> Array:
    """`1 - v + log(v)` for `v = (1 + step) ** 3`. A large shape makes the step small, and the terms cancel."""
    cube = (1 + step) ** 3
    series = -step * step * (4.5 + step * step * (0.75 + step * (-0.6 + step * 0.5)))
    return lax.select(abs(step) < 0.01, series, 1 - cube + lax.log(cube))


def _one_sample(key: Array, a: Array) -> tuple[Array, Array]:
    """Marsaglia and Tsang, "A simple method for generating gamma variables" (2000), drawing keys as JAX does.

    It needs a shape of one or more. So this returns a sample and the logarithm of a factor that corrects it.
    """
    centre = lax.select(a >= 1, a, a + 1) - 1 / 3
    spread = (1 / 3) / lax.sqrt(centre)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        # A root that is not positive is drawn again from the same round's keys.
        rounds, normals, for_test, root, _ = state
        fresh = split(rounds, 3)
        rounds, normals, for_test = (lax.select(root > 0, *pair) for pair in zip(fresh, (rounds, normals, for_test)))
        normals, for_normal = split(normals)
        x, test = normal(for_normal, (), a.dtype), uniform(for_test, (), a.dtype)
        root, square = 1 + x * spread, x * x
        is_outside = lax.log(test) >= square / 2 + centre * _log_less_linear(x * spread)
        return rounds, normals, for_test, root, (root <= 0) | ((test >= 1 - 0.0331 * square * square) & is_outside)

    rounds, for_factor = split(key)
    root = lax.while_loop(lambda state: state[-1], attempt, (rounds, rounds, rounds, lax.full_like(a, 1), True))[3]
    log_share = lax.log1p(-uniform(for_factor, (), a.dtype))
    sample = lax.select(a >= 0, centre * (root * root * root), math.nan)
    return sample, lax.select((a >= 1) | (log_share == 0), 0, log_share / a)


@custom_jvp
def _follows_quantile(a: Array, log_sample: Array) -> Array:
    """Zero, but it changes with `a` as the logarithm of a sample does when its quantile stays the same."""
    return lax.full_like(a, 0)


@_follows_quantile.defjvp
def _follows_quantile_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (a, log_sample), zero = primals, _follows_quantile(*primals)
    return zero, tangents[0] * log_quantile_slope_p(a, log_sample + zero)


def _sample_and_log_factor(key: Array, a: Array) -> tuple[Array, Array]:
    draw = _one_sample
    for _ in a.shape:
        draw = vmap(draw)
    sample, log_factor = draw(split(key, a.shape), lax.stop_gradient(a))
    return sample, log_factor + _follows_quantile(a, lax.log(sample) + log_factor)


@with_out_sharding
def gamma(key: ArrayLike, a: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """Positive floats with a density in proportion to `x ** (a - 1) * exp(-x)`."""
    return _gamma(key, shape, dtype, a)


@sampler
def _gamma(key: Array, shape: Shape, dtype: DType, a: Array) -> Array:
    sample, log_factor = _sample_and_log_factor(key, a)
    return sample * lax.exp(log_factor)


@with_out_sharding
def loggamma(key: ArrayLike, a: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """`log(gamma(key, a))`, which does not underflow for small `a`."""
    return _loggamma(key, shape, dtype, a)


@sampler
def _loggamma(key: Array, shape: Shape, dtype: DType, a: Array) -> Array:
    sample, log_factor = _sample_and_log_factor(key, a)
    return lax.log(sample) + log_factor


@with_out_sharding
def beta(key: ArrayLike, a: ArrayLike, b: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """Floats between zero and one, with a density in proportion to `x ** (a - 1) * (1 - x) ** (b - 1)`."""
    return _beta(key, shape, dtype, a, b)


@sampler
def _beta(key: Array, shape: Shape, dtype: DType, a: Array, b: Array) -> Array:
    first, second = (loggamma(part, x, shape, dtype) for part, x in zip(split(key), (a, b)))
    return lax.logistic(first - second)


@with_out_sharding
def chisquare(key: ArrayLike, df: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """Floats from the chi-squared distribution with `df` degrees of freedom."""
    return _chisquare(key, shape, dtype, df)


@sampler
def _chisquare(key: Array, shape: Shape, dtype: DType, df: Array) -> Array:
    return 2 * gamma(key, df / 2, shape, dtype)


@with_out_sharding
def f(key: ArrayLike, dfnum: ArrayLike, dfden: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """Floats from the F distribution, with these degrees of freedom above and below the line."""
    return _f(key, shape, dtype, dfnum, dfden)


@sampler
def _f(key: Array, shape: Shape, dtype: DType, dfnum: Array, dfden: Array) -> Array:
    # By logarithms, since with few degrees of freedom both may underflow.
    below, above = (_log_mean_square(part, df) for part, df in zip(split(key), (dfden, dfnum)))
    return lax.exp(above - below)


def _log_mean_square(key: Array, df: Array) -> Array:
    """`log(chisquare(key, df) / df)`."""
    sample, log_factor = _sample_and_log_factor(key, df / 2)
    return lax.log(2 * sample / df) + log_factor


@with_out_sharding
def t(key: ArrayLike, df: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """Floats from Student's t distribution with `df` degrees of freedom."""
    return _t(key, shape, dtype, df)


@sampler
def _t(key: Array, shape: Shape, dtype: DType, df: Array) -> Array:
    above, below = split(key)
    return normal(above, shape, dtype) * lax.exp(_log_mean_square(below, df) / -2)


@with_out_sharding
def generalized_normal(key: ArrayLike, p: ArrayLike, shape: Any = (), dtype: Any = None) -> Array:
    """Floats with a density in proportion to `exp(-|x| ** p)`."""
    return _generalized_normal(key, shape, dtype, p)


@sampler
def _generalized_normal(key: Array, shape: Shape, dtype: DType, p: Array) -> Array:
    for_size, for_sign = split(key)
    return rademacher(for_sign, shape, dtype) * lax.exp(loggamma(for_size, 1 / p, shape, dtype) / p)
