"""Discrete Fourier transforms."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType, Shape
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.core.tracing.primitive import Linear, Tangent
from ofx.lax.operands import integers
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement
from ofx.lax.primitives.routine import Routine

# The GPU libraries transform no more axes at once.
MAX_RANK = 3
_THREADED_SIZE = 2**16


class FftType(enum.IntEnum):
    """Which transform. The real ones keep only the frequencies from zero up, along the last axis."""

    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3


def complex_dtype(dtype: dtypes.DType) -> dtypes.DType:
    return dtypes.complex128 if dtypes.real_part(dtype) == dtypes.float64 else dtypes.complex64


def _halved(lengths: Shape) -> Shape:
    return (*lengths[:-1], lengths[-1] // 2 + 1)


class Fft(Routine):
    """Transforms the last axes, of these `lengths`, without scaling. `is_hermitian` vouches for an IRFFT's operand."""

    def batch_rank(self, x: ArrayType, *, lengths: Shape, **_: Any) -> int:  # type: ignore[override]
        return x.ndim - len(lengths)

    def infer(self, x: ArrayType, *, kind: FftType, lengths: Shape, **_: Any) -> ArrayType:
        if x.dtype not in ((dtypes.float32, dtypes.float64) if kind == FftType.RFFT else dtypes.COMPLEX):
            raise DTypeError(f"{kind.name} does not accept {x}.")
        if not 1 <= len(lengths) <= MAX_RANK or min(lengths) < 1:
            raise ShapeError(f"fft takes from 1 to {MAX_RANK} positive lengths, not {lengths}.")
        if x.shape[-len(lengths) :] != (_halved(lengths) if kind == FftType.IRFFT else lengths):
            raise ShapeError(f"An {kind.name} of lengths {lengths} does not fit the last axes of {x}.")
        shape = x.shape[: -len(lengths)] + (_halved(lengths) if kind == FftType.RFFT else lengths)
        return ArrayType(shape, dtypes.real_part(x.dtype) if kind == FftType.IRFFT else complex_dtype(x.dtype))

    def evaluate(self, x: np.ndarray, *, kind: FftType, lengths: Shape, **_: Any) -> np.ndarray:
        import scipy.fft

        transform = (scipy.fft.fftn, scipy.fft.ifftn, scipy.fft.rfftn, scipy.fft.irfftn)[kind]
        unscaled = "forward" if kind in (FftType.IFFT, FftType.IRFFT) else "backward"
        return transform(x, lengths, norm=unscaled, workers=-1 if x.size >= _THREADED_SIZE else 1)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Tangent]:
        return self.bind(*primals, **params), self.bind(*tangents, **params)

    def transpose(self, cotangent: Array, x: Linear, *, kind: FftType, lengths: Shape, **_: Any) -> list[Tangent]:
        if kind in (FftType.FFT, FftType.IFFT):  # Their matrices are symmetric.
            return [self.bind(cotangent, kind=kind, lengths=lengths)]
        # Each frequency that is kept stands for its mirror image too, unless it is its own.
        counts = basics.convert(2 - _is_own_mirror(lengths[-1]), dtypes.real_part(cotangent.dtype))
        if kind == FftType.RFFT:
            return [self.bind(lax.conj(cotangent) / counts, kind=FftType.IRFFT, lengths=lengths)]
        return [lax.conj(self.bind(cotangent, kind=FftType.RFFT, lengths=lengths)) * counts]

    def expand(self, x: Array, *, kind: FftType, lengths: Shape, is_hermitian: bool = False) -> Any:
        if kind != FftType.IRFFT or is_hermitian:
            return NotImplemented
        # NumPy ignores the part of a spectrum that no real signal has. On a GPU it would make the result undefined.
        mirrored = lax.conj(x)
        for axis in range(x.ndim - len(lengths), x.ndim - 1):
            first, rest = (movement.slice_in_dim(mirrored, i, j, axis=axis) for i, j in ((0, 1), (1, None)))
            mirrored = movement.concatenate([first, movement.rev(rest, (axis,))], axis)
        on_edge = basics.broadcast_to(_is_own_mirror(lengths[-1]), x.shape)
        return self.bind(
            lax.select(on_edge, x * 0.5 + mirrored * 0.5, x), kind=kind, lengths=lengths, is_hermitian=True
        )


def _is_own_mirror(length: int) -> Array:
    frequencies = movement.iota(dtypes.int32, length // 2 + 1)
    return (frequencies == 0) | (frequencies * 2 == length)


fft_p = Fft("fft")


def unscaled_fft(x: Array, kind: FftType, lengths: Shape) -> Array:
    if kind != FftType.RFFT:
        x = basics.convert(x, complex_dtype(dtypes.to_inexact(x.dtype)))
    elif x.dtype in dtypes.COMPLEX:
        raise ValueError(f"A real transform takes real numbers, not {x.type}.")
    else:
        x = basics.convert(x, dtypes.accumulator(dtypes.to_inexact(x.dtype)))
    return fft_p.bind(x, kind=kind, lengths=lengths) if lengths else x


def fft(x: ArrayLike, fft_type: FftType | str, fft_lengths: Sequence[int]) -> Array:
    """The Fourier transform over the last axes, whose lengths as a signal are `fft_lengths`."""
    if isinstance(fft_type, str) and fft_type.upper() not in FftType.__members__:
        raise ValueError(f"fft_type is one of {list(FftType.__members__)}, not {fft_type!r}.")
    kind, lengths = FftType[fft_type.upper()] if isinstance(fft_type, str) else FftType(fft_type), integers(fft_lengths)
    result = unscaled_fft(as_array(x), kind, lengths)
    return result * (1 / math.prod(lengths)) if kind in (FftType.IFFT, FftType.IRFFT) else result
