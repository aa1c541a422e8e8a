"""Ways to draw a layer's first weights. An initializer is a function of `(key, shape, dtype)`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ofx import numpy as jnp
from ofx import random
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array
from ofx.errors import ShapeError
from ofx.lax.operands import canonical_axes, integers
from ofx.lax.out_sharding import laid_out
from ofx.lax.primitives.operation import named
from ofx.typing import ArrayLike

__all__ = [
    "Initializer", "constant", "delta_orthogonal", "glorot_normal", "glorot_uniform", "he_normal", "he_uniform",
    "kaiming_normal", "kaiming_uniform", "lecun_normal", "lecun_uniform", "normal", "ones", "orthogonal",
    "truncated_normal", "uniform", "variance_scaling", "xavier_normal", "xavier_uniform", "zeros",
]  # fmt: skip

Initializer = Callable[..., Array]
Axis = int | Sequence[int]

# The standard deviation of a standard normal that is cut off at -2 and 2.
_TRUNCATED_DEVIATION = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2)))
# Its counterpart for complex numbers. As in JAX, draws past a magnitude of 2 count as zeros, so it is 1% low.
_TRUNCATED_COMPLEX_DEVIATION = math.sqrt(1 - 5 * math.exp(-4))


def _initializer(draw: Initializer, default: Any) -> Initializer:
    def initialize(key: Array, shape: Sequence[int], dtype: Any = default, out_sharding: Any = None) -> Array:
        return laid_out(draw(key, integers(shape), dtypes.named(float if dtype is None else dtype)), out_sharding)

    return initialize


def constant(value: ArrayLike, dtype: Any = None) -> Initializer:
    """Fills with `value`."""
    return _initializer(lambda key, shape, dtype: jnp.full(shape, value, dtype), dtype)


zeros, ones = named(constant(0), "zeros", "Fills with zeros."), named(constant(1), "ones", "Fills with ones.")


def uniform(scale: float = 1e-2, dtype: Any = None) -> Initializer:
    """Draws evenly between zero and `scale`."""
    return _initializer(lambda key, shape, dtype: random.uniform(key, shape, dtype) * jnp.asarray(scale, dtype), dtype)


def normal(stddev: float = 1e-2, dtype: Any = None) -> Initializer:
    """Draws from a normal distribution about zero."""
    return _initializer(lambda key, shape, dtype: random.normal(key, shape, dtype) * jnp.asarray(stddev, dtype), dtype)


def truncated_normal(stddev: float = 1e-2, dtype: Any = None, lower: float = -2.0, upper: float = 2.0) -> Initializer:
    """Draws from a standard normal between `lower` and `upper`, and scales by `stddev`."""

    def draw(key: Array, shape: Sequence[int], dtype: Any) -> Array:
        return random.truncated_normal(key, lower, upper, shape, dtype) * jnp.asarray(stddev, dtype)

    return _initializer(draw, dtype)


def _on_disc(key: Array, shape: Sequence[int], dtype: Any, squared_radius: Callable[[Array], Array]) -> Array:
    """Complex numbers in any direction. `squared_radius` takes an even draw from 0 to 1."""
    share, turn = (random.uniform(each, shape, jnp.finfo(dtype).dtype) for each in random.split(key))
    return jnp.sqrt(squared_radius(share)) * jnp.exp(2j * math.pi * turn)


def _with_variance(key: Array, shape: Sequence[int], variance: Array, distribution: str) -> Array:
    dtype, is_complex = variance.dtype, jnp.iscomplexobj(variance)
    match distribution:
        case "normal":
            return random.normal(key, shape, dtype) * jnp.sqrt(variance)
        case "truncated_normal" if is_complex:
            points = _on_disc(key, shape, dtype, lambda share: -jnp.log1p(share * math.expm1(-4)))
            return points * (jnp.sqrt(variance) / _TRUNCATED_COMPLEX_DEVIATION)
        case "truncated_normal":
            return random.truncated_normal(key, -2, 2, shape, dtype) * (jnp.sqrt(variance) / _TRUNCATED_DEVIATION)
        case "uniform" if is_complex:
            return _on_disc(key, shape, dtype, lambda share: 2 * share) * jnp.sqrt(variance)
        case "uniform":
            return random.uniform(key, shape, dtype, -1) * jnp.sqrt(3 * variance)
    raise ValueError(f"distribution is one of truncated_normal, normal, uniform, not {distribution!r}.")


def variance_scaling(
    scale: float,
    mode: str,
    distribution: str,
    in_axis: Axis = -2,
    out_axis: Axis = -1,
    batch_axis: Axis = (),
    dtype: Any = None,
) -> Initializer:
    """Draws with variance `scale / n`, from the `distribution` "truncated_normal", "normal" or "uniform".

    By `mode`, n is the number of a unit's inputs ("fan_in") or outputs ("fan_out"), or their arithmetic
    ("fan_avg") or geometric ("fan_geo_avg") mean.
    """

    def draw(key: Array, shape: Sequence[int], dtype: Any) -> Array:
        if len(shape) < 2 and in_axis == -2:
            raise ShapeError(f"Scaling by the number of inputs and outputs needs two or more axes, not {shape}.")
        inputs, outputs, copies = (
            math.prod(shape[i] for i in canonical_axes(axes, len(shape))) for axes in (in_axis, out_axis, batch_axis)
        )
        if 0 in shape:
            return jnp.zeros(shape, dtype)
        fan_in, fan_out = (math.prod(shape) / copies / others for others in (outputs, inputs))
        fans = {
            "fan_in": fan_in,
            "fan_out": fan_out,
            "fan_avg": (fan_in + fan_out) / 2,
            "fan_geo_avg": math.sqrt(fan_in * fan_out),
        }
        if mode not in fans:
            raise ValueError(f"mode is one of {', '.join(fans)}, not {mode!r}.")
        return _with_variance(key, shape, jnp.asarray(scale / fans[mode], dtype), distribution)

    return _initializer(draw, dtype)


def _preset(name: str, scale: float, mode: str, distribution: str) -> Callable[..., Initializer]:
    def preset(in_axis: Axis = -2, out_axis: Axis = -1, batch_axis: Axis = (), dtype: Any = None) -> Initializer:
        return variance_scaling(scale, mode, distribution, in_axis, out_axis, batch_axis, dtype)

    return named(preset, name, f"`variance_scaling({scale}, {mode!r}, {distribution!r})`.")


glorot_normal = xavier_normal = _preset("glorot_normal", 1, "fan_avg", "truncated_normal")
glorot_uniform = xavier_uniform = _preset("glorot_uniform", 1, "fan_avg", "uniform")
he_normal = kaiming_normal = _preset("he_normal", 2, "fan_in", "truncated_normal")
he_uniform = kaiming_uniform = _preset("he_uniform", 2, "fan_in", "uniform")
lecun_normal = _preset("lecun_normal", 1, "fan_in", "truncated_normal")
lecun_uniform = _preset("lecun_uniform", 1, "fan_in", "uniform")


def orthogonal(scale: float = 1.0, column_axis: int = -1, dtype: Any = None) -> Initializer:
    """Draws a matrix with orthonormal columns, or rows if it is wide. All axes but `column_axis` make up the rows."""

    def draw(key: Array, shape: Sequence[int], dtype: Any) -> Array:
        if len(shape) < 2:
            raise ShapeError(f"An orthogonal matrix needs two or more axes, not {shape}.")
        others = list(shape)
        columns, rows = others.pop(column_axis), math.prod(others)
        matrix = random.orthogonal(key, rows, (), dtypes.accumulator(dtype), columns).reshape(*others, columns)
        return (scale * jnp.moveaxis(matrix, -1, column_axis)).astype(dtype)

    return _initializer(draw, dtype)


def delta_orthogonal(scale: float = 1.0, column_axis: int = -1, dtype: Any = None) -> Initializer:
    """Draws a convolution kernel `[*window, in, out]` that is orthogonal at the window's centre and zero elsewhere."""

    def draw(key: Array, shape: Sequence[int], dtype: Any) -> Array:
        if len(shape) < 3 or shape[-2] > shape[-1]:
            raise ShapeError(f"delta_orthogonal needs a window, and no more inputs than outputs, but got {shape}.")
        centre = tuple((size - 1) // 2 for size in shape[:-2])
        return jnp.zeros(shape, dtype).at[centre].set(orthogonal(scale, column_axis)(key, shape[-2:], dtype))

    return _initializer(draw, dtype)
