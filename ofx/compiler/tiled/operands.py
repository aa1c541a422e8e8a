"""Reading the operand of a tiled product where it already lies."""

from collections.abc import Container, Iterator

from ofx.compiler.fusion.expressions import Expressions
from ofx.compiler.graph import Graph
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis, Point
from ofx.core.ir.program import Equation, Value, Var
from ofx.core.ir.scalar import TRUE, Scalar
from ofx.core.tracing import basics
from ofx.core.tracing.primitive import Role
from ofx.kernel.loop_ir import position
from ofx.kernel.rewriting import Rewriter, as_masked_load
from ofx.kernel.tile_ir import VECTOR_BYTES


def history(var: Value, graph: Graph, stops: Container[Value] = ()) -> list[Equation]:
    """The movements and widenings of one array that end in `var`, the last one first."""
    chain = []
    while var not in stops and (equation := graph.definitions.get(var)):
        sources = [x for x in equation.inputs if isinstance(x, Var)]
        if len(sources) != 1 or len(equation.outputs) != 1:
            break
        (var,) = sources
        widens = equation.primitive is basics.convert_p and equation.params["dtype"] == dtypes.float32
        if equation.primitive.role is not Role.MOVEMENT and not (widens and var.type.dtype in dtypes.NARROW_FLOATS):
            break
        chain.append(equation)
    return chain


def readings(var: Value, at: Point, chain: list[Equation], graph: Graph, fewest: int = 0) -> Iterator[Scalar]:
    """`var[at]`, read from ever later arrays of its history, through at least the `fewest` last steps of it."""
    for length in reversed(range(fewest, len(chain) + 1)):
        inlined = {equation.outputs[0]: equation for equation in chain[:length]}
        yield Expressions(inlined, graph.slots.load).element(var, at)


def moves_in_vectors(value: Scalar, axis: Axis) -> bool:
    """Whether each aligned run of 16 bytes along `axis` is one aligned run in memory, or else all zeros."""
    width = VECTOR_BYTES // value.dtype.itemsize
    if axis.extent % width:
        return False
    lane, vector = Axis("lane", width), Axis("vector", axis.extent // width)
    load, wanted = as_masked_load(Rewriter({axis: position((vector, lane))})(value)) or (None, TRUE)
    if not load or lane in wanted.axes or load.offset.stride(lane) != 1:
        return False
    start = load.offset - lane.as_index()
    return start.offset % width == 0 and all(weight % width == 0 for _, weight in start.terms)
