"""Samplers of vectors and matrices."""

import operator
from typing import Any

import ofx.numpy as jnp
from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.out_sharding import with_out_sharding
from ofx.numpy.promotion import operand, promote_inexact
from ofx.random.arguments import as_shape, float_dtype, optional_shape, result_shape, working_dtype
from ofx.random.continuous import exponential, normal
from ofx.random.gammas import generalized_normal, loggamma
from ofx.random.keys import split


@with_out_sharding
def dirichlet(key: ArrayLike, alpha: ArrayLike, shape: Any = None, dtype: Any = None) -> Array:
    """Vectors of shares that sum to one, with the concentrations along the last axis of `alpha`."""
    alpha = operand(alpha)
    if not alpha.shape:
        raise ShapeError(f"dirichlet needs a vector of concentrations, not {alpha.type}.")
    shape = result_shape("dirichlet", optional_shape(shape), alpha.shape[:-1])
    dtype = float_dtype("dirichlet", dtype)
    logarithms = loggamma(key, alpha, shape + alpha.shape[-1:], working_dtype(dtype))
    weights = lax.exp(logarithms - lax.stop_gradient(logarithms).max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).astype(dtype)


@with_out_sharding
def multivariate_normal(
    key: ArrayLike, mean: ArrayLike, cov: ArrayLike, shape: Any = None, dtype: Any = None, method: str = "cholesky"
) -> Array:
    """Normal vectors with this mean and covariance. For a singular covariance, `method` is "svd" or "eigh"."""
    centre, covariance = promote_inexact(mean, cov)
    if not centre.shape or covariance.shape[-2:] != centre.shape[-1:] * 2:
        raise ShapeError(
            f"multivariate_normal needs a vector and its covariance, not {centre.type}, {covariance.type}."
        )
    if method == "cholesky":
        root = jnp.linalg.cholesky(covariance)
    elif method in ("svd", "eigh"):
        axes, variances = jnp.linalg.svd(covariance)[:2] if method == "svd" else jnp.linalg.eigh(covariance)[::-1]
        # Rounding may take a variance of zero just below it.
        noise = (
            10 * centre.shape[-1] * jnp.finfo(variances.dtype).eps * abs(variances).max(-1, keepdims=True, initial=0)
        )
        root = axes * jnp.where((variances <= 0) & (variances >= -noise), 0, lax.sqrt(variances))[..., None, :]
    else:
        raise ValueError(f"The method of multivariate_normal is 'cholesky', 'svd' or 'eigh', not {method!r}.")
    shape = result_shape("multivariate_normal", optional_shape(shape), centre.shape[:-1], covariance.shape[:-2])
    return centre + jnp.einsum("...ij,...j->...i", root, normal(key, shape + centre.shape[-1:], dtype))


@with_out_sharding
def orthogonal(key: ArrayLike, n: int, shape: Any = (), dtype: Any = None, m: int | None = None) -> Array:
    """Matrices of `n` by `m`, by default square, spread evenly over those with orthonormal rows or columns."""
    rows, columns = operator.index(n), operator.index(n if m is None else m)
    q, r = jnp.linalg.qr(normal(key, (*as_shape(shape), max(rows, columns), min(rows, columns)), dtype))
    # The factorisation's own choice of signs would bias the result.
    tall = q * jnp.sign(jnp.linalg.diagonal(r))[..., None, :]
    return tall.mT if rows < columns else tall


@with_out_sharding
def ball(key: ArrayLike, d: int, p: float = 2, shape: Any = (), dtype: Any = None) -> Array:
    """Points spread evenly over the unit ball of the `p`-norm in `d` dimensions (Barthe et al., 2005)."""
    for_point, for_slack = split(key)
    point = generalized_normal(for_point, p, (*as_shape(shape), operator.index(d)), dtype)
    return point / ((abs(point) ** p).sum(-1) + exponential(for_slack, shape, dtype))[..., None] ** (1 / p)
