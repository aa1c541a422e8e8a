"""Finding the arrays that are zero in all but one place along an axis, such as `one_hot(labels)` and `diag(v)`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ofx.compiler.fusion.expressions import Expressions, Slots
from ofx.compiler.graph import Graph
from ofx.compiler.spellings.rules import is_zero
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis
from ofx.core.ir.program import Equation, Literal, Value
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import broadcast_in_dim_p, convert_p, select_p, transpose_p
from ofx.core.tracing.primitive import Role
from ofx.lax.operands import replaced
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement
from ofx.lax.primitives.indexing import clamped, gather_p
from ofx.lax.primitives.movement import iota_p, pad_p, reshape_p

_MOST_DEPTH = 8
_COUNTING = iota_p, basics.add_p, lax.sub_p, broadcast_in_dim_p, reshape_p, transpose_p


class Places(NamedTuple):
    """`function(*operands)` gives the place in each line, along an axis of one. Any will do for a line of zeros.

    In a diagonal matrix, the place is the line's own position along the axis `diagonal`.
    """

    operands: Sequence[Value]
    function: Callable[..., Array]
    diagonal: int | None = None

    def then(self, change: Callable[..., Array], *others: Value) -> "Places":
        count = len(self.operands)
        return Places((*self.operands, *others), lambda *given: change(self.function(*given[:count]), *given[count:]))


def hot_places(graph: Graph, x: Value, axis: int, depth: int = _MOST_DEPTH) -> Places | None:
    """Where the lines of `x` along `axis` are not zero, if each has at most one such place."""
    if not depth or not (maker := graph.definitions.get(x)) or x.type.shape[axis] < 2:
        return None
    primitive, inputs, params, _, _ = maker
    shape = replaced(x.type.shape, axis, 1)
    if primitive is lax.eq_p:
        return _where_equal(graph, maker, axis)
    if primitive is reshape_p and (other := _other_axis_of_diagonal(graph, maker, axis)) is not None:
        return Places((), lambda: movement.broadcasted_iota(dtypes.int32, shape, other), other)
    passes = _keeps_zeros(graph, maker)
    earlier = axis if passes else _axis_before(maker, axis)
    if earlier is None or not (places := hot_places(graph, inputs[0], earlier, depth - 1)):
        return None
    params = params | {"shape": shape} if "shape" in params else params
    if passes:
        return places
    moved = places.then(lambda *given: primitive.bind(*given, **params), *inputs[1:])
    return moved if places.diagonal is None else moved._replace(diagonal=axis_after(maker, places.diagonal))


def _keeps_zeros(graph: Graph, equation: Equation) -> bool:
    """Whether its result is zero wherever its first operand is."""
    primitive, others = equation.primitive, equation.inputs[1:]
    if primitive is lax.mul_p:
        return isinstance(others[0], Literal) and bool(np.isfinite(others[0].value))
    if primitive is select_p:
        return bool(equation.inputs[0].type.ndim) and is_zero(graph, others[1])
    return primitive in (convert_p, lax.neg_p)


def _axis_before(maker: Equation, axis: int) -> int | None:
    """The axis of a movement's operand whose lines become those along `axis`, whole."""
    primitive, params, shape = maker.primitive, maker.params, maker.outputs[0].type.shape
    source = maker.inputs[0].type.shape if maker.inputs else ()
    if primitive is transpose_p:
        return params["permutation"][axis]
    if primitive is broadcast_in_dim_p and axis in params["axes"]:
        return at if source[at := params["axes"].index(axis)] == shape[axis] else None
    if primitive is reshape_p:
        alike = (at for at, size in enumerate(source) if size == shape[axis])
        return next((at for at in alike if math.prod(source[:at]) == math.prod(shape[:axis])), None)
    if primitive is gather_p and axis >= (rank := maker.inputs[1].type.ndim):
        return [at for at in range(params["batch"], len(source)) if at not in params["axes"]][axis - rank]
    return None


def axis_after(user: Equation, axis: int) -> int | None:
    """The axis of a movement's result that has the lines along `axis` of its operand, whole."""
    shape = user.outputs[0].type.shape if user.primitive.role is Role.MOVEMENT else ()
    return next((at for at in range(len(shape)) if _axis_before(user, at) == axis), None)


def _where_equal(graph: Graph, test: Equation, axis: int) -> Places | None:
    slopes = [_slope(graph, x, axis) for x in test.inputs]
    if test.inputs[0].type.dtype not in (dtypes.int32, dtypes.int64) or slopes[0] is None or slopes[1] is None:
        return None
    if abs(slope := slopes[0] - slopes[1]) != 1:
        return None

    def place(*sides: Array) -> Array:
        left, right = (movement.index_in_dim(x, 0, axis) if x.ndim else x for x in sides)
        gap = lax.sub(right, left) if slope > 0 else lax.sub(left, right)
        return basics.convert(clamped(gap, test.outputs[0].type.shape[axis]), dtypes.int32)

    fits = test.outputs[0].type.shape[axis] < 2**31
    return Places(test.inputs, place, _diagonal(graph, test, axis)) if fits else None


def _diagonal(graph: Graph, test: Equation, axis: int) -> int | None:
    """Another axis, if the sides of `test` are the same wherever the positions along the two are."""
    shape, pending, inlined = test.outputs[0].type.shape, list(test.inputs), dict[Value, Equation]()
    while pending and len(inlined) < _MOST_DEPTH:
        if (maker := graph.definitions.get(pending.pop())) and maker.primitive in _COUNTING:
            inlined[maker.outputs[0]] = maker
            pending += maker.inputs
    expressions = Expressions(inlined, Slots().load)
    for other in (at for at, size in enumerate(shape) if at != axis and size == shape[axis]):
        point = tuple(Axis(str(axis if at == other else at), size).as_index() for at, size in enumerate(shape))
        left, right = (expressions.element(x, point if x.type.ndim else ()) for x in test.inputs)
        if left is right:
            return other
    return None


def _slope(graph: Graph, x: Value, axis: int, depth: int = _MOST_DEPTH) -> int | None:
    """How much the integers `x` grow with each step along `axis`, if that is always the same."""
    if not x.type.ndim or x.type.shape[axis] == 1:
        return 0
    if not depth or not (maker := graph.definitions.get(x)):
        return None
    primitive, inputs, params, _, _ = maker
    if primitive is iota_p:
        return 0 if params["axis"] != axis else 1 if x.type.dtype in (dtypes.int32, dtypes.int64) else None
    if primitive.role is Role.ELEMENTWISE and len(inputs) <= 2:
        slopes = [_slope(graph, y, axis, depth - 1) for y in inputs]
        if primitive in (basics.add_p, lax.sub_p) and slopes[0] is not None and slopes[1] is not None:
            return slopes[0] + slopes[1] if primitive is basics.add_p else slopes[0] - slopes[1]
        return 0 if set(slopes) == {0} else None
    if (earlier := _axis_before(maker, axis)) is not None:
        return _slope(graph, inputs[0], earlier, depth - 1)
    return 0 if primitive is broadcast_in_dim_p else None


def _other_axis_of_diagonal(graph: Graph, maker: Equation, axis: int) -> int | None:
    """The gradient of `diagonal` spreads its cotangent out among zeros, and reshapes that into squares."""
    padding, shape = graph.definitions.get(maker.inputs[0]), maker.params["shape"]
    if not padding or padding.primitive is not pad_p or not is_zero(graph, padding.inputs[1]) or len(shape) < 2:
        return None
    *outer, rows, columns = shape
    is_square = rows == columns and padding.inputs[0].type.shape == (*outer, rows)
    is_spread = is_square and padding.params["config"] == (*[(0, 0, 0)] * len(outer), (0, 0, rows))
    return 2 * len(outer) + 1 - axis if is_spread and axis >= len(outer) else None
