"""The schedule of a staged product: a block computes one tile, from slices that pass through a ring of stages."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from ofx.backends.gpu.codegen.entry import Entry
from ofx.backends.gpu.codegen.epilogue import Epilogue
from ofx.backends.gpu.codegen.matrix_cores import MatrixCores
from ofx.backends.gpu.codegen.pipeline import AsynchronousPipeline, Multiplication, Operand, Pipeline
from ofx.backends.gpu.codegen.specialized import SpecializedPipeline
from ofx.backends.gpu.codegen.tiles import Span, Tile, TileWriter, Variable, counter
from ofx.backends.gpu.driver import Hardware
from ofx.backends.gpu.machines import machine_of
from ofx.compiler import staged_cost
from ofx.compiler.tile_search import describe, tiled
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import ZERO
from ofx.core.ir.scalar import Scalar
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import Contraction
from ofx.kernel.tiling import Staging

P = TypeVar("P", bound=Pipeline)
_BAND = 8
# Half of a multiple of this many columns is a tile in any dtype and orientation.
_HALVED_COLUMNS = 64


def render_staged(nest: Contraction, hardware: Hardware, cores: MatrixCores) -> Iterator[Entry]:
    """The kernel, and then others for the same work that leave the compiler more registers."""
    assert isinstance(nest.tiling, Staging)
    if nest.tiling.helpers:
        yield _StagedWriter(nest, hardware, cores).write_specialized()
        nest = tiled(nest, machine_of(hardware, matrix_cores=True), staged=True, may_specialize=False)
    assert isinstance(nest.tiling, Staging)
    # Room for a second block keeps the sums out of CDNA's accumulator registers, which only products can read.
    ways = [(nest.tiling.residents, False)] if cores.copies_ahead else [(2, True), (1, True), (1, False)]
    for residents, fetches_ahead in ways:
        staged = _StagedWriter(nest, hardware, cores)
        staged.writer.fetches_ahead = fetches_ahead
        yield staged.write(residents)
    if not cores.copies_ahead and nest.tiling.columns % _HALVED_COLUMNS == 0:
        narrower = replace(nest.tiling, columns=nest.tiling.columns // 2)
        yield _StagedWriter(nest.replace(tiling=narrower), hardware, cores).write(2)


def persistent_blocks(tiles: int, hardware: Hardware) -> int:
    return min(tiles, hardware.processors)


class _StagedWriter:
    def __init__(self, product: Contraction, hardware: Hardware, cores: MatrixCores) -> None:
        tiling = product.tiling
        assert isinstance(tiling, Staging)
        self.product, self.tiling, (self.dot,) = product, tiling, product.dots
        self.writer = TileWriter(product, hardware, cores, product.row, tiling.squares, tiling.teams)
        self.across = ceil_div(product.column.extent, tiling.columns)
        self.each_matrix = tiling.tiles(product.row.extent, product.column.extent, is_triangular=product.is_triangular)
        self.tiles = product.split.extent * product.batch.extent * self.each_matrix
        self.slices = ceil_div(self.dot.depth.extent, tiling.depth)
        self.side, self.ahead = counter("side", self.across), counter("ahead", self.slices)
        self.columns = Span(product.column, self.side.as_index() * tiling.columns, tiling.columns)
        self.taps = [Rewriter({product.tap: ZERO + tap}) for tap in range(product.tap.extent)]
        self.results = len(self.taps) if product.has_result_for_each_tap else 1
        self.operands: dict[tuple[Scalar, Span], Operand] = {}

    def write(self, residents: int) -> Entry:
        writer, tiling = self.writer, self.tiling
        self._take_tile("blockIdx.x")
        writer.line(f"Sums sums[{self.results}]{writer.shape_of_sums(tiling.columns)} = {{}};")
        epilogues = list(map(self._epilogue, range(self.results)))
        pipeline = self._pipeline(AsynchronousPipeline if writer.cores.is_asynchronous else Pipeline)
        pipeline.write(epilogues[0].prefetch)
        for name in dict.fromkeys(product.sums for product in pipeline.products if product.right.turned):
            writer.line(f"settle({name});")
        shared_bytes = pipeline.shared_bytes
        for epilogue in epilogues:
            shared_bytes = epilogue.write(shared_bytes)
        return writer.entry("staged", self.tiles, shared_bytes, residents)

    def write_specialized(self) -> Entry:
        writer, pipeline, epilogue = self.writer, self._pipeline(SpecializedPipeline), self._epilogue(0)
        machine = machine_of(writer.hardware, matrix_cores=True)
        registers = staged_cost.registers(machine, describe(self.product), self.tiling)
        assert registers
        shared_bytes = pipeline.write_roles(self.tiling, registers, epilogue, self.tiles, self._take_tile)
        return writer.entry("staged", persistent_blocks(self.tiles, writer.hardware), shared_bytes)

    def _epilogue(self, result: int) -> Epilogue:
        sums = Variable(self.dot.dtype, f"sums[{result}][m][n].at[at + {{lane}}]", frozenset())
        stores = tuple(map(self.taps[result], self.product.stores)) if self.results > 1 else self.product.stores
        return Epilogue(self.writer, self.product, stores, sums, self.columns)

    def _take_tile(self, tile: str) -> None:
        writer, product = self.writer, self.product
        splits, each_split = product.split.extent, self.tiles // product.split.extent
        writer.bind_axis(product.split, "split", f"{tile} / {each_split}")
        writer.bind_axis(product.batch, "batch", f"{tile} % {each_split} / {self.each_matrix}")
        writer.line(f"u32 number = {tile} % {self.each_matrix};")
        down, side = self._in_triangle() if product.is_triangular else self._in_bands()
        writer.take_own_tile(down)
        writer.bind_axis(self.side, "side", side)
        writer.line(f"const int first = (i64)split * {self.slices} / {splits};")
        writer.line(f"const int stop = (i64)(split + 1) * {self.slices} / {splits};")

    def _in_bands(self) -> tuple[str, str]:
        """Blocks that run together take a band of rows, column by column, so that the cache holds what they share."""
        writer, down = self.writer, self.writer.own_tiles
        band = min(_BAND, down) if self.across > _BAND else 1
        writer.line(f"const u32 within = number % {band * self.across}, band = number / {band * self.across} * {band};")
        height = f"least({down} - band, {band})" if down % band else band
        return f"band + within % {height}", f"within / {height}"

    def _in_triangle(self) -> tuple[str, str]:
        """Row by row, each as far as the diagonal."""
        height, width = self.tiling.shape
        count = f"least(((level + 1) * {height} + {width - 1}) / {width}, {self.across})"
        self.writer.line(f"u32 level = 0; for (; number >= {count}; level++) number -= {count};")
        return "level", "number"

    def _pipeline(self, kind: type[P]) -> P:
        writer, spacing = self.writer, self.product.spacing
        problem, reach = describe(self.product), (len(self.taps) - 1) * spacing
        is_turned = self.results > 1 if reach else problem.lefts[0].runs_along_lines
        left_dtype, dtype = self.dot.factor_dtypes
        left = self._place(self.dot.left, left_dtype, writer.own_span, is_turned, round_up(reach, 8))
        rights = [
            self._place(at(self.dot.right), dtype, self.columns, problem.rights[0].runs_along_lines) for at in self.taps
        ]
        products = [Multiplication(f"sums[{tap % self.results}]", x, tap * spacing) for tap, x in enumerate(rights)]
        return kind(writer, left, products, self.ahead, self.tiling.stages)

    def _place(self, value: Scalar, dtype: DType, kept: Span, is_turned: bool, extra_lines: int = 0) -> Operand:
        if (value, kept) not in self.operands:
            depths = Span(self.dot.depth, self.ahead.as_index() * self.tiling.depth, self.tiling.depth)
            lines, places = (depths, kept) if is_turned else (kept, depths)
            lines = lines._replace(length=lines.length + extra_lines)
            start = max((operand.tile.end for operand in self.operands.values()), default=0)
            tile = Tile(dtype, lines.length, places.length, start)
            self.operands[value, kept] = Operand(value, (lines, places), tile, is_turned)
        return self.operands[value, kept]
