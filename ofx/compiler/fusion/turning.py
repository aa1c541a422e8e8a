"""Giving a kernel a transposed copy of an operand that it would otherwise read across the lines of memory."""

import math
from collections.abc import Sequence
from typing import Any

from ofx.compiler import cost
from ofx.compiler.fusion.assemble import Fused, with_dense_slots
from ofx.compiler.fusion.expressions import Slots
from ofx.compiler.target import Machine
from ofx.core.ir.index import Axis
from ofx.core.ir.interning import Node
from ofx.core.ir.program import Var
from ofx.core.ir.scalar import Load
from ofx.core.ir.types import ArrayType
from ofx.kernel.loop_ir import Kernel, Store, Total, extents, position
from ofx.kernel.rewriting import Rewriter

# Threads run along no shorter axis. Without passes, tiles serve an operand that is read fewer times than this.
_SHORTEST_AXIS, _MANY_READS = 32, 8


def with_turned_operands(fused: Fused, machine: Machine) -> tuple[list[Fused], Fused]:
    """The copies that are estimated to pay for themselves, and `fused` on those."""
    kernel = fused.kernel
    if not isinstance(kernel, Kernel) or kernel.loops or not (orders := _orders(kernel, machine)):
        return [], fused
    turned = {load: Var(ArrayType(extents(axes), load.dtype)) for load, axes in orders.items()}

    def copying(load: Load) -> Fused:
        store = Store(1, position(orders[load]), Load(load.dtype, 0, load.offset, None), None, None)
        variables = fused.variables[load.slot], turned[load]
        return Fused(Kernel(orders[load], (), (), (), (store,), 1), variables, {turned[load]: None}, fused.lines[:1])

    def write(slots: Slots) -> Kernel:
        def renumbered(old: Node, new: Node) -> Node:
            if isinstance(old, Load) and old in turned:
                return Load(old.dtype, slots[turned[old]], position(orders[old]), None)
            if isinstance(new, Load | Store | Total):
                slot = slots[fused.variables[new.slot]]
                fields: list[Any] = [slot if name == "slot" else getattr(new, name) for name in new.fields]
                return type(new)(*fields)
            return new

        return Rewriter(then=renumbered)(kernel)

    rewritten, variables = with_dense_slots(write)
    return list(map(copying, turned)), fused._replace(kernel=rewritten, variables=variables)


def _orders(kernel: Kernel, machine: Machine) -> dict[Load, tuple[Axis, ...]]:
    """The loads to copy, each with its axes in the order that most bytes have."""
    points, axes = kernel.counted_points, (*kernel.rows, *kernel.columns)
    crossing = points * cost.STREWN_CYCLES / (machine.processors * machine.clock)
    if crossing < cost.streaming(machine, 0):
        return {}
    accesses = [x for x in kernel.nodes if isinstance(x, Load | Store)]
    lines = {x: line for x in accesses if (line := _line_of(x, axes))}
    weights = {axis: sum(_weight(x) for x, line in lines.items() if line is axis) for axis in axes}
    along = max(weights, key=weights.__getitem__)
    if not weights[along] or along.extent < _SHORTEST_AXIS:
        return {}
    main = max((x for x, line in lines.items() if line is along), key=_weight).offset
    ordered = sorted(axes, key=lambda axis: (axis is along, -abs(main.stride(axis) or math.inf)))
    found = {}
    for load in (x for x in lines if isinstance(x, Load) and not x.guard and x.slot not in kernel.written_slots):
        own = tuple(axis for axis in ordered if axis in load.axes)
        size, step = math.prod(extents(own)), abs(load.offset.stride(along) or 0) * load.dtype.itemsize
        is_plain = size <= load.offset.high - load.offset.low + 1 and all(atom in own for atom, _ in load.offset.terms)
        is_busy = not load.axes.isdisjoint(kernel.columns) if kernel.passes else size * _MANY_READS <= points
        copying = cost.streaming(machine, 2 * cost.REORDERING * size * load.dtype.itemsize)
        if is_plain and is_busy and step >= cost.LINE_BYTES and copying < crossing:
            found[load] = own
    return found


def _line_of(access: Load | Store, axes: Sequence[Axis]) -> Axis | None:
    return next((axis for axis in axes if access.offset.stride(axis) == 1), None)


def _weight(access: Load | Store) -> float:
    """Its bytes. A store cannot be turned, and so counts for more."""
    size = math.prod(axis.extent for axis in access.offset.axes)
    return size * (access.dtype.itemsize if isinstance(access, Load) else 2.5 * access.value.dtype.itemsize)
