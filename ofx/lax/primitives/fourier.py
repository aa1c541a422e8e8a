"""Discrete Fourier transforms."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.sizes import variables_of
from ofx.core.ir.types import ArrayType, Shape
from ofx.core.sharding.factors import Factors, Shard
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.core.tracing.primitive import EAGER, Linear, Tangent, current_trace
from ofx.lax.across import fourier as across
from ofx.lax.across.cyclic import Cyclic, along_rows
from ofx.lax.operands import integers
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement
from ofx.lax.primitives.bits import power_of_two_near
from ofx.lax.primitives.routine import Routine

# The GPU libraries transform no more axes at once.
MAX_RANK = 3
_THREADED_SIZE = 2**16
# Fewer elements are more quickly gathered than transformed across devices.
_FEWEST_SPLIT = 256


class FftType(enum.IntEnum):
    """Which transform. The real ones keep only the frequencies from zero up, along the last axis."""

    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3

    @property
    def is_inverse(self) -> bool:
        return self in (FftType.IFFT, FftType.IRFFT)

    @property
    def is_real(self) -> bool:
        return self in (FftType.RFFT, FftType.IRFFT)

    @property
    def complex(self) -> "FftType":
        """The transform of complex numbers in the same direction."""
        return FftType.IFFT if self.is_inverse else FftType.FFT


def complex_dtype(dtype: dtypes.DType) -> dtypes.DType:
    return dtypes.complex128 if dtypes.real_part(dtype) == dtypes.float64 else dtypes.complex64


def halved(lengths: Shape) -> Shape:
    return (*lengths[:-1], lengths[-1] // 2 + 1)


class Fft(Routine):
    """Transforms the last axes, of these `lengths`, without scaling."""

    def batch_rank(self, x: ArrayType, *, lengths: Shape, **_: Any) -> int:  # type: ignore[override]
        return x.ndim - len(lengths)

    def infer(self, x: ArrayType, *, kind: FftType, lengths: Shape, **_: Any) -> ArrayType:
        if x.dtype not in ((dtypes.float32, dtypes.float64) if kind == FftType.RFFT else dtypes.COMPLEX):
            raise DTypeError(f"{kind.name} does not accept {x}.")
        if not 1 <= len(lengths) <= MAX_RANK or any(n < 1 for n in lengths):
            raise ShapeError(f"fft takes from 1 to {MAX_RANK} positive lengths, not {lengths}.")
        if x.shape[-len(lengths) :] != (halved(lengths) if kind == FftType.IRFFT else lengths):
            raise ShapeError(f"An {kind.name} of lengths {lengths} does not fit the last axes of {x}.")
        shape = x.shape[: -len(lengths)] + (halved(lengths) if kind == FftType.RFFT else lengths)
        return ArrayType(shape, dtypes.real_part(x.dtype) if kind == FftType.IRFFT else complex_dtype(x.dtype))

    def evaluate(self, x: np.ndarray, *, kind: FftType, lengths: Shape, **_: Any) -> np.ndarray:
        import scipy.fft

        transform = (scipy.fft.fftn, scipy.fft.ifftn, scipy.fft.rfftn, scipy.fft.irfftn)[kind]
        unscaled = "forward" if kind.is_inverse else "backward"
        return transform(x, lengths, norm=unscaled, workers=-1 if x.size >= _THREADED_SIZE else 1)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Tangent]:
        return self.bind(*primals, **params), self.bind(*tangents, **params)

    def transpose(self, cotangent: Array, x: Linear, *, kind: FftType, **params: Any) -> list[Tangent]:
        if kind in (FftType.FFT, FftType.IFFT):  # Their matrices are symmetric.
            return [self.bind(cotangent, kind=kind, **params)]
        # Each frequency that is kept stands for its mirror image too, unless it is its own.
        counts = basics.convert(2 - is_own_mirror(params["lengths"][-1]), dtypes.real_part(cotangent.dtype))
        if kind == FftType.RFFT:
            return [self.bind(lax.conj(cotangent) / counts, kind=FftType.IRFFT, **params)]
        return [lax.conj(self.bind(cotangent, kind=FftType.RFFT, **params)) * counts]

    def factors(self, x: ArrayType, *, lengths: Shape, **params: Any) -> Factors:  # type: ignore[override]
        if math.prod(lengths) < _FEWEST_SPLIT:
            return super().factors(x, lengths=lengths, **params)
        # Three all-to-alls, each of half the bytes of the operand and the result.
        axes = range(x.ndim - len(lengths), x.ndim)
        return Factors.aligned([x])._replace(traffic=dict.fromkeys(axes, lambda count: 1.5 / count))

    def on_shard(self, shard: Shard, x: Array, *, kind: FftType, lengths: Shape, **params: Any) -> Array:
        axes = range(x.ndim - len(lengths), x.ndim)
        if all(shard.count(axis) == 1 for axis in axes):
            return self.bind(x, kind=kind, lengths=lengths, **params)
        steps = [(axis, kind if axis == axes[-1] else kind.complex, size) for axis, size in zip(axes, lengths)]
        for axis, step, size in reversed(steps) if kind == FftType.RFFT else steps:
            rows = basics.move_axis(x, axis, 0)
            rows = (
                _of_split_rows(shard, axis, rows, step, size) if shard.count(axis) > 1 else _of_rows(rows, step, size)
            )
            x = basics.move_axis(rows, 0, axis)
        return x


class ScaledFft(Fft):
    """A transform over a `power` of its length.

    It scales first by a power of two, as its transpose does, lest only the sums overflow. The rest of the factor would
    round the operand, so that comes last.
    """

    is_routine = False

    def bind(self, *operands: Array, **params: Any) -> Array:
        is_plain = current_trace() is EAGER or not params["power"]
        return self.expand(*operands, **params) if is_plain else super().bind(*operands, **params)

    def evaluate(self, x: np.ndarray, *, lengths: Shape, **params: Any) -> np.ndarray:
        first, last = _scales(lengths, params["power"], x.dtype)
        return super().evaluate(x * first, lengths=lengths, **params) * last

    def expand(self, x: Array, *, kind: FftType, lengths: Shape, power: float) -> Array:
        if not power:
            return fft_p.bind(x, kind=kind, lengths=lengths)
        first, last = _scales(lengths, power, x.dtype)
        y = fft_p.bind(x * first, kind=kind, lengths=lengths)
        return y * last if variables_of(*lengths) or last != 1 else y


def _scales(lengths: Shape, power: float, dtype: dtypes.DType) -> tuple[Any, Any]:
    """A power of two, and the rest of the factor."""
    factor = math.prod(lengths) ** -power
    if variables_of(*lengths):
        first = power_of_two_near(factor := basics.convert(as_array(factor), dtypes.real_part(dtype)))
        return first, factor / first
    fraction, exponent = math.frexp(factor)
    return 2.0 ** (exponent - 1), 2 * fraction


def _of_rows(x: Array, kind: FftType, size: int) -> Array:
    last = x.ndim - 1
    return basics.move_axis(fft_p.bind(basics.move_axis(x, 0, last), kind=kind, lengths=(size,)), last, 0)


def _of_split_rows(shard: Shard, axis: int, x: Array, kind: FftType, size: int) -> Array:
    def local(x: Array, sign: int) -> Array:
        return _of_rows(x, FftType.FFT if sign < 0 else FftType.IFFT, len(x))

    cyclic = Cyclic(shard, axis, shard.whole_shape(0)[axis])
    x = basics.convert(cyclic.deal(x, across.rows_needed(size, cyclic.count)), complex_dtype(x.dtype))
    if kind == FftType.IRFFT:  # A frequency and its mirror image add up to twice the real part of one.
        frequencies = cyclic.numbers(len(x))
        x = lax.select(along_rows((frequencies == 0) | (frequencies * 2 == size), x), x, x + x)
    x = across.transform(cyclic, x, size, 1 if kind.is_inverse else -1, local)
    return cyclic.collect(lax.real(x) if kind == FftType.IRFFT else x, shard.shape[axis])


def is_own_mirror(length: int) -> Array:
    frequencies = movement.iota(dtypes.int32, length // 2 + 1)
    return (frequencies == 0) | (frequencies * 2 == length)


fft_p = Fft("fft")
scaled_fft_p = ScaledFft("scaled_fft")


def promoted(x: Array, kind: FftType) -> Array:
    """`x` in the dtype that a transform takes."""
    if kind != FftType.RFFT:
        return basics.convert(x, complex_dtype(dtypes.to_inexact(x.dtype)))
    if x.dtype in dtypes.COMPLEX:
        raise ValueError(f"A real transform takes real numbers, not {x.type}.")
    return basics.convert(x, dtypes.accumulator(dtypes.to_inexact(x.dtype)))


def fft(x: ArrayLike, fft_type: FftType | str, fft_lengths: Sequence[int]) -> Array:
    """The Fourier transform over the last axes, whose lengths as a signal are `fft_lengths`."""
    if isinstance(fft_type, str) and fft_type.upper() not in FftType.__members__:
        raise ValueError(f"fft_type is one of {list(FftType.__members__)}, not {fft_type!r}.")
    kind, lengths = FftType[fft_type.upper()] if isinstance(fft_type, str) else FftType(fft_type), integers(fft_lengths)
    x, power = promoted(as_array(x), kind), int(kind.is_inverse and 0 not in lengths)
    return scaled_fft_p.bind(x, kind=kind, lengths=lengths, power=power) if lengths else x
