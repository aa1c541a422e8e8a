"""Reading a function between the points of a grid."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import ofx.numpy as jnp
from ofx.core import tree
from ofx.core.debug.errors import ArgumentValueError, ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.promotion import inexact

__all__ = ["RegularGridInterpolator"]


def _checked(method: str) -> str:
    if method not in ("linear", "nearest"):
        raise ArgumentValueError(f'method is "linear" or "nearest", not {method!r}.')
    return method


def _locate(knots: Array, x: Array) -> tuple[Array, Array]:
    """The interval that each of `x` is in or nearest to, and how far along it."""
    below = jnp.clip(jnp.searchsorted(knots, x) - 1, 0, len(knots) - 2)
    return below, (x - knots[below]) / (knots[below + 1] - knots[below])


class RegularGridInterpolator:
    """A function that has `values` on the grid whose increasing coordinates along each axis are `points`.

    Further axes of `values` are carried along. Outside the grid it gives `fill_value`, or extrapolates if that is None.

    >>> from ofx.scipy.interpolate import RegularGridInterpolator
    >>> RegularGridInterpolator([jnp.array([0.0, 2.0])], jnp.array([1.0, 5.0]))(jnp.array([[0.5]])).tolist()
    [2.0]
    """

    def __init__(
        self,
        points: Sequence[ArrayLike],
        values: ArrayLike,
        method: str = "linear",
        bounds_error: bool = False,
        fill_value: ArrayLike | None = math.nan,
    ) -> None:
        if bounds_error:
            raise NotImplementedError("Compiled code cannot raise for a point out of bounds. Use fill_value.")
        self.grid, self.values = tuple(map(jnp.asarray, points)), inexact(jnp.asarray(values))
        self.method, self.fill_value = _checked(method), fill_value
        shapes = [knots.shape for knots in self.grid]
        if shapes != [(size,) for size in self.values.shape[: len(shapes)]] or min(shapes, default=()) < (2,):
            raise ShapeError(
                f"Each axis of the grid needs a vector of two or more points, as long as that axis of the values, "
                f"but got shapes {shapes} for a {self.values.type}."
            )

    def __call__(self, xi: ArrayLike | tuple[ArrayLike, ...], method: str | None = None) -> Array:
        """The values at `xi`, which has the coordinates along its last axis, or is a tuple of them."""
        rank = len(self.grid)
        points = jnp.stack(jnp.broadcast_arrays(*xi), -1) if isinstance(xi, tuple) else jnp.asarray(xi)
        if points.ndim < 2 and points.size % rank == 0:
            points = points.reshape(-1, rank)
        if points.shape[-1:] != (rank,):
            raise ShapeError(f"A point of this grid has {rank} coordinates, but got a {points.type}.")
        coordinates = jnp.unstack(points, axis=-1)
        places = list(map(_locate, self.grid, coordinates))
        per_value = (..., *[None] * (self.values.ndim - rank))
        if _checked(method or self.method) == "nearest":
            result = self.values[tuple(below + (share > 0.5) for below, share in places)]
        else:
            corners = itertools.product(*[((below, 1 - share), (below + 1, share)) for below, share in places])
            pairs = (zip(*corner) for corner in corners)
            terms = [self.values[indices] * jnp.asarray(math.prod(weights))[per_value] for indices, weights in pairs]
            result = functools.reduce(operator.add, terms)
        if self.fill_value is None:
            return result
        outside = [(x < knots[0]) | (x > knots[-1]) for knots, x in zip(self.grid, coordinates)]
        return jnp.where(functools.reduce(operator.or_, outside)[per_value], self.fill_value, result)


def _unflatten(method: str, children: Sequence[Any]) -> RegularGridInterpolator:
    # Transformations put other things than arrays among the children, which __init__ would refuse.
    function = object.__new__(RegularGridInterpolator)
    function.method, (function.grid, function.values, function.fill_value) = method, children
    return function


tree.register(RegularGridInterpolator, lambda f: ((f.grid, f.values, f.fill_value), f.method), _unflatten)
