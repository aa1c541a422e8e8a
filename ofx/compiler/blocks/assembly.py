"""Turning the plan of one piece into a block program: launches become stages, and the arena becomes tiles."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ofx.compiler.cost import LINE_BYTES
from ofx.compiler.planning import plan as steps
from ofx.compiler.planning.plan import Buffer, Plan
from ofx.compiler.target import Machine
from ofx.compiler.tile_search import tiled
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import ZERO, Axis, Dynamic, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import TRUE, Apply, Load, Position, Scalar
from ofx.kernel.barriers import with_barriers
from ofx.kernel.loop_ir import Kernel, Store
from ofx.kernel.rewriting import Rewriter, operands_if
from ofx.kernel.tile_ir import VECTOR_BYTES, BlockProgram, Contraction, For, If, Statement, Tile, While


class Window(NamedTuple):
    """A block's piece of an operand or a result: where each of its elements is, and whether this block writes it."""

    dtype: DType
    place: Callable[[Index], Index]
    is_own: Scalar = TRUE


def assemble_blocks(
    plan: Plan, block: Axis, arguments: Sequence[Window], results: Sequence[Window], machine: Machine
) -> BlockProgram:
    """The slots are the arguments and then the results. The program must use them all."""
    assembler = _Assembler(plan, arguments, results, machine)
    body = tuple(assembler.statements(plan.steps))
    tiles = tuple(assembler.tiles.values())
    return BlockProgram(block, tiles, with_barriers(body, tiles), False, frozenset())


def padded_bytes(nbytes: int) -> int:
    """What part of the arena takes once its tiles are padded: at most one vector for each line of the banks."""
    return nbytes + nbytes // LINE_BYTES * VECTOR_BYTES


class _Assembler:
    def __init__(self, plan: Plan, arguments: Sequence[Window], results: Sequence[Window], machine: Machine) -> None:
        self.machine, self.windows = machine, [*arguments, *results]
        self.first = {"argument": 0, "result": len(arguments)}
        self.tiles: dict[tuple[Buffer, DType], Tile] = {}
        self.counters: dict[Buffer, Axis] = {}
        self.pitches = dict(_pitches(plan))

    def statements(self, listed: Sequence[steps.Step]) -> Iterator[Statement]:
        for step in listed:
            match step:
                case steps.Launch():
                    yield from (self._stage(*call) for call in step.calls)
                case steps.Copy():
                    yield self._copy(step)
                case steps.Repeat():
                    counter = self.counters[step.counter] = Axis(f"i{len(self.counters)}", step.count)
                    yield For(counter, tuple(self.statements(step.body)))
                    del self.counters[step.counter]
                case steps.While():
                    flag = scalar.apply("ne", self._read(step.flag, dtypes.int32), scalar.zero(dtypes.int32))
                    yield While(flag, tuple(self.statements(step.body)))
                case steps.Branch():
                    index = self._read(step.index, dtypes.int32)
                    *earlier, rest = (tuple(self.statements(branch)) for branch in step.branches)
                    for number, branch in reversed(list(enumerate(earlier))):
                        rest = (If(scalar.apply("eq", index, scalar.const(number, dtypes.int32)), branch, rest),)
                    yield from rest
                case _:
                    raise AssertionError(f"A block cannot run {step}.")

    def _read(self, buffer: Buffer, dtype: DType) -> Scalar:
        return self._placed(Load(dtype, 0, ZERO, None), [buffer])

    def _copy(self, copy: steps.Copy) -> Statement:
        ends = [buffer for buffer in (copy.source, copy.destination) if buffer.space != "arena"]
        if ends:
            dtype = self.windows[self.first[ends[0].space] + ends[0].place].dtype
        else:
            dtype = dtypes.uint8 if copy.source.nbytes % 4 else dtypes.uint32
        axis = Axis("r0", copy.source.nbytes // dtype.itemsize)
        store = Store(1, axis.as_index(), Load(dtype, 0, axis.as_index(), None), None, None)
        kernel = Kernel((axis,) if axis.extent > 1 else (), (), (), (), (store,), 1)
        return self._stage(kernel, (copy.source, copy.destination))

    def _stage(self, nest: Any, buffers: Sequence[Buffer]) -> Statement:
        stage = self._placed(nest, buffers)
        if isinstance(stage, Contraction):
            return tiled(stage, self.machine, {tile.slot for tile in self.tiles.values()})
        return stage

    def _placed(self, root: Any, buffers: Sequence[Buffer]) -> Any:
        def place(_: Node, node: Any) -> Node:
            if isinstance(node, Load):
                if counter := self.counters.get(buffers[node.slot]):
                    return scalar.from_index(counter.as_index(), dtypes.int32)
                return Load(node.dtype, *self._address(buffers[node.slot], node.dtype, node.offset)[:2], node.guard)
            if isinstance(node, Store):
                slot, offset, is_own = self._address(buffers[node.slot], node.value.dtype, node.offset)
                return Store(slot, offset, node.value, node.guard, node.combine).only_where(is_own)
            return _folded(node)

        return Rewriter(then=place)(root)

    def _address(self, buffer: Buffer, dtype: DType, offset: Index) -> tuple[int, Index, Scalar]:
        if buffer.space != "arena":
            window = self.windows[slot := self.first[buffer.space] + buffer.place]
            return slot, window.place(offset), window.is_own
        size = buffer.nbytes // dtype.itemsize
        if pitch := self.pitches.get(buffer, 0) // dtype.itemsize:
            padding = VECTOR_BYTES // dtype.itemsize
            size, offset = size + size // pitch * padding, offset + offset // pitch * padding
        tile = Tile(len(self.windows) + len(self.tiles), dtype, size, padded_bytes(buffer.place))
        return self.tiles.setdefault((buffer, dtype), tile).slot, offset, TRUE


def _folded(node: Node) -> Node:
    """A loop's counter was a number in memory. As an axis, it needs no clamping and keeps its strides in sight."""
    if isinstance(node, Apply) and node.dtype == dtypes.int32 and node.operation in ("add", "sub", "mul"):
        return scalar.apply(node.operation, *node.operands)
    if isinstance(node, Index) and len(node.terms) == 1 and isinstance(atom := node.terms[0][0], Dynamic):
        bounded = operands_if(atom.value, "min")
        unclamped = bounded and operands_if(bounded[0], "max")
        if node is atom.as_index() and unclamped and isinstance(unclamped[0], Position):
            return scalar.to_index(unclamped[0], atom.extent)
    return node


def _pitches(plan: Plan) -> Iterator[tuple[Buffer, int]]:
    """The bytes in a line of each tile that is read across its lines, if those would all start in one bank."""
    calls = [call for step in steps.walk(plan.steps) if isinstance(step, steps.Launch) for call in step.calls]
    for kernel, buffers in calls:
        if isinstance(kernel, Contraction):
            across = {kernel.row, kernel.column, kernel.dots[0].depth}
            loads = in_order(kernel.dots)
        else:
            assert isinstance(kernel, Kernel)
            across, loads = {*kernel.rows[-1:], *kernel.columns[-1:]}, kernel.nodes
        for load in loads:
            if isinstance(load, Load):
                strides = [weight * load.dtype.itemsize for atom, weight in load.offset.terms if atom in across]
                if pitches := [stride for stride in strides if stride > 0 and stride % LINE_BYTES == 0]:
                    yield buffers[load.slot], min(pitches)
