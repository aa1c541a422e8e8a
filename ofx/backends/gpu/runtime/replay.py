"""Queueing a run of launches at once, as a graph.

A graph has its addresses baked in, so one is kept for each set of addresses that comes more than once.
"""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

from ofx.backends.gpu.driver import DeviceError, Graph, Stream
from ofx.backends.gpu.runtime import branches
from ofx.backends.gpu.runtime.branches import Footprint, Turn
from ofx.backends.gpu.runtime.context import Context
from ofx.backends.gpu.runtime.memory import Memory

# The address of each argument, each result and the arena, and then 0 for memory that never moves.
Addresses = list[int]
# A position in `Addresses`, and a distance in bytes from that address.
Pointer = tuple[int, int]

_WORTH_A_GRAPH = 3
_MAX_GRAPHS = 16
# After this many new sets of addresses in a row, some buffer is evidently never in the same place twice.
_MOST_MISSES = 8


class Work(ABC):
    """Something to do in every call. `places` are the positions of the addresses that it depends on."""

    places: frozenset[int] = frozenset()
    # Work that needs the host in the middle cannot be part of a graph.
    capturable = True
    # Work that has one may run beside other work.
    footprint: Footprint | None = None

    @abstractmethod
    def run(self, addresses: Addresses, stream: Stream) -> Memory | None:
        """Queues the work, and returns any memory that it needs to find unchanged when it is replayed."""


def with_graphs(context: Context, works: Sequence[Work], moving: frozenset[int] = frozenset()) -> list[Work]:
    """`works`, with each long run that can be captured, and has no place among `moving`, made into one."""
    if not context.replays_graphs:
        return list(works)
    grouped: list[Work] = []
    for fixed, group in itertools.groupby(works, lambda work: work.capturable and moving.isdisjoint(work.places)):
        run = list(group)
        grouped += [_Replayed(context, run)] if fixed and len(run) >= _WORTH_A_GRAPH else run
    return grouped


class _Replayed(Work):
    capturable = False

    def __init__(self, context: Context, works: Sequence[Work]) -> None:
        self._context, self._works, self._destroy = context, works, context.driver.destroy_graph
        self._order = sorted(frozenset([-1]).union(*[work.places for work in works]))
        self._key = itemgetter(-1, *self._order)
        self._graphs: dict[Any, tuple[Graph, list[Memory | None]]] = {}
        self._seen_once: list[Any] = []
        self._misses = 0
        self._parts: list[Work] = []

    def run(self, addresses: Addresses, stream: Stream) -> None:
        if self._parts:
            for part in self._parts:
                part.run(addresses, stream)
            return
        key = self._key(addresses)
        found = self._graphs.get(key)
        if found is None and key in self._seen_once:
            found = self._capture(key, addresses)
        if found is None:
            for work in self._works:
                work.run(addresses, stream)
            self._note_miss(key)
        else:
            self._misses = 0
            self._context.driver.replay(found[0], stream)

    def _capture(self, key: Any, addresses: Addresses) -> tuple[Graph, list[Memory | None]]:
        driver, stream = self._context.driver, self._context.capture_streams[0]
        if len(self._graphs) == _MAX_GRAPHS:
            self._context.retired.append((self._destroy, self._graphs.pop(next(iter(self._graphs)))[0]))
        try:
            driver.begin_capture(stream)
            held = self._queue_in_branches(addresses)
            graph = driver.end_capture(stream)
        except BaseException:
            with contextlib.suppress(DeviceError):  # Ctrl-C may have come just before the capture, or just after.
                driver.destroy_graph(driver.end_capture(stream))
            raise
        self._seen_once.remove(key)
        return self._graphs.setdefault(key, (graph, held))

    @cached_property
    def _turns(self) -> list[Turn]:
        forks = self._context.card.hardware.runs_branches
        return branches.deal([work.footprint if forks else None for work in self._works])

    def _queue_in_branches(self, addresses: Addresses) -> list[Memory | None]:
        """Each branch is a stream of the capture, which forks from the first at the start and joins it at the end."""
        context, driver, held = self._context, self._context.driver, []
        first, *others = streams = context.capture_streams[: 1 + max(turn.branch for turn in self._turns)]
        ends = {number: driver.create_event() for number in {x for turn in self._turns for x in turn.waits}}
        for stream in others:
            context.order(first, stream)
        try:
            for number, (work, (branch, waits)) in enumerate(zip(self._works, self._turns)):
                for other in waits:
                    driver.queue_wait(ends[other], streams[branch])
                held.append(work.run(addresses, streams[branch]))
                if number in ends:
                    driver.record_event(ends[number], streams[branch])
        finally:
            for stream in others:
                context.order(stream, first)
            for event in ends.values():
                driver.destroy_event(event)
        return held

    def _note_miss(self, key: Any) -> None:
        """Takes the launches that use an ever-moving buffer, such as a loss that is kept, out of the graph."""
        self._seen_once = [*self._seen_once[-_MAX_GRAPHS:], key]
        self._misses += 1
        if self._misses == _MOST_MISSES:
            self._misses = 0
            histories = list(zip(*self._seen_once[-_MOST_MISSES:]))[1:]
            moving = frozenset(at for at, seen in zip(self._order, histories) if len(set(seen)) > _MOST_MISSES // 2)
            if moving:
                self._parts = with_graphs(self._context, self._works, moving)

    def __del__(self) -> None:
        self._context.retired.extend((self._destroy, graph) for graph, _ in self._graphs.values())
