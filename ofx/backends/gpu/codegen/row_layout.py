"""How the rows and columns of a kernel with passes are dealt to threads, and what they keep between passes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ofx.backends.gpu.codegen import access, effort
from ofx.backends.gpu.codegen.access import Access
from ofx.backends.gpu.codegen.row_effort import RowEffort, roots_of
from ofx.backends.gpu.codegen.substitution import Substitution, within
from ofx.backends.gpu.driver import Hardware
from ofx.core.ir import scalar
from ofx.core.ir.index import ZERO, Axis, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import MATH, Apply, Load, Scalar
from ofx.kernel.loop_ir import Kernel, Loop, LoopResult, needs_a_pass, spread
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

    def __init__(
        self, kernel: Kernel, hardware: Hardware, threads: int | None, any_size: bool, most_lanes: int = 8
    ) -> None:
        self.kernel, self.hardware, self.any_size = kernel, hardware, any_size
        self.reduces, self.has_totals = kernel.has_reductions, kernel.has_totals
        self._choose_axes(most_lanes)
        self.passes = [self.rewrite(each) for each in kernel.passes]
        self.seconds: float | None = None
        if any_size:
            deal = self._for_any_size()
        else:
            deal, self.seconds = effort.choose(hardware, self.deals(threads), RowEffort(self).grid)
        self.column_threads, self.threads, self.storage, self.kept = deal
        self.row_threads = self.threads // self.column_threads
        self.tiles = 1 if self.reduces else ceil_div(self.column_count, self.column_threads)
        self.steps = ceil_div(self.column_count, self.column_threads * self.tiles)

    @property
    def inner_steps(self) -> range:
        """The steps in which every lane of every thread is inside the row."""
        lanes = 1 if self.rows_first else self.lane.extent
        return range(self._shifted, self.kernel.column_count // (lanes * self.column_threads))

    def _choose_axes(self, most_lanes: int) -> None:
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
        lane = Axis("lane", min(access.best_lanes(accesses, len(kernel.nodes)), most_lanes))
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
            return [ZERO] * (plenty and self._rows[-1].extent % lane.extent == 0 and not self.has_totals)
        if self.any_size:
            return [ZERO] * (kernel.column_count >= 256 and self._columns[-1].extent % lane.extent == 0)
        if kernel.column_count < 256:
            return [ZERO] * (kernel.column_count % lane.extent == 0)
        # A thread's totals must stay with the same columns from row to row.
        start = None if self.has_totals or len(self._columns) > 1 else access.line_start(accesses, self._columns[0])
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
        vectors, storage = self.column_count, "none" if self.reduces else "registers"
        if self.rows_first:
            is_shared = min(self.hardware.processors * 1024 // self.row_count, vectors // 4) >= 8 or vectors >= 2048
            team = 32 if is_shared and not self.has_totals and self.row_count < 512 * self.hardware.processors else 1
        else:
            team = THREADS if vectors > 512 and self.reduces else 32 if vectors > 16 or not self.reduces else 1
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
            if team > size or team >= 2 * self.column_count or (self.rows_first and self.has_totals and team > 1):
                continue
            if size > sizes[0] and size >= 2 * team * self.row_count:
                continue
            if not self.reduces:
                yield Deal(team, size, "registers", {})
                continue
            steps = ceil_div(self.column_count, team)
            if steps == 1 or steps * self.lane.extent * len(self.kernel.nodes) <= _UNROLLED_OPERATIONS:
                for kept in (early, late) if early != late else (late,):
                    held = self.held(kept) * steps * self.lane.extent
                    if held <= _MOST_WORDS[size] and (held or steps <= _MOST_UNROLLED_STEPS):
                        yield Deal(team, size, "registers", kept)
            if team == size >= THREADS and not self.rows_first and steps > 1 and not threads:
                yield from (Deal(team, size, "shared", kept) for kept in self._fitting(loads, late))
            yield Deal(team, size, "none", {})

    def held(self, kept: dict[Scalar, Lifetime]) -> int:
        """The words for each element that registers hold at the most."""
        totals = sum(_words(total.value) for each in self.passes for total in each.totals)
        return totals + max(
            sum(_words(value) for value, life in kept.items() if life.first <= boundary < life.last)
            for boundary in range(len(self.passes))
        )

    def _fitting(self, loads: dict[Scalar, Lifetime], costly: dict[Scalar, Lifetime]) -> list[dict[Scalar, Lifetime]]:
        """What shared memory might keep: as many loads as fit, or costly values too, often in their places."""
        room, kept = self.hardware.shared_bytes - FOLD_BYTES, dict[Scalar, Lifetime]()
        for load, life in loads.items():
            if self.kept_bytes({**kept, load: life}, 1024) <= room:
                kept[load] = life
        options = (kept, costly) if costly != kept else (kept,)
        return [each for each in options if each and self.kept_bytes(each, 1024) <= room]

    def kept_bytes(self, kept: dict[Scalar, Lifetime], team: int) -> int:
        owners = set(assign_slots(kept).values())
        return round_up(self.column_count, team) * self.lane.extent * sum(owner.dtype.itemsize for owner in owners)

    def is_streamed(self, node: Node) -> bool:
        """Whether it is a load that no other row shares."""
        return isinstance(node, Load) and (self.row in node.axes or not self._rows)

    def _lifetimes(self, *, costly: bool, early: bool) -> dict[Scalar, Lifetime]:
        """The loads, and `costly` values, that later passes use again. `early` moves all loads to the first pass."""
        first: dict[Node, int] = {}
        kept: dict[Scalar, Lifetime] = {}

        def is_kept(node: Node) -> bool:
            slow = isinstance(node, LoopResult) or (isinstance(node, Apply) and node.operation in _COSTLY)
            return node in first and (self.is_streamed(node) or (costly and slow))

        if early:
            for node in in_order(self.passes):
                if self.is_streamed(node) and not needs_a_pass(node):
                    first[node] = 0
        for number, each in enumerate(self.passes):
            for node in in_order(roots_of(each), lambda node: self.column not in node.axes or is_kept(node)):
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


def _words(value: Scalar) -> int:
    return ceil_div(value.dtype.itemsize, 4)
