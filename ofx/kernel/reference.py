"""The scalar operations in NumPy, with the meanings that `ofx.core.ir.scalar` gives them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType


def _unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def _divide(x: np.ndarray, y: np.ndarray) -> Any:
    if x.dtype.kind == "f":
        return x / y
    divisor = np.where(y == 0, np.ones_like(y), y)
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, divisor)) // divisor)


def _remainder(x: np.ndarray, y: np.ndarray) -> Any:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _leading_zeros(x: np.ndarray) -> Any:
    filled = _unsigned(x)
    for distance in (1, 2, 4, 8, 16, 32):
        filled = filled | filled >> distance
    return 8 * x.itemsize - np.bitwise_count(filled)


def _shift_keeping_sign(x: np.ndarray, count: np.ndarray) -> Any:
    signed = x.view(f"i{x.itemsize}")
    return signed >> np.minimum(_unsigned(count), 8 * x.itemsize - 1).astype(signed.dtype)


# Any other operation is NumPy's function of its name.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "div": _divide,
    "rem": _remainder,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popcount": lambda x: np.bitwise_count(_unsigned(x)),
    "clz": _leading_zeros,
    "shl": lambda x, count: _unsigned(x) << _unsigned(count),
    "shr": lambda x, count: _unsigned(x) >> _unsigned(count),
    "sar": _shift_keeping_sign,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "quick_exp": np.exp,
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "lgamma": scipy.special.gammaln,
}


def function_of(operation: str) -> Any:
    return _OPERATIONS.get(operation) or getattr(np, operation)


def apply(operation: str, operands: list[np.ndarray], dtype: DType) -> np.ndarray:
    """The result of an `Apply` of that dtype."""
    x = operands[0]
    if operation == "bitcast":
        return x != 0 if dtype == dtypes.bool_ else x.view(dtype)
    if operation != "convert":
        return np.asarray(function_of(operation)(*operands)).astype(dtype)
    if x.dtype.kind == "f" and dtypes.is_integer(dtype):
        limits, wide = np.iinfo(dtype), np.nan_to_num(x.astype(np.float64))
        inside = np.where(wide >= limits.max, 0, wide).clip(limits.min).astype(dtype)
        return np.where(wide >= limits.max, dtype.type(limits.max), inside)
    return x.astype(dtype)
