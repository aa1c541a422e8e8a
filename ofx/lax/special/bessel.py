"""The modified Bessel functions of orders zero and one, scaled by `exp(-|x|)`."""

from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.primitives import elementwise as lax
from ofx.lax.special.series import Formula, fit, in_scipy

# Up to here each function is fitted in x, and beyond in 1 / x. The factors make what is fitted nearly level.
_SEAM = 8.0
_I0E, _I1E = in_scipy("i0e"), in_scipy("i1e")
_near_i0e = fit(lambda u: _I0E(_SEAM * u) * (1 + 2 * u))
_near_i1e = fit(lambda u: _I1E(_SEAM * u) * (1 + 4 * u) ** 2 / u)
_far_i0e = fit(lambda u: _I0E(_SEAM / u) / u**0.5)
_far_i1e = fit(lambda u: _I1E(_SEAM / u) / u**0.5)


def _i0e(x: Array) -> Array:
    u = abs(x) / _SEAM
    return lax.select(u <= 1, _near_i0e(u) / (1 + 2 * u), _far_i0e(1 / u) * lax.rsqrt(u))


def _i1e(x: Array) -> Array:
    u = abs(x) / _SEAM
    return lax.sign(x) * lax.select(u <= 1, _near_i1e(u) * u / (1 + 4 * u) ** 2, _far_i1e(1 / u) * lax.rsqrt(u))


def _i1e_slope(result: Array, x: Array) -> Array:
    quotient = lax.select(x == 0, 0.5, result / lax.select(x == 0, 1, x))
    return bessel_i0e(x) - lax.sign(x) * result - quotient


bessel_i0e_p = Formula("bessel_i0e", _i0e, [lambda r, x: bessel_i1e(x) - lax.sign(x) * r], _I0E, is_stable=True)
bessel_i1e_p = Formula("bessel_i1e", _i1e, [_i1e_slope], _I1E, is_stable=True)


def bessel_i0e(x: ArrayLike) -> Array:
    """`exp(-|x|)` times the modified Bessel function of the first kind and of order zero."""
    return bessel_i0e_p(x)


def bessel_i1e(x: ArrayLike) -> Array:
    """`exp(-|x|)` times the modified Bessel function of the first kind and of order one."""
    return bessel_i1e_p(x)
