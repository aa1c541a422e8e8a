"""Functions of real numbers, each with its definition in mpmath and the arguments to try it on."""

import functools
import math

import mpmath as mp

import ofx.numpy as jnp
from ofx import lax, nn
from ofx.scipy import special, stats
from tests.accuracy.sweep import Case

INF = math.inf


def positive(limits):
    """From the least normal numbers to the greatest, with some on each side of where squares leave the range."""
    top, cliff = float(limits.max), math.log(limits.max)
    large = [10, 20, cliff / 2 + 1, cliff - 1, cliff + 0.4, 1e3, 1e6, top**0.27, top**0.4, top**0.55, top / 1.5]
    return [8 / top, top**-0.55, top**-0.3, 1e-4, 0.1, 0.5, 1 - 1e-4, 1, 1 + 1e-4, 2, 3.7, *large]


def finite(limits):
    return [0, *positive(limits), *[-x for x in positive(limits)]]


def real(limits):
    return [*finite(limits), INF, -INF]


def unit(limits):
    return [*[x for x in positive(limits) if x < 1], 0.3, 0.75, 1 - float(limits.eps)]


def signed_unit(limits):
    return [0, *unit(limits), *[-x for x in unit(limits)]]


def few(limits):
    top = float(limits.max)
    return [top**-0.6, 1e-4, 1, 2.5, 1e4, top**0.6]


def few_signed(limits):
    return [0, *few(limits), *[-x for x in few(limits)[::2]], float(limits.max) / 1.5]


def moderate(limits):
    return [x for x in finite(limits) if abs(x) <= 1e3]


def sizes(limits):
    return [x for x in positive(limits) if x <= 1e6]


SHAPES = [1e-20, 1e-3, 1, 2.5, 40, 1e6]
SMALL_SHAPES = [1e-20, 1e-3, 1, 2.5, 300]
SHARES = [1e-20, 1e-3, 0.25, 0.5, 0.999]
SIGNED_SIZES = [-1e30, -1e6, -2.5, 0, 1e-20, 1, 1e4, 1e20]
COUNTS = [0, 1, 7, 1e3, 1e7]


def exp(x):
    """mpmath would try to write out the exponent of `exp(exp(1e30))`."""
    return mp.exp(max(min(x, mp.ldexp(1, 2300)), -mp.ldexp(1, 2300)))


def sigmoid(x):
    return 1 / (1 + exp(-x))


def softplus(x):
    return max(x, 0) + mp.log1p(exp(-abs(x)))


def erfcx(x):
    if x < 1e6:
        return exp(x * x) * erfc(x)
    return sum(mp.fac2(2 * k - 1) / (-2 * x * x) ** k for k in range(12)) / (x * mp.sqrt(mp.pi))


def erfc(x):
    return mp.erfc(x) if abs(x) < 1e6 else exp(-x * x) * erfcx(x) if x > 0 else 2 - erfc(-x)


def ndtr(x):
    return erfc(-x / mp.sqrt(2)) / 2


def log_ndtr(x):
    return mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2 if x < 0 else mp.log1p(-ndtr(-x))


def ndtri(p):
    if p > 0.5:
        return -ndtri(1 - p)
    x = -mp.sqrt(-2 * mp.log(2 * p))
    for _ in range(14):
        x -= (log_ndtr(x) - mp.log(p)) * ndtr(x) / mp.npdf(x)
    return x


def log1mexp(x):
    return mp.log(-mp.expm1(-x)) if x < 1 else mp.log1p(-exp(-x))


def lgamma(x):
    return mp.loggamma(x).real


def betaln(a, b):
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def log_choose(n, k):
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def lower_gamma(a, x):
    return mp.gammainc(a, 0, x, regularized=True) if x < a + 1 else 1 - upper_gamma(a, x)


def upper_gamma(a, x):
    return 1 - lower_gamma(a, x) if x < a + 1 else x**a * exp(-x) * mp.hyperu(1, 1 + a, x) / mp.gamma(a)


def betainc(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


def logs(lower, upper):
    """The logarithms of two tails that sum to one."""
    return {
        "cdf": lower,
        "sf": upper,
        "logcdf": lambda *xs: mp.log(p) if (p := lower(*xs)) < 0.5 else mp.log1p(-upper(*xs)),
        "logsf": lambda *xs: mp.log(p) if (p := upper(*xs)) < 0.5 else mp.log1p(-lower(*xs)),
    }


def normal_mass(a, b):
    return ndtr(b) - ndtr(a) if a < 0 else ndtr(-a) - ndtr(-b)


CASES = {}


def add(module, *domains, **definitions):
    for name, exact in definitions.items():
        key = f"{module.__name__.rpartition('.')[2]}.{name}"
        CASES[key] = Case(getattr(module, name), exact, domains)


def density(module, *domains, logpdf):
    add(module, *domains, logpdf=logpdf, pdf=lambda *xs: exp(logpdf(*xs)))


def of_counts(module, counts, *domains, logpmf):
    """Counts have no derivatives, so each is a case of its own."""
    for given in counts:
        CASES[f"{module.__name__.rpartition('.')[2]}.logpmf{given}".replace(" ", "")] = Case(
            lambda *xs, given=given: module.logpmf(*map(float, given), *xs),
            lambda *xs, given=given: logpmf(*map(mp.mpf, given), *xs),
            domains,
        )


add(
    jnp, real, exp=exp, exp2=lambda x: exp(x * mp.ln2), expm1=mp.expm1, sinh=mp.sinh, cosh=mp.cosh, tanh=mp.tanh,
    arctan=mp.atan, arcsinh=mp.asinh, reciprocal=lambda x: 1 / x,
    square=lambda x: x * x, sinc=mp.sincpi, i0=lambda x: mp.besseli(0, x),
)  # fmt: skip
add(jnp, finite, sin=mp.sin, cos=mp.cos, tan=mp.tan)
add(
    jnp, positive, sqrt=mp.sqrt, cbrt=mp.cbrt, log=mp.log, log2=lambda x: mp.log(x, 2), log10=mp.log10, arccosh=mp.acosh
)
add(jnp, finite, log1p=mp.log1p)
add(jnp, signed_unit, arcsin=mp.asin, arccos=mp.acos, arctanh=mp.atanh)
add(
    jnp, few_signed, few_signed, divide=lambda x, y: x / y, hypot=mp.hypot,
    arctan2=lambda y, x: mp.atan2(y, x) if x or y else mp.nan, logaddexp=lambda x, y: y + softplus(x - y),
    logaddexp2=lambda x, y: y + softplus((x - y) * mp.ln2) / mp.ln2,
)  # fmt: skip
add(jnp, few, [-2, -0.5, 0, 1e-20, 0.5, 1, 2, 3.3], power=mp.power)
add(lax, positive, rsqrt=lambda x: 1 / mp.sqrt(x))
for power in (-3, -2, 3):
    CASES[f"lax.integer_pow({power})"] = Case(lambda x, n=power: x**n, lambda x, n=power: x**n, (finite,))

add(
    nn, real, sigmoid=sigmoid, softplus=softplus, log_sigmoid=lambda x: -softplus(-x), silu=lambda x: x * sigmoid(x),
    mish=lambda x: x * mp.tanh(softplus(x)), elu=lambda x: x if x > 0 else mp.expm1(x),
    celu=lambda x: x if x > 0 else mp.expm1(x), soft_sign=lambda x: x / (1 + abs(x)),
    squareplus=lambda x: (x + mp.hypot(x, 2)) / 2 if x > 0 else 2 / (mp.hypot(x, 2) - x),
    sparse_plus=lambda x: 0 if x < -1 else x if x > 1 else (x + 1) ** 2 / 4,
    hard_silu=lambda x: x * min(max(x + 3, 0), 6) / 6, hard_sigmoid=lambda x: min(max(x + 3, 0), 6) / mp.mpf(6),
)  # fmt: skip
# The approximation by tanh makes no claim to the digits of the left tail.
add(
    nn, lambda limits: [x for x in real(limits) if not -40 < x < -3],
    gelu=lambda x: x * sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)),
)  # fmt: skip
CASES["nn.gelu(exact)"] = Case(lambda x: nn.gelu(x, False), lambda x: x * ndtr(x), (real,))
add(nn, positive, log1mexp=log1mexp)

add(
    special, real, erf=lambda x: mp.erf(x) if abs(x) < 1 else 1 - erfc(x), erfc=erfc, erfcx=erfcx, ndtr=ndtr,
    log_ndtr=log_ndtr, i0=lambda x: mp.besseli(0, x), i1=lambda x: mp.besseli(1, x),
    i0e=lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), i1e=lambda x: mp.besseli(1, x) * mp.exp(-abs(x)),
    dawsn=lambda x: x * mp.hyp1f1(1, 1.5, -x * x),
)  # fmt: skip
add(special, finite, gamma=mp.gamma, gammaln=lgamma, digamma=mp.digamma)
add(special, lambda limits: [x for x in finite(limits) if not 709 < x < 720], expi=mp.ei)
add(special, positive, entr=lambda x: -x * mp.log(x), exp1=mp.e1, factorial=mp.factorial)
add(special, sizes, spence=lambda x: mp.polylog(2, 1 - x).real)
add(special, unit, logit=lambda p: mp.log(p / (1 - p)), ndtri=ndtri)
add(special, signed_unit, erfinv=mp.erfinv)
add(special, few_signed, few, xlogy=lambda x, y: x * mp.log(y), xlog1py=lambda x, y: x * mp.log1p(y))
add(special, few, few, rel_entr=lambda p, q: p * mp.log(p / q), kl_div=lambda p, q: p * mp.log(p / q) - p + q)
add(special, few, few, betaln=betaln, beta=lambda a, b: exp(betaln(a, b)))
add(special, [-2.5, *SHAPES], [0, 1e-10, 0.5, 2, 30], poch=mp.rf)
add(special, [0, 1, 30, 1e3, 1e7], [0, 1, 2.5, 20], comb=lambda n, k: mp.binomial(n, k) if 0 <= k <= n else mp.nan)
add(
    special, few, [-2, 0, 1e-20, 1e-4, 0.5, 1.7],
    boxcox=lambda x, p: mp.expm1(p * mp.log(x)) / p if p else mp.log(x),
    boxcox1p=lambda x, p: mp.expm1(p * mp.log1p(x)) / p if p else mp.log1p(x),
)  # fmt: skip
add(special, SMALL_SHAPES, [1e-20, 1e-3, 1, 3, 300, 1e20], gammainc=lower_gamma, gammaincc=upper_gamma)
add(special, SMALL_SHAPES, SMALL_SHAPES, [1e-20, 0.25, 0.999], betainc=betainc)
add(special, [1.001, 2, 30], [1e-3, 1, 40, 1e7], zeta=mp.zeta)
add(special, [-2, 0.3, 8.2], [0.5, 3, 100], [-1e3, -20, 0, 1e-10, 2, 60], hyp1f1=mp.hyp1f1)
add(special, [0.5, 6], [1.3], [0.7, 9.1], [-1e4, -1, 0, 0.5, 0.99], hyp2f1=mp.hyp2f1)
for part, (sine, fresnel) in enumerate([(mp.si, mp.fresnels), (mp.ci, mp.fresnelc)]):
    CASES[f"special.sici[{part}]"] = Case(lambda x, i=part: special.sici(x)[i], sine, (finite,))
    CASES[f"special.fresnel[{part}]"] = Case(lambda x, i=part: special.fresnel(x)[i], fresnel, (moderate,))
for n in (1, 4):
    CASES[f"special.polygamma({n})"] = Case(lambda x, n=n: special.polygamma(n, x), lambda x, n=n: mp.psi(n, x), (few,))
    CASES[f"special.expn({n})"] = Case(
        lambda x, n=n: special.expn(n, x), lambda x, n=n: mp.expint(n, x), (SMALL_SHAPES,)
    )

density(stats.norm, real, logpdf=lambda x: -(x * x + mp.log(2 * mp.pi)) / 2)
add(stats.norm, real, logsf=lambda x: log_ndtr(-x))
density(stats.cauchy, real, logpdf=lambda x: -mp.log(mp.pi * (1 + x * x)))
add(
    stats.cauchy,
    [-INF, -1e18, -1e6, -2.5, 0, 1e-20, 1e4, 1e18, INF],
    **logs(lambda x: mp.atan2(1, -x) / mp.pi, lambda x: mp.atan2(1, x) / mp.pi),
)
add(stats.cauchy, unit, ppf=lambda q: -mp.cospi(q) / mp.sinpi(q))
density(stats.logistic, real, logpdf=lambda x: -softplus(x) - softplus(-x))
add(stats.logistic, real, **logs(sigmoid, lambda x: sigmoid(-x)))
density(stats.laplace, real, logpdf=lambda x: -abs(x) - mp.ln2)
laplace_cdf = lambda x: exp(x) / 2 if x < 0 else 1 - exp(-x) / 2  # noqa: E731
add(stats.laplace, real, **logs(laplace_cdf, lambda x: laplace_cdf(-x)))
density(stats.gennorm, few_signed, [0.5, 2, 7], logpdf=lambda x, b: mp.log(b / 2) - lgamma(1 / b) - abs(x) ** b)
gennorm_cdf = lambda x, b: upper_gamma(1 / b, (-x) ** b) / 2 if x <= 0 else 1 - gennorm_cdf(-x, b)  # noqa: E731
add(stats.gennorm, [-1e3, -3, -1e-20, 0.5, 4], [0.7, 3], **logs(gennorm_cdf, lambda x, b: gennorm_cdf(-x, b)))
log_t_density = lambda x, n: -(n + 1) / 2 * mp.log1p(x * x / n) - mp.log(n) / 2 - betaln(n / 2, 0.5)  # noqa: E731
add(stats.t, SIGNED_SIZES, SHAPES[1:], logpdf=log_t_density)
add(stats.expon, positive, **logs(lambda x: -mp.expm1(-x), lambda x: exp(-x)))
add(stats.expon, unit, ppf=lambda q: -mp.log1p(-q))
density(stats.pareto, [1.001, 3, 1e30], SHAPES[1:], logpdf=lambda x, b: mp.log(b) - (b + 1) * mp.log(x))
add(stats.pareto, [1.001, 3, 1e30], SHAPES, **logs(lambda x, b: -mp.expm1(-b * mp.log(x)), lambda x, b: x**-b))
log_gamma_density = lambda x, a: (a - 1) * mp.log(x) - x - lgamma(a)  # noqa: E731
density(stats.gamma, [*SHAPES, 1e30], SHAPES, logpdf=log_gamma_density)
density(stats.chi2, SHAPES, SHAPES, logpdf=lambda x, n: log_gamma_density(x / 2, n / 2) - mp.ln2)
add(
    stats.gamma, [1e-20, 1, 50, 300, 1e4], SMALL_SHAPES[1:],
    **logs(lambda x, a: lower_gamma(a, x), lambda x, a: upper_gamma(a, x)),
)  # fmt: skip
add(
    stats.chi2, [1e-20, 1, 1e4], [1, 300],
    **logs(lambda x, n: lower_gamma(n / 2, x / 2), lambda x, n: upper_gamma(n / 2, x / 2)),
)  # fmt: skip
density(
    stats.beta, SHARES, SHAPES[1:], SHAPES[1:],
    logpdf=lambda x, a, b: (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - betaln(a, b),
)  # fmt: skip
add(
    stats.beta, [1e-20, 0.25, 0.999], [1e-3, 2.5, 300], [0.5, 300],
    **logs(lambda x, a, b: betainc(a, b, x), lambda x, a, b: betainc(b, a, 1 - x)),
)  # fmt: skip
density(stats.gumbel_r, real, logpdf=lambda x: -x - exp(-x))
add(stats.gumbel_r, moderate, **logs(lambda x: exp(-exp(-x)), lambda x: -mp.expm1(-min(exp(-x), 1e4))))
add(stats.gumbel_r, unit, ppf=lambda p: -mp.log(-mp.log(p)))
add(stats.gumbel_l, unit, ppf=lambda p: mp.log(-mp.log1p(-p)))
for a, b in (-1, 2), (-1e-4, 1e-4), (30, 31), (-INF, -200), (5, 5.015625), (-40, INF):
    inside = [a + 0.01 if b == INF else b - 0.01 if a == -INF else a + (b - a) / 4, 3 if b == INF else b - 2**-16]
    low, high = (mp.mpf(max(min(x, 1e9), -1e9)) for x in (a, b))
    for name, exact in {
        "logpdf": lambda x, a=low, b=high: mp.log(mp.npdf(x) / normal_mass(a, b)),
        "cdf": lambda x, a=low, b=high: normal_mass(a, x) / normal_mass(a, b),
        "logsf": lambda x, a=low, b=high: mp.log(normal_mass(x, b) / normal_mass(a, b)),
    }.items():
        function = functools.partial(getattr(stats.truncnorm, name), a=a, b=b)
        CASES[f"truncnorm.{name}({a},{b})"] = Case(function, exact, (inside,))
density(
    stats.vonmises, [0, 1e-4, 1, 3], [1e-20, 1, 1e3, 1e8],
    logpdf=lambda x, k: k * mp.cos(x) - mp.log(2 * mp.pi * mp.besseli(0, k)),
)  # fmt: skip
density(
    stats.wrapcauchy, [1e-4, 1, 6], [1e-20, 0.5, 0.9999],
    logpdf=lambda x, c: mp.log((1 - c * c) / (1 + c * c - 2 * c * mp.cos(x)) / (2 * mp.pi)),
)  # fmt: skip

of_counts(
    stats.poisson, [(k,) for k in COUNTS], [*SHAPES, 1e3, 1e7], logpmf=lambda k, m: k * mp.log(m) - m - lgamma(k + 1)
)
of_counts(stats.geom, [(1,), (1e7,)], SHARES, logpmf=lambda k, p: (k - 1) * mp.log1p(-p) + mp.log(p))
of_counts(
    stats.binom, [(0, 5), (5, 5), (3, 1e7), (5e6, 1e7)], SHARES,
    logpmf=lambda k, n, p: log_choose(n, k) + k * mp.log(p) + (n - k) * mp.log1p(-p),
)  # fmt: skip
of_counts(
    stats.nbinom, [(0,), (3,), (1e6,)], SHAPES, SHARES,
    logpmf=lambda k, n, p: log_choose(k + n - 1, k) + n * mp.log(p) + k * mp.log1p(-p),
)  # fmt: skip
of_counts(
    stats.betabinom, [(1, 5), (3, 7), (5e5, 1e6)], SHAPES[1:], SHAPES[1:],
    logpmf=lambda k, n, a, b: log_choose(n, k) + betaln(k + a, n - k + b) - betaln(a, b),
)  # fmt: skip

# With parameters of millions, the terms of these cancel by seven of float64's digits.
for name in CASES:
    if name.startswith(("t.logpdf", "beta.logpdf", "beta.pdf", "binom.", "nbinom.", "betabinom.")):
        CASES[name] = CASES[name]._replace(finest=1e-10)
