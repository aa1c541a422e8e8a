"""Running a whole loop inside one kernel, or several of its steps, where that is estimated to be quicker."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from ofx.compiler import estimates
from ofx.compiler.blocks.planning import InBlocks, Unsuited, in_blocks, planned
from ofx.compiler.blocks.temporal import block_in_time, may_be_a_stencil, plain_time
from ofx.compiler.fusion.outlines import outline_of_program
from ofx.compiler.passes.legalize import Legalizer
from ofx.compiler.planning.plan import Copy, Launch
from ofx.compiler.target import Target
from ofx.core.debug.source import open_scopes
from ofx.core.ir.program import Literal, Program
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Params, Primitive
from ofx.core.tracing.staging import stage_closed
from ofx.lax.control.scan import scan_p

# Patches take longer to compile, so they must be estimated to be this many times as quick.
_GAIN_OF_PATCHES = 1.3
# A thread that runs a loop by itself loads ahead, where a block waits for memory in every step.
_GAIN_OVER_THREADS = 1.25


# A kernel, or what emits a blocked stencil, or the reason for neither.
Choice = InBlocks | Callable[[Legalizer, Sequence[Array]], list[Array]] | str


def plan_loop(
    choices: dict[Hashable, Choice], trace: Legalizer, primitive: Primitive, operands: Sequence[Array], params: Params
) -> list[Array] | str:
    """`choices` are those for the program's earlier loops, of which each layer may have one."""
    target, machine = trace.target, trace.target.machine
    may_shift = primitive is scan_p and may_be_a_stencil(params, target)
    if not (machine or may_shift) or params.get("length", 2) < 2:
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
    if (key := (outline_of_program(program), open_scopes.get())) not in choices:
        choices[key] = _choose(program, target, may_shift)
    match choice := choices[key]:
        case str():
            return choice
        case InBlocks():
            return choice.emit(arguments, program.output_types)
    return choice(trace, arguments)


def _choose(program: Program, target: Target, may_shift: bool) -> Choice:
    machine, kernel, reason = target.machine, None, ""
    try:
        kernel = in_blocks(program, target, machine) if machine else None
    except Unsuited as unsuited:
        reason = str(unsuited)
    blocked = block_in_time(program, target) if may_shift else None
    if blocked:
        patched, plain = blocked.time * _GAIN_OF_PATCHES, plain_time(blocked, target)
        if not kernel or min(patched, plain) < kernel.seconds:
            return partial(blocked.emit, in_patches=patched < plain)
    if not (kernel and machine):
        return reason
    if not blocked:
        steps = planned(program, target).steps
        is_in_threads = all(isinstance(step, Launch | Copy) for step in steps)
        if kernel.seconds * (_GAIN_OVER_THREADS if is_in_threads else 1) >= estimates.of_steps(machine, steps):
            return "that is estimated to be quicker than running it in blocks"
    return kernel
