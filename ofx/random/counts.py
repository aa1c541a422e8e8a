"""Samplers of counts. Each waits for events one by one where few are expected, and rejects proposals elsewhere."""

import math
from collections.abc import Callable
from typing import Any

import ofx.numpy as jnp
from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import Shape
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.out_sharding import with_out_sharding
from ofx.lax.special.logarithms import log_rising
from ofx.lax.special.series import cases
from ofx.numpy.promotion import inexact, promote_inexact, widened
from ofx.random.arguments import as_shape, float_dtype, integer_dtype
from ofx.random.continuous import uniform
from ofx.random.keys import one_key, split
from ofx.random.parameters import sampler
from ofx.transforms.jit.deferred import deferred_jit


def _events_within(key: Array, limit: Array, wait: Callable[[Array], tuple[Array, Array]]) -> Array:
    """How many waits fit into `limit`. `wait` maps a key to the next key and the waits."""

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        key, count, elapsed = state
        key, waited = wait(key)
        return key, count + (elapsed + waited <= limit), elapsed + waited

    return lax.while_loop(lambda state: (state[2] <= limit).any(), step, (key, *[jnp.zeros_like(limit)] * 2))[1]


def _rejection(key: Array, like: Array, propose: Callable[[Array, Array, Array], tuple[Array, Array]]) -> Array:
    """Hörmann's transformed rejection (1993). `propose` gets a centred uniform number, its margin, and another.

    As in JAX, every element goes on drawing until all have been accepted once, and keeps its last accepted count.
    """

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        key, first, second = split(state[0], 3)
        u, v = uniform(first, like.shape, like.dtype) - 0.5, uniform(second, like.shape, like.dtype)
        count, is_accepted = propose(u, 0.5 - abs(u), v)
        return key, lax.select(is_accepted, count, state[1])

    return lax.while_loop(lambda state: (state[1] < 0).any(), step, (key, jnp.full_like(like, -1)))[1]


@with_out_sharding
def poisson(key: ArrayLike, lam: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """The number of independent events, where `lam` are expected. A rate that is negative or NaN gives -1."""
    return _poisson(key, shape, dtypes.float32, lax.stop_gradient(lam)).astype(integer_dtype("poisson", dtype))


@sampler
def _poisson(key: Array, shape: Shape, dtype: DType, lam: Array) -> Array:
    def wait(key: Array) -> tuple[Array, Array]:
        key, fresh = split(key)
        return key, -lax.log(uniform(fresh, shape, dtype))

    is_large = (lam >= 10) & (lam < 1e12)
    rate = lax.select(is_large, lam, 1e5)
    b = 0.931 + 2.53 * lax.sqrt(rate)
    a = 0.02483 * b - 0.059

    def propose(u: Array, margin: Array, v: Array) -> tuple[Array, Array]:
        count = lax.floor((2 * a / margin + b) * u + rate + 0.43)
        height = lax.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b))
        # The terms cancel, which in float32 distorts the distribution from rates of about 1e5.
        k, mean = count.astype(dtypes.float64), rate.astype(dtypes.float64)
        is_under = height <= k * lax.log(mean) - mean - lax.lgamma(k + 1)
        is_squeezed = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        return count, is_squeezed | (is_under & (count >= 0) & ((margin >= 0.013) | (v <= margin)))

    many, few = _rejection(key, rate, propose), _events_within(key, lax.select(lam < 10, lam, 0), wait)
    vast = lam + lax.sqrt(2 * lax.min(lam, 1e30)) * lax.erf_inv(uniform(key, shape, dtype, -0.9999999))
    return cases(is_large, many, lam >= 1e12, vast, lam >= 0, few, -1)


def binomial(key: ArrayLike, n: ArrayLike, p: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """The number of successes, as a float, in `n` trials that each succeed with probability `p`."""
    working = dtypes.accumulator(inexact(p).dtype)
    return _binomial(key, shape, working, *lax.stop_gradient((n, p))).astype(float_dtype("binomial", dtype))


@sampler
def _binomial(key: Array, shape: Shape, dtype: DType, n: Array, p: Array) -> Array:
    # Count whichever of successes and failures is rarer.
    rare, trials = lax.min(p, 1 - p), lax.floor(n)
    is_valid = (rare >= 0) & (n >= 0)
    is_large = is_valid & (n * rare > 10) & (n < math.inf)

    def wait(key: Array) -> tuple[Array, Array]:
        fresh, key = split(key)
        return key, jnp.ceil(lax.log(uniform(fresh, shape, dtype)) / -abs(lax.log1p(-rare)))

    few = _events_within(key, lax.select(is_valid & ~is_large & (n < math.inf), trials, -1), wait)
    many = _many_successes(key, lax.select(is_large, trials, 1e4), lax.select(is_large, rare, 0.5))
    count = lax.select(is_large, many, few)
    return cases(~is_valid, math.nan, n == math.inf, n, p < 0.5, count, trials - count)


def _many_successes(key: Array, n: Array, p: Array) -> Array:
    deviation = lax.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a = 0.0248 * b + 0.01 * p - 0.0873
    trials, chance = n.astype(dtypes.float64), p.astype(dtypes.float64)
    mode = lax.floor((trials + 1) * chance)

    def propose(u: Array, margin: Array, v: Array) -> tuple[Array, Array]:
        count = lax.floor((2 * a / margin + b) * u + (n * p + 0.5))
        height = lax.log(v * (2.83 + 5.1 / b) * deviation / (a / (margin * margin) + b))
        past = count - mode
        log_odds = past * lax.log(chance / (1 - chance))
        is_under = height <= log_odds - log_rising(mode + 1, past) - log_rising(trials - mode + 1, -past)
        return count, ((margin >= 0.07) & (v <= 0.92 - 4.2 / b)) | (is_under & (count >= 0) & (count <= n))

    return _rejection(key, n, propose)


def multinomial(
    key: ArrayLike, n: ArrayLike, p: ArrayLike, *, shape: Any = None, dtype: Any = None, unroll: int | bool = 1
) -> Array:
    """How many of `n` trials have each outcome, whose probabilities lie along the last axis of `p` and `shape`."""
    counts = _multinomial(key, n, p, jnp.shape(p) if shape is None else as_shape(shape))
    return counts.astype(float if dtype is None else dtype)


@deferred_jit(static_argnums=3)
def _multinomial(key: Array, n: Array, p: Array, shape: Shape) -> Array:
    n, p = promote_inexact(n, widened(inexact(p)))
    chances = jnp.moveaxis(jnp.broadcast_to(p, shape), -1, 0)
    rests = lax.cumsum(chances, reverse=True)

    def take_share(left: Array, outcome: tuple[Array, ...]) -> tuple[Array, Array]:
        key, chance, rest = outcome
        count = binomial(key, left, jnp.clip(chance / lax.select(rest == 0, 1, rest), 0, 1), dtype=left.dtype)
        return left - count, count

    outcomes = split(one_key(key, "multinomial"), shape[-1]), chances, rests
    return jnp.moveaxis(lax.scan(take_share, jnp.broadcast_to(n, shape[:-1]), outcomes)[1], 0, -1)
