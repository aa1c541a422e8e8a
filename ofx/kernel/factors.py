"""How a factor of a product lies in memory, as a CPU's kernels care to know."""

import math

from ofx.core.ir.index import Axis, Index
from ofx.core.ir.scalar import Load
from ofx.kernel.rewriting import Rewriter


def part_along(offset: Index, axis: Axis) -> Index:
    return Index(tuple(term for term in offset.terms if axis in term[0].axes), 0)


def is_separable(load: Load, line: Axis, depth: Axis) -> bool:
    """Whether each element is at a line's offset plus a term's, as in any transpose and in a convolution's windows."""
    return load.guard is None and depth not in part_along(load.offset, line).axes


def line_pitch(load: Load, dense: Axis, other: Axis) -> int | None:
    """The step along `other`, if `load` reads a plain matrix whose lines run along `dense`."""
    return load.offset.stride(other) if load.guard is None and load.offset.stride(dense) == 1 else None


def neighbours(offset: Index, axis: Axis, most: int) -> int:
    """The largest power of two, up to `most`, in groups of which the elements along `axis` lie side by side."""
    count = math.gcd(most, axis.extent)
    if count == 1 or (stride := offset.stride(axis)) is not None:
        return count if count == 1 or stride == 1 else 1
    start = Axis("group", axis.extent // count).as_index() * count
    first, *others = (Rewriter({axis: start + n})(offset) - n for n in range(count))
    return count if all(other is first for other in others) else neighbours(offset, axis, count // 2)


def runs_along(offset: Index, axis: Axis, lanes: int) -> bool:
    """Whether each vector along `axis` lies within as many neighbouring elements."""
    if (stride := offset.stride(axis)) is not None:
        return stride in (0, 1)
    lanes = min(lanes, axis.extent)
    start = Axis("run", axis.extent // lanes).as_index() * lanes
    span = Rewriter({axis: start + (lanes - 1)})(offset) - Rewriter({axis: start})(offset)
    return not span.terms and 0 <= span.offset < lanes
