"""Running sums along rows, a vector at a time. A unit of work is a row.

Float32 is summed in float64. A long row then does not drift, and the order within a vector hardly ever shows.
"""

from ofx.backends.cpu.codegen.builder import Function, Value
from ofx.backends.cpu.codegen.gemm import pinned
from ofx.backends.cpu.codegen.helpers import Rendered, first_lanes, whole_lanes
from ofx.backends.cpu.codegen.operations import element_of
from ofx.compiler.planning.plan import Routine

_VECTOR_COST = 12


def render_running_sums(step: Routine) -> Rendered:
    (rows, length), element = step.operands[0].type.shape, element_of(step.operands[0].type.dtype)
    code, reverse = Function(frame="ptr", begin="i64", end="i64"), step.params["reverse"]
    wide = "double" if element == "float" else element
    (frame, begin, end), lanes = code.parameters, whole_lanes(wide)
    # If LLVM saw the zeros, it would shift with an instruction that waits on its destination on AMD's processors.
    (whole, rest), zeros = divmod(length, lanes), pinned(code.constant(0, wide, lanes))
    source, result = (code.load(frame.advanced(slot, "ptr"), "ptr") for slot in range(2))

    def add(before: Value, start: Value, mask: Value | None = None) -> Value:
        """Stores the sums of the vector at `start`, and gives the last of them in every lane."""
        sums = code.load(source.advanced(start, element), element, lanes, mask, hoist=False).cast("fpext", wide)
        for level in range(lanes.bit_length() - 1):
            earlier = [lane + (1 if reverse else -1) * 2**level for lane in range(lanes)]
            sums += sums.shuffled([lane if 0 <= lane < lanes else lanes for lane in earlier], zeros)
        code.store(result.advanced(start, element), (before + sums).cast("fptrunc", element), mask)
        return before + sums.shuffled([0 if reverse else lanes - 1] * lanes)

    with code.loop(begin, end) as units:
        first, ragged = units.counter * length, first_lanes(code.constant(rest, "i64"), lanes)
        start = add(zeros, first + whole * lanes, ragged) if rest and reverse else zeros
        with code.loop(0, whole, [start]) as along:
            place = whole - 1 - along.counter if reverse else along.counter
            along.updated = [add(along.carries[0], first + place * lanes)]
        if rest and not reverse:
            add(along.updated[0], first + whole * lanes, ragged)
    return Rendered(code, rows, rows * (whole + 1) * _VECTOR_COST)
