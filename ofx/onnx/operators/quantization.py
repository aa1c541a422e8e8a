"""Linear quantization, and products of quantized tensors."""

from typing import Any

from onnx import TensorProto

from ofx import Array
from ofx import numpy as jnp
from ofx.onnx.operators.casts import convert
from ofx.onnx.operators.convolution import AutoPad, Ints, convolve
from ofx.onnx.operators.registry import operator
from ofx.onnx.tensors import dtype_of
from ofx.onnx.values import along, axis_in, is_float, widened


def _spread(values: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """Scales or zero points, which are one for all of `x`, for each slice along `axis`, or for each block."""
    if values.size == 1:
        return values.reshape(())
    axis = axis_in(axis, x.ndim)
    if block_size:
        return jnp.take(values, jnp.arange(x.shape[axis]) // block_size, axis)
    return along(values, axis, x.ndim)


def _exact(x: Array) -> Array:
    return widened(x) if is_float(x) else x.astype(jnp.int32)


@operator("QuantizeLinear", fixed=[1])
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = dtype_of(output_dtype or TensorProto.UINT8) if zero is None else zero.dtype
    working = dtype_of(precision) if precision else scale.dtype if is_float(scale) else jnp.float32
    y = widened(x.astype(working) / _spread(scale, x, axis, block_size).astype(working))
    offset = 0 if zero is None else _spread(_exact(zero), x, axis, block_size)
    if jnp.issubdtype(dtype, jnp.floating):
        return convert(y + offset, dtype, saturate)
    return jnp.clip(jnp.rint(y) + offset, int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)).astype(dtype)


@operator("DequantizeLinear", fixed=[1])
def dequantize(
    x: Array, scale: Array, zero: Array | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    steps = _exact(x) if zero is None else _exact(x) - _spread(_exact(zero), x, axis, block_size)
    y = steps * _spread(widened(scale), x, axis, block_size)
    return y.astype(dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(x: Array) -> tuple[Array, Array, Array]:
    low, high = jnp.min(x, initial=0), jnp.max(x, initial=0)
    scale = jnp.where(low == high, 1, (high - low) / 255)
    zero = jnp.rint(jnp.clip(-low / scale, 0, 255)).astype(jnp.uint8)
    return quantize(x, scale, zero), scale, zero


def _by_row(values: Array) -> Array:
    return values[:, None] if values.ndim == 1 and values.size > 1 else values


@operator("MatMulInteger")
def integer_matmul(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    a = _exact(a) if a_zero is None else _exact(a) - _by_row(_exact(a_zero))
    return jnp.matmul(a, _exact(b) if b_zero is None else _exact(b) - _exact(b_zero))


@operator("QLinearMatMul", fixed=[1, 4, 6])
def quantized_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, scale: Array, zero: Array
) -> Array:
    factor = _by_row(widened(a_scale)) * widened(b_scale) / widened(scale)
    return quantize(integer_matmul(a, b, a_zero, b_zero) * factor, jnp.ones((), jnp.float32), zero, axis=-2)


@operator("ConvInteger")
def integer_convolve(
    x: Array,
    kernel: Array,
    x_zero: Array | None = None,
    kernel_zero: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    x = _exact(x) - (0 if x_zero is None else _exact(x_zero))
    kernel = _exact(kernel) - (0 if kernel_zero is None else _spread(_exact(kernel_zero), kernel, 0))
    return convolve(x, kernel, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)


@operator("QLinearConv", fixed=[1, 4, 6])
def quantized_convolve(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    kernel: Array,
    kernel_scale: Array,
    kernel_zero: Array,
    scale: Array,
    zero: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    window: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    y = integer_convolve(x, kernel, x_zero, kernel_zero, group=group, **window)
    y = y if bias is None else y + along(bias, 1, y.ndim)
    return quantize(y * _spread(x_scale * kernel_scale / scale, y, 1), jnp.ones((), jnp.float32), zero)
