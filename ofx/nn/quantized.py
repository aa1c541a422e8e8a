"""Products of narrow floats that have a scale for each block. Only one for each line lets them stay narrow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ofx import lax
from ofx import numpy as jnp
from ofx.core.tracing.array import Array
from ofx.errors import ShapeError
from ofx.numpy.promotion import operand
from ofx.typing import ArrayLike


class BlockScaleConfig(NamedTuple):
    """A format in which `block_size` elements of `data_type` share a scale of `scale_type`."""

    mode: str
    block_size: int
    data_type: Any
    scale_type: Any
    global_scale: Array | None


def get_scaled_dot_general_config(mode: str, global_scale: Array | None = None) -> BlockScaleConfig:
    """The format "mxfp8", or "nvfp4", whose scales are multiples of `global_scale`."""
    if mode == "mxfp8":
        return BlockScaleConfig(mode, 32, np.dtype("float8_e4m3fn"), np.dtype("float8_e8m0fnu"), None)
    if mode == "nvfp4":
        return BlockScaleConfig(mode, 16, np.dtype("float4_e2m1fn"), np.dtype("float8_e4m3fn"), global_scale)
    raise ValueError(f"The formats are 'mxfp8' and 'nvfp4', not {mode!r}.")


def scaled_matmul(
    lhs: Array, rhs: Array, lhs_scales: Array, rhs_scales: Array, preferred_element_type: Any = jnp.float32
) -> Array:
    """The product [b,m,n] of [b,m,k] and [b,n,k], with a scale for each block along the last axes.

    >>> x, scales = jnp.ones((1, 1, 4)), jnp.array([[[1.0, 2.0]]])
    >>> ofx.nn.scaled_matmul(x, x, scales, scales).tolist()
    [[[10.0]]]
    """
    options = {"dimension_numbers": (((2,), (2,)), ((0,), (0,))), "preferred_element_type": preferred_element_type}
    return lax.scaled_dot(lhs, rhs, lhs_scale=lhs_scales, rhs_scale=rhs_scales, **options)


def _rounded(x: Array, axes: Sequence[int], config: BlockScaleConfig) -> Array:
    """`x` after a trip through the format, in blocks along `axes`. The gradient passes straight through."""
    last = range(-len(axes), 0)
    moved = jnp.moveaxis(lax.stop_gradient(x), axes, last).astype(jnp.float32)
    if lax.collapse(moved, x.ndim - len(axes)).shape[-1] % config.block_size:
        raise ShapeError(f"{config.mode} needs blocks of {config.block_size} along the axes {axes} of {x.type}.")
    blocks, largest = moved.reshape(-1, config.block_size), float(jnp.finfo(config.data_type).max)
    scale = abs(blocks).max(1, keepdims=True) / largest
    if config.mode == "mxfp8":
        fraction, exponent = jnp.frexp(scale)
        scale = jnp.ldexp(jnp.ones_like(scale), jnp.maximum(exponent - (fraction == 0.5), -126))
    else:
        unit = 1 if config.global_scale is None else config.global_scale
        scale = jnp.minimum(scale / unit, float(jnp.finfo(config.scale_type).max))
        scale = scale.astype(config.scale_type).astype(jnp.float32) * unit
    narrow = jnp.clip(blocks / jnp.where(scale == 0, 1, scale), -largest, largest).astype(config.data_type)
    rounded = jnp.moveaxis((narrow.astype(jnp.float32) * scale).reshape(moved.shape), last, axes)
    return rounded + (x - lax.stop_gradient(x))


def scaled_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: Any,
    preferred_element_type: Any = jnp.float32,
    configs: Sequence[BlockScaleConfig] | None = None,
    implementation: None = None,
) -> Array:
    """`lax.dot_general` of operands rounded to the first two `configs`. Gradients are not rounded."""
    x, y = operand(lhs), operand(rhs)
    if configs is not None:
        x, y = map(_rounded, (x, y), dimension_numbers[0], configs)
    return lax.dot_general(x, y, dimension_numbers, preferred_element_type=preferred_element_type)
