"""What the kernels on matrix cores share: tiles in shared memory, and loops over a lane's share of its sums."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, cast

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.entry import Entry, KernelLaunch, named, read_header
from ofx.backends.gpu.codegen.matrix_cores import MatrixCores
from ofx.backends.gpu.codegen.substitution import Substitution, within
from ofx.backends.gpu.codegen.writer import Writer
from ofx.backends.gpu.driver import Hardware
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import Axis, Index
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import TRUE, Apply, Scalar
from ofx.kernel.loop_ir import Nest, Store
from ofx.kernel.rewriting import Rewriter, as_masked_load, operands_if
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import VECTOR_BYTES, Dot

# The side of the square that one matrix instruction works on.
SIDE = 16
# The wavefronts of a block: one team, since on Hopper four multiply together.
WAVES = 4
TILE_ALIGNMENT = 1024
_UNROLLED_NODES = 100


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

    @property
    def end(self) -> int:
        return self.offset + round_up(self.lines * self.width * self.dtype.itemsize, TILE_ALIGNMENT)

    def in_stage(self, stage: str) -> str:
        return f"Tile<{format_of(self.dtype)}, {self.lines}, {self.width}>{{{stage} + {self.offset}}}"


def in_squares(count: int) -> int:
    """`count` lines or places, filled up to whole squares."""
    return round_up(count, SIDE)


def format_of(dtype: DType) -> str:
    return dtypes.short_name(dtype).upper()


def counter(name: str, count: int) -> Axis:
    """An axis that stays in its indices even if it has one step."""
    return Axis(name, max(count, 2))


class TileWriter(Writer):
    """Writes a kernel whose wavefronts each have `squares` squares of the block's own lines along `own`.

    In loops over sums, `m` and `n` number a square, `slot` one of the lane's lines, and `at` starts a run of sums.
    """

    def __init__(self, nest: Nest, hardware: Hardware, cores: MatrixCores, own: Axis, squares: int) -> None:
        super().__init__(nest, Axis("lane", cores.run), hardware, False)
        self.cores, self.own, self.squares = cores, own, squares
        self.threads, self.own_lines = WAVES * hardware.wavefront, WAVES * squares * SIDE
        self.own_tiles = ceil_div(own.extent, self.own_lines)
        self.thread = Axis("thread", self.threads)
        self.bind(self.thread, ["(int)threadIdx.x"])
        self.is_real = Variable(dtypes.bool_, "is_real", frozenset()) if own.extent % self.own_lines else TRUE

    def take_own_tile(self, number: str) -> None:
        down = counter("down", self.own_tiles)
        self.bind_axis(down, "down", number)
        self.line(f"const int top = down * {self.own_lines};")
        self.own_span = Span(self.own, down.as_index() * self.own_lines, self.own_lines)

    def entry(self, kind: str, blocks: int, shared_bytes: int, residents: int = 1) -> Entry:
        """The launch, without its buffers. The compiler leaves room for `residents` blocks on a processor."""
        procedure, dynamic = self.finish(kind, blocks, self.threads), shared_bytes > self.hardware.static_shared_bytes
        memory = f"__shared__ __attribute__((aligned({TILE_ALIGNMENT}))) u8 "
        memory = f"extern {memory}tiles[];" if dynamic else f"{memory}tiles[{shared_bytes}];"
        head = f'extern "C" __global__ void __launch_bounds__({self.threads}, {residents}) KERNEL'
        body = "\n  ".join([memory, *procedure.body.splitlines()])
        headers = f"#define {self.cores.definition}\n{read_header('fragments.h')}\n{read_header(self.cores.header)}"
        source = f"#ifndef EACH\n{headers}#endif\n\n{head}({', '.join(procedure.parameters)}) {{\n  {body}\n}}\n"
        name, source = named(kind, source)
        return Entry(KernelLaunch(name, blocks, self.threads, shared_bytes * dynamic, (), ()), source)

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
    def each_run(self, squares: int) -> Iterator[None]:
        with self.each(m=self.squares, n=squares, part="SHARE / RUN"):
            self.line("const int at = part * RUN, slot = slot_of(at), place = n * 16 + place_of(at);")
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

    def store_epilogue(self, stores: Sequence[Store], dot: Dot, sums: Variable, span: Span, shared_bytes: int) -> int:
        """Does `stores` with `sums` for `dot`, and returns the shared memory that the block then needs.

        Where a lane's runs would be less than a sector of memory, the sums first meet in shared memory.
        """
        nodes = in_order(stores, lambda node: node is dot)
        users = [node for node in nodes if dot in node.inputs]
        narrows = len(users) == 1 and isinstance(users[0], Apply) and users[0].dtype in dtypes.NARROW_FLOATS
        met = cast(Scalar, users[0]) if narrows and operands_if(users[0], "convert") else dot
        tile = Tile(met.dtype, self.own_lines, span.length, 0)
        is_wide = all(self.lane.extent * store.value.dtype.itemsize >= 8 for store in stores)
        if is_wide or tile.end > max(shared_bytes, self.hardware.shared_bytes // 3):
            along = self.along_runs(span, {dot: sums})
            with self.each_run(span.length // SIDE):
                self.set(sums)
                self.store_all([along(store).only_where(self.is_real) for store in stores])
            return shared_bytes
        self.line("await_tiles<0>();")
        with self.each_run(span.length // SIDE):
            self.set(sums)
            place = f"{tile.in_stage('tiles')}.at(first_line_of<{self.squares}>(m) + line_of(slot), place)"
            self.line(f"store<RUN>({place}, {syntax.pack(self.lanes(Rewriter({dot: sums})(met)))});")
        self.line("__syncthreads();")
        lane = Axis("lane", VECTOR_BYTES // met.dtype.itemsize)
        across = span.length // lane.extent
        rounds = Axis("round", ceil_div(self.own_lines * across, self.threads))
        unroll = min(max(_UNROLLED_NODES // len(nodes), 1), 8)
        with self.lanes_along(lane), self.loop(f"int round = 0; round < {rounds.extent}; round++", unroll):
            self.bind(rounds, ["round"])
            number = rounds.as_index() * self.threads + self.thread.as_index()
            if number.high >= self.own_lines * across:
                self.line(f"if ({self.value(number)[0]} >= {self.own_lines * across}) break;")
            line, start = number // across, number % across * lane.extent
            vector = f"load<{lane.extent}>({tile.in_stage('tiles')}.at({self.value(line)[0]}, {self.value(start)[0]}))"
            self.set(value := Variable(met.dtype, f"{self.define('auto', vector)}.at[{{lane}}]", frozenset()))
            indices = {self.own: self.own_span.start + line, span.axis: span.start + start + lane.as_index()}
            inside = scalar.all_of(*[within(index, axis.extent, lane) for axis, index in indices.items()])
            self.store_all(map(Substitution({**indices, met: value}, lane, inside, indices), stores))
        return max(shared_bytes, tile.end)

    def copy(self, value: Scalar, lines: Span, places: Span, tile: str) -> None:
        """Starts copying `value` into a tile, with zeros wherever the spans overhang."""
        for place, along in self._each_vector(value.dtype, lines, places):
            element = scalar.select(along.inside, along(value), scalar.zero(value.dtype))
            load, wanted = as_masked_load(element) or (None, TRUE)
            if load and self.is_vector(load) and self.lane not in wanted.axes:
                source = f"b{load.slot} + {self.value(load.offset)[0]}"
                self.line(f"copy_vector({tile}.at({place}), {source}, {self.value(wanted)[0]});")
            else:
                self.line(f"store<{self.lane.extent}>({tile}.at({place}), {syntax.pack(self.lanes(element))});")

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
                with self.block(f"if (threadIdx.x < {left})") if left < self.threads else nullcontext():
                    yield f"{self.value(line)[0]}, {self.value(place)[0]}", Substitution(indices, lane, inside, indices)
