"""Helpers that copy matrices to scratch memory and back, with neighbouring columns, or else lines, in the lanes."""

from collections.abc import Iterator
from typing import NamedTuple

from ofx.backends.cpu.codegen.builder import Function, Value
from ofx.backends.cpu.codegen.helpers import first_lanes, masks_freely, whole_lanes


class Packing(NamedTuple):
    """Copies `columns` by `depth` of a plain matrix to panels that are `width` wide and `panel_pitch` apart.

    One that runs `along_depth` is transposed square by square, and its panels must have room for the last square.
    """

    element: str
    along_depth: bool

    @property
    def name(self) -> str:
        return f"{'transpose' if self.along_depth else 'pack'}.{self.element}"

    def function(self) -> Function:
        sizes = dict.fromkeys(("columns", "depth", "source_pitch", "width", "panel_pitch"), "i64")
        code, element, lanes = Function(panels="ptr", source="ptr", **sizes), self.element, whole_lanes(self.element)
        panels, source, columns, depth, source_pitch, width, panel_pitch = code.parameters

        with code.loop(0, (columns + width - 1) // width) as across:
            panel, first = panels.advanced(across.counter * panel_pitch, element), across.counter * width
            count = code.intrinsic("smin", columns - first, width)
            if not self.along_depth:
                with code.loop(0, depth) as terms:
                    line = source.advanced(first + terms.counter * source_pitch, element)
                    for at, mask in _each_vector(count, lanes):
                        vector = code.load(line.advanced(at, element), element, lanes, mask, hoist=False)
                        code.store(panel.advanced(terms.counter * width + at, element), vector)
                return code
            with code.loop(0, (count + (lanes - 1)) // lanes) as strips:
                # Spare lanes repeat the last column.
                at = strips.counter * lanes
                lines = [code.intrinsic("smin", first + at + line, columns - 1) * source_pitch for line in range(lanes)]
                for term, mask in _each_vector(depth, lanes):
                    corner, place = source.advanced(term, element), panel.advanced(term * width + at, element)
                    square = [code.load(corner.advanced(x, element), element, lanes, mask, hoist=False) for x in lines]
                    for step, vector in enumerate(_transposed(square)):
                        code.store(place.advanced(width * step, element), vector)
        return code


class Unpacking(NamedTuple):
    """Writes the lanes of the vectors that `places` number, which fill whole squares, as `rows` rows of a matrix."""

    element: str

    @property
    def name(self) -> str:
        return f"unpack.{self.element}"

    def function(self) -> Function:
        code, element = Function(matrix="ptr", source="ptr", places="ptr", rows="i64", length="i64"), self.element
        (matrix, source, places, rows, length), lanes = code.parameters, whole_lanes(element)
        for start, mask in _each_vector(length, lanes):
            at = [code.load(places.advanced(start + line, "i64"), "i64") * lanes for line in range(lanes)]
            square = _transposed([code.load(source.advanced(x, element), element, lanes, hoist=False) for x in at])
            # Spare lanes go to the last row, before its own does.
            for row in reversed(range(lanes)):
                offset = code.intrinsic("smin", row, rows - 1) * length
                code.store(matrix.advanced(start, element).advanced(offset, element), square[row], mask)
        return code


def _each_vector(count: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Has its body written for the start of each vector of `count` elements, and its mask."""
    code = count.code
    with code.loop(0, (count + (lanes - 1)) // lanes) as vectors:
        start = vectors.counter * lanes
        is_whole, mask = count - start >= lanes, first_lanes(code.intrinsic("smin", count - start, lanes), lanes)
        for condition, own in [(None, mask)] if masks_freely() else [(is_whole, None), (~is_whole, mask)]:
            with code.when(condition):
                yield start, own


def _transposed(square: list[Value]) -> list[Value]:
    """Each round swaps one bit of the row's number with that bit of the lane's."""
    side, bit = len(square), 1
    while bit < side:
        square = [
            square[row & ~bit].shuffled(
                [(lane & ~bit | row & bit) + side * bool(lane & bit) for lane in range(side)], square[row | bit]
            )
            for row in range(side)
        ]
        bit *= 2
    return square
