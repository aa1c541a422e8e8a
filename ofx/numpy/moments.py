"""Means and variances along axes."""

import functools
import math
from typing import Any

from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.sizes import least
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike
from ofx.core.tracing.composites import composed
from ofx.lax.operands import canonical_axes, cast
from ofx.lax.primitives.elementwise import select_elements
from ofx.numpy import arithmetic
from ofx.numpy.lengths import deviation_p, halved_deviations, length_p, squared_modulus
from ofx.numpy.promotion import no_out, operand, promote_inexact, widened
from ofx.numpy.reductions import Axis, axes_of, boolean_mask, keep_axes, sum


def _count(x: Array, axis: Axis, keepdims: bool, where: Any) -> Any:
    if where is None:
        return math.prod([x.shape[axis] for axis in axes_of(x, axis)])
    return sum(basics.broadcast_to(boolean_mask(where), x.shape), axis, dtypes.real_part(x.dtype), keepdims=keepdims)


def _for_moments(a: ArrayLike, dtype: Any) -> tuple[Array, DType]:
    """`a` in the dtype that its moments are computed in, and the dtype that they are returned in."""
    x = operand(a)
    result = dtypes.to_inexact(x.dtype) if dtype is None else dtypes.named(dtype)
    wide = dtypes.accumulator(dtypes.to_inexact(result))
    if x.dtype.kind == "c":
        wide = dtypes.promote((wide, False), (x.dtype, x.weak_type))[0]
    return basics.convert(x, wide), result


def mean(
    a: ArrayLike, axis: Axis = None, dtype: Any = None, out: None = None, keepdims: bool = False, *, where: Any = None
) -> Array:
    """The arithmetic mean along `axis`.

    `axis` is an axis, a tuple of them, or None for all, and `keepdims` leaves those with size one. Only elements where
    `where` is true count. The mean of integers is a float.

    >>> x = jnp.array([1, 2, -99])
    >>> jnp.mean(x, where=x > 0)
    Array(1.5, dtype=float32)
    """
    no_out("mean", out)
    if where is None and dtype is None and isinstance(a, Array):
        return composed(_mean, a, axes_of(a, axis), None, bool(keepdims), None)
    return _mean(a, axis, dtype, keepdims, where)


def _mean(a: ArrayLike, axis: Axis, dtype: Any, keepdims: bool, where: Any) -> Array:
    x, result = _for_moments(a, dtype)
    total = sum(x, axis, keepdims=keepdims, where=where)
    return basics.convert(arithmetic.divide(total, _count(x, axis, keepdims, where)), result)


def _deviations(
    a: ArrayLike,
    axis: Axis,
    dtype: Any,
    ddof: Any,
    keepdims: bool,
    where: Any,
    centre: Any,
    correction: Any,
    halved: bool = False,
) -> tuple[Array, Any, DType]:
    """The distances from the mean, their degrees of freedom, and the dtype to round the result to.

    If they are `halved`, neither they nor the mean can overflow.
    """
    if correction is not None and ddof != 0:
        raise ValueError("Give either ddof or correction, which mean the same.")
    x, result = _for_moments(a, dtype)
    if dtype is not None and x.dtype.kind == "c" and result.kind != "c":
        raise ValueError(f"The variance of {operand(a).type} cannot be computed in {result}.")
    centre_of = functools.partial(mean, axis=axis, keepdims=True, where=where)
    if not halved:
        centred = arithmetic.subtract(x, centre_of(x) if centre is None else centre)
    else:
        centred = halved_deviations(x, centre_of) if centre is None else x * 0.5 - arithmetic.multiply(centre, 0.5)
    freedom = _count(x, axis, keepdims, where) - (ddof if correction is None else correction)
    if isinstance(freedom, Array):
        freedom = arithmetic.where(freedom > 0, freedom, math.nan)
    elif freedom <= 0:
        freedom = math.nan
    centred = centred if where is None else select_elements(boolean_mask(where), centred, 0)
    return centred, freedom, dtypes.real_part(result) if dtype is None else result


def var(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: Any = None,
    mean: Any = None,
    correction: Any = None,
) -> Array:
    """The variance along `axis`: the squared distances from the mean, divided by their number less `ddof`.

    `correction` is another name for `ddof`, and `mean` spares computing that again. The rest are as in
    `ofx.numpy.mean`.

    >>> jnp.var(jnp.array([1.0, 3.0]), ddof=1)
    Array(2., dtype=float32)
    """
    no_out("var", out)
    centred, freedom, result = _deviations(a, axis, dtype, ddof, keepdims, where, mean, correction)
    return basics.convert(arithmetic.divide(sum(squared_modulus(centred), axis, keepdims=keepdims), freedom), result)


def std(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: Any = None,
    mean: Any = None,
    correction: Any = None,
) -> Array:
    """The square root of `var`.

    The arguments are as in `var`: `ddof=1` gives the estimate from a sample.

    >>> jnp.std(jnp.array([[1.0, 5.0], [2.0, 2.0]]), axis=1)
    Array([2., 0.], dtype=float32)
    """
    no_out("std", out)
    x, result = _for_moments(a, dtype)
    axes = axes_of(x, axis)
    is_plain = where is None and mean is None and correction is None and dtype is None and type(ddof) is int
    if is_plain and least(_count(x, axes, False, None)) > max(ddof, 0):
        root, result = deviation_p.bind(x, axes=axes, ddof=ddof), dtypes.real_part(result)
    else:
        centred, freedom, result = _deviations(a, axis, dtype, ddof, True, where, mean, correction, halved=True)
        root = length_p.bind(centred / lax.sqrt(cast(freedom, dtypes.real_part(centred.dtype))), axes=axes)
        root = root * (math.nan if 0 in [x.shape[each] for each in axes] else 2)
    return basics.convert(keep_axes(root, x, axes) if keepdims else root, result)


def average(
    a: ArrayLike, axis: Axis = None, weights: Any = None, returned: bool = False, keepdims: bool = False
) -> Any:
    """The mean under `weights`, which have the shape of `a` or of its `axis`. `returned` adds their sum."""
    x, scale = promote_inexact(a, 1 if weights is None else weights)
    if weights is not None and scale.shape != x.shape:
        axes = () if axis is None else canonical_axes(axis, x.ndim)
        if axis is None or scale.shape != tuple(x.shape[axis] for axis in axes):
            raise ShapeError(f"Weights {scale.type} fit neither {x.type} nor its axis {axis}.")
        scale = lax.broadcast_in_dim(scale, x.shape, axes)
    total = sum(basics.broadcast_to(widened(scale), x.shape), axis, keepdims=keepdims)
    if weights is None:
        result = mean(x, axis, keepdims=keepdims)
    else:
        # Shares of one cannot take a product out of range.
        shares = widened(scale) / (total if keepdims else lax.expand_dims(total, axes_of(x, axis)))
        result = basics.convert(sum(widened(x) * shares, axis, keepdims=keepdims), x.dtype)
    return (result, basics.convert(total, x.dtype)) if returned else result
