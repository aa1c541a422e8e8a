"""Laying temporary blocks out in one arena, so that those whose lives do not overlap share bytes."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ofx.compiler.planning.plan import (
    ALIGNMENT,
    Await,
    Branch,
    Buffer,
    Call,
    Collective,
    Copy,
    Dense,
    Intermediate,
    Launch,
    Product,
    Repeat,
    Routine,
    Step,
    Transfer,
    While,
)
from ofx.core.ir.types import ArrayType
from ofx.kernel.sizes import round_up

_RESTING_STEPS = 6


class Block:
    """Memory whose place may not be known yet. One that is `merged_into` another is that one."""

    def __init__(
        self, nbytes: int, buffer: Buffer | None = None, type: ArrayType | None = None, line: str = ""
    ) -> None:
        self.type, self.line = type, line
        self.nbytes = nbytes
        self.buffer = buffer
        self.merged_into: Block | None = None

    def resolved(self) -> "Block":
        return self.merged_into.resolved() if self.merged_into else self


class Reserve(NamedTuple):
    """Not a step of the plan: it starts the life of blocks that a loop carries, which nothing may have written yet."""

    blocks: Sequence[Block]


def place_blocks(steps: Sequence[Step], slack: int | None) -> tuple[tuple[Step, ...], int, tuple[Intermediate, ...]]:
    """`steps` with a `Buffer` for each `Block`, the size of the arena, and what it holds at its fullest.

    Given some bytes of `slack`, memory rests for a few steps before it is reused, as far as that leaves room.
    """
    lives = _Lives()
    lives.visit(steps)
    events = [(time, is_end, block) for block, life in lives.spans.items() for is_end, time in enumerate(life)]
    events.sort(key=lambda event: (event[0], event[1], -event[2].nbytes))
    places = _places(events, 0, 0)
    if slack is not None:
        # Gaps can take the arena past the limit that it is given, so a tighter one is tried too.
        limit = _size(places) + slack
        rested = (_places(events, _RESTING_STEPS, each) for each in (limit, limit - slack, (limit - slack) * 7 // 8))
        places = next((each for each in rested if _size(each) <= limit), places)
    for block, (start, _) in places.items():
        block.buffer = Buffer("arena", start, block.nbytes)
    placed = _with_buffers(steps, lambda block: block.resolved().buffer or Buffer("arena", 0, 0))
    held = itertools.accumulate(-block.nbytes if is_end else block.nbytes for _, is_end, block in events)
    _, fullest = max(zip(held, (time for time, *_ in events)), default=(0, 0))
    alive = [block for block, (first, last) in lives.spans.items() if first <= fullest <= last]
    return placed, _size(places), tuple(Intermediate(block.nbytes, block.type, block.line) for block in alive)


def _places(events: Sequence[tuple[int, int, Block]], rest: int, limit: int) -> dict[Block, tuple[int, int]]:
    """A block that has ended keeps its place for `rest` more steps, unless a new one would then pass the `limit`."""
    taken: list[tuple[int, int]] = []
    places: dict[Block, tuple[int, int]] = {}
    resting: deque[tuple[int, tuple[int, int]]] = deque()
    for time, is_end, block in events:
        if is_end:
            resting.append((time + rest, places[block]))
            continue
        size = round_up(block.nbytes, ALIGNMENT)
        while resting and (resting[0][0] < time or _best_gap(taken, size)[1] > limit):
            del taken[bisect.bisect_left(taken, resting.popleft()[1])]
        places[block] = _best_gap(taken, size)
        bisect.insort(taken, places[block])
    return places


def _size(places: dict[Block, tuple[int, int]]) -> int:
    return max((end for _, end in places.values()), default=0)


def _best_gap(taken: list[tuple[int, int]], size: int) -> tuple[int, int]:
    ends = [0, *(end for _, end in taken)]
    gaps = [(start - end, end) for end, (start, _) in zip(ends, taken) if start - end >= size]
    start = min(gaps)[1] if gaps else ends[-1]
    return start, start + size


class _Lives:
    """The first and last moment at which each temporary block is in use."""

    def __init__(self) -> None:
        self.spans: dict[Block, list[int]] = {}
        self.time = 0
        self.touched: list[Block] = []

    def touch(self, block: Any) -> None:
        block = block.resolved()
        if block.buffer is None and block.nbytes:
            self.spans.setdefault(block, [self.time, self.time])[1] = self.time
            self.touched.append(block)

    def visit(self, steps: Sequence[Step | Reserve]) -> None:
        for step in steps:
            self.time += 1
            match step:
                case Repeat() | While():
                    self._visit_loop(step)
                case Reserve():
                    for block in step.blocks:
                        self.touch(block)
                case Branch():
                    self.touch(step.index)
                    for branch in step.branches:
                        self.visit(branch)
                case _:
                    _with_buffers([step], self.touch)

    def _visit_loop(self, loop: Repeat | While) -> None:
        start, first = self.time, len(self.touched)
        self.touch(loop.counter if isinstance(loop, Repeat) else loop.flag)
        self.visit(loop.body)
        self.time += 1
        # What the body takes from before the loop, it needs again in the next iteration.
        for block in dict.fromkeys(self.touched[first:]):
            span = self.spans[block]
            if span[0] <= start:
                span[1] = self.time


def _with_buffers(steps: Sequence[Step], find: Callable[[Any], Any]) -> tuple[Step, ...]:
    def convert(step: Step) -> Step:
        match step:
            case Launch():
                return replace(step, calls=tuple(Call(kernel, tuple(map(find, slots))) for kernel, slots in step.calls))
            case Product():
                left, right = (side._replace(buffer=find(side.buffer)) for side in (step.left, step.right))
                return replace(step, result=find(step.result), left=left, right=right)
            case Routine():
                operands, results = (
                    tuple(Dense(find(buffer), type) for buffer, type in arrays)
                    for arrays in (step.operands, step.results)
                )
                return replace(step, operands=operands, results=results)
            case Copy():
                return Copy(find(step.destination), find(step.source))
            case Collective():
                return replace(step, transfers=tuple(Transfer(*map(find, pair)) for pair in step.transfers))
            case Await():
                return Await(step.number, tuple(map(find, step.buffers)))
            case Repeat():
                return Repeat(step.count, find(step.counter), _with_buffers(step.body, find))
            case While():
                return While(find(step.flag), _with_buffers(step.body, find), tuple(map(find, step.carries)))
            case Branch():
                branches = tuple(_with_buffers(branch, find) for branch in step.branches)
                return Branch(find(step.index), branches, tuple(map(find, step.results)))

    return tuple(convert(step) for step in steps if not isinstance(step, Reserve))
