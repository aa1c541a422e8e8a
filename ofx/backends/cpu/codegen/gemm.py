"""The innermost loops of products."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ofx.backends.cpu.codegen import llvm
from ofx.backends.cpu.codegen.builder import BITS, Function, Value
from ofx.backends.cpu.codegen.helpers import each_vector, first_lanes, masks_freely, transposed, whole_lanes

# In the control register: flush results to zero, and read denormals as zero.
_FLUSHING_BITS = 0x8040


def multiply_add(left: Value, right: Value, total: Value) -> Value:
    return left.code.intrinsic("fma", left, right, total) if llvm.host().has_fma else left * right + total


def _pinned(vector: Value) -> Value:
    """`vector`, computed before anything that follows. In LLVM's own order, a full tile of sums may be spilled."""
    register = "w" if llvm.host().is_arm else "v"
    text = f'call {vector.type} asm sideeffect "", "={register},0"({vector})'
    return vector.code.effect(vector.element, vector.lanes, text)


@contextmanager
def without_denormals(code: Function) -> Iterator[None]:
    """Has an x86 processor take denormal floats for zero. It needs 100 times as long to multiply one otherwise."""
    if llvm.host().is_arm:
        yield
        return
    saved, changed = code.stack(4), code.stack(4)
    code.do(code.call("llvm.x86.sse.stmxcsr", "void", saved))
    code.store(changed, code.load(saved, "i32", hoist=False) | _FLUSHING_BITS)
    code.do(code.call("llvm.x86.sse.ldmxcsr", "void", changed))
    yield
    code.do(code.call("llvm.x86.sse.ldmxcsr", "void", saved))


class Block(NamedTuple):
    """`rows` by `panels` of a result, to which `depth` more terms are added unless they are the `first`.

    The left operand's elements are at the sums of two tables of offsets. The right one's panels are dense across.
    """

    result: Value
    left: Value
    row_offsets: Value
    term_offsets: Value
    right: Value
    rows: Value | int
    panels: Value | int
    depth: Value | int
    first: Value | int
    result_pitch: Value | int
    panel_pitch: Value | int
    right_pitch: Value | int
    last_lanes: Value | int


class Microkernel(NamedTuple):
    """Does a `Block` in tiles of `rows` by `vectors`, whose sums stay in registers.

    A slab of rows stays in the first-level cache while it meets each panel. Masks keep to the `last_lanes`.
    Sums of integers are taken from factors that are floats.
    """

    sum_element: str
    rows: int
    vectors: int
    masks_stores: bool
    masks_loads: bool

    @property
    def name(self) -> str:
        masks = ".stores" * self.masks_stores + ".loads" * self.masks_loads
        return f"multiply.{self.sum_element}.{self.rows}x{self.vectors}{masks}"

    def function(self) -> Function:
        code = Function(**{name: "ptr" if place < 5 else "i64" for place, name in enumerate(Block._fields)})
        result, left, row_offsets, term_offsets, right, rows, panels, depth, first, *pitches, last = code.parameters
        (result_pitch, panel_pitch, right_pitch), element, lanes = (
            pitches,
            "float" if self.sum_element == "i32" else self.sum_element,
            whole_lanes(self.sum_element),
        )
        nothing = code.table([0] * (self.vectors * lanes * BITS[element] // 64))

        def vectors_at(pointer: Value, is_masked: bool) -> list[tuple[Value, Value | None]]:
            masks = [*[None] * (self.vectors - 1), first_lanes(last, lanes) if is_masked else None]
            return [(pointer.advanced(vector * lanes, element), mask) for vector, mask in enumerate(masks)]

        with without_denormals(code), code.loop(0, (rows + (self.rows - 1)) // self.rows) as slabs:
            # Spare rows of the last slab repeat the last row.
            own = [code.intrinsic("smin", slabs.counter * self.rows + row, rows - 1) for row in range(self.rows)]
            lines = [left.advanced(code.load(row_offsets.advanced(row, "i64"), "i64"), element) for row in own]
            with code.loop(0, panels) as across:
                panel = right.advanced(across.counter * panel_pitch, element)
                zeros = [code.constant(0, element, lanes)] * (self.rows * self.vectors)
                with code.loop(0, depth, zeros) as terms:
                    places = vectors_at(panel.advanced(terms.counter * right_pitch, element), self.masks_loads)
                    rights = [code.load(place, element, lanes, mask) for place, mask in places]
                    offset, totals = code.load(term_offsets.advanced(terms.counter, "i64"), "i64"), iter(terms.carries)
                    for line in lines:
                        factor = code.load(line.advanced(offset, element), element)
                        terms.updated += map(_pinned, [multiply_add(factor, *pair) for pair in zip(rights, totals)])
                corner = result.advanced(across.counter * (self.vectors * lanes), element)
                starts = [corner.advanced(row * result_pitch, element) for row in own]
                # All rows are read before any is written, since the spare ones are the same as another.
                olds = [vectors_at(code.select(first.equals(1), nothing, start), self.masks_stores) for start in starts]
                sums = [
                    total.cast("fptosi", self.sum_element)
                    + code.load(place, self.sum_element, lanes, mask, hoist=False)
                    for total, (place, mask) in zip(terms.updated, itertools.chain(*olds))
                ]
                places = [place for start in starts for place in vectors_at(start, self.masks_stores)]
                for total, (place, mask) in zip(sums, places):
                    code.store(place, total, mask)
        return code


def microkernel(
    element: str, rows: int, vectors: int, masks_stores: bool = False, masks_loads: bool = False
) -> Microkernel:
    """Where a masked store costs nothing, one function serves for both."""
    return Microkernel(element, rows, vectors, masks_stores or masks_freely(), masks_loads)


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
                    for at, mask in each_vector(count, lanes):
                        vector = code.load(line.advanced(at, element), element, lanes, mask, hoist=False)
                        code.store(panel.advanced(terms.counter * width + at, element), vector)
                return code
            with code.loop(0, (count + (lanes - 1)) // lanes) as strips:
                # Spare lanes repeat the last column.
                at = strips.counter * lanes
                lines = [code.intrinsic("smin", first + at + line, columns - 1) * source_pitch for line in range(lanes)]
                for term, mask in each_vector(depth, lanes):
                    corner, place = source.advanced(term, element), panel.advanced(term * width + at, element)
                    square = [code.load(corner.advanced(x, element), element, lanes, mask, hoist=False) for x in lines]
                    for step, vector in enumerate(transposed(square)):
                        code.store(place.advanced(width * step, element), vector)
        return code
