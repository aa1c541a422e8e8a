"""Sending each matrix product to the library or to a generated kernel, whichever is estimated to be quicker.

A generated product reads its operands through their prologues and stores only what its epilogue makes, so the library
is charged for the copies and the elementwise kernels that it needs around it.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ofx.compiler import cost
from ofx.compiler.cost import Operand, Problem
from ofx.compiler.fusion.expressions import Expressions, Slots
from ofx.compiler.fusion.materialize import updates_in_place
from ofx.compiler.graph import Graph
from ofx.compiler.passes.matrices import find_view
from ofx.compiler.primitives import contraction_p, matmul_p
from ofx.compiler.target import Machine, Target
from ofx.compiler.tile_search import best_staging, best_tiling, describe_operand
from ofx.core.ir.index import Axis
from ofx.core.ir.program import Equation, Program, Value, Var
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.basics import convert_p, reduce_sum_p
from ofx.core.tracing.primitive import Role
from ofx.kernel.sizes import ceil_div, round_up

_LONGEST_PROLOGUE = 32
# No kernel comes nearer than this to the least time that its bytes or its arithmetic allow.
_NEAR = 1.1
# How much slower a copy is if it reorders its elements.
_REORDERING = 1.3
# The side of the part of the result that one block is taken to need, and the least depth that is worth a block.
_BLOCK_SIDE, _SPLIT_DEPTH = 64, 256


class _Reading(NamedTuple):
    """A way to read an operand, the arrays that it needs in memory, and the seconds that storing those takes."""

    operand: Operand
    stored: tuple[Var, ...]
    seconds: float


def split_depth(depth: int, splits: int) -> int:
    """The terms in each of `splits` parts of a sum. The last may have fewer."""
    return depth if splits == 1 else round_up(ceil_div(depth, splits), _SPLIT_DEPTH)


def route_products(program: Program, target: Target) -> Program:
    if target.machine is None or not any(equation.primitive is matmul_p for equation in program.equations):
        return program
    router = _Router(Graph(program), target, target.machine)
    equations = [
        new for old in program.equations for new in (router.route(old) if old.primitive is matmul_p else [old])
    ]
    return Program(program.inputs, equations, program.outputs)


class _Router:
    def __init__(self, graph: Graph, target: Target, machine: Machine) -> None:
        self.graph, self.target, self.machine = graph, target, machine
        self.generated: set[Value] = set()

    def route(self, equation: Equation) -> list[Equation]:
        machine, (result,), source = self.machine, equation.outputs, equation.inputs[0].type
        has_library = self.target.has_library_for(source.dtype, result.type.dtype)
        if has_library and self.target.any_size:
            return [equation]
        readings = [list(self._readings(x, side)) for side, x in enumerate(equation.inputs)]
        if self.target.is_block:
            return self._generate(equation, readings[0][0], readings[1][0], 1, False)
        operations, saved = self._epilogue(result)

        def problem(left: _Reading, right: _Reading) -> Problem:
            details = (left.operand,), (right.operand,), 1, result.type.dtype.itemsize, operations
            batch, m, n = result.type.shape
            return Problem(batch, m, n, source.shape[2], source.dtype, equation.params["exact"], *details)

        best, choice = math.inf, None
        if has_library:
            left, right = map(self._for_library, equation.inputs, readings)
            best = cost.library_product(machine, problem(left, right)) + left.seconds + right.seconds + saved
        rate = machine.library_rate(source.dtype, equation.params["exact"]) * machine.processors * machine.clock
        for left, right in itertools.product(*readings):
            nbytes = left.operand.nbytes + right.operand.nbytes + result.type.nbytes
            floor = machine.launch + max(nbytes / machine.bandwidth, result.type.size * source.shape[2] / rate)
            for splits, part, extra in self._splits(problem(left, right)):
                extra += left.seconds + right.seconds
                for staged, search in ((True, best_staging), (False, best_tiling)):
                    if _NEAR * floor + extra < best and (seconds := search(machine, part)[0] + extra) < best:
                        best, choice = seconds, (left, right, splits, staged)
        return self._generate(equation, *choice) if choice else [equation]

    def _splits(self, whole: Problem) -> Iterator[tuple[int, Problem, float]]:
        """Ways to split the depth among blocks (split-K), each with the time to add the parts up."""
        yield 1, whole, 0.0
        blocks = whole.batch * ceil_div(whole.m, _BLOCK_SIDE) * ceil_div(whole.n, _BLOCK_SIDE)
        most = min(4 * self.machine.processors // blocks, whole.k // _SPLIT_DEPTH)
        for wanted in sorted({most, most // 2, most // 4} - {0, 1}):
            depth = split_depth(whole.k, wanted)
            splits, itemsize = ceil_div(whole.k, depth), cost.sum_dtype(whole.dtype).itemsize
            part = whole._replace(batch=whole.batch * splits, k=depth, result_bytes=itemsize, operations=0)
            yield splits, part, cost.streaming(self.machine, part.batch * whole.m * whole.n * itemsize)

    def _generate(
        self, equation: Equation, left: _Reading, right: _Reading, splits: int, staged: bool
    ) -> list[Equation]:
        (result,), line = equation.outputs, equation.line
        self.generated.add(result)
        stored = left.stored + right.stored
        params = {**equation.params, "splits": splits, "stored": stored, "staged": staged}
        if splits == 1:
            return [equation._replace(primitive=contraction_p, params=params)]
        wide = cost.sum_dtype(equation.inputs[0].type.dtype)
        parts = Var(ArrayType((splits, *result.type.shape), wide))
        sums = result if wide == result.type.dtype else Var(result.type.with_dtype(wide))
        equations = [
            Equation(contraction_p, equation.inputs, {**params, "dtype": wide}, (parts,), line),
            Equation(reduce_sum_p, (parts,), {"axes": (0,)}, (sums,), line),
        ]
        narrowing = Equation(convert_p, (sums,), {"dtype": result.type.dtype, "weak_type": False}, (result,), line)
        return equations if sums is result else [*equations, narrowing]

    def _readings(self, operand: Value, side: int) -> Iterator[_Reading]:
        """Through its prologue, through movement alone, and from a copy: those that differ and could be best."""
        assert isinstance(operand, Var)
        moved, leaves = self._upstream(operand, computes=False)
        view = self._read(operand, side, moved, leaves)
        computed, sources = self._upstream(operand, computes=True)
        # What follows a reduction or a generated product is better done once, in that one's kernel.
        starts = [self.graph.definitions.get(x) for equation in computed.values() for x in equation.inputs]
        has_producer = any(x and (x.primitive.is_reduction or x.outputs[0] in self.generated) for x in starts)
        if len(computed) > len(moved) and not has_producer and not self.target.is_block:
            yield (fused := self._read(operand, side, computed, sources))
            view = view._replace(seconds=cost.streaming(self.machine, fused.operand.nbytes + view.operand.nbytes))
        yield view
        if not all(equation.primitive.keeps_bytes for equation in moved.values()):
            copying = view.seconds or cost.streaming(self.machine, view.operand.nbytes + operand.type.nbytes)
            copying *= _REORDERING
            yield self._read(operand, side, {}, [operand])._replace(seconds=copying)

    def _for_library(self, operand: Value, readings: list[_Reading]) -> _Reading:
        holder = find_view(operand, self.graph.definitions).holder
        return next((reading for reading in readings if reading.stored == (holder,)), readings[-1])

    def _read(self, operand: Var, side: int, inlined: dict[Var, Equation], leaves: list[Var]) -> _Reading:
        axes = list(map(Axis, ("batch", "first", "second"), operand.type.shape))
        value = Expressions(inlined, Slots().load).element(operand, tuple(axis.as_index() for axis in axes))
        return _Reading(describe_operand(value, axes[0], axes[1 + side], axes[2 - side]), tuple(leaves), 0.0)

    def _upstream(self, operand: Var, *, computes: bool) -> tuple[dict[Var, Equation], list[Var]]:
        """The equations that an operand can be read through, and the large arrays that they start from."""
        inlined: dict[Var, Equation] = {}
        leaves: dict[Var, None] = {}
        pending = [(operand, True)]
        while pending:
            var, is_own = pending.pop()
            equation = self.graph.definitions.get(var)
            if equation and var not in self.graph.outputs and len(inlined) < _LONGEST_PROLOGUE:
                is_own &= len(self.graph.users[var]) == 1
                is_computed = computes and equation.primitive.role is Role.ELEMENTWISE and (is_own or _widens(equation))
                if is_computed or _only_moves(equation):
                    inlined[var] = equation
                    pending += [(x, is_own) for x in equation.inputs if isinstance(x, Var) and x not in inlined]
                    continue
            leaves[var] = None
        largest = max((leaf.type.size for leaf in leaves), default=0)
        return inlined, [leaf for leaf in leaves if 4 * leaf.type.size >= largest]

    def _epilogue(self, result: Var) -> tuple[int, float]:
        """The arithmetic that could follow in a product's own kernel, and the seconds that fusing it would save."""
        operations, pending, seen = 0, [result], {result}
        while pending and len(seen) < _LONGEST_PROLOGUE:
            var = pending.pop()
            for equation in map(self.graph.program.equations.__getitem__, self.graph.users[var]):
                primitive = equation.primitive
                if primitive.role is Role.ELEMENTWISE or primitive.keeps_bytes:
                    if equation.outputs[0] not in seen:
                        operations += 0 if primitive.keeps_bytes else cost.operation_cost(primitive.name)
                        seen.add(equation.outputs[0])
                        pending.append(equation.outputs[0])
                elif primitive.is_reduction:  # Its kernel would have done that work as it read.
                    return 0, 0.0
        nbytes = 2 * result.type.nbytes
        return operations, cost.streaming(self.machine, nbytes, operations * result.type.size) if operations else 0.0


def _only_moves(equation: Equation) -> bool:
    return equation.primitive.role is Role.MOVEMENT and not updates_in_place(equation)


def _widens(equation: Equation) -> bool:
    return equation.primitive is convert_p and equation.outputs[0].type.nbytes > equation.inputs[0].type.nbytes
