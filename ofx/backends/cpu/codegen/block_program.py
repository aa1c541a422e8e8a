"""A block program as an LLVM function. A thread runs each block's stages in turn, on tiles that lie on its stack."""

from collections.abc import Sequence

from ofx.backends.cpu.codegen.builder import Function, Value
from ofx.backends.cpu.codegen.pieces import sweeps
from ofx.backends.cpu.codegen.render import render
from ofx.backends.cpu.codegen.substitution import substituted
from ofx.core.ir import dtypes
from ofx.core.ir.index import ZERO, Axis, Dynamic, Index
from ofx.core.ir.scalar import Load
from ofx.kernel.loop_ir import Kernel, Store
from ofx.kernel.tile_ir import Barrier, BlockProgram, For, Statement


def render_block_program(program: BlockProgram, name: str) -> tuple[Function, float]:
    """A function whose units are the blocks, and the instructions that they take in all."""
    renderer = _Renderer(program, name)
    return renderer.code, renderer.cost


class _Renderer:
    """Each stage is a function. Its frame has the buffers, the tiles, and then the values of the axes around it."""

    def __init__(self, program: BlockProgram, name: str) -> None:
        self.code = code = Function(frame="ptr", begin="i64", end="i64")
        self.name, self.cost = name, 0.0
        given, begin, end = code.parameters
        self.counters_slot = len(program.slots) + len(program.tiles)
        depth = 1 + sum(isinstance(node, For) for node in program.nodes)
        self.frame, self.counters = code.stack(8 * (self.counters_slot + 1)), code.stack(4 * depth)
        tiles = code.stack(program.shared_bytes)
        pointers = {slot: code.load(given.advanced(slot, "ptr"), "ptr") for slot in range(len(program.slots))}
        pointers |= {tile.slot: tiles.advanced(tile.start, "i8") for tile in program.tiles}
        for slot, pointer in (pointers | {self.counters_slot: self.counters}).items():
            code.store(self.frame.advanced(slot, "ptr"), pointer)
        with code.loop(begin, end) as blocks:
            self._within(program.block, blocks.counter, program.body, {}, 1)

    def _within(self, axis: Axis, value: Value, body: Sequence[Statement], outer: dict[Axis, Index], runs: int) -> None:
        code, runs = self.code, runs * axis.extent
        code.store(self.counters.advanced(len(outer), "i32"), value.resized("i32"))
        loaded = Dynamic(Load(dtypes.int32, self.counters_slot, ZERO + len(outer), None), axis.extent)
        outer = outer | {axis: loaded.as_index()}
        for statement in body:
            if isinstance(statement, For):
                with code.loop(0, statement.counter.extent) as steps:
                    self._within(statement.counter, steps.counter, statement.body, outer, runs)
            elif not isinstance(statement, Barrier):
                assert isinstance(statement, Kernel) and not statement.passes, "a CPU runs only stencils in blocks"
                self._stage(Kernel(statement.rows, (), (), (), substituted(statement, outer), 1), runs)

    def _stage(self, kernel: Kernel, runs: int) -> None:
        code = self.code
        read, written = ({node.slot for node in kernel.nodes if isinstance(node, kind)} for kind in (Load, Store))
        for planned in sweeps(kernel, runs):
            stage = render(planned, in_place=not read.isdisjoint(written), streamed=frozenset())
            name = f"{self.name}.stage{len(code.needs)}"
            code.needs |= stage.needs | {name: stage.text(name)}
            code.do(code.call(name, "void", self.frame, code.constant(0, "i64"), code.constant(planned.units, "i64")))
            self.cost += runs * planned.cost
