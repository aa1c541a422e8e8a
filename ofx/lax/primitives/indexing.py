"""Primitives that read and write at positions computed from data."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import Point
from ofx.core.ir.program import Equation
from ofx.core.ir.scalar import Operand, Scalar
from ofx.core.ir.sizes import larger, smaller
from ofx.core.ir.types import ArrayType, Axes, Shape
from ofx.core.sharding.factors import Factors, Shard
from ofx.core.tracing import basics
from ofx.core.tracing.access import in_part
from ofx.core.tracing.array import Array, ArrayLike, as_array, constant
from ofx.core.tracing.basics import batch_size, move_batch, zeros
from ofx.core.tracing.primitive import Access, Batched, Linear, LinearPrimitive, Role, Tangent
from ofx.lax.operands import canonical_axis, index_dtype, inserted, integers, other_axes, replaced, same_dtype
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement
from ofx.lax.primitives.bounds_check import check_index
from ofx.lax.primitives.movement import Joining, or_zeros

PASSES_INDICES_ON = ("",)  # See `check_index`.
COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def as_index(x: ArrayLike) -> Array:
    """`x`, as int32 if it has integers of less than a byte, such as the codes of quantised weights."""
    index = as_array(x)
    return basics.convert(index, dtypes.int32) if index.dtype in dtypes.SMALL_INTEGERS else index


def widened(index: Array, size: int) -> Array:
    """`index` in a dtype that also holds `size`."""
    index = as_index(index)
    return index if np.iinfo(index.dtype).max >= size else basics.convert(index, index_dtype(size))


def clamped(index: Array, size: int) -> Array:
    return lax.clamp(0, index, min(size - 1, np.iinfo(index.dtype).max))


def wrapped(index: Array, size: int) -> Array:
    """`index` with negative positions counted from the end of an axis of `size`."""
    if dtypes.kind(index.dtype) != "i":
        return index
    index = widened(index, size)
    return basics.select(lax.lt(index, 0), lax.add(index, size), index)


def in_bounds(indices: Sequence[Array], sizes: Sequence[int]) -> Array:
    return reduce(lax.bitwise_and, [lax.eq(index, clamped(index, size)) for index, size in zip(indices, sizes)])


def _check_starts(name: str, x: ArrayType, sizes: Shape, starts: Sequence[ArrayType]) -> None:
    if len(sizes) != x.ndim or not all(0 <= size <= whole for size, whole in zip(sizes, x.shape)):
        raise ShapeError(f"{name} cannot fit a block of shape {sizes} in {x}.")
    if len(starts) != x.ndim or any(start.shape or not dtypes.is_integer(start.dtype) for start in starts):
        raise DTypeError(f"{name} needs one 0-d integer for each axis of {x}, but got {list(starts)}.")


def _block(shape: Shape, sizes: Shape, starts: Sequence[np.ndarray]) -> tuple[Any, ...]:
    firsts = [min(max(int(start), 0), whole - size) for start, whole, size in zip(starts, shape, sizes)]
    return (*[slice(first, first + size) for first, size in zip(firsts, sizes)], ...)


def _block_indices(shape: Shape, sizes: Shape, starts: Sequence[Batched]) -> tuple[list[Array], Axes]:
    """For a block that each example places differently: its elements' indices, and the axes that they pick along."""
    size = batch_size(starts)
    axes = tuple(axis for axis, start in enumerate(starts) if start.axis is not None or sizes[axis] != shape[axis])
    grid = (size, *(sizes[axis] for axis in axes))
    indices = []
    for position, axis in enumerate(axes, 1):
        dtype = index_dtype(shape[axis])
        first = basics.convert(clamped(move_batch(starts[axis], size), shape[axis] - sizes[axis] + 1), dtype)
        offsets = movement.broadcasted_iota(dtype, grid, position)
        indices.append(basics.add(basics.broadcast_in_dim(first, grid, (0,)), offsets))
    return indices, axes


def _picked_first(ndim: int, axes: Axes) -> Axes:
    """The order in which gather and scatter hold the axes of a batch of blocks."""
    return (0, *(axis + 1 for axis in (*axes, *other_axes(ndim, axes))))


def _with_start(starts: Sequence[Batched], axis: int) -> tuple[Array, ...]:
    return inserted([start.value for start in starts], axis, constant(0, dtypes.int32))


class DynamicSlice(LinearPrimitive):
    """The block of shape `sizes` at `starts`, which are clamped so that it fits."""

    role = Role.MOVEMENT
    eager_limit = math.inf

    def infer(self, x: ArrayType, *starts: ArrayType, sizes: Shape) -> ArrayType:
        _check_starts(self.name, x, sizes, starts)
        return x.with_shape(sizes)

    def evaluate(self, x: np.ndarray, *starts: np.ndarray, sizes: Shape) -> np.ndarray:
        return x[_block(x.shape, sizes, starts)]

    def transpose(self, cotangent: Array, x: Linear, *starts: Array, sizes: Shape) -> list[Tangent]:
        total = zeros(x.type)
        if x.total is not None:
            total, cotangent = x.total, basics.add(self.bind(x.total, *starts, sizes=sizes), cotangent)
        return [dynamic_update_slice_p.bind(total, cotangent, *starts), *[None] * len(starts)]

    def accesses(self, equation: Equation) -> Mapping[int, Access]:
        return in_part(Access.READ, equation.inputs[0].type, equation.outputs[0].type)

    def batch(self, x: Batched, *starts: Batched, sizes: Shape) -> Batched:
        if all(start.axis is None for start in starts):
            axis = x.axis or 0
            block = inserted(sizes, axis, batch_size([x]))
            return Batched(self.bind(x.value, *_with_start(starts, axis), sizes=block), axis)
        indices, axes = _block_indices(x.shape, sizes, starts)
        blocks = gather_p.batch(x, *[Batched(index, 0) for index in indices], axes=axes, batch=0).value
        return Batched(basics.transpose(blocks, basics.inverse(_picked_first(len(sizes), axes))), 0)

    def factors(self, x: ArrayType, *starts: ArrayType, sizes: Shape) -> Factors:
        return Factors.runs([x, *starts], x.with_shape(sizes), [[0]])

    def on_shard(self, shard: Shard, x: Array, *starts: Array, sizes: Shape) -> Array:
        offsets, rest, block = _on_split_axes(shard, x, sizes, starts)
        return shard.shift(self.bind(x, *rest, sizes=block), 0, {axis: lax.neg(at) for axis, at in offsets.items()})

    def lower(self, at: Point, x: Operand, *starts: Operand, sizes: Shape) -> Scalar:
        return x[tuple(index + first for index, first in zip(at, _corner(x.type.shape, sizes, starts)))]


def _on_split_axes(
    shard: Shard, x: Array, sizes: Shape, starts: Sequence[Array]
) -> tuple[dict[int, Array], list[Array], Shape]:
    """A block's starts along the split axes that it does not fill, and the part of the piece `x` that it may touch."""
    whole, zero = shard.whole_shape(0), constant(0, dtypes.int32)
    offsets = {
        axis: basics.convert(clamped(starts[axis], whole[axis] - size + 1), index_dtype(whole[axis]))
        for axis, size in enumerate(sizes)
        if shard.is_split(axis) and size != whole[axis]
    }
    rest = [zero if axis in offsets else start for axis, start in enumerate(starts)]
    return offsets, rest, tuple(x.shape[axis] if shard.is_split(axis) else size for axis, size in enumerate(sizes))


def _corner(shape: Shape, sizes: Shape, starts: Sequence[Operand]) -> Point:
    return tuple(scalar.to_index(start[()], whole - size + 1) for start, whole, size in zip(starts, shape, sizes))


class DynamicUpdateSlice(Joining):
    """`x` with `update` written at `starts`, which are clamped so that it fits."""

    def infer(self, x: ArrayType, update: ArrayType, *starts: ArrayType) -> ArrayType:
        _check_starts(self.name, x, update.shape, starts)
        return self.result_type(x.shape, x, update)

    def evaluate(self, x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
        result = x.copy()
        result[_block(x.shape, update.shape, starts)] = update
        return result

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent], **_: Any) -> tuple[Array, Tangent]:
        return self.bind(*primals), self.bind(*map(or_zeros, tangents[:2], primals), *primals[2:])

    def transpose(self, cotangent: Array, x: Any, update: Any, *starts: Array) -> list[Tangent]:
        return [
            self.bind(cotangent, zeros(update.type), *starts) if isinstance(x, Linear) else None,
            dynamic_slice_p.bind(cotangent, *starts, sizes=update.type.shape) if isinstance(update, Linear) else None,
            *[None] * len(starts),
        ]

    def accesses(self, equation: Equation) -> Mapping[int, Access]:
        return in_part(Access.UPDATE, equation.inputs[0].type, equation.inputs[1].type)

    def batch(self, x: Batched, update: Batched, *starts: Batched) -> Batched:
        size = batch_size([x, update, *starts])
        if all(start.axis is None for start in starts):
            axis = x.axis or 0
            moved = move_batch(x, size, axis), move_batch(update, size, axis)
            return Batched(self.bind(*moved, *_with_start(starts, axis)), axis)
        indices, axes = _block_indices(x.shape, update.shape, starts)
        blocks = basics.transpose(move_batch(update, size), _picked_first(len(starts), axes))
        mapped = [Batched(operand, 0) for operand in (blocks, *indices)]
        return scatter_p.batch(x, *mapped, axes=axes, batch=0, combine="set")

    def factors(self, x: ArrayType, update: ArrayType, *starts: ArrayType) -> Factors:
        return Factors.runs([x, update, *starts], x, [[0, 1]])

    def on_shard(self, shard: Shard, x: Array, update: Array, *starts: Array) -> Array:
        offsets, rest, block = _on_split_axes(shard, x, shard.whole_shape(1), starts)
        if offsets:
            update = shard.shift(update, 1, offsets, dynamic_slice_p.bind(x, *rest, sizes=block))
        return self.bind(x, update, *rest)

    def lower(self, at: Point, x: Operand, update: Operand, *starts: Operand) -> Scalar:
        sizes = update.type.shape
        source = tuple(index - first for index, first in zip(at, _corner(x.type.shape, sizes, starts)))
        return movement.read_or(update, source, scalar.all_of(*map(scalar.in_range, source, sizes)), x[at])


def _picked_shape(name: str, x: ArrayType, indices: Sequence[ArrayType], axes: Axes, batch: int) -> Shape:
    """The shape of the elements of `x` that `indices` pick."""
    if not indices or any(not dtypes.is_integer(index.dtype) for index in indices):
        raise DTypeError(f"{name} needs integer indices, but got {list(indices)}.")
    shape = indices[0].shape
    ordered = len(axes) == len(indices) and all(a < b for a, b in zip((batch - 1, *axes), (*axes, x.ndim)))
    if not ordered or shape[:batch] != x.shape[:batch] or any(index.shape != shape for index in indices):
        raise ShapeError(f"{name} cannot index axes {axes} of {x}, after {batch} shared ones, by {list(indices)}.")
    return shape + tuple(x.shape[axis] for axis in range(batch, x.ndim) if axis not in axes)


def _picked_axes_first(x: np.ndarray, axes: Axes, batch: int) -> np.ndarray:
    return np.moveaxis(x, axes, range(batch, batch + len(axes)))


def _picking_labels(x: ArrayType, index: ArrayType, axes: Axes, batch: int) -> tuple[Axes, Axes, Axes]:
    """The labels of `x`, which are its axes, of the indices, and of the elements that they pick."""
    positions = (*range(batch), *range(x.ndim, x.ndim + index.ndim - batch))
    return tuple(range(x.ndim)), positions, positions + other_axes(x.ndim, (*range(batch), *axes))


def _into_piece(shard: Shard, index: Array, axis: int) -> Array:
    """Where an index along `axis`, clamped, falls in this device's piece. It may fall outside."""
    start = shard.start(axis)
    assert start is not None
    return lax.sub(basics.convert(clamped(index, shard.size(axis)), start.dtype), start)


def _with_route(factors: Factors, x: ArrayType, indices: Sequence[ArrayType], axes: Axes) -> Factors:
    """Whole rows that a list of indices picks can travel by all-to-all, as tokens do to their experts."""
    if axes != (0,) or indices[0].ndim != 1 or not x.size:
        return factors
    tables = sum(0 in labels for labels in (*factors.operands, factors.result))
    share = indices[0].size / (indices[0].size + tables * x.shape[0])
    return factors.with_route(x.ndim, 0, lambda count: 2 * share / count)


class Gather(LinearPrimitive):
    """The elements of `x` that index `i` picks along `axes[i]`, clamped to that axis.

    The indices have one shape, whose first `batch` axes are shared with `x`. The result has that shape,
    followed by the remaining axes of `x`. As in JAX, an index out of range passes no gradient back.
    """

    role = Role.MOVEMENT

    def infer(self, x: ArrayType, *indices: ArrayType, axes: Axes, batch: int) -> ArrayType:
        result = x.with_shape(_picked_shape(self.name, x, indices, axes, batch))
        if result.size and not x.size:
            raise IndexError(f"Cannot pick elements from the empty array {x}.")
        return result

    def evaluate(self, x: np.ndarray, *indices: np.ndarray, axes: Axes, batch: int) -> np.ndarray:
        shape, source = indices[0].shape, _picked_axes_first(x, axes, batch)
        if not x.size:
            return np.empty(shape + source.shape[batch + len(axes) :], x.dtype)
        inside = [
            np.maximum(np.minimum(index, min(x.shape[axis] - 1, np.iinfo(index.dtype).max)), 0)
            for index, axis in zip(indices, axes)
        ]
        return source[(*np.indices(shape, sparse=True)[:batch], *inside, ...)]

    def transpose(self, cotangent: Array, x: Linear, *indices: Array, axes: Axes, batch: int) -> list[Tangent]:
        if not x.type.size:
            return [None] * (1 + len(indices))
        total = zeros(x.type) if x.total is None else x.total
        return [Places(total.shape, indices, axes, batch).write(total, cotangent, "add"), *[None] * len(indices)]

    def accesses(self, equation: Equation) -> Mapping[int, Access]:
        return in_part(Access.READ, equation.inputs[0].type, equation.outputs[0].type)

    def batch(self, x: Batched, *indices: Batched, axes: Axes, batch: int) -> Batched:
        size = batch_size([x, *indices])
        if x.axis is None:
            moved = [move_batch(index, size, batch) for index in indices]
            return Batched(self.bind(x.value, *moved, axes=axes, batch=batch), batch)
        if x.axis > max(axes) and all(index.axis is None for index in indices):
            result = self.bind(x.value, *[index.value for index in indices], axes=axes, batch=batch)
            return Batched(result, result.ndim - x.value.ndim + x.axis)
        moved = [move_batch(operand, size) for operand in (x, *indices)]
        return Batched(self.bind(*moved, axes=tuple(axis + 1 for axis in axes), batch=batch + 1), 0)

    def factors(self, x: ArrayType, *indices: ArrayType, axes: Axes, batch: int) -> Factors:
        table, positions, picked = _picking_labels(x, indices[0], axes, batch)
        # Picking from a split table sums what the devices found, and keys cannot be summed.
        whole = axes if x.dtype in dtypes.KEYS else ()
        table_labels = tuple(None if axis in whole else axis for axis in table)
        factors = Factors([table_labels, *[positions] * len(indices)], picked, [[0]])
        return factors if whole else _with_route(factors, x, indices, axes)

    def on_shard(self, shard: Shard, x: Array, *indices: Array, axes: Axes, batch: int) -> Array:
        if shard.is_routed:
            size = shard.size(0)
            return shard.read_rows(x, 0, basics.convert(clamped(indices[0], size), index_dtype(2 * size)))
        local = {axis: _into_piece(shard, index, axis) for axis, index in zip(axes, indices) if shard.is_split(axis)}
        picked = self.bind(x, *map(local.get, axes, indices), axes=axes, batch=batch)
        if not local:
            return picked
        found = in_bounds(list(local.values()), [x.shape[axis] for axis in local])
        return basics.select(
            basics.broadcast_in_dim(found, picked.shape, tuple(range(found.ndim))), picked, basics.no_term(x)
        )

    def lower(self, at: Point, x: Operand, *indices: Operand, axes: Axes, batch: int) -> Scalar:
        rank = indices[0].type.ndim
        source = [*at[:batch], *at[rank:]]
        for index, axis in zip(indices, axes):
            source.insert(axis, scalar.to_index(index[at[:rank]], x.type.shape[axis]))
        return x[tuple(source)]


class Scatter(Joining):
    """`x` with `updates` combined into the elements that a gather would pick. Indices out of range are dropped.

    `combine` is set, add, mul, max or min. Narrow floats accumulate in float32.
    """

    role = Role.OTHER

    def infer(
        self, x: ArrayType, updates: ArrayType, *indices: ArrayType, axes: Axes, batch: int, combine: str
    ) -> ArrayType:
        shape = _picked_shape(self.name, x, indices, axes, batch)
        if updates.shape != shape:
            raise ShapeError(f"scatter into {x} needs updates of shape {shape}, but got {updates}.")
        if dtypes.kind(x.dtype) not in {"set": "biufck", "add": "biufc", "mul": "biufc"}.get(combine, "biuf"):
            raise DTypeError(f"scatter cannot combine {x} by {combine}.")
        return self.result_type(x.shape, x, updates)

    def evaluate(
        self, x: np.ndarray, updates: np.ndarray, *indices: np.ndarray, axes: Axes, batch: int, combine: str
    ) -> np.ndarray:
        result = x.astype(dtypes.accumulator(x.dtype))
        inside = np.logical_and.reduce([(index >= 0) & (index < x.shape[axis]) for index, axis in zip(indices, axes)])
        shared = np.nonzero(inside)[:batch] if batch else ()
        where = (*shared, *[index[inside].astype(np.intp) for index in indices])
        target, values = _picked_axes_first(result, axes, batch), updates[inside].astype(result.dtype, copy=False)
        if combine == "set":
            target[where] = values
        else:
            COMBINERS[combine].at(target, where, values)
        return result.astype(x.dtype, copy=False)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent], **params: Any) -> tuple[Array, Tangent]:
        x, updates, *indices = primals
        places, combine = Places(x.shape, indices, params["axes"], params["batch"]), params["combine"]
        if not x.size:
            return x, None
        if combine == "set" and tangents[1] is not None:
            places = places.without_duplicates()
        result = places.write(x, updates, combine)
        if combine == "mul":
            return result, _product_tangent(places, x, updates, *tangents[:2])
        if combine == "add" and tangents[1] is None:
            return result, tangents[0]
        x_dot, updates_dot = map(or_zeros, tangents[:2], primals)
        if combine in ("set", "add"):
            return result, places.write(x_dot, updates_dot, combine)
        # Whatever equals the extreme shares its gradient.
        kept, taken = lax.as_mask(lax.eq(x, result), x), lax.as_mask(lax.eq(updates, places.read(result)), x)
        total = places.write(lax.mul(x_dot, kept), lax.mul(updates_dot, taken), "add")
        return result, lax.div(total, places.write(kept, taken, "add"))

    def transpose(
        self, cotangent: Array, x: Any, updates: Any, *indices: Array, axes: Axes, batch: int, combine: str
    ) -> list[Tangent]:
        places = Places(cotangent.shape, indices, axes, batch)
        results: list[Tangent] = [None] * (2 + len(indices))
        if combine == "mul" and not isinstance(updates, Linear):
            return [places.write(cotangent, updates, combine), *results[1:]]
        if combine not in ("set", "add"):
            return super().transpose()
        if isinstance(x, Linear):
            results[0] = cotangent if combine == "add" else places.write(cotangent, zeros(updates.type), combine)
        if isinstance(updates, Linear) and cotangent.size:
            results[1] = places.read_or(cotangent, basics.zero_like(cotangent))
        return results

    def accesses(self, equation: Equation) -> Mapping[int, Access]:
        return in_part(Access.UPDATE, equation.inputs[0].type, equation.inputs[1].type)

    def only_adds(self, *, combine: str, **_: Any) -> bool:  # type: ignore[override]
        return combine in ("set", "add")

    def batch(self, *operands: Batched, axes: Axes, batch: int, combine: str) -> Batched:
        moved = [move_batch(operand, batch_size(operands)) for operand in operands]
        return Batched(self.bind(*moved, axes=tuple(axis + 1 for axis in axes), batch=batch + 1, combine=combine), 0)

    def expand_complex(self, x: Any, updates: Any, *indices: Array, **params: Any) -> tuple[Array, ...]:  # type: ignore[override]
        if params["combine"] != "mul":
            return super().expand_complex(x, updates, *indices, **params)
        # Lengths multiply and angles add.
        places = Places(x[0].shape, indices, params["axes"], params["batch"])
        lengths = lax.abs_p.expand_complex(updates)
        length = places.write(movement.full_like(x[0], 1), lengths, "mul")
        angle = places.write(zeros(x[0].type), lax.atan2(updates[1], updates[0]), "add")
        return lax.mul_p.expand_complex(x, (lax.mul(length, lax.cos(angle)), lax.mul(length, lax.sin(angle))))

    def factors(
        self, x: ArrayType, updates: ArrayType, *indices: ArrayType, axes: Axes, batch: int, combine: str
    ) -> Factors:
        table, positions, picked = _picking_labels(x, indices[0], axes, batch)
        operands = [table, picked, *[positions] * len(indices)]
        if combine == "add":
            return _with_route(Factors(operands, table, [[0, 1]], addends=[0]), x, indices, axes)
        return Factors([tuple(label if label in table else None for label in labels) for labels in operands], table)

    def on_shard(self, shard: Shard, x: Array, updates: Array, *indices: Array, **params: Any) -> Array:
        if shard.is_routed:
            index = basics.convert(indices[0], index_dtype(2 * shard.size(0)))
            return shard.add_rows(x, 0, lax.select(in_bounds(indices, [shard.size(0)]), index, -1), updates)

        def local(index: Array, axis: int) -> Array:
            return lax.select(in_bounds([index], [shard.size(axis)]), _into_piece(shard, index, axis), -1)

        moved = [local(index, axis) if shard.is_split(axis) else index for index, axis in zip(indices, params["axes"])]
        return self.bind(x, updates, *moved, **params)


class Places:
    """The elements that some indices pick, in any array of `shape`."""

    def __init__(self, shape: Shape, indices: Sequence[Array], axes: Axes, batch: int = 0) -> None:
        self.shape, self.indices, self.axes, self.batch = shape, indices, axes, batch
        self.sizes = [shape[axis] for axis in axes]

    def read(self, x: Array) -> Array:
        return gather_p.bind(x, *self.indices, axes=self.axes, batch=self.batch)

    def read_or(self, x: Array, fill: Array) -> Array:
        """As `read`, but `fill` where an index is out of range."""
        if not x.size:
            types = [index.type for index in self.indices]
            return basics.broadcast_to(fill, _picked_shape("gather", x.type, types, self.axes, self.batch))
        picked, inside = self.read(x), in_bounds(self.indices, self.sizes)
        if inside.shape:
            inside = basics.broadcast_in_dim(inside, picked.shape, tuple(range(inside.ndim)))
        return lax.choose_p.bind(inside, picked, fill)

    def write(self, x: Array, updates: Array, combine: str) -> Array:
        return scatter_p.bind(x, updates, *self.indices, axes=self.axes, batch=self.batch, combine=combine)

    def without_duplicates(self) -> "Places":
        """Sends all but the last of equal indices out of range, so that a value and its tangent agree on the winner."""
        first, batch = self.indices[0], self.batch
        if math.prod(first.shape[batch:]) <= 1:
            return self
        turns = movement.reshape(movement.iota(index_dtype(first.size), first.size), first.shape)
        moved = lax.select(self._is_last(turns), widened(first, self.sizes[0]), self.sizes[0])
        return Places(self.shape, [moved, *self.indices[1:]], self.axes, batch)

    def _is_last(self, turns: Array) -> Array:
        """Whether no later index is equal: by a table of the last turns, or if that is larger by comparing pairs."""
        batch, count = self.batch, math.prod(turns.shape[self.batch :])
        if count * count > math.prod(self.sizes):
            shape = (*self.shape[:batch], *self.sizes)
            cells = Places(shape, self.indices, tuple(range(batch, len(shape))), batch)
            return lax.eq(cells.read(cells.write(zeros(turns.type.with_shape(shape)), turns, "max")), turns)

        def along(x: Array, axis: int) -> Array:
            row = (*turns.shape[:batch], count)
            return basics.broadcast_in_dim(movement.reshape(x, row), (*row, count), (*range(batch), axis))

        same = [lax.eq(along(index, batch), along(index, batch + 1)) for index in self.indices]
        repeats = reduce(lax.bitwise_and, same, lax.lt(along(turns, batch), along(turns, batch + 1)))
        return movement.reshape(lax.bitwise_not(basics.reduce_sum(repeats, (batch + 1,))), turns.shape)


def _product_tangent(places: Places, x: Array, factors: Array, x_dot: Tangent, factors_dot: Tangent) -> Array:
    scaled = zeros(x.type) if x_dot is None else places.write(x_dot, factors, "mul")
    if factors_dot is None:
        return scaled
    # Each factor's slope is the product of the others. Zeros cannot be divided out, so they are counted.
    is_zero = lax.eq(factors, 0)
    nonzero = lax.select(is_zero, 1, factors)
    others = lax.div(places.read(places.write(x, nonzero, "mul")), nonzero)

    def sum_of_others(own: Array) -> Array:
        return lax.sub(places.read(places.write(zeros(own.type.with_shape(x.shape)), own, "add")), own)

    count = sum_of_others(basics.convert(is_zero, dtypes.int32))
    # A single other zero stays in the product, where a second derivative needs it.
    lone_zero = lax.where_or_zero(lax.eq(count, 1), sum_of_others(lax.where_or_zero(is_zero, factors)))
    slopes = lax.mul(others, lax.select(lax.eq(count, 0), 1, lone_zero))
    return places.write(scaled, lax.mul(factors_dot, slopes), "add")


dynamic_slice_p = DynamicSlice("dynamic_slice")
dynamic_update_slice_p = DynamicUpdateSlice("dynamic_update_slice")
gather_p = Gather("gather")
scatter_p = Scatter("scatter")


def take_along(x: Array, index: Array, axis: int) -> Array:
    """For each position of `index`, the element of `x` there with its place along `axis` replaced by the index."""
    last = x.ndim - 1
    moved = basics.move_axis(x, axis, last), basics.move_axis(index, axis, last)
    return basics.move_axis(gather_p.bind(*moved, axes=(last,), batch=last), last, axis)


def _starts(x: Array, sizes: Shape, start_indices: Any, allow_negative: bool | Sequence[bool]) -> list[Array]:
    starts = movement.unstack(start_indices) if isinstance(start_indices, Array) else start_indices
    if len(starts) != x.ndim:
        raise ShapeError(f"Need one start for each axis of {x.type}, but got {len(starts)}.")
    wraps = [allow_negative] * x.ndim if isinstance(allow_negative, bool) else allow_negative

    def position(start: Any, size: int, wrap: bool) -> Array:
        if isinstance(start, int | np.integer):
            return constant(smaller(larger(int(start) + size * (wrap and int(start) < 0), 0), size), index_dtype(size))
        return wrapped(as_index(start), size) if wrap else as_index(start)

    positions = list(map(position, starts, x.shape, wraps))
    for axis, (start, size, taken) in enumerate(zip(positions, x.shape, sizes)):
        check_index(start, 0, size - taken, f"the start of a slice of {taken} along axis {axis} of {x.type}")
    return positions


def dynamic_slice(
    operand: ArrayLike, start_indices: Any, slice_sizes: Sequence[int], *, allow_negative_indices: Any = True
) -> Array:
    """The block of shape `slice_sizes` at `start_indices`, which may be traced and are clamped so that it fits."""
    x, sizes = as_array(operand), integers(slice_sizes)
    return dynamic_slice_p.bind(x, *_starts(x, sizes, start_indices, allow_negative_indices), sizes=sizes)


def dynamic_update_slice(
    operand: ArrayLike, update: ArrayLike, start_indices: Any, *, allow_negative_indices: Any = True
) -> Array:
    """`operand` with `update` written at `start_indices`, which may be traced and are clamped so that it fits."""
    x, update = same_dtype(operand, update)
    return dynamic_update_slice_p.bind(x, update, *_starts(x, update.shape, start_indices, allow_negative_indices))


def dynamic_slice_in_dim(
    operand: ArrayLike, start_index: ArrayLike, slice_size: int, axis: int = 0, *, allow_negative_indices: bool = True
) -> Array:
    """`dynamic_slice` along one axis."""
    x = as_array(operand)
    axis = canonical_axis(axis, x.ndim)
    starts, sizes = replaced((0,) * x.ndim, axis, start_index), replaced(x.shape, axis, slice_size)
    return dynamic_slice(x, starts, sizes, allow_negative_indices=allow_negative_indices)


def dynamic_index_in_dim(
    operand: ArrayLike, index: ArrayLike, axis: int = 0, keepdims: bool = True, *, allow_negative_indices: bool = True
) -> Array:
    """The elements at one position along `axis`, which may be traced."""
    result = dynamic_slice_in_dim(operand, index, 1, axis, allow_negative_indices=allow_negative_indices)
    return result if keepdims else movement.squeeze(result, (axis,))


def dynamic_update_slice_in_dim(
    operand: ArrayLike, update: ArrayLike, start_index: ArrayLike, axis: int, *, allow_negative_indices: bool = True
) -> Array:
    """`dynamic_update_slice` along one axis."""
    x = as_array(operand)
    starts = replaced((0,) * x.ndim, canonical_axis(axis, x.ndim), start_index)
    return dynamic_update_slice(x, update, starts, allow_negative_indices=allow_negative_indices)


def dynamic_update_index_in_dim(
    operand: ArrayLike, update: ArrayLike, index: ArrayLike, axis: int, *, allow_negative_indices: bool = True
) -> Array:
    """`operand` with `update` at one position along `axis`. The update may lack that axis."""
    x, update = same_dtype(operand, update)
    if update.ndim != x.ndim:
        update = movement.expand_dims(update, (axis,))
    return dynamic_update_slice_in_dim(x, update, index, axis, allow_negative_indices=allow_negative_indices)
