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
        order = _order(keys.pop())
        for key in reversed(keys):
            order = _taken(order, _order(_taken(key, order)))
    return [_taken(x, order).swapaxes(axis, -1) for x in rows]


def _taken(x: np.ndarray, order: np.ndarray) -> np.ndarray:
    starts = np.arange(0, x.size, x.shape[-1] or 1).reshape(*x.shape[:-1], 1) if x.ndim > 1 and x.size else None
    return x.take(order if starts is None else order + starts)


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


def _order(key: np.ndarray) -> np.ndarray:
    """The positions that sort the last axis stably."""
    if key.dtype.kind == "f":
        bits, limits = key.view(f"i{key.itemsize}"), np.iinfo(f"i{key.itemsize}")
        signs = bits >> limits.bits - 1
        key = np.where(np.isnan(key), limits.max, (bits & limits.max ^ signs) - signs)
    if key.itemsize < 8:
        return _by_tags(key, np.arange(key.shape[-1], dtype=np.uint32))
    # A wide key leaves no room for a position, so runs of equal keys are numbered and sorted again.
    order = np.argsort(key)
    ranked = _taken(key, order)
    differs = ranked[..., 1:] != ranked[..., :-1]
    if differs.all():
        return order
    return _by_tags(np.cumsum(np.insert(differs, 0, False, -1), -1, np.uint32), order.astype(np.uint32))


def _by_tags(ranks: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """With each position below its rank no two elements are equal, so any sort is stable."""
    tagged = ranks.astype(np.uint64 if ranks.dtype.kind == "u" else np.int64, order="C")
    tagged <<= 32
    tagged |= positions
    tagged.sort()
    tagged &= 2**32 - 1
    return tagged.view(np.int64)
