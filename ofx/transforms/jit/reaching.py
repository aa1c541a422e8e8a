"""Finding the Python values that a function can reach without being passed them."""

import dis
import functools
import operator
import os
import sysconfig
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ofx.core.debug.source import is_own
from ofx.core.tracing.array import Array
from ofx.transforms.arguments import is_model

# The steps that lead from one value to another.
Path = tuple[Callable[[Any], Any], ...]

# A longer list or dict holds data, and is not looked through.
MOST_ITEMS = 1000
_DEEPEST = 16
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Packages may also come from the user's own site, the system's, or a .pth file.
_INSTALLED = f"-packages{os.sep}"
_HOLD_NOTHING = (Array, int, float, complex, str, bytes, type(None))
_PARTS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    CellType: ("cell_contents",),
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def reach(*roots: Any) -> tuple[list[tuple[int, Path]], set[str]]:
    """Each module within reach, by its root and its path from there, and the names that code within reach mentions.

    It looks through closures, containers, and the globals and attributes that the user's code names.
    """
    names, known = {"__call__", "__wrapped__", "forward"}, 0
    while len(names) > known:  # A method may name an attribute of an object that has been passed already.
        known, models, seen = len(names), [], {}
        level: list[tuple[int, Path, Any]] = [(number, (), root) for number, root in enumerate(roots)]
        for _ in range(_DEEPEST):
            below = []
            for number, path, value in level:
                if is_model(value):
                    models.append((number, path))
                if not isinstance(value, _HOLD_NOTHING) and id(value) not in seen:
                    seen[id(value)] = value
                    below += [(number, (*path, step), follow(value, (step,))) for step in _steps(value, names)]
            level = below
    return models, names


def follow(value: Any, path: Path) -> Any:
    """Where `path` leads now, or None."""
    try:
        for step in path:
            value = step(value)
    except (AttributeError, LookupError, TypeError, ValueError):  # ValueError is for a variable without a value.
        return None
    return value


def is_library(file: str | None) -> bool:
    return file is None or is_own(file) or file.startswith(_LIBRARIES) or _INSTALLED in file


def _steps(value: Any, names: set[str]) -> Iterator[Callable[[Any], Any]]:
    yield from map(operator.attrgetter, _PARTS.get(type(value), ()))
    if isinstance(value, FunctionType):
        if not is_library(value.__code__.co_filename):
            read, mentioned = _names_in(value.__code__)
            names.update(mentioned)
            yield from (lambda function, name=name: function.__globals__[name] for name in read)  # type: ignore[misc]
    elif type(value) in (list, dict) or isinstance(value, tuple):
        if len(value) <= MOST_ITEMS:
            yield from map(operator.itemgetter, value if type(value) is dict else range(len(value)))
    elif not (isinstance(value, ModuleType) and is_library(vars(value).get("__file__"))):
        yield operator.attrgetter("__mro__") if isinstance(value, type) else type
        members = vars(value) if type(value).__dictoffset__ and not is_model(value) else ()
        yield from (lambda holder, name=name: vars(holder)[name] for name in list(members) if name in names)  # type: ignore[misc]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that `code` reads, and all that it may use as the name of an attribute."""
    read = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    mentioned = {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
    for inner in (_names_in(value) for value in code.co_consts if isinstance(value, CodeType)):
        read += inner[0]
        mentioned |= inner[1]
    return tuple(dict.fromkeys(read)), frozenset(mentioned)
