"""Changing a value's layout inside a per-device program, with the cheapest collectives that do it."""

import itertools
from collections.abc import Sequence
from typing import Any

from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.ir.types import Shape
from ofx.core.sharding.layout import Broadcast, Layout, Partial
from ofx.core.sharding.mesh import AbstractMesh, AxisNames
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.primitive import Primitive
from ofx.lax.operands import replaced
from ofx.lax.primitives.collectives import Site, all_gather_p, all_reduce_p, all_to_all_p, reduce_scatter_p
from ofx.lax.primitives.indexing import dynamic_slice_p
from ofx.lax.primitives.movement import pad_in_dim


class Exchanger:
    """Emits the collectives of one device of `mesh`, whose position in the flattened mesh is the 0-d `position`."""

    def __init__(self, mesh: AbstractMesh, position: Array) -> None:
        self.mesh = mesh
        self.position = position
        # Why the next collectives are needed.
        self.reason = ""
        self._sites = itertools.count()

    def rank(self, names: Sequence[str]) -> Array:
        """This device's rank among those along `names`."""
        rank: Array = constant(0, dtypes.int32)
        for name in names:
            stride = self.mesh.count(self.mesh.axis_names[self.mesh.axis_names.index(name) + 1 :])
            size = self.mesh.shape[name]
            rank = lax.add(lax.mul(rank, size), lax.rem(lax.div(self.position, stride), size))
        return rank

    def exchange(self, primitive: Primitive, x: Array, names: Sequence[str], **params: Any) -> Array:
        group = self.mesh.group([name for name in names if self.mesh.shape[name] > 1])
        if group.size == 1 or x.size == 0:
            shape = primitive.infer(x.type, group=group, site=0).shape
            return lax.reshape(x, shape)
        site = Site(next(self._sites))
        site.reason = self.reason
        return primitive.bind(x, group=group, site=site, **params)

    def combine(self, x: Array, names: Sequence[str], operation: str) -> Array:
        """`x` reduced across the devices along `names`."""
        # No collective library has these.
        lacking = {"and": lax.reduce_and, "or": lax.reduce_or, "xor": lax.reduce_xor}
        if x.dtype in dtypes.COMPLEX:
            lacking["mul"] = lax.reduce_prod
        if operation in lacking:
            return lacking[operation](self.exchange(all_gather_p, x, names), (0,))
        return self.exchange(all_reduce_p, x, names, operation=operation)

    def convert(self, x: Array, shape: Shape, source: Layout, goal: Layout) -> Array:
        """This device's piece, in `goal`, of an array of `shape` of which `x` is its piece in `source`."""
        conversion = _Conversion(self, x, shape, source, goal)
        # What is free or shrinks the array comes first, so that the later collectives move less.
        moves = conversion.cut, conversion.scatter_sum, conversion.trade, conversion.sum, conversion.gather
        while any(move() for move in moves):
            pass
        if newly_partial := sorted(goal.partial - conversion.layout.partial):
            return basics.select(lax.eq(self.rank(newly_partial), 0), conversion.x, basics.no_term(x))
        return conversion.x


class _Conversion:
    """An array on its way to the layout `goal`. Each move returns whether it could be made."""

    def __init__(self, exchanger: Exchanger, x: Array, shape: Shape, layout: Layout, goal: Layout) -> None:
        self.exchanger, self.mesh = exchanger, exchanger.mesh
        self.x, self.shape, self.layout, self.goal = x, shape, layout, goal

    def piece(self, dim: int, names: AxisNames) -> int:
        return self.mesh.piece_size(self.shape[dim], names)

    def nests(self, dim: int, coarse: AxisNames, fine: AxisNames) -> bool:
        """Whether each piece under `coarse` is a run of whole pieces under `fine`. Padding can prevent it."""
        if fine[: len(coarse)] != coarse:
            return False
        return not coarse or self.piece(dim, coarse) == self.piece(dim, fine) * self.mesh.count(fine[len(coarse) :])

    def next_axes(self, dim: int, placement: Any) -> AxisNames:
        """The longest run of axes that are now in `placement` and that can split `dim` further towards the goal."""
        now, goal = self.layout.splits[dim], self.goal.splits[dim]
        run = tuple(itertools.takewhile(lambda name: self.layout.along(name) == placement, goal[len(now) :]))
        fits = self.nests(dim, now, goal) and self.nests(dim, now, now + run) and self.nests(dim, now + run, goal)
        return run if fits else ()

    def in_pieces(self, dim: int, names: AxisNames) -> Array:
        """The array as [rank along `names`, ...], now that they split `dim` too."""
        splits = self.layout.splits[dim] + names
        count, piece = self.mesh.count(names), self.piece(dim, splits)
        self.layout = self.layout.summed(names).split(dim, splits)
        x = pad_in_dim(self.x, basics.zero_like(self.x), dim, 0, count * piece - self.x.shape[dim])
        return basics.move_axis(lax.reshape(x, replaced(x.shape, dim, count, piece)), dim, 0)

    def join(self, pieces: Array, dim: int, kept: AxisNames) -> None:
        """Makes the array of `pieces`, which are in order of rank, now that only `kept` split `dim`."""
        count, *shape = pieces.shape
        shape[dim] *= count
        self.layout = self.layout.split(dim, kept)
        joined = lax.reshape(basics.move_axis(pieces, 0, dim), shape)
        self.x = lax.slice_in_dim(joined, 0, self.piece(dim, kept), axis=dim)

    def surplus(self) -> list[tuple[int, AxisNames]]:
        """Each dimension that is split in a way that does not lead to the goal, and the axes that can stay."""
        found = []
        for dim, (now, goal) in enumerate(zip(self.layout.splits, self.goal.splits)):
            prefixes = (now[:length] for length in range(len(now), -1, -1))
            kept = next(prefix for prefix in prefixes if self.nests(dim, prefix, now) and self.nests(dim, prefix, goal))
            if kept != now:
                found.append((dim, kept))
        return found

    def cut(self) -> bool:
        for dim in range(len(self.shape)):
            if names := self.next_axes(dim, Broadcast()):
                pieces = self.in_pieces(dim, names)
                starts = self.exchanger.rank(names), *[constant(0, dtypes.int32)] * self.x.ndim
                own = dynamic_slice_p.bind(pieces, *starts, sizes=(1, *pieces.shape[1:]))
                self.x = lax.reshape(own, pieces.shape[1:])
                return True
        return False

    def scatter_sum(self) -> bool:
        for dim in range(len(self.shape)):
            if names := self.next_axes(dim, Partial()):
                self.x = self.exchanger.exchange(reduce_scatter_p, self.in_pieces(dim, names), names)
                return True
        return False

    def trade(self) -> bool:
        for dim, kept in self.surplus():
            now = self.layout.splits[dim]
            for other in range(len(self.shape)):
                names = self.next_axes(other, self.layout.along(now[-1])) if other != dim else ()
                rest = now[: len(now) - len(names)]
                if names and rest + names == now and len(rest) >= len(kept) and self.nests(dim, rest, now):
                    self.join(self.exchanger.exchange(all_to_all_p, self.in_pieces(other, names), names), dim, rest)
                    return True
        return False

    def sum(self) -> bool:
        names = [name for name in self.mesh.axis_names if name in self.layout.partial - self.goal.partial]
        if names:
            self.x, self.layout = self.exchanger.combine(self.x, names, "add"), self.layout.summed(names)
        return bool(names)

    def gather(self) -> bool:
        for dim, kept in self.surplus():
            names = self.layout.splits[dim][len(kept) :]
            if self.goal.partial.issuperset(names):  # A piece amid zeros is a part of the sum, and nothing moves.
                shape = (self.mesh.count(names), *self.x.shape)
                is_own = lax.eq(lax.broadcasted_iota(dtypes.int32, shape, 0), self.exchanger.rank(names))
                pieces = basics.select(is_own, basics.broadcast_to(self.x, shape), basics.no_term(self.x))
                self.layout = Layout(self.layout.splits, self.layout.partial.union(names))
            else:
                pieces = self.exchanger.exchange(all_gather_p, self.x, names)
            self.join(pieces, dim, kept)
            return True
        return False
