"""Questions about dtypes, those of random keys included."""

from typing import Any

import numpy as np

from ofx.core.debug.errors import TypePromotionError
from ofx.core.ir import dtypes as _dtypes
from ofx.core.ir.dtypes import extended, float0, prng_key
from ofx.core.tracing.array import type_of
from ofx.numpy import finfo, iinfo, issubdtype, result_type

__all__ = [
    "bfloat16", "canonicalize_dtype", "extended", "finfo", "float0", "iinfo", "issubdtype", "prng_key", "result_type",
    "TypePromotionError", "itemsize_bits", "scalar_type_of",
]  # fmt: skip

bfloat16 = _dtypes.bfloat16.type


def canonicalize_dtype(dtype: Any, allow_extended_dtype: bool = False) -> np.dtype[Any]:
    """What NumPy data of `dtype` becomes in ofx: at most 32 bits a number, unless x64 is on."""
    return dtype if isinstance(dtype, np.dtype) and dtype == float0 else _dtypes.by_default(_dtypes.named(dtype))


def itemsize_bits(dtype: Any) -> int:
    """How many bits of an element hold its value."""
    found = _dtypes.named(dtype)
    kind = _dtypes.kind(found)
    return finfo(found).bits if kind == "f" else iinfo(found).bits if kind in "iu" else 8 * found.itemsize


def scalar_type_of(x: Any) -> type:
    """The Python type of the elements of an array or number."""
    kind = _dtypes.kind(type_of(x).dtype)
    if kind == "k":
        raise TypeError("Random keys have no Python scalar type.")
    return {"b": bool, "i": int, "u": int, "f": float, "c": complex}[kind]
