"""Products of rows that come in consecutive groups. The third operand has the groups' sizes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import ArrayType
from ofx.core.sharding.factors import Factors, Labels, Shard
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.batching import batch_flat
from ofx.core.tracing.primitive import Batched
from ofx.lax.across.experts import Groups
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives.cumulative import cumsum
from ofx.lax.primitives.movement import iota
from ofx.lax.primitives.products import Bilinear, dot_general_p

_ROWS, _MATRICES, _RESULTS = ("row", "in"), ("group", "in", "out"), ("row", "out")
# As many rows as a block of a product takes, so that little is padding.
_TILE_ROWS = 128


def _mean_height(length: int, sizes: Array) -> int:
    return max(math.ceil(length / len(sizes)), 1)


class _Tiles:
    """Each group is padded to whole tiles of rows, and each tile meets one matrix."""

    def __init__(self, length: int, sizes: Array) -> None:
        self.height = height = min(_mean_height(length, sizes), _TILE_ROWS)
        # Only groups that have rows are padded, so a decoding step reads only the experts that it chose.
        self.count = max((length + min(len(sizes), length) * (height - 1)) // height, 1)
        tiles = (sizes + height - 1) // height
        ends, tile_ends, rows = cumsum(sizes), cumsum(tiles), iota(dtypes.int32, length)
        # How far padding moves each group's rows.
        shifts, group = (tile_ends - tiles) * height - (ends - sizes), (rows[:, None] >= ends).sum(1)
        self.places = lax.select(group < len(sizes), rows + shifts[group], self.count * height)
        self.groups = (iota(dtypes.int32, self.count)[:, None] >= tile_ends).sum(1)
        sources = iota(dtypes.int32, self.count * height).reshape(self.count, height) - shifts[self.groups][:, None]
        self.sources = lax.select(sources < ends[self.groups][:, None], sources, length)

    def of(self, x: Array) -> Array:
        return x.at[self.sources].get(mode="fill", fill_value=0)

    def rows(self, tiles: Array) -> Array:
        return tiles.reshape(self.count * self.height, tiles.shape[2]).at[self.places].get(mode="fill", fill_value=0)


def _spans(sizes: np.ndarray) -> list[slice]:
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes))]


class Ragged(Bilinear):
    """What the product and its transpose share. `labels` are those of the two factors and the result."""

    expands_after_partitioning = True
    labels: Sequence[Labels]

    def batch(self, *operands: Batched, **params: Any) -> Batched:
        return batch_flat(lambda *arrays: [self.expand(*arrays, **params)], operands)[0]

    def factors(self, x: ArrayType, y: ArrayType, sizes: ArrayType, **params: Any) -> Factors:
        types = x, y, self.infer(x, y, sizes, **params)
        moved = sum(type.nbytes for type in types if type.ndim == 2) / max(sum(type.nbytes for type in types), 1)
        factors = Factors([*self.labels[:2], (None,)], self.labels[2])
        return factors.with_route("row", "group", lambda count: 2.25 * moved / count)


class RaggedDot(Ragged):
    """Each group of the rows `[m, k]` times its own of the matrices `[g, k, n]`. Rows past the last group give zero."""

    labels = _ROWS, _MATRICES, _RESULTS

    def infer(self, x: ArrayType, matrices: ArrayType, sizes: ArrayType, *, dtype: DType, exact: bool) -> ArrayType:
        return self.result_type((x.shape[0], matrices.shape[2]), x, matrices, dtype)

    def evaluate(self, x: np.ndarray, matrices: np.ndarray, sizes: np.ndarray, *, dtype: DType, exact: bool) -> Any:
        result, wide = np.zeros((len(x), matrices.shape[2]), dtype), dtypes.accumulator(dtype)
        for span, matrix in zip(_spans(sizes), matrices):
            result[span] = x[span].astype(wide, copy=False) @ matrix.astype(wide, copy=False)
        return result

    def cotangent_of(
        self, side: int, own: ArrayType, cotangent: Array, other: Array, sizes: Array, **params: Any
    ) -> Array:  # type: ignore[override]
        if side:
            return ragged_outer_p.bind(other, cotangent, sizes, **params)
        return self.bind(cotangent, other.mT, sizes, **params)

    def on_shard(self, shard: Shard, x: Array, matrices: Array, sizes: Array, **params: Any) -> Array:
        def product(rows: Sequence[Array], sizes: Array) -> Array:
            return self.bind(*rows, matrices, sizes, **params)

        groups = Groups(shard, "row", "group", sizes)
        if shard.is_routed:
            return groups.routed(product, [x], basics.zeros(ArrayType(shard.shape, params["dtype"])), gives_rows=True)
        return groups.in_place(product, [x], gives_rows=True)

    def expand(self, x: Array, matrices: Array, sizes: Array, **params: Any) -> Array:
        tiles = _Tiles(len(x), sizes)
        chosen = matrices.at[tiles.groups].get(mode="clip")
        return tiles.rows(
            dot_general_p.bind(tiles.of(x), chosen, contracting=((2,), (1,)), batch=((0,), (0,)), **params)
        )


class RaggedOuter(Ragged):
    """For each group of the rows `[m, k]` and `[m, n]`, the sum of their outer products: `[g, k, n]`."""

    labels = _ROWS, _RESULTS, _MATRICES

    def infer(self, x: ArrayType, y: ArrayType, sizes: ArrayType, *, dtype: DType, exact: bool) -> ArrayType:
        return self.result_type((*sizes.shape, x.shape[1], y.shape[1]), x, y, dtype)

    def evaluate(self, x: np.ndarray, y: np.ndarray, sizes: np.ndarray, *, dtype: DType, exact: bool) -> Any:
        x, y = (z.astype(dtypes.accumulator(dtype), copy=False) for z in (x, y))
        return np.stack([x[span].T @ y[span] for span in _spans(sizes)]).astype(dtype, copy=False)

    def cotangent_of(
        self, side: int, own: ArrayType, cotangent: Array, other: Array, sizes: Array, **params: Any
    ) -> Array:  # type: ignore[override]
        return ragged_dot_p.bind(other, cotangent if side else cotangent.mT, sizes, **params)

    def on_shard(self, shard: Shard, x: Array, y: Array, sizes: Array, *, dtype: DType, exact: bool) -> Array:
        def product(rows: Sequence[Array], sizes: Array) -> Array:
            return self.bind(*rows, sizes, dtype=dtype, exact=exact)

        groups = Groups(shard, "row", "group", sizes)
        if shard.is_routed:
            blank = basics.zeros(ArrayType(shard.shape, dtypes.accumulator(dtype)))
            return basics.convert(groups.routed(product, [x, y], blank, gives_rows=False), dtype)
        return groups.in_place(product, [x, y], gives_rows=False)

    def expand(self, x: Array, y: Array, sizes: Array, **params: Any) -> Array:
        """The first tile of each group gives its matrix, to which those of any further tiles are added."""
        height, ends = _mean_height(len(x), sizes), cumsum(sizes)

        def products(starts: Array, limits: Array) -> Array:
            rows = starts[:, None] + iota(dtypes.int32, height)
            rows = lax.select(rows < limits[:, None], rows, len(x))
            tiles = [z.at[rows].get(mode="fill", fill_value=0) for z in (x, y)]
            return dot_general_p.bind(*tiles, contracting=((1,), (1,)), batch=((0,), (0,)), **params)

        firsts = products(ends - sizes, ends)
        if len(x) <= height:
            return firsts
        further = lax.max(sizes - 1, 0) // height
        tile_ends, tiles = cumsum(further), iota(dtypes.int32, (len(x) - 1) // height)
        groups = (tiles[:, None] >= tile_ends).sum(1)
        starts = (ends - sizes - (tile_ends - further - 1) * height)[groups] + tiles * height
        return firsts.at[groups].add(products(starts, ends[groups]))


ragged_dot_p = RaggedDot("ragged_dot")
ragged_outer_p = RaggedOuter("ragged_outer")
