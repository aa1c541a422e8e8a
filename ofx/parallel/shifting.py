"""Slicing, padding, joining and reshaping along a dimension that stays split, by moving only its edges."""

import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from ofx import lax
from ofx.core.sharding.factors import Factors
from ofx.core.sharding.mesh import AxisNames
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, constant
from ofx.lax.primitives.collectives import permute_p
from ofx.lax.primitives.indexing import gather_p, in_bounds, index_dtype
from ofx.parallel.reshard import Exchanger


class Extent(NamedTuple):
    """The whole length of a dimension, and the mesh axes that split it."""

    size: int
    names: AxisNames


def halo_share(factors: Factors, label: Hashable, sizes: set[int], count: int) -> float:
    """How much of a neighbour's piece a device may need, if `label`, which has `sizes`, splits `count` ways."""
    if label in factors.shifted or label in factors.strides:
        stride = factors.strides.get(label, 1)
        spanned = min(sizes) * stride
        return (2 * abs(max(sizes) - spanned) + count * stride) / max(spanned // count, 1)
    if all(size % count == 0 for size in sizes):
        return 0
    if label not in factors.regrouped:
        return math.inf
    # Padding makes a piece a larger share of one dimension than of the other, and the difference adds up.
    shares = [Fraction(-(-size // count), size) for size in sizes]
    return float(count * (max(shares) / min(shares) - 1))


class Shift:
    """A dimension whose first element lands at `offset` of `goal`. Under a traced offset, one contains the other."""

    def __init__(self, exchanger: Exchanger, dim: int, source: Extent, goal: Extent, offset: int | Array) -> None:
        self.exchanger, self.dim, self.source, self.goal = exchanger, dim, source, goal
        self.dtype = index_dtype(4 * max(source.size, goal.size))
        self.length = exchanger.mesh.piece_size(goal.size, goal.names)
        self.bounds = (offset,) if isinstance(offset, int) else (0, goal.size - source.size)
        self.offset = constant(offset, self.dtype) if isinstance(offset, int) else basics.convert(offset, self.dtype)
        # The source's position at the start of this device's piece of the goal.
        self.first = lax.sub(self._start(goal, self.length), self.offset)

    def move(self, x: Array) -> Array:
        """This device's piece of the goal, from its piece `x` of the source. If the goal is whole, a part of a sum."""
        if self.source.names and self.goal.names:
            return recut(self.exchanger, x, self.dim, self.goal.names, self.length, self.offset, self.bounds)
        first = lax.sub(self.first, self._start(self.source, x.shape[self.dim]))
        places = lax.add(lax.iota(self.dtype, self.length), first)
        picked = basics.move_axis(gather_p.bind(x, places, axes=(self.dim,), batch=0), 0, self.dim)
        if not self.source.names:
            return picked
        found = basics.broadcast_in_dim(in_bounds([places], [x.shape[self.dim]]), picked.shape, (self.dim,))
        return basics.select(found, picked, basics.no_term(x))

    def covers(self, moved: Array) -> Array:
        """Which elements of `moved` are the source's."""
        places = lax.add(lax.broadcasted_iota(self.dtype, moved.shape, self.dim), self.first)
        return in_bounds([places], [self.source.size])

    def _start(self, extent: Extent, piece: int) -> Array:
        return lax.mul(basics.convert(self.exchanger.rank(extent.names), self.dtype), piece)


def recut(
    exchanger: Exchanger,
    x: Array,
    dim: int,
    names: AxisNames,
    length: int,
    offset: Array,
    bounds: Sequence[int],
    overlap: int = 0,
) -> Array:
    """The pieces `x` of a dimension, cut again at every `length` after moving by an `offset` within `bounds`."""
    piece, count = x.shape[dim], exchanger.mesh.count(names)
    firsts = [rank * (length - piece) - bound for rank in (0, count - 1) for bound in bounds]
    before, after = max(0, -min(firsts)), max(0, max(firsts) + length + overlap - piece)

    def received(start: int, stop: int, step: int) -> Array:
        pairs = tuple((rank, rank + step) for rank in range(count) if 0 <= rank + step < count)
        edge = lax.slice_in_dim(x, start, stop, axis=dim)
        return exchanger.exchange(permute_p, edge, names, pairs=pairs) if pairs else edge

    earlier = [received(max(0, step * piece - before), piece, step) for step in range(-(-before // piece), 0, -1)]
    later = [received(0, min(piece, after - step * piece), -1 - step) for step in range(-(-after // piece))]
    with_halo = lax.concatenate([*earlier, x, *later], dim)
    drift = lax.mul(basics.convert(exchanger.rank(names), offset.dtype), length - piece)
    return lax.dynamic_slice_in_dim(with_halo, lax.add(lax.sub(drift, offset), before), length + overlap, dim)
