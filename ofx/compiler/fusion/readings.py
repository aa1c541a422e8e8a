"""The ways in which a product could read an operand: where it lies, through a prologue, or from a copy."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ofx.compiler import cost
from ofx.compiler.cost import Operand
from ofx.compiler.fusion.expressions import Expressions, Slots
from ofx.compiler.fusion.materialize import updates_in_place
from ofx.compiler.graph import Graph
from ofx.compiler.passes.matrices import find_view
from ofx.compiler.primitives import keep_p, matmul_p
from ofx.compiler.target import Machine
from ofx.compiler.tile_search import describe_operand
from ofx.core.ir.index import Axis
from ofx.core.ir.program import Equation, Literal, Value, Var
from ofx.core.tracing.basics import convert_p, transpose_p
from ofx.core.tracing.primitive import Primitive, Role
from ofx.kernel.tile_ir import VECTOR_BYTES
from ofx.lax.primitives.movement import pad_p, slice_p

LONGEST_PROLOGUE = 32
# What may be kept for the whole of a loop, so that its steps need not make it again.
HOISTED_BYTES = 2**28
# The steps that a loop is taken to have.
_SOME_STEPS = 8
_described = lru_cache(maxsize=256)(describe_operand)


class Reading(NamedTuple):
    """A way to read an operand, the arrays that it needs in memory, and the seconds that storing those takes.

    If it has `copying` equations, their last result takes the operand's place.
    """

    operand: Operand
    stored: tuple[Var, ...]
    seconds: float
    copying: tuple[Equation, ...] = ()

    @property
    def is_along_depth(self) -> bool:
        return self.operand.runs_along_depth and self.operand.is_strided


class Readings:
    """For the products of one program, in order. Those that are `generated` so far have epilogues.

    A copy of what follows from the first inputs alone, a loop's `consts`, is made once for all its steps.
    """

    def __init__(self, graph: Graph, machine: Machine, consts: int, *, has_prologues: bool) -> None:
        self.graph, self.machine, self.has_prologues = graph, machine, has_prologues
        self.generated: set[Value] = set()
        # How many products could read each array, and so share the cost of storing it.
        products = [equation for equation in graph.program.equations if equation.primitive is matmul_p]
        self.sharers = Counter(self._holder(x) for equation in products for x in equation.inputs)
        varying = graph.ancestors_among(graph.program.inputs[consts:]) if consts else {}
        steady = [x for equation in products for x in equation.inputs if consts and not varying[x]]
        self.steady = set(steady) if sum(x.type.nbytes for x in steady) <= HOISTED_BYTES else set()
        # The copies along the depth that earlier products have made, by operand and side.
        self.copies: dict[tuple[Value, int], Reading] = {}

    def of(self, operand: Value, side: int) -> Iterator[Reading]:
        """Through its prologue, through movement alone, and from a copy: those that differ and could be best."""
        assert isinstance(operand, Var)
        moved, leaves = upstream(self.graph, operand, computes=False)
        view = self._read(operand, side, moved, leaves)
        computed, sources = upstream(self.graph, operand, computes=True)
        # What follows a reduction or a generated product is better done once, in that one's kernel.
        starts = [self.graph.definitions.get(x) for equation in computed.values() for x in equation.inputs]
        has_producer = any(x and (x.primitive.is_reduction or x.outputs[0] in self.generated) for x in starts)
        if len(computed) > len(moved) and not has_producer and self.has_prologues:
            yield (fused := self._read(operand, side, computed, sources))
            view = view._replace(seconds=cost.streaming(self.machine, fused.operand.nbytes + view.operand.nbytes))
        yield view
        if (holder := self._holder(operand)) in moved:
            copying = view.seconds or cost.streaming(self.machine, view.operand.nbytes + operand.type.nbytes)
            yield self._from_holder(operand, side, copying * self._share(operand) / self.sharers[holder])

    def for_library(self, operand: Value, side: int, readings: list[Reading]) -> Reading:
        found = next((reading for reading in readings if reading.stored == (self._holder(operand),)), None)
        return found or self._from_holder(operand, side, readings[-1].seconds)

    def _holder(self, operand: Value) -> Var:
        """The array that the library would read `operand` from."""
        return find_view(operand, self.graph.definitions).holder

    def _from_holder(self, operand: Value, side: int, seconds: float) -> Reading:
        holder, moved, var = self._holder(operand), {}, operand
        while var is not holder:
            moved[var] = self.graph.definitions[var]
            (var,) = moved[var].inputs
        return self._read(operand, side, moved, [holder])._replace(seconds=seconds)

    def along_depth(self, product: Equation, side: int) -> Reading:
        """From a copy whose lines run along the depth and start at whole vectors, as some matrix cores need."""
        if (operand := product.inputs[side], side) in self.copies:
            return self.copies[operand, side]
        equations: list[Equation] = []

        def then(primitive: Primitive, *others: Value, **params: Any) -> Var:
            inputs = (equations[-1].outputs[0] if equations else operand, *others)
            made = Var(primitive.infer(*[x.type for x in inputs], **params))
            equations.append(Equation(primitive, inputs, params, (made,), product.line))
            return made

        shape = (then(transpose_p, permutation=(0, 2, 1)) if side else operand).type.shape
        if missing := -shape[2] % (VECTOR_BYTES // operand.type.dtype.itemsize):
            zero = Literal(operand.type.with_shape(()), np.zeros((), operand.type.dtype))
            then(pad_p, zero, config=((0, 0, 0), (0, 0, 0), (0, missing, 0)))
        copy, count = then(keep_p), len(equations)
        if missing:
            then(slice_p, starts=(0, 0, 0), limits=shape, strides=(1, 1, 1))
        if side:
            then(transpose_p, permutation=(0, 2, 1))
        reading = self._read(equations[-1].outputs[0], side, {x.outputs[0]: x for x in equations[count:]}, [copy])
        seconds = cost.streaming(self.machine, 2 * copy.type.nbytes) * self._share(operand)
        return reading._replace(seconds=seconds, copying=tuple(equations))

    def _share(self, operand: Value) -> float:
        """How much of the time of a plain copy one product pays, to have `operand` in another order."""
        return cost.REORDERING / (_SOME_STEPS if operand in self.steady else 1)

    def after_copies(self, equation: Equation, *readings: Reading) -> list[Equation]:
        """The copies that `readings` need and that are not made yet, and then the product of those."""
        operands, equations = list(equation.inputs), list[Equation]()
        for side, reading in enumerate(readings):
            if reading.copying:
                equations += reading.copying * ((operands[side], side) not in self.copies)
                self.copies[operands[side], side] = reading._replace(seconds=0.0)
                operands[side] = reading.copying[-1].outputs[0]
        return [*equations, equation._replace(inputs=tuple(operands))]

    def _read(self, operand: Value, side: int, inlined: Mapping[Any, Equation], leaves: list[Var]) -> Reading:
        axes = list(map(Axis, ("batch", "first", "second"), operand.type.shape))
        value = Expressions(inlined, Slots().load).element(operand, tuple(axis.as_index() for axis in axes))
        return Reading(_described(value, axes[0], axes[1 + side], axes[2 - side]), tuple(leaves), 0.0)


def upstream(graph: Graph, operand: Var, *, computes: bool) -> tuple[dict[Var, Equation], list[Var]]:
    """The equations that an operand can be read through, and the large arrays that they start from."""
    inlined: dict[Var, Equation] = {}
    leaves: dict[Var, None] = {}
    pending = [(operand, True)]
    while pending:
        var, is_own = pending.pop()
        equation = graph.definitions.get(var)
        if equation and var not in graph.outputs and len(inlined) < LONGEST_PROLOGUE:
            is_own &= len(graph.users[var]) == 1
            is_computed = computes and equation.primitive.role is Role.ELEMENTWISE and (is_own or _widens(equation))
            if is_computed or only_moves(equation):
                inlined[var] = equation
                pending += [(x, is_own) for x in equation.inputs if isinstance(x, Var) and x not in inlined]
                continue
        leaves[var] = None
    largest = max((leaf.type.size for leaf in leaves), default=0)
    return inlined, [leaf for leaf in leaves if 4 * leaf.type.size >= largest]


def only_moves(equation: Equation) -> bool:
    return equation.primitive.role is Role.MOVEMENT and not updates_in_place(equation)


def _widens(equation: Equation) -> bool:
    return equation.primitive is convert_p and equation.outputs[0].type.nbytes > equation.inputs[0].type.nbytes
