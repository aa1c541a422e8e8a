"""Temporal blocking: a loop over a stencil takes several steps for each trip to memory."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ofx import lax
from ofx.compiler import cost, estimates
from ofx.compiler.blocks.overlapped import overlapped
from ofx.compiler.blocks.patches import Patch, additions, choose_patch
from ofx.compiler.blocks.planning import plan_of_legal, renumbered
from ofx.compiler.blocks.stages import Stages
from ofx.compiler.blocks.stencils import NoStencil, find_stencil, is_local
from ofx.compiler.passes.control_flow import lower_scan
from ofx.compiler.passes.legalize import Legalizer, legalize
from ofx.compiler.passes.reductions import UNROLLED_EXTENT
from ofx.compiler.planning import plan
from ofx.compiler.primitives import ready_kernel_p, repeat_p
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Literal, Program
from ofx.core.ir.scalar import Load
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import reduce_sum_p
from ofx.core.tracing.primitive import Params, Primitive, Role, current_trace
from ofx.core.tracing.staging import stage_closed
from ofx.kernel.loop_ir import Kernel, Store
from ofx.lax.primitives.movement import iota
from ofx.lax.primitives.reductions import reduce_prod_p

# A grid with fewer points is quicker in one block. On a CPU, fewer bytes than this for each thread stay in its cache.
_FEWEST_POINTS, _CACHED_BYTES = 2**12, 2**20
# Up to so many launches are written out, if they need their number. A shorter loop would copy its carries.
_WRITTEN_OUT = 18
_REASON = "that is estimated to be about as quick as taking patches of its grid through several steps"
_COMBINERS: dict[Primitive, Any] = {reduce_sum_p: lax.add, reduce_prod_p: lax.mul}


def may_be_a_stencil(params: Params, target: Target) -> bool:
    """A quick look at a scan, which spares most loops the rest."""
    body: Program = params["body"]
    if len(body.outputs) != params["num_carry"] or not body.outputs:
        return False
    if max(type.size for type in body.output_types) < _FEWEST_POINTS or not all(map(is_local, body.equations)):
        return False
    largest = max((var.type.nbytes for equation in body.equations for var in equation.outputs), default=0)
    moves = any(equation.primitive.role is not Role.ELEMENTWISE for equation in body.equations)
    return moves and (target.machine is not None or largest >= target.threads * _CACHED_BYTES)


class BlockedLoop(NamedTuple):
    """A legalized `program` with one `loop`. `time` is that of `choose_patch`."""

    program: Program
    loop: Equation
    stages: Stages
    patch: Patch
    time: float

    def emit(self, trace: Legalizer, arguments: Sequence[Array], *, in_patches: bool) -> list[Array]:
        def apply(equation: Equation, operands: list[Array]) -> Any:
            if equation is self.loop and in_patches:
                return self._launches(trace, operands)
            if equation is self.loop:
                return trace.record(repeat_p, trace.in_memory(operands), equation.params | {"reason": _REASON})
            # What has left this loop may leave one around it too.
            emit = trace.process if equation.primitive.role is Role.ELEMENTWISE else trace.record
            return emit(equation.primitive, operands, equation.params)

        return self.program.run(arguments, apply, Literal.as_array)

    def _launches(self, trace: Legalizer, operands: list[Array]) -> list[Array]:
        """The first launches read the operands where they lie, and leave an even number to alternate in a loop."""
        consts, steps = self.loop.params["num_consts"], self.patch.steps
        rounds, rest = divmod(self.loop.params["count"], steps)
        fixed, carries = operands[:consts], operands[consts:]
        if rest:
            carries = self._launcher(self.patch._replace(steps=rest), 0)(fixed, carries, _number(0))
        is_numbered = self.loop.params["body"].used_inputs[consts]
        early = rounds if is_numbered and rounds < _WRITTEN_OUT else 2 - rounds % 2
        launch = self._launcher(self.patch, rest + early * steps)
        for number in range(-early, 0):
            carries = launch(fixed, carries, _number(number))
        types = [x.type for x in (*fixed, *carries, _number(0))]
        body = stage_closed(lambda *given: launch(given[:consts], given[consts:-1], given[-1]), types)
        counts = {"length": rounds - early, "num_consts": consts, "num_carry": len(carries)}
        operands = [*fixed, *carries, iota(dtypes.int32, rounds - early)]
        return lower_scan(trace, operands, body=body, **counts, reverse=False, reason="") if rounds > early else carries

    def _launcher(self, patch: Patch, first_step: int) -> Callable[..., list[Array]]:
        nest, body = overlapped(self.stages, patch, first_step), self.loop.params["body"]
        slots = sorted({node.slot for node in nest.nodes if isinstance(node, Load | Store)})
        lines = tuple(dict.fromkeys(filter(None, [equation.line for equation in body.equations])))
        params = {"nest": renumbered(nest, slots, False), "types": tuple(x.type for x in self.loop.outputs)}

        def launch(fixed: Sequence[Array], carries: Sequence[Array], number: Array) -> list[Array]:
            given = [*fixed, number, *carries]
            return ready_kernel_p.bind(*[x for at, x in enumerate(given) if at in slots], **params, lines=lines)

        return launch


def _number(value: int) -> Array:
    return constant(value, dtypes.int32)


def block_in_time(program: Program, target: Target) -> BlockedLoop | None:
    """`program` is one scan. None means that it is no stencil, or that no patch of it fits."""
    program = legalize(program, target)
    loops = [equation for equation in program.equations if equation.primitive is repeat_p]
    if len(loops) != 1 or loops[0].params["stacked"] or not loops[0].params["count"]:
        return None
    [loop] = loops
    try:
        stages = Stages(find_stencil(loop.params["body"], len(loop.outputs)), loop.params["num_consts"])
    except NoStencil:
        return None
    choice = any(map(any, stages.reach)) and choose_patch(stages, loop.params["count"], target)
    if not choice:
        return None
    ordered = loop._replace(params=loop.params | {"body": _with_sums_in_order(loop.params["body"])})
    equations = [ordered if equation is loop else equation for equation in program.equations]
    return BlockedLoop(Program(program.inputs, equations, program.outputs), ordered, stages, *choice)


def _with_sums_in_order(body: Program) -> Program:
    """`body` with its sums and products written out as a patch has them, so that choosing patches changes no bits."""

    def is_unordered(equation: Equation) -> bool:
        if equation.primitive not in _COMBINERS or dtypes.kind(equation.outputs[0].type.dtype) != "f":
            return False
        return equation.inputs[0].type.size > UNROLLED_EXTENT * equation.outputs[0].type.size

    def apply(equation: Equation, operands: list[Array]) -> Any:
        if not is_unordered(equation):
            return current_trace().process(equation.primitive, operands, equation.params)
        (x,), axes = operands, equation.params["axes"]
        sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        corners = itertools.product(*[range(size if axis in axes else 1) for axis, size in enumerate(x.shape)])
        terms = [lax.slice(x, corner, list(map(operator.add, corner, sizes))) for corner in corners]
        return lax.reshape(reduce(_COMBINERS[equation.primitive], terms), equation.outputs[0].type.shape)

    if not any(map(is_unordered, body.equations)):
        return body
    return stage_closed(lambda *inputs: body.run(inputs, apply, Literal.as_array), body.input_types)


def plain_time(blocked: BlockedLoop, target: Target) -> float:
    """The time of the loop without patches, in the measure of `choose_patch`."""
    loops = [step for step in plan_of_legal(blocked.program, target).steps if isinstance(step, plan.Repeat)]
    if target.machine:
        return estimates.of_steps(target.machine, loops)
    return sum(loop.count * additions(blocked.stages, *part) for loop in loops for part in _work(loop.body))


def _work(steps: Sequence[plan.Step]) -> Iterator[tuple[float, float, float]]:
    for step in steps:
        if isinstance(step, plan.Copy):
            yield 0, 0, 2 * step.source.nbytes
        for kernel, _ in step.calls if isinstance(step, plan.Launch) else ():
            if isinstance(kernel, Kernel):
                accesses = sum(math.prod(x.extent for x in y.axes) for y in kernel.nodes if isinstance(y, Load | Store))
                yield (
                    kernel.counted_points * cost.arithmetic(kernel.nodes),
                    accesses,
                    estimates.bytes_moved(kernel.nodes),
                )
