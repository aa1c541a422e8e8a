"""A program as a graph in which some variables get new definitions."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ofx.compiler.fusion.expressions import Slots
from ofx.core.ir.index import Point, flatten, unflatten
from ofx.core.ir.program import Equation, Program, Value, Var
from ofx.core.tracing import basics
from ofx.core.tracing.primitive import Role
from ofx.lax.primitives.movement import reshape_p


class Graph:
    """`users` and `places` number equations by their position in the program. `slots` serve all expressions."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.outputs = set(program.outputs)
        self.slots = Slots()
        self.definitions: dict[Value, Equation] = {}
        self.places: dict[Value, int] = {}
        self.users: dict[Value, list[int]] = defaultdict(list)
        self._replaced: dict[int, list[Equation]] = {}
        for place, equation in enumerate(program.equations):
            self.definitions.update(dict.fromkeys(equation.outputs, equation))
            self.places.update(dict.fromkeys(equation.outputs, place))
            for value in dict.fromkeys(equation.inputs):
                self.users[value].append(place)

    def only_user(self, var: Value) -> Equation | None:
        users = self.users[var]
        return self.program.equations[users[0]] if len(users) == 1 and var not in self.outputs else None

    def ancestors_among(self, marked: Sequence[Var]) -> dict[Value, int]:
        """For each variable, bit `n` is set if it is, or depends on, the `n`-th of `marked`."""
        bits: dict[Value, int] = defaultdict(int, {var: 1 << number for number, var in enumerate(marked)})
        for equation in self.program.equations:
            inherited = 0
            for value in equation.inputs:
                inherited |= bits[value]
            for var in equation.outputs:
                bits[var] |= inherited
        return bits

    def redefine(self, variables: Iterable[Var], equations: list[Equation]) -> None:
        """Drops the definitions of `variables`, for `equations` that give them among others."""
        first, *others = sorted({self.places[var] for var in variables})
        self._replaced |= {first: equations} | {place: [] for place in others}

    def rewritten(self) -> Program:
        """The new program, as near to the old order as can be. If there is no such order, the old program."""
        old = self.program
        if not self._replaced:
            return old
        equations = [new for place, kept in enumerate(old.equations) for new in self._replaced.get(place, [kept])]
        makers = {var: place for place, equation in enumerate(equations) for var in equation.outputs}
        needs = [{makers[value] for value in equation.inputs if value in makers} for equation in equations]
        effects = [place for place, equation in enumerate(equations) if equation.has_effects]
        for earlier, later in itertools.pairwise(effects):
            needs[later].add(earlier)
        followers = defaultdict(list)
        for place, needed in enumerate(needs):
            for maker in needed:
                followers[maker].append(place)
        ready, ordered = [place for place, needed in enumerate(needs) if not needed], []
        while ready:
            ordered.append(equations[place := heapq.heappop(ready)])
            for follower in followers[place]:
                needs[follower].remove(place)
                if not needs[follower]:
                    heapq.heappush(ready, follower)
        return Program(old.inputs, ordered, old.outputs).pruned() if len(ordered) == len(equations) else old


def keeps_elements(equation: Equation) -> bool:
    """Whether each element of the result comes from one element of each operand, and the other way round."""
    primitive = equation.primitive
    return primitive.role is Role.ELEMENTWISE or primitive in (basics.transpose_p, reshape_p)


def onward(equation: Equation, at: Point) -> Point:
    """Where an equation that `keeps_elements` takes its operand's element `at`."""
    if equation.primitive is basics.transpose_p:
        return tuple(at[axis] for axis in equation.params["permutation"])
    if equation.primitive is reshape_p:
        return unflatten(flatten(at, equation.inputs[0].type.shape), equation.params["shape"])
    return at
