"""Reading the operand of a product where it already lies."""

from collections.abc import Container, Iterator

from ofx.compiler.fusion.expressions import Expressions
from ofx.compiler.graph import Graph
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis, Point
from ofx.core.ir.program import Equation, Value, Var
from ofx.core.ir.scalar import TRUE, Scalar
from ofx.core.ir.types import Axes
from ofx.core.tracing import basics
from ofx.core.tracing.primitive import Role
from ofx.kernel.loop_ir import position
from ofx.kernel.rewriting import Rewriter, as_masked_load
from ofx.kernel.tile_ir import VECTOR_BYTES
from ofx.lax.operands import other_axes


def result_axes(product: Equation) -> list[tuple[Value, Axes]]:
    """The three runs of a product's axes, as axes of its operands: shared, the left one's and the right one's."""
    batch, contracting = product.params["batch"], product.params["contracting"]
    free = [(x, other_axes(x.type.ndim, batch[side] + contracting[side])) for side, x in enumerate(product.inputs)]
    return [(product.inputs[0], batch[0]), *free]


def operand_point(product: Equation, side: int, shared: Point, free: Point, contracted: Point) -> Point:
    axes = product.params["batch"][side] + result_axes(product)[1 + side][1] + product.params["contracting"][side]
    return placed(axes, shared + free + contracted)


def placed(axes: Axes, indices: Point) -> Point:
    return tuple(indices[place] for place in basics.inverse(axes))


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
