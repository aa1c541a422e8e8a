"""A convolution with a few output channels, as a network's last layer is, multiplies first and shifts afterwards.

Its taps then stand in for the columns that the matrix cores lack, and the input is read once. On a CPU, a small filter
of one channel becomes a sum of shifts, which reads through a periodic padding that windows would need stored.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce

from ofx.compiler.graph import Graph
from ofx.compiler.passes.movement import reshape, unstack_last
from ofx.compiler.spellings.rules import is_large_product, replace
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Value
from ofx.core.ir.types import ArrayType, Shape
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.primitives import movement
from ofx.lax.primitives.elementwise import mul_p
from ofx.lax.primitives.products import dot_general_p
from ofx.lax.primitives.windows import window_count, windows_p

_MOST_OUTPUTS, _MOST_TAPS = 4, 49
# With more taps or shorter rows, choosing among the pieces of a padding at the edges costs more than a copy.
_STENCIL_TAPS, _STENCIL_ROW = 9, 256


def multiply_before_shifting(graph: Graph, target: Target) -> None:
    for product in filter(is_large_product, graph.program.equations):
        (rows, kernel), params = product.inputs, product.params
        is_plain = params["contracting"] == ((rows.type.ndim - 1,), (0,)) and not params["batch"][0]
        if not (is_plain and kernel.type.ndim == 2 and (windows := _windows_of(graph, rows))):
            continue
        x, taps = windows[-1].inputs[0], math.prod(step.params["size"] for step in windows)
        # The table of all taps must be no larger than the input.
        is_small = taps * kernel.type.shape[1] * 4 <= x.type.shape[-1] * x.type.dtype.itemsize
        if target.machine and is_small and 1 < taps <= _MOST_TAPS and kernel.type.shape[1] <= _MOST_OUTPUTS:
            replace(graph, product.outputs, partial(_by_taps, product, windows), (x, kernel), product.line)
        elif target.vector_bytes and kernel.type.size == taps <= _STENCIL_TAPS and x.type.shape[-2] >= _STENCIL_ROW:
            replace(graph, product.outputs, partial(_as_stencil, product, windows), (x, kernel), product.line)


def _windows_of(graph: Graph, rows: Value) -> list[Equation]:
    """Those along each spatial axis in turn, if `rows` is `[batch, *positions, taps * channels]` with strides of 1."""
    rank, found = rows.type.ndim - 2, list[Equation]()
    step = graph.definitions.get(rows)
    if (
        not step
        or step.primitive is not movement.reshape_p
        or step.inputs[0].type.shape[: rank + 1] != rows.type.shape[:-1]
    ):
        return []
    step = graph.definitions.get(step.inputs[0])
    if rank > 1:
        order = (0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1)
        if not step or step.primitive is not basics.transpose_p or step.params["permutation"] != order:
            return []
        step = graph.definitions.get(step.inputs[0])
    for axis in range(1, rank + 1):
        if not step or step.primitive is not windows_p or (step.params["axis"], step.params["stride"]) != (axis, 1):
            return []
        found.append(step)
        step = graph.definitions.get(step.inputs[0])
    return found if found and found[-1].inputs[0].type.ndim == rank + 2 else []


def _shifts(windows: Sequence[Equation], x: Array) -> list[tuple[Shape, Shape]]:
    """For each tap, where what it meets of `x` starts and ends along the spatial axes."""
    sizes, dilations = ([step.params[name] for step in windows] for name in ("size", "dilation"))
    counts = [window_count(length, size, 1, by) for length, size, by in zip(x.shape[1:], sizes, dilations)]
    corners = itertools.product(*[range(0, size * by, by) for size, by in zip(sizes, dilations)])
    return [(starts, tuple(map(sum, zip(starts, counts)))) for starts in corners]


def _by_taps(product: Equation, windows: Sequence[Equation], x: Array, kernel: Array) -> list[Array]:
    shifts, dtype = _shifts(windows, x), product.outputs[0].type.dtype
    params = product.params | {"contracting": ((1,), (x.ndim - 1,)), "dtype": dtypes.accumulator(dtype)}
    table = dot_general_p.bind(reshape(kernel, (len(shifts), x.shape[-1], kernel.shape[1])), x, **params)
    terms = [
        movement.slice(table, (tap, 0, 0, *starts), (tap + 1, *table.shape[1:3], *limits))
        for tap, (starts, limits) in enumerate(shifts)
    ]
    total = movement.squeeze(reduce(basics.add, terms), (0,))
    return [basics.convert(basics.move_axis(total, 0, total.ndim - 1), dtype)]


def _as_stencil(product: Equation, windows: Sequence[Equation], x: Array, kernel: Array) -> list[Array]:
    result = product.outputs[0].type
    wide = dtypes.accumulator(dtypes.promote((x.dtype, False), (result.dtype, False))[0])
    total = basics.zeros(ArrayType(result.shape, wide))
    weights = unstack_last(reshape(basics.convert(kernel, wide), (kernel.size,)))
    for (starts, limits), weight in zip(_shifts(windows, x), weights):
        shifted = basics.convert(movement.slice(x, (0, *starts, 0), (len(x), *limits, 1)), wide)
        total = basics.add(total, mul_p.bind(shifted, weight))
    return [basics.convert(total, result.dtype)]
