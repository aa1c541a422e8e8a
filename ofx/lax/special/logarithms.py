"""Logarithms of products of powers and gamma functions, in forms that do not cancel."""

import math

from ofx.core.tracing.array import Array
from ofx.lax.primitives import elementwise as lax
from ofx.lax.special.functions import BERNOULLI, lgamma, polynomial
from ofx.lax.special.series import Formula, cases, in_scipy


def xlogy(x: Array, y: Array) -> Array:
    """`x * log(y)`, which is zero where `x` is, unless `y` is NaN."""
    return x * lax.log(lax.select((x == 0) & ((y <= 0) | (y == math.inf)), 1, y))


def xlog1py(x: Array, y: Array) -> Array:
    """As `xlogy(x, 1 + y)`."""
    return x * lax.log1p(lax.select((x == 0) & ((y <= -1) | (y == math.inf)), 0, y))


def log_rising(x: Array, steps: Array) -> Array:
    """`lgamma(x + steps) - lgamma(x)`, by Stirling's series where the two are large and would cancel."""
    end = x + steps
    stirling = (x - 0.5) * lax.log1p(steps / x) + steps * (lax.log(end) - 1) + (1 / end - 1 / x) / 12
    stirling = lax.select(abs(steps) < 1e-30 * x, steps * lax.log(x - 0.5 + steps / 2), stirling)
    return lax.select((lax.min(x, end) > 1e4) & lax.is_finite(end), stirling, lgamma(end) - lgamma(x))


def log_poisson(k: Array, mean: Array) -> Array:
    """`log(mean**k * exp(-mean) / gamma(k + 1))`.

    Near the peak its terms cancel. There it is in the form of C. Loader, "Fast and accurate computation of binomial
    probabilities" (2000).
    """
    is_near = (k > 16) & (abs(mean - k) < k / 2)
    count = lax.select(is_near, k, 1)
    excess, inverse = lax.select(is_near, mean - k, 0) / count, 1 / count
    terms = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(BERNOULLI[: 5 if k.itemsize == 8 else 2], 1)]
    stirling = (lax.log(count) + math.log(math.tau)) / 2 + inverse * polynomial(inverse * inverse, terms[::-1])
    return lax.select(is_near, count * (lax.log1p(excess) - excess) - stirling, xlogy(k, mean) - mean - lgamma(k + 1))


def log_gamma_density(a: Array, x: Array) -> Array:
    """`log_poisson(a - 1, x)`, without losing a small `a` in the difference."""
    is_small = a < 0.5
    shift = lax.log(lax.select(is_small, a, 1)) - lax.log(lax.select(is_small, x, 1))
    regular = log_poisson(lax.select(is_small, a, a - 1), x) + shift
    return cases(x == math.inf, -math.inf, is_small & (x == 0) & (a > 0), math.inf, regular)


def _log_beta(a: Array, b: Array) -> Array:
    small, large = lax.select(a < b, a, b), lax.select(a < b, b, a)
    return lax.select((large == math.inf) & (small > 0), -math.inf, lgamma(small) - log_rising(large, small))


def log_beta_density(a: Array, b: Array, x: Array) -> Array:
    """For float64, since the terms cancel."""
    return xlogy(a - 1, x) + xlog1py(b - 1, -x) - log_beta_p(a, b)


log_beta_p = Formula("log_beta", _log_beta, reference=in_scipy("betaln"))
