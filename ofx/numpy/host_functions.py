"""The functions that NumPy itself runs, on the host: windows, files and text."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ofx.core.tracing.array import Array
from ofx.lax.primitives.operation import named
from ofx.numpy.creation import asarray


def _from_numpy(function: Callable[..., Any], doc: str) -> Callable[..., Array]:
    return named(lambda *args, **kwargs: asarray(function(*args, **kwargs)), function.__name__, doc)


bartlett = _from_numpy(np.bartlett, "The triangular window of a given length.")
blackman = _from_numpy(np.blackman, "The Blackman window of a given length.")
hamming = _from_numpy(np.hamming, "The Hamming window of a given length.")
hanning = _from_numpy(np.hanning, "The Hann window of a given length.")
kaiser = _from_numpy(np.kaiser, "The Kaiser window of a given length and shape parameter.")
fromstring = _from_numpy(np.fromstring, "A vector of the numbers in a text, between separators `sep`.")
fromfile = _from_numpy(np.fromfile, "A vector of the numbers in a binary or text file.")
fromiter = _from_numpy(np.fromiter, "A vector of the numbers that an iterable gives.")


def frombuffer(buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0) -> Array:
    """A vector of the numbers that the bytes of `buffer` encode."""
    return asarray(np.frombuffer(buffer, dtype, count, offset), dtype)


def save(file: Any, arr: Any, allow_pickle: bool = False) -> None:
    """Writes one array in NumPy's .npy format."""
    np.save(file, np.asarray(arr), allow_pickle)


def savez(file: Any, *args: Any, **kwds: Any) -> None:
    """Writes several arrays in NumPy's .npz format, by position or by name."""
    np.savez(file, *args, **kwds)


def array_repr(arr: Any, *args: Any, **kwargs: Any) -> str:
    """The array as NumPy would show it, with NumPy's options."""
    return np.array_repr(np.asarray(arr), *args, **kwargs)


def array_str(a: Any, *args: Any, **kwargs: Any) -> str:
    """The array's elements as NumPy would print them, with NumPy's options."""
    return np.array_str(np.asarray(a), *args, **kwargs)


def load(file: Any, *args: Any, **kwargs: Any) -> Any:
    """Reads an array from a .npy file. An .npz file gives NumPy's mapping of arrays."""
    found = np.load(file, *args, **kwargs)
    if not isinstance(found, np.ndarray):
        return found
    # The format has no name for bfloat16, and records two opaque bytes.
    return asarray(found.view("bfloat16") if found.dtype == "V2" else found)
