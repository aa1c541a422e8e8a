"""Distributions of one real number, each by the formulas of its standard form."""

import math
from typing import Any

import ofx.numpy as jnp
from ofx import lax, nn
from ofx.core.tracing.array import Array
from ofx.lax.special.incomplete import betaincc_p, log_betainc_p, log_betaincc_p, log_igamma_p, log_igammac_p
from ofx.lax.special.logarithms import log_beta_density, log_gamma_density
from ofx.lax.special.series import cases
from ofx.numpy.promotion import doubled, restored
from ofx.scipy import special
from ofx.scipy.special import log_ndtr
from ofx.scipy.stats.families import Formula, distribution, unless

_LOG_PI, _LOG_TAU = math.log(math.pi), math.log(math.tau)


def _symmetric(cdf: Formula, ppf: Formula | None = None, logcdf: Formula | None = None) -> dict[str, Any]:
    """The formulas of the lower tail, with their mirror images."""
    formulas = {"cdf": cdf, "sf": lambda x, *shapes: cdf(-x, *shapes)}
    if ppf:
        formulas |= {"ppf": ppf, "isf": lambda q: -ppf(q)}
    if logcdf:
        formulas |= {"logcdf": logcdf, "logsf": lambda x, *shapes: logcdf(-x, *shapes)}
    return formulas


def _at_least(low: float, x: Array) -> Array:
    """Unlike `maximum`, this keeps the whole derivative at `low`."""
    return jnp.where(x < low, low, x)


def _unit(x: Array) -> Array:
    return jnp.where(x > 1, 1, _at_least(0, x))


def _log_gamma_density(x: Array, a: Array) -> Array:
    return unless(x < 0, log_gamma_density(a, x))


def _log_beta_density(x: Array, a: Array, b: Array) -> Array:
    inside = unless((x < 0) | (x > 1), log_beta_density(a, b, x))
    return jnp.where((a > 0) & (b > 0), inside, math.nan)


def _log1p_square(x: Array) -> Array:
    """`log(1 + x**2)`, also where the square overflows."""
    is_far = abs(x) > 1e8
    logarithm = lax.log1p(jnp.where(is_far, abs(x) - 1, x * x))
    return jnp.where(is_far, 2 * logarithm, logarithm)


def _log_t_density(x: Array, df: Array) -> Array:
    log_scale = restored(lax.log(doubled(df)) / 2 + special.betaln(doubled(df) / 2, 0.5), df)
    finite = -(df + 1) / 2 * _log1p_square(x * lax.rsqrt(df)) - log_scale
    return jnp.where(df == math.inf, norm.logpdf(x), finite)


def _cauchy_quantile(q: Array) -> Array:
    tail = jnp.sign(q - 0.5) / lax.tan(math.pi * jnp.minimum(q, 1 - q))
    return jnp.where(abs(q - 0.5) < 0.25, lax.tan(math.pi * (q - 0.5)), tail)


def _gennorm_cdf(x: Array, beta: Array) -> Array:
    power = abs(x) ** beta
    near = 0.5 + x * lax.exp(-lax.lgamma(1 + 1 / beta)) / 2 * (1 - jnp.where(x == 0, 0, power) / (1 + beta))
    tail = special.gammaincc(1 / beta, power) / 2
    return jnp.where(power < 1e-8, near, jnp.where(x < 0, tail, 1 - tail))


def _log_gennorm_cdf(x: Array, beta: Array) -> Array:
    far = log_igammac_p(1 / beta, abs(x) ** beta) - math.log(2)
    return jnp.where(x < -1, far, lax.log1p(-_gennorm_cdf(-x, beta)))


def _log_normal_mass(a: Array, b: Array) -> Array:
    """The logarithm of the probability between `a` and `b`, from the tail in which it does not cancel."""
    low, high = jnp.where(a > 0, -b, a), jnp.where(a > 0, -a, b)
    in_tail = log_ndtr(high) + jnp.where(low == -math.inf, 0, nn.log1mexp(log_ndtr(high) - log_ndtr(low)))
    central = lax.log((lax.erf(high * math.sqrt(0.5)) - lax.erf(low * math.sqrt(0.5))) / 2)
    across = lax.log1p(-special.ndtr(low) - special.ndtr(-high))
    return unless(a == b, cases((low > -1) & (high < 1), central, high > 0, across, in_tail))


def _truncated(log_probability: Array, a: Array, b: Array) -> Array:
    return jnp.where(a < b, log_probability - _log_normal_mass(a, b), math.nan)


def _within(x: Array, a: Array, b: Array) -> Array:
    return jnp.where(x < a, a, jnp.where(x > b, b, x))


def _log_wrapcauchy_density(x: Array, c: Array) -> Array:
    density = (1 - c) * (1 + c) / ((1 - c) ** 2 + 4 * c * lax.sin(x / 2) ** 2)
    inside = unless((x < 0) | (x > math.tau), lax.log(density) - _LOG_TAU)
    return jnp.where((c > 0) & (c < 1), inside, math.nan)


norm = distribution(
    "norm",
    "The normal distribution.",
    signed_scale=True,
    logpdf=lambda x: x * -0.5 * x - _LOG_TAU / 2,
    **_symmetric(special.ndtr, special.ndtri, log_ndtr),
)
cauchy = distribution(
    "cauchy",
    "The Cauchy distribution.",
    logpdf=lambda x: -_log1p_square(x) - _LOG_PI,
    **_symmetric(lambda x: jnp.arctan2(1, -x) / math.pi, _cauchy_quantile),
)
logistic = distribution(
    "logistic",
    "The logistic distribution.",
    quantile="x",
    logpdf=lambda x: nn.log_sigmoid(x) + nn.log_sigmoid(-x),
    **_symmetric(special.expit, special.logit, nn.log_sigmoid),
)
laplace = distribution(
    "laplace",
    "The Laplace distribution.",
    logpdf=lambda x: -abs(x) - math.log(2),
    **_symmetric(
        lambda x: jnp.where(x < 0, lax.exp(x) / 2, 1 - lax.exp(-x) / 2),
        logcdf=lambda x: jnp.where(x < 0, x - math.log(2), lax.log1p(-lax.exp(-x) / 2)),
    ),
)
gennorm = distribution(
    "gennorm",
    "The generalised normal distribution, with a density in proportion to `exp(-|x| ** beta)`.",
    "beta",
    logpdf=lambda x, beta: lax.log(beta / 2) - lax.lgamma(1 / beta) - abs(x) ** beta,
    **_symmetric(_gennorm_cdf, logcdf=_log_gennorm_cdf),
)
t = distribution(
    "t",
    "Student's t distribution with `df` degrees of freedom.",
    "df",
    signed_scale=True,
    logpdf=_log_t_density,
)
uniform = distribution(
    "uniform",
    "The uniform distribution from `loc` to `loc + scale`.",
    logpdf=lambda x: unless((x < 0) | (x > 1), 0 * x),
    cdf=_unit,
    ppf=lambda q: q,
)
expon = distribution(
    "expon",
    "The exponential distribution.",
    logpdf=lambda x: unless(x < 0, -x),
    cdf=lambda x: -lax.expm1(-_at_least(0, x)),
    logcdf=lambda x: nn.log1mexp(_at_least(0, x)),
    logsf=lambda x: -_at_least(0, x),
    ppf=lambda q: -lax.log1p(-q),
)
pareto = distribution(
    "pareto",
    "The Pareto distribution, with the density `b / x ** (b + 1)` from one on.",
    "b",
    logpdf=lambda x, b: unless(x < 1, lax.log(b) - (b + 1) * lax.log(x)),
    cdf=lambda x, b: -lax.expm1(-b * lax.log(_at_least(1, x))),
    logcdf=lambda x, b: nn.log1mexp(b * lax.log(_at_least(1, x))),
    logsf=lambda x, b: -b * lax.log(_at_least(1, x)),
    ppf=lambda q, b: lax.exp(-lax.log1p(-q) / b),
)
gamma = distribution(
    "gamma",
    "The gamma distribution of shape `a`.",
    "a",
    logpdf=_log_gamma_density,
    cdf=lambda x, a: special.gammainc(a, _at_least(0, x)),
    sf=lambda x, a: special.gammaincc(a, _at_least(0, x)),
    logcdf=lambda x, a: log_igamma_p(a, _at_least(0, x)),
    logsf=lambda x, a: log_igammac_p(a, _at_least(0, x)),
)
chi2 = distribution(
    "chi2",
    "The chi-squared distribution with `df` degrees of freedom.",
    "df",
    logpdf=lambda x, df: _log_gamma_density(x / 2, df / 2) - math.log(2),
    cdf=lambda x, df: gamma.cdf(x / 2, df / 2),
    sf=lambda x, df: gamma.sf(x / 2, df / 2),
    logcdf=lambda x, df: gamma.logcdf(x / 2, df / 2),
    logsf=lambda x, df: gamma.logsf(x / 2, df / 2),
)
beta = distribution(
    "beta",
    "The beta distribution.",
    "a b",
    cancels=True,
    logpdf=_log_beta_density,
    cdf=lambda x, a, b: special.betainc(a, b, _unit(x)),
    sf=lambda x, a, b: betaincc_p(a, b, _unit(x)),
    logcdf=lambda x, a, b: log_betainc_p(a, b, _unit(x)),
    logsf=lambda x, a, b: log_betaincc_p(a, b, _unit(x)),
)
gumbel_r = distribution(
    "gumbel_r",
    "The Gumbel distribution of maxima.",
    quantile="p",
    logpdf=lambda x: unless(x == -math.inf, -x - lax.exp(-x)),
    logcdf=lambda x: -lax.exp(-x),
    sf=lambda x: -lax.expm1(-lax.exp(-_at_least(-7, x))),
    logsf=lambda x: jnp.where(x > 40, -x, nn.log1mexp(lax.exp(-_at_least(-7, x)))),
    ppf=lambda p: -lax.log(-lax.log(p)),
)
gumbel_l = distribution(
    "gumbel_l",
    "The Gumbel distribution of minima.",
    quantile="p",
    logpdf=lambda x: gumbel_r.logpdf(-x),
    cdf=lambda x: gumbel_r.sf(-x),
    logcdf=lambda x: gumbel_r.logsf(-x),
    logsf=lambda x: -lax.exp(x),
    ppf=lambda p: lax.log(-lax.log1p(-p)),
)
truncnorm = distribution(
    "truncnorm",
    "The normal distribution between `a` and `b` standard deviations from `loc`.",
    "a b",
    logpdf=lambda x, a, b: _truncated(unless((x < a) | (x > b), norm.logpdf(x)), a, b),
    logcdf=lambda x, a, b: _truncated(_log_normal_mass(a, _within(x, a, b)), a, b),
    logsf=lambda x, a, b: _truncated(_log_normal_mass(_within(x, a, b), b), a, b),
)
vonmises = distribution(
    "vonmises",
    "The von Mises distribution of angles, with the concentration `kappa`.",
    "kappa",
    logpdf=lambda x, kappa: jnp.where(
        kappa < 0, math.nan, -2 * kappa * lax.sin(x / 2) ** 2 - lax.log(math.tau * special.i0e(kappa))
    ),
)
wrapcauchy = distribution("wrapcauchy", "The wrapped Cauchy distribution.", "c", logpdf=_log_wrapcauchy_density)
