"""Reading an array between its elements."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import ofx.numpy as jnp
from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.promotion import inexact, widened
from ofx.transforms.jit.jitted import jit

__all__ = ["map_coordinates"]

_FOLDS = {
    "constant": lambda i, size: i,
    "nearest": lambda i, size: jnp.clip(i, 0, size - 1),
    "wrap": lambda i, size: i % size,
    "mirror": lambda i, size: size - 1 - abs(i % (2 * size - 2) - (size - 1)),
    "reflect": lambda i, size: jnp.minimum(i % (2 * size), (-1 - i) % (2 * size)),
}


@jit(static_argnames=("order", "mode"))
def map_coordinates(
    input: Array, coordinates: Sequence[ArrayLike], order: int, mode: str = "constant", cval: ArrayLike = 0.0
) -> Array:
    """`input` at fractional `coordinates`, one array for each axis: the nearest element (`order` 0), or linear (1).

    As in JAX, the modes "constant" and "wrap" are what SciPy calls "grid-constant" and "grid-wrap".
    """
    if len(coordinates) != input.ndim:
        raise ShapeError(f"map_coordinates needs coordinates for each axis of {input.type}, not {len(coordinates)}.")
    if order not in (0, 1) or mode not in _FOLDS:
        raise NotImplementedError(f"order is 0 or 1, and mode is one of {', '.join(_FOLDS)}: got {order}, {mode!r}.")

    def neighbours(place: Array, size: int) -> list[tuple[Array, object]]:
        place = lax.clamp(-1, place, size) if mode == "nearest" else place
        below = lax.floor(place) if order else lax.round(place)
        weights = [1 - (place - below), place - below] if order else [1]
        return [(_FOLDS[mode](below.astype(int) + step, size), weight) for step, weight in enumerate(weights)]

    terms = []
    for corner in itertools.product(*map(neighbours, [widened(inexact(x)) for x in coordinates], input.shape)):
        indices, weights = zip(*corner)
        value = input[indices]
        if mode == "constant":
            is_inside = functools.reduce(operator.and_, [(i >= 0) & (i < n) for i, n in zip(indices, input.shape)])
            value = jnp.where(is_inside, value, jnp.asarray(cval).astype(input.dtype))
        # A neighbour of no weight may be NaN, as the filler often is.
        weight = math.prod(weights)
        terms.append(jnp.where((weight == 0) & ~jnp.isfinite(value), 0, value) * weight)
    total = functools.reduce(operator.add, terms)
    return (lax.round(total) if order and dtypes.is_integer(input.dtype) else total).astype(input.dtype)
