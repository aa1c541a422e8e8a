"""Work on rows of which a label picks one element, as `where(labels[:, None] == arange(n), x, 0)` does."""

from collections.abc import Sequence

from ofx.core.ir import scalar
from ofx.core.ir.index import Axis
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Apply, Const, Position, Scalar
from ofx.kernel.loop_ir import Kernel
from ofx.kernel.rewriting import Rewriter, operands_if

_COSTLY = scalar.MATH | {"div", "rem", "quick_exp"}


def sum_as_pick(terms: Scalar, columns: Sequence[Axis]) -> Scalar | None:
    """The sum of `terms` along `columns` without a pass over them, if all but the one that a label picks are zero."""
    if len(columns) != 1:
        return None
    (column,) = columns
    if negated := operands_if(terms, "neg"):
        picked = sum_as_pick(negated[0], columns)
        return picked and scalar.apply("sub", scalar.zero(terms.dtype), picked)
    condition, value, other = operands_if(terms, "select") or (terms, scalar.TRUE, scalar.FALSE)
    sides = operands_if(condition, "eq")
    labels = [x for x, y in zip(sides, sides[::-1]) if isinstance(y, Position) and y.index is column.as_index()]
    if not labels or column in labels[0].axes or not isinstance(other, Const) or other.bits:
        return None
    # The row's reductions have a column of the same name, which stays as it is.
    settled = {x: x for x in in_order([value], lambda x: column not in x.axes) if _is_per_row(x, column)}
    picked = Rewriter({**settled, column: scalar.to_index(labels[0], column.extent)})(value)
    return scalar.apply("add", scalar.select(scalar.is_index(labels[0], column.extent), picked, other), other)


def _is_per_row(node: Node, column: Axis) -> bool:
    return isinstance(node, Scalar) and column not in node.axes


def with_choices_last(kernel: Kernel) -> Kernel:
    """`kernel`, with costly operations on a choice between two values of the row done once a row, on each of them."""

    def choice_in(node: Node) -> Scalar | None:
        if not isinstance(node, Apply) or node.operation not in _COSTLY:
            return None
        varying = [x for x in node.operands if not x.axes.isdisjoint(kernel.columns)]
        cases = operands_if(varying[0], "select")[1:] if len(varying) == 1 else ()
        return varying[0] if cases and all(x.axes.isdisjoint(kernel.columns) for x in cases) else None

    def distribute(_: Node, node: Node) -> Node:
        if not isinstance(node, Apply) or not (choice := choice_in(node)):
            return node
        condition, *cases = operands_if(choice, "select")
        results = [scalar.apply(node.operation, *[case if x is choice else x for x in node.operands]) for case in cases]
        return scalar.select(condition, *results)

    if not any(map(choice_in, kernel.nodes)):
        return kernel
    return Rewriter(then=distribute)(kernel)
