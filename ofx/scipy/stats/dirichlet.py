"""The Dirichlet distribution."""

import ofx.numpy as jnp
from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.promotion import doubled, promote_inexact
from ofx.scipy.special import xlogy
from ofx.scipy.stats.families import unless

__all__ = ["logpdf", "pdf"]


def logpdf(x: ArrayLike, alpha: ArrayLike) -> Array:
    """The logarithm of `pdf`."""
    shares, weights = promote_inexact(x, alpha)
    if weights.ndim != 1 or shares.shape[:1] not in (weights.shape, (weights.size - 1,)):
        raise ShapeError(
            f"dirichlet needs a vector alpha, and as many shares or one fewer: {weights.type}, {shares.type}."
        )
    if len(shares) < len(weights):
        shares = jnp.concatenate([shares, 1 - shares.sum(0, keepdims=True)])
    # In float64, since the terms cancel.
    dtype, shares, weights = shares.dtype, doubled(shares), doubled(weights)
    log_scale = lax.lgamma(weights.sum()) - lax.lgamma(weights).sum()
    inside = xlogy(lax.expand_dims(weights, range(1, shares.ndim)) - 1, shares).sum(0) + log_scale
    return unless(
        (shares <= 0).any(0) | (abs(shares.sum(0) - 1) >= max(1e-6, 2 * float(jnp.finfo(dtype).eps))), inside
    ).astype(dtype)


def pdf(x: ArrayLike, alpha: ArrayLike) -> Array:
    """The density at the shares along the first axis of `x`, of which the last may be left out."""
    return lax.exp(logpdf(x, alpha))
