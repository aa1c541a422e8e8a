"""How a kernel's values change across the lanes of a vector, and which axis is cheapest to put there."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache

from ofx.backends.cpu.codegen import elementary, llvm
from ofx.backends.cpu.codegen.operations import element_of
from ofx.backends.cpu.runtime.pool import thread_count
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis, Digit, Dynamic, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import MATH, Apply, InRange, Load, Position, Scalar
from ofx.kernel.loop_ir import Carry, Kernel, Reduce, Store, Total
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.sliding import likely_stride

# Up to this stride, lanes are shuffled from and to whole vectors.
MAX_SHUFFLED_STRIDE = 5
# The most lanes that a vector takes so as to hold a whole row.
LONGEST_PERIOD = 64
# A scatter takes a shorter row whole, since a vector that overlapped the one before would wait for its store.
_UPDATED_REGISTERS = 3
# The most stack that a kernel uses for one purpose.
SCRATCH_BYTES = 2**18
# Rough costs, in vector additions.
_COSTS = {
    "div": 4,
    "sqrt": 5,
    "rsqrt": 9,
    "pow": 160,
    "tanh": 13,
    "erf": 32,
    "erfc": 40,
    "log": 28,
    "log1p": 34,
    "lgamma": 180,
    **dict.fromkeys(("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh", "cbrt"), 45),
    "bitcast": 0,
}
_ROUNDINGS = ("floor", "ceil", "rint", "trunc")
_HEAVY_COST = 4_000_000
_LINE_LANES = 16
_LONGEST_WIDE_LOOP = 1000
# A processor overlaps shorter chains by itself.
_SHORTEST_CHAIN = 160
_INLINED_COST, _LIBRARY_COST, _ACROSS_LANES_COST = 20, 40, 12


class Lanes:
    """`width` neighbouring points along `axis`, computed at once. Without an axis, the code is scalar.

    An axis that `width` does not divide ends with a vector that overlaps the one before it.
    """

    def __init__(self, kernel: Kernel, axis: Axis | None, width: int) -> None:
        self.kernel, self.axis, self.width = kernel, axis, width
        self.overlaps = axis is not None and axis.extent % width != 0
        self._strides: dict[Node, int | None] = {}
        for node in kernel.nodes:
            if axis in node.axes:
                self._strides[node] = self._find_stride(node)

    def stride(self, node: Node) -> int | None:
        """The change from one lane to the next, or None if there is no such constant."""
        return self._strides.get(node, 0)

    def stride_of_sum(self, index: Index) -> int | None:
        """The same for any sum of the kernel's atoms, which need not be one of its nodes."""
        strides = [(self.stride(atom), weight) for atom, weight in index.terms]
        known = [stride * weight for stride, weight in strides if stride is not None]
        return sum(known) if len(known) == len(strides) else None

    @cached_property
    def interleaved(self) -> dict[Store, tuple[Store, ...]]:
        """The strided stores that between them fill a stretch of memory, each with its whole group in order."""
        plain = {(s.slot, s.offset): s for s in self.kernel.stores if s.guard is None and s.combine is None}
        groups: dict[Store, tuple[Store, ...]] = {}
        for slot, offset in plain:
            if 1 < (stride := self.stride(offset) or 0) <= MAX_SHUFFLED_STRIDE:
                group = tuple(plain[key] for step in range(stride) if (key := (slot, offset + step)) in plain)
                if len(group) == stride and not any(store in groups for store in group):
                    groups |= dict.fromkeys(group, group)
        return groups

    def steps(self, axis: Axis) -> int:
        return ceil_div(axis.extent, self.width) if axis is self.axis else axis.extent

    def steps_over(self, axes: Sequence[Axis]) -> int:
        return math.prod([self.steps(axis) for axis in axes])

    def _find_stride(self, node: Node) -> int | None:
        match node:
            case Axis():
                return 1
            case Index():
                return self.stride_of_sum(node)
            case Digit() if self.starts_aligned(node.number, self.width):
                if node.divisor % self.width == 0:
                    return 0
                return 1 if node.divisor == 1 and (node.modulus or 0) % self.width == 0 else None
            case Carry():
                return 0 if node in _counters(self.kernel) else None
            case Apply() | Load() | Position() | InRange() | Digit() | Dynamic():
                return 0 if all(self.stride(operand) == 0 for operand in node.inputs) else None
        return None

    def pattern(self, index: Index) -> list[int] | None:
        """What `index` has in each lane more than in the first, if that is the same in every vector.

        It is where a vector holds whole periods of the digits of its axis, as it does several short rows.
        """
        pattern = [0] * self.width
        for atom, weight in index.terms:
            if (stride := self.stride(atom)) is not None:
                pattern = [x + weight * stride * lane for lane, x in enumerate(pattern)]
            elif isinstance(atom, Digit) and self.is_periodic(atom):
                pattern = [x + weight * digit for x, digit in zip(pattern, self.digits(atom))]
            else:
                return None
        return pattern

    def is_periodic(self, node: Digit) -> bool:
        period = _period(node, self.axis) if self.axis else None
        return bool(self.axis and period and self.width % period == self.axis.extent % period == 0)

    def digits(self, node: Digit) -> list[int]:
        return [lane // node.divisor % (node.modulus or self.width) for lane in range(self.width)]

    def fixed(self, guard: Scalar | None) -> list[bool] | None:
        """The lanes in which `guard` holds, if they are the same in every vector."""
        match guard:
            case None:
                return [True] * self.width
            case InRange(index=index, size=size):
                repeats = all(isinstance(x, Digit) and x.modulus and self.is_periodic(x) for x, _ in index.terms)
                pattern = self.pattern(index) if repeats else None
                return pattern and [0 <= index.offset + x < size for x in pattern]  # type: ignore[return-value]
            case Apply(operation="and" | "not" as operation, operands=operands):
                parts = list(filter(None, map(self.fixed, operands)))
                if len(parts) == len(operands):
                    return [all(lane) == (operation == "and") for lane in zip(*parts)]
        return None

    def picks(self, node: Load) -> dict[int, int] | None:
        """For a load that is shuffled from a short stretch of memory, the `pattern` of the lanes that it reads."""
        stride = self.stride(node.offset)
        is_plain = stride == 0 or (stride is not None and not node.guard)
        if is_plain or not (fixed := self.fixed(node.guard)) or not (pattern := self.pattern(node.offset)):
            return None
        picks = {lane: x for lane, (x, holds) in enumerate(zip(pattern, fixed)) if holds}
        return picks if picks and max(picks.values()) - min(picks.values()) < 2 * self.width else None

    def slides(self, node: Load) -> bool:
        """Whether a gather is likely to find its lanes side by side."""
        return bool(self.axis and self.width > 1 and not node.guard and likely_stride(node.offset, self.axis) == 1)

    def starts_aligned(self, index: Index, multiple: int) -> bool:
        """Whether `index` counts up by one across the lanes, from a `multiple` to just before another."""
        if self.axis is None or index.stride(self.axis) != 1:
            return False
        others = [weight for atom, weight in index.terms if atom is not self.axis]
        return math.gcd(index.offset, self.width, self.axis.extent, *others) % multiple == 0

    def cost(self, node: Node) -> float:
        """Roughly the instructions that `node` takes, for one register's worth of lanes."""
        match node:
            case Apply(operation=operation):
                count = 1 if self.stride(node) == 0 else min(self.width, register_lanes(node.dtype.itemsize))
                if dtypes.is_integer(node.dtype) and operation in ("div", "rem"):
                    return 8 * count
                if operation == "rem" or (operation in MATH and operation not in (*_ROUNDINGS, "sqrt", "rsqrt")):
                    inlined = elementary.is_inlined(operation, element_of(node.dtype))
                    return _COSTS.get(operation, _INLINED_COST) if inlined else _LIBRARY_COST * count
                return _COSTS.get(operation, 1)
            case Load():
                stride = self.stride(node.offset)
                if self.picks(node):
                    return 2
                if stride in (0, 1):
                    return 1
                if stride is None and self.slides(node):
                    return 5
                if stride is not None and node.guard is None and abs(stride) <= MAX_SHUFFLED_STRIDE:
                    return 2 * abs(stride)
                return min(self.width, register_lanes(4)) * (2 if stride and node.guard is None else 3)
            case Store() if node in self.interleaved:
                return 2 * len(self.interleaved[node])
            case Store():
                is_whole = self.width == 1 or self.stride(node.offset) == 1
                return (3 if node.combine else 1) * (1 if is_whole else 3 * min(self.width, register_lanes(4)))
            case Digit() if self.is_periodic(node):
                return 0
            case InRange() if self.fixed(node):
                return 0
            case Digit():
                return 3 if self.stride(node) is not None else 8
        return isinstance(node, Reduce | Total | Position | InRange)

    def total_cost(self) -> float:
        kernel = self.kernel
        rows, columns = self.steps_over(kernel.rows), self.steps_over(kernel.columns)
        costs: dict[frozenset[Axis], float] = {}
        total = 0.0
        for node in kernel.nodes:
            if cost := self.cost(node):
                axes = node.axes.union(kernel.columns) if isinstance(node, Reduce | Total) else node.axes
                costs[axes] = costs.get(axes, 0) + cost
            if isinstance(node, Reduce) and self.axis in kernel.columns:
                total += rows * _ACROSS_LANES_COST
        for axes, cost in costs.items():
            iterations = math.prod([axis.extent for axis in axes.difference(kernel.rows, kernel.columns)])
            total += cost * rows * iterations * (1 if axes.isdisjoint(kernel.columns) else columns)
        return total + rows * (1 + len(kernel.passes) * columns)


def register_lanes(itemsize: int) -> int:
    return llvm.host().vector_bytes // itemsize


@lru_cache(maxsize=4)
def _counters(kernel: Kernel) -> set[Carry]:
    """The integers that every lane counts alike, such as the index of a `fori_loop`."""
    found = set()
    for loop in kernel.loops:
        for carry, start, updated in zip(loop.carries, loop.initial, loop.updated):
            if dtypes.is_integer(carry.dtype) and not start.axes:
                sources = {node for node in in_order([updated]) if isinstance(node, Axis | Carry)}
                found |= {carry} if sources <= {carry, loop.counter} else set()
    return found


def _period(node: Digit, axis: Axis) -> int | None:
    """The steps along `axis` after which a digit of it repeats, or else has grown by one."""
    return node.divisor * (node.modulus or 1) if node.number is axis.as_index() else None


def meeting_axes(kernel: Kernel) -> list[Axis]:
    """The rows along which the points of a scatter may write one element."""
    scatter = next((store for store in kernel.stores if store.combine), None)
    return [axis for axis in kernel.rows if scatter is not None and not _separates(scatter.offset, axis)]


def overwrites(kernel: Kernel) -> bool:
    """Whether the points must meet in their own order, so that the last one wins as it does outside `jit`."""
    return any(store.combine == "set" for store in kernel.stores)


def _separates(offset: Index, axis: Axis) -> bool:
    """Whether points that differ along `axis` always have different offsets."""
    weight = abs(dict(offset.terms).get(axis, 0))
    others = [(atom, abs(other)) for atom, other in offset.terms if atom is not axis]
    below = sum(other * (atom.extent_bound() - 1) for atom, other in others if other < weight)
    above = math.gcd(*[other for _, other in others if other >= weight])
    return below < weight and (above == 0 or above > weight * (axis.extent - 1) + below)


@lru_cache(maxsize=64)
def choose_lanes(kernel: Kernel, axes: tuple[Axis, ...] = ()) -> tuple[Lanes, float]:
    """The cheapest way to fill vectors, along one of `axes` if given, and about how many instructions that runs."""
    scalars = [node for node in kernel.nodes if isinstance(node, Scalar)]
    options = []
    outer = meeting_axes(kernel)[:-1] if overwrites(kernel) else []
    for axis in [axis for axis in axes or reversed(kernel.rows + kernel.columns) if axis not in outer]:
        widest = max([node.dtype.itemsize for node in scalars if axis in node.axes], default=4)
        width = min(register_lanes(widest), axis.extent)
        is_updated = any(store.combine and store.offset.stride(axis) == 1 for store in kernel.stores)
        if is_updated and axis.extent < min(_UPDATED_REGISTERS * width, LONGEST_PERIOD):
            width = axis.extent
        # With rows in the lanes, each lane keeps a total of its own for every column.
        totals_bytes = kernel.column_count * width * 8 if kernel.has_totals and axis in kernel.rows else 0
        if totals_bytes > SCRATCH_BYTES // 16:
            continue
        options.append(Lanes(kernel, axis, width))
        period = math.lcm(*filter(None, [_period(x, axis) for x in kernel.nodes if isinstance(x, Digit)]))
        if width % period and period <= LONGEST_PERIOD and axis.extent % period == 0 and not totals_bytes:
            options.append(Lanes(kernel, axis, max(width // period, 1) * period))
    options.append(Lanes(kernel, None, 1))
    cost, _, best = min((lanes.total_cost() * _registers(lanes), order, lanes) for order, lanes in enumerate(options))
    return _widened(best, cost), cost


def _registers(lanes: Lanes) -> int:
    """How many a value takes."""
    sizes = [x.dtype.itemsize for x in lanes.kernel.nodes if isinstance(x, Scalar) and lanes.axis in x.axes]
    return ceil_div(lanes.width, register_lanes(max(sizes, default=4)))


def _is_one_chain(lanes: Lanes, body: float) -> bool:
    """Whether most of a long body waits on the step before, as a loop that Python has unrolled does."""
    depths: dict[Node, float] = {}
    for node in lanes.kernel.nodes if _SHORTEST_CHAIN < body <= _LONGEST_WIDE_LOOP else ():
        if lanes.axis in node.axes:
            depths[node] = lanes.cost(node) + max([depths.get(operand, 0) for operand in node.inputs], default=0)
    return max(depths.values(), default=0) > 0.75 * body


def _widened(lanes: Lanes, cost: float) -> Lanes:
    """Several registers at a time, which hides latency and gives reductions several accumulators.

    Compile time grows with the width, so only short bodies that run often get much of it.
    """
    kernel, axis = lanes.kernel, lanes.axis
    if axis is None:
        return lanes
    body = sum(lanes.cost(node) for node in kernel.nodes if axis in node.axes)
    if kernel.loops and lanes.width * 2 <= min(axis.extent, _LINE_LANES):
        # A loop waits on its own results, and threads with half a cache line each would wait on each other too.
        return Lanes(kernel, axis, lanes.width * 2) if body <= _LONGEST_WIDE_LOOP else lanes
    reductions = max([len(column_pass.reductions) for column_pass in kernel.passes], default=0)
    steps = lanes.steps_over(kernel.rows + kernel.columns)
    # Walking down columns, each step should use up the cache lines that it touches.
    walks_down = axis in kernel.rows and reductions > 0
    is_heavy = cost > _HEAVY_COST
    strides = [lanes.stride(node.offset) for node in kernel.nodes if isinstance(node, Load | Store)]
    # Lanes that are fetched one by one make long code, and evict each other's lines.
    most = 1 if None in strides else 2 if max(map(abs, filter(None, strides)), default=0) > MAX_SHUFFLED_STRIDE else 8
    for factor, longest_body in (
        (8, 6 * walks_down),
        (4, 64 if is_heavy else 32 if reductions else 8),
        (2, _LONGEST_WIDE_LOOP if _is_one_chain(lanes, body) else 400 if is_heavy else 160),
    ):
        width = lanes.width * factor
        computed = round_up(axis.extent, width)
        fits = factor <= most and body <= longest_body and reductions * factor <= 8 and steps >= 16 * factor
        if fits and computed <= 1.1 * lanes.steps(axis) * lanes.width and width <= min(axis.extent, 128):
            wider = Lanes(kernel, axis, width)
            enough_rows = wider.steps_over(kernel.rows) >= min(lanes.steps_over(kernel.rows), thread_count())
            if enough_rows and wider._strides == lanes._strides:
                return wider
    return lanes
