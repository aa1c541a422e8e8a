"""Running a whole loop inside one kernel, where that is estimated to be quicker than a launch for each of its steps."""

from collections.abc import Sequence

from ofx.compiler import estimates
from ofx.compiler.blocks.planning import Unsuited, in_blocks, planned
from ofx.compiler.passes.legalize import Legalizer
from ofx.core.ir.program import Literal
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Params, Primitive
from ofx.core.tracing.staging import stage_closed


def plan_loop(trace: Legalizer, primitive: Primitive, operands: Sequence[Array], params: Params) -> list[Array] | str:
    target, machine = trace.target, trace.target.machine
    if machine is None or params.get("length", 2) < 2:
        return ""
    # Constants, such as the zeros that a carry starts from, need not come from memory.
    fillers = [trace.value_of(trace.scalar_behind(x)) for x in operands]
    arguments = [x for x, filler in zip(operands, fillers) if not isinstance(filler, Literal)]

    def loop(*given: Array) -> list[Array]:
        rest = iter(given)
        whole = [
            basics.broadcast_to(filler.as_array(), x.shape) if isinstance(filler, Literal) else next(rest)
            for x, filler in zip(operands, fillers)
        ]
        return primitive.bind(*whole, **params)

    program = stage_closed(loop, [x.type for x in arguments])
    if not program.outputs:
        return ""
    try:
        kernel = in_blocks(program, target, machine)
    except Unsuited as reason:
        return str(reason)
    if kernel.seconds >= estimates.of_steps(machine, planned(program, target).steps):
        return "that is estimated to be quicker than running it in blocks"
    return kernel.emit(arguments, program.output_types)
