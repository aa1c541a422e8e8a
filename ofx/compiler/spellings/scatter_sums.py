"""Several scatters that add into one array, as the corners of a cell do in interpolation's gradient, become one."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial, reduce

from ofx.compiler.graph import Graph
from ofx.compiler.spellings.rules import is_zero, replace, sums
from ofx.compiler.target import Target
from ofx.core.ir.program import Equation, Value
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.primitives import movement
from ofx.lax.primitives.indexing import scatter_p

# A thread makes this many updates. Wider windows have little work on indices to share, and would hold more memory.
_MOST_STACKED, _WIDEST_WINDOW, _MANY_UPDATES = 8, 4, 2**18


def _adding(graph: Graph, x: Value, target: Target) -> Equation | None:
    """The scatter that makes `x`, if its order of terms is free."""
    maker = graph.definitions.get(x)
    is_sum = maker and maker.primitive is scatter_p and maker.params["combine"] == "add" and x.type.dtype.itemsize >= 4
    return maker if is_sum and target.machine and not target.orders_scatters else None


def chain_summed(graph: Graph, target: Target) -> None:
    """`scatter(0, a) + scatter(0, b)` is `scatter(scatter(0, a), b)`, which fills and adds no second array."""
    for total, terms in sums(graph):
        makers = [_adding(graph, x, target) if graph.only_user(x) else None for x in terms]
        scatters = [x for x in makers if x and is_zero(graph, x.inputs[0])]
        if len(scatters) > 1:
            scatters.sort(key=lambda x: graph.places[x.outputs[0]])
            others = [x for x, maker in zip(terms, makers) if not any(maker is each for each in scatters)]
            operands = [scatters[0].inputs[0], *[x for each in scatters for x in each.inputs[1:]], *others]
            replace(graph, total.outputs, partial(_chained, scatters), operands, total.line)


def _chained(scatters: Sequence[Equation], x: Array, *rest: Array) -> list[Array]:
    for scatter in scatters:
        count = len(scatter.inputs) - 1
        x, rest = scatter_p.bind(x, *rest[:count], **scatter.params), rest[count:]
    return [reduce(basics.add, rest, x)]


def stack_chained(graph: Graph, target: Target) -> None:
    chains: dict[Value, list[Equation]] = defaultdict(list)
    for equation in graph.program.equations:
        if equation.primitive is scatter_p and _adding(graph, equation.outputs[0], target):
            x, updates, index = equation.inputs[:3]
            if _MANY_UPDATES <= updates.type.size <= _WIDEST_WINDOW * index.type.size:
                before = chains.get(x, []) if graph.only_user(x) and x not in equation.inputs[1:] else []
                continues = 0 < len(before) < _MOST_STACKED and _form(before[0]) == _form(equation)
                chains[equation.outputs[0]] = [*(chains.pop(x) if continues else ()), equation]
    for chain in (chain for chain in chains.values() if len(chain) > 1):
        operands = [chain[0].inputs[0], *[x for each in chain for x in each.inputs[1:]]]
        replace(graph, chain[-1].outputs, partial(_stacked, chain[0]), operands, chain[0].line)


def _form(scatter: Equation) -> Hashable:
    return *[x.type[:2] for x in scatter.inputs], *scatter.params.items()


def _stacked(first: Equation, x: Array, *rest: Array) -> list[Array]:
    count, axis = len(first.inputs) - 1, first.params["batch"]
    stacks = [
        movement.concatenate([movement.expand_dims(y, (axis,)) for y in rest[at::count]], axis) for at in range(count)
    ]
    return [scatter_p.bind(x, *stacks, **first.params)]
