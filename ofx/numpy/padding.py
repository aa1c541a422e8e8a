"""Extending arrays past their edges."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.operands import cast_input, known, replaced
from ofx.numpy import moments, quantiles, reductions
from ofx.numpy.arithmetic import round
from ofx.numpy.creation import linspace
from ofx.numpy.mapping import apply_along_axis
from ofx.numpy.promotion import operand
from ofx.numpy.shapes import broadcast_to, flip

_STATISTICS: dict[str, Any] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": moments.mean,
    "median": quantiles.median,
}
# Each mode's option, and its default.
_OPTIONS: dict[str, dict[str, Any]] = {
    "constant": {"constant_values": 0},
    "linear_ramp": {"end_values": 0},
    **{mode: {} for mode in ("edge", "wrap", "empty")},
    **{mode: {"reflect_type": "even"} for mode in ("reflect", "symmetric")},
    **{mode: {"stat_length": None} for mode in _STATISTICS},
}


def _per_side(values: Any, ndim: int) -> Any:
    """One value, a (before, after) pair, or a pair for each axis, as a pair for each axis."""
    if isinstance(values, Array):
        return broadcast_to(values, (ndim, 2))
    try:
        return np.broadcast_to(np.array(values, object), (ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(f"pad needs a number, a pair, or a pair for each of {ndim} axes, not {values}.") from None


def _beyond_end(x: Array, axis: int, count: int, mode: str, option: Any) -> Array:
    """The `count` elements that follow `x` along `axis`."""
    length, shape = x.shape[axis], replaced(x.shape, axis, count)
    if mode == "constant":
        return lax.full_like(x, option, shape=shape)
    if not length:
        raise ShapeError(f"pad cannot extend the empty axis {axis} of {x.type} in the mode {mode!r}.")
    edge = lax.index_in_dim(x, -1, axis)
    if mode == "linear_ramp":
        return flip(linspace(option, lax.squeeze(edge, (axis,)), count, False, dtype=x.dtype, axis=axis), axis)
    if mode in _STATISTICS:
        if option is not None and option < 1:
            raise ValueError(f"pad needs a stat_length of one or more, not {option}.")
        nearest = lax.slice_in_dim(x, -min(option or length, length), None, axis=axis)
        value = _STATISTICS[mode](nearest, axis, keepdims=True)
        return broadcast_to(cast_input(value if dtypes.is_inexact(x.dtype) else round(value), x.dtype), shape)
    if mode == "edge" or length == 1:
        return broadcast_to(edge, shape)
    piece = x if mode == "wrap" else lax.slice_in_dim(flip(x, axis), int(mode == "reflect"), None, axis=axis)
    piece = 2 * edge - piece if option == "odd" else piece
    if count <= piece.shape[axis]:
        return lax.slice_in_dim(piece, 0, count, axis=axis)
    further = _beyond_end(lax.concatenate([x, piece], axis), axis, count - piece.shape[axis], mode, option)
    return lax.concatenate([piece, further], axis)


def pad(array: ArrayLike, pad_width: Any, mode: str | Callable[..., Array] = "constant", **kwargs: Any) -> Array:
    """Extends each axis by (before, after) elements, in any of NumPy's named modes.

    A function `mode(vector, widths, axis, kwargs)` gets each line padded with zeros, and returns it filled in.
    `pad_width` is one width, one pair, or a pair for each axis. The default mode pads with `constant_values`, or zeros.

    >>> jnp.pad(jnp.array([1, 2, 3]), (1, 2), mode="edge")
    Array([1, 1, 2, 3, 3, 3], dtype=int32)
    """
    x = operand(array)
    widths = _per_side(known(pad_width, "The width to pad by"), x.ndim)
    if callable(mode):
        x = pad(x, pad_width)
        for axis, pair in enumerate(widths):
            x = apply_along_axis(mode, axis, x, tuple(pair), axis, kwargs)
        return x
    if mode not in _OPTIONS:
        raise ValueError(f"pad has no mode {mode!r}; the modes are {', '.join(_OPTIONS)}.")
    if not set(kwargs) <= set(_OPTIONS[mode]):
        raise ValueError(f"The mode {mode!r} of pad takes {list(_OPTIONS[mode])}, but got {list(kwargs)}.")
    if any(width < 0 for pair in widths for width in pair):
        raise ValueError(f"pad needs widths that are not negative, but got {pad_width}; lax.pad can also trim.")
    (option,) = {**_OPTIONS[mode], **kwargs}.values() or [0]
    if mode == "empty" or (mode == "constant" and not isinstance(option, list | tuple) and not np.ndim(option)):
        return lax.pad(x, cast_input(option, x.dtype, x.weak_type), [(*pair, 0) for pair in widths])
    for axis, ((before, after), (first, last)) in enumerate(zip(widths, _per_side(option, x.ndim))):
        head = [flip(_beyond_end(flip(x, axis), axis, before, mode, first), axis)] if before else []
        tail = [_beyond_end(x, axis, after, mode, last)] if after else []
        x = lax.concatenate([*head, x, *tail], axis)
    return x
