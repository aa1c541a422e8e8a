"""Samplers of booleans, integers and items."""

import math
import operator
from typing import Any

import ml_dtypes
import numpy as np

import ofx.numpy as jnp
from ofx import lax
from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import Shape
from ofx.core.tracing.array import Array, ArrayLike, as_array, constant
from ofx.core.tracing.basics import convert, move_axis
from ofx.lax.operands import canonical_axis, inserted, replaced
from ofx.lax.out_sharding import with_out_sharding
from ofx.random.arguments import as_shape, checked_mode, float_dtype, optional_shape, result_shape, working_dtype
from ofx.random.continuous import fine_gumbel, fine_uniform
from ofx.random.keys import bits, one_key, split
from ofx.transforms.jit.deferred import deferred_jit

# Up to this span, the remainder of a 32-bit word favours no value by more than 0.4%.
_SHORT_SPAN = 2**24


@with_out_sharding
def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: Any = None, mode: str = "low") -> Array:
    """Booleans that are true with probability `p`. `mode="high"` resolves a very small `p`, at twice the cost.

    `shape` is by default that of `p`.

    >>> ofx.random.bernoulli(ofx.random.key(0), jnp.array([0.0, 0.5, 1.0]))
    Array([False, False,  True], dtype=bool)
    """
    return _bernoulli(key, p, optional_shape(shape), checked_mode(mode) == "high")


@deferred_jit(static_argnums=(2, 3))
def _bernoulli(key: Array, p: Array, shape: Shape | None, fine: bool) -> Array:
    if dtypes.kind(p.dtype) != "f":
        raise DTypeError(f"The probability of bernoulli must be a float, not {p.type}.")
    key, shape = one_key(key, "bernoulli"), result_shape("bernoulli", shape, p.shape)
    shares = fine_uniform(key, (2, *shape) if fine else shape, p.dtype)
    p = convert(p, shares.dtype)
    return shares[1] * float(np.finfo(p.dtype).eps) < p - shares[0] if fine else shares < p


@with_out_sharding
def randint(key: ArrayLike, shape: Any, minval: ArrayLike, maxval: ArrayLike, dtype: Any = None) -> Array:
    """Integers spread evenly from `minval` up to, but not including, `maxval`. An empty range gives `minval`.

    >>> ofx.random.randint(ofx.random.key(0), (5,), 1, 7)
    Array([2, 1, 3, 2, 6], dtype=int32)
    """
    dtype = dtypes.named(int if dtype is None else dtype)
    if not dtypes.is_integer(dtype):
        raise DTypeError(f"randint gives integers, not {dtype}.")
    # A Python bound may lie beyond the default integer dtype.
    bounds = [constant(x, np.asarray(x).dtype) if type(x) is int and abs(x) >= 2**31 else x for x in (minval, maxval)]
    is_short = dtype.itemsize < 4 or (type(minval) is int and type(maxval) is int and maxval - minval <= _SHORT_SPAN)
    return _randint(key, *bounds, as_shape(shape), dtype, is_short)


def _saturated(bound: Array, dtype: DType) -> tuple[Array, Array]:
    """The value of `dtype` nearest to `bound`, and whether `bound` is above it."""
    bound = bound if dtypes.is_integer(bound.dtype) else convert(bound, dtypes.named(int))
    own, wanted = ml_dtypes.iinfo(bound.dtype), ml_dtypes.iinfo(dtype)
    low, high = constant(max(own.min, wanted.min), bound.dtype), constant(min(own.max, wanted.max), bound.dtype)
    return convert(lax.clamp(low, bound, high), dtype), bound > high


@deferred_jit(static_argnums=(3, 4, 5))
def _randint(key: Array, minval: Array, maxval: Array, shape: Shape, dtype: DType, is_short: bool) -> Array:
    result_shape("randint", shape, minval.shape, maxval.shape)
    (low, _), (high, includes_high) = _saturated(minval, dtype), _saturated(maxval, dtype)
    unsigned = dtypes.uint64 if dtype.itemsize == 8 else dtypes.uint32
    # The span of the whole dtype wraps to 0, and a remainder by 0 leaves its operand as it is.
    span = jnp.where(high > low, convert(high, unsigned) - convert(low, unsigned) + convert(includes_high, unsigned), 1)
    # The remainder of a number of two words has less bias than that of one.
    upper, lower = (bits(part, shape, unsigned) for part in split(one_key(key, "randint")))
    root = lax.rem(constant(1 << 4 * unsigned.itemsize, unsigned), span)
    offset = lax.rem(lax.rem(upper, span) * lax.rem(root * root, span) + lax.rem(lower, span), span)
    if not is_short:
        # For a long span that is the remainder of `lower` alone, whose last, partial round favours the low offsets.
        is_long = span > constant(_SHORT_SPAN << 8 * unsigned.itemsize - 32, unsigned)
        again = _scaled(upper, lower * constant(0x9E3779B1, unsigned), span)
        offset = lax.select(is_long & (lower - offset > 0 - span), again, offset)
    return low + convert(offset, dtype)


def _scaled(upper: Array, lower: Array, span: Array) -> Array:
    """The whole part of `span` times the fraction whose digits are two words."""
    rest = upper * span
    return lax.mulhi(upper, span) + convert(rest + lax.mulhi(lower, span) < rest, span.dtype)


@with_out_sharding
def categorical(
    key: ArrayLike, logits: ArrayLike, axis: int = -1, shape: Any = None, replace: bool = True, mode: str | None = None
) -> Array:
    """Indices along `axis`, drawn with the probabilities `softmax(logits, axis)`.

    `shape` ends with the other axes of `logits`. Without `replace`, the draws from one distribution all differ.

    >>> ofx.random.categorical(ofx.random.key(0), jnp.log(jnp.array([0.2, 0.0, 0.8])), shape=(6,))
    Array([0, 2, 2, 2, 2, 0], dtype=int32)
    """
    return _categorical(
        key, logits, operator.index(axis), optional_shape(shape), replace, checked_mode(mode, "highest")
    )


@deferred_jit(static_argnums=(2, 3, 4, 5))
def _categorical(key: Array, logits: Array, axis: int, shape: Shape | None, replace: bool, mode: str) -> Array:
    key, axis = one_key(key, "categorical"), canonical_axis(axis, logits.ndim)
    others = replaced(logits.shape, axis)
    shape = result_shape("categorical", shape, others)
    extra = len(shape) - len(others)
    dtype = float_dtype("categorical", logits.dtype)
    logits = convert(logits, working_dtype(dtype))
    # Beside large logits, the noise would be rounded away.
    peak = logits.max(axis, keepdims=True, initial=-math.inf)
    logits = logits - jnp.where((abs(peak) > 256) & lax.is_finite(peak), peak, 0)
    if replace:
        noise = fine_gumbel(key, inserted(shape, extra + axis, logits.shape[axis]), dtype, mode)
        return lax.argmax(noise + logits, extra + axis, dtypes.named(int))
    draws = math.prod(shape[:extra])
    if draws > logits.shape[axis]:
        raise ValueError(f"Cannot draw {draws} samples without replacement from {logits.shape[axis]} categories.")
    scores = move_axis(logits + fine_gumbel(key, logits.shape, dtype, mode), axis, logits.ndim - 1)
    return move_axis(lax.top_k(scores, draws)[1], logits.ndim - 1, 0).reshape(shape)


def _population(items: ArrayLike, name: str) -> Array:
    """`items`, or the integers below it if it is a scalar."""
    array = as_array(items)
    if not array.shape and not dtypes.is_integer(array.dtype):
        raise DTypeError(f"{name} takes an integer or an array with an axis, not {array.type}.")
    return array if array.shape else lax.iota(dtypes.named(int), max(operator.index(array), 0))


@with_out_sharding
def permutation(key: ArrayLike, x: ArrayLike, axis: int = 0, independent: bool = False) -> Array:
    """`x`, or `arange(x)` for an integer, shuffled along `axis`: each line on its own if `independent`.

    >>> ofx.random.permutation(ofx.random.key(1), 5)
    Array([3, 2, 0, 1, 4], dtype=int32)
    """
    items = _population(x, "permutation")
    return _permutation(key, items, canonical_axis(axis, items.ndim), bool(independent))


@deferred_jit(static_argnums=(2, 3))
def _permutation(key: Array, items: Array, axis: int, independent: bool) -> Array:
    key = one_key(key, "permutation")
    if items.ndim > 1 and not independent:
        return jnp.take(items, permutation(key, items.shape[axis]), axis)
    # Sort by fresh 32-bit numbers until, taken together, they have size**3 values, which makes ties rare.
    for _ in range(math.ceil(3 * math.log(max(items.size, 1)) / math.log(2**32 - 1))):
        key, fresh = split(key)
        items = lax.sort_key_val(bits(fresh, items.shape, dtypes.uint32), items, axis)[1]
    return items


def choice(
    key: ArrayLike,
    a: ArrayLike,
    shape: Any = (),
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = 0,
    mode: str | None = None,
) -> Array:
    """Slices of `a` along `axis`, or integers below `a`, drawn evenly or in proportion to `p`.

    `shape` is that of the draws. Without `replace`, they all differ.

    >>> ofx.random.choice(ofx.random.key(1), jnp.array([10, 20, 30, 40]), (3,), replace=False)
    Array([40, 30, 10], dtype=int32)
    """
    array, shape = as_array(a), as_shape(shape)
    axis = canonical_axis(axis, array.ndim or 1)
    count = array.shape[axis] if array.shape else operator.index(array)
    if math.prod(shape) > (count if not replace or count <= 0 else math.inf):
        raise ValueError(f"Cannot draw {math.prod(shape)} samples from a population of {count} with {replace=}.")
    return _choice(key, array if array.shape else None, p, count, shape, bool(replace), axis, mode)


@deferred_jit(static_argnums=(3, 4, 5, 6, 7))
def _choice(
    key: Array,
    items: Array | None,
    p: Array | None,
    count: int,
    shape: Shape,
    replace: bool,
    axis: int,
    mode: str | None,
) -> Array:
    key, draws = one_key(key, "choice"), math.prod(shape)
    if p is None:
        chosen = randint(key, shape, 0, count) if replace else permutation(key, count)[:draws]
    elif p.shape != (count,):
        raise ShapeError(f"choice needs a probability for each of {count} items, but p is {p.type}.")
    else:
        dtype = dtypes.to_inexact(p.dtype)
        p = convert(p, working_dtype(dtype))
        if replace:
            totals = lax.cumsum(p)
            chosen = _count_below(totals, totals[-1] * (1 - fine_uniform(key, shape, dtype)))
        else:
            chosen = lax.top_k(fine_gumbel(key, p.shape, dtype, checked_mode(mode, "highest")) + lax.log(p), draws)[1]
    chosen = convert(chosen.reshape(shape), dtypes.named(int))
    return chosen if items is None else jnp.take(items, chosen, axis)


def _count_below(totals: Array, values: Array) -> Array:
    """How many of the sorted `totals` are below each value, which is at most the last of them."""
    below = lax.full(values.shape, 0, dtypes.named(int))
    for bit in reversed(range((totals.size - 1).bit_length())):
        further = lax.min(below + (1 << bit), totals.size)
        below = lax.select(totals[further - 1] < values, further, below)
    return below
