"""Factorisations and spectra."""

from typing import Any, NamedTuple

from ofx import lax
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.linalg import matrices as m
from ofx.lax.linalg.householder import packed_qr
from ofx.lax.linalg.spectral import hermitian_eigen
from ofx.numpy.indexing import take_along_axis
from ofx.numpy.promotion import inexact


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def cholesky(a: ArrayLike, *, upper: bool = False, symmetrize_input: bool = True) -> Array:
    """The lower, or `upper`, triangular factor of a Hermitian matrix. It is NaN unless that is positive definite."""
    factor = lax.linalg.cholesky(inexact(a), symmetrize_input=symmetrize_input)
    return m.adjoint(factor) if upper else factor


def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """An orthonormal Q and an upper triangular R, "reduced" or "complete"; R alone ("r"); or LAPACK's form ("raw")."""
    if mode not in ("reduced", "full", "complete", "r", "raw"):
        raise ValueError(f'mode is "reduced", "complete", "r" or "raw", not {mode!r}.')
    if mode == "raw":
        packed, taus = packed_qr(m.matrices("qr", inexact(a)))
        return QRResult(m.transposed(packed), taus)
    result = QRResult(*lax.linalg.qr(inexact(a), full_matrices=mode == "complete"))
    return result.R if mode == "r" else result


def _is_lower(triangle: str | None) -> bool:
    if triangle not in (None, "L", "U"):
        raise ValueError(f'UPLO is "L" or "U", not {triangle!r}.')
    return triangle != "U"


def eigh(a: ArrayLike, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    """The rising eigenvalues of a Hermitian matrix, and its eigenvectors as columns."""
    return EighResult(*hermitian_eigen(inexact(a), _is_lower(UPLO), symmetrize_input, vectors=True))


def eigvalsh(a: ArrayLike, UPLO: str | None = "L", *, symmetrize_input: bool = True) -> Array:
    """The rising eigenvalues of a Hermitian matrix."""
    return hermitian_eigen(inexact(a), _is_lower(UPLO), symmetrize_input, vectors=False)[0]


def eig(a: ArrayLike) -> EigResult:
    """The eigenvalues of a square matrix, and its eigenvectors as columns. Both are always complex."""
    return EigResult(*lax.linalg.eig(inexact(a), compute_left_eigenvectors=False))


def eigvals(a: ArrayLike) -> Array:
    """The eigenvalues of a square matrix, which are always complex."""
    return lax.linalg.eig(inexact(a), compute_left_eigenvectors=False, compute_right_eigenvectors=False)[0]


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
) -> Any:
    """U, the falling singular values S, and Vh, for which `(U * S) @ Vh == a`; or without `compute_uv`, S alone."""
    if not hermitian:
        options: dict[str, Any] = {"full_matrices": full_matrices, "compute_uv": compute_uv}
        result = lax.linalg.svd(inexact(a), subset_by_index=subset_by_index, **options)
        return SVDResult(*result) if compute_uv else result
    basis, values = lax.linalg.eigh(inexact(a), subset_by_index=subset_by_index)
    order = (-abs(values)).argsort(-1)
    values, u = take_along_axis(values, order, -1), take_along_axis(basis, order[..., None, :], -1)
    return SVDResult(u, abs(values), m.adjoint(m.where(values[..., None, :] < 0, -u, u))) if compute_uv else abs(values)


def svdvals(x: ArrayLike, /) -> Array:
    """The falling singular values."""
    return svd(x, compute_uv=False)
