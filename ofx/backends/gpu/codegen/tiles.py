"""What the kernels on matrix cores share: tiles in shared memory, and loops over a lane's share of its sums."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.entry import Entry, KernelLaunch, kernel_source, named, read_header
from ofx.backends.gpu.codegen.matrix_cores import MatrixCores, format_of
from ofx.backends.gpu.codegen.substitution import Substitution, within
from ofx.backends.gpu.codegen.writer import Writer
from ofx.backends.gpu.driver import Hardware, TensorMap
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import Axis, Index
from ofx.core.ir.scalar import TRUE, Scalar
from ofx.kernel.loop_ir import Nest, Store
from ofx.kernel.rewriting import as_chosen_loads
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import VECTOR_BYTES

# The side of the square that one matrix instruction works on.
SIDE = 16
# The wavefronts of a team, since on Hopper four multiply together.
WAVES = 4
TILE_ALIGNMENT = 1024
_PANEL_BYTES = 128


class Variable(Scalar):
    """A value that the schedule computes itself, as the C++ `code`. With {lane} in it, that differs between lanes."""

    dtype: DType
    code: str
    varying: frozenset[Axis]

    def complete(self) -> None:
        super().complete()
        self.axes = self.varying


class Span(NamedTuple):
    """`length` steps along `axis` from `start`, which may overhang its end."""

    axis: Axis
    start: Index
    length: int


class Tile(NamedTuple):
    """`lines` by `width` elements of shared memory, from byte `offset` of a stage."""

    dtype: DType
    lines: int
    width: int
    offset: int
    # Its format in fragments.h, if the dtype does not say.
    special: str = ""

    @property
    def nbytes(self) -> int:
        return self.lines * self.width * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + round_up(self.nbytes, TILE_ALIGNMENT)

    @property
    def panel(self) -> int:
        """The width of the panels that fragments.h cuts it into."""
        return math.gcd(self.width, _PANEL_BYTES // self.dtype.itemsize)

    @property
    def transposed(self) -> "Tile":
        return self._replace(lines=self.width, width=self.lines)

    @property
    def format(self) -> str:
        return self.special or format_of(self.dtype)

    def in_stage(self, stage: str) -> str:
        return f"Tile<{self.format}, {self.lines}, {self.width}>{{{stage} + {self.offset}}}"


def in_squares(count: int) -> int:
    """`count` lines or places, filled up to whole squares."""
    return round_up(count, SIDE)


def counter(name: str, count: int) -> Axis:
    """An axis that stays in its indices even if it has one step."""
    return Axis(name, max(count, 2))


def _once(name: str, text: str) -> str:
    """`text`, behind a guard, since kernels are compiled many to a module."""
    return f"#ifndef HAS_{name.upper()}\n#define HAS_{name.upper()}\n{text}#endif\n" if text else ""


class TileWriter(Writer):
    """Writes a kernel whose wavefronts each have `squares` squares of the block's own lines along `own`.

    In loops over sums, `m` and `n` number a square, `slot` one of the lane's lines, and `at` starts a run of sums.
    """

    def __init__(
        self, nest: Nest, hardware: Hardware, cores: MatrixCores, own: Axis, squares: int, teams: int = 1
    ) -> None:
        super().__init__(nest, Axis("lane", cores.run), hardware, False)
        self.cores, self.own, self.squares = cores, own, squares
        self.threads, self.own_lines = teams * WAVES * hardware.wavefront, teams * WAVES * squares * SIDE
        # Whether vectors on their way to a tile may wait in registers, where no copy goes on by itself.
        self.fetches_ahead = not cores.copies_ahead
        self.headers = ["fragments.h", cores.header]
        self.tensor_maps: list[TensorMap] = []
        self._widths: set[int] = set()
        self.own_tiles = ceil_div(own.extent, self.own_lines)
        self._down = counter("down", self.own_tiles)
        self.own_span = Span(own, self._down.as_index() * self.own_lines, self.own_lines)
        # The threads that run the code being written, the C++ for the number of one among them, and their barrier.
        self.thread, self.rank, self.barrier = Axis("thread", self.threads), "threadIdx.x", "__syncthreads();"
        self.bind(self.thread, ["(int)threadIdx.x"])
        self.is_real = Variable(dtypes.bool_, "is_real", frozenset()) if own.extent % self.own_lines else TRUE

    @contextmanager
    def role(self, header: str, first: int, threads: int, barrier: int) -> Iterator[None]:
        """A block for only so many `threads` from the `first`, who have a barrier of their own."""
        usual = self.threads, self.thread, self.rank, self.barrier
        self.threads, self.thread, self.rank = threads, Axis("thread", threads), "rank"
        self.barrier = f"meet<{barrier}, {threads}>();"
        with self.sealed(header):
            self.line(f"const u32 rank = threadIdx.x - {first};")
            self.bind(self.thread, ["(int)rank"])
            yield
        self.threads, self.thread, self.rank, self.barrier = usual

    def take_own_tile(self, number: str) -> None:
        self.bind_axis(self._down, "down", number)
        self.line(f"const int top = down * {self.own_lines};")

    def shape_of_sums(self, width: int) -> str:
        """That of an array of `Sums` for the products of own lines with `width` others."""
        self.use_instructions(width)
        return f"[{self.squares}][{width // SIDE}]"

    def use_instructions(self, *widths: int) -> None:
        self._widths.update(width // SIDE for width in widths)

    def entry(self, kind: str, blocks: int, shared_bytes: int, residents: int = 1) -> Entry:
        """The launch, without its buffers. The compiler leaves room for `residents` blocks on a processor."""
        procedure, limit = self.finish(kind, blocks, self.threads), self.hardware.static_shared_bytes
        # Barriers are declared beside the tiles.
        dynamic = shared_bytes + TILE_ALIGNMENT * self.cores.is_asynchronous > limit
        memory = f"__shared__ __attribute__((aligned({TILE_ALIGNMENT}))) u8 "
        memory = f"extern {memory}tiles[];" if dynamic else f"{memory}tiles[{shared_bytes}];"
        maps = [f"const IN_PLACE TensorMaps<{len(self.tensor_maps)}> maps"] * bool(self.tensor_maps)
        lines = [memory, *procedure.body.splitlines()]
        parts = [f"#define {self.cores.definition}\n"]
        parts += [_once(header.replace(".", "_"), read_header(header)) for header in self.headers]
        parts += [_once(f"SQUARES_{count}", self.cores.instruction(count)) for count in sorted(self._widths)]
        parts.append(kernel_source(self.threads, [*procedure.parameters, *maps], lines, residents))
        name, source = named(kind, "".join(parts))
        launch = KernelLaunch(name, blocks, self.threads, shared_bytes * dynamic, (), (), tuple(self.tensor_maps))
        return Entry(launch, source)

    def set(self, *variables: Scalar) -> None:
        """Gives `variables` their code, from here to the end of the current block."""
        for variable in variables:
            if isinstance(variable, Variable):
                count = self.lane.extent if "{lane}" in variable.code else 1
                self.bind(variable, [variable.code.format(lane=lane) for lane in range(count)])

    @contextmanager
    def each(self, **counts: int | str) -> Iterator[None]:
        """Unrolled loops."""
        with ExitStack() as loops:
            for name, count in counts.items():
                loops.enter_context(self.block(f"EACH({name}, {count})"))
            yield

    @contextmanager
    def each_line(self) -> Iterator[None]:
        with self.each(m=self.squares, slot="LINES_PER_LANE"):
            self._bind_own()
            yield

    @contextmanager
    def each_run(self, squares: int, place: str | None = None) -> Iterator[None]:
        place = place or "n * 16 + place_of(at)"
        with self.each(m=self.squares, n=squares, part="SHARE / RUN"):
            self.line(f"const int at = part * RUN, slot = slot_of(at), place = {place};")
            self._bind_own()
            self.bind(self._run_axis(squares * SIDE), ["(place / RUN)"])
            yield

    def _bind_own(self) -> None:
        """A line past the end repeats the last one, and stores nothing."""
        position = f"top + first_line_of<{self.squares}>(m) + line_of(slot)"
        if self.is_real is not TRUE:
            self.line(f"const bool is_real = {position} < {self.own.extent};")
            position = f"is_real ? {position} : {self.own.extent - 1}"
        self.set(self.is_real)
        self.bind_axis(self.own, "own", position)

    def _run_axis(self, length: int) -> Axis:
        return Axis("run", length // self.cores.run)

    def along_runs(self, span: Span, given: Mapping[Any, Any] | None = None, *, whole: bool = False) -> Substitution:
        """Puts expressions in the terms of `each_run`. If `whole`, the span is known not to overhang."""
        index = span.start + self._run_axis(span.length).as_index() * self.lane.extent + self.lane.as_index()
        inside = TRUE if whole else within(index, span.axis.extent, self.lane)
        return Substitution({**(given or {}), span.axis: index}, self.lane, inside, [span.axis])

    def store_real(self, stores: Sequence[Store], *conditions: Scalar) -> None:
        for store in stores:
            self.store_all([store.only_where(self.is_real, *conditions)])

    def store_sums(self, store: Store, span: Span, given: Mapping[Scalar, Scalar], spare_bytes: int) -> None:
        """Runs of less than a sector of memory first meet in the `spare_bytes` of shared memory, if they fit."""
        dtype, along = store.value.dtype, self.along_runs(span, given)
        tile = Tile(dtype, self.own_lines, span.length, 0)
        regroups = self.lane.extent * dtype.itemsize < 8 and tile.end <= spare_bytes
        if regroups:
            self.line("await_tiles<0>();")
        with self.each_run(span.length // SIDE):
            self.set(*given.values())
            if regroups:
                place = f"{tile.in_stage('tiles')}.at(first_line_of<{self.squares}>(m) + line_of(slot), place)"
                self.line(f"store<RUN>({place}, {syntax.pack(self.lanes(along(store.value)))});")
            else:
                self.store_real([along(store)])
        if regroups:
            self.line("__syncthreads();")
            for place, along in self._each_vector(dtype, self.own_span, span):
                vector = self.define("auto", f"load<{self.lane.extent}>({tile.in_stage('tiles')}.at({place}))")
                self.set(value := Variable(dtype, f"{vector}.at[{{lane}}]", frozenset()))
                self.store_all([along(Store(store.slot, store.offset, value, store.guard, None))])

    def copy(self, value: Scalar, lines: Span, places: Span, tile: str, through: str = "") -> bool:
        """Starts copying `value` into a tile, with zeros wherever the spans overhang.

        Each vector passes `through` that function, if one is named. Returns whether any passed through registers.
        """
        is_stored = False
        for place, along in self._each_vector(value.dtype, lines, places):
            element = scalar.select(along.inside, along(value), scalar.zero(value.dtype))
            if not through and (source := self._in_memory(element)):
                self.line(f"copy_vector({tile}.at({place}), {source});")
            else:
                vector, is_stored = syntax.pack(self.lanes(element)), True
                vector = f"{through}({vector})" if through else vector
                self.line(f"store<{self.lane.extent}>({tile}.at({place}), {vector});")
        return is_stored

    @contextmanager
    def copying(
        self, copies: Sequence[tuple[Scalar, Span, Span, str]], when: Callable[[], AbstractContextManager[None]]
    ) -> Iterator[None]:
        """Makes `copies`, each in a block that `when` opens, so that they are on their way during the body."""
        if not self.fetches_ahead:
            with when():
                for copy in copies:
                    self.copy(*copy)
            self.line("end_copies();")
            yield
            return
        names = [self.name("ahead") for _ in copies]
        for name, (value, lines, places, _) in zip(names, copies):
            count = ceil_div(lines.length * places.length * value.dtype.itemsize, VECTOR_BYTES * self.threads)
            self.line(f"Fetched {name}[{count}];")
        with when():
            for name, (value, lines, places, _) in zip(names, copies):
                for at, (_, along) in enumerate(self._each_vector(value.dtype, lines, places)):
                    element = scalar.select(along.inside, along(value), scalar.zero(value.dtype))
                    kind = f"Pack<{syntax.element_name(value.dtype)}, {self.lane.extent}>"
                    source = self._in_memory(element) or kind + syntax.pack(self.lanes(element))
                    self.line(f"{name}[{at}] = fetch_vector({source});")
        yield
        with when():
            for name, (value, lines, places, tile) in zip(names, copies):
                for at, (place, _) in enumerate(self._each_vector(value.dtype, lines, places)):
                    self.line(f"deposit_vector({tile}.at({place}), {name}[{at}]);")

    def _in_memory(self, element: Scalar) -> str | None:
        """The address of a vector that only needs moving, and whether it is wanted rather than zeros."""
        pieces = as_chosen_loads(element)
        if not pieces or not all(self.is_vector(load) and self.lane not in wanted.axes for load, wanted in pieces):
            return None
        chosen = [(self.value(wanted)[0], f"b{x.slot} + {self.value(x.offset)[0]}") for x, wanted in pieces]
        source = "".join(f"{wanted} ? {address} : " for wanted, address in chosen[:-1]) + chosen[-1][1]
        return f"{source}, {' | '.join(wanted for wanted, _ in chosen)}"

    def _each_vector(self, dtype: DType, lines: Span, places: Span) -> Iterator[tuple[str, Substitution]]:
        """Deals a tile to the threads, 16 bytes at a time. Yields a vector's line and place, and its indices."""
        lane = Axis("lane", VECTOR_BYTES // dtype.itemsize)
        across = places.length // lane.extent
        with self.lanes_along(lane):
            for first in range(0, lines.length * across, self.threads):
                vector, left = self.thread.as_index() + first, lines.length * across - first
                line, place = vector // across, vector % across * lane.extent
                indices = {lines.axis: lines.start + line, places.axis: places.start + place + lane.as_index()}
                inside = scalar.all_of(*[within(index, axis.extent, lane) for axis, index in indices.items()])
                with self.block(f"if ({self.rank} < {left})") if left < self.threads else nullcontext():
                    yield f"{self.value(line)[0]}, {self.value(place)[0]}", Substitution(indices, lane, inside, indices)
