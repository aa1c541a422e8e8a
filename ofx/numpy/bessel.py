"""The one Bessel function that NumPy has."""

from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.special.bessel import bessel_i0_p
from ofx.numpy.promotion import promote_real


def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and of order zero."""
    return bessel_i0_p(*promote_real("i0", x))
