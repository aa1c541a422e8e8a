"""The multinomial distribution."""

import ofx.numpy as jnp
from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.promotion import doubled, inexact, operand
from ofx.scipy.special import xlogy
from ofx.scipy.stats.families import unless

__all__ = ["logpmf", "pmf"]


def logpmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    """The logarithm of `pmf`."""
    if not dtypes.is_integer(jnp.result_type(x, n)):
        raise ValueError(f"multinomial takes x and n as integers, not {jnp.result_type(x, n)}.")
    # In float64, since the terms cancel.
    counts, total, chances = (doubled(operand(given)) for given in (x, n, p))
    inside = lax.lgamma(total + 1) + (xlogy(counts, chances) - lax.lgamma(counts + 1)).sum(-1)
    return unless((counts.sum(-1) != total) | (counts < 0).any(-1), inside).astype(inexact(p).dtype)


def pmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    """The probability of the counts along the last axis of `x`, in `n` trials with the probabilities `p`."""
    return lax.exp(logpmf(x, n, p))
