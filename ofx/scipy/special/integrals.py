"""The exponential, trigonometric and dilogarithmic integrals. Section numbers are those of NIST's DLMF."""

import functools
import math

import numpy as np

import ofx.numpy as jnp
from ofx import lax
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.special.series import Formula, cases, continued_fraction, in_scipy, series
from ofx.scipy.special.arguments import floats
from ofx.scipy.special.gammas import bernoulli_numbers


def _far_expn(n: Array | int, x: Array, wanted: Array) -> Array:
    return lax.exp(-x) * continued_fraction(x + n, lambda k: (-k * (k + n - 1), x + n + 2 * k), wanted)


def _expn(order: Array, x: Array) -> Array:
    n = jnp.trunc(order)
    is_far = (x > 1) | (n > 20)

    def add_term(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:  # 8.19.8
        total, power = state
        weight = lax.select(n - 1 == k, lax.digamma(n) - lax.log(x), 1 / (n - 1 - k))
        return total + power * weight, power * -x / (k + 1)

    near = lax.fori_loop(0, 22, add_term, (jnp.zeros_like(x), jnp.ones_like(x)))[0]
    return cases(
        *(~((n >= 0) & (x >= 0)), math.nan),
        *(x == 0, 1 / lax.max(n - 1, 0)),
        *(x == math.inf, 0),
        *(n == 0, lax.exp(-x) / x),
        lax.select(is_far, _far_expn(n, x, is_far & (x > 0) & (n > 0)), near),
    )


def _expi(x: Array) -> Array:
    # The power series (6.6.1), and past where it is needed the asymptotic one (6.12.2).
    near = np.euler_gamma + lax.log(abs(x)) + x * series(lambda k: x * k / (k + 1) ** 2, (x >= -1) & (x < 45), x)
    far = series(lambda k: k / x, x >= 45, x, at_most=40) * lax.exp(x - lax.log(x))
    return cases(jnp.isinf(x), lax.max(x, 0), x < -1, -_far_expn(1, -x, x < -1), x < 45, near, far)


def _far_sici(size: Array) -> Array:
    return _far_expn(1, lax.complex(jnp.zeros_like(size), size), size > 4)


def _si(x: Array) -> Array:
    size = abs(x)
    near = size * series(lambda k: -x * x * (2 * k - 1) / (2 * k * (2 * k + 1) ** 2), size <= 4, x)
    return lax.sign(x) * cases(size <= 4, near, size == math.inf, math.pi / 2, math.pi / 2 + _far_sici(size).imag)


def _ci(x: Array) -> Array:
    size = abs(x)
    rest = series(lambda k: -x * x * k / ((2 * k + 1) * (2 * k + 2) * (k + 1)), size <= 4, x)
    near = np.euler_gamma + lax.log(size) - x * x / 4 * rest
    return cases(x == -math.inf, math.nan, size <= 4, near, size == math.inf, 0, -_far_sici(size).real)


def _spence(x: Array) -> Array:
    # Inversion and reflection (25.12.4, 25.12.6) bring x near one, where a series in its logarithm is quick.
    y = lax.select(x > 1, 1 / x, x)
    u = -lax.select(y < 0.5, lax.log1p(-y), -abs(lax.log(x)))
    coefficients = [b / math.factorial(k + 1) for k, b in enumerate(bernoulli_numbers(18))]
    near = functools.reduce(lambda total, c: (total + c) * u, coefficients[::-1], jnp.zeros_like(u))
    below = cases(y == 0, math.pi**2 / 6, y < 0.5, math.pi**2 / 6 + u * lax.log(y) - near, near)
    return cases(x == math.inf, math.nan, x > 1, -below - lax.log(x) ** 2 / 2, below)


def _spence_slope(_: Array, x: Array) -> Array:
    return lax.select(x == 1, (x - 3) / 2, lax.log(x) / lax.select(x == 1, 1, 1 - x))


def _expn_slope(result: Array, n: Array, x: Array) -> Array:
    return -lax.select(n < 1, result * (1 + 1 / x), expn_p(lax.max(n - 1, 0), x))


def _in_sici(position: int, x: np.ndarray) -> np.ndarray:
    return in_scipy("sici")(x)[position]


expn_p = Formula("expn", _expn, [lambda r, *_: jnp.zeros_like(r), _expn_slope])
expi_p = Formula("expi", _expi, [lambda _, x: lax.exp(x / 2) / x * lax.exp(x / 2)], in_scipy("expi"))
si_p = Formula("si", _si, [lambda _, x: jnp.sinc(x / math.pi)], functools.partial(_in_sici, 0))
ci_p = Formula("ci", _ci, [lambda _, x: lax.cos(x) / x], functools.partial(_in_sici, 1))
spence_p = Formula("spence", _spence, [_spence_slope], in_scipy("spence"))


def expn(n: ArrayLike, x: ArrayLike) -> Array:
    """The integral of `exp(-x * t) / t**n` from one to infinity, for whole `n`."""
    return expn_p(*floats("expn", n, x))


def exp1(x: ArrayLike) -> Array:
    """`expn(1, x)`."""
    (z,) = floats("exp1", x)
    return lax.select(z < 0, math.nan, -expi_p(-z))


def expi(x: ArrayLike) -> Array:
    """The integral of `exp(t) / t` from minus infinity to `x`."""
    return expi_p(*floats("expi", x))


def sici(x: ArrayLike) -> tuple[Array, Array]:
    """The sine and cosine integrals, whose derivatives are `sin(x) / x` and `cos(x) / x`."""
    (z,) = floats("sici", x)
    return si_p(z), ci_p(z)


def spence(x: ArrayLike) -> Array:
    """The dilogarithm of `1 - x`: the integral of `log(t) / (1 - t)` from one to `x`."""
    return spence_p(*floats("spence", x))
