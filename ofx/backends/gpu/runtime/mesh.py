"""A plan with collectives on several cards. One thread queues the work of all that are local."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ofx.backends.distributed.lockstep import Lockstep, Meeting, Run, outline
from ofx.backends.gpu.compiled_module import CompiledModule
from ofx.backends.gpu.runtime.collectives import Flight, Rank
from ofx.backends.gpu.runtime.executable import LoadedModule, Wrapper
from ofx.backends.gpu.runtime.memory import Memory
from ofx.backends.gpu.runtime.replay import Work
from ofx.compiler.planning.plan import Await, Branch, Buffer, Collective, While
from ofx.core.ir.dtypes import DType
from ofx.core.ir.program import Program
from ofx.core.runtime.backend import Device

if TYPE_CHECKING:
    from ofx.backends.gpu.backend import GpuBackend


class MeshProgram:
    """A `MeshExecutable`."""

    def __init__(
        self,
        compiled: CompiledModule,
        program: Program,
        devices: Sequence[Device],
        backend: "GpuBackend",
        wrap: Wrapper | None = None,
    ) -> None:
        """`wrap` applies to the first local card."""
        contexts = [backend.context(device) for device in devices if device.is_local]
        # A loop that waits for one card's flag must not hold up the others.
        items, parts = outline(compiled.plan.steps, (Collective, Await, *(While, Branch) * (len(contexts) > 1)))
        self._lockstep = Lockstep(items, program, devices)
        self._circles = [circle for circles in self._lockstep.circles.values() for circle in circles]
        self._backend = backend
        self._loaded = [LoadedModule(compiled, context, alone=len(contexts) == 1) for context in contexts]
        self._parts = [loaded.link(parts, None if at else wrap) for at, loaded in enumerate(self._loaded)]
        # Threads take cards in one order, so two meshes that overlap take turns.
        self._contexts = sorted(contexts, key=lambda context: context.ordinal)

    def __call__(self, arguments: Sequence[Sequence[Memory]], checksum: int = 0) -> list[list[Memory]]:
        with ExitStack() as held:
            for context in self._contexts:
                held.enter_context(context).check()
            held.enter_context(self._lockstep.together(checksum))
            ranks = {circle.devices: self._backend.network.ranks(circle) for circle in self._circles}
            runs = list(map(_Run, self._loaded, self._parts, arguments))
            for run in runs:
                held.callback(run.finish)
            try:
                self._lockstep.run(runs, partial(self._start, ranks))
                for context in self._contexts * self._loaded[0].has_long_loops:
                    with context:
                        context.wait()
            except BaseException:
                for context in self._contexts:
                    context.cancel()
                raise
        return [run.results for run in runs]

    def _start(self, ranks: dict[tuple[Device, ...], dict[int, Rank]], meetings: list[Meeting]) -> None:
        shares = []
        for step, circle, runs in meetings:
            for number, run in runs.items():
                run.flights[step.number] = flight = Flight(step, ranks[circle.devices][number])
                shares.append((flight, run.address))
        self._backend.network.start(shares)


class _Run(Run):
    def __init__(self, loaded: LoadedModule, parts: Sequence[Sequence[Work]], arguments: Sequence[Memory]) -> None:
        self.context, self._locate, self._parts = loaded.context, loaded.locate, parts
        self.flights: dict[int, Flight] = {}
        with self.context:
            self.results, self._arena, self._addresses = loaded.prepare(arguments)

    def address(self, buffer: Buffer) -> int:
        place, offset = self._locate(buffer)
        return self._addresses[place] + offset

    def run_part(self, number: int) -> None:
        with self.context as context:
            for work in self._parts[number]:
                work.run(self._addresses, context.stream)

    def read(self, buffer: Buffer, dtype: DType) -> int:
        with self.context as context:
            return int(context.read(self.address(buffer), np.empty((), dtype)))

    def set_counter(self, buffer: Buffer, iteration: int) -> None:
        with self.context as context:
            context.write(self.address(buffer), np.array(iteration, np.int32))

    def wait_for(self, number: int) -> None:
        self.flights[number].land()
        del self.flights[number]

    def finish(self) -> None:
        """After an error too, memory must not be reused while a collective still has it."""
        self.context.busy = True
        for number in list(self.flights):
            self.wait_for(number)
