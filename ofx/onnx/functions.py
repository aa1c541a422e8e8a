"""Operators that are defined by a graph: a model's own functions, and those that come with the onnx package."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto, helper

from ofx.onnx.graph import Graph
from ofx.onnx.operators.registry import Operator
from ofx.onnx.tensors import code_of
from ofx.onnx.values import Stream, Value

# Their definitions need only what `operators` has. With each stand the values that its attributes are limited to.
STANDARD_FUNCTIONS: dict[str, dict[str, tuple[Any, ...]]] = {
    **{name: {} for name in ("AffineGrid", "BlackmanWindow", "CenterCropPad")},
    **{name: {} for name in ("GroupedMatMul", "HammingWindow", "HannWindow", "MeanVarianceNormalization")},
    **{name: {} for name in ("Pack", "RotaryEmbedding", "SwiGLU", "Unpack")},
    "Attention": {"qk_matmul_output_mode": (0, 1, 2, 3)},
    "CausalConvWithState": {"activation": ("none", "silu", "swish")},
    "GeGLU": {"approximate": ("none", "tanh")},
    "LinearAttention": {"update_rule": ("linear", "gated", "delta", "gated_delta")},
}


def faults(name: str, attributes: Mapping[str, Any]) -> list[str]:
    """The attributes of a standard function that have values outside its limits."""
    limits = STANDARD_FUNCTIONS[name]
    return [f"{key}={value!r}" for key, value in attributes.items() if key in limits and value not in limits[key]]


def instantiate(function: FunctionProto, call: NodeProto, defaults: Iterable[AttributeProto]) -> GraphProto:
    """The body of `function`, with the attributes of `call` in place of references to them."""
    given = {attribute.name: attribute for attribute in (*defaults, *call.attribute)}
    wanted = [formal for formal, actual in zip(function.output, call.output) if actual]
    graph = GraphProto(
        node=function.node,
        input=[ValueInfoProto(name=name) for name in function.input],
        output=[ValueInfoProto(name=name) for name in wanted],
    )
    _substitute(graph, given)
    return graph


def _substitute(graph: GraphProto, given: Mapping[str, AttributeProto]) -> None:
    for node in graph.node:
        for attribute in list(node.attribute):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = name
            elif reference:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _substitute(attribute.g, given)


def _call(body: Graph, call: NodeProto, inputs: tuple[Value, ...], stream: Stream) -> tuple[Value, ...]:
    left_out = [None] * (len(body.inputs) - len(inputs))
    results = iter(body.run([*inputs[: len(body.inputs)], *left_out], {}, {}, stream))
    return tuple(next(results) if name else None for name in call.output)


def _serialized_type(x: Value) -> bytes:
    return b"" if x is None else helper.make_tensor_type_proto(code_of(x.dtype), x.shape).SerializeToString()


def local_function(body: Graph, call: NodeProto) -> Operator:
    def function(*inputs: Value, stream: Stream) -> tuple[Value, ...]:
        return _call(body, call, inputs, stream)

    names = body.static_names()
    return Operator(function, folds=False, fixed=[place for place, name in enumerate(body.inputs) if name in names])


def standard_function(
    schema: Any, opset: int, call: NodeProto, read: Callable[[GraphProto, dict[str, int]], Graph]
) -> Operator:
    """An operator that expands `call` once the types of its inputs are known, since a definition may depend on them."""
    defaults = [attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.name]

    def newest(versions: list[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    @functools.lru_cache(32)
    def expand(types: tuple[bytes, ...]) -> Graph:
        if schema.has_context_dependent_function:
            version = newest(schema.context_dependent_function_opset_versions)
            text = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), [*types])
        else:
            version = newest(schema.function_opset_versions)
            text = schema.get_function_with_opset_version(version)
        definition = FunctionProto.FromString(text)
        if not definition.node:
            raise ValueError(f"{call.op_type} is not defined for these inputs and attributes.")
        opsets = {"": version} | {entry.domain: entry.version for entry in definition.opset_import}
        return read(instantiate(definition, call, defaults), opsets)

    def function(*inputs: Value, stream: Stream) -> tuple[Value, ...]:
        return _call(expand(tuple(map(_serialized_type, inputs))), call, inputs, stream)

    return Operator(function, folds=False)
