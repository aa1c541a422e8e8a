"""Immutable expression nodes of which equal ones are the same object."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

from ofx.core.runtime.threads import free_after_fork

if TYPE_CHECKING:
    from ofx.core.ir.index import Axis

_FEWEST_SWEPT = 2**14
_NO_AXES: frozenset["Axis"] = frozenset()
_serials = itertools.count()


class _Table:
    """Every node, by its class and fields. A dead one's entry, which holds its inputs, stays until the next sweep.

    So an expression that is built again finds most of its nodes, and none needs a callback when it dies.
    """

    def __init__(self) -> None:
        self.entries: dict[tuple[Any, ...], weakref.ref[Node]] = {}
        self._room = _FEWEST_SWEPT
        self._lock = free_after_fork(threading.RLock())

    def add(self, key: tuple[Any, ...], node: "Node") -> "Node":
        """`node`, unless another thread has added its equal."""
        with self._lock:
            if (entry := self.entries.get(key)) and (earlier := entry()):
                return earlier
            self.entries[key] = weakref.ref(node)
            if len(self.entries) > self._room:
                self._sweep()
        return node

    def _sweep(self) -> None:
        """The latest first, since dropping an entry may be the end of its inputs."""
        entries = list(self.entries.items())
        while entries:
            key, entry = entries.pop()
            if not entry():
                del self.entries[key]
        self._room = 2 * len(self.entries) + _FEWEST_SWEPT


_table = _Table()


@dataclass_transform(eq_default=False)
class Node:
    """A node of an index or scalar expression. Comparing and hashing take constant time.

    A class's annotated fields are its positional arguments, and equal arguments give one instance.
    """

    fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        cls.fields = tuple(name for name, hint in cls.__annotations__.items() if "ClassVar" not in str(hint))

    def __new__(cls, *values: Any) -> Any:
        key = (cls, *values)
        if (entry := _table.entries.get(key)) and (found := entry()):
            return found
        node = object.__new__(cls)
        node.__dict__.update(zip(cls.fields, values, strict=True))
        node.complete()
        return _table.add(key, node)

    def complete(self) -> None:
        """Derives what is not a field, once."""
        self.serial = next(_serials)
        self.inputs: tuple[Node, ...] = self.find_inputs()
        axes = _NO_AXES
        for node in self.inputs:
            if not node.axes <= axes:
                axes = axes | node.axes if axes else node.axes
        # The axes along which the value varies.
        self.axes: frozenset[Axis] = axes

    def find_inputs(self) -> tuple["Node", ...]:
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self.fields)


def in_order(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node under `roots`, each after its inputs. A node that `stop` accepts is listed but not entered."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    entered: list[tuple[Node, Iterator[Node]]] = []
    pending = iter(roots)
    while True:
        for node in pending:
            if node not in seen:
                seen.add(node)
                if not (stop and stop(node)) and node.inputs:
                    entered.append((node, pending))
                    pending = iter(node.inputs)
                    break
                ordered.append(node)
        else:
            if not entered:
                return ordered
            node, pending = entered.pop()
            ordered.append(node)
