"""A product with few rows as an LLVM function, which reads the large operand once, through its prologue.

for each block of columns:
    for each block of the depth:
        pack that part of the few rows
        for each tile: sum in registers, and add that to the block's sums
    run the epilogue on the sums
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ofx.backends.cpu.codegen.builder import Function, Value
from ofx.backends.cpu.codegen.contraction import ContractionRenderer, interleaved, lanes_of
from ofx.backends.cpu.codegen.gemm import multiply_add, pinned
from ofx.backends.cpu.codegen.substitution import substituting
from ofx.backends.cpu.codegen.thin_blocking import Blocking
from ofx.core.ir.index import ZERO, Axis, Index
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import Load, Scalar
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import Contraction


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
        self.rows = round_up(product.row.extent, blocking.rows)
        # The terms of a step along the depth, and the vectors in which the few rows have them.
        self.run, self.period = (
            (self.vectors.run, self.vectors.period) if self.vectors.along_depth else (self.vectors.lanes, 1)
        )
        # A little more than a row needs, so that rows do not meet in the sets of the cache.
        self.packed_pitch, self.sums_pitch = blocking.depth + self.run, round_up(blocking.width + 1, self.vectors.lanes)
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
        granule = blocking.lines * (1 if self.vectors.along_depth else self.vectors.run)
        n, multiple = self.product.column.extent, math.gcd(granule, self.product.column.extent)
        with code.loop(0, blocking.width // granule) as across, code.loop(0, self.rows // blocking.rows) as down:
            column = self.index("column", start + across.counter * granule, n - granule, multiple)
            tile = self.tile_along_depth if self.vectors.along_depth else self.tile_across
            packed = self.packed.advanced(down.counter * (blocking.rows * self.packed_pitch), self.element)
            sums = self.sums.advanced(
                down.counter * (blocking.rows * self.sums_pitch) + across.counter * granule, self.element
            )
            for row, parts in enumerate(tile(column, down.counter, packed, first, steps, rest)):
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
        self, column: Index, group: Value, packed: Value, first: Value, steps: int, rest: int
    ) -> list[list[Value]]:
        code, lanes, lines, depth = self.code, self.vectors.lanes, self.blocking.lines, self.dot.depth

        def add_step(sums: list[Value], number: Value | int, step: Value | None) -> list[Value]:
            terms, lane = self.terms(step)
            for part, term in enumerate(terms):
                points = [{self.product.column: column + line, depth: term} for line in range(lines)]
                if step and not part:
                    self.prefetch(points, lane, group, self.product.column, lines, 1)
                own = packed.advanced(number * self.run + part * lanes, self.element)
                sums = self.multiply_add(sums, own, lanes, self.read_at(self.right, points, lane))
            return sums

        with code.loop(0, steps, [code.constant(0, self.element, lanes)] * (self.blocking.rows * lines)) as along:
            along.updated = add_step(along.carries, along.counter, first + along.counter)
        totals = _across_lanes(self.as_sums(add_step(along.updated, steps, None) if rest else along.updated))
        starts = [divmod(row * lines, lanes) for row in range(self.blocking.rows)]
        return [[_run_of(totals[vector : vector + 2], place, lines)] for vector, place in starts]

    def tile_across(
        self, column: Index, group: Value, packed: Value, first: Value, steps: int, rest: int
    ) -> list[list[Value]]:
        code, (_, lanes, period), depth = self.code, self.vectors, self.dot.depth
        lane, count = Axis("lane", lanes), self.blocking.lines * period
        columns = [
            column + line * self.vectors.run + lane.as_index() * period + part
            for line in range(self.blocking.lines)
            for part in range(period)
        ]
        zeros = [code.constant(0, self.element, lanes)] * (self.blocking.rows * count)
        with code.loop(0, steps * self.run + rest, zeros) as along:
            term = self.index("term", first * self.run + along.counter, depth.extent - 1)
            points = [{self.product.column: each, depth: term} for each in columns]
            self.prefetch(points[::period], lane, group, depth, self.blocking.depth, self.vectors.run)
            rights = self.read_at(self.right, points, lane)
            along.updated = self.multiply_add(along.carries, packed.advanced(along.counter, self.element), 1, rights)
        runs = [interleaved(self.as_sums(along.updated[at : at + period])) for at in range(0, len(zeros), period)]
        return [runs[at : at + self.blocking.lines] for at in range(0, len(runs), self.blocking.lines)]

    def prefetch(
        self, points: Sequence[Mapping[Any, Index]], lane: Axis, group: Value, axis: Axis, ahead: int, columns: int
    ) -> None:
        """Asks for what is `ahead` along `axis` of `points`, which are so many `columns` apart.

        The tiles that read the same lines each ask for a share, so that memory is kept evenly busy.
        """
        share, column = ceil_div(len(points), self.rows // self.blocking.rows), self.product.column
        for load in in_order([self.right]):
            if not (isinstance(load, Load) and column in load.axes and (stride := load.offset.stride(axis))):
                continue
            apart = substituting({column: ZERO + columns})(load.offset) - substituting({column: ZERO})(load.offset)
            nodes = [substituting(point)(load) for point in points[:share]]
            evaluator = self.evaluator(lanes_of(nodes, lane))
            for node in nodes:
                if isinstance(node, Load) and evaluator.lanes.stride(node.offset) == 1:
                    evaluator.evaluate([node.offset])
                    evaluator.access.prefetch(node, group * (share * apart.offset) + ahead * stride, locality=2)

    def epilogue(self, start: Value, wanted: Value | None) -> None:
        """Columns before `wanted` are another block's too, which matters if the results replace what they read."""
        width, lanes = self.blocking.width, min(self.vectors.lanes, self.blocking.width)
        new = wanted if self.product.column.extent % width or width % lanes else None
        with self.code.loop(0, self.product.row.extent) as rows:
            self.axes[self.product.row] = rows.counter
            sums = self.sums.advanced(rows.counter * self.sums_pitch, self.element)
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
