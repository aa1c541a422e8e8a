"""Convolution and correlation of arrays with any number of axes."""

from collections.abc import Sequence
from typing import Any

import ofx.numpy as jnp
from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.operands import canonical_axes
from ofx.numpy.promotion import promote_inexact, restored, widened


def _operands(in1: ArrayLike, in2: ArrayLike, ndim: int | None = None) -> list[Array]:
    x, y = promote_inexact(in1, in2)
    if x.ndim != y.ndim or ndim not in (None, x.ndim) or not (x.size and y.size):
        raise ShapeError(
            f"Expected arrays of {ndim or 'equally many'} axes, none empty, but got {x.type} and {y.type}."
        )
    return [x, y]


def _spans(first: Sequence[int], second: Sequence[int], mode: str) -> list[tuple[int, int]]:
    """The start and length, along each axis, of the part of the full convolution that `mode` asks for."""
    pairs = list(zip(first, second))
    if mode == "full":
        return [(0, n + k - 1) for n, k in pairs]
    if mode == "same":
        return [((k - 1) // 2, n) for n, k in pairs]
    if mode != "valid":
        raise ValueError(f"mode is 'full', 'same' or 'valid', not {mode!r}.")
    if any(n < k for n, k in pairs) and any(n > k for n, k in pairs):
        raise ShapeError(f"With mode='valid', one array must fit inside the other, but they are {first} and {second}.")
    return [(min(n, k) - 1, abs(n - k) + 1) for n, k in pairs]


def _direct(x: Array, y: Array, spans: Sequence[tuple[int, int]], precision: Any) -> Array:
    x, kernel = (y, x) if y.size > x.size else (x, y)
    margins = [(k - 1 - start, start + length - n) for n, k, (start, length) in zip(x.shape, kernel.shape, spans)]
    operands = x[None, None], jnp.flip(kernel)[None, None]
    return lax.conv_general_dilated(*operands, (1,) * x.ndim, margins, precision=precision)[0, 0]


def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Sequence[int] | None = None) -> Array:
    """`convolve` by Fourier transforms, along `axes`. The other axes broadcast."""
    x, y = _operands(in1, in2)
    chosen = canonical_axes(range(x.ndim) if axes is None else axes, x.ndim)
    axes = [axis for axis in chosen if x.shape[axis] > 1 and y.shape[axis] > 1]
    first, second = ([z.shape[axis] for axis in axes] for z in (x, y))
    sizes = [n + k - 1 for n, k in zip(first, second)]
    forward, back = (jnp.fft.fftn, jnp.fft.ifftn) if x.dtype.kind == "c" else (jnp.fft.rfftn, jnp.fft.irfftn)
    full = back(forward(widened(x), sizes, axes) * forward(widened(y), sizes, axes), sizes, axes) if axes else x * y
    spans = dict(zip(axes, _spans(first, second, mode)))
    if mode == "same":
        spans = {axis: ((full.shape[axis] - n) // 2, n) for axis, n in enumerate(x.shape)}
    for axis, (start, length) in spans.items():
        full = lax.slice_in_dim(full, start, start + length, axis=axis)
    return restored(full, x)


def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", precision: Any = None) -> Array:
    """The convolution: all of it, the middle with the shape of `in1` ("same"), or what needs no padding ("valid")."""
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f"method is 'auto', 'direct' or 'fft', not {method!r}.")
    x, y = _operands(in1, in2)
    return fftconvolve(x, y, mode) if method == "fft" else _direct(x, y, _spans(x.shape, y.shape, mode), precision)


def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", precision: Any = None) -> Array:
    """`convolve` with `in2` reversed and conjugated."""
    return convolve(in1, jnp.flip(in2).conj(), mode, method, precision)


def _planar(x: Array, y: Array, spans: Any, boundary: str, fillvalue: float, precision: Any) -> Array:
    paddings = {"fill": {"constant_values": fillvalue}, "wrap": {"mode": "wrap"}, "symm": {"mode": "symmetric"}}
    if boundary not in paddings:
        raise ValueError(f"boundary is 'fill', 'wrap' or 'symm', not {boundary!r}.")
    if boundary != "fill" or fillvalue != 0:
        x = jnp.pad(x, [(k - 1, k - 1) for k in y.shape], **paddings[boundary])  # type: ignore[arg-type]
        spans = [(start + k - 1, length) for k, (start, length) in zip(y.shape, spans)]
    return _direct(x, y, spans, precision)


def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    precision: Any = None,
) -> Array:
    """`convolve` for matrices. Beyond its edges `in1` is `fillvalue`, or repeats ("wrap"), or is mirrored ("symm")."""
    x, y = _operands(in1, in2, 2)
    return _planar(x, y, _spans(x.shape, y.shape, mode), boundary, fillvalue, precision)


def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    precision: Any = None,
) -> Array:
    """`correlate` for matrices, with the boundaries of `convolve2d`."""
    x, y = _operands(in1, in2, 2)
    spans = [(k // 2, n) for n, k in zip(x.shape, y.shape)] if mode == "same" else _spans(x.shape, y.shape, mode)
    return _planar(x, jnp.flip(y).conj(), spans, boundary, fillvalue, precision)
