"""Giving every variable a block of memory: in place where that is safe, and with a copy where it is not."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ofx.compiler.fusion.assemble import Fused
from ofx.compiler.passes.collectives import Arrival, Exchange
from ofx.compiler.planning.arena import Block, Reserve, place_blocks
from ofx.compiler.planning.plan import (
    Await,
    Branch,
    Buffer,
    Call,
    Collective,
    Copy,
    Dense,
    Launch,
    Matrices,
    Plan,
    Product,
    Repeat,
    Routine,
    Step,
    Transfer,
    While,
)
from ofx.compiler.planning.schedule import Opaque, Region, bases, is_chain, parts_in, reads
from ofx.compiler.primitives import matmul_p, repeat_p, switch_p, uninitialized_p
from ofx.core.ir import scalar
from ofx.core.ir.interning import Node
from ofx.core.ir.program import Var
from ofx.core.ir.scalar import Load
from ofx.core.ir.types import ArrayType
from ofx.kernel.loop_ir import Store
from ofx.kernel.rewriting import Rewriter

# A loop that would copy a carry of this size each iteration alternates between two blocks instead. If its kernels
# read the iteration they are then compiled twice, which takes this many iterations to be worth it.
_ALTERNATE_BYTES, _ALTERNATE_COUNT = 2**14, 16
# So that memory can rest, the arena may grow by this fraction of the arguments and results, up to these bytes.
_SLACK_SHARE, _MOST_SLACK = 4, 2**26


def assign_buffers(
    region: Region,
    arguments: Sequence[ArrayType],
    results: Sequence[ArrayType],
    donated: frozenset[int],
    *,
    rests: bool = False,
) -> Plan:
    """If memory `rests` before it is reused, more steps can run side by side."""
    inputs = [Block(type.nbytes, Buffer("argument", place, type.nbytes)) for place, type in enumerate(arguments)]
    frame = _Frame(region, inputs, [inputs[place] for place in donated], itertools.count())
    donations = _donations(frame, {inputs[place]: (place, arguments[place]) for place in sorted(donated)}, results)
    destinations = [
        inputs[donations[place]] if place in donations else Block(type.nbytes, Buffer("result", place, type.nbytes))
        for place, type in enumerate(results)
    ]
    argument_bytes, result_bytes = (tuple(type.nbytes for type in types) for types in (arguments, results))
    slack = min(sum(argument_bytes + result_bytes) // _SLACK_SHARE, _MOST_SLACK)
    gains = rests and not is_chain(region)
    steps, arena_bytes, at_peak = place_blocks(frame.finish(destinations), slack if gains else None)
    pairs = tuple(sorted(donations.items()))
    return Plan(argument_bytes, result_bytes, arena_bytes, pairs, steps, region.notes, at_peak)


def _donations(
    frame: "_Frame", offers: dict[Block, tuple[int, ArrayType]], results: Sequence[ArrayType]
) -> dict[int, int]:
    """For each result that can be computed into a donated argument, that argument's place."""
    wanted = [(place, *pair) for place, pair in enumerate(zip(frame.region.outputs, results)) if pair[1].nbytes]
    taken: dict[int, int] = {}
    # First an argument that the result is computed from, as a weight's new value is from its old one.
    for place, var, type in wanted if offers else ():
        for block in frame.sources(var):
            if block in offers and offers[block][1].matches(type) and frame.claim(var, block):
                taken[place] = offers.pop(block)[0]
                break
    # Then the last one to fall free before the result is made.
    spare: dict[Any, list[Block]] = defaultdict(list)
    for block in sorted(offers, key=frame.dies.__getitem__):
        spare[offers[block][1][:2]].append(block)
    for place, var, type in wanted:
        blocks = spare[type[:2]]
        free = bisect.bisect_left(blocks, frame.born.get(frame.blocks[var], -1), key=frame.dies.__getitem__)
        if place not in taken and free and frame.claim(var, blocks[free - 1]):
            taken[place] = offers[blocks.pop(free - 1)][0]
    return taken


class _Frame:
    """One run of a region, on the blocks `inputs`, of which it may overwrite those that are `writable`.

    Its steps hold a `Block` wherever a finished plan has a `Buffer`. Its collectives take their `numbers` in turn.
    """

    def __init__(
        self, region: Region, inputs: Sequence[Block], writable: Sequence[Block], numbers: Iterator[int]
    ) -> None:
        self.region, self.numbers = region, numbers
        self.started: dict[Var, Collective] = {}
        self.steps: list[Any] = []
        self.blocks: dict[Var, Any] = dict(zip(region.inputs, inputs))
        self.writable = set(writable)
        # For each block, the step that first writes it, if that is in this region, and the last that needs it.
        self.born: dict[Block, int] = {}
        self.dies: dict[Block, int] = defaultdict(lambda: -1)
        # The kernels that use each block, at each time.
        self.kernels: dict[tuple[int, Block], list[Fused]] = defaultdict(list)
        self.last_read = {var: time for time, step in enumerate(region.steps) for var in reads(step)}
        self.last_read |= dict.fromkeys(region.outputs, len(region.steps))
        self.parts = parts_in(region)
        for var, block in zip(region.inputs, inputs):
            self._bind(var, block, -1)
        for time, step in enumerate(region.steps):
            self.time, self.line = time, step.equation.line if isinstance(step, Opaque) else ""
            self.readers = Counter(self.blocks[var] for var in reads(step))
            match step:
                case Opaque():
                    self._opaque(step)
                case Exchange():
                    self._exchange(step)
                case Arrival():
                    started = self.started[step.exchange.results[0]]
                    self.steps.append(Await(started.number, sum(started.transfers, ())))
                case _:
                    self._launch(step)

    def _bind(self, var: Var, block: Block, time: int) -> None:
        self.blocks[var] = block
        self.dies[block] = max(self.dies[block], self.last_read.get(var, time))

    def _define(self, var: Var, base: Var | None = None) -> Any:
        """Gives `var` a block that starts with the contents of `base`: its very block, if nothing else needs that."""
        block: Any = self.blocks.get(base)  # type: ignore[arg-type]
        if sibling := next((part for part in self.parts.get(var, ()) if part in self.blocks), None):
            block = self.blocks[sibling]
        elif not self._may_overwrite(block):
            source, block = block, Block(var.type.nbytes, None, var.type, self.line)
            self.writable.add(block)
            self.born[block] = self.time
            if source is not None:
                self._copy(block, source)
        self._bind(var, block, self.time)
        return block

    def _may_overwrite(self, block: Any) -> bool:
        return block in self.writable and self.dies[block] <= self.time and self.readers[block] <= 1

    def _copy(self, destination: Any, source: Any) -> None:
        if source.nbytes:
            self.steps.append(Copy(destination, source))

    def _launch(self, kernels: list[Fused]) -> None:
        for fused in kernels:
            self.line = next(iter(fused.lines), "")
            for var, base in fused.written.items():
                self._define(var, base)
            for block in {self.blocks[var] for var in (*fused.variables, *filter(None, fused.written.values()))}:
                self.kernels[self.time, block].append(fused)
        calls = tuple(Call(fused.kernel, tuple(self.blocks[var] for var in fused.variables)) for fused in kernels)
        largest_first = sorted(kernels, key=lambda fused: -sum(var.type.nbytes for var in fused.variables))
        lines = tuple(dict.fromkeys(line for fused in largest_first for line in fused.lines))
        operands = dict.fromkeys(var for fused in kernels for var in fused.variables if var not in fused.written)
        results = [var for fused in kernels for var in fused.written]
        self.steps.append(Launch(calls, lines, *(tuple(var.type for var in side) for side in (operands, results))))

    def _exchange(self, step: Exchange) -> None:
        first = step.equations[0]
        self.line = first.line
        self.started[first.outputs[0]] = collective = Collective(
            number=next(self.numbers),
            kind=first.primitive.name,
            group=first.params["group"],
            dtype=first.outputs[0].type.dtype,
            operation=first.params.get("operation", "add"),
            pairs=first.params.get("pairs", ()),
            transfers=tuple(Transfer(self._define(y), self.blocks[x]) for y, x in zip(step.results, step.operands)),
            lines=tuple(dict.fromkeys(equation.line for equation in step.equations if equation.line)),
        )
        self.steps.append(collective)

    def _opaque(self, step: Opaque) -> None:
        equation, operands = step.equation, [self.blocks[var] for var in step.operands]
        lines = (equation.line,) if equation.line else ()
        if equation.primitive is repeat_p:
            consts = equation.params["num_consts"]
            carries = [self._define(var, start) for var, start in zip(equation.outputs, step.operands[consts:])]
            self._loop(step.regions[0], operands[:consts], carries, equation.params["count"])
        elif equation.primitive is switch_p:
            self._branch(step, operands)
        elif equation.primitive is matmul_p:
            left, right = (Matrices(block, *view[1:]) for block, view in zip(operands, step.views))
            (result,), source = equation.outputs, equation.inputs[0].type
            batch, m, n = result.type.shape
            details = (
                source.dtype,
                result.type.dtype,
                equation.params["exact"],
                lines,
                equation.params.get("codings", ()),
            )
            self.steps.append(Product(self._define(result), left, right, batch, m, n, source.shape[2], *details))
        elif equation.primitive.is_routine:
            given = tuple(Dense(block, value.type) for block, value in zip(operands, equation.inputs))
            made = tuple(Dense(self._define(var), var.type) for var in equation.outputs)
            self.steps.append(Routine(equation.primitive.name, equation.params, given, made, lines))
        elif equation.primitive is uninitialized_p:
            self._define(equation.outputs[0])
        else:  # A barrier, or a join, has done its work once the steps are in order.
            for var, block in zip(equation.outputs, operands):
                self._bind(var, block, self.time)

    def _branch(self, step: Opaque, operands: list[Block]) -> None:
        """A result that some branch makes by updating an operand takes that operand's block, if it is free."""
        updated, results = bases(step), []
        for var in step.equation.outputs:
            is_in_place = var in updated and self._may_overwrite(self.blocks[updated[var]])
            results.append(self._define(var, updated[var] if is_in_place else None))
        taken = [block for block in results if block in operands]
        branches = tuple(_Frame(region, operands[1:], taken, self.numbers).finish(results) for region in step.regions)
        self.steps.append(Branch(operands[0], branches, tuple(results)))  # type: ignore[arg-type]

    def _loop(self, body: Region, consts: list[Any], carries: list[Any], count: int | None) -> None:
        self.steps.append(Reserve(carries))
        counter: Any = Block(4)
        fixed = consts if count is None else [*consts, counter]

        def iteration(source: list[Any], destination: list[Any], region: Region = body) -> tuple[Step, ...]:
            return _Frame(region, fixed + source, source, self.numbers).finish(destination)

        steps = iteration(carries, carries)
        copied = {step.destination for step in steps if isinstance(step, Copy)}
        others: list[Any] = [
            Block(block.nbytes) if block in copied and block.nbytes >= _ALTERNATE_BYTES else block for block in carries
        ]
        if count is None:
            if others != carries:
                back = tuple(Copy(carry, other) for carry, other in zip(carries, others) if carry is not other)
                there, second = iteration(carries, others), iteration(others, carries)
                steps = (*there, Branch(carries[0], (back, second), tuple(carries)))
            self.steps.append(While(carries[0], steps, tuple(carries)))
            return
        number = body.inputs[len(consts)]
        readers = [step for step in body.steps if number in reads(step)]
        may_alternate = not readers or (count >= _ALTERNATE_COUNT and all(isinstance(step, list) for step in readers))
        if others == carries or number in body.outputs or not may_alternate:
            self.steps.append(Repeat(count, counter, steps))
            return
        even, odd, last = (_renumbered(body, number, first) for first in (0, 1, count - 1))
        self.steps.append(
            Repeat(count // 2, counter, iteration(carries, others, even) + iteration(others, carries, odd))
        )
        if count % 2:
            self.steps.append(Repeat(1, counter, iteration(carries, carries, last)))

    def sources(self, var: Var) -> list[Block]:
        """The block of `var`, and the others of the kernel that first writes it."""
        block = self.blocks[var]
        makers = self.kernels.get((self.born.get(block, -1), block), ())
        return [block, *(self.blocks[other] for fused in makers for other in fused.variables)]

    def claim(self, var: Var, destination: Block) -> bool:
        """Arranges, if it is safe, for `var` to be computed straight into `destination`."""
        block = self.blocks[var]
        if block.resolved() is destination:
            return True
        if block not in self.born or block.merged_into:
            return False
        born, free_after = self.born[block], self.dies[destination]
        if free_after > born or (free_after == born and not self._overwrites_as_it_reads(born, block, destination)):
            return False
        block.merged_into = destination
        self.dies[destination] = len(self.region.steps)
        return True

    def _overwrites_as_it_reads(self, time: int, new: Block, old: Block) -> bool:
        """Whether a step reads each element of `old` only at the point that writes the same element of `new`."""
        if not isinstance(self.region.steps[time], list):
            return False
        for kernel, variables, written, _ in self.kernels[time, old]:
            blocks = [self.blocks[var] for var in variables]
            if old in blocks and not kernel.aliased_slots:
                return False
            if any(self.blocks.get(base) is old for base in written.values()):  # type: ignore[arg-type]
                return False
            if old in blocks:
                stores = [node for node in kernel.nodes if isinstance(node, Store) and blocks[node.slot] is new]
                read = {slot for slot, block in enumerate(blocks) if block is old}
                if not (read <= kernel.aliased_slots and stores) or written[variables[stores[0].slot]]:
                    return False
                loads = [node for node in kernel.nodes if isinstance(node, Load) and blocks[node.slot] is old]
                if not all(_same_element(load, stores[0]) for load in loads):
                    return False
        return True

    def finish(self, destinations: Sequence[Block]) -> tuple[Step, ...]:
        """The steps, ending with each output in its destination."""
        outputs = self.region.outputs
        moves = [(goal, self.blocks[var]) for var, goal in zip(outputs, destinations) if not self.claim(var, goal)]
        # A source that is about to be overwritten is saved first, as when two carries swap.
        overwritten = {goal for goal, _ in moves}
        saved = {source: Block(source.nbytes) for _, source in moves if source.resolved() in overwritten}
        for source, spare in saved.items():
            self._copy(spare, source)
        for goal, source in moves:
            self._copy(goal, saved.get(source, source))
        return tuple(self.steps)


def _renumbered(body: Region, counter: Var, first: int) -> Region:
    """`body`, with kernels that take their iteration to be `first` and twice the `counter`."""

    def renumber(fused: Fused) -> Fused:
        def doubled(_: Node, node: Node) -> Node:
            if not (isinstance(node, Load) and node.slot == fused.variables.index(counter)):
                return node
            return scalar.apply("add", scalar.apply("add", node, node), scalar.const(first, node.dtype))

        return fused._replace(kernel=Rewriter(then=doubled)(fused.kernel)) if counter in fused.variables else fused

    return body._replace(steps=[list(map(renumber, step)) if isinstance(step, list) else step for step in body.steps])


def _same_element(load: Load, store: Store) -> bool:
    return load.offset is store.offset and load.dtype.itemsize == store.value.dtype.itemsize
