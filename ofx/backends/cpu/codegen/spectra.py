"""Eigenvalues or singular values alone, of many small finite matrices, with a matrix in each lane.

Reflections reduce a matrix to two diagonals, and bisection finds each value. The singular values of a bidiagonal matrix
are the eigenvalues of a tridiagonal one that has its elements beside a diagonal of zeros.
"""

import math
from collections.abc import Callable

import numpy as np

from ofx.backends.cpu.codegen.builder import BITS, Value
from ofx.backends.cpu.codegen.gemm import multiply_add
from ofx.backends.cpu.codegen.helpers import Rendered, first_lanes
from ofx.backends.cpu.codegen.small_matrices import FEWEST_MATRICES, MatrixLanes
from ofx.compiler.planning.plan import Routine
from ofx.core.ir import dtypes
from ofx.kernel.sizes import ceil_div

# With more rows, the library gains on a processor that divides slowly.
_MOST_ROWS = {dtypes.float32: 48, dtypes.float64: 12}
# A matrix is scaled to about the first power of two, so that squares stay in range down to the second.
_EXPONENTS = {"float": (40, -100), "double": (400, -960)}
# The values that are sought side by side, to hide the latency of their divisions.
_ABREAST = 4

# Where a line's element is in a matrix.
_Place = Callable[[Value, Value], Value]


def render_spectra(step: Routine) -> Rendered | None:
    """None if `step` is not for these kernels."""
    if step.params["vectors"]:
        return None
    (*batch, n, _), dtype = step.operands[0].type.shape, step.operands[0].type.dtype
    if not 1 < n <= _MOST_ROWS.get(dtype, 0) or math.prod(batch) < FEWEST_MATRICES:
        return None
    renderer = _Renderer(step, math.prod(batch), n)
    with renderer.unit():
        renderer.find_values()
    units = ceil_div(renderer.count, renderer.lanes)
    return Rendered(renderer.code, units, units * n * renderer.length * 64 * dtype.itemsize)


class _Renderer(MatrixLanes):
    def __init__(self, step: Routine, count: int, n: int) -> None:
        super().__init__(step, count, n)
        self.is_symmetric = step.name == "syevd"
        self.length = n if self.is_symmetric else 2 * n
        self.bits, self.negligible = BITS[self.element], 2.0 ** _EXPONENTS[self.element][1]
        self.zero = self.code.constant(0, self.element, self.lanes)
        # The last holds the square of the element before each of the diagonal.
        self.normal, self.values, self.squares = (
            self.code.stack((2 * n + self.lanes) * self.lanes * self.bits // 8) for _ in range(3)
        )

    def find_values(self) -> None:
        code, n, self.a = self.code, self.n, self.read(0)
        scale = self._scale()
        self._reduce()
        with code.loop(0, ceil_div(n, _ABREAST)) as groups:
            places = [groups.counter * _ABREAST + at for at in range(_ABREAST)]
            found = self._eigenvalues(places if self.is_symmetric else [self.length - 1 - at for at in places])
            for place, value in zip(places, found):
                self.put(self.values, place, value / scale if self.is_symmetric else abs(value) / scale)
        self.write(1, self.values)
        code.store(self.array(2)[0], code.constant(0, "i32", self.lanes), first_lanes(self.taken, self.lanes))

    def _scale(self) -> Value:
        """Multiplies each matrix by the power of two that it gives. A symmetric one's lower triangle is mirrored."""
        code, n, limits = self.code, self.n, np.finfo(self.types[0].dtype)
        if self.is_symmetric:
            with code.loop(1, n) as rows, code.loop(0, rows.counter) as columns:
                i, j = rows.counter, columns.counter
                self.put(self.a, j * n + i, self.get(self.a, i * n + j))
        wanted = _EXPONENTS[self.element][0]
        with code.loop(0, n * n, [self.zero + 2.0 ** (limits.minexp + wanted)]) as places:
            size = abs(self.get(self.a, places.counter))
            places.updated = [code.select(size > places.carries[0], size, places.carries[0])]
        exponent = (2 * (limits.maxexp - 1) + wanted) - (places.updated[0].as_bits() >> limits.nmant)
        scale = (exponent << limits.nmant).cast("bitcast", self.element)
        with code.loop(0, n * n) as places:
            self.put(self.a, places.counter, self.get(self.a, places.counter) * scale)
        return scale

    def _reduce(self) -> None:
        code, n = self.code, self.n

        def in_column(line: Value, at: Value) -> Value:
            return at * n + line

        def in_row(line: Value, at: Value) -> Value:
            return line * n + at

        self.put(self.squares, first := code.constant(0, "i64"), self.zero)
        with code.loop(0, n - 1) as steps:
            k = steps.counter
            if self.is_symmetric:
                self.put(self.squares, k + 1, self._reflect(k, k + 1, in_column, in_row))
            else:
                self.put(self.squares, 2 * k + 1, self._reflect(k, k, in_column))
                self.put(self.squares, 2 * k + 2, self._reflect(k, k + 1, in_row))
        if not self.is_symmetric:
            last = self.get(self.a, first + (n * n - 1))
            self.put(self.squares, first + (self.length - 1), last * last)

    def _reflect(self, k: Value, start: Value, *sides: _Place) -> Value:
        """Applies to the later lines the reflection that clears line `k` after `start`. Gives the square left there."""
        code, n = self.code, self.n
        with code.loop(start, n, [self.zero]) as terms:
            self.put(self.normal, terms.counter, x := self.get(self.a, sides[0](k, terms.counter)))
            terms.updated = [code.select(terms.counter > start, multiply_add(x, x, terms.carries[0]), self.zero)]
        first, is_clear = self.get(self.normal, start), terms.updated[0] < self.negligible
        square = multiply_add(first, first, terms.updated[0])
        image = code.intrinsic("copysign", code.intrinsic("sqrt", square), -first)
        self.put(self.normal, start, head := first - image)
        divisor = code.select(is_clear, math.inf, image * head)
        for place in sides:
            with code.loop(k + 1, n) as lines:
                with code.loop(start, n, [self.zero]) as terms:
                    x, y = self.get(self.normal, terms.counter), self.get(self.a, place(lines.counter, terms.counter))
                    terms.updated = [multiply_add(x, y, terms.carries[0])]
                factor = terms.updated[0] / divisor
                with code.loop(start, n) as terms:
                    x, at = self.get(self.normal, terms.counter), place(lines.counter, terms.counter)
                    self.put(self.a, at, multiply_add(factor, x, self.get(self.a, at)))
        return square

    def _eigenvalues(self, befores: list[Value]) -> list[Value]:
        """Those with so many below them, a bit at a time. Elimination meets a negative pivot for each lower one."""
        code, top, none = self.code, 1 << self.bits - 1, self.zero.as_bits()

        def number(rank: Value) -> Value:
            return code.select(rank < 0, rank ^ top, ~rank).cast("bitcast", self.element)

        with code.loop(0, self.bits, [none | top, *[none] * _ABREAST]) as turns:
            bit, *ranks = turns.carries
            with code.loop(0, self.length, [self.zero + 1] * _ABREAST + [none] * _ABREAST) as rows:
                square = self.get(self.squares, rows.counter)
                middle = self.get(self.a, rows.counter * (self.n + 1)) if self.is_symmetric else self.zero
                pivots = [middle - number(rank | bit) - square / x for rank, x in zip(ranks, rows.carries)]
                pivots = [code.select(abs(x) < self.negligible, self.negligible, x) for x in pivots]
                counts = [code.select(x < 0, old + 1, old) for x, old in zip(pivots, rows.carries[_ABREAST:])]
                rows.updated = pivots + counts
            are_low = [x <= before.resized(x.element) for x, before in zip(rows.updated[_ABREAST:], befores)]
            turns.updated = [bit.logical_shift(1), *[code.select(x, old | bit, old) for x, old in zip(are_low, ranks)]]
        return [code.select(abs(x) <= self.negligible, 0.0, x) for x in map(number, turns.updated[1:])]
