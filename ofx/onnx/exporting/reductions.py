"""Rules for reductions, running sums and sorting."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ofx import Array, lax
from ofx import numpy as jnp
from ofx.core.ir import dtypes
from ofx.lax.primitives.combiners import composed
from ofx.lax.primitives.order_statistics import by_sorting
from ofx.onnx.exporting.writer import as_dtype, ints, moved, nodes, rule, signed, wide
from ofx.onnx.values import is_float, widened


def _kept(x: Array, axes: Sequence[int]) -> list[int]:
    return [size for axis, size in enumerate(x.shape) if axis not in axes]


def _pairwise(operation: str, x: Array, *, axes: Sequence[int]) -> Array:
    """Exact for any integer. ONNX Runtime's own reductions may saturate, pass through floats, or misorder int64."""
    combine = getattr(lax, operation, None) or getattr(lax, f"bitwise_{operation}")
    neutral, kept = jnp.asarray(dtypes.identity(operation, x.dtype), x.dtype), _kept(x, axes)
    if not x.size:
        return jnp.broadcast_to(neutral, kept)
    x = jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, math.prod(kept))
    while len(x) > 1:
        x = lax.pad(x, neutral, [(0, len(x) % 2, 0), (0, 0, 0)])
        x = combine(x[: len(x) // 2], x[len(x) // 2 :])
    return x.reshape(kept)


def _reduce(operator: str, operation: str, x: Array, *, axes: Sequence[int]) -> Array:
    if not axes:
        return x
    is_extreme = operation in ("max", "min")
    if not x.size or not (is_float(x) or (is_extreme and np.can_cast(x.dtype, np.int32))):
        return _pairwise(operation, x, axes=axes)
    result = moved(operator, wide(widened(x)), ints(axes), shape=_kept(x, axes), keepdims=0)
    # Whether a maximum passes NaN on is up to the runtime.
    return jnp.where(lax.reduce_or(x != x, axes), np.nan, result) if is_extreme and is_float(x) else result


def _logical(operation: str, extreme: Any, x: Array, *, axes: Sequence[int]) -> Array:
    return extreme(x, axes) if x.dtype == bool else _pairwise(operation, x, axes=axes)


rule("reduce_sum")(functools.partial(_reduce, "ReduceSum", "add"))
rule("reduce_prod")(functools.partial(_reduce, "ReduceProd", "mul"))
rule("reduce_max")(functools.partial(_reduce, "ReduceMax", "max"))
rule("reduce_min")(functools.partial(_reduce, "ReduceMin", "min"))
rule("reduce_and")(functools.partial(_logical, "and", lax.reduce_min))
rule("reduce_or")(functools.partial(_logical, "or", lax.reduce_max))
rule("reduce_xor")(functools.partial(_pairwise, "xor"))


@rule("cumsum")
def running_sum(x: Array, *, axis: int, reverse: bool) -> Array:
    return moved("CumSum", signed(widened(x)), ints(axis), shape=x.shape, reverse=int(reverse))


rule("associative_scan")(composed)
rule("order_statistics")(by_sorting)


def _sorting_keys(x: Array) -> list[Array]:
    if x.dtype == np.uint64:
        return [as_dtype(x, np.int64) ^ ints(np.iinfo(np.int64).min)]
    return [wide(x != x), jnp.where(x != x, 0, widened(x))] if is_float(x) else [wide(x)]


@rule("sort")
def sort(*operands: Array, axis: int, num_keys: int) -> Sequence[Array]:
    if not operands[0].size:
        return operands

    def permuted(x: Array, order: Array) -> Array:
        return moved("GatherElements", x, order, shape=x.shape, axis=axis)

    # TopK is stable, so sorting by each key in turn, the least significant first, sorts by all.
    order = lax.broadcasted_iota(jnp.int64, operands[0].shape, axis)
    for key in reversed([key for x in operands[:num_keys] for key in _sorting_keys(x)]):
        inputs = permuted(key, order), ints([key.shape[axis]])
        order = permuted(order, nodes("TopK", inputs, [key.type, order.type], axis=axis, largest=0)[1])
    return [permuted(x, order) for x in operands]
