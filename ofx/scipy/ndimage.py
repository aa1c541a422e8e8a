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
from ofx.lax.primitives.elementwise import choose_p
from ofx.numpy.promotion import inexact, widened
from ofx.transforms.checkpoint import checkpoint
from ofx.transforms.custom import custom_jvp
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
        place = _near(place, size) if mode == "nearest" else place
        below = lax.floor(place) if order else lax.round(place)
        weights = [1 - (place - below), place - below] if order else [1]
        return [(_FOLDS[mode](below.astype(int) + step, size), weight) for step, weight in enumerate(weights)]

    # The gradient finds the corners again, which is quicker than keeping them.
    @functools.partial(checkpoint, prevent_cse=False)
    def interpolated(input: Array, filler: Array, *places: Array) -> Array:
        terms = []
        for corner in itertools.product(*map(neighbours, places, input.shape)):
            indices, weights = zip(*corner)
            inside = [(i >= 0) & (i < n) for i, n in zip(indices, input.shape) if mode == "constant"]
            is_inside = functools.reduce(operator.and_, inside, jnp.asarray(True))
            value = input.at[indices].get(wrap_negative_indices=False)
            terms.append(_weighted(value, filler, is_inside, jnp.asarray(math.prod(weights))))
        return functools.reduce(operator.add, terms)

    total = interpolated(input, jnp.asarray(cval).astype(input.dtype), *[widened(inexact(x)) for x in coordinates])
    return (lax.round(total) if order and dtypes.is_integer(input.dtype) else total).astype(input.dtype)


@functools.partial(custom_jvp, nondiff_argnums=(1,))
def _near(place: Array, size: int) -> Array:
    """No further than this, both neighbours are the edge already, so the slope needs no mask. No weight is zero."""
    return lax.clamp(-0.5, place, size - 0.5)


_near.defjvp(lambda size, primals, tangents: (_near(*primals, size), *tangents))


@custom_jvp
def _weighted(value: Array, filler: Array, is_inside: Array, weight: Array) -> Array:
    """A neighbour of no weight may be NaN, as the filler often is."""
    return jnp.where(weight == 0, 0, jnp.where(is_inside, value, filler)) * weight


def _weighted_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (value, filler, is_inside, weight), result = primals, _weighted(*primals)
    value = jnp.where(is_inside, value, filler)
    value = jnp.where((weight == 0) & ~jnp.isfinite(value), 0, value)
    terms = [value * tangents[3]] if isinstance(tangents[3], Array) else []
    if any(isinstance(x, Array) for x in tangents[:2]):
        cases = [x if isinstance(x, Array) else jnp.zeros_like(value) for x in tangents[:2]]
        terms.append(choose_p.bind(*jnp.broadcast_arrays(is_inside, *cases)) * weight)
    return result, jnp.broadcast_to(functools.reduce(operator.add, terms), result.shape)


_weighted.defjvp(_weighted_jvp, symbolic_zeros=True)
