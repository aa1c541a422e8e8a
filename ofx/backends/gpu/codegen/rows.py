"""The schedule of a kernel with passes: a team of threads, from one to a whole block, sweeps each row.

No thread leaves early, as all must meet at barriers and lane exchanges. One that falls past the last row or
column repeats that one's loads, and its results are dropped.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.online import OnlineSum, online_sums
from ofx.backends.gpu.codegen.row_effort import roots_of, unrolling
from ofx.backends.gpu.codegen.row_layout import FOLD_BYTES, RowLayout, assign_slots
from ofx.backends.gpu.codegen.writer import Procedure, Writer, held_back
from ofx.backends.gpu.driver import Hardware
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import Axis, Dynamic, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import TRUE, Load, Scalar
from ofx.kernel.loop_ir import Kernel, Pass, Reduce, Store, Total, identity, needs_a_pass
from ofx.kernel.rewriting import operands_if
from ofx.kernel.sizes import ceil_div

# The fewest steps that are worth a loop without checks.
_UNCHECKED_STEPS = 4
# What all blocks together prefetch of their next long rows. Twice this is evicted before it is used.
_PREFETCHED_BYTES = 10 * 2**20
_CACHE_LINE_BYTES = 128
# The registers that a row's loads may wait in, beside what is kept.
_EARLY_WORDS = 48
# Teams' own barriers limit a processor to four blocks, and a block to 15 teams.
_LARGE_BLOCK = 512


class _Variable(Scalar):
    """A value that the schedule computes itself."""

    dtype: DType
    name: str


class _Partial(NamedTuple):
    """A variable that holds one thread's part of a reduction."""

    name: str
    operation: str
    dtype: DType


def schedule_rows(kernel: Kernel, hardware: Hardware, threads: int | None, any_size: bool) -> Procedure:
    layouts = [RowLayout(kernel, hardware, threads, any_size)]
    # Totals leave registers for only a step or two, so shorter vectors may divide a row more evenly.
    if kernel.has_totals and layouts[0].lane.extent == 8 and not any_size:
        layouts.append(RowLayout(kernel, hardware, threads, any_size, most_lanes=4))
    return _RowWriter(min(layouts, key=lambda layout: layout.seconds or 0)).write()


class _RowWriter:
    def __init__(self, layout: RowLayout) -> None:
        self.layout, self.kernel = layout, layout.kernel
        self.writer = Writer(layout.kernel, layout.lane, layout.hardware, layout.any_size)
        self.split = Axis("split", max(layout.kernel.splits, 2))
        self.totals = list(dict.fromkeys(total for each in layout.passes for total in each.totals))
        self.real_row = self._flag("real_row", layout.row_count % layout.row_threads)
        self.real_column = self._flag("real_column", layout.column_count % layout.column_threads)
        self.real_element = scalar.all_of(self.real_column, layout.rewrite.inside)
        self.in_registers = layout.storage == "registers"
        self.unroll = unrolling(self.kernel, layout.lane.extent)
        # Where each kept value and each total is during a step.
        self.places: dict[Scalar | Total, str] = {}
        self.kept_bytes = self.fold_bytes = 0
        first = [value for value, life in layout.kept.items() if life.first == 0 and layout.storage == "shared"]
        self.copied = [load for load in first if isinstance(load, Load) and self.writer.is_vector(load)]

    def _flag(self, name: str, overhang: int) -> Scalar:
        return _Variable(dtypes.bool_, name) if overhang or self.layout.any_size else TRUE

    def write(self) -> Procedure:
        layout, writer = self.layout, self.writer
        self._number_threads()
        self._declare_kept()
        # A block that has a processor to itself leaves memory idle while it computes.
        is_alone = self.kept_bytes > layout.hardware.shared_bytes // 2 and layout.row_threads == 1
        has_next = layout.row_count > 2 * layout.hardware.processors and not (layout.any_size or self.totals)
        writer.streams = bool(self.copied) and is_alone and has_next
        if self.totals:
            groups = self.kernel.splits
            writer.bind(self.split, ["group"])
            self._start_totals()
            end, stride = writer.number(layout.row_count), writer.number(groups * layout.row_threads)
            header = f"{writer.index} top = group * {layout.row_threads}; top < {end}; top += {stride}"
            with writer.loop(header, 1 if self.kernel.has_reductions else self.unroll):
                self._write_row("top")
            if self.in_registers:
                self._finish_totals()
        else:
            groups = ceil_div(layout.row_count, layout.row_threads)
            self._write_row(f"group * {layout.row_threads}")
        residents = 1024 // layout.threads if layout.storage == "shared" else 1
        scratch_bytes = self.kept_bytes + self.fold_bytes
        return writer.finish("rows", groups * layout.tiles, layout.threads, scratch_bytes, residents, layout.seconds)

    def _number_threads(self) -> None:
        layout, writer = self.layout, self.writer
        (minor, major), count = ("xy", layout.column_threads) if not layout.rows_first else ("yx", layout.row_threads)
        writer.line(f"const int {minor} = threadIdx.x % {count}, {major} = threadIdx.x % {layout.threads} / {count};")
        tiles = "1" if self.kernel.has_reductions else f"(u32){writer.number(layout.tiles)}"
        writer.line(f"const {writer.index} group = block / {tiles}, tile = block % {tiles};")

    def _clamp(self, axis: Axis, real: Scalar, position: str, count: int) -> None:
        if isinstance(real, _Variable):
            limit = self.writer.number(count)
            self.writer.line(f"const bool {real.name} = {position} < {limit};")
            self.writer.bind(real, [real.name])
            position = f"{real.name} ? {position} : {limit} - 1"
        self.writer.bind_axis(axis, axis.name, position)

    def _each_step(self) -> Iterator[None]:
        """Yields inside each of the loops that together visit a thread's columns."""
        layout, writer = self.layout, self.writer
        index, position = writer.index, f"(tile + step) * {layout.column_threads} + x"
        steps = str(layout.steps) if self.in_registers else writer.number(layout.steps)
        unroll = None if self.in_registers else self.unroll
        if layout.hardware.saves_registers and not (self.in_registers and (layout.kept or self.kernel.has_totals)):
            unroll = 1
        header = f"{index} step = 0; step < {steps}; step++"
        inner = layout.inner_steps
        if unroll and self.real_element is not TRUE and len(inner) >= _UNCHECKED_STEPS and not layout.any_size:
            # Away from the ends of the row nothing needs checking.
            with writer.loop(f"{index} step = {inner.start}; step < {inner.stop}; step++", unroll):
                writer.bind_axis(layout.column, "column", position)
                for condition in (self.real_column, layout.rewrite.inside):
                    writer.bind(condition, ["true"])
                yield
            first = 0 if inner.start else inner.stop
            header, unroll = f"{index} step = {first}; step < {steps}; step = step ? step + 1 : {inner.stop}", 1
        with writer.loop(header, unroll):
            self._clamp(layout.column, self.real_column, position, layout.column_count)
            yield

    def _pack(self, value: Scalar) -> str:
        return f"Pack<{syntax.type_name(value.dtype)}, {self.layout.lane.extent}>"

    def _elements(self, place: str) -> list[str]:
        return [f"{place}.at[{lane}]" for lane in range(self.layout.lane.extent)]

    def _declare_kept(self) -> None:
        layout, writer = self.layout, self.writer
        for value, owner in assign_slots(layout.kept).items():
            name, pack = writer.name("kept"), self._pack(value)
            if owner is not value:
                self.places[value] = self.places[owner]
            elif self.in_registers:
                writer.line(f"{pack} {name}[{layout.steps}];")
                self.places[value] = f"{name}[step]"
            else:
                # Each thread reads back only what it wrote, so this needs no barrier.
                writer.line(f"{pack}* const {name} = ({pack}*)(scratch + {self.kept_bytes});")
                self.places[value] = f"{name}[step * {layout.threads} + threadIdx.x]"
                self.kept_bytes += layout.steps * layout.threads * layout.lane.extent * value.dtype.itemsize

    def _write_row(self, top: str) -> None:
        layout, writer = self.layout, self.writer
        self._clamp(layout.row, self.real_row, f"{top} + y", layout.row_count)
        if self.copied:
            self._copy_row()
        online: list[OnlineSum] = []
        for number, (each, following) in enumerate(zip(layout.passes, [*layout.passes[1:], None])):
            if online:
                online = []
                continue
            online = online_sums(each, following) if following and not layout.kept else []
            self._write_pass(number, each, online)
        for loop in self.kernel.loops:
            writer.value(layout.rewrite(loop))
        leader = _Variable(dtypes.bool_, "leader")
        writer.bind(leader, ["(x + tile == 0)"])
        stores = [layout.rewrite(store).only_where(self.real_row, leader) for store in self.kernel.stores]
        writer.store_all(stores)

    def _copy_row(self) -> None:
        """Asks for a whole long row at once, where a loop would wait for it piece by piece."""
        layout, writer = self.layout, self.writer
        # What the passes read once a row, such as a label, would otherwise be waited for after the row itself.
        for node in in_order(layout.passes):
            if isinstance(node, Load) and node.axes <= {layout.row} and not needs_a_pass(node):
                writer.value(node)
        with writer.loop(f"{writer.index} step = 0; step < {writer.number(layout.steps)}; step++", self.unroll):
            self._clamp(layout.column, self.real_column, f"step * {layout.column_threads} + x", layout.column_count)
            for load in self.copied:
                source = f"b{load.slot} + {writer.value(load.offset)[0]}"
                wanted = " | ".join(dict.fromkeys(writer.lanes(load.guard or TRUE)))
                writer.line(f"copy_vector(&{self.places[load]}, {source}, {wanted});")
        writer.line("end_copies();")
        writer.line("await_copies<0>();")

    def _write_pass(self, number: int, each: Pass, online: Sequence[OnlineSum]) -> None:
        layout, writer = self.layout, self.writer
        partials = {}
        for reduce in (*each.reductions, *[x.sum for x in online]):
            lanes = layout.lane.extent if layout.rows_first else 1
            partials[reduce] = [_Partial(writer.name("r"), reduce.operation, reduce.dtype) for _ in range(lanes)]
            start = syntax.literal(identity(reduce.operation, reduce.dtype))
            names = ", ".join(f"{partial.name} = {start}" for partial in partials[reduce])
            writer.line(f"{syntax.type_name(reduce.dtype)} {names};")
        roots = [*roots_of(each), *[value for value, life in layout.kept.items() if life.first == number]]
        early = self._load_early(roots, number)
        for _ in self._each_step():
            for value, life in layout.kept.items():
                if life.first < number <= life.last or (value in self.copied and number == 0):
                    self._recall(value)
            for load, name in early.items():
                writer.bind(load, self._elements(f"{name}[step]"))
            writer.load_first(roots)
            for value, life in layout.kept.items():
                if life.first == number and value not in self.copied:
                    writer.line(f"{self.places[value]} = {syntax.pack(writer.lanes(value))};")
            if self.totals and number == 0:
                self._prefetch()
            for reduce in each.reductions:
                self._add_term(reduce, partials, [x for x in online if x.peak is reduce])
            for total in dict.fromkeys(each.totals):
                self._add_to_total(total)
            writer.store_all(store.only_where(self.real_row, self.real_column) for store in each.stores)
        if writer.streams and number == 0:
            self._prefetch_next_row()
        own_peaks = [[writer.define("auto", part.name) for part in partials[x.peak]] for x in online]
        self._finish_reductions({reduce: partials[reduce] for reduce in each.reductions})
        for x, peaks in zip(online, own_peaks):
            for part, peak, base in zip(partials[x.sum], peaks, writer.lanes(x.base)):
                writer.line(f"{part.name} *= exp({peak} - {base});")
        self._finish_reductions({x.sum: partials[x.sum] for x in online})

    def _load_early(self, roots: Sequence[Node], number: int) -> dict[Load, str]:
        """Starts the loads of all steps of a pass, if branches would make each step wait for its own."""
        layout, writer = self.layout, self.writer
        if not self.in_registers or layout.steps == 1:
            return {}
        known = {value for value, life in layout.kept.items() if life.first < number}
        nodes = [x for x in in_order(roots, lambda x: layout.column not in x.axes or x in known) if x not in known]
        nodes = [x for x in nodes if layout.column in x.axes and (layout.is_streamed(x) or not isinstance(x, Load))]
        early = {load: writer.name("early") for load in held_back(nodes, layout.lane, _EARLY_WORDS // layout.steps)}
        for load, name in early.items():
            writer.line(f"{self._pack(load)} {name}[{layout.steps}];")
        for _ in self._each_step() if early else ():
            for value, life in layout.kept.items():
                if life.first < number <= life.last:
                    self._recall(value)
            for load, name in early.items():
                writer.line(f"{name}[step] = {syntax.pack(writer.lanes(load))};")
        return early

    def _add_term(self, reduce: Reduce, partials: Mapping[Reduce, list[_Partial]], online: Sequence[OnlineSum]) -> None:
        writer, parts = self.writer, partials[reduce]
        term = scalar.select(self.real_element, reduce.value, identity(reduce.operation, reduce.dtype))
        weights = [writer.lanes(scalar.select(self.real_element, x.weight, scalar.zero(reduce.dtype))) for x in online]
        for lane, text in enumerate(writer.lanes(term)):
            name, operation, dtype = parts[lane % len(parts)]
            for x, weight in zip(online, weights):
                sum = partials[x.sum][lane % len(parts)].name
                writer.line(f"{sum} = add_online({sum}, {name}, {text}, {weight[lane]});")
            writer.line(f"{name} = {syntax.operation(operation, [name, text], dtype, dtype)};")

    def _finish_reductions(self, partials: Mapping[Reduce, list[_Partial]]) -> None:
        stride = self.layout.row_threads if self.layout.rows_first else 1
        self._fold([part for parts in partials.values() for part in parts], stride, self.layout.column_threads)
        for reduce, parts in partials.items():
            self.writer.bind(reduce, [part.name for part in parts])

    def _prefetch(self) -> None:
        """A block that loops over rows leaves memory idle at its barriers and branches, so it asks for a later row."""
        layout, writer = self.layout, self.writer
        ahead = self.kernel.splits * layout.row_threads
        loads = [node for node in in_order(layout.kept) if layout.column in node.axes]
        if not loads and any(operands_if(node, "div") and layout.row in node.axes for node in in_order(layout.passes)):
            ahead, loads = 2 * ahead, [node for node in in_order(layout.passes) if layout.column in node.axes]
        for load in loads:
            if isinstance(load, Load) and load.guard in (None, layout.rewrite.inside):
                stride = dict(load.offset.terms).get(layout.row)
                if stride and not any(isinstance(node, Dynamic) for node in in_order([load.offset])):
                    address = f"b{load.slot} + {writer.value(load.offset + ahead * stride)[0]}"
                    writer.line(f"if (row < {writer.number(layout.row_count - ahead)}) prefetch({address});")

    def _prefetch_next_row(self) -> None:
        """Asks for the start of the row that this processor is likely to take next."""
        layout, writer, ahead = self.layout, self.writer, self.layout.hardware.processors
        for load in self.copied:
            terms, itemsize = dict(load.offset.terms), load.dtype.itemsize
            # Only where rows follow each other in a plain array is the address sure to be inside it.
            if terms.get(layout.row) == self.kernel.column_count and terms.get(layout.column) == layout.lane.extent:
                count = min(_PREFETCHED_BYTES // ahead // len(self.copied) // itemsize, self.kernel.column_count // 2)
                line, length = _CACHE_LINE_BYTES // itemsize, writer.number(self.kernel.column_count)
                header = f"int at = threadIdx.x * {line}; at < {count}; at += {layout.threads * line}"
                address = f"b{load.slot} + (row + {ahead}) * {length} + at"
                writer.line(f"if (row < {writer.number(layout.row_count - ahead)}) for ({header}) prefetch({address});")

    def _recall(self, value: Scalar) -> None:
        elements = self._elements(self.writer.define(self._pack(value), self.places[value]))
        self.writer.bind(value, elements if self.layout.lane in value.axes else elements[:1])

    def _fold(self, partials: Sequence[_Partial], stride: int, count: int, wanted: str = "") -> None:
        """Leaves in each of `partials`, where that is `wanted`, its value over `count` threads `stride` apart."""
        if count == 1:
            return
        writer, wavefront, team = self.writer, self.layout.hardware.wavefront, f"Team<{stride}, {count}>"
        if stride < wavefront:
            for name, operation, dtype in partials:
                writer.line(f"{name} = {team}::in_wavefront({name}, {syntax.fold(operation, dtype)});")
        if stride * count <= wavefront:
            return
        is_apart = not wanted and stride == 1 and self._teams_go_apart
        barrier = f"{team}::meet();" if is_apart else "__syncthreads();"
        room = self.layout.threads // max(stride, wavefront) * stride * 8
        for first in range(0, len(partials), FOLD_BYTES // room):
            batch = partials[first : first + FOLD_BYTES // room]
            self.fold_bytes = max(self.fold_bytes, len(batch) * room)
            places = [
                f"({syntax.type_name(partial.dtype)}*)(scratch + {self.kept_bytes + number * room})"
                for number, partial in enumerate(batch)
            ]
            for partial, place in zip(batch, places):
                writer.line(f"{team}::publish({place}, {partial.name});")
            writer.line(barrier)
            with writer.block(f"if ({wanted})") if wanted and stride >= wavefront else nullcontext():
                for (name, operation, dtype), place in zip(batch, places):
                    writer.line(f"{name} = {team}::collect({place}, {syntax.fold(operation, dtype)});")
            writer.line(barrier)

    @property
    def _teams_go_apart(self) -> bool:
        """Whether a block's teams take their rows at their own pace, so that one computes while another waits.

        They may then be at different folds, whose parts keep out of each other's way only if they are of one size.
        """
        layout = self.layout
        sizes = {reduce.dtype.itemsize for each in layout.passes for reduce in each.reductions}
        has_teams = layout.column_threads < layout.threads == _LARGE_BLOCK
        return bool(self.totals) and self.in_registers and has_teams and len(sizes) == 1

    def _split_offset(self, total: Total) -> Index:
        return total.offset + self.split.as_index() * total.stride

    def _write_split(self, total: Total, value: Scalar, *conditions: Scalar) -> None:
        store = Store(total.slot, self._split_offset(total), value, None, None)
        self.writer.store_all([store.only_where(self.real_element, *conditions)])

    def _start_totals(self) -> None:
        if self.in_registers:
            for total in self.totals:
                name = self.writer.name("total")
                self.writer.line(f"{self._pack(total.value)} {name}[{self.layout.steps}] = {{}};")
                self.places[total] = f"{name}[step]"
        else:
            for _ in self._each_step():
                for total in self.totals:
                    self._write_split(total, scalar.zero(total.value.dtype))

    def _add_to_total(self, total: Total) -> None:
        dtype = total.value.dtype
        if self.in_registers:
            terms = self.writer.lanes(scalar.select(self.real_row, total.value, scalar.zero(dtype)))
            self.writer.line(" ".join(f"{a} += {b};" for a, b in zip(self._elements(self.places[total]), terms)))
            return
        # The rows of a block take turns, since they add to the same memory.
        turn, rows = _Variable(dtypes.bool_, "turn"), self.layout.row_threads
        with self.writer.loop(f"int turn = 0; turn < {rows}; turn++", 1):
            self.writer.bind(turn, ["(turn == y)"])
            mine = scalar.all_of(turn, self.real_row)
            so_far = Load(dtype, total.slot, self._split_offset(total), scalar.all_of(mine, self.real_element))
            if rows > 1:
                self.writer.line("__syncthreads();")
            self._write_split(total, scalar.apply("add", so_far, total.value), mine)

    def _finish_totals(self) -> None:
        layout, writer = self.layout, self.writer
        first_row = _Variable(dtypes.bool_, "first_row")
        writer.bind(first_row, ["(y == 0)"])
        if self.fold_bytes:  # A team may still be using that memory.
            writer.line("__syncthreads();")
        for _ in self._each_step():
            parts = [
                _Partial(element, "add", total.value.dtype)
                for total in self.totals
                for element in self._elements(self.places[total])
            ]
            self._fold(parts, 1 if layout.rows_first else layout.column_threads, layout.row_threads, "y == 0")
            for total in self.totals:
                summed = _Variable(total.value.dtype, self.places[total])
                writer.bind(summed, self._elements(self.places[total]))
                self._write_split(total, summed, first_row)
