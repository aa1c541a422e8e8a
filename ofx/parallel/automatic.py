"""The search for `shard(f, mesh, "auto")`, which may split anything and weighs estimated time against memory.

Times are in bytes sent over a link within a machine. The ratios are nominal ones for a data centre's cards.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

from ofx.core.ir.program import Program, Value
from ofx.core.sharding.layout import Layout
from ofx.core.sharding.mesh import AbstractMesh
from ofx.lax.primitives.constraint import constrain_p
from ofx.parallel.graph import Graph, Node, Port
from ofx.parallel.search import BROADCAST, PARTIAL, AxisSearch, Costs, Search, conversions, state_along

# The time to touch a byte of memory, and to multiply and add.
_MEMORY, _PRODUCT = 1 / 30, 1 / 1000
# So many consecutive devices of a mesh are taken to share a machine. Links between machines are this much slower.
_MACHINE, _SLOWDOWN = 8, 8
# A sum that is scattered and gathered again costs a little more than one all-reduce, so it needs a reason.
_GATHERING = 1.25
# What a byte that is held throughout costs, in the searches that are tried in turn until one fits.
RENTS = (0, 0.5, 4, 32, 1024)


def memory_limit_of(program: Program) -> float | None:
    """The bytes that a device may use, which may be infinite, if the program asks for its layouts to be chosen."""
    own = (each.params.get("memory_limit") for each in program.equations if each.primitive is constrain_p)
    inner = (memory_limit_of(body) for each in program.equations for body in each.subprograms())
    return min((limit for limit in (*own, *inner) if limit is not None), default=None)


def _speed(mesh: AbstractMesh, name: str) -> float:
    reach = mesh.count(mesh.axis_names[mesh.axis_names.index(name) :])
    return 1 / _SLOWDOWN if mesh.size > _MACHINE and _MACHINE % reach else 1


def _lifetimes(graph: Graph) -> dict[Value, float]:
    """The share of a run for which each variable is held."""
    born: dict[Value, int] = {}
    lifetimes: dict[Value, float] = {}
    for time, node in enumerate(graph.nodes):
        born.update({port.value: time for port in node.outputs})
        for port in node.inputs:
            lifetimes[port.value] = (time - born.get(port.value, time)) / len(graph.nodes)
    return lifetimes


class FreeSearch(AxisSearch):
    """Costs are scaled so that a byte sent along this axis costs one."""

    rounds = 1

    def __init__(self, graph: Graph, mesh: AbstractMesh, name: str, held: dict[Value, Layout], rent: float) -> None:
        self.speed = _speed(mesh, name)
        self.rent, self.lifetimes, self.ends = rent * self.speed, _lifetimes(graph), {*graph.arguments, *graph.results}
        super().__init__(graph, mesh, name, held)

    def follow_splits(self) -> tuple[dict[Node, set[Hashable]], dict[Node, set[Hashable]]]:
        labels = {node: {label for label in node.sizes if self.can_split(node, label)} for node in self.graph.nodes}
        return labels, labels

    def holding_costs(self, var: Value) -> Costs:
        whole = self.rent * self.lifetimes.get(var, 0) * self.bytes(var, self.held[var])
        *splits, summed, broadcast = super().holding_costs(var)
        return [*(cost + whole / self.count for cost in splits), summed + whole, broadcast + whole]

    def prices(self, node: Node, place: int) -> Sequence[Sequence[float]]:
        port, is_output = node.ports[place], place >= len(node.inputs)
        sides = self.held[port.value], node.layouts[place]
        # An argument that is gathered is not kept for the backward pass, but gathered again.
        gathering = _GATHERING * (2 if is_output and node in self.ends else 1)
        # What earlier axes exchange here shrinks if this one splits the value.
        elsewhere = self._traffic(port, *(sides[::-1] if is_output else sides)) * (1 - 1 / self.count)
        states = [*range(port.value.type.ndim), PARTIAL, BROADCAST]

        def adjusted(price: float, source: int, goal: int) -> float:
            stays_small = goal >= 0 and source != PARTIAL
            return price * (gathering if source >= 0 > goal else 1) + (0 if stays_small else elsewhere)

        rows = zip(states, super().prices(node, place))
        return [[adjusted(price, source, goal) for goal, price in zip(states, row)] for source, row in rows]

    def _traffic(self, port: Port, source: Layout, goal: Layout) -> float:
        if source == goal:
            return 0
        nbytes, aligned = max(self.bytes(port.value, side) for side in (source, goal)), (True,) * len(goal.splits)
        return sum(
            conversions(nbytes, count, port.times, aligned)[state_along(source, name)][state_along(goal, name)]
            * (self.speed / _speed(self.mesh, name))
            for name, count in self.mesh.shape.items()
        )

    def work(self, node: Node, touched: float, label: Hashable) -> float:
        def piece(label: Hashable, count: int = 1) -> int:
            return math.ceil(self.mesh.piece_size(max(node.sizes[label]), node.splits_of(label)) / count)

        time = _MEMORY * touched
        if node.is_contraction:
            time += _PRODUCT * node.ports[-1].times * math.prod(map(piece, node.sizes.keys() - node.factors.route[1:]))
        whole = self.speed * time + (self.rent * touched if node in self.ends else 0)
        return whole if label is None else whole * piece(label, self.count) / piece(label)


class ModelSearch(FreeSearch):
    """Leaves the data whole, which is the arguments that are not updated, and so finds tensor parallelism.

    That takes many changes at once, which passing messages misses if splitting the data is nearly as good.
    """

    def follow_splits(self) -> tuple[dict[Node, set[Hashable]], dict[Node, set[Hashable]]]:
        labels, _ = super().follow_splits()
        dims: dict[Value, set[int]] = defaultdict(set)
        data = {node for node in self.graph.arguments if not node.inputs}
        for node in self.graph.nodes * 2:  # A loop's carry learns from its body in the second round.
            arriving = {port.labels[dim] for port in node.inputs for dim in dims[port.value]} - {None}
            whole = set(node.sizes) if node in data else arriving
            labels[node] -= whole
            for port in node.outputs:
                dims[port.value].update(dim for dim, label in enumerate(port.labels) if label in whole)
        return labels, labels


def searches(rent: float) -> list[Search]:
    return [partial(search, rent=rent) for search in (FreeSearch, ModelSearch)]
