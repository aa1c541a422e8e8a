"""The incomplete gamma and beta functions, and Hurwitz's zeta function. Section numbers are those of NIST's DLMF."""

import functools
import math

from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.core.tracing.basics import convert
from ofx.core.tracing.jvp import jvp_flat
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives.movement import full_like
from ofx.lax.special.functions import BERNOULLI, digamma
from ofx.lax.special.logarithms import log_beta_density, log_beta_p, log_gamma_density, log_poisson
from ofx.lax.special.series import Formula, cases, continued_fraction, in_scipy, repeat_while, series

# Below this shape parameter a distribution is nearly all at zero, and what is left needs a series of its own.
_SLIGHT = 1e-5


def _log_slight_rise(x: Array | float, step: Array) -> Array:
    """`log_rising` for a step that is lost in the rounding of `x + step`."""
    return step * digamma(x + step / 2)


def _either_tail(is_computed: Array, log_tail: Array, log: bool) -> Array:
    """The tail that `is_computed`, and elsewhere the rest of the distribution; or their logarithms."""
    if not log:
        return lax.select(is_computed, lax.exp(log_tail), -lax.expm1(log_tail))
    return cases(is_computed, log_tail, log_tail > -1, lax.log(-lax.expm1(log_tail)), lax.log1p(-lax.exp(log_tail)))


def _certainty(holds: bool, log: bool) -> float:
    return (0.0 if holds else -math.inf) if log else float(holds)


def _gamma_tail(a: Array, x: Array) -> tuple[Array, Array]:
    """Whether the upper tail is the one to compute, and that tail over `x**a * exp(-x) / gamma(a)` (8.7, 8.9)."""
    is_upper, is_regular = x > a + 1, (a > 0) & (x >= 0) & lax.is_finite(a + x)
    lower = series(lambda n: x / (a + n), is_regular & ~is_upper, x) / a
    upper = continued_fraction(x + 1 - a, lambda n: (n * (a - n), x + 1 - a + 2 * n), is_regular & is_upper)
    return is_upper, lax.select(is_upper, upper, lower)


def _incomplete_gamma(a: Array, x: Array, *, upper: bool, log: bool = False) -> Array:
    is_upper, sum = _gamma_tail(a, x)
    is_slight = (a < _SLIGHT) & (a > 0) & (x >= 0) & ~is_upper
    rest = -x / (a + 1) * series(lambda n: -x * (a + n) / ((a + n + 1) * (n + 1)), is_slight, x)  # 8.7.1
    slight = a * lax.log(x) - _log_slight_rise(1, a) + lax.log1p(a * rest)
    log_tail = lax.select(is_slight, slight, lax.log(sum * a) + log_poisson(a, x))
    is_undefined = ~((a >= 0) & (x >= 0)) | ((a == x) & ((a == 0) | (a == math.inf)))
    return cases(
        *(is_undefined, math.nan),
        *((x == 0) | (a == math.inf), _certainty(upper, log)),
        *((a == 0) | (x == math.inf), _certainty(not upper, log)),
        _either_tail(is_upper == upper, log_tail, log),
    )


def _gamma_density(a: Array, x: Array) -> Array:
    return lax.exp(log_gamma_density(a, x))


def _log_quantile_slope(a: Array, log_x: Array) -> Array:
    """How `log(x)` must change with `a` for `igamma(a, x)` to stay the same."""

    def signed(a: Array) -> list[Array]:
        is_upper, sum = _gamma_tail(a, lax.exp(log_x))
        return [lax.select(is_upper, sum, -sum)]

    (sum,), (slope,) = jvp_flat(signed, [a], [full_like(a, 1)])
    return lax.select(a > 0, (log_x - digamma(a)) * sum + slope, math.nan)


def _incomplete_beta(a: Array, b: Array, x: Array, *, upper: bool, log: bool = False) -> Array:
    # The continued fraction (8.17.22) is quick below the mean. Above, a and b change places.
    is_upper = x * (a + b + 2) > a + 1
    p, q, y = lax.select(is_upper, b, a), lax.select(is_upper, a, b), lax.select(is_upper, 1 - x, x)

    def terms(n: Array) -> tuple[Array, float]:
        m = lax.floor(n / 2)
        return lax.select(n == 2 * m, m * (q - m), -(p + m) * (p + q + m)) * y / ((p + (n - 1)) * (p + n)), 1.0

    is_inside = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1)
    fraction = continued_fraction(full_like(x, 1), terms, is_inside & (p > 0) & lax.is_finite(a + b))
    log_weight = a * lax.log(x) + b * lax.log1p(-x) - log_beta_p(a, b)
    is_slight = is_inside & (p < _SLIGHT) & (p > 0) & lax.is_finite(q)
    rest = series(lambda n: (n + 1 - q) * y * (p + n) / ((n + 1) * (p + n + 1)), is_slight, x)  # 8.17.7
    log_scale = _log_slight_rise(q + 1, p) - lax.log1p(p / q) - _log_slight_rise(1, p)
    slight = p * lax.log(y) + log_scale + lax.log1p(p * (1 - q) * y / (p + 1) * rest)
    log_tail = lax.select(is_slight, slight, lax.log(fraction / p) + log_weight)
    at_zero, at_one = (a == 0) | (b == math.inf), (b == 0) | (a == math.inf)
    return cases(
        *(~is_inside | (at_zero & at_one), math.nan),
        *((x == 0) | (at_one & (x < 1)), _certainty(upper, log)),
        *((x == 1) | at_zero, _certainty(not upper, log)),
        _either_tail(is_upper == upper, log_tail, log),
    )


def _beta_density(*operands: Array) -> Array:
    density = lax.exp(log_beta_density(*[convert(x, dtypes.float64) for x in operands]))
    return convert(density, operands[0].dtype, all(x.weak_type for x in operands))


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
betainc_p = Formula(
    "betainc",
    functools.partial(_incomplete_beta, upper=False),
    [None, None, lambda _, *operands: _beta_density(*operands)],
    in_scipy("betainc"),
)
betaincc_p = Formula(
    "betaincc",
    functools.partial(_incomplete_beta, upper=True),
    [None, None, lambda _, *operands: -_beta_density(*operands)],
    in_scipy("betaincc"),
)
log_igamma_p = Formula("log_igamma", functools.partial(_incomplete_gamma, upper=False, log=True))
log_igammac_p = Formula("log_igammac", functools.partial(_incomplete_gamma, upper=True, log=True))
log_betainc_p = Formula("log_betainc", functools.partial(_incomplete_beta, upper=False, log=True))
log_betaincc_p = Formula("log_betaincc", functools.partial(_incomplete_beta, upper=True, log=True))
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
