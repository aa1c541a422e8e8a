"""The schedule of a `Contraction`: each wavefront sums one tile, or a part of its depth, on the matrix cores.

Operands go from memory straight into the instruction's registers, through their prologues. Wavefronts that share one
find it in the processor's cache, so the loop over the depth has no barrier.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.matrix_cores import format_of
from ofx.backends.gpu.codegen.unrolling import Placing, streamed_vectors, with_vectors
from ofx.backends.gpu.codegen.vector_writer import Code, VectorWriter
from ofx.backends.gpu.codegen.writer import Procedure
from ofx.backends.gpu.driver import Hardware
from ofx.core.ir import scalar
from ofx.core.ir.index import ZERO, Axis, Index, unflatten
from ofx.core.ir.scalar import TRUE, Load, Scalar
from ofx.kernel.rewriting import as_masked_load
from ofx.kernel.sizes import ceil_div
from ofx.kernel.tile_ir import BLOCK_THREADS, Contraction, DotOfCodes
from ofx.kernel.tiling import Tiling

# For each side (0 is left) and each operand there, a lane's elements in one step: by line, and then by term.
_Elements = dict[tuple[int, Scalar], list[list[Scalar]]]


def schedule_contraction(nest: Contraction, hardware: Hardware) -> Procedure:
    writer = VectorWriter(nest, hardware)
    product = ProductWriter(nest, writer)
    writer.read_once = product.slots_read_once() - nest.aliased_slots
    product.write("block")
    return writer.finish("product", product.blocks, BLOCK_THREADS, writer.shared_bytes, product.tiling.residents)


class ProductWriter:
    """Writes the work of one of `blocks`. A *left* or *right* operand here is the instruction's."""

    def __init__(self, nest: Contraction, writer: VectorWriter) -> None:
        assert isinstance(nest.tiling, Tiling)
        self.nest, self.writer, self.tiling, self.instruction = nest, writer, nest.tiling, nest.tiling.instruction
        self.depth = nest.dots[0].depth
        down, across = map(ceil_div, (nest.row.extent, nest.column.extent), self.tiling.shape)
        self.grid = nest.batch.extent, down // self.tiling.band, across, self.tiling.band
        self.block_tiles = BLOCK_THREADS // self.instruction.lanes // self.tiling.depth_parts
        self.blocks = ceil_div(math.prod(self.grid), self.block_tiles)
        self.left_axis, self.right_axis = (nest.column, nest.row) if self.tiling.transposed else (nest.row, nest.column)
        self.operands = [(x.right, x.left) if self.tiling.transposed else (x.left, x.right) for x in nest.dots]
        codings = (
            nest.dots[0].codings[:: -1 if self.tiling.transposed else 1] if isinstance(nest.dots[0], DotOfCodes) else ()
        )
        self.function = "_".join([self.instruction.name, *map(format_of, codings)])
        self.sum_type = syntax.type_name(self.instruction.sum_dtype)

    def slots_read_once(self) -> set[int]:
        """Those of the weights, if one tile has all the lines of the other side."""
        nest, (height, width) = self.nest, self.tiling.shape
        sides = (nest.row.extent <= height, nest.column), (nest.column.extent <= width, nest.row)
        lines = [axis for is_thin, axis in sides if is_thin and axis.extent > max(height, width)]
        loads = [x for x in nest.nodes if isinstance(x, Load) and self.depth in x.axes]
        whole = [x for x in loads for axis in lines if 4 * (x.offset.high + 1) >= axis.extent * self.depth.extent]
        return {x.slot for x in whole if x.axes.issuperset(lines)}

    def write(self, block: str) -> None:
        writer, tiling, lanes = self.writer, self.tiling, self.instruction.lanes
        count, parts, sums = math.prod(self.grid), tiling.depth_parts, len(self.nest.dots) * tiling.sum_slots
        wave, lane = writer.thread.as_index() // lanes, writer.thread.as_index() % lanes
        places = zip(("line", "group"), self.instruction.place(lane))
        self.line, self.group = (self._named(name, index) for name, index in places)
        self.part = self._named("part", wave // self.block_tiles)
        tile = writer.new_axis("tile", count, f"{block} * {self.block_tiles} + {writer.text(wave % self.block_tiles)}")
        batch, band, across, within = unflatten(tile.as_index(), self.grid)
        self.batch = self._named("batch", batch)
        starts = self._named("down", band * tiling.band + within), self._named("across", across)
        self.starts = dict(zip((self.nest.row, self.nest.column), map(Index.__mul__, starts, tiling.shape)))

        is_real = f"if ({tile.name} < {count})" if count % self.block_tiles else ""
        shared = f"(({self.sum_type}*)(scratch + {writer.spare}))"
        with writer.sealed(is_real):
            writer.line(f"{self.sum_type} sums[{sums}] = {{}};")
            self._accumulate()
            if parts == 1:
                return self._finish(["sums[{}]"], "0")
            with writer.each("at", sums, None) as at:
                writer.line(f"{shared}[{at.name} * {BLOCK_THREADS} + thread] = sums[{at.name}];")
        # Each of the wavefronts that shared the depth adds up some of the tile's rows.
        span = lanes * self.block_tiles
        writer.shared_bytes = max(writer.shared_bytes, writer.spare + self.nest.spare_bytes)
        writer.line("__syncthreads();")
        with writer.sealed(is_real):
            sources = [f"{shared}[{{}} * {BLOCK_THREADS} + thread % {span} + {part * span}]" for part in range(parts)]
            self._finish(sources, writer.text(self.part))

    def _named(self, name: str, index: Index) -> Index:
        """`index` as a variable of its own, which keeps the addresses short."""
        return self.writer.new_axis(name, index.high + 1, self.writer.text(index)).as_index()

    def _accumulate(self) -> None:
        tiling = self.tiling
        stride = tiling.step * tiling.depth_parts
        steps, rest = divmod(self.depth.extent, stride)
        if steps:
            step = Axis("step", steps)
            elements = self._elements(step.as_index() * stride)
            flat = [element for lines in elements.values() for line in lines for element in line]
            prefetches = tiling.prefetches and not self.writer.hardware.saves_registers
            vectors = streamed_vectors(flat, step) if prefetches else []
            with self.writer.pipelined(step, vectors, 2 if vectors else 1) as held:
                for vector, name in held.items():
                    self.writer.bind(vector, [name])
                self._multiply(elements)
        if rest:
            self._multiply(self._elements(ZERO + steps * stride))

    def _elements(self, start: Index) -> _Elements:
        tiling, instruction = self.tiling, self.instruction
        line_slot, depth_slot = Axis("line_slot", tiling.left_slots), Axis("depth_slot", tiling.depth_slots)
        count = Axis("count", tiling.right_count)
        term = start + self.part * tiling.step + tiling.depth_position(self.group, depth_slot.as_index())
        right_line = instruction.right_line(self.line, self.group)
        sides = (
            (self.left_axis, line_slot, tiling.left_position(self.line, line_slot.as_index())),
            (self.right_axis, count, tiling.right_position(*right_line, count.as_index())),
        )
        elements: _Elements = {}
        for side, (axis, slot, position) in enumerate(sides):
            for value in dict.fromkeys(pair[side] for pair in self.operands):
                placed = self._placed(value, {axis: self.starts[axis] + position, self.depth: term})
                points = itertools.product(range(slot.extent), range(depth_slot.extent))
                flat = with_vectors([Placing({slot: ZERO + i, depth_slot: ZERO + k})(placed) for i, k in points])
                elements[side, value] = [
                    flat[at : at + depth_slot.extent] for at in range(0, len(flat), depth_slot.extent)
                ]
        return elements

    def _multiply(self, elements: _Elements) -> None:
        tiling, instruction, writer = self.tiling, self.instruction, self.writer
        slots = instruction.left_slots
        for first in range(0, tiling.depth_slots, instruction.depths):
            fragments = {}
            for (side, value), lines in elements.items():
                terms, each = [line[first : first + instruction.depths] for line in lines], 1 if side else slots
                fragments[side, value] = [self._fragment(terms[at : at + each]) for at in range(0, len(terms), each)]
            pairs = [
                pair
                for left, right in self.operands
                for pair in itertools.product(fragments[0, left], fragments[1, right])
            ]
            for number, (left, right) in enumerate(pairs):
                at = number * slots * instruction.right_slots
                if instruction.family != "scalar":
                    writer.line(f"{self.function}(sums + {at}, {left}, {right});")
                elif instruction.sum_dtype.kind == "f":
                    writer.line(f"sums[{at}] = fma({left}, {right}, sums[{at}]);")
                else:
                    writer.line(f"sums[{at}] = (u32)sums[{at}] + (u32)({left} * {right});")

    def _placed(self, operand: Scalar, indices: Mapping[Axis, Index]) -> Scalar:
        """An operand at `indices`. It is zero past the depth, and anything past the last line."""
        limits = {axis: scalar.in_range(index, axis.extent) for axis, index in indices.items()}
        value = Placing({**indices, self.nest.batch: self.batch}, limits)(operand)
        value = scalar.select(limits[self.depth], value, scalar.zero(value.dtype))
        if (masked := as_masked_load(value)) and masked[1] is not TRUE:
            load, wanted = masked  # A vector that is not wanted is zeros already.
            return Load(load.dtype, load.slot, load.offset, scalar.all_of(wanted, load.guard or TRUE))
        return value

    def _fragment(self, lines: Sequence[Sequence[Scalar]]) -> str:
        """What a lane gives to one instruction: the first word of each of its lines, then the second, and so on."""
        writer, instruction = self.writer, self.instruction
        if instruction.family == "scalar":
            return writer.text(scalar.convert(lines[0][0], instruction.sum_dtype))
        each = 4 // instruction.dtype.itemsize
        runs = [line[at : at + each] for at in range(0, instruction.depths, each) for line in lines]
        words = [f"to_tf32({writer.text(run[0])})" if instruction.rounds else writer.word(run) for run in runs]
        return writer.define(f"Words<{len(words)}>", syntax.pack(words))

    def _finish(self, sources: Sequence[str], first_row: str) -> None:
        """The epilogue, for a lane's rows in turn. Each sum is that of its element of `sources`."""
        nest, tiling, instruction = self.nest, self.tiling, self.instruction
        counts = tiling.left_slots, tiling.right_count * instruction.right_slots
        rows, columns = counts[::-1] if tiling.transposed else counts
        parts, column = len(sources), Axis("column_slot", columns)
        with self.writer.each("row", rows, None if parts == 1 else 1, first_row, parts) as row:
            slots = row.as_index(), column.as_index()
            left, right = slots[::-1] if tiling.transposed else slots
            count, within = right // instruction.right_slots, right % instruction.right_slots
            indices = {
                self.left_axis: self.starts[self.left_axis] + tiling.left_position(self.line, left),
                self.right_axis: self.starts[self.right_axis] + tiling.right_position(self.group, within, count),
            }
            number = (left // instruction.left_slots * tiling.right_count + count) * instruction.left_slots
            at = (number + left % instruction.left_slots) * instruction.right_slots + within
            given: dict[Any, Any] = {**indices, nest.batch: self.batch}
            for place, dot in enumerate(nest.dots):
                terms: list[Scalar] = [Code(dot.dtype, source, at + place * tiling.sum_slots) for source in sources]
                given[dot] = reduce(partial(scalar.apply, "add"), terms)
            limits = {axis: scalar.in_range(index, axis.extent) for axis, index in indices.items()}
            place_all = Placing(given, limits)
            stores = [place_all(store).only_where(*limits.values()) for store in nest.stores]
            unrolled = [x for slot in range(columns) for x in map(Placing({column: ZERO + slot}), stores)]
            self.writer.store_vectors(with_vectors(unrolled))
