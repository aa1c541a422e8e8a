"""The lengths of the dimensions that have been stated to be split, in the function that is being traced for a mesh.

They are a hint for functions that have a form for a split dimension, and never change a result.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ofx.core.ir.types import Shape
from ofx.core.sharding.layout import Layout

_lengths: ContextVar[set[int] | None] = ContextVar("split lengths", default=None)


@contextmanager
def noting_splits() -> Iterator[None]:
    token = _lengths.set(set(_lengths.get() or ()))
    try:
        yield
    finally:
        _lengths.reset(token)


def note_splits(shape: Shape, layout: Layout) -> None:
    if (lengths := _lengths.get()) is not None:
        lengths.update(size for size, names in zip(shape, layout.splits) if names)


def may_be_split(length: int) -> bool:
    """A dimension stays split when a little is added or cut off, as a sequence does when it is shifted by a token."""
    return any(16 * abs(length - other) <= length for other in _lengths.get() or ())
