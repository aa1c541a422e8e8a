"""Choosing which arrays get a name of their own, and which are recomputed wherever they are read.

A named array is a root. Most roots end up in memory, but one whose readers all share its kernel does not.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from ofx.compiler import cost
from ofx.compiler.fusion.outlines import Outlines
from ofx.compiler.passes import matrices
from ofx.compiler.passes.reductions import UNROLLED_EXTENT
from ofx.compiler.primitives import contraction_p, indexed_product_p, keep_p, matmul_p, partial_sums_p, place_p
from ofx.compiler.target import Target
from ofx.core.ir.program import Equation, Program, Value, Var
from ofx.core.tracing.basics import transpose_p
from ofx.core.tracing.primitive import Role
from ofx.lax.primitives.indexing import dynamic_update_slice_p, gather_p, scatter_p
from ofx.lax.primitives.movement import concatenate_p, slice_p
from ofx.lax.primitives.windows import windows_p

# The most operations and reads in one inlined expression, and the cost up to which one is always inlined.
_MAX_EXPRESSION = 120
_TRIVIAL_COST = 4
# An array that fills all but the edges of another counts as being read at each of that one's points.
_ABOUT_ONCE = 1.125
# Choosing among pieces this many times for each element costs more than storing it.
_MANY_CHOICES = 12
# The bytes up to which a table stays in the nearest caches.
_CACHED_TABLE = 2**24
# A card writes out a stack of up to so many planes, if it has so many points.
FEW_PLANES, MANY_POINTS = 8, 2**18


class Storage:
    """For one program: the variables that are `inlined`, and where steps find their operands in memory."""

    def __init__(self, program: Program, target: Target, outlines: Outlines) -> None:
        self.target, self.outlines = target, outlines
        self.definitions: dict[Value, Equation] = {
            var: equation for equation in program.equations for var in equation.outputs
        }
        self.inlined: dict[Var, Equation] = {}
        # Those inlined variables that cost something and have several readers, which gain by sharing a kernel.
        self.recomputed: set[Var] = set()
        self.views: dict[Value, matrices.View] = {}
        self.required = set(map(self.holder, program.outputs))
        self._overwritten: set[Var] = set()
        self._recipes: dict[Value, _Recipe] = {}
        self.users: dict[Value, list[Equation]] = defaultdict(list)
        for equation in program.equations:
            for x in equation.inputs:
                self.users[x].append(equation)
            self._require_operands(equation)
        self._choose(program)

    def holder(self, value: Value) -> Var:
        """The variable whose memory `value` shares: itself, unless it is a reshape."""
        while (equation := self.definitions.get(value)) and equation.primitive.keeps_bytes:
            value = equation.inputs[0]
        assert isinstance(value, Var), "legalize spills the literals that need memory"
        return value

    def is_fusible(self, equation: Equation) -> bool:
        """Whether any element of the result can be computed by itself."""
        if equation.primitive.is_reduction:
            length = equation.inputs[0].type.size // equation.outputs[0].type.size
            return length <= UNROLLED_EXTENT and not self.target.any_size
        is_sum = equation.primitive is partial_sums_p or equation.primitive.is_contraction
        return not (is_opaque(equation) or updates_in_place(equation) or is_sum or equation.primitive is place_p)

    def cost_of(self, value: Value) -> int:
        """That of reading an element, in additions, with whatever is inlined."""
        return self._recipes[value].cost if value in self._recipes else 1

    def _require_operands(self, equation: Equation) -> None:
        if equation.primitive is matmul_p:
            for operand in equation.inputs:
                self.views[operand] = matrices.find_view(operand, self.definitions)
                self.required.add(self.views[operand].holder)
        elif equation.primitive is contraction_p:
            self.required.update(map(self.holder, equation.params["stored"]))
        elif equation.primitive is keep_p:
            self.required.update(equation.outputs)
        elif is_opaque(equation) or equation.primitive is indexed_product_p:
            self.required.update(map(self.holder, equation.inputs))
        elif updates_in_place(equation):
            self._overwritten.add(self.holder(equation.inputs[0]))
            self.required.add(self.holder(equation.inputs[0]))

    def _choose(self, program: Program) -> None:
        demands = self._demands(program)
        recipes = self._recipes
        # Gates that lie side by side are soon sliced apart again, so no element of theirs is computed twice.
        gates: set[Value] = {equation.outputs[0] for equation in program.equations if equation.params.get("is_gate")}
        for equation in filter(self.is_fusible, program.equations):
            (var,) = equation.outputs
            if equation.primitive is not slice_p and not gates.isdisjoint(equation.inputs):
                gates.add(var)
            if var in self.required:
                continue
            recipe = _recipe(equation, recipes)
            if equation.primitive.keeps_bytes or var in gates or not self._needs_name(equation, recipe, demands[var]):
                self.inlined[var] = equation
                recipes[var] = recipe
                if demands[var].reads > 1 and recipe.cost > cost.MATH_COST:
                    self.recomputed.add(var)

    def _demands(self, program: Program) -> dict[Value, "_Demand"]:
        demands: dict[Value, _Demand] = defaultdict(lambda: _Demand(0, 0))
        for equation in reversed(program.equations):
            if is_opaque(equation):
                continue
            result = equation.outputs[0]
            moves = equation.primitive.role is Role.MOVEMENT and self.is_fusible(equation)
            is_stored = result in self.required or self._is_joined_for_windows(equation, demands[result])
            onward = demands[result] if moves and not is_stored else _Demand(1, 1)
            points = equation.inputs[1].type.size if updates_in_place(equation) else result.type.size
            primitive = equation.primitive
            reads_once = primitive.is_reduction or primitive.is_contraction or primitive in (partial_sums_p, place_p)
            reads_once |= self._is_written_out(equation)
            for operand in set(equation.inputs):
                ratio = 1 if reads_once else points / max(operand.type.size, 1)
                reads, places, by_windows = demands[operand]
                by_windows |= onward.by_windows or (equation.primitive is windows_p and ratio > 1)
                places = places + ratio * onward.places if moves else max(places, ratio)
                demands[operand] = _Demand(reads + ratio * onward.reads, places, by_windows)
        return demands

    def _needs_name(self, equation: Equation, recipe: "_Recipe", demand: "_Demand") -> bool:
        type = equation.outputs[0].type
        if len(recipe.steps) > _MAX_EXPRESSION or self._is_joined_for_windows(equation, demand):
            return True
        # Read now what will be overwritten, or the update would have to copy the whole array.
        if any(2 * type.size <= leaf.type.size for leaf in recipe.leaves & self._overwritten):
            return True
        if demand.by_windows and equation.primitive is transpose_p and self.target.transposes_before_windows:
            return equation.params["permutation"][-1] != type.ndim - 1 and type.shape[-1] > UNROLLED_EXTENT
        if equation.primitive is gather_p and cost.is_spread_widely(type.size, type.size * demand.places):
            return True
        if demand.reads >= 2 and self._picks_single_elements(equation):
            return True
        if equation.primitive.role is Role.MOVEMENT or demand.reads <= _ABOUT_ONCE:
            return False
        if demand.places > 1 and self._continues_root(equation):
            return True
        traffic = sum(min(leaf.type.size, type.size) * leaf.type.dtype.itemsize for leaf in recipe.leaves)
        if traffic > 1.25 * type.nbytes:
            return True
        each = recipe.cost
        return each > _TRIVIAL_COST and each * max(demand.places - 1, 1) > self.target.recompute_budget

    def _is_written_out(self, equation: Equation) -> bool:
        """Whether it is a stack of a few planes, of which a card's thread takes the same point of each."""
        if equation.primitive is not concatenate_p or not self.target.machine:
            return False
        (stack,), axis = equation.outputs, equation.params["axis"]
        is_few = stack.type.shape[axis] == len(equation.inputs) <= FEW_PLANES
        return is_few and math.prod(stack.type.shape[axis + 1 :]) > 1 and stack.type.size >= MANY_POINTS

    def _is_joined_for_windows(self, equation: Equation, demand: "_Demand") -> bool:
        """Whether it is a concatenation, such as a periodic padding, in which each tap of a filter would choose.

        On a card, the taps of a patch share their choices.
        """
        is_joined = equation.primitive is concatenate_p and demand.by_windows and not self.target.machine
        return is_joined and demand.reads * len(equation.inputs) >= _MANY_CHOICES

    def _continues_root(self, equation: Equation) -> bool:
        """Whether its result can be stored in place of its only operand, by the kernel that computes that."""
        (result,), operands = equation.outputs, [x for x in equation.inputs if x.type.ndim]
        if len(operands) != 1 or (x := operands[0]) in self.inlined or x in self.required or self.users[x][1:]:
            return False
        is_computed = x in self.definitions and self.is_fusible(self.definitions[x])
        return is_computed and result.type.size == x.type.size and result.type.nbytes <= x.type.nbytes

    def _picks_single_elements(self, equation: Equation) -> bool:
        """Whether it gives what a gather picks along the lines of a large table, at a sector of memory for each."""
        if equation.primitive is transpose_p:
            equation = self.inlined.get(equation.inputs[0], equation)  # type: ignore[arg-type]
        elif any(user.primitive is transpose_p for user in self.users[equation.outputs[0]]):
            return False
        table = equation.inputs[0].type if equation.primitive is gather_p else None
        return bool(table and table.ndim - 1 in equation.params["axes"] and table.nbytes > _CACHED_TABLE)


def is_opaque(equation: Equation) -> bool:
    """Whether the equation is a step of its own, with all its operands and results in memory."""
    return equation.primitive.is_opaque


def updates_in_place(equation: Equation) -> bool:
    """Whether the equation writes into the memory of its first operand. A large slice is better selected."""
    if equation.primitive is dynamic_update_slice_p:
        return 2 * equation.inputs[1].type.size <= equation.inputs[0].type.size
    return equation.primitive is scatter_p


class _Demand(NamedTuple):
    """How often each element is read, on average: in all, and at different points of its readers."""

    reads: float
    places: float
    by_windows: bool = False


class _Step(NamedTuple):
    """An operation or a read. `path` tells apart evaluations of one variable at different indices."""

    var: Var
    path: int
    cost: int


class _Recipe(NamedTuple):
    """What computing one element takes, and the roots that it reads."""

    steps: frozenset[_Step]
    leaves: frozenset[Var]

    @property
    def cost(self) -> int:
        return sum(step.cost for step in self.steps)


def _recipe(equation: Equation, recipes: dict[Value, _Recipe]) -> _Recipe:
    (var,) = equation.outputs
    operands = [
        recipes.get(operand) or _Recipe(frozenset([_Step(operand, 0, 1)]), frozenset([operand]))
        for operand in equation.inputs
        if isinstance(operand, Var)
    ]
    steps = frozenset().union(*[operand.steps for operand in operands])
    if equation.primitive.role is Role.ELEMENTWISE:
        steps |= {_Step(var, 0, cost.elementwise_cost(equation))}
    elif not equation.primitive.keeps_bytes:
        copies = equation.inputs[0].type.size // var.type.size if equation.primitive.is_reduction else 1
        steps = frozenset(
            _Step(of, hash((path, var, copy)), each) for of, path, each in steps for copy in range(copies)
        )
        steps |= {_Step(var, 0, copies - 1)}
    return _Recipe(steps, frozenset().union(*[operand.leaves for operand in operands]))
