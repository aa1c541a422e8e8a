"""Finding the arrays that are made, element by element, from one shallow product, and what uses them."""

import heapq
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from ofx.compiler.fusion.operands import operand_point, placed, result_axes
from ofx.compiler.graph import Graph, keeps_elements, onward
from ofx.compiler.sweeps.refusals import FOLDS, Refusal, Unsuited, is_table, is_written_out_product, needs_whole
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis, Index, Point, flatten, unflatten
from ofx.core.ir.program import Equation, Value, Var
from ofx.core.ir.types import Axes, Shape
from ofx.core.tracing import basics
from ofx.kernel.sweep_ir import MOST_PLACES
from ofx.lax.operands import other_axes
from ofx.lax.primitives.elementwise import exp2_p, exp_p
from ofx.lax.primitives.movement import rev_p
from ofx.lax.primitives.products import dot_general_p
from ofx.lax.primitives.reductions import reduce_min_p
from ofx.lax.primitives.sorting import top_k_p

# The lengths of a line of queries, keys or values, and the fewest lines, that are worth tiling.
_WIDTHS = range(8, 257)
_FEWEST_LINES = 16
# Fewer queries than that are worth it over this many keys, with this many elements in all.
_LONG_CACHE, _LARGE_CACHE = 512, 2**19
_MOST_ARRAYS, _LARGE = 200, 2**20
_FLOATS = (dtypes.float32, *dtypes.NARROW_FLOATS)
_FOLDED, _RANKED = (*_FLOATS, dtypes.int32), (*_FLOATS, dtypes.int32, dtypes.int16)


class Use(NamedTuple):
    """Element `at` of an array of `shape` that comes of `source`, by `equation` along `axis` or else as it is.

    The array is `var`, once its reduction or sum has been carried on over the `remaining` axes.
    """

    var: Var
    at: Point
    shape: Shape
    source: Var
    equation: Equation | None = None
    axis: Axis | None = None
    remaining: Axes = ()
    # The other operand's element, in a product.
    partner: Point = ()
    # What needs the array as it is, unless the program's end does.
    user: Equation | None = None

    @property
    def offset(self) -> Index:
        return flatten(self.at, self.shape)


class Region:
    """A stack of matrices, `batch` by `row` by `column`. `points` has each array's element at a point of those.

    The rows and columns are the axes `lines` of the seed's result, and its other axes are the batch.
    """

    def __init__(self, seed: Equation, lines: Sequence[Axes]) -> None:
        self.seed = seed
        (scores,) = seed.outputs
        groups = other_axes(scores.type.ndim, lines[0] + lines[1]), *lines
        shapes = [_shape(scores, group) for group in groups]
        self.batch, self.row, self.column = map(Axis, ("batch", "row", "column"), map(math.prod, shapes))
        parts = [unflatten(axis.as_index(), shape) for axis, shape in zip((self.batch, self.row, self.column), shapes)]
        self.points: dict[Var, Point] = {scores: placed(sum(groups, ()), sum(parts, ()))}
        self.uses: list[Use] = []
        # The axes along which a value varies if each point has its own.
        self.lines = self.row.as_index().axes | self.column.as_index().axes
        self.is_large = scores.type.size >= _LARGE
        self.is_thin = min(self.row.extent, self.column.extent) < _FEWEST_LINES

    @property
    def may_gain(self) -> bool:
        """Whether the matrices are larger than their operands. If not, only a softmax's launches are worth saving."""
        depth = self.seed.inputs[0].type.size // (self.batch.extent * self.row.extent)
        return min(self.row.extent, self.column.extent) >= 4 * depth and self.is_large

    def other(self, axis: Axis) -> Axis:
        return self.row if axis is self.column else self.column


def find_regions(graph: Graph, owner: Equation | None = None) -> tuple[list[Region], list[Refusal]]:
    """The regions that end in some reduction or product and might gain by a sweep, and why other tables are none."""
    regions, claimed, refusals = [], set[Value](), []
    for equation in graph.program.equations:
        grown, reason = [], "its product is written as a broadcast and a sum"
        if equation.primitive is dot_general_p:
            reason = _why_not_shallow(equation)
        elif not is_written_out_product(graph, equation):
            continue
        for region in () if reason else _framings(equation):
            try:
                grown.append(_grown(region, graph, claimed, owner))
            except Unsuited as refusal:
                reason = str(refusal)
        if grown:
            regions.append(region := min(grown, key=lambda region: sum(not use.equation for use in region.uses)))
            claimed.update(region.points, (use.var for use in region.uses))
        elif reason and is_table(graph, equation):
            refusals.append(Refusal(equation.outputs[0].type, equation.line, reason))
    return regions, refusals


def _framings(seed: Equation) -> Iterator[Region]:
    """Heads that share their keys make longer rows. If their values differ, they have to be part of the batch."""
    shape, (shared, rows, _) = seed.outputs[0].type.shape, (len(axes) for _, axes in result_axes(seed))
    lines = [tuple(range(shared, shared + rows)), tuple(range(shared + rows, len(shape)))]
    yield Region(seed, lines)
    longest = [(max(reversed(group), key=shape.__getitem__),) for group in lines if group]
    if longest != lines and all(lines) and all(shape[axis] >= _FEWEST_LINES for (axis,) in longest):
        yield Region(seed, longest)


def is_shallow_product(equation: Equation) -> bool:
    return equation.primitive is dot_general_p and not _why_not_shallow(equation)


def is_of_few_queries(equation: Equation) -> bool:
    """Whether it is a stack of products of a few lines with a large array, as both of attention's are in decoding."""
    if not _is_of_floats(equation) or not equation.params["batch"][0]:
        return False
    few = min(math.prod(_shape(x, axes)) for x, axes in result_axes(equation)[1:])
    return 0 < few < _FEWEST_LINES and max(x.type.size for x in equation.inputs) >= _LARGE_CACHE


def _why_not_shallow(product: Equation) -> str:
    few, many = sorted(math.prod(_shape(x, axes)) for x, axes in result_axes(product)[1:])
    depth = math.prod(_shape(product.inputs[0], product.params["contracting"][0]))
    if not _is_of_floats(product):
        return f"a sweep does not multiply {product.inputs[0].type.dtype}"
    if depth not in _WIDTHS:
        return f"its product has a depth of {depth}, and a sweep's is {_WIDTHS[0]} to {_WIDTHS[-1]}"
    is_long = many >= _LONG_CACHE and max(x.type.size for x in product.inputs) >= _LARGE_CACHE
    if not product.outputs[0].type.size or (few < _FEWEST_LINES and not is_long):
        return f"it has fewer than {_FEWEST_LINES} lines one way, and only {many} the other"
    return ""


def axes_of(at: Sequence[Index]) -> frozenset[Axis]:
    return frozenset().union(*[index.axes for index in at])


def _is_of_floats(equation: Equation) -> bool:
    is_product = equation.primitive is dot_general_p
    return is_product and all(x.type.dtype in _FLOATS for x in (equation.inputs[0], equation.outputs[0]))


def _shape(x: Value, axes: Axes) -> Shape:
    return tuple(x.type.shape[axis] for axis in axes)


def _grown(region: Region, graph: Graph, claimed: Container[Value], owner: Equation | None) -> Region:
    """A refusal gives no reason where the table is part of another region."""
    points, equations = region.points, graph.program.equations
    waiting, ends = list(graph.users[region.seed.outputs[0]]), []
    seen = set(waiting)
    while waiting and len(points) <= _MOST_ARRAYS:
        equation = equations[heapq.heappop(waiting)]
        if keeps_elements(equation):
            points[equation.outputs[0]] = onward(equation, next(points[x] for x in equation.inputs if x in points))
            for user in set(graph.users[equation.outputs[0]]) - seen:
                seen.add(user)
                heapq.heappush(waiting, user)
        else:
            ends.append(equation)
    if any(var in claimed for var in points):
        raise Unsuited
    if waiting:
        raise Unsuited(f"more than {_MOST_ARRAYS} arrays are made of it")
    has_exponential = any(graph.definitions[var].primitive in (exp_p, exp2_p) for var in points)
    is_searched = any(_top_k_of(x, graph) or _finds_position(x) for x in ends)
    if not (region.may_gain or has_exponential or (is_searched and region.is_large)):
        raise Unsuited("it is hardly larger than the operands of its product")
    whole: dict[Var, Equation | None] = {var: None for var in points if var in graph.outputs}
    for equation in ends:
        if use := _reduction(region, equation) or _product(region, equation, graph):
            region.uses.append(use)
        elif uses := _selection(region, equation, graph):
            region.uses += uses
        else:
            whole |= {x: _top_k_of(equation, graph) or equation for x in points if x in equation.inputs}
    # Beside a softmax, storing one matrix can still save storing others.
    is_attention = has_exponential and any(use.partner for use in region.uses)
    if whole and (region.is_thin or not is_attention):
        raise Unsuited(needs_whole(next(iter(whole.values())), owner))
    if region.is_thin and not is_attention:
        raise Unsuited(f"it has fewer than {_FEWEST_LINES} lines one way, and so is small beside its operands")
    if any(use.axis and use.axis.extent < _FEWEST_LINES for use in region.uses):
        raise Unsuited(f"it is summed along fewer than {_FEWEST_LINES} lines")
    region.uses += [Use(var, points[var], var.type.shape, var, user=user) for var, user in whole.items()]
    if not any(use.equation for use in region.uses) or any(use.var in claimed for use in region.uses):
        raise Unsuited
    return region


def _finds_position(equation: Equation) -> bool:
    return equation.primitive is reduce_min_p and equation.inputs[0].type.dtype == dtypes.int32


def _top_k_of(equation: Equation, graph: Graph) -> Equation | None:
    """`equation` if it is a `top_k`, or the one that follows if it reverses the lines, for the end of a sort."""
    mirrors = equation.primitive is rev_p and equation.params["axes"] == (equation.inputs[0].type.ndim - 1,)
    found = graph.only_user(equation.outputs[0]) if mirrors else equation
    return found if found and found.primitive is top_k_p else None


def _selection(region: Region, user: Equation, graph: Graph) -> list[Use]:
    """The values and the positions that `top_k` gives."""
    if not (equation := _top_k_of(user, graph)) or not 0 < equation.params["k"] <= MOST_PLACES:
        return []
    (source,), place = user.inputs, Axis("place", equation.params["k"])
    assert isinstance(source, Var)
    *at, last = region.points[source]
    axis = next((x for x in (region.column, region.row) if last is x.as_index() and x not in axes_of(at)), None)
    if axis is None or source.type.dtype not in _RANKED or equation.outputs[1].type.dtype != dtypes.int32:
        return []
    return [Use(var, (*at, place.as_index()), var.type.shape, source, equation, axis) for var in equation.outputs]


def _reduction(region: Region, equation: Equation) -> Use | None:
    source = equation.inputs[0]
    if equation.primitive not in FOLDS or source.type.dtype not in _FOLDED:
        return None
    assert isinstance(source, Var)
    at, reduced = region.points[source], equation.params["axes"]
    for axis in (region.column, region.row):
        kept = tuple(place for place, index in enumerate(at) if axis not in index.axes)
        along = other_axes(len(at), kept)
        if set(along) <= set(reduced) and axes_of([at[place] for place in along]) == {axis}:
            remaining = tuple(kept.index(place) for place in reduced if place in kept)
            point = tuple(at[place] for place in kept)
            return Use(equation.outputs[0], point, _shape(source, kept), source, equation, axis, remaining)
    return None


def _product(region: Region, equation: Equation, graph: Graph) -> Use | None:
    sides = [side for side, x in enumerate(equation.inputs) if x in region.points]
    if not _is_of_floats(equation) or len(sides) != 1:
        return None
    side, source = sides[0], equation.inputs[sides[0]]
    assert isinstance(source, Var)
    runs = result_axes(equation)
    groups = equation.params["batch"][side], runs[1 + side][1], equation.params["contracting"][side]
    shared, free, contracted = (tuple(region.points[source][place] for place in group) for group in groups)
    # What is contracted along the batch is summed afterwards.
    later = [
        (index, size) for index, size in zip(contracted, _shape(source, groups[2])) if index.axes == {region.batch}
    ]
    swept = axes_of([index for index in contracted if index.axes != {region.batch}])
    axis = next((axis for axis in (region.column, region.row) if swept == {axis}), None)
    widths = _shape(*runs[2 - side])
    if axis is None or axis in axes_of(shared + free) or region.other(axis) in axes_of(shared):
        return None
    if math.prod(widths) not in _WIDTHS:
        return None
    feature = Axis("feature", math.prod(widths))
    features = unflatten(feature.as_index(), widths)
    at = shared + (features + free if side else free + features)
    var, partner = equation.outputs[0], operand_point(equation, 1 - side, shared, features, contracted)
    if later:
        indices, sizes = zip(*later)
        return Use(var, indices + at, sizes + var.type.shape, source, equation, axis, tuple(range(len(later))), partner)
    var, at = _final_form(var, at, feature, graph)
    return Use(var, at, var.type.shape, source, equation, axis, (), partner)


def _final_form(var: Var, at: Point, feature: Axis, graph: Graph) -> tuple[Var, Point]:
    """The last transposition or narrowing of a result that a kernel can write just as well."""
    best = var, at
    while user := graph.only_user(var):
        narrows = user.primitive is basics.convert_p and user.params["dtype"] in dtypes.NARROW_FLOATS
        if not (narrows or user.primitive is basics.transpose_p):
            break
        var, at = user.outputs[0], onward(user, at)
        if flatten(at, var.type.shape).stride(feature) == 1:
            best = var, at
    return best
