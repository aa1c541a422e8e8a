"""Factorising a matrix into triangles."""

import math
from typing import Any

import numpy as np

from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType
from ofx.core.sharding.factors import Factors
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.core.tracing.primitive import Batched, Primitive
from ofx.lax.control.iteration import scan
from ofx.lax.linalg import lapack
from ofx.lax.linalg import matrices as m
from ofx.lax.linalg.householder import qr
from ofx.lax.linalg.triangular import triangular_solve
from ofx.lax.primitives.indexing import gather_p
from ofx.lax.primitives.movement import pad_in_dim
from ofx.lax.primitives.routine import Routine


class Triangles(Routine):
    """A factorisation with all that goes before and after the library's part, since one kernel may do the lot."""

    def compose(self, a: Array, **params: Any) -> Any:
        """The result by way of the library."""
        raise NotImplementedError

    def batch_rank(self, a: ArrayType, **_: Any) -> int:  # type: ignore[override]
        return a.ndim - 2

    def expand(self, a: Array, **params: Any) -> Any:
        may_have_kernel = a.size and a.shape[-2] == a.shape[-1] > lapack.MAX_FUSED
        return NotImplemented if may_have_kernel else self.compose(a, **params)


class Cholesky(Triangles):
    # Read by columns, a Hermitian matrix is its own conjugate, whose upper factor is L by rows.

    def infer(self, a: ArrayType, *, symmetrize: bool) -> ArrayType:
        return a

    def evaluate(self, a: np.ndarray, *, symmetrize: bool) -> np.ndarray:
        factor, status = lapack.potrf_p.evaluate(a / 2 + a.swapaxes(-1, -2).conj() / 2 if symmetrize else a)
        return np.tril(np.where(status[..., None, None] == 0, factor, m.nan(a.dtype)))

    def compose(self, a: Array, *, symmetrize: bool) -> Array:  # type: ignore[override]
        factor, status = lapack.potrf_p.bind(m.hermitian_part(a) if symmetrize else a)
        return m.lower(m.nan_unless(status == 0, factor))


class LU(Triangles):
    multiple_results = True

    def infer(self, a: ArrayType) -> list[ArrayType]:
        return [a, *[ArrayType((*a.shape[:-2], size), dtypes.int32) for size in (min(a.shape[-2:]), a.shape[-2])]]

    def evaluate(self, a: np.ndarray) -> list[np.ndarray]:
        both, pivots = lapack.getrf_p.evaluate(a.swapaxes(-1, -2))
        if max(a.shape[-2:]) > lapack.MAX_FUSED:
            both = np.where(np.isnan(a).any((-2, -1), keepdims=True), m.nan(a.dtype), both)
        return [both.swapaxes(-1, -2), pivots - 1, permutation_p.evaluate(pivots - 1, size=a.shape[-2])]

    def compose(self, a: Array) -> list[Array]:  # type: ignore[override]
        both, pivots = lapack.getrf_p.bind(m.transposed(a))
        if max(a.shape[-2:]) > lapack.MAX_FUSED:  # cuSOLVER can turn a NaN into a pivot of zero.
            both = m.nan_unless((a == a).all((-2, -1)), both)
        return [m.transposed(both), pivots - 1, lu_pivots_to_permutation(pivots - 1, a.shape[-2])]


cholesky_p, lu_p = Cholesky("cholesky"), LU("lu")


def cholesky(x: ArrayLike, *, symmetrize_input: bool = True) -> Array:
    """The lower triangular L for which `L @ L.mT.conj() == x`, or NaN if `x` is not positive definite."""

    def factorize(a: Array) -> list[Array]:
        return [cholesky_p.bind(a, symmetrize=bool(symmetrize_input))]

    def rule(a: Array, a_dot: Array) -> Any:
        factor = cholesky(a, symmetrize_input=symmetrize_input)
        a_dot = m.hermitian_part(a_dot) if symmetrize_input else a_dot
        return [factor], _factor_tangents(factor, a_dot, symmetrize_input)[:1]

    return m.with_derivative(factorize, rule, m.matrices("cholesky", x, square=True))[0]


def _factor_tangents(factor: Array, a_dot: Array, is_hermitian: bool) -> list[Array]:
    """Lower triangles P and Q for which `P @ L^H + L @ Q^H == a_dot`. If that `is_hermitian` they are one, given once.

    A large matrix is taken by halves, as if the factorisation itself were differentiated, in a fifth of the arithmetic.
    """

    def solved(triangle: Array, b: Array) -> Array:
        return triangular_solve(triangle, b, lower=True, left_side=True)

    def sides(x: Array) -> list[Array]:
        return [x] if is_hermitian else [x, m.adjoint(x)]

    if m.is_whole(size := factor.shape[-1]):
        inner = solved(factor, m.adjoint(solved(factor, m.adjoint(a_dot))))
        return [m.product(factor, m.lower(m.where(m.band(x) == 0, x / 2, x))) for x in sides(inner)]
    top, rest = slice(m.middle(size)), slice(m.middle(size), None)
    corner, beside = factor[..., top, top], m.adjoint(factor[..., rest, top])
    firsts = _factor_tangents(corner, a_dot[..., top, top], is_hermitian)
    belows = [
        m.adjoint(solved(corner, m.adjoint(x[..., rest, top]) - m.triangle_times(other, beside, is_lower=True)))
        for x, other in zip(sides(a_dot), reversed(firsts))
    ]
    updates = [m.product(below, beside) for below in belows]
    remainder = a_dot[..., rest, rest] - updates[0] - m.adjoint(updates[-1])
    lasts = _factor_tangents(factor[..., rest, rest], remainder, is_hermitian)
    return [
        m.joined([m.resized(first, top.stop, size), m.joined([below, last], -1)], -2)
        for first, below, last in zip(firsts, belows, lasts)
    ]


def cholesky_update(r_matrix: ArrayLike, w_vector: ArrayLike) -> Array:
    """The upper Cholesky factor of `r.T @ r + outer(w, w)`, from the upper triangular `r`."""
    r, w = m.matrices("cholesky_update", r_matrix, square=True), as_array(w_vector)
    size = r.shape[-1]
    if w.shape != r.shape[:-1]:
        raise ShapeError(f"cholesky_update needs a vector that fits {r.type}, but got {w.type}.")
    extended = m.where(m.indices(size + 1)[:, None] == size, w[..., None, :], m.resized(m.upper(r), size + 1, size))
    factor = qr(extended, full_matrices=False)[1]
    return m.where(m.real(m.diagonal(factor))[..., None] < 0, -factor, factor)


def symmetric_product(
    a_matrix: ArrayLike, c_matrix: ArrayLike, *, alpha: float = 1.0, beta: float = 0.0, symmetrize_output: bool = False
) -> Array:
    """`alpha * a @ a.mT + beta * c`. With `symmetrize_output`, the lower triangle is mirrored."""
    a = m.matrices("symmetric_product", a_matrix)
    result = m.product(a, m.transposed(a)) * alpha + as_array(c_matrix) * beta
    return m.where(m.band(result) > 0, m.transposed(result), result) if symmetrize_output else result


def permute_rows(a: Array, order: Array) -> Array:
    """Row i of each result is row `order[..., i]` of its matrix."""
    return gather_p.bind(a, order, axes=(a.ndim - 2,), batch=a.ndim - 2)


def lu(x: ArrayLike) -> tuple[Array, Array, Array]:
    """L, without its diagonal of ones, and U in one matrix; the row that each was swapped with in turn; and the
    permutation that results, so that `x[permutation] == L @ U`."""

    def rule(a: Array, a_dot: Array) -> Any:
        both, _, order = results = lu(a)
        rows, columns = a.shape[-2:]
        # Ones on the diagonal make both factors square.
        left = m.lower(m.resized(both, rows, rows), -1) + m.identity(a, rows, rows)
        right = m.upper(m.resized(both, columns, columns))
        right = m.where(m.indices(columns)[:, None] < rows, right, m.identity(a, columns, columns))
        inner = triangular_solve(left, permute_rows(a_dot, order), left_side=True, lower=True, unit_diagonal=True)
        inner = triangular_solve(right, inner)
        return results, [m.product(left, m.lower(inner, -1)) + m.product(m.upper(inner), right), None, None]

    return tuple(m.with_derivative(lu_p.bind, rule, m.matrices("lu", x)))


def lu_solve(both: Array, order: Array, b: Array, transpose: bool = False) -> Array:
    """Solves with what `lu` gave, for the matrix or for its transpose."""
    if not transpose:
        y = triangular_solve(both, permute_rows(b, order), left_side=True, lower=True, unit_diagonal=True)
        return triangular_solve(both, y, left_side=True)
    y = triangular_solve(both, b, left_side=True, transpose_a=True)
    y = triangular_solve(both, y, left_side=True, lower=True, unit_diagonal=True, transpose_a=True)
    return permute_rows(y, _inverted(order))


def lu_inverse(both: Array, order: Array) -> Array:
    """The inverse of the matrix that `lu` factorised."""
    if m.is_whole(size := both.shape[-1]):
        return lu_solve(both, order, m.identity(both, size, size))
    # The inverse of L is a triangle too, so each strip of its columns starts at the diagonal.
    strips, width = [], m.middle(m.middle(size))
    for start in range(0, size, width):
        ones = m.identity(both, size - start, min(width, size - start))
        strip = triangular_solve(both[..., start:, start:], ones, left_side=True, lower=True, unit_diagonal=True)
        strips.append(pad_in_dim(strip, 0, both.ndim - 2, start, 0))
    unordered = triangular_solve(both, m.joined(strips, -1), left_side=True)
    return m.transposed(permute_rows(m.transposed(unordered), _inverted(order)))


def _inverted(order: Array) -> Array:
    places = m.indices(order.shape[-1])
    return basics.reduce_sum(m.where(order[..., None, :] == places[:, None], places, 0), (order.ndim,))


class Permutation(Primitive):
    """The order of `size` rows after row i has been swapped with row `pivots[..., i]`, for each i in turn."""

    eager_limit = math.inf

    def infer(self, pivots: ArrayType, *, size: int) -> ArrayType:
        return ArrayType((*pivots.shape[:-1], size), dtypes.int32)

    def evaluate(self, pivots: np.ndarray, *, size: int) -> np.ndarray:
        count = math.prod(pivots.shape[:-1])
        order, each = np.tile(np.arange(size, dtype=np.int32), (count, 1)), np.arange(count)
        for i, other in enumerate(pivots.reshape(count, pivots.shape[-1]).T):
            order[:, i], order[each, other] = order[each, other], order[:, i].copy()
        return order.reshape(*pivots.shape[:-1], size)

    def batch(self, pivots: Batched, *, size: int) -> Batched:
        return Batched(self.bind(basics.move_batch(pivots, basics.batch_size([pivots])), size=size), 0)

    def factors(self, pivots: ArrayType, *, size: int) -> Factors:
        return Factors.aligned([pivots], whole=[pivots.ndim - 1])

    def expand(self, pivots: Array, *, size: int) -> Array:
        # Each row finds its origin by undoing the swaps, last first, and so needs no other row.
        def undo(origin: Array, swap: Any) -> tuple[Array, None]:
            i, other = swap[0], swap[1][..., None]
            return m.where(origin == i, other, m.where(origin == other, i, origin)), None

        count, origins = pivots.shape[-1], basics.broadcast_to(m.indices(size), (*pivots.shape[:-1], size))
        if count > lapack.MAX_FUSED:
            swaps = m.indices(count), basics.move_axis(pivots, pivots.ndim - 1, 0)
            return scan(undo, origins, swaps, reverse=True)[0]
        for i in reversed(range(count)):
            origins = undo(origins, (i, pivots[..., i]))[0]
        return origins


permutation_p = Permutation("lu_pivots_to_permutation")


def lu_pivots_to_permutation(pivots: ArrayLike, permutation_size: int) -> Array:
    """The order of `permutation_size` rows after the swaps that `lu` lists."""
    swaps = as_array(pivots)
    if not (swaps.ndim and dtypes.is_integer(swaps.dtype) and swaps.shape[-1] <= permutation_size):
        raise ShapeError(f"Pivots are at most {permutation_size} integers along the last axis, not {swaps.type}.")
    return permutation_p.bind(basics.convert(swaps, dtypes.int32), size=int(permutation_size))
