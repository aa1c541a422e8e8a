"""What ONNX Runtime's optimiser writes in place of several operators. Here the compiler fuses them again."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from ofx import Array
from ofx import numpy as jnp
from ofx.onnx.operators.activations import gelu, swish
from ofx.onnx.operators.convolution import AutoPad, Ints, convolve
from ofx.onnx.operators.elementwise import clip
from ofx.onnx.operators.indexing import gather
from ofx.onnx.operators.normalization import layer_norm, rms_norm
from ofx.onnx.operators.products import gemm
from ofx.onnx.operators.recurrent import activation_functions, unknown_activations
from ofx.onnx.operators.registry import operator
from ofx.onnx.values import Value, widened


def plus(x: Array, *terms: Array | None) -> Array:
    """`x` and those of the optional `terms` that are given."""
    return sum((term for term in terms if term is not None), x)


@operator("com.microsoft.Gelu")
@operator("com.microsoft.BiasGelu")
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(plus(x, bias))


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(plus(x, bias), approximate="tanh")


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return swish(x, alpha=alpha)


@operator("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    power = jnp.mean(widened(x) ** 2, tuple(range(axis % x.ndim, x.ndim)), keepdims=True)
    return rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type), (power + epsilon) ** -0.5


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Array,
    skip: Array,
    scale: Array,
    shift: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    total = plus(widened(x), skip, bias)
    y, mean, inverse = layer_norm(total, scale, shift, epsilon=epsilon)
    return y.astype(x.dtype), mean, inverse, total.astype(x.dtype)


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Array, skip: Array, scale: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = plus(widened(x), skip, bias)
    y, inverse = simplified_layer_norm(total, scale, epsilon=epsilon)
    return y.astype(x.dtype), jnp.zeros_like(inverse), inverse, total.astype(x.dtype)


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    tokens: Value,
    segments: Value,
    word_table: Array,
    position_table: Array,
    segment_table: Array | None,
    scale: Array,
    shift: Array,
    mask: Array | None = None,
    positions: Value = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Array, ...]:
    total = plus(
        gather(word_table, tokens),
        position_table[: tokens.shape[1]] if positions is None else gather(position_table, positions),
        None if segment_table is None else gather(segment_table, segments),
    )
    lengths = jnp.zeros(len(tokens), jnp.int32) if mask is None else (mask == 1).sum(1, jnp.int32)
    return layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths, total


@operator("com.microsoft.TransposeMatMul")
@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arranged(x: Array, has_rows_first: int, is_transposed: int) -> Array:
        x = jnp.moveaxis(x, 0, -2) if has_rows_first else x
        return x.mT if is_transposed and x.ndim > 1 else x

    return alpha * jnp.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))


def _unknown_activation(node: dict[str, Any]) -> str | None:
    return None if node["activation"] in ("", "Clip") else unknown_activations({"activations": [node["activation"]]})


def _activation(name: str, settings: Sequence[float]) -> Callable[[Array], Array]:
    if name in ("", "Clip"):
        return lambda x: clip(x, *settings[: 2 if name else 0])
    return activation_functions([name], settings[:1], settings[1:])[0]


@operator("com.microsoft.FusedGemm", refuses=_unknown_activation)
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    settings = [value for value in (activation_alpha, activation_beta, activation_gamma) if value is not None]
    return _activation(activation, settings)(gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB))


@operator("com.microsoft.FusedConv", refuses=_unknown_activation)
def fused_convolve(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    y = convolve(x, kernel, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    return _activation(activation, activation_params)(plus(y, residual))
