"""Distributions of one integer."""

import math

import ofx.numpy as jnp
from ofx import lax
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.special.logarithms import log_poisson
from ofx.lax.special.series import Formula
from ofx.numpy.promotion import promote_inexact
from ofx.scipy.special import betaln, gammaincc, xlog1py, xlogy
from ofx.scipy.stats.families import distribution, unless


def _given_chance(p: Array, log_probability: Array) -> Array:
    return jnp.where((p < 0) | (p > 1), math.nan, log_probability)


def _log_choose(n: Array, k: Array) -> Array:
    return jnp.where((k == 0) | (k == n), 0, -lax.log1p(n) - betaln(n - k + 1, k + 1))


def _log_binom(k: Array, n: Array, p: Array) -> Array:
    return _given_chance(p, unless((k < 0) | (k > n), _log_choose(n, k) + xlogy(k, p) + xlog1py(n - k, -p)))


def _log_betabinom(k: Array, n: Array, a: Array, b: Array) -> Array:
    inside = _log_choose(n, k) + betaln(k + a, n - k + b) - betaln(a, b)
    return jnp.where((n >= 0) & (a > 0) & (b > 0), unless((k < 0) | (k > n) | (k % 1 > 0), inside), math.nan)


def _log_nbinom(k: Array, n: Array, p: Array) -> Array:
    log_ways = jnp.where(k == 0, 0, -lax.log(n + k) - betaln(n, k + 1))
    return _given_chance(p, unless(k < 0, xlogy(n, p) + xlog1py(k, -p) + log_ways))


def _log_poisson(k: Array, mu: Array) -> Array:
    return jnp.where(mu < 0, math.nan, unless((k < 0) | (k % 1 > 0), log_poisson(k, mu)))


def _poisson_entropy(mu: Array) -> Array:
    log_p = _log_poisson(jnp.arange(400, dtype=mu.dtype), mu[..., None])
    summed = -jnp.where(log_p == -math.inf, 0, lax.exp(log_p) * log_p).sum(-1)
    asymptote = lax.log(math.tau * math.e * mu) / 2 - (1 / 12 + (1 / 24 + (19 / 360 + 9 / 80 / mu) / mu) / mu) / mu
    return jnp.where(mu < 250, summed, asymptote)


poisson_entropy_p = Formula("poisson_entropy", _poisson_entropy)


def entropy(mu: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The entropy of the Poisson distribution with the mean `mu`."""
    return poisson_entropy_p(jnp.broadcast_arrays(*promote_inexact(mu, loc))[0])


bernoulli = distribution(
    "bernoulli",
    "The distribution of one trial that succeeds with probability `p`.",
    "p",
    logpmf=lambda k, p: _given_chance(p, unless((k < 0) | (k > 1), xlogy(k, p) + xlog1py(1 - k, -p))),
    cdf=lambda k, p: jnp.where(jnp.isnan(k) | ~(abs(p - 0.5) <= 0.5), math.nan, (k >= 0) * jnp.where(k < 1, 1 - p, 1)),
    ppf=lambda q, p: jnp.where(abs(p - 0.5) <= 0.5, (q > 1 - p).astype(q.dtype), math.nan),
)
binom = distribution(
    "binom",
    "The distribution of the successes in `n` trials.",
    "n p",
    cancels=True,
    logpmf=_log_binom,
)
betabinom = distribution(
    "betabinom", "The binomial distribution with a beta prior.", "n a b", cancels=True, logpmf=_log_betabinom
)
nbinom = distribution(
    "nbinom", "The distribution of the failures before `n` successes.", "n p", cancels=True, logpmf=_log_nbinom
)
geom = distribution(
    "geom",
    "The distribution of the trials up to and including the first success.",
    "p",
    logpmf=lambda k, p: _given_chance(p, unless(k <= 0, xlog1py(k - 1, -p) + lax.log(p))),
)
poisson = distribution(
    "poisson",
    "The Poisson distribution with the mean `mu`.",
    "mu",
    logpmf=_log_poisson,
    cdf=lambda k, mu: jnp.where(k < 0, 0, gammaincc(lax.floor(k) + 1, mu)),
)
poisson.entropy = entropy
poisson.__all__.append("entropy")
