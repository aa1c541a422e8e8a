"""Sliding windows, and reductions over them or by a function of the user's."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce as fold
from typing import Any

import numpy as np

from ofx.core import tree
from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.index import Point
from ofx.core.ir.scalar import Operand, Scalar
from ofx.core.ir.sizes import as_size, larger, least
from ofx.core.ir.types import ArrayType, Axes, Shape
from ofx.core.sharding.factors import Factors, Shard
from ofx.core.tracing import basics, eager
from ofx.core.tracing.array import Array, as_array, type_of
from ofx.core.tracing.batching import on_each_element
from ofx.core.tracing.call import as_one_call
from ofx.core.tracing.primitive import Batched, Linear, LinearPrimitive, Role
from ofx.core.tracing.subprograms import cut
from ofx.lax.operands import canonical_axes, cast, index_dtype, integers, other_axes, replaced
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement, reductions
from ofx.lax.primitives.indexing import gather_p, scatter_p
from ofx.lax.primitives.movement import dilated

Arrays = Sequence[Array]
Margins = tuple[tuple[int, int], ...]
# Windows of up to this many elements are written out element by element, as are those of pooling with sides this short.
_SMALL, _SHORT = 16, 4
# Adding up to this many shifted copies beats a scatter.
_MOST_SHIFTS = 64


def window_count(length: int, size: int, stride: int, dilation: int = 1) -> int:
    return max(0, (length - dilated(size, dilation)) // stride + 1)


class Windows(LinearPrimitive):
    """Replaces `axis` by two: windows that start `stride` apart, and their `size` elements, `dilation` apart."""

    allows_cse = False  # A convolution's patches are far cheaper to cut again than to keep.
    role = Role.MOVEMENT

    def infer(self, x: ArrayType, *, axis: int, size: int, stride: int, dilation: int) -> ArrayType:
        if min(size, stride, dilation) < 1:
            raise ShapeError(f"A window needs a positive size, stride and dilation, not {size, stride, dilation}.")
        return x.with_shape(replaced(x.shape, axis, window_count(x.shape[axis], size, stride, dilation), size))

    def evaluate(self, x: np.ndarray, *, axis: int, size: int, stride: int, dilation: int) -> np.ndarray:
        starts = np.arange(window_count(x.shape[axis], size, stride, dilation)) * stride
        return np.take(x, starts[:, None] + np.arange(size) * dilation, axis)

    def transpose(self, cotangent: Array, x: Linear, *, axis: int, size: int, stride: int, dilation: int) -> Any:
        length, count = x.type.shape[axis], cotangent.shape[axis]
        if dilation == 1 and _SMALL < size <= _SMALL * stride and count:
            return [_overlap_added(cotangent, axis, stride, length)]
        if size > _MOST_SHIFTS or not count:
            starts, offsets = (movement.broadcasted_iota(index_dtype(length), (count, size), i) for i in (0, 1))
            index = lax.add(lax.mul(starts, stride), lax.mul(offsets, dilation))
            updates = basics.transpose(cotangent, (axis, axis + 1, *other_axes(cotangent.ndim, (axis, axis + 1))))
            return [scatter_p.bind(basics.zeros(x.type), updates, index, axes=(axis,), batch=0, combine="add")]

        def placed(offset: int) -> Array:
            low = offset * dilation
            element = movement.index_in_dim(cotangent, offset, axis + 1, keepdims=False)
            high = length - low - dilated(count, stride)
            return movement.pad_in_dim(element, basics.zero_like(element), axis, low, high, stride - 1)

        return [fold(basics.add, map(placed, range(size)))]

    def batch(self, x: Batched, *, axis: int, **window: int) -> Batched:
        mapped = x.axis or 0
        return Batched(self.bind(x.value, axis=x.shift((axis,))[0], **window), mapped + (mapped > axis))

    def factors(self, x: ArrayType, *, axis: int, stride: int, **_: int) -> Factors:
        labels = tuple(range(x.ndim))
        return Factors([labels], replaced(labels, axis, axis, None), [[0]], strides={axis: stride})

    def on_shard(self, shard: Shard, x: Array, *, axis: int, size: int, stride: int, dilation: int) -> Array:
        if shard.is_split(axis):
            x = shard.recut(x, axis, axis, shard.shape[axis] * stride, overlap=dilated(size, dilation) - stride)
        return self.bind(x, axis=axis, size=size, stride=stride, dilation=dilation)

    def lower(self, at: Point, x: Operand, *, axis: int, size: int, stride: int, dilation: int) -> Scalar:
        return x[(*at[:axis], at[axis] * stride + at[axis + 1] * dilation, *at[axis + 2 :])]


windows_p = Windows("windows")


def _overlap_added(windows: Array, axis: int, stride: int, length: int) -> Array:
    """The sum of `windows`, each in its place along `length`. Their parts of one stride lie end to end."""
    zero, size = basics.zero_like(windows), windows.shape[axis + 1]

    def placed(low: int) -> Array:
        part = movement.pad_in_dim(windows, zero, axis + 1, -low, low + stride - size)
        part = movement.collapse(part, axis, axis + 2)
        return movement.pad_in_dim(part, zero, axis, low, length - low - part.shape[axis])

    return fold(basics.add, map(placed, range(0, size, stride)))


def sliding_windows(x: Array, first: int, sizes: Shape, strides: Shape, dilations: Shape) -> Array:
    """Replaces the run of axes from `first` by the windows' positions, followed by the positions within a window."""
    ndim, rank = x.ndim, len(sizes)
    for i in reversed(range(rank)):
        x = windows_p.bind(x, axis=first + i, size=sizes[i], stride=strides[i], dilation=dilations[i])
    end = first + 2 * rank
    order = *range(first), *range(first, end, 2), *range(first + 1, end, 2), *range(end, ndim + rank)
    return basics.transpose(x, order)


def padtype_to_pads(
    in_shape: Sequence[int], window_shape: Sequence[int], window_strides: Sequence[int], padding: str
) -> list[tuple[int, int]]:
    """The (low, high) padding of each axis that "VALID", "SAME" or "SAME_LOWER" stands for."""
    kind = padding.upper()
    if kind not in ("VALID", "SAME", "SAME_LOWER"):
        raise ValueError(f'Padding is "VALID", "SAME", "SAME_LOWER" or (low, high) pairs, not {padding!r}.')
    margins = []
    for length, size, stride in zip(*map(integers, (in_shape, window_shape, window_strides)), strict=True):
        total = 0 if kind == "VALID" else larger((-(-length // stride) - 1) * stride + size - length, 0)
        low = (total + (kind == "SAME_LOWER")) // 2
        margins.append((low, total - low))
    return margins


def margins_for(padding: Any, lengths: Shape, sizes: Shape, strides: Shape, dilations: Shape) -> Margins:
    if isinstance(padding, str):
        padding = padtype_to_pads(lengths, list(map(dilated, sizes, dilations)), strides, padding)
    if any(np.shape(pair) != (2,) for pair in padding):
        raise ShapeError(f'Padding is a (low, high) pair for each axis, or a name such as "SAME", not {padding}.')
    return tuple((as_size(low), as_size(high)) for low, high in padding)


def _monoid(computation: Callable[..., Any]) -> Any:
    """The reduction that a well-known function of two arguments stands for."""
    if not getattr(computation, "__module__", "").startswith(("ofx.", "_operator")):
        return None
    return _MONOIDS.get(getattr(computation, "__name__", ""))


_MONOIDS = {
    "add": reductions.reduce_sum,
    **dict.fromkeys(["mul", "multiply"], reductions.reduce_prod),
    **dict.fromkeys(["max", "maximum"], reductions.reduce_max),
    **dict.fromkeys(["min", "minimum"], reductions.reduce_min),
    "bitwise_and": reductions.reduce_and,
    "bitwise_or": reductions.reduce_or,
    **dict.fromkeys(["xor", "bitwise_xor"], reductions.reduce_xor),
}


def _flatten_with_starts(operands: Any, init_values: Any) -> tuple[list[Array], list[Array], Any]:
    leaves, structure = tree.flatten(operands)
    arrays = list(map(as_array, leaves))
    if tree.structure(init_values) != structure or any(type_of(start).shape for start in tree.leaves(init_values)):
        raise ShapeError(f"A reduction of {structure} starts from as many scalars, not from {init_values!r:.80}.")
    starts = [cast(start, x.dtype, type_of(start).weak_type) for start, x in zip(tree.leaves(init_values), arrays)]
    return arrays, starts, structure


def reduce(operands: Any, init_values: Any, computation: Callable[[Any, Any], Any], dimensions: Sequence[int]) -> Any:
    """Reduces a pytree of arrays over `dimensions` by an associative function of scalars, from `init_values`."""
    arrays, starts, structure = _flatten_with_starts(operands, init_values)
    axes = tuple(sorted(canonical_axes(dimensions, arrays[0].ndim)))
    if (monoid := _monoid(computation)) and len(arrays) == 1:
        return tree.unflatten(structure, [computation(starts[0], monoid(arrays[0], axes))])

    def of_scalars(*scalars: Array) -> list[Any]:
        return tree.leaves(computation(*map(structure.unflatten, cut(scalars, len(arrays)))))

    def combine(left: Arrays, right: Arrays) -> Arrays:
        return on_each_element(of_scalars, *left, *right)

    shape = tuple(arrays[0].shape[axis] for axis in other_axes(arrays[0].ndim, axes))
    totals: Arrays = [basics.broadcast_to(start, shape) for start in starts]
    if arrays[0].size:
        totals = combine(totals, reductions.reduce_pairwise(combine, arrays, axes))
    return tree.unflatten(structure, totals)


def reduce_window(
    operand: Any,
    init_value: Any,
    computation: Callable[[Any, Any], Any],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Any:
    """`reduce` over each position of a sliding window. Padding and dilation fill with `init_value`."""
    arrays, starts, structure = _flatten_with_starts(operand, init_value)
    shape, ndim = arrays[0].shape, arrays[0].ndim
    given = window_dimensions, window_strides, base_dilation, window_dilation
    sizes, strides, spacings, dilations = ((1,) * ndim if values is None else integers(values) for values in given)
    if any(len(values) != ndim or min(values, default=1) < 1 for values in (sizes, strides, spacings, dilations)):
        raise ShapeError(f"reduce_window needs a positive size, stride and dilation for each axis of {arrays[0].type}.")
    margins = margins_for(padding, shape, sizes, strides, dilations)
    config = [(low, high, spacing - 1) for (low, high), spacing in zip(margins, spacings, strict=True)]
    padded = [movement.pad(x, start, config) for x, start in zip(arrays, starts)]
    monoid = _monoid(computation)

    def pooled() -> Any:
        x, stages = padded[0], _stages(sizes, strides, dilations)
        if monoid in (reductions.reduce_max, reductions.reduce_min) and dtypes.is_inexact(x.dtype):
            for stage in stages:
                x = _first_extreme(x, monoid is reductions.reduce_max, *stage)
            return structure.unflatten([_better(x, starts[0], monoid is reductions.reduce_max)])
        if monoid and len(stages) > 1 and len(arrays) == 1:
            x = basics.convert(x, dtypes.float32) if x.dtype in dtypes.NARROW_FLOATS else x
            for stage in stages:
                x = monoid(sliding_windows(x, 0, *stage), tuple(range(ndim, 2 * ndim)))
            return structure.unflatten([computation(starts[0], cast(x, padded[0].dtype, padded[0].type.weak_type))])
        patches = [sliding_windows(x, 0, sizes, strides, dilations) for x in padded]
        return reduce(structure.unflatten(patches), structure.unflatten(starts), computation, range(ndim, 2 * ndim))

    copied = math.prod(map(window_count, padded[0].shape, sizes, strides, dilations)) * math.prod(sizes)
    # Outside `jit` every window would be copied. Compiled as one program, they are read in place.
    is_large = least(copied) > max(eager.MOST_SCRATCH, _SMALL * least(padded[0].size))
    return as_one_call(pooled) if is_large else pooled()


def _stages(sizes: Shape, strides: Shape, dilations: Shape) -> list[tuple[Shape, ...]]:
    """Large windows that overlap are reduced one axis at a time. Starting from the last keeps the order of ties."""
    axes = [axis for axis in reversed(range(len(sizes))) if sizes[axis] > 1 or strides[axis] > 1]
    if math.prod(sizes) <= max(_SMALL, 2 * math.prod(strides)):
        return [(sizes, strides, dilations)]
    ones = (1,) * len(sizes)
    return [tuple(replaced(ones, axis, each[axis]) for each in (sizes, strides, dilations)) for axis in axes]


def _better(best: Array, other: Array, largest: bool) -> Array:
    beaten = lax.gt(other, best) if largest else lax.lt(other, best)
    return lax.select(lax.bitwise_or(beaten, lax.ne(other, other)), other, best)


def _first_extreme(x: Array, largest: bool, sizes: Shape, strides: Shape, dilations: Shape) -> Array:
    """Pooling in which the first of equal elements gets the whole gradient."""
    counts = list(map(window_count, x.shape, sizes, strides, dilations))
    if math.prod(sizes) > _SMALL or max(sizes, default=1) > _SHORT or 0 in counts:
        within: Axes = tuple(range(x.ndim, 2 * x.ndim))
        patches = reductions.merge_last(sliding_windows(x, 0, sizes, strides, dilations), within)
        first = (reductions.argmax if largest else reductions.argmin)(patches, -1, dtypes.int32)
        return gather_p.bind(patches, first, axes=(x.ndim,), batch=x.ndim)

    def element(starts: Shape) -> Array:
        limits = [start + dilated(count, stride) for start, count, stride in zip(starts, counts, strides)]
        return movement.slice(x, starts, limits, strides)

    offsets = itertools.product(*[range(0, size * dilation, dilation) for size, dilation in zip(sizes, dilations)])
    return fold(lambda best, other: _better(best, other, largest), map(element, offsets))
