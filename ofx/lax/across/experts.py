"""Bringing rows that are sorted by group to the devices that have their groups' matrices, and taking results back."""

from collections.abc import Callable, Hashable, Sequence

from ofx.core.sharding.factors import Shard
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.across.cyclic import HEADROOM, Cyclic, along_rows, rows_at
from ofx.lax.control import fori_loop
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import reductions
from ofx.lax.primitives.cumulative import cumsum
from ofx.lax.primitives.movement import iota, pad_in_dim

# A product on one device, of some runs of rows that start with its first group, and of its groups' sizes.
Product = Callable[[Sequence[Array], Array], Array]


class Groups:
    """Groups of `sizes` rows, where the labels `rows` and `groups` may each be split."""

    def __init__(self, shard: Shard, rows: Hashable, groups: Hashable, sizes: Array) -> None:
        self.shard, self.rows, self.groups = shard, rows, groups
        count = shard.count(groups)
        self.share = -(-len(sizes) // count)
        self.edges = lax.min(cumsum(pad_in_dim(sizes, 0, 0, 1, self.share * count - len(sizes))), shard.size(rows))
        first = shard.start(groups)
        self.own_edges = self.edges if first is None else rows_at(self.edges, first + iota(first.dtype, self.share + 1))

    def _sizes_within(self, first: Array, length: int) -> Array:
        edges = lax.clamp(0, self.own_edges - basics.convert(first, self.edges.dtype), length)
        return edges[1:] - edges[:-1]

    def in_place(self, product: Product, pieces: Sequence[Array], gives_rows: bool) -> Array:
        """The product of those of this device's rows that are in its groups."""
        length, start = len(pieces[0]), self.shard.start(self.rows)
        start = basics.zero_like(self.edges) if start is None else basics.convert(start, self.edges.dtype)
        sizes = self._sizes_within(start, length)
        if not self.shard.is_split(self.groups):
            return product(pieces, sizes)
        skipped, places = lax.clamp(0, self.own_edges[0] - start, length), iota(start.dtype, length)
        result = product([rows_at(x, places + skipped) for x in pieces], sizes)
        if not gives_rows:
            return result
        is_own = (places >= skipped) & (places < self.own_edges[-1] - start)
        return basics.select(along_rows(is_own, result), rows_at(result, places - skipped), basics.zero_like(result))

    def routed(self, product: Product, pieces: Sequence[Array], blank: Array, gives_rows: bool) -> Array:
        """Each device takes its groups' rows a little more than an even share at a time, until the busiest is done."""
        cyclic = Cyclic(self.shard, self.rows, self.shard.size(self.rows))
        dealt, length = [cyclic.deal(x, len(x)) for x in pieces], int(HEADROOM * len(pieces[0]))
        edges = basics.convert(self.edges[:: self.share], cyclic.dtype)
        starts, ends = edges[:-1], edges[1:]

        def round(number: Array, total: Array) -> Array:
            firsts = starts + number * length
            runs = [cyclic.collect_runs(x, firsts, length) for x in dealt]
            result = product(runs, self._sizes_within(cyclic.own(firsts), length))
            if gives_rows:
                return cyclic.deal_runs(result, firsts, ends, total)
            return total + basics.convert(result, total.dtype)

        total = fori_loop(0, lax.div(reductions.reduce_max(ends - starts, (0,)) + (length - 1), length), round, blank)
        return cyclic.collect(total, len(total)) if gives_rows else total
