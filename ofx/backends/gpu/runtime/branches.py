"""Dealing a graph's launches into branches that run side by side.

A kernel seldom fills the card from its start to its end. Work that does not depend on it can use what is left.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

BRANCHES = 3
# In seconds: how much longer it takes to wait for another branch than for the launch before.
CROSSING = 4e-6


class Extent(NamedTuple):
    """The bytes from `start` to `stop` of one of a call's arrays."""

    place: int
    start: int
    stop: int


class Footprint(NamedTuple):
    """All the memory that some work uses, and its estimated time."""

    reads: tuple[Extent, ...]
    writes: tuple[Extent, ...]
    seconds: float


class Turn(NamedTuple):
    """The branch that some work is in, and the earlier work of other branches that it must wait for."""

    branch: int
    waits: tuple[int, ...]


def deal(footprints: Sequence[Footprint | None]) -> list[Turn]:
    """Gives each the branch in which it could start first (list scheduling). Work without a footprint runs alone."""
    turns: list[Turn] = []
    ends: list[float] = []
    # For each branch, the last work of every branch that it comes after; and the same for each piece of work.
    clocks, passed = [[-1] * BRANCHES for _ in range(BRANCHES)], list[list[int]]()
    for number, (footprint, needs) in enumerate(zip(footprints, dependencies(footprints))):
        options = []
        for branch, clock in enumerate(clocks if footprint else clocks[:1]):
            missing = [x for x in needs if x > clock[turns[x].branch]]
            free = ends[clock[branch]] if clock[branch] >= 0 else CROSSING * bool(branch)
            start = max([free, *[ends[x] + CROSSING for x in missing]])
            options.append((start, -clock[branch], branch, missing))
        start, _, branch, missing = min(options)
        clock, waits = clocks[branch], []
        for other in sorted(missing, reverse=True):
            if other > clock[turns[other].branch]:
                waits.append(other)
                clock[:] = map(max, clock, passed[other])
        clock[branch] = number
        passed.append(list(clock))
        turns.append(Turn(branch, tuple(waits)))
        ends.append(start + (footprint.seconds if footprint else 0))
    return turns


def dependencies(footprints: Iterable[Footprint | None]) -> Iterable[set[int]]:
    """For each, earlier ones that it must follow: those that write what it uses, or use what it writes."""
    # By place: the last writer of each extent, and its readers since.
    writers: defaultdict[int, dict[Extent, int]] = defaultdict(dict)
    readers: defaultdict[int, dict[Extent, list[int]]] = defaultdict(dict)
    fence: list[int] = []
    for number, footprint in enumerate(footprints):
        if footprint is None:
            yield set(range(max(fence, default=0), number))
            fence = [number]
            continue
        needs = set(fence)
        for extent in (*footprint.reads, *footprint.writes):
            needs.update(writer for other, writer in writers[extent.place].items() if _overlap(extent, other))
        for extent in footprint.writes:
            needs.update(*[own for other, own in readers[extent.place].items() if _overlap(extent, other)])
        yield needs
        for extent in footprint.reads:
            readers[extent.place].setdefault(extent, []).append(number)
        for extent in footprint.writes:
            for table in (writers[extent.place], readers[extent.place]):
                for other in [x for x in table if extent.start <= x.start and x.stop <= extent.stop]:
                    del table[other]
            writers[extent.place][extent] = number


def _overlap(a: Extent, b: Extent) -> bool:
    return a.start < b.stop and b.start < a.stop
