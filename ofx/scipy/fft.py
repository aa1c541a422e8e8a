"""Discrete cosine transforms, of types 2 and 3, which invert each other."""

import math
from collections.abc import Sequence

import numpy as np

import ofx.numpy as jnp
from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.operands import canonical_axes
from ofx.lax.primitives.fourier import complex_dtype
from ofx.numpy.promotion import inexact

__all__ = ["dct", "dctn", "idct", "idctn"]


def _cosine(x: Array, type: int, n: int, norm: str | None, is_inverse: bool) -> Array:
    """Along the last axis, through a real transform of twice the length."""
    if x.dtype in dtypes.COMPLEX:
        return lax.complex(*[_cosine(part, type, n, norm, is_inverse) for part in (x.real, x.imag)])
    is_analysis = (type == 2) != is_inverse
    weights = np.exp(0.5j * np.pi * np.arange(n) / n)
    if norm == "ortho":
        weights[0] *= math.sqrt(0.5 if is_analysis else 2)
        weights /= math.sqrt(2 * n)
    elif (norm == "forward") != is_inverse:
        weights /= 2 * n
    x = lax.pad(x, basics.zero_like(x), [(0, 0, 0)] * (x.ndim - 1) + [(0, n - x.shape[-1], 0)])
    if is_analysis:
        return (jnp.fft.rfft(x, 2 * n)[..., :n] * jnp.asarray(2 * weights.conj(), complex_dtype(x.dtype))).real
    return jnp.fft.irfft(x * jnp.asarray(weights, complex_dtype(x.dtype)), 2 * n, norm="forward")[..., :n]


def _transform(
    a: ArrayLike, type: int, s: Sequence[int] | None, axes: Sequence[int] | None, norm: str | None, is_inverse: bool
) -> Array:
    if type not in (2, 3):
        raise NotImplementedError(f"Cosine transforms of types 2 and 3 are available, but not of type {type}.")
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f'norm is None, "backward", "ortho" or "forward", not {norm!r}.')
    x = inexact(a)
    axes = canonical_axes(range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes, x.ndim)
    lengths = [x.shape[axis] for axis in axes] if s is None else s
    if len(lengths) != len(axes) or min(lengths, default=1) < 1:
        raise ShapeError(f"A cosine transform needs a positive length for each of the axes {axes}, not {lengths}.")
    for axis, n in zip(axes, lengths):
        x = jnp.moveaxis(_cosine(jnp.moveaxis(x, axis, -1), type, n, norm, is_inverse), -1, axis)
    return x


def dct(x: ArrayLike, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The cosine transform along `axis`, which is first cut or padded to length `n`."""
    return _transform(x, type, None if n is None else [n], [axis], norm, False)


def idct(x: ArrayLike, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `dct`."""
    return _transform(x, type, None if n is None else [n], [axis], norm, True)


def dctn(
    x: ArrayLike,
    type: int = 2,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: str | None = None,
) -> Array:
    """The cosine transform along each of `axes`, by default all, which are first cut or padded to the shape `s`."""
    return _transform(x, type, s, axes, norm, False)


def idctn(
    x: ArrayLike,
    type: int = 2,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: str | None = None,
) -> Array:
    """The inverse of `dctn`."""
    return _transform(x, type, s, axes, norm, True)
