"""Rewriting a kernel whose neighbouring points read the same elements, as those of a filter do.

Most of its loads cross cache lines, and take longer than its arithmetic. In a band of rows, each serves several.
"""

import itertools
from functools import partial, reduce

from ofx.backends.cpu.codegen.lanes import choose_lanes
from ofx.backends.cpu.codegen.substitution import substituted, substituting
from ofx.core.ir import scalar
from ofx.core.ir.index import ZERO, Axis
from ofx.core.ir.scalar import Load
from ofx.kernel.loop_ir import Kernel, identity

# The most terms that are written out for a point, and loads for a band.
_MOST_TERMS, _MOST_LOADS = 25, 64
_MOST_NODES = 1000
# With more instructions than this for each load, a band would only take longer to compile.
_MOST_WORK = 8
# The rows of a band, the best first, and the share of the loads that it may keep.
_HEIGHTS, _KEPT = (4, 5, 3, 2), 2 / 3


def with_taps_written_out(kernel: Kernel) -> Kernel:
    """A short reduction over windows as a kernel without passes, whose terms come in the same order."""
    only, *later = kernel.passes
    if later or only.stores or only.totals or kernel.loops or kernel.column_count > _MOST_TERMS:
        return kernel
    if kernel.column_count * len(kernel.nodes) > _MOST_NODES or not any(_slides(x, kernel) for x in _loads(kernel)):
        return kernel
    if choose_lanes(kernel)[0].axis is not kernel.rows[-1]:
        return kernel
    places = itertools.product(*[range(axis.extent) for axis in kernel.columns])
    taps = [substituting({axis: ZERO + at for axis, at in zip(kernel.columns, place)}) for place in places]
    results = {}
    for node in only.reductions:
        terms = [identity(node.operation, node.dtype), *[tap(node.value) for tap in taps]]
        results[node] = reduce(partial(scalar.apply, node.operation), terms)
    return Kernel(kernel.rows, (), (), (), substituted(kernel, results), 1)


def _loads(kernel: Kernel) -> list[Load]:
    return [node for node in kernel.nodes if isinstance(node, Load) and node.axes]


def _slides(load: Load, kernel: Kernel) -> bool:
    """Whether a step to the next term reads what a step to another point does."""
    by_rows, by_columns = ({load.offset.stride(axis) for axis in axes} for axes in (kernel.rows, kernel.columns))
    return any(by_rows & by_columns)


def in_bands(kernel: Kernel) -> Kernel:
    """`kernel`, with several places along its last axis but one at each step if they share many loads."""
    if len(kernel.rows) < 2 or choose_lanes(kernel)[0].axis is not kernel.rows[-1]:
        return kernel
    lanes = choose_lanes(kernel)[0]
    if sum(lanes.cost(node) for node in kernel.nodes if lanes.axis in node.axes) > _MOST_WORK * len(_loads(kernel)):
        return kernel
    *outer, row, last = kernel.rows
    for height in _HEIGHTS:
        if row.extent % height == 0 and row.extent > height and height * len(kernel.nodes) <= _MOST_NODES:
            band = Axis(row.name, row.extent // height)
            stores = [x for at in range(height) for x in substituted(kernel, {row: band.as_index() * height + at})]
            banded = Kernel((*outer, band, last), (), (), (), tuple(stores), 1)
            if len(_loads(banded)) <= min(_KEPT * height * len(_loads(kernel)), _MOST_LOADS):
                return banded
    return kernel
