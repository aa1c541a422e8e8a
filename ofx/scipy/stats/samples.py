"""Statistics of samples."""

import math
from typing import NamedTuple

import ofx.numpy as jnp
from ofx import lax
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.promotion import inexact, operand


class ModeResult(NamedTuple):
    mode: Array
    count: Array  # type: ignore[assignment]


def _omits_nan(name: str, nan_policy: str, allowed: tuple[str, ...] = ("propagate",)) -> bool:
    if nan_policy not in allowed:
        error = NotImplementedError if nan_policy in ("omit", "raise") else ValueError
        raise error(f"The nan_policy of {name} is {' or '.join(map(repr, allowed))}, not {nan_policy!r}.")
    return nan_policy == "omit"


def _runs(ordered: Array) -> tuple[Array, Array, Array]:
    """For each element of sorted rows, where its run of equal ones starts, where it ends, and whether it is first."""
    axis, size = ordered.ndim - 1, ordered.shape[-1]
    place = lax.broadcasted_iota(int, ordered.shape, axis)
    before = jnp.roll(ordered, 1, -1)
    # NaNs come last, and make one run.
    is_first = (place == 0) | ((ordered != before) & ~jnp.isnan(before))
    start = lax.cummax(jnp.where(is_first, place, 0), axis)
    return start, lax.cummin(jnp.where(jnp.roll(is_first, -1, -1), place + 1, size), axis, reverse=True), is_first


def mode(a: ArrayLike, axis: int | None = 0, nan_policy: str = "propagate", keepdims: bool = False) -> ModeResult:
    """The commonest value along `axis`, or the least of several, and how often it occurs."""
    _omits_nan("mode", nan_policy)
    x = jnp.atleast_1d(a)
    ordered = jnp.sort(x.ravel() if axis is None else jnp.moveaxis(x, axis, -1))
    if ordered.shape[-1]:
        start, end, _ = _runs(ordered)
        found = jnp.take_along_axis(ordered, (end - start).argmax(-1, keepdims=True), -1)[..., 0], (end - start).max(-1)
    else:
        found = jnp.full(ordered.shape[:-1], math.nan), jnp.zeros(ordered.shape[:-1], int)
    kept = (range(x.ndim) if axis is None else axis) if keepdims else ()
    return ModeResult(*[jnp.expand_dims(part, kept) for part in found])


def rankdata(a: ArrayLike, method: str = "average", *, axis: int | None = None, nan_policy: str = "propagate") -> Array:
    """Each element's place in sorted order, from one. For ties, `method` is average, min, max, dense or ordinal."""
    _omits_nan("rankdata", nan_policy)
    x = operand(a).ravel() if axis is None else jnp.moveaxis(a, axis, -1)
    order = jnp.argsort(x)
    start, end, is_first = _runs(jnp.take_along_axis(x, order, -1))
    ranks = {
        "average": lambda: (start + end + 1) / 2,
        "min": lambda: start + 1,
        "max": lambda: end,
        "dense": lambda: is_first.cumsum(-1),
        "ordinal": lambda: jnp.ones_like(start).cumsum(-1),
    }
    if method not in ranks:
        raise ValueError(f"The method of rankdata is one of {', '.join(ranks)}, not {method!r}.")
    ranked = jnp.take_along_axis(ranks[method](), jnp.argsort(order), -1).astype(float)
    return jnp.moveaxis(jnp.where(jnp.isnan(x).any(-1, keepdims=True), math.nan, ranked), -1, axis or 0)


def sem(
    a: ArrayLike, axis: int | None = 0, ddof: int = 1, nan_policy: str = "propagate", *, keepdims: bool = False
) -> Array:
    """The standard error of the mean."""
    x = inexact(a)
    counted = ~jnp.isnan(x) if _omits_nan("sem", nan_policy, ("propagate", "omit")) else jnp.ones(x.shape, bool)
    deviation = jnp.std(x, axis, ddof=ddof, keepdims=keepdims, where=counted)
    return deviation / jnp.sqrt(counted.sum(axis, keepdims=keepdims)).astype(deviation.dtype)
