"""The kernel for a `Transform`: stages of butterflies in registers, which exchange elements through shared memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.algorithms.butterflies import butterfly, roots_of_unity
from ofx.backends.gpu.codegen.algorithms.templates import calling, stored_element
from ofx.backends.gpu.codegen.entry import Entry
from ofx.backends.gpu.codegen.writer import Writer
from ofx.backends.gpu.driver import Hardware
from ofx.backends.gpu.machines import machine_of
from ofx.compiler.algorithms import stockham, stockham_cost
from ofx.compiler.algorithms.fourier_kernel import Boundary, Transform, transformed
from ofx.compiler.algorithms.stockham import Stage
from ofx.compiler.planning.plan import Routine
from ofx.core.ir import scalar
from ofx.core.ir.index import ZERO, Axis, Index, Point, weighted_sum
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import FALSE, TRUE, Load, Scalar
from ofx.core.ir.types import Shape
from ofx.kernel.loop_ir import Carry, Store
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.sizes import ceil_div

# A stage with more twiddle factors than this reads a few of them, and each of the others is a product of two.
_MOST_TWIDDLES = 512
# The loads that a thread has in flight together.
_LOADS_IN_FLIGHT = 40


class _Slot(NamedTuple):
    """One of a butterfly's elements: the register that holds it, and its point in the tile.

    Past the middle of a real spectrum, that is the point of its mirror image. It is the same as another's, or outside
    the tile, unless it `is_own`. Where it `is_edge` it is its own mirror image.
    """

    register: str
    at: Point
    is_mirrored: bool = False
    is_own: Scalar = TRUE
    is_edge: Scalar = FALSE


class _Round(NamedTuple):
    """A thread's butterfly `at` a point, if it `is_active`. Its elements are in the registers of `array`."""

    at: Point
    is_active: str
    array: str
    samples: list[_Slot]
    spectrum: list[_Slot]


class _Code(NamedTuple):
    declarations: str
    body: str
    blocks: int
    dynamic_shared_bytes: int


def render_fourier(routine: Routine, hardware: Hardware, any_size: bool) -> Entry:
    transform: Transform = routine.params["transform"]
    schedule = stockham_cost.schedule(machine_of(hardware, matrix_cores=True), transform.problem)
    kernel = _written(transform, schedule, hardware, len(routine.operands))
    return calling(
        ["fourier.h"],
        routine,
        kernel.body,
        stored_element,
        blocks=kernel.blocks,
        threads=schedule.threads,
        # The estimate of registers is fitted to NVIDIA's compiler. AMD's would spill to meet it.
        residents=1 if hardware.architecture.startswith("gfx") else schedule.residents,
        declarations=kernel.declarations,
        dynamic_shared_bytes=kernel.dynamic_shared_bytes,
    )


@lru_cache(maxsize=256)
def _written(transform: Transform, schedule: stockham.Schedule, hardware: Hardware, operands: int) -> _Code:
    return _Kernel(transform, schedule, hardware, operands).write()


class _Kernel:
    """A thread takes one butterfly in each of a stage's rounds, and holds all their elements at once."""

    def __init__(self, transform: Transform, schedule: stockham.Schedule, hardware: Hardware, operands: int) -> None:
        self.transform, self.schedule, self.operands = transform, schedule, operands
        self.problem, self.stages = transform.problem, schedule.stages
        self.writer = Writer(transform, Axis("lane", 1), hardware, False)
        self.real = syntax.type_name(transform.dtype)
        self.complex = f"Pack<{self.real}, 2>"
        self.declarations: dict[str, str] = {}
        tiles = [self.stages[:done] for done in range(len(self.stages) + 1)]
        self.shapes = [stockham.tile_shape(self.problem, done, schedule.rows, schedule.width) for done in tiles]
        self.items = list(map(stockham.butterflies, self.stages, self.shapes))
        # The layout of the tile before each stage but the first.
        self.strides = {place: self._layout(place) for place in range(1, len(self.stages))}
        self.blocks = ceil_div(self.problem.outer * self.problem.inner, schedule.rows * schedule.width)
        self.first_line, self.repeated = self._lines()
        self._carries = itertools.count()

    def write(self) -> _Code:
        nbytes = max(map(self._bytes_before, self.strides), default=1)
        is_dynamic = nbytes > self.writer.hardware.static_shared_bytes
        size = "" if is_dynamic else ceil_div(nbytes, 16)
        self.writer.line(f"{'extern ' * is_dynamic}__shared__ Pack<u8, 16> memory[{size}];")
        rounds = None
        for sweep in range(len(self.transform.kinds)):
            rounds = self._sweep(sweep, rounds)
        body = self.writer.finish("fourier", 0, 0).body
        return _Code("".join(self.declarations.values()), body, self.blocks, nbytes * is_dynamic)

    def _sweep(self, sweep: int, held: list[_Round] | None) -> list[_Round]:
        """A sweep back starts with the butterflies that the first ended with, which are still `held` in registers."""
        is_backwards = (sweep % 2 == 1) != self.transform.starts_from_spectrum
        places = range(len(self.stages))[:: -1 if is_backwards else 1]
        for place in places:
            is_first, is_last = place == places[0], place == places[-1]
            rounds = held if held and is_first else self._rounds(place)
            before, after = zip(*[(each.samples, each.spectrum)[:: -1 if is_backwards else 1] for each in rounds])
            if not is_first:
                for each, slots in zip(rounds, before):
                    self._read(place + is_backwards, slots, each.is_active)
            elif not held:
                self._cross(self.transform.boundaries[0], [slot for slots in before for slot in slots], False)
            for each, slots in zip(rounds, after):
                with self._only(each.is_active):
                    self._butterfly(place, each, is_backwards, self.transform.kinds[sweep].is_inverse)
                    if is_last:
                        self._cross(self.transform.boundaries[sweep + 1], slots, True)
            if not is_last:
                if held or not is_first:
                    self.writer.line("__syncthreads();")
                for each, slots in zip(rounds, after):
                    self._write(place + 1 - is_backwards, slots, each.is_active)
                self.writer.line("__syncthreads();")
        return rounds

    def _lines(self) -> tuple[Index, Index]:
        """A block's first line, and how many it repeats. The last overlaps the one before, rather than the end."""
        (_, rows, width, *_), total = self.schedule, self.problem.outer * self.problem.inner
        block, lines = Axis("block", self.blocks), rows * width
        self.writer.bind_axis(block, "block", "blockIdx.x")
        if total % lines == 0:
            return block.as_index() * lines, ZERO
        unit = width if width == self.problem.inner else 1
        first, repeated = Axis("first", (total - lines) // unit + 1), Axis("repeated", lines)
        self.writer.bind_axis(repeated, "repeated", f"block == {self.blocks - 1} ? {-total % lines} : 0")
        self.writer.bind_axis(first, "first", f"block * {lines // unit} - repeated / {unit}")
        return first.as_index() * unit, repeated.as_index()

    def _rounds(self, place: int) -> list[_Round]:
        """A thread without a butterfly repeats another's loads, so that no branch comes between them."""
        count, threads, rounds = math.prod(self.items[place]), self.schedule.threads, []
        for start in range(0, count, threads):
            thread = Axis("thread", min(threads, count - start))
            active = f"threadIdx.x < {thread.extent}" if thread.extent < threads else ""
            number = f"{active} ? threadIdx.x : {thread.extent - 1}" if active else "threadIdx.x"
            self.writer.bind_axis(thread, self.writer.name("thread"), number)
            at, array = self._butterfly_at(place, thread.as_index() + start), self.writer.name("x")
            self.writer.line(f"{self.complex} {array}[{self.stages[place].radix}] = {{}};")
            rounds.append(_Round(at, active, array, *self._slots(place, at, array)))
        return rounds

    def _butterfly_at(self, place: int, number: Any) -> tuple[Any, ...]:
        """Neighbouring threads take neighbouring addresses. It serves indices and arrays of numbers alike."""
        shape, at = self.items[place], {}
        axes = list(range(len(shape)))
        if self.problem.is_turned and place == len(self.stages) - 1:
            axes.insert(-1, axes.pop(0))
        for axis in reversed(axes):
            at[axis], number = number % shape[axis], number // shape[axis]
        return tuple(at[axis] for axis in range(len(shape)))

    def _slots(self, place: int, at: Point, array: str) -> tuple[list[_Slot], list[_Slot]]:
        """A butterfly's elements on the side of the samples, and on that of the spectrum."""
        stage, axis = self.stages[place], 1 + 2 * self.stages[place].axis
        (group, k), groups, span = at[axis : axis + 2], self.items[place][axis], stage.span
        length, samples, spectrum = span * stage.radix, [], []
        for t in range(stage.radix):
            samples.append(_Slot(f"{array}[{t}]", (*at[:axis], group + t * groups, *at[axis + 1 :])))
            frequency, is_own, is_edge = k + t * span, cast(Scalar, TRUE), cast(Scalar, FALSE)
            is_mirrored = stage.is_real and 2 * t >= stage.radix
            if is_mirrored:
                frequency = length - frequency
                lowest = int(2 * t > stage.radix)
                is_own = scalar.in_range(k - lowest, (span + 1) // 2 - lowest)
            if stage.is_real and length == self.problem.lengths[-1]:
                edges = [scalar.in_range(frequency - edge, 1) for edge in (0, length // 2)[: 2 - length % 2]]
                is_edge = scalar.apply("or", edges[0], edges[-1])
            if span > 1 or is_own is not FALSE:
                point = (*at[: axis + 1], frequency, *at[axis + 2 :])
                spectrum.append(_Slot(f"{array}[{t}]", point, is_mirrored, is_own, is_edge))
        return samples, spectrum

    @contextmanager
    def _only(self, condition: str) -> Iterator[None]:
        with self.writer.sealed(f"if ({condition})" if condition else ""):
            yield

    def _read(self, place: int, slots: Sequence[_Slot], active: str) -> None:
        with self._only(active):
            for slot in slots:
                part = ".at[0]" if self.stages[place].has_real_samples else ""
                self.writer.line(f"{slot.register}{part} = {self._shared(place, slot)};")

    def _write(self, place: int, slots: Sequence[_Slot], active: str) -> None:
        with self._only(active):
            for slot in slots:
                part = ".at[0]" if self.stages[place].has_real_samples else ""
                guard = "" if slot.is_own is TRUE else f"if ({self._value(slot.is_own)}) "
                self.writer.line(f"{guard}{self._shared(place, slot)} = {slot.register}{part};")

    def _shared(self, place: int, slot: _Slot) -> str:
        type = self.real if self.stages[place].has_real_samples else self.complex
        return f"(({type}*)memory)[{self._value(weighted_sum(list(zip(slot.at, self.strides[place]))))}]"

    def _value(self, node: Any) -> str:
        return self.writer.value(node)[0]

    def _butterfly(self, place: int, round: _Round, is_backwards: bool, is_inverse: bool) -> None:
        """Going backwards is the transpose of going forwards, so the same steps come in the opposite order."""
        (at, _, array, _, spectrum), stage, steps = round, self.stages[place], []
        if stage.span > 1 and stage.radix > 1:
            table, step = self._twiddles(stage)
            k, count = self._value(at[2 + 2 * stage.axis]), self.items[place][2 + 2 * stage.axis]
            steps.append(f"twiddle<{stage.radix}, {step}, {count}, {str(is_inverse).lower()}>({array}, {table} + {k});")
        if stage.radix > 1:
            real = ("result" if is_backwards else "operand") if stage.has_real_samples else ""
            name = f"KERNEL_butterfly{stage.radix}{'_inverse' * is_inverse}{'_real' * bool(real)}"
            body = butterfly(stage.radix, self.transform.dtype, is_inverse, real).replace("\n", "\n  ")
            self.declarations[name] = f"INLINE void {name}({self.complex}* x) {{\n  {body}\n}}\n"
            steps.append(f"{name}({array});")
        for slot in spectrum:
            imaginary = f"{slot.register}.at[1]"
            value = f"-{imaginary}" if slot.is_mirrored else imaginary
            if slot.is_edge is not FALSE:
                value = f"{self._value(slot.is_edge)} ? 0 : {value}"
            steps += [f"{imaginary} = {value};"] * (value != imaginary)
        for line in steps[:: -1 if is_backwards else 1]:
            self.writer.line(line)

    def _twiddles(self, stage: Stage) -> tuple[str, int]:
        """The name of a table [power, frequency], which has the powers below `step` and its multiples."""
        count = stage.span // 2 + 1 if stage.is_real else stage.span
        step = stage.radix if count * stage.radix <= _MOST_TWIDDLES else math.isqrt(stage.radix - 1) + 1
        powers = [*range(1, step), *range(step, stage.radix, step)]
        roots = roots_of_unity(np.outer(powers, range(count)), stage.span * stage.radix)
        suffix = "f" if self.real == "float" else ""
        parts = roots.ravel().view(float).astype(self.transform.dtype)
        numbers = ",".join(f"{x:#.9g}f" if suffix else repr(x) for x in parts.tolist())
        name = f"KERNEL_twiddles_{stage.radix}_{stage.span}_{count}"
        self.declarations[name] = f"static __device__ const {self.complex} {name}[{roots.size}] = {{{numbers}}};\n"
        return name, step

    def _cross(self, boundary: Boundary, slots: Sequence[_Slot], is_after: bool) -> None:
        """Does the work of `boundary` for each of `slots`. Loads go first, since the arithmetic may have branches."""
        loads = [each for each in boundary.accesses if isinstance(each[0], Load)]
        loads = [each for each in loads if not any(isinstance(node, Carry) for node in in_order(each))]
        batch = max(_LOADS_IN_FLIGHT // max(sum(map(len, loads)), 1), 4)
        for start in range(0, len(slots), batch):
            placed = [(slot, self._placed(boundary, slot, is_after)) for slot in slots[start : start + batch]]
            for (_, rewrite), group in itertools.product(placed, loads):
                self._load([rewrite(load) for load in group])
            for slot, rewrite in placed:
                values = [self._value(rewrite(value)) for value in boundary.values]
                row, *_, column = slot.at
                line = row * self.schedule.width + column
                is_new = scalar.in_range(line - self.repeated, self.schedule.rows * self.schedule.width)
                for group in (each for each in boundary.accesses if isinstance(each[0], Store)):
                    self._store(
                        [rewrite(store).only_where(slot.is_own, rewrite(boundary.is_own), is_new) for store in group]
                    )
                if values:
                    self.writer.line(f"{slot.register} = {syntax.pack([*values, '0'][:2])};")

    def _placed(self, boundary: Boundary, slot: _Slot, is_after: bool) -> Rewriter:
        row, *inside, column = slot.at
        line, inner = self.first_line + row * self.schedule.width + column, self.problem.inner
        positions = [group + frequency for group, frequency in zip(inside[::2], inside[1::2])]
        given: dict[Any, Any] = dict(zip(boundary.over, (line // inner, *positions, line % inner)))
        for place, part in enumerate(transformed(self.transform.dtype) if is_after else ()):
            given[part] = Carry(part.dtype, self.writer.lane, next(self._carries), frozenset())
            self.writer.bind(given[part], [self.writer.define(self.real, f"{slot.register}.at[{place}]")])
        return Rewriter(given)

    def _load(self, group: Sequence[Load]) -> None:
        first = group[0]
        if len(group) == 1:
            self._value(first)
            return
        guard = f", {self._value(first.guard)}" if first.guard else ""
        pair = f"load<2>(b{first.slot} + {self._value(first.offset)}{guard})"
        name = self.writer.define(f"Pack<{syntax.element_name(first.dtype)}, 2>", pair)
        for part, load in enumerate(group):
            self.writer.bind(load, [f"{name}.at[{part}]"])

    def _store(self, group: Sequence[Store]) -> None:
        first, values = group[0], [self._value(store.value) for store in group]
        array, offset = f"b{self.operands + first.slot}", self._value(first.offset)
        guard = f"if ({self._value(first.guard)}) " if first.guard else ""
        if len(group) == 1:
            self.writer.line(f"{guard}{array}[{offset}] = {values[0]};")
        else:
            self.writer.line(f"{guard}store<2>({array} + {offset}, {syntax.pack(values)});")

    def _element_bytes(self, place: int) -> int:
        return self.problem.itemsize * (1 if self.stages[place].has_real_samples else 2)

    def _bytes_before(self, place: int) -> int:
        return _extent(self.shapes[place], self.strides[place]) * self._element_bytes(place)

    def _layout(self, place: int) -> Shape:
        """Strides with the padding that leaves the fewest conflicts between banks, for the stages on both sides."""
        shape, banks = self.shapes[place], 128 // self._element_bytes(place)
        lanes = [np.arange(min(256, max(math.prod(items) // banks, 1) * banks)) for items in self.items]
        points = [np.stack(self._butterfly_at(each, lanes[each]), 1) for each in (place - 1, place)]

        def strides(pads: Sequence[int]) -> Shape:
            found = [1]
            for size, pad in zip(shape[:0:-1], pads[-2::-1]):
                found.append(found[-1] * size + pad)
            return tuple(found[::-1])

        def conflicts(pads: Sequence[int]) -> float:
            if _extent(shape, strides(pads)) > stockham_cost.PADDING * math.prod(shape):
                return math.inf
            used = [(at @ strides(pads)).reshape(-1, banks, 1) % banks == np.arange(banks) for at in points]
            return sum(each.sum(1).max(1).mean() for each in used)

        pads = [0] * len(shape)
        for axis in (axis for axis in reversed(range(len(shape) - 1)) if shape[axis] > 1):
            pads = min(([*pads[:axis], pad, *pads[axis + 1 :]] for pad in range(banks)), key=conflicts)
        return strides(pads)


def _extent(shape: Shape, strides: Shape) -> int:
    return sum((size - 1) * stride for size, stride in zip(shape, strides)) + 1
