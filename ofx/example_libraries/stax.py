"""Layers as two functions: `init(key, input_shape)` gives (output shape, params), and `apply(params, inputs)`.

>>> stax = ofx.example_libraries.stax
>>> init, apply = stax.serial(stax.Dense(8), stax.Relu, stax.Dense(2))
>>> shape, params = init(ofx.random.key(0), (-1, 3))
>>> shape, apply(params, jnp.ones((5, 3))).shape
((-1, 2), (5, 2))
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ofx import lax, random
from ofx import numpy as jnp
from ofx.core.debug.errors import ArgumentValueError
from ofx.core.ir.types import Shape
from ofx.core.tracing.array import Array
from ofx.nn import elu, gelu, leaky_relu, log_softmax, relu, selu, sigmoid, softmax, softplus, standardize
from ofx.nn.initializers import glorot_normal, normal, ones, zeros
from ofx.transforms.arguments import ShapeDtypeStruct
from ofx.transforms.tracing import eval_shape

__all__ = [
    "AvgPool", "BatchNorm", "Conv", "Conv1DTranspose", "ConvTranspose", "Dense", "Dropout", "Elu", "Exp", "FanInConcat",
    "FanInSum", "FanOut", "Flatten", "Gelu", "GeneralConv", "GeneralConvTranspose", "Identity", "LeakyRelu",
    "LogSoftmax", "MaxPool", "Relu", "Selu", "Sigmoid", "Softmax", "Softplus", "SumPool", "Tanh", "elementwise",
    "parallel", "serial", "shape_dependent",
]  # fmt: skip

Layer = tuple[Callable[..., Any], Callable[..., Any]]
Initializer = Callable[..., Array]
glorot, randn, logsoftmax = glorot_normal, normal, log_softmax


def _result_shape(function: Callable[..., Array], shape: Shape, batch_axis: int, result_batch_axis: int) -> Shape:
    """The shape that `function` gives. The size of the batch may be -1, and is passed on."""
    sizes = [1 if axis == batch_axis else size for axis, size in enumerate(shape)]
    result = eval_shape(function, ShapeDtypeStruct(sizes, jnp.float32)).shape
    return tuple(shape[batch_axis] if axis == result_batch_axis else size for axis, size in enumerate(result))


def _without_params(shape: Callable[[Any], Any], function: Callable[[Any], Any]) -> Layer:
    return lambda rng, input_shape: (shape(input_shape), ()), lambda params, inputs, **kwargs: function(inputs)


def Dense(out_dim: int, W_init: Initializer | None = None, b_init: Initializer | None = None) -> Layer:
    """An affine map of the last axis."""

    def init(rng: Array, input_shape: Shape) -> Any:
        first, second = random.split(rng)
        weights = (W_init or glorot_normal())(first, (input_shape[-1], out_dim))
        return (*input_shape[:-1], out_dim), (weights, (b_init or normal())(second, (out_dim,)))

    return init, lambda params, inputs, **kwargs: jnp.dot(inputs, params[0]) + params[1]


def _convolution(
    convolve: Callable[..., Array],
    dimension_numbers: tuple[str, str, str],
    out_chan: int,
    filter_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Any = "VALID",
    W_init: Initializer | None = None,
    b_init: Initializer | None = None,
) -> Layer:
    source, kernel, result = dimension_numbers
    steps = strides or (1,) * len(filter_shape)

    def apply(params: Any, inputs: Array, **kwargs: Any) -> Array:
        return convolve(inputs, params[0], steps, padding, dimension_numbers=dimension_numbers) + params[1]

    def init(rng: Array, input_shape: Shape) -> Any:
        spatial, channels = iter(filter_shape), {"I": input_shape[source.index("C")], "O": out_chan}
        shape = [channels[letter] if letter in channels else next(spatial) for letter in kernel]
        first, second = random.split(rng)
        params = (
            (W_init or glorot_normal(kernel.index("I"), kernel.index("O")))(first, shape),
            (b_init or normal(1e-6))(second, [out_chan if letter == "C" else 1 for letter in result]),
        )
        layer = functools.partial(apply, params)
        return _result_shape(layer, input_shape, source.index("N"), result.index("N")), params

    return init, apply


GeneralConv = functools.partial(_convolution, lax.conv_general_dilated)
GeneralConvTranspose = functools.partial(_convolution, lax.conv_transpose)
Conv = functools.partial(GeneralConv, ("NHWC", "HWIO", "NHWC"))
ConvTranspose = functools.partial(GeneralConvTranspose, ("NHWC", "HWIO", "NHWC"))
Conv1DTranspose = functools.partial(GeneralConvTranspose, ("NHC", "HIO", "NHC"))


def BatchNorm(
    axis: int | Sequence[int] = (0, 1, 2),
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
    beta_init: Initializer = zeros,
    gamma_init: Initializer = ones,
) -> Layer:
    """Standardises over `axis` with the batch's own statistics, then scales and shifts."""
    axes = (axis,) if isinstance(axis, int) else tuple(axis)

    def init(rng: Array, input_shape: Shape) -> Any:
        shape = tuple(size for place, size in enumerate(input_shape) if place not in axes)
        first, second = random.split(rng)
        return input_shape, (beta_init(first, shape) if center else (), gamma_init(second, shape) if scale else ())

    def apply(params: Any, inputs: Array, **kwargs: Any) -> Array:
        result = standardize(inputs, axes, epsilon=epsilon)
        result = result * jnp.expand_dims(params[1], axes) if scale else result
        return result + jnp.expand_dims(params[0], axes) if center else result

    return init, apply


def elementwise(fun: Callable[..., Array], **fun_kwargs: Any) -> Layer:
    """A layer from a function that keeps the shape."""
    return _without_params(lambda shape: shape, functools.partial(fun, **fun_kwargs))


Identity, Tanh, Exp = map(elementwise, (lambda x: x, jnp.tanh, jnp.exp))
Relu, Elu, LeakyRelu, Selu, Gelu = map(elementwise, (relu, elu, leaky_relu, selu, gelu))
Sigmoid, Softplus, Softmax, LogSoftmax = map(elementwise, (sigmoid, softplus, softmax, log_softmax))


def _pooling(
    combine: Callable[..., Array],
    start: float,
    averages: bool,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Any = "VALID",
    spec: str | None = None,
) -> Layer:
    letters = spec or f"N{'S' * len(window_shape)}C"
    window, steps = (
        tuple(1 if letter in "NC" else next(sizes) for letter in letters)
        for sizes in (iter(window_shape), iter(strides or (1,) * len(window_shape)))
    )

    def pool(x: Array) -> Array:
        pooled = lax.reduce_window(x, start, combine, window, steps, padding)
        if averages:
            return pooled / lax.reduce_window(jnp.ones_like(x), 0.0, lax.add, window, steps, padding)
        return pooled

    return _without_params(lambda shape: _result_shape(pool, shape, letters.index("N"), letters.index("N")), pool)


MaxPool = functools.partial(_pooling, lax.max, -math.inf, False)
SumPool = functools.partial(_pooling, lax.add, 0.0, False)
AvgPool = functools.partial(_pooling, lax.add, 0.0, True)
Flatten = _without_params(lambda shape: (shape[0], math.prod(shape[1:])), lambda x: jnp.reshape(x, (len(x), -1)))
FanInSum = _without_params(lambda shapes: shapes[0], sum)


def FanOut(num: int) -> Layer:
    """A list of `num` copies, for `parallel`."""
    return _without_params(lambda shape: [shape] * num, lambda x: [x] * num)


def FanInConcat(axis: int = -1) -> Layer:
    """Joins a list of arrays along `axis`."""

    def joined(shapes: Sequence[Shape]) -> Shape:
        sizes = list(shapes[0])
        sizes[axis] = sum(shape[axis] for shape in shapes)
        return tuple(sizes)

    return _without_params(joined, lambda xs: jnp.concatenate(xs, axis))


def Dropout(rate: float, mode: str = "train") -> Layer:
    """Keeps each element with the probability `rate`. Applying it takes a key, as `rng=`."""

    def apply(params: Any, inputs: Array, *, rng: Array | None = None, **kwargs: Any) -> Array:
        if rng is None:
            raise ArgumentValueError("Dropout needs a key: call the network as apply(params, inputs, rng=key).")
        return jnp.where(random.bernoulli(rng, rate, inputs.shape), inputs / rate, 0) if mode == "train" else inputs

    return Identity[0], apply


def _keys(rng: Array | None, count: int) -> Any:
    return [None] * count if rng is None else random.split(rng, count)


def serial(*layers: Layer) -> Layer:
    """The layers one after another."""

    def init(rng: Array, input_shape: Any) -> Any:
        params = []
        for init_layer, _ in layers:
            rng, key = random.split(rng)
            input_shape, own = init_layer(key, input_shape)
            params.append(own)
        return input_shape, params

    def apply(params: Any, inputs: Any, *, rng: Array | None = None, **kwargs: Any) -> Any:
        for (_, apply_layer), own, key in zip(layers, params, _keys(rng, len(layers)), strict=True):
            inputs = apply_layer(own, inputs, rng=key, **kwargs)
        return inputs

    return init, apply


def parallel(*layers: Layer) -> Layer:
    """The layers side by side, from a list of inputs to a list of outputs."""

    def init(rng: Array, input_shape: Any) -> Any:
        rows = zip(layers, _keys(rng, len(layers)), input_shape, strict=True)
        return tuple(zip(*[init_layer(key, shape) for (init_layer, _), key, shape in rows]))

    def apply(params: Any, inputs: Any, *, rng: Array | None = None, **kwargs: Any) -> Any:
        rows = zip(layers, params, inputs, _keys(rng, len(layers)), strict=True)
        return [apply_layer(own, x, rng=key, **kwargs) for (_, apply_layer), own, x, key in rows]

    return init, apply


def shape_dependent(make_layer: Callable[[Shape], Layer]) -> Layer:
    """The layer that `make_layer` gives for the shape of the input."""
    return (
        lambda rng, input_shape: make_layer(input_shape)[0](rng, input_shape),
        lambda params, inputs, **kwargs: make_layer(inputs.shape)[1](params, inputs, **kwargs),
    )
