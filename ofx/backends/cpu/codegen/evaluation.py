"""Scalar expressions as LLVM values, for a vector of points."""

from collections.abc import Sequence

from ofx.backends.cpu.codegen import operations
from ofx.backends.cpu.codegen.access import Access
from ofx.backends.cpu.codegen.builder import Function, Value
from ofx.backends.cpu.codegen.lanes import Lanes
from ofx.core.ir.index import Digit, Dynamic, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Apply, Const, InRange, Load, Position
from ofx.kernel.loop_ir import LoopResult


class Evaluator:
    """`values` starts with those of the axes. A value holds for as long as the loop that it was computed in is open."""

    def __init__(
        self, code: Function, lanes: Lanes, values: dict[Node, Value], streamed: frozenset[int] = frozenset()
    ) -> None:
        self.code, self.lanes, self.values = code, lanes, values
        self.access = Access(code, lanes, values, streamed)

    def is_known(self, node: Node) -> bool:
        return node in self.values and self.values[node].scope.is_open

    def value(self, node: Node) -> Value:
        self.evaluate([node])
        return self.values[node]

    def evaluate(self, roots: Sequence[Node]) -> None:
        for node in in_order(roots, lambda node: self.is_known(node) or isinstance(node, LoopResult)):
            if not isinstance(node, Index) and not self.is_known(node):
                self.values[node] = self.compute(node)

    def compute(self, node: Node) -> Value:
        match node:
            case Apply():
                operands = [self.values[operand] for operand in node.operands]
                return operations.apply(node.operation, node.operands[-1].dtype, node.dtype, *operands)
            case Const():
                return operations.constant(self.code, node)
            case Load():
                return self.access.load(node)
            case Position():
                return self.access.each(node.index).resized(operations.element_of(node.dtype), signed=True)
            case InRange() if self.lanes.stride(node) != 0 and (holds := self.lanes.fixed(node)):
                return self.code.vector(list(map(int, holds)), "i1")
            case InRange():
                return self.access.each(node.index).below(min(node.size, node.index.high + 1))
            case Digit():
                return self.access.digit(node)
            case Dynamic():
                value = self.values[node.value]
                return value.resized("i64" if self.lanes.stride(node) == 0 else self.access.index_element)
        raise ValueError(f"The kernel uses {type(node).__name__} {node!r} where it has no value.")
