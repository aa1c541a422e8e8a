"""Sums, extremes and running totals along axes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.types import Axes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, constant
from ofx.core.tracing.basics import Reduction
from ofx.core.tracing.composites import composed
from ofx.lax.operands import canonical_axes, cast, cast_input, replaced
from ofx.lax.primitives import reductions
from ofx.lax.primitives.elementwise import select_elements
from ofx.numpy import arithmetic
from ofx.numpy.creation import asarray
from ofx.numpy.promotion import no_out, operand, truth
from ofx.numpy.shapes import flat_if_none

Axis = int | Sequence[int] | None


def axes_of(x: Array, axis: Axis) -> Axes:
    return tuple(range(x.ndim) if axis is None else sorted(canonical_axes(axis, x.ndim)))


def keep_axes(result: Array, x: Array, axes: Axes) -> Array:
    """The result of reducing `x`, with size one in place of each of `axes`."""
    return lax.reshape(result, [1 if axis in axes else size for axis, size in enumerate(x.shape)])


def boolean_mask(where: Any) -> Array:
    """The `where` of a reduction. Numbers are refused, since they would be taken for weights."""
    if (mask := asarray(where)).dtype != dtypes.bool_:
        raise ValueError(f"The `where` of a reduction is boolean, not {mask.type}. Compare it with zero, or multiply.")
    return mask


def _reduce(
    primitive: Reduction, x: Array, axis: Axis, out: None, keepdims: bool, initial: Any = None, where: Any = None
) -> Array:
    name = primitive.name.removeprefix("reduce_")
    no_out(name, out)
    axes = axes_of(x, axis)
    if name in ("max", "min") and initial is None and (where is not None or 0 in [x.shape[axis] for axis in axes]):
        raise ShapeError(f"{name} of {x.type} over axes {axes} may have no element to give; pass `initial`.")
    if initial is not None and np.ndim(initial):
        raise ShapeError(f"The initial value of {name} is a scalar, not an array of shape {np.shape(initial)}.")
    if where is not None:
        x = select_elements(boolean_mask(where), x, constant(dtypes.identity(primitive.operation, x.dtype), x.dtype))
    result = basics.convert(primitive.bind(x, axes=axes) if axes else x, x.dtype)
    if initial is not None:
        result = getattr(lax, primitive.operation)(result, cast_input(initial, x.dtype))
    return keep_axes(result, x, axes) if keepdims else result


def _for_totals(a: ArrayLike, dtype: Any, promote_integers: bool = True) -> Array:
    """`a` in the dtype that it is summed in: booleans and small integers widen, so as not to overflow."""
    if dtype is not None:
        return cast(a, dtypes.named(dtype))
    x = operand(a)
    if x.dtype.kind in ("biu" if promote_integers else "b"):
        default = dtypes.by_default(dtypes.uint64 if x.dtype.kind == "u" else dtypes.int64)
        return basics.convert(x, default) if x.itemsize < default.itemsize else x
    return x


def sum(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
    promote_integers: bool = True,
) -> Array:
    """The sum along `axis`, or of all elements. Narrow floats accumulate in float32.

    `axis` is an axis or a tuple of them, and `keepdims` leaves those with size one. Only elements where `where` is true
    count, and `initial` is added. Narrow integers are widened unless `dtype` or `promote_integers` says not to.

    >>> jnp.sum(jnp.array([[1, 2], [3, 4]]), axis=1, keepdims=True)
    Array([[3],
           [7]], dtype=int32)
    """
    if dtype is out is initial is where is None and (axis is None or type(axis) is int) and isinstance(a, Array):
        return composed(_plain_sum, a, axis, bool(keepdims), bool(promote_integers))
    return _reduce(basics.reduce_sum_p, _for_totals(a, dtype, promote_integers), axis, out, keepdims, initial, where)


def _plain_sum(x: Array, axis: int | None, keepdims: bool, promote_integers: bool) -> Array:
    return _reduce(basics.reduce_sum_p, _for_totals(x, None, promote_integers), axis, None, keepdims)


def prod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
    promote_integers: bool = True,
) -> Array:
    """The product along `axis`, or of all elements.

    The arguments are as in `sum`.

    >>> jnp.prod(jnp.array([[1, 2], [3, 4]]), axis=0)
    Array([3, 8], dtype=int32)
    """
    x = _for_totals(a, dtype, promote_integers)
    return _reduce(reductions.reduce_prod_p, x, axis, out, keepdims, initial, where)


def max(
    a: ArrayLike, axis: Axis = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Array:
    """The largest element along `axis`, or NaN if there is one.

    `axis` is an axis, a tuple of them, or None for all, and `keepdims` leaves those with size one. `initial` counts as
    one more element, and is needed if the array is empty or `where` leaves some out.

    >>> jnp.max(jnp.array([[1, 7], [3, 4]]), axis=1)
    Array([7, 4], dtype=int32)
    """
    return _reduce(reductions.reduce_max_p, operand(a), axis, out, keepdims, initial, where)


def min(
    a: ArrayLike, axis: Axis = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Array:
    """The smallest element along `axis`, or NaN if there is one.

    The arguments are as in `max`.

    >>> jnp.min(jnp.array([[1, 7], [3, 4]]), axis=0)
    Array([1, 4], dtype=int32)
    """
    return _reduce(reductions.reduce_min_p, operand(a), axis, out, keepdims, initial, where)


amax, amin = max, min


def all(a: ArrayLike, axis: Axis = None, out: None = None, keepdims: bool = False, *, where: Any = None) -> Array:
    """Whether every element along `axis` is true.

    `axis`, `keepdims` and `where` are as in `sum`.

    >>> jnp.all(jnp.array([[1, 2], [0, 4]]) > 0, axis=1)
    Array([ True, False], dtype=bool)
    """
    return _reduce(reductions.reduce_and_p, truth(a), axis, out, keepdims, None, where)


def any(a: ArrayLike, axis: Axis = None, out: None = None, keepdims: bool = False, *, where: Any = None) -> Array:
    """Whether some element along `axis` is true.

    `axis`, `keepdims` and `where` are as in `sum`.

    >>> jnp.any(jnp.array([[1, 2], [0, 4]]) > 3, axis=1)
    Array([False,  True], dtype=bool)
    """
    return _reduce(reductions.reduce_or_p, truth(a), axis, out, keepdims, None, where)


def count_nonzero(a: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """The number of elements along `axis` that are not zero."""
    return sum(truth(a), axis, keepdims=keepdims)


def ptp(a: ArrayLike, axis: Axis = None, out: None = None, keepdims: bool = False) -> Array:
    """The largest element less the smallest."""
    return lax.sub(max(a, axis, out, keepdims), min(a, axis, out, keepdims))


def _position(find: Callable[..., Array], a: ArrayLike, axis: int | None, out: None, keepdims: bool | None) -> Array:
    no_out(find.__name__, out)
    x = operand(a)
    rows, along = flat_if_none(x, axis)
    result = find(rows, along, "int64" if rows.shape[along] > 2**31 else int)
    return keep_axes(result, x, axes_of(x, axis)) if keepdims else result


def argmax(a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Array:
    """The position of the first maximum along `axis`, or in the flattened array.

    `keepdims` leaves the axis with size one, as `take_along_axis` wants it.

    >>> jnp.argmax(jnp.array([[1, 7, 7], [9, 4, 0]]), axis=1)
    Array([1, 0], dtype=int32)
    """
    return _position(lax.argmax, a, axis, out, keepdims)


def argmin(a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Array:
    """The position of the first minimum along `axis`, or in the flattened array.

    `keepdims` leaves the axis with size one, as `take_along_axis` wants it.

    >>> jnp.argmin(jnp.array([[1, 7, 7], [9, 4, 0]]), axis=1)
    Array([0, 2], dtype=int32)
    """
    return _position(lax.argmin, a, axis, out, keepdims)


def cumsum(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The running sum along `axis`, or of the flattened array.

    Each element of the result includes the one at its own position.

    >>> jnp.cumsum(jnp.array([1, 2, 3]))
    Array([1, 3, 6], dtype=int32)
    """
    no_out("cumsum", out)
    return lax.cumsum(*flat_if_none(_for_totals(a, dtype, promote_integers=False), axis))


def cumprod(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The running product along `axis`, or of the flattened array."""
    no_out("cumprod", out)
    return lax.cumprod(*flat_if_none(_for_totals(a, dtype, promote_integers=False), axis))


def _running(total: Callable[..., Array], x: Array, axis: int | None, initial: int | None) -> Array:
    if axis is None and x.ndim != 1:
        raise ShapeError(f"A cumulative function needs an axis for {x.type}.")
    x, axis = flat_if_none(x, axis)
    result = total(x, axis)
    if initial is None:
        return result
    return lax.pad(result, cast_input(initial, x.dtype), replaced([(0, 0, 0)] * x.ndim, axis, (1, 0, 0)))


def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running sum, which with `include_initial` starts at zero."""
    return _running(lax.cumsum, _for_totals(x, dtype), axis, 0 if include_initial else None)


def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running product, which with `include_initial` starts at one."""
    return _running(lax.cumprod, _for_totals(x, dtype, False), axis, 1 if include_initial else None)


def allclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-05, atol: ArrayLike = 1e-08, equal_nan: bool = False
) -> Array:
    """Whether `isclose` holds everywhere.

    That is `abs(a - b) <= atol + rtol * abs(b)`. With `equal_nan`, a NaN is close to a NaN.

    >>> bool(jnp.allclose(jnp.array([1.0, 100.0]), jnp.array([1.0, 100.5]), rtol=1e-2))
    True
    """
    return all(arithmetic.isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Array:
    """Whether two arrays have the same shape and elements."""
    x, y = asarray(a1), asarray(a2)
    if x.shape != y.shape:
        return constant(False, dtypes.bool_)
    return all((x == y) | ((x != x) & (y != y)) if equal_nan else x == y)


def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Whether two arrays broadcast to the same elements."""
    try:
        return all(arithmetic.equal(asarray(a1), asarray(a2)))
    except ShapeError:
        return constant(False, dtypes.bool_)
