"""What ONNX Runtime's quantiser writes: a float operator between a dequantization and a quantization, as one."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from ofx import Array, lax, nn
from ofx import numpy as jnp
from ofx.onnx.operators import activations, pooling, recurrent
from ofx.onnx.operators.convolution import AutoPad, Ints
from ofx.onnx.operators.fused import plus
from ofx.onnx.operators.quantization import dequantize, integer_matmul, quantize, quantize_dynamically
from ofx.onnx.operators.registry import operator
from ofx.onnx.values import widened

operator("com.microsoft.QuantizeLinear", fixed=[1])(quantize)
operator("com.microsoft.DequantizeLinear", fixed=[1])(dequantize)


def _like(x: Array, y: Array, scale: Array, zero: Array | None) -> Array:
    """`y` quantized to the dtype of `x`."""
    return quantize(y, scale, jnp.zeros((), x.dtype) if zero is None else zero)


@operator("com.microsoft.MatMulIntegerToFloat", fixed=[2, 3])
def matmul_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    return plus((integer_matmul(a, b, a_zero, b_zero) * widened(a_scale * b_scale)).astype(b_scale.dtype), bias)


@operator("com.microsoft.DynamicQuantizeMatMul", fixed=[2])
def dynamic_matmul(a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None) -> Array:
    a, a_scale, a_zero = quantize_dynamically(a)
    return matmul_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("com.microsoft.DynamicQuantizeLSTM", fixed=[8, 10], refuses=recurrent.unknown_activations)
def dynamic_lstm(
    x: Array,
    w: Array,
    r: Array,
    biases: Array | None,
    lengths: Array | None,
    initial_h: Array | None,
    initial_c: Array | None,
    peepholes: Array | None,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
) -> tuple[Array, ...]:
    def product(side: int, way: int, x: Array) -> Array:
        matrix, scale, zero = ((w, w_scale, w_zero), (r, r_scale, r_zero))[side]
        return dynamic_matmul(x, matrix[way], scale[way], zero[way])

    settings: dict[str, Any] = {"activation_alpha": activation_alpha, "activation_beta": activation_beta, "clip": clip}
    settings |= {"activations": activations, "direction": direction, "input_forget": input_forget, "product": product}
    return recurrent.lstm(x, w.mT, r.mT, biases, lengths, initial_h, initial_c, peepholes, **settings)


@operator("com.microsoft.QGemm", fixed=[1, 4, 7])
def quantized_gemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array | None = None,
    scale: Array | None = None,
    zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = plus(integer_matmul(a.T if transA else a, b.T if transB else b, a_zero, b_zero), c) * (
        alpha * a_scale * b_scale
    )
    return y if scale is None else _like(a, y, scale, zero)


def _unpacked(x: Array, bits: int) -> Array:
    """Each byte as the integers in it, the lowest bits first."""
    return lax.collapse((x[..., None] >> jnp.arange(0, 8, bits, dtype=jnp.uint8)) & (2**bits - 1), -2)


@operator("com.microsoft.MatMulNBits", fixed=[2, 3], refuses=lambda node: node["groups"] is not None and "g_idx")
def low_bit_matmul(
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Array:
    codes, zero = _unpacked(b, bits).reshape(N, -1, block_size), jnp.asarray(2 ** (bits - 1))
    if zeros is not None:
        zero = (_unpacked(zeros, bits) if zeros.dtype == jnp.uint8 else zeros).reshape(N, -1, 1)[:, : codes.shape[1]]
    weight = (codes.astype(a.dtype) - zero.astype(a.dtype)) * scales.reshape(N, -1, 1)
    return plus(a @ weight.reshape(N, -1)[:, :K].T, bias)


def _binary(name: str, function: Callable[[Array, Array], Array]) -> None:
    @operator(f"com.microsoft.{name}", fixed=[1, 4, 6])
    def apply(
        a: Array,
        a_scale: Array,
        a_zero: Array | None,
        b: Array,
        b_scale: Array,
        b_zero: Array | None,
        scale: Array,
        zero: Array | None = None,
    ) -> Array:
        return _like(a, function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero)


_binary("QLinearAdd", jnp.add)
_binary("QLinearMul", jnp.multiply)


@operator("com.microsoft.QLinearSigmoid", fixed=[1, 3])
def quantized_sigmoid(x: Array, x_scale: Array, x_zero: Array | None, scale: Array, zero: Array | None = None) -> Array:
    return _like(x, lax.logistic(dequantize(x, x_scale, x_zero)), scale, zero)


@operator("com.microsoft.QLinearLeakyRelu", fixed=[1, 3])
def quantized_leaky_relu(
    x: Array, x_scale: Array, x_zero: Array | None, scale: Array, zero: Array | None = None, *, alpha: float = 0.01
) -> Array:
    return _like(x, activations.leaky_relu(dequantize(x, x_scale, x_zero), alpha=alpha), scale, zero)


@operator("com.microsoft.QLinearSoftmax", fixed=[1, 3])
def quantized_softmax(
    x: Array, x_scale: Array, x_zero: Array | None, scale: Array, zero: Array, *, opset: int, axis: int = -1
) -> Array:
    axes = axis if opset >= 13 else tuple(range(axis % x.ndim, x.ndim))
    return _like(x, nn.softmax(dequantize(x, x_scale, x_zero), axes), scale, zero)


@operator("com.microsoft.QLinearGlobalAveragePool", fixed=[1, 3])
def quantized_global_pool(
    x: Array, x_scale: Array, x_zero: Array, scale: Array, zero: Array, *, channels_last: int = 0
) -> Array:
    space = tuple(range(2 - channels_last, x.ndim - channels_last))
    return _like(x, dequantize(x, x_scale, x_zero).mean(space, keepdims=True), scale, zero)


@operator("com.microsoft.QLinearAveragePool", fixed=[1, 3])
def quantized_average_pool(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: Literal[0] = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    window: dict[str, Any] = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "pads": pads, "strides": strides}
    window |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _like(x, pooling.average_pool(dequantize(x, x_scale, x_zero), **window), scale, zero)


@operator("com.microsoft.QLinearConcat", fixed=[0])
def quantized_concatenate(scale: Array, zero: Array, *triples: Array, axis: int) -> Array:
    parts = [dequantize(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return quantize(jnp.concatenate(parts, axis), scale, zero)
