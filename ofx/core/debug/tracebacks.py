"""Showing ofx's errors without ofx's own frames, at a terminal and in IPython. OFX_FULL_TRACEBACKS=1 keeps them."""

import contextlib
import functools
import os
import sys
from types import TracebackType
from typing import Any

from ofx.core.debug.source import is_own


def folded(traceback: TracebackType | None) -> TracebackType | None:
    if os.environ.get("OFX_FULL_TRACEBACKS"):
        return traceback
    kept = []
    while traceback is not None:
        file = traceback.tb_frame.f_code.co_filename
        kept += [] if is_own(file) or file == contextlib.__file__ else [traceback]
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


class Folded(Exception):
    """An error that says all there is to know, so that the frames inside ofx would only bury it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if sys.excepthook is sys.__excepthook__:
            sys.excepthook = _show

    def _render_traceback_(self) -> list[str]:
        return _render(self)


def fold_interrupt(interrupt: KeyboardInterrupt) -> None:
    """IPython takes a second to draw the frames inside ofx, which would delay a notebook's stop button."""
    vars(interrupt)["_render_traceback_"] = functools.partial(_render, interrupt)


def _render(error: BaseException) -> list[str]:
    formatter = sys.modules["IPython"].get_ipython().InteractiveTB
    return formatter.structured_traceback(type(error), error, folded(error.__traceback__), tb_offset=1)


def _show(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if isinstance(error, Folded):
        error.__traceback__ = traceback = folded(traceback)
    sys.__excepthook__(kind, error, traceback)
