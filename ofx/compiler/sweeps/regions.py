"""Finding the arrays that are made, element by element, from one shallow product, and what uses them."""

import heapq
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from ofx.compiler.fusion.operands import operand_point, placed, result_axes
from ofx.compiler.graph import Graph, keeps_elements, onward
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis, Index, Point, flatten, unflatten
from ofx.core.ir.program import Equation, Value, Var
from ofx.core.ir.types import Axes, Shape
from ofx.core.tracing import basics
from ofx.lax.operands import other_axes
from ofx.lax.primitives.elementwise import exp2_p, exp_p
from ofx.lax.primitives.products import dot_general_p
from ofx.lax.primitives.reductions import reduce_max_p, reduce_min_p

# The lengths of a line of queries, keys or values, and the fewest lines, that are worth tiling.
_WIDTHS = range(8, 257)
_FEWEST_LINES = 16
_MOST_ARRAYS, _LARGE = 200, 2**20
_FLOATS = (dtypes.float32, *dtypes.NARROW_FLOATS)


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

    @property
    def may_gain(self) -> bool:
        """Whether the matrices are larger than their operands. If not, only a softmax's launches are worth saving."""
        depth = self.seed.inputs[0].type.size // (self.batch.extent * self.row.extent)
        return min(self.row.extent, self.column.extent) >= 4 * depth and self.seed.outputs[0].type.size >= _LARGE

    def other(self, axis: Axis) -> Axis:
        return self.row if axis is self.column else self.column


def find_regions(graph: Graph) -> list[Region]:
    """The regions that end in some reduction or product, and might gain by a sweep."""
    regions, claimed = [], set[Value]()
    for equation in filter(is_shallow_product, graph.program.equations):
        grown = [region for region in _framings(equation) if _grow(region, graph, claimed)]
        if grown:
            regions.append(region := min(grown, key=lambda region: sum(not use.equation for use in region.uses)))
            claimed.update(region.points, (use.var for use in region.uses))
    return regions


def _framings(seed: Equation) -> Iterator[Region]:
    """Heads that share their keys make longer rows. If their values differ, they have to be part of the batch."""
    shape, (shared, rows, _) = seed.outputs[0].type.shape, (len(axes) for _, axes in result_axes(seed))
    lines = [tuple(range(shared, shared + rows)), tuple(range(shared + rows, len(shape)))]
    yield Region(seed, lines)
    longest = [(max(reversed(group), key=shape.__getitem__),) for group in lines]
    if longest != lines and all(shape[axis] >= _FEWEST_LINES for (axis,) in longest):
        yield Region(seed, longest)


def is_shallow_product(equation: Equation) -> bool:
    if not _may_round(equation):
        return False
    _, rows, columns = (math.prod(_shape(x, axes)) for x, axes in result_axes(equation))
    depth = math.prod(_shape(equation.inputs[0], equation.params["contracting"][0]))
    return depth in _WIDTHS and min(rows, columns) >= _FEWEST_LINES and equation.outputs[0].type.size > 0


def axes_of(at: Sequence[Index]) -> frozenset[Axis]:
    return frozenset().union(*[index.axes for index in at])


def _may_round(equation: Equation) -> bool:
    return (
        equation.primitive is dot_general_p
        and not equation.params["exact"]
        and equation.inputs[0].type.dtype in _FLOATS
    )


def _shape(x: Value, axes: Axes) -> Shape:
    return tuple(x.type.shape[axis] for axis in axes)


def _grow(region: Region, graph: Graph, claimed: Container[Value]) -> bool:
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
    if waiting or any(var in claimed for var in points):
        return False
    has_exponential = any(graph.definitions[var].primitive in (exp_p, exp2_p) for var in points)
    if not (region.may_gain or has_exponential):
        return False
    whole = [var for var in points if var in graph.outputs]
    for equation in ends:
        if use := _reduction(region, equation) or _product(region, equation, graph):
            region.uses.append(use)
        else:
            whole += [x for x in equation.inputs if x in points]
    # Beside a softmax, storing one matrix can still save storing others.
    if whole and not (has_exponential and any(use.partner for use in region.uses)):
        return False
    region.uses += [Use(var, points[var], var.type.shape, var) for var in dict.fromkeys(whole)]
    return any(use.equation for use in region.uses) and not any(use.var in claimed for use in region.uses)


def _reduction(region: Region, equation: Equation) -> Use | None:
    source = equation.inputs[0]
    if equation.primitive not in (basics.reduce_sum_p, reduce_max_p, reduce_min_p) or source.type.dtype not in _FLOATS:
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
    if not _may_round(equation) or len(sides) != 1:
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
