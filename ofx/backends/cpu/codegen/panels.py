"""A product of any size as an LLVM function, which leaves its innermost loops to gemm.py.

for each block of rows and panels of columns:
    for each block of the depth:
        pack that part of the right operand, through its prologue
        for each chunk of the rows:
            find those of the left operand, or pack them
            add their products with each panel to the sums
            run the epilogue, if those were the last terms
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from ofx.backends.cpu.codegen import denormals, gemm
from ofx.backends.cpu.codegen.builder import Function, Looping, Value
from ofx.backends.cpu.codegen.contraction import ContractionRenderer, Vectors, interleaved
from ofx.backends.cpu.codegen.evaluation import Evaluator
from ofx.backends.cpu.codegen.helpers import call
from ofx.backends.cpu.codegen.lanes import Lanes, register_lanes
from ofx.backends.cpu.codegen.packing import Packing
from ofx.backends.cpu.codegen.panel_blocking import Blocking
from ofx.backends.cpu.codegen.substitution import substituting
from ofx.core.ir import scalar
from ofx.core.ir.index import Axis, Index
from ofx.core.ir.scalar import Load, Scalar
from ofx.kernel.factors import line_pitch, part_along
from ofx.kernel.loop_ir import Kernel
from ofx.kernel.rewriting import only_where
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import Contraction


def render_panels(product: Contraction, blocking: Blocking, *, in_place: bool) -> Function:
    renderer = _Renderer(product, blocking, in_place)
    renderer.body()
    return renderer.code


class _Span(NamedTuple):
    """`size` points along `axis`, from `start`."""

    axis: Axis
    start: Value
    size: Value


class _Renderer(ContractionRenderer):
    def __init__(self, product: Contraction, blocking: Blocking, in_place: bool) -> None:
        super().__init__(product)
        self.blocking, self.in_place = blocking, in_place
        self.lanes = register_lanes(self.dot.dtype.itemsize)
        self.width = blocking.tile.vectors * self.lanes
        self.whole = (product.column.extent - blocking.rest) // self.width
        self.zero = self.code.constant(0, "i64")
        counts = blocking.chunk, min(blocking.depth, self.dot.depth.extent)
        self.row_offsets, self.term_offsets = (
            self.code.stack(8 * count) if stride is None else self.code.table([n * stride for n in range(count)])
            for count, stride in zip(counts, self.left_strides())
        )

    def scratch(self, elements: int) -> Value:
        return self.code.stack(elements * self.dot.dtype.itemsize)

    def part(self, whole: _Span, number: Value, most: int) -> _Span:
        if whole.size.number is not None and whole.size.number <= most:
            return whole
        if whole.size.number is not None and whole.size.number % most == 0:
            return _Span(whole.axis, whole.start + number * most, self.code.constant(most, "i64"))
        count = self.code.intrinsic("smin", whole.size - number * most, most)
        return _Span(whole.axis, whole.start + number * most, count)

    @contextmanager
    def parts(self, whole: _Span, most: int) -> Iterator[tuple[Value, _Span]]:
        known = whole.size.number
        if known is not None and known <= most:
            yield self.zero, whole
            return
        with self.code.loop(0, (whole.size + (most - 1)) // most if known is None else ceil_div(known, most)) as parts:
            yield parts.counter, self.part(whole, parts.counter, most)

    def all_of(self, axis: Axis) -> _Span:
        return _Span(axis, self.zero, self.code.constant(axis.extent, "i64"))

    def offset(self, index: Index) -> Value:
        evaluator = Evaluator(self.code, Lanes(Kernel((), (), (), (), (), 1), None, 1), dict(self.axes))
        evaluator.evaluate([index])
        return evaluator.access.first(index)

    def address(self, slot: int, index: Index) -> Value:
        buffer = self.code.load(self.code.parameters[0].advanced(slot, "ptr"), "ptr")
        return buffer.advanced(self.offset(index), self.element)

    # The nest.

    def body(self) -> None:
        code, product, blocking = self.code, self.product, self.blocking
        _, begin, end = code.parameters
        down, across = ceil_div(product.row.extent, blocking.rows), max(ceil_div(self.whole, blocking.panels), 1)
        with code.loop(begin, end) if blocking.units > 1 else nullcontext(Looping(self.zero, [])) as units:
            self.axes[product.batch] = units.counter // (down * across)
            rows = self.part(self.all_of(product.row), units.counter // across % down, blocking.rows)
            columns, panels, is_last = self.all_of(product.column), code.constant(self.whole, "i64"), None
            if across > 1:
                block = units.counter % across
                panels = code.intrinsic("smin", self.whole - block * blocking.panels, blocking.panels)
                is_last = block.equals(across - 1)
                count = panels * self.width + code.select(is_last, code.constant(blocking.rest, "i64"), 0)
                columns = _Span(product.column, block * (blocking.panels * self.width), count)
            self.unit(rows, columns, panels, is_last)

    def unit(self, rows: _Span, columns: _Span, panels: Value, is_last: Value | None) -> None:
        code, product, blocking, k = self.code, self.product, self.blocking, self.dot.depth.extent
        with self.parts(self.all_of(self.dot.depth), blocking.depth) as (turn, terms):
            right, panel_pitch, right_pitch = self.right_panels(columns, terms)
            self.tabulate(self.term_offsets, terms, self.left_strides()[1])
            with self.parts(rows, blocking.chunk) as (number, chunk):
                self.tabulate(self.row_offsets, chunk, self.left_strides()[0])
                left, (sums, pitch) = self.left_rows(chunk, terms), self.sums(number, chunk, columns)
                first = turn.equals(0).resized("i64")
                operands = sums, left, self.row_offsets, self.term_offsets, right
                numbers = [code.constant(each, "i64") for each in (pitch, panel_pitch, right_pitch, self.lanes)]
                block = gemm.Block(*operands, chunk.size, panels, terms.size, first, *numbers)
                with self.unless_denormal(block, columns, number):
                    self.multiply(block, is_last)
                if blocking.has_epilogue:
                    is_done = turn.equals((k - 1) // blocking.depth) if blocking.depth < k else None
                    lanes = min(self.lanes, product.column.extent)
                    new = columns.start if self.in_place and product.column.extent % lanes else None
                    with code.when(is_done), code.loop(0, chunk.size) as down:
                        self.axes[product.row] = chunk.start + down.counter
                        own = sums.advanced(down.counter * pitch, self.element)
                        self.finish_row(own, columns.start, columns.size, lanes, lanes, new)

    @contextmanager
    def unless_denormal(self, block: gemm.Block, columns: _Span, chunk: Value) -> Iterator[None]:
        code, tile, is_usual = self.code, self.blocking.tile, None
        if period := self.blocking.sampling_period:
            arguments, verdict = (*block, columns.size, self.width), code.stack(8)
            with code.when((chunk % period).equals(0)):
                work = block.rows * block.depth * columns.size * period
                call(code, denormals.Sampling(tile.terms, tile.band), *arguments, work, verdict)
            is_usual = code.load(verdict, "i64", hoist=False).equals(0)
            with code.when(~is_usual, rarely=True):
                call(code, denormals.Widened(tile.terms, tile.band), *arguments)
        with code.when(is_usual):
            yield

    def multiply(self, block: gemm.Block, is_last: Value | None) -> None:
        blocking, last_lanes = self.blocking, self.blocking.rest % self.lanes
        if self.whole:
            call(self.code, gemm.microkernel(self.sum_element, blocking.tile), *block)
        if blocking.rest:
            result = block.result.advanced(block.panels * self.width, self.element)
            right = block.right.advanced(block.panels * block.panel_pitch, self.element)
            masks = bool(last_lanes) and not blocking.has_epilogue, bool(last_lanes) and not blocking.right
            one, last = (self.code.constant(each, "i64") for each in (1, last_lanes or self.lanes))
            rest = block._replace(result=result, right=right, panels=one, last_lanes=last)
            with self.code.when(is_last):
                call(self.code, gemm.microkernel(self.sum_element, blocking.rest_tile, *masks), *rest)

    def sums(self, number: Value, chunk: _Span, columns: _Span) -> tuple[Value, int]:
        """Where those of a chunk are, and how far apart their rows."""
        blocking, product = self.blocking, self.product
        if not blocking.has_epilogue:
            self.axes |= {product.row: chunk.start, product.column: columns.start}
            return self.address(product.stores[0].slot, product.stores[0].offset), product.column.extent
        # An odd number of vectors, so that rows do not meet in the sets of the cache.
        pitch = (ceil_div(min(blocking.panels, self.whole) * self.width + blocking.rest, self.lanes) | 1) * self.lanes
        if blocking.depth >= self.dot.depth.extent:
            return self.scratch(blocking.chunk * pitch), pitch
        return self.scratch(blocking.rows * pitch).advanced(number * (blocking.chunk * pitch), self.element), pitch

    # The operands.

    def left_strides(self) -> tuple[int | None, int | None]:
        """From row to row and from term to term, where those are constant."""
        blocking = self.blocking
        if blocking.left:
            size = blocking.depth if blocking.left.along_depth else blocking.chunk
            pitch = (round_up(size, max(blocking.left.run, self.lanes)) // self.lanes | 1) * self.lanes
            return (pitch, 1) if blocking.left.along_depth else (1, pitch)
        assert isinstance(self.left, Load)
        return self.left.offset.stride(self.product.row), self.left.offset.stride(self.dot.depth)

    def tabulate(self, table: Value, span: _Span, stride: int | None) -> None:
        """The offsets of the left operand along a span, unless one table of multiples of `stride` serves all spans."""
        if stride is None and isinstance(self.left, Load):
            with self.code.loop(0, span.size) as points:
                self.axes[span.axis] = span.start + points.counter
                offset = self.offset(part_along(self.left.offset, span.axis))
                self.code.store(table.advanced(points.counter, "i64"), offset)

    def left_rows(self, rows: _Span, terms: _Span) -> Value:
        """The address to which the two tables are added."""
        vectors, strides = self.blocking.left, self.left_strides()
        if vectors:
            pitch = max(stride or 0 for stride in strides)
            packed = self.scratch(pitch * (self.blocking.chunk if vectors.along_depth else self.blocking.depth))
            along, lines = (terms, rows) if vectors.along_depth else (rows, terms)
            apart = line_pitch(self.left, rows.axis, terms.axis) if isinstance(self.left, Load) else None
            if isinstance(self.left, Load) and apart is not None and not vectors.along_depth:
                self.axes |= {rows.axis: rows.start, terms.axis: terms.start}
                source = self.address(self.left.slot, self.left.offset)
                call(self.code, Packing(self.element, False), packed, source, rows.size, terms.size, apart, pitch, 0)
            else:
                self.pack(
                    self.left, vectors, along, lines, lambda at, on: packed.advanced(at * pitch + on, self.element)
                )
            return packed
        assert isinstance(self.left, Load)
        offset = self.left.offset
        for span, stride in zip((rows, terms), strides):
            self.axes[span.axis] = span.start
            offset -= part_along(offset, span.axis) if stride is None else 0
        return self.address(self.left.slot, offset)

    def right_panels(self, columns: _Span, terms: _Span) -> tuple[Value, int, int]:
        """Their address, and how far apart they and their terms are."""
        right, vectors, blocking, width = self.right, self.blocking.right, self.blocking, self.width
        if not vectors:
            assert isinstance(right, Load)
            self.axes |= {columns.axis: columns.start, terms.axis: terms.start}
            return self.address(right.slot, right.offset), width, right.offset.stride(terms.axis) or 0
        pitch, count = blocking.depth * width, min(blocking.panels, self.whole) * width + blocking.rest
        packed = self.scratch(pitch * ceil_div(round_up(count, vectors.run), width))

        def place(term: Value, column: Value) -> Value:
            start = packed.advanced(term * width, self.element)
            return start.advanced(column // width * pitch + column % width, self.element)

        def copy(panels: Value, source: Value, count: Value, apart: int) -> None:
            packing = Packing(self.element, vectors.along_depth)
            call(self.code, packing, panels, source, count, terms.size, apart, width, pitch)

        along, lines = (terms, columns) if vectors.along_depth else (columns, terms)
        if blocking.tile.group > 1:
            self.pack_in_groups(packed, terms)
        elif isinstance(right, Load) and (apart := line_pitch(right, along.axis, lines.axis)) is not None:
            self.axes |= {columns.axis: columns.start, terms.axis: terms.start}
            copy(packed, self.address(right.slot, right.offset), columns.size, apart)
        elif vectors.along_depth:
            own = self.scratch(self.lanes * (apart := blocking.depth + self.lanes))
            with self.parts(columns, self.lanes) as (number, strip):
                self.pack(right, vectors, terms, strip, lambda line, at: own.advanced(line * apart + at, self.element))
                copy(place(self.zero, number * self.lanes), own, strip.size, apart)
        else:
            self.pack(right, vectors, columns, terms, place)
        return packed, pitch, width

    def pack_in_groups(self, packed: Value, terms: _Span) -> None:
        """The only panel, with a lane for each column and each member of a group of the left operand."""
        tile, column, depth = self.blocking.tile, self.product.column, self.dot.depth
        with self.code.loop(0, terms.size // tile.terms) as steps:
            term = self.index("term", terms.start + steps.counter * tile.terms, depth.extent - 1, tile.terms)
            for first in range(0, column.extent, self.lanes):
                lane = Axis("lane", min(self.lanes, column.extent - first))
                points = [{column: lane.as_index() + first, depth: term + n % tile.terms} for n in range(tile.group)]
                values = interleaved(self.read([substituting(x)(self.right) for x in points], lane, self.lanes))
                for at in range(0, lane.extent * tile.group, self.lanes):
                    place = packed.advanced(steps.counter * self.width + (first * tile.group + at), self.element)
                    self.code.store(place, values.shuffled(range(at, at + self.lanes)))

    def pack(
        self, factor: Scalar, vectors: Vectors, along: _Span, lines: _Span, place: Callable[[Value, Value], Value]
    ) -> None:
        """Stores the runs `along` each of `lines`, in the `place` of that line and point. Spare lanes hold anything."""
        code, run, lane = self.code, vectors.run, Axis("lane", vectors.lanes)
        with code.loop(0, lines.size) as down, self.parts(along, run) as (number, part):
            self.axes[lines.axis] = lines.start + down.counter
            start = self.index("run", part.start, along.axis.extent - 1, run)
            points = [start + lane.as_index() * vectors.period + phase for phase in range(vectors.period)]
            is_real = scalar.in_range(start // vectors.period + lane.as_index(), along.axis.extent // vectors.period)
            nodes = [only_where(is_real, substituting({along.axis: point})(factor)) for point in points]
            values = interleaved(self.read(nodes, lane, vectors.lanes))
            for at in range(0, run, self.lanes):
                vector = values.shuffled(range(at, at + self.lanes)) if run > self.lanes else values
                code.store(place(down.counter, number * run + at), vector)
