"""Putting a program's kernels and other steps in order, with independent kernels packed into one launch."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from ofx.compiler.fusion.assemble import Fused, assemble
from ofx.compiler.fusion.fuse import Task, fuse, opaque_operands
from ofx.compiler.fusion.host_routes import route_host_products
from ofx.compiler.fusion.materialize import Storage
from ofx.compiler.fusion.outlines import Outlines
from ofx.compiler.fusion.roots import Kind
from ofx.compiler.fusion.routes import route_products
from ofx.compiler.fusion.thread_loops import as_one_kernel
from ofx.compiler.passes import collectives, matrices
from ofx.compiler.passes.collectives import Access, Arrival, Exchange
from ofx.compiler.planning import notes
from ofx.compiler.primitives import matmul_p, ready_kernel_p, repeat_p
from ofx.compiler.target import Target
from ofx.core.ir.program import Equation, Program, Var
from ofx.core.runtime.backend import Note
from ofx.lax.primitives.collectives import all_gather_p

# Running a kernel early, or late, is harmless if it holds no more memory than this meanwhile.
_SMALL_BYTES = 2**21
_MAX_PACKED = 512


class Opaque(NamedTuple):
    """A product, a routine, control flow or a barrier, with the variables that hold its operands."""

    equation: Equation
    operands: list[Var]
    views: list[matrices.View]
    regions: list["Region"]


RegionStep = list[Fused] | Opaque | Exchange | Arrival


class Region(NamedTuple):
    """A program as steps on variables. A list of kernels is one launch."""

    inputs: tuple[Var, ...]
    steps: list[RegionStep]
    outputs: list[Var]
    notes: tuple[Note, ...]


def schedule(program: Program, target: Target, outlines: Outlines | None = None) -> Region:
    program = route_host_products(route_products(program, target), target)
    storage = Storage(program, target, outlines or Outlines())
    outputs = [storage.holder(output) for output in program.outputs]
    tasks, needed = _live(fuse(program, storage), outputs)
    steps: list[RegionStep] = []
    for batch in _in_order(tasks, needed, set(outputs)):
        if batch[0].roots:
            steps.append([assemble(task, storage, needed) for task in batch])
        elif _is_collective(batch[0]):
            equations = [task.equation for task in batch]
            steps.append(Exchange(equations, [storage.holder(equation.inputs[0]) for equation in equations]))
        else:
            steps.append(_opaque_step(batch[0].equation, storage, target))
    if target.overlaps_collectives and any(isinstance(step, Exchange) for step in steps):
        steps = collectives.overlapped(steps, [Access(reads(step), _writes(step)) for step in steps])
    found = list(notes.of_stored(sorted(tasks, key=lambda task: task.order), needed, set(outputs)))
    for step in steps:
        if isinstance(step, Opaque):
            found += [*notes.of_loop(step.equation), *(note for region in step.regions for note in region.notes)]
    return Region(program.inputs, steps, outputs, tuple(dict.fromkeys(found)))


def reads(step: RegionStep) -> list[Var]:
    """The variables that must still be in memory at `step`."""
    if isinstance(step, Opaque | Exchange):
        return step.operands
    if isinstance(step, Arrival):
        return step.exchange.operands + step.exchange.results
    loaded = [var for fused in step for var in fused.variables if var not in fused.written]
    return loaded + [base for fused in step for base in fused.written.values() if base]


def _writes(step: RegionStep) -> list[Var]:
    if isinstance(step, list):
        return [var for fused in step for var in fused.written]
    return list(step.equation.outputs) if isinstance(step, Opaque) else []


def _is_collective(task: Task) -> bool:
    return task.equation.primitive.is_collective


def _opaque_step(equation: Equation, storage: Storage, target: Target) -> list[Fused] | Opaque:
    if equation.primitive is ready_kernel_p:
        variables = (*opaque_operands(equation, storage), *equation.outputs)
        return [Fused(equation.params["nest"], variables, dict.fromkeys(equation.outputs), equation.params["lines"])]
    if equation.primitive is repeat_p and not target.is_block and (fused := as_one_kernel(equation, storage)):
        return [fused]
    views = [storage.views[operand] for operand in equation.inputs if equation.primitive is matmul_p]
    bodies = [] if equation.primitive.is_routine else equation.subprograms()
    regions = [schedule(body, target, storage.outlines) for body in bodies]
    return Opaque(equation, opaque_operands(equation, storage), views, regions)


def _live(tasks: list[Task], outputs: list[Var]) -> tuple[list[Task], set[Var]]:
    """The tasks whose results are used, and the variables that must be in memory.

    Folding indices can leave a whole array unread, as when a slice takes one side of a concatenation.
    """
    needed, live = set(outputs), []
    waiting = {task: len(task.consumers) for task in tasks}
    ready = [task for task in tasks if not task.consumers]
    while ready:
        task = ready.pop()
        own = {root.var for root in task.roots.values()} or set(task.equation.outputs)
        if not needed.isdisjoint(own) or task.equation.has_effects:
            live.append(task)
            needed.update(var for var in task.reads if var not in own)
        for producer in task.producers:
            waiting[producer] -= 1
            if not waiting[producer]:
                ready.append(producer)
    return live, needed


def _in_order(tasks: list[Task], needed: Container[Var], outputs: Container[Var]) -> list[list[Task]]:
    """Batches of tasks, as near to the program's own order as dependencies and packing allow."""
    waiting = {task: len(task.producers) for task in tasks}
    queue: list[tuple[float, int, Task]] = []
    packable: dict[object, dict[Task, None]] = defaultdict(dict)
    unsent: dict[object, int] = defaultdict(int)
    contested = _contested(tasks)
    families = {task: task if task in contested else _family(task, needed, outputs) for task in tasks}

    def release(task: Task) -> None:
        # Small kernels that only give results wait until the end, where they share a launch.
        is_small = sum(var.type.nbytes for var in task.reads) <= _SMALL_BYTES
        can_wait = is_small and families[task] is not task and not task.consumers
        unsent[families[task]] += _bytes_to_send(task)
        is_overdue = _bytes_to_send(task) and unsent[families[task]] >= collectives.MERGED_BYTES
        heapq.heappush(queue, (-1 if is_overdue else math.inf if can_wait else _turn(task), task.order, task))
        packable[families[task]][task] = None

    for task in tasks:
        if not task.producers:
            release(task)
    batches = []
    while queue:
        *_, first = heapq.heappop(queue)
        ready = packable[families[first]]
        if first not in ready:
            continue
        # Nothing may depend on the order of a set: every process has to arrive at the same plan.
        batch = sorted(ready, key=lambda task: (task is not first, task.order))[:_MAX_PACKED]
        if _is_collective(first):
            sizes = itertools.accumulate(collectives.size_of(task.equation) for task in batch)
            batch = batch[: max(1, sum(size <= collectives.MERGED_BYTES for size in sizes))]
            unsent[families[first]] -= sum(map(_bytes_to_send, batch))
        batches.append(sorted(batch, key=lambda task: task.order))
        for task in batch:
            del ready[task]
            for consumer in filter(waiting.__contains__, task.consumers):
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    release(consumer)
    return batches


def _bytes_to_send(task: Task) -> int:
    """The size of a small collective that holds back a computed operand while it waits to be merged."""
    waits = _is_collective(task) and task.producers and collectives.is_small(task.equation)
    return collectives.size_of(task.equation) if waits and task.equation.primitive is not all_gather_p else 0


def _turn(task: Task) -> float:
    """When to run a task that is ready: at its place in the program, unless collectives gain by another."""
    if _is_collective(task) and collectives.is_small(task.equation):
        # The later, the more there are to merge it with.
        return min((max(user.roots, default=user.order) - 0.5 for user in task.consumers), default=math.inf)
    # Sending a result at once frees its memory, and leaves the most time for it to arrive.
    senders = [task] if _is_collective(task) else task.consumers if task.roots else []
    sends = senders and all(_is_collective(user) and user.equation.primitive is not all_gather_p for user in senders)
    return -1 if sends and task.producers else task.order


def _contested(tasks: list[Task]) -> set[Task]:
    """Tasks that share an array which one of them updates. Kept in the program's order, they need no copy."""
    users: dict[Var | None, list[Task]] = {root.base: [] for task in tasks for root in task.roots.values()}
    for task in tasks:
        for var in filter(users.__contains__, task.reads):
            users[var].append(task)
    return {task for sharing in users.values() if len(sharing) > 1 for task in sharing}


def _family(task: Task, needed: Container[Var], outputs: Container[Var]) -> object:
    """Tasks of one family share a launch whenever they are ready together."""
    if _is_collective(task) and collectives.is_small(task.equation):
        return collectives.family(task.equation)
    roots = task.roots.values()
    if not roots or any(root.kind in (Kind.SCATTER, Kind.TOTAL) for root in roots):
        return task
    new = [root.var for root in roots if root.base is None and root.var in needed and root.var not in outputs]
    if sum(var.type.nbytes for var in new) > _SMALL_BYTES:
        return task
    if products := [root for root in roots if root.kind is Kind.CONTRACT]:
        return task if products[0].equation.params["staged"] else "products"
    return "elementwise" if task.rows is None else "rows"
