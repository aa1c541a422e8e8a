"""Arrays that are written as an index: `mgrid`, `ogrid`, `r_` and `c_`."""

from typing import Any

from ofx.core.tracing.array import Array
from ofx.numpy.creation import arange, asarray, linspace, meshgrid
from ofx.numpy.datatypes import result_type
from ofx.numpy.shapes import concatenate, expand_dims, stack


def _samples(item: slice) -> Array:
    """`start:stop:step` as a range, or with an imaginary step as that many points with both ends."""
    if isinstance(item.step, complex):
        return linspace(item.start or 0, item.stop, int(abs(item.step)))
    return arange(item.start or 0, item.stop, item.step)


class _Grid:
    """Indexed by slices, gives the coordinates of the grid that they span."""

    def __init__(self, sparse: bool) -> None:
        self.sparse = sparse

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Any:
        if isinstance(index, slice):
            return _samples(index)
        if not index:
            return [] if self.sparse else arange(0)
        vectors = list(map(_samples, index))
        dtype = result_type(*vectors)
        grids = meshgrid(*[asarray(x, dtype) for x in vectors], sparse=self.sparse, indexing="ij")
        return grids if self.sparse else stack(grids)


class _Joiner:
    """Indexed by arrays, numbers and slices, joins them along `axis`, once each has at least `rank` axes.

    The axes of a piece that has fewer begin at `start`, or end there if it is negative. A first item such as "0,2,-1"
    replaces these three numbers, and "r" or "c" makes a vector a row or a column.
    """

    def __init__(self, axis: int, rank: int, start: int) -> None:
        self.defaults = axis, rank, start

    def __getitem__(self, index: Any) -> Array:
        items = list(index) if isinstance(index, tuple) else [index]
        directive = items.pop(0) if items and isinstance(items[0], str) else None
        given = [] if directive in (None, "r", "c") else list(map(int, str(directive).split(",")))
        axis, rank, start = *given, *self.defaults[len(given) :]

        def piece(item: Any) -> Array:
            x = _samples(item) if isinstance(item, slice) else asarray(item)
            missing = max(rank - x.ndim, 0)
            before = start % (missing + 1)
            return x.reshape((1,) * before + x.shape + (1,) * (missing - before))

        joined = concatenate(list(map(piece, items)), axis)
        return expand_dims(joined, int(directive == "c")) if directive in ("r", "c") and joined.ndim == 1 else joined


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
r_, c_ = _Joiner(axis=0, rank=1, start=-1), _Joiner(axis=-1, rank=2, start=0)
