"""The loops that a kernel runs as: their order, what threads share out, and what a row keeps between passes."""

import math
from dataclasses import dataclass

from ofx.backends.cpu.codegen.access import LINE_BYTES
from ofx.backends.cpu.codegen.lanes import (
    MAX_SHUFFLED_STRIDE,
    SCRATCH_BYTES,
    Lanes,
    choose_lanes,
    meeting_axes,
    overwrites,
)
from ofx.backends.cpu.codegen.substitution import substituted
from ofx.core.ir.index import Axis, flatten
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import FALSE, TRUE, InRange, Load, Scalar, in_range
from ofx.kernel.loop_ir import Kernel, Pass, Reduce, Store
from ofx.kernel.sizes import ceil_div

# A float32 accumulator takes this many terms, and is then added to a float64 one.
SHORT_SUM = 256
# Threads are dealt units of about this many instructions, or more.
_UNIT_COST = 4096
# A value that costs more than this to compute again is kept for the next pass.
_KEEPING_COST = 8
# The fewest bytes of each row that a thread takes in a scatter. With fewer, threads fight over the lines of a hot row.
_SHORTEST_SHARE = 1024
_FEWEST_INTERIOR_STEPS = 6
_UNCACHED_POINTS = 2**19
_LONGEST_PREFETCHED_ROW = 2**17
_LONG_READ_BYTES = 2**20
_CACHED_ELEMENTS = 2**16


@dataclass(frozen=True)
class LoopNest:
    """Two loops over `axes`. The inner takes up to `chunk` steps along the last axis; the outer counts `units`."""

    axes: tuple[Axis, ...]
    steps: tuple[int, ...]
    chunk: int

    @property
    def chunks(self) -> int:
        return ceil_div(self.steps[-1], self.chunk) if self.steps else 1

    @property
    def units(self) -> int:
        return math.prod(self.steps[:-1]) * self.chunks


@dataclass(frozen=True)
class Interior:
    """A simpler kernel, on the same lanes, for the vectors in which all of `conditions` hold throughout."""

    conditions: tuple[InRange, ...]
    lanes: Lanes


@dataclass(frozen=True)
class Schedule:
    """Threads share out the units of `shared`, and each runs all of `serial`: outside it if `serial_first`."""

    lanes: Lanes
    cost: float
    shared: LoopNest
    serial: LoopNest
    serial_first: bool
    columns: LoopNest
    # For each pass, the values that it leaves in scratch memory.
    kept: tuple[tuple[Scalar, ...], ...]
    interior: Interior | None
    # The pass with the most arithmetic fetches the next row, which is each of these distances ahead.
    longest_pass: Pass | None
    prefetches: tuple[tuple[Load, int], ...]
    # The large arrays that a lone pass reads from end to end, as a product with a vector does.
    long_reads: tuple[Load, ...]

    @property
    def units(self) -> int:
        return self.lanes.kernel.splits if self.lanes.kernel.has_totals else self.shared.units


def schedule(kernel: Kernel) -> Schedule:
    lanes, cost = choose_lanes(kernel)
    rows = _ordered(kernel.rows, lanes)
    meeting = meeting_axes(kernel)
    shared = [axis for axis in rows if axis not in meeting]
    serial = [axis for axis in (meeting if overwrites(kernel) else rows) if axis in rows and axis not in shared]
    serial_first = bool(serial) and shared == rows[-1:]
    chunk = 1 if serial else int(_UNIT_COST * lanes.steps_over(rows) / cost)
    if serial_first:
        step = min(abs(x.offset.stride(shared[0]) or 1) * x.value.dtype.itemsize for x in kernel.stores)
        chunk = ceil_div(lanes.steps(shared[0]), max(step * shared[0].extent // _SHORTEST_SHARE, 1))
    if kernel.has_totals:
        chunk = min(chunk, lanes.steps_over(rows) // (8 * kernel.splits))
    return Schedule(
        lanes,
        cost,
        _loop_nest(shared, lanes, chunk),
        _loop_nest(serial, lanes, kernel.row_count),
        serial_first,
        _loop_nest(_ordered(kernel.columns, lanes), lanes, SHORT_SUM),
        _kept_values(lanes),
        _interior(lanes),
        _longest_pass(lanes),
        _prefetches(lanes, shared),
        _long_reads(lanes),
    )


def _loop_nest(axes: list[Axis], lanes: Lanes, chunk: int) -> LoopNest:
    steps = tuple(lanes.steps(axis) for axis in axes)
    last = steps[-1] if steps else 1
    chunks = ceil_div(last, max(chunk, 1))
    return LoopNest(tuple(axes), steps, ceil_div(last, chunks))


def _ordered(axes: tuple[Axis, ...], lanes: Lanes) -> list[Axis]:
    """The axes that need a loop, outermost first.

    Where lanes lie far apart in memory, the axis that is dense there goes innermost, so that the cache lines
    of one step serve the next ones too.
    """
    looped = [axis for axis in axes if lanes.steps(axis) > 1]
    for node in lanes.kernel.nodes:
        if isinstance(node, Load | Store) and _are_far_apart(node, lanes):
            for axis in looped:
                if node.offset.stride(axis) in (1, -1):
                    return sorted(looped, key=lambda other: (other is axis, other is lanes.axis))
    return looped


def _are_far_apart(node: Load | Store, lanes: Lanes) -> bool:
    """Whether the lanes of an access are, or else go through more than the cache holds before they come back."""
    stride = abs(lanes.stride(node.offset) or 0)
    is_long = lanes.axis is not None and stride * lanes.axis.extent > _CACHED_ELEMENTS
    return stride > (1 if is_long else 4 * MAX_SHUFFLED_STRIDE)


def _interior(lanes: Lanes) -> Interior | None:
    """A stencil or a padding needs its masks only at the edges."""
    kernel = lanes.kernel
    if kernel.passes or kernel.loops or lanes.axis is None or lanes.steps(lanes.axis) < _FEWEST_INTERIOR_STEPS:
        return None
    tests = [node for node in kernel.nodes if isinstance(node, InRange)]
    steady = [node for node in tests if lanes.stride(node.index) is not None and not lanes.fixed(node)]
    conditions = list(filter(_mostly_holds, steady))
    for node in steady:  # A test that mostly fails, as those in the gradient of a padding do.
        if not any(_excludes(condition, node) for condition in conditions):
            conditions += filter(_mostly_holds, _beside(node))
    if not any(lanes.stride_of_sum(node.index) for node in conditions):
        return None
    decided = {test: FALSE for test in tests if any(_excludes(condition, test) for condition in conditions)}
    simpler = Kernel(kernel.rows, (), (), (), substituted(kernel, decided | dict.fromkeys(conditions, TRUE)), 1)
    return Interior(tuple(conditions), Lanes(simpler, lanes.axis, lanes.width))


def _mostly_holds(test: InRange) -> bool:
    low, high = test.index.low, test.index.high
    return min(high + 1, test.size) - max(low, 0) >= 0.75 * (high + 1 - low)


def _beside(test: InRange) -> list[InRange]:
    """The tests for being below its range, and above it."""
    index, size = test.index, test.size
    sides = in_range(index - index.low, -index.low), in_range(index - size, index.high + 1 - size)
    return [side for side in sides if isinstance(side, InRange)]


def _excludes(first: InRange, second: InRange) -> bool:
    shift = second.index.offset - first.index.offset
    return first.index.terms == second.index.terms and not -first.size < shift < second.size


def _longest_pass(lanes: Lanes) -> Pass | None:
    seen: set[Node] = set()
    costs = {}
    for column_pass in lanes.kernel.passes:
        nodes = in_order(column_pass.inputs, seen.__contains__)
        costs[column_pass] = sum(lanes.cost(node) for node in nodes if node not in seen)
        seen.update(nodes)
    return max(costs, key=costs.__getitem__, default=None)


def _prefetches(lanes: Lanes, rows: list[Axis]) -> tuple[tuple[Load, int], ...]:
    """With several passes, memory would otherwise stand idle in all but the first to read a row."""
    kernel = lanes.kernel
    if len(kernel.passes) < 2 or not rows or lanes.axis not in (*kernel.columns, rows[-1]):
        return ()
    walks_down = lanes.axis is rows[-1]
    step = lanes.width if walks_down else 1
    if (
        kernel.row_count * kernel.column_count < _UNCACHED_POINTS
        or kernel.column_count * step > _LONGEST_PREFETCHED_ROW
    ):
        return ()
    loads = [node for node in kernel.nodes if isinstance(node, Load)]
    if walks_down:  # Through more pages than the processor's own prefetcher follows, so stores would wait too.
        loads += [Load(x.value.dtype, x.slot, x.offset, None) for each in kernel.passes for x in each.stores]
        loads = [node for node in loads if not node.axes.isdisjoint(kernel.columns)]
    plain = [node for node in loads if all(atom in kernel.rows + kernel.columns for atom, _ in node.offset.terms)]
    distances = [(node, node.offset.stride(rows[-1])) for node in plain if lanes.stride(node.offset) == 1]
    return tuple((node, distance * step) for node, distance in distances if distance)


def _long_reads(lanes: Lanes) -> tuple[Load, ...]:
    kernel = lanes.kernel
    if len(kernel.passes) != 1 or kernel.loops or lanes.axis not in kernel.columns:
        return ()
    axes = kernel.rows + kernel.columns
    in_turn = flatten([axis.as_index() for axis in axes], tuple(axis.extent for axis in axes))
    return tuple(
        node
        for node in kernel.nodes
        if isinstance(node, Load)
        and node.offset is in_turn
        and lanes.stride(in_turn) == 1
        and lanes.width * node.dtype.itemsize >= LINE_BYTES
        and kernel.row_count * kernel.column_count * node.dtype.itemsize >= _LONG_READ_BYTES
    )


def _kept_values(lanes: Lanes) -> tuple[tuple[Scalar, ...], ...]:
    kernel = lanes.kernel
    nest = frozenset(kernel.rows + kernel.columns)
    kept: list[list[Scalar]] = [[] for _ in kernel.passes]
    first_pass: dict[Node, int] = {}
    room = SCRATCH_BYTES

    def is_at_hand(node: Node) -> bool:
        return node.axes.isdisjoint(kernel.columns) or any(node in values for values in kept)

    def can_keep(node: Node) -> bool:
        return node in first_pass and isinstance(node, Scalar) and node.axes <= nest

    for number, column_pass in enumerate(kernel.passes):
        roots = [node.value if isinstance(node, Reduce) else node for node in column_pass.inputs]
        for node in in_order(roots, lambda node: is_at_hand(node) or can_keep(node)):
            if isinstance(node, Scalar) and can_keep(node) and (lanes.axis is None or lanes.stride(node) != 0):
                nbytes = lanes.steps_over(kernel.columns) * lanes.width * node.dtype.itemsize
                cost = sum(lanes.cost(part) for part in in_order([node], is_at_hand) if not is_at_hand(part))
                if cost > _KEEPING_COST and nbytes <= room:
                    kept[first_pass[node]].append(node)
                    room -= nbytes
        for node in in_order(roots, is_at_hand):
            first_pass.setdefault(node, number)
    return tuple(map(tuple, kept))
