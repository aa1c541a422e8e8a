"""The multinomial distribution."""

import ofx.numpy as jnp
from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.promotion import promote_inexact
from ofx.scipy.special import xlogy
from ofx.scipy.stats.families import unless

__all__ = ["logpmf", "pmf"]


def logpmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    """The logarithm of `pmf`."""
    if not dtypes.is_integer(jnp.result_type(x, n)):
        raise ValueError(f"multinomial takes x and n as integers, not {jnp.result_type(x, n)}.")
    counts, total, chances = promote_inexact(x, n, p)
    inside = lax.lgamma(total + 1) + (xlogy(counts, chances) - lax.lgamma(counts + 1)).sum(-1)
    return unless(jnp.sum(x, -1) != n, inside)


def pmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    """The probability of the counts along the last axis of `x`, in `n` trials with the probabilities `p`."""
    return lax.exp(logpmf(x, n, p))
