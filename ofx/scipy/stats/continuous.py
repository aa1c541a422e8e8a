"""Distributions of one real number, each by the formulas of its standard form."""

import math
from typing import Any

import ofx.numpy as jnp
from ofx import lax, nn
from ofx.core.tracing.array import Array
from ofx.scipy import special
from ofx.scipy.special import log_ndtr, xlog1py, xlogy
from ofx.scipy.stats.families import Formula, distribution, unless

_LOG_PI, _LOG_TAU = math.log(math.pi), math.log(math.tau)


def _symmetric(cdf: Formula, ppf: Formula | None = None, logcdf: Formula | None = None) -> dict[str, Any]:
    """The formulas of the lower tail, with their mirror images."""
    formulas = {"cdf": cdf, "sf": lambda x, *shapes: cdf(-x, *shapes)}
    if ppf:
        formulas |= {"ppf": ppf, "isf": lambda q: -ppf(q)}
    if logcdf:
        formulas |= {"logcdf": logcdf, "logsf": lambda x: logcdf(-x)}
    return formulas


def _at_least(low: float, x: Array) -> Array:
    """Unlike `maximum`, this keeps the whole derivative at `low`."""
    return jnp.where(x < low, low, x)


def _unit(x: Array) -> Array:
    return jnp.where(x > 1, 1, _at_least(0, x))


def _log_gamma_density(x: Array, a: Array) -> Array:
    return unless((x < 0) | (x == math.inf), xlogy(a - 1, x) - x - lax.lgamma(a))


def _log_beta_density(x: Array, a: Array, b: Array) -> Array:
    inside = unless((x < 0) | (x > 1), xlogy(a - 1, x) + xlog1py(b - 1, -x) - special.betaln(a, b))
    return jnp.where((a > 0) & (b > 0), inside, math.nan)


def _cauchy_quantile(q: Array) -> Array:
    tail = jnp.sign(q - 0.5) / lax.tan(math.pi * jnp.minimum(q, 1 - q))
    return jnp.where(abs(q - 0.5) < 0.25, lax.tan(math.pi * (q - 0.5)), tail)


def _gennorm_cdf(x: Array, beta: Array) -> Array:
    tail = special.gammaincc(1 / beta, abs(x) ** beta) / 2
    return jnp.where(x == 0, 0.5 + x * lax.exp(-lax.lgamma(1 + 1 / beta)) / 2, jnp.where(x < 0, tail, 1 - tail))


def _log_normal_mass(a: Array, b: Array) -> Array:
    """The logarithm of the probability between `a` and `b`, from the tail in which it does not cancel."""
    low, high = jnp.where(a > 0, -b, a), jnp.where(a > 0, -a, b)
    in_tail = log_ndtr(high) + jnp.where(low == -math.inf, 0, nn.log1mexp(log_ndtr(high) - log_ndtr(low)))
    return unless(a == b, jnp.where(high > 0, lax.log1p(-special.ndtr(low) - special.ndtr(-high)), in_tail))


def _truncated(log_probability: Array, a: Array, b: Array) -> Array:
    return jnp.where(a < b, log_probability - _log_normal_mass(a, b), math.nan)


def _within(x: Array, a: Array, b: Array) -> Array:
    return jnp.where(x < a, a, jnp.where(x > b, b, x))


def _log_wrapcauchy_density(x: Array, c: Array) -> Array:
    inside = unless((x < 0) | (x > math.tau), lax.log((1 - c * c) / (1 + c * c - 2 * c * lax.cos(x))) - _LOG_TAU)
    return jnp.where((c > 0) & (c < 1), inside, math.nan)


norm = distribution(
    "norm",
    "The normal distribution.",
    signed_scale=True,
    logpdf=lambda x: -(x * x + _LOG_TAU) / 2,
    **_symmetric(special.ndtr, special.ndtri, log_ndtr),
)
cauchy = distribution(
    "cauchy",
    "The Cauchy distribution.",
    logpdf=lambda x: -lax.log1p(x * x) - _LOG_PI,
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
    **_symmetric(lambda x: jnp.where(x < 0, lax.exp(x) / 2, 1 - lax.exp(-x) / 2)),
)
gennorm = distribution(
    "gennorm",
    "The generalised normal distribution, with a density in proportion to `exp(-|x| ** beta)`.",
    "beta",
    logpdf=lambda x, beta: lax.log(beta / 2) - lax.lgamma(1 / beta) - abs(x) ** beta,
    **_symmetric(_gennorm_cdf),
)
t = distribution(
    "t",
    "Student's t distribution with `df` degrees of freedom.",
    "df",
    signed_scale=True,
    logpdf=lambda x, df: -(df + 1) / 2 * lax.log1p(x * x / df) - lax.log(df) / 2 - special.betaln(df / 2, 0.5),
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
)
chi2 = distribution(
    "chi2",
    "The chi-squared distribution with `df` degrees of freedom.",
    "df",
    logpdf=lambda x, df: _log_gamma_density(x / 2, df / 2) - math.log(2),
    cdf=lambda x, df: gamma.cdf(x / 2, df / 2),
    sf=lambda x, df: gamma.sf(x / 2, df / 2),
)
beta = distribution(
    "beta",
    "The beta distribution.",
    "a b",
    logpdf=_log_beta_density,
    cdf=lambda x, a, b: special.betainc(a, b, _unit(x)),
    sf=lambda x, a, b: special.betainc(b, a, 1 - _unit(x)),
)
gumbel_r = distribution(
    "gumbel_r",
    "The Gumbel distribution of maxima.",
    quantile="p",
    logpdf=lambda x: unless(x == -math.inf, -x - lax.exp(-x)),
    logcdf=lambda x: -lax.exp(-x),
    sf=lambda x: -lax.expm1(-lax.exp(-x)),
    logsf=lambda x: jnp.where(x > 40, -x, nn.log1mexp(lax.exp(-x))),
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
