"""Convolution, which compiles to sliding windows and one matrix product."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import ArrayType, Axes, Shape
from ofx.core.sharding.factors import Factors
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.core.tracing.basics import batch_size, move_batch
from ofx.core.tracing.primitive import Batched
from ofx.lax.operands import integers, replaced
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement
from ofx.lax.primitives.movement import dilated, reshape
from ofx.lax.primitives.products import Bilinear, PrecisionLike, dot_general_p, is_exact, multiply
from ofx.lax.primitives.windows import Margins, margins_for, sliding_windows, window_count, windows_p

# From this many multiplications on, several dense convolutions beat one that is mostly zeros.
_WORTH_PHASES = 2**23
# Up to this many pairs of an input and an output, a group is summed as a depthwise one is.
_NARROW_GROUP = 16


class Sliding(NamedTuple):
    """How a kernel moves over the spatial axes. `spacings` spread the input's elements, `dilations` the kernel's."""

    strides: Shape
    margins: Margins
    spacings: Shape
    dilations: Shape

    @property
    def padding(self) -> movement.Padding:
        spatial = [(low, high, spacing - 1) for (low, high), spacing in zip(self.margins, self.spacings)]
        return ((0, 0, 0), *spatial, (0, 0, 0))

    def positions(self, lengths: Shape, window: Shape) -> Shape:
        padded = [dilated(n, spacing) + sum(margin) for n, spacing, margin in zip(lengths, self.spacings, self.margins)]
        return tuple(map(window_count, padded, window, self.strides, self.dilations))

    def transposed(self, lengths: Shape, window: Shape) -> "Sliding":
        """That of the mirrored kernel which takes the positions back to an input of these `lengths`."""
        margins = []
        for i, count in enumerate(self.positions(lengths, window)):
            reach = dilated(window[i], self.dilations[i]) - 1
            low = reach - self.margins[i][0]
            missing = dilated(lengths[i], self.spacings[i]) - dilated(count, self.strides[i])
            margins.append((low, missing + reach - low))
        return Sliding(self.spacings, tuple(margins), self.strides, self.dilations)

    def patches(self, x: Array, window: Shape) -> Array:
        """What the kernel sees at each position: `[batch, *positions, *window, channels]`."""
        padded = movement.pad(x, basics.zero_like(x), self.padding)
        return sliding_windows(padded, 1, window, self.strides, self.dilations)


class Convolution(Bilinear):
    """Correlates `[batch, *space, groups * in]` with a kernel `[*window, in, groups * out]`, channels last."""

    def infer(
        self, x: ArrayType, kernel: ArrayType, *, sliding: Sliding, groups: int, dtype: DType, exact: bool
    ) -> Any:
        if x.ndim != kernel.ndim or any(len(values) != x.ndim - 2 for values in sliding):
            raise ShapeError(f"A convolution of {x} with {kernel} needs {x.ndim - 2} spatial axes, but got {sliding}.")
        if x.shape[-1] != kernel.shape[-2] * groups or kernel.shape[-1] % groups:
            raise ShapeError(
                f"A convolution in {groups} group(s) cannot take {x.shape[-1]} channels through a kernel "
                f"with {kernel.shape[-2]} input and {kernel.shape[-1]} output channels."
            )
        shape = x.shape[0], *sliding.positions(x.shape[1:-1], kernel.shape[:-2]), kernel.shape[-1]
        return self.result_type(shape, x, kernel, dtype)

    def evaluate(
        self, x: np.ndarray, kernel: np.ndarray, *, sliding: Sliding, groups: int, dtype: DType, **_: Any
    ) -> Any:
        wide, (*window, inputs, outputs) = dtypes.accumulator(dtype), kernel.shape
        shape = len(x), *sliding.positions(x.shape[1:-1], tuple(window))
        if 0 in (*shape, kernel.size):
            return np.zeros((*shape, outputs), dtype)
        patches = movement.pad_p.evaluate(x.astype(wide), np.zeros((), wide), config=sliding.padding)
        for i, size in reversed(list(enumerate(window))):
            steps = {"stride": sliding.strides[i], "dilation": sliding.dilations[i]}
            patches = np.moveaxis(windows_p.evaluate(patches, axis=1 + i, size=size, **steps), 2 + i, len(shape))
        rows = patches.reshape(math.prod(shape), -1, groups, inputs)
        columns = kernel.astype(wide).reshape(-1, inputs, groups, outputs // groups)
        return np.einsum("pwgi,wigo->pgo", rows, columns, optimize=True).reshape(*shape, outputs).astype(dtype)

    def scratch_size(self, x: ArrayType, kernel: ArrayType, *, sliding: Sliding, **_: Any) -> int:
        window = kernel.shape[:-2]
        return math.prod((x.shape[0], *sliding.positions(x.shape[1:-1], window), *window, x.shape[-1]))

    def expand(self, x: Array, kernel: Array, *, sliding: Sliding, groups: int, **product: Any) -> Array:
        *window, _, outputs = kernel.shape
        shape = x.shape[0], *sliding.positions(x.shape[1:-1], tuple(window))
        if 0 in (*shape, kernel.size):
            return basics.zeros(ArrayType((*shape, outputs), product["dtype"]))
        spread_out = [axis for axis, steps in enumerate(zip(sliding.strides, sliding.dilations)) if steps == (1, 1)]
        spread_out = [axis for axis in spread_out if sliding.spacings[axis] > 1]
        if spread_out and x.size and math.prod(shape) * kernel.size >= _WORTH_PHASES:
            return self._by_phases(x, kernel, spread_out[0], sliding, groups, product)
        rows, rank = _rows(x, tuple(window), sliding, groups), len(shape)
        columns = reshape(kernel, (rows.shape[-1], groups, outputs // groups))
        if groups == 1:
            columns = movement.squeeze(columns, (1,))
            result = dot_general_p.bind(rows, columns, contracting=((rank,), (0,)), batch=((), ()), **product)
        elif _is_narrow(kernel.shape, groups):
            spread = movement.expand_dims(rows, (rank + 1,)), basics.transpose(columns, (1, 2, 0))
            result = _sum_of_products(*spread, (rank + 2,), product["dtype"])
        else:
            result = dot_general_p.bind(
                rows, columns, contracting=((rank + 1,), (0,)), batch=((rank,), (1,)), **product
            )
            result = basics.move_axis(result, 0, rank)
        return reshape(result, (*shape, outputs))

    def _by_phases(self, x: Array, kernel: Array, axis: int, sliding: Sliding, groups: int, product: Any) -> Array:
        """Skips the zeros between spread elements: result `j * spacing + phase` meets only the taps of that phase.

        Phases with equally many taps are the channels of one dense convolution.
        """
        spacing, size, outputs = sliding.spacings[axis], kernel.shape[axis], kernel.shape[-1]
        most = -(-size // spacing)
        filled = movement.pad_in_dim(movement.rev(kernel, (axis,)), 0, axis, 0, most * spacing - size)
        by_tap = reshape(filled, (*replaced(kernel.shape[:-1], axis, most, spacing), groups, outputs // groups))
        by_tap = basics.move_axis(by_tap, axis + 1, by_tap.ndim - 2)
        parts: list[Array] = []
        for taps, first, stop in ((most, 0, size % spacing), (size // spacing, size % spacing, spacing)):
            if first < stop and not taps:
                parts.append(basics.zeros(parts[0].type.with_shape(replaced(parts[0].shape, axis + 2, stop - first))))
            elif first < stop:
                piece = movement.slice_in_dim(movement.slice_in_dim(by_tap, 0, taps, axis=axis), first, stop, axis=-2)
                piece = reshape(movement.rev(piece, (axis,)), (*piece.shape[:-3], outputs * (stop - first)))
                margins = replaced(sliding.margins, axis, (taps - 1, most - 1))
                dense = sliding._replace(margins=margins, spacings=replaced(sliding.spacings, axis, 1))
                y = self.bind(x, piece, sliding=dense, groups=groups, **product)
                y = reshape(y, (*y.shape[:-1], groups, stop - first, outputs // groups))
                parts.append(basics.move_axis(y, y.ndim - 2, axis + 2))
        y = movement.collapse(movement.collapse(movement.concatenate(parts, axis + 2), axis + 1, axis + 3), -2)
        low, length = sliding.margins[axis][0] - (size - 1), sliding.positions(x.shape[1:-1], kernel.shape[:-2])[axis]
        return movement.pad_in_dim(y, 0, axis + 1, low, length - low - y.shape[axis + 1])

    def cotangent_of(self, side: int, own: ArrayType, cotangent: Array, other: Array, **params: Any) -> Array:  # type: ignore[override]
        if 0 in (own.size, cotangent.size):
            return basics.zeros(own)
        return (self._kernel_cotangent if side else self._input_cotangent)(own.shape, cotangent, other, **params)

    def _input_cotangent(
        self, shape: Shape, cotangent: Array, kernel: Array, *, sliding: Sliding, groups: int, **product: Any
    ) -> Array:
        *window, inputs, outputs = kernel.shape
        rank = len(window)
        mirrored = reshape(movement.rev(kernel, range(rank)), (*window, inputs, groups, outputs // groups))
        swapped = reshape(mirrored, (*window, outputs // groups, shape[-1]), (*range(rank), rank + 2, rank + 1, rank))
        back = sliding.transposed(shape[1:-1], tuple(window))
        return self.bind(cotangent, swapped, sliding=back, groups=groups, **product)

    def _kernel_cotangent(
        self, shape: Shape, cotangent: Array, x: Array, *, sliding: Sliding, groups: int, **product: Any
    ) -> Array:
        if math.prod(sliding.spacings) > math.prod(sliding.strides):
            # The windows of a spread input are mostly zeros, so those of the cotangent are taken instead.
            (*window, inputs, outputs), rank = shape, len(shape) - 2
            back, swapped = sliding.transposed(x.shape[1:-1], tuple(window)), (*window, outputs // groups, x.shape[-1])
            result = self._kernel_cotangent(swapped, x, cotangent, sliding=back, groups=groups, **product)
            result = reshape(result, (*window, outputs // groups, groups, inputs))
            return movement.rev(reshape(result, shape, (*range(rank), rank + 2, rank + 1, rank)), range(rank))
        rows, rank = _rows(x, shape[:-2], sliding, groups), x.ndim - 1
        summed = (tuple(range(rank)),) * 2
        if groups == 1:
            return reshape(dot_general_p.bind(rows, cotangent, contracting=summed, batch=((), ()), **product), shape)
        grouped = reshape(cotangent, (*cotangent.shape[:-1], groups, shape[-1] // groups))
        if _is_narrow(shape, groups):
            spread = movement.expand_dims(rows.mT, (rank + 2,)), movement.expand_dims(grouped, (rank,))
            return reshape(_sum_of_products(*spread, summed[0], product["dtype"]), shape)
        result = dot_general_p.bind(rows, grouped, contracting=summed, batch=((rank,), (rank,)), **product)
        return reshape(result, shape, (1, 0, 2))

    def line_up(self, x: ArrayType, kernel: ArrayType, **_: Any) -> Factors:
        examples = (0, *[None] * (x.ndim - 1))
        return Factors([examples, (None,) * kernel.ndim], examples)

    def batch(self, x: Batched, kernel: Batched, *, groups: int, **params: Any) -> Batched:
        size, last = batch_size([x, kernel]), len(x.shape) - 1
        if kernel.axis is None:
            result = self.bind(movement.collapse(move_batch(x, size), 0, 2), kernel.value, groups=groups, **params)
            return Batched(reshape(result, (size, x.shape[0], *result.shape[1:])), 0)
        if x.axis is None:
            kernels = movement.collapse(move_batch(kernel, size, last + 1), last)
            result = self.bind(x.value, kernels, groups=groups, **params)
            return Batched(reshape(result, (*result.shape[:-1], kernel.shape[-1], size)), last + 1)
        if not size:
            example = self.infer(*[z.value.type.with_shape(z.shape) for z in (x, kernel)], groups=groups, **params)
            return Batched(basics.zeros(example.with_shape((0, *example.shape))), 0)
        merged = [movement.collapse(move_batch(operand, size, last), last) for operand in (x, kernel)]
        result = self.bind(*merged, groups=groups * size, **params)
        return Batched(reshape(result, (*result.shape[:-1], size, kernel.shape[-1])), last)


def _is_narrow(kernel: Shape, groups: int) -> bool:
    """Whether a group has too few channels to be worth a matrix product."""
    return kernel[-2] == 1 or kernel[-2] * kernel[-1] <= _NARROW_GROUP * groups


def _rows(x: Array, window: Shape, sliding: Sliding, groups: int) -> Array:
    """The patches as `[batch, *positions, elements]`, with an axis of groups before the last if there are several.

    The positions keep their axes, so that any of them may be split across devices.
    """
    patches = sliding.patches(x, window)
    lead, area, inputs = patches.shape[: 1 + len(window)], math.prod(window), x.shape[-1] // groups
    if groups == 1:
        return reshape(patches, (*lead, area * inputs))
    return movement.collapse(reshape(patches, (*lead, area, groups, inputs)).swapaxes(-3, -2), -2)


def _sum_of_products(x: Array, y: Array, axes: Axes, dtype: DType) -> Array:
    """The product for one channel to a group, whose matrices would be too thin for a library."""
    terms = lax.mul(*[basics.convert(operand, dtypes.accumulator(dtype)) for operand in (x, y)])
    return basics.convert(basics.reduce_sum(terms, axes), dtype)


conv_general_dilated_p = Convolution("conv_general_dilated")


class ConvDimensionNumbers(NamedTuple):
    """Where the axes are: (batch, channel, *space) in the input and the result, (out, in, *space) in the kernel."""

    lhs_spec: Sequence[int]
    rhs_spec: Sequence[int]
    out_spec: Sequence[int]


ConvGeneralDilatedDimensionNumbers = ConvDimensionNumbers | tuple[str, str, str] | None


def conv_dimension_numbers(
    lhs_shape: Sequence[int], rhs_shape: Sequence[int], dimension_numbers: ConvGeneralDilatedDimensionNumbers
) -> ConvDimensionNumbers:
    """The axes that layouts such as ("NHWC", "HWIO", "NHWC") name. None means channels first."""
    ndim = len(lhs_shape)
    if len(rhs_shape) != ndim:
        raise ShapeError(f"A convolution needs operands of one rank, but got shapes {lhs_shape} and {rhs_shape}.")
    if dimension_numbers is None:
        return ConvDimensionNumbers(*[tuple(range(ndim))] * 3)
    if isinstance(dimension_numbers, ConvDimensionNumbers):
        return dimension_numbers
    space = "".join(letter for letter in dimension_numbers[1] if letter not in "OI")
    layouts = list(zip(dimension_numbers, ("NC" + space, "OI" + space, "NC" + space), strict=True))
    if any(len(set(layout)) != ndim or sorted(layout) != sorted(letters) for layout, letters in layouts):
        raise ShapeError(f"The layouts {dimension_numbers} do not each name the {ndim} axes of a convolution.")
    return ConvDimensionNumbers(*[tuple(map(layout.index, letters)) for layout, letters in layouts])


def _channels_last(spec: Sequence[int]) -> Axes:
    return (spec[0], *spec[2:], spec[1])


def _sliding(x: Array, window: Shape, strides: Any, padding: Any, spacings: Any, dilations: Any) -> Sliding:
    given = strides, spacings, dilations
    strides, spacings, dilations = ((1,) * len(window) if values is None else integers(values) for values in given)
    if any(len(values) != len(window) or min(values, default=1) < 1 for values in (strides, spacings, dilations)):
        raise ShapeError(f"A convolution needs {len(window)} positive strides and dilations, but got {given}.")
    if isinstance(padding, str) and max(spacings, default=1) > 1:
        raise ValueError("With lhs_dilation, give the padding as (low, high) pairs, or use conv_transpose.")
    return Sliding(strides, margins_for(padding, x.shape[1:-1], window, strides, dilations), spacings, dilations)


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """Slides the kernel `rhs`, unflipped, over `lhs` in any number of dimensions. Channels last is the quickest."""
    x, kernel = as_array(lhs), as_array(rhs)
    x_spec, kernel_spec, out_spec = conv_dimension_numbers(x.shape, kernel.shape, dimension_numbers)
    x = movement.transpose(x, _channels_last(x_spec))
    kernel = movement.transpose(kernel, (*kernel_spec[2:], kernel_spec[1], kernel_spec[0]))
    if batch_group_count > 1:
        if feature_group_count > 1 or len(x) % batch_group_count:
            raise ShapeError(f"Cannot cut a batch of {len(x)} into {batch_group_count} groups of whole channels.")
        grouped = reshape(x, (batch_group_count, len(x) // batch_group_count, *x.shape[1:]))
        x = movement.collapse(basics.move_axis(grouped, 0, x.ndim - 1), -2)
    sliding = _sliding(x, kernel.shape[:-2], window_strides, padding, lhs_dilation, rhs_dilation)
    params = {"sliding": sliding, "groups": feature_group_count * batch_group_count, "exact": is_exact(precision)}
    result = multiply(conv_general_dilated_p, x, kernel, preferred_element_type, **params)
    return basics.transpose(result, basics.inverse(_channels_last(out_spec)))


def conv(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """`conv_general_dilated` with channels first and no dilation."""
    return conv_with_general_padding(lhs, rhs, window_strides, padding, None, None, precision, preferred_element_type)


def conv_with_general_padding(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None,
    rhs_dilation: Sequence[int] | None,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """`conv_general_dilated` with channels first."""
    return conv_general_dilated(
        lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation, None, 1, 1, precision, preferred_element_type
    )


def transposed_margins(reach: int, stride: int, padding: Any) -> tuple[int, int]:
    """The padding that undoes a convolution's, for a kernel that spans `reach`."""
    if padding == "VALID":
        return reach - 1, max(reach, stride) - 1
    if padding == "SAME":
        total = reach + stride - 2
        low = reach - 1 if stride >= reach else (total + 1) // 2
        return low, total - low
    if isinstance(padding, str):
        raise ValueError(f'conv_transpose pads "SAME", "VALID" or by (low, high) pairs, not {padding!r}.')
    return reach - 1 - padding[0], reach - 1 - padding[1]


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
    use_consistent_padding: bool = False,
) -> Array:
    """A convolution that enlarges by `strides`, channels last by default.

    With `transpose_kernel` it is the gradient of the forward convolution. With `use_consistent_padding`,
    explicit padding is that of the forward convolution.
    """
    x, kernel = as_array(lhs), as_array(rhs)
    rank = x.ndim - 2
    space = tuple(range(1, rank + 1))
    default = ConvDimensionNumbers((0, rank + 1, *space), (rank + 1, rank, *range(rank)), (0, rank + 1, *space))
    numbers = conv_dimension_numbers(x.shape, kernel.shape, dimension_numbers or default)
    outputs, inputs, *window = numbers.rhs_spec
    if isinstance(padding, str) or use_consistent_padding:
        reaches = [dilated(kernel.shape[axis], step) for axis, step in zip(window, rhs_dilation or (1,) * rank)]
        forward = [padding] * rank if isinstance(padding, str) else padding
        padding = list(map(transposed_margins, reaches, strides, forward))
    if transpose_kernel:
        kernel, numbers = movement.rev(kernel, window), numbers._replace(rhs_spec=(inputs, outputs, *window))
    return conv_general_dilated(
        x, kernel, (1,) * rank, padding, strides, rhs_dilation, numbers, 1, 1, precision, preferred_element_type
    )


def conv_general_dilated_patches(
    lhs: ArrayLike,
    filter_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """What a convolution's kernel sees at each position, as channels: each input channel's window in turn."""
    x, window = as_array(lhs), integers(filter_shape)
    x_spec, _, out_spec = conv_dimension_numbers(x.shape, (1, 1, *window), dimension_numbers)
    x = movement.transpose(x, _channels_last(x_spec))
    patches = _sliding(x, window, window_strides, padding, lhs_dilation, rhs_dilation).patches(x, window)
    result = movement.collapse(basics.move_axis(patches, patches.ndim - 1, x.ndim - 1), x.ndim - 1)
    if preferred_element_type is not None:
        result = lax.convert_element_type(result, preferred_element_type)
    return basics.transpose(result, basics.inverse(_channels_last(out_spec)))
