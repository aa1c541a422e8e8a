"""The paths that lead to a pytree's leaves."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from ofx.core.runtime import limits
from ofx.core.tree import NAMEDTUPLE, Container, IsLeaf, Node, PyTreeDef, container_of

KeyPath = tuple[Any, ...]


@dataclass(frozen=True)
class SequenceKey:
    """A step into a list or tuple."""

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"


@dataclass(frozen=True)
class DictKey:
    """A step into a dict."""

    key: Hashable

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclass(frozen=True)
class GetAttrKey:
    """A step into an attribute."""

    name: str

    def __str__(self) -> str:
        return f".{self.name}"


@dataclass(frozen=True)
class FlattenedIndexKey:
    """A step into a container that was registered without keys."""

    key: int

    def __str__(self) -> str:
        return f"[<flat index {self.key}>]"


def keystr(keys: KeyPath, *, simple: bool = False, separator: str = "") -> str:
    """A path as the Python that follows it, or if `simple` as bare names and numbers."""

    def bare(key: Any) -> Any:
        known = isinstance(key, SequenceKey | DictKey | GetAttrKey | FlattenedIndexKey)
        return next(iter(vars(key).values())) if known else key

    return separator.join(str(bare(key) if simple else key) for key in keys)


def keyed_children(container: Container, tree: Any) -> tuple[list[tuple[Any, Any]], Any]:
    if container.flatten_with_keys is not None:
        pairs, rest = container.flatten_with_keys(tree)
        return list(pairs), rest
    children, rest = container.flatten(tree)
    children, cls = list(children), type(tree)
    keys: Iterator[Any]
    if container is NAMEDTUPLE:
        keys = map(GetAttrKey, tree._fields)
    elif cls in (dict, OrderedDict, defaultdict):
        keys = map(DictKey, rest[1] if cls is defaultdict else rest)
    else:
        keys = map(SequenceKey if cls in (list, tuple) else FlattenedIndexKey, range(len(children)))
    return list(zip(keys, children)), rest


def flatten_with_path(
    tree: Any, is_leaf: Callable[..., bool] | None = None, is_leaf_takes_path: bool = False
) -> tuple[list[tuple[KeyPath, Any]], PyTreeDef]:
    """As `flatten`, with each leaf paired with its path."""
    found: list[tuple[KeyPath, Any]] = []
    nodes: list[Node] = []
    waiting: list[tuple[KeyPath, Any]] = [((), tree)]
    while waiting:
        path, subtree = waiting.pop()
        container = container_of(type(subtree))
        if container is None or (is_leaf and (is_leaf(path, subtree) if is_leaf_takes_path else is_leaf(subtree))):
            found.append((path, subtree))
            nodes.append(None)
        elif len(path) >= limits.MOST_NESTED_CONTAINERS:
            raise limits.containers_too_deep()
        else:
            pairs, rest = keyed_children(container, subtree)
            nodes.append((type(subtree), rest, len(pairs)))
            waiting += [((*path, key), child) for key, child in reversed(pairs)]
    return found, PyTreeDef(tuple(nodes), len(found))


def leaves_with_path(tree: Any, is_leaf: IsLeaf = None, is_leaf_takes_path: bool = False) -> list[tuple[KeyPath, Any]]:
    """Each leaf of `tree`, paired with its path."""
    return flatten_with_path(tree, is_leaf, is_leaf_takes_path)[0]


def map_with_path(
    f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None, is_leaf_takes_path: bool = False
) -> Any:
    """As `tree.map`, with each leaf's path as the first argument of `f`."""
    pairs, treedef = flatten_with_path(tree, is_leaf, is_leaf_takes_path)
    others = [treedef.flatten_up_to(other) for other in rest]
    return treedef.unflatten([f(*pair, *more) for pair, *more in zip(pairs, *others)])


def leaf_name(tree: Any, position: int) -> str:
    """The path to the leaf at `position`, for an error."""
    return keystr(leaves_with_path(tree)[position][0])
