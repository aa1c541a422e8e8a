"""Routines that the runtime leaves to Python, which evaluates the primitive in place."""

import ctypes
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from ofx.backends.cpu.runtime.pool import thread_count
from ofx.compiler.algorithms.host import sort_rows_p
from ofx.compiler.planning.plan import Routine
from ofx.compiler.planning.routines import as_written
from ofx.core.ir.types import ArrayType
from ofx.core.runtime.threads import in_background
from ofx.lax.primitives.routine import ROUTINES

# The elements that are sorted in one call of NumPy.
_BATCH = 2**15


def on_frame(step: Routine) -> Callable[[int], None]:
    """A function that carries out `step`, given the address of a frame: each operand and then each result."""
    step = as_written(step)
    primitive, params, count = ROUTINES[step.name], step.params, len(step.operands)
    viewers = [_viewer(dense.type) for dense in (*step.operands, *step.results)]
    frame = struct.Struct(f"{len(viewers)}P")

    def evaluate(arrays: list[np.ndarray]) -> None:
        with np.errstate(all="ignore"):
            computed = primitive.evaluate(*arrays[:count], **params)
        for result, value in zip(arrays[count:], computed if primitive.multiple_results else [computed]):
            result[...] = value

    def call(address: int) -> None:
        arrays = [view(at) for view, at in zip(viewers, frame.unpack(ctypes.string_at(address, frame.size)))]
        if primitive is sort_rows_p and arrays[0].size > _BATCH:
            _by_batches(evaluate, arrays)
        else:
            evaluate(arrays)

    return call


def _by_batches(evaluate: Callable[[list[np.ndarray]], None], matrices: list[np.ndarray]) -> None:
    """A few rows at a time, which stay in the cache, and on several threads."""
    rows, length = matrices[0].shape
    starts = range(0, rows, max(_BATCH // length, 1))
    count = min(thread_count(), len(starts), max(rows * length // (2 * _BATCH), 1))
    pending, locks = iter(starts), [threading.Lock() for _ in range(count)]

    def run(lock: threading.Lock) -> None:
        with lock:
            for start in pending:
                evaluate([x[start : start + starts.step] for x in matrices])

    try:
        with in_background([partial(run, lock) for lock in locks[1:]]):
            run(locks[0])
    finally:
        # The arrays are only lent, so no thread may be at work when an error or Ctrl-C leaves.
        deque(pending, 0)
        while any(lock.locked() for lock in locks[1:]):
            with suppress(KeyboardInterrupt):
                time.sleep(0.001)


def _viewer(type: ArrayType) -> Callable[[int], np.ndarray]:
    shape, dtype, at = type.shape, type.dtype, (ctypes.c_char * type.nbytes).from_address
    return lambda address: np.ndarray(shape, dtype, at(address))  # type: ignore[arg-type]
