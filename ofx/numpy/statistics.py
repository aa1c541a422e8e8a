"""Histograms and covariances."""

from typing import Any

from ofx import lax
from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.operands import known
from ofx.lax.primitives.bits import power_of_two_near
from ofx.numpy import arithmetic
from ofx.numpy.arithmetic import clip, where
from ofx.numpy.creation import asarray, linspace, zeros
from ofx.numpy.indexing import diagonal
from ofx.numpy.ordering import searchsorted
from ofx.numpy.promotion import inexact, operand, promote_inexact, promote_numeric, widened
from ofx.numpy.shapes import atleast_2d, broadcast_to, concatenate, ravel, shape, squeeze


def bincount(x: ArrayLike, weights: Any = None, minlength: int = 0, *, length: int | None = None) -> Array:
    """How often each integer occurs, or its total weight. Under `jit`, `length` gives the size of the result."""
    labels = operand(x)
    if labels.ndim != 1 or labels.dtype.kind not in "biu":
        raise DTypeError(f"bincount takes a vector of integers, not {labels.type}.")
    if length is None:
        length = max(minlength, int(known(labels, "bincount without `length`").max(initial=0)) + bool(labels.size))
    (amounts,) = promote_numeric(asarray(1 if weights is None else weights))
    if weights is not None and amounts.shape != labels.shape:
        raise ShapeError(f"bincount needs a weight for each of {labels.type}, not {amounts.type}.")
    return zeros(length, amounts.dtype).at[arithmetic.maximum(labels, 0)].add(amounts)


def histogram_bin_edges(a: ArrayLike, bins: Any = 10, range: Any = None, weights: Any = None) -> Array:
    """The edges of `bins` equal bins over `range`, or over the data. A vector of `bins` is the edges themselves."""
    if isinstance(bins, str):
        raise NotImplementedError(f"Histograms take a number of bins or their edges, not the rule {bins!r}.")
    x = inexact(a)
    if shape(bins):
        return asarray(bins, x.dtype)
    low, high = asarray((x.min(), x.max()) if range is None else range, x.dtype)
    margin = where(low == high, 0.5, 0)
    return linspace(low - margin, high + margin, int(bins) + 1, dtype=x.dtype)


def histogramdd(
    sample: ArrayLike, bins: Any = 10, range: Any = None, weights: Any = None, density: bool | None = None
) -> tuple[Array, list[Array]]:
    """The number or weight of the rows of `sample` in each cell of a grid, and the grid's edges along each axis."""
    points, *amounts = promote_inexact(sample, *([] if weights is None else [weights]))
    columns = lax.unstack(points, 1)
    rules = bins if isinstance(bins, list | tuple) or shape(bins) else [bins] * len(columns)
    ranges = [None] * len(columns) if range is None else range
    edges = [histogram_bin_edges(*each) for each in zip(columns, rules, ranges, strict=True)]
    # The last bin includes its upper edge.
    cells = tuple(searchsorted(e, x, "right") - 1 - (x == e[-1]) for e, x in zip(edges, columns))
    totals = zeros([e.size - 1 for e in edges], points.dtype if amounts or density else int)
    totals = totals.at[cells].add(amounts[0] if amounts else 1, wrap_negative_indices=False)
    if density:
        totals = totals / totals.sum()
        for axis, e in enumerate(edges):
            totals = totals / lax.broadcast_in_dim(e[1:] - e[:-1], totals.shape, (axis,))
    return totals, edges


def histogram(
    a: ArrayLike, bins: Any = 10, range: Any = None, weights: Any = None, density: bool | None = None
) -> tuple[Array, Array]:
    """The number or weight of the elements in each bin, and the edges of the bins."""
    amounts = None if weights is None else ravel(weights)
    totals, (edges,) = histogramdd(ravel(a)[:, None], [bins], [range], amounts, density)
    return asarray(totals, edges.dtype), edges


def histogram2d(
    x: ArrayLike, y: ArrayLike, bins: Any = 10, range: Any = None, weights: Any = None, density: bool | None = None
) -> tuple[Array, Array, Array]:
    """`histogramdd` for points in a plane."""
    rules = bins if hasattr(bins, "__len__") and len(bins) == 2 else [bins, bins]
    totals, (across, down) = histogramdd(lax.stack(promote_inexact(x, y), 1), rules, range, weights, density)
    return totals, across, down


def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    dtype: Any = None,
) -> Array:
    """The covariance matrix of variables that are the rows, or without `rowvar` the columns, of `m` and `y`."""
    if dtype is not None and not dtypes.is_inexact(dtypes.named(dtype)):
        raise ValueError(f"The dtype of a covariance is a float or complex one, not {dtypes.named(dtype)}.")
    groups = [inexact(asarray(group, dtype)) for group in ([m] if y is None else [m, y])]
    if any(group.ndim > 2 for group in groups):
        raise ShapeError(f"cov takes vectors and matrices, but got {[group.type for group in groups]}.")
    given = concatenate([atleast_2d(group if rowvar else group.T) for group in groups])
    x = widened(given)
    frequency, reliability = (asarray(1 if each is None else each, x.dtype) for each in (fweights, aweights))
    weights = broadcast_to(frequency * reliability, x.shape[1])
    centred = x - (x * weights).sum(1, keepdims=True) / weights.sum()
    freedom = weights.sum() - (int(not bias) if ddof is None else ddof) * (weights * reliability).sum() / weights.sum()
    return asarray(squeeze(centred @ arithmetic.conjugate(centred * weights).T / freedom), given.dtype)


def corrcoef(x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, dtype: Any = None) -> Array:
    """`cov`, scaled so that every variance is one."""

    def in_range(given: ArrayLike) -> Array:
        """Each variable at a scale whose square fits."""
        group = inexact(asarray(given))
        peak = abs(group).max(int(bool(rowvar)) if group.ndim == 2 else None, keepdims=True, initial=0)
        return group / power_of_two_near(peak).astype(group.dtype)

    covariance = cov(in_range(x), None if y is None else in_range(y), rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = lax.sqrt(diagonal(covariance).real)
    result = covariance / spread[:, None] / spread
    return result if result.dtype in dtypes.COMPLEX else clip(result, -1, 1)
