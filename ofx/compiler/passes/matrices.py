"""Finding a product's operand in memory as it already lies, so that transposes and slices cost no copy."""

from collections.abc import Mapping
from typing import NamedTuple

from ofx.compiler.fusion.expressions import Expressions, Slots
from ofx.core.ir.index import Axis, Index
from ofx.core.ir.program import Equation, Value, Var
from ofx.core.ir.scalar import Load
from ofx.core.tracing.primitive import Role


class View(NamedTuple):
    """A stack of matrices inside `holder`, in the terms of `plan.Matrices`."""

    holder: Var
    offset: int
    batch_stride: int
    leading: int
    transposed: bool


def find_view(operand: Value, definitions: Mapping[Value, Equation]) -> View:
    """`operand` as a view of the earliest array that it is mere movement of and BLAS can stride through."""
    assert isinstance(operand, Var)
    axes = [Axis(name, size) for name, size in zip("bij", operand.type.shape)]
    chain: list[Equation] = []
    holder: Value = operand
    while (equation := definitions.get(holder)) and equation.primitive.role is Role.MOVEMENT:
        if len(equation.inputs) != 1 or not isinstance(holder := equation.inputs[0], Var):
            break
        chain.append(equation)
    while True:
        slots = Slots()
        expressions = Expressions({equation.outputs[0]: equation for equation in chain}, slots.load)
        element = expressions.element(operand, tuple(axis.as_index() for axis in axes))
        if isinstance(element, Load) and (view := _strided(slots.variables[0], element.offset, axes)):
            return view
        chain.pop()


def _strided(holder: Var, offset: Index, axes: list[Axis]) -> View | None:
    batch, row, column = (offset.stride(axis) for axis in axes)
    if batch is None or row is None or column is None or batch < 0:
        return None
    if axes[1].extent == 1:  # Any stride will do along an axis that has no second element.
        row = axes[2].extent if column == 1 else 1
    elif axes[2].extent == 1:
        column = 1
    if column == 1 and row >= axes[2].extent:
        return View(holder, offset.offset, batch, row, False)
    if row == 1 and column >= axes[1].extent:
        return View(holder, offset.offset, batch, column, True)
    return None
