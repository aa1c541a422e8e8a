"""A product of a matrix with its own transpose (a Gram matrix), of which one triangle is computed and then mirrored."""

from ofx.compiler.fusion.expressions import Expressions, Slots
from ofx.compiler.fusion.readings import upstream
from ofx.compiler.graph import Graph
from ofx.compiler.primitives import keep_p
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis
from ofx.core.ir.program import Equation, Var
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.staging import stage_closed
from ofx.lax.primitives.elementwise import le_p
from ofx.lax.primitives.movement import broadcasted_iota

# A shorter side has too few tiles to leave any out, and a block would take too long to find its own on a longer one.
_SIDES = range(256, 2**15)


def is_symmetric(product: Equation, graph: Graph) -> bool:
    (left, right), (batch, m, n) = product.inputs, product.outputs[0].type.shape
    if m != n or n not in _SIDES or "codings" in product.params:
        return False
    assert isinstance(left, Var)
    assert isinstance(right, Var)
    moves = upstream(graph, left, computes=False)[0] | upstream(graph, right, computes=False)[0]
    element = Expressions(moves, Slots().load).element
    stack, line, term = (
        Axis(*each).as_index() for each in (("batch", batch), ("line", n), ("term", left.type.shape[2]))
    )
    return element(left, (stack, line, term)) is element(right, (stack, term, line))


def mirroring(lower: Var, result: Var, line: str) -> list[Equation]:
    """The equations that make `result` of the diagonal of `lower` and what lies below it."""

    def mirrored(x: Array) -> list[Array]:
        row, column = (broadcasted_iota(dtypes.int32, x.shape, axis) for axis in (1, 2))
        # Stored, it passes through tiles. A reduction that took it in would read across the lines.
        return [keep_p.bind(basics.select(le_p.bind(column, row), x, basics.transpose(x, (0, 2, 1))))]

    program = stage_closed(mirrored, [lower.type])
    *steps, last = (
        x._replace(inputs=tuple(lower if y is program.inputs[0] else y for y in x.inputs), line=line)
        for x in program.equations
    )
    return [*steps, last._replace(outputs=(result,))]
