"""The elementwise work and movement that an algorithm's kernel does as it reads its operands."""

import math
from collections.abc import Sequence
from typing import Any

from ofx.compiler.cost import elementwise_cost, is_spread_widely
from ofx.compiler.fusion.expressions import Expressions, Slots
from ofx.compiler.passes.simplify import Simplifier
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import Axis, Index, unflatten
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.program import Equation, Var
from ofx.core.ir.scalar import Load, Scalar
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Role
from ofx.kernel.loop_ir import Nest, extents, position
from ofx.lax.primitives.indexing import gather_p

# The most operations that are computed as the elements are read.
_MOST_INLINED = 48


class Formula(Nest):
    """Some `values` at each point of `over`."""

    over: tuple[Axis, ...]
    values: tuple[Scalar, ...]

    def find_inputs(self) -> tuple[Node, ...]:
        return self.values

    @property
    def counted_points(self) -> int:
        return math.prod(extents(self.over))


def elements_of(
    trace: Simplifier, rows: Sequence[Array], over: tuple[Axis, ...], offset: Index | None = None
) -> tuple[Formula, list[Array]]:
    """The elements at `offset`, or else in order, widened, as expressions of arrays in memory."""
    at = unflatten(offset or position(over), rows[0].shape)
    inlined, arrays = _producers(trace, rows)

    def written(slots: Slots) -> tuple[Scalar, ...]:
        values = [Expressions(inlined, slots.load).element(trace.value_of(x), at) for x in rows]
        return tuple(scalar.convert(value, dtypes.accumulator(value.dtype)) for value in values)

    # Folding may leave an array unread.
    slots = Slots()
    used = {node.slot for node in in_order(written(slots)) if isinstance(node, Load)}
    variables = [var for slot, var in enumerate(slots.variables) if slot in used]
    return Formula(over, written(Slots(variables))), [arrays[var] for var in variables]


def _producers(trace: Simplifier, rows: Sequence[Array]) -> tuple[dict[Any, Equation], dict[Any, Array]]:
    """The equations to compute as `rows` are read, and the array of each variable that those mention.

    It goes as far back as it can without reading more than storing `rows` and reading them again would move.
    """
    arrays: dict[Any, Array] = {trace.value_of(x): x for x in rows}
    inlined: dict[Any, Equation] = {}
    best, budget = {}, 2 * sum(x.type.nbytes for x in rows)

    def recipe(x: Array) -> Equation | None:
        if (equation := trace.producer(x)) is None or equation.primitive.is_opaque:
            return None
        if equation.primitive is gather_p and is_spread_widely(x.size, rows[0].size):
            return None
        if equation.primitive.role is Role.ELEMENTWISE:  # A smaller array would be computed many times over.
            is_index = dtypes.kind(x.dtype) in "ib" and elementwise_cost(equation) <= 1
            return equation if 2 * x.size > rows[0].size or is_index else None
        return equation if equation.primitive.role is Role.MOVEMENT or not equation.inputs else None

    while frontier := {var: found for var, x in arrays.items() if var not in inlined and (found := recipe(x))}:
        inlined |= frontier
        for equation in frontier.values():
            arrays.update(zip(equation.inputs, trace.operands_of(equation)))
        if len(inlined) > _MOST_INLINED:
            break
        leaves = [var.type for var in arrays if isinstance(var, Var) and var not in inlined]
        if sum(min(x.size, rows[0].size) * x.dtype.itemsize for x in leaves) <= budget:
            best = dict(inlined)
    return best, arrays
