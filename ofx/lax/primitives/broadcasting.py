"""Repeating arrays along new or existing axes."""

import itertools
from collections.abc import Sequence

from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, as_array, type_of
from ofx.lax.operands import integers
from ofx.lax.primitives.movement import reshape


def broadcast_in_dim(operand: ArrayLike, shape: Sequence[int], broadcast_dimensions: Sequence[int]) -> Array:
    """Repeats the operand to fill `shape`, in which its axes become `broadcast_dimensions`."""
    x, axes = as_array(operand), integers(broadcast_dimensions)
    if len(axes) == x.ndim:
        x = basics.transpose(x, basics.inverse(axes))
    return basics.broadcast_in_dim(x, integers(shape), tuple(sorted(axes)))


def broadcast(operand: ArrayLike, sizes: Sequence[int]) -> Array:
    """Repeats the operand along new leading axes."""
    x = as_array(operand)
    return basics.broadcast_to(x, (*integers(sizes), *x.shape))


def broadcast_to_rank(x: ArrayLike, rank: int) -> Array:
    """Adds leading axes of size one."""
    return broadcast(x, (1,) * (rank - type_of(x).ndim))


def tile(operand: ArrayLike, reps: Sequence[int]) -> Array:
    """Repeats the whole operand `reps[i]` times along each axis `i`."""
    x = as_array(operand)
    pairs = list(zip(integers(reps), x.shape, strict=True))
    repeated = basics.broadcast_in_dim(x, tuple(itertools.chain(*pairs)), tuple(range(1, 2 * x.ndim, 2)))
    return reshape(repeated, [count * size for count, size in pairs])
