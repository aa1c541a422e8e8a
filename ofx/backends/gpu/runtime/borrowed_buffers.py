"""Memory that is shared with another library. Each side's queued work must be done before the other reuses it."""

from typing import Any

import numpy as np

from ofx.backends.gpu.runtime.context import Context
from ofx.backends.gpu.runtime.memory import Memory
from ofx.compiler.planning.plan import ALIGNMENT
from ofx.core.ir.types import ArrayType

# Borrowed memory goes back at the next wait. With this many pieces pending, borrowing more waits.
_MAX_PENDING = 8
# DLPack's numbers for ROCm's default stream and for CUDA's, which cannot have been destroyed.
_DEFAULT_STREAMS = (0, 1)


class _Lent:
    """Describes device memory to NumPy, and keeps it for as long as the borrower needs it."""

    def __init__(self, memory: Memory, type: ArrayType, stream: int) -> None:
        self.memory, self.stream = memory.view(), stream
        data = (memory.address, False)
        self.__array_interface__ = {"version": 3, "data": data, "shape": type.shape, "typestr": type.dtype.str}

    def __del__(self) -> None:
        if self.stream in _DEFAULT_STREAMS:
            self.memory.pool.context.returned.append((self.stream, self.memory))


class _Borrowed(Memory):
    """Another library's memory. It counts as viewed, so donation leaves it alone."""

    __slots__ = ("owner",)
    owner: Any

    def __del__(self, *_: Any) -> None:
        self.pool.context.borrowed.append(self.owner)


def lend(memory: Memory, type: ArrayType, stream: int) -> np.ndarray:
    with memory.pool.context as context:
        context.reclaim_lent_buffers()
        if stream != -1:
            context.order(context.stream, stream)
    return np.asarray(_Lent(memory, type, stream))


def borrow(context: Context, described: np.ndarray, may_copy: bool) -> Memory:
    memory = _Borrowed()
    memory.address, memory.pool, memory.viewed, memory.owner = described.ctypes.data, context.pool(0), True, described
    with context:
        if len(context.borrowed) >= _MAX_PENDING:
            context.wait()
        context.busy = True
        if memory.address % ALIGNMENT == 0:
            return memory
        if not may_copy:
            raise BufferError(f"Memory that is not aligned to {ALIGNMENT} bytes has to be copied, but copy is False.")
        aligned = context.pool(described.nbytes).take()
        context.driver.copy_on_device(aligned.address, memory.address, described.nbytes, context.stream)
        return aligned
