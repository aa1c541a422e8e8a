"""The work of those methods of `Array` that no function of `ofx.numpy` does."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array
from ofx.lax.primitives.bits import bit_width
from ofx.transforms.transfer import device_put

PASSES_INDICES_ON = ("",)  # See `check_index`.
PASSES_CALLS_ON = True  # See `is_called_by_user`.


def iterate(x: Array) -> Iterator[Array]:
    if not x.shape:
        raise TypeError("Cannot iterate over a 0-d array.")
    # In chunks, so that a loop that stops early does not pay for the rest.
    chunks = (x[start : start + 128] if len(x) > 128 else x for start in range(0, len(x), 128))
    return itertools.chain.from_iterable(map(lax.unstack, chunks))


def view(x: Array, dtype: Any, type: None) -> Array:
    if type is not None:
        raise NotImplementedError("view takes no `type`: its result is always an Array.")
    dtype = x.dtype if dtype is None else dtypes.named(dtype)
    shape = x.shape
    if (own := bit_width(x.dtype)) != (wanted := bit_width(dtype)):
        if not shape or shape[-1] * own % wanted:
            raise ValueError(f"The last axis of {x.type} does not hold a whole number of {dtype} elements.")
        shape = (*shape[:-1], shape[-1] * own // wanted)
    if x.dtype in dtypes.COMPLEX:
        x = lax.stack([lax.real(x), lax.imag(x)], -1)
    x = x.astype(np.uint8) if x.dtype == dtypes.bool_ else x
    part = dtypes.uint8 if dtype == dtypes.bool_ else dtypes.real_part(dtype)
    if (count := bit_width(part) // bit_width(x.dtype)) > 1:
        x = x.reshape(-1, count)
    x = lax.bitcast_convert_type(x, part)
    if dtype in dtypes.COMPLEX:
        x = lax.complex(*lax.unstack(x.reshape(-1, 2), 1))
    return x.astype(dtype).reshape(shape)


def byteswap(x: Array) -> Array:
    if x.dtype in dtypes.COMPLEX:
        return lax.complex(byteswap(lax.real(x)), byteswap(lax.imag(x)))
    if x.itemsize == 1:
        return x
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint8)[..., ::-1], x.dtype)


def to_device(x: Array, device: Any, stream: None) -> Array:
    if stream is not None:
        raise NotImplementedError("to_device takes no stream: ofx orders its own work.")
    return device_put(x, device)
