"""Rotary position embeddings (Su et al., 2021)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ofx import numpy as jnp
from ofx.core.tracing.array import Array
from ofx.errors import ShapeError
from ofx.nn.module import Module
from ofx.nn.precision import wide
from ofx.typing import ArrayLike


def _stretched(frequencies: np.ndarray, scaling: Mapping[str, Any]) -> np.ndarray:
    match {"rope_type": scaling.get("type", "default"), **scaling}:
        case {"rope_type": "default"}:
            return frequencies
        case {"rope_type": "linear", "factor": int() | float() as factor} if factor > 0:
            return frequencies / factor
        case {
            "rope_type": "llama3",
            "factor": int() | float() as factor,
            "low_freq_factor": int() | float() as few,
            "high_freq_factor": int() | float() as many,
            "original_max_position_embeddings": int() as trained_length,
        } if factor > 0 and few < many:
            # Waves that turned many times within the texts of training stay, and those that turned few are slowed.
            turns = trained_length * frequencies / (2 * np.pi)
            return frequencies * np.interp(turns, [few, many], [1 / factor, 1])
    raise ValueError(f"rope_scaling is {dict(scaling)}, but 'linear' or 'llama3' with its factors is needed.")


class RotaryEmbedding(Module):
    """Turns pairs of features by angles that grow with the position, so that a score depends on distance alone.

    It takes queries or keys as `[..., length, heads, width]`, and `positions` as `[..., length]`, by default from 0.
    The first `dim` features turn: feature `i` pairs with `i + dim / 2`, or if `interleaved` with its neighbour.
    The slowest pair turns once in about `2 * pi * base` positions. `scaling` stretches the waves for longer texts,
    and is what a config.json calls `rope_scaling`, of the type "linear" or "llama3".

    >>> rotate, x = ofx.nn.RotaryEmbedding(4), jnp.ones((3, 1, 4))
    >>> y = rotate(x)[:, 0]
    >>> bool(jnp.isclose(y[0] @ y[1], y[1] @ y[2]))
    True
    """

    def __init__(
        self, dim: int, base: float = 10000.0, scaling: Mapping[str, Any] | None = None, interleaved: bool = False
    ) -> None:
        if dim < 2 or dim % 2:
            raise ValueError(f"RotaryEmbedding turns pairs of features, so it cannot turn {dim}.")
        self.dim, self.interleaved = dim, interleaved
        # A setting, so that it is neither saved nor narrowed with the weights.
        self._frequencies = tuple(_stretched(base ** -(np.arange(0, dim, 2) / dim), scaling or {}).tolist())

    def forward(self, x: Array, positions: ArrayLike | None = None) -> Array:
        if x.ndim < 3 or x.shape[-1] < self.dim:
            raise ShapeError(
                f"RotaryEmbedding takes [length, heads, at least {self.dim}], but got the shape {x.shape}."
            )
        turned, positions = wide(x[..., : self.dim]), jnp.arange(x.shape[-3]) if positions is None else positions
        angles = jnp.asarray(positions, turned.dtype)[..., None, None] * jnp.asarray(self._frequencies, turned.dtype)
        a, b = (turned[..., ::2], turned[..., 1::2]) if self.interleaved else jnp.split(turned, 2, -1)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        pairs = jnp.stack([a * cos - b * sin, a * sin + b * cos], -1 if self.interleaved else -2)
        y = pairs.reshape(turned.shape).astype(x.dtype)
        return y if self.dim == x.shape[-1] else jnp.concatenate([y, x[..., self.dim :]], -1)
