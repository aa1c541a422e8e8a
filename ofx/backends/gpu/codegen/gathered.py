"""The schedule of a gathered product: a block computes one tile, from slices that pass through a ring of stages."""

from typing import NamedTuple

from ofx.backends.gpu.codegen.access import usual_stride
from ofx.backends.gpu.codegen.entry import Entry
from ofx.backends.gpu.codegen.matrix_cores import MatrixCores
from ofx.backends.gpu.codegen.tiles import SIDE, WAVES, Span, Tile, TileWriter, Variable, counter, format_of, in_squares
from ofx.backends.gpu.driver import Hardware
from ofx.compiler.tiled.nests import GatheredProduct
from ofx.compiler.tiled.operands import moves_in_vectors
from ofx.core.ir.index import ZERO, Axis
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import Load, Scalar
from ofx.kernel.loop_ir import Store
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import Contraction, dots_in
from ofx.kernel.tiling import Staging

_WIDEST = 128


def choose_tiling(product: GatheredProduct, hardware: Hardware, cores: MatrixCores) -> Staging:
    (dot,), taps = dots_in(product.stores), product.tap.extent
    results, right_tiles = (taps, 1) if product.tap in product.stores[0].offset.axes else (1, taps)
    room = cores.tile_registers * hardware.wavefront // SIDE // results
    widest = min(_WIDEST, max(1 << room.bit_length() - 1, SIDE))
    columns = in_squares(ceil_div(product.column.extent, ceil_div(product.column.extent, widest)))
    squares = 2 if product.row.extent > 64 and 2 * columns <= room else 1
    stages, itemsize = 2 + (cores.copies_ahead and results == 1), dot.right.dtype.itemsize
    depth = min(in_squares(dot.depth.extent), 128 // itemsize)
    # Leave room for other blocks, which compute while this one starts and ends.
    lines = WAVES * SIDE * squares + right_tiles * columns
    while depth > SIDE and stages * depth * itemsize * lines > hardware.shared_bytes / 2.5:
        depth = in_squares(depth // 2)
    return Staging(squares, columns, depth, stages)


def render_gathered(product: GatheredProduct, hardware: Hardware, cores: MatrixCores) -> Entry:
    return _GatheredWriter(product, hardware, cores, choose_tiling(product, hardware, cores)).write("gathered")


def render_staged(nest: Contraction, hardware: Hardware, cores: MatrixCores) -> Entry:
    assert isinstance(nest.tiling, Staging)
    product = GatheredProduct(
        Axis("split", 1), nest.batch, nest.row, nest.column, Axis("tap", 1), 0, nest.stores, False
    )
    return _GatheredWriter(product, hardware, cores, nest.tiling).write("staged")


class _Operand(NamedTuple):
    """A slice of `value` in a tile, which has the orientation that it has in memory."""

    value: Scalar
    spans: tuple[Span, Span]
    tile: Tile
    turned: bool


class _GatheredWriter:
    def __init__(self, product: GatheredProduct, hardware: Hardware, cores: MatrixCores, tiling: Staging) -> None:
        self.product, self.tiling, (self.dot,) = product, tiling, dots_in(product.stores)
        self.writer = TileWriter(product, hardware, cores, product.row, tiling.squares)
        self.across = ceil_div(product.column.extent, tiling.columns)
        self.slices = ceil_div(self.dot.depth.extent, tiling.depth)
        self.side, self.ahead = counter("side", self.across), counter("ahead", self.slices)
        self.columns = Span(product.column, self.side.as_index() * tiling.columns, tiling.columns)
        self.taps = [Rewriter({product.tap: ZERO + tap}) for tap in range(product.tap.extent)]
        self.offsets = list(dict.fromkeys(at_tap(product.stores[0].offset) for at_tap in self.taps))
        self.operands: dict[object, _Operand] = {}
        self.stage_bytes = 0

    def write(self, kind: str) -> Entry:
        writer, product, tiling = self.writer, self.product, self.tiling
        each_matrix = writer.own_tiles * self.across
        splits, each_split = product.split.extent, product.batch.extent * each_matrix
        writer.bind_axis(product.split, "split", f"blockIdx.x / {each_split}")
        writer.bind_axis(product.batch, "batch", f"blockIdx.x % {each_split} / {each_matrix}")
        writer.take_own_tile(f"blockIdx.x % {each_matrix} / {self.across}")
        writer.bind_axis(self.side, "side", f"blockIdx.x % {self.across}")
        writer.line(f"const int first = (i64)split * {self.slices} / {splits};")
        writer.line(f"const int stop = (i64)(split + 1) * {self.slices} / {splits};")
        writer.line(f"Sums sums[{len(self.offsets)}][{tiling.squares}][{tiling.columns // SIDE}] = {{}};")
        self._write_slices()
        shared_bytes = tiling.stages * self.stage_bytes
        for number, at_tap in enumerate(self.taps[: len(self.offsets)]):
            sums = Variable(self.dot.dtype, f"sums[{number}][m][n].at[at + {{lane}}]", frozenset())
            stores = [Store(x.slot, at_tap(x.offset), x.value, x.guard, None) for x in product.stores]
            shared_bytes = writer.store_epilogue(stores, self.dot, sums, self.columns, shared_bytes)
        return writer.entry(kind, splits * each_split, shared_bytes)

    def _place(self, value: Scalar, kept: Span, extra_lines: int = 0) -> _Operand:
        if (value, kept) not in self.operands:
            depths = Span(self.dot.depth, self.ahead.as_index() * self.tiling.depth, self.tiling.depth)
            is_turned = len(self.offsets) > 1 if extra_lines else _is_turned(value, kept.axis, depths.axis)
            lines, places = (depths, kept) if is_turned else (kept, depths)
            lines = lines._replace(length=lines.length + extra_lines)
            tile = Tile(value.dtype, lines.length, places.length, self.stage_bytes)
            self.operands[value, kept] = _Operand(value, (lines, places), tile, is_turned)
            self.stage_bytes = tile.end
        return self.operands[value, kept]

    def _write_slices(self) -> None:
        writer, stages, spacing = self.writer, self.tiling.stages, self.product.spacing
        left = self._place(self.dot.left, writer.own_span, round_up((len(self.taps) - 1) * spacing, 8))
        rights = [self._place(at_tap(self.dot.right), self.columns) for at_tap in self.taps]
        is_rounded = left.value.dtype in writer.cores.rounded_operand_dtypes and not rights[0].turned
        with writer.loop(f"int slice = first - {stages - 1}, turn = 0; slice < stop; slice++", 1):
            writer.line(f"u8* const filling = tiles + turn * {self.stage_bytes};")
            writer.line(f"turn = turn < {stages - 1} ? turn + 1 : 0;")
            writer.line(f"u8* const stage = tiles + turn * {self.stage_bytes};")
            if is_rounded and not self.product.is_right_rounded:
                writer.line(f"await_copies<{stages - 2}>();")
                with writer.block("if (slice >= first)"):
                    for operand in dict.fromkeys(rights):
                        writer.line(f"round_in_place({operand.tile.in_stage('stage')});")
            writer.line(f"await_tiles<{stages - 2}>();")
            with writer.block(f"if (slice + {stages - 1} < stop)"):
                writer.bind_axis(self.ahead, "ahead", f"slice + {stages - 1}")
                for operand in self.operands.values():
                    writer.copy(operand.value, *operand.spans, operand.tile.in_stage("filling"))
            writer.line("end_copies();")
            with writer.block("if (slice >= first)"):
                for tap, right in enumerate(rights):
                    tiles = f"{left.tile.in_stage('stage')}, {right.tile.in_stage('stage')}, {tap * spacing}"
                    sums = f"sums[{tap % len(self.offsets)}]"
                    rounded = f"multiply_rounded<{_flag(left.turned)}>"
                    plain = f"multiply_tiles<{_flag(left.turned)}, {_flag(right.turned)}, true>"
                    writer.line(f"{rounded if is_rounded else plain}({sums}, {tiles});")
                # Those of rounded tiles finish as narrow ones do.
                format = "F16" if is_rounded else format_of(left.value.dtype)
                writer.line(f"EACH(tap, {len(self.offsets)}) finish<{format}>(sums[tap]);")


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _is_turned(operand: Scalar, kept: Axis, depth: Axis) -> bool:
    if any(along := [moves_in_vectors(operand, axis) for axis in (depth, kept)]):
        return not along[0]
    offsets = [node.offset for node in in_order([operand]) if isinstance(node, Load)]
    return any(0 < usual_stride(offset, kept) < usual_stride(offset, depth) for offset in offsets)
