"""Compiling a program as one kernel: choosing the blocks, and planning the piece that each runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ofx.compiler import estimates
from ofx.compiler.blocks.assembly import Window, assemble_blocks, padded_bytes
from ofx.compiler.blocks.chunks import in_chunks
from ofx.compiler.blocks.dimensions import Dimension, Dimensions, divisors
from ofx.compiler.blocks.pieces import Cutting, Piece, PiecesMeet
from ofx.compiler.passes.legalize import legalize
from ofx.compiler.passes.simplify import simplify
from ofx.compiler.planning.memory import assign_buffers
from ofx.compiler.planning.plan import Launch, Plan, walk
from ofx.compiler.planning.schedule import schedule
from ofx.compiler.primitives import block_number_p, keep_p, ready_kernel_p
from ofx.compiler.target import Machine, Target
from ofx.compiler.tile_search import SPARE_TILE_BYTES
from ofx.core.ir import scalar
from ofx.core.ir.index import ZERO, Axis, Index, flatten, unflatten
from ofx.core.ir.program import Equation, Program, Value
from ofx.core.ir.scalar import Load
from ofx.core.ir.types import ArrayType
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.staging import stage_closed
from ofx.kernel.loop_ir import Store
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.tile_ir import BLOCK_THREADS, BlockProgram, Tile, While

# A longer program would take longer to compile than its launches are likely to cost.
_MOST_EQUATIONS = 2000
# A kernel that may take longer than this looks for Ctrl-C, which makes its call wait for it.
_LONG_SECONDS = 0.02


class Unsuited(Exception):
    """The program cannot run as one kernel. The message says why, to the user."""


class InBlocks(NamedTuple):
    """A kernel on the arguments at `used`. A result that is `partial` has a first axis more, to be summed over."""

    nest: BlockProgram
    seconds: float
    used: list[int]
    types: tuple[ArrayType, ...]
    partial: list[bool]
    lines: tuple[str, ...]

    def emit(self, arguments: Sequence[Array], types: Sequence[ArrayType]) -> list[Array]:
        params = {"nest": self.nest, "types": self.types, "lines": self.lines}
        results = ready_kernel_p.bind(*[arguments[at] for at in self.used], **params)
        return [
            basics.convert(basics.reduce_sum(x, (0,)), type.dtype) if is_partial else x
            for x, is_partial, type in zip(results, self.partial, types)
        ]


def planned(program: Program, target: Target) -> Plan:
    """The plan of a program in which nothing more goes into blocks."""
    return plan_of_legal(legalize(program, target), target)


def plan_of_legal(program: Program, target: Target) -> Plan:
    return assign_buffers(schedule(program, target), program.input_types, program.output_types, frozenset())


def all_equations(program: Program) -> Iterator[Equation]:
    for equation in program.equations:
        yield equation
        for inner in equation.subprograms():
            yield from all_equations(inner)


def in_blocks(program: Program, target: Target, machine: Machine) -> InBlocks:
    equations = list(all_equations(program))
    if len(equations) > _MOST_EQUATIONS:
        raise Unsuited(f"it has more than {_MOST_EQUATIONS:,} operations")
    for equation in equations:
        primitive = equation.primitive
        if primitive.is_routine or primitive.is_collective or primitive.has_effects:
            raise Unsuited(f"it has a `{primitive}` operation, which needs a kernel of its own")
        if any(not x.type.size for x in (*equation.inputs, *equation.outputs)):
            raise Unsuited("one of its arrays has no elements")
    dimensions, room = Dimensions(program), machine.shared_bytes - SPARE_TILE_BYTES - 32
    candidates = dimensions.cuttable()
    apart = [dimension for dimension in candidates if not dimension.is_summed]
    choices = [apart, *([dimension] for dimension in candidates if dimension.is_summed)]
    has_loop = any(equation.primitive.is_loop for equation in program.equations)
    # A loop is as quick as one block is. Chunks are many, and a second block fills the waits of the first.
    fill = machine.processors * 7 // 8 * (1 if has_loop else 2)
    choices.sort(key=lambda chosen: -min(math.prod(dimension.size for dimension in chosen), fill))
    reason = ""
    for chosen in choices[:2] + ([] if apart in choices[:2] else [apart]):
        # Where chunks can be cut along another dimension, a block need not hold the weights of several entries.
        is_inner = not has_loop and chosen is apart and len(candidates) > len(apart) > 0
        wanted = max(fill, math.prod(dimension.size for dimension in chosen)) if is_inner else fill
        try:
            while True:
                counts = _counts(chosen, wanted)
                attempt = _Attempt(program, dimensions, counts, target, room)
                if (needed := attempt.plan_loops() if has_loop else attempt.plan_chunks()) <= room:
                    return attempt.finish(machine)
                if attempt.block.extent < wanted or not has_loop:
                    reason = reason or f"a block would need {needed:,} bytes of shared memory, and has {room:,}"
                    break
                wanted = attempt.block.extent * max(needed // room + 1, 2)
        except PiecesMeet:
            reason = "it uses a sum over all of its batch"
    raise Unsuited(reason)


def _counts(dimensions: Sequence[Dimension], wanted: int) -> dict[Dimension, int]:
    """The fewest pieces that are at least as many as `wanted`, if there can be."""
    counts = {}
    for dimension in dimensions:
        if wanted > 1:
            counts[dimension] = next((count for count in divisors(dimension.size) if count >= wanted), dimension.size)
            wanted = -(-wanted // counts[dimension])
    return counts


class _Attempt:
    def __init__(
        self, program: Program, dimensions: Dimensions, counts: dict[Dimension, int], target: Target, room: int
    ) -> None:
        self.program, self.target, self.room = program, target, room
        self.block = Axis("block", math.prod(counts.values()))
        self.positions = dict(zip(counts, unflatten(self.block.as_index(), tuple(counts.values()))))
        self.cutting = Cutting(dimensions, counts, lambda x: block_number_p.bind(index=self.positions[x]), self._keep)
        self.partial: list[bool] = []

    def _keep(self, x: Array) -> Array:
        return keep_p.bind(x) if 16 * x.type.nbytes <= self.room else x

    def plan_loops(self) -> int:
        """Plans the piece, unless one array of it is plainly too large, and returns the shared memory that it needs."""
        computed = [
            var
            for equation in all_equations(self.program)
            if equation.primitive.is_contraction or equation.primitive.is_loop
            for var in equation.outputs[: equation.params.get("num_carry")]
        ]
        if (largest := max((self.cutting.type(var).nbytes for var in computed), default=0)) > self.room:
            return largest
        return self._plan(stage_closed(self._run, list(map(self.cutting.type, self.program.inputs))))

    def plan_chunks(self) -> int:
        """The same for a program without loops, whose piece runs in as many chunks as it takes to fit."""
        piece = simplify(stage_closed(self._run_whole, list(map(self.cutting.type, self.program.inputs))))
        dimensions = Dimensions(piece)
        sums = [x for x in piece.equations if x.primitive.is_contraction]
        arrays = [*piece.inputs, *(equation.outputs[0] for equation in sums)]
        dimension = max(dimensions.cuttable(), key=lambda x: x.size, default=None)
        whole = [x for x in arrays if dimension not in dimensions.of(x)]
        fixed, total = (sum(x.type.nbytes for x in listed) for listed in (whole, arrays))
        counts = divisors(dimension.size) if dimension else [1]
        # Half of shared memory is enough if chunks stay large. Not all of these arrays are alive at once.
        budget = self.room // 2 if 4 * fixed < self.room else self.room
        while counts := [x for x in counts if fixed + (total - fixed) * 2 // 3 // x <= budget]:
            count = counts[0]
            if count == 1 or not dimension:
                kept = piece
            elif dimension.is_summed or set(whole).isdisjoint(piece.outputs):
                kept = in_chunks(piece, dimensions, dimension, dimension.size // count, keep_p.bind)
            else:
                break

            def run(*arguments: Array, body: Program = kept, is_whole: bool = kept is piece) -> list[Array]:
                return body(*[keep_p.bind(x) if is_whole or y in whole else x for x, y in zip(arguments, piece.inputs)])

            if (found := self._plan(stage_closed(run, piece.input_types))) <= self.room:
                return found
            counts, budget = [x for x in counts if x * self.room >= count * found], self.room
        return max(total, self.room + 1)

    def _plan(self, piece: Program) -> int:
        waves = BLOCK_THREADS // self.target.machine.wavefront  # type: ignore[union-attr]
        options = {"busy_rows": waves, "short_row": 1024, "max_total_columns": 0, "recompute_budget": 16}
        one_block = replace(self.target, product_dtypes=frozenset(), product_alignment=1, is_block=True)
        self.plan = planned(piece, replace(one_block, **options))  # type: ignore[arg-type]
        return padded_bytes(self.plan.arena_bytes)

    def _run_whole(self, *arguments: Array) -> list[Array]:
        results = self.cutting.run(self.program, list(map(Piece, arguments)))
        self.partial = [result.is_partial for result in results]
        return [result.value for result in results]

    def _run(self, *arguments: Array) -> list[Array]:
        """What every step of a loop reads is brought into shared memory, the smallest first. So is what it carries."""
        loops = [equation for equation in self.program.equations if equation.primitive.is_loop]
        constants = {x for loop in loops for x in loop.inputs[: loop.params["num_consts"]]}
        carries = {x for loop in loops for x in loop.outputs[: loop.params.get("num_carry")]}
        values, room = dict(zip(self.program.inputs, arguments)), self.room * 2 // 3
        for var in sorted((var for var in values if var in constants), key=lambda var: values[var].type.nbytes):
            if (room := room - values[var].type.nbytes) >= 0:
                values[var] = keep_p.bind(values[var])
        results = self._run_whole(*values.values())
        # A result that all blocks have is written by the first, so no block may read it back.
        is_shared = [self.cutting.shape(x) == x.type.shape and self.block.extent > 1 for x in self.program.outputs]
        stacks = {x for loop in loops for x in loop.outputs} - carries
        return [
            keep_p.bind(result) if var in carries or (shared and var not in stacks) else result
            for var, shared, result in zip(self.program.outputs, is_shared, results)
        ]

    def _window(self, value: Value, *, is_partial: bool = False) -> Window:
        cutting, type = self.cutting, self.cutting.type(value, is_partial)
        axes = cutting.dimensions.of(value)

        def place(offset: Index) -> Index:
            if is_partial:
                return self.block.as_index() * type.size + offset
            at = unflatten(offset, type.shape)
            moved = [i + self.positions.get(axis, ZERO) * size for i, axis, size in zip(at, axes, type.shape)]
            return flatten(moved, value.type.shape)

        others = [] if is_partial else [index for axis, index in self.positions.items() if axis not in axes]
        return Window(scalar.storage_dtype(type.dtype), place, scalar.all_of(*[scalar.in_range(x, 1) for x in others]))

    def finish(self, machine: Machine) -> InBlocks:
        program, count = self.program, len(self.program.inputs)
        results = [self._window(x, is_partial=flag) for x, flag in zip(program.outputs, self.partial)]
        nest = assemble_blocks(self.plan, self.block, list(map(self._window, program.inputs)), results, machine)
        read = {node.slot for node in nest.nodes if isinstance(node, Load)}
        written = {node.slot for node in nest.nodes if isinstance(node, Store)}
        if any(x.is_own is not scalar.TRUE and count + at in read for at, x in enumerate(results)):
            raise PiecesMeet
        if not written >= set(range(count, count + len(results))):
            raise Unsuited("one of its results is never written")
        seconds = estimates.of_nest(machine, nest)
        is_long = seconds > _LONG_SECONDS or any(isinstance(node, While) for node in nest.nodes)
        used = sorted(slot for slot in read if slot < count)
        types = tuple(
            self.cutting.type(x, True).with_shape((self.block.extent, *x.type.shape)) if flag else x.type
            for x, flag in zip(program.outputs, self.partial)
        )
        lines = {line: None for step in walk(self.plan.steps) if isinstance(step, Launch) for line in step.lines}
        return InBlocks(
            renumbered(nest, sorted(read | written), is_long), seconds, used, types, self.partial, tuple(lines)
        )


def renumbered(nest: BlockProgram, slots: list[int], interruptible: bool) -> BlockProgram:
    """`nest` without gaps among its `slots`."""
    numbers = {slot: number for number, slot in enumerate(slots)}

    def renumber(_: object, node: object) -> object:
        if isinstance(node, Load):
            return Load(node.dtype, numbers[node.slot], node.offset, node.guard)
        if isinstance(node, Store):
            return Store(numbers[node.slot], node.offset, node.value, node.guard, node.combine)
        return node

    tiles = tuple(Tile(numbers[x.slot], x.dtype, x.size, x.start) for x in nest.tiles if x.slot in numbers)
    body = tuple(map(Rewriter(then=renumber), nest.body)) if slots[-1] >= len(slots) else nest.body
    return BlockProgram(nest.block, tiles, body, interruptible, frozenset())
