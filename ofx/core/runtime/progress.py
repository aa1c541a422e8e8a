"""Telling the user that a long compile is still going."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

QUIET_SECONDS = 3.0

# The stage that each compiling thread has reached.
_stages: dict[int, str] = {}


def reached(stage: str) -> None:
    """Names what this thread is doing, if it is within `showing_progress`."""
    if (thread := threading.get_ident()) in _stages:
        _stages[thread] = stage


@contextmanager
def showing_progress(name: str) -> Iterator[None]:
    """Past `QUIET_SECONDS`, keeps a line on stderr up to date. A log gets a line for each stage instead."""
    thread, start, done = threading.get_ident(), time.monotonic(), threading.Event()
    if thread in _stages:
        yield
        return

    def report() -> None:
        is_live, shown = sys.stderr.isatty() or "ipykernel" in sys.modules, ""
        while not done.wait(min(QUIET_SECONDS, 1) if shown else QUIET_SECONDS):
            stage = _stages.get(thread, shown)
            line = f"ofx is compiling {name}: {stage}, {time.monotonic() - start:.0f} s so far"
            if is_live or stage != shown:
                print(f"\r{line:100}" if is_live else line, end="" if is_live else "\n", file=sys.stderr, flush=True)
            shown = stage
        if is_live and shown:
            print(f"\r{'':100}\r", end="", file=sys.stderr, flush=True)

    reporter = threading.Thread(target=report, name="ofx-progress", daemon=True)
    _stages[thread] = "simplifying"
    try:
        reporter.start()
        yield
    finally:
        done.set()
        del _stages[thread]
        if time.monotonic() - start > QUIET_SECONDS:
            reporter.join()
