"""Spectra of overlapping, windowed segments of a signal."""

import importlib
import itertools
from typing import Any, NamedTuple

import numpy as np

import ofx.numpy as jnp
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.operands import canonical_axis
from ofx.numpy.promotion import inexact, promote_inexact, widened

_EXTENSIONS: dict[str, Any] = {
    "zeros": {},
    "constant": {"mode": "edge"},
    "even": {"mode": "reflect"},
    "odd": {"mode": "reflect", "reflect_type": "odd"},
}


def detrend(data: ArrayLike, axis: int = -1, type: str = "linear", bp: Any = 0, overwrite_data: None = None) -> Array:
    """`data` less its mean ("constant"), or less the lines that fit best between the breakpoints `bp`."""
    x = inexact(data)
    if type not in ("linear", "constant"):
        raise ValueError(f"The type of a trend is 'linear' or 'constant', not {type!r}.")
    if type == "constant":
        return x - x.mean(axis, keepdims=True)
    rows, pieces = jnp.moveaxis(x, axis, -1), []
    edges = np.unique(np.r_[0, bp, rows.shape[-1]]).astype(int).tolist()
    if edges[0] < 0 or edges[-1] > rows.shape[-1]:
        raise ValueError(f"Breakpoints must lie between 0 and {rows.shape[-1]}, but got {bp}.")
    for start, end in itertools.pairwise(edges):
        level, ramp = detrend(rows[..., start:end], type="constant"), np.linspace(-1, 1, end - start)
        unit = jnp.asarray(ramp / np.linalg.norm(ramp), x.dtype)
        pieces.append(level - (level * unit).sum(-1, keepdims=True) * unit)
    return jnp.moveaxis(jnp.concatenate(pieces, -1), -1, axis)


class _Segments(NamedTuple):
    window: Array
    step: int
    nfft: int

    def places(self, count: int) -> Array:
        return jnp.arange(count)[:, None] * self.step + jnp.arange(self.window.size)

    def spectra(self, x: Array, trend: Any, is_onesided: bool) -> Array:
        """The transforms along the last axis, as (..., segment, frequency)."""
        pieces = x[..., self.places((x.shape[-1] - self.window.size) // self.step + 1)]
        if trend:
            pieces = trend(pieces) if callable(trend) else detrend(pieces, type=trend)
        return (jnp.fft.rfft if is_onesided else jnp.fft.fft)(pieces * self.window, self.nfft)

    def frequencies(self, fs: Any, is_onesided: bool) -> Array:
        return (jnp.fft.rfftfreq if is_onesided else jnp.fft.fftfreq)(self.nfft, dtype=self.window.dtype) * fs


def _segments(
    x: Array, longest: int, window: Any, nperseg: int | None, noverlap: int | None, nfft: int | None
) -> _Segments:
    if isinstance(window, str | tuple):
        window = importlib.import_module("scipy.signal").get_window(window, min(nperseg or 256, longest))
    elif jnp.ndim(window) != 1 or len(window) > longest or nperseg not in (None, len(window)):
        raise ShapeError(f"A window is a vector of nperseg elements, {longest} at most, not of {jnp.shape(window)}.")
    size = len(window)
    noverlap, nfft = size // 2 if noverlap is None else noverlap, size if nfft is None else nfft
    if not noverlap < size <= nfft:
        raise ValueError(f"Segments need noverlap < nperseg <= nfft, but these are {noverlap}, {size} and {nfft}.")
    return _Segments(jnp.asarray(window, x.real.dtype), size - noverlap, nfft)


def _pad_last(x: Array, before: int, after: int, **options: Any) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)], **options)


def stft(
    x: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int = 256,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Any = False,
    return_onesided: bool = True,
    boundary: str | None = "zeros",
    padded: bool = True,
    axis: int = -1,
) -> tuple[Array, Array, Array]:
    """The frequencies, the times and the short-time Fourier transform, with frequencies along `axis` and times last."""
    signal = jnp.moveaxis(widened(inexact(x)), axis, -1)
    cut = _segments(signal, signal.shape[-1], window, nperseg, noverlap, nfft)
    size, is_onesided = cut.window.size, return_onesided and signal.dtype.kind != "c"
    if boundary is not None:
        if boundary not in _EXTENSIONS:
            raise ValueError(f"boundary is None or one of {', '.join(_EXTENSIONS)}, not {boundary!r}.")
        signal = _pad_last(signal, size // 2, size // 2, **_EXTENSIONS[boundary])
    if padded:
        signal = _pad_last(signal, 0, (size - signal.shape[-1]) % cut.step % size)
    spectra = cut.spectra(signal, detrend, is_onesided) / abs(cut.window.sum())
    times = (jnp.arange(spectra.shape[-2], dtype=cut.window.dtype) * cut.step + (0 if boundary else size / 2)) / fs
    return cut.frequencies(fs, is_onesided), times, jnp.moveaxis(spectra, -1, canonical_axis(axis, signal.ndim))


def istft(
    Zxx: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    input_onesided: bool = True,
    boundary: bool = True,
    time_axis: int = -1,
    freq_axis: int = -2,
) -> tuple[Array, Array]:
    """The times and the signal of which `Zxx` is the `stft`."""
    spectra = jnp.moveaxis(widened(inexact(Zxx)), (time_axis, freq_axis), (-2, -1))
    count, implied = spectra.shape[-2], 2 * (spectra.shape[-1] - 1) if input_onesided else spectra.shape[-1]
    size = nperseg or implied
    # Half of a spectrum does not show whether the length was odd.
    nfft = nfft or (size if input_onesided and size == implied + 1 else implied)
    cut = _segments(spectra, size, window, size, noverlap, nfft)
    pieces = (jnp.fft.irfft if input_onesided else jnp.fft.ifft)(spectra, cut.nfft)[..., :size] * cut.window.sum()

    def overlaid(parts: Array) -> Array:
        whole = jnp.zeros((*parts.shape[:-2], size + (count - 1) * cut.step), parts.dtype)
        whole = whole.at[..., cut.places(count)].add(parts)
        return whole[..., size // 2 : whole.shape[-1] - size // 2] if boundary else whole

    weights = overlaid(jnp.broadcast_to(cut.window**2, (count, size)))
    signal = overlaid(pieces * cut.window) / jnp.where(weights > 1e-10, weights, 1)
    time_axis, freq_axis = time_axis % spectra.ndim, freq_axis % spectra.ndim
    times = jnp.arange(signal.shape[-1], dtype=cut.window.dtype) / fs
    return times, jnp.moveaxis(signal, -1, time_axis - (freq_axis < time_axis))


def csd(
    x: ArrayLike,
    y: ArrayLike | None,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Any = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Array, Array]:
    """The frequencies and the cross spectral density of two signals, by Welch's average over segments."""
    if scaling not in ("density", "spectrum") or average not in ("mean", "median"):
        raise ValueError(f"scaling is density or spectrum and average is mean or median, not {scaling!r}, {average!r}.")
    signals = [jnp.moveaxis(widened(z), axis, -1) for z in promote_inexact(x, *([] if y is None else [y]))]
    length, is_onesided = max(z.shape[-1] for z in signals), return_onesided and signals[0].dtype.kind != "c"
    cut = _segments(signals[0], length, window, nperseg, noverlap, nfft)
    spectra = [cut.spectra(_pad_last(z, 0, length - z.shape[-1]), detrend, is_onesided) for z in signals]
    power = spectra[0].conj() * spectra[-1]
    power = power / ((cut.window**2).sum() * fs if scaling == "density" else cut.window.sum() ** 2)
    if is_onesided:
        power = power.at[..., 1 : (cut.nfft + 1) // 2].multiply(2)
    if average == "median":
        # The median of this many exponentially distributed powers, over their mean.
        bias = 1 + sum(1 / (k + 1) - 1 / k for k in range(2, power.shape[-2], 2))
        typical = (jnp.median(power.real, -2) + 1j * jnp.median(power.imag, -2)) / bias
    else:
        typical = power.mean(-2)
    return cut.frequencies(fs, is_onesided), jnp.moveaxis(typical, -1, axis)


def welch(
    x: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Any = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Array, Array]:
    """The frequencies and the power spectral density: `csd` of a signal with itself."""
    options = fs, window, nperseg, noverlap, nfft, detrend, return_onesided, scaling, axis, average
    frequencies, power = csd(x, None, *options)
    return frequencies, power.real
