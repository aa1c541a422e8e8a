"""The schedule of a `BlockProgram`: its loops as C++, and each stage spread over the threads of the block."""

from collections.abc import Sequence
from contextlib import ExitStack

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.contraction import ProductWriter
from ofx.backends.gpu.codegen.unrolling import Placing, Vector, streamed_vectors, with_vectors
from ofx.backends.gpu.codegen.vector_writer import Code, VectorWriter
from ofx.backends.gpu.codegen.writer import Procedure
from ofx.backends.gpu.driver import Hardware
from ofx.core.ir import scalar
from ofx.core.ir.index import Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Load, Scalar
from ofx.kernel.loop_ir import Kernel, Store, identity, spread
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import (
    BLOCK_THREADS,
    VECTOR_BYTES,
    Barrier,
    BlockProgram,
    Contraction,
    For,
    If,
    Statement,
    While,
)

# Iterations between looks at the cancel flag, which is across the bus.
_TICKS = 256
# The most nodes that a thread's elements of a stage are unrolled to, and the registers for loads that run ahead.
_UNROLLED_NODES, _PREFETCHED_WORDS = 400, 64


def schedule_block_program(program: BlockProgram, hardware: Hardware) -> Procedure:
    return _BlockWriter(program, hardware).write()


class _BlockWriter:
    def __init__(self, program: BlockProgram, hardware: Hardware) -> None:
        self.program, self.verdict = program, round_up(program.shared_bytes, VECTOR_BYTES)
        self.writer = VectorWriter(program, hardware, self.verdict + VECTOR_BYTES)
        self.thread = self.writer.thread.as_index()
        self.tiles = {tile.slot for tile in program.tiles}
        # The variables that hold the loads of some stages, which were started an iteration early.
        self.prefetched: dict[Node, dict[Vector, str]] = {}

    def write(self) -> Procedure:
        writer, program = self.writer, self.program
        writer.bind(program.block, [f"({writer.index})block"])
        for tile in program.tiles:
            type = syntax.element_name(tile.dtype)
            writer.line(f"{type}* const b{tile.slot} = ({type}*)(scratch + {tile.start});")
        if program.interruptible:
            writer.line("u32 ticks = 0;")
        self._statements(program.body)
        residents = 2 if self._gains_by_a_second_block() else 1
        return writer.finish("block", program.block.extent, BLOCK_THREADS, writer.shared_bytes, residents)

    def _gains_by_a_second_block(self) -> bool:
        """Whether to leave registers for one. A product has better uses for them."""
        hardware, program = self.writer.hardware, self.program
        fits = 2 * self.writer.shared_bytes < hardware.shared_bytes and program.block.extent > hardware.processors
        return fits and not any(isinstance(node, Contraction) for node in program.nodes)

    def _statements(self, statements: Sequence[Statement]) -> None:
        writer = self.writer
        for statement in statements:
            match statement:
                case Barrier():
                    writer.line("__syncthreads();")
                case For():
                    self._for(statement)
                case While():
                    with writer.sealed("while (true)"):
                        self._tick()
                        writer.line(f"if (!{self._condition(statement.condition)}) break;")
                        self._statements(statement.body)
                case If():
                    with writer.sealed(f"if ({self._condition(statement.condition)})"):
                        self._statements(statement.body)
                    with writer.sealed("else"):
                        self._statements(statement.otherwise)
                case Contraction():
                    self._product(statement)
                case Kernel():
                    with writer.sealed(""):
                        (self._rows if statement.passes else self._map)(statement)

    def _text(self, value: Scalar) -> str:
        return self.writer.text(with_vectors([value])[0])

    def _condition(self, value: Scalar) -> str:
        """Its loads stay in a scope of their own, since later stages may overwrite what they read."""
        self.writer.line(f"bool {(name := self.writer.name('holds'))};")
        with self.writer.sealed(""):
            self.writer.line(f"{name} = {self._text(value)};")
        return name

    def _tick(self) -> None:
        if self.program.interruptible:
            self.writer.line(
                f"if (++ticks % {_TICKS} == 0 && is_cancelled(cancelled, scratch + {self.verdict})) return;"
            )

    def _for(self, loop: For) -> None:
        """What an iteration reads from memory is loaded during the one before (software pipelining)."""
        writer, counter = self.writer, loop.counter
        streams, words = {}, 0
        changing = {node.slot for node in in_order(loop.body) if isinstance(node, Store)}
        for stage in loop.body:
            if isinstance(stage, Kernel) and not stage.passes and (stores := self._unrolled(stage)):
                vectors = [x for x in streamed_vectors(stores, counter) if x.slot not in changing | self.tiles]
                words += sum(max(vector.words, 1) for vector in vectors)
                if vectors and words <= _PREFETCHED_WORDS:
                    streams[stage] = vectors
        streamed = list(dict.fromkeys(vector for vectors in streams.values() for vector in vectors))
        with writer.sealed(""), writer.pipelined(counter, streamed, 1) as held, writer.sealed(""):
            self._tick()
            self.prefetched |= {stage: {x: held[x] for x in vectors} for stage, vectors in streams.items()}
            self._statements(loop.body)
            for stage in streams:
                del self.prefetched[stage]

    def _product(self, stage: Contraction) -> None:
        writer, product = self.writer, ProductWriter(stage, self.writer)
        with writer.sealed(""), writer.each("round", product.blocks, 1) as round:
            product.write(round.name)
            if stage.spare_bytes and product.blocks > 1:
                writer.line("__syncthreads();")

    def _width(self, stage: Kernel) -> int:
        """How many neighbouring points a thread takes at a time."""
        sizes = [
            (x.value if isinstance(x, Store) else x).dtype.itemsize for x in stage.nodes if isinstance(x, Load | Store)
        ]
        width = min(VECTOR_BYTES // max(sizes), 8)
        while width > 1 and (stage.row_count % width or stage.row_count <= BLOCK_THREADS * width // 2):
            width //= 2
        return 1 if width * len(stage.nodes) > 4 * _UNROLLED_NODES else width

    def _at_points(self, stage: Kernel, units: Sequence[Index], *, are_inside: bool = False) -> list[Store]:
        """The stores of a stage without passes, for a thread's `units` of points."""
        width, stores = self._width(stage), []
        for unit in units:
            inside = scalar.TRUE if are_inside else scalar.in_range(unit, stage.row_count // width)
            for point in range(width):
                place = Placing(spread(unit * width + point, stage.rows), dict.fromkeys(stage.rows, inside))
                stores += [place(store).only_where(inside) for store in stage.stores]
        return with_vectors(stores)

    def _unrolled(self, stage: Kernel) -> list[Store] | None:
        width = self._width(stage)
        firsts = range(0, stage.row_count // width, BLOCK_THREADS)
        if len(firsts) > 1 and len(firsts) * width * len(stage.nodes) > _UNROLLED_NODES:
            return None
        return self._at_points(stage, [self.thread + first for first in firsts])

    def _map(self, stage: Kernel) -> None:
        writer, units = self.writer, stage.row_count // self._width(stage)
        if (stores := self._unrolled(stage)) is None:
            unroll = min(ceil_div(_UNROLLED_NODES // 2, self._width(stage) * len(stage.nodes)), 8)
            with writer.each("unit", units, unroll, "thread", BLOCK_THREADS) as unit:
                return writer.store_vectors(self._at_points(stage, [unit.as_index()], are_inside=True))
        with writer.sealed(f"if (thread < {units})" if units < BLOCK_THREADS else ""):
            for vector, name in self.prefetched.get(stage, {}).items():
                writer.bind(vector, [name])
            writer.store_vectors(stores)

    def _rows(self, stage: Kernel) -> None:
        """A team within a wavefront takes each row. A thread past the last row repeats that one, and stores nothing."""
        writer, wavefront = self.writer, self.writer.hardware.wavefront
        rows, columns, team = stage.row_count, stage.column_count, 1
        while 2 * team <= min(wavefront, columns // 4) and (2 * team * rows <= BLOCK_THREADS or columns > 16 * team):
            team *= 2
        member = self.thread % team
        with ExitStack() as scopes:
            threads = round_up(rows * team, wavefront)
            unit = scopes.enter_context(writer.each("unit", threads, 1, "thread", BLOCK_THREADS))
            scopes.enter_context(writer.sealed(""))
            is_real = scalar.in_range(unit.as_index() // team, rows)
            row = writer.new_axis("row", rows, f"{writer.text(is_real)} ? {unit.name} / {team} : {rows - 1}")
            given: dict[Node, Node] = {**spread(row.as_index(), stage.rows)}  # type: ignore[dict-item]
            for each in stage.passes:
                names = {reduce: writer.name("r") for reduce in each.reductions}
                starts = {reduce: identity(reduce.operation, reduce.dtype) for reduce in names}
                for reduce, name in names.items():
                    writer.line(f"{syntax.type_name(reduce.dtype)} {name} = {syntax.literal(starts[reduce])};")
                steps = ceil_div(columns, team)
                with writer.each("step", steps, min(steps, 8, ceil_div(_UNROLLED_NODES, len(stage.nodes)))) as step:
                    column = step.as_index() * team + member
                    inside = scalar.in_range(column, columns)
                    place = Placing(given | spread(column, stage.columns), dict.fromkeys(stage.columns, inside))
                    for reduce, name in names.items():
                        term = self._text(scalar.select(inside, place(reduce.value), starts[reduce]))
                        writer.line(
                            f"{name} = {syntax.operation(reduce.operation, [name, term], *[reduce.dtype] * 2)};"
                        )
                    writer.store_vectors(with_vectors([place(x).only_where(is_real, inside) for x in each.stores]))
                for reduce, name in names.items():
                    fold = syntax.fold(reduce.operation, reduce.dtype)
                    total = writer.define(
                        syntax.type_name(reduce.dtype), f"Team<1, {team}>::in_wavefront({name}, {fold})"
                    )
                    given[reduce] = Code(reduce.dtype, total, None)
            leads = is_real, scalar.in_range(member, 1)
            writer.store_vectors(with_vectors([Placing(given)(store).only_where(*leads) for store in stage.stores]))
