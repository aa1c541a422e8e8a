"""Roots, exponentials, logarithms, trigonometry, and the anatomy of floats."""

import math

import ml_dtypes
import numpy as np

from ofx import lax
from ofx.core.debug.errors import DTypeError
from ofx.core.ir import dtypes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike
from ofx.core.tracing.basics import Elementwise
from ofx.lax.operands import same_shape
from ofx.lax.primitives import bits, elementwise
from ofx.lax.primitives.operation import Unary, named
from ofx.lax.special import functions
from ofx.numpy.arithmetic import binary, copysign, imag, isinf, isnan, real, rint, trunc, where
from ofx.numpy.promotion import float_pair, inexact, no_out, operand, promote_inexact, promote_real, restored, widened


def sqrt(x: ArrayLike, /) -> Array:
    """The square root.

    It is NaN for a negative real number.

    >>> jnp.sqrt(jnp.array([4, 9]))
    Array([2., 3.], dtype=float32)
    """
    return elementwise.sqrt_p.bind(inexact(x))


def exp(x: ArrayLike, /) -> Array:
    """`e ** x`.

    >>> jnp.exp(jnp.array([0, 1])).round(3)
    Array([1.   , 2.718], dtype=float32)
    """
    return elementwise.exp_p.bind(inexact(x))


def log(x: ArrayLike, /) -> Array:
    """The natural logarithm.

    It is `-inf` at zero, and NaN for a negative real number.

    >>> jnp.log(jnp.array([1.0, 0.0, -1.0]))
    Array([  0., -inf,  nan], dtype=float32)
    """
    return elementwise.log_p.bind(inexact(x))


def sin(x: ArrayLike, /) -> Array:
    """The sine.

    `x` is in radians.

    >>> jnp.sin(jnp.array([0, jnp.pi / 6])).round(3)
    Array([0. , 0.5], dtype=float32)
    """
    return elementwise.sin_p.bind(inexact(x))


def cos(x: ArrayLike, /) -> Array:
    """The cosine.

    `x` is in radians.

    >>> jnp.cos(jnp.array([0, jnp.pi / 3])).round(3)
    Array([1. , 0.5], dtype=float32)
    """
    return elementwise.cos_p.bind(inexact(x))


def tanh(x: ArrayLike, /) -> Array:
    """The hyperbolic tangent.

    >>> jnp.tanh(jnp.array([-20.0, 0.0, 1.0])).round(3)
    Array([-1.   ,  0.   ,  0.762], dtype=float32)
    """
    return elementwise.tanh_p.bind(inexact(x))


def _unary(name: str, primitive: Elementwise, doc: str) -> Unary:
    return named(lambda x, /: primitive.bind(inexact(x)), name, doc)


cbrt = _unary("cbrt", elementwise.cbrt_p, "The cube root.")
exp2 = _unary("exp2", elementwise.exp2_p, "`2 ** x`.")
expm1 = _unary("expm1", elementwise.expm1_p, "`exp(x) - 1`, accurate near zero.")
log1p = _unary("log1p", elementwise.log1p_p, "`log(1 + x)`, accurate near zero.")
tan = _unary("tan", elementwise.tan_p, "The tangent.")
sinh = _unary("sinh", elementwise.sinh_p, "The hyperbolic sine.")
cosh = _unary("cosh", elementwise.cosh_p, "The hyperbolic cosine.")
arcsin = asin = _unary("arcsin", elementwise.asin_p, "The inverse sine.")
arccos = acos = _unary("arccos", elementwise.acos_p, "The inverse cosine.")
arctan = atan = _unary("arctan", elementwise.atan_p, "The inverse tangent.")
arcsinh = asinh = _unary("arcsinh", elementwise.asinh_p, "The inverse hyperbolic sine.")
arccosh = acosh = _unary("arccosh", elementwise.acosh_p, "The inverse hyperbolic cosine.")
arctanh = atanh = _unary("arctanh", elementwise.atanh_p, "The inverse hyperbolic tangent.")
arctan2 = atan2 = binary("arctan2", elementwise.atan2_p, "The angle of a point, ordinate first.", promote_inexact)


def _logarithm(x: ArrayLike, base: int) -> Array:
    x = inexact(x)
    natural = lax.log(widened(x))
    if x.dtype in dtypes.COMPLEX:  # By parts, so that an infinite one leaves the other alone.
        return restored(lax.complex(real(natural) / math.log(base), imag(natural) / math.log(base)), x)
    # A power of the base must give its exponent exactly, or the floor of the result would be off by one.
    result = natural / math.log(base)
    fixed = lax.stop_gradient(result)
    whole = elementwise.rint_p.bind(fixed)
    exact = (lax.exp2(whole) if base == 2 else lax.pow(float(base), whole)) == x
    return restored(result + lax.select(exact & lax.is_finite(whole), whole - fixed, 0), x)


def log2(x: ArrayLike, /) -> Array:
    """The logarithm to base 2."""
    return _logarithm(x, 2)


def log10(x: ArrayLike, /) -> Array:
    """The logarithm to base 10."""
    return _logarithm(x, 10)


def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    x, y = same_shape("logaddexp", *(float_pair(x1, x2) or promote_inexact(x1, x2)))
    if x.dtype not in dtypes.COMPLEX:
        return functions.logaddexp_p.bind(x, y)
    peak = lax.stop_gradient(lax.max(real(x), real(y)))
    peak = restored(where(lax.is_finite(peak), peak, 0), x)
    return peak + lax.log(lax.exp(x - peak) + lax.exp(y - peak))


def logaddexp2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`log2(2 ** x1 + 2 ** x2)`, without overflow."""
    x, y = promote_inexact(x1, x2)
    return restored(logaddexp(widened(x) * math.log(2), widened(y) * math.log(2)) / math.log(2), x)


def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`sqrt(x1 ** 2 + x2 ** 2)`, without overflow."""
    return elementwise.hypot_p.bind(*same_shape("hypot", *promote_real("hypot", x1, x2)))


def angle(z: ArrayLike, deg: bool = False) -> Array:
    """The angle of a complex number, in radians or degrees."""
    radians = arctan2(imag(z), real(z))
    return rad2deg(radians) if deg else radians


def deg2rad(x: ArrayLike, /) -> Array:
    """Converts degrees to radians."""
    return inexact(x) * (math.pi / 180)


def rad2deg(x: ArrayLike, /) -> Array:
    """Converts radians to degrees."""
    return inexact(x) * (180 / math.pi)


radians, degrees = deg2rad, rad2deg


def sinc(x: ArrayLike, /) -> Array:
    """`sin(pi * x) / (pi * x)`, and 1 at zero."""
    x = inexact(x)
    wide = widened(x)
    turn = wide * math.pi
    # Near zero the quotient's derivatives cancel badly, and the series does not.
    small, square = lax.abs(turn) < 0.05, turn * turn
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72)))
    # Whole half turns come off exactly, before the product with pi is rounded.
    whole = rint(real(wide))
    sine = lax.sin((wide - whole) * math.pi) * where(rint(whole / 2) * 2 == whole, 1 / math.pi, -1 / math.pi)
    return restored(where(small, series, where(isinf(whole) & (imag(wide) == 0), 0, sine / where(small, 1, wide))), x)


def heaviside(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """0 where `x1` is negative, 1 where it is positive, and `x2` where it is zero."""
    x, at_zero = promote_inexact(x1, x2)
    return where(x < 0, 0, where(x > 0, 1, where(isnan(x), x, at_zero)))


def nextafter(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The float next to `x` in the direction of `y`."""
    return lax.nextafter(*promote_inexact(x, y))


def spacing(x: ArrayLike, /) -> Array:
    """The step from `x` to the next float away from zero."""
    x = inexact(x)
    # NumPy's float16 alone steps upwards.
    return nextafter(x, math.inf if x.dtype == dtypes.float16 else copysign(math.inf, x)) - x


def modf(x: ArrayLike, /, out: None = None) -> tuple[Array, Array]:
    """The fractional and the whole part."""
    no_out("modf", out)
    x = inexact(x)
    return where(isinf(x), 0, x - trunc(x)), trunc(x)


def _power_of_two(exponent: Array, dtype: np.dtype) -> Array:
    """`2 ** exponent` exactly, within the normal range."""
    info = ml_dtypes.finfo(dtype)
    biased = basics.convert(exponent, np.dtype(f"i{dtype.itemsize}")) + (info.maxexp - 1)
    return bits.bitcast(biased << info.nmant, dtype)


def ldexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 * 2 ** x2`, for integers `x2`."""
    x, power = inexact(x1), operand(x2)
    if dtypes.is_inexact(power.dtype):
        raise DTypeError(f"ldexp takes integers as exponents, not {power.type}.")
    result = widened(x)
    limit = 3 * (ml_dtypes.finfo(result.dtype).maxexp - 2)
    exponent = lax.clamp(-limit, basics.convert(power, dtypes.int32), limit)
    # One factor cannot span the way from the smallest number to the largest, but three can.
    for parts in (3, 2, 1):
        step = lax.div(exponent, parts)
        result, exponent = result * _power_of_two(step, result.dtype), exponent - step
    return restored(result, x)


def frexp(x: ArrayLike, /) -> tuple[Array, Array]:
    """A fraction of size between a half and one, and the power of two that scales it to `x`."""
    x = inexact(x)
    size = lax.abs(widened(x))
    info = ml_dtypes.finfo(size.dtype)
    boost = where(size < float(info.tiny), info.nmant, 0)
    biased = basics.convert(bits.as_integers(ldexp(size, boost), "i") >> info.nmant, dtypes.int32)
    exponent = where(lax.is_finite(size) & (size != 0), biased - (info.maxexp - 2) - boost, 0)
    return ldexp(x, -exponent), exponent
