"""Stable sorts of NumPy arrays by way of NumPy's unstable one, which is vectorised and many times quicker."""

from collections.abc import Sequence

import numpy as np

from ofx.core.ir import dtypes

# Below this many elements, the extra steps cost more than they save.
_FEW = 1024


def sorted_by(operands: Sequence[np.ndarray], axis: int, num_keys: int) -> list[np.ndarray]:
    """`operands`, in stable order of the first `num_keys` along `axis`."""
    rows = [x.swapaxes(axis, -1) for x in operands]
    if len(rows) == 1 and rows[0].size >= _FEW and rows[0].dtype.kind in "iuf" and rows[0].dtype not in dtypes.SMALL:
        return [_sorted_values(rows[0]).swapaxes(axis, -1)]
    # Part by part, since NumPy puts a complex number last if either part is NaN.
    parts = [part for x in rows[:num_keys] for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
    keys = [x.astype(dtypes.accumulator(x.dtype), copy=False) for x in parts]
    if keys[0].size < _FEW or keys[0].shape[-1] > 2**32:
        order = np.lexsort(keys[::-1])
    else:
        words = [word for key in reversed(keys) for word in _words(key)]
        order = _order(words[0])
        for word in words[1:]:
            order = _taken(order, _order(_taken(word, order)))
    return [_taken(x, order).swapaxes(axis, -1) for x in rows]


def _taken(x: np.ndarray, order: np.ndarray) -> np.ndarray:
    return x.take(order) if x.ndim == 1 else np.take_along_axis(x, order, -1)


def _sorted_values(x: np.ndarray) -> np.ndarray:
    """Only zeros and NaNs can be equal and yet differ, so those are copied afterwards in their first order."""
    result = np.array(x, order="C")
    result.sort()
    if x.dtype.kind == "f":
        if (zeros := x == 0).any():
            result[result == 0] = x[zeros]
        if np.isnan(result[..., -1]).any():
            result[np.isnan(result)] = x[np.isnan(x)]
    return result


def _words(key: np.ndarray) -> list[np.ndarray]:
    """Integers of at most 32 bits, the least significant first, that sort as `key` does."""
    if key.dtype.kind == "f":
        bits, limits = key.view(f"i{key.itemsize}"), np.iinfo(f"i{key.itemsize}")
        signs = bits >> limits.bits - 1
        ranks = (bits & limits.max ^ signs) - signs
        ranks[np.isnan(key)] = limits.max
        key = ranks
    if key.itemsize < 8:
        return [key]
    return [key.astype(np.uint32), (key >> 32).astype(f"{key.dtype.kind}4")]


def _order(word: np.ndarray) -> np.ndarray:
    """With each position below its word no two elements are equal, so any sort is stable."""
    tagged = word.astype(np.uint64 if word.dtype.kind == "u" else np.int64, order="C")
    tagged <<= 32
    tagged |= np.arange(word.shape[-1], dtype=tagged.dtype)
    tagged.sort()
    tagged &= 2**32 - 1
    return tagged.view(np.int64)
