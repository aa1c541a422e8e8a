"""The error function, the normal distribution's integrals, and their continuations to the complex plane."""

import functools
import math
from typing import Any

import numpy as np

import ofx.numpy as jnp
from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.special.normal import erfcx_p, log_ndtr_p, ndtri_p
from ofx.lax.special.series import Formula, cases, in_scipy
from ofx.numpy.promotion import doubled, inexact, restored, widened
from ofx.scipy.special.arguments import floats
from ofx.transforms.custom import custom_jvp
from ofx.transforms.jit.jitted import jit

_ROOT_HALF, _ROOT_PI, _ROOT_TAU = math.sqrt(0.5), math.sqrt(math.pi), math.sqrt(math.tau)


def erf(x: ArrayLike) -> Array:
    """The error function."""
    return lax.erf(*floats("erf", x))


def erfc(x: ArrayLike) -> Array:
    """`1 - erf(x)`, accurate for large `x`."""
    return lax.erfc(*floats("erfc", x))


def erfinv(x: ArrayLike) -> Array:
    """The inverse of `erf`."""
    return lax.erf_inv(*floats("erfinv", x))


def _owens_t(h: Array, a: Array) -> Array:
    # Gauss-Legendre quadrature serves slopes up to one. A steeper one is mirrored in the diagonal.
    height, slope = abs(h), abs(a)
    is_steep, other = slope > 1, lax.select(h == 0, 0, height * slope)
    scale = lax.select(is_steep, other, height)
    end = lax.min(lax.select(is_steep, 1 / slope, slope), 9 / scale)
    # The integrand is even, so half of the nodes do.
    nodes, weights = (x[20:].tolist() for x in np.polynomial.legendre.leggauss(40))
    spreads = [1 + (end * node) ** 2 for node in nodes]
    flat = end / math.tau * sum(w * lax.exp(scale * scale * s / -2) / s for w, s in zip(weights, spreads))
    first, second = ndtr(-height), ndtr(-other)
    return lax.sign(a) * lax.select(is_steep, (first + second) / 2 - first * second - flat, flat)


owens_t_p = Formula(
    "owens_t",
    _owens_t,
    [
        lambda _, h, a: -lax.exp(-h * h / 2) * lax.erf(a * h * _ROOT_HALF) / (2 * _ROOT_TAU),
        lambda _, h, a: lax.exp(-h * h * (1 + a * a) / 2) / (math.tau * (1 + a * a)),
    ],
    in_scipy("owens_t"),
)


def erfcx(x: ArrayLike) -> Array:
    """`exp(x**2) * erfc(x)`, without overflow."""
    z = inexact(x)
    return wofz(1j * z) if z.dtype in dtypes.COMPLEX else erfcx_p(z)


def ndtr(x: ArrayLike) -> Array:
    """The share of the standard normal distribution that lies below `x`."""
    (z,) = floats("ndtr", x)
    return restored(lax.erfc(widened(z) * -_ROOT_HALF) / 2, z)


def log_ndtr(x: ArrayLike, series_order: int = 3) -> Array:
    """`log(ndtr(x))`, accurate in both tails whatever the `series_order`."""
    return log_ndtr_p(*floats("log_ndtr", x))


def ndtri(p: ArrayLike) -> Array:
    """The inverse of `ndtr`."""
    return ndtri_p(*floats("ndtri", p))


def owens_t(h: ArrayLike, a: ArrayLike) -> Array:
    """Owen's T: the probability that `X > h` and `0 < Y < a * X`, for independent standard normal numbers."""
    return owens_t_p(*floats("owens_t", h, a))


@functools.cache
def _weideman(terms: int = 44) -> tuple[float, list[float]]:
    """The scale and polynomial of J. Weideman, "Computation of the complex error function" (1994)."""
    scale, angles = math.sqrt(terms * _ROOT_HALF), np.arange(1 - 2 * terms, 2 * terms) * (np.pi / (2 * terms))
    squares = (scale * np.tan(angles / 2)) ** 2
    samples = np.exp(-squares) * (scale**2 + squares)
    return scale, (np.cos(np.arange(terms, 0, -1)[:, None] * angles) @ samples / (4 * terms)).tolist()


@custom_jvp
@jit
def _faddeeva(z: Array) -> Array:
    scale, coefficients = _weideman()
    is_below = z.imag < 0
    turned = 1j * lax.select(is_below, -z, z)
    inverse = 1 / (scale - turned)
    ratio = (scale + turned) * inverse
    polynomial = jnp.full_like(z, coefficients[0])
    for coefficient in coefficients[1:]:
        polynomial = polynomial * ratio + coefficient
    above = lax.select(jnp.isinf(z), 0, (2 * polynomial * inverse + 1 / _ROOT_PI) * inverse)
    return lax.select(is_below, 2 * lax.exp(-z * z) - above, above)


@_faddeeva.defjvp
def _faddeeva_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    result = _faddeeva(*primals)
    return result, tangents[0] * (2j / _ROOT_PI - 2 * primals[0] * result)


def wofz(z: ArrayLike) -> Array:
    """The Faddeeva function, `exp(-z**2) * erfc(-1j * z)`."""
    x = inexact(z)
    return _faddeeva(x.astype(dtypes.complex128)).astype(jnp.promote_types(x.dtype, dtypes.complex64))


def dawsn(x: ArrayLike) -> Array:
    """Dawson's integral: `exp(-x**2)` times the integral of `exp(t**2)` from zero to `x`."""
    (z,) = floats("dawsn", x)
    wide = doubled(z)
    is_far = abs(wide) > 30
    near = _faddeeva(lax.select(is_far, 0, wide).astype(dtypes.complex128)).imag * (_ROOT_PI / 2)
    # The asymptotic series, whose derivatives do not cancel.
    inverse = 1 / lax.select(is_far, wide, 1)
    far = functools.reduce(lambda rest, k: 1 + rest * (k - 0.5) * inverse**2, range(7, 0, -1), jnp.ones_like(wide))
    return restored(lax.select(is_far, far * inverse / 2, near), z)


def fresnel(x: ArrayLike) -> tuple[Array, Array]:
    """Fresnel's integrals S and C: those of the sine and the cosine of `pi / 2 * t**2` from zero to `x`."""
    return _fresnel(inexact(x))


@custom_jvp
@jit
def _fresnel(x: Array) -> tuple[Array, Array]:
    given = x.astype(dtypes.complex128)
    sign = lax.select(given.real < 0, -1.0, 1.0)
    z = lax.select(given.real < 0, -given, given)
    phase = math.pi / 2 * z * z
    # C + iS and C - iS are error functions along the two diagonals.
    plus = (1 + 1j) / 2 * (1 - lax.exp(1j * phase) * _faddeeva((1 + 1j) * (_ROOT_PI / 2) * z))
    minus = (1 - 1j) / 2 * (1 - lax.exp(-1j * phase) * _faddeeva((-1 + 1j) * (_ROOT_PI / 2) * z))

    def finish(odd: int, far: Array) -> Array:
        terms = [(-1) ** k / (math.factorial(2 * k + odd) * (4 * k + 2 * odd + 1)) for k in range(11, -1, -1)]
        near = z * phase**odd * jnp.polyval(jnp.asarray(terms, z.dtype), phase * phase)
        result = cases(abs(z) < 1, near, (z.real > 1e16) & (z.imag == 0), 0.5, far) * sign
        return restored(result if x.dtype.kind == "c" else result.real, x)

    return finish(1, (plus - minus) * -0.5j), finish(0, (plus + minus) / 2)


@_fresnel.defjvp
def _fresnel_jvp(primals: Any, tangents: Any) -> Any:
    phase = math.pi / 2 * primals[0] ** 2
    return _fresnel(*primals), (tangents[0] * lax.sin(phase), tangents[0] * lax.cos(phase))
