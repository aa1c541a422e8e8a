"""Turning what users pass into operands, shapes and axes."""

import operator
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ofx.core import tree
from ofx.core.debug import errors
from ofx.core.debug.errors import ShapeError
from ofx.core.debug.source import is_called_by_user
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.sizes import SymbolicSize, as_size
from ofx.core.ir.types import Axes, Shape
from ofx.core.runtime.config import config
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ConcreteArray, as_array, constant, on_host, type_of
from ofx.core.tracing.float0 import is_float0

PASSES_CALLS_ON = True  # See `is_called_by_user`.
# Kinds of dtype in the order in which a weak value gives way.
KIND_ORDER = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3, "k": 4}
_SEQUENCES = (tuple, list, range)


class AxisError(ShapeError, IndexError):
    """An axis that the array does not have."""


def dtype(x: Any) -> DType:
    """The dtype that `x` has as an array, or that it names."""
    return dtypes.named(x) if isinstance(x, np.dtype | type) else type_of(x).dtype


def number(value: Any, dtype: DType) -> ConcreteArray:
    """A Python number as a weakly typed constant of `dtype`. A small integer wraps, as a converted array would."""
    try:
        return constant(value, dtype, dtype != dtypes.bool_)
    except OverflowError:
        return constant(np.array(value, dtypes.named(int)).astype(dtype), dtype, True)


def cast(value: Any, dtype: DType, weak_type: bool = False) -> Array:
    """An array, NumPy value or number in `dtype`. Host values go there directly, and so keep their digits."""
    if isinstance(value, Array):
        return basics.convert(value, dtype, weak_type)
    if type(value) is SymbolicSize:
        return constant(value, dtype, weak_type)
    type_of(value)  # refuses lists, strings and the like
    if type(value) is int and dtype in dtypes.KEYS:  # As in JAX, it fills every word.
        return constant(np.full(dtype.itemsize // 4, value, np.uint32).view(dtype)[0], dtype)
    if type(value) is int and dtypes.is_integer(dtype):
        return constant(number(value, dtype).memory, dtype, weak_type)
    host = np.asarray(value, float if type(value) is int and abs(value) >= 2**63 else None)
    if host.dtype != dtype:
        with np.errstate(all="ignore"):
            host = basics.convert_p.evaluate(host, dtype=dtype, weak_type=weak_type)
    return constant(host, dtype, weak_type)


def fitting(value: Any, dtype: DType) -> Any:
    """`value`, on its way into a `dtype` that the user did not name. NumPy integers past 32 bits must not wrap."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu" and dtypes.is_integer(dtype):
        on_host(value, dtype if dtype.itemsize == 8 else dtypes.by_default(value.dtype))
    return value


def cast_input(value: Any, dtype: DType, weak_type: bool = False) -> Array:
    """As `cast`, for a value that takes the dtype of an array that it goes into."""
    return cast(fitting(value, dtype), dtype, weak_type)


def immutable(values: Any) -> Any:
    """A pytree with arrays in place of NumPy's, for a function that runs untraced and whose `+=` would change those."""
    return tree.tree_map(lambda x: as_array(x) if isinstance(x, np.ndarray) and not is_float0(x) else x, values)


def same_dtype(*values: Any) -> list[Array]:
    """`values` as arrays, with weakly typed ones at the dtype of the others where that loses nothing in kind."""
    types = [type_of(value) for value in values]
    dtype = max(types, key=lambda found: (not found.weak_type, KIND_ORDER[dtypes.kind(found.dtype)])).dtype
    order = KIND_ORDER[dtypes.kind(dtype)]

    def adopt(value: Any, own: DType, weak_type: bool) -> Array:
        if not weak_type or KIND_ORDER[dtypes.kind(own)] > order or dtype in dtypes.KEYS:
            return as_array(value)
        return basics.convert(value, dtype, True) if isinstance(value, Array) else number(value, dtype)

    return [adopt(value, found.dtype, found.weak_type) for value, found in zip(values, types)]


def aligned(name: str, x: Any, y: Any) -> Sequence[Array]:
    """Two operands as an elementwise primitive takes them: of one dtype, and of one shape unless 0-d."""
    if not isinstance(x, Array):
        x, y = same_dtype(x, y)
    elif type(y) in (float, int) and dtypes.is_inexact(x.type.dtype):
        return x, constant(y, x.type.dtype, True)
    elif not isinstance(y, Array) or x.type.dtype != y.type.dtype:
        x, y = same_dtype(x, y)
    return (x, y) if x.type.shape == y.type.shape else same_shape(name, x, y)


def same_shape(name: str, *operands: Array, any_rank: bool = False) -> Sequence[Array]:
    """Broadcasts all of `operands` that are not 0-d against each other, with `any_rank` whatever the config says."""
    shapes = tuple([x.type.shape for x in operands if x.type.shape])
    if len(shapes) < 2:
        return operands
    shape = common_shape(name, shapes)
    if (
        config.numpy_rank_promotion != "allow"
        and not any_rank
        and len(set(map(len, shapes))) > 1
        and is_called_by_user()
    ):
        message = f"{name} got shapes of different ranks, {', '.join(map(str, shapes))}; see numpy_rank_promotion."
        if config.numpy_rank_promotion == "raise":
            raise ShapeError(message)
        warnings.warn(message, stacklevel=3)
    return [basics.broadcast_to(x, shape) if x.type.shape else x for x in operands]


@lru_cache(maxsize=4096)
def common_shape(name: str, shapes: tuple[Shape, ...]) -> Shape:
    result = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(sizes) > 1:
            raise ShapeError(f"Incompatible shapes for broadcasting in {name}: {', '.join(map(str, shapes))}.")
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape that arrays of `shapes` broadcast to."""
    given = tuple(map(integers, shapes))
    if any(size < 0 for shape in given for size in shape):
        raise ShapeError(f"A shape has no negative sizes, but got {', '.join(map(str, given))}.")
    return common_shape("broadcast_shapes", given)


def integers(values: Any) -> tuple[int, ...]:
    """An integer or a sequence of them, such as a shape, as a tuple of Python integers."""
    if isinstance(values, _SEQUENCES) or (isinstance(values, Iterable) and getattr(values, "shape", None) != ()):
        return tuple([n if type(n) is int else as_size(n) for n in values])
    return (as_size(values),)


def index_dtype(size: int) -> DType:
    """A dtype that holds every position along an axis of `size`."""
    return dtypes.int32 if size < 2**31 else dtypes.int64


def canonical_axis(axis: Any, ndim: int) -> int:
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise AxisError(f"axis {axis} is out of bounds for an array of dimension {ndim}.")
    return axis % ndim


def canonical_axes(axes: Any, ndim: int) -> Axes:
    """One axis or several, counted from zero and in the order given."""
    if type(axes) is int:
        return (canonical_axis(axes, ndim),)
    found = tuple([canonical_axis(axis, ndim) for axis in integers(axes)])
    if len(set(found)) < len(found):
        raise ShapeError(f"An axis is repeated in {axes}.")
    return found


def other_axes(ndim: int, axes: Sequence[int]) -> Axes:
    return tuple([axis for axis in range(ndim) if axis not in axes])


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    """`items` with `new` in place of the one at `position`."""
    return (*items[:position], *new, *items[position + 1 :])


def inserted(items: Sequence[Any], position: int, new: Any) -> tuple[Any, ...]:
    return (*items[:position], new, *items[position:])


def known(value: Any, use: str) -> np.ndarray:
    """The value of something that decides a shape, and so cannot be traced."""
    return value.concrete(errors.ConcretizationTypeError, use) if isinstance(value, Array) else np.asarray(value)
