"""The host's part in loops and branches."""

import itertools
from collections.abc import Sequence

import numpy as np

from ofx.backends.gpu.driver import Stream
from ofx.backends.gpu.runtime.context import Context
from ofx.backends.gpu.runtime.memory import Memory
from ofx.backends.gpu.runtime.replay import Addresses, Pointer, Work, with_graphs


class Pace(Work):
    capturable = False

    def __init__(self, context: Context) -> None:
        self._context = context

    def run(self, addresses: Addresses, stream: Stream) -> None:
        self._context.pace()


class CountedLoop(Work):
    """A long counted loop, of which `works` are `copies` iterations."""

    capturable = False

    def __init__(
        self, context: Context, count: int, copies: int, table: Memory, works: Sequence[Work], paced: bool
    ) -> None:
        self._context, self._count, self._copies, self._table = context, count, copies, table
        self._whole = with_graphs(context, works) + [Pace(context)] * paced
        self._rest = with_graphs(context, works[: count % copies * len(works) // copies])

    def run(self, addresses: Addresses, stream: Stream) -> None:
        for start in range(0, self._count, self._copies):
            stop = min(start + self._copies, self._count)
            self._context.write(self._table.address, np.arange(start, stop, dtype=np.int32))
            for work in self._whole if stop - start == self._copies else self._rest:
                work.run(addresses, stream)


class GatedLoop(Work):
    """A loop of unknown length. A `batch` of its iterations ends by reporting the flag, which is read a batch late."""

    capturable = False

    def __init__(self, context: Context, latch: Work, batch: Sequence[Work]) -> None:
        self._context, self._latch, self._batch = context, latch, with_graphs(context, batch)

    def run(self, addresses: Addresses, stream: Stream) -> None:
        context = self._context
        self._latch.run(addresses, stream)
        for number in itertools.count():
            for work in self._batch:
                work.run(addresses, stream)
            context.driver.record_event(context.batch_ends[number % 2], stream)
            # Until the first batch has ended, the report is an earlier loop's.
            if number and not context.read_report(context.batch_ends[(number - 1) % 2]):
                return


class WaitingLoop(Work):
    """A loop of unknown length, whose flag the host reads before each iteration."""

    capturable = False

    def __init__(self, context: Context, flag: Pointer, body: Sequence[Work]) -> None:
        self._context, self._flag, self._body = context, flag, body

    def run(self, addresses: Addresses, stream: Stream) -> None:
        (place, offset), flag = self._flag, np.empty((), np.uint8)
        while self._context.read(addresses[place] + offset, flag):
            for work in self._body:
                work.run(addresses, stream)


class WaitingBranch(Work):
    capturable = False

    def __init__(self, context: Context, index: Pointer, branches: Sequence[Sequence[Work]]) -> None:
        self._context, self._index, self._branches = context, index, branches

    def run(self, addresses: Addresses, stream: Stream) -> None:
        place, offset = self._index
        for work in self._branches[int(self._context.read(addresses[place] + offset, np.empty((), np.int32)))]:
            work.run(addresses, stream)
