"""Recognising indices that data only shifts, as in `x[start + arange(n)]`, whose elements mostly lie in a row."""

from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis, Dynamic, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Apply, Position


def likely_stride(root: Index | Dynamic, axis: Axis) -> int | None:
    """How far a step along `axis` moves `root`, except where it is clamped or wraps. None if data decides that."""
    strides: dict[Node, int | None] = {axis: 1}
    for node in in_order([root], lambda node: axis not in node.axes):
        if node is not axis:
            strides[node] = _stride(node, [strides[x] for x in node.inputs]) if axis in node.axes else 0
    return strides[root]


def _stride(node: Node, inputs: list[int | None]) -> int | None:
    match node, inputs:
        case Index(), _ if None not in inputs:
            return sum(weight * (stride or 0) for (_, weight), stride in zip(node.terms, inputs))
        case Dynamic() | Position(), [only]:
            return only
        case Apply(operation=operation), _ if dtypes.is_integer(node.dtype):
            return _applied(operation, inputs)
    return None


def _applied(operation: str, operands: list[int | None]) -> int | None:
    match operation, operands:
        case "add" | "sub", [int(left), int(right)]:
            return left + right if operation == "add" else left - right
        case ("convert", [only]) | ("min" | "max" | "rem", [only, 0]) | ("min" | "max", [0, only]):
            return only
        case "select", [_, chosen, otherwise] if chosen == otherwise != 0:
            return chosen
    return None
