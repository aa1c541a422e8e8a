"""The end of a staged product: what its stores make of the sums that lanes hold."""

from collections.abc import Sequence

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.substitution import Substitution, within
from ofx.backends.gpu.codegen.tiles import SIDE, Span, Tile, TileWriter, Variable
from ofx.compiler import cost
from ofx.core.ir import scalar
from ofx.core.ir.index import Axis, Dynamic, Index
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import TRUE, Load
from ofx.kernel.loop_ir import Store, Total
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.sizes import ceil_div
from ofx.kernel.tile_ir import VECTOR_BYTES, Contraction
from ofx.kernel.tiling import TEAM_ROWS

# A loop is unrolled to about this much work. An epilogue with less than the second may be written out for each sum.
_UNROLLED_WORK, _LIGHT_WORK = 240, 30
_LINE_BYTES = 128


class Epilogue:
    """Does a product's stores and totals on the block's own lines and the columns of `span`, with `sums` for its dot.

    The sums usually meet in shared memory first. Each thread then takes whole vectors, in a loop.
    """

    def __init__(
        self, writer: TileWriter, product: Contraction, stores: Sequence[Store], sums: Variable, span: Span
    ) -> None:
        self.writer, self.stores, self.totals, self.sums, self.span = writer, stores, product.totals, sums, span
        (self.dot,), self.kept, nodes = product.dots, product.kept, product.epilogue
        self.tile = Tile(self.kept.dtype, writer.own_lines, span.length, 0)
        self.work = len(nodes) + cost.arithmetic(nodes)
        self.large_loads = [x for x in nodes if isinstance(x, Load) and x.axes >= {writer.own, span.axis}]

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
        writer.line(writer.barrier)
        return max(shared_bytes, self.write_from_tile())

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
            line = f"first_line_of<{writer.squares}>(m) + line_of(slot)"
            lanes = writer.lanes(Rewriter({self.dot: self.sums})(self.kept))
            # A tile permutes its vectors, so a run that is longer than one goes in pieces.
            width = min(len(lanes), VECTOR_BYTES // tile.dtype.itemsize)
            for at in range(0, len(lanes), width):
                place = f"{tile.in_stage('tiles')}.at({line}, place + {at})"
                writer.line(f"store<{width}>({place}, {syntax.pack(lanes[at : at + width])});")

    def write_from_tile(self) -> int:
        """A thread keeps to its columns. Returns the shared memory needed, where threads also add up their totals."""
        writer, tile, lane = self.writer, self.tile, Axis("lane", VECTOR_BYTES // self.tile.dtype.itemsize)
        across = tile.width // lane.extent
        down, thread = min(writer.threads // across, tile.lines), writer.thread.as_index()
        rounds = Axis("round", ceil_div(tile.lines, down))
        line, start = rounds.as_index() * down + thread // across % down, thread % across * lane.extent
        indices = self._indices(line, start + lane.as_index())
        inside = scalar.all_of(*[within(index, axis.extent, lane) for axis, index in indices.items()])
        unroll = min(max(_UNROLLED_WORK // self.work, 1), 8)
        for number, total in enumerate(self.totals):
            writer.line(f"Pack<{syntax.type_name(total.value.dtype)}, {lane.extent}> total{number} = {{}};")
        with (
            writer.lanes_along(lane),
            writer.sealed(f"if ({writer.rank} < {down * across})"),
            writer.loop(f"int round = 0; round < {rounds.extent}; round++", unroll),
        ):
            writer.bind(rounds, ["round"])
            if line.high >= tile.lines:
                writer.line(f"if ({writer.value(line)[0]} >= {tile.lines}) break;")
            place = f"{tile.in_stage('tiles')}.at({writer.value(line)[0]}, {writer.value(start)[0]})"
            vector = writer.define("auto", f"load<{lane.extent}>({place})")
            writer.set(value := Variable(tile.dtype, f"{vector}.at[{{lane}}]", frozenset()))
            along = Substitution({**indices, self.kept: value}, lane, inside, indices)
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
