"""Preparing the arguments of a special function."""

from collections.abc import Sequence
from typing import Any

from ofx.core.tracing.array import Array
from ofx.lax.operands import same_shape
from ofx.numpy.promotion import promote_real


def floats(name: str, *values: Any) -> Sequence[Array]:
    """`values` in one real dtype, and in one shape unless 0-d."""
    return same_shape(name, *promote_real(name, *values))
