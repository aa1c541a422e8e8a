"""The normal distribution of vectors."""

import math

import ofx.numpy as jnp
from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.promotion import promote_inexact
from ofx.scipy.stats.continuous import norm

__all__ = ["logpdf", "pdf"]


def logpdf(x: ArrayLike, mean: ArrayLike, cov: ArrayLike, allow_singular: None = None) -> Array:
    """The logarithm of `pdf`."""
    if allow_singular:
        raise NotImplementedError("multivariate_normal needs a covariance that is positive definite.")
    point, centre, covariance = promote_inexact(x, mean, cov)
    if not centre.shape or not covariance.shape:
        each = norm.logpdf(point, centre, lax.sqrt(covariance))
        return each.sum(-1) if centre.shape else each
    size, offset = centre.shape[-1], point - centre
    if covariance.shape[-2:] != (size, size):
        raise ShapeError(f"A mean of {centre.type} needs a covariance of {size} by {size}, not {covariance.type}.")
    root = jnp.linalg.cholesky(covariance)
    # Points that share a covariance are the rows of one system.
    batch = lax.broadcast_shapes(offset.shape[:-1], root.shape[:-2])
    systems = batch if root.ndim > 2 else ()
    rows = jnp.broadcast_to(offset, (*batch, size)).reshape(*systems, 1 if systems else math.prod(batch), size)
    white = lax.linalg.triangular_solve(
        jnp.broadcast_to(root, (*systems, size, size)), rows, lower=True, transpose_a=True
    )
    return norm.logpdf(white.reshape(*batch, size)).sum(-1) - lax.log(jnp.linalg.diagonal(root)).sum(-1)


def pdf(x: ArrayLike, mean: ArrayLike, cov: ArrayLike) -> Array:
    """The density at the vectors along the last axis of `x`."""
    return lax.exp(logpdf(x, mean, cov))
