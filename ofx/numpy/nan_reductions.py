"""The reductions that leave out NaN."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.primitives.operation import named
from ofx.numpy import moments, reductions
from ofx.numpy.arithmetic import isnan, where
from ofx.numpy.promotion import operand
from ofx.numpy.reductions import Axis


def _skipping(reduction: Callable[..., Array]) -> Callable[..., Array]:
    signature = inspect.signature(reduction)

    def function(*args: Any, **kwargs: Any) -> Array:
        given = signature.bind(*args, **kwargs).arguments
        is_number, mask = ~isnan(given["a"]), given.pop("where", None)
        return reduction(**given, where=is_number if mask is None else reductions.boolean_mask(mask) & is_number)

    function.__signature__ = signature  # type: ignore[attr-defined]
    return named(function, f"nan{reduction.__name__}", f"As `{reduction.__name__}`, leaving out NaN.")


nansum, nanprod = _skipping(reductions.sum), _skipping(reductions.prod)
nanmean, nanvar, nanstd = _skipping(moments.mean), _skipping(moments.var), _skipping(moments.std)


def _extreme_number(reduction: Callable[..., Array], worst: float) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        axis: Axis = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
    ) -> Array:
        x = operand(a)
        if not dtypes.is_inexact(x.dtype):
            return reduction(x, axis, out, keepdims, initial, where)
        result = reduction(lax.select(isnan(x), worst, x), axis, out, keepdims, initial, where)
        if initial is not None:
            return result
        return lax.select(reductions.all(isnan(x), axis, keepdims=keepdims), math.nan, result)

    return named(function, f"nan{reduction.__name__}", f"As `{reduction.__name__}`, leaving out NaN.")


def _extreme_position(find: Callable[..., Array], worst: float) -> Callable[..., Array]:
    def function(a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool = False) -> Array:
        x = operand(a)
        position = find(where(isnan(x), worst, x) if dtypes.is_inexact(x.dtype) else x, axis, out, keepdims)
        return where(reductions.all(isnan(x), axis, keepdims=keepdims), -1, position)

    return named(function, f"nan{find.__name__}", f"As `{find.__name__}`, leaving out NaN; -1 if there is only NaN.")


nanmax, nanmin = _extreme_number(reductions.max, -math.inf), _extreme_number(reductions.min, math.inf)
nanargmax, nanargmin = _extreme_position(reductions.argmax, -math.inf), _extreme_position(reductions.argmin, math.inf)


def nancumsum(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """As `cumsum`, taking NaN as zero."""
    return reductions.cumsum(where(isnan(a), 0, a), axis, dtype, out)


def nancumprod(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """As `cumprod`, taking NaN as one."""
    return reductions.cumprod(where(isnan(a), 1, a), axis, dtype, out)
