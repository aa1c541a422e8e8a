"""The `Backend` for any vendor's driver. Asking for devices imports little; the rest loads at first use."""

import dataclasses
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ofx.backends.gpu.driver import Card, DeviceError, Driver, Hardware
from ofx.core.ir.packing import packed, stored, unpacked
from ofx.core.ir.program import Program
from ofx.core.ir.types import ArrayType
from ofx.core.runtime.backend import Backend, Compilation, Device, Executable, Memory, MemoryUse, MeshExecutable, Timed
from ofx.core.runtime.config import config
from ofx.core.runtime.threads import in_background

if TYPE_CHECKING:
    from ofx.backends.gpu.compiled_module import CompiledModule, Toolchain
    from ofx.backends.gpu.runtime.collectives import Network
    from ofx.backends.gpu.runtime.context import Context
    from ofx.compiler.target import Target


class _Forked:
    """Stands in for the driver in a forked child, where the real one would hang or crash."""

    def __getattr__(self, name: str) -> NoReturn:
        raise DeviceError(
            "A GPU cannot be used in a process that was forked after its parent had opened it. Start workers with "
            'multiprocessing.get_context("spawn"), or compute on the CPU there: `with ofx.default_device("cpu"):`.'
        )


class GpuBackend(Backend[Program]):
    """Work is queued on one stream for each card, and a call returns before it is done."""

    def __init__(self, driver: Driver) -> None:
        self.name, self.driver = driver.name, driver
        self._lock = threading.RLock()
        self._cards: dict[Device, Card] = {}
        self._contexts: dict[Device, Context] = {}
        self._toolchains: dict[Hardware, Toolchain] = {}
        self._network: Network | None = None
        self._runtime: Any = driver
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._cards:
            self._runtime = _Forked()
            for context in self._contexts.values():
                context.driver, context.lock = self._runtime, threading.RLock()

    def devices(self) -> Sequence[Device]:
        with self._lock:
            if not self._cards:
                self._cards = {Device(self, at, card.name): card for at, card in enumerate(self.driver.cards())}
            return tuple(self._cards)

    def card(self, device: Device) -> Card:
        return self._cards[device]

    def hardware(self, device: Device) -> Hardware:
        return self._cards[device].hardware

    def context(self, device: Device) -> "Context":
        if device not in self._contexts:
            from ofx.backends.gpu.runtime.context import Context

            device.require_local()
            with self._lock:
                if device not in self._contexts:
                    card, ordinal = self._cards[device], list(self._cards).index(device)
                    self._contexts[device] = Context(self._runtime, ordinal, device, card)
                    if card.warning:
                        warnings.warn(card.warning, RuntimeWarning, stacklevel=1)
        return self._contexts[device]

    @property
    def network(self) -> "Network":
        from ofx.backends.gpu.runtime.collectives import Network

        with self._lock:
            self._network = self._network or Network(self.driver.open_collectives(), self.context)
            return self._network

    def toolchain(self, hardware: Hardware) -> "Toolchain":
        from ofx.backends.gpu.compiled_module import Toolchain

        with self._lock:
            if hardware not in self._toolchains:
                self._toolchains[hardware] = Toolchain(self.driver, hardware)
            return self._toolchains[hardware]

    def upload(self, value: np.ndarray, device: Device) -> Memory:
        with self.context(device) as context:
            return context.upload(packed(np.asarray(value)))

    def upload_scalar(self, value: np.ndarray, device: Device) -> Memory:
        return (self._contexts.get(device) or self.context(device)).scalar(value)

    def download(self, memory: Memory, type: ArrayType) -> np.ndarray:
        shape, dtype, _ = stored(type)
        with memory.pool.context as context:
            value = unpacked(context.read(memory.address, np.empty(shape, dtype)), type)
        value.setflags(write=False)
        return value

    def wait(self, memory: Memory) -> None:
        if (context := memory.pool.context).busy:
            with context.lock:  # This is `with context`, less two calls.
                context.driver.activate(context.ordinal)
                context.wait()

    def is_ready(self, memory: Memory) -> bool:
        with memory.pool.context as context:
            return not context.busy or context.driver.is_idle(context.stream)

    def duplicate(self, memory: Memory, type: ArrayType) -> Memory:
        nbytes = stored(type).nbytes
        with memory.pool.context as context:
            copy, context.busy = context.pool(nbytes).take(), True
            self.driver.copy_on_device(copy.address, memory.address, nbytes, context.stream)
        return copy

    def lend(self, memory: Memory, type: ArrayType, stream: int | None) -> np.ndarray:
        from ofx.backends.gpu.runtime import borrowed_buffers

        return borrowed_buffers.lend(memory, type, int(self.name == "cuda") if stream is None else stream)

    def borrow(self, described: np.ndarray, device: Device, may_copy: bool) -> Memory:
        from ofx.backends.gpu.runtime import borrowed_buffers

        return borrowed_buffers.borrow(self.context(device), described, may_copy)

    def memory_use(self, device: Device) -> MemoryUse:
        with self.context(device) as context:
            return context.memory_use()

    def release_memory(self) -> int:
        released = 0
        for context in list(self._contexts.values()):
            with context:
                released += context.release_cache()
        return released

    def stream_number(self, device: Device) -> int:
        return int(self.context(device).stream)

    def compile(
        self, program: Program, device: Device, *, donated: frozenset[int] = frozenset(), eager: bool = False
    ) -> Executable:
        from ofx.backends.gpu.runtime.executable import executable_for

        return executable_for(self.build(program, device, donated, eager, alone=True)[0], self.context(device))

    def compile_for_mesh(self, program: Program, devices: Sequence[Device], donated: frozenset[int]) -> MeshExecutable:
        from ofx.backends.gpu.runtime.mesh import MeshProgram

        local = [device for device in devices if device.is_local]
        if len(set(map(self.hardware, local))) > 1:
            kinds = ", ".join(f"{device} is {device.device_kind}" for device in local)
            raise ValueError(f"The cards of a mesh must be of one kind, but {kinds}.")
        return MeshProgram(self.build(program, local[0], donated, False, alone=False)[0], program, devices, self)

    def compile_timed(self, program: Program, devices: Sequence[Device], donated: frozenset[int]) -> Timed:
        from ofx.backends.gpu.runtime import timing

        return timing.compile_timed(self, program, devices, donated)

    def measure_bandwidth(self, device: Device) -> float:
        from ofx.backends.gpu.runtime import timing

        return timing.measure_bandwidth(self.context(device))

    def build(
        self, program: Program, device: Device, donated: frozenset[int], eager: bool, *, alone: bool
    ) -> tuple["CompiledModule", "Target"]:
        """The code for `program`, and the target that it was planned for.

        Only a program that runs `alone` is tuned, since the processes of a mesh must all compute the same bits.
        """
        from ofx import compiler
        from ofx.backends.gpu.compiled_module import matrix_paths
        from ofx.backends.gpu.runtime.self_check import find_fault
        from ofx.backends.gpu.runtime.tuning import tuned
        from ofx.compiler.planning.plan import Product, walk

        context, toolchain = self.context(device), self.toolchain(self.hardware(device))
        tunes = config.autotune and alone and not (eager or config.deterministic)

        def finish(plan: compiler.Plan) -> "CompiledModule":
            products = [step for step in walk(plan.steps) if isinstance(step, Product)]
            # BLAS is slow to load and to choose its kernels, so that and the self-check go on while ours compile.
            tasks: list[Callable[[], Any]] = [partial(context.prepare_products, products)] * bool(products)
            if paths := matrix_paths(plan):
                tasks.append(partial(find_fault, paths, device.device_kind, toolchain, context))
            if tunes:
                plan = tuned(plan, toolchain, context)
            with in_background(tasks):
                return toolchain.assemble(plan, any_size=eager)

        def attempt(*, plain: bool) -> tuple["CompiledModule", "Target"]:
            target = toolchain.target(any_size=eager, plain=plain)
            target = dataclasses.replace(target, name=f"{target.name} tuned") if tunes else target
            if eager:
                # Only the binaries are worth keeping on disk: they serve other shapes, and the plan does not.
                return finish(compiler.lower(program, target, donated)), target
            return compiler.build(program, target, donated, finish), target

        compiled, target = attempt(plain=False)
        if fault := find_fault(compiled.paths, device.device_kind, toolchain, context):
            advice = "ofx computes it without them, which takes more time and memory. Please report this."
            warnings.warn(f"On {device.device_kind}, {fault}. {advice}", RuntimeWarning, stacklevel=2)
            return attempt(plain=True)
        return compiled, target

    def explain(self, program: Program, architecture: str | None, donated: frozenset[int]) -> Compilation:
        from ofx import compiler

        hardware = self.hardware(self.devices()[0]) if architecture is None else self.driver.hardware(architecture)
        toolchain = self.toolchain(hardware)
        return toolchain.describe(compiler.lower(program, toolchain.target(), donated))
