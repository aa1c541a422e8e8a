"""Rules for matrix products and convolutions."""

import math
from typing import Any

import numpy as np

from ofx import Array, lax
from ofx import numpy as jnp
from ofx.lax.primitives.convolution import Sliding
from ofx.onnx.exporting.writer import as_dtype, moved, rule, wide

Pairs = tuple[tuple[int, ...], tuple[int, ...]]


@rule("dot_general")
def dot_general(x: Array, y: Array, *, contracting: Pairs, batch: Pairs, dtype: np.dtype, **_: Any) -> Array:
    rows, columns = (
        tuple(axis for axis in range(each.ndim) if axis not in (*batch[side], *contracting[side]))
        for side, each in enumerate((x, y))
    )
    shape = [x.shape[axis] for axis in batch[0] + rows] + [y.shape[axis] for axis in columns]
    if not x.size:
        return jnp.zeros(shape, dtype)

    def as_matrices(z: Array, shared: tuple[int, ...], *groups: tuple[int, ...]) -> Array:
        sizes = [z.shape[axis] for axis in shared] + [math.prod(z.shape[axis] for axis in group) for group in groups]
        return wide(as_dtype(z, dtype)).transpose(sum(groups, shared)).reshape(sizes)

    x, y = as_matrices(x, batch[0], rows, contracting[0]), as_matrices(y, batch[1], contracting[1], columns)
    return moved("MatMul", x, y, shape=(*x.shape[:-1], y.shape[-1])).reshape(shape)


@rule("conv_general_dilated")
def convolve(x: Array, kernel: Array, *, sliding: Sliding, groups: int, dtype: np.dtype, **_: Any) -> Any:
    if not jnp.issubdtype(dtype, jnp.floating) or dtype == np.float64 or x.ndim < 3 or not (x.size and kernel.size):
        return NotImplemented  # It expands into a matrix product.
    shape = len(x), kernel.shape[-1], *sliding.positions(x.shape[1:-1], kernel.shape[:-2])
    x, kernel = (wide(as_dtype(each, dtype)) for each in (x, kernel))
    margins = np.array(sliding.margins)
    if max(sliding.spacings) > 1 or margins.min() < 0:
        x, margins = lax.pad(x, jnp.zeros((), x.dtype), sliding.padding), 0 * margins
    x, kernel = jnp.moveaxis(x, -1, 1), jnp.moveaxis(kernel, (-1, -2), (0, 1))
    steps = {"strides": sliding.strides, "dilations": sliding.dilations, "pads": margins.T.ravel().tolist()}
    return jnp.moveaxis(moved("Conv", x, kernel, shape=shape, group=groups, **steps), 1, -1)
