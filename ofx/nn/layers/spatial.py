"""Convolution and pooling, on arrays of shape `[batch, channels, *space]`. The batch axis may be left out."""

import math
from collections.abc import Sequence
from typing import Any

from ofx import lax, random
from ofx import numpy as jnp
from ofx.core.tracing.array import Array
from ofx.errors import ShapeError
from ofx.nn.layers.basic import uniform_weights
from ofx.nn.module import Module
from ofx.nn.precision import wide

Sizes = int | Sequence[int]


class _Spatial(Module):
    _rank: int

    def _each(self, sizes: Any) -> tuple[Any, ...]:
        each = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,) * self._rank
        if len(each) != self._rank:
            raise ValueError(f"{type(self).__name__} takes a number or {self._rank} of them, not {sizes}.")
        return each

    def forward(self, x: Array) -> Array:
        x = jnp.asarray(x)
        if x.ndim - self._rank not in (1, 2):
            raise ShapeError(f"{type(self).__name__} takes [batch, channels] and {self._rank} more axes, not {x.type}.")
        return self._apply(x) if x.ndim == self._rank + 2 else self._apply(x[None])[0]

    def _apply(self, x: Array) -> Array:
        raise NotImplementedError


class _Convolution(_Spatial):
    dilation: tuple[int, ...]

    def _set_up(self, channels: tuple[int, int], kernel_size: Sizes, groups: int, biases: int, key: Array) -> None:
        """`channels` are in the order of the weight's axes, and `biases` is how many there are."""
        if channels[0] % groups or channels[1] % groups:
            raise ValueError(f"{type(self).__name__} cannot divide the channels {channels} into {groups} groups.")
        shape = (channels[0], channels[1] // groups, *self._each(kernel_size))
        first, second = random.split(key)
        self.weight = uniform_weights(first, shape, math.prod(shape[1:]))
        self.bias = uniform_weights(second, (biases,), math.prod(shape[1:])) if biases else None
        self.groups = groups

    def _convolve(self, x: Array, kernel: Array, strides: Any, padding: Any, spread: Any) -> Array:
        if x.shape[1] != (channels := kernel.shape[1] * self.groups):
            raise ShapeError(f"{type(self).__name__} takes {channels} channels along axis 1, but got {x.type}.")
        dtype = jnp.result_type(x, kernel)
        y = lax.conv_general_dilated(
            x.astype(dtype), kernel.astype(dtype), strides, padding, spread, self.dilation, None, self.groups
        )
        return y if self.bias is None else y + self.bias.reshape(-1, *[1] * self._rank)


class _Conv(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        key: Array,
    ) -> None:
        self._set_up((out_channels, in_channels), kernel_size, groups, out_channels if bias else 0, key)
        self.stride, self.dilation = self._each(stride), self._each(dilation)
        self.padding = padding.upper() if isinstance(padding, str) else tuple((p, p) for p in self._each(padding))

    def _apply(self, x: Array) -> Array:
        return self._convolve(x, self.weight, self.stride, self.padding, None)


class _ConvTranspose(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        key: Array,
    ) -> None:
        self._set_up((in_channels, out_channels), kernel_size, groups, out_channels if bias else 0, key)
        self.stride, self.padding = self._each(stride), self._each(padding)
        self.output_padding, self.dilation = self._each(output_padding), self._each(dilation)

    def _apply(self, x: Array) -> Array:
        inputs, outputs, *window = self.weight.shape
        grouped = self.weight.reshape(self.groups, inputs // self.groups, outputs, *window).swapaxes(1, 2)
        kernel = jnp.flip(grouped.reshape(-1, inputs // self.groups, *window), tuple(range(2, self._rank + 2)))
        margins = [step * (size - 1) - cut for step, size, cut in zip(self.dilation, window, self.padding)]
        padding = [(margin, margin + more) for margin, more in zip(margins, self.output_padding)]
        return self._convolve(x, kernel, (1,) * self._rank, padding, self.stride)


class _Pool(_Spatial):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        self.kernel_size, self.padding = self._each(kernel_size), self._each(padding)
        self.stride = self._each(kernel_size if stride is None else stride)
        if any(2 * margin > size for margin, size in zip(self.padding, self.kernel_size)):
            raise ValueError(f"{type(self).__name__} can pad by at most half of {kernel_size}, not by {padding}.")

    def _reduce(self, x: Array, start: Any, operation: Any) -> Array:
        padding = [(0, 0), (0, 0), *((p, p) for p in self.padding)]
        return lax.reduce_window(x, start, operation, (1, 1, *self.kernel_size), (1, 1, *self.stride), padding)


class _MaxPool(_Pool):
    def _apply(self, x: Array) -> Array:
        return self._reduce(x, jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -math.inf, lax.max)


class _AvgPool(_Pool):
    def _apply(self, x: Array) -> Array:
        mean = self._reduce(wide(x), 0, lax.add) / math.prod(self.kernel_size)
        return mean.astype(jnp.result_type(x, 1.0))


class _AdaptiveAvgPool(_Spatial):
    def __init__(self, output_size: Sizes) -> None:
        self.output_size = self._each(output_size)

    def _apply(self, x: Array) -> Array:
        for axis, count in enumerate(self.output_size, 2):
            size = x.shape[axis]
            if size % count == 0:
                x = x.reshape(*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]).mean(axis + 1)
            else:
                spans = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
                x = jnp.stack([lax.slice_in_dim(x, *span, axis=axis).mean(axis) for span in spans], axis)
        return x


class Conv1d(_Conv):
    """A convolution over one axis. `padding` may be "same" or "valid".

    It takes `[batch, channels, length]`, and the arguments of `Conv2d`.

    >>> ofx.nn.Conv1d(2, 5, 3, padding=1, key=ofx.random.key(0))(jnp.ones((1, 2, 4))).shape
    (1, 5, 4)
    """

    _rank = 1


class Conv2d(_Conv):
    """A convolution over two axes. `padding` may be "same" or "valid".

    It takes `[batch, channels, height, width]`. A window of `kernel_size` elements, `dilation` apart, moves by `stride`
    over the input with `padding` zeros on each side. Each is one number, or one for each axis. The channels are
    divided into `groups` that do not mix.

    >>> ofx.nn.Conv2d(2, 5, 3, padding=1, key=ofx.random.key(0))(jnp.ones((1, 2, 4, 4))).shape
    (1, 5, 4, 4)
    """

    _rank = 2


class Conv3d(_Conv):
    """A convolution over three axes. `padding` may be "same" or "valid".

    It takes `[batch, channels, depth, height, width]`, and the arguments of `Conv2d`.

    >>> ofx.nn.Conv3d(2, 5, 3, padding=1, key=ofx.random.key(0))(jnp.ones((1, 2, 4, 4, 4))).shape
    (1, 5, 4, 4, 4)
    """

    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    """The transpose of a convolution over one axis.

    It takes `[batch, channels, length]`, and the arguments of `ConvTranspose2d`.

    >>> ofx.nn.ConvTranspose1d(2, 5, 2, stride=2, key=ofx.random.key(0))(jnp.ones((1, 2, 4))).shape
    (1, 5, 8)
    """

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """The transpose of a convolution over two axes.

    It takes `[batch, channels, height, width]`. The arguments are those of the `Conv2d` whose change of size it undoes,
    and `output_padding` adds to the far end of each axis.

    >>> ofx.nn.ConvTranspose2d(2, 5, 2, stride=2, key=ofx.random.key(0))(jnp.ones((1, 2, 4, 4))).shape
    (1, 5, 8, 8)
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """The transpose of a convolution over three axes.

    It takes `[batch, channels, depth, height, width]`, and the arguments of `ConvTranspose2d`.

    >>> ofx.nn.ConvTranspose3d(2, 5, 2, stride=2, key=ofx.random.key(0))(jnp.ones((1, 2, 4, 4, 4))).shape
    (1, 5, 8, 8, 8)
    """

    _rank = 3


class MaxPool1d(_MaxPool):
    """The maximum of each window over one axis.

    It takes `[batch, channels, length]`, and the arguments of `MaxPool2d`.

    >>> ofx.nn.MaxPool1d(2)(jnp.ones((1, 2, 4))).shape
    (1, 2, 2)
    """

    _rank = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window over two axes.

    It takes `[batch, channels, height, width]`. A window of `kernel_size` moves by `stride`, by default its own size,
    over the input with `padding` on each side. Each is one number, or one for each axis.

    >>> ofx.nn.MaxPool2d(2)(jnp.ones((1, 2, 4, 4))).shape
    (1, 2, 2, 2)
    """

    _rank = 2


class MaxPool3d(_MaxPool):
    """The maximum of each window over three axes.

    It takes `[batch, channels, depth, height, width]`, and the arguments of `MaxPool2d`.

    >>> ofx.nn.MaxPool3d(2)(jnp.ones((1, 2, 4, 4, 4))).shape
    (1, 2, 2, 2, 2)
    """

    _rank = 3


class AvgPool1d(_AvgPool):
    """The mean of each window over one axis. Padding counts as zeros.

    It takes `[batch, channels, length]`, and the arguments of `AvgPool2d`.

    >>> ofx.nn.AvgPool1d(2)(jnp.ones((1, 2, 4))).shape
    (1, 2, 2)
    """

    _rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window over two axes. Padding counts as zeros.

    It takes `[batch, channels, height, width]`. A window of `kernel_size` moves by `stride`, by default its own size,
    over the input with `padding` on each side. Each is one number, or one for each axis.

    >>> ofx.nn.AvgPool2d(2)(jnp.ones((1, 2, 4, 4))).shape
    (1, 2, 2, 2)
    """

    _rank = 2


class AvgPool3d(_AvgPool):
    """The mean of each window over three axes. Padding counts as zeros.

    It takes `[batch, channels, depth, height, width]`, and the arguments of `AvgPool2d`.

    >>> ofx.nn.AvgPool3d(2)(jnp.ones((1, 2, 4, 4, 4))).shape
    (1, 2, 2, 2, 2)
    """

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Means over one axis, with the windows chosen to give `output_size`.

    It takes `[batch, channels, length]`, and the arguments of `AdaptiveAvgPool2d`.

    >>> ofx.nn.AdaptiveAvgPool1d(1)(jnp.ones((1, 2, 4))).shape
    (1, 2, 1)
    """

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Means over two axes, with the windows chosen to give `output_size`.

    It takes `[batch, channels, height, width]`. `output_size` is one number, or one for each axis.

    >>> ofx.nn.AdaptiveAvgPool2d(1)(jnp.ones((1, 2, 4, 4))).shape
    (1, 2, 1, 1)
    """

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Means over three axes, with the windows chosen to give `output_size`.

    It takes `[batch, channels, depth, height, width]`, and the arguments of `AdaptiveAvgPool2d`.

    >>> ofx.nn.AdaptiveAvgPool3d(1)(jnp.ones((1, 2, 4, 4, 4))).shape
    (1, 2, 1, 1, 1)
    """

    _rank = 3
