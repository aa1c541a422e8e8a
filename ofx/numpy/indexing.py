"""Functions that pick or replace elements by position."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ofx import lax
from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.sizes import smaller
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike
from ofx.core.tracing.primitive import Tracer
from ofx.lax.operands import canonical_axes, cast_input, fitting, integers, known, replaced
from ofx.lax.primitives.bounds_check import check_index
from ofx.lax.primitives.gather_scatter import GatherScatterMode, filler
from ofx.lax.primitives.indexing import Places, as_index, clamped, widened, wrapped
from ofx.numpy.arithmetic import where
from ofx.numpy.creation import arange, asarray, eye, meshgrid, zeros
from ofx.numpy.datatypes import result_type
from ofx.numpy.promotion import no_out, operand, promote, truth
from ofx.numpy.reductions import cumsum, sum
from ofx.numpy.shapes import atleast_1d, broadcast_arrays, broadcast_to, flat_if_none, moveaxis, ravel, resize, stack

# See `check_index`. The other public functions, such as `nonzero`, make indices of their own.
PASSES_INDICES_ON = ("take", "put", "_", "<")


def _positions(name: str, indices: Any) -> Array:
    index = as_index(asarray(indices))
    if not dtypes.is_integer(index.dtype):
        raise DTypeError(f"{name} needs integer indices, but got {index.type}.")
    return index


def _cyclic(index: Array, size: int) -> Array:
    return widened(index, size) % size


def _confined(name: str, index: Array, size: int, mode: str) -> Array:
    """`index` within an axis of `size`, as NumPy's `mode` says."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f'The mode of {name} is "raise", "wrap" or "clip", not {mode!r}.')
    if mode == "raise" and known((index < 0) | (widened(index, size) >= size), f'{name} with mode="raise"').any():
        raise ValueError(f"invalid entry: {name} got a position that is out of range for a size of {size}.")
    return _cyclic(index, size) if mode == "wrap" else clamped(index, size)


def _along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: Any = None,
) -> Array:
    """The elements at `indices` along `axis`. Out of range they are filled in, unless `mode` is "clip" or "wrap".

    Without `axis`, the array is flattened first. `fill_value` is by default NaN for floats.

    >>> jnp.take(jnp.array([10.0, 20.0, 30.0]), jnp.array([2, 0, 7]))
    Array([30., 10., nan], dtype=float32)
    """
    no_out("take", out)
    (x, axis), index = flat_if_none(a, axis), _positions("take", indices)
    if index.size and not x.shape[axis]:
        raise IndexError(f"Cannot do a non-empty take from the empty axis {axis} of {x.type}.")
    if mode is None:
        check_index(index, -x.shape[axis], x.shape[axis] - 1, f"axis {axis} of {x.type}")
    if mode == "wrap":
        index, mode = _cyclic(index, x.shape[axis]), "clip"
    options = {"mode": mode or "fill", "fill_value": fill_value, "wrap_negative_indices": mode != "clip"}
    return x.at[_along(axis, index)].get(**options)


def _lined_up(name: str, arr: ArrayLike, indices: ArrayLike, axis: int | None) -> tuple[Array, Array, int]:
    """An array and indices along one of its axes, broadcast against each other along the others."""
    (x, axis), index = flat_if_none(arr, axis), _positions(name, indices)
    if x.ndim != index.ndim:
        raise ShapeError(f"{name} needs indices with as many axes as {x.type}, but got {index.type}.")
    shape = lax.broadcast_shapes(replaced(x.shape, axis, 1), replaced(index.shape, axis, 1))
    x, index = (broadcast_to(one, replaced(shape, axis, one.shape[axis])) for one in (x, index))
    return x, index, axis


def take_along_axis(
    arr: ArrayLike,
    indices: ArrayLike,
    axis: int | None = -1,
    mode: Any = None,
    fill_value: Any = None,
    *,
    wrap_negative_indices: bool | None = None,
) -> Array:
    """From each line along `axis`, the elements that the same line of `indices` names.

    `indices` has as many axes as `arr`, and the two broadcast along the others. `mode` is as in `Array.at`.

    >>> jnp.take_along_axis(jnp.array([[1, 2], [3, 4]]), jnp.array([[1], [0]]), axis=1)
    Array([[2],
           [3]], dtype=int32)
    """
    x, index, axis = _lined_up("take_along_axis", arr, indices, axis)
    if mode is None:
        check_index(index, -x.shape[axis], x.shape[axis] - 1, f"axis {axis} of {x.type}")
    last = x.ndim - 1
    x, index = basics.move_axis(x, axis, last), basics.move_axis(index, axis, last)
    if wrap_negative_indices or wrap_negative_indices is None:
        index = wrapped(index, x.shape[-1])
    if mode == "one_hot":  # JAX's product with a one-hot matrix, which is zero out of range.
        mode, fill_value = "fill", 0
    mode = GatherScatterMode.from_any(mode)
    places = Places(x.shape, [clamped(index, x.shape[-1]) if mode is GatherScatterMode.CLIP else index], (last,), last)
    fills = mode is GatherScatterMode.FILL_OR_DROP
    return basics.move_axis(places.read_or(x, filler(fill_value, x.dtype)) if fills else places.read(x), last, axis)


def _refuse_in_place(name: str, inplace: bool) -> None:
    if inplace:
        raise ValueError(f"Arrays are immutable, so {name} needs inplace=False, and returns the changed array.")


def put_along_axis(
    arr: ArrayLike, indices: ArrayLike, values: ArrayLike, axis: int | None, inplace: bool = True, *, mode: Any = None
) -> Array:
    """`arr` with `values` at the places that `take_along_axis` would read."""
    _refuse_in_place("put_along_axis", inplace)
    x, index, along = _lined_up("put_along_axis", arr, indices, axis)
    updates = broadcast_to(cast_input(values, x.dtype), index.shape)
    x, index, updates = (moveaxis(one, along, -1) for one in (x, wrapped(index, x.shape[along]), updates))
    if GatherScatterMode.from_any(mode) is GatherScatterMode.CLIP:
        index = clamped(index, x.shape[-1])
    result = moveaxis(Places(x.shape, [index], (x.ndim - 1,), x.ndim - 1).write(x, updates, "set"), -1, along)
    return lax.reshape(result, np.shape(arr)) if axis is None else result


def put(a: ArrayLike, ind: ArrayLike, v: ArrayLike, mode: str | None = None, *, inplace: bool = True) -> Array:
    """`a` with the values `v`, repeated as needed, at the flat positions `ind`."""
    _refuse_in_place("put", inplace)
    x, index, values = operand(a), ravel(_positions("put", ind)), asarray(v)
    if not values.size:
        return x
    if mode is not None:
        index = _confined("put", index, x.size, mode)
    return lax.reshape(ravel(x).at[index].set(resize(values, index.size)), x.shape)


def place(arr: ArrayLike, mask: ArrayLike, vals: ArrayLike, *, inplace: bool = True) -> Array:
    """`arr` with successive `vals`, repeated as needed, where `mask` holds."""
    _refuse_in_place("place", inplace)
    x, flags = operand(arr), ravel(truth(mask))
    if flags.size != x.size:
        raise ShapeError(f"place needs a mask with an element for each of {x.type}, not with {flags.size}.")
    values = take(asarray(fitting(vals, x.dtype), x.dtype), cumsum(flags) - 1, mode="wrap")
    return lax.reshape(where(flags, values, ravel(x)), x.shape)


def fill_diagonal(a: ArrayLike, val: ArrayLike, wrap: bool = False, *, inplace: bool = True) -> Array:
    """`a` with `val` on its main diagonal."""
    _refuse_in_place("fill_diagonal", inplace)
    x = operand(a)
    if wrap or x.ndim < 2:
        raise ValueError(f"fill_diagonal needs at least two axes and wrap=False, but got {x.type} and {wrap=}.")
    return x.at[diag_indices(min(x.shape), x.ndim)].set(resize(asarray(val), min(x.shape)))


def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Array:
    """At each element, the choice of the first condition that holds."""
    result, *choices = promote(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = where(condition, choice, result)
    return result


def choose(a: ArrayLike, choices: Any, out: None = None, mode: str = "raise") -> Array:
    """At each element, the choice that `a` numbers. A traced `a` needs the mode "clip" or "wrap"."""
    no_out("choose", out)
    index, *options = broadcast_arrays(_confined("choose", _positions("choose", a), len(choices), mode), *choices)
    return take_along_axis(stack(options), index[None], 0, mode="clip")[0]


def flatnonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The positions in the flattened array of the elements that are not zero."""
    return nonzero(ravel(a), size=size, fill_value=fill_value)[0]


def nonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> tuple[Array, ...]:
    """For each axis, the positions of the elements that are not zero. Under `jit`, `size` says how many to give.

    If there are fewer than `size`, the rest are `fill_value`, by default 0.

    >>> jnp.nonzero(jnp.array([0, 5, 0, 7]), size=3, fill_value=-1)
    (Array([ 1,  3, -1], dtype=int32),)
    """
    flags = truth(a)
    if not flags.ndim:
        raise ShapeError("nonzero needs at least one axis; see atleast_1d.")
    count = sum(flags)
    size = int(known(count, "nonzero without `size`")) if size is None else size
    slots = where(ravel(flags), cumsum(flags) - 1, size)
    flat = zeros(size, int).at[slots].set(arange(flags.size))
    found = unravel_index(flat, [max(length, 1) for length in flags.shape])
    if fill_value is None:
        return found
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value,) * flags.ndim
    return tuple(where(arange(size) < count, index, fill) for index, fill in zip(found, fills, strict=True))


def argwhere(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The positions of the elements that are not zero, one to a row."""
    return stack(nonzero(atleast_1d(a), size=size, fill_value=fill_value), 1)[:, : np.ndim(a)]


def compress(
    condition: ArrayLike,
    a: ArrayLike,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    out: None = None,
) -> Array:
    """The slices along `axis` for which `condition` holds. Under `jit`, `size` says how many to give."""
    (x, axis), flags = flat_if_none(a, axis), asarray(condition, bool)
    length = x.shape[axis]
    if flags.ndim != 1 or (flags.size > length and known(flags[length:].any(), "A condition that is too long")):
        raise ShapeError(f"The condition {flags.type} does not fit along axis {axis} of {x.type}.")
    index = flatnonzero(flags, size=size, fill_value=length)
    return take(x, index, axis, out, fill_value=fill_value)


def extract(condition: ArrayLike, arr: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = 0) -> Array:
    """The elements for which `condition` holds, as a vector."""
    return compress(ravel(condition), arr, size=size, fill_value=fill_value)


def delete(arr: ArrayLike, obj: Any, axis: int | None = None, *, assume_unique_indices: bool = False) -> Array:
    """`arr` without the slices that `obj` indexes along `axis`. Traced indices must be promised to be unique."""
    x, axis = flat_if_none(arr, axis)
    length = x.shape[axis]
    if isinstance(obj, Tracer) and assume_unique_indices:
        return compress(lax.full((length,), True).at[obj].set(False), x, axis, size=length - obj.size)
    removed = obj if isinstance(obj, slice) else known(obj, "delete without assume_unique_indices")
    return x[_along(axis, np.delete(np.arange(length), removed))]


def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Array:
    """`arr` with `values` put in before the positions `obj` along `axis`."""
    x, axis = flat_if_none(arr, axis)
    length = x.shape[axis]
    index = arange(*obj.indices(length)) if isinstance(obj, slice) else _positions("insert", obj)
    new = lax.broadcast_to_rank(asarray(fitting(values, x.dtype), x.dtype), x.ndim)
    new = moveaxis(new, 0, axis) if not index.ndim else new
    index = broadcast_to(ravel(index), new.shape[axis] if index.size == 1 else index.size)
    index = clamped(wrapped(index, length), length + 1)
    new = broadcast_to(new, replaced(x.shape, axis, index.size))
    # Sorting by position, with the new slices ahead of the old, interleaves the two.
    places = lax.concatenate([asarray(index, int), arange(length)], 0)
    return lax.concatenate([new, x], axis)[_along(axis, lax.sort_key_val(places, arange(places.size))[1])]


def repeat(a: ArrayLike, repeats: Any, axis: int | None = None, *, total_repeat_length: int | None = None) -> Array:
    """Repeats each element along `axis`. Traced `repeats` need `total_repeat_length`, the size of the result.

    `repeats` is one count for all, or a count for each. Without `axis`, the array is flattened first.

    >>> jnp.repeat(jnp.array([7, 8]), jnp.array([1, 3]))
    Array([7, 8, 8, 8], dtype=int32)
    """
    x, axis = flat_if_none(a, axis)
    length = x.shape[axis]
    if total_repeat_length is None:
        counts = known(repeats, "repeat without total_repeat_length")
        if counts.size != 1:
            return x[_along(axis, np.repeat(np.arange(length), counts))]
        spread = broadcast_to(lax.expand_dims(x, (axis + 1,)), replaced(x.shape, axis, length, counts.item()))
        return lax.collapse(spread, axis, axis + 2)
    ends = cumsum(broadcast_to(asarray(fitting(repeats, dtypes.named(int)), int), length))
    return x[_along(axis, cumsum(zeros(total_repeat_length, int).at[ends[:-1]].add(1)))]


def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The diagonals of the matrices in two axes, along a new last axis."""
    x = operand(a)
    x = moveaxis(x, canonical_axes((axis1, axis2), x.ndim), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    count = smaller(*x.shape[-2:])
    if type(count) is not int:  # A stride cannot be symbolic.
        return x[..., arange(count), arange(count)]
    return lax.collapse(x[..., :count, :count], -2)[..., :: count + 1]


def trace(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None) -> Array:
    """The sum of a diagonal."""
    return sum(diagonal(a, offset, axis1, axis2), -1, dtype, out)


def diag(v: ArrayLike, k: int = 0) -> Array:
    """Diagonal `k` of a matrix, or the matrix that has a vector as that diagonal.

    A positive `k` is above the main diagonal.

    >>> jnp.diag(jnp.array([1, 2]))
    Array([[1, 0],
           [0, 2]], dtype=int32)
    """
    x = operand(v)
    if x.ndim not in (1, 2):
        raise ShapeError(f"diag takes a vector or a matrix, not {x.type}.")
    if x.ndim == 2:
        return diagonal(x, k)
    zero = basics.zero_like(x)
    return where(eye(x.size + abs(k), k=k, dtype=bool), lax.pad(x, zero, [(max(k, 0), max(-k, 0), 0)]), zero)


def diagflat(v: ArrayLike, k: int = 0) -> Array:
    """The matrix that has all the elements of `v` as diagonal `k`."""
    return diag(ravel(v), k)


def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """The index of the main diagonal."""
    return (arange(n),) * ndim


def diag_indices_from(arr: ArrayLike) -> tuple[Array, ...]:
    """The index of the main diagonal of `arr`, whose axes are of one size."""
    shape = np.shape(arr)
    if len(shape) < 2 or len(set(shape)) > 1:
        raise ShapeError(f"diag_indices_from needs two or more axes of one size, not {shape}.")
    return diag_indices(shape[0], len(shape))


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The index of the elements on and below diagonal `k`."""
    return tuple(map(asarray, np.tril_indices(n, k, m)))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The index of the elements on and above diagonal `k`."""
    return tuple(map(asarray, np.triu_indices(n, k, m)))


def tril_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """`tril_indices` for the matrix `arr`."""
    rows, columns = np.shape(arr)
    return tril_indices(rows, k, columns)


def triu_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """`triu_indices` for the matrix `arr`."""
    rows, columns = np.shape(arr)
    return triu_indices(rows, k, columns)


def mask_indices(n: int, mask_func: Callable[..., Array], k: int = 0, *, size: int | None = None) -> tuple[Array, ...]:
    """The index of the elements of a square matrix that `mask_func`, such as `triu`, keeps."""
    return mask_func(asarray(np.ones((n, n), bool)), k).nonzero(size=size)


def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """The index that picks every combination of the positions in some vectors, or masks."""
    vectors = [flatnonzero(x) if x.dtype == dtypes.bool_ else x for x in map(asarray, args)]
    return tuple(meshgrid(*vectors, sparse=True, indexing="ij"))


def unravel_index(indices: ArrayLike, shape: Any) -> tuple[Array, ...]:
    """Flat positions as a position along each axis of `shape`. Those out of range are clamped."""
    sizes = integers(shape)
    count = math.prod(sizes)
    rest = clamped(wrapped(widened(_positions("unravel_index", indices), count), count), count)
    found = []
    for size in reversed(sizes):
        found.append(lax.rem(rest, size))
        rest = lax.div(rest, size)
    return tuple(reversed(found))


def ravel_multi_index(
    multi_index: Sequence[ArrayLike], dims: Sequence[int], mode: str = "raise", order: str = "C", *, dtype: Any = None
) -> Array:
    """Positions along each axis as flat positions. Traced ones need the mode "clip", "wrap" or "ignore"."""
    if order not in ("C", "F"):
        raise ValueError(f'order is "C" or "F", not {order!r}.')
    indices, sizes = [_positions("ravel_multi_index", positions) for positions in multi_index], integers(dims)
    flat = zeros((), result_type(dtypes.named(int), *indices) if dtype is None else dtype)
    if math.prod(sizes) - 1 > np.iinfo(flat.dtype).max:
        raise ValueError(f"The flat positions in {sizes} do not fit in {flat.dtype}. Pass a wider dtype.")
    pairs = list(zip(indices, sizes, strict=True))
    for index, size in pairs if order == "C" else reversed(pairs):
        confined = index if mode == "ignore" else _confined("ravel_multi_index", index, size, mode)
        flat = flat * size + confined.astype(flat.dtype)
    return flat
