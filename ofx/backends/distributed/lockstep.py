"""Driving all the local devices of a mesh from one thread.

Each device's run is a generator, which pauses at every collective, so an error on one simply propagates. The
collective that is earliest in the program always goes first. Every process then takes them in the same order,
whichever branches its devices follow, and none can wait for another that is waiting for it.
"""

import dataclasses
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from ofx.compiler.planning.plan import Await, Branch, Buffer, Collective, Repeat, Step, While, has_collectives, walk
from ofx.core.debug.errors import DistributedError
from ofx.core.ir import dtypes
from ofx.core.ir.program import Program
from ofx.core.runtime.backend import Device
from ofx.core.runtime.memory import note_started
from ofx.core.runtime.processes import Team
from ofx.core.sharding.mesh import Group

# A plan's steps, with the number of a part in place of each stretch that a device runs on its own.
Outline = tuple[Any, ...]
# A moment in a run: the place in each enclosing list of steps, each followed by the iteration or branch.
Moment = tuple[int, ...]


def outline(steps: Sequence[Step], cuts: tuple[type, ...]) -> tuple[Outline, list[list[Step]]]:
    """The outline of `steps`, and its parts, none of which holds a step of the types `cuts`."""
    parts: list[list[Step]] = []

    def holds_cut(step: Step) -> bool:
        return any(isinstance(inner, cuts) for inner in walk([step]))

    def of_list(steps: Sequence[Step]) -> Outline:
        items: list[Any] = []
        for is_cut, stretch in itertools.groupby(steps, holds_cut):
            if is_cut:
                items += map(of_step, stretch)
            else:
                items.append(len(parts))
                parts.append(list(stretch))
        return tuple(items)

    def of_step(step: Step) -> Step:
        if isinstance(step, Repeat | While):
            return dataclasses.replace(step, body=of_list(step.body))
        if isinstance(step, Branch):
            return dataclasses.replace(step, branches=tuple(map(of_list, step.branches)))
        return step

    return of_list(steps), parts


_DIFFERENT_VALUES = (
    "The processes gave different values for a replicated argument, or for what it was computed from: {}. "
    "A NumPy or one-device array is the whole value, the same in every process. "
    "For a process's own part, use ofx.make_array_from_process_local_data."
)


class Run(ABC):
    """One device during one call."""

    @abstractmethod
    def run_part(self, number: int) -> None: ...

    @abstractmethod
    def read(self, buffer: Buffer, dtype: dtypes.DType) -> int: ...

    @abstractmethod
    def set_counter(self, buffer: Buffer, iteration: int) -> None: ...

    def wait_for(self, number: int) -> None:
        """Carries out an `Await`, on a target that overlaps collectives."""
        raise NotImplementedError

    def through(self, items: Outline, moment: Moment = ()) -> Iterator[tuple[Moment, Collective] | None]:
        """Pauses at each collective, and also before a read, so that other devices get work before this one waits."""
        for place, item in enumerate(items):
            match item:
                case int():
                    self.run_part(item)
                case Collective():
                    yield (*moment, place), item
                case Await():
                    self.wait_for(item.number)
                case Repeat():
                    for iteration in range(item.count):
                        self.set_counter(item.counter, iteration)
                        yield from self.through(item.body, (*moment, place, iteration))
                case While():
                    for iteration in itertools.count():
                        yield None
                        if not self.read(item.flag, dtypes.uint8):
                            break
                        yield from self.through(item.body, (*moment, place, iteration))
                case Branch():
                    yield None
                    index = self.read(item.index, dtypes.int32)
                    yield from self.through(item.branches[index], (*moment, place, index))


class Circle(NamedTuple):
    """The devices that take part in a collective together, by rank, and their `team` if some are not local."""

    devices: tuple[Device, ...]
    local_ranks: tuple[int, ...]
    team: Team | None


class Meeting(NamedTuple):
    """A collective that every local rank of `circle` has reached. `runs` has those by rank."""

    step: Collective
    circle: Circle
    runs: dict[int, Any]


def _team(devices: Sequence[Device]) -> Team | None:
    return None if all(device.is_local for device in devices) else Team(devices)


@lru_cache(maxsize=256)
def _circles(group: Group, mesh: tuple[Device, ...]) -> list[Circle]:
    """Those that have a local device, in an order that all processes share."""
    circles = []
    for members in group.members():
        devices = tuple(mesh[position] for position in members)
        if local_ranks := tuple(rank for rank, device in enumerate(devices) if device.is_local):
            circles.append(Circle(devices, local_ranks, _team(devices)))
    return circles


class Lockstep:
    """The outline of `program`, for the flattened mesh `devices`."""

    def __init__(self, items: Outline, program: Program, devices: Sequence[Device]) -> None:
        self._items, self.local_devices = items, [device for device in devices if device.is_local]
        collectives = [step for step in walk(items) if isinstance(step, Collective)]
        self.circles = {step.group: _circles(step.group, tuple(devices)) for step in collectives}
        # A program without collectives is each process's own business.
        self.team = _team(devices) if collectives else None
        self._may_diverge = any(isinstance(step, While | Branch) and has_collectives([step]) for step in walk(items))
        if self.team:
            traffic = [(s.kind, s.group, [transfer.source.nbytes for transfer in s.transfers]) for s in collectives]
            self._task = hashlib.sha256(f"{program.fingerprint} {devices} {traffic}".encode()).hexdigest()
            self._description = f"program {self._task[:6]}, which starts with {collectives[0]}"

    @contextmanager
    def together(self, checksum: int) -> Iterator[None]:
        """One call, once the other processes have started this same program: another's data would mix with it."""
        if self.team:
            self.team.agree(f"{self._task} {bool(checksum)}", self._description)
            if checksum:
                self.team.agree(str(checksum), self._description, _DIFFERENT_VALUES)
        try:
            yield
        except BaseException as error:
            # The others still expect the rest of this call, and would take the next one for that.
            if self.team:
                self.team.give_up(f"{error!r} cut short {self._description}.")
            raise

    def run(self, runs: Sequence[Run], carry_out: Callable[[list[Meeting]], None]) -> None:
        """Finishes the run of each local device. `carry_out` gets one collective, in each circle that is at it."""
        try:
            self._run(runs, carry_out)
        except MemoryError as error:
            note_started(error)
            raise

    def _run(self, runs: Sequence[Run], carry_out: Callable[[list[Meeting]], None]) -> None:
        run_of = dict(zip(self.local_devices, runs))
        progress = {device: run.through(self._items) for device, run in run_of.items()}
        paused: dict[Device, tuple[Moment, Collective]] = {}
        moving = self.local_devices
        while True:
            while moving:
                reached: dict[Device, Any] = {device: next(progress[device], ()) for device in moving}
                paused |= {device: pause for device, pause in reached.items() if pause}
                moving = [device for device, pause in reached.items() if pause is None]
            if not paused:
                return
            moment, step = min(paused.values(), key=lambda pause: pause[0])
            moving = [device for device, pause in paused.items() if pause[0] == moment]
            carry_out(self._meetings(moment, step, {device: run_of[device] for device in moving}))
            for device in moving:
                del paused[device]

    def _meetings(self, moment: Moment, step: Collective, present: dict[Device, Run]) -> list[Meeting]:
        meetings = []
        for circle in self.circles[step.group]:
            runs = {
                rank: present[circle.devices[rank]] for rank in circle.local_ranks if circle.devices[rank] in present
            }
            if not runs:
                continue
            if len(runs) < len(circle.local_ranks):
                raise DistributedError(
                    f"Only some devices reached {step}: a branch or a loop around it went differently on others. "
                    "Give its condition the same value on all the devices of the group."
                )
            if circle.team and self._may_diverge:
                circle.team.agree(f"{self._task} {moment}", str(step))
            meetings.append(Meeting(step, circle, runs))
        return meetings
