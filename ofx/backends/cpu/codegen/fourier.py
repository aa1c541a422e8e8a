"""Fourier transforms of the lines of matrices, as an LLVM function. A unit of work has a line in each lane."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ofx.backends.cpu.codegen import butterflies
from ofx.backends.cpu.codegen.builder import Function, Value
from ofx.backends.cpu.codegen.contraction import interleaved
from ofx.backends.cpu.codegen.helpers import Rendered, call, first_lanes, whole_lanes
from ofx.backends.cpu.codegen.operations import element_of
from ofx.backends.cpu.codegen.packing import Packing, Unpacking
from ofx.compiler.planning.plan import Routine
from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType
from ofx.kernel.sizes import ceil_div, prime_factors, round_up
from ofx.lax.primitives.fourier import FftType


def render_fourier(step: Routine) -> Rendered:
    renderer = _Renderer(step.operands[0].type, step.results[0].type, **step.params)
    renderer.body()
    each = sum(4 * math.log2(radix) + radix * (radix not in butterflies.WRITTEN_OUT) for radix in renderer.radices)
    return Rendered(renderer.code, renderer.units, renderer.units * renderer.points * (each + 20))


def _radices(n: int) -> list[int]:
    radices = []
    for radix in butterflies.WRITTEN_OUT:
        while n % radix == 0 and (radix, n % 32) != (8, 16):
            radices.append(radix)
            n //= radix
    return radices + prime_factors(n)


def _roots(count: int, n: int) -> np.ndarray:
    """The first of the `n` roots of unity, clockwise. Those on an axis are exact."""
    roots = np.exp(-2j * np.pi * np.arange(count) / n)
    return np.where(4 * np.arange(count) % n == 0, roots.round(), roots)


class _Renderer:
    def __init__(
        self, operand: ArrayType, result: ArrayType, *, kind: FftType, n: int, reads_rows: bool, writes_rows: bool
    ) -> None:
        self.operand, self.result, self.kind, self.n = operand, result, kind, n
        self.reads_rows, self.writes_rows = reads_rows, writes_rows
        self.code, self.real = Function(frame="ptr", begin="i64", end="i64"), dtypes.real_part(operand.dtype)
        self.element = element_of(self.real)
        self.lanes, self.lines = whole_lanes(self.element), operand.shape[1 if reads_rows else 2]
        self.units = operand.shape[0] * ceil_div(self.lines, self.lanes)
        # A real line of even length is taken as half as many complex numbers.
        self.is_paired = kind in (FftType.RFFT, FftType.IRFFT) and n % 2 == 0
        self.points = n // 2 if self.is_paired else n
        self.radices = _radices(self.points)
        self.zero = self.code.constant(0, self.element, self.lanes)

    def scratch(self) -> Value:
        return self.code.stack(round_up(2 * self.points + 2, self.lanes) * self.lanes * self.real.itemsize)

    def vector(self, scratch: Value, number: Value | int) -> Value:
        return scratch.advanced(number * self.lanes, self.element)

    def get(self, scratch: Value, number: Value | int) -> Value:
        return self.code.load(self.vector(scratch, number), self.element, self.lanes, hoist=False)

    def put(self, scratch: Value, number: Value | int, value: Value) -> None:
        self.code.store(self.vector(scratch, number), value)

    def complex_table(self, values: np.ndarray) -> Value:
        return self.code.table(values.astype(f"c{2 * self.real.itemsize}").view(np.int64).tolist())

    def body(self) -> None:
        code, groups = self.code, ceil_div(self.lines, self.lanes)
        with code.loop(code.parameters[1], code.parameters[2]) as units:
            self.matrix, self.first = units.counter // groups, units.counter % groups * self.lanes
            self.count = code.intrinsic("smin", self.lines - self.first, self.lanes)
            self.read(lines := self.scratch())
            lines, places = self.transformed(lines)
            is_real = self.kind == FftType.IRFFT and not self.is_paired
            self.write(lines, [2 * place + part for place in places for part in range(2 - is_real)])

    def transformed(self, lines: Value) -> tuple[Value, Sequence[int]]:
        """Scratch memory, and the places in it of the result's complex numbers."""
        n, half = self.n, self.n // 2
        if self.kind == FftType.RFFT and self.is_paired:
            return self.real_spectrum(lines), range(half + 1)
        if self.kind == FftType.RFFT:
            lines = self.as_complex(lines)
            return lines, self.stages(lines)[: half + 1]
        if self.kind == FftType.IRFFT:
            # A frequency that is its own mirror image has no imaginary part.
            for frequency in (0, half) if self.is_paired else (0,):
                self.put(lines, 2 * frequency + 1, self.zero)
            if self.is_paired:
                lines = self.untangled(lines, range(half + 1), 1j * _roots(half, n).conj(), 1)
            elif half:
                self.mirror(lines)
        return lines, self.stages(lines)

    def real_spectrum(self, pairs: Value) -> Value:
        places = self.stages(pairs)
        spectrum = self.untangled(pairs, [*places, 0], -1j * _roots(self.points + 1, self.n), 0.5)
        # Its ends are plain sums, in which a twiddle would turn an infinity into NaN.
        even, odd = self.get(pairs, 0), self.get(pairs, 1)
        for frequency, value in (0, even + odd), (self.points, even - odd):
            self.put(spectrum, 2 * frequency, value)
            self.put(spectrum, 2 * frequency + 1, self.zero)
        return spectrum

    def as_complex(self, real: Value) -> Value:
        lines = self.scratch()
        with self.code.loop(0, self.n) as each:
            self.put(lines, each.counter * 2, self.get(real, each.counter))
            self.put(lines, each.counter * 2 + 1, self.zero)
        return lines

    def mirror(self, lines: Value) -> None:
        """Fills in the negative frequencies of real lines."""
        with self.code.loop(1, self.n // 2 + 1) as each:
            own, image = each.counter * 2, (self.n - each.counter) * 2
            self.put(lines, image, self.get(lines, own))
            self.put(lines, image + 1, -self.get(lines, own + 1))

    def stages(self, lines: Value) -> list[int]:
        """Transforms `lines` in place, and gives the place of each frequency."""
        parts, roots = [lines, self.vector(lines, 1)], self.complex_table(_roots(self.points, self.points))
        parts = parts[::-1] if self.kind in (FftType.IFFT, FftType.IRFFT) else parts
        places, span = [0], self.points
        for radix in self.radices:
            span //= radix
            stage = butterflies.Stage(self.element, radix if radix in butterflies.WRITTEN_OUT else None, span > 1)
            call(self.code, stage, *parts, roots, len(places), span, radix)
            places = [place + digit * span for digit in range(radix) for place in places]
        return places

    def untangled(self, lines: Value, places: Sequence[int], factors: np.ndarray, scale: float) -> Value:
        result, tables = self.scratch(), (self.code.table(places), self.complex_table(factors))
        numbers = self.points, len(factors), self.code.constant(scale, self.element)
        call(self.code, butterflies.Untangling(self.element), result, lines, *tables, *numbers)
        return result

    def matrix_of(self, slot: int, type: ArrayType, by_rows: bool) -> tuple[Value, int, int]:
        """The start of this unit's first line, the real numbers in an element, and those in a line."""
        parts = type.dtype.itemsize // self.real.itemsize
        length = type.shape[2 if by_rows else 1] * parts
        offset = self.matrix * (self.lines * length) + self.first * (length if by_rows else parts)
        buffer = self.code.load(self.code.parameters[0].advanced(slot, "ptr"), "ptr")
        return buffer.advanced(offset, self.element), parts, length

    def across(self, start: Value, parts: int, length: int) -> Iterator[tuple[Value, Value, Value | None]]:
        """For lines that are columns: the number of each element's first vector, its address, and its mask."""
        code, is_whole = self.code, self.count.equals(self.lanes)
        masked = [(~is_whole, first_lanes(self.count * parts, self.lanes * parts))] * bool(self.lines % self.lanes)
        for condition, mask in [(is_whole if masked else None, None)] * (self.lines >= self.lanes) + masked:
            with code.when(condition), code.loop(0, length // parts) as each:
                yield each.counter * parts, start.advanced(each.counter * (self.lines * parts), self.element), mask

    def read(self, lines: Value) -> None:
        code, lanes = self.code, self.lanes
        start, parts, length = self.matrix_of(0, self.operand, self.reads_rows)
        if self.reads_rows:
            call(code, Packing(self.element, True), lines, start, self.count, length, length, lanes, 0)
            return
        for number, address, mask in self.across(start, parts, length):
            both = code.load(address, self.element, lanes * parts, mask, hoist=False)
            for part in range(parts):
                self.put(lines, number + part, both.shuffled(range(part, lanes * parts, parts)))

    def write(self, lines: Value, vectors: list[int]) -> None:
        code, table = self.code, self.code.table(vectors + [0] * (-len(vectors) % self.lanes))
        start, parts, length = self.matrix_of(1, self.result, self.writes_rows)
        if self.writes_rows:
            call(code, Unpacking(self.element), start, lines, table, self.count, length)
            return
        for number, address, mask in self.across(start, parts, length):
            place = code.load(table.advanced(number, "i64"), "i64")
            code.store(address, interleaved([self.get(lines, place + part) for part in range(parts)]), mask)
