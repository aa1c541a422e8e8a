"""The movements that the compiler's rewrites share."""

from collections.abc import Sequence

from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import move_axis
from ofx.lax.control.checkpoint import barrier_p
from ofx.lax.primitives.movement import concatenate_p, reshape_p, slice_p

# Each element of a concatenation chooses among all of its operands, so more than these are joined in stages.
MOST_JOINED = 32
_GROUP = 16


def reshape(x: Array, shape: Sequence[int]) -> Array:
    return x if x.shape == tuple(shape) else reshape_p.bind(x, shape=tuple(shape))


def as_rows(x: Array, axis: int) -> Array:
    """A matrix whose rows run along `axis`."""
    return reshape(move_axis(x, axis, x.ndim - 1), (x.size // x.shape[axis], x.shape[axis]))


def from_rows(rows: Array, like: Array, axis: int) -> Array:
    """The inverse of `as_rows(like, axis)`."""
    shape = like.shape
    return move_axis(reshape(rows, (*shape[:axis], *shape[axis + 1 :], shape[axis])), like.ndim - 1, axis)


def unstack_last(x: Array) -> list[Array]:
    """`x[..., 0]`, `x[..., 1]` and so on."""
    *outer, count = x.shape
    origin, strides = (0,) * len(outer), (1,) * x.ndim
    parts = (slice_p.bind(x, starts=(*origin, i), limits=(*outer, i + 1), strides=strides) for i in range(count))
    return [reshape(part, outer) for part in parts]


def stack_last(parts: Sequence[Array]) -> Array:
    return concatenate_p.bind(*[reshape(part, (*part.shape, 1)) for part in parts], axis=parts[0].ndim)


def concatenate_in_groups(parts: Sequence[Array], *, axis: int) -> Array:
    groups = [concatenate_p.bind(*parts[start : start + _GROUP], axis=axis) for start in range(0, len(parts), _GROUP)]
    return concatenate_p.bind(*barrier_p.bind(*groups), axis=axis)
