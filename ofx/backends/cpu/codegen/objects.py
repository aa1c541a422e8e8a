"""Object code for many functions, generated on several threads while more of them are written."""

import threading
from collections.abc import Callable
from functools import partial

from ofx.backends.cpu.codegen import helpers, llvm
from ofx.backends.cpu.codegen.builder import Function, module
from ofx.backends.cpu.runtime.pool import thread_count
from ofx.core.runtime.threads import Task

# Fewer lines of IR than this are compiled sooner than a thread could be given them.
_LINES_PER_THREAD = 100
# This many take so long that Ctrl-C must not wait for them.
_MANY_LINES = 1000
# A batch that starts early has at least this many lines, and at least this share of those before it.
_BATCH_LINES, _BATCH_SHARE = 400, 1 / 8


class Objects:
    """Takes functions as they are written, and compiles them in batches, with their helpers."""

    def __init__(self) -> None:
        self._waiting: dict[str, Function] = {}
        self._waiting_lines = self._started_lines = 0
        self._helpers: set[str] = set()
        self._tasks: list[Task] = []
        self._cores = threading.Semaphore(thread_count())

    def add(self, name: str, code: Function) -> None:
        if thread_count() > 1 and self._waiting_lines >= max(_BATCH_LINES, self._started_lines * _BATCH_SHARE):
            self._start(self._batches(1))
        self._waiting[name] = code
        self._waiting_lines += len(code.entry.lines)

    def finish(self) -> tuple[bytes, ...]:
        lines = self._waiting_lines
        jobs = self._batches(min(thread_count(), len(self._waiting), 1 + lines // _LINES_PER_THREAD))
        own = 1 if thread_count() > 1 else len(jobs)
        here, elsewhere = (jobs[:own], jobs[own:]) if lines < _MANY_LINES else ([], jobs)
        self._start(elsewhere)
        return (*[job() for job in here], *[task.result() for task in self._tasks])

    def _batches(self, count: int) -> list[Callable[[], bytes]]:
        """Deals the waiting functions into modules of about equal size. Their new helpers follow."""
        groups: list[dict[str, Function]] = [{} for _ in range(count)]
        sizes = [0] * count
        for name, code in sorted(self._waiting.items(), key=lambda item: -len(item[1].entry.lines)):
            smallest = sizes.index(min(sizes))
            groups[smallest][name] = code
            sizes[smallest] += len(code.entry.lines)
        wanted = {name: write for code in self._waiting.values() for name, write in code.helpers.items()}
        jobs: list[Callable[[], bytes]] = [partial(llvm.compile_module, module(group)) for group in groups]
        jobs += [partial(helpers.object_code, *item) for item in wanted.items() if item[0] not in self._helpers]
        self._helpers.update(wanted)
        self._waiting, self._waiting_lines, self._started_lines = {}, 0, self._started_lines + self._waiting_lines
        return jobs

    def _start(self, jobs: list[Callable[[], bytes]]) -> None:
        self._tasks += [Task(partial(self._on_a_core, job)) for job in jobs]

    def _on_a_core(self, job: Callable[[], bytes]) -> bytes:
        with self._cores:
            return job()
