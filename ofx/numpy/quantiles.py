"""Quantiles, percentiles and medians."""

import math
from collections.abc import Callable
from typing import Any

from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.operands import canonical_axes
from ofx.lax.primitives.operation import named
from ofx.lax.primitives.order_statistics import order_statistics
from ofx.lax.primitives.reductions import merge_last
from ofx.numpy import arithmetic, reductions
from ofx.numpy.arithmetic import isnan, where
from ofx.numpy.creation import asarray
from ofx.numpy.indexing import take_along_axis
from ofx.numpy.promotion import inexact, no_out, restored, widened
from ofx.numpy.reductions import Axis, axes_of
from ofx.numpy.shapes import moveaxis, ravel


def _quantiles(a: ArrayLike, q: Any, scale: int, axis: Axis, method: str, keepdims: bool, skip_nan: bool) -> Array:
    if method not in ("linear", "lower", "higher", "midpoint", "nearest"):
        raise ValueError(f"method is linear, lower, higher, midpoint, nearest or inverted_cdf, not {method!r}.")
    x = inexact(a)
    axes = axes_of(x, axis)
    rows = merge_last(x, axes)
    fractions = asarray(q, dtypes.accumulator(x.dtype))
    counts = reductions.sum(~isnan(rows), -1, keepdims=True)
    last = arithmetic.maximum(counts - 1, 0)
    places = arithmetic.clip(ravel(fractions) * last / scale, 0, last)
    # A float may round the last place up.
    sides = arithmetic.minimum(
        asarray(lax.concatenate([lax.floor(places), lax.ceil(places)], places.ndim - 1), int), last
    )
    found = asarray(order_statistics(rows, sides) if rows.size else take_along_axis(rows, sides), places.dtype)
    low, high = found[..., : fractions.size], found[..., fractions.size :]
    weight = places - lax.floor(places)
    if method in ("linear", "midpoint"):
        weight = weight if method == "linear" else weight * 0 + 0.5
        result = where(places == lax.floor(places), low, low * (1 - weight) + high * weight)
    else:
        result = where({"lower": True, "higher": False, "nearest": weight <= 0.5}[method], low, high)
    result = result if skip_nan else where(counts < rows.shape[-1], math.nan, result)
    return _fractions_first(result, fractions, x, axes, keepdims)


def _fractions_first(result: Array, fractions: Array, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
    return restored(lax.reshape(moveaxis(result, -1, 0), (*fractions.shape, *kept)), x)


def _inverted_cdf(a: ArrayLike, q: Any, scale: int, axis: Axis, weights: Any, keepdims: bool, skip_nan: bool) -> Array:
    """The least element that, with all below it, has the fraction `q` of the weight."""
    x = inexact(a)
    # The axes stay in the order given, which is that of the weights.
    axes = canonical_axes(range(x.ndim) if axis is None else axis, x.ndim)
    amounts = widened(inexact(1 if weights is None else weights))
    if amounts.shape != x.shape:
        if weights is not None and amounts.shape != tuple(x.shape[axis] for axis in axes):
            raise ValueError(f"The weights need the shape of {x.type}, or of its axes {axes}, but are {amounts.type}.")
        amounts = lax.broadcast_in_dim(amounts, x.shape, axes[: amounts.ndim])
    rows, amounts = lax.sort_key_val(merge_last(x, axes), merge_last(where(isnan(x), 0, amounts), axes))
    totals, fractions = reductions.cumsum(amounts, -1)[..., None, :], asarray(q, amounts.dtype)
    is_short = (totals / totals[..., -1:] < ravel(fractions)[:, None] / scale) | (totals == 0)
    result = take_along_axis(rows, arithmetic.minimum(is_short.sum(-1), rows.shape[-1] - 1), -1)
    result = result if skip_nan else where(isnan(rows[..., -1:]), math.nan, result)
    return _fractions_first(result, fractions, x, axes, keepdims)


def _quantile(name: str, scale: int, doc: str) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        q: ArrayLike,
        axis: Axis = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: ArrayLike | None = None,
    ) -> Array:
        no_out(name, out)
        if method == "inverted_cdf":
            return _inverted_cdf(a, q, scale, axis, weights, keepdims, name.startswith("nan"))
        if weights is not None:
            raise NotImplementedError(f'{name} takes weights with method="inverted_cdf" alone, not with {method!r}.')
        return _quantiles(a, q, scale, axis, method, keepdims, name.startswith("nan"))

    return named(function, name, doc)


quantile = _quantile("quantile", 1, "The values below which the fractions `q` of the elements along `axis` lie.")
percentile = _quantile("percentile", 100, "As `quantile`, with `q` in per cent.")
nanquantile = _quantile("nanquantile", 1, "As `quantile`, leaving out NaN.")
nanpercentile = _quantile("nanpercentile", 100, "As `percentile`, leaving out NaN.")


def median(
    a: ArrayLike, axis: Axis = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """The middle value along `axis`.

    Of an even number, it is the mean of the middle two. `axis` and `keepdims` are as in `sum`.

    >>> jnp.median(jnp.array([9, 1, 2, 3]))
    Array(2.5, dtype=float32)
    """
    return quantile(a, 0.5, axis, out, keepdims=keepdims)


def nanmedian(
    a: ArrayLike, axis: Axis = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """As `median`, leaving out NaN."""
    return nanquantile(a, 0.5, axis, out, keepdims=keepdims)
