"""What a decoder remembers of the tokens so far."""

from typing import Any, NamedTuple

from ofx import lax
from ofx import numpy as jnp
from ofx.core.tracing.array import Array
from ofx.typing import ArrayLike


class KVCache(NamedTuple):
    """One attention layer's keys and values, as `[batch, capacity, heads, width]`.

    Its shape stays the same as it fills, so one compiled step serves every position.

    >>> cache, new = ofx.nn.KVCache.empty(1, 4, 2, 8), jnp.ones((1, 2, 2, 8))
    >>> cache = cache.update(new, new, at=1)
    >>> cache.visible(1, 2).astype(int).tolist()
    [[1, 1, 0, 0], [1, 1, 1, 0]]
    >>> ofx.nn.dot_product_attention(new, *cache, mask=cache.visible(1, 2)).shape
    (1, 2, 2, 8)
    """

    keys: Array
    values: Array

    @classmethod
    def empty(cls, batch: int, capacity: int, heads: int, width: int, dtype: Any = jnp.float32) -> "KVCache":
        """Room for `capacity` positions."""
        shape = (batch, capacity, heads, width)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def update(self, keys: Array, values: Array, at: ArrayLike) -> "KVCache":
        """A cache with these from the position `at` on. If that is traced, it is for the caller to leave room."""
        if isinstance(at, int) and not 0 <= at <= self.keys.shape[1] - keys.shape[1]:
            raise IndexError(f"A cache of {self.keys.shape[1]} positions cannot take {keys.shape[1]} more at {at}.")
        pairs = (self.keys, keys), (self.values, values)
        return KVCache(*(lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), at, 1) for old, new in pairs))

    def visible(self, at: ArrayLike, count: int, window: int | None = None) -> Array:
        """The causal mask for `count` queries from the position `at` on. Each sees at most `window` keys."""
        behind = (at + jnp.arange(count))[:, None] - jnp.arange(self.keys.shape[1])
        return behind >= 0 if window is None else (behind >= 0) & (behind < window)
