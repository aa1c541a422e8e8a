"""A model as a pure function and its weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TypeProto

from ofx import Array, errors
from ofx import numpy as jnp
from ofx.onnx.graph import Graph
from ofx.onnx.reading import domain_of, read_graph
from ofx.onnx.tensors import dtype_of
from ofx.onnx.values import Stream, Value, dynamic

# Integer inputs from the host stay there up to this size, so that they can serve as shapes under jit.
_LARGEST_SHAPE = 64


class Function:
    """A loaded model: `function(params, *inputs)` returns a tuple. Inputs may also be passed by name.

    Random operators draw on `rng_key`. Without one they give the same numbers in each call.
    """

    def __init__(self, name: str, graph: Graph, weights: Mapping[str, Array]) -> None:
        self.__name__ = name
        self.input_names = tuple(graph.inputs)
        self.output_names = tuple(name for name, _ in graph.outputs)
        self._graph = graph
        self._weights = {key: (weight.shape, weight.dtype) for key, weight in weights.items()}

    def __call__(
        self, params: Mapping[str, Any], /, *inputs: Any, rng_key: Array | None = None, **named: Any
    ) -> tuple[Any, ...]:
        rest = self.input_names[len(inputs) :]
        if len(inputs) > len(self.input_names) or set(named) != set(rest):
            given = f"{len(inputs)} by position" + (f", and {', '.join(named)}" if named else "")
            raise TypeError(f"After params, the model takes ({', '.join(self.input_names)}), but got {given}.")
        values = [*inputs, *(named[name] for name in rest)]
        values = [_as_declared(x, type, name) for x, (name, type) in zip(values, self._graph.inputs.items())]
        return tuple(dynamic(self._graph.run(values, {}, self._checked(params), Stream(rng_key))))

    def _checked(self, params: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(params, Mapping):
            raise TypeError(f"The first argument is the dict of params from load, not a {type(params).__name__}.")
        if params.keys() != self._weights.keys():
            missing, unknown = self._weights.keys() - params.keys(), params.keys() - self._weights.keys()
            raise ValueError(f"These params do not fit: missing are {sorted(missing)}, and unknown {sorted(unknown)}.")
        for key, (shape, _) in self._weights.items():
            if np.shape(params[key]) != shape:
                raise errors.ShapeError(f"params[{key!r}] must have shape {shape}, not {np.shape(params[key])}.")
        return {key: jnp.asarray(params[key], dtype) for key, (_, dtype) in self._weights.items()}

    def __repr__(self) -> str:
        return f"<ONNX model ({', '.join(self.input_names)}) -> ({', '.join(self.output_names)})>"


def load(model: str | os.PathLike[str] | bytes | ModelProto) -> tuple[Function, dict[str, Array]]:
    """A pure function and its floating-point weights by name, from an ONNX file, its bytes or its parsed message.

    Raises `UnsupportedError`, which lists all that ofx cannot run. External data must be in the file's own folder,
    or with the file in a download cache.

    >>> ofx.onnx.export(jnp.tanh, (jnp.zeros(2),), folder / "tanh.onnx")
    >>> function, params = ofx.onnx.load(folder / "tanh.onnx")
    >>> function(params, jnp.zeros(2))
    (Array([0., 0.], dtype=float32),)
    """
    path = None if isinstance(model, bytes | bytearray | memoryview | ModelProto) else Path(model)
    proto = model if isinstance(model, ModelProto) else _parse(path.read_bytes() if path else model, path)
    opsets = {domain_of(entry.domain): entry.version for entry in proto.opset_import} or {"": 1}
    graph, initializers = read_graph(proto.graph, opsets, proto.functions, path and path.absolute())
    params = _take_weights(initializers)
    return Function(proto.graph.name or "onnx_model", graph, params), params


def _take_weights(initializers: list[tuple[Graph, list[str]]]) -> dict[str, Array]:
    """Moves the initializers that can be trained out of their graphs' constants."""
    params: dict[str, Array] = {}
    for graph, names in initializers:
        settings = graph.static_names(list(graph.inputs))
        for name in names:
            if name not in settings and _is_trainable(graph.constants[name].dtype):
                key = name
                while key in params:  # Sibling subgraphs may use one name.
                    key += "'"
                graph.weights[name], params[key] = key, dynamic(graph.constants.pop(name))
    return params


def _parse(data: Any, path: Path | None) -> ModelProto:
    try:
        proto = ModelProto.FromString(bytes(data))
    except DecodeError:
        proto = ModelProto()
    if not proto.HasField("graph") or (proto.ir_version >= 3 and not proto.opset_import):
        raise ValueError(f"{path or 'This'} is not an ONNX model, or it is cut short.")
    return proto


def _is_trainable(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 1


def _generality(dtype: np.dtype) -> int:
    """Each family of dtypes can stand for the values of those before it."""
    families = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next((place for place, family in enumerate(families) if jnp.issubdtype(dtype, family)), len(families))


def _as_declared(x: Any, type: TypeProto, name: str) -> Value:
    """An input in the type that the model declares for it."""
    if type.HasField("optional_type"):
        return None if x is None else _as_declared(x, type.optional_type.elem_type, name)
    if type.HasField("sequence_type"):
        return [_as_declared(item, type.sequence_type.elem_type, name) for item in x]
    x = x if isinstance(x, Array) else np.asarray(x)
    dtype = dtype_of(type.tensor_type.elem_type) if type.tensor_type.elem_type else x.dtype
    if x.size and _generality(x.dtype) > _generality(dtype):
        raise errors.DTypeError(f"The model's input {name!r} holds {dtype}, but got {x.dtype}.")
    if type.tensor_type.HasField("shape"):
        dims = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in type.tensor_type.shape.dim]
        if len(dims) != x.ndim or any(isinstance(dim, int) and dim != size for dim, size in zip(dims, x.shape)):
            raise errors.ShapeError(f"The model's input {name!r} has shape {dims}, but got {list(x.shape)}.")
    if isinstance(x, np.ndarray) and jnp.issubdtype(dtype, jnp.integer):
        if not np.array_equal(narrowed := x.astype(dtype), x):
            raise OverflowError(f"The model's input {name!r} holds {dtype}, which these values do not fit.")
        if x.size <= _LARGEST_SHAPE:
            return narrowed
    return jnp.asarray(x, dtype)
