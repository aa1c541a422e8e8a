"""Noticing changes that a call's signature does not show: to a module that is closed over, or inside a plain object."""

import inspect
import operator
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ofx.core import tree
from ofx.core.equality import exactly
from ofx.core.tracing.array import Array
from ofx.transforms.arguments import Static, is_model
from ofx.transforms.jit.reaching import MOST_ITEMS, Path, follow, is_library, reach

_DEEPEST = 6
_ABSENT = object()


class _Model(NamedTuple):
    """The module at `path` from a root, as it was. Its `leaves` are None if the trace took none of them."""

    root: int
    path: Path
    structure: tree.PyTreeDef
    leaves: list[Any] | None

    def has_changed(self, roots: Sequence[Any]) -> bool:
        leaves, structure = tree.flatten(follow(roots[self.root], self.path))
        return structure != self.structure or any(map(operator.is_not, leaves, self.leaves or ()))


class _Setting(NamedTuple):
    """What was read from an object, a list or a dict."""

    holder: Any
    read: Callable[[Any], Sequence[Any]]
    values: Sequence[Any]

    def has_changed(self) -> bool:
        values = self.read(self.holder)
        return len(values) != len(self.values) or not all(map(_is_same, values, self.values))


class Watch:
    """What a trace of `function` depends on beyond its signature. Make it before the trace, and `settle` it after."""

    def __init__(self, function: Callable[..., Any], argument_tree: tree.PyTreeDef) -> None:
        nodes = list(filter(None, argument_tree.nodes))
        # The function is not kept, since its cache must go when it does.
        self._statics = [rest.value for cls, rest, _ in nodes if cls is Static]
        classes = dict.fromkeys(cls for cls, _, _ in nodes if self._statics)
        roots = function, *self._statics, *classes
        paths, names = reach(*roots)
        self._paths = [(root, path) for root, path in paths if root <= len(self._statics)]
        self._models: list[_Model] = []
        for root, path in self._paths:
            nodes += filter(None, tree.structure(follow(roots[root], path)).nodes)
        # All that a module holds is a setting. A static argument may be a whole trainer, with counters of its own.
        declared = [rest for cls, rest, _ in nodes if getattr(cls, "_is_model", False) is True]
        self._settings = [*_settings(declared, None), *_settings(self._statics, names)]

    def settle(self, function: Callable[..., Any], captured: Sequence[Array]) -> None:
        """Leaves out what the trace itself changed, and the weights that it did not use."""
        self._settings = [setting for setting in self._settings if not setting.has_changed()]
        roots, used = (function, *self._statics), set(map(id, captured))
        for root, path in self._paths:
            leaves, structure = tree.flatten(follow(roots[root], path))
            # A 0-d or NumPy array is copied into the trace, which does not tell whether it was.
            told = [id(leaf) for leaf in leaves if isinstance(leaf, Array) and leaf.shape]
            is_unused = len(told) == len(leaves) and used.isdisjoint(told)
            self._models.append(_Model(root, path, structure, None if is_unused else leaves))

    def __bool__(self) -> bool:
        return bool(self._models or self._settings)

    def has_changed(self, function: Callable[..., Any]) -> bool:
        roots = function, *self._statics
        return any(model.has_changed(roots) for model in self._models) or any(map(_Setting.has_changed, self._settings))


def _is_same(x: Any, y: Any) -> bool:
    return x is y or (isinstance(x, int | float | complex | str) and exactly(x) == exactly(y))


def _settings(values: Sequence[Any], names: Container[str] | None) -> Iterator[_Setting]:
    """The contents of the objects among `values` and within them: only attributes with these `names`, if given."""
    seen: dict[int, Any] = {}
    for _ in range(_DEEPEST):
        below: list[Any] = []
        for value in _outside_tuples(values):
            if id(value) in seen:
                continue
            seen[id(value)] = value
            for read in _readers(value, names):
                yield (setting := _Setting(value, read, read(value)))
                # What a library's object refers to, as a logger does to all others, is not its settings.
                below += [x for x in setting.values if not (_is_foreign(value) and _is_foreign(x))]
        values = below


def _outside_tuples(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _outside_tuples(value[:MOST_ITEMS])
        elif not isinstance(value, int | float | str | None):
            yield value


def _readers(value: Any, names: Container[str] | None) -> list[Callable[[Any], Sequence[Any]]]:
    if isinstance(value, list | set | dict):
        whole = (lambda x: (*x, *x.values())) if isinstance(value, dict) else tuple
        return [whole] if len(value) <= MOST_ITEMS else []
    if isinstance(value, Array | type | ModuleType) or inspect.isroutine(value) or is_model(value):
        return []
    own = list(vars(value)) if type(value).__dictoffset__ else []
    # An instance may come to hide a default of its class.
    for cls in type(value).__mro__[:-1] if not _is_foreign(value) else ():
        own += [name for name, member in vars(cls).items() if inspect.ismemberdescriptor(member) or _is_plain(member)]
    hidden = "_" if _is_foreign(value) else "__"
    chosen = [name for name in dict.fromkeys(own) if not name.startswith(hidden) and (names is None or name in names)]
    return [lambda holder, name=name: (getattr(holder, name, _ABSENT),) for name in chosen]  # type: ignore[misc]


def _is_plain(member: Any) -> bool:
    return not hasattr(type(member), "__get__")


def _is_foreign(value: Any) -> bool:
    """Whether `value` is an instance of a library's class, other than a built-in one or a namespace."""
    name = type(value).__module__
    file = getattr(sys.modules.get(name), "__file__", "")
    return name not in ("builtins", "types", "argparse") and bool(file) and is_library(file)
