"""Preparing the arguments of a special function."""

from collections.abc import Sequence
from typing import Any

from ofx.core.tracing.array import Array
from ofx.lax.operands import same_shape
from ofx.numpy.promotion import promote_inexact


def floats(name: str, *values: Any) -> Sequence[Array]:
    """`values` in one real dtype, and in one shape unless 0-d."""
    arrays = promote_inexact(*values)
    if arrays[0].dtype.kind == "c":
        raise ValueError(f"{name} takes real numbers, not {arrays[0].type}.")
    return same_shape(name, *arrays)
