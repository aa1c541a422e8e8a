"""Finding the line of the user's code that an operation came from."""

import contextlib
import os
import sys
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

_PACKAGE = str(Path(__file__).parents[2]) + os.sep

# Set while an equation is replayed, so that whatever it turns into keeps the original line.
replayed_line: ContextVar[str | None] = ContextVar("replayed_line", default=None)


def is_own(file: str) -> bool:
    """Whether `file` is part of ofx."""
    return file.startswith(_PACKAGE)


def user_line() -> str:
    """The innermost caller outside ofx, as "file:line"."""
    if (line := replayed_line.get()) is not None:
        return line
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_PACKAGE) and file != contextlib.__file__:
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def entry_frame() -> FrameType:
    """The frame of the ofx function that the user's code called to get here."""
    frame = sys._getframe()
    while frame.f_back is not None and is_own(frame.f_back.f_code.co_filename):
        frame = frame.f_back
    return frame


def is_called_by_user() -> bool:
    """Whether one function of `ofx.numpy` is all that stands between the user's code and promotion.

    Frames of a module that sets `PASSES_CALLS_ON` are plumbing, and do not count.
    """
    frame: FrameType | None = sys._getframe(1)
    functions = 0
    while frame is not None and is_own(frame.f_code.co_filename):
        functions += not frame.f_globals.get("PASSES_CALLS_ON", False)
        frame = frame.f_back
    return functions <= 1


class at_line:
    """Attributes the operations in a `with` block to `line`."""

    __slots__ = ("line", "token")

    def __init__(self, line: str | None) -> None:
        self.line = line

    def __enter__(self) -> None:
        self.token = replayed_line.set(self.line)

    def __exit__(self, *exception: object) -> None:
        replayed_line.reset(self.token)
