"""What the rules share."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from ofx.compiler.graph import Graph
from ofx.core.ir.program import Equation, Literal, Value, Var
from ofx.core.ir.types import Axes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.call import call_p
from ofx.core.tracing.primitive import Params
from ofx.core.tracing.staging import stage_closed
from ofx.lax.primitives.products import dot_general_p

# A smaller product is over before its launch is.
_FEWEST_MULTIPLICATIONS = 2**18

# Names for axes, as in `einsum`.
Labels = Sequence[Hashable]


def extent(x: Value, axes: Axes) -> int:
    return math.prod(x.type.shape[axis] for axis in axes)


def is_large_product(equation: Equation) -> bool:
    if equation.primitive is not dot_general_p:
        return False
    depth = extent(equation.inputs[0], equation.params["contracting"][0])
    return equation.outputs[0].type.size * depth >= _FEWEST_MULTIPLICATIONS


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


def sums(graph: Graph) -> Iterator[tuple[Equation, list[Value]]]:
    """The last addition of each sum, with its terms. Nothing else uses its partial sums."""

    def is_partial(x: Value) -> bool:
        maker, user = graph.definitions.get(x), graph.only_user(x)
        if not (maker and user and maker.primitive is user.primitive is basics.add_p):
            return False
        return user.inputs[0] is not user.inputs[1] and x.type.shape == user.outputs[0].type.shape

    for equation in graph.program.equations:
        if equation.primitive is basics.add_p and not is_partial(equation.outputs[0]):
            terms, pending = [], [*reversed(equation.inputs)]
            while pending:
                if is_partial(x := pending.pop()):
                    pending += reversed(graph.definitions[x].inputs)
                else:
                    terms.append(x)
            if len(set(terms)) == len(terms):
                yield equation, terms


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
