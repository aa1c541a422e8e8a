"""Giving one thread the same point of each of a few planes, as in a `stack` of the components of a field.

Left as it is, each point would choose among the expressions of all the planes, and planes would not share their loads.
"""

from ofx.compiler.fusion.materialize import FEW_PLANES, MANY_POINTS
from ofx.core.ir.index import ZERO
from ofx.core.ir.scalar import InRange
from ofx.kernel.loop_ir import Kernel, Loop
from ofx.kernel.rewriting import Rewriter

# How many times the nodes the planes may have together. More, and they have too little in common to gain.
_GROWTH = 1.7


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
