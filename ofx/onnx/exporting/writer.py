"""A trace that writes ONNX nodes.

A primitive's rule is a function of arrays, like any other in ofx. It may call `node`, and `lax` for what other rules
can write. A primitive without a rule is replaced by its own expansion, or else noted as unsupported.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from ofx import Array
from ofx.core.ir import dtypes
from ofx.core.tracing.array import constant
from ofx.core.tracing.primitive import Params, Primitive, Trace, Tracer, current_trace
from ofx.extend import ArrayType
from ofx.onnx.tensors import code_of

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


def rule(*primitives: str) -> Callable[[Rule], Rule]:
    """Registers how to write `primitives`. The rule may give NotImplemented, or a result in a wider dtype."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


class Tensor(Tracer):
    """A value in the graph that is being written."""

    __slots__ = ("name",)

    def __init__(self, owner: Trace, name: str, type: ArrayType) -> None:
        self.owner, self.name, self.type = owner, name, type


class Writer(Trace):
    """`labels` names arrays by their id, should they become initializers."""

    def __init__(self, labels: dict[int, str]) -> None:
        super().__init__()
        self.nodes: list[NodeProto] = []
        self.initializers: dict[Any, tuple[str, Array]] = {}
        self.operators: set[str] = set()
        self.problems: set[str] = set()
        self._labels, self._taken, self._numbers = labels, set[str](), itertools.count()

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        inferred = primitive.infer(*[operand.type for operand in operands], **params)
        types = inferred if primitive.multiple_results else [inferred]
        results: Any = NotImplemented
        if foreign := {x.dtype for x in (*operands, *types) if dtypes.kind(x.dtype) in "ck" or x.dtype in dtypes.SMALL}:
            self.problems.update(f"type {dtypes.short_name(dtype)}" for dtype in foreign)
            if primitive.name not in RULES and not primitive.holds_programs:
                self.problems.add(f"primitive {primitive.name}")
        elif not primitive.multiple_results and 0 in inferred.shape:
            results = constant(np.zeros(inferred.shape), inferred.dtype)
        else:
            if primitive.name in RULES:
                results = RULES[primitive.name](*operands, **params)
            if results is NotImplemented:
                results = primitive.expand(*operands, **params)
            if results is NotImplemented:
                self.problems.add(f"primitive {primitive.name}")
        if results is NotImplemented:
            results = [self.tensor(type) for type in types]
        elif not primitive.multiple_results:
            results = [results]
        named = [Tensor(self, self.name_of(as_dtype(x, type.dtype)), type) for x, type in zip(results, types)]
        return named if primitive.multiple_results else named[0]

    def fresh_name(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._numbers)}"
        self._taken.add(name)
        return name

    def tensor(self, type: ArrayType, hint: str = "value") -> Tensor:
        return Tensor(self, self.fresh_name(hint), type)

    def name_of(self, x: Array) -> str:
        if isinstance(x, Tensor):
            return x.name
        is_shared = x.size <= 16 and id(x) not in self._labels and x.dtype != dtypes.key
        key = (x.shape, x.dtype, np.asarray(x).tobytes()) if is_shared else id(x)
        if key not in self.initializers:
            self.initializers[key] = self.fresh_name(self._labels.get(id(x), "constant")), x
        return self.initializers[key][0]

    def add(self, operator: str, inputs: Sequence[Array | None], outputs: Sequence[Tensor], **attributes: Any) -> None:
        names = ["" if x is None else self.name_of(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, names, [x.name for x in outputs], **attributes))
        self.operators.add(operator)

    def graph(
        self, function: Callable[..., Sequence[Array]], inputs: Sequence[Tensor], names: Sequence[str] = ()
    ) -> GraphProto:
        """The graph of `function`, whose results get `names` if there are any."""
        outer, self.nodes, outputs = self.nodes, [], []
        for place, result in enumerate(function(*inputs)):
            outputs.append(Tensor(self, names[place], result.type) if names else self.tensor(result.type))
            self.add("Identity", [result], outputs[-1:])
        nodes, self.nodes = self.nodes, outer
        taken, given = (list(map(self._describe, tensors)) for tensors in (inputs, outputs))
        return helper.make_graph(nodes, self.fresh_name("graph"), taken, given)

    def _describe(self, x: Tensor) -> ValueInfoProto:
        if x.dtype == dtypes.key:
            self.problems.add(f"type {dtypes.short_name(x.dtype)}")
            return ValueInfoProto(name=x.name)
        return helper.make_tensor_value_info(x.name, code_of(x.dtype), x.shape)


def nodes(operator: str, inputs: Sequence[Array | None], types: Sequence[ArrayType], **attributes: Any) -> list[Array]:
    """Writes a node with results of `types`."""
    writer = cast(Writer, current_trace())
    outputs = [writer.tensor(type, operator.lower()) for type in types]
    writer.add(operator, inputs, outputs, **attributes)
    return list(outputs)


def node(operator: str, *inputs: Array, shape: Any = None, dtype: Any = None, **attributes: Any) -> Array:
    """Writes a node. By default its result has the inputs' common shape and the last one's dtype."""
    shape = np.broadcast_shapes(*[x.shape for x in inputs]) if shape is None else tuple(shape)
    return nodes(operator, inputs, [ArrayType(shape, np.dtype(dtype or inputs[-1].dtype))], **attributes)[0]


def moved(operator: str, x: Array, *others: Array, shape: Sequence[int], **attributes: Any) -> Array:
    """Writes a node that makes an array of `shape` from the elements of `x`."""
    return node(operator, x, *others, shape=shape, dtype=x.dtype, **attributes)


def subgraph(function: Callable[..., Sequence[Array]], types: Sequence[ArrayType]) -> GraphProto:
    writer = cast(Writer, current_trace())
    return writer.graph(function, [writer.tensor(type) for type in types])


def ints(values: Any) -> Array:
    return constant(values, dtypes.int64)


def as_dtype(x: Array, dtype: Any) -> Array:
    """`x` by ONNX's own conversion, which says nothing about values out of range."""
    return x if x.dtype == dtype else node("Cast", x, dtype=dtype, to=code_of(dtype))


def wide(x: Array) -> Array:
    """`x` in a dtype that holds its values and that ONNX Runtime can compute with."""
    if x.dtype == dtypes.bfloat16:
        return as_dtype(x, dtypes.float32)
    if x.dtype == dtypes.uint32:
        return as_dtype(x, dtypes.int64)
    return as_dtype(x, dtypes.int32) if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else x


def signed(x: Array) -> Array:
    """As `wide`, where the sign makes no difference."""
    return as_dtype(x, dtypes.int64) if x.dtype == dtypes.uint64 else wide(x)
