"""Turning expressions and nests back into equations."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ofx.compiler.fusion.expressions import Slots
from ofx.compiler.primitives import ready_kernel_p
from ofx.core.ir.index import Axis, Index, Point, flatten, unflatten
from ofx.core.ir.interning import Node
from ofx.core.ir.program import Equation, Var
from ofx.core.ir.scalar import TRUE, Load, Operand, Scalar
from ofx.core.ir.types import ArrayType, Shape
from ofx.core.tracing.array import Array
from ofx.core.tracing.call import call_p
from ofx.core.tracing.primitive import Primitive
from ofx.core.tracing.staging import stage_closed
from ofx.kernel.loop_ir import Nest, Store, extents, spread
from ofx.kernel.rewriting import N, Rewriter


class Tabulate(Primitive):
    """The array whose elements, in row-major order, are `value` along `element`. Its slots are the operands."""

    def infer(self, *operands: ArrayType, value: Scalar, element: Axis, shape: Shape) -> ArrayType:
        return ArrayType(shape, value.dtype)

    def lower(self, at: Point, *operands: Operand, value: Scalar, element: Axis, shape: Shape) -> Scalar:
        def read(_: Node, node: Node) -> Node:
            if not isinstance(node, Load):
                return node
            x = operands[node.slot]
            return x.read(unflatten(node.offset, x.type.shape), when=node.guard or TRUE)

        return Rewriter({element: flatten(at, shape)}, read)(value)


tabulate_p = Tabulate("tabulate")


class Emitter:
    """Collects new equations. The expressions that it is given number their variables by `slots`."""

    def __init__(self, slots: Slots, line: str) -> None:
        self.slots, self.line = slots, line
        self.equations: list[Equation] = []

    def launch(self, nest: Nest, line: str) -> None:
        written = [self.slots.variables[node.slot] for node in nest.nodes if isinstance(node, Store)]
        read = [self.slots.variables[node.slot] for node in nest.nodes if isinstance(node, Load)]
        operands, results = tuple(dict.fromkeys(read)), tuple(dict.fromkeys(written))
        params = {"nest": self._renumbered(nest, Slots([*operands, *results])), "types": tuple(y.type for y in results)}
        self.equations.append(
            Equation(ready_kernel_p, operands, params | {"lines": tuple(filter(None, [line]))}, results, line)
        )

    def table(self, value: Scalar, axes: Sequence[Axis]) -> Var:
        """A new array of `value` along `axes`."""
        return self.tabulate(value, extents(axes), lambda element: spread(element, axes))

    def tabulate(self, value: Scalar, shape: Shape, indices: Callable[[Index], Mapping[Axis, Index]]) -> Var:
        """A new array of `value`, with the `indices` of each element for its axes."""
        element, own = Axis("element", math.prod(shape)), Slots()
        value = self._renumbered(Rewriter(indices(element.as_index()))(value), own)
        result, params = Var(ArrayType(shape, value.dtype)), {"value": value, "element": element, "shape": shape}
        self.equations.append(Equation(tabulate_p, tuple(own.variables), params, (result,), self.line))
        return result

    def call(self, function: Callable[[Array], Array], operand: Var, result: Var | None = None) -> Var:
        body = stage_closed(lambda x: [function(x)], [operand.type])
        result = result or Var(body.output_types[0])
        self.equations.append(Equation(call_p, (operand,), {"body": body}, (result,), self.line))
        return result

    def _renumbered(self, root: N, own: Slots) -> N:
        def renumber(_: Node, node: Any) -> Node:
            if isinstance(node, Load):
                return Load(node.dtype, own[self.slots.variables[node.slot]], node.offset, node.guard)
            if isinstance(node, Store):
                return Store(own[self.slots.variables[node.slot]], node.offset, node.value, node.guard, None)
            return node

        return Rewriter(then=renumber)(root)
