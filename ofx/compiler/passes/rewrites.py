"""What the passes that replace patterns of equations share."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ofx.compiler.graph import Graph
from ofx.compiler.passes.simplify import simplify
from ofx.core.ir.program import Equation, Literal, Program, Value, Var, with_programs
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.call import call_p
from ofx.core.tracing.primitive import Params
from ofx.core.tracing.staging import stage_closed
from ofx.lax.primitives.products import dot_general_p

# Names for axes, as in `einsum`.
Labels = Sequence[Hashable]


def with_rewrites(program: Program, rules: Sequence[Callable[[Graph], None]]) -> Program:
    """`program`, which is simplified, after each of `rules` has redefined what it can, in every body too."""
    graph = Graph(program)
    for equation in program.equations:
        if equation.primitive.holds_programs:
            params = with_programs(equation.params, lambda body: with_rewrites(body, rules))
            if (
                equation.outputs
                and (changed := equation._replace(params=params)).subprograms() != equation.subprograms()
            ):
                graph.redefine(equation.outputs[:1], [changed])
    for rule in (*rules, None):
        if (rewritten := graph.rewritten()) is not graph.program:
            graph = Graph(simplify(rewritten))
        if rule:
            rule(graph)
    return graph.program


def replace(
    graph: Graph, results: Sequence[Var], function: Callable[..., Sequence[Array]], operands: Sequence[Value], line: str
) -> None:
    """Defines `results` as `function(*operands)`."""
    body = stage_closed(function, [x.type for x in operands])
    graph.redefine(results, [Equation(call_p, tuple(operands), {"body": body}, tuple(results), line)])


def is_zero(graph: Graph, x: Value) -> bool:
    """Whether `x` is the constant 0, or a broadcast of it. -0.0 is not."""
    if (maker := graph.definitions.get(x)) and maker.primitive is basics.broadcast_in_dim_p:
        x = maker.inputs[0]
    return isinstance(x, Literal) and not any(x.value.tobytes())


class Labelled(NamedTuple):
    """An array with a name for each axis."""

    array: Array
    labels: Labels

    def arranged(self, labels: Labels) -> Array:
        return basics.transpose(self.array, tuple(map(self.labels.index, labels)))


def labels_of(product: Equation, side: int) -> tuple[list[int], list[int], list[int]]:
    """Labels for a product's operand on `side`, which are its axes' numbers, for the other, and for the result."""
    own, other = product.inputs[side].type, product.inputs[1 - side].type
    batch, contracting = product.params["batch"], product.params["contracting"]
    paired = dict(zip(batch[1 - side] + contracting[1 - side], batch[side] + contracting[side]))
    theirs = [paired.get(axis, own.ndim + axis) for axis in range(other.ndim)]
    free = [axis for axis in range(own.ndim) if axis not in paired.values()], [x for x in theirs if x >= own.ndim]
    return list(range(own.ndim)), theirs, [*batch[side], *free[side], *free[1 - side]]


def contract(left: Labelled, right: Labelled, result: Labels, like: Params) -> Array:
    """The product whose axes are `result`, at the precision of the one with the parameters `like`."""
    shared = [label for label in left.labels if label in right.labels]
    batch, summed = [x for x in shared if x in result], [x for x in shared if x not in result]
    pairs = [tuple(tuple(map(x.labels.index, group)) for x in (left, right)) for group in (summed, batch)]
    precision = {"dtype": like["dtype"], "exact": like["exact"]}
    product = dot_general_p.bind(left.array, right.array, contracting=pairs[0], batch=pairs[1], **precision)
    return Labelled(product, batch + [x for x in (*left.labels, *right.labels) if x not in shared]).arranged(result)
