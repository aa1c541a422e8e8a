"""How the rows and columns of a kernel with passes are dealt to threads, and what they keep between passes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ofx.backends.gpu.codegen import access
from ofx.backends.gpu.codegen.access import Access
from ofx.backends.gpu.codegen.online import online_sums
from ofx.backends.gpu.codegen.substitution import Substitution, within
from ofx.backends.gpu.driver import Hardware
from ofx.core.ir import scalar
from ofx.core.ir.index import ZERO, Axis, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import MATH, Apply, Load, Scalar
from ofx.kernel.loop_ir import Kernel, Loop, LoopResult, Pass, needs_a_pass, spread
from ofx.kernel.sizes import ceil_div, round_up

THREADS = 256
# The elements of a row that a thread aims to take; fewer beside totals, which need registers too.
ELEMENTS = 16
ELEMENTS_WITH_TOTALS = 8
# The most threads that share a row which fits in a sector.
_SHORT_TEAM = 4
# The registers that a thread may fill with kept values and totals, by the threads in its block.
_REGISTERS = {256: 80, 512: 64, 1024: 24}
# Where neighbouring threads take neighbouring rows: the bytes of each run that a block reads, and its threads.
_NARROWER_BLOCKS = (128, 256), (64, 256), (128, 512), (64, 512), (32, 256), (32, 512)
# The nodes of a kernel that needs few registers besides those of its kept values.
_LIGHT_KERNEL = 80
# The most operations to unroll, which bounds the time to compile.
_UNROLLED_OPERATIONS = 6000
# Shared memory set aside for folding values across a block.
FOLD_BYTES = 16384
_COSTLY = MATH | {"div", "rem"}


class Lifetime(NamedTuple):
    """The pass that computes a kept value, and the last one that uses it."""

    first: int
    last: int


class RowLayout:
    """A block is `row_threads` by `column_threads`, and a thread takes `steps` vectors of a row's columns.

    Without reductions the columns are also cut into `tiles`, one a block. `passes` are in terms of the axes `row`
    and `column`, which count vectors, and `lane`, which runs along whichever of them is contiguous.
    """

    def __init__(self, kernel: Kernel, hardware: Hardware, threads: int | None, any_size: bool) -> None:
        self.kernel, self.hardware, self.any_size = kernel, hardware, any_size
        # A larger block leaves each thread too few registers for many reductions.
        crowded = max(len(each.reductions) for each in kernel.passes) > 12
        self._most_threads = threads or (THREADS if crowded else hardware.block_threads)
        self._given_threads = threads
        self._reduces, self._has_totals = kernel.has_reductions, kernel.has_totals
        self.storage: Literal["registers", "shared", "none"] = "none"
        self.kept: dict[Scalar, Lifetime] = {}
        self.tiles = 1
        # The blocks that a processor should have registers for.
        self.residents = 1

        self._choose_axes()
        self.passes = [self.rewrite(each) for each in kernel.passes]
        if self.rows_first:
            self._deal_rows_first()
        else:
            self._deal_columns_first()
            self.threads = self._block_size(self.column_threads)
        self.row_threads = self.threads // self.column_threads
        if not self._reduces:
            self.tiles = ceil_div(self.column_count, self.column_threads)
            self.storage, self.kept = "registers", {}
        self.steps = ceil_div(self.column_count, self.column_threads * self.tiles)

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

    def _deal_rows_first(self) -> None:
        """Neighbouring threads take neighbouring rows. Too few rows to fill the card share out their columns."""
        filling = self.hardware.processors * 1024 // self.row_count
        # Long rows are cut finer still, so that the last blocks do not run alone for long.
        wanted = max(min(filling, self.column_count // 4), min(4 * filling, self.column_count // 256))
        if self._has_totals:
            self.column_threads = 1
        elif self.any_size:
            self.column_threads = 32 if wanted >= 8 else 1
        else:
            # Eight rows are a sector of memory.
            most = self._most_threads // min(8, _power_of_two(self.row_count))
            self.column_threads = min(_power_of_two(wanted), most)
        self.threads = self._block_size(self.column_threads)
        if self._reduces and not self.any_size and not self._keep_in_registers(self.column_threads):
            self._share_out_columns()

    def _share_out_columns(self) -> None:
        """Gives a block fewer rows and a row more threads, if their registers then hold what would be read again."""
        is_online = len(self.passes) == 2 and online_sums(*self.passes)
        if self._has_totals or is_online or not self._lifetimes(costly=False, early=False):
            return
        snug = max(self.column_threads, _power_of_two(self.column_count * self.lane.extent // (2 * ELEMENTS)))
        for nbytes, threads in _NARROWER_BLOCKS:
            team = min(snug, threads // ceil_div(nbytes, self.lane.extent * self._itemsize))
            is_allowed = threads <= self._most_threads and self._given_threads in (None, threads)
            if is_allowed and team >= self.column_threads and self._keep_in_registers(team, threads):
                self.column_threads, self.threads = team, threads
                # With a second block on the processor, one's loads overlap the other's stores.
                is_light = len(self.kept) * ceil_div(self.column_count, team) * self.lane.extent <= 3 * ELEMENTS
                self.residents = 2 if is_light and len(self.kernel.nodes) <= _LIGHT_KERNEL else 1
                return

    def _deal_columns_first(self) -> None:
        vectors, lanes, processors = self.column_count, self.lane.extent, self.hardware.processors
        if not self._reduces:
            # The wider the tile, the fewer rows of threads have totals to fold together.
            snug = (team for team in (256, 128, 64) if round_up(vectors, team) <= 1.15 * vectors)
            if self.any_size:
                self.column_threads = 32
            elif self.kernel.splits * vectors < processors * 128:
                self.column_threads = min(_power_of_two(vectors), 16)
            else:
                self.column_threads = next(snug, min(_power_of_two(vectors), 32))
        elif self.any_size:
            self.column_threads = THREADS if vectors > 512 else 32 if vectors > 16 else 1
        elif vectors * lanes * self._itemsize <= access.SECTOR_BYTES:
            # Single elements that are a row apart would each be stored in a sector of their own.
            scatters = lanes == 1 and any(each.stores for each in self.passes) and not self._has_totals
            self.column_threads = min(_power_of_two(vectors), _SHORT_TEAM) if scatters else 1
            self._keep_in_registers(self.column_threads)
        else:
            plenty = self.row_count * vectors * lanes >= processors * 1024 * ELEMENTS
            elements = ELEMENTS_WITH_TOTALS if self._has_totals else ELEMENTS if plenty else 4
            team = _power_of_two(ceil_div(vectors, max(elements // lanes, 1)))
            team = min(max(team, 2), THREADS if self.row_count >= processors else self._most_threads)
            # Half the threads, with more to do, may leave fewer of them idle in the last step.
            teams = [team // 2] * (round_up(vectors, team // 2) * 1.1 < round_up(vectors, team)) + [team]
            teams += [team << doublings for doublings in range(1, 10)]
            teams = [each for each in teams if each <= max(team, min(2 * vectors, self._most_threads))]
            # A long row in registers leaves room for only one small block on a processor.
            if vectors * lanes > 32 * THREADS and not self._has_totals:
                self.column_threads = self._keep_long_row(team)
                if self.kept:
                    return
            self.column_threads = next(filter(self._keep_in_registers, teams), 0) or self._keep_long_row(team)

    def _keep_in_registers(self, team: int, threads: int | None = None) -> bool:
        """Keeps values and totals in registers, if `team` of a block's `threads` can hold a row of them."""
        registers = _REGISTERS[max(threads or self._block_size(team), THREADS)]
        steps = ceil_div(self.column_count, team)
        if steps * self.lane.extent * len(self.kernel.nodes) > _UNROLLED_OPERATIONS and steps > 1:
            return False
        totals = sum(_words(total.value) for each in self.passes for total in each.totals)
        for early in (True, False):
            kept = self._lifetimes(costly=True, early=early)
            held = totals + max(
                sum(_words(value) for value, life in kept.items() if life.first <= boundary < life.last)
                for boundary in range(len(self.passes))
            )
            if (held or steps <= max(ELEMENTS // self.lane.extent, 8)) and held * steps * self.lane.extent <= registers:
                self.storage, self.kept = "registers", kept
                return True
        return False

    def _keep_long_row(self, team: int) -> int:
        """Keeps what fits in shared memory, leaves the rest to be read again, and returns the team's size."""
        loads = self._lifetimes(costly=False, early=False)
        if not loads or team < THREADS or self._most_threads == THREADS:
            return team

        def nbytes(kept: dict[Scalar, Lifetime]) -> int:
            owners = set(assign_slots(kept).values())
            return round_up(self.column_count, 1024) * self.lane.extent * sum(owner.dtype.itemsize for owner in owners)

        for load, life in loads.items():
            if nbytes({**self.kept, load: life}) <= self.hardware.shared_bytes - FOLD_BYTES:
                self.storage, self.kept[load] = "shared", life
        # A costly value can often take the place of the load that it comes from.
        if nbytes(costly := self._lifetimes(costly=True, early=False)) <= nbytes(self.kept):
            self.kept = costly
        # Two blocks on a processor, where they fit, overlap one's loads with the other's arithmetic.
        return 512 if 0 < nbytes(self.kept) < self.hardware.shared_bytes // 2 else self._most_threads

    def _block_size(self, team: int) -> int:
        if self._given_threads:
            return self._given_threads
        if self.rows_first:
            return max(THREADS, team * min(8, _power_of_two(self.row_count))) if not self.any_size else THREADS
        if team >= 128 or (32 <= team < self.column_count and not self._reduces and not self.any_size):
            return max(team, 128)
        few = not self.any_size and self._reduces and self.row_count * team < THREADS * self.hardware.processors
        return 64 if few else THREADS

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


def _power_of_two(count: int) -> int:
    """The least one that is no less than `count`."""
    return 1 << max(count - 1, 0).bit_length()
