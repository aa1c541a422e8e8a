"""Products of float32 in which many factors are denormal.

An Intel processor takes over a hundred cycles to multiply such a number, but none extra to widen it. So a block is
sampled first, and one with many is summed in float64, where they are ordinary numbers and their products are exact.
"""

from typing import NamedTuple

from ofx.backends.cpu.codegen import llvm
from ofx.backends.cpu.codegen.builder import Function, Value
from ofx.backends.cpu.codegen.gemm import Block, multiply_add, pinned
from ofx.backends.cpu.codegen.helpers import first_lanes, whole_lanes

# The most terms that a block may have, and the rows whose sums stay in registers.
MOST_TERMS, _ROWS = 512, 4
# A block is sampled once in about so many multiplications, and is not worth it with fewer than these.
PERIOD, FEWEST_MULTIPLICATIONS = 2**22, 2**18
# A first look has a sample for so many multiplications. If it finds any, so many are taken in all.
_SPACING, _SAMPLES = 2**17, 256
# With more denormal among those, float64 is the quicker.
_MANY = 3
# Fractions of 2**32 whose multiples spread evenly over the rows, the terms and the columns together.
_STEPS = 0xD1B54A33, 0xABC98389, 0x8CB92BA7
_LEAST_NORMAL = 0x00800000


def are_slow() -> bool:
    """Arm's and AMD's processors multiply them at about full speed."""
    return not (llvm.host().is_arm or llvm.host().is_zen)


class _Panels(NamedTuple):
    """The right operand of a `Block`: its `columns`, in panels of `width` lanes, for a tile with those groups."""

    block: Block
    columns: Value
    width: Value
    terms: int
    band: int

    def vector(self, term: Value, column: Value) -> Value:
        """Zero past the last column."""
        code, block, lanes, group = term.code, self.block, whole_lanes("float"), self.terms * self.band
        start = block.right.advanced(column // self.width * block.panel_pitch + column % self.width * group, "float")
        start = start.advanced(term // self.terms * block.right_pitch, "float").advanced(term % self.terms, "float")
        mask = first_lanes((self.columns - column - 1) * group + 1, lanes * group)
        values = code.load(start, "float", lanes * group, mask)
        return values.shuffled(range(0, lanes * group, group)) if group > 1 else values


def _function(terms: int, band: int, **more: str) -> tuple[Function, Block, _Panels]:
    fields = {name: "ptr" if place < 5 else "i64" for place, name in enumerate(Block._fields)}
    code = Function(**fields, columns="i64", width="i64", **more)
    block = Block(*code.parameters[: len(fields)])
    columns, width = code.parameters[len(fields) :][:2]
    return code, block, _Panels(block, columns, width, terms, band)


def _left(block: Block, row: Value, term: Value) -> Value:
    code, pointer = row.code, block.left
    for table, at in (block.row_offsets, row), (block.term_offsets, term):
        pointer = pointer.advanced(code.load(table.advanced(at, "i64"), "i64"), "float")
    return code.load(pointer, "float")


class Sampling(NamedTuple):
    """Stores whether a block, which stands for `work` multiplications, has many. The samples never change."""

    terms: int
    band: int

    @property
    def name(self) -> str:
        return f"sample.denormals.{self.terms}x{self.band}"

    def function(self) -> Function:
        code, block, panels = _function(*self, work="i64", verdict="ptr")
        lanes, (work, verdict) = whole_lanes("float"), code.parameters[-2:]
        sizes = block.rows, block.depth, (panels.columns + (lanes - 1)) // lanes
        first = code.intrinsic("smin", work // _SPACING + 4, _SAMPLES // 4)
        with code.loop(0, _SAMPLES, [code.constant(0, "i64")]) as samples:
            number = samples.counter + 1
            row, term, vector = ((number * step & 0xFFFFFFFF) * size >> 32 for step, size in zip(_STEPS, sizes))
            factors = _left(block, row, term), panels.vector(term, vector * lanes)
            left, right = (code.any(((x.as_bits() & 0x7FFFFFFF) - 1).below(_LEAST_NORMAL - 1)) for x in factors)
            samples.updated = [found := samples.carries[0] + (left | right).resized("i64")]
            samples.stop = (found > _MANY) | (found.equals(0) & (number >= first))
        code.store(verdict, (samples.updated[0] > _MANY).resized("i64"))
        return code


class Widened(NamedTuple):
    """Does all the panels of a `Block` in float64."""

    terms: int
    band: int

    @property
    def name(self) -> str:
        return f"multiply.widened.{self.terms}x{self.band}"

    def function(self) -> Function:
        code, block, panels = _function(*self)
        lanes, slab = whole_lanes("float"), code.stack(8 * _ROWS * MOST_TERMS)
        with code.loop(0, (block.rows + (_ROWS - 1)) // _ROWS) as slabs:
            # Spare rows of the last slab repeat the last row.
            rows = [code.intrinsic("smin", slabs.counter * _ROWS + n, block.rows - 1) for n in range(_ROWS)]
            with code.loop(0, _ROWS) as down, code.loop(0, block.depth) as terms:
                row = code.intrinsic("smin", slabs.counter * _ROWS + down.counter, block.rows - 1)
                wide = _left(block, row, terms.counter).cast("fpext", "double")
                code.store(slab.advanced(terms.counter * _ROWS + down.counter, "double"), wide)
            with code.loop(0, (panels.columns + (lanes - 1)) // lanes) as across:
                column = across.counter * lanes
                mask = first_lanes(panels.columns - column, lanes)
                places = [block.result.advanced(row * block.result_pitch + column, "float") for row in rows]
                before = [code.load(x, "float", lanes, mask & block.first.equals(0), hoist=False) for x in places]
                starts = [half for x in before for half in _halves(x)]
                with code.loop(0, block.depth, starts) as terms:
                    rights, totals = _halves(panels.vector(terms.counter, column)), iter(terms.carries)
                    for n in range(_ROWS):
                        left = code.load(slab.advanced(terms.counter * _ROWS + n, "double"), "double", hoist=False)
                        terms.updated += map(pinned, [multiply_add(left, *pair) for pair in zip(rights, totals)])
                for place, low, high in zip(places, terms.updated[::2], terms.updated[1::2]):
                    code.store(place, low.shuffled(range(lanes), high).cast("fptrunc", "float"), mask)
        return code


def _halves(floats: Value) -> list[Value]:
    half = floats.lanes // 2
    return [floats.shuffled(range(start, start + half)).cast("fpext", "double") for start in (0, half)]
