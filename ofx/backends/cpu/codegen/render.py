"""A scheduled kernel as an LLVM function.

The function runs the units from `begin` to `end`. Its `frame` holds a pointer for each slot, and then one to
the flag that cancels the run.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ofx.backends.cpu.codegen import operations
from ofx.backends.cpu.codegen.builder import BITS, Function, Looping, Value
from ofx.backends.cpu.codegen.evaluation import Evaluator
from ofx.backends.cpu.codegen.pieces import Sweep
from ofx.backends.cpu.codegen.schedule import SHORT_SUM, Interior, LoopNest, Schedule
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Scalar
from ofx.kernel.loop_ir import Loop, LoopResult, Pass, Reduce, Store, Total, identity
from ofx.kernel.sizes import ceil_div

# The iterations of a loop between two looks at the cancel flag.
_STRETCH = 1024
_IDEMPOTENT = ("max", "min", "and", "or")


def render(sweep: Sweep, *, in_place: bool, streamed: frozenset[int]) -> Function:
    """`in_place` says that the kernel may write memory that it reads, so no point may be done twice.

    The slots `streamed` start on a cache line, and what is written to them need not stay in the caches.
    """
    code = Function(frame="ptr", begin="i64", end="i64")
    _, begin, end = code.parameters
    if len(sweep.schedules) == 1:
        _Renderer(code, sweep.schedules[0], in_place, streamed).kernel_body(begin, end)
    else:
        with code.loop(begin, end) as turns:
            for schedule in sweep.schedules:
                first, last = (edge * schedule.units // sweep.units for edge in (turns.counter, turns.counter + 1))
                with code.when(first < last):
                    _Renderer(code, schedule, in_place, streamed).kernel_body(first, last)
    if streamed:
        code.do("fence seq_cst")
    return code


class _Renderer(Evaluator):
    def __init__(self, code: Function, schedule: Schedule, in_place: bool, streamed: frozenset[int]) -> None:
        super().__init__(code, schedule.lanes, {}, streamed)
        self.schedule, self.in_place, self.kernel = schedule, in_place, schedule.lanes.kernel
        self.loop_results: dict[Loop, list[Value]] = {}
        # The lanes that the vector before this one did not cover; None if that is always all of them.
        self.fresh: Value | None = None
        self.scratch: dict[Node, Value] = {}
        if self.lanes.axis and self.lanes.steps(self.lanes.axis) == 1:
            self.values[self.lanes.axis] = self.code.constant(0, "i64")

    # The nest.

    def kernel_body(self, begin: Value, end: Value) -> None:
        schedule = self.schedule
        if self.kernel.has_totals:
            with self.code.loop(begin, end) as splits:
                self.split(splits.counter)
        elif schedule.serial_first:
            with self.loops(schedule.serial), self.loops(schedule.shared, begin, end):
                self.row()
        else:
            with self.loops(schedule.shared, begin, end), self.loops(schedule.serial):
                self.row()

    def row(self) -> None:
        for column_pass, kept in zip(self.kernel.passes, self.schedule.kept):
            self.run_pass(column_pass, kept)
        for loop in self.kernel.loops:
            self.run_loop(loop)
        if self.schedule.interior:
            self.store_by_region(self.schedule.interior)
        else:
            self.store_all(self.kernel.stores)

    def store_by_region(self, interior: Interior) -> None:
        self.evaluate([node.index for node in interior.conditions])
        tests = sorted(map(self.access.holds_throughout, interior.conditions), key=lambda test: test.scope.depth)
        inside = functools.reduce(operator.and_, tests)
        places: dict[Node, Value] = {axis: self.values[axis] for axis in self.kernel.rows if axis in self.values}
        with self.code.when(~inside):
            # Or else the masks and addresses of the edges would be hoisted, and computed for every vector.
            self.values.update({axis: self.code.frozen(place) for axis, place in places.items()})
            self.access.hoists = False
            self.store_all(self.kernel.stores)
        with self.code.when(inside):
            self.values.update(places)
            self.lanes = self.access.lanes = interior.lanes
            self.store_all(interior.lanes.kernel.stores)

    @contextmanager
    def counted(self, begin: Value | int, end: Value | int, initial: Sequence[Value] = ()) -> Iterator[Looping]:
        """A loop, or only its body if it is known to run once."""
        if (begin, end) == (0, 1):
            yield Looping(self.code.constant(0, "i64"), list(initial))
        else:
            with self.code.loop(begin, end, initial) as looping:
                yield looping

    @contextmanager
    def loops(self, nest: LoopNest, begin: Value | int = 0, end: Value | None = None) -> Iterator[Value]:
        """Visits the points of some units, or of all, and gives the number of the step."""
        bounds = (0, 1) if nest.units == 1 else (begin, end or nest.units)
        with self.counted(*bounds) as outer, self.unit(nest, outer.counter) as (_, step):
            yield step

    @contextmanager
    def unit(self, nest: LoopNest, unit: Value, initial: Sequence[Value] = ()) -> Iterator[tuple[Looping, Value]]:
        """The inner loop of a nest."""
        if not nest.axes:
            yield Looping(unit, list(initial)), unit
            return
        line = rest = unit // nest.chunks
        for position in reversed(range(len(nest.axes) - 1)):
            self.bind(nest.axes[position], rest % nest.steps[position] if position else rest)
            rest = rest // nest.steps[position] if position else rest
        length = nest.steps[-1]
        if len(nest.axes) == 1:
            line = self.code.constant(0, "i64")
        first = (unit - line * nest.chunks) * nest.chunk if nest.chunks > 1 else self.code.constant(0, "i64")
        count = self.code.intrinsic("smin", length - first, nest.chunk) if length % nest.chunk else nest.chunk
        with self.counted(0, count, initial) as inner:
            step = first + inner.counter
            self.bind(nest.axes[-1], step)
            yield inner, line * length + step

    def bind(self, axis: Axis, step: Value) -> None:
        code, width = self.code, self.lanes.width
        position = step * width if axis is self.lanes.axis else step
        if axis is self.lanes.axis and self.lanes.overlaps:
            wanted, position = position, code.intrinsic("smin", position, axis.extent - width)
            self.fresh = code.vector(range(width), "i32") >= (wanted - position).resized("i32")
        self.values[axis] = position

    def fresh_lanes(self) -> Value | None:
        return self.fresh if self.fresh and self.fresh.scope.is_open else None

    # Passes.

    def run_pass(self, column_pass: Pass, kept: Sequence[Scalar]) -> None:
        code, columns = self.code, self.schedule.columns
        across = self.lanes.axis in self.kernel.columns
        reductions = column_pass.reductions
        starts = [self.starting_value(node) for node in reductions]
        is_long = self.lanes.steps_over(columns.axes) > SHORT_SUM
        widened = [is_long and node.operation == "add" and node.dtype == dtypes.float32 for node in reductions]
        outer_starts = [code.constant(0, "double", x.lanes) if wide else x for x, wide in zip(starts, widened)]
        with self.counted(0, columns.units, outer_starts) as outer:
            inner_starts = [start if wide else total for start, total, wide in zip(starts, outer.carries, widened)]
            with self.unit(columns, outer.counter, inner_starts) as (inner, step):
                self.recall_kept(column_pass, step)
                inner.updated = [self.accumulate(node, total, across) for node, total in zip(reductions, inner.carries)]
                if column_pass is self.schedule.longest_pass:
                    for load, distance in self.schedule.prefetches:
                        if load.slot not in self.access.streamed:
                            self.access.prefetch(load, distance)
                for load in self.schedule.long_reads:
                    self.access.prefetch_pages(load)
                for node in kept:
                    self.keep(node, step)
                self.store_all(column_pass.stores)
                for total in column_pass.totals:
                    self.add_to_total(total, step)
            outer.updated = [
                total + part.cast("fpext", "double") if wide else part
                for total, part, wide in zip(outer.carries, inner.updated, widened)
            ]
        for node, value in zip(reductions, outer.updated):
            value = operations.across_lanes(node.operation, node.dtype, value) if across else value
            self.values[node] = value.cast("fptrunc", operations.element_of(node.dtype))

    def starting_value(self, node: Reduce) -> Value:
        start = operations.constant(self.code, identity(node.operation, node.dtype))
        is_vector = self.lanes.axis in self.kernel.columns or self.lanes.stride(node) != 0
        return start.spread(self.lanes.width) if is_vector else start

    def accumulate(self, node: Reduce, total: Value, across: bool) -> Value:
        value = self.value(node.value)
        if across and node.operation not in _IDEMPOTENT and (fresh := self.fresh_lanes()):
            value = self.code.select(fresh, value, self.starting_value(node))
        return operations.combine(node.operation, node.dtype, total, value)

    def scratch_at(self, node: Node, element: str, step: Value) -> Value:
        """Where `node` has a vector of scratch memory for this step over the columns."""
        if node not in self.scratch:
            count = self.lanes.steps_over(self.kernel.columns) * self.lanes.width
            self.scratch[node] = self.code.stack(count * BITS[element] // 8)
        return self.scratch[node].advanced(step * self.lanes.width, element)

    def keep(self, node: Scalar, step: Value) -> None:
        value = operations.to_memory(self.value(node))
        self.code.store(self.scratch_at(node, value.element, step), value.spread(self.lanes.width))

    def recall_kept(self, column_pass: Pass, step: Value) -> None:
        roots = [node.value if isinstance(node, Reduce) else node for node in column_pass.inputs]
        for node in in_order(roots, lambda node: self.is_known(node) or self.is_kept(node)):
            if isinstance(node, Scalar) and self.is_kept(node) and not self.is_known(node):
                element = operations.stored_element_of(node.dtype)
                value = self.code.load(self.scratch_at(node, element, step), element, self.lanes.width, hoist=False)
                self.values[node] = operations.from_memory(value, node.dtype)

    def is_kept(self, node: Node) -> bool:
        return isinstance(node, Scalar) and node in self.scratch

    # Totals, which gather in scratch memory until their split is done.

    def split(self, split: Value) -> None:
        code, schedule, splits = self.code, self.schedule, self.kernel.splits
        totals = [total for column_pass in self.kernel.passes for total in column_pass.totals]
        with code.loop(0, self.lanes.steps_over(self.kernel.columns)) as clearing:
            for total in totals:
                zeros = code.constant(0, self.total_element(total), self.lanes.width)
                code.store(self.scratch_at(total, zeros.element, clearing.counter), zeros)
        begin, end = (edge * schedule.shared.units // splits for edge in (split, split + 1))
        with code.when(begin < end), self.loops(schedule.shared, begin, end):
            self.row()
        with self.loops(schedule.columns) as step:
            for total in totals:
                self.write_total(total, split, step)

    def total_element(self, total: Total) -> str:
        is_long = self.lanes.steps_over(self.kernel.rows) > 4 * SHORT_SUM * self.kernel.splits
        return "double" if is_long else operations.element_of(total.value.dtype)

    def add_to_total(self, total: Total, step: Value) -> None:
        element, value = self.total_element(total), self.value(total.value)
        if self.lanes.axis in self.kernel.rows and (fresh := self.fresh_lanes()):
            value = self.code.select(fresh, value, 0.0)
        pointer = self.scratch_at(total, element, step)
        before = self.code.load(pointer, element, self.lanes.width, hoist=False)
        self.code.store(pointer, before + value.cast("fpext", element))

    def write_total(self, total: Total, split: Value, step: Value) -> None:
        code, dtype, element = self.code, total.value.dtype, self.total_element(total)
        sums = code.load(self.scratch_at(total, element, step), element, self.lanes.width, hoist=False)
        if self.lanes.axis in self.kernel.rows:
            sums = operations.across_lanes("add", dtype, sums)
        sums = sums.cast("fptrunc", operations.element_of(dtype))
        self.evaluate([total.offset])
        start = self.access.buffer(total.slot).advanced(split * total.stride, sums.element)
        if self.lanes.stride(total.offset) == 1:
            code.store(start.advanced(self.access.first(total.offset), sums.element), sums)
        else:
            for lane in range(sums.lanes):
                code.store(start.advanced(self.access.each(total.offset).lane(lane), sums.element), sums.lane(lane))

    # Loops and stores.

    def run_loop(self, loop: Loop) -> list[Value]:
        if (results := self.loop_results.get(loop)) and results[0].scope.is_open:
            return results
        initial = [
            self.value(start).spread(1 if self.lanes.stride(carry) == 0 else self.lanes.width)
            for carry, start in zip(loop.carries, loop.initial)
        ]
        # A loop inside this one that does not depend on it runs beforehand.
        inside = in_order(loop.inputs, self.is_known)
        bound = frozenset(axis for axis in loop.axes if self.is_known(axis))
        self.evaluate([node for node in inside if isinstance(node, LoopResult) and node.axes <= bound])
        with self.interruptible(loop.counter.extent, initial) as looping:
            self.values[loop.counter] = looping.counter
            self.values.update(zip(loop.carries, looping.carries))
            looping.updated = [self.value(node) for node in loop.updated]
            self.store_all(loop.stores)
        self.loop_results[loop] = looping.updated
        return looping.updated

    @contextmanager
    def interruptible(self, count: int, initial: Sequence[Value]) -> Iterator[Looping]:
        """A loop that asks whether the run is cancelled between stretches, which keeps the call out of its body."""
        code = self.code
        if count <= _STRETCH:
            with code.loop(0, count, initial) as looping:
                yield looping
            return
        with code.loop(0, ceil_div(count, _STRETCH), initial) as stretches:
            begin = stretches.counter * _STRETCH
            with code.loop(begin, code.intrinsic("smin", begin + _STRETCH, count), stretches.carries) as looping:
                yield looping
            stretches.updated = looping.updated
            cancel_flag = self.access.buffer(len(self.kernel.slots))
            stretches.stop = code.effect("i1", 1, code.call("ofx_poll", "i1", cancel_flag))
        looping.updated = stretches.updated

    def store_all(self, stores: Sequence[Store]) -> None:
        self.evaluate([operand for store in stores for operand in store.inputs])
        for store in stores:
            self.access.store(store, self.fresh_lanes() if self.in_place or store.combine else None)

    def compute(self, node: Node) -> Value:
        if not isinstance(node, LoopResult):
            return super().compute(node)
        result = self.run_loop(node.loop)[node.position]
        return result if self.lanes.stride(node) == 0 else result.spread(self.lanes.width)
