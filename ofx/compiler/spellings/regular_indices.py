"""Gathers whose indices are known and regular, as in `u[(i + 1) % n]` and `audio[hop * frames[:, None] + within]`.

They are slices or windows, which are read in vectors, and their gradients are sums that need no atomic updates.
"""

import itertools
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ofx.compiler.graph import Graph
from ofx.compiler.spellings.rules import is_zero, replace
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.program import Literal, Value
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Linear, Role
from ofx.lax.operands import other_axes, replaced
from ofx.lax.primitives import movement
from ofx.lax.primitives.indexing import gather_p, scatter_p
from ofx.lax.primitives.movement import dilated, iota_p, reshape_p
from ofx.lax.primitives.windows import windows_p

# Indices are worked out if they pick this many elements, are no more than this, and take no more than these steps.
_MANY_PICKED, _MOST_INDICES, _MOST_DEPTH = 2**16, 2**20, 16
_MOST_RUNS = 3


class _Runs(NamedTuple):
    """Indices that are these `runs`, one after another."""

    runs: Sequence[range]

    def take(self, x: Array, axis: int) -> Array:
        return movement.concatenate(
            [movement.slice_in_dim(x, run.start, run.stop, axis=axis) for run in self.runs], axis
        )

    def put(self, y: Array, axis: int, size: int) -> Array:
        parts = zip(movement.split(y, list(map(len, self.runs)), axis), self.runs)
        return reduce(
            basics.add, [movement.pad_in_dim(part, 0, axis, run.start, size - run.stop) for part, run in parts]
        )


class _Windows(NamedTuple):
    """Indices that are windows of the elements in `span`."""

    span: range
    params: dict[str, int]

    def take(self, x: Array, axis: int) -> Array:
        return windows_p.bind(_Runs([self.span]).take(x, axis), axis=axis, **self.params)

    def put(self, y: Array, axis: int, size: int) -> Array:
        shape = replaced(replaced(y.shape, axis + 1), axis, len(self.span))
        (x,) = windows_p.transpose(y, Linear(y.type.with_shape(shape)), axis=axis, **self.params)
        return _Runs([self.span]).put(x, axis, size)


def slice_at_regular_indices(graph: Graph, target: Target) -> None:
    known: dict[Value, np.ndarray | None] = {}
    # Adding zeros to these changes nothing, since they have no -0.0.
    sums = set[Value]()
    for equation in graph.program.equations:
        primitive, inputs, params, outputs, line = equation
        if primitive not in (gather_p, scatter_p) or len(params["axes"]) > 1 or params["batch"]:
            continue
        (axis,), x, index = params["axes"], inputs[0], inputs[-1]
        if (outputs[0] if primitive is gather_p else inputs[1]).type.size < _MANY_PICKED or index.type.ndim > 2:
            continue
        is_sum = params.get("combine") == "add" and dtypes.is_inexact(x.type.dtype) and (x in sums or is_zero(graph, x))
        values = _known(graph, index, known, _MOST_DEPTH) if primitive is gather_p or is_sum else None
        if values is not None and (pattern := _pattern(values.astype(np.int64), x.type.shape[axis])):
            replace(graph, outputs, partial(_added if is_sum else _taken, pattern, axis), inputs[:-1], line)
            sums.update(outputs if is_sum else ())


def _known(graph: Graph, x: Value, known: dict[Value, np.ndarray | None], depth: int) -> np.ndarray | None:
    """The integers `x`, if a few operations make them from nothing."""
    if x.type.dtype.kind not in "biu" or x.type.size > _MOST_INDICES:
        return None
    if isinstance(x, Literal):
        return x.value
    if x not in known and depth and (maker := graph.definitions.get(x)):
        primitive, inputs, params, _, _ = maker
        is_simple = primitive in (iota_p, reshape_p, basics.broadcast_in_dim_p) or primitive.role is Role.ELEMENTWISE
        found = (_known(graph, y, known, depth - 1) for y in inputs if is_simple)
        operands = list(itertools.takewhile(lambda value: value is not None, found))
        with np.errstate(all="ignore"):
            is_known = is_simple and not primitive.multiple_results and len(operands) == len(inputs)
            known[x] = np.asarray(primitive.evaluate(*operands, **params)) if is_known else None
    return known.get(x)


def _pattern(index: np.ndarray, size: int) -> _Runs | _Windows | None:
    if not index.ndim or min(index.shape) < 2 or index.min() < 0 or index.max() >= size:
        return None
    if index.ndim == 1:
        breaks = np.flatnonzero(np.diff(index) != 1) + 1
        pieces = np.split(index, breaks) if len(breaks) < _MOST_RUNS else []
        return _Runs([range(int(piece[0]), int(piece[-1]) + 1) for piece in pieces]) if pieces else None
    (count, width), start = index.shape, int(index[0, 0])
    stride, dilation = int(index[1, 0]) - start, int(index[0, 1]) - start
    regular = start + stride * np.arange(count)[:, None] + dilation * np.arange(width)
    if min(stride, dilation) < 1 or (index != regular).any():
        return None
    span = range(start, start + (count - 1) * stride + dilated(width, dilation))
    return _Windows(span, {"size": width, "stride": stride, "dilation": dilation})


def _index_axes_first(ndim: int, axis: int, pattern: _Runs | _Windows) -> tuple[int, ...]:
    picked = (axis, axis + 1) if isinstance(pattern, _Windows) else (axis,)
    return picked + other_axes(ndim, picked)


def _taken(pattern: _Runs | _Windows, axis: int, x: Array) -> list[Array]:
    y = pattern.take(x, axis)
    return [basics.transpose(y, _index_axes_first(y.ndim, axis, pattern))]


def _added(pattern: _Runs | _Windows, axis: int, x: Array, updates: Array) -> list[Array]:
    wide, order = dtypes.accumulator(x.dtype), basics.inverse(_index_axes_first(updates.ndim, axis, pattern))
    total = pattern.put(basics.convert(basics.transpose(updates, order), wide), axis, x.shape[axis])
    return [basics.convert(basics.add(basics.convert(x, wide), total), x.dtype)]
