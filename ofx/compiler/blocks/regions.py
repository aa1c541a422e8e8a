"""Finding chains of products: all that follows from one product while staying apart along one of its axes."""

import heapq
import math
from collections.abc import Callable, Container
from typing import NamedTuple

from ofx.compiler.blocks.dimensions import factors_of
from ofx.compiler.fusion.materialize import updates_in_place
from ofx.compiler.graph import Graph
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Program, Value, Var
from ofx.core.tracing.basics import transpose_p
from ofx.core.tracing.primitive import Role
from ofx.lax.primitives.indexing import gather_p

_MOST_EQUATIONS, _DEEPEST_SIDE = 600, 12


class Chain(NamedTuple):
    """`program`, given `arguments`, takes the place of the equations that define `members`."""

    program: Program
    arguments: list[Var]
    members: list[Var]
    # What it computes for itself, though the rest of the program may do so too.
    copies: list[Var]

    @property
    def products(self) -> list[Equation]:
        return [equation for equation in self.program.equations if equation.primitive.is_contraction]


# Whether a product, a sort or a gather can join a chain, given the bytes of its arrays that are not cut.
Admits = Callable[[Equation, float], bool]


def grow(
    graph: Graph,
    seed: Equation,
    axis: int,
    taken: Container[Value],
    admits: Admits,
    descends: Callable[[Value], bool],
    *,
    rereads: bool,
) -> Chain | None:
    """The chain along that axis of the seed's result, from what `descends` from it and is not `taken`.

    If it `rereads`, it takes an array once for each way that it is cut, as `x @ x.T` needs.
    """
    growth = (_Rereading if rereads else _Growth)(graph, taken, admits)
    if not growth.add(seed, {seed.outputs[0]: axis}):
        return None
    growth.follow(seed.outputs[0], descends)
    return growth.chain()


class _Growth:
    """`axes` has the cut axis of each array that the chain makes or reads."""

    def __init__(self, graph: Graph, taken: Container[Value], admits: Admits) -> None:
        self.graph, self.taken, self.admits = graph, taken, admits
        self.axes: dict[Value, int] = {}
        self.members: dict[Var, Equation] = {}
        # Copies of equations that may have other users, and whose results are larger than what they are made from.
        self.copies: dict[Var, Equation] = {}

    def follow(self, start: Var, descends: Callable[[Value], bool]) -> None:
        users, equations = self.graph.users, self.graph.program.equations
        waiting = sorted(users[start])
        seen = set(waiting)
        while waiting:
            equation = equations[heapq.heappop(waiting)]
            known = {x: self.axes[x] for x in equation.inputs if x in self.axes}
            # Sums over the axis, and whatever else comes of the chain, can be had only once all of it is done.
            is_late = any(descends(x) and not (x in self.members and x in self.axes) for x in equation.inputs)
            if is_late or len(self.members) >= _MOST_EQUATIONS or not self.add(equation, known):
                continue
            for user in {user for var in equation.outputs for user in users[var]} - seen:
                seen.add(user)
                heapq.heappush(waiting, user)

    def add(self, equation: Equation, known: dict[Value, int]) -> bool:
        if (axes := self._cut_axes(equation, known)) is None:
            return False
        self.axes |= axes
        self.members |= dict.fromkeys(equation.outputs, equation)
        for x in equation.inputs:
            if x in axes and x not in self.members and (copies := self._expansion(x, axes[x], _DEEPEST_SIDE)):
                for copy, its_axes in copies:
                    self.copies[copy.outputs[0]] = copy
                    self.axes |= its_axes
        return True

    def _cut_axes(self, equation: Equation, known: dict[Value, int]) -> dict[Value, int] | None:
        """The axis of each of an equation's arrays that goes with those that are `known`, if it can be cut there."""
        primitive, values = equation.primitive, (*equation.inputs, *equation.outputs)
        sums = primitive.is_reduction or primitive.is_contraction
        if primitive.is_opaque or primitive.multiple_results:
            is_plain = not (primitive.holds_programs or primitive.is_barrier or primitive.is_collective)
            joins = is_plain and not (primitive.is_foreign or equation.has_effects) and self.admits(equation, math.inf)
        else:
            joins = (sums or primitive.role is not Role.OTHER) and not updates_in_place(equation)
        if not joins or equation.outputs[0] in self.taken:
            return None
        factors = factors_of(equation)
        labelled = list(zip(values, (*factors.operands, *[factors.result] * len(equation.outputs))))
        labels = {own[known[x]] for x, own in labelled if x in known}
        if len(labels) != 1 or (label := labels.pop()) is None or factors.pieces_meet(label):
            return None
        is_float_sum = sums and factors.combine == "add" and dtypes.is_inexact(values[-1].type.dtype)
        if not (label in factors.result or is_float_sum):
            return None
        axes = {x: own.index(label) for x, own in labelled if label in own}
        if any(axes.get(x) != (own.index(label) if label in own else None) for x, own in labelled):
            return None
        if any(self.axes.get(x, axis) != axis for x, axis in axes.items() if x in self.members):
            return None
        if primitive.is_contraction:
            # An array with the cut axis among the batch is as good as whole for the products of one entry.
            shared = all(label in own for _, own in labelled)
            whole = [x.type.nbytes for x in values if x not in axes]
            each = min(x.type.nbytes // x.type.shape[axes[x]] for x in values) if shared else max(whole)
            if not self.admits(equation, each):
                return None
        return axes

    def _expansion(self, value: Value, axis: int, depth: int) -> list[tuple[Equation, dict[Value, int]]] | None:
        """The equations that make `value` from much smaller arrays, such as a mask, a bias or another product."""
        equation = self.graph.definitions.get(value)
        if not depth or equation is None or value in self.copies or value in self.members:
            return None
        if equation.primitive.is_reduction or equation.primitive.is_opaque or equation.primitive.multiple_results:
            return None
        if (axes := self._cut_axes(equation, {value: axis})) is None:
            return None
        found = []
        for x in equation.inputs:
            if x in self.members or x in self.copies:
                continue
            earlier = self._expansion(x, axes[x], depth - 1) if x in axes else None
            is_view = depth == _DEEPEST_SIDE and equation.primitive is transpose_p
            is_view |= equation.primitive is gather_p and self.admits(equation, math.inf)
            if earlier is None and not is_view and 2 * x.type.nbytes > value.type.nbytes:
                return None
            found += earlier or []
        return [*found, (equation, axes)]

    def chain(self) -> Chain:
        graph, inside = self.graph, self.copies | self.members
        equations = [graph.program.equations[place] for place in sorted({graph.places[var] for var in inside})]
        places = {graph.places[var] for var in self.members}
        outputs = [x for x in self.members if x in graph.outputs or not places.issuperset(graph.users[x])]
        inputs = {x: None for equation in equations for x in equation.inputs if isinstance(x, Var) and x not in inside}
        return Chain(Program(list(inputs), equations, outputs), list(inputs), list(self.members), list(self.copies))


class _Rereading(_Growth):
    def add(self, equation: Equation, known: dict[Value, int]) -> bool:
        return super().add(equation, {x: axis for x, axis in known.items() if x in self.members or not self.members})

    def chain(self) -> Chain:
        shared, equations = super().chain().program, list[Equation]()
        readings: dict[tuple[Value, int | None], Var] = {}
        arguments: dict[Var, Var] = {}

        def reading(x: Value, axis: int | None) -> Value:
            if x in self.members or not isinstance(x, Var):
                return x
            if (x, axis) not in readings:
                readings[x, axis] = own = Var(x.type)
                copy = self.copies.get(x)
                if copy and axis is not None and (axes := self._cut_axes(copy, {x: axis})):
                    add(copy._replace(outputs=(own,)), axes)
                else:
                    arguments[own] = x
            return readings[x, axis]

        def add(equation: Equation, axes: dict[Value, int]) -> None:
            equations.append(equation._replace(inputs=tuple([reading(x, axes.get(x)) for x in equation.inputs])))

        for equation in shared.equations:
            if equation.outputs[0] in self.members:
                known: dict[Value, int] = {
                    x: self.axes[x]
                    for x in (*equation.inputs, *equation.outputs)
                    if x in self.members and x in self.axes
                }
                add(equation, self._cut_axes(equation, known) or {})
        return Chain(
            Program(list(arguments), equations, shared.outputs),
            list(arguments.values()),
            list(self.members),
            list(self.copies),
        )
