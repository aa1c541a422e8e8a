"""Fourier transforms. A complex tensor is a real one with a last axis of two."""

from typing import Any, Literal

import numpy as np

from ofx import Array, lax
from ofx import numpy as jnp
from ofx.onnx.operators.registry import operator
from ofx.onnx.values import Static, axis_in, integer, widened


def _joined(x: Array) -> Array:
    x = widened(x)
    return x[..., 0] if x.shape[-1] == 1 else lax.complex(x[..., 0], x[..., 1])


def _parts(z: Array, dtype: Any) -> Array:
    return jnp.stack([z.real, z.imag], -1).astype(dtype)


def phase(imaginary: Array, real: Array) -> Array:
    """The angle of a coefficient. That of a negative real one is pi, whichever zero the transform left."""
    return lax.atan2(jnp.where(imaginary == 0, 0, imaginary), real)


@operator("DFT")
def transform(
    x: Array, length: Static = None, axis: Static = None, *, opset: int, inverse: int = 0, onesided: int = 0
) -> Array:
    axis = axis_in((1 if opset < 20 else -2) if axis is None else integer(axis), x.ndim)
    length = None if length is None else integer(length)
    # The standard's tests want a coefficient that cancels to be within 1e-7 of zero, which float32 cannot give.
    z = _joined(x if inverse else x.astype(jnp.float64))
    if inverse and onesided:
        return jnp.fft.irfft(z, length, axis)[..., None].astype(x.dtype)
    z = (jnp.fft.ifft if inverse else jnp.fft.fft)(z, length, axis)
    return _parts(lax.slice_in_dim(z, 0, z.shape[axis] // 2 + 1, axis=axis) if onesided else z, x.dtype)


@operator("STFT", fixed=[2])
def short_time_transform(
    x: Array, step: Static, window: Array | None = None, length: Static = None, *, onesided: int = 1
) -> Array:
    length = integer(length) if length is not None else x.shape[1] if window is None else len(window)
    signal = _joined(x if x.ndim == 3 else x[..., None])
    frames = signal[:, np.arange(0, x.shape[1] - length + 1, integer(step))[:, None] + np.arange(length)]
    z = jnp.fft.fft(frames if window is None else frames * window)
    return _parts(z[..., : length // 2 + 1] if onesided else z, x.dtype)


@operator("com.microsoft.Rfft")
def real_transform(
    x: Array, *, signal_ndim: Literal[1, 2, 3] = 1, normalized: Literal[0] = 0, onesided: Literal[1] = 1
) -> Array:
    return _parts(jnp.fft.rfftn(widened(x), axes=tuple(range(-signal_ndim, 0))), x.dtype)


@operator("com.microsoft.Irfft")
def inverse_real_transform(
    x: Array, *, signal_ndim: Literal[1, 2, 3], normalized: Literal[0] = 0, onesided: Literal[1] = 1
) -> Array:
    return jnp.fft.irfftn(_joined(x), axes=tuple(range(-signal_ndim, 0))).astype(x.dtype)


@operator("com.microsoft.ComplexMul")
def complex_product(a: Array, b: Array) -> Array:
    return _parts(_joined(a) * _joined(b), a.dtype)


@operator("com.microsoft.ComplexMulConj")
def conjugate_product(a: Array, b: Array) -> Array:
    return _parts(_joined(a) * _joined(b).conj(), a.dtype)
