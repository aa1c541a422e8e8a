"""Reductions and running totals."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ofx import Array, lax
from ofx import numpy as jnp
from ofx.onnx.operators.registry import operator
from ofx.onnx.values import Static, axis_in, integer, integers, is_float, widened

Axes = tuple[int, ...]


def _real(x: Array) -> Array:
    return x if is_float(x) else x.astype(jnp.float64)


def _mean(x: Array, axes: Axes) -> Array:
    if not x.size:  # The standard leaves this open, and ONNX Runtime gives zero.
        return lax.reduce_sum(x, axes)
    if is_float(x):
        return jnp.mean(x, axes)
    total = lax.reduce_sum(x.astype(f"{x.dtype.kind}8"), axes)  # The mean fits the dtype where the sum may not.
    return lax.div(total, math.prod(x.shape[axis] for axis in axes))


def _extreme(x: Array, axes: Axes, largest: bool) -> Array:
    """Of no elements at all, this is the type's lowest or highest value."""
    limits: Any = (-np.inf, np.inf) if is_float(x) else (False, True)
    if jnp.issubdtype(x.dtype, jnp.integer):
        limits = jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max
    initial = None if x.size else jnp.asarray(limits[not largest], x.dtype)
    return (jnp.max if largest else jnp.min)(x, axes, initial=initial)


def peak_and_excess(x: Array, axes: Axes) -> tuple[Array, Array]:
    """The log-sum-exp as two terms, which keep their axes. The second has all its digits even when it is tiny."""
    peak = lax.stop_gradient(_extreme(x, axes, largest=True))
    peak = jnp.expand_dims(jnp.where(jnp.isfinite(peak), peak, 0), axes)
    is_peak = (x == peak).astype(x.dtype)
    others = jnp.sum(lax.exp(x - peak) - is_peak, axes, keepdims=True)
    return peak, lax.log1p(others + (jnp.sum(is_peak, axes, keepdims=True) - 1))


def _reduction(name: str, function: Callable[[Array, Axes], Array]) -> None:
    @operator(f"Reduce{name}")
    def apply(x: Array, axes: Static = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        chosen = tuple(sorted({axis_in(axis, x.ndim) for axis in integers(() if axes is None else axes)}))
        chosen = chosen if chosen or noop_with_empty_axes else tuple(range(x.ndim))
        result = function(widened(x), chosen).astype(x.dtype)
        return jnp.expand_dims(result, chosen) if keepdims else result


_reduction("Sum", lax.reduce_sum)
_reduction("Prod", lax.reduce_prod)
_reduction("Mean", _mean)
_reduction("Max", lambda x, axes: _extreme(x, axes, largest=True))
_reduction("Min", lambda x, axes: _extreme(x, axes, largest=False))
_reduction("L1", lambda x, axes: lax.reduce_sum(jnp.abs(x), axes))
_reduction("L2", lambda x, axes: lax.sqrt(lax.reduce_sum(lax.square(_real(x)), axes)))
_reduction("SumSquare", lambda x, axes: lax.reduce_sum(lax.square(x), axes))
_reduction("LogSum", lambda x, axes: lax.log(lax.reduce_sum(_real(x), axes)))
_reduction("LogSumExp", lambda x, axes: jnp.add(*peak_and_excess(_real(x), axes)).squeeze(axes))


def _position(name: str, function: Callable[..., Array]) -> None:
    @operator(name)
    def apply(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        place = function(jnp.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return (x.shape[axis] - 1 - place if select_last_index else place).astype(jnp.int64)


_position("ArgMax", jnp.argmax)
_position("ArgMin", jnp.argmin)


def _running(name: str, function: Callable[..., Array], neutral: int) -> None:
    @operator(name)
    def apply(x: Array, axis: Static, *, exclusive: int = 0, reverse: int = 0) -> Array:
        axis = axis_in(integer(axis), x.ndim)
        if exclusive and x.size:
            shift = (-1, 1, 0) if reverse else (1, -1, 0)
            x = lax.pad(x, jnp.asarray(neutral, x.dtype), [shift if i == axis else (0, 0, 0) for i in range(x.ndim)])
        return function(x, axis, bool(reverse))


_running("CumSum", lax.cumsum, 0)
_running("CumProd", lax.cumprod, 1)


@operator("LogCumSumExp")
def log_cumulative_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return lax.cumlogsumexp(widened(x), axis_in(axis, x.ndim)).astype(x.dtype)
