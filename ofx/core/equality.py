"""Comparing Python values that decide what a program computes, for which `==` is too lenient."""

from typing import Any

import numpy as np


def exactly(value: Any) -> Any:
    """A key for `value` that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    cls = type(value)
    if cls is int or cls is str or cls is bool:
        return cls, value
    if isinstance(value, float | complex | np.generic):
        return cls, np.asarray(value).tobytes()
    if isinstance(value, tuple):
        return cls, *map(exactly, value)
    if isinstance(value, frozenset):
        return cls, frozenset(map(exactly, value))
    if getattr(getattr(cls, "__dataclass_params__", None), "eq", False):
        fields = (getattr(value, name, None) for name, field in cls.__dataclass_fields__.items() if field.compare)
        return cls, value, *map(exactly, fields)
    return cls, value
