"""Rewriting scatters that cannot collide as selects, widening those that need atomic updates, and ordering them."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING

from ofx import lax
from ofx.compiler.passes.movement import reshape
from ofx.compiler.passes.reductions import contiguous_axis
from ofx.compiler.primitives import keep_p
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.types import Axes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, constant
from ofx.lax.operands import index_dtype, other_axes
from ofx.lax.primitives.elementwise import eq_p, max_p, min_p, mul_p
from ofx.lax.primitives.indexing import Places, dynamic_update_slice_p, gather_p, scatter_p, widened
from ofx.lax.primitives.movement import iota_p

if TYPE_CHECKING:
    from ofx.compiler.passes.legalize import Legalizer

_COMBINERS = {"add": basics.add_p, "mul": mul_p, "max": max_p, "min": min_p}
# In a loop, updates to one element in this many are not worth a pass over the whole array.
_SPARSE = 64
# A device updates neighbours at once. With so many updates for each element, and windows so wide, it pays to transpose
# the array, so that a window's elements are neighbours.
_DENSE, _WIDE_WINDOW = 2, 4
# So many updates are worth a copy in which those of a window are neighbours.
_MANY_UPDATES = 2**20
_PATCH_WIDTH = 16
# So few bins, with so many updates for each, are quicker summed one by one than fought over.
_FEW_BINS, _CROWDED = 4, 64


def lower_scatter(
    trace: "Legalizer", x: Array, updates: Array, *indices: Array, axes: Axes, batch: int, combine: str
) -> Array:
    if updates.size == 0:
        return x
    may_meet = math.prod(indices[0].shape[batch:]) > 1
    is_sparse = trace.is_repeated and x.size >= _SPARSE * updates.size and _is_carried(trace, x)
    # Without batch axes, updating in place beats a pass over the whole array.
    is_one_a_row = batch and len(indices) == 1 and indices[0].shape[batch:] in ((), (1,))
    if is_one_a_row and indices[0].dtype.itemsize >= 4 and not is_sparse:
        return one_update_a_row(x, updates, indices[0], axes[0], batch, combine)
    has_few_bins = len(indices) == 1 and 0 < x.shape[axes[0]] <= _FEW_BINS and updates.size >= _CROWDED * x.size
    is_sum = combine == "add" and x.dtype != dtypes.bool_
    # Under `deterministic`, eager and compiled sums follow one tree.
    is_free = not (trace.target.any_size or trace.target.orders_scatters)
    if trace.target.machine and has_few_bins and is_sum and is_free:
        return _added_bin_by_bin(x, updates, indices[0], axes[0], batch)
    params = {"axes": axes, "batch": batch, "combine": combine}
    is_strided = x.ndim - 1 in axes and updates.size >= _DENSE * x.size
    if is_strided and (result := _with_windows_last(trace, x, updates, indices, axes, batch, combine)) is not None:
        return result
    if combine != "set" and x.dtype.itemsize < 4 and x.dtype != dtypes.bool_:
        wide = dtypes.float32 if dtypes.is_inexact(x.dtype) else dtypes.int32
        if is_sparse:
            return _by_setting(trace, x, basics.convert(updates, wide), Places(x.shape, indices, axes, batch), combine)
        operands = basics.convert(x, wide), basics.convert(updates, wide), *indices
        return basics.convert(scatter_p.bind(*operands, **params), x.dtype)
    if trace.target.orders_scatters and may_meet and combine == "set":
        indices = tuple(Places(x.shape, indices, axes, batch).without_duplicates().indices)
    elif trace.target.orders_scatters and may_meet and dtypes.is_inexact(x.dtype):
        updates, indices = combined_in_order(updates, indices, x.shape[axes[0]], batch, combine)
    is_wide = x.ndim - 1 not in axes and x.shape[-1] >= _WIDE_WINDOW and updates.size >= _MANY_UPDATES
    is_crossed = trace.target.machine and is_wide and contiguous_axis(trace, updates) in range(batch, indices[0].ndim)
    if is_crossed and not _adds_in_patches(trace.target, x, combine):
        updates = keep_p.bind(updates)  # Read where they lie, neighbouring updates would go to different windows.
    return trace.record(scatter_p, [trace.unshared(x), updates, *indices], params)


def _adds_in_patches(target: Target, x: Array, combine: str) -> bool:
    """Whether a wavefront can read whole sectors across the windows, and still add whole vectors along them."""
    has_vectors = target.machine and target.machine.vector_atomics and combine == "add" and x.dtype == dtypes.float32
    return bool(has_vectors) and not target.any_size and x.shape[-1] >= _PATCH_WIDTH and x.shape[-1] % 4 == 0


def _added_bin_by_bin(x: Array, updates: Array, index: Array, axis: int, batch: int) -> Array:
    bins, wide = x.shape[axis], dtypes.float32 if x.dtype in dtypes.NARROW_FLOATS else x.dtype
    spread = basics.broadcast_in_dim(widened(index, bins), updates.shape, tuple(range(index.ndim)))
    updates, sums = basics.convert(updates, wide), []
    for number in range(bins):
        terms = basics.select(eq_p.bind(spread, constant(number, spread.dtype)), updates, basics.zero_like(updates))
        total = basics.reduce_sum(terms, tuple(range(batch, index.ndim)))
        sums.append(reshape(total, (*total.shape[:axis], 1, *total.shape[axis:])))
    # Taking zero away leaves an untouched -0.0 as it is, where adding it would not.
    negated = lax.sub(basics.zero_like(updates), lax.concatenate(sums, axis))
    return basics.convert(lax.sub(basics.convert(x, wide), negated), x.dtype)


def _with_windows_last(
    trace: "Legalizer", x: Array, updates: Array, indices: Sequence[Array], axes: Axes, batch: int, combine: str
) -> Array | None:
    """The scatter into a transposed array. Batch axes along which no index varies join the window."""
    makers = [trace.producer(index, basics.broadcast_in_dim_p) for index in indices]
    varying = [axis for maker in makers for axis in (maker.params["axes"] if maker else (0,))]
    joined = min([batch, *varying])
    window = (*other_axes(x.ndim, (*range(batch), *axes)), *range(joined))
    if math.prod(x.shape[axis] for axis in window) < _WIDE_WINDOW:
        return None
    order, batch = (*range(joined, batch), *axes, *window), batch - joined
    if joined:
        starts = [0] * indices[0].ndim
        limits, shape = (*[1] * joined, *indices[0].shape[joined:]), indices[0].shape[joined:]
        indices = [reshape(lax.slice(index, starts, limits), shape) for index in indices]
        updates = basics.transpose(updates, (*range(joined, updates.ndim), *range(joined)))
    params = {"axes": tuple(range(batch, batch + len(axes))), "batch": batch, "combine": combine}
    result = scatter_p.bind(basics.transpose(x, order), updates, *indices, **params)
    return basics.transpose(result, tuple(map(order.index, range(x.ndim))))


def _is_carried(trace: "Legalizer", x: Array) -> bool:
    """Whether `x` is in memory already: an input of this step, or what a loop, a branch or an update made of one."""
    equation = trace.producer(x)
    if equation and (equation.primitive.keeps_bytes or equation.primitive in (scatter_p, dynamic_update_slice_p)):
        return _is_carried(trace, trace.operands_of(equation)[0])
    return equation is None or equation.primitive.is_opaque


def _by_setting(trace: "Legalizer", x: Array, wide: Array, places: Places, combine: str) -> Array:
    """Combines the `wide` updates among themselves and then with the narrow `x`, of which no other element is read."""
    if math.prod(places.indices[0].shape[places.batch :]) > 1:
        wide, indices = combined_in_order(wide, places.indices, places.sizes[0], places.batch, combine)
        places = Places(x.shape, indices, places.axes, places.batch)
    updates = basics.convert(_COMBINERS[combine].bind(basics.convert(places.read(x), wide.dtype), wide), x.dtype)
    params = {"axes": places.axes, "batch": places.batch, "combine": "set"}
    return trace.record(scatter_p, [x, updates, *places.indices], params)


def one_update_a_row(x: Array, updates: Array, index: Array, axis: int, batch: int, combine: str) -> Array:
    others = tuple(other for other in range(x.ndim) if other != axis)
    updates = basics.broadcast_in_dim(reshape(updates, [x.shape[other] for other in others]), x.shape, others)
    index = basics.broadcast_in_dim(reshape(index, x.shape[:batch]), x.shape, tuple(range(batch)))
    chosen = eq_p.bind(iota_p.bind(dtype=index.dtype, shape=x.shape, axis=axis), index)
    return basics.select(chosen, updates if combine == "set" else _COMBINERS[combine].bind(x, updates), x)


def combined_in_order(
    updates: Array, indices: Sequence[Array], size: int, batch: int, combine: str
) -> tuple[Array, tuple[Array, ...]]:
    """A scatter in which no two updates meet. The first index is for an axis of `size`.

    Sorting makes a run of the updates for each place, and doubling steps sum each run into its last element.
    """
    shape = (*indices[0].shape[:batch], count := math.prod(indices[0].shape[batch:]))
    turns = iota_p.bind(dtype=index_dtype(count), shape=shape, axis=batch)
    *keys, order = lax.sort([*[reshape(index, shape) for index in indices], turns], batch, num_keys=len(indices))
    updates = reshape(updates, (*shape, *updates.shape[indices[0].ndim :]))
    sums = gather_p.bind(updates, order, axes=(batch,), batch=batch)

    def shifted(x: Array, distance: int) -> Array:
        padding = [(distance, -distance, 0) if axis == batch else (0, 0, 0) for axis in range(x.ndim)]
        return lax.pad(x, constant(0, x.dtype), padding)

    def continues(distance: int) -> Array:
        """Whether the update that far before each is for the same place."""
        exists = shifted(lax.full(shape, True), distance)
        return reduce(lax.bitwise_and, [lax.eq(key, shifted(key, distance)) for key in keys], exists)

    for level in range((count - 1).bit_length()):
        same = basics.broadcast_in_dim(continues(1 << level), sums.shape, tuple(range(batch + 1)))
        sums = basics.select(same, _COMBINERS[combine].bind(shifted(sums, 1 << level), sums), sums)
    return sums, (lax.select(continues(-1), size, widened(keys[0], size)), *keys[1:])
