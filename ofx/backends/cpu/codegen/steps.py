"""A plan's steps as the table of words that pool.ll interprets.

Kernels, products, routines and copies all become a `Work`: a native function that does any range of its units, given a
frame of pointers and numbers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ofx.backends.cpu.runtime.pool import COPY_UNIT_BYTES, Kind, thread_count
from ofx.compiler.planning.plan import Branch, Buffer, Call, Copy, Launch, Plan, Product, Repeat, Routine, Step, While
from ofx.kernel.sizes import ceil_div

# The first items of the tuple that a run is given. The table's own place stands for "no array".
NUMBER, CANCEL_FLAG, WORKSPACE, FIRST_RESULT = range(4)
# No item: the offset numbers one of a compiled module's Python functions, whose address is filled in when it is loaded.
PYTHON = -1
# In instructions: the least work that is worth another thread, and the least that is worth another task.
_THREAD_COST = 25_000
_TASK_COST = 60_000
_TASKS_PER_THREAD = 8
# Ctrl-C is noticed between tasks, so they stay short: a few tenths of a second where cutting wastes work.
_LONGEST_TASK, _LONGEST_FINE_TASK = 5e8, 2e7


Job = Call | Product | Routine


class Word(NamedTuple):
    """The address `offset` bytes into an item of the run's tuple, or for the item `NUMBER`, `offset` itself."""

    item: int
    offset: int


class Work(NamedTuple):
    """`finest` is False if cutting the units into more tasks than threads would waste work."""

    function: str
    frame: Sequence[Word | Buffer]
    units: int
    cost: float
    finest: bool = True


@dataclass
class Table:
    """`functions` lists the places in `steps` that are to hold each function's address."""

    frames: list[Word] = field(default_factory=lambda: [Word(CANCEL_FLAG, 0)])
    steps: list[int] = field(default_factory=list)
    functions: dict[str, list[int]] = field(default_factory=dict)
    is_threaded: bool = False


class Encoder:
    """Writes the table for `steps` of a plan. `works_of` says how each job is done.

    The steps in `sites`, by their ids, are timed. The log is then the plan's last argument.
    """

    def __init__(
        self, plan: Plan, steps: Sequence[Step], works_of: Callable[[Job], list[Work]], sites: dict[int, int]
    ) -> None:
        self.plan, self.works_of, self.sites = plan, works_of, sites
        self.table = Table()
        self.block(steps)

    def block(self, steps: Sequence[Step]) -> None:
        words = self.table.steps
        for step in steps:
            site = self.sites.get(id(step))
            for each in [step] if site is None else [self.stamp(-1), step, self.stamp(site)]:
                start = len(words)
                self.step(each)
                words[start + 1] = len(words) - start
        words += [Kind.END, 0, 0, 0]

    def stamp(self, site: int) -> Work:
        log = Buffer("argument", len(self.plan.argument_bytes) - 1, self.plan.argument_bytes[-1])
        return Work("ofx_stamp", [log, Word(NUMBER, site)], units=1, cost=1)

    def step(self, step: Step | Work) -> None:
        words = self.table.steps
        match step:
            case Work():
                self.launch([step])
            case Launch():
                self.launch([work for call in step.calls for work in self.works_of(call)])
            case Product() | Routine():
                self.launch(self.works_of(step))
            case Copy():
                size = step.source.nbytes
                frame: list[Word | Buffer] = [step.destination, step.source, Word(NUMBER, size)]
                self.launch([Work("ofx_copy", frame, ceil_div(size, COPY_UNIT_BYTES), size / 8)])
            case Repeat():
                words += [Kind.REPEAT, 0, self.frame([step.counter]), step.count]
                self.block(step.body)
            case While():
                words += [Kind.WHILE, 0, self.frame([step.flag]), 0]
                self.block(step.body)
            case Branch():
                words += [Kind.BRANCH, 0, self.frame([step.index]), 0]
                distances = len(words)
                words += [0] * len(step.branches)
                for number, branch in enumerate(step.branches):
                    words[distances + number] = len(words) - distances
                    self.block(branch)

    def launch(self, works: Sequence[Work]) -> None:
        cost = sum(work.cost for work in works)
        threads = threads_for(cost)
        # Every thread gets as many tasks as every other, and enough that a slow one can be helped out.
        wanted = threads * min(max(int(cost / _TASK_COST / threads), 1), _TASKS_PER_THREAD) if threads > 1 else 1
        fewest = fewest_tasks(cost)
        wanted = max(wanted, fewest_tasks(cost, _LONGEST_FINE_TASK))
        counts = [
            min(work.units, math.ceil(wanted * (work.cost / cost)), wanted if work.finest else fewest) for work in works
        ]
        is_threaded = threads > 1 and sum(counts) > 1
        self.table.is_threaded |= is_threaded
        words, first = self.table.steps, 0
        words += [Kind.LAUNCH, 0, is_threaded, sum(counts)]
        for work, count in zip(works, counts):
            self.table.functions.setdefault(work.function, []).append(len(words))
            words += [0, self.frame(work.frame), work.units, first, first + count]
            first += count

    def frame(self, words: Sequence[Word | Buffer]) -> int:
        start = len(self.table.frames)
        self.table.frames += [address(self.plan, word) if isinstance(word, Buffer) else word for word in words]
        return start


def threads_for(cost: float) -> int:
    return max(min(thread_count(), int(cost / _THREAD_COST)), 1)


def fewest_tasks(cost: float, longest: float = _LONGEST_TASK) -> int:
    """One for each thread that is worth having, or as many for each as keep them short."""
    threads = threads_for(cost)
    return threads * min(max(math.ceil(cost / longest / threads), 1), 2**16)


def address(plan: Plan, buffer: Buffer) -> Word:
    if buffer.space == "arena":
        return Word(WORKSPACE, buffer.place)
    return Word(FIRST_RESULT + buffer.place + len(plan.result_bytes) * (buffer.space == "argument"), 0)
