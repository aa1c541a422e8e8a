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


def _waves(dim: int, base: float, scaling: Mapping[str, Any]) -> tuple[np.ndarray, float]:
    """The frequency of each pair, and their amplitude.

    For longer texts, waves that turned many times within those of training stay, and those that turned few slow down.
    """
    frequencies = base ** -(np.arange(0, dim, 2) / dim)
    settings = {"rope_type": scaling.get("type", "default"), **scaling}
    kind, factor, trained_length = map(settings.get, ("rope_type", "factor", "original_max_position_embeddings"))
    if kind == "default":
        return frequencies, 1.0
    if isinstance(factor, int | float) and factor > 0:
        if kind == "linear":
            return frequencies / factor, 1.0
        turns = frequencies * trained_length / (2 * np.pi) if isinstance(trained_length, int) else None
        match settings:
            case {"rope_type": "llama3", "low_freq_factor": few, "high_freq_factor": many} if turns is not None:
                return frequencies * np.interp(turns, [few, many], [1 / factor, 1]), 1.0
            case {"rope_type": "yarn"} if turns is not None and not settings.get("mscale_all_dim"):
                # YaRN (Peng et al., 2023) ramps along the pairs, between those that turned so many times.
                limits = np.array([settings.get("beta_fast") or 32, settings.get("beta_slow") or 1])
                first, last = np.log(turns[0] / limits) / np.log(base) * dim / 2
                first, last = (np.floor(first), np.ceil(last)) if settings.get("truncate", True) else (first, last)
                shares = np.interp(np.arange(dim // 2), np.clip([first, last], 0, dim - 1), [1, 1 / factor], 1)
                return frequencies * shares, settings.get("attention_factor") or 1 + 0.1 * np.log(max(factor, 1)).item()
    raise ValueError(f"rope_scaling is {dict(scaling)}, but 'linear', 'llama3' or 'yarn' with its factors is needed.")


class RotaryEmbedding(Module):
    """Turns pairs of features by angles that grow with the position, so that a score depends on distance alone.

    It takes queries or keys as `[..., length, heads, width]`, and `positions` as `[..., length]`, by default from 0.
    The first `dim` features turn: feature `i` pairs with `i + dim / 2`, or if `interleaved` with its neighbour.
    The slowest pair turns once in about `2 * pi * base` positions. `scaling` stretches the waves for longer texts,
    and is what a config.json calls `rope_scaling`, of the type "linear", "llama3" or "yarn".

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
        frequencies, self._amplitude = _waves(dim, base, scaling or {})
        # A setting, so that it is neither saved nor narrowed with the weights.
        self._frequencies = tuple(frequencies.tolist())

    def forward(self, x: Array, positions: ArrayLike | None = None) -> Array:
        if x.ndim < 3 or x.shape[-1] < self.dim:
            raise ShapeError(
                f"RotaryEmbedding takes [length, heads, at least {self.dim}], but got the shape {x.shape}."
            )
        turned, positions = wide(x[..., : self.dim]), jnp.arange(x.shape[-3]) if positions is None else positions
        angles = jnp.asarray(positions, turned.dtype)[..., None, None] * jnp.asarray(self._frequencies, turned.dtype)
        a, b = (turned[..., ::2], turned[..., 1::2]) if self.interleaved else jnp.split(turned, 2, -1)
        cos, sin = self._amplitude * jnp.cos(angles), self._amplitude * jnp.sin(angles)
        pairs = jnp.stack([a * cos - b * sin, a * sin + b * cos], -1 if self.interleaved else -2)
        y = pairs.reshape(turned.shape).astype(x.dtype)
        return y if self.dim == x.shape[-1] else jnp.concatenate([y, x[..., self.dim :]], -1)
