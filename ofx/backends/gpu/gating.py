"""Loops and branches for which the host does not wait.

Their kernels are queued whether or not they are needed, and return at once unless a byte on the card, their *gate*, is
set. A *latch* is the kernel that sets it, from a loop's flag or a branch's index.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ofx.backends.gpu.codegen.entry import CANCEL_FLAG, Entry, KernelLaunch
from ofx.backends.gpu.codegen.gates import may_take_a_gate
from ofx.compiler import cost, estimates
from ofx.compiler.planning.plan import Branch, Buffer, Copy, Product, Repeat, Step, While, walk
from ofx.compiler.target import Machine

# A batch of iterations lasts this long, which leaves the host time to queue the next.
_BATCH_SECONDS = 50e-6
# A loop overruns by a batch or two. That may cost as much as the waits of this many iterations.
_FEWEST_ITERATIONS = 8
# The threads that a processor holds at once. Each such round of a skipped kernel waits for its gate.
_RESIDENT_THREADS = 2048


@dataclass(frozen=True)
class GatedWhile(While):
    """A loop that is queued `batch` iterations at a time, ahead of the card."""

    latch: KernelLaunch
    batch: int


@dataclass(frozen=True)
class GatedBranch(Branch):
    """All of its branches are queued."""

    latch: KernelLaunch


@dataclass(frozen=True)
class GatedCopy(Copy):
    """A copy by a kernel, since the driver's cannot be skipped."""

    launch: KernelLaunch


class Gating:
    """Which of a plan's steps are gated: those where skipping is estimated to be quicker than waiting."""

    def __init__(self, steps: Sequence[Step], machine: Machine, render: Callable[[Step], Entry | None]) -> None:
        self._machine, self._render = machine, render
        self._ids: set[int] = set()
        self._choose(steps)

    def __contains__(self, step: Step) -> bool:
        return id(step) in self._ids

    def _choose(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, While | Branch) and self._gains(step):
                self._ids.update(map(id, walk([step])))
            elif isinstance(step, Repeat | While):
                self._choose(step.body)
            elif isinstance(step, Branch):
                self._choose(sum(step.branches, ()))

    def _gains(self, step: While | Branch) -> bool:
        if isinstance(step, Branch):
            return self._waste(step, ()) <= estimates.ROUND_TRIP
        # A branch on the loop's own flag is its second iteration, which is skipped only at the end.
        branches = [inner for inner in walk(step.body) if isinstance(inner, Branch) and inner.index != step.flag]
        if sum(self._waste(inner, step.carries) for inner in branches) > (1 + len(branches)) * estimates.ROUND_TRIP:
            return False
        return self._skipping(step.body, step.carries) <= _FEWEST_ITERATIONS * estimates.ROUND_TRIP

    def _waste(self, step: Branch, kept: tuple[Buffer, ...]) -> float:
        """The most seconds that the branches which are not taken may cost."""
        times = sorted(self._skipping(branch, kept + step.results) for branch in step.branches)
        return sum(times[1:], self._machine.launch) if times[-1] < math.inf else math.inf

    def _skipping(self, steps: Sequence[Step], kept: tuple[Buffer, ...]) -> float:
        """The seconds that `steps` take behind a closed gate, or infinity if they would write what is `kept`."""
        return sum(self._skipping_one(step, kept) for step in steps)

    def _skipping_one(self, step: Step, kept: tuple[Buffer, ...]) -> float:
        machine = self._machine
        match step:
            case Product():  # The library has no gates, so it runs all the same.
                return math.inf if step.result in kept else estimates.of_step(machine, step)
            case Copy():
                return machine.launch + cost.FIRST_LOAD
            case Repeat():
                return max(step.count, 1) * self._skipping(step.body, kept)
            case Branch():
                return machine.launch + self._skipping(sum(step.branches, ()), kept + step.results)
        entry = self._render(step)
        if entry is None or CANCEL_FLAG in entry.launch.buffers or not may_take_a_gate(entry.launch):
            return math.inf
        rounds = entry.launch.blocks * max(entry.launch.threads, 128) / (_RESIDENT_THREADS * machine.processors)
        return machine.launch + rounds * cost.FIRST_LOAD


def batch_size(machine: Machine, loop: While) -> int:
    return math.ceil(_BATCH_SECONDS / (estimates.of_steps(machine, loop.body) + 2 * machine.launch))
