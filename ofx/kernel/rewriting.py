"""Rebuilding expressions with some of their nodes replaced."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import Axis, Digit, Dynamic, Index, weighted_sum
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import TRUE, Apply, Const, InRange, Load

N = TypeVar("N", bound=Node)


class Rewriter:
    """Replaces each node of `given`, an axis by an index, and passes every other through `then` once it is rebuilt.

    `then` takes the node before and after. Indices and conditions are simplified on the way.
    """

    def __init__(self, given: Mapping[Any, Any] | None = None, then: Callable[[Any, Any], Any] | None = None) -> None:
        self._done: dict[Node, Any] = dict(given or {})
        self._then = then

    def __call__(self, root: N) -> N:
        for node in () if root in self._done else in_order([root], self._done.__contains__):
            if node not in self._done:
                rebuilt = self._rebuild(node)
                self._done[node] = self._then(node, rebuilt) if self._then else rebuilt
        return self._done[root]

    def _rebuild(self, node: Node) -> Node:
        """Atoms come back as indices."""
        done = self._done
        match node:
            case Apply(dtype=dtype, operation=operation):
                operands = [done[operand] for operand in node.operands]
                if operation == "select":
                    return scalar.select(*operands)
                if operation in ("and", "or", "not") and dtype == dtypes.bool_:
                    return scalar.apply(operation, *operands)
                return Apply(dtype, operation, tuple(operands))
            case Load():
                guard = node.guard and done[node.guard]
                return Load(node.dtype, node.slot, done[node.offset], None if guard is TRUE else guard)
            case Const():
                return node
            case Axis():
                return node.as_index()
            case Digit():
                quotient = done[node.number] // node.divisor
                return quotient % node.modulus if node.modulus else quotient
            case Dynamic():
                return Dynamic(done[node.value], node.extent).as_index()
            case Index():
                return weighted_sum([(done[atom], weight) for atom, weight in node.terms]) + node.offset
            case InRange():
                return scalar.in_range(done[node.index], node.size)
        return type(node)(*[self._field(getattr(node, name)) for name in node.fields])

    def _field(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple([self._field(item) for item in value])
        return self._done.get(value, value) if isinstance(value, Node) and not isinstance(value, Axis) else value


def operands_if(node: Node, operation: str) -> tuple[scalar.Scalar, ...]:
    """The operands of `node` if it applies `operation`, or else none."""
    return node.operands if isinstance(node, Apply) and node.operation == operation else ()


def as_chosen_loads(value: scalar.Scalar) -> list[tuple[Load, scalar.Scalar]]:
    """Loads and conditions, if `value` is the one whose condition holds, and else zero, as a concatenation is."""
    found = []
    pending: list[tuple[scalar.Scalar, scalar.Scalar]] = [(value, TRUE)]
    while pending:
        value, condition = pending.pop()
        if isinstance(value, Load):
            found.append((value, condition))
        elif choice := operands_if(value, "select"):
            pending.append((choice[2], scalar.all_of(condition, scalar.apply("not", choice[0]))))
            pending.append((choice[1], scalar.all_of(condition, choice[0])))
        elif not isinstance(value, Const) or value.bits:
            return []
    return found


def as_masked_load(value: scalar.Scalar) -> tuple[Load, scalar.Scalar] | None:
    """A load and a condition, if `value` is that load where the condition holds and zero elsewhere."""
    found = as_chosen_loads(value)
    return found[0] if len(found) == 1 else None


def only_where(condition: scalar.Scalar, value: N, is_safe: Callable[[Node], bool] = lambda _: False) -> N:
    """`value`, whose loads touch no memory unless `condition` holds. Those below a node that `is_safe` are left."""

    def guard(_: Node, node: Node) -> Node:
        if not isinstance(node, Load) or node.axes.isdisjoint(condition.axes):
            return node
        return Load(node.dtype, node.slot, node.offset, scalar.all_of(condition, node.guard or TRUE))

    if condition is TRUE:
        return value
    return Rewriter({node: node for node in in_order([value], is_safe) if is_safe(node)}, guard)(value)
