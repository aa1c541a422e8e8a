"""How the rows and columns of a kernel with passes are dealt to threads, and what they keep between passes."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ofx.backends.gpu.codegen import access, effort
from ofx.backends.gpu.codegen.access import Access
from ofx.backends.gpu.codegen.effort import Effort, Grid
from ofx.backends.gpu.codegen.substitution import Substitution, within
from ofx.backends.gpu.driver import Hardware
from ofx.compiler.estimates import bytes_moved
from ofx.core.ir import scalar
from ofx.core.ir.index import ZERO, Axis, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import MATH, Apply, Load, Scalar
from ofx.kernel.loop_ir import Kernel, Loop, LoopResult, Pass, Store, Total, needs_a_pass, spread
from ofx.kernel.sizes import ceil_div, round_up

THREADS = 256
# The words that a thread may fill with kept values and totals, by the threads in its block.
_MOST_WORDS = {64: 112, 128: 112, 256: 112, 512: 64, 1024: 24}
# The most operations to unroll, which bounds the time to compile.
_UNROLLED_OPERATIONS, _MOST_UNROLLED_STEPS = 6000, 16
# Shared memory set aside for folding values across a block.
FOLD_BYTES = 16384
_COSTLY = MATH | {"div", "rem"}


class Lifetime(NamedTuple):
    """The pass that computes a kept value, and the last one that uses it."""

    first: int
    last: int


class _PassEffort(NamedTuple):
    """For one step: its work, the loads that it waits for in turn, and the bytes of those that it has read before."""

    effort: Effort
    reductions: int
    depth: int
    reread_bytes: int
    loaded_words: int


class Deal(NamedTuple):
    """A team of `column_threads` in a block of `threads` shares each row, and has what is `kept` in `storage`."""

    column_threads: int
    threads: int
    storage: Literal["registers", "shared", "none"]
    kept: dict[Scalar, Lifetime]


class RowLayout:
    """A block is `row_threads` by `column_threads`, and a thread takes `steps` vectors of a row's columns.

    Without reductions the columns are also cut into `tiles`, one a block. `passes` are in terms of the axes `row`
    and `column`, which count vectors, and `lane`, which runs along whichever of them is contiguous.
    """

    def __init__(self, kernel: Kernel, hardware: Hardware, threads: int | None, any_size: bool) -> None:
        self.kernel, self.hardware, self.any_size = kernel, hardware, any_size
        self._reduces, self._has_totals = kernel.has_reductions, kernel.has_totals
        self._choose_axes()
        self.passes = [self.rewrite(each) for each in kernel.passes]
        self._efforts: dict[tuple[object, ...], list[_PassEffort]] = {}
        self.seconds, deal = (None, self._for_any_size()) if any_size else self._quickest(self.deals(threads))
        self.column_threads, self.threads, self.storage, self.kept = deal
        self.row_threads = self.threads // self.column_threads
        self.tiles = 1 if self._reduces else ceil_div(self.column_count, self.column_threads)
        self.steps = ceil_div(self.column_count, self.column_threads * self.tiles)

    def _quickest(self, deals: Iterable[Deal]) -> tuple[float, Deal]:
        return min(((effort.seconds(self.hardware, self.grid(deal)), deal) for deal in deals), key=lambda x: x[0])

    @property
    def inner_steps(self) -> range:
        """The steps in which every lane of every thread is inside the row."""
        lanes = 1 if self.rows_first else self.lane.extent
        return range(self._shifted, self.kernel.column_count // (lanes * self.column_threads))

    def _choose_axes(self) -> None:
        kernel = self.kernel
        self._rows = access.in_memory_order(kernel.rows, access.find_accesses(kernel.nodes))
        accesses = [
            found
            for found in access.find_accesses(in_order(kernel.passes))
            if not found.offset.axes.isdisjoint(kernel.columns)
        ]
        self._columns = access.in_memory_order(kernel.columns, accesses)
        self._itemsize = accesses[0].itemsize if accesses else 4
        self.rows_first = bool(self._rows) and (
            not self._columns or access.waste(accesses, self._rows[-1]) < access.waste(accesses, self._columns[-1])
        )
        lane = Axis("lane", access.best_lanes(accesses, len(kernel.nodes)))
        large = kernel.row_count * kernel.column_count >= 2**16
        if lane.extent > 1 and (large or self.any_size) and not any(isinstance(node, Loop) for node in kernel.nodes):
            for start in self._vector_starts(lane, accesses):
                self._substitute(lane, start)
                if access.vector_share(self.rewrite.accesses(accesses), lane) > 0.6:
                    return
        self._substitute(Axis("lane", 1), ZERO)

    def _vector_starts(self, lane: Axis, accesses: Sequence[Access]) -> list[Index]:
        """The addresses that a row's vectors might be aligned with; none if vectors are not worth trying."""
        kernel = self.kernel
        if self.rows_first:
            plenty = kernel.row_count >= 8 * lane.extent * self.hardware.processors
            return [ZERO] * (plenty and self._rows[-1].extent % lane.extent == 0 and not self._has_totals)
        if self.any_size:
            return [ZERO] * (kernel.column_count >= 256 and self._columns[-1].extent % lane.extent == 0)
        if kernel.column_count < 256:
            return [ZERO] * (kernel.column_count % lane.extent == 0)
        # A thread's totals must stay with the same columns from row to row.
        start = None if self._has_totals or len(self._columns) > 1 else access.line_start(accesses, self._columns[0])
        return [ZERO] if start is None or start % lane.extent is ZERO else [start, ZERO]

    def _substitute(self, lane: Axis, start: Index) -> None:
        kernel, self.lane = self.kernel, lane
        row_lanes, column_lanes = (lane.extent, 1) if self.rows_first else (1, lane.extent)
        self.row_count = kernel.row_count // row_lanes
        self.row = Axis("row", max(self.row_count, 2))
        indices = spread(self.row.as_index() * row_lanes + lane.as_index() * self.rows_first, self._rows)
        shift = Substitution(indices, lane)(start) % column_lanes
        self.column_count = ceil_div(kernel.column_count + shift.high, column_lanes)
        self._shifted = shift is not ZERO
        self.column = Axis("column", max(self.column_count, 2))
        along = self.column.as_index() * column_lanes + lane.as_index() * (not self.rows_first) - shift
        ragged = self._shifted or kernel.column_count % column_lanes
        inside = within(along, kernel.column_count, lane) if ragged else scalar.TRUE
        self.rewrite = Substitution(indices | spread(along, self._columns), lane, inside, self._columns)
        self.rewrite.columns = (self.column,) if self.rows_first else (self.column, lane)

    def _for_any_size(self) -> Deal:
        """One of a few deals, so that few distinct sources serve every shape."""
        vectors, storage = self.column_count, "none" if self._reduces else "registers"
        if self.rows_first:
            is_shared = min(self.hardware.processors * 1024 // self.row_count, vectors // 4) >= 8 or vectors >= 2048
            team = 32 if is_shared and not self._has_totals and self.row_count < 512 * self.hardware.processors else 1
        else:
            team = THREADS if vectors > 512 and self._reduces else 32 if vectors > 16 or not self._reduces else 1
        return Deal(team, THREADS, storage, {})  # type: ignore[arg-type]

    def deals(self, threads: int | None) -> Iterator[Deal]:
        """Those that fit, with blocks of `threads` if that is given."""
        # A larger block leaves each thread too few registers for many reductions.
        crowded = max(len(each.reductions) for each in self.passes) > 12
        most = THREADS if crowded else self.hardware.block_threads
        sizes = [threads] if threads else [size for size in _MOST_WORDS if size <= most]
        early, late, loads = (
            self._lifetimes(costly=x, early=y) for x, y in ((True, True), (True, False), (False, False))
        )
        for size, team in itertools.product(sizes, [1 << power for power in range(11)]):
            if team > size or team >= 2 * self.column_count or (self.rows_first and self._has_totals and team > 1):
                continue
            if size > sizes[0] and size >= 2 * team * self.row_count:
                continue
            if not self._reduces:
                yield Deal(team, size, "registers", {})
                continue
            steps = ceil_div(self.column_count, team)
            if steps == 1 or steps * self.lane.extent * len(self.kernel.nodes) <= _UNROLLED_OPERATIONS:
                for kept in (early, late) if early != late else (late,):
                    held = self._held(kept) * steps * self.lane.extent
                    if held <= _MOST_WORDS[size] and (held or steps <= _MOST_UNROLLED_STEPS):
                        yield Deal(team, size, "registers", kept)
            if team == size >= THREADS and not self.rows_first and steps > 1 and not threads:
                yield from (Deal(team, size, "shared", kept) for kept in self._fitting(loads, late))
            yield Deal(team, size, "none", {})

    def _held(self, kept: dict[Scalar, Lifetime]) -> int:
        """The words for each element that registers hold at the most."""
        totals = sum(_words(total.value) for each in self.passes for total in each.totals)
        return totals + max(
            sum(_words(value) for value, life in kept.items() if life.first <= boundary < life.last)
            for boundary in range(len(self.passes))
        )

    def _fitting(self, loads: dict[Scalar, Lifetime], costly: dict[Scalar, Lifetime]) -> list[dict[Scalar, Lifetime]]:
        """What shared memory might keep: as many loads as fit, or costly values too, often in their places."""
        room, kept = self.hardware.shared_bytes - FOLD_BYTES, {}
        for load, life in loads.items():
            if self._kept_bytes({**kept, load: life}, 1024) <= room:
                kept[load] = life
        options = (kept, costly) if costly != kept else (kept,)
        return [each for each in options if each and self._kept_bytes(each, 1024) <= room]

    def _kept_bytes(self, kept: dict[Scalar, Lifetime], team: int) -> int:
        owners = set(assign_slots(kept).values())
        return round_up(self.column_count, team) * self.lane.extent * sum(owner.dtype.itemsize for owner in owners)

    def grid(self, deal: Deal) -> Grid:
        """What the cost model needs to know of the kernel under `deal`."""
        team, threads, storage, kept = deal
        wavefront, lanes, down = self.hardware.wavefront, self.lane.extent, threads // team
        tiles = 1 if self._reduces else ceil_div(self.column_count, team)
        steps, groups = (
            ceil_div(self.column_count, team * tiles),
            self.kernel.splits if self._has_totals else ceil_div(self.row_count, down),
        )
        across = wavefront // min(down, wavefront) if self.rows_first else min(team, wavefront)
        *passes, ending = self._pass_efforts(across, kept)
        unroll = steps if storage == "registers" else min(unrolling(self.kernel, lanes), steps)
        turns = ceil_div(self.row_count, groups * down)
        parts, reread, in_flight = [ending.effort], 0.0, 0.0
        for each in passes:
            waits = ceil_div(steps, unroll) if self._reduces else 1 / min(unrolling(self.kernel, lanes), turns)
            waits = 1 if storage == "shared" and each is passes[0] else waits
            folds = each.reductions * (lanes if self.rows_first else 1)
            exchanges = folds * (math.log2(across) + min(team // across - 1, 8) / 2)
            barriers = 2 * (team > across and folds > 0)
            # A thread that has a whole row written out knows each of its columns beforehand.
            work = each.effort._replace(digits=0) if team == 1 and storage == "registers" else each.effort
            parts += [
                work.times(steps),
                Effort(loads=waits * each.depth, exchanges=exchanges, barriers=barriers),
            ]
            reread, in_flight = reread + each.reread_bytes * steps * threads, max(in_flight, each.loaded_words * unroll)
        totals = sum(len(each.totals) for each in self.passes)
        if storage != "registers":
            moves = steps * (totals * 2 * down + len(kept) * 2)
            parts.append(
                Effort(
                    requests=moves, lines=4 * moves, loads=steps * totals * down, barriers=steps * totals * (down - 1)
                )
            )
        merging = totals * lanes * steps * (storage == "registers") * math.log2(down)
        whole = effort.total(
            [effort.total(parts).times(turns), Effort(exchanges=merging, barriers=2 * steps * (merging > 0))]
        )
        held = self._held(kept) * steps * lanes * (storage == "registers")
        shared = self._kept_bytes(kept, team) if storage == "shared" else 0
        unrolled = unroll * max(sum(each.effort[:5]) for each in passes)
        return Grid(groups * tiles, threads, whole, held, shared, self._nbytes, reread, unrolled, in_flight)

    @cached_property
    def _nbytes(self) -> int:
        totals = [node for node in self.kernel.nodes if isinstance(node, Total)]
        return bytes_moved(self.kernel.nodes) + 4 * len(totals) * self.kernel.splits * self.kernel.column_count

    def _pass_efforts(self, across: int, kept: dict[Scalar, Lifetime]) -> list["_PassEffort"]:
        """A step of each pass, and then the rest of a row's work, if a wavefront takes `across` vectors of each row."""
        if (key := (across, *kept.items())) in self._efforts:
            return self._efforts[key]
        wavefront, thread = self.hardware.wavefront, np.arange(self.hardware.wavefront)
        x, y = divmod(thread, wavefront // across) if self.rows_first else divmod(thread, across)[::-1]
        middle = self.row_count // 2 // wavefront * wavefront
        addresses = effort.Addresses({self.row: middle + y, self.column: x})
        found, seen = [], set[Node]()

        def measure(nodes: Sequence[Node], reductions: int) -> _PassEffort:
            accesses = [node for node in nodes if isinstance(node, Load | Store)]
            loads = [node for node in accesses if isinstance(node, Load) and (self.row in node.axes or not self._rows)]
            nbytes = [load.dtype.itemsize * (self.lane.extent if self.lane in load.axes else 1) for load in loads]
            folding = Effort(additions=reductions * self.lane.extent)
            work = effort.total(
                [
                    effort.computing(nodes, self.lane),
                    addresses.accessing(accesses, self.lane, returns=not self.rows_first),
                    folding,
                ]
            )
            reread = sum(each for load, each in zip(loads, nbytes) if load in seen)
            seen.update(loads)
            return _PassEffort(work, reductions, effort.depth(loads), reread, sum(ceil_div(each, 4) for each in nbytes))

        for number, each in enumerate(self.passes):
            earlier = {value for value, life in kept.items() if life.first < number}
            roots = [*_roots(each), *[value for value, life in kept.items() if life.first == number]]
            nodes = in_order(roots, lambda node, earlier=earlier: self.column not in node.axes or node in earlier)
            found.append(
                measure([x for x in nodes if self.column in x.axes and x not in earlier], len(each.reductions))
            )
        once = [
            x for x in in_order([*self.passes, *map(self.rewrite, self.kernel.stores)]) if self.column not in x.axes
        ]
        ending = measure(once, 0)
        self._efforts[key] = [*found, ending._replace(effort=ending.effort._replace(loads=ending.depth / 2))]
        return self._efforts[key]

    def _lifetimes(self, *, costly: bool, early: bool) -> dict[Scalar, Lifetime]:
        """The loads, and `costly` values, that later passes use again. `early` moves all loads to the first pass."""
        first: dict[Node, int] = {}
        kept: dict[Scalar, Lifetime] = {}

        def is_streamed(node: Node) -> bool:
            return isinstance(node, Load) and (self.row in node.axes or not self._rows)

        def is_kept(node: Node) -> bool:
            slow = isinstance(node, LoopResult) or (isinstance(node, Apply) and node.operation in _COSTLY)
            return node in first and (is_streamed(node) or (costly and slow))

        if early:
            for node in in_order(self.passes):
                if is_streamed(node) and not needs_a_pass(node):
                    first[node] = 0
        for number, each in enumerate(self.passes):
            for node in in_order(_roots(each), lambda node: self.column not in node.axes or is_kept(node)):
                if self.column in node.axes and first.setdefault(node, number) < number and is_kept(node):
                    assert isinstance(node, Scalar)
                    kept[node] = Lifetime(first[node], number)
        return kept


def assign_slots(kept: dict[Scalar, Lifetime]) -> dict[Scalar, Scalar]:
    """For each kept value, the first one to use its place. A step reads what was kept before it keeps anything."""
    slots: dict[Scalar, Scalar] = {}
    busy_until: dict[Scalar, int] = {}
    for value, life in sorted(kept.items(), key=lambda item: item[1]):
        free = (owner for owner, last in busy_until.items() if last <= life.first and owner.dtype == value.dtype)
        slots[value] = next(free, value)
        busy_until[slots[value]] = life.last
    return slots


def _roots(each: Pass) -> list[Node]:
    return [*[reduce.value for reduce in each.reductions], *each.stores, *[total.value for total in each.totals]]


def _words(value: Scalar) -> int:
    return ceil_div(value.dtype.itemsize, 4)


def unrolling(kernel: Kernel, lanes: int) -> int:
    """The steps of a rolled loop whose loads are in flight together."""
    operations = len(kernel.nodes) * lanes
    return 8 if operations < 30 else 4 if operations < 400 else 2 if operations < 1000 else 1
