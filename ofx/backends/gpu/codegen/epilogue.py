"""The end of a staged product: what its stores make of the sums that lanes hold."""

from collections.abc import Sequence

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.access import alignment, usual_stride
from ofx.backends.gpu.codegen.substitution import Substitution, within
from ofx.backends.gpu.codegen.tiles import SIDE, Span, Tile, TileWriter, Variable
from ofx.compiler import cost
from ofx.core.ir import scalar
from ofx.core.ir.dtypes import DType, bool_
from ofx.core.ir.index import Axis, Dynamic, Index
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import TRUE, Load, Scalar
from ofx.kernel.loop_ir import Store, Total
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.sizes import ceil_div
from ofx.kernel.tile_ir import VECTOR_BYTES, Contraction, Dot
from ofx.kernel.tiling import TEAM_ROWS

# A loop is unrolled to about this much work. An epilogue with less than the second may be written out for each sum.
_UNROLLED_WORK, _LIGHT_WORK = 240, 30
_LINE_BYTES = 128
# The registers that loads of later rounds may wait in, once the sums have left theirs.
_AHEAD_WORDS = 24


class Epilogue:
    """Does a product's stores and totals on the block's own lines and the columns of `span`, with `sums` for its dot.

    The sums usually meet in shared memory first. Each thread then takes whole vectors, in a loop.
    """

    def __init__(
        self, writer: TileWriter, product: Contraction, stores: Sequence[Store], sums: Variable, span: Span
    ) -> None:
        self.writer, self.stores, self.totals, self.sums, self.span = writer, stores, product.totals, sums, span
        (self.dot,), self.kept = product.dots, product.kept
        nodes = in_order([*stores, *self.totals], lambda node: isinstance(node, Dot))
        self.tile = Tile(self.kept.dtype, writer.own_lines, span.length, 0)
        self.work = len(nodes) + cost.arithmetic(nodes)
        self.large_loads = [x for x in nodes if isinstance(x, Load) and x.axes >= {writer.own, span.axis}]

    @property
    def _stores_down_rows(self) -> bool:
        """Whether its results are all transposed, so that neighbouring threads should take neighbouring lines."""
        strides = [usual_stride(store.offset, self.span.axis) for store in self.stores]
        return not self.totals and min(strides) >= cost.SECTOR_BYTES

    def prefetch(self) -> None:
        """Asks the cache for the lines of the large arrays that it will read."""
        writer, span = self.writer, self.span
        for load in self.large_loads:
            if load.offset.stride(span.axis) != 1 or any(isinstance(x, Dynamic) for x in in_order([load])):
                continue
            width = _LINE_BYTES // load.dtype.itemsize
            across = ceil_div(span.length, width)
            for first in range(0, writer.own_lines * across, writer.threads):
                number = writer.thread.as_index() + first
                indices = self._indices(number // across, number % across * width)
                placed = Rewriter(indices)(load)
                inside = [scalar.in_range(index, axis.extent) for axis, index in indices.items()]
                wanted = scalar.all_of(
                    *inside, scalar.in_range(number, writer.own_lines * across), placed.guard or TRUE
                )
                writer.line(
                    f"if ({writer.value(wanted)[0]}) prefetch(b{load.slot} + {writer.value(placed.offset)[0]});"
                )

    def write(self, shared_bytes: int) -> int:
        """Returns the shared memory that the block needs, if it has `shared_bytes` so far."""
        writer, tile = self.writer, self.tile
        fills_sectors = all(writer.lane.extent * store.value.dtype.itemsize >= 8 for store in self.stores)
        is_light = fills_sectors and not self.large_loads and self.work < _LIGHT_WORK
        if not self.totals and (is_light or tile.end > max(shared_bytes, writer.hardware.shared_bytes // 3)):
            self.write_from_registers()
            return shared_bytes
        writer.line("await_tiles<0>();")
        self.gather()
        return max(shared_bytes, self.write_from_tile(writer.barrier, _AHEAD_WORDS))

    def write_from_registers(self) -> None:
        writer, along = self.writer, self.writer.along_runs(self.span, {self.dot: self.sums})
        with writer.each_run(self.span.length // SIDE):
            writer.set(self.sums)
            writer.store_all([along(store).only_where(writer.is_real) for store in self.stores])

    def gather(self) -> None:
        """Puts the sums in the tile, at the start of shared memory."""
        writer, tile = self.writer, self.tile
        with writer.each_run(tile.width // SIDE):
            writer.set(self.sums)
            line = f"first_line_of<{writer.squares}>(0) + line_of(slot)"
            lanes = writer.lanes(Rewriter({self.dot: self.sums})(self.kept))
            # A tile permutes its vectors, so a run that is longer than one goes in pieces.
            width = min(len(lanes), VECTOR_BYTES // tile.dtype.itemsize)
            for at in range(0, len(lanes), width):
                place = f"{tile.in_stage('tiles')}.at({line}, place + {at}) + m * {TEAM_ROWS * tile.panel}"
                writer.line(f"store<{width}>({place}, {syntax.pack(lanes[at : at + width])});")

    def write_from_tile(self, wait: str, spare_words: int) -> int:
        """A thread keeps to its columns, and loads some rounds ahead into `spare_words`, from before it must `wait`.

        Returns the shared memory needed, where threads also add up their totals.
        """
        writer, tile, lane = self.writer, self.tile, Axis("lane", VECTOR_BYTES // self.tile.dtype.itemsize)
        across = tile.width // lane.extent
        down, thread = min(writer.threads // across, tile.lines), writer.thread.as_index()
        rounds = Axis("round", ceil_div(tile.lines, down))
        line, start = rounds.as_index() * down + thread // across % down, thread % across * lane.extent
        is_busy = scalar.all_of(scalar.in_range(thread, down * across), scalar.in_range(line, tile.lines))
        if self._stores_down_rows:
            rounds = Axis("round", ceil_div(tile.lines * across, writer.threads))
            vector = rounds.as_index() * writer.threads + thread
            line, start = vector % tile.lines, vector // tile.lines % across * lane.extent
            is_busy = scalar.in_range(vector, tile.lines * across)
        indices = self._indices(line, start + lane.as_index())
        inside = scalar.all_of(*[within(index, axis.extent, lane) for axis, index in indices.items()])
        with writer.lanes_along(lane):
            early = _EarlyLoads(writer, self.large_loads, Substitution(indices, lane, inside, indices), spare_words)
            unroll = min(max(_UNROLLED_WORK // self.work, 1 + bool(early.loads)), early.most_rounds, 8)
            unroll = ceil_div(rounds.extent, ceil_div(rounds.extent, unroll))
            for number, total in enumerate(self.totals):
                writer.line(f"Pack<{syntax.type_name(total.value.dtype)}, {lane.extent}> total{number} = {{}};")
            early.declare(unroll)
            with writer.each(near=unroll):
                early.fetch(rounds, "near", is_busy)
            writer.line(wait)
            with writer.loop(f"int far = 0; far < {rounds.extent}; far += {unroll}", 1), writer.each(near=unroll):
                writer.bind(rounds, ["(far + near)"])
                is_past = f"far + near >= {rounds.extent} || " * bool(rounds.extent % unroll)
                writer.line(f"if ({is_past}!{writer.value(is_busy)[0]}) break;")
                place = f"{tile.in_stage('tiles')}.at({writer.value(line)[0]}, {writer.value(start)[0]})"
                held = {self.kept: _lanes_of(writer, tile.dtype, f"load<{lane.extent}>({place})"), **early.take()}
                early.fetch(rounds, f"far + near + {unroll}", is_busy)
                along = Substitution({**indices, **held}, lane, inside, indices)
                for number, total in enumerate(self.totals):
                    terms = writer.lanes(scalar.select(inside, along(total.value), scalar.zero(total.value.dtype)))
                    writer.line(" ".join(f"total{number}.at[{at}] += {term};" for at, term in enumerate(terms)))
                writer.store_all(map(along, self.stores))
        for number, total in enumerate(self.totals):
            self._store_total(total, f"total{number}", down)
        return max([tile.end, *[writer.threads * lane.extent * total.value.dtype.itemsize for total in self.totals]])

    def _store_total(self, total: Total, name: str, down: int) -> None:
        """`down` threads have a part for each column. The first split of the block's rows gets all of their sum."""
        writer, span, type = self.writer, self.span, syntax.type_name(total.value.dtype)
        writer.line(writer.barrier)
        writer.line(f"((decltype({name})*)tiles)[{writer.rank}] = {name};")
        writer.line(writer.barrier)
        left = f"least({span.length}, {span.axis.extent} - {writer.value(span.start)[0]})"
        with writer.loop(f"int place = {writer.rank}; place < {left}; place += {writer.threads}", 1):
            writer.line(f"{type} sum = 0;")
            writer.line(f"EACH(part, {down}) sum += (({type}*)tiles)[part * {span.length} + place];")
            with writer.block(f"EACH(split, {writer.own_lines // TEAM_ROWS})"):
                at = f"(i64)(top / {TEAM_ROWS} + split) * {total.stride} + {writer.value(span.start)[0]} + place"
                writer.line(
                    f"if (top + split * {TEAM_ROWS} < {writer.own.extent}) b{total.slot}[{at}] = split ? 0 : sum;"
                )

    def _indices(self, line: Index, place: Index) -> dict[Axis, Index]:
        return {self.writer.own: self.writer.own_span.start + line, self.span.axis: self.span.start + place}


class _EarlyLoads:
    """Those of `loads` that are whole words once `placed`, which wait in registers for the round numbered `near`."""

    def __init__(self, writer: TileWriter, loads: Sequence[Load], placed: Substitution, spare_words: int) -> None:
        self.writer, lane, words = writer, writer.lane, 0
        self.loads: dict[Load, tuple[str, Load, int]] = {}
        for load in (load for load in loads if not any(isinstance(x, Dynamic | Dot) for x in in_order([load]))):
            own, count = placed(load), lane.extent * load.dtype.itemsize // 4
            width, phase = alignment(own.offset, lane, load.dtype.itemsize)
            is_whole = width == min(lane.extent, VECTOR_BYTES // load.dtype.itemsize) and not phase
            if is_whole and lane not in (own.guard or TRUE).axes and 0 < count <= spare_words - words:
                self.loads[load], words = (writer.name("ahead"), own, count), words + count
        self.most_rounds = spare_words // max(words, 1)

    def declare(self, rounds: int) -> None:
        for name, _, count in self.loads.values():
            self.writer.line(f"Pack<u32, {count}> {name}[{rounds}];")

    def fetch(self, rounds: Axis, round: str, is_busy: Scalar) -> None:
        if not self.loads:
            return
        writer, later = self.writer, Axis("later", rounds.extent)
        then = Rewriter({rounds: later.as_index()})
        with writer.block(f"if ({round} < {rounds.extent})"):
            writer.bind(later, [f"({round})"])
            for name, load, count in self.loads.values():
                at, wanted = (
                    writer.value(then(x))[0] for x in (load.offset, scalar.all_of(is_busy, load.guard or TRUE))
                )
                writer.line(f"{name}[near] = load<{count}>((const u32*)(b{load.slot} + {at}), {wanted});")

    def take(self) -> dict[Scalar, Scalar]:
        held: dict[Scalar, Scalar] = {}
        for load, (name, _, _) in self.loads.items():
            kind = f"Pack<{syntax.element_name(load.dtype)}, {self.writer.lane.extent}>"
            held[load] = _lanes_of(self.writer, load.dtype, f"bitcast<{kind}>({name}[near])")
        return held


def _lanes_of(writer: TileWriter, dtype: DType, pack: str) -> Variable:
    name = writer.define("auto", pack)
    writer.set(value := Variable(dtype, f"({name}.at[{{lane}}]{' != 0' * (dtype == bool_)})", frozenset()))
    return value
