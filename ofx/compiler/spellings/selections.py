"""Products with a matrix that only selects and scales rows, as `one_hot(tokens) @ table` and `diag(v) @ m` do.

They become a gather, or a scatter if the rows are summed into groups. Since zero times infinity is NaN, a number that
is not finite still spoils its column wherever it is not the one that is selected.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ofx import lax
from ofx.compiler.graph import Graph
from ofx.compiler.passes.movement import reshape
from ofx.compiler.passes.scatters import combined_in_order
from ofx.compiler.spellings.one_hot import Places, axis_after, hot_places
from ofx.compiler.spellings.rules import Labelled, extent, is_large_product, labels_of, replace
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Value
from ofx.core.ir.types import ArrayType
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.operands import other_axes
from ofx.lax.primitives.indexing import gather_p, scatter_p, take_along
from ofx.lax.primitives.products import dot_general_p

# As `_ridge`, without matrix cores.
_PLAIN_RIDGE = 32

# Of indices and scales `[batch, count]`, the other operand as `[batch, depth, columns]`, and the number of places.
_Sparse = Callable[[Array, Array, Array, int], Array]


def look_up_rows(graph: Graph, target: Target) -> None:
    for product in filter(is_large_product, graph.program.equations):
        for side, axis, function in _chances(product, target):
            if places := hot_places(graph, product.inputs[side], axis):
                operands = product.inputs[side], product.inputs[1 - side], *places.operands
                if function is _gathered and (at := _diagonal_in_result(product, side, places)) is not None:
                    function = partial(_scaled, is_summed=_is_summed(graph, product.outputs[0], at))
                sparse = partial(_product, product, side, axis, places, function)
                replace(graph, product.outputs, sparse, operands, product.line)
                break


def _diagonal_in_result(product: Equation, side: int, places: Places) -> int | None:
    """The result's axis along the diagonal, if the operand on `side` is a stack of diagonal matrices."""
    batch = product.params["batch"][side]
    is_square = places.diagonal is not None and places.diagonal not in batch
    is_stack = is_square and product.inputs[side].type.ndim == len(batch) + 2
    return labels_of(product, side)[2].index(places.diagonal) if is_stack else None  # type: ignore[arg-type]


def _is_summed(graph: Graph, x: Value, axis: int) -> bool:
    """Whether nothing is done with `x` but to sum along `axis`, by itself or in a product."""
    if not (user := graph.only_user(x)) or user.inputs.count(x) > 1:
        return False
    if user.primitive is dot_general_p:
        return axis in user.params["contracting"][user.inputs.index(x)]
    if user.primitive is basics.reduce_sum_p:
        return axis in user.params["axes"]
    return (later := axis_after(user, axis)) is not None and _is_summed(graph, user.outputs[0], later)


def _ridge(product: Equation, target: Target) -> int:
    """The multiplications that take as long as moving a float32 to memory and back."""
    dtype, machine = product.inputs[0].type.dtype, target.machine
    if not (machine and target.generates_products_of(dtype)):
        return _PLAIN_RIDGE
    rate = machine.library_rate(dtype, product.params["exact"]) * machine.processors * machine.clock
    return int(8 * rate / machine.bandwidth)


def _chances(product: Equation, target: Target) -> list[tuple[int, int, _Sparse]]:
    """The sides and axes along which a single place that is not zero would save more than it costs."""
    ridge = _ridge(product, target)
    gathers, scatters = list[tuple[int, int, _Sparse]](), list[tuple[int, int, _Sparse]]()
    for side, x in enumerate(product.inputs):
        summed = product.params["contracting"][side]
        free = other_axes(x.type.ndim, summed + product.params["batch"][side])
        rows, depth = extent(x, free), extent(x, summed)
        if len(summed) == 1 and min(rows, depth) >= 2 * ridge:
            gathers.append((side, summed[0], _gathered))
        # On a card, a scatter that repeats bit for bit passes over its updates this many times.
        passes = 2 + depth.bit_length() if target.machine else 2
        if len(free) == 1 and rows >= passes * ridge and depth >= 2 * ridge:
            scatters.append((side, free[0], partial(_scattered, in_order=target.machine is not None)))
    return [*gathers, *scatters]


def _product(
    product: Equation, side: int, axis: int, places: Places, function: _Sparse, x: Array, other: Array, *given: Array
) -> list[Array]:
    own, theirs, result = labels_of(product, side)
    batch, summed = product.params["batch"][side], product.params["contracting"][side]
    rows, columns = other_axes(x.ndim, batch + summed), [label for label in theirs if label not in own]
    sizes = dict(zip([*own, *theirs], (*x.shape, *other.shape)))
    wide = dtypes.accumulator(product.params["dtype"])

    def merged(y: Labelled, *groups: Sequence[int]) -> Array:
        arranged = y.arranged([label for group in groups for label in group])
        return reshape(arranged, [math.prod(y.array.shape[y.labels.index(at)] for at in group) for group in groups])

    index = places.function(*given)
    index, scale = (merged(Labelled(y, own), batch, rows + summed) for y in (index, take_along(x, index, axis)))
    table = merged(Labelled(other, theirs), batch, summed, columns)
    y = function(index, basics.convert(scale, wide), table, x.shape[axis])
    labels = [*batch, *rows, *columns]
    y = reshape(basics.convert(y, product.params["dtype"]), [sizes[label] for label in labels])
    return [Labelled(y, labels).arranged(result)]


def _gathered(index: Array, scale: Array, table: Array, size: int) -> Array:
    return _spoiled(scale, gather_p.bind(table, index, axes=(1,), batch=1), table)


def _scaled(index: Array, scale: Array, table: Array, size: int, *, is_summed: bool) -> Array:
    """Every row is selected once. If the rows are then summed, one NaN spoils a column as well as many."""
    return _spoiled(scale, table, None if is_summed else table)


def _spoiled(scale: Array, picked: Array, table: Array | None) -> Array:
    """The scaled rows, with NaN where another row of `table` is not finite, or without one, where they are not."""
    picked = basics.convert(picked, scale.dtype)
    result = lax.add(lax.mul(scale[..., None], picked), basics.zero_like(scale))  # A sum is never -0.0.
    if not dtypes.is_inexact(scale.dtype):
        return result
    if table is None:
        return lax.select(lax.is_finite(picked), result, np.nan)
    # As floats, the counts are summed in many parts at once.
    spoilers = lax.reduce_sum(_is_spoiler(table), (1,))
    return lax.select(lax.gt(spoilers[:, None], _is_spoiler(picked)), np.nan, result)


def _is_spoiler(x: Array) -> Array:
    return basics.convert(lax.bitwise_not(lax.is_finite(x)), dtypes.float32)


def _scattered(index: Array, scale: Array, rows: Array, size: int, *, in_order: bool) -> Array:
    terms, goals = lax.mul(scale[..., None], basics.convert(rows, scale.dtype)), index
    if in_order and dtypes.is_inexact(scale.dtype):
        terms, (goals,) = combined_in_order(terms, [index], size, 1, "add")
    zeros = basics.zeros(ArrayType((len(rows), size, rows.shape[2]), scale.dtype))
    result = scatter_p.bind(zeros, terms, goals, axes=(1,), batch=1, combine="add")
    if not dtypes.is_inexact(scale.dtype):
        return result
    is_finite, places = lax.is_finite(rows), basics.broadcast_in_dim(index, rows.shape, (0, 1))
    lowest = lax.reduce_min(lax.select(is_finite, size, places), (1,))
    highest = lax.reduce_max(lax.select(is_finite, -1, places), (1,))
    groups = lax.broadcasted_iota(index.dtype, result.shape, 1)
    return lax.select(lax.bitwise_or(lax.lt(lowest[:, None], groups), lax.gt(highest[:, None], groups)), np.nan, result)
