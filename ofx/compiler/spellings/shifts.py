"""Finding the arrays that are shifted copies of another, and cutting a grid of such copies as its windows."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ofx.compiler.graph import Graph
from ofx.compiler.passes.movement import reshape
from ofx.compiler.passes.reductions import UNROLLED_EXTENT
from ofx.compiler.spellings.rules import is_zero, replace
from ofx.compiler.target import Target
from ofx.core.ir.dtypes import DType
from ofx.core.ir.program import Equation, Value
from ofx.core.ir.types import Axes, Shape
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.operands import inserted, other_axes, replaced
from ofx.lax.primitives import movement
from ofx.lax.primitives.movement import concatenate_p, dilated, pad_p, reshape_p, slice_p
from ofx.lax.primitives.windows import windows_p

_MOST_STEPS = 8
_MANY_ELEMENTS = 2**16


class Shifted(NamedTuple):
    """The array of `shape` and `dtype` whose element `i` is `source[i * strides + offsets]`, or zero outside that."""

    source: Value
    shape: Shape
    strides: Shape
    dtype: DType
    offsets: Shape

    @property
    def family(self) -> tuple[object, ...]:
        """What it shares with those that differ only in their offsets."""
        return self[:-1]

    @property
    def inside(self) -> list[range]:
        """Along each axis, the places that show an element of the source."""
        lines = zip(self.shape, self.strides, self.offsets, self.source.type.shape)
        return [range(max(0, -(at // step)), min(count, -((at - size) // step))) for count, step, at, size in lines]


def as_shifted(graph: Graph, x: Value) -> Shifted:
    """`x` as a shifted copy of the earliest array that it is one of."""
    found = view = Shifted(x, x.type.shape, (1,) * x.type.ndim, x.type.dtype, (0,) * x.type.ndim)
    # A slice may cut off elements where a later padding puts zeros, which a copy of its operand would show.
    shown = view.inside
    for _ in range(_MOST_STEPS):
        if not (maker := graph.definitions.get(view.source)) or not (earlier := _before(graph, view, maker)):
            break
        view = earlier
        shown = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(shown, view.inside)]
        found = view if shown == view.inside else found
    return found


def _before(graph: Graph, view: Shifted, maker: Equation) -> Shifted | None:
    """`view` in terms of what `maker` made its source from."""
    primitive, inputs, params, (result, *_), _ = maker
    steps = (1,) * result.type.ndim
    if primitive is basics.convert_p and result.type.dtype == view.dtype:
        return view._replace(source=inputs[0])
    if primitive is slice_p:
        source, starts, steps = inputs[0], params["starts"], params["strides"]
    elif primitive is pad_p and is_zero(graph, inputs[1]) and not any(gap for *_, gap in params["config"]):
        source, starts = inputs[0], tuple(-low for low, *_ in params["config"])
    elif primitive is concatenate_p and len(others := [x for x in inputs if not is_zero(graph, x)]) == 1:
        (source,), axis = others, params["axis"]
        low = sum(x.type.shape[axis] for x in inputs[: inputs.index(source)])
        starts = replaced((0,) * result.type.ndim, axis, -low)
    else:
        return None
    offsets = tuple(offset * step + start for offset, step, start in zip(view.offsets, steps, starts))
    return view._replace(source=source, strides=tuple(a * b for a, b in zip(view.strides, steps)), offsets=offsets)


class Grid(NamedTuple):
    """Copies whose offsets run through `lines`, one for each axis. `order` numbers them as they lie, row by row."""

    first: Shifted
    lines: Sequence[range]
    order: Sequence[int]

    @property
    def axes(self) -> Axes:
        return tuple(axis for axis, line in enumerate(self.lines) if len(line) > 1)

    def patches(self, source: Array, channels: Axes) -> Array:
        """The copies as `[*other axes, copy, *channels]`, cut just as a convolution cuts them."""
        positions = other_axes(source.ndim, channels)
        order = positions + channels
        shape, strides = ([each[axis] for axis in order] for each in (self.first.shape, self.first.strides))
        lines = [self.lines[axis] for axis in order]
        x = basics.transpose(source, order)
        x = x if x.dtype == self.first.dtype else basics.convert(x, self.first.dtype)
        ends = [line[-1] + dilated(count, stride) for line, count, stride in zip(lines, shape, strides)]
        x = movement.pad(x, basics.zero_like(x), [(-a[0], end - n, 0) for a, end, n in zip(lines, ends, x.shape)])
        x = movement.slice(x, (0,) * x.ndim, x.shape, [1 if len(a) > 1 else step for a, step in zip(lines, strides)])
        sliding = [axis for axis, line in enumerate(lines) if len(line) > 1]
        for axis in reversed(sliding):
            x = windows_p.bind(x, axis=axis, size=len(lines[axis]), stride=strides[axis], dilation=lines[axis].step)
        within = tuple(axis + 1 + number for number, axis in enumerate(sliding))
        rest, count = other_axes(x.ndim, within), len(positions)
        x = basics.transpose(x, rest[:count] + within + rest[count:])
        return reshape(x, (*shape[:count], len(self.order), *shape[count:]))


def as_grid(copies: Sequence[Shifted]) -> Grid | None:
    """The grid of several `copies`, if they are evenly spaced along each axis and fill one."""
    if len(copies) < 2 or len({copy.family for copy in copies}) > 1 or 0 in copies[0].source.type.shape:
        return None
    numbers = {copy.offsets: number for number, copy in enumerate(copies)}
    places = [sorted(set(offsets)) for offsets in zip(*numbers)]
    lines = [range(each[0], each[-1] + 1, each[1] - each[0] if each[1:] else 1) for each in places]
    is_full = math.prod(map(len, lines)) == len(numbers) == len(copies)
    if not is_full or any(list(line) != each for line, each in zip(lines, places)):
        return None
    return Grid(copies[0], lines, [numbers[offsets] for offsets in itertools.product(*lines)])


def grid_of_stack(graph: Graph, joining: Equation) -> Grid | None:
    """That of the copies which a concatenation joins, along an axis of theirs or a new one."""
    return as_grid([as_shifted(graph, _before_stacking(graph, x, joining.params["axis"])) for x in joining.inputs])


def _before_stacking(graph: Graph, x: Value, axis: int) -> Value:
    """`x` without its `axis`, if a reshape has just inserted that."""
    maker = graph.definitions.get(x)
    if maker and maker.primitive is reshape_p and inserted(maker.inputs[0].type.shape, axis, 1) == x.type.shape:
        return maker.inputs[0]
    return x


def cut_stacks_as_windows(graph: Graph, target: Target) -> None:
    """Each element of `stack([x[i : i + n] for i in range(25)])` would choose among 25 slices."""
    for joining in graph.program.equations:
        is_long = joining.primitive is concatenate_p and len(joining.inputs) > UNROLLED_EXTENT
        grid = grid_of_stack(graph, joining) if is_long and joining.outputs[0].type.size >= _MANY_ELEMENTS else None
        if grid and list(grid.order) in (sorted(grid.order), sorted(grid.order, reverse=True)):
            replace(graph, joining.outputs, partial(_stacked, grid, joining), [grid.first.source], joining.line)


def _stacked(grid: Grid, joining: Equation, source: Array) -> list[Array]:
    x = grid.patches(source, ())
    x = movement.rev(x, (source.ndim,)) if grid.order[0] else x
    return [reshape(basics.move_axis(x, source.ndim, joining.params["axis"]), joining.outputs[0].type.shape)]
