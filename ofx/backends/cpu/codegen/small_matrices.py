"""Factorisations and solves for many small matrices, with a matrix in each lane. Results are as LAPACK has them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ofx.backends.cpu.codegen.builder import Function, Value
from ofx.backends.cpu.codegen.gemm import multiply_add
from ofx.backends.cpu.codegen.helpers import Rendered, call, first_lanes, whole_lanes
from ofx.backends.cpu.codegen.operations import element_of
from ofx.backends.cpu.codegen.packing import Packing, Unpacking
from ofx.compiler.planning.plan import Routine
from ofx.core.ir import dtypes
from ofx.kernel.sizes import ceil_div, round_up

# With more rows, the library is as quick. A pivot costs a pass over the whole matrix.
_MOST_ROWS = {"potrf": 48, "trsm": 48, "getrf": 32}
FEWEST_MATRICES = 8


def render_small_matrices(step: Routine) -> Rendered | None:
    """None if `step` is not for these kernels."""
    if step.operands[0].type.dtype not in (dtypes.float32, dtypes.float64):
        return None
    (*batch, m, n), columns = step.operands[0].type.shape, step.operands[-1].type.shape[-1]
    if not 0 < m == n <= _MOST_ROWS[step.name] or math.prod(batch) < FEWEST_MATRICES or not 0 < columns <= max(n, 16):
        return None
    renderer = _Renderer(step, math.prod(batch), n)
    with renderer.unit():
        getattr(renderer, step.name)(**step.params)
    units = ceil_div(renderer.count, renderer.lanes)
    return Rendered(renderer.code, units, units * n * (n + 20) * max(columns, 20))


class MatrixLanes:
    """A function whose units each take a matrix for each lane through scratch memory."""

    def __init__(self, step: Routine, count: int, n: int) -> None:
        self.code, self.count, self.n = Function(frame="ptr", begin="i64", end="i64"), count, n
        self.types = [array.type for array in (*step.operands, *step.results)]
        self.element = element_of(self.types[0].dtype)
        self.lanes = whole_lanes(self.element)

    @contextmanager
    def unit(self) -> Iterator[None]:
        with self.code.loop(self.code.parameters[1], self.code.parameters[2]) as units:
            self.first = units.counter * self.lanes
            self.taken = self.code.intrinsic("smin", self.count - self.first, self.lanes)
            yield

    def array(self, slot: int) -> tuple[Value, int]:
        """This unit's part of an operand or result, and the elements that each matrix has in it."""
        size, type = self.types[slot].size // self.count, self.types[slot]
        buffer = self.code.load(self.code.parameters[0].advanced(slot, "ptr"), "ptr")
        return buffer.advanced(self.first * size, element_of(type.dtype)), size

    def read(self, slot: int) -> Value:
        start, size = self.array(slot)
        scratch = self.code.stack(round_up(size, self.lanes) * self.lanes * self.types[slot].dtype.itemsize)
        call(self.code, Packing(self.element, True), scratch, start, self.taken, size, size, self.lanes, 0)
        return scratch

    def write(self, slot: int, scratch: Value) -> None:
        start, size = self.array(slot)
        places = self.code.table(range(round_up(size, self.lanes)))
        call(self.code, Unpacking(self.element), start, scratch, places, self.taken, size)

    def get(self, scratch: Value, place: Value) -> Value:
        return self.code.load(scratch.advanced(place * self.lanes, self.element), self.element, self.lanes, hoist=False)

    def put(self, scratch: Value, place: Value, value: Value) -> None:
        self.code.store(scratch.advanced(place * self.lanes, self.element), value)


class _Renderer(MatrixLanes):
    def less_products(self, start: Value, count: Value, factors: Callable[[Value], tuple[Value, Value]]) -> Value:
        """`start`, less `count` products. A loop runs at least once, so it has a last term that is not kept."""
        with self.code.loop(0, count + 1, [start, start]) as terms:
            left, right = factors(terms.counter)
            terms.updated = [multiply_add(-left, right, terms.carries[0]), terms.carries[0]]
        return terms.updated[1]

    def potrf(self) -> None:
        code, n, a = self.code, self.n, self.read(0)
        with code.loop(0, n, [code.constant(0, "i32", self.lanes)]) as columns:
            j = columns.counter

            def remainder(i: Value) -> Value:
                return self.less_products(
                    self.get(a, i * n + j), j, lambda k: (self.get(a, i * n + k), self.get(a, j * n + k))
                )

            square, (status,) = remainder(j), columns.carries
            self.put(a, j * n + j, pivot := code.intrinsic("sqrt", square))
            # As in OpenBLAS, a NaN is no failure: it spreads only to what depends on it.
            columns.updated = [code.select(status.equals(0) & (square <= 0), (j + 1).resized("i32"), status)]
            with code.when(j + 1 < n), code.loop(j + 1, n) as rows:
                self.put(a, rows.counter * n + j, remainder(rows.counter) / pivot)
        self.write(1, a)
        code.store(self.array(2)[0], columns.updated[0], first_lanes(self.taken, self.lanes))

    def trsm(self, *, lower: bool, transpose: bool, unit: bool) -> None:
        code, n, a, x, width = self.code, self.n, self.read(0), self.read(1), self.types[1].shape[-1]

        def turn(i: Value) -> Value:
            return i if lower != transpose else n - 1 - i

        def entry(i: Value, j: Value) -> Value:
            return self.get(a, turn(j) * n + turn(i) if transpose else turn(i) * n + turn(j))

        with code.loop(0, n) as rows, code.loop(0, width) as columns:
            i, c = rows.counter, columns.counter
            start = self.get(x, turn(i) * width + c)
            rest = self.less_products(start, i, lambda k: (entry(i, k), self.get(x, turn(k) * width + c)))
            self.put(x, turn(i) * width + c, rest if unit else rest / entry(i, i))
        self.write(2, x)

    def getrf(self) -> None:
        """The matrices lie by columns."""
        code, n, a = self.code, self.n, self.read(0)
        with code.loop(0, n) as steps:
            k = steps.counter
            with code.loop(k, n, [abs(self.get(a, k * n + k)), k.resized("i32").spread(self.lanes)]) as rows:
                size, (largest, row) = abs(self.get(a, k * n + rows.counter)), rows.carries
                rows.updated = [
                    code.select(size > largest, *pair) for pair in ((size, largest), (rows.counter.resized("i32"), row))
                ]
            chosen = rows.updated[1]
            for lane in range(self.lanes):
                place = code.intrinsic("smin", lane, self.taken - 1) * n + k
                code.store(self.array(2)[0].advanced(place, "i32"), chosen.lane(lane) + 1)
            with code.when(k + 1 < n):
                with code.loop(k + 1, n) as rows:
                    is_chosen = chosen.equals(rows.counter.resized("i32"))
                    with code.when(code.any(is_chosen)), code.loop(0, n) as columns:
                        places = [columns.counter * n + i for i in (k, rows.counter)]
                        both = [self.get(a, place) for place in places]
                        for place, own, other in zip(places, both, both[::-1]):
                            self.put(a, place, code.select(is_chosen, other, own))
                pivot = self.get(a, k * n + k)
                with code.loop(k + 1, n) as rows:
                    multiplier = self.get(a, k * n + rows.counter) / code.select(pivot.equals(0), 1.0, pivot)
                    self.put(a, k * n + rows.counter, multiplier)
                    with code.loop(k + 1, n) as columns:
                        place, above = columns.counter * n + rows.counter, self.get(a, columns.counter * n + k)
                        self.put(a, place, multiply_add(-multiplier, above, self.get(a, place)))
        self.write(1, a)
