"""Putting a program's kernels and other steps in order, with independent kernels packed into one launch."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from ofx.compiler.fusion.assemble import Fused, assemble
from ofx.compiler.fusion.fuse import PACKED_BYTES, Task, fuse, opaque_operands
from ofx.compiler.fusion.host_columns import with_columns_walked
from ofx.compiler.fusion.host_routes import route_host_products
from ofx.compiler.fusion.materialize import Storage
from ofx.compiler.fusion.outlines import Outlines
from ofx.compiler.fusion.placement import with_pieces_placed
from ofx.compiler.fusion.roots import Kind
from ofx.compiler.fusion.routes import route_products
from ofx.compiler.fusion.thread_loops import as_one_kernel
from ofx.compiler.fusion.turning import with_turned_operands
from ofx.compiler.passes import collectives, matrices
from ofx.compiler.passes.collectives import Access, Arrival, Exchange
from ofx.compiler.planning import notes
from ofx.compiler.planning.hoisting import hoisted
from ofx.compiler.primitives import join_p, matmul_p, ready_kernel_p, repeat_p, switch_p
from ofx.compiler.target import Target
from ofx.core.ir.program import Equation, Program, Var
from ofx.core.runtime.backend import Note
from ofx.lax.primitives.collectives import all_gather_p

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


def schedule(program: Program, target: Target, outlines: Outlines | None = None, consts: int = 0) -> Region:
    """The body of a loop has the same values at every step in its first inputs, its `consts`."""
    program = route_host_products(route_products(program, target, consts), target)
    program = with_columns_walked(program, target)
    storage = Storage(program, target, outlines or Outlines())
    if (placed := with_pieces_placed(program, storage)) is not program:
        program, storage = placed, Storage(placed, target, storage.outlines)
    outputs = [storage.holder(output) for output in program.outputs]
    tasks, needed = _live(fuse(program, storage), outputs)
    steps: list[RegionStep] = []
    for batch in _in_order(tasks, needed, set(outputs)):
        if batch[0].roots:
            steps += _launches([assemble(task, storage, needed) for task in batch], target)
        elif _is_collective(batch[0]):
            equations = [task.equation for task in batch]
            steps.append(Exchange(equations, [storage.holder(equation.inputs[0]) for equation in equations]))
        else:
            steps += _opaque_steps(batch[0].equation, storage, target)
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


def bases(step: RegionStep) -> dict[Var, Var]:
    """For some results of a step, the operand in whose memory they can be made. No operand is named twice."""
    if isinstance(step, list):
        return {var: base for fused in step for var, base in fused.written.items() if base}
    if not isinstance(step, Opaque):
        return {}
    primitive, results = step.equation.primitive, step.equation.outputs
    if primitive is not switch_p:
        passes_on = primitive is repeat_p or primitive.is_barrier
        return dict(zip(reversed(results), reversed(step.operands))) if passes_on else {}
    found: dict[Var, Var] = {}
    for region in step.regions:
        origins = dict(zip(region.inputs, step.operands[1:]))
        for inner in region.steps:
            origins.update({var: origins[base] for var, base in bases(inner).items() if base in origins})
        for var, output in zip(results, region.outputs):
            if output in origins and origins[output] not in found.values():
                found.setdefault(var, origins[output])
    return found


def parts_in(region: Region) -> dict[Var, list[Var]]:
    """For each part of an array that is made in place, all the parts, which share its memory."""
    joins = [step for step in region.steps if isinstance(step, Opaque) and step.equation.primitive is join_p]
    return {part: join.operands for join in joins for part in join.operands}


def is_chain(region: Region) -> bool:
    """Whether each step needs the one before, so that no two could run side by side."""
    bodies = [body for step in region.steps if isinstance(step, Opaque) for body in step.regions]
    pairs = itertools.pairwise(region.steps)
    return all(not set(_writes(a)).isdisjoint(reads(b)) for a, b in pairs) and all(map(is_chain, bodies))


def _writes(step: RegionStep) -> list[Var]:
    if isinstance(step, list):
        return [var for fused in step for var in fused.written]
    return list(step.equation.outputs) if isinstance(step, Opaque) else []


def _is_collective(task: Task) -> bool:
    return task.equation.primitive.is_collective


def _launches(kernels: list[Fused], target: Target) -> list[list[Fused]]:
    """One launch of `kernels`, after any copies that they gain by."""
    if not target.machine or target.is_block or target.any_size:
        return [kernels]
    pairs = [with_turned_operands(fused, target.machine) for fused in kernels]
    return [*[[copy] for copies, _ in pairs for copy in copies], [fused for _, fused in pairs]]


def _opaque_steps(equation: Equation, storage: Storage, target: Target) -> list[RegionStep]:
    if equation.primitive is ready_kernel_p:
        variables = (*opaque_operands(equation, storage), *equation.outputs)
        return [[Fused(equation.params["nest"], variables, dict.fromkeys(equation.outputs), equation.params["lines"])]]
    if equation.primitive is repeat_p and not target.is_block:
        return [[fused]] if (fused := as_one_kernel(equation, storage)) else _loop_steps(equation, storage)
    views = [storage.views[operand] for operand in equation.inputs if equation.primitive is matmul_p]
    bodies = [] if equation.primitive.is_routine else equation.subprograms()
    regions = [schedule(body, target, storage.outlines) for body in bodies]
    return [Opaque(equation, opaque_operands(equation, storage), views, regions)]


def _loop_steps(loop: Equation, storage: Storage) -> list[RegionStep]:
    operands, consts = opaque_operands(loop, storage), loop.params["num_consts"]
    body = schedule(loop.params["body"], storage.target, storage.outlines, consts)
    overwritten = {*body.outputs, *[base for step in body.steps for base in bases(step).values()]}
    before, rest = hoisted(body, operands[:consts], overwritten.union(parts_in(body)), loop.params["count"])
    made = rest.inputs[: len(rest.inputs) - len(body.inputs)]
    loop = loop._replace(params=loop.params | {"num_consts": len(made) + consts})
    return [*before, Opaque(loop, [*made, *operands], [], [rest])]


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
        is_small = sum(var.type.nbytes for var in task.reads) <= PACKED_BYTES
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
    if sum(var.type.nbytes for var in new) > PACKED_BYTES:
        return task
    if products := [root for root in roots if root.kind is Kind.CONTRACT]:
        return task if products[0].equation.params["staged"] else "products"
    return "elementwise" if task.rows is None else "rows"
