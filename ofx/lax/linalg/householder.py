"""Factorisations by reflections. Each is `I - tau * outer(v, v.conj())`, and v is stored below its leading 1."""

from typing import Any

from ofx.core.debug.errors import ShapeError
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.core.tracing.jvp import jvp_flat
from ofx.lax.control.iteration import scan
from ofx.lax.linalg import lapack
from ofx.lax.linalg import matrices as m
from ofx.lax.linalg.triangular import triangular_solve
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement, reductions
from ofx.lax.primitives.indexing import dynamic_index_in_dim, take_along


def _reflectors(name: str, a: ArrayLike, taus: ArrayLike) -> tuple[Array, Array, Array]:
    """V, and a unit upper triangle T and the scales D, such that the reflections make `I - V @ inv(T) @ D @ V^H`.

    In that form they are applied by matrix products, all at once.
    """
    a, taus = m.matrices(name, a), as_array(taus)
    if not taus.ndim or taus.shape[:-1] != a.shape[:-2] or taus.shape[-1] > min(a.shape[-2:]):
        raise ShapeError(f"{name} needs at most one scale for each column of {a.type}, but got {taus.type}.")
    vectors, scales = a[..., : taus.shape[-1]], taus[..., None]
    vectors = m.where(m.band(vectors) == 0, 1, m.lower(vectors))
    return vectors, scales * m.product(m.adjoint(vectors), vectors), scales


def leading_columns(a: ArrayLike, taus: ArrayLike, count: int) -> Array:
    """The first `count` columns of the product of the reflections."""
    vectors, triangle, scales = _reflectors("householder_product", a, taus)
    weights = triangular_solve(triangle, scales * m.adjoint(vectors)[..., :count], left_side=True, unit_diagonal=True)
    return m.identity(vectors, vectors.shape[-2], count) - m.product(vectors, weights)


def householder_product(a: ArrayLike, taus: ArrayLike) -> Array:
    """The product of the reflections in `a`, cut to the shape of `a`, which has no more columns than rows."""
    a = m.matrices("householder_product", a)
    if a.shape[-1] > a.shape[-2]:
        raise ShapeError(f"householder_product needs no more columns than rows, but got {a.type}.")
    return leading_columns(a, taus, a.shape[-1])


def ormqr(a: ArrayLike, taus: ArrayLike, c: ArrayLike, *, left: bool = True, transpose: bool = False) -> Array:
    """`Q @ c`, or if not `left`, `c @ Q`. Q is the product of the reflections in `a`, or its conjugate `transpose`."""
    c = m.matrices("ormqr", c)
    if not left:
        return m.adjoint(ormqr(a, taus, m.adjoint(c), transpose=not transpose))
    vectors, triangle, scales = _reflectors("ormqr", a, taus)
    weights = m.product(m.adjoint(vectors), c)
    options = {"left_side": True, "unit_diagonal": True, "transpose_a": transpose, "conjugate_a": transpose}
    weights = triangular_solve(triangle, weights if transpose else scales * weights, **options)
    return c - m.product(vectors, m.conjugate(scales) * weights if transpose else weights)


def packed_qr(a: Array, pivoting: bool = False) -> list[Array]:
    """R with the reflections beneath it, their scales, and with `pivoting` the order of the columns."""
    packed, taus, *order = (lapack.geqp3_p if pivoting else lapack.geqrf_p).bind(m.transposed(a))
    return [m.transposed(packed), taus, *[x - 1 for x in order]]


def qr(x: ArrayLike, *, pivoting: bool = False, full_matrices: bool = True, use_magma: bool | None = None) -> Any:
    """Q with orthonormal columns and an upper triangular R whose product is `x`.

    With `pivoting`, which only the CPU has, a third result gives the order of the columns of `x` in that product.
    """
    a = m.matrices("qr", x)
    rows, columns = a.shape[-2:]
    rank = rows if full_matrices else min(rows, columns)

    def factorize(a: Array) -> list[Array]:
        packed, taus, *order = packed_qr(a, pivoting)
        if pivoting and not rows:
            order = [basics.broadcast_to(m.indices(columns), order[0].shape)]
        return [leading_columns(packed, taus, rank), m.upper(packed[..., :rank, :]), *order]

    def rule(a: Array, a_dot: Array) -> Any:
        if rank > columns:
            raise NotImplementedError(f"A full QR of {a.type} has no derivative: its last columns are not unique.")
        q, r, *order = results = qr(a, pivoting=pivoting, full_matrices=full_matrices)
        if pivoting:
            picks = basics.broadcast_to(order[0][..., None, :], a.shape)
            a, a_dot = (take_along(y, picks, a.ndim - 1) for y in (a, a_dot))
        if rows < columns:
            return results, [*jvp_flat(_wide_qr, [a], [a_dot])[1], *[None] * pivoting]
        moved = triangular_solve(r, a_dot)
        inner = m.product(m.adjoint(q), moved)
        # The rotation of Q is skew, and what it leaves of the change must be upper triangular with a real diagonal.
        below = m.lower(m.where(m.band(inner) == 0, inner / 2, inner))
        stretch = inner - (below - m.adjoint(below))
        return results, [moved - m.product(q, stretch), m.product(stretch, r), *[None] * pivoting]

    return tuple(m.with_derivative(factorize, rule, a))


def _wide_qr(a: Array) -> list[Array]:
    q, r = qr(a[..., : a.shape[-2]])
    return [q, movement.concatenate([r, m.product(m.adjoint(q), a[..., a.shape[-2] :])], a.ndim - 1)]


def _reflection(column: Array, first: Array) -> tuple[Array, Array, Array]:
    """The vector and scale that zero `column` below row `first`, and the real number that they leave in that row."""
    rows, axes = m.indices(column.shape[-2])[:, None], (column.ndim - 2,)
    head, tail = dynamic_index_in_dim(column, first, column.ndim - 2), m.where(rows > first, column, 0)
    sizes = m.where(rows >= first, abs(column), 0)
    largest = lax.stop_gradient(reductions.reduce_max(sizes, axes)[..., None])
    largest = m.where(largest == 0, 1, largest)
    length = largest * lax.sqrt(basics.reduce_sum(lax.square(sizes / largest), axes)[..., None])
    is_done = reductions.reduce_and(tail == 0, axes)[..., None] & (head == m.real(head))
    left = m.where(is_done, head, basics.convert(m.where(m.real(head) < 0, length, -length), column.dtype))
    vector = m.where(rows == first, 1, tail / m.where(is_done, 1, head - left))
    return vector, (left - head) / m.where(is_done, 1, left), left


def hessenberg(a: ArrayLike) -> tuple[Array, Array]:
    """A similar matrix that is zero below its first subdiagonal, with the reflections there instead; and the scales."""
    a = m.matrices("hessenberg", a, square=True)
    size = a.shape[-1]
    if size < 2:
        return a, basics.zeros(a.type.with_shape((*a.shape[:-2], 0)))
    columns = m.indices(size)

    def step(a: Array, j: Array) -> tuple[Array, Array]:
        vector, tau, left = _reflection(dynamic_index_in_dim(a, j, a.ndim - 1), j + 1)
        reflected = a - tau * m.product(a, vector) * m.adjoint(vector)
        reflected = reflected - m.conjugate(tau) * vector * m.product(m.adjoint(vector), reflected)
        stored = m.where(columns[:, None] > j + 1, vector, m.where(columns[:, None] > j, left, a))
        return m.where(columns > j, reflected, m.where(columns == j, stored, a)), tau[..., 0, 0]

    a, taus = scan(step, a, columns[:-1])
    return a, basics.move_axis(taus, 0, taus.ndim - 1)


def tridiagonal(a: ArrayLike, *, lower: bool = True) -> tuple[Array, Array, Array, Array]:
    """Makes a Hermitian matrix tridiagonal, from one triangle. Returns the matrix with the reflections in that
    triangle, the diagonal, the one beside it, and the scales."""
    a = m.matrices("tridiagonal", a, square=True)
    if not lower:
        packed, *vectors = tridiagonal(a[..., ::-1, ::-1])
        return packed[..., ::-1, ::-1], *(x[..., ::-1] for x in vectors)  # type: ignore[return-value]

    def with_real_diagonal(x: Array) -> Array:
        return m.where(m.band(x) == 0, basics.convert(m.real(x), x.dtype), x)

    packed, taus = hessenberg(with_real_diagonal(m.where(m.band(a) > 0, m.adjoint(a), a)))
    diagonals = (m.real(m.diagonal(x)) for x in (packed, packed[..., 1:, :]))
    return m.where(m.band(a) > 0, a, with_real_diagonal(packed)), *diagonals, taus  # type: ignore[return-value]
