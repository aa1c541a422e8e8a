"""Running a whole counted loop inside one kernel, when its state divides into lanes that never meet.

Each lane keeps its few elements of every carry in registers. An ODE solver under `vmap` is the usual case.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from ofx.compiler.fusion.assemble import Fused, with_dense_slots
from ofx.compiler.fusion.expressions import Expressions, Slots
from ofx.compiler.fusion.materialize import Storage, is_opaque
from ofx.compiler.primitives import partial_sums_p
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import ZERO, Axis, Index, flatten, unflatten
from ofx.core.ir.program import Equation, Program, Value, Var
from ofx.core.ir.scalar import TRUE, Scalar
from ofx.core.ir.types import Shape
from ofx.core.tracing.primitive import Role
from ofx.kernel.loop_ir import Carry, Kernel, Loop, LoopResult, Store
from ofx.lax.primitives.indexing import scatter_p

# The most elements that a lane carries or adds to one stack, and that it adds to all stacks, each iteration.
_MAX_STATE = 48
_MAX_WRITTEN = 128
# The longest reduction that is written out, and the most elements that an iteration computes.
_MAX_REDUCTION = 32
_MAX_ELEMENTS = 8000
# The lanes that keep a device busy, and the operations of an iteration that cost more than its own kernels would.
_ON_A_CARD, _ON_A_CPU = (2**17, 2**26), (2**8, 2**15)
# Fewer lanes are better if they leave this share of the work. A stencil may repeat an iteration's work so many times.
_GAIN, _MOST_REPEATS = 0.6, 4


class _LanesMeet(Exception):
    """The loop cannot run in this many lanes."""


def as_one_kernel(equation: Equation, storage: Storage) -> Fused | None:
    body: Program = equation.params["body"]
    if equation.params["count"] is None or not all(map(_fits_in_a_lane, body.equations)):
        return None
    loop = _LaneLoop(equation, storage)
    largest = max((value.type for value in (*loop.carries, *loop.slices)), key=lambda type: type.size, default=None)
    if largest is None or any(var.type.size == 0 for var in equation.outputs):
        return None
    enough, worth_a_step = _ON_A_CARD if storage.target.machine else _ON_A_CPU
    inner = {lanes for lanes, after in _runs(largest.shape) if after == 1 and lanes >= enough}
    best, least = None, math.inf
    for lanes in sorted({1, *(lanes for lanes, _ in _runs(largest.shape))}, reverse=True):
        if best and not (loop.is_repetitive and lanes in inner):
            continue
        try:
            kernel, variables = with_dense_slots(partial(loop.write, lanes))
        except _LanesMeet:
            continue
        if loop.neighbours_work * lanes > worth_a_step:
            break
        if (work := lanes * len(kernel.nodes)) < _GAIN * least:
            best = Fused(kernel, variables, dict.fromkeys(equation.outputs), tuple(filter(None, loop.lines)))
            least = work
    return best


def _runs(shape: Shape) -> Iterator[tuple[int, int]]:
    """For each run of neighbouring axes, the leading ones first: its size, and that of the axes after it."""
    for start, stop in itertools.combinations(range(len(shape) + 1), 2):
        yield math.prod(shape[start:stop]), math.prod(shape[stop:])


def _fits_in_a_lane(equation: Equation) -> bool:
    if equation.primitive.is_reduction:
        return equation.inputs[0].type.size <= _MAX_REDUCTION * equation.outputs[0].type.size
    return not is_opaque(equation) and equation.primitive not in (scatter_p, partial_sums_p)


class _LaneLoop:
    def __init__(self, equation: Equation, storage: Storage) -> None:
        body: Program = equation.params["body"]
        consts, carried = equation.params["num_consts"], len(equation.outputs) - equation.params["stacked"]
        operands = [storage.holder(operand) for operand in equation.inputs]
        self.definitions: dict[Value, Equation] = {inner.outputs[0]: inner for inner in body.equations}
        self.counter = Axis("i", equation.params["count"])
        self.consts = dict(zip(body.inputs[:consts], operands))
        self.iteration = body.inputs[consts]
        self.carries = body.inputs[consts + 1 :][:carried]
        self.initial = dict(zip(self.carries, operands[consts:]))
        self.updated = dict(zip(self.carries, body.outputs))
        self.final = dict(zip(self.carries, equation.outputs))
        # Each stacked result, with the slice that an iteration adds and where it goes.
        writes = [self.definitions.get(output) for output in body.outputs[carried:]]
        self.stacks: list[tuple[Any, ...]] = [
            (stack, *write.inputs[1:3]) for stack, write in zip(equation.outputs[carried:], writes) if write
        ]
        self.slices = [value for _, value, _ in self.stacks]
        self.lines = {equation.line: None}
        # Of the last kernel: whether lanes repeat the work on smaller arrays, and how many operations each repeats for
        # a wide stencil.
        self.is_repetitive, self.neighbours_work = False, 0

    def write(self, lanes: int, slots: Slots) -> Kernel:
        axis = Axis("r0", lanes)
        rows, lane = (axis,) * (lanes > 1), axis.as_index()

        def share(value: Value, limit: int) -> list[tuple[Index, Index, Scalar | None]]:
            """A lane's elements of `value`, each with where to store it and when. All lanes hold an undivided value."""
            count, undivided = divmod(value.type.size, lanes)
            if (value.type.size if undivided else count) > limit:
                raise _LanesMeet
            if undivided:
                return [(ZERO + j, lane + j, scalar.in_range(lane, 1)) for j in range(value.type.size)]
            inner = next((inner for size, inner in _runs(value.type.shape) if size == lanes), count)
            offsets = [(lane + j // inner * lanes) * inner + j % inner for j in range(count)]
            return [(offset, offset, None) for offset in offsets]

        state = [(var, *element) for var in self.carries for element in share(var, _MAX_STATE)]
        registers = {
            (var, offset): Carry(scalar.storage_dtype(var.type.dtype), self.counter, position, frozenset(rows))
            for position, (var, offset, _, _) in enumerate(state)
        }

        def fetch(var: Var, offset: Index, guard: Scalar) -> Scalar:
            if var is self.iteration:
                return scalar.from_index(self.counter.as_index(), dtypes.int32)
            if var in self.consts:
                return slots.load(self.consts[var], offset, guard)
            if (var, offset) not in registers:
                raise _LanesMeet
            return registers[var, offset]

        expressions = Expressions(self.definitions, fetch, limit=_MAX_ELEMENTS)

        def element(value: Value, offset: Index) -> Scalar:
            try:
                return expressions.element(value, unflatten(offset, value.type.shape))
            except OverflowError:
                raise _LanesMeet from None

        updated = tuple(element(self.updated[var], offset) for var, offset in registers)
        stores = []
        for stack, value, start in self.stacks:
            row = scalar.to_index(element(start, ZERO), stack.type.shape[0])
            for offset, goal, guard in share(value, _MAX_STATE):
                place = flatten([row, goal], (stack.type.shape[0], value.type.size))
                stores.append(Store(slots[stack], place, element(value, offset), guard, None))
        if len(state) > _MAX_STATE or len(stores) > _MAX_WRITTEN:
            raise _LanesMeet
        initial = tuple(slots.load(self.initial[var], offset, TRUE) for var, offset in registers)
        loop = Loop(self.counter, tuple(registers.values()), initial, updated, tuple(stores))
        results = [
            Store(slots[self.final[var]], goal, LoopResult(carry.dtype, loop, carry.position), guard, None)
            for (var, _, goal, guard), carry in zip(state, loop.carries)
        ]
        self.lines |= {self.definitions[var].line: None for var in expressions.applied}
        computed = Counter(
            var for var, *_ in expressions.built if self.definitions[var].primitive.role is Role.ELEMENTWISE
        )
        own = sum(max(var.type.size // lanes, 1) for var in computed)
        self.is_repetitive = 2 * sum(1 < var.type.size < lanes for var in computed) > len(computed)
        self.neighbours_work = computed.total() * (computed.total() > _MOST_REPEATS * own)
        return Kernel(rows, (), (), (loop,), tuple(results), 1)
