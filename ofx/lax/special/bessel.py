"""The modified Bessel functions of orders zero and one, plain and scaled by `exp(-|x|)`."""

from collections.abc import Callable

import numpy as np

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
    near = _near_i1e(u) * (x / _SEAM) / (1 + 4 * u) ** 2
    return lax.select(u <= 1, near, lax.sign(x) * _far_i1e(1 / u) * lax.rsqrt(u))


def _unscaled(scaled: Callable[[Array], Array], x: Array) -> Array:
    # In two halves, since the exponential overflows before the function does.
    half = lax.exp(abs(x) / 2)
    return half * scaled(lax.clamp(-1e4, x, 1e4)) * half


def _on_host(scaled: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """`_unscaled` in NumPy. SciPy's own functions overflow early."""
    return lambda x: np.exp(abs(x) / 2) * scaled(np.clip(x, -1e4, 1e4)) * np.exp(abs(x) / 2)


def _i1_slope(result: Array, x: Array) -> Array:
    is_near = abs(x) < 1e-2
    return bessel_i0_p(x) - lax.select(is_near, 0.5 + x**2 / 16 + x**4 / 384, result / lax.select(is_near, 1, x))


# The slopes of the scaled functions come from the fits, since their recurrences cancel for large arguments.
bessel_i0e_p = Formula("bessel_i0e", _i0e, reference=_I0E, is_stable=True)
bessel_i1e_p = Formula("bessel_i1e", _i1e, reference=_I1E, is_stable=True)
bessel_i0_p: Formula = Formula(
    "bessel_i0", lambda x: _unscaled(_i0e, x), [lambda _, x: bessel_i1_p(x)], _on_host(_I0E), is_stable=True
)
bessel_i1_p: Formula = Formula("bessel_i1", lambda x: _unscaled(_i1e, x), [_i1_slope], _on_host(_I1E), is_stable=True)


def bessel_i0e(x: ArrayLike) -> Array:
    """`exp(-|x|)` times the modified Bessel function of the first kind and of order zero."""
    return bessel_i0e_p(x)


def bessel_i1e(x: ArrayLike) -> Array:
    """`exp(-|x|)` times the modified Bessel function of the first kind and of order one."""
    return bessel_i1e_p(x)
