"""Factorisations and spectra."""

from typing import Any

import ofx.numpy as jnp
from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.linalg import matrices as m
from ofx.lax.linalg.spectral import hermitian_eigen
from ofx.lax.primitives.fourier import complex_dtype
from ofx.numpy.promotion import inexact, promote_inexact


def cholesky(a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The upper, or `lower`, triangular factor of a Hermitian matrix, of which only that triangle is read."""
    x = m.matrices("cholesky", inexact(a), square=True)
    return jnp.linalg.cholesky(x if lower else m.adjoint(x), upper=not lower, symmetrize_input=False)


def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """The Cholesky factor and `lower`, as `cho_solve` takes them."""
    return cholesky(a, lower), lower


def lu_factor(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, Array]:
    """L and U in one matrix, and the pivots, as `lu_solve` takes them."""
    return lax.linalg.lu(inexact(a))[:2]


def lu(a: ArrayLike, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """A permutation P, a unit lower triangle L and an upper one U, whose product is `a`; or `P @ L` and U."""
    both, _, order = lax.linalg.lu(inexact(a))
    rows, rank = both.shape[-2], min(both.shape[-2:])
    p = (m.indices(rows)[:, None] == order[..., None, :]).astype(m.real(both).dtype)
    left, right = m.lower(both[..., :rank], -1) + m.identity(both, rows, rank), m.upper(both[..., :rank, :])
    return (jnp.take_along_axis(left, order.argsort(-1)[..., None], -2), right) if permute_l else (p, left, right)


def qr(
    a: ArrayLike,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Array, ...]:
    """Q and R, "full" or "economic", or R alone ("r"). `pivoting`, on the CPU, adds the order of the columns."""
    if mode not in ("full", "economic", "r"):
        raise ValueError(f'mode is "full", "economic" or "r", not {mode!r}.')
    factors = lax.linalg.qr(inexact(a), pivoting=pivoting, full_matrices=mode != "economic")
    return factors[1:] if mode == "r" else factors


def qr_multiply(
    a: ArrayLike,
    c: ArrayLike,
    mode: str = "right",
    pivoting: bool = False,
    conjugate: bool = False,
    overwrite_a: bool = False,
    overwrite_c: bool = False,
) -> tuple[Array, ...]:
    """An economic `qr`, with `c @ Q` ("right") or `Q @ c` ("left") in place of Q, which it may `conjugate` first."""
    if mode not in ("left", "right"):
        raise ValueError(f'mode is "left" or "right", not {mode!r}.')
    q, *rest = qr(a, mode="economic", pivoting=pivoting)
    q = q.conj() if conjugate else q
    left, right = (q, c) if mode == "left" else (c, q)
    return jnp.matmul(left, right, precision="highest"), *rest


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """U, the falling singular values and the conjugate transpose of V; or without `compute_uv`, the values alone."""
    return lax.linalg.svd(inexact(a), full_matrices=full_matrices, compute_uv=compute_uv)


def eigh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    turbo: bool = True,
    eigvals: tuple[int, int] | None = None,
    type: int = 1,
    check_finite: bool = True,
) -> Any:
    """The rising w, and the v, for which `a @ v == w * b @ v`. Both are Hermitian, and `b` is positive definite.

    `eigvals` has the positions of the first and the last that are wanted.
    """
    if type != 1:
        raise NotImplementedError(f"eigh solves problems of type 1, not of type {type}.")
    x = inexact(a)
    if b is not None:
        x, metric = jnp.broadcast_arrays(*promote_inexact(x, b))
        factor = lax.linalg.cholesky(metric)
        for _ in range(2):
            x = m.adjoint(lax.linalg.triangular_solve(factor, x, left_side=True, lower=True))
    kept = slice(None) if eigvals is None else slice(eigvals[0], eigvals[1] + 1)
    values, *bases = (result[..., kept] for result in hermitian_eigen(x, lower, True, not eigvals_only))
    if eigvals_only:
        return values
    return values, bases[0] if b is None else lax.linalg.triangular_solve(m.adjoint(factor), bases[0], left_side=True)


def eigh_tridiagonal(
    d: ArrayLike,
    e: ArrayLike,
    *,
    eigvals_only: bool = False,
    select: str = "a",
    select_range: tuple[int, int] | None = None,
    tol: Any = None,
    key: Any = None,
) -> Any:
    """`eigh` of the matrix with the diagonal `d` and `e` below it: all ("a"), or those at `select_range` ("i").

    It forms the whole matrix, and is accurate to rounding, whatever `tol` is.
    """
    d, e = promote_inexact(d, e)
    if d.ndim != 1 or e.shape != (len(d) - 1,):
        raise ShapeError(f"eigh_tridiagonal needs a vector and one that is one shorter, not {d.type} and {e.type}.")
    if select not in ("a", "i") or (select == "i" and not (select_range and 0 <= select_range[0] <= select_range[1])):
        raise ValueError(f'select is "a", or "i" with a range of positions, not {select!r} with {select_range}.')
    whole = jnp.diag(d) + jnp.diag(e, -1) + jnp.diag(e.conj(), 1)
    return eigh(whole, eigvals_only=eigvals_only, eigvals=select_range if select == "i" else None)


def hessenberg(a: ArrayLike, *, calc_q: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """An H that is zero below its first subdiagonal, and with `calc_q` the Q for which `Q @ H @ Q^H == a`."""
    packed, taus = lax.linalg.hessenberg(inexact(a))
    if not calc_q:
        return m.upper(packed, -1)
    # No reflection touches the first row, so one that does nothing stands for it.
    reflectors = jnp.roll(packed, 1, -1)
    scales = jnp.concatenate([jnp.zeros_like(m.diagonal(packed)[..., :1]), taus], -1)
    return m.upper(packed, -1), lax.linalg.householder_product(reflectors, scales)


def polar(
    a: ArrayLike, side: str = "right", *, method: str = "qdwh", eps: Any = None, max_iterations: Any = None
) -> tuple[Array, Array]:
    """A unitary U and a positive semidefinite P for which `U @ P == a`, or on the "left", `P @ U == a`, by the SVD."""
    if side not in ("left", "right") or method not in ("qdwh", "svd"):
        raise ValueError(f'polar takes a side, "left" or "right", and "qdwh" or "svd", not {side!r} and {method!r}.')
    x = m.matrices("polar", inexact(a))
    u = lax.linalg.qdwh(x)[0] if x.shape[-2] >= x.shape[-1] else m.adjoint(lax.linalg.qdwh(m.adjoint(x))[0])
    return u, m.hermitian_part(m.product(m.adjoint(u), x) if side == "right" else m.product(x, m.adjoint(u)))


def schur(a: ArrayLike, output: str = "real") -> tuple[Array, Array]:
    """T and a unitary Z for which `Z @ T @ Z^H == a`, on the CPU. Only the "complex" T is always triangular."""
    if output not in ("real", "complex"):
        raise ValueError(f'output is "real" or "complex", not {output!r}.')
    x = inexact(a)
    form, basis = lax.linalg.schur(x.astype(complex_dtype(x.dtype)) if output == "complex" else x)
    return form, basis


def rsf2csf(T: ArrayLike, Z: ArrayLike, check_finite: bool = True) -> tuple[Array, Array]:
    """The complex Schur form and its vectors, from the real ones."""
    form, basis = (m.matrices("rsf2csf", x, square=True) for x in promote_inexact(T, Z))
    if form.shape[-1] != basis.shape[-1]:
        raise ShapeError(f"rsf2csf needs matrices of one size, but got {form.type} and {basis.type}.")
    form, basis = (x.astype(complex_dtype(x.dtype)) for x in jnp.broadcast_arrays(form, basis))
    if form.shape[-1] < 2:
        return form, basis
    # The 2 by 2 blocks do not overlap, so one matrix holds the rotations of them all.
    diagonal, below, above = (form.diagonal(offset, -2, -1) for offset in (0, -1, 1))
    first, second = diagonal[..., :-1], diagonal[..., 1:]
    is_block = abs(below) > jnp.finfo(form.dtype).eps * (abs(first) + abs(second))
    shift = (first - second) / 2 + 1j * jnp.sqrt(abs(((first - second) / 2) ** 2 + above * below))
    length = jnp.hypot(abs(shift), abs(below))
    cosine, sine = jnp.where(is_block, shift / length, 1), jnp.where(is_block, below / length, 0)

    def padded(x: Array, side: tuple[int, int], filler: int) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [side], constant_values=filler)[..., None]

    bands = (
        padded(-sine, (1, 0), 0),
        padded(cosine.conj(), (0, 1), 1) * padded(cosine, (1, 0), 1),
        padded(sine, (0, 1), 0),
    )
    rotation = jnp.select([m.band(form) == offset for offset in (-1, 0, 1)], bands, 0)
    return m.upper(m.product(rotation, form, m.adjoint(rotation))), m.product(basis, m.adjoint(rotation))
