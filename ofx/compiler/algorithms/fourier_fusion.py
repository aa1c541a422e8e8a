"""Giving a Fourier transform's kernel the elementwise work that follows it, and then the transform back."""

import heapq
from collections.abc import Container
from typing import Any, NamedTuple

from ofx.compiler import cost
from ofx.compiler.algorithms import stockham_cost
from ofx.compiler.algorithms.fourier_kernel import Boundary, Transform, fourier_p, launching
from ofx.compiler.fusion.expressions import Expressions, Slots
from ofx.compiler.graph import Graph, onward
from ofx.compiler.target import Machine, Target
from ofx.core.ir import scalar
from ofx.core.ir.index import Atom, Digit, Index, Point, flatten, unflatten
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.program import Equation, Program, Value, Var
from ofx.core.ir.scalar import TRUE, Load, Scalar
from ofx.core.tracing.basics import transpose_p
from ofx.core.tracing.primitive import Role
from ofx.kernel.loop_ir import Store
from ofx.kernel.rewriting import Rewriter
from ofx.lax.primitives.movement import concatenate_p, reshape_p, slice_p

# A thread repeats this work for each of its elements, so the code grows quickly. It counts additions, and equations.
_MOST_OPERATIONS, _MOST_EQUATIONS = 160, 64


class _Element(NamedTuple):
    """What a variable holds `at` a point, if the `guard` says that the point is inside it."""

    at: Point
    value: Scalar
    guard: Scalar


def fuse_transforms(program: Program, target: Target) -> Program:
    if not target.machine or not any(equation.primitive is fourier_p for equation in program.equations):
        return program
    return _with_round_trips(_with_epilogues(program), target.machine)


def _transforms(graph: Graph) -> tuple[list[Equation], dict[Value, int]]:
    """The transforms in order, and for each variable a bit for each of them that it depends on."""
    found = [equation for equation in graph.program.equations if equation.primitive is fourier_p]
    bits: dict[Value, int] = {var: 1 << number for number, equation in enumerate(found) for var in equation.outputs}
    for equation in graph.program.equations:
        inherited = 0
        for value in equation.inputs:
            inherited |= bits.get(value, 0)
        bits |= {var: bits.get(var, 0) | inherited for var in equation.outputs}
    return found, bits


def _with_epilogues(program: Program) -> Program:
    graph, taken = Graph(program), set[Value]()
    transforms, bits = _transforms(graph)
    for number, equation in enumerate(transforms):
        if fused := _Epilogue(graph, equation, taken, bits, number).fused():
            taken.update(fused.outputs)
            graph.redefine(fused.outputs, [fused])
    return graph.rewritten()


class _Epilogue:
    """Follows the results of the transform with this `number` through equations that take each element to one other.

    It reads only what is ready before that transform, so no two can come to wait for each other.
    """

    def __init__(
        self, graph: Graph, equation: Equation, taken: Container[Value], bits: dict[Value, int], number: int
    ) -> None:
        self.graph, self.equation, self.taken = graph, equation, taken
        self.is_late = lambda value: bits.get(value, 0) >> number
        self.transform: Transform = equation.params["transform"]
        self.end, self.slots = self.transform.boundaries[-1], Slots(equation.inputs)  # type: ignore[arg-type]
        self.elements: dict[Value, list[_Element]] = {var: [] for var in equation.outputs}
        for store in self.end.stores:
            var = equation.outputs[store.slot]
            self.elements[var].append(_Element(unflatten(store.offset, var.type.shape), store.value, TRUE))
        self.inlined: dict[Value, Equation] = {}
        self.expressions = Expressions(self.inlined, self._fetch)

    def fused(self) -> Equation | None:
        """It still gives the plain results, which are dropped if nothing else reads them."""
        self._grow()
        order, own = list(self.elements), self.equation.outputs
        stops = [
            stop for stop in range(len(order), len(own), -1) if all(map(self._is_in_order, self._cut(order[:stop])))
        ]
        best = min([*stops, len(own)], key=lambda stop: self._bytes_moved(order[:stop], order[stop:]))
        outputs = [*own, *[var for var in self._cut(order[:best]) if var not in own]]
        if len(outputs) == len(own):
            return None
        stores = [
            Store(slot, flatten(at, var.type.shape), value, None if guard is TRUE else guard, None)
            for slot, var in enumerate(outputs)
            for at, value, guard in self.elements[var]
        ]
        read = {node.slot for node in in_order(stores) if isinstance(node, Load)}
        kept = [slot for slot in range(len(self.slots.variables)) if slot < len(self.equation.inputs) or slot in read]
        end = Boundary(self.end.over, (), tuple(stores), self.end.is_own)
        end = _renumbered(end, {old: new for new, old in enumerate(kept)}, 0)
        transform = self.transform.with_boundaries(self.transform.boundaries[0], end)
        return launching(self.equation, transform, [self.slots.variables[slot] for slot in kept], outputs)

    def _grow(self) -> None:
        pending = sorted({place for var in self.elements for place in self.graph.users[var]})
        while pending and len(self.elements) < _MOST_EQUATIONS:
            equation = self.graph.program.equations[heapq.heappop(pending)]
            if equation.primitive.multiple_results or equation.outputs[0] in self.elements:
                continue
            if equation.outputs[0].type.size and (found := self._through(equation)):
                values = [each.value for elements in (*self.elements.values(), found) for each in elements]
                if cost.arithmetic(in_order(values)) > _MOST_OPERATIONS:
                    return
                self.elements[equation.outputs[0]] = found
                for place in self.graph.users[equation.outputs[0]]:
                    heapq.heappush(pending, place)

    def _through(self, equation: Equation) -> list[_Element] | None:
        given = [self.elements[value] for value in equation.inputs if value in self.elements]
        others = [value for value in equation.inputs if value not in self.elements]
        if any(len(elements) > 1 for elements in given) or any(map(self.is_late, others)):
            return None
        (at, value, guard), *rest = (elements[0] for elements in given)
        if any((each.at, each.guard) != (at, guard) for each in rest):
            return None
        # A scalar operand would go to every element of the result.
        if equation.primitive.role is Role.ELEMENTWISE and len(at) == equation.outputs[0].type.ndim:
            for other in others:
                self._inline(other, equation.outputs[0].type.size)
            return [_Element(at, self.expressions.apply(equation, at, guard), guard)]
        if equation.primitive in (transpose_p, reshape_p):
            return [_Element(onward(equation, at), value, guard)]
        if equation.primitive is slice_p and set(equation.params["strides"]) == {1}:
            at = tuple(index - start for index, start in zip(at, equation.params["starts"]))
            inside = map(scalar.in_range, at, equation.outputs[0].type.shape)
            return [_Element(at, value, scalar.all_of(guard, *inside))]
        is_pair = len(given) == len(equation.inputs) == 2 == equation.outputs[0].type.shape[-1]
        if equation.primitive is concatenate_p and is_pair and equation.params["axis"] == len(at) - 1:
            return [_Element((*at[:-1], at[-1] + part), each.value, guard) for part, (each,) in enumerate(given)]
        return None

    def _inline(self, var: Value, size: int, depth: int = 0) -> None:
        """Movement is free. Arithmetic is not repeated for other readers, nor for each copy of a smaller array."""
        equation = self.graph.definitions.get(var)
        if not equation or equation.primitive.is_opaque or var in self.taken or depth > 8:
            return
        is_own = equation.primitive.role is Role.ELEMENTWISE and 2 * var.type.size > size and self.graph.only_user(var)
        if is_own or equation.primitive.role is Role.MOVEMENT or not equation.inputs:
            self.inlined[var] = equation
            for value in equation.inputs:
                self._inline(value, size, depth + 1)

    def _fetch(self, var: Var, offset: Index, guard: Scalar) -> Scalar:
        return self.elements[var][0].value if var in self.elements else self.slots.load(var, offset, guard)

    def _readers(self, var: Value) -> list[Equation]:
        return [self.graph.program.equations[place] for place in self.graph.users[var]]

    def _read_outside(self, computed: list[Any]) -> list[Var]:
        inside = set(computed)
        return [var for var in computed if any(inside.isdisjoint(each.outputs) for each in self._readers(var))]

    def _cut(self, computed: list[Any]) -> list[Var]:
        """Those that must be stored, if no others are computed."""
        read = set(self._read_outside(computed))
        return [var for var in computed if var in read or var in self.graph.outputs]

    def _bytes_moved(self, computed: list[Any], left: list[Any]) -> int:
        """Here, and by the kernels that compute what is `left`. Those store results, and what routines then read."""
        results = [var for var in left if var in self.graph.outputs]
        operands = [var for var in left if any(each.primitive.is_opaque for each in self._readers(var))]
        return sum(
            var.type.nbytes for var in self._cut(computed) + self._read_outside(computed) + results + 2 * operands
        )

    def _is_in_order(self, var: Var) -> bool:
        """Whether neighbouring threads would store neighbouring elements."""
        offset = flatten(self.elements[var][0].at, var.type.shape)
        return not offset.terms or _fastest(offset) is _fastest(self.end.stores[0].offset)


def _fastest(offset: Index) -> Atom | None:
    """What changes from one element to its neighbour."""
    atom = offset.terms[-1][0] if offset.terms else None
    return _fastest(atom.number) if isinstance(atom, Digit) and atom.divisor == 1 else atom


def _with_round_trips(program: Program, machine: Machine) -> Program:
    graph, joined = Graph(program), set[Value]()
    transforms, bits = _transforms(graph)
    for number, first in enumerate(transforms):
        readers = sorted({place for var in first.outputs for place in graph.users[var]})
        for second in (program.equations[place] for place in readers):
            if second.primitive is not fourier_p or not joined.isdisjoint((*first.outputs, *second.outputs)):
                continue
            if any(bits.get(value, 0) >> number & 1 for value in second.inputs if value not in first.outputs):
                continue
            if both := _round_trip(first, second, machine):
                joined.update(both.outputs)
                graph.redefine(both.outputs, [both])
    return graph.rewritten()


def _round_trip(first: Equation, second: Equation, machine: Machine) -> Equation | None:
    """One kernel for both, if the second reads each of the first's elements where it is made."""
    a, b = first.params["transform"], second.params["transform"]
    (start, end), (middle, last) = a.boundaries, b.boundaries
    is_same = (a.lengths, a.dtype, a.is_turned, end.over) == (b.lengths, b.dtype, b.is_turned, middle.over)
    goes_back = a.starts_from_spectrum != b.starts_from_spectrum or not (a.kinds[0].is_real or a.is_turned)
    if not (is_same and goes_back and a.kinds[0].is_real == b.kinds[0].is_real):
        return None
    made = {(first.outputs[store.slot], store.offset): store.value for store in end.stores if not store.guard}
    loads = [node for node in b.nodes if isinstance(node, Load) and second.inputs[node.slot] in first.outputs]
    given = {load: made.get((second.inputs[load.slot], load.offset)) for load in loads}
    if None in given.values() or not given.keys().isdisjoint(last.nodes):
        return None
    inputs = list(dict.fromkeys(value for value in (*first.inputs, *second.inputs) if value not in first.outputs))
    slots = {slot: inputs.index(value) for slot, value in enumerate(second.inputs) if value in inputs}
    values = _renumbered(middle, slots, 0, given).values
    boundaries = start, Boundary(end.over, values, end.stores, end.is_own), _renumbered(last, slots, len(first.outputs))
    transform = a.with_boundaries(*boundaries, more=b.kinds)
    together = stockham_cost.best_schedule(machine, transform.problem)
    if not together or together.seconds > sum(stockham_cost.schedule(machine, each.problem).seconds for each in (a, b)):
        return None
    return launching(first, transform, inputs, (*first.outputs, *second.outputs))


def _renumbered(boundary: Boundary, loads: dict[int, int], shift: int, given: dict[Any, Any] | None = None) -> Boundary:
    """With other slots for its `loads`, those of its stores shifted, and the nodes of `given` replaced."""

    def moved(_: Node, node: Node) -> Node:
        if isinstance(node, Load):
            return Load(node.dtype, loads[node.slot], node.offset, node.guard)
        return Store(node.slot + shift, node.offset, node.value, node.guard, None) if isinstance(node, Store) else node

    return Rewriter(given, moved)(boundary)
