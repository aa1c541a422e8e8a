"""Products whose operands come in groups: of rows with their own matrix, or of elements with their own scale."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.lax.operands import other_axes
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives.cumulative import cumsum
from ofx.lax.primitives.movement import broadcasted_iota
from ofx.lax.primitives.products import DotDimensionNumbers, PrecisionLike, dot_general, multiply_at
from ofx.lax.primitives.ragged import ragged_dot_p


class RaggedDotDimensionNumbers(NamedTuple):
    """`dot_general`'s axes, the one axis of `lhs` that is cut into groups, and any axis of `rhs` that numbers them."""

    dot_dimension_numbers: DotDimensionNumbers
    lhs_ragged_dimensions: Sequence[int]
    rhs_group_dimensions: Sequence[int]


def _refuse_offset(group_offset: Any) -> None:
    if group_offset is not None:
        raise NotImplementedError("Ragged products take no group_offset. Slice rhs and group_sizes instead.")


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
    group_offset: None = None,
) -> Array:
    """The first `group_sizes[0]` rows of `lhs` times `rhs[0]`, the next times `rhs[1]`, and so on. The rest are zero.

    It does at most twice the work of one dense product, however many groups there are.
    """
    _refuse_offset(group_offset)
    x, matrices, sizes = as_array(lhs), as_array(rhs), as_array(group_sizes).astype(dtypes.int32)
    if (x.ndim, matrices.ndim) != (2, 3) or sizes.shape != matrices.shape[:1] or not sizes.size:
        raise ShapeError(f"ragged_dot takes [m,k], [g,k,n] and [g], not {x.type}, {matrices.type} and {sizes.type}.")
    if x.shape[1] != matrices.shape[1]:
        raise ShapeError(f"ragged_dot cannot contract {x.type} with {matrices.type}.")
    return multiply_at(precision, ragged_dot_p, x, matrices, preferred_element_type, sizes)


def ragged_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: RaggedDotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
    group_offset: None = None,
) -> Array:
    """`dot_general` with one axis of `lhs` cut into groups, at the cost of a dense product for each group.

    Groups of a free axis each meet their own slice of `rhs`. Those of a contracted axis each give their own result.
    """
    _refuse_offset(group_offset)
    x, y, sizes = as_array(lhs), as_array(rhs), as_array(group_sizes).astype(dtypes.int32)
    (contracting, batch), ragged_axes, group_axes = ragged_dot_dimension_numbers
    if len(ragged_axes) != 1:
        raise ShapeError(f"ragged_dot_general cuts one axis of lhs into groups, not the axes {ragged_axes}.")
    (ragged,) = ragged_axes
    (left, right), left_batch = map(tuple, contracting), tuple(batch[0])
    free = other_axes(x.ndim, left + left_batch)
    if len(group_axes) != (ragged in free):
        raise ShapeError(
            "rhs has one group axis if the ragged axis of lhs is neither batched nor contracted, else none."
        )
    if ragged in left_batch:
        return dot_general(x, y, (contracting, batch), precision, preferred_element_type)
    order = left_batch + (free if ragged in free else left)
    outer, shape = order[: order.index(ragged)] if sizes.ndim > 1 else (), (*x.shape, sizes.shape[-1])
    ends = cumsum(sizes, sizes.ndim - 1)
    start, end = (basics.broadcast_in_dim(z, shape, (*outer, x.ndim)) for z in (ends - sizes, ends))
    place = broadcasted_iota(dtypes.int32, shape, ragged)
    apart = lax.select((start <= place) & (place < end), x[..., None], 0)
    axes = ((*left, x.ndim), (*right, *group_axes)) if group_axes else (left, right)
    result = dot_general(apart, y, (axes, batch), precision, preferred_element_type)
    return result if group_axes else basics.move_axis(result, len(left_batch) + len(free), 0)


def _scaled(x: Array, scale: ArrayLike | None, contracted: Sequence[int]) -> tuple[Array, Array | None]:
    """`x` widened, and scaled unless each line of a product has one scale. Then that comes second, for each line."""
    wide = basics.convert(x, dtypes.accumulator(x.dtype) if dtypes.is_inexact(x.dtype) else dtypes.float32)
    if scale is None:
        return wide, None
    factors = basics.convert(as_array(scale), wide.dtype)
    if factors.ndim != x.ndim or any(n % count for n, count in zip(x.shape, factors.shape)):
        raise ShapeError(f"Scales of {factors.type} do not divide {x.type} into equal blocks.")
    is_later = x.dtype in dtypes.SMALL and all(factors.shape[axis] == 1 for axis in contracted)
    shape = [1 if is_later and axis in contracted else n for axis, n in enumerate(x.shape)]
    blocks = tuple(size for n, count in zip(shape, factors.shape) for size in (count, n // count))
    spread = basics.broadcast_in_dim(factors, blocks, tuple(range(0, len(blocks), 2))).reshape(shape)
    return (wide, spread) if is_later else (wide * spread, None)


def scaled_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    lhs_scale: ArrayLike | None = None,
    rhs_scale: ArrayLike | None = None,
    dimension_numbers: DotDimensionNumbers | None = None,
    preferred_element_type: Any = None,
) -> Array:
    """The product, by default in bfloat16, of operands in which each block is first widened and given its scale."""
    x, y = as_array(lhs), as_array(rhs)
    leading = tuple(range(x.ndim - 2))
    contracting, batch = dimension_numbers or (((x.ndim - 1,), (y.ndim - 2,)), (leading, leading))
    (x, row_scales), (y, column_scales) = map(_scaled, (x, y), (lhs_scale, rhs_scale), contracting)
    product = dot_general(x, y, (contracting, batch))
    for side, scales in enumerate((row_scales, column_scales)):
        if scales is not None:
            free = other_axes(scales.ndim, (*batch[side], *contracting[side]))
            lines = basics.transpose(scales, (*batch[side], *free, *contracting[side]))
            first = product.ndim - len(free) if side else len(batch[0])
            places = (*range(len(batch[0])), *range(first, first + len(free)))
            product *= basics.broadcast_in_dim(lines.reshape(lines.shape[: len(places)]), product.shape, places)
    return product.astype(preferred_element_type or dtypes.bfloat16)
