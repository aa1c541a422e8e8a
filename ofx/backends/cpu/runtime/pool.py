"""Loads pool.ll, and owns the threads of its pool."""

import ctypes
import enum
import os
import threading
import time
from functools import cache
from importlib import resources
from string import Template
from typing import NoReturn

import numpy as np

from ofx.backends.cpu.codegen import llvm
from ofx.backends.host import count_from_environment, usable_cores
from ofx.compiler.cache import cached
from ofx.core.runtime.backend import MOST_SPANS
from ofx.core.runtime.memory import note_started
from ofx.core.runtime.threads import free_after_fork, repeat_lost_interrupts

COPY_UNIT_BYTES = 2**14
# Kernels keep scratch memory on the stack, and some systems give a thread little of it.
_STACK_BYTES = 2**24
_LINE_BYTES = 128
_MUTEX_LINE, _CONDITION_LINE, _FIRST_QUEUE_LINE = 3, 4, 5
_FUNCTIONS = ("ofx_run", "ofx_work", "ofx_tick", "ofx_poll", "ofx_copy", "ofx_python", "ofx_stamp")


class Kind(enum.IntEnum):
    """The first word of a step."""

    END = 0
    LAUNCH = 1
    REPEAT = 2
    WHILE = 3
    BRANCH = 4


class Status(enum.IntEnum):
    """Why a run did not finish."""

    NOT_DENSE = 1
    CANCELLED = 2


class _ArrayFields(ctypes.Structure):
    """What follows the object header in a NumPy array. NumPy's ABI fixes it."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("ndim", ctypes.c_int),
        ("shape_strides_base_dtype", ctypes.c_void_p * 4),
        ("flags", ctypes.c_int),
    )


_CONSTANTS = {
    **{member.name: member.value for member in (*Kind, *Status)},
    "copy_unit": COPY_UNIT_BYTES,
    # A worker offers its core to others every microsecond or so, and sleeps after about a millisecond.
    "worker_looks": 2000,
    "worker_rounds": 1000,
    "caller_looks": 100_000,
    "tick_microseconds": 100_000,
    "clock": time.CLOCK_MONOTONIC,
    "most_spans": MOST_SPANS,
    "first_site_row": 1 + MOST_SPANS,
    "object_type": object.__basicsize__ - 8,
    "tuple_length": object.__basicsize__,
    "tuple_items": tuple.__basicsize__,
    "array_data": object.__basicsize__ + _ArrayFields.data.offset,
    "array_flags": object.__basicsize__ + _ArrayFields.flags.offset,
    "dense_flags": 0x101,  # C-contiguous and aligned
}


@cache
def thread_count() -> int:
    return count_from_environment("OFX_CPU_THREADS", usable_cores())


def source() -> str:
    return Template(resources.files(__package__).joinpath("pool.ll").read_text()).substitute(_CONSTANTS)


class _Cancel(threading.local):
    """The first byte of `flag` ends the run of the thread that it belongs to. The other words hold the exception."""

    def __init__(self) -> None:
        self.flag = np.zeros(4, np.uintp)

    def raise_cause(self) -> NoReturn:
        """Raises what a routine or a signal handler did."""
        try:
            ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, self.flag[1:].tolist()))
        except MemoryError as error:
            note_started(error)
            raise
        raise AssertionError("A run was cancelled without an exception.")


cancel = _Cancel()


class Runtime:
    """The native entry point and the pool. Workers start with the first program that can use them."""

    def __init__(self) -> None:
        code = cached(f"{llvm.host().name}\n{source()}", lambda: llvm.compile_module(source()))
        # Workers outlive the interpreter, so neither their code nor their memory is ever freed.
        self.addresses = llvm.Library([code], _FUNCTIONS, permanent=True).addresses
        llvm.define("ofx_poll", self.addresses["ofx_poll"])
        # ctypes releases the GIL for the length of the call.
        self.run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object)(self.addresses["ofx_run"])
        self._pool_bytes = (_FIRST_QUEUE_LINE + thread_count()) * _LINE_BYTES
        allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("aligned_alloc", llvm.libc()))
        self.pool: int = allocate(_LINE_BYTES, self._pool_bytes)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        repeat_lost_interrupts()

    def _reset(self) -> None:
        ctypes.memset(self.pool, 0, self._pool_bytes)
        llvm.libc().pthread_mutex_init(ctypes.c_void_p(self.pool + _MUTEX_LINE * _LINE_BYTES), None)
        llvm.libc().pthread_cond_init(ctypes.c_void_p(self.pool + _CONDITION_LINE * _LINE_BYTES), None)
        self.idle_threads = list(range(1, thread_count()))
        self._start_thread("ofx_tick", threading.main_thread().ident)

    def start_workers(self) -> None:
        numbers, self.idle_threads = self.idle_threads, []
        for number in numbers:
            # A worker finds its pool, the thread count and its own number in its queue's spare words.
            queue = self.pool + (_FIRST_QUEUE_LINE + number) * _LINE_BYTES
            (ctypes.c_int64 * 3).from_address(queue + 8)[:] = [self.pool, thread_count(), number]
            # If the system refuses a thread, the others take over its queue.
            self._start_thread("ofx_work", queue + 8)

    def _start_thread(self, function: str, argument: int | None) -> None:
        libc, attributes, thread = llvm.libc(), ctypes.create_string_buffer(_LINE_BYTES), ctypes.c_void_p()
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
        start = ctypes.c_void_p(self.addresses[function]), ctypes.c_void_p(argument)
        libc.pthread_create(ctypes.byref(thread), attributes, *start)
        libc.pthread_attr_destroy(attributes)


_loading = free_after_fork(threading.Lock())
_load = cache(Runtime)


def runtime() -> Runtime:
    with _loading:
        return _load()
