"""Immutable expression nodes of which equal ones are the same object."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

from ofx.core.runtime.threads import free_after_fork

if TYPE_CHECKING:
    from ofx.core.ir.index import Axis

_live: weakref.WeakValueDictionary[tuple[Any, ...], "Node"] = weakref.WeakValueDictionary()
_creating = free_after_fork(threading.RLock())
_serials = itertools.count()


@dataclass_transform(eq_default=False)
class _Interned(type):
    """Makes a class's annotated fields its positional arguments, and equal arguments give one instance."""

    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        cls.fields = tuple(name for name, hint in cls.__annotations__.items() if "ClassVar" not in str(hint))

    def __call__(cls, *values: Any) -> Any:
        key = (cls, *values)
        node = _live.get(key)
        if node is None:
            node = object.__new__(cls)  # type: ignore[arg-type]
            node.__dict__.update(zip(cls.fields, values, strict=True))
            node.complete()
            with _creating:
                node = _live.setdefault(key, node)
        return node


class Node(metaclass=_Interned):
    """A node of an index or scalar expression. Comparing and hashing take constant time."""

    fields: ClassVar[tuple[str, ...]]

    def complete(self) -> None:
        """Derives what is not a field, once."""
        self.serial = next(_serials)
        self.inputs: tuple[Node, ...] = self.find_inputs()
        # The axes along which the value varies.
        self.axes: frozenset[Axis] = frozenset().union(*[node.axes for node in self.inputs])

    def find_inputs(self) -> tuple["Node", ...]:
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self.fields)


def in_order(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Every node under `roots`, each after its inputs. A node that `stop` accepts is listed but not entered."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if entered:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack.extend((child, False) for child in reversed(node.inputs))
    return ordered
