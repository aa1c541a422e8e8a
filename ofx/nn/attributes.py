"""Telling a module's children, which transformations see, from its static attributes, which they do not."""

import argparse
import contextlib
import copy
import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ofx import tree
from ofx.core.tracing.array import Array
from ofx.transforms.arguments import is_model

_SEARCH_DEPTH = 4


def is_child(name: str, value: Any) -> bool:
    """Whether the attribute holds arrays or modules. Raises if it holds them where training would not reach."""
    parts = tree.leaves(value, is_model)
    others = [part for part in parts if not (isinstance(part, Array | np.ndarray) or is_model(part))]
    has_data = len(others) < len(parts)
    if has_data and any(callable(part) or isinstance(part, str) for part in others):
        raise TypeError(
            f"{name} mixes arrays or modules with functions or strings, which no transformation takes. "
            "Keep them in separate attributes, or use nn.Sequential."
        )
    for part in others:
        if _hides_module(part, _SEARCH_DEPTH):
            raise TypeError(
                f"{name} is a {type(part).__name__} with a module inside, whose weights would never be trained. "
                "Keep the module itself, or subclass nn.Module, and wrap or bind it in forward."
            )
    return has_data


def _hides_module(value: Any, depth: int) -> bool:
    return is_model(value) or (depth > 0 and any(_hides_module(inner, depth - 1) for inner in _contents(value)))


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | set | dict):
        yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, MethodType):
        yield value.__self__
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, FunctionType):
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # A variable that is not yet assigned.
                yield cell.cell_contents
    if not isinstance(value, type | ModuleType):
        yield from getattr(value, "__dict__", {}).values()


def is_mutable(value: Any) -> bool:
    """Whether `value` or a part of it may change in place, which Python marks by giving it no hash."""
    try:
        hash(value)
    except TypeError:
        return True
    return False


def snapshot(value: Any) -> Any:
    """An equal value that later changes do not reach, so that a compiled function notices them."""
    if not is_mutable(value):
        return value
    if type(value) in (list, set, tuple):
        return type(value)(map(snapshot, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(snapshot, value))
    if type(value) in (dict, OrderedDict, defaultdict):
        copied = value.copy()
        copied.update({key: snapshot(item) for key, item in value.items()})
        return copied
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | argparse.Namespace):
        copied = copy.copy(value)
        slots = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for name in getattr(value, "__dict__", slots):
            object.__setattr__(copied, name, snapshot(getattr(value, name)))  # A dataclass may be frozen.
        return copied
    return value
