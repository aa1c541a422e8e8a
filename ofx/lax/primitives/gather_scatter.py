"""The general gather and scatter, which move whole blocks, in terms of the primitives that move elements."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import Axes, Shape
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, as_array, constant
from ofx.lax.operands import cast_input, index_dtype, integers, other_axes, same_dtype
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement
from ofx.lax.primitives.indexing import Places, as_index, clamped, in_bounds
from ofx.lax.primitives.operation import named


class GatherScatterMode(enum.Enum):
    """What an index out of range does: it is clamped, or its element is filled in or dropped."""

    CLIP = "clip"
    FILL_OR_DROP = "fill"
    PROMISE_IN_BOUNDS = "promise_in_bounds"

    @staticmethod
    def from_any(mode: Any) -> "GatherScatterMode":
        return GatherScatterMode("fill" if mode in (None, "drop") else mode)


class GatherDimensionNumbers(NamedTuple):
    """Which axes of a gather's result run over a block, and which axes of the operand are dropped and indexed."""

    offset_dims: tuple[int, ...]
    collapsed_slice_dims: tuple[int, ...]
    start_index_map: tuple[int, ...]
    operand_batching_dims: tuple[int, ...] = ()
    start_indices_batching_dims: tuple[int, ...] = ()


class ScatterDimensionNumbers(NamedTuple):
    """Which axes of a scatter's updates run over a block, and which axes of the operand are left out and indexed."""

    update_window_dims: Sequence[int]
    inserted_window_dims: Sequence[int]
    scatter_dims_to_operand_dims: Sequence[int]
    operand_batching_dims: Sequence[int] = ()
    scatter_indices_batching_dims: Sequence[int] = ()


def filler(value: Any, dtype: DType) -> Array:
    """What stands for an element that is out of range: by default NaN, or the most conspicuous value there is."""
    if value is not None:
        return cast_input(value, dtype, True)
    if dtype in dtypes.KEYS:
        return cast_input(2**32 - 1, dtype, False)
    operation = "max" if dtypes.kind(dtype) == "i" else "min"
    return constant(np.nan if dtypes.is_inexact(dtype) else dtypes.identity(operation, dtype), dtype, True)


def _require_fitting(name: str, x: Array, indices: Array, numbers: Any, block_rank: int | None = None) -> None:
    """Refuses dimension numbers whose axes are repeated, out of order or missing. A scatter gives its updates' rank."""
    block_axes, left_out, start_axes, shared, shared_by = map(integers, numbers)
    names, lead = numbers._fields, indices.ndim - 1
    for what, axes, rank, is_sorted in (
        (names[0], block_axes, lead + len(block_axes), True),
        (names[1], left_out, x.ndim, True),
        (names[3], shared, x.ndim, True),
        (f"{names[1]} and {names[3]}", left_out + shared, x.ndim, False),
        (f"{names[2]} and {names[3]}", start_axes + shared, x.ndim, False),
        (names[4], shared_by, lead, False),
    ):
        if len(set(axes) & set(range(rank))) < len(axes) or (is_sorted and list(axes) != sorted(axes)):
            order = "rising" if is_sorted else "distinct"
            raise ShapeError(
                f"In {name} on {x.type} by {indices.type}, {what} must be {order} axes below {rank}: {axes}."
            )
    if [x.shape[axis] for axis in shared] != [indices.shape[axis] for axis in shared_by]:
        raise ShapeError(
            f"The batching axes of {name} differ in size: {shared} of {x.type}, {shared_by} of {indices.type}."
        )
    if len(block_axes + left_out + shared) != x.ndim:
        raise ShapeError(f"In {name}, {names[0]}, {names[1]} and {names[3]} must account for each axis of {x.type}.")
    if block_rank not in (None, lead + len(block_axes)):
        raise ShapeError(
            f"{name} by {indices.type} needs updates with {lead + len(block_axes)} axes, not {block_rank}."
        )


def _blocks(shape: Shape, indices: Array, numbers: Any, sizes: Shape, clip: bool) -> tuple[Places, Axes]:
    """The places of all the blocks' elements, and the order in which they hold a block's axes."""
    _, _, start_axes, shared_axes, shared_by = map(tuple, numbers)
    if len(sizes) != len(shape) or indices.shape[-1:] != (len(start_axes),) or any(map(int.__gt__, sizes, shape)):
        raise ShapeError(f"Cannot place blocks of shape {sizes} in shape {shape} by {indices.type} and {numbers}.")
    axes = tuple(a for a in range(len(shape)) if a in start_axes + shared_axes or sizes[a] != shape[a]) or (0,)
    lead = indices.ndim - 1
    grid, dtype = (*indices.shape[:-1], *(sizes[axis] for axis in axes)), index_dtype(max(shape))
    starts = dict(zip(start_axes, movement.unstack(indices, -1)))
    slack = {axis: shape[axis] - sizes[axis] + 1 for axis in starts}

    def spread(x: Array) -> Array:
        return basics.broadcast_in_dim(x, grid, tuple(range(lead)))

    picks = []
    for position, axis in enumerate(axes, lead):
        along = shared_by[shared_axes.index(axis)] if axis in shared_axes else position
        pick = movement.broadcasted_iota(dtype, grid, along)
        if axis in starts:
            pick = lax.add(pick, spread(basics.convert(clamped(starts[axis], slack[axis]), dtype)))
        picks.append(pick)
    if starts and not clip:
        # A block that does not fit is left out whole.
        picks[0] = lax.select(spread(in_bounds(list(starts.values()), list(slack.values()))), picks[0], -1)
    return Places(shape, picks, axes), axes + other_axes(len(shape), axes)


def _block_axes_last(ndim: int, block_axes: Sequence[int]) -> Axes:
    return (*other_axes(ndim, block_axes), *block_axes)


def gather(
    operand: ArrayLike,
    start_indices: ArrayLike,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: str | GatherScatterMode | None = None,
    fill_value: Any = None,
) -> Array:
    """Blocks of shape `slice_sizes`, each from the corner that a vector of `start_indices` gives."""
    x, indices, sizes = as_array(operand), as_index(start_indices), integers(slice_sizes)
    _require_fitting("gather", x, indices, dimension_numbers)
    clip = mode is None or GatherScatterMode.from_any(mode) is not GatherScatterMode.FILL_OR_DROP
    places, order = _blocks(x.shape, indices, dimension_numbers, sizes, clip)
    blocks = places.read(x) if clip else places.read_or(x, filler(fill_value, x.dtype))
    lead = indices.ndim - 1
    kept = other_axes(x.ndim, (*dimension_numbers.collapsed_slice_dims, *dimension_numbers.operand_batching_dims))
    shape = (*indices.shape[:-1], *(sizes[axis] for axis in kept))
    blocks = movement.reshape(blocks, shape, (*range(lead), *(lead + axis for axis in basics.inverse(order))))
    return basics.transpose(blocks, basics.inverse(_block_axes_last(len(shape), dimension_numbers.offset_dims)))


def _scatter(name: str, combine: str, doc: str) -> Callable[..., Array]:
    def function(
        operand: ArrayLike,
        scatter_indices: ArrayLike,
        updates: ArrayLike,
        dimension_numbers: ScatterDimensionNumbers,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: str | GatherScatterMode | None = None,
    ) -> Array:
        (x, blocks), indices = same_dtype(operand, updates), as_index(scatter_indices)
        _require_fitting(name, x, indices, dimension_numbers, blocks.ndim)
        block_axes, left_out, _, shared, _ = dimension_numbers
        lengths = dict(zip(other_axes(x.ndim, (*left_out, *shared)), block_axes, strict=True))
        sizes = tuple(blocks.shape[lengths[axis]] if axis in lengths else 1 for axis in range(x.ndim))
        clip = GatherScatterMode.from_any(mode) is GatherScatterMode.CLIP
        places, order = _blocks(x.shape, indices, dimension_numbers, sizes, clip)
        lead = indices.ndim - 1
        blocks = movement.reshape(blocks, (*indices.shape[:-1], *sizes), _block_axes_last(blocks.ndim, block_axes))
        blocks = basics.transpose(blocks, (*range(lead), *(lead + axis for axis in order)))
        return places.write(x, lax.neg(blocks) if name == "scatter_sub" else blocks, combine)

    return named(function, name, doc)


scatter = _scatter("scatter", "set", "`operand` with blocks of `updates` written where `gather` would read them.")
scatter_add = _scatter("scatter_add", "add", "As `scatter`, adding the updates.")
scatter_sub = _scatter("scatter_sub", "add", "As `scatter`, subtracting the updates.")
scatter_mul = _scatter("scatter_mul", "mul", "As `scatter`, multiplying by the updates.")
scatter_max = _scatter("scatter_max", "max", "As `scatter`, keeping the larger values.")
scatter_min = _scatter("scatter_min", "min", "As `scatter`, keeping the smaller values.")
