"""Normalization."""

from typing import Any

from ofx import Array, lax
from ofx import numpy as jnp
from ofx.onnx.operators.registry import operator
from ofx.onnx.tensors import dtype_of
from ofx.onnx.values import along, axis_in, widened


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    mean = jnp.mean(x, axes, keepdims=True)
    return mean, jnp.mean(lax.square(x - mean), axes, keepdims=True)


def _stashed(x: Array, stash_type: int) -> Array:
    """`x` in at least the precision that the node asks for."""
    return x.astype(jnp.promote_types(x.dtype, dtype_of(stash_type)))


def _old_training(node: dict[str, Any]) -> str | None:
    is_training = (node["outputs"] > 1 and not node["training_mode"]) or (node["opset"] < 7 and not node["is_test"])
    return "training as it was before opset 14" if is_training else None


@operator("BatchNormalization", refuses=_old_training)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    running_mean: Array,
    running_variance: Array,
    *,
    opset: int,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    is_test: int = 0,
    spatial: int = 1,
) -> tuple[Array, ...]:
    def by_channel(values: Array) -> Array:
        return along(widened(values), 1, x.ndim) if values.ndim == 1 else widened(values)

    mean, variance, updated = by_channel(running_mean), by_channel(running_variance), []
    if training_mode:
        mean, variance = _moments(widened(x), (0, *range(2, x.ndim)))
        for old, new in (running_mean, mean), (running_variance, variance):
            updated.append((old * momentum + new.ravel() * (1 - momentum)).astype(old.dtype))
    y = (widened(x) - mean) * (by_channel(scale) * lax.rsqrt(variance + epsilon)) + by_channel(bias)
    return y.astype(x.dtype), *updated


@operator("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return group_norm(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    groups = _stashed(x, stash_type).reshape(len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:])
    mean, variance = _moments(groups, tuple(range(2, groups.ndim)))
    # Before opset 21 there was a scale and a bias for each group, not for each channel.
    scale, bias = (each.reshape(num_groups, -1, *[1] * (x.ndim - 2)) for each in (scale, bias))
    return ((groups - mean) * lax.rsqrt(variance + epsilon) * scale + bias).reshape(x.shape).astype(x.dtype)


@operator("LayerNormalization")
def layer_norm(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, ...]:
    wide = _stashed(x, stash_type)
    mean, variance = _moments(wide, tuple(range(axis_in(axis, x.ndim), x.ndim)))
    inverse = lax.rsqrt(variance + epsilon)
    y = ((wide - mean) * inverse).astype(x.dtype) * scale
    return y if bias is None else y + bias, mean.astype(dtype_of(stash_type)), inverse.astype(dtype_of(stash_type))


@operator("RMSNormalization")
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    wide = _stashed(x, stash_type)
    power = jnp.mean(lax.square(wide), tuple(range(axis_in(axis, x.ndim), x.ndim)), keepdims=True)
    return (wide * lax.rsqrt(power + epsilon)).astype(scale.dtype) * scale


@operator("LpNormalization")
def unit_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    total = jnp.sum(jnp.abs(widened(x)) ** p, axis, keepdims=True)
    return (x / jnp.where(total == 0, 1, total) ** (1 / p)).astype(x.dtype)


@operator("LRN")
def local_response_norm(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    sizes = [size if axis == 1 else 1 for axis in range(x.ndim)]
    total = lax.reduce_window(lax.square(widened(x)), 0.0, lax.add, sizes, None, "SAME")
    return (x / (bias + alpha / size * total) ** beta).astype(x.dtype)
