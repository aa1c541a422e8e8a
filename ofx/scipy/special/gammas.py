"""The gamma function and its relatives."""

import math
import operator
from fractions import Fraction

import ofx.numpy as jnp
from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.special.functions import BERNOULLI
from ofx.lax.special.logarithms import log_beta_p, log_rising
from ofx.lax.special.series import Formula, cases, in_scipy
from ofx.numpy.promotion import doubled, inexact, restored
from ofx.scipy.special.arguments import floats
from ofx.transforms.jit.jitted import jit


def _is_pole(x: Array) -> Array:
    return (x <= 0) & (x == lax.floor(x))


def gammaln(x: ArrayLike) -> Array:
    """The logarithm of the absolute value of the gamma function."""
    return lax.lgamma(*floats("gammaln", x))


def gammasgn(x: ArrayLike) -> Array:
    """The sign of the gamma function, which is NaN at the negative integers."""
    (z,) = floats("gammasgn", x)
    is_negative = jnp.signbit(z) & ((lax.floor(z) % 2 != 0) | (z == 0))
    return cases(jnp.isnan(z) | (_is_pole(z) & (z != 0)), math.nan, is_negative, -1, jnp.ones_like(z))


gamma_p = Formula(
    "gamma", lambda x: gammasgn(x) * lax.exp(lax.lgamma(x)), [lambda r, x: r * digamma(x)], in_scipy("gamma")
)


def gamma(x: ArrayLike) -> Array:
    """The gamma function, of real or complex numbers."""
    z = inexact(x)
    return lax.exp(loggamma(z)) if z.dtype.kind == "c" else gamma_p(z)


def loggamma(x: ArrayLike) -> Array:
    """The principal branch of the logarithm of the gamma function. For negative real numbers it is NaN."""
    z = inexact(x)
    return _complex_log_gamma(z) if z.dtype.kind == "c" else lax.select(z < 0, math.nan, lax.lgamma(z))


@jit
def _complex_log_gamma(given: Array) -> Array:
    # Mirror into the upper right quadrant, step away from the origin, then sum Stirling's series.
    is_below, is_left = jnp.signbit(given.imag), given.real < 0
    z = lax.select(is_below, given.conj(), given).astype(dtypes.complex128)
    w = lax.select(is_left, 1 - z, z)
    far = w + 10
    tail = sum(b / (2 * k * (2 * k - 1)) * (1 / far) ** (2 * k - 1) for k, b in enumerate(BERNOULLI, 1))
    right = (far - 0.5) * lax.log(far) - far + math.log(2 * math.pi) / 2 + tail - sum(lax.log(w + k) for k in range(10))
    log_sine = lax.log(-lax.expm1(2j * math.pi * (z - jnp.round(z.real)))) - 1j * math.pi * (z - 0.5)
    result = lax.select(is_left, math.log(2 * math.pi) - log_sine - right, right)
    result = lax.select(is_below, result.conj(), result).astype(given.dtype)
    return lax.select(_is_pole(given.real) & (given.imag == 0), complex(math.nan, math.nan), result)


def digamma(x: ArrayLike) -> Array:
    """The derivative of `gammaln`."""
    return lax.digamma(*floats("digamma", x))


def polygamma(n: ArrayLike, x: ArrayLike) -> Array:
    """The `n`-th derivative of `digamma`, for integers `n`."""
    if not dtypes.is_integer(jnp.result_type(n)):
        raise ValueError(f"The order of polygamma must be an integer, not {jnp.result_type(n)}.")
    if isinstance(n, int):
        return lax.polygamma(n, *floats("polygamma", x))
    order, z = floats("polygamma", n, x)
    size = gamma(doubled(order) + 1) * lax.zeta(lax.max(doubled(order), 1) + 1, doubled(z))
    higher = (2 * (order % 2) - 1) * restored(size, z)
    return cases(order < 0, math.nan, order == 0, lax.digamma(z), higher)


def multigammaln(a: ArrayLike, d: int) -> Array:
    """The logarithm of the multivariate gamma function in `d` dimensions."""
    (x,), d = floats("multigammaln", a), operator.index(d)
    halves = lax.expand_dims(jnp.arange(d, dtype=x.dtype) / 2, range(x.ndim))
    return lax.lgamma(x[..., None] - halves).sum(-1) + d * (d - 1) / 4 * math.log(math.pi)


def factorial(n: ArrayLike, exact: bool = False) -> Array:
    """`gamma(n + 1)`, or zero for negative `n`."""
    if exact:
        raise NotImplementedError("factorial gives floats. For exact integers, use math.factorial.")
    (x,) = floats("factorial", n)
    return lax.select(x < 0, 0, gamma(x + 1))


def _rising(z: Array, m: Array) -> Array:
    # Where both ends are poles, the product reads the same from the other end, but for its sign.
    is_mirrored = _is_pole(z) & _is_pole(z + m)
    start = lax.select(is_mirrored, 1 - z - m, z)
    sign = lax.select(is_mirrored, 1 - 2 * (m % 2), gammasgn(z) * gammasgn(z + m))
    regular = sign * lax.exp(log_rising(start, m))
    # The reciprocal of the gamma function crosses zero at -n with a slope of n! and alternating signs.
    slope = (1 - 2 * (lax.floor(z) % 2)) * gammasgn(z + m) * lax.exp(lax.lgamma(1 - z) + lax.lgamma(z + m))
    at_root = lax.stop_gradient(jnp.nan_to_num(slope)) * (z - lax.floor(z))
    return cases((m == 0) & jnp.isinf(z), 1, _is_pole(start), at_root, _is_pole(start + m), math.inf, regular)


poch_p = Formula("poch", _rising, reference=in_scipy("poch"))


def poch(z: ArrayLike, m: ArrayLike) -> Array:
    """The rising factorial, `gamma(z + m) / gamma(z)`."""
    return poch_p(*floats("poch", z, m))


def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """The logarithm of the absolute value of `beta`."""
    return log_beta_p(*floats("betaln", a, b))


def beta(a: ArrayLike, b: ArrayLike) -> Array:
    """`gamma(a) * gamma(b) / gamma(a + b)`."""
    x, y = floats("beta", a, b)
    small, large = jnp.minimum(x, y), jnp.maximum(x, y)
    # A pole above the line may cancel one below.
    cancels = _is_pole(small) & (large > 0) & _is_pole(x + y)
    cancelled = (1 - 2 * (large % 2)) * lax.exp(betaln(1 - x - y, large))
    regular = gammasgn(x) * gammasgn(y) * gammasgn(x + y) * lax.exp(betaln(x, y))
    return cases(cancels, cancelled, _is_pole(x) | _is_pole(y), math.inf, _is_pole(x + y), 0, regular)


def comb(N: ArrayLike, k: ArrayLike, *, repetition: bool = False) -> Array:
    """The number of ways to choose `k` of `N` things, as a float."""
    n, chosen = floats("comb", N, k)
    if repetition:
        return lax.select((chosen == 0) & (n >= 0), 1, comb(n + chosen - 1, chosen))
    total, part = doubled(n), doubled(chosen)
    count = lax.exp(-betaln(total - part + 1, part + 1) - lax.log1p(total))
    return lax.select((chosen > n) | (chosen < 0), 0, restored(count, n + chosen))


def gammainc(a: ArrayLike, x: ArrayLike) -> Array:
    """The regularised lower incomplete gamma function."""
    return lax.igamma(*floats("gammainc", a, x))


def gammaincc(a: ArrayLike, x: ArrayLike) -> Array:
    """The regularised upper incomplete gamma function."""
    return lax.igammac(*floats("gammaincc", a, x))


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The regularised incomplete beta function."""
    return lax.betainc(*floats("betainc", a, b, x))


def zeta(x: ArrayLike, q: ArrayLike | None = None) -> Array:
    """Hurwitz's zeta function for `x` above one, the sum of `(n + q) ** -x`. Without `q`, Riemann's."""
    return lax.zeta(*floats("zeta", x, 1 if q is None else q))


def bernoulli_numbers(n: int) -> list[float]:
    numbers = [Fraction(1)]
    for m in range(1, n + 1):
        numbers.append(-sum((math.comb(m + 1, k) * b for k, b in enumerate(numbers) if b), Fraction()) / (m + 1))
    return [float(b) if abs(b) < 1e308 else math.inf if b > 0 else -math.inf for b in numbers]


def bernoulli(n: int) -> Array:
    """The Bernoulli numbers from the zeroth to the `n`-th."""
    if (n := operator.index(n)) < 0:
        raise ValueError(f"bernoulli needs an n of 0 or more, not {n}.")
    return jnp.asarray(bernoulli_numbers(n))
