"""Reductions over segments: the rows of an array that have the same number."""

import operator
from collections.abc import Callable
from typing import Any

import ofx.numpy as jnp
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.operands import known
from ofx.lax.out_sharding import laid_out
from ofx.lax.primitives.operation import named
from ofx.numpy.promotion import operand, promote_numeric

__all__ = ["segment_max", "segment_min", "segment_prod", "segment_sum"]


def _segmented(name: str, operation: str, what: str) -> Callable[..., Array]:
    def function(
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: Any = None,
        out_sharding: Any = None,
    ) -> Array:
        rows, ids = operand(data), operand(segment_ids)
        if operation == "add":
            (rows,) = promote_numeric(rows)
        if num_segments is None:
            num_segments = int(known(ids, f"{name} without num_segments").astype(int).max(initial=-1)) + 1
        if operator.index(num_segments) < 0:
            raise ValueError(f"{name} needs a num_segments of 0 or more, not {num_segments}.")
        empty = jnp.full((num_segments, *rows.shape[ids.ndim :]), dtypes.identity(operation, rows.dtype), rows.dtype)
        return laid_out(getattr(empty.at[ids], operation)(rows, mode=mode, wrap_negative_indices=False), out_sharding)

    doc = f"""The {what} of the rows of `data` in each segment, where `segment_ids` gives each row's.

    Ids that are negative, or not below `num_segments`, are dropped. Under `jit`, `num_segments` must be given.
    """
    return named(function, name, doc)


segment_sum = _segmented("segment_sum", "add", "sum")
segment_prod = _segmented("segment_prod", "mul", "product")
segment_max = _segmented("segment_max", "max", "maximum")
segment_min = _segmented("segment_min", "min", "minimum")
