"""Giving one thread the same point of each of a few planes, as in a `stack` of the components of a field.

Left as it is, each point would choose among the expressions of all the planes, and planes would not share their loads.
The same goes for the components of a sum of vectors, such as forces.
"""

from ofx.compiler import cost
from ofx.compiler.fusion.materialize import FEW_PLANES, MANY_POINTS
from ofx.core.ir.index import ZERO
from ofx.core.ir.scalar import InRange, Load
from ofx.kernel.loop_ir import Kernel, Loop, Pass
from ofx.kernel.rewriting import Rewriter

# How many times the nodes the planes may have together. More, and they have too little in common to gain.
_GROWTH = 1.7
_FEW_COMPONENTS, _MANY_TERMS, _SAVING = 4, 2**22, 0.7


def with_planes_written_out(kernel: Kernel) -> Kernel:
    if kernel.passes or kernel.row_count < MANY_POINTS or any(isinstance(node, Loop) for node in kernel.nodes):
        return kernel
    choices = {node.axes for node in kernel.nodes if isinstance(node, InRange)}
    for axis in (axis for axis in kernel.rows[:-1] if axis.extent <= FEW_PLANES and frozenset([axis]) in choices):
        planes = [Rewriter({axis: ZERO + place}) for place in range(axis.extent)]
        stores = tuple(plane(store) for plane in planes for store in kernel.stores)
        # A scatter's updates each count, even if they are alike.
        stores = stores if stores[0].combine else tuple(dict.fromkeys(stores))
        written = Kernel(tuple(other for other in kernel.rows if other is not axis), (), (), (), stores, 1)
        if len(written.nodes) <= _GROWTH * len(kernel.nodes):
            return written
    return kernel


def with_components_written_out(kernel: Kernel) -> Kernel:
    """A kernel of sums, with one row for all places along a short axis if that saves a good part of the work."""
    is_simple = len(kernel.passes) == 1 and not kernel.has_totals and not kernel.passes[0].stores
    if not is_simple or kernel.counted_points < _MANY_TERMS or any(isinstance(node, Loop) for node in kernel.nodes):
        return kernel
    for axis in (axis for axis in kernel.rows if axis.extent <= _FEW_COMPONENTS):
        components = [Rewriter({axis: ZERO + place}) for place in range(axis.extent)]
        sums = tuple(dict.fromkeys(each(x) for each in components for x in kernel.passes[0].reductions))
        stores = tuple(each(store) for each in components for store in kernel.stores)
        rows = tuple(other for other in kernel.rows if other is not axis)
        written = Kernel(rows, kernel.columns, (Pass(sums, (), ()),), (), stores, kernel.splits)
        if _work(written) <= _SAVING * _work(kernel):
            return written
    return kernel


def _work(kernel: Kernel) -> int:
    terms = [node for node in kernel.nodes if not node.axes.isdisjoint(kernel.columns)]
    return kernel.counted_points * (cost.arithmetic(terms) + sum(isinstance(node, Load) for node in terms))
