"""Reading and updating a block of an array of four bits in its packed memory, so that the rest is not touched."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ofx import lax
from ofx.compiler.passes.codes import packed, unpacked
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation
from ofx.core.ir.types import ArrayType, Shape
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import convert
from ofx.lax.operands import index_dtype
from ofx.lax.primitives.indexing import clamped, dynamic_slice_p, dynamic_update_slice_p, scatter_p


class _Cover(NamedTuple):
    """The bytes that hold a block: their `starts` and `sizes`, and the `shape` and `corner` of the block among them."""

    starts: Sequence[Array]
    sizes: Shape
    shape: Shape
    corner: Sequence[Array]

    def codes(self, memory: Array, type: ArrayType) -> Array:
        whole = type.with_shape((*self.sizes[:-1], 2 * self.sizes[-1]))
        return unpacked(dynamic_slice_p.bind(memory, *self.starts, sizes=self.sizes), whole)


def _cover(type: ArrayType, starts: Sequence[Array], sizes: Shape) -> _Cover | None:
    """Rows of an odd length share bytes, so there a block must be one run."""
    outer, lengths, dtype = starts[:-1], type.shape, index_dtype(type.size)
    zeros = [constant(0, dtypes.int32)] * len(outer)
    if 0 in sizes:
        return None
    if lengths[-1] == sizes[-1] and lengths[-1] % 2 == 0:
        return _Cover(starts, (*sizes[:-1], sizes[-1] // 2), sizes, [*zeros, constant(0, dtypes.int32)])
    places = [convert(clamped(start, length - size + 1), dtype) for start, length, size in zip(starts, lengths, sizes)]
    last = places[-1]
    if lengths[-1] % 2:
        first = next((axis for axis, size in enumerate(sizes) if size > 1), len(sizes))
        if sizes[first + 1 :] != lengths[first + 1 :]:
            return None
        for axis, place in enumerate(places[:-1]):
            last = lax.add(last, lax.mul(place, math.prod(lengths[axis + 1 :])))
        outer, zeros, lengths, sizes = [], [], (type.size + type.size % 2,), (math.prod(sizes),)
    count = min(sizes[-1] // 2 + 1, lengths[-1] // 2)
    byte = lax.min(lax.shift_right_logical(last, 1), lengths[-1] // 2 - count)
    return _Cover([*outer, byte], (*sizes[:-1], count), sizes, [*zeros, lax.sub(last, lax.add(byte, byte))])


def read_block(equation: Equation, memory: Array, starts: Sequence[Array]) -> Array | None:
    """The codes that a `dynamic_slice` takes from `memory`, if its bytes are a block too."""
    type, sizes = equation.inputs[0].type, equation.params["sizes"]
    if not (cover := _cover(type, starts, sizes)):
        return None
    codes = cover.codes(memory, type)
    block = codes if codes.shape == cover.shape else dynamic_slice_p.bind(codes, *cover.corner, sizes=cover.shape)
    return lax.reshape(block, sizes)


def with_update(equation: Equation, memory: Array, codes: Array, indices: Sequence[Array]) -> Array | None:
    """`memory` after a `dynamic_update_slice` or a scatter has set `codes`, if that can be done on its bytes."""
    type = equation.inputs[0].type
    if equation.primitive is scatter_p:
        has_whole_rows = type.ndim - 1 not in equation.params["axes"] and type.shape[-1] % 2 == 0
        rows = packed(codes, equation.inputs[1].type) if has_whole_rows else None
        return None if rows is None else scatter_p.bind(memory, rows, *indices, **equation.params)
    if not (cover := _cover(type, indices, codes.shape)):
        return None
    codes = lax.reshape(codes, cover.shape)
    if 2 * math.prod(cover.sizes) > codes.size:
        codes = dynamic_update_slice_p.bind(cover.codes(memory, type), codes, *cover.corner)
    return dynamic_update_slice_p.bind(memory, packed(codes, type.with_shape(codes.shape)), *cover.starts)
