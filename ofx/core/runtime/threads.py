"""Keeping Ctrl-C heard, in long native calls and in finalizers, and locks that a forked child can use."""

import _thread
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from ofx.core.debug.source import is_own

T = TypeVar("T")
# A signal that reaches another thread does not wake this one.
_LOOK_SECONDS = 0.1
_QUICK_SWITCH_SECONDS = 2e-4


class Task(threading.Thread):
    """Runs a function at once. Unlike a pool's task, it also serves a thread that outlives the main one."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(name="ofx-compile", daemon=False)
        self._function, self._done = function, threading.Event()
        self._error: BaseException | None = None
        try:
            self.start()
        except RuntimeError:  # Python is shutting down, or the system has no thread to spare.
            self.run()

    def run(self) -> None:
        try:
            self._value = self._function()
        except BaseException as error:
            self._error = error
        self._done.set()

    def result(self) -> Any:
        while not self._done.wait(_LOOK_SECONDS):
            pass
        if self._error:
            raise self._error
        return self._value


@contextmanager
def in_background(tasks: Sequence[Callable[[], T]]) -> Iterator[list[T]]:
    """Runs each task on a thread of its own during a `with` block, after which the list holds their results.

    Python handles no signal within a native call, but it does while waiting for one. After an error or Ctrl-C,
    the tasks finish unheeded.
    """
    started, results = list(map(Task, tasks)), list[T]()
    yield results
    results += [task.result() for task in started]


@contextmanager
def quick_switches() -> Iterator[None]:
    """For while tasks compile beside Python code. After each native call, they would wait 5 ms for the GIL."""
    before = sys.getswitchinterval()
    is_slow = before > 2 * _QUICK_SWITCH_SECONDS
    if is_slow:
        sys.setswitchinterval(_QUICK_SWITCH_SECONDS)
    try:
        yield
    finally:
        if is_slow:
            sys.setswitchinterval(before)


@cache
def repeat_lost_interrupts() -> None:
    """Python drops a KeyboardInterrupt that lands in a finalizer, and arrays' memory has those. This sends it again."""
    previous = sys.unraisablehook

    def hook(lost: Any) -> None:
        frame = lost.exc_traceback and lost.exc_traceback.tb_frame
        if lost.exc_type is KeyboardInterrupt and frame and is_own(frame.f_code.co_filename):
            # Sent from here, it would land in this hook.
            threading.Timer(0.01, _thread.interrupt_main).start()
        else:
            previous(lost)

    sys.unraisablehook = hook


def free_after_fork(lock: Any) -> Any:
    """`lock`, which lasts as long as the process. A child gets it unlocked, whichever thread had it."""
    os.register_at_fork(after_in_child=lock._at_fork_reinit)
    return lock
