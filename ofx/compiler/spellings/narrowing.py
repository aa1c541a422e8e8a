"""Computing only the part of a product that is used, as in `logits[:, -1]` and `diag(a @ b)`."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ofx.compiler.blocks.dimensions import factors_of
from ofx.compiler.graph import Graph
from ofx.compiler.passes.movement import reshape
from ofx.compiler.spellings.one_hot import hot_places
from ofx.compiler.spellings.rules import Labelled, contract, extent, is_large_product, labels_of, replace
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Value
from ofx.core.ir.types import Axes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import Reduction, broadcast_in_dim_p, reduce_sum_p, transpose_p
from ofx.core.tracing.primitive import Role
from ofx.lax.operands import other_axes, replaced
from ofx.lax.primitives import movement
from ofx.lax.primitives.indexing import dynamic_slice_in_dim, dynamic_slice_p, gather_p
from ofx.lax.primitives.movement import reshape_p, slice_p
from ofx.lax.primitives.products import dot_general_p

# How many times smaller the part must be: a run, gathered rows, and single elements, which get no matrix cores.
_RUN_GAIN, _ROWS_GAIN, _ELEMENTS_GAIN = 2, 4, 128

# Where an operand has each axis of a cut, if it has it.
_Axes = tuple[int | None, ...]


class _Cut(NamedTuple):
    """A number of places of `array` that are `kept` along the last of `axes`. They may differ along the others.

    `take(x, axes, *operands)` does so to any array, and `finish(part, *operands)` gives what was wanted from the part.
    """

    array: Value
    axes: Axes
    kept: int
    gain: int
    operands: Sequence[Value]
    take: Callable[..., Array]
    finish: Callable[..., Array]


def cut_before_products(graph: Graph, target: Target) -> None:
    after_products: set[Value] = set()
    for equation in graph.program.equations:
        follows = not after_products.isdisjoint(equation.inputs[:1])
        cut = _as_cut(graph, equation) if follows and graph.only_user(equation.inputs[0]) else None
        if cut and 0 < cut.kept * cut.gain <= cut.array.type.shape[cut.axes[-1]] and cut.array not in cut.operands:
            region = _region(graph, cut, after_products)
            if any(is_large_product(step.equation) for step in region):
                made = {step.equation.outputs[0] for step in region}
                given = list(dict.fromkeys(x for step in region for x in step.equation.inputs if x not in made))
                function = partial(_on_part, cut, region, given)
                replace(graph, equation.outputs, function, (*given, *cut.operands), equation.line)
                continue
        if is_large_product(equation) or (_suits_cutting(equation) and not after_products.isdisjoint(equation.inputs)):
            after_products.update(equation.outputs)


def _suits_cutting(equation: Equation) -> bool:
    primitive = equation.primitive
    is_known = primitive in (dot_general_p, broadcast_in_dim_p, transpose_p, reshape_p) or isinstance(
        primitive, Reduction
    )
    return (is_known or primitive.role is Role.ELEMENTWISE) and not primitive.multiple_results


def _as_cut(graph: Graph, equation: Equation) -> _Cut | None:
    primitive, (x, *_) = equation.primitive, equation.inputs
    if not x.type.ndim:
        return None
    if primitive is slice_p:
        return _as_diagonal(graph, equation) or _as_run(equation)
    if primitive is dynamic_slice_p:
        return _as_run(equation)
    if primitive is gather_p and len(equation.params["axes"]) == 1:
        return _as_gather(equation)
    if (
        primitive is reduce_sum_p
        and len(axes := equation.params["axes"]) == 1
        and (places := hot_places(graph, x, *axes))
    ):
        along, shape = other_axes(x.type.ndim, axes), equation.outputs[0].type.shape

        def take(y: Array, own: Axes, *given: Array) -> Array:
            return _gathered(y, own, basics.transpose(places.function(*given), along + axes))

        def finish(part: Array, *_: Array) -> Array:
            return basics.add(reshape(part, shape), basics.zero_like(part))  # A sum is never -0.0.

        return _Cut(x, along + axes, 1, _ELEMENTS_GAIN, places.operands, take, finish)
    return None


def _as_run(equation: Equation) -> _Cut:
    """Along the axis that a slice shortens most."""
    primitive, (x, *starts), params, (result,), _ = equation
    axis = min(range(x.type.ndim), key=lambda at: result.type.shape[at] / max(x.type.shape[at], 1))
    count = result.type.shape[axis]

    def take(y: Array, axes: Axes, *given: Array) -> Array:
        if given:
            return dynamic_slice_in_dim(y, given[axis], count, *axes, allow_negative_indices=False)
        return movement.slice_in_dim(y, *[params[name][axis] for name in ("starts", "limits", "strides")], *axes)

    def finish(part: Array, *given: Array) -> Array:
        if given:  # The start along `axis` is clamped to zero.
            return primitive.bind(part, *given, **params)
        whole = {"starts": 0, "limits": count, "strides": 1}
        return movement.slice(part, *[replaced(params[name], axis, value) for name, value in whole.items()])

    return _Cut(x, (axis,), count, _RUN_GAIN, starts, take, finish)


def _as_diagonal(graph: Graph, equation: Equation) -> _Cut | None:
    """`diagonal` flattens its matrices, and takes a strided slice of them."""
    flat, (result,), params = graph.definitions.get(equation.inputs[0]), equation.outputs, equation.params
    if not flat or flat.primitive is not reshape_p or not graph.only_user(x := flat.inputs[0]):
        return None
    if x.type.ndim != result.type.ndim + 1 or x.type.shape[:-1] != result.type.shape:
        return None
    (*outer, rows, columns), start = x.type.shape, params["starts"][-1]
    if (
        flat.params["shape"] != (*outer, rows * columns)
        or params["strides"][-1] != columns + 1
        or start + rows > columns
    ):
        return None

    def take(y: Array, axes: Axes) -> Array:
        return _gathered(y, axes, movement.broadcasted_iota(dtypes.int32, (rows, 1), 0) + start)

    return _Cut(x, (len(outer), len(outer) + 1), 1, _ELEMENTS_GAIN, (), take, lambda y: reshape(y, result.type.shape))


def _as_gather(equation: Equation) -> _Cut:
    (x, index), (axis,), batch = equation.inputs, equation.params["axes"], equation.params["batch"]
    count = extent(index, tuple(range(batch, index.type.ndim)))

    def take(y: Array, axes: Axes, index: Array) -> Array:
        return _gathered(y, axes, reshape(index, (*index.shape[:batch], count)))

    def finish(part: Array, _: Array) -> Array:
        return reshape(basics.move_axis(part, axis, batch), equation.outputs[0].type.shape)

    return _Cut(x, (*range(batch), axis), count, _ROWS_GAIN, [index], take, finish)


def _gathered(x: Array, axes: Axes, index: Array) -> Array:
    """`x` with the places along the last of `axes` that `index`, which has just those axes, names."""
    order = axes + other_axes(x.ndim, axes)
    part = gather_p.bind(basics.transpose(x, order), index, axes=(len(axes) - 1,), batch=len(axes) - 1)
    return basics.transpose(part, basics.inverse(order))


class _Step(NamedTuple):
    """An equation that is computed in part: the cut's axes in its result, and in each operand."""

    equation: Equation
    axes: Axes
    operands: Sequence[_Axes]


def _region(graph: Graph, cut: _Cut, after_products: set[Value]) -> list[_Step]:
    """The steps, in order, whose results are used only in the part that `cut` keeps."""
    demands: dict[Value, list[_Axes]] = defaultdict(list, {cut.array: [cut.axes]})
    readers: dict[Value, int] = defaultdict(int, {cut.array: 1})
    pending, steps = [-graph.places[cut.array]] if cut.array in after_products else [], []
    while pending:
        equation = graph.program.equations[-heapq.heappop(pending)]
        wanted, *others = set(demands[equation.outputs[0]])
        axes = tuple(axis for axis in wanted if axis is not None)
        if others or axes != wanted or not (operands := _operand_axes(equation, axes, cut)):
            continue
        steps.append(_Step(equation, axes, operands))
        for y, own in zip(equation.inputs, operands):
            demands[y].append(own)
        for y in set(equation.inputs):
            readers[y] += 1
            if y in after_products and y not in graph.outputs and readers[y] == len(graph.users[y]):
                heapq.heappush(pending, -graph.places[y])
    return steps[::-1]


def _operand_axes(equation: Equation, axes: Axes, cut: _Cut) -> list[_Axes] | None:
    """Where each operand has the result's `axes`, if the equation can work on a part of the last."""
    factors, shape = factors_of(equation), equation.outputs[0].type.shape
    found: list[_Axes] = []
    for x, labels in zip(equation.inputs, factors.operands):
        places = {(label, size): at for at, (label, size) in enumerate(zip(labels, x.type.shape)) if label is not None}
        found.append(tuple(places.get((factors.result[axis], shape[axis])) for axis in axes))
    if equation.primitive is reshape_p and found[0][-1] is None:
        return None
    if any(map(_lacks_some, found)):
        # A product can pair each row with the one column that it wants.
        is_sparse = cut.kept == 1 and shape[axes[-1]] >= _ELEMENTS_GAIN
        return found if equation.primitive is dot_general_p and is_sparse else None
    return found


def _lacks_some(axes: _Axes) -> bool:
    """Whether an operand is cut, but has not all the axes along which the places differ."""
    return axes[-1] is not None and None in axes


def _on_part(cut: _Cut, region: Sequence[_Step], given: Sequence[Value], *arrays: Array) -> list[Array]:
    whole, extras, parts = dict(zip(given, arrays)), arrays[len(given) :], dict[Value, Array]()

    def part_of(x: Value, axes: _Axes) -> Array:
        return parts[x] if x in parts else whole[x] if axes[-1] is None else cut.take(whole[x], axes, *extras)

    def paired(product: Equation, axes: Axes, operands: Sequence[_Axes]) -> Array:
        """An operand that lacks axes along which the places differ gets them, and they become a batch."""
        *labels, result = labels_of(product, 0)
        wanted, factors = [result[axis] for axis in axes], []
        for x, own, found in zip(product.inputs, labels, operands):
            if not _lacks_some(found):
                factors.append(Labelled(part_of(x, found), own))
                continue
            missing = [axis for axis, at in zip(axes, found) if at is None]
            shape = (*[product.outputs[0].type.shape[axis] for axis in missing], *x.type.shape)
            spread = basics.broadcast_in_dim(whole[x], shape, tuple(range(len(missing), len(shape))))
            own = [*[result[axis] for axis in missing], *own]
            factors.append(Labelled(cut.take(spread, tuple(map(own.index, wanted)), *extras), own))
        return contract(factors[0], factors[1], result, product.params)

    for equation, axes, operands in region:
        primitive, inputs, params, (result,), _ = equation
        params = params | {"shape": replaced(result.type.shape, axes[-1], cut.kept)} if "shape" in params else params
        if any(map(_lacks_some, operands)):
            parts[result] = paired(equation, axes, operands)
        else:
            parts[result] = primitive.bind(*map(part_of, inputs, operands), **params)
    return [cut.finish(parts[cut.array], *extras)]
