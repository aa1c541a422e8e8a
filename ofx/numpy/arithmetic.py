"""Elementwise arithmetic, comparisons and logic, which promote and broadcast their arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any, overload

import ml_dtypes
import numpy as np

from ofx import lax
from ofx.core.debug.errors import DTypeError
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike
from ofx.core.tracing.basics import Elementwise
from ofx.core.tracing.composites import composed_binary
from ofx.core.tracing.primitive import EAGER, current_trace
from ofx.lax.operands import same_shape
from ofx.lax.primitives import bits, elementwise
from ofx.lax.primitives.operation import Binary, Unary, named
from ofx.numpy.promotion import (
    float_pair,
    inexact,
    no_out,
    operand,
    promote,
    promote_inexact,
    promote_numeric,
    restored,
    truth,
    widened,
)


def binary(name: str, primitive: Elementwise, doc: str, promotion: Callable[..., Sequence[Array]] = promote) -> Binary:
    def function(x: Any, y: Any, /) -> Array:
        x, y = float_pair(x, y) or promotion(x, y)
        left, right = x.type.shape, y.type.shape
        return primitive.bind(*same_shape(name, x, y)) if left != right and left and right else primitive.bind(x, y)

    numbers: dict[DType, Sequence[type]] = dict.fromkeys(dtypes.FLOATS, (float, int))
    numbers |= {} if promotion is promote_inexact else {dtypes.int32: (int,)}
    return named(composed_binary(function, numbers), name, doc)


def _logical(name: str, operation: Binary, doc: str) -> Binary:
    return named(lambda x, y, /: operation(truth(x), truth(y)), name, doc)


def _ordering(name: str, primitive: Elementwise, doc: str) -> Binary:
    """A comparison that orders complex numbers by their real, then their imaginary parts."""
    compare = binary(name, primitive, doc)

    def function(x: Any, y: Any, /) -> Array:
        x, y = float_pair(x, y) or promote(x, y)
        if x.type.dtype.kind != "c":
            return compare(x, y)
        return where(equal(real(x), real(y)), compare(imag(x), imag(y)), compare(real(x), real(y)))

    return named(function, name, doc)


add = binary("add", basics.add_p, "`x + y`.")
subtract = binary("subtract", elementwise.sub_p, "`x - y`.")
multiply = binary("multiply", elementwise.mul_p, "`x * y`.")
true_divide = divide = binary("true_divide", elementwise.div_p, "`x / y`, which is never an integer.", promote_inexact)
fmod = binary("fmod", elementwise.rem_p, "The remainder of `x / y` that has the sign of `x`.", promote_numeric)
maximum = binary(
    "maximum",
    elementwise.max_p,
    """The larger of `x` and `y`, which broadcast together, or NaN if either is NaN.

    >>> jnp.maximum(jnp.array([-2, 3]), 0)
    Array([0, 3], dtype=int32)
    """,
)
minimum = binary(
    "minimum",
    elementwise.min_p,
    """The smaller of `x` and `y`, which broadcast together, or NaN if either is NaN.

    >>> jnp.minimum(jnp.array([-2, 3]), 0)
    Array([-2,  0], dtype=int32)
    """,
)
equal = binary("equal", elementwise.eq_p, "`x == y`.")
not_equal = binary("not_equal", elementwise.ne_p, "`x != y`.")
less = _ordering("less", elementwise.lt_p, "`x < y`.")
less_equal = _ordering("less_equal", elementwise.le_p, "`x <= y`.")
greater = _ordering("greater", elementwise.gt_p, "`x > y`.")
greater_equal = _ordering("greater_equal", elementwise.ge_p, "`x >= y`.")
bitwise_and = binary("bitwise_and", elementwise.and_p, "`x & y`.")
bitwise_or = binary("bitwise_or", elementwise.or_p, "`x | y`.")
bitwise_xor = binary("bitwise_xor", elementwise.xor_p, "`x ^ y`.")
left_shift = bitwise_left_shift = binary("left_shift", elementwise.shift_left_p, "`x << y`.", promote_numeric)
logical_and = _logical("logical_and", bitwise_and, "Whether both `x` and `y` are true.")
logical_or = _logical("logical_or", bitwise_or, "Whether `x` or `y` is true.")
logical_xor = _logical("logical_xor", bitwise_xor, "Whether exactly one of `x` and `y` is true.")


def logical_not(x: ArrayLike, /) -> Array:
    """Whether `x` is false."""
    return lax.bitwise_not(truth(x))


def invert(x: ArrayLike, /) -> Array:
    """`~x`."""
    return lax.bitwise_not(operand(x))


def right_shift(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 >> x2`, which keeps the sign of signed integers."""
    x, y = promote_numeric(x1, x2)
    return (lax.shift_right_logical if x.dtype.kind == "u" else lax.shift_right_arithmetic)(x, y)


def bitwise_count(x: ArrayLike, /) -> Array:
    """The number of bits that are set in the absolute value."""
    return basics.convert(lax.population_count(absolute(*promote_numeric(x))), dtypes.uint8)


def positive(x: ArrayLike, /) -> Array:
    """`+x`."""
    return operand(x)


def negative(x: ArrayLike, /) -> Array:
    """`-x`."""
    return elementwise.neg_p.bind(operand(x))


def absolute(x: ArrayLike, /) -> Array:
    """The absolute value, which is real for a complex number.

    >>> jnp.abs(jnp.array([-2, 3 + 4j]))
    Array([2., 5.], dtype=float32)
    """
    x = operand(x)
    return x if x.dtype.kind in "bu" else lax.abs(x)


def fabs(x: ArrayLike, /) -> Array:
    """The absolute value as a float."""
    return lax.abs(inexact(x))


def sign(x: ArrayLike, /) -> Array:
    """`x / abs(x)`, or zero for zero."""
    return lax.sign(operand(x))


def signbit(x: ArrayLike, /) -> Array:
    """Whether the sign bit is set, as it also is in -0.0."""
    x = operand(x)
    return less(bits.as_integers(x, "i") if dtypes.is_inexact(x.dtype) else x, 0)


def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The size of `x1` with the sign of `x2`."""
    x, y = promote_inexact(x1, x2)
    size = lax.abs(x)
    return lax.select(signbit(y), lax.neg(size), size)


def square(x: ArrayLike, /) -> Array:
    """`x * x`.

    >>> jnp.square(jnp.array([-2, 3]))
    Array([4, 9], dtype=int32)
    """
    return lax.square(*promote_numeric(x))


def reciprocal(x: ArrayLike, /) -> Array:
    """`1 / x`."""
    return lax.reciprocal(inexact(x))


def power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`. A Python integer exponent becomes multiplications.

    The two broadcast together.

    >>> jnp.power(jnp.array([2.0, 3.0]), 3)
    Array([ 8., 27.], dtype=float32)
    """
    if isinstance(x2, int | np.integer):
        x = x1 if isinstance(x1, Array) and x1.type.dtype != dtypes.bool_ else promote_numeric(x1)[0]
        return lax.integer_pow(x, x2)  # type: ignore[arg-type]
    x, y = float_pair(x1, x2) or promote_numeric(x1, x2)
    if dtypes.is_inexact(x.dtype):
        if x.dtype in dtypes.NARROW_FLOATS and dtypes.is_integer(operand(x2).dtype):  # which x's dtype would round
            return restored(lax.pow(widened(x), operand(x2)), x)
        return lax.pow(x, y)
    # Square and multiply, over the bits of the exponent.
    result = lax.full_like(x, 1, shape=lax.broadcast_shapes(x.shape, y.shape))
    for _ in range(8 * x.itemsize):
        result = lax.select(lax.eq(lax.bitwise_and(y, 1), 1), lax.mul(result, x), result)
        x, y = lax.mul(x, x), lax.shift_right_logical(y, 1)
    return result


def float_power(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x ** y` as floats."""
    return lax.pow(*promote_inexact(x, y))


def _overshoots(rest: Array, y: Array) -> Array:
    """Whether a quotient that was rounded towards zero, leaving `rest`, was rounded up."""
    return lax.bitwise_and(lax.ne(rest, 0), lax.ne(lax.lt(rest, 0), lax.lt(y, 0)))


def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 % x2`, which has the sign of `x2`. For integers, `x1 % 0` is zero."""
    x, y = promote_numeric(x1, x2)
    if dtypes.is_integer(x.dtype):
        y = lax.select(lax.eq(y, 0), 1, y)
    rest = lax.rem(x, y)
    return rest if x.dtype.kind == "u" else lax.select(_overshoots(rest, y), lax.add(rest, y), rest)


def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 // x2`, the quotient rounded down."""
    x, y = promote_numeric(x1, x2)
    if x.dtype.kind == "u":
        return lax.div(x, y)
    rest = lax.rem(x, y)
    quotient = lax.div(x, y)
    if x.dtype.kind != "i":
        # Taking the remainder off first makes the quotient whole, where x / y alone might round up to the next.
        quotient = lax.round(lax.select(lax.eq(y, 0), quotient, lax.div(lax.sub(x, rest), y)))
    return lax.select(_overshoots(rest, y), lax.sub(quotient, 1), quotient)


def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Array, Array]:
    """`x1 // x2` and `x1 % x2`."""
    return floor_divide(x1, x2), remainder(x1, x2)


def fmax(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The larger of the two, ignoring a NaN."""
    return where(greater(x1, x2) | isnan(x2), x1, x2)


def fmin(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The smaller of the two, ignoring a NaN."""
    return where(less(x1, x2) | isnan(x2), x1, x2)


def clip(arr: ArrayLike, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """`arr` limited to the range from `min` to `max`. None leaves that side open.

    The limits may be arrays that broadcast against `arr`.

    >>> jnp.clip(jnp.array([-5, 2, 9]), 0, 6)
    Array([0, 2, 6], dtype=int32)
    """
    x = operand(arr) if min is None else maximum(min, arr)
    return x if max is None else minimum(max, x)


@overload
def where(condition: Any, /, *, size: int | None = None, fill_value: Any = None) -> tuple[Array, ...]: ...
@overload
def where(condition: Any, x: Any, y: Any, /) -> Array: ...
def where(condition: Any, x: Any = None, y: Any = None, /, *, size: int | None = None, fill_value: Any = None) -> Any:
    """`x` where `condition` holds and `y` elsewhere. With the condition alone, `nonzero`.

    The three broadcast together. A NaN in the branch that is not chosen reaches neither the result nor its gradient.

    >>> x = jnp.array([-4.0, 9.0])
    >>> jnp.where(x > 0, jnp.sqrt(x), 0)
    Array([0., 3.], dtype=float32)
    """
    if x is None and y is None:
        return operand(condition).nonzero(size=size, fill_value=fill_value)
    if x is None or y is None:
        raise ValueError("where takes either both of x and y, or neither.")
    condition = truth(condition)
    whole, *cases = same_shape("where", condition, *(float_pair(x, y) or promote(x, y)), any_rank=True)
    if whole is condition or current_trace() is EAGER or not dtypes.is_inexact(cases[0].dtype):
        return basics.select(whole, *cases)
    sizes = enumerate(condition.shape, whole.ndim - condition.ndim)
    repeats = (*range(whole.ndim - condition.ndim), *(axis for axis, size in sizes if size == 1))
    return basics.where_p.bind(whole, *cases, repeats=repeats)


def _rounding(name: str, primitive: Elementwise, doc: str) -> Unary:
    def function(x: ArrayLike) -> Array:
        x = operand(x)
        return primitive.bind(x) if dtypes.is_inexact(x.dtype) else x

    return named(function, name, doc)


floor = _rounding("floor", elementwise.floor_p, "Rounds down.")
ceil = _rounding("ceil", elementwise.ceil_p, "Rounds up.")
trunc = _rounding("trunc", elementwise.trunc_p, "Rounds towards zero.")


def rint(x: ArrayLike, /) -> Array:
    """Rounds to the nearest whole float, and halves to the even one."""
    return round(inexact(x))


def round(a: ArrayLike, decimals: int = 0, out: None = None) -> Array:
    """Rounds to `decimals` decimal places, and halves to the even digit.

    A negative `decimals` rounds to tens, hundreds and so on.

    >>> jnp.round(jnp.array([0.5, 1.5, 2.6]))
    Array([0., 2., 3.], dtype=float32)
    """
    no_out("round", out)
    x = operand(a)
    if x.dtype in dtypes.COMPLEX:
        return lax.complex(round(real(x), decimals), round(imag(x), decimals))
    if not dtypes.is_inexact(x.dtype):
        if decimals < 0:
            raise DTypeError(f"round cannot take {x.type} to a negative number of decimals; convert it to floats.")
        return x
    if decimals == 0:
        return elementwise.rint_p.bind(x)
    scaled = lax.mul(basics.convert(x, dtypes.accumulator(x.dtype)), 10.0**decimals)
    rounded = basics.convert(lax.div(elementwise.rint_p.bind(scaled), 10.0**decimals), x.dtype, x.weak_type)
    # A number that overflows when it is scaled has no digits to lose.
    return lax.select(lax.is_finite(scaled), rounded, x)


def real(val: ArrayLike, /) -> Array:
    """The real part."""
    x = operand(val)
    return lax.real(x) if x.dtype in dtypes.COMPLEX else x


def imag(val: ArrayLike, /) -> Array:
    """The imaginary part."""
    x = operand(val)
    return lax.imag(x) if x.dtype in dtypes.COMPLEX else basics.zeros(x.type)


def conjugate(x: ArrayLike, /) -> Array:
    """The complex conjugate."""
    x = operand(x)
    return lax.conj(x) if x.dtype in dtypes.COMPLEX else x


def iscomplex(x: ArrayLike) -> Array:
    """Whether the imaginary part is not zero."""
    return not_equal(imag(x), 0)


def isreal(x: ArrayLike) -> Array:
    """Whether the imaginary part is zero."""
    return equal(imag(x), 0)


def isnan(x: ArrayLike, /) -> Array:
    """Whether each element is NaN.

    >>> jnp.isnan(jnp.array([1.0, jnp.nan, jnp.inf]))
    Array([False,  True, False], dtype=bool)
    """
    x = operand(x)
    return lax.ne(x, x)


def isinf(x: ArrayLike, /) -> Array:
    """Whether each element is infinite."""
    x = inexact(x)
    return isinf(real(x)) | isinf(imag(x)) if x.dtype in dtypes.COMPLEX else lax.eq(lax.abs(x), math.inf)


def isfinite(x: ArrayLike, /) -> Array:
    """Whether each element is neither infinite nor NaN."""
    x = inexact(x)
    return isfinite(real(x)) & isfinite(imag(x)) if x.dtype in dtypes.COMPLEX else lax.is_finite(x)


def isposinf(x: ArrayLike, /, out: None = None) -> Array:
    """Whether each element is plus infinity."""
    no_out("isposinf", out)
    return equal(x, math.inf)


def isneginf(x: ArrayLike, /, out: None = None) -> Array:
    """Whether each element is minus infinity."""
    no_out("isneginf", out)
    return equal(x, -math.inf)


def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-05, atol: ArrayLike = 1e-08, equal_nan: bool = False
) -> Array:
    """Whether `a` is within `atol + rtol * abs(b)` of `b`."""
    if isinstance(a, Array) and a.dtype in dtypes.KEYS:
        return equal(a, b)
    x, y = promote_inexact(a, b)
    close = (x == y) | ((lax.abs(x - y) <= atol + rtol * lax.abs(y)) & isfinite(y))
    return close | (isnan(x) & isnan(y)) if equal_nan else close


def nan_to_num(x: ArrayLike, copy: bool = True, nan: ArrayLike = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    """Replaces NaN, and the infinities by default with the largest finite numbers."""
    x = operand(x)
    if x.dtype in dtypes.COMPLEX:
        return lax.complex(*[nan_to_num(part, copy, nan, posinf, neginf) for part in (real(x), imag(x))])
    if not dtypes.is_inexact(x.dtype):
        return x
    largest = float(ml_dtypes.finfo(x.dtype).max)
    high = largest if posinf is None else posinf
    low = -largest if neginf is None else neginf
    replaced = where(isnan(x), nan, where(isposinf(x), high, where(isneginf(x), low, x)))
    return basics.convert(replaced, x.dtype, x.weak_type)


abs, around, conj, mod, pow = absolute, round, conjugate, remainder, power
bitwise_not = bitwise_invert = invert
bitwise_right_shift = right_shift
