"""The shapes that convolutions and window reductions give, without computing them."""

from collections.abc import Sequence
from typing import Any

from ofx.core.ir.types import Shape
from ofx.core.tracing.basics import inverse
from ofx.lax.primitives.convolution import conv_dimension_numbers, transposed_margins
from ofx.lax.primitives.movement import dilated
from ofx.lax.primitives.windows import padtype_to_pads, window_count

Sizes = Sequence[int]


def reduce_window_shape_tuple(
    operand_shape: Sizes,
    window_dimensions: Sizes,
    window_strides: Sizes,
    padding: Sequence[tuple[int, int]],
    base_dilation: Sizes | None = None,
    window_dilation: Sizes | None = None,
) -> Shape:
    """The shape of `reduce_window`'s result."""
    ones = (1,) * len(operand_shape)
    given = operand_shape, window_dimensions, window_strides, padding, base_dilation or ones, window_dilation or ones
    return tuple(
        window_count(low + dilated(length, spacing) + high, size, stride, dilation)
        for length, size, stride, (low, high), spacing, dilation in zip(*given, strict=True)
    )


def conv_shape_tuple(
    lhs_shape: Sizes, rhs_shape: Sizes, strides: Sizes, pads: Any, batch_group_count: int = 1
) -> Shape:
    """The shape of a convolution with channels first."""
    space = lhs_shape[2:], rhs_shape[2:], strides
    margins = padtype_to_pads(*space, pads) if isinstance(pads, str) else pads
    return lhs_shape[0] // batch_group_count, rhs_shape[0], *reduce_window_shape_tuple(*space, margins)


def conv_general_permutations(dimension_numbers: tuple[str, str, str]) -> tuple[Sizes, ...]:
    """The axes, with channels first, that layouts such as ("NHWC", "HWIO", "NHWC") name."""
    shape = (1,) * len(dimension_numbers[0])
    return tuple(conv_dimension_numbers(shape, shape, dimension_numbers))


def _channels_first(lhs_shape: Sizes, rhs_shape: Sizes, dimension_numbers: Any) -> tuple[Sizes, Sizes, Sizes]:
    """Both shapes with channels first, and the order that restores the result's layout."""
    left, right, out = conv_dimension_numbers(lhs_shape, rhs_shape, dimension_numbers)
    return [lhs_shape[axis] for axis in left], [rhs_shape[axis] for axis in right], inverse(tuple(out))


def conv_general_shape_tuple(
    lhs_shape: Sizes, rhs_shape: Sizes, window_strides: Sizes, padding: Any, dimension_numbers: Any
) -> Shape:
    """The shape of a convolution in any layout."""
    x, kernel, order = _channels_first(lhs_shape, rhs_shape, dimension_numbers)
    shape = conv_shape_tuple(x, kernel, window_strides, padding)
    return tuple(shape[axis] for axis in order)


def conv_transpose_shape_tuple(
    lhs_shape: Sizes, rhs_shape: Sizes, window_strides: Sizes, padding: Any, dimension_numbers: Any
) -> Shape:
    """The shape of `conv_transpose`'s result."""
    x, kernel, order = _channels_first(lhs_shape, rhs_shape, dimension_numbers)
    if isinstance(padding, str):
        padding = [transposed_margins(size, stride, padding) for size, stride in zip(kernel[2:], window_strides)]
    shape = x[0], kernel[0], *reduce_window_shape_tuple(x[2:], kernel[2:], [1] * len(padding), padding, window_strides)
    return tuple(shape[axis] for axis in order)
