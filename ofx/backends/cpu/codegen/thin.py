"""A product with few rows as an LLVM function, which reads the large operand once, through its prologue.

for each block of columns:
    for each block of the depth:
        pack that part of the few rows
        for each tile: sum in registers, and add that to the block's sums
    run the epilogue on the sums
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ofx.backends.cpu.codegen.access import PAGE_BYTES
from ofx.backends.cpu.codegen.builder import Function, Value
from ofx.backends.cpu.codegen.contraction import ContractionRenderer, in_words, interleaved, lanes_of
from ofx.backends.cpu.codegen.gemm import multiply_add, pinned
from ofx.backends.cpu.codegen.substitution import substituting
from ofx.backends.cpu.codegen.thin_blocking import LIGHT_ROWS, Blocking
from ofx.core.ir.index import ZERO, Axis, Index
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import Load, Scalar
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import Contraction

# Prefetching keeps this many tiles ahead across the columns. Along the depth it follows this many pages, each of up to
# so many lines.
_TILES_AHEAD, _STREAMS, _MOST_JOINED = 4, 6, 8


def render_thin(product: Contraction, blocking: Blocking, *, in_place: bool) -> Function:
    renderer = _Renderer(product, blocking)
    code, n = renderer.code, product.column.extent
    _, begin, end = code.parameters
    with code.loop(begin, end) as units:
        blocks = ceil_div(n, blocking.width)
        renderer.axes[product.batch] = units.counter // blocks
        wanted = units.counter % blocks * blocking.width
        start = code.intrinsic("smin", wanted, n - blocking.width)
        renderer.sum_block(start)
        renderer.epilogue(start, wanted if in_place else None)
    return code


class _Renderer(ContractionRenderer):
    def __init__(self, product: Contraction, blocking: Blocking) -> None:
        super().__init__(product)
        self.blocking, self.vectors = blocking, blocking.vectors
        if self.vectors.period > 1:
            self.right = in_words(self.right, product.column)
        self.groups = ceil_div(product.row.extent, blocking.rows)
        self.rows = self.groups * blocking.rows
        # The terms of a step along the depth, and the vectors in which the few rows have them.
        self.run, self.period = (
            (self.vectors.run, self.vectors.period) if self.vectors.along_depth else (self.vectors.lanes, 1)
        )
        self.granule = blocking.lines * (1 if self.vectors.along_depth else self.vectors.run)
        self.tiles = ceil_div(blocking.width, self.granule)
        # A little more than a row needs, so that rows do not meet in the sets of the cache.
        self.packed_pitch, self.sums_pitch = (
            blocking.depth + self.run,
            round_up(self.tiles * self.granule + 1, self.vectors.lanes),
        )
        self.packed, self.sums = (
            self.code.stack(self.rows * pitch * self.dot.dtype.itemsize)
            for pitch in (self.packed_pitch, self.sums_pitch)
        )

    def read_at(self, factor: Scalar, points: Sequence[Mapping[Any, Index]], lane: Axis) -> list[Value]:
        return self.read([substituting(point)(factor) for point in points], lane, self.vectors.lanes)

    def terms(self, step: Value | None) -> tuple[list[Index], Axis]:
        """The depths in each vector of a step, or with None in those of the rest that fills no step."""
        whole, rest = divmod(self.dot.depth.extent, self.run)
        lane = Axis("lane", self.vectors.lanes if step else rest // self.period)
        first = (self.index("step", step, whole - 1) if step else ZERO + whole) * self.run
        return [first + lane.as_index() * self.period + part for part in range(self.period)], lane

    # The sums.

    def sum_block(self, start: Value) -> None:
        code, lanes, steps = self.code, self.vectors.lanes, self.blocking.depth // self.run
        with code.loop(0, self.rows * self.sums_pitch // lanes) as clearing:
            code.store(
                self.sums.advanced(clearing.counter * lanes, self.element), code.constant(0, self.element, lanes)
            )
        whole, rest = divmod(self.dot.depth.extent, self.run)
        if blocks := (whole - bool(rest)) // steps:
            with code.loop(0, blocks) as down:
                self.add_terms(start, down.counter * steps, steps, 0)
        if last := whole - blocks * steps:
            self.add_terms(start, code.constant(blocks * steps, "i64"), last, rest)

    def add_terms(self, start: Value, first: Value, steps: int, rest: int) -> None:
        """Adds `steps` steps from the `first` on, and then `rest` more terms."""
        code, blocking = self.code, self.blocking
        with code.loop(0, self.rows) as rows:
            # Spare rows of the last tile repeat the last row.
            self.axes[self.product.row] = code.intrinsic("smin", rows.counter, self.product.row.extent - 1)
            packed = self.packed.advanced(rows.counter * self.packed_pitch, self.element)
            with code.loop(0, steps) as along:
                self.pack(packed.advanced(along.counter * self.run, self.element), first + along.counter)
            if rest:
                self.pack(packed.advanced(steps * self.run, self.element), None)
        n, granule = self.product.column.extent, self.granule
        with code.loop(0, self.tiles) as across, code.loop(0, self.groups) as down:
            place = across.counter * granule
            place = code.intrinsic("smin", place, blocking.width - granule) if blocking.width % granule else place
            column = self.index("column", start + place, n - granule, math.gcd(granule, n))
            tile = self.tile_along_depth if self.vectors.along_depth else self.tile_across
            packed = self.packed.advanced(down.counter * (blocking.rows * self.packed_pitch), self.element)
            sums = self.sums.advanced(
                down.counter * (blocking.rows * self.sums_pitch) + across.counter * granule, self.element
            )
            for row, parts in enumerate(tile(column, across.counter, down.counter, packed, first, steps, rest)):
                pointer = sums.advanced(row * self.sums_pitch, self.element)
                for part in parts:
                    code.store(pointer, part + code.load(pointer, self.sum_element, part.lanes, hoist=False))
                    pointer = pointer.advanced(part.lanes, self.element)

    def pack(self, pointer: Value, step: Value | None) -> None:
        terms, lane = self.terms(step)
        for part, value in enumerate(self.read_at(self.left, [{self.dot.depth: term} for term in terms], lane)):
            self.code.store(pointer.advanced(part * self.vectors.lanes, self.element), value)

    def multiply_add(self, sums: Sequence[Value], packed: Value, lanes: int, rights: Sequence[Value]) -> list[Value]:
        code, updated, before = self.code, list[Value](), iter(sums)
        for row in range(self.blocking.rows):
            left = code.load(packed.advanced(row * self.packed_pitch, self.element), self.element, lanes, hoist=False)
            updated += map(pinned, [multiply_add(left, right, total) for right, total in zip(rights, before)])
        return updated

    def as_sums(self, totals: Sequence[Value]) -> list[Value]:
        return [total.cast("fptosi", self.sum_element) for total in totals]

    def tile_along_depth(
        self, column: Index, number: Value, group: Value, packed: Value, first: Value, steps: int, rest: int
    ) -> list[list[Value]]:
        code, lanes, lines, depth = self.code, self.vectors.lanes, self.blocking.lines, self.dot.depth

        def ahead(per_line: int, per_step: int, itemsize: int) -> Iterator[Value]:
            """Lines of the next band of tiles, which past the last is among the next terms.

            A tile with all the rows takes them a page apart, since the processor's own prefetcher follows each page.
            """
            joined = min(ceil_div(PAGE_BYTES, max(per_line * itemsize, 1)), _MOST_JOINED)
            band, share = ceil_div(_STREAMS * joined, lines), ceil_div(lines, self.groups)
            apart = band if self.groups == 1 else 1
            turn = number % apart
            wraps = (number - turn + band >= self.tiles) & (first + steps < depth.extent // self.run)
            onward = wraps.resized("i64") * (steps * per_step - self.tiles * lines * per_line)
            for own in range(share):
                line = code.intrinsic("smin", group * share + own, lines - 1)
                yield ((band - turn) * lines + line * apart + turn) * per_line + onward

        def add_step(sums: list[Value], at: Value | int, step: Value | None) -> list[Value]:
            terms, lane = self.terms(step)
            for part, term in enumerate(terms):
                points = [{self.product.column: column + line, depth: term} for line in range(lines)]
                if step and not part:
                    self.prefetch(points[0], lane, ahead)
                own = packed.advanced(at * self.run + part * lanes, self.element)
                sums = self.multiply_add(sums, own, lanes, self.read_at(self.right, points, lane))
            return sums

        with code.loop(0, steps, [code.constant(0, self.element, lanes)] * (self.blocking.rows * lines)) as along:
            along.updated = add_step(along.carries, along.counter, first + along.counter)
        totals = _across_lanes(self.as_sums(add_step(along.updated, steps, None) if rest else along.updated))
        starts = [divmod(row * lines, lanes) for row in range(self.blocking.rows)]
        return [[_run_of(totals[vector : vector + 2], place, lines)] for vector, place in starts]

    def tile_across(
        self, column: Index, number: Value, group: Value, packed: Value, first: Value, steps: int, rest: int
    ) -> list[list[Value]]:
        code, (_, lanes, period), depth = self.code, self.vectors, self.dot.depth
        lane, count = Axis("lane", lanes), self.blocking.lines * period
        columns = [
            column + line * self.vectors.run + lane.as_index() * period + part
            for line in range(self.blocking.lines)
            for part in range(period)
        ]
        zeros = [code.constant(0, self.element, lanes)] * (self.blocking.rows * count)

        def ahead(per_line: int, per_block: int, _: int) -> list[Value]:
            """A tile a little further on, which past the last is among the next terms."""
            later, share = number + min(_TILES_AHEAD, self.tiles), ceil_div(self.blocking.lines, self.groups)
            line = (later % self.tiles - number) * self.blocking.lines + group * share
            return [(line + own) * per_line + later // self.tiles * per_block for own in range(share)]

        with code.loop(0, steps * self.run + rest, zeros) as along:
            term = self.index("term", first * self.run + along.counter, depth.extent - 1)
            points = [{self.product.column: each, depth: term} for each in columns]
            self.prefetch(points[0], lane, ahead)
            rights = self.read_at(self.right, points, lane)
            along.updated = self.multiply_add(along.carries, packed.advanced(along.counter, self.element), 1, rights)
        runs = [interleaved(self.as_sums(along.updated[at : at + period])) for at in range(0, len(zeros), period)]
        return [runs[at : at + self.blocking.lines] for at in range(0, len(runs), self.blocking.lines)]

    def prefetch(
        self, point: Mapping[Any, Index], lane: Axis, distances: Callable[[int, int, int], Iterable[Value]]
    ) -> None:
        """Asks for what lies at `distances` from `point`, given those of a line and of a step, and an element's bytes.

        The tiles that read the same lines each ask for a share, so that memory is kept evenly busy.
        """
        locality = 2 if self.vectors.along_depth and self.rows > LIGHT_ROWS else 3
        for load in in_order([self.right]):
            if not (isinstance(load, Load) and self.product.column in load.axes):
                continue
            evaluator = self.evaluator(lanes_of([node := substituting(point)(load)], lane))
            if isinstance(node, Load) and evaluator.lanes.stride(node.offset) == 1:
                evaluator.evaluate([node.offset])
                units = (
                    self.granule // self.blocking.lines,
                    self.run if self.vectors.along_depth else self.blocking.depth,
                )
                ends = [
                    [substituting({axis: ZERO + at})(load.offset) for at in (unit, 0)]
                    for axis, unit in zip((self.product.column, self.dot.depth), units)
                ]
                per_line, per_step = ((far - near).offset for far, near in ends)
                for distance in distances(per_line, per_step, load.dtype.itemsize):
                    evaluator.access.prefetch(node, distance, locality)

    def epilogue(self, start: Value, wanted: Value | None) -> None:
        """Columns before `wanted` are another block's too, which matters if the results replace what they read."""
        code, width, lanes = self.code, self.blocking.width, min(self.vectors.lanes, self.blocking.width)
        new = wanted if self.product.column.extent % width or width % lanes else None
        with self.code.loop(0, self.product.row.extent) as rows:
            self.axes[self.product.row] = rows.counter
            sums = self.sums.advanced(rows.counter * self.sums_pitch, self.element)
            if width % self.granule:  # The last tile overlaps the one before, and has kept its sums apart.
                last = code.load(
                    sums.advanced(width // self.granule * self.granule, self.element),
                    self.sum_element,
                    self.granule,
                    hoist=False,
                )
                code.store(sums.advanced(width - self.granule, self.element), last)
            self.finish_row(sums, start, self.code.constant(width, "i64"), lanes, width, new)


def _across_lanes(vectors: list[Value]) -> list[Value]:
    """The sum of each vector, in the lanes of as few vectors."""
    lanes = vectors[0].lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = list(zip(vectors[::2], [*vectors[1::2], None]))
        vectors = [a.shuffled(range(0, 2 * lanes, 2), b) + a.shuffled(range(1, 2 * lanes, 2), b) for a, b in pairs]
    return vectors


def _run_of(vectors: Sequence[Value], first: int, count: int) -> Value:
    return vectors[0].lane(first) if count == 1 else vectors[0].shuffled(range(first, first + count), vectors[-1])
