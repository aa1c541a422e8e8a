"""Reading and adding to rows that lie on other devices, by all-to-all.

Each pair of devices exchanges a fixed number of rows in a round, for as many rounds as the busiest pair needs.
"""

from collections.abc import Callable

from ofx.core.ir import dtypes
from ofx.core.sharding.mesh import AxisNames
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.across.cyclic import HEADROOM, rows_at
from ofx.lax.control import fori_loop
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement, reductions
from ofx.lax.primitives.collectives import all_to_all_p
from ofx.lax.primitives.cumulative import cumsum
from ofx.lax.primitives.indexing import scatter_p
from ofx.lax.primitives.sorting import sort
from ofx.parallel.reshard import Exchanger


def _put(x: Array, rows: Array, places: Array, combine: str) -> Array:
    return scatter_p.bind(x, rows, places, axes=(0,), batch=0, combine=combine)


class Routes:
    """The way from this device's `index` to the rows of a table, of which each device has `length`.

    An index is in range, or else negative and left out.
    """

    def __init__(self, exchanger: Exchanger, names: AxisNames, index: Array, length: int) -> None:
        self.exchanger, self.names, self.count = exchanger, names, exchanger.mesh.count(names)
        self.capacity = min(len(index), int(HEADROOM * len(index) / self.count) + 4)
        owners, self.places = lax.div(index, length), lax.rem(index, length)
        self.is_here = (index >= 0) & (owners == exchanger.rank(names))
        owners = lax.select((index < 0) | self.is_here, self.count, owners)
        self.order = sort((owners, movement.iota(index.dtype, len(index))))[1]
        self.queued = _put(movement.full((self.count,), 0, index.dtype), movement.full_like(index, 1), owners, "add")

    def _trade(self, x: Array) -> Array:
        return self.exchanger.exchange(all_to_all_p, x, self.names)

    def _in_rounds(self, exchange: Callable[[Array, Array, Array], Array], state: Array) -> Array:
        """`exchange` gets, for each device, which of the indices go there and which rows here it asks for, or -1."""
        firsts = cumsum(self.queued) - self.queued
        longest = self.exchanger.combine(reductions.reduce_max(self.queued, (0,)), self.names, "max")

        def round(number: Array, state: Array) -> Array:
            turns = number * self.capacity + movement.iota(firsts.dtype, self.capacity)
            chosen, is_real = rows_at(self.order, firsts[:, None] + turns), turns < self.queued[:, None]
            asked = self._trade(lax.select(is_real, rows_at(self.places, chosen), -1))
            return exchange(state, lax.select(is_real, chosen, -1), asked)

        return fori_loop(0, lax.div(longest + (self.capacity - 1), self.capacity), round, state)

    def read(self, table: Array) -> Array:
        def exchange(rows: Array, chosen: Array, asked: Array) -> Array:
            return _put(rows, self._trade(rows_at(table, asked)), chosen, "set")

        return self._in_rounds(exchange, rows_at(table, self.places))

    def add(self, table: Array, rows: Array) -> Array:
        wide = dtypes.accumulator(table.dtype)

        def exchange(total: Array, chosen: Array, asked: Array) -> Array:
            received = self._trade(rows_at(rows, chosen))
            return _put(total, basics.convert(received, wide), asked, "add")

        own = lax.select(self.is_here, self.places, -1)
        total = _put(basics.convert(table, wide), basics.convert(rows, wide), own, "add")
        return basics.convert(self._in_rounds(exchange, total), table.dtype, table.weak_type)
