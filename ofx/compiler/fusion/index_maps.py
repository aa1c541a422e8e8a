"""Implicit GEMM: a product with sliding windows becomes one that reads them in place, with no copy of the patches."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ofx.compiler.fusion import operands
from ofx.compiler.fusion.emitter import Emitter
from ofx.compiler.fusion.operands import operand_point, result_axes
from ofx.compiler.graph import Graph
from ofx.compiler.passes.movement import reshape
from ofx.compiler.spellings.convolutions import is_tiled
from ofx.compiler.staged_cost import LONGEST_REACH
from ofx.compiler.target import Target
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import ZERO, Axis, Index, Point, unflatten
from ofx.core.ir.program import Equation, Value
from ofx.core.ir.scalar import Load, Scalar
from ofx.kernel.loop_ir import Store, position
from ofx.kernel.rewriting import Rewriter, as_masked_load, only_where
from ofx.kernel.sizes import round_up
from ofx.kernel.tile_ir import ONCE, VECTOR_BYTES, Contraction, Dot
from ofx.lax.primitives.movement import pad, pad_p
from ofx.lax.primitives.products import dot_general_p
from ofx.lax.primitives.windows import windows_p

# A shallower product, like one with a vector, is fused as a multiplication and a sum.
_LEAST_DEPTH = 5
# From this many multiplications on, a copy with more channels pays for itself.
_WORTH_FILLING = 2**22
# From this many uses of each element on, a copy of the right operand pays for itself.
_WORTH_PREPARING = 256
# Taps are worth having up to this many, this far apart, and while they add this share to the positions.
_MOST_TAPS = 7
_MOST_WASTE = 0.3


def fuse_convolutions(graph: Graph, target: Target) -> None:
    for equation in graph.program.equations:
        is_suited = equation.primitive is dot_general_p and is_tiled(equation, target)
        if is_suited and any(_steps_to_windows(operands.history(x, graph)) for x in equation.inputs):
            _fuse(equation, graph, target)


def _steps_to_windows(chain: list[Equation]) -> int:
    """How much of a history it takes to include all windows and their padding."""
    steps = max((place + 1 for place, equation in enumerate(chain) if equation.primitive is windows_p), default=0)
    return steps + (0 < steps < len(chain) and chain[steps].primitive is pad_p)


class _Product(NamedTuple):
    """The parts of a `Contraction` whose `Dot` goes to `offset`, where `guard` holds."""

    left: Scalar
    right: Scalar
    row: Axis
    depth: Axis
    offset: Index
    guard: Scalar = scalar.TRUE
    tap: Axis = ONCE
    spacing: int = 0


def _fuse(equation: Equation, graph: Graph, target: Target) -> None:
    runs = [*result_axes(equation), (equation.inputs[0], equation.params["contracting"][0])]
    shapes = [tuple(x.type.shape[axis] for axis in axes) for x, axes in runs]
    batch, row, column, depth = axes = list(map(Axis, ("batch", "row", "column", "depth"), map(math.prod, shapes)))
    if min(row.extent, column.extent) < 2 or depth.extent < _LEAST_DEPTH or not batch.extent:
        return
    shared, *free, contracted = (unflatten(axis.as_index(), shape) for axis, shape in zip(axes, shapes))
    points = [operand_point(equation, side, shared, free[side], contracted) for side in (0, 1)]
    # A kernel is small, and worth transposing so that a slice of it is whole cache lines.
    left, right = map(partial(_operand, graph), equation.inputs, points, [(depth, row), (column,)])
    # Windows of one element are plain matrices, which BLAS is best at.
    if all(isinstance(x, Load) and None not in map(x.offset.stride, axes) and not x.guard for x in (left, right)):
        return
    product = _Product(left, right, row, depth, position((batch, row, column)))
    windows = [step for step in operands.history(equation.inputs[0], graph) if step.primitive is windows_p]
    (result,), emitter = equation.outputs, Emitter(graph.slots, equation.line)
    if windows:
        channels = _channels(windows[-1], left, batch)
        width = VECTOR_BYTES // left.dtype.itemsize
        if channels % width and result.type.size * depth.extent >= _WORTH_FILLING:
            filled = round_up(channels, width)
            if wider := _filled(product, channels, filled, emitter):
                product, channels = wider, filled
        product = _with_taps(product, windows[-1], channels) or product
    rounds = target.machine is not None and target.machine.instruction(left.dtype, False).rounds
    is_whole = product.depth.extent * left.dtype.itemsize % VECTOR_BYTES == 0
    if rounds and is_whole and product.row.extent * product.tap.extent >= _WORTH_PREPARING:
        product = _prepared(product, batch, column, emitter)

    value = scalar.convert(Dot(dtypes.float32, product.left, product.right, product.depth), result.type.dtype)
    store = Store(graph.slots[result], product.offset, value, None, None).only_where(product.guard)
    nest = Contraction(batch, product.row, column, (store,), (), False, None, ONCE, product.tap, product.spacing)
    emitter.launch(nest, equation.line)
    graph.redefine([result], emitter.equations)


def _channels(windows: Equation, left: Scalar, batch: Axis) -> int:
    """The elements at each position of a window. The batch lies among them if it is of groups, but not under `vmap`."""
    elements = math.prod(windows.outputs[0].type.shape[windows.params["axis"] + 2 :])
    if not (found := as_masked_load(left)):
        return elements // batch.extent
    inside = [atom for atom, weight in found[0].offset.terms if atom.axes == {batch} and weight < elements]
    return elements // math.prod(atom.extent_bound() for atom in inside)


def _prepared(product: _Product, batch: Axis, column: Axis, emitter: Emitter) -> _Product:
    """`product` with its right operand in a copy that runs along the depth, as wgmma needs of float32."""
    axes = batch, column, *[product.tap] * (product.tap in product.right.axes), product.depth
    copy = emitter.table(product.right, axes)
    return product._replace(right=Load(product.right.dtype, emitter.slots[copy], position(axes), None))


def _filled(product: _Product, channels: int, filled: int, emitter: Emitter) -> _Product | None:
    """`product` on a copy of its input that has `filled` channels, so that an image's three move as a vector."""
    for elements in (product.depth, product.row):
        if elements.extent % channels:
            continue
        pixel, channel = Axis("pixel", elements.extent // channels), Axis("channel", channels)
        split = Rewriter({elements: position((pixel, channel))})
        load, wanted = as_masked_load(split(product.left)) or (None, scalar.TRUE)
        if not load or channel in wanted.axes or (load.offset - channel.as_index()) % channels is not ZERO:
            continue
        source = emitter.slots.variables[load.slot]
        if source.type.size % channels:
            continue
        config = (0, 0, 0), (0, filled - channels, 0)
        copy = emitter.call(lambda x, by=config: pad(reshape(x, (x.size // channels, channels)), 0, by), source)  # type: ignore[misc]
        longer = Axis(elements.name, pixel.extent * filled)
        along = longer.as_index() % filled
        place = Rewriter({pixel: longer.as_index() // filled, channel: along})
        is_real = scalar.in_range(along, channels)
        start = (load.offset - channel.as_index()) // channels * filled
        read = place(Load(load.dtype, emitter.slots[copy], start + channel.as_index(), wanted))
        left = scalar.select(place(wanted), read, scalar.zero(load.dtype))
        if elements is product.depth:
            return product._replace(left=left, right=_masked(is_real, place(split(product.right))), depth=longer)
        return product._replace(left=left, row=longer, offset=place(split(product.offset)), guard=is_real)
    return None


def _with_taps(product: _Product, windows: Equation, channels: int) -> _Product | None:
    """`product` with the elements of the innermost `windows` as its taps, if those slide by one.

    The positions then run over the padded lines, and the few at the end of each line are computed in vain.
    """
    axis, size, spacing = (windows.params[name] for name in ("axis", "size", "dilation"))
    count, reach = windows.outputs[0].type.shape[axis], (size - 1) * spacing
    if not (channels and 1 < size <= _MOST_TAPS and reach <= min(_MOST_WASTE * count, LONGEST_REACH)):
        return None
    for positions, elements in itertools.permutations((product.row, product.depth)):
        if positions.extent % count or elements.extent % (size * channels):
            continue
        line, step, tap = Axis("line", positions.extent // count), Axis("step", count), Axis("tap", size)
        padded, rest = Axis(positions.name, line.extent * (count + reach)), Axis(elements.name, elements.extent // size)
        element = (rest.as_index() // channels * size + tap.as_index()) * channels + rest.as_index() % channels
        split = Rewriter({positions: position((line, step)), elements: element})
        down, along = padded.as_index() // (count + reach), padded.as_index() % (count + reach)
        left = Rewriter({line: down, step: along - tap.as_index() * spacing})(split(product.left))
        if tap in left.axes or not operands.moves_in_vectors(left, rest):
            continue
        place, is_real = Rewriter({line: down, step: along}), scalar.in_range(along, count)
        right, offset = place(split(product.right)), place(split(product.offset))
        guard = place(split(product.guard))
        if positions is product.row:
            return _Product(left, right, padded, rest, offset, scalar.all_of(guard, is_real), tap, spacing)
        return _Product(left, _masked(is_real, right), rest, padded, offset, guard, tap, spacing)
    return None


def _masked(condition: Scalar, value: Scalar) -> Scalar:
    return scalar.select(condition, only_where(condition, value), scalar.zero(value.dtype))


def _operand(graph: Graph, x: Value, at: Point, axes: Sequence[Axis]) -> Scalar:
    """`x[at]`, from the earliest array that has it in vectors along one of `axes`."""
    chain = operands.history(x, graph)
    for value in operands.readings(x, at, chain, graph, _steps_to_windows(chain)):
        if any(operands.moves_in_vectors(value, axis) for axis in axes):
            break
    return value
