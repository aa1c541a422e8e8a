"""Bringing the arguments of a function to one dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ofx.core.debug.errors import DTypeError, TypePromotionError
from ofx.core.debug.source import is_called_by_user
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.runtime.config import config
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, as_array, constant, on_host, type_of
from ofx.lax.operands import cast

PASSES_CALLS_ON = True  # See `is_called_by_user`.
_INEXACT = frozenset(dtypes.FLOATS + dtypes.COMPLEX)


def _unwrapped(value: Any) -> Any:
    """Objects of other libraries, such as a model's parameters, may offer the array that they hold."""
    if isinstance(value, list | tuple):
        raise DTypeError(f"Expected an array or a number, but got a {type(value).__name__}; asarray converts one.")
    return value.__jax_array__() if not isinstance(value, Array) and hasattr(value, "__jax_array__") else value


def operand(value: Any) -> Array:
    """`value` as an array. Lists are refused, since tracing them element by element is a trap."""
    return value if isinstance(value, Array) else as_array(_unwrapped(value))


def common_type(*values: Any) -> tuple[DType, bool]:
    types = [type_of(_unwrapped(value))[1:] for value in values]
    common = dtypes.promote(*types)
    if config.numpy_dtype_promotion == "strict" and len(set(types)) > 1 and is_called_by_user():
        strong = {dtype for dtype, weak_type in types if not weak_type}
        if strong - {common[0]}:
            names = " and ".join(dict.fromkeys(f"weak {dtype}" if weak else str(dtype) for dtype, weak in types))
            raise TypePromotionError(f'{names} do not mix while numpy_dtype_promotion is "strict". Convert one.')
    return common


def _converted(values: Sequence[Any], dtype: DType, weak_type: bool) -> list[Array]:
    return [
        value if isinstance(value, Array) and value.type.dtype == dtype else _cast(value, dtype, weak_type)
        for value in values
    ]


def _cast(value: Any, dtype: DType, weak_type: bool) -> Array:
    may_wrap = isinstance(value, np.ndarray | np.generic) and value.itemsize > dtype.itemsize and dtype.kind in "iu"
    return cast(on_host(value, dtype) if may_wrap else _unwrapped(value), dtype, weak_type)


def promote(*values: Any) -> list[Array]:
    """`values` in the narrowest dtype that holds them all."""
    return _converted(values, *common_type(*values))


def promote_numeric(*values: Any) -> list[Array]:
    """As `promote`, with booleans as integers."""
    dtype, weak_type = common_type(*values)
    return _converted(values, dtypes.int32 if dtype == dtypes.bool_ else dtype, weak_type)


def promote_inexact(*values: Any) -> list[Array]:
    """As `promote`, with booleans and integers as floats."""
    dtype, weak_type = common_type(*values)
    return _converted(values, dtypes.to_inexact(dtype), weak_type)


def promote_real(name: str, *values: Any) -> list[Array]:
    """As `promote_inexact`, for a function that has no meaning for complex numbers."""
    arrays = promote_inexact(*values)
    if arrays[0].dtype in dtypes.COMPLEX:
        raise ValueError(f"{name} takes real numbers, not {arrays[0].type}.")
    return arrays


def inexact(value: Any) -> Array:
    return value if isinstance(value, Array) and value.type.dtype in _INEXACT else promote_inexact(value)[0]


def float_pair(x: Any, y: Any) -> tuple[Array, Array] | None:
    """The quick way for the commonest arguments: an inexact array, with its like or with a Python number."""
    if isinstance(x, Array):
        dtype = x.type.dtype
        if dtype in _INEXACT:
            if isinstance(y, Array):
                return (x, y) if y.type.dtype == dtype else None
            if type(y) is float or type(y) is int:
                return x, constant(y, dtype, True)
    elif (type(x) is float or type(x) is int) and isinstance(y, Array) and y.type.dtype in _INEXACT:
        return constant(x, y.type.dtype, True), y
    return None


def truth(value: Any) -> Array:
    """Whether each element is not zero."""
    return basics.convert(operand(value), dtypes.bool_)


def widened(x: Array) -> Array:
    """`x` in float32 if it is narrower, for a computation of several steps that should round once."""
    return basics.convert(x, dtypes.float32) if x.dtype in dtypes.NARROW_FLOATS else x


def doubled(x: Array) -> Array:
    """`x` in float64, for a computation whose terms cancel."""
    return basics.convert(x, dtypes.complex128 if x.dtype in dtypes.COMPLEX else dtypes.float64)


def restored(result: Array, like: Array) -> Array:
    """Undoes `widened` or `doubled`."""
    return basics.convert(result, like.dtype, like.weak_type)


def no_out(name: str, out: Any) -> None:
    if out is not None:
        raise NotImplementedError(f"Arrays are immutable, so {name} takes no `out`. Use its result instead.")
