"""The main loop of a staged product: slices of the operands pass through a ring of stages in shared memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ofx.backends.gpu.codegen.tiles import Span, Tile, TileWriter
from ofx.backends.gpu.driver import TensorMap
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis
from ofx.core.ir.scalar import Scalar
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.strided import Strided, as_strided

_LARGEST_BOX = 256


class Operand(NamedTuple):
    """A slice of `value` in a tile, which has the orientation that it has in memory."""

    value: Scalar
    spans: tuple[Span, Span]
    tile: Tile
    turned: bool


class Multiplication(NamedTuple):
    """Adds to `sums` the product of `right` with the left operand from `shift` lines on."""

    sums: str
    right: Operand
    shift: int


class Pipeline:
    """Every thread copies its part of a later slice, and then multiplies. Slices run from `first` to `stop`.

    The operands' spans are those of slice `ahead`.
    """

    def __init__(
        self, writer: TileWriter, left: Operand, products: Sequence[Multiplication], ahead: Axis, stages: int
    ) -> None:
        self.writer, self.left, self.products, self.ahead, self.stages = writer, left, products, ahead, stages
        self.operands = list(dict.fromkeys([left, *[product.right for product in products]]))
        self.stage_bytes = max(operand.tile.end for operand in self.operands)
        self.shared_bytes = stages * self.stage_bytes

    def write(self, prepare_epilogue: Callable[[], None]) -> None:
        """`prepare_epilogue` is written where the last slice has just been asked for."""
        writer, lead = self.writer, self.stages - 1
        with writer.loop(f"int slice = first - {lead}, turn = 0; slice < stop; slice++", 1):
            writer.line("const int refilled = turn;")
            writer.line(f"turn = turn < {lead} ? turn + 1 : 0;")
            writer.line(f"u8* const filling = tiles + refilled * {self.stage_bytes};")
            writer.line(f"u8* const stage = tiles + turn * {self.stage_bytes};")
            self._write_step()
            with writer.sealed(f"if (slice + {lead} == stop - 1)"):
                prepare_epilogue()

    def _write_step(self) -> None:
        writer = self.writer
        writer.line(f"await_tiles<{self.stages - 2}>();")
        copies = [(operand.value, *operand.spans, operand.tile.in_stage("filling")) for operand in self.operands]
        with writer.copying(copies, self._refilling), writer.block("if (slice >= first)"):
            self._multiply("multiply_tiles")

    @contextmanager
    def _refilling(self) -> Iterator[None]:
        with self.writer.block(f"if (slice + {self.stages - 1} < stop)"):
            self.writer.bind_axis(self.ahead, "ahead", f"slice + {self.stages - 1}")
            yield

    def _multiply(self, function: str, *options: str) -> None:
        for sums, right, shift in self.products:
            tiles = ", ".join(operand.tile.in_stage("stage") for operand in (self.left, right))
            flags = ", ".join([_flag(self.left.turned), _flag(right.turned), "true", *options])
            self.writer.line(f"{function}<{flags}>({sums}, {tiles}, {shift});")


class AsynchronousPipeline(Pipeline):
    """Hopper's: a slice is multiplied while the stage before it is refilled, by the copy engine where that can."""

    def write(self, prepare_epilogue: Callable[[], None]) -> None:
        writer = self.writer
        self._declare(writer.threads)
        writer.line("__syncthreads();")
        self._declare_transposer()
        writer.line(self._pins)
        super().write(prepare_epilogue)
        writer.line(f"await_products<0>(); {self._pins}")

    def _declare(self, copying_threads: int) -> None:
        """Finds the operands that the copy engine can fetch, and opens the barriers that tell when a slice has come."""
        writer = self.writer
        self.bulk = {operand: found for operand in self.operands if (found := _for_bulk_copy(operand))}
        maps = {operand: _tensor_map(found, operand.tile) for operand, found in self.bulk.items()}
        writer.tensor_maps = list(dict.fromkeys(maps.values()))
        self.maps = {operand: f"maps.at[{writer.tensor_maps.index(each)}]" for operand, each in maps.items()}
        writer.headers.append("pipeline.h")
        for name in dict.fromkeys(self.maps.values()):
            writer.line(f"if (threadIdx.x == 0) prefetch_map({name});")
        self.open("filled", self.stages, bool(self.bulk) + copying_threads * (len(self.bulk) < len(self.operands)))

    def open(self, barriers: str, count: int, arrivals: int) -> None:
        self.writer.line(f"__shared__ u64 {barriers}[{count}];")
        self.writer.line(f"open_barriers({barriers}, {arrivals});")

    def _declare_transposer(self) -> None:
        if self._transposes:
            tile = self.products[0].right.tile
            sizes = f"{self.writer.threads}, {self._even_first}, {tile.lines}, {tile.width}"
            self.writer.line(f"const Transposer<{sizes}> transpose({self.writer.rank});")

    @property
    def _transposes(self) -> bool:
        return self.products[0].right.turned and self.left.value.dtype == dtypes.float32

    @property
    def _holds_left(self) -> bool:
        is_wide = self.left.value.dtype == dtypes.float32
        return self._transposes or (is_wide and (self.left.turned or self.left not in self.bulk))

    @property
    def _pins(self) -> str:
        """If the zeroing of the sums moved into the loop, ptxas would wait for each instruction in turn."""
        return " ".join(dict.fromkeys(f"pin({product.sums});" for product in self.products))

    def _write_step(self) -> None:
        writer = self.writer
        with writer.block("if (slice >= first)"):
            writer.line(f"await_phase(filled + turn, (u32)(slice - first) / {self.stages} % 2);")
            if self._holds_left:
                self._multiply_from_registers()
            else:
                self._multiply("multiply_in_teams")
                writer.line(f"await_products<{len(self.products)}>();")
                writer.line("__syncthreads();")
        with self._refilling():
            self._refill()

    def _refill(self) -> None:
        """Starts the copies of slice `ahead` into `filling`, which is stage number `refilled`."""
        self._copy_in_bulk()
        stored, is_wide = [], self.left.value.dtype == dtypes.float32
        for operand in (operand for operand in self.operands if operand not in self.bulk):
            through = "rounded" if is_wide and operand is not self.left and not operand.turned else ""
            stored.append(self.writer.copy(operand.value, *operand.spans, operand.tile.in_stage("filling"), through))
        if stored:
            self.writer.line(f"arrive_with_copies<{_flag(any(stored))}>(filled + refilled);")

    def _multiply_from_registers(self) -> None:
        """A right operand that is turned is first transposed, into one of two places after the ring."""
        writer = self.writer
        rights = {product.right: product.right.tile.in_stage("stage") for product in self.products}
        for right in (right for right in rights if right.turned):
            tile, size = right.tile.transposed, right.tile.end - right.tile.offset
            transposed = tile._replace(offset=self.shared_bytes).in_stage(f"tiles + (slice & 1) * {size}")
            writer.line(f"transpose({transposed}, {rights[right]}, [] {{}});")
            rights[right] = transposed
            self.shared_bytes += 2 * size
        writer.line("await_products<0>();")
        writer.line("__syncthreads();")
        self._start_from_registers(rights)

    def _start_from_registers(self, rights: Mapping[Operand, str], *options: str) -> None:
        writer, left = self.writer, self.left
        for sums, right, shift in self.products:
            function = f"multiply_from_registers<{', '.join([_flag(left.turned), self._even_first, *options])}>"
            writer.line(f"{function}({sums}, {left.tile.in_stage('stage')}, {rights[right]}, {shift});")

    @property
    def _even_first(self) -> str:
        return _flag(all(operand.turned for operand in self.operands))

    def _copy_in_bulk(self) -> None:
        if not self.bulk:
            return
        writer = self.writer
        with writer.block(f"if ({writer.rank} == 0)"):
            writer.line(f"expect_bytes(filled + refilled, {sum(operand.tile.nbytes for operand in self.bulk)});")
            for operand, (_, *dimensions) in self.bulk.items():
                at_start = Rewriter({span.axis: span.start for span in operand.spans})
                corner = ", ".join(writer.value(at_start(dimension.coordinate))[0] for dimension in dimensions)
                tile = operand.tile.in_stage("filling")
                writer.line(f"copy_in_bulk({tile}, {self.maps[operand]}, {corner}, filled + refilled);")


def _for_bulk_copy(operand: Operand) -> Strided | None:
    lines, places = operand.spans
    found = as_strided(operand.value, lines.axis, places.axis)
    if not found or lines.length > _LARGEST_BOX:
        return None
    # Where a span overhangs its axis, the copy must find the end of the matrix.
    for span, (index, size, _) in ((lines, found.lines), (places, found.places)):
        if span.start.high + span.length > span.axis.extent and index.low + span.axis.extent < size:
            return None
    return found


def _tensor_map(found: Strided, tile: Tile) -> TensorMap:
    slot, *dimensions = found
    sizes = tuple(dimension.size for dimension in dimensions)
    strides = tuple(dimension.stride * tile.dtype.itemsize for dimension in dimensions[1:])
    return TensorMap(slot, tile.dtype, sizes, strides, (tile.panel, tile.lines, 1))


def _flag(value: bool) -> str:
    return "true" if value else "false"
