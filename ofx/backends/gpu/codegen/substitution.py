"""Rewriting a kernel's expressions in terms of threads and lanes.

The index algebra then simplifies each address, which is what shows that a load is contiguous and aligned.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from ofx.backends.gpu.codegen.access import Access
from ofx.backends.gpu.codegen.narrow import quickened
from ofx.core.ir import scalar
from ofx.core.ir.index import Axis, Index
from ofx.core.ir.interning import Node
from ofx.core.ir.scalar import TRUE, InRange, Load, Scalar
from ofx.kernel.loop_ir import Carry, Reduce, Store
from ofx.kernel.rewriting import Rewriter


def within(index: Index, size: int, lane: Axis) -> Scalar:
    """Whether `index` is in `range(size)`, asked once for all lanes if they must agree."""
    if lane in index.axes and size % lane.extent == 0 and lane not in (vector := index // lane.extent).axes:
        return scalar.in_range(vector, size // lane.extent)
    return scalar.in_range(index, size)


class Substitution(Rewriter):
    """Replaces axes by indices. Unless `inside`, the `overhanging` ones are out of range and touch no memory."""

    def __init__(
        self, given: Mapping[Any, Any], lane: Axis, inside: Scalar = TRUE, overhanging: Iterable[Axis] = ()
    ) -> None:
        super().__init__(given)
        self.lane, self.inside = lane, inside
        self._overhanging = frozenset(overhanging)
        # What reductions run over from now on.
        self.columns: tuple[Axis, ...] = ()

    def accesses(self, accesses: Iterable[Access]) -> list[Access]:
        return [access._replace(offset=self(access.offset)) for access in accesses]

    def _rebuild(self, node: Node) -> Node:
        done = self._done
        match node:
            case InRange():
                return within(done[node.index], node.size, self.lane)
            case Load():
                return Load(node.dtype, node.slot, done[node.offset], self._guard(node))
            case Store():
                return Store(node.slot, done[node.offset], done[node.value], self._guard(node), node.combine)
            case Reduce():
                return Reduce(node.dtype, node.operation, done[node.value], self.columns)
            case Carry():
                varying = frozenset().union(*[self(axis).axes for axis in node.varying])
                return Carry(node.dtype, node.counter, node.position, varying)
        return quickened(super()._rebuild(node))

    def _guard(self, access: Load | Store) -> Scalar | None:
        guard = TRUE if access.guard is None else self._done[access.guard]
        if not self._overhanging.isdisjoint(access.axes) or (isinstance(access, Store) and access.combine):
            guard = scalar.all_of(self.inside, guard)
        return None if guard is TRUE else guard
