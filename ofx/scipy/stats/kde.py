"""Estimating a density as a mixture of normal distributions, one at each data point."""

from typing import Any

import ofx.numpy as jnp
from ofx import lax, nn, random, tree_util
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.promotion import promote_inexact
from ofx.scipy.special import ndtr
from ofx.scipy.stats import multivariate_normal


@tree_util.register_pytree_node_class
class gaussian_kde:
    """The estimate from the columns of `dataset`. It is a pytree.

    `bw_method` scales the data's covariance: "scott" (the default), "silverman", a number, or a function of `self`.
    """

    def __init__(self, dataset: ArrayLike, bw_method: Any = None, weights: ArrayLike | None = None) -> None:
        points = jnp.atleast_2d(dataset)
        if points.dtype.kind == "c" or points.size < 2:
            raise ValueError(f"gaussian_kde needs several real numbers, not {points.type}.")
        points, shares = promote_inexact(points, jnp.ones_like(points[0]) if weights is None else weights)
        if shares.shape != points.shape[1:]:
            raise ShapeError(f"gaussian_kde needs a weight for each of {points.shape[1]} points, not {shares.type}.")
        self.dataset, self.weights = points, shares / shares.sum()
        self.neff = 1 / (self.weights**2).sum()
        if bw_method is None or isinstance(bw_method, str):
            if bw_method not in (None, "scott", "silverman"):
                raise ValueError(f"bw_method is 'scott', 'silverman', a number or a function, not {bw_method!r}.")
            factor = (self.neff * ((self.d + 2) / 4 if bw_method == "silverman" else 1)) ** (-1 / (self.d + 4))
        else:
            factor = bw_method(self) if callable(bw_method) else bw_method
        self.covariance = jnp.atleast_2d(jnp.cov(points, aweights=self.weights)) * factor**2

    def tree_flatten(self) -> tuple[tuple[Array, ...], None]:
        return (self.neff, self.dataset, self.weights, self.covariance), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> "gaussian_kde":
        kde = object.__new__(cls)
        kde.neff, kde.dataset, kde.weights, kde.covariance = leaves
        return kde

    @property
    def d(self) -> int:
        """The number of dimensions."""
        return self.dataset.shape[0]

    @property
    def n(self) -> int:
        """The number of data points."""
        return self.dataset.shape[1]

    @property
    def inv_cov(self) -> Array:
        """The inverse of each kernel's covariance."""
        return jnp.linalg.inv(self.covariance)

    def _log_mixture(self, x: ArrayLike, covariance: Array) -> Array:
        points = jnp.atleast_2d(x)
        points = points.T if points.shape == (1, self.d) else points
        if points.shape[0] != self.d:
            raise ShapeError(f"The data has {self.d} dimensions, but the points are {points.type}.")
        each = multivariate_normal.logpdf(points.T[:, None], self.dataset.T[None], covariance)
        return nn.logsumexp(each, 1, self.weights[None])

    def logpdf(self, x: ArrayLike) -> Array:
        """The logarithm of the density at the columns of `x`."""
        return self._log_mixture(x, self.covariance)

    def evaluate(self, points: ArrayLike) -> Array:
        """The density at the columns of `points`."""
        return lax.exp(self.logpdf(points))

    __call__ = pdf = evaluate

    def integrate_gaussian(self, mean: ArrayLike, cov: ArrayLike) -> Array:
        """The integral of this density times a normal one."""
        return lax.exp(self._log_mixture(jnp.reshape(mean, (self.d, 1)), self.covariance + jnp.atleast_2d(cov)))[0]

    def integrate_kde(self, other: "gaussian_kde") -> Array:
        """The integral of this density times another."""
        return (lax.exp(self._log_mixture(other.dataset, self.covariance + other.covariance)) * other.weights).sum()

    def integrate_box_1d(self, low: ArrayLike, high: ArrayLike) -> Array:
        """The probability between two numbers."""
        if self.d != 1:
            raise ValueError(f"integrate_box_1d needs data of one dimension, not {self.d}.")
        below, above = (ndtr((bound - self.dataset[0]) * lax.rsqrt(self.covariance[0, 0])) for bound in (low, high))
        return (self.weights * (above - below)).sum()

    def resample(self, key: ArrayLike, shape: Any = ()) -> Array:
        """Random points, with their coordinates along a new first axis."""
        for_centre, for_noise = random.split(key)
        centres = self.dataset[:, random.choice(for_centre, self.n, shape, p=self.weights)]
        origin = jnp.zeros(self.d, centres.dtype)
        noise = random.multivariate_normal(for_noise, origin, self.covariance, shape, centres.dtype)
        return centres + jnp.moveaxis(noise, -1, 0)
