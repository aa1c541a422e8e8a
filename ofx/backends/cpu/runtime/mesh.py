"""A plan with collectives on CPU devices: native code between the collectives, and Python around them."""

import dataclasses
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from ofx.backends.cpu import compiled_module
from ofx.backends.cpu.runtime import collectives
from ofx.backends.cpu.runtime.executable import LoadedModule
from ofx.backends.distributed.lockstep import Lockstep, Outline, Run, outline
from ofx.compiler.planning.plan import Buffer, Collective, Plan
from ofx.compiler.target import Target
from ofx.core.ir.dtypes import DType
from ofx.core.ir.program import Program
from ofx.core.runtime.backend import Device

# Messages to other processes are matched in order, so a device takes part in one such program at a time.
_turns: defaultdict[Device, threading.Lock] = defaultdict(threading.Lock)


def target() -> Target:
    # Its own name keeps a `MeshModule` apart from an `CompiledModule` in the compile cache.
    return dataclasses.replace(compiled_module.target(), name=f"mesh of {compiled_module.target().name}")


class MeshModule(NamedTuple):
    code: compiled_module.CompiledModule
    outline: Outline


def assemble_for_mesh(plan: Plan, *, timed: bool = False) -> MeshModule:
    items, parts = outline(plan.steps, (Collective,))
    return MeshModule(compiled_module.assemble(plan, parts, timed=timed), items)


class MeshProgram:
    """A `MeshExecutable`. It keeps nothing between calls."""

    def __init__(self, built: MeshModule, program: Program, devices: Sequence[Device]) -> None:
        self._loaded = LoadedModule(built.code, program.output_types)
        self._lockstep = lockstep = Lockstep(built.outline, program, devices)
        shared = lockstep.local_devices if lockstep.team else []
        self._locks = [_turns[device] for device in sorted(shared, key=lambda device: device.id)]

    def __call__(self, arguments: Sequence[Sequence[np.ndarray]], checksum: int = 0) -> list[list[np.ndarray]]:
        with ExitStack() as held:
            for lock in self._locks:
                held.enter_context(lock)
            held.enter_context(self._lockstep.together(checksum))
            runs = [_Run(self._loaded, own) for own in arguments]
            self._lockstep.run(runs, collectives.carry_out)
        return [run.results for run in runs]


class _Run(Run):
    """Indexing it gives the bytes of a buffer."""

    def __init__(self, loaded: LoadedModule, arguments: Sequence[np.ndarray]) -> None:
        self._loaded = loaded
        self._workspace, self.results, self._arguments = loaded.prepare(arguments)
        self._arrays = (self._workspace, *self.results, *self._arguments)
        self._arena = self._workspace.view(np.uint8)[loaded.arena_start :]

    def __getitem__(self, buffer: Buffer) -> np.ndarray:
        if buffer.space == "arena":
            return self._arena[buffer.place : buffer.place + buffer.nbytes]
        return (self.results if buffer.space == "result" else self._arguments)[buffer.place].reshape(-1).view(np.uint8)

    def run_part(self, number: int) -> None:
        self._loaded.run_part(number, self._arrays)

    def read(self, buffer: Buffer, dtype: DType) -> int:
        return int(self[buffer].view(dtype)[0])

    def set_counter(self, buffer: Buffer, iteration: int) -> None:
        self[buffer].view(np.int32)[0] = iteration
