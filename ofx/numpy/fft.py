"""Discrete Fourier transforms. `norm` says which direction is scaled: "backward", "forward", or both for "ortho"."""

from collections.abc import Callable, Sequence
from typing import Any

from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.operands import canonical_axes, integers
from ofx.lax.primitives.fourier import MAX_RANK, FftType, promoted, scaled_fft_p
from ofx.lax.primitives.operation import named
from ofx.numpy.arithmetic import conjugate
from ofx.numpy.creation import arange, asarray
from ofx.numpy.promotion import operand
from ofx.numpy.shapes import moveaxis, roll

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

# The power of the length that the forward transform is divided by.
_FORWARD_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


def _along(x: Array, kind: FftType, axes: Sequence[int], lengths: Sequence[int], power: float) -> Array:
    last = range(-len(axes), 0)
    y = scaled_fft_p.bind(moveaxis(x, axes, last), kind=kind, lengths=tuple(lengths), power=power)
    return moveaxis(y, last, axes)


def _transform(kind: FftType, a: ArrayLike, s: Any, axes: Any, norm: str | None, is_inverse: bool) -> Array:
    x = operand(a)
    if norm not in _FORWARD_POWERS:
        raise ValueError(f'norm is None, "backward", "ortho" or "forward", not {norm!r}.')
    axes = canonical_axes(range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes, x.ndim)
    lengths = [x.shape[axis] for axis in axes] if s is None else list(integers(s))
    if not axes:
        return x if kind.is_real else promoted(x, kind)
    if kind == FftType.IRFFT and s is None:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if s is None and 0 in lengths and kind in (FftType.FFT, FftType.IFFT):
        return promoted(x, kind)
    if len(lengths) != len(axes) or any(n < 1 for n in lengths):
        raise ShapeError(f"A Fourier transform needs a positive length for each of the axes {axes}, not {lengths}.")
    power = 1 - _FORWARD_POWERS[norm] if is_inverse else _FORWARD_POWERS[norm]
    x = promoted(x, kind)
    sizes = dict(zip(axes, lengths)) | ({axes[-1]: lengths[-1] // 2 + 1} if kind == FftType.IRFFT else {})
    margins = [(0, sizes.get(axis, size) - size, 0) for axis, size in enumerate(x.shape)]
    if any(high != 0 for _, high, _ in margins):
        x = lax.pad(x, basics.zero_like(x), margins)
    # A few axes at a time, of which only the last group can be real: it comes first forwards, and last backwards.
    groups = [slice(max(stop - MAX_RANK, 0), stop) for stop in range(len(axes), 0, -MAX_RANK)]
    for group in groups[:: -1 if kind == FftType.IRFFT else 1]:
        x = _along(x, kind if group.stop == len(axes) else kind.complex, axes[group], lengths[group], power)
    return x


def _family(kind: FftType, what: str) -> list[Callable[..., Array]]:
    is_inverse, name = kind.is_inverse, kind.name.lower()

    def one(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
        return _transform(kind, a, None if n is None else (n,), (axis,), norm, is_inverse)

    def two(a: ArrayLike, s: Any = None, axes: Sequence[int] = (-2, -1), norm: str | None = None) -> Array:
        if len(axes) != 2:
            raise ShapeError(f"{name}2 takes two axes, not {axes}.")
        return _transform(kind, a, s, axes, norm, is_inverse)

    def many(a: ArrayLike, s: Any = None, axes: Sequence[int] | None = None, norm: str | None = None) -> Array:
        return _transform(kind, a, s, axes, norm, is_inverse)

    return [
        named(one, name, f"{what} along one axis, for a signal of length `n`."),
        named(two, f"{name}2", f"{what} over two axes, for a signal of shape `s`."),
        named(many, f"{name}n", f"{what} over `axes`, by default all, for a signal of shape `s`."),
    ]


fft, fft2, fftn = _family(FftType.FFT, "The Fourier transform")
ifft, ifft2, ifftn = _family(FftType.IFFT, "The inverse Fourier transform")
rfft, rfft2, rfftn = _family(FftType.RFFT, "The half of a real signal's spectrum that is not redundant,")
irfft, irfft2, irfftn = _family(FftType.IRFFT, "The real signal with a given half spectrum,")


def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The real spectrum of a Hermitian signal of length `n`, of which `a` is the first half."""
    return _transform(FftType.IRFFT, conjugate(a), None if n is None else (n,), (axis,), norm, False)


def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The first half of the Hermitian signal that has the real spectrum `a`."""
    return conjugate(_transform(FftType.RFFT, a, None if n is None else (n,), (axis,), norm, True))


def _frequencies(steps: Array, n: int, d: Any, dtype: Any, device: Any) -> Array:
    if isinstance(d, list | tuple):
        raise ValueError(f"The spacing d is one number, not {d}.")
    return asarray(asarray(steps, dtype or dtypes.named(float)) / (d * n), dtype, device=device)


def fftfreq(n: int, d: ArrayLike = 1.0, *, dtype: Any = None, device: Any = None) -> Array:
    """The frequency of each element of `fft`'s result, for `n` samples that are `d` apart."""
    return _frequencies((arange(n) + n // 2) % n - n // 2, n, d, dtype, device)


def rfftfreq(n: int, d: ArrayLike = 1.0, *, dtype: Any = None, device: Any = None) -> Array:
    """The frequency of each element of `rfft`'s result, for `n` samples that are `d` apart."""
    return _frequencies(arange(n // 2 + 1), n, d, dtype, device)


def _shifted(x: Array, axes: Any, direction: int) -> Array:
    for axis in range(x.ndim) if axes is None else canonical_axes(axes, x.ndim):
        x = roll(x, direction * (x.shape[axis] // 2), axis)
    return x


def fftshift(x: ArrayLike, axes: Any = None) -> Array:
    """Moves the zero frequency to the middle of `axes`, by default all."""
    return _shifted(operand(x), axes, 1)


def ifftshift(x: ArrayLike, axes: Any = None) -> Array:
    """Undoes `fftshift`."""
    return _shifted(operand(x), axes, -1)
