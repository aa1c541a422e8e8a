"""Timing each kernel on a card, between two events."""

import ctypes
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ofx import compiler
from ofx.backends.gpu.codegen.entry import KernelLaunch
from ofx.backends.gpu.driver import Event, Grid, Stream
from ofx.backends.gpu.runtime.context import Context
from ofx.backends.gpu.runtime.memory import Memory
from ofx.backends.gpu.runtime.mesh import MeshProgram
from ofx.backends.gpu.runtime.replay import Addresses, Work
from ofx.backends.gpu.runtime.routines.foreign import compile_source
from ofx.compiler.planning.plan import Product, Routine, walk
from ofx.core.ir.program import Program
from ofx.core.runtime.backend import MOST_SPANS, Device, Timed, Timings

if TYPE_CHECKING:
    from ofx.backends.gpu.backend import GpuBackend

# Each read of the host's memory takes about a microsecond.
_STALL = 'extern "C" __global__ void stall(const volatile char* flag) { for (int i = 0; i < 400 && !*flag; i++) {} }'
_MOST_STALLS = 2000
_MOST_PENDING = 512
_COPIED_BYTES = 2**29


class _Clock:
    """Sums the time between pairs of events.

    An idle card would pass the first of a pair before the kernel had been queued, so it is first kept busy.
    """

    def __init__(self, context: Context, sites: int) -> None:
        self._context, self._sites = context, sites
        self._pending: list[tuple[int, Event, Event]] = []
        self.restart()
        with context:
            flag = (ctypes.c_int64 * 1)(context.cancel_address)
            self._stall = context.launcher(compile_source(context, _STALL).code, "stall", Grid(1, 1), flag)

    def restart(self) -> None:
        self._timings, self._stalls = Timings([0] * self._sites, [0.0] * self._sites, []), 0

    def time(self, site: int, works: Sequence[Work], addresses: Addresses) -> None:
        context, driver, stream = self._context, self._context.driver, self._context.stream
        if len(self._pending) == _MOST_PENDING:
            self.read()
        context.resume()
        start, end = driver.create_event(timed=True), driver.create_event(timed=True)
        if self._stalls < _MOST_STALLS and driver.is_idle(stream):
            self._stalls += 1
            self._stall(stream)
        driver.record_event(start, stream)
        for work in works:
            work.run(addresses, stream)
        driver.record_event(end, stream)
        self._pending.append((site, start, end))

    def read(self) -> Timings:
        (launches, seconds, spans), driver = self._timings, self._context.driver
        with self._context as context:
            context.wait()
            pending, self._pending = self._pending, []
            for site, start, end in pending:
                taken = driver.seconds_between(start, end)
                launches[site] += 1
                seconds[site] += taken
                spans += [(site, taken)] * (len(spans) < MOST_SPANS)
                driver.destroy_event(start)
                driver.destroy_event(end)
        return self._timings


@dataclasses.dataclass
class _TimedWork(Work):
    clock: _Clock
    site: int
    works: Sequence[Work]
    capturable = False

    def run(self, addresses: Addresses, stream: Stream) -> None:
        self.clock.time(self.site, self.works, addresses)


def compile_timed(backend: "GpuBackend", program: Program, devices: Sequence[Device], donated: frozenset[int]) -> Timed:
    first = next(device for device in devices if device.is_local)
    toolchain = backend.toolchain(backend.hardware(first))
    compiled, target = backend.build(program, first, donated, eager=False, alone=len(devices) == 1)
    steps = [step for step in walk(compiled.plan.steps) if isinstance(step, KernelLaunch | Product | Routine)]
    sites, clock = {id(step): site for site, step in enumerate(steps)}, _Clock(backend.context(first), len(steps))

    def wrap(step: Any, works: list[Work]) -> list[Work]:
        return [_TimedWork(clock, sites[id(step)], works)]

    execute = MeshProgram(compiled, program, devices, backend, wrap)

    def run(arguments: Sequence[Sequence[Memory]]) -> Timings:
        clock.restart()
        execute(arguments)
        return clock.read()

    return Timed(toolchain.describe(compiler.lower(program, target, donated)), run)


def measure_bandwidth(context: Context) -> float:
    with context:
        driver, nbytes = context.driver, min(_COPIED_BYTES, context.driver.memory_size() // 64)
        source, destination = context.pool(nbytes).take(), context.pool(nbytes).take()
        events = [driver.create_event(timed=True) for _ in range(5)]
        for event in events:
            driver.copy_on_device(destination.address, source.address, nbytes, context.stream)
            driver.record_event(event, context.stream)
        context.wait()
        seconds = min(map(driver.seconds_between, events, events[1:]))
        for event in events:
            driver.destroy_event(event)
    return 2 * nbytes / seconds
