"""The one Bessel function that NumPy has."""

import math

from ofx import lax
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.promotion import promote_inexact, restored, widened


def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and of order zero."""
    (given,) = promote_inexact(x)
    if given.dtype.kind == "c":
        raise ValueError(f"i0 takes real numbers, not {given.type}.")
    size = abs(widened(given))
    # The power series up to 20, and from there the asymptotic one: both then reach float64's rounding.
    is_near = size < 20
    near, far = lax.select(is_near, size, 0), lax.min(lax.select(is_near, 20, size), 1000)
    series = asymptote = lax.full_like(size, 1)
    for k in range(36, 0, -1):
        series = 1 + series * lax.square(near / (2 * k))
        asymptote = 1 + asymptote * ((2 * k - 1) ** 2 / (8 * k) / far)
    half = lax.exp(far / 2)
    return restored(lax.select(is_near, series, half * (asymptote * lax.rsqrt(2 * math.pi * far)) * half), given)
