"""Running a traced function on a device."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ofx.core.debug.errors import OutOfMemoryError
from ofx.core.ir.types import ArrayType
from ofx.core.runtime.backend import Device, Memory
from ofx.core.runtime.guards import explicitly, note_transfer
from ofx.core.tracing.array import Array, ConcreteArray, on_host
from ofx.core.tracing.eager import require_stored
from ofx.core.tracing.subprograms import Staged


class Runnable:
    """A traced function that is ready to run on `device`, and to delete the arguments at `donated`."""

    def __init__(self, staged: Staged, device: Device, donated: tuple[int, ...]) -> None:
        captured = require_stored(staged.captured)
        self.staged = staged
        self.device = device
        self.donated = donated
        self.types = staged.program.input_types[len(captured) :]
        self.constants = tuple(explicitly(memory_of, array, array.type, device) for array in captured)
        self.execute = device.backend.compile(
            staged.program, device, donated=frozenset(len(captured) + position for position in donated)
        )

    def __call__(self, leaves: Sequence[Any], committed: bool) -> Any:
        device = self.device
        memories = [memory_of(leaf, type, device) for leaf, type in zip(leaves, self.types)]
        computed = self.donating(leaves, memories) if self.donated else self.execute(*self.constants, *memories)
        results = zip(self.staged.program.output_types, computed, strict=True)
        return self.staged.result_tree.unflatten([ConcreteArray(*result, device, committed) for result in results])

    def donating(self, leaves: Sequence[Any], memories: list[Memory]) -> Sequence[Memory]:
        """Runs on `memories`, which are those of `leaves`. A call that has no room to start gives them back."""
        self._surrender(leaves, memories)
        try:
            return self.execute(*self.constants, *memories)
        except OutOfMemoryError as error:
            for position in self.donated * error.came_before_work:
                if type(leaves[position]) is ConcreteArray:
                    leaves[position].memory, leaves[position].device = memories[position], self.device
            raise

    def _surrender(self, leaves: Sequence[Any], memories: list[Memory]) -> None:
        """Deletes the donated arrays, so that their memory, which is in `memories`, may be overwritten."""
        for position in self.donated:
            if type(leaves[position]) is ConcreteArray:
                leaves[position].memory = None
        for position in self.donated:
            # If it was passed twice, or another array shares it, a second view tells the backend to leave it alone.
            if _references(memories, position) > _UNSHARED:
                memories[position] = memories[position].view()


def _references(memories: list[Memory], position: int) -> int:
    return sys.getrefcount(memories[position])


_UNSHARED = _references([object()], 0)


def memory_of(leaf: Any, type: ArrayType, device: Device) -> Memory:
    if isinstance(leaf, ConcreteArray):
        # On a CPU, eager movement gives NumPy's views. Kernels need a dense copy, which the array keeps for next time.
        if isinstance(leaf.memory, np.ndarray) and leaf.device is device and not leaf.memory.flags.c_contiguous:
            leaf.memory = device.backend.duplicate(leaf.memory, leaf.type)
        return leaf.memory_on(device)
    if isinstance(leaf, Array):
        require_stored([leaf])
    note_transfer(type, None, device)
    return device.backend.upload(on_host(leaf, type.dtype), device)
