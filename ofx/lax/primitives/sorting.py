"""Stable sorting, and choosing the largest elements."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np

from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.program import Program
from ofx.core.ir.sizes import as_size, variables_of
from ofx.core.ir.types import ArrayType
from ofx.core.sharding.factors import Factors, Shard
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, as_array, constant
from ofx.core.tracing.basics import batch_size, move_batch
from ofx.core.tracing.primitive import Batched, Primitive, Tangent
from ofx.core.tracing.staging import stage_closed
from ofx.lax.across.sorting import sort_across, stages
from ofx.lax.control import fori_loop
from ofx.lax.operands import canonical_axis, index_dtype
from ofx.lax.primitives import bits, movement, reductions
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives.host_sorting import sorted_by
from ofx.lax.primitives.indexing import take_along

Arrays = Sequence[Array]
# A GPU sorts a row of up to this many elements in one block.
BLOCK_LENGTH = 8192
# Picking up to this many of the largest elements one by one, from a row up to this long, beats sorting.
_FEW, _SHORT = 4, 2**14
# Choosing among groups first takes several more kernels. It needs groups this wide and rows this long, and pays
# for a row that is too long for a block, or for this many elements: more if the choice is already one among groups.
_NARROWEST_GROUP, _SHORTEST_ROW = 4, 128
_MANY, VERY_MANY = 2**16, 2**21
# Members of a group that lie apart are gathered at a sector of memory each, so such a group has at most so many.
_STREWN_GROUP = 8
# A shorter row is whole once it is sorted.
_SHORTEST_SPLIT = 256


class Sort(Primitive):
    """Sorts all operands along `axis` by the first `num_keys`, stably. NaN comes last, and the two zeros are equal."""

    multiple_results = True
    is_opaque = True

    def infer(self, *operands: ArrayType, axis: int, num_keys: int) -> list[ArrayType]:
        if any(x.shape != operands[0].shape for x in operands) or not 1 <= num_keys <= len(operands):
            raise ShapeError(f"sort needs {num_keys} or more operands of one shape, but got {list(operands)}.")
        return list(operands)

    def evaluate(self, *operands: np.ndarray, axis: int, num_keys: int) -> list[np.ndarray]:
        return sorted_by(operands, axis, num_keys)

    def jvp(self, primals: Arrays, tangents: Sequence[Tangent], **params: Any) -> Any:
        axis = params["axis"]
        *results, order = self.bind(*primals, _positions(primals[0], axis), **params)
        return results, [None if tangent is None else take_along(tangent, order, axis) for tangent in tangents]

    def batch(self, *operands: Batched, axis: int, num_keys: int) -> list[Batched]:
        moved = [move_batch(x, batch_size(operands)) for x in operands]
        return [Batched(x, 0) for x in self.bind(*moved, axis=axis + 1, num_keys=num_keys)]

    def factors(self, *operands: ArrayType, axis: int, num_keys: int) -> Factors:
        if operands[0].shape[axis] < _SHORTEST_SPLIT:
            return Factors.aligned(operands, whole=(axis,))
        return Factors.aligned(operands)._replace(traffic={axis: lambda count: (1 + len(stages(count))) / count})

    def on_shard(self, shard: Shard, *pieces: Array, axis: int, num_keys: int) -> list[Array]:
        if shard.count(axis) == 1:
            return self.bind(*pieces, axis=axis, num_keys=num_keys)
        if shard.size(axis) > BLOCK_LENGTH:
            return sort_across(shard, pieces, axis, num_keys, self.bind)
        # One gather is quicker than the stages of a network. The result stays split, for what it will index.
        return shard.on_whole(lambda *rows: self.bind(*rows, axis=axis, num_keys=num_keys), pieces, axis)

    def expand(self, *operands: Array, axis: int, num_keys: int) -> Any:
        """Leaves the compiler only real numbers, and something to sort."""
        if operands[0].shape[axis] < 2 or not operands[0].size:
            return list(operands)
        parts = [[lax.real(x), lax.imag(x)] if x.dtype in dtypes.COMPLEX else [x] for x in operands]
        if all(len(own) == 1 for own in parts):
            return NotImplemented
        results = iter(self.bind(*chain(*parts), axis=axis, num_keys=sum(map(len, parts[:num_keys]))))
        return [next(results) if len(own) == 1 else lax.complex(next(results), next(results)) for own in parts]


sort_p = Sort("sort")


def by_network(operands: Arrays, axis: int, num_keys: int) -> list[Array]:
    """A sort as a loop over ordinary primitives."""
    last = operands[0].ndim - 1
    order = _bitonic_order([basics.move_axis(ranks_of(x), axis, last) for x in operands[:num_keys]])
    return [take_along(x, basics.move_axis(order, last, axis), axis) for x in operands]


def _positions(x: Array, axis: int) -> Array:
    return movement.broadcasted_iota(index_dtype(2 * x.shape[axis]), x.shape, axis)


def ranks_of(x: Array) -> Array:
    """Integers on which `<` and `==` give the sorting order of `x`."""
    if not dtypes.is_inexact(x.dtype):
        return x
    ranks = bits.ordered_bits(lax.select(lax.eq(x, 0), 0, x))
    return lax.select(lax.ne(x, x), np.iinfo(ranks.dtype).max, ranks)


def _bitonic_order(keys: Arrays) -> Array:
    """The permutation that sorts the last axis.

    Each merge first compares mirrored positions, so every comparison sends the smaller element down. Partners
    past the end then count as infinite, and any length sorts without padding.
    """
    axis, size = keys[0].ndim - 1, keys[0].shape[-1]

    def exchange(_: Array, state: Any) -> Any:
        rows, block, distance = state
        here = _positions(rows[0], axis)
        there = here ^ lax.select(distance * 2 == block, block - 1, distance)
        there = lax.select(there < size, there, here)
        others = [take_along(row, there, axis) for row in rows]
        smaller = others[-1] < rows[-1]
        for other, row in reversed(list(zip(others, rows))[:-1]):
            smaller = (other < row) | ((other == row) & smaller)
        rows = [lax.select(smaller == (here < there), other, row) for other, row in zip(others, rows)]
        merged = distance == 1
        return rows, lax.select(merged, block * 2, block), lax.select(merged, block, distance >> 1)

    order, merges = _positions(keys[0], axis), (size - 1).bit_length()
    start = [*keys, order], constant(2, order.dtype), constant(1, order.dtype)
    return fori_loop(0, merges * (merges + 1) // 2, exchange, start)[0][-1]


def sort(operand: Any, dimension: int = -1, is_stable: bool = True, num_keys: int = 1) -> Any:
    """Sorts an array, or a sequence of arrays by its first `num_keys`. The sort is always stable."""
    several = isinstance(operand, Sequence)
    arrays = list(map(as_array, operand if several else [operand]))
    if not arrays:
        raise ShapeError("Need at least one array to sort.")
    results = sort_p.bind(*arrays, axis=canonical_axis(dimension, arrays[0].ndim), num_keys=num_keys)
    return tuple(results) if several else results[0]


def sort_key_val(keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True) -> Any:
    """Sorts `keys`, and puts `values` in the same order."""
    return sort((keys, values), dimension)


class TopK(Primitive):
    """The `k` largest elements along the last axis, in IEEE's total order, and their positions."""

    multiple_results = True
    expands_after_sweeps = True

    def infer(self, x: ArrayType, *, k: int) -> list[ArrayType]:
        if x.dtype in dtypes.COMPLEX or x.dtype in dtypes.KEYS:
            raise DTypeError(f"top_k needs real numbers, but got {x}.")
        shape = (*x.shape[:-1], k)
        return [x.with_shape(shape), ArrayType(shape, index_dtype(2 * x.shape[-1]))]

    def evaluate(self, x: np.ndarray, *, k: int) -> list[np.ndarray]:
        return _composed_top_k(ArrayType(x.shape, x.dtype), k).interpret(x)

    def jvp(self, primals: Arrays, tangents: Sequence[Any], **params: Any) -> Any:
        values, order = self.bind(*primals, **params)
        return [values, order], [take_along(tangents[0], order, order.ndim - 1), None]

    def batch(self, x: Batched, *, k: int) -> list[Batched]:
        return [Batched(y, 0) for y in self.bind(move_batch(x, batch_size([x])), k=k)]

    def factors(self, x: ArrayType, *, k: int) -> Factors:
        return Factors.aligned([x], whole=(x.ndim - 1,))

    def expand(self, x: Array, *, k: int, is_turned: bool = False) -> list[Array]:
        ranks = lax.bitwise_not(bits.ordered_bits(x) if dtypes.is_inexact(x.dtype) else x)
        order = lowest(ranks, k, is_turned=is_turned)
        return [take_along(x, order, x.ndim - 1), order]


top_k_p = TopK("top_k")


@lru_cache(maxsize=64)
def _composed_top_k(type: ArrayType, k: int) -> Program:
    return stage_closed(partial(top_k_p.expand, k=k), [type])


def top_k(operand: ArrayLike, k: int, *, axis: int = -1) -> list[Array]:
    """The `k` largest elements along `axis` and their positions. Of equal elements, the earlier comes first."""
    x = as_array(operand)
    axis = canonical_axis(axis, x.ndim)
    size, k = x.shape[axis], as_size(k)
    if not 0 <= k <= size:
        raise ShapeError(f"top_k cannot take {k} elements along axis {axis} of {x.type}.")
    return [basics.move_axis(y, x.ndim - 1, axis) for y in top_k_p.bind(basics.move_axis(x, axis, x.ndim - 1), k=k)]


def lowest(ranks: Array, k: int, many: int = _MANY, *, is_turned: bool = False) -> Array:
    """The positions of the `k` lowest ranks along the last axis, in order. If `is_turned`, it lies first in memory."""
    *lead, size = ranks.shape
    axes, positions = (len(lead),), _positions(ranks, len(lead))
    worst = constant(dtypes.identity("min", ranks.dtype), ranks.dtype)
    if variables_of(k, *ranks.shape):
        return movement.slice_in_dim(sort((ranks, positions))[1], 0, k, axis=-1)
    if 0 < k <= _FEW and size <= _SHORT:
        picks = []
        for _ in range(k):
            best = reductions.spread(reductions.reduce_min(ranks, axes), ranks, axes)
            picks.append(reductions.reduce_min(lax.select(lax.eq(ranks, best), positions, size), axes))
            taken = lax.eq(positions, reductions.spread(picks[-1], ranks, axes))
            ranks, positions = lax.select(taken, worst, ranks), lax.select(taken, size, positions)
        return movement.stack(picks, -1)
    width = min(1 << math.isqrt(2 * size // max(k, 1)).bit_length() >> 1, _STREWN_GROUP if is_turned else size)
    pays = size > BLOCK_LENGTH or (size > _SHORTEST_ROW and ranks.size > many)
    if not (k and pays and width >= _NARROWEST_GROUP):
        return movement.slice_in_dim(sort((ranks, positions))[1], 0, k, axis=-1)
    # The k lowest lie within the k groups that have the lowest minima, or in what is left over after the last group.
    count, rest = divmod(size, width)
    groups = movement.reshape(movement.slice_in_dim(ranks, 0, count * width, axis=-1), (*lead, count, width))
    if is_turned:
        turned = basics.transpose(groups, (len(lead), len(lead) + 1, *range(len(lead))))
        minima = basics.move_axis(reductions.reduce_min(turned, (1,)), 0, len(lead))
    else:
        minima = reductions.reduce_min(groups, (-1,))
    chosen = lowest(minima, k, VERY_MANY)
    chosen = basics.convert(sort(chosen), positions.dtype)  # Of equal ranks the earlier must stay first.
    members = lax.add(lax.mul(movement.expand_dims(chosen, (-1,)), width), movement.iota(chosen.dtype, width))
    members = movement.collapse(members, -2)
    if rest:
        members = movement.concatenate([members, movement.slice_in_dim(positions, size - rest, size, axis=-1)], axes[0])
    return take_along(members, lowest(take_along(ranks, members, axes[0]), k, VERY_MANY), axes[0])
