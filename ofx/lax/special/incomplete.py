"""The incomplete gamma and beta functions, and Hurwitz's zeta function. Section numbers are those of NIST's DLMF."""

import functools
import math

from ofx.core.tracing.array import Array, ArrayLike
from ofx.core.tracing.jvp import jvp_flat
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives.movement import full_like
from ofx.lax.special.functions import BERNOULLI, digamma, lgamma
from ofx.lax.special.series import Formula, cases, continued_fraction, in_scipy, repeat_while, series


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
    return lax.select((lax.min(x, end) > 1e4) & lax.is_finite(end), stirling, lgamma(end) - lgamma(x))


def _log_beta(a: Array, b: Array) -> Array:
    small, large = lax.select(a < b, a, b), lax.select(a < b, b, a)
    return lax.select((large == math.inf) & (small > 0), -math.inf, lgamma(small) - log_rising(large, small))


def _gamma_tail(a: Array, x: Array) -> tuple[Array, Array]:
    """Whether the upper tail is the one to compute, and that tail over `x**a * exp(-x) / gamma(a)` (8.7, 8.9)."""
    is_upper, is_regular = x > a + 1, (a > 0) & (x >= 0) & lax.is_finite(a + x)
    lower = series(lambda n: x / (a + n), is_regular & ~is_upper, x) / a
    upper = continued_fraction(x + 1 - a, lambda n: (n * (a - n), x + 1 - a + 2 * n), is_regular & is_upper)
    return is_upper, lax.select(is_upper, upper, lower)


def _incomplete_gamma(a: Array, x: Array, *, upper: bool) -> Array:
    is_upper, sum = _gamma_tail(a, x)
    tail = sum * lax.exp(a * lax.log(x) - x - lgamma(a))
    is_undefined = ~((a >= 0) & (x >= 0)) | ((a == x) & ((a == 0) | (a == math.inf)))
    return cases(
        *(is_undefined, math.nan),
        *((x == 0) | (a == math.inf), float(upper)),
        *((a == 0) | (x == math.inf), float(not upper)),
        lax.select(is_upper == upper, tail, 1 - tail),
    )


def _gamma_density(a: Array, x: Array) -> Array:
    return lax.select(x == math.inf, 0, lax.exp(xlogy(a - 1, x) - x - lgamma(a)))


def _log_quantile_slope(a: Array, log_x: Array) -> Array:
    """How `log(x)` must change with `a` for `igamma(a, x)` to stay the same."""

    def signed(a: Array) -> list[Array]:
        is_upper, sum = _gamma_tail(a, lax.exp(log_x))
        return [lax.select(is_upper, sum, -sum)]

    (sum,), (slope,) = jvp_flat(signed, [a], [full_like(a, 1)])
    return lax.select(a > 0, (log_x - digamma(a)) * sum + slope, math.nan)


def _incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    # The continued fraction (8.17.22) is quick below the mean. Above, a and b change places.
    is_upper = x * (a + b + 2) > a + 1
    p, q, y = lax.select(is_upper, b, a), lax.select(is_upper, a, b), lax.select(is_upper, 1 - x, x)

    def terms(n: Array) -> tuple[Array, float]:
        m = lax.floor(n / 2)
        return lax.select(n == 2 * m, m * (q - m), -(p + m) * (p + q + m)) * y / ((p + n - 1) * (p + n)), 1.0

    is_inside = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1)
    fraction = continued_fraction(full_like(x, 1), terms, is_inside & (p > 0) & lax.is_finite(a + b))
    tail = fraction / p * lax.exp(a * lax.log(x) + b * lax.log1p(-x) - _log_beta(a, b))
    at_zero, at_one = (a == 0) | (b == math.inf), (b == 0) | (a == math.inf)
    return cases(
        *(~is_inside | (at_zero & at_one), math.nan),
        *((x == 0) | (at_one & (x < 1)), 0.0),
        *((x == 1) | at_zero, 1.0),
        lax.select(is_upper, 1 - tail, tail),
    )


def _beta_density(_: Array, a: Array, b: Array, x: Array) -> Array:
    return lax.exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - log_beta_p(a, b))


def _zeta(x: Array, q: Array) -> Array:
    """Terms one by one until they vary slowly, and the rest by the Euler-Maclaurin formula (25.11.43)."""
    end = lax.select(abs(q) < 1e6, lax.max(q, 0) + 12, q)
    z, total = repeat_while(lambda z, _: z < end, lambda z, total: (z + 1, total + z**-x), q, full_like(q, 0))
    rest, factor = z / (x - 1) + 0.5, x / z
    for k, bernoulli in enumerate(BERNOULLI, 1):
        rest = rest + factor * (bernoulli / math.factorial(2 * k))
        factor = factor * (x + (2 * k - 1)) * (x + 2 * k) / (z * z)
    is_pole = (x == 1) | ((q <= 0) & (q == lax.floor(q)))
    power = z**-x
    return cases(x < 1, math.nan, is_pole, math.inf, z < 0, math.nan, power == 0, total, total + rest * power)


log_beta_p = Formula(
    "log_beta",
    _log_beta,
    [lambda _, a, b: digamma(a) - digamma(a + b), lambda _, a, b: digamma(b) - digamma(a + b)],
    in_scipy("betaln"),
)
igamma_p = Formula(
    "igamma",
    functools.partial(_incomplete_gamma, upper=False),
    [None, lambda _, a, x: _gamma_density(a, x)],
    in_scipy("gammainc"),
)
igammac_p = Formula(
    "igammac",
    functools.partial(_incomplete_gamma, upper=True),
    [None, lambda _, a, x: -_gamma_density(a, x)],
    in_scipy("gammaincc"),
)
log_quantile_slope_p = Formula("log_gamma_quantile_slope", _log_quantile_slope)
betainc_p = Formula("betainc", _incomplete_beta, [None, None, _beta_density], in_scipy("betainc"))
zeta_p = Formula("zeta", _zeta, [None, lambda _, x, q: -x * zeta(x + 1, q)], in_scipy("zeta"))


def igamma(a: ArrayLike, x: ArrayLike) -> Array:
    """The regularised lower incomplete gamma function: the share of a gamma distribution that lies below `x`."""
    return igamma_p(a, x)


def igammac(a: ArrayLike, x: ArrayLike) -> Array:
    """`1 - igamma(a, x)`, accurate where that is small."""
    return igammac_p(a, x)


def igamma_grad_a(a: ArrayLike, x: ArrayLike) -> Array:
    """The derivative of `igamma` in `a`."""
    return igamma_p.partial(0)(a, x)


def random_gamma_grad(a: ArrayLike, x: ArrayLike) -> Array:
    """The derivative in `a` of a sample `x` from the gamma distribution."""
    return lax.select(lax.eq(x, 0), 0, lax.mul(x, log_quantile_slope_p(a, lax.log(x))))


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The regularised incomplete beta function: the share of a beta distribution that lies below `x`."""
    return betainc_p(a, b, x)


def zeta(x: ArrayLike, q: ArrayLike) -> Array:
    """Hurwitz's zeta function, the sum of `(n + q) ** -x` over `n` from zero."""
    return zeta_p(x, q)
