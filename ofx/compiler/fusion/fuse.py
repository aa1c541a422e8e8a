"""Gathering roots into groups, each of which becomes one kernel.

Two groups join when they run over the same rows and columns, each reads of the other only what the same
point or row computes, and nothing else has to run between them.
"""

from collections.abc import Hashable, Iterable

from ofx.compiler.fusion.materialize import Storage, is_opaque
from ofx.compiler.fusion.roots import Kind, Root
from ofx.compiler.fusion.traversals import Traversals
from ofx.compiler.primitives import matmul_p
from ofx.core.ir.program import Equation, Program, Var

# Past these, a kernel runs out of registers or compiles slowly: expression nodes, buffers, row reductions,
# column sums and products.
_MAX_WEIGHT = 1200
_MAX_ARRAYS = 64
_MAX_REDUCTIONS = 12
_MAX_TOTALS = 4
MAX_PRODUCTS = 4
# Running a kernel early or late, to share a launch, is harmless if it holds no more memory than this meanwhile.
PACKED_BYTES = 2**21
# How many of an array's latest readers a new reader tries to join.
_SIBLINGS = 3


class Task:
    """A node of the graph of work: a group of roots, or else one opaque equation."""

    def __init__(self, order: int, equation: Equation, root: Root | None) -> None:
        self.order = order
        self.equation = equation
        self.roots = {order: root} if root else {}
        self.points, self.rows = (root.points, root.rows) if root else (0, None)
        self.reads: dict[Var, None] = {}
        self.producers: set[Task] = set()
        self.consumers: set[Task] = set()
        # This task's own bit, and the bits of all that must run before it.
        self.bit = 0
        self.ancestors = 0


def fuse(program: Program, storage: Storage) -> list[Task]:
    graph, traversals = _Graph(storage), Traversals(storage)
    for order, equation in enumerate(program.equations):
        if is_opaque(equation):
            graph.add(Task(order, equation, None), opaque_operands(equation, storage))
        elif equation.outputs[0] not in storage.inlined:
            graph.add_root(order, traversals.root(equation))
    graph.join_candidates()
    return list(graph.tasks)


def opaque_operands(equation: Equation, storage: Storage) -> list[Var]:
    if equation.primitive is matmul_p:
        return [storage.views[operand].holder for operand in equation.inputs]
    return [storage.holder(operand) for operand in equation.inputs]


class _Graph:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.tasks: dict[Task, None] = {}
        self.task_of: dict[Var, Task] = {}
        self.readers: dict[Hashable, list[Var]] = {}
        self.candidates: list[tuple[int, Var, Var]] = []
        self.next_bit = 1
        self.last_effect: Task | None = None

    def add(self, task: Task, reads: Iterable[Var]) -> None:
        task.reads = dict.fromkeys(reads)
        task.bit, self.next_bit = self.next_bit, self.next_bit << 1
        task.producers = {self.task_of[var] for var in task.reads if var in self.task_of}
        if task.equation.has_effects:  # Effects keep the program's order.
            task.producers.update(filter(None, [self.last_effect]))
            self.last_effect = task
        for producer in task.producers:
            producer.consumers.add(task)
            task.ancestors |= producer.ancestors | producer.bit
        self.tasks[task] = None
        self.task_of.update(dict.fromkeys(task.equation.outputs, task))

    def add_root(self, order: int, root: Root) -> None:
        self.add(Task(order, root.equation, root), [*root.reads, *filter(None, [root.base])])
        # The largest producers first, since joining them saves the most; of equals, the latest.
        producers = [var for var in root.reads if var in self.task_of]
        if root.points == 1 and len(producers) > _MAX_REDUCTIONS:  # They are better off side by side in one launch.
            producers = [var for var in producers if self.task_of[var].points == 1]
        partners = sorted(producers, key=lambda var: (-var.type.nbytes, -self.task_of[var].order))
        for work in root.shareable:
            siblings = self.readers.setdefault(work, [])
            partners += reversed(siblings[-_SIBLINGS:])
            siblings.append(root.var)
        self.candidates += [
            (max(root.points, self.task_of[var].points), var, root.var) for var in dict.fromkeys(partners)
        ]

    def join_candidates(self) -> None:
        # Large kernels choose first, or a small one would take the per-row work that lies between two of their passes.
        pairs = [pair for _, *pair in sorted(self.candidates, key=lambda candidate: -candidate[0])]
        # A pair that had such work between them gets a second turn, once that has found its place.
        for pair in [pair for pair in pairs if not self._try_to_join(pair)]:
            self._try_to_join(pair)

    def _try_to_join(self, pair: Iterable[Var]) -> bool:
        first, second = sorted(map(self.task_of.__getitem__, pair), key=lambda task: task.order)
        if first is not second and (space := _common_space(first, second)) and _can_join(first, second):
            self._join(first, second, *space)
            return True
        return first is second

    def _join(self, kept: Task, other: Task, points: int, rows: int | None) -> None:
        kept.points, kept.rows = points, rows
        kept.roots |= other.roots
        kept.reads |= other.reads
        self.task_of.update({root.var: kept for root in other.roots.values()})
        del self.tasks[other]
        for producer in other.producers:
            producer.consumers.remove(other)
            producer.consumers.add(kept)
        for consumer in other.consumers:
            consumer.producers.remove(other)
            consumer.producers.add(kept)
        kept.producers = (kept.producers | other.producers) - {kept, other}
        kept.consumers = (kept.consumers | other.consumers) - {kept, other}
        kept.ancestors = (kept.ancestors | other.ancestors) & ~(kept.bit | other.bit)
        inherited, stale = kept.ancestors | kept.bit, list(kept.consumers)
        while stale:
            task = stale.pop()
            if inherited & ~task.ancestors:
                task.ancestors |= inherited
                stale += task.consumers


def _common_space(a: Task, b: Task) -> tuple[int, int | None] | None:
    """The points and rows of a kernel that holds both. Roots without rows may run once a point or once a row."""
    if not (a.roots and b.roots):
        return None
    if a.rows is None and b.rows is not None:
        a, b = b, a
    fits = (a.points, a.rows) == (b.points, b.rows) or (b.rows is None and b.points in (a.points, a.rows))
    return (a.points, a.rows) if fits else None


def _can_join(a: Task, b: Task) -> bool:
    roots = [*a.roots.values(), *b.roots.values()]
    kinds = [root.kind for root in roots]
    if Kind.SCATTER in kinds or kinds.count(Kind.TOTAL) > _MAX_TOTALS or kinds.count(Kind.REDUCE) > _MAX_REDUCTIONS:
        return False
    if (products := [root for root in roots if root.kind is Kind.CONTRACT]) and not _fit_an_epilogue(products, roots):
        return False
    if sum(root.weight for root in roots) > _MAX_WEIGHT or len(a.reads | b.reads) > _MAX_ARRAYS:
        return False
    return _may_follow(a, b) and _may_follow(b, a) and not (_keeps_apart(a, b) or _keeps_apart(b, a))


def _keeps_apart(transposing: Task, reducing: Task) -> bool:
    """A kernel with passes has no tiles, so it could not both read and store a transpose in whole sectors."""
    if transposing.rows is not None or reducing.rows is None:
        return False
    has_others = transposing.consumers != {reducing}
    return any(root.transposes and (has_others or root.is_required) for root in transposing.roots.values())


def _fit_an_epilogue(products: list[Root], roots: list[Root]) -> bool:
    are_alike = len({product.signature for product in products}) == 1
    return are_alike and len(products) <= MAX_PRODUCTS and all(_follows_product(root, products[0]) for root in roots)


def _follows_product(root: Root, product: Root) -> bool:
    """Whether `root` runs over the same points. A staged product can also sum its columns, in splits of its rows."""
    if root.kind is not Kind.TOTAL:
        return root.rows is None and root.points == product.points and _fills_vectors(root, product)
    return product.equation.params["staged"] and root.var.type.shape == product.frame.shape_of_totals


def _fills_vectors(root: Root, product: Root) -> bool:
    """On a CPU, an epilogue has its `lanes` along the columns. In a kernel of its own, `root` would have a choice."""
    lanes, n = product.equation.params.get("lanes"), product.var.type.shape[-1]
    if not lanes or root is product:
        return True
    return 2 * n > lanes and all(cut % n == 0 or cut % lanes == n % lanes == 0 for cut in root.cuts - {1})


def _may_follow(reader: Task, writer: Task) -> bool:
    """Whether what `reader` needs of `writer` can be had inside one kernel."""
    if any(producer.ancestors & writer.bit for producer in reader.producers):
        return False
    for written in writer.roots.values():
        if written.base in reader.reads:
            return False
        if written.var in reader.reads:
            for root in reader.roots.values():
                if root.kind is Kind.CONTRACT and written.var in root.reads:
                    return False
                if root.base is written.var or (written.var in root.reads and not root.follows(written)):
                    return False
    return True
