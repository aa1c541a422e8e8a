"""What a kernel's loads and stores say about how to schedule it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ofx.core.ir.index import Axis, Digit, Dynamic, Index, weighted_sum
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Load
from ofx.kernel.loop_ir import Store
from ofx.kernel.sliding import likely_stride
from ofx.kernel.tile_ir import VECTOR_BYTES

# The least that memory delivers at a time.
SECTOR_BYTES = 32
_SCATTERED = 2**20


class Access(NamedTuple):
    """A load or store, and roughly the bytes that it moves in the whole kernel."""

    offset: Index
    itemsize: int
    nbytes: int
    store: Store | None


def find_accesses(nodes: Iterable[Node]) -> list[Access]:
    """The loads and stores among `nodes`, the largest first, and a store before a load of its size."""
    found = []
    for node in nodes:
        if isinstance(node, Load | Store):
            offset, store = node.offset, node if isinstance(node, Store) else None
            itemsize = (node.value if isinstance(node, Store) else node).dtype.itemsize
            elements = min(math.prod(axis.extent for axis in offset.axes), offset.high - offset.low + 1)
            found.append(Access(offset, itemsize, elements * itemsize, store))
    return sorted(found, key=lambda access: (-access.nbytes, access.store is None))


def usual_stride(index: Index, axis: Axis) -> int:
    """How far most steps along `axis` move `index`, overlooking the odd carry from one digit to the next."""
    if (exact := index.stride(axis)) is not None:
        return abs(exact)
    strides: dict[Node, int] = {axis: 1}
    for node in in_order([index], lambda node: isinstance(node, Dynamic)):
        if isinstance(node, Index):
            strides[node] = sum(weight * strides.get(atom, 0) for atom, weight in node.terms)
        elif isinstance(node, Digit):
            strides[node] = abs(strides[node.number]) // node.divisor
        elif isinstance(node, Dynamic) and axis in node.axes:
            strides[node] = likely_stride(node, axis) or (_SCATTERED if node.extent > SECTOR_BYTES else 1)
    return abs(strides[index])


def waste(accesses: Iterable[Access], axis: Axis) -> int:
    """The bytes that memory delivers in vain if neighbouring threads are neighbours along `axis`."""
    return sum(
        access.nbytes * (min(stride, SECTOR_BYTES // access.itemsize) - 1)
        for access in accesses
        if (stride := usual_stride(access.offset, axis))
    )


def in_memory_order(axes: Sequence[Axis], accesses: Sequence[Access]) -> list[Axis]:
    """`axes` as the largest access that spans them lays them out, the contiguous one last."""
    for access in accesses:
        if access.offset.axes.issuperset(axes) and not (access.store and access.store.combine):
            return sorted(axes, key=lambda axis: -usual_stride(access.offset, axis))
    return sorted(axes, key=lambda axis: -waste(accesses, axis))


def best_lanes(accesses: Sequence[Access], operations: int) -> int:
    """How many neighbouring elements a thread should take: 16 bytes of each large access, unless code would balloon."""
    itemsize = max((access.itemsize for access in accesses if access.nbytes * 4 >= accesses[0].nbytes), default=4)
    lanes = min(VECTOR_BYTES // itemsize, 8)
    while lanes > 1 and lanes * operations > 2400:
        lanes //= 2
    return lanes


def alignment(offset: Index, lane: Axis, itemsize: int) -> tuple[int, int]:
    """The widest aligned vector, in elements, that serves `offset` along `lane`, and where in one lane 0 falls."""
    if offset.stride(lane) != 1:
        return 1, 0
    start = offset - lane.as_index()
    width = min(lane.extent, VECTOR_BYTES // itemsize)
    while width > 1:
        # As far as multiples of the width go, x % width is x.
        parts = [(Index((), start.offset), 1)]
        for atom, weight in start.terms:
            if isinstance(atom, Digit) and atom.divisor == 1 and atom.modulus and atom.modulus * weight % width == 0:
                parts.append((atom.number, weight))
            else:
                parts.append((Index(((atom, 1),), 0), weight))
        congruent = weighted_sum(parts)
        if all(weight % width == 0 for _, weight in congruent.terms):
            return width, congruent.offset % width
        width //= 2
    return 1, 0


def vector_share(accesses: Iterable[Access], lane: Axis) -> float:
    """Of the bytes whose addresses change along `lane`, the share that moves in full vectors."""
    moving = [access for access in accesses if lane in access.offset.axes]
    served = sum(
        access.nbytes * (alignment(access.offset, lane, access.itemsize)[0] - 1) / (widest - 1)
        for access in moving
        if (widest := min(lane.extent, VECTOR_BYTES // access.itemsize)) > 1
    )
    return served / max(sum(access.nbytes for access in moving), 1)


def line_start(accesses: Sequence[Access], axis: Axis) -> Index | None:
    """Where the largest access's lines along `axis` start, if they are contiguous and that is known without data."""
    if not accesses or accesses[0].offset.stride(axis) != 1:
        return None
    start = accesses[0].offset - axis.as_index()
    return None if any(isinstance(node, Dynamic) for node in in_order([start])) else start
