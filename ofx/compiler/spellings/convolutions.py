"""Recognising a convolution that is written with shifted slices, and the gradient of one.

Its products become one product with windows, which is what `lax.conv` expands to. Zeros that were added after a product
are never moved before it, where an infinite weight would turn them into NaN.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from ofx.compiler.graph import Graph
from ofx.compiler.passes.movement import reshape
from ofx.compiler.spellings.rules import Labelled, Labels, contract, extent, is_large_product, labels_of, replace, sums
from ofx.compiler.spellings.shifts import Grid, as_grid, as_shifted, grid_of_stack
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.program import Equation, Value, Var
from ofx.core.ir.types import Axes, Shape
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.operands import other_axes
from ofx.lax.primitives import movement
from ofx.lax.primitives.movement import concatenate_p, pad_p, reshape_p, slice_p
from ofx.lax.primitives.windows import windows_p

# A product with fewer channels out is fused with the slices as they are.
_FEWEST_CHANNELS = 2
# Of two products whose results are shifted and added, the second does as well by adding in its epilogue.
_FEWEST_JOINED = 3
# The label of the axis that runs over the shifted copies.
_TAP = "tap"


def is_tiled(product: Equation, target: Target) -> bool:
    """Whether matrix cores may run `product`, as an implicit GEMM if it has windows."""
    dtype = product.inputs[0].type.dtype
    return dtype in target.tile_dtypes and (dtype != dtypes.float32 or not product.params["exact"])


def join_stacked(graph: Graph, target: Target) -> None:
    """`concatenate(shifts) @ w`, as in im2col, and the gradient of `w`."""
    for product in _products(graph.program.equations, target):
        for side in (0, 1):
            if _replace_stacked(graph, product, side):
                break


class _Joined(NamedTuple):
    """`function(*operands)` is the sum of `terms`."""

    terms: Sequence[Var]
    function: Callable[..., Array]
    operands: Sequence[Value]


def join_summed(graph: Graph, target: Target) -> None:
    """`sum(shift @ w for shift, w in taps)`."""
    for total, terms in sums(graph):
        makers = [graph.definitions[term] for term in terms if term in graph.definitions and graph.only_user(term)]
        joined = []
        for grid, side, group in _grids(graph, _products(makers, target), is_other_shared=False):
            channels = tuple(sorted(group[0].params["contracting"][side]))
            if _suits(grid, group[0], side, channels):
                operands = grid.first.source, *[group[number].inputs[1 - side] for number in grid.order]
                function = partial(_summed, grid, group[0], side, channels)
                joined.append(_Joined([product.outputs[0] for product in group], function, operands))
        if joined:
            _replace_terms(graph, total, terms, joined)


def join_side_by_side(graph: Graph, target: Target) -> None:
    """`[shift.T @ cotangent for shift in shifts]`, which is the gradient of the weights of such a sum."""
    products = _products(graph.program.equations, target)
    for grid, side, group in _grids(graph, products, is_other_shared=True):
        first = group[0]
        channels = other_axes(len(grid.lines), first.params["contracting"][side] + first.params["batch"][side])
        if _suits(grid, first, side, channels):
            results = [group[number].outputs[0] for number in grid.order]
            operands = grid.first.source, first.inputs[1 - side]
            replace(graph, results, partial(_side_by_side, grid, first, side, channels), operands, first.line)


def join_shifted_results(graph: Graph, target: Target) -> None:
    """`sum(shift(cotangent @ w.T) for shift, w in taps)`, the gradient of the input, then reads the cotangent once."""
    for _, terms in sums(graph):
        groups, padded = defaultdict(list), set[Var]()
        for term in terms:
            if steps := _steps_from_product(graph, term, target):
                product, side = steps[0], int(steps[0].inputs[1].type.size > steps[0].inputs[0].type.size)
                # A cotangent is rounded to the type of the input at once.
                (result,) = (steps[1] if steps[1:] and steps[1].primitive is basics.convert_p else product).outputs
                groups[side, product.inputs[side], result.type.dtype, _kind(product, side)].append((product, result))
                padded.update(result for step in steps if step.primitive is pad_p)
        for (side, shared, dtype, _), members in groups.items():
            products, results = zip(*members)
            if len(results) >= _FEWEST_JOINED and len(set(results) - padded) <= 1:
                operands = shared, *[product.inputs[1 - side] for product in products]
                replace(graph, results, partial(_with_each, products[0], side, dtype), operands, products[0].line)


def put_channels_innermost(graph: Graph, target: Target) -> None:
    """`conv_general_dilated_patches` gives each channel's window in turn, and so no two neighbours in memory."""
    for product in _products(graph.program.equations, target):
        for side in (0, 1):
            windows, runs = _as_windows(graph, product.inputs[side])
            sizes: dict[Hashable, int] = dict(enumerate(windows.type.shape))
            channels, long = windows.type.ndim - 1, [[label for label in run if sizes[label] > 1] for run in runs]
            if any(channels in run[:-1] for run in long) and _is_wide(product, side):
                function = partial(_on_windows, product, *_unmerged(product, side, runs, sizes))
                replace(graph, product.outputs, function, (windows, product.inputs[1 - side]), product.line)
                break


def _as_windows(graph: Graph, x: Value, depth: int = 6) -> tuple[Value, list[list[Hashable]]]:
    """The windows whose axes are only moved and merged in `x`, and those in each of its own. Else no axes."""
    maker = graph.definitions.get(x)
    if not (depth and maker) or maker.primitive not in (reshape_p, basics.transpose_p):
        return x, [[axis] for axis in range(x.type.ndim)] if maker and maker.primitive is windows_p else []
    windows, runs = _as_windows(graph, maker.inputs[0], depth - 1)
    if runs and maker.primitive is reshape_p:
        labels = [label for run in runs for label in run]
        return windows, _runs(labels, dict(enumerate(windows.type.shape)), x.type.shape) or []
    return windows, runs and [runs[axis] for axis in maker.params["permutation"]]


def _on_windows(
    product: Equation, theirs: Labels, shape: Shape, result: Labels, windows: Array, other: Array
) -> list[Array]:
    y = contract(
        Labelled(windows, range(windows.ndim)), Labelled(reshape(other, shape), theirs), result, product.params
    )
    return [reshape(y, product.outputs[0].type.shape)]


def _steps_from_product(graph: Graph, x: Value, target: Target) -> list[Equation]:
    """The large product that is made only for `x`, if there is one, and the steps that shift it and convert it."""
    steps = []
    while (maker := graph.definitions.get(x)) and graph.only_user(x):
        steps.append(maker)
        if maker.primitive not in (pad_p, slice_p, basics.convert_p):
            return steps[::-1] if _products([maker], target) else []
        x = maker.inputs[0]
    return []


def _products(equations: Iterable[Equation], target: Target) -> list[Equation]:
    """Those that could read windows in place. Stored patches are slower than the slices were."""
    return [x for x in equations if is_large_product(x) and (target.vector_bytes or is_tiled(x, target))]


def _kind(product: Equation, side: int) -> Hashable:
    return side, product.inputs[1 - side].type.shape, *sorted(product.params.items())


def _is_wide(product: Equation, side: int) -> bool:
    """Whether the other operand is a matrix, and no vector."""
    other, paired = (
        product.inputs[1 - side],
        product.params["contracting"][1 - side] + product.params["batch"][1 - side],
    )
    return extent(other, other_axes(other.type.ndim, paired)) >= _FEWEST_CHANNELS


def _suits(grid: Grid, product: Equation, side: int, channels: Axes) -> bool:
    return _is_wide(product, side) and set(grid.axes).isdisjoint(channels + product.params["batch"][side])


def _grids(
    graph: Graph, products: Sequence[Equation], is_other_shared: bool
) -> Iterator[tuple[Grid, int, list[Equation]]]:
    """Each group of like `products` whose operands on one side are a grid of shifted copies."""
    groups, taken = defaultdict(list), set[Var]()
    for product, side in itertools.product(products if len(products) > 1 else (), (0, 1)):
        copy, other = as_shifted(graph, product.inputs[side]), product.inputs[1 - side]
        groups[side, copy.family, _kind(product, side), is_other_shared and other].append((copy, product))
    for (side, *_), members in groups.items():
        results = [product.outputs[0] for _, product in members]
        if taken.isdisjoint(results) and (grid := as_grid([copy for copy, _ in members])):
            taken.update(results)
            yield grid, side, [product for _, product in members]


def _patches(grid: Grid, source: Array, channels: Axes) -> Labelled:
    return Labelled(grid.patches(source, channels), [*other_axes(source.ndim, channels), _TAP, *channels])


def _summed(grid: Grid, product: Equation, side: int, channels: Axes, source: Array, *weights: Array) -> Array:
    _, theirs, result = labels_of(product, side)
    stacked = Labelled(movement.stack(weights), [_TAP, *theirs])
    return contract(_patches(grid, source, channels), stacked, result, product.params)


def _side_by_side(grid: Grid, product: Equation, side: int, channels: Axes, source: Array, other: Array) -> list[Array]:
    _, theirs, result = labels_of(product, side)
    whole = contract(_patches(grid, source, channels), Labelled(other, theirs), [_TAP, *result], product.params)
    return list(movement.unstack(whole))


def _with_each(product: Equation, side: int, dtype: DType, shared: Array, *weights: Array) -> list[Array]:
    own, theirs, result = labels_of(product, side)
    stacked = Labelled(movement.stack(weights), [_TAP, *theirs])
    labels = sorted([_TAP, *result], key=lambda label: label not in own)  # Those of the product as it is made.
    whole = basics.convert(contract(Labelled(shared, own), stacked, labels, product.params), dtype)
    return list(movement.unstack(Labelled(whole, labels).arranged([_TAP, *result])))


def _replace_terms(graph: Graph, total: Equation, terms: Sequence[Value], joined: Sequence[_Joined]) -> None:
    """Defines a sum anew, with one product for each group of its `terms` that is `joined`."""
    replaced_terms = {term for each in joined for term in each.terms}
    others = [term for term in terms if term not in replaced_terms]

    def added(*arrays: Array) -> list[Array]:
        rest = iter(arrays)
        products = [each.function(*itertools.islice(rest, len(each.operands))) for each in joined]
        return [reduce(basics.add, rest, reduce(basics.add, products))]

    replace(graph, total.outputs, added, [x for each in joined for x in each.operands] + others, total.line)


def _replace_stacked(graph: Graph, product: Equation, side: int) -> bool:
    """Whether the operand on `side` is a stack of shifted copies, perhaps with axes merged. If so, it is replaced."""
    operand = product.inputs[side]
    maker = graph.definitions.get(operand)
    maker = graph.definitions.get(maker.inputs[0]) if maker and maker.primitive is reshape_p else maker
    if not maker or maker.primitive is not concatenate_p:
        return False
    axis = maker.params["axis"]
    if not (grid := grid_of_stack(graph, maker)):
        return False
    sizes: dict[Hashable, int] = {**dict(enumerate(grid.first.shape)), _TAP: len(grid.order)}
    if not (runs := _runs([*range(axis), _TAP, *range(axis, len(grid.lines))], sizes, operand.type.shape)):
        return False
    summed, batch = ([x for at in product.params[role][side] for x in runs[at]] for role in ("contracting", "batch"))
    channels = tuple(at for at in range(len(grid.lines)) if (at in summed) == (_TAP in summed) and at not in batch)
    if _TAP in batch or not _is_wide(product, side) or set(grid.axes) & {*channels, *batch}:
        return False
    their_labels, their_shape, result_labels = _unmerged(product, side, runs, sizes)

    def multiplied(source: Array, other: Array) -> list[Array]:
        other = reshape(other, their_shape)
        if _TAP in summed:
            other = _permuted(other, their_labels.index(_TAP), grid.order)
        y = contract(_patches(grid, source, channels), Labelled(other, their_labels), result_labels, product.params)
        if _TAP not in summed:
            y = _permuted(y, result_labels.index(_TAP), basics.inverse(tuple(grid.order)))
        return [reshape(y, product.outputs[0].type.shape)]

    replace(graph, product.outputs, multiplied, (grid.first.source, product.inputs[1 - side]), product.line)
    return True


def _runs(labels: Labels, sizes: Mapping[Hashable, int], shape: Shape) -> list[list[Hashable]] | None:
    """The neighbouring `labels` that make up each axis of `shape`, if it only merges them."""
    runs: list[list[Hashable]] = []
    rest = list(labels)
    for size in shape:
        run, merged = list[Hashable](), 1
        while rest and merged < size:
            run.append(rest.pop(0))
            merged *= sizes[run[-1]]
        if merged != size:
            return None
        runs.append(run)
    if not runs:
        return None
    runs[-1] += rest
    return runs


def _unmerged(
    product: Equation, side: int, runs: Sequence[Labels], sizes: Mapping[Hashable, int]
) -> tuple[Labels, Shape, Labels]:
    """The other operand's labels and shape, and the result's labels, once each axis on `side` is split into its run."""
    _, theirs, result = labels_of(product, side)
    sizes = {**sizes, **{("other", label): size for label, size in zip(theirs, product.inputs[1 - side].type.shape)}}
    their_labels, result_labels = (
        [x for label in labels for x in (runs[label] if label < len(runs) else [("other", label)])]
        for labels in (theirs, result)
    )
    return their_labels, tuple(sizes[label] for label in their_labels), result_labels


def _permuted(x: Array, axis: int, order: Sequence[int]) -> Array:
    if list(order) == sorted(order):
        return x
    return movement.concatenate([movement.index_in_dim(x, number, axis) for number in order], axis)
