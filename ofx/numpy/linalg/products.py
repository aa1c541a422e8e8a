"""Products and parts of matrices, with the arguments that the array API standard gives them."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.linalg.matrices import identity
from ofx.numpy import products
from ofx.numpy.linalg.systems import inv
from ofx.numpy.promotion import operand, promote


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross product of the vectors of three elements along `axis`."""
    x, y = operand(x1), operand(x2)
    if not (x.ndim and y.ndim and x.shape[axis] == y.shape[axis] == 3):
        raise ShapeError(f"cross needs three elements along axis {axis}, but got {x.type} and {y.type}.")
    return products.cross(x, y, axis=axis)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The outer product of two vectors."""
    x, y = operand(x1), operand(x2)
    if x.ndim != 1 or y.ndim != 1:
        raise ShapeError(f"linalg.outer takes vectors, but got {x.type} and {y.type}.")
    return products.outer(x, y)


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """The diagonal of each matrix, `offset` above the main one."""
    return operand(x).diagonal(offset, -2, -1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum along the diagonal of each matrix, `offset` above the main one."""
    return diagonal(x, offset=offset).sum(-1, dtype=dtype)


def matrix_power(a: ArrayLike, n: int) -> Array:
    """A square matrix multiplied by itself `n` times, which may be negative."""
    x, n = operand(a), operator.index(n)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"matrix_power takes square matrices, not {x.type}.")
    if n < 0:
        return matrix_power(inv(x), -n)
    if n < 2:
        return x if n else identity(x, *x.shape[-2:])
    half = matrix_power(x, n // 2)
    return half @ half @ x if n % 2 else half @ half


def multi_dot(arrays: Sequence[ArrayLike], *, precision: Any = None) -> Array:
    """The product of a chain of matrices, grouped so as to cost least. The first and the last may be vectors."""
    chain = promote(*arrays)
    if len(chain) < 2 or any(x.ndim != 2 for x in chain[1:-1]) or {chain[0].ndim, chain[-1].ndim} - {1, 2}:
        raise ShapeError(f"multi_dot takes two or more matrices, but got {[x.type for x in chain]}.")
    sizes = [len(chain[0]) if chain[0].ndim == 2 else 1, *map(len, chain[1:]), (*chain[-1].shape, 1)[1]]

    @functools.cache
    def best(start: int, stop: int) -> tuple[int, int]:
        """The least cost of this part of the chain, and where its last product divides it."""
        outer = sizes[start] * sizes[stop]
        costs = [(best(start, cut)[0] + best(cut, stop)[0] + outer * sizes[cut], cut) for cut in range(start + 1, stop)]
        return min(costs, default=(0, start))

    def multiply(start: int, stop: int) -> Array:
        if (cut := best(start, stop)[1]) == start:
            return chain[start]
        return products.matmul(multiply(start, cut), multiply(cut, stop), precision=precision)

    return multiply(0, len(chain))
