"""Replacing nodes in a kernel's expressions, and folding away whatever that decides."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ofx.core.ir import scalar
from ofx.core.ir.index import Axis
from ofx.core.ir.interning import Node
from ofx.core.ir.scalar import FALSE, Load, Position
from ofx.kernel.loop_ir import Kernel, Reduce, Store
from ofx.kernel.rewriting import Rewriter


def substituted(kernel: Kernel, replacements: Mapping[Any, Node]) -> tuple[Store, ...]:
    """The kernel's stores after the `replacements`, in which an axis becomes an index."""
    return tuple(store for store in map(substituting(replacements), kernel.stores) if store.guard is not FALSE)


def substituting(replacements: Mapping[Any, Node], columns: tuple[Axis, ...] = ()) -> Rewriter:
    """If there are `columns`, they take the place of the kernel's."""
    return Rewriter(replacements, partial(_folded, columns))


def _folded(columns: tuple[Axis, ...], old: Node, node: Node) -> Node:
    match node:
        case Reduce() if columns:
            return Reduce(node.dtype, node.operation, node.value, columns)
        case Kernel() if columns:
            return Kernel(node.rows, columns, node.passes, node.loops, node.stores, node.splits)
        case Position() if node is not old:
            return scalar.from_index(node.index, node.dtype)
        case Load() if node.guard is FALSE:
            return scalar.zero(node.dtype)
        case Store():
            return node.only_where()
    return node
