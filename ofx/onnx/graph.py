"""A graph that has been read and checked, and how it runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import TypeProto

import ofx
from ofx.onnx.values import Stream, Value

if TYPE_CHECKING:
    from ofx.onnx.operators.registry import Operator

# A constant that an operator blows up past this many elements is cheaper to compute in a kernel than to store.
_LARGEST_FOLDED = 2**16


@dataclass(eq=False)
class Node:
    """One use of an operator. An input or output that is left out has the empty name."""

    label: str
    operator: "Operator"
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]

    @cached_property
    def subgraphs(self) -> dict[str, "Graph"]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}

    @cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(filter(None, self.inputs)).union(*(graph.captured for graph in self.subgraphs.values()))

    def run(self, scope: Mapping[str, Value], params: Mapping[str, Value], stream: Stream) -> Sequence[Value]:
        inputs = [scope[name] if name else None for name in self.inputs]
        if self.operator.folds and all(x is None or isinstance(x, np.ndarray) for x in inputs):
            with ofx.ensure_compile_time_eval(), ofx.default_device(ofx.devices("cpu")[0]):
                results = self.operator.apply(inputs, self.attributes)
            limit = max(_LARGEST_FOLDED, sum(x.size for x in inputs if x is not None))
            if all(x.size <= limit for x in ofx.tree.leaves(results)):
                return ofx.tree.map(np.asarray, results)
        bodies = {name: Body(graph, scope, params, stream) for name, graph in self.subgraphs.items()}
        return self.operator.apply(inputs, self.attributes | bodies | self.operator.context(stream=stream))


@dataclass(eq=False)
class Graph:
    """Nodes in the order in which they run. `weights` gives the key in `params` of each name that is there."""

    inputs: dict[str, TypeProto]
    outputs: list[tuple[str, TypeProto]]
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)

    @cached_property
    def captured(self) -> frozenset[str]:
        """The names that come from enclosing graphs."""
        read = frozenset(name for name, _ in self.outputs).union(*(node.reads for node in self.nodes))
        return read.difference(self.inputs, self.constants, self.weights, *(node.outputs for node in self.nodes))

    @cached_property
    def _last_uses(self) -> dict[Node, list[str]]:
        last = {name: node for node in self.nodes for name in (*node.reads, *node.outputs)}
        kept, uses = dict(self.outputs), dict[Node, list[str]]()
        for name, node in last.items():
            if name not in kept:
                uses.setdefault(node, []).append(name)
        return uses

    def run(
        self, inputs: Sequence[Value], outer: Mapping[str, Value], params: Mapping[str, Value], stream: Stream
    ) -> list[Value]:
        scope = {name: outer[name] for name in self.captured} | self.constants
        scope.update({name: params[key] for name, key in self.weights.items()})
        scope.update(zip(self.inputs, inputs, strict=True))
        for number, node in enumerate(self.nodes):
            try:
                results = node.run(scope, params, stream.at(number))
            except Exception as error:
                error.add_note(f"In {node.label}.")
                raise
            scope.update(zip(node.outputs, results))
            for name in self._last_uses.get(node, ()):
                scope.pop(name, None)
        return [scope[name] for name, _ in self.outputs]

    def static_names(self, data: Sequence[str] = ()) -> set[str]:
        """The names whose values decide shapes, apart from those that depend on the values of `data`."""
        varying, wanted = set(data), set[str]()
        for node in self.nodes:
            if not (node.operator.reads_types_only or varying.isdisjoint(node.reads)):
                varying.update(filter(None, node.outputs))
        for node in reversed(self.nodes):
            needed = {name for place, name in enumerate(node.inputs) if node.operator.is_static(place)}
            needed.update(*(graph.static_names() & graph.captured for graph in node.subgraphs.values()))
            if not (node.operator.reads_types_only or wanted.isdisjoint(node.outputs)):
                needed |= node.reads
            wanted |= needed - varying - {""}
        return wanted


@dataclass
class Body:
    """A subgraph as a function, with the values that it may capture."""

    graph: Graph
    scope: Mapping[str, Value]
    params: Mapping[str, Value]
    stream: Stream

    def at(self, step: Any) -> "Body":
        """The same, with the random numbers of one step of a loop."""
        return replace(self, stream=self.stream.at(step))

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.graph.run(inputs, self.scope, self.params, self.stream)
