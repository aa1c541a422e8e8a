"""Sums, statistics and optimizer state are kept in float32 at least, however narrow a model's weights are."""

from ofx import numpy as jnp
from ofx.core.tracing.array import Array
from ofx.typing import ArrayLike


def wide(x: ArrayLike) -> Array:
    """`x` in float32, unless its own dtype holds more."""
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))
