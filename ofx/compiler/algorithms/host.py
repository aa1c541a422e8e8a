"""Sorts and scans for a CPU: NumPy's vectorised sort between fused kernels, and serial loops over short chunks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ofx import lax
from ofx.compiler.passes.movement import as_rows, from_rows, reshape, stack_last, unstack_last
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import ArrayType, Shape
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import convert, select
from ofx.lax.primitives.combiners import BLOCK, Combiner
from ofx.lax.primitives.host_sorting import sorted_by
from ofx.lax.primitives.movement import pad_in_dim
from ofx.lax.primitives.routine import Routine
from ofx.lax.primitives.sorting import ranks_of

# Rows up to this long are sorted by exchanges that are written out.
WRITTEN_OUT = 8
# Narrow tags pay in rows this long. Compiling for either range of the keys pays in rows that long, with so many in all.
_NARROW_ROW, _LONG_ROW, _MANY_KEYS = 128, 1024, 2**15
# In rows this long, running sums are worth a kernel that fuses with nothing.
_SUMMED_ROW = 32
# The elements that a loop scans in turn. Longer chains of roundings would drift.
_CHUNK = 32
# One loop takes whole lines if this many lie side by side, of this many in all, and two chains of chunks span them.
_ABREAST, _MANY_LINES, _LONGEST_WALK = 16, 256, (2 * _CHUNK) ** 2


class SortRows(Routine):
    """Sorts the rows of matrices by the first `num_keys` of them."""

    multiple_results = True

    def infer(self, *operands: ArrayType, num_keys: int) -> list[ArrayType]:
        return list(operands)

    def evaluate(self, *operands: np.ndarray, num_keys: int) -> list[np.ndarray]:
        return sorted_by(operands, 1, num_keys)


sort_rows_p = SortRows("sort_rows")


def sorts_directly(operands: Sequence[Array], axis: int, num_keys: int) -> bool:
    """Whether to give NumPy the operands themselves, as positions are not needed or do not fit beside the keys."""
    if operands[0].shape[axis] > 2**31 or any(x.itemsize > 4 for x in operands[:num_keys]):
        return True
    return len(operands) == 1 and operands[0].itemsize == 4


def sort(operands: Sequence[Array], axis: int, num_keys: int) -> list[Array]:
    rows = sort_rows_p.bind(*[as_rows(x, axis) for x in operands], num_keys=num_keys)
    return [from_rows(x, operands[0], axis) for x in rows]


def order(keys: Array, axis: int) -> Array:
    """Tags of 32 bits are sorted twice as quickly. They serve narrow keys, and integers that lie close together."""
    ranks = ranks_of(as_rows(keys, axis))
    length, bits = keys.shape[axis], (keys.shape[axis] - 1).bit_length()
    if length >= _NARROW_ROW and 8 * ranks.itemsize + bits <= 31:
        found = _by_tags(ranks, dtypes.int32, bits)
    elif length >= _LONG_ROW and keys.dtype == dtypes.int32 and keys.size >= _MANY_KEYS:
        lowest, highest = lax.reduce_min(ranks, (0, 1)), lax.reduce_max(ranks, (0, 1))
        found = lax.cond(
            lax.lt(lax.sub(convert(highest, dtypes.int64), convert(lowest, dtypes.int64)), 2 ** (31 - bits)),
            lambda: _by_tags(lax.sub(ranks, lowest), dtypes.int32, bits),
            lambda: _by_tags(ranks, dtypes.int64, 31),
        )
    else:
        found = _by_tags(ranks, dtypes.int64, 31)
    return from_rows(found, keys, axis)


def _by_tags(ranks: Array, dtype: DType, bits: int) -> Array:
    """With its position in the `bits` below its rank no element of a row equals another, so any sort is stable."""
    ranks = convert(ranks, dtype)
    positions = convert(lax.broadcasted_iota(dtypes.int32, ranks.shape, 1), dtype)
    tagged = lax.bitwise_or(lax.shift_left(ranks, bits), positions)
    if ranks.shape[1] > WRITTEN_OUT:
        (tagged,) = sort_rows_p.bind(tagged, num_keys=1)
    else:
        items = unstack_last(tagged)
        for turn in range(len(items)):
            for at in range(turn % 2, len(items) - 1, 2):
                items[at : at + 2] = lax.min(*items[at : at + 2]), lax.max(*items[at : at + 2])
        tagged = stack_last(items)
    return convert(lax.bitwise_and(tagged, 2**bits - 1), dtypes.int32)


class RunningSums(Routine):
    """Along the rows of a matrix. A CPU has a kernel for it."""

    def infer(self, x: ArrayType, *, reverse: bool) -> ArrayType:
        return x

    def evaluate(self, x: np.ndarray, *, reverse: bool) -> np.ndarray:
        turn = np.s_[:, :: -1 if reverse else 1]
        sums = np.cumsum(x[turn], 1, np.float64 if x.dtype == np.float32 else x.dtype)[turn]
        return (sums + 0).astype(x.dtype)  # A sum starts from 0.0, so it is never -0.0.


running_sums_p = RunningSums("running_sums")


def sums_by_vectors(x: Array, axis: int, threads: int) -> bool:
    """For a running sum. A thread takes whole rows, and is several times as quick as one that takes chunks."""
    dtype, length = dtypes.accumulator(x.dtype), x.shape[axis]
    has_kernel = dtype == dtypes.float32 or (dtypes.is_integer(dtype) and dtype.itemsize >= 4)
    is_last = math.prod(x.shape[axis + 1 :]) == 1
    return has_kernel and is_last and length >= _SUMMED_ROW and 4 * x.size >= length * threads


def running_sums(x: Array, axis: int, reverse: bool) -> Array:
    sums = running_sums_p.bind(convert(as_rows(x, axis), dtypes.accumulator(x.dtype)), reverse=reverse)
    return convert(from_rows(sums, x, axis), x.dtype, x.weak_type)


def loops_beat_blocks(shape: Shape, axis: int) -> bool:
    """For a running reduction. Masked blocks fuse with their neighbours, and are quick if whole ones fill a row."""
    length, is_last = shape[axis], math.prod(shape[axis + 1 :]) == 1
    return length > BLOCK and not (is_last and length % BLOCK == 0 and BLOCK**2 <= length <= BLOCK**4)


def scan(rows: Sequence[Array], combine: Combiner, axis: int, reverse: bool) -> list[Array]:
    shape, flipped = rows[0].shape, (1,) if reverse else ()
    outer, length, inner = lines = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    wide = [reshape(convert(x, dtypes.accumulator(x.dtype)), lines) for x in rows]
    if inner >= _ABREAST and outer * inner >= _MANY_LINES and length <= _LONGEST_WALK:
        results = _in_one_walk(combine, wide, reverse)
    else:
        results = [lax.rev(y, flipped) for y in _in_chunks(combine, [lax.rev(x, flipped) for x in wide])]
    return [convert(reshape(y, shape), x.dtype, x.weak_type) for x, y in zip(rows, results)]


def _after(combine: Combiner, is_first: Array, earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
    if combine.reduction is basics.reduce_sum_p:  # A sum starts from 0.0, so it is never -0.0.
        return combine([select(is_first, basics.zero_like(x), x) for x in earlier], later)
    return [select(is_first, alone, both) for alone, both in zip(later, combine(earlier, later))]


def _in_one_walk(combine: Combiner, rows: Sequence[Array], reverse: bool) -> list[Array]:
    """Along axis 1: a loop carries the total of its chunk so far, that of the chunks before it, and that of both."""
    outer, length, inner = rows[0].shape
    width = max(_CHUNK, math.isqrt(length))

    def step(carry: tuple[list[Array], ...], at: Array) -> Any:
        within, before, total = carry
        done = lax.sub(length - 1, at) if reverse else at
        starts = lax.eq(lax.rem(done, width), 0)
        within = _after(combine, starts, within, [lax.dynamic_index_in_dim(x, at, 1, False) for x in rows])
        before = [select(starts, new, old) for new, old in zip(total, before)]
        total = _after(combine, lax.lt(done, width), before, within)
        return (within, before, total), total

    start = [basics.broadcast_to(constant(0, x.dtype), (outer, inner)) for x in rows]
    _, running = lax.scan(step, (start,) * 3, lax.iota(dtypes.int32, length), reverse=reverse)
    return [basics.move_axis(x, 0, 1) if outer > 1 else reshape(x, rows[0].shape) for x in running]


def _in_chunks(combine: Combiner, rows: Sequence[Array]) -> list[Array]:
    """Along axis 1: a loop scans all chunks at once, and each then takes in the total of those before it."""
    outer, length, inner = rows[0].shape
    fewest = -(-length // _CHUNK)
    # Chunks that divide the lines need no padded copy of them.
    count = next((length // width for width in range(_CHUNK, _CHUNK // 3, -1) if length % width == 0), fewest)
    width = -(-length // count)
    filled = [pad_in_dim(x, basics.zero_like(x), 1, 0, count * width - length) for x in rows]
    chunks = [reshape(x, (outer, count, width, inner)) for x in filled]

    def step(carry: list[Array], at: Array) -> Any:
        carry = _after(combine, lax.eq(at, 0), carry, [lax.dynamic_index_in_dim(x, at, 2, False) for x in chunks])
        return carry, carry

    start = [basics.broadcast_to(constant(0, x.dtype), (outer, count, inner)) for x in rows]
    totals, running = lax.scan(step, start, lax.iota(dtypes.int32, width))
    if count > 1:
        before = [pad_in_dim(x, basics.zero_like(x), 1, 1, -1) for x in _in_chunks(combine, totals)]
        is_first = lax.eq(lax.broadcasted_iota(dtypes.int32, running[0].shape, 2), 0)
        running = _after(combine, is_first, [lax.broadcast(x, (width,)) for x in before], running)
    whole = [reshape(basics.move_axis(x, 0, 2), (outer, count * width, inner)) for x in running]
    return [lax.slice_in_dim(x, 0, length, axis=1) for x in whole]
