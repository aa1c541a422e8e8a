"""Running sums, products and extremes, and the parallel scan that computes them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ofx.core import tree
from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, as_array, constant
from ofx.core.tracing.primitive import Batched, Linear, Primitive, Tangent
from ofx.lax.operands import canonical_axis, inserted, other_axes, replaced
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement, reductions
from ofx.lax.primitives.operation import named
from ofx.lax.special import functions

Arrays = Sequence[Array]
Combine = Callable[[Arrays, Arrays], Arrays]
# Wider blocks mean fewer kernels, but each element costs a block's worth of operations.
_BLOCK = 8


def prefixes(combine: Combine, rows: Arrays, axis: int, reverse: bool = False) -> Arrays:
    """Every prefix along `axis`, combined: linear work in a logarithmic number of rounds."""
    if reverse:
        return [movement.rev(x, (axis,)) for x in prefixes(combine, [movement.rev(x, (axis,)) for x in rows], axis)]
    size = rows[0].shape[axis]
    if size < 2:
        return rows

    def part(arrays: Arrays, start: int, limit: int, stride: int = 1) -> Arrays:
        return [movement.slice_in_dim(x, start, limit, stride, axis) for x in arrays]

    # The prefixes of the pairs end at the odd positions. Each even position takes one more element.
    odds = prefixes(combine, combine(part(rows, 0, size - 1, 2), part(rows, 1, size, 2)), axis)
    evens = part(rows, 0, 1)
    if size > 2:
        later = combine(part(odds, 0, (size - 1) // 2), part(rows, 2, size, 2))
        evens = [movement.concatenate(pair, axis) for pair in zip(evens, later)]
    return [_interleave(even, odd, axis) for even, odd in zip(evens, odds)]


def _interleave(even: Array, odd: Array, axis: int) -> Array:
    count, size = even.shape[axis], even.shape[axis] + odd.shape[axis]
    odd = movement.pad_in_dim(odd, basics.zero_like(odd), axis, 0, size % 2)
    both = movement.reshape(movement.stack([even, odd], axis + 1), replaced(even.shape, axis, 2 * count))
    return movement.slice_in_dim(both, 0, size, axis=axis)


class Cumulative(Primitive):
    """Combines each element with all before it along `axis`, or all after it. Narrow floats accumulate wide."""

    # NumPy's one pass is quicker than the rounds of a parallel scan.
    eager_limit = math.inf

    def __init__(self, name: str, step: basics.Elementwise, reduction: basics.Reduction) -> None:
        super().__init__(name)
        self.step = step
        self.reduction = reduction

    def infer(self, x: ArrayType, *, axis: int, reverse: bool) -> ArrayType:
        if dtypes.kind(x.dtype) not in self.step.accepts:
            raise DTypeError(f"{self.name} does not accept {x}.")
        return x

    def evaluate(self, x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
        # One long chain of float32 roundings would drift further than the compiled tree does.
        wide = {"f": np.float64, "c": np.complex128}.get(dtypes.kind(x.dtype), x.dtype)
        flipped = (axis,) if reverse else ()
        running = self.reduction.reference.accumulate(np.flip(x, flipped).astype(wide), axis, wide)
        if self.step is basics.add_p and x.shape[axis] > 1:
            running += np.zeros((), wide)  # A sum starts from 0.0, so it is never -0.0.
        return np.flip(running, flipped).astype(x.dtype)

    def jvp(self, primals: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Array, Tangent]:
        result = self.bind(*primals, **params)
        if self.step is basics.add_p:
            return result, self.bind(*tangents, **params)

        def combine(left: Arrays, right: Arrays) -> Any:
            return self.step.jvp((left[0], right[0]), (left[1], right[1]))

        return result, prefixes(combine, [*primals, *tangents], **params)[1]

    def transpose(self, cotangent: Array, x: Linear, *, axis: int, reverse: bool) -> list[Tangent]:
        if self.step is not basics.add_p:
            return super().transpose()
        return [self.bind(cotangent, axis=axis, reverse=not reverse)]

    def only_adds(self, **_: Any) -> bool:
        return self.step is basics.add_p

    def batch(self, x: Batched, *, axis: int, reverse: bool) -> Batched:
        return Batched(self.bind(x.value, axis=x.shift((axis,))[0], reverse=reverse), x.axis)

    def expand(self, x: Array, *, axis: int, reverse: bool) -> Array:
        flipped = (axis,) if reverse else ()
        wide = basics.convert(movement.rev(x, flipped), dtypes.accumulator(x.dtype))
        return basics.convert(movement.rev(self._in_blocks(wide, axis), flipped), x.dtype, x.weak_type)

    def _in_blocks(self, x: Array, axis: int) -> Array:
        """Each element is a reduction within its block, combined with the running total of the blocks before."""
        size = x.shape[axis]
        if size < 2:
            return x
        neutral = constant(dtypes.identity(self.reduction.operation, x.dtype), x.dtype)
        width = min(size, _BLOCK)
        count = -(-size // width)
        filled = movement.pad_in_dim(x, neutral, axis, 0, count * width - size)
        blocks = movement.reshape(filled, replaced(x.shape, axis, count, width))
        pairs = inserted(blocks.shape, axis + 1, width)
        sources = basics.broadcast_in_dim(blocks, pairs, other_axes(len(pairs), (axis + 2,)))
        counted = lax.le(*[movement.broadcasted_iota(dtypes.int32, pairs, axis + i) for i in (1, 2)])
        running = self.reduction.bind(basics.select(counted, sources, neutral), axes=(axis + 1,))
        if count > 1:
            totals = self._in_blocks(self.reduction.bind(blocks, axes=(axis + 1,)), axis)
            before = movement.pad_in_dim(totals, neutral, axis, 1, -1)
            running = self.step.bind(reductions.spread(before, blocks, (axis + 1,)), running)
        return movement.slice_in_dim(movement.collapse(running, axis, axis + 2), 0, size, axis=axis)


cumsum_p = Cumulative("cumsum", basics.add_p, basics.reduce_sum_p)
cumprod_p = Cumulative("cumprod", lax.mul_p, reductions.reduce_prod_p)
cummax_p = Cumulative("cummax", lax.max_p, reductions.reduce_max_p)
cummin_p = Cumulative("cummin", lax.min_p, reductions.reduce_min_p)


def _cumulative(primitive: Cumulative, doc: str) -> Callable[..., Array]:
    def function(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
        x = as_array(operand)
        return primitive.bind(x, axis=canonical_axis(axis, x.ndim), reverse=bool(reverse))

    return named(function, primitive.name, doc)


cumsum = _cumulative(cumsum_p, "The running sum along `axis`.")
cumprod = _cumulative(cumprod_p, "The running product along `axis`.")
cummax = _cumulative(cummax_p, "The running maximum along `axis`.")
cummin = _cumulative(cummin_p, "The running minimum along `axis`.")


def cumlogsumexp(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """`log(cumsum(exp(operand)))`, without overflow."""
    return associative_scan(functions.logaddexp, operand, reverse, axis)


def associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """Every prefix of the pytree `elems` along `axis`, combined by `fn`, which is associative and acts on batches.

    Unlike `scan` it works in parallel. With `reverse`, it combines every suffix.

    >>> lax.associative_scan(jnp.maximum, jnp.array([1, 3, 2, 5, 4]))
    Array([1, 3, 3, 5, 5], dtype=int32)
    """
    leaves, structure = tree.flatten(elems)
    rows = list(map(as_array, leaves))
    axis = canonical_axis(axis, rows[0].ndim)
    if any(x.shape[axis : axis + 1] != (rows[0].shape[axis],) for x in rows):
        raise ShapeError(f"associative_scan needs one length along axis {axis}, but got {[x.type for x in rows]}.")

    def combine(left: Arrays, right: Arrays) -> Arrays:
        return tree.leaves(fn(tree.unflatten(structure, left), tree.unflatten(structure, right)))

    return tree.unflatten(structure, prefixes(combine, rows, axis, reverse))
