"""Passing a Python float to a program with all its digits. The function sees it rounded, unless x64 is on."""

from collections.abc import Callable
from typing import Any

from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType
from ofx.core.runtime.config import config
from ofx.core.tracing.array import Array, as_array, constant
from ofx.core.tracing.basics import convert, convert_p
from ofx.core.tracing.staging import StagedTracer

PYTHON_FLOAT = ArrayType((), dtypes.float64, True)
_ROUNDED_FLOAT = ArrayType((), dtypes.float32, True)


def as_passed(value: Any) -> Array:
    """The array in which a user's argument reaches a program."""
    if isinstance(value, Array):
        return value if value.unrounded is None else value.unrounded
    return constant(value, dtypes.float64, True) if type(value) is float else as_array(value)


def as_seen(tracer: Any) -> Array:
    """What the traced function gets for an input of its program."""
    if tracer.type != PYTHON_FLOAT or config.enable_x64:
        return tracer
    rounded = convert_p.bind(tracer, dtype=dtypes.float32, weak_type=True)
    rounded.equation, rounded.unrounded = None, tracer
    return rounded


def keeping_digits(operator: Callable[..., Array], *operands: Any) -> Array:
    """An operator's result. Arithmetic on Python floats, such as `1 - rate`, gives one again, as it does in Python."""
    result = operator(*operands)
    if type(result) is StagedTracer and result.type == _ROUNDED_FLOAT and all(map(_is_python_number, operands)):
        # Only a float64 that meets the result keeps this second computation alive.
        exact = [convert(x, dtypes.float64) if isinstance(x, Array) else x for x in operands]
        result.unrounded = convert_p.bind(operator(*exact), dtype=dtypes.float64, weak_type=True)
    return result


def _is_python_number(value: Any) -> bool:
    return type(value) in (bool, int, float) or (isinstance(value, Array) and value.unrounded is not None)
