"""Writing a group of roots as one kernel."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import NamedTuple

from ofx.compiler.fusion.expressions import Expressions, Slots
from ofx.compiler.fusion.fuse import Task
from ofx.compiler.fusion.materialize import Storage
from ofx.compiler.fusion.picks import sum_as_pick, with_choices_last
from ofx.compiler.fusion.roots import Kind, Root
from ofx.compiler.tile_search import tiled
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis
from ofx.core.ir.program import Var
from ofx.core.ir.scalar import ON_BOOLEANS, TRUE, Load, Scalar, select, zero
from ofx.kernel.loop_ir import Kernel, Nest, Pass, Reduce, Store, Total, position
from ofx.kernel.rewriting import only_where
from ofx.kernel.sizes import ceil_div
from ofx.kernel.tile_ir import ONCE, Contraction, Dot, dots_in


class _OpenPass(NamedTuple):
    reductions: list[Reduce]
    stores: list[Store]
    totals: list[Total]


class Fused(NamedTuple):
    """A kernel and the variable in each slot. It defines `written`, each in the memory of its base if it has one."""

    kernel: Nest
    variables: tuple[Var, ...]
    written: dict[Var, Var | None]
    lines: tuple[str, ...]


def with_dense_slots(write: Callable[[Slots], Nest]) -> tuple[Nest, tuple[Var, ...]]:
    """Writes a kernel, and does so again if folding left a slot unused."""
    slots = Slots()
    kernel = write(slots)
    used = {node.slot for node in kernel.nodes if isinstance(node, Load | Store | Total)}
    variables = [var for slot, var in enumerate(slots.variables) if slot in used]
    if variables != slots.variables:
        kernel = write(Slots(variables))
    return kernel, tuple(variables)


def assemble(task: Task, storage: Storage, needed: Container[Var]) -> Fused:
    """The kernel for `task`, which stores only the roots that are `needed` outside it."""
    roots = [root for _, root in sorted(task.roots.items())]
    outline, made = storage.outlines.of([root.equation for root in roots], storage.inlined), storage.outlines.made
    key = Fused, outline.key, task.points, task.rows, *[(root.traversal, root.var in needed) for root in roots]
    if key not in made:
        kernel, *groups = _assembled(task, roots, storage, needed)
        made[key] = kernel, *[[outline.numbers[var] for var in group] for group in groups]
    (kernel, in_slots, applied), variables = made[key], list(outline.numbers)
    written = {root.var: root.base for root in roots if root.var in needed}
    lines = dict.fromkeys([storage.definitions[variables[number]].line for number in applied])
    return Fused(kernel, tuple([variables[number] for number in in_slots]), written, tuple(filter(None, lines)))


def _assembled(
    task: Task, roots: list[Root], storage: Storage, needed: Container[Var]
) -> tuple[Nest, Iterable[Var], Iterable[Var]]:
    """The kernel, the variable in each slot, and those that it computes, the main one first."""
    main = max(roots, key=lambda root: (root.kind is Kind.CONTRACT, root.points, root.kind is not Kind.MAP))
    applied = {main.var: None}
    product = next((root for root in roots if root.kind is Kind.CONTRACT), None)
    write = partial(_write_contraction, product) if product else partial(_write, task)
    kernel, variables = with_dense_slots(lambda slots: write(roots, storage, needed, slots, applied))
    if product and isinstance(kernel, Contraction) and storage.target.machine and not storage.target.is_block:
        params = product.equation.params
        peers = ceil_div(params.get("peers", 1), len(kernel.dots))
        kernel = tiled(kernel, storage.target.machine, staged=params["staged"], peers=peers)
    return kernel, variables, applied


def _write_contraction(
    product: Root, roots: list[Root], storage: Storage, needed: Container[Var], slots: Slots, applied: dict[Var, None]
) -> Nest:
    frame = product.frame
    element, is_real = frame.stores[0].offset, frame.stores[0].guard or TRUE
    values: dict[Var, Scalar] = {}
    expressions = Expressions(storage.inlined, lambda var, *at: values.get(var) or slots.load(var, *at))
    stores, totals = [], []
    for root in roots:
        values[root.var], offset, guard = root.contribution(expressions, element)
        value = only_where(is_real, values[root.var], lambda node: isinstance(node, Dot))
        if root.var in needed and root.kind is Kind.TOTAL:
            value = select(is_real, value, zero(value.dtype))
            totals.append(Total(slots[root.var], frame.column.as_index(), frame.column.extent, value))
        elif root.var in needed:
            stores.append(Store(slots[root.var], offset, value, None, None).only_where(is_real, guard))
    applied.update(expressions.applied)
    if dots_in([*stores, *totals]):
        return frame.replace(stores=tuple(stores), totals=tuple(totals))
    # Folding indices has left the product unread.
    if totals:
        return Kernel((frame.row,), (frame.column,), (Pass((), tuple(stores), tuple(totals)),), (), (), frame.splits)
    axes = frame.split, frame.tap if frame.has_result_for_each_tap else ONCE, frame.batch, frame.row, frame.column
    return Kernel(tuple(axis for axis in axes if axis.extent > 1), (), (), (), tuple(stores), 1)


def _write(
    task: Task, roots: list[Root], storage: Storage, needed: Container[Var], slots: Slots, applied: dict[Var, None]
) -> Kernel:
    length = task.points // (task.rows or task.points)
    cuts = {cut * (task.points // root.points) for root in roots for cut in root.cuts}
    rows = _axes("r", task.points // length, (cut // length for cut in cuts if cut % length == 0))
    columns = _axes("c", length, cuts)
    values: dict[Var, Scalar] = {}
    # The first pass in which each root's value is known.
    known_from: dict[Var, int] = {}
    passes: dict[int, _OpenPass] = defaultdict(lambda: _OpenPass([], [], []))
    row_stores: list[Store] = []
    splits = 1
    expressions = Expressions(storage.inlined, lambda var, *at: values.get(var) or slots.load(var, *at))
    for root in roots:
        per_column = bool(columns) and root.points == task.points
        value, offset, guard = root.contribution(expressions, position(rows + columns if per_column else rows))
        turn = max([known_from.get(var, 0) for var in root.reads], default=0)
        operation = getattr(root.equation.primitive, "operation", "") if root.kind is Kind.REDUCE else ""
        if operation == "add" and (picked := sum_as_pick(value, columns)):
            value, per_column = picked, False
        elif operation:
            operation = ON_BOOLEANS.get(operation, operation) if value.dtype == dtypes.bool_ else operation
            value = Reduce(value.dtype, operation, value, columns)
            if value not in passes[turn].reductions:
                passes[turn].reductions.append(value)
            turn, per_column = turn + 1, False
        values[root.var], known_from[root.var] = value, turn
        if root.var not in needed:
            continue
        if root.kind is Kind.TOTAL:
            splits = root.equation.params["splits"]
            passes[turn].totals.append(Total(slots[root.var], offset, length, value))
        else:
            store = Store(slots[root.var], offset, value, None, root.combine).only_where(guard)
            (passes[turn].stores if per_column else row_stores).append(store)
    applied.update(expressions.applied)
    ordered = tuple(
        Pass(tuple(each.reductions), tuple(each.stores), tuple(each.totals)) for _, each in sorted(passes.items())
    )
    if not ordered:
        return Kernel(rows, (), (), (), tuple(row_stores), splits)
    if not row_stores and not any(each.reductions or each.totals for each in ordered):  # Its sums were only picks.
        return Kernel((*rows, *columns), (), (), (), tuple(x for each in ordered for x in each.stores), splits)
    return with_choices_last(Kernel(rows, columns, ordered, (), tuple(row_stores), splits))


def _axes(prefix: str, size: int, cuts: Iterable[int]) -> tuple[Axis, ...]:
    """Axes with `size` points in all, divided at as many of `cuts` as divide each other."""
    extents, inner = [], 1
    for cut in sorted({*cuts, size}):
        if cut > inner and cut % inner == 0 and size % cut == 0:
            extents.append(cut // inner)
            inner = cut
    return tuple(Axis(f"{prefix}{number}", extent) for number, extent in enumerate(reversed(extents)))
