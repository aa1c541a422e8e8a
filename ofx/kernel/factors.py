"""How a factor of a product lies in memory, as a CPU's kernels care to know."""

import math

from ofx.core.ir.index import Axis, Digit, Index
from ofx.core.ir.scalar import Load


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
    is_dense = count == 1 or _changes(offset, axis, count) == [(1, count)]
    return count if is_dense else neighbours(offset, axis, count // 2)


def runs_along(offset: Index, axis: Axis, lanes: int) -> bool:
    """Whether each vector along `axis` lies within as many neighbouring elements."""
    changes = _changes(offset, axis, lanes)
    return changes is not None and sum(step * (count - 1) if step > 0 else lanes for step, count in changes) < lanes


def _changes(offset: Index, axis: Axis, run: int) -> list[tuple[int, int]] | None:
    """The weight of each term that changes within a `run` along `axis`, and how many values it takes there.

    None if runs differ in that.
    """
    changes = []
    for atom, weight in part_along(offset, axis).terms:
        if atom is axis:
            changes.append((weight, run))
        elif not (isinstance(atom, Digit) and _counts_from_a_multiple(atom.number, axis, run)):
            return None
        elif atom.divisor % run:
            period = atom.divisor * (atom.modulus or run)
            if run % atom.divisor or (period % run and run % period):
                return None
            changes.append((weight, min(period, run) // atom.divisor))
    return changes


def _counts_from_a_multiple(number: Index, axis: Axis, run: int) -> bool:
    others = [weight for atom, weight in number.terms if atom is not axis]
    return number.stride(axis) == 1 and math.gcd(number.offset, *others) % run == 0
