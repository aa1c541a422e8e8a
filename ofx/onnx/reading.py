"""From ONNX's messages to graphs that can run, with a note of everything that stands in the way."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    defs,
    helper,
)

from ofx.onnx import functions
from ofx.onnx.graph import Graph, Node
from ofx.onnx.operators import NEWEST_OPSET, Operator, find
from ofx.onnx.rewrites import needed, stabilized, with_phases
from ofx.onnx.tensors import SUPPORTED_TYPES, read_sparse, read_tensor, type_name
from ofx.onnx.values import Stream, UnsupportedError

Opsets = Mapping[str, int]
# The names that a graph may use, each with its value if that is a constant.
Scope = Mapping[str, np.ndarray | None]
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "stash_type")


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def read_graph(
    proto: GraphProto, opsets: Opsets, local: Sequence[FunctionProto] = (), path: Path | None = None
) -> tuple[Graph, list[tuple[Graph, list[str]]]]:
    """The graph, and the names of the initializers in it and in each of its subgraphs."""
    reader = _Reader(local, path)
    graph = reader.graph(proto, opsets, {})
    if reader.problems:
        raise UnsupportedError("ofx cannot run this model, which uses:", tuple(sorted(reader.problems)))
    return graph, reader.initializers


class _Reader:
    def __init__(self, local: Sequence[FunctionProto], path: Path | None) -> None:
        self.functions = {(domain_of(each.domain), each.name, each.overload): each for each in local}
        self.path = path
        self.problems: set[str] = set()
        self.initializers: list[tuple[Graph, list[str]]] = []
        self.calling: list[FunctionProto] = []

    def graph(self, proto: GraphProto, opsets: Opsets, outer: Scope) -> Graph:
        stored = [(tensor.name, tensor) for tensor in proto.initializer]
        stored += [(tensor.values.name, tensor) for tensor in proto.sparse_initializer]
        constants = {name: self.tensor(tensor) for name, tensor in stored}
        for value in (*proto.input, *proto.output):
            self.check_type(value.type)
        inputs = {value.name: _copy(value.type) for value in proto.input if value.name not in constants}
        graph = Graph(inputs, [(value.name, _copy(value.type)) for value in proto.output], constants=constants)
        if not self.calling:
            self.initializers.append((graph, list(constants)))
        scope = {**outer, **dict.fromkeys(inputs), **constants}
        for message in proto.node:
            _require_defined(message.input, scope, _label(message))
            node = self.node(message, opsets, scope)
            scope.update(dict.fromkeys(message.output))
            if node and (message.op_type, domain_of(message.domain)) == ("Constant", ""):
                scope[node.outputs[0]] = constants[node.outputs[0]] = node.operator.apply([], node.attributes)[0]
            elif node:
                graph.nodes.append(node)
        _require_defined([name for name, _ in graph.outputs], scope, f"graph {proto.name!r}")
        graph.nodes = needed(with_phases(stabilized(graph.nodes), scope), [name for name, _ in graph.outputs])
        return graph

    def node(self, message: NodeProto, opsets: Opsets, scope: Scope) -> Node | None:
        """None if the node cannot run, which `problems` then explains."""
        domain, label = domain_of(message.domain), _label(message)
        inputs, outputs = list(message.input), list(message.output)
        if function := self.functions.get((domain, message.op_type, message.overload)):
            return Node(label, self.local_function(function, message, opsets), inputs, outputs, {})
        name = f"{domain}.{message.op_type}".lstrip(".")
        attributes = {each.name: self.attribute(each, opsets, scope) for each in message.attribute}
        attributes.pop("consumed_inputs", None)  # A hint about memory in the first version.
        if domain not in opsets:
            raise ValueError(f"The model imports no version of the domain {domain!r}, which {label} is in.")
        opset = opsets[domain]
        operator, schema = find(name, opset), _schema(message.op_type, opset, domain)
        is_function = name in functions.STANDARD_FUNCTIONS and schema is not None
        if not (operator or is_function):
            self.problems.add(f"operator {name}" + (f" in opset {opset}" if find(name, NEWEST_OPSET) else ""))
            return None
        if opset > (min(NEWEST_OPSET, defs.onnx_opset_version()) if not domain else 1):
            self.problems.add(f"opset {opset} of {domain or 'ai.onnx'}")
        for key in _TYPE_ATTRIBUTES:
            if isinstance(code := attributes.get(key), int) and code:
                self.check_element_type(code)
        faults = [f"attribute {key}" for key in attributes if schema and key not in schema.attributes]
        if operator:
            count = max((place + 1 for place, output in enumerate(outputs) if output), default=0)
            attributes = operator.context(opset=opset) | attributes | operator.context(outputs=count, stream=Stream())
            while len(inputs) > operator.required_inputs and not inputs[-1]:
                inputs.pop()
            faults += operator.faults([scope[x] if x else None for x in inputs], inputs, attributes)
        else:
            faults += functions.faults(name, attributes)
            operator = functions.standard_function(schema, opset, _copy(message), lambda *body: read_graph(*body)[0])
            attributes = {}  # The definition has them written into it.
        self.problems.update(f"{name} with {fault}" for fault in faults)
        return None if faults else Node(label, operator, inputs, outputs, attributes)

    def local_function(self, function: FunctionProto, call: NodeProto, opsets: Opsets) -> Operator:
        if any(function is caller for caller in self.calling):
            raise ValueError(f"The model's function {function.name!r} calls itself.")
        self.calling.append(function)
        own = {domain_of(entry.domain): entry.version for entry in function.opset_import}
        body = self.graph(functions.instantiate(function, call, function.attribute_proto), {**opsets, **own}, {})
        self.calling.pop()
        return functions.local_function(body, _copy(call))

    def attribute(self, attribute: AttributeProto, opsets: Opsets, scope: Scope) -> Any:
        def convert(value: Any) -> Any:
            match value:
                case bytes():
                    return value.decode(errors="replace")
                case list():
                    return tuple(map(convert, value))
                case TensorProto() | SparseTensorProto():
                    return self.tensor(value)
                case GraphProto():
                    return self.graph(value, opsets, scope)
                case TypeProto():
                    return self.check_type(value)
            return value

        return convert(helper.get_attribute_value(attribute))

    def tensor(self, tensor: TensorProto | SparseTensorProto) -> np.ndarray:
        if not self.check_element_type((tensor if isinstance(tensor, TensorProto) else tensor.values).data_type):
            return np.zeros(())
        return read_tensor(tensor, self.path) if isinstance(tensor, TensorProto) else read_sparse(tensor, self.path)

    def check_element_type(self, code: int) -> bool:
        if code not in SUPPORTED_TYPES:
            self.problems.add(f"type {type_name(code)}")
        return code in SUPPORTED_TYPES

    def check_type(self, type: TypeProto) -> None:
        match kind := type.WhichOneof("value"):
            case "tensor_type" if type.tensor_type.elem_type:
                self.check_element_type(type.tensor_type.elem_type)
            case "sequence_type" | "optional_type":
                self.check_type(getattr(type, kind).elem_type)
            case str() if kind != "tensor_type":
                self.problems.add(f"type {kind.removesuffix('_type')}")


def _copy(message: Any) -> Any:
    """A message of its own, since a part would keep the whole model in memory."""
    return type(message).FromString(message.SerializeToString())


def _label(node: NodeProto) -> str:
    return f"the {node.op_type} node {node.name or next(iter(node.output), '')!r}"


def _schema(name: str, opset: int, domain: str) -> defs.OpSchema | None:
    try:
        return defs.get_schema(name, opset, domain)
    except defs.SchemaError:
        return None


def _require_defined(names: Sequence[str], scope: Scope, user: str) -> None:
    for name in names:
        if name and name not in scope:
            raise ValueError(f"The model is malformed: {user} uses {name!r}, which nothing before it defines.")
