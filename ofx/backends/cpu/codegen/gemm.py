"""The innermost loops of products."""

import operator
from typing import NamedTuple

from ofx.backends.cpu.codegen import llvm
from ofx.backends.cpu.codegen.builder import BITS, Function, Value
from ofx.backends.cpu.codegen.helpers import first_lanes, masks_freely, whole_lanes


def multiply_add(left: Value, right: Value, total: Value) -> Value:
    return left.code.intrinsic("fma", left, right, total) if llvm.host().has_fma else left * right + total


def pinned(vector: Value) -> Value:
    """`vector`, computed before anything that follows. In LLVM's own order, a full tile of sums may be spilled."""
    register = "w" if llvm.host().is_arm else "v"
    text = f'call {vector.type} asm sideeffect "", "={register},0"({vector})'
    return vector.code.effect(vector.element, vector.lanes, text)


class Block(NamedTuple):
    """`rows` by `panels` of a result, to which `depth` more terms are added unless they are the `first`.

    The left operand's elements are at the sums of two tables of offsets. The right one's panels are dense across.
    """

    result: Value
    left: Value
    row_offsets: Value
    term_offsets: Value
    right: Value
    rows: Value
    panels: Value
    depth: Value
    first: Value
    result_pitch: Value
    panel_pitch: Value
    right_pitch: Value
    last_lanes: Value


class Tile(NamedTuple):
    """The sums that stay in registers: `rows` by `vectors`.

    For a result with few columns, each load of the left operand gives several neighbouring `terms`, or else all of a
    `band` of rows, which then counts as one. A panel has as many lanes side by side for each column.
    """

    rows: int
    vectors: int
    terms: int = 1
    band: int = 1

    @property
    def group(self) -> int:
        return self.terms * self.band


class Microkernel(NamedTuple):
    """Does a `Block` tile by tile. A slab of rows stays in the first-level cache while it meets each panel.

    Masks keep to the `last_lanes`. Sums of integers are taken from factors that are floats.
    """

    sum_element: str
    tile: Tile
    masks_stores: bool
    masks_loads: bool

    @property
    def name(self) -> str:
        masks = ".stores" * self.masks_stores + ".loads" * self.masks_loads
        return f"multiply.{self.sum_element}.{'x'.join(map(str, self.tile))}{masks}"

    @property
    def element(self) -> str:
        return "float" if self.sum_element == "i32" else self.sum_element

    def function(self) -> Function:
        code = Function(**{name: "ptr" if place < 5 else "i64" for place, name in enumerate(Block._fields)})
        block, tile, element, lanes = Block(*code.parameters), self.tile, self.element, whole_lanes(self.element)
        bands = block.rows // tile.band
        with code.loop(0, (bands + (tile.rows - 1)) // tile.rows) as slabs:
            # Spare rows of the last slab repeat the last row.
            rows = [
                code.intrinsic("smin", slabs.counter * tile.rows + n, bands - 1) * tile.band for n in range(tile.rows)
            ]
            lines = [block.left.advanced(code.load(block.row_offsets.advanced(n, "i64"), "i64"), element) for n in rows]
            with code.loop(0, block.panels) as across:
                sums = self._sums(block, lines, block.right.advanced(across.counter * block.panel_pitch, element))
                corner = block.result.advanced(across.counter * (tile.vectors * lanes), element)
                offsets = [(row + n) * block.result_pitch for row in rows for n in range(tile.band)]
                self._add(block, [corner.advanced(offset, element) for offset in offsets], sums)
        return code

    def _vectors(self, block: Block, start: Value, count: int, is_masked: bool) -> list[tuple[Value, Value | None]]:
        lanes = whole_lanes(self.element)
        masks = [*[None] * (count - 1), first_lanes(block.last_lanes, lanes) if is_masked else None]
        return [(start.advanced(vector * lanes, self.element), mask) for vector, mask in enumerate(masks)]

    def _sums(self, block: Block, lines: list[Value], panel: Value) -> list[list[Value]]:
        """The vectors of each row."""
        code, tile, element, lanes = panel.code, self.tile, self.element, whole_lanes(self.element)
        zeros = [code.constant(0, element, lanes)] * (tile.rows * tile.vectors)
        with code.loop(0, block.depth // tile.terms, zeros, is_tight=True) as steps:
            start, totals = panel.advanced(steps.counter * block.right_pitch, element), iter(steps.carries)
            places = self._vectors(block, start, tile.vectors, self.masks_loads)
            rights = [code.load(place, element, lanes, mask) for place, mask in places]
            offset = code.load(block.term_offsets.advanced(steps.counter * tile.terms, "i64"), "i64")
            for line in lines:
                left = code.load(line.advanced(offset, element), element, tile.group)
                left = left.shuffled([lane % tile.group for lane in range(lanes)]) if tile.group > 1 else left
                steps.updated += map(pinned, [multiply_add(left, *pair) for pair in zip(rights, totals)])
        rows = [steps.updated[at : at + tile.vectors] for at in range(0, len(zeros), tile.vectors)]
        for _ in range(tile.terms.bit_length() - 1):
            rows = [list(map(operator.add, *_dealt(row, 2))) for row in rows]
        return [part for row in rows for part in _dealt(row, tile.band)]

    def _add(self, block: Block, starts: list[Value], sums: list[list[Value]]) -> None:
        """All rows are read before any is written, since the spare ones are the same as another."""
        code, count, lanes = block.result.code, len(sums[0]), whole_lanes(self.element)
        nothing, totals = code.table([0] * (count * lanes * BITS[self.element] // 64)), []
        for start, row in zip(starts, sums):
            before = self._vectors(block, code.select(block.first.equals(1), nothing, start), count, self.masks_stores)
            for total, (place, mask) in zip(row, before):
                old = code.load(place, self.sum_element, lanes, mask, hoist=False)
                totals.append(total.cast("fptosi", self.sum_element) + old)
        places = [place for start in starts for place in self._vectors(block, start, count, self.masks_stores)]
        for total, (place, mask) in zip(totals, places):
            code.store(place, total, mask)


def _dealt(vectors: list[Value], hands: int) -> list[list[Value]]:
    """The lanes of `vectors`, dealt in turn to so many lists of vectors."""
    if hands == 1:
        return [vectors]
    pairs, lanes = list(zip(vectors[::2], [*vectors[1::2], None])), vectors[0].lanes
    even, odd = (_dealt([a.shuffled(range(at, 2 * lanes, 2), b) for a, b in pairs], hands // 2) for at in (0, 1))
    return [hand for both in zip(even, odd) for hand in both]


def microkernel(element: str, tile: Tile, masks_stores: bool = False, masks_loads: bool = False) -> Microkernel:
    """Where a masked store costs nothing, one function serves for both."""
    return Microkernel(element, tile, masks_stores or masks_freely(), masks_loads)
