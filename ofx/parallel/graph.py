"""A program as a graph of choices. Each node picks, for each mesh axis, one signature of its factors."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ofx.compiler.passes.simplify import simplify
from ofx.compiler.passes.small_types import with_wide_arithmetic
from ofx.core.debug.source import at_line
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Program, Value, Var, with_programs
from ofx.core.sharding.factors import Factors, Labels
from ofx.core.sharding.layout import Layout
from ofx.core.sharding.mesh import AbstractMesh, AxisNames
from ofx.core.tracing.subprograms import cached
from ofx.lax.control.cond import cond_p
from ofx.lax.primitives.constraint import constrain_p

# The guess at how often a loop of unknown length runs.
_WHILE_ITERATIONS = 16


class Port(NamedTuple):
    """Where a node meets a value, `times` times in a run."""

    value: Value
    labels: Labels
    times: float


class Node:
    """An equation, or a link between values that must share a layout, such as the ends of a loop's carry.

    `pins` has a layout for each port that leaves no choice along the mesh axes `only`, or if that is None along any.
    `layouts` has one for each port too, inputs first, once they are chosen.
    """

    def __init__(
        self,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        factors: Factors,
        pins: Sequence[Layout] = (),
        only: AxisNames | None = None,
        is_contraction: bool = False,
    ) -> None:
        self.inputs, self.outputs, self.ports = inputs, outputs, [*inputs, *outputs]
        self.factors, self.is_contraction = factors, is_contraction
        self.pins, self.only = pins, only
        self.layouts: list[Layout] = []
        # The extents of the dimensions that have each label.
        self.sizes: dict[Hashable, set[int]] = {}
        self._first_seen: dict[Hashable, tuple[int, int]] = {}
        for place, port in enumerate(self.ports):
            for dim, (label, size) in enumerate(zip(port.labels, port.value.type.shape, strict=True)):
                if label is not None:
                    self.sizes.setdefault(label, set()).add(size)
                    self._first_seen.setdefault(label, (place, dim))

    def splits_of(self, label: Hashable) -> AxisNames:
        """The mesh axes that have been chosen to split `label`."""
        place, dim = self._first_seen[label]
        return self.layouts[place].splits[dim]

    @property
    def is_routed(self) -> bool:
        splits = set(map(self.splits_of, self.factors.route))
        return len(splits) == 1 and all(splits)

    def is_pinned(self, name: str) -> bool:
        return bool(self.pins) and (self.only is None or name in self.only)


@cached
def for_mesh(program: Program, mesh: AbstractMesh) -> Program:
    """`program` simplified, with its layouts checked against `mesh`, ready to be partitioned."""
    return _distinct_copy(simplify(with_wide_arithmetic(program), before_partitioning=True), mesh)


def _on_mesh(layout: Layout, mesh: AbstractMesh, mesh_order: bool) -> Layout:
    layout.as_spec().check(mesh)
    ordered = tuple(tuple(sorted(names, key=mesh.axis_names.index)) for names in layout.splits)
    return Layout(ordered, layout.partial) if mesh_order else layout


def _distinct_copy(program: Program, mesh: AbstractMesh) -> Program:
    """`program` with variables of its own, in its subprograms too: one body may be used in several layouts."""
    renamed: dict[Value, Value] = {}

    def define(variables: Sequence[Var]) -> tuple[Var, ...]:
        fresh = tuple(Var(var.type) for var in variables)
        renamed.update(zip(variables, fresh))
        return fresh

    inputs, equations = define(program.inputs), []
    for primitive, operands, params, outputs, line in program.equations:
        operands = tuple(renamed.get(operand, operand) for operand in operands)
        params = with_programs(params, lambda inner: _distinct_copy(inner, mesh))
        if primitive is constrain_p:
            with at_line(line or None):
                params["layouts"] = tuple(_on_mesh(layout, mesh, params["mesh_order"]) for layout in params["layouts"])
        equations.append(Equation(primitive, operands, params, define(outputs), line))
    return Program(inputs, equations, [renamed.get(output, output) for output in program.outputs])


class Graph:
    """The nodes of a program in order. A layout of None among `inputs` or `outputs` is left to be chosen.

    `updates` has the places of results that replace an argument, and the place of that. If neither has a layout and
    `may_tie` is true, the two are one choice.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Layout | None],
        outputs: Sequence[Layout | None],
        updates: Mapping[int, int],
        may_tie: bool,
    ) -> None:
        self.nodes: list[Node] = []
        # The node that defines each variable.
        self.source: dict[Value, Node] = {}
        tied = {result: argument for result, argument in updates.items() if may_tie and inputs[argument] is None}
        replacements = {argument: [(program.outputs[result], 1)] for result, argument in tied.items()}
        self.arguments = [
            self._link(replacements.get(place, []), [(var, 1)], pinned=layout, partial=False)
            for place, (var, layout) in enumerate(zip(program.inputs, inputs, strict=True))
        ]
        self.updated = {self.arguments[place] for place in updates.values()}
        self._add_equations(program, 1)
        self.results = [
            self.arguments[tied[place]] if place in tied else self._link([(value, 1)], [], pinned=layout, partial=False)
            for place, (value, layout) in enumerate(zip(program.outputs, outputs, strict=True))
        ]

    def made_in(self, var: Var) -> Layout:
        """The layout in which `var` is defined."""
        node = self.source[var]
        return node.layouts[len(node.inputs) + [port.value for port in node.outputs].index(var)]

    @cached_property
    def dimensions(self) -> list[list[tuple[Node, Hashable]]]:
        """The labels that stand for each of the program's dimensions, such as the batch or a layer's hidden units."""
        # A label leads to the dimensions of values that have it, and those lead to their labels in other nodes.
        links: dict[tuple[Any, Hashable], list[tuple[Any, Hashable]]] = defaultdict(list)
        for node in self.nodes:
            for port in node.ports:
                for dim, label in enumerate(port.labels):
                    if label is not None:
                        links[node, label].append((port.value, dim))
                        links[port.value, dim].append((node, label))
        found = []
        for start in filter(links.__contains__, list(links)):
            reached = [start]
            for each in reached:
                reached += links.pop(each, ())
            found.append([each for each in dict.fromkeys(reached) if isinstance(each[0], Node)])
        return found

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        self.source.update({port.value: node for port in node.outputs})
        return node

    def _link(
        self,
        inputs: Sequence[tuple[Value, float]],
        outputs: Sequence[tuple[Value, float]],
        pinned: Layout | None = None,
        partial: bool = True,
    ) -> Node:
        """Values that share a layout. One that is a stack of the others keeps its leading dimension whole."""
        values = [value for value, _ in (*inputs, *outputs)]
        labels = tuple(range(min(value.type.ndim for value in values)))
        ins, outs = (
            [Port(value, (None,) * (value.type.ndim - len(labels)) + labels, times) for value, times in side]
            for side in (inputs, outputs)
        )
        linear = [range(len(ins))] * (partial and dtypes.is_inexact(values[0].type.dtype))
        factors = Factors([port.labels for port in ins], labels, linear)
        return self._add(Node(ins, outs, factors, [pinned] * len(values) if pinned else ()))

    def _add_equations(self, program: Program, times: float) -> None:
        for equation in program.equations:
            if equation.primitive.is_loop:
                self._add_loop(equation, times)
            elif equation.primitive is cond_p:
                self._add_cond(equation, times)
            elif equation.primitive.is_barrier:
                for operand, result in zip(equation.inputs, equation.outputs, strict=True):
                    self._link([(operand, times)], [(result, times)])
            else:
                self._add_operation(equation, times)

    def _add_operation(self, equation: Equation, times: float) -> None:
        primitive, operands, params, results, _ = equation
        factors = primitive.factors(*[value.type for value in operands], **params)
        inputs = [Port(value, labels, times) for value, labels in zip(operands, factors.operands, strict=True)]
        # Several results share their leading labels, and are whole in their other dimensions.
        outputs = [Port(var, (*factors.result, *[None] * var.type.ndim)[: var.type.ndim], times) for var in results]
        pins, only = (params["layouts"], params["only"]) if primitive is constrain_p else ((), None)
        self._add(Node(inputs, outputs, factors, pins, only, primitive.is_contraction))

    def _add_loop(self, equation: Equation, times: float) -> None:
        params, body = equation.params, equation.params["body"]
        inner = times * max(params.get("length", _WHILE_ITERATIONS), 1)
        num_consts, num_carry = params["num_consts"], params.get("num_carry", len(equation.outputs))
        for place, operand in enumerate(equation.inputs):
            inputs, outputs = [(operand, times)], [(program.inputs[place], inner) for program in equation.subprograms()]
            if (carry := place - num_consts) in range(num_carry):
                inputs.append((body.outputs[carry], inner))
                outputs.append((equation.outputs[carry], times))
            self._link(inputs, outputs)
        for program in equation.subprograms():
            self._add_equations(program, inner)
        if "condition" in params:  # Every device must agree on whether to go on.
            self._link([(params["condition"].outputs[0], inner)], [], Layout(()))
        for y, ys in zip(body.outputs[num_carry:], equation.outputs[num_carry:]):
            self._link([(y, inner)], [(ys, times)])

    def _add_cond(self, equation: Equation, times: float) -> None:
        branches = equation.params["branches"]
        for place, operand in enumerate(equation.inputs[1:]):
            self._link([(operand, times)], [(branch.inputs[place], times) for branch in branches])
        self._link([(equation.inputs[0], times)], [], Layout(()))
        for branch in branches:
            self._add_equations(branch, times)
        for place, result in enumerate(equation.outputs):
            self._link([(branch.outputs[place], times) for branch in branches], [(result, times)])
