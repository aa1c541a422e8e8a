"""One card in use: its stream, memory, loaded code and BLAS."""

import ctypes
import gc
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property
from heapq import heappop
from typing import Any

import numpy as np

from ofx.backends.gpu.driver import Blas, Card, Driver, Event, Grid, Module, Stream
from ofx.backends.gpu.runtime.branches import BRANCHES
from ofx.backends.gpu.runtime.memory import Memory, Pool, size_class
from ofx.compiler.planning.plan import Product
from ofx.core.debug.errors import DistributedError
from ofx.core.runtime.backend import Device, MemoryUse
from ofx.core.runtime.memory import out_of_memory
from ofx.core.runtime.threads import repeat_lost_interrupts

_STAGES = 4
_STAGE_BYTES = 2**21
_INBOX_BYTES = 2**16
# A wait spins this long, and then sleeps in naps that add half a percent to it.
_SPIN_SECONDS, _NAP_SHARE, _LONGEST_NAP = 0.05, 0.005, 0.01
_FIRST_LOOKS = range(32)
# How many pieces of heavy work may be queued. The call after a Ctrl-C waits for them.
_AHEAD = 4
_SPARE_MODULES = 128
_MOST_RETIRED = 256
_MOST_SCALARS = 64


def _wait_until(is_done: Callable[[Any], bool], subject: Any) -> None:
    # Most waits are over in microseconds, to which reading the clock would add.
    for _ in _FIRST_LOOKS:
        if is_done(subject):
            return
    start = time.monotonic()
    while not is_done(subject):
        if (waited := time.monotonic() - start) > _SPIN_SECONDS:
            time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP))


def _wants_graphs(card: Card) -> bool:
    if (wish := os.environ.get("OFX_GRAPHS", "")) not in ("", "0", "1"):
        raise ValueError(f"OFX_GRAPHS is 0 or 1, not {wish!r}.")
    return wish == "1" if wish else not card.why_no_graphs


class LoadedCode:
    """A module, which stays on the card for as long as this does."""

    def __init__(self, context: "Context", module: Module) -> None:
        self.module = module
        weakref.finalize(self, context.retired.append, (context.driver.unload, module))


class Context:
    """Use it inside `with context:`, which keeps other threads out and makes the card current."""

    def __init__(self, driver: Driver, ordinal: int, device: Device, card: Card) -> None:
        self.driver, self.ordinal, self.device, self.card = driver, ordinal, device, card
        self.replays_graphs = _wants_graphs(card)
        self.lock = threading.RLock()
        # Whether work may have been queued since the last wait.
        self.busy = False
        # Why a collective was cut short, after which no value on the card can be trusted.
        self.failure = ""
        # Graphs, code and plans that are no longer wanted but may still be running, each after what releases it.
        self.retired: deque[tuple[Callable[[Any], None], Any]] = deque()
        # Other libraries' memory that queued work may still read, and ours that they may, with their stream.
        self.borrowed: list[object] = []
        self.returned: list[tuple[int, Memory]] = []
        self._pools: dict[int, Pool] = {}
        self._scalars: dict[bytes, Memory] = {}
        self._reserved = self._peak = 0
        self._modules: weakref.WeakValueDictionary[bytes, LoadedCode] = weakref.WeakValueDictionary()
        self._recent_modules: deque[LoadedCode] = deque(maxlen=_SPARE_MODULES)
        repeat_lost_interrupts()
        driver.activate(ordinal)
        self.stream, *self.capture_streams = (driver.create_stream() for _ in range(1 + BRANCHES))
        # Uploads pass through a ring of pinned stages, each with an event that says when it is free again.
        self._pinned = driver.allocate_pinned(_STAGES * _STAGE_BYTES)
        self._ring = np.asarray((ctypes.c_uint8 * (_STAGES * _STAGE_BYTES)).from_address(self._pinned))
        self._events = [driver.create_event() for _ in range(_STAGES)]
        self._stage = self._staged_bytes = 0
        self._milestones = deque(driver.create_event() for _ in range(_AHEAD))
        # A copy to ordinary memory blocks until the stream is done, so small values come by way of this.
        self._inbox = driver.allocate_pinned(_INBOX_BYTES)
        self.cancel_address = driver.allocate_pinned(1)
        self._is_cancelled = ctypes.c_bool.from_address(self.cancel_address)
        self._is_cancelled.value = False
        # Where a gated loop says whether it goes on.
        self.report_address = driver.allocate_pinned(1)

    def __enter__(self) -> "Context":
        self.lock.acquire()
        try:
            self.driver.activate(self.ordinal)
        except BaseException:
            self.lock.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.lock.release()

    def pool(self, nbytes: int) -> Pool:
        size = size_class(nbytes)
        return self._pools.get(size) or self._pools.setdefault(size, Pool(self, size))

    def allocate(self, nbytes: int) -> int:
        """New memory from the driver, if need be after giving it back all that is cached."""
        address = self._making_room(self.driver.allocate, nbytes, nbytes)
        self._reserved += nbytes
        self._peak = max(self._peak, self._reserved)
        return address

    def _making_room(self, acquire: Callable[[Any], Any], argument: Any, nbytes: int) -> Any:
        # Collecting Python's garbage is slow, so it is the last resort.
        for make_room in (self.release_cache, self._collect_garbage, None):
            try:
                return acquire(argument)
            except MemoryError:
                if make_room:
                    make_room()
        raise out_of_memory(self.device, nbytes)

    def _collect_garbage(self) -> None:
        gc.collect()
        self.release_cache()

    def release_cache(self) -> int:
        self.wait()
        self._scalars.clear()
        before = self._reserved
        for pool in list(self._pools.values()):
            while pool.free:
                self._reserved -= pool.nbytes
                self.driver.free(heappop(pool.free))
        return before - self._reserved

    def memory_use(self) -> MemoryUse:
        self._scalars.clear()
        cached = sum(len(pool.free) * pool.nbytes for pool in list(self._pools.values()))
        return MemoryUse(self._reserved, cached, self._peak, self.driver.memory_size())

    def check(self) -> None:
        if self.failure:
            raise DistributedError(self.failure)

    def order(self, first: Stream, then: Stream) -> None:
        """Makes later work on `then` wait for all that is queued on `first`."""
        self.driver.record_event(self._ordering, first)
        self.driver.queue_wait(self._ordering, then)

    @cached_property
    def _ordering(self) -> Event:
        return self.driver.create_event()

    def reclaim_lent_buffers(self) -> None:
        while self.returned:
            stream, _memory = self.returned.pop()
            self.order(stream, self.stream)

    def wait(self) -> None:
        if self.returned:
            self.reclaim_lent_buffers()
        _wait_until(self.driver.is_idle, self.stream)
        self.borrowed.clear()
        if self.failure:
            self.check()
        self.busy = False
        while self.retired:
            release, handle = self.retired.popleft()
            release(handle)

    def pace(self) -> None:
        """Marks the end of a piece of heavy work, after waiting until only a few are still queued."""
        _wait_until(self.driver.has_passed, self._milestones[0])
        self.driver.record_event(self._milestones[0], self.stream)
        self._milestones.rotate(-1)

    @cached_property
    def batch_ends(self) -> tuple[Event, Event]:
        return self.driver.create_event(), self.driver.create_event()

    def read_report(self, batch_end: Event) -> bool:
        _wait_until(self.driver.has_passed, batch_end)
        self.check()
        return ctypes.c_bool.from_address(self.report_address).value

    @cached_property
    def open_gate(self) -> Memory:
        return self.upload(np.ones((), np.uint8))

    def cancel(self) -> None:
        """Makes queued kernels with long loops give up. Their call must raise, since its results are then wrong."""
        self._is_cancelled.value = True

    def resume(self) -> None:
        """Lets long loops run again, once those that were cancelled are gone."""
        if self._is_cancelled.value:
            self.wait()
            self._is_cancelled.value = False

    def upload(self, value: np.ndarray) -> Memory:
        memory = self.pool(value.nbytes).take()
        self.write(memory.address, value)
        return memory

    def scalar(self, value: np.ndarray) -> Memory:
        """Memory that holds `value` and must never be written. A copy to the card costs as much as a launch."""
        if (memory := self._scalars.get(key := value.tobytes())) is None:
            with self:
                if len(self._scalars) >= _MOST_SCALARS:
                    self._scalars.clear()
                memory = self._scalars[key] = self.upload(value)
        return memory

    def write(self, address: int, value: np.ndarray) -> None:
        """Queues a copy of `value`. It waits only when the whole ring is still on its way."""
        data = value.ravel().view(np.uint8)
        for start in range(0, data.size, _STAGE_BYTES):
            piece = data[start : start + _STAGE_BYTES]
            if self._staged_bytes + piece.size > _STAGE_BYTES:
                self.driver.record_event(self._events[self._stage], self.stream)
                following = (self._stage + 1) % _STAGES
                _wait_until(self.driver.has_passed, self._events[following])
                self._stage, self._staged_bytes = following, 0
            at = self._stage * _STAGE_BYTES + self._staged_bytes
            self._ring[at : at + piece.size] = piece
            self._staged_bytes += piece.size + -piece.size % 64
            self.busy = True
            self.driver.copy_to_device(address + start, self._pinned + at, piece.size, self.stream)

    def read(self, address: int, into: np.ndarray) -> np.ndarray:
        """Fills the contiguous array `into`, once all queued work is done."""
        if into.nbytes > _INBOX_BYTES:
            self.wait()
            self.driver.copy_to_host(into.ctypes.data, address, into.nbytes, self.stream)
            self.wait()
        elif into.nbytes:
            self.driver.copy_to_host(self._inbox, address, into.nbytes, self.stream)
            self.wait()
            ctypes.memmove(into.ctypes.data, self._inbox, into.nbytes)
        return into

    def load(self, code: bytes) -> LoadedCode:
        if (loaded := self._modules.get(code)) is None:
            if len(self.retired) > _MOST_RETIRED:
                self.wait()
            loaded = self._modules[code] = LoadedCode(self, self._making_room(self.driver.load, code, len(code)))
            self._recent_modules.append(loaded)
        return loaded

    def launcher(self, code: bytes, name: str, grid: Grid, arguments: ctypes.Array[Any]) -> Callable[[Stream], None]:
        """As `Driver.launcher`. The code stays loaded for as long as the function is kept."""
        loaded = self.load(code)
        start = self.driver.launcher(loaded.module, name, grid, arguments)
        vars(start)["loaded"] = loaded
        return start

    def prepare_products(self, products: Iterable[Product]) -> None:
        with self:
            for product in products:
                self.blas.prepare(product)

    @cached_property
    def blas(self) -> Blas:
        nbytes = self.card.blas_workspace_bytes
        return self.driver.open_blas(self.allocate(nbytes), nbytes)
