"""The factorisations that libraries provide, exactly as LAPACK defines them, and without derivatives.

Matrices are column-major: the last axis of an operand or result runs down a column. A result called `status` is zero
where all went well. On the CPU these are SciPy's LAPACK, which is imported at first use.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.linalg import jacobi, unrolled
from ofx.lax.primitives.fourier import complex_dtype
from ofx.lax.primitives.routine import Routine

# The largest matrices that compiled code, and that NumPy, factorise element by element.
MAX_FUSED, _MAX_VECTORIZED = 4, 12
STATUS = ArrayType((), dtypes.int32)


@cache
def function(name: str, dtype: dtypes.DType) -> Any:
    from scipy.linalg import get_blas_funcs, get_lapack_funcs

    return (get_blas_funcs if name == "trsm" else get_lapack_funcs)(name, dtype=dtype)


def is_worth_vectorizing(a: np.ndarray) -> bool:
    side = max(a.shape[-2:])
    return side <= _MAX_VECTORIZED and math.prod(a.shape[:-2]) > side**3


def denormal_lift(dtype: dtypes.DType) -> float:
    """A power of two that makes every denormal normal. OpenBLAS multiplies by reciprocals, which a denormal lacks."""
    return 2 / float(np.finfo(dtype).eps)


def has_denormal_size(x: np.ndarray) -> np.ndarray:
    return (abs(x) < np.finfo(x.dtype).tiny) & (x != 0)


def lifts(needed: np.ndarray, dtype: dtypes.DType) -> np.ndarray:
    return np.where(needed, denormal_lift(dtype), 1).astype(dtypes.real_part(dtype))


class Factorization(Routine):
    """`types` maps one matrix's type to those of its results, and `factorize` the matrix itself to their values."""

    multiple_results = True

    def __init__(
        self,
        name: str,
        types: Callable[..., Sequence[ArrayType]],
        factorize: Callable[..., Sequence[Any]],
        by_elements: Callable[[unrolled.Operations, Any], list[Any]] | None = None,
    ) -> None:
        super().__init__(name)
        self.types, self.factorize, self.by_elements = types, factorize, by_elements

    def batch_rank(self, a: ArrayType, **_: Any) -> int:  # type: ignore[override]
        return a.ndim - 2

    def infer(self, a: Any, **params: Any) -> list[ArrayType]:
        types = self.types(ArrayType(a.shape[-2:], a.dtype), **params)
        return [type.with_shape(a.shape[:-2] + type.shape) for type in types]

    def evaluate(self, a: np.ndarray, **params: Any) -> list[np.ndarray]:
        if a.size and self.by_elements and is_worth_vectorizing(a):
            return self.by_elements(unrolled.NUMPY, a)
        results = [np.zeros(type.shape, type.dtype) for type in self.infer(a, **params)]
        for at in np.ndindex(a.shape[:-2]) if a.size else ():
            for result, value in zip(results, self.factorize(a[at].T, **params), strict=True):
                result[at] = getattr(value, "T", value)
        return results

    def expand(self, a: Array, **params: Any) -> Any:
        if not a.size:
            return list(map(basics.zeros, self.infer(a, **params)))
        if self.by_elements and max(a.shape[-2:]) <= MAX_FUSED:
            return self.by_elements(unrolled.TRACED, a)
        return NotImplemented


class Spectrum(Factorization):
    """`by_rotations` serves tiny real matrices. Its vectors have other signs than LAPACK's, so a CPU keeps those."""

    def __init__(
        self,
        name: str,
        types: Callable[..., Sequence[ArrayType]],
        factorize: Callable[..., Sequence[Any]],
        by_rotations: Callable[[Array, bool], list[Array]],
    ) -> None:
        super().__init__(name, types, factorize)
        self.by_rotations = by_rotations

    def expand(self, a: Array, *, vectors: bool) -> Any:  # type: ignore[override]
        if a.size and not vectors and a.shape[-1] <= jacobi.MAX_ROWS and a.dtype not in dtypes.COMPLEX:
            return self.by_rotations(a, False)
        return super().expand(a, vectors=vectors)


def _vector(a: ArrayType, dtype: dtypes.DType) -> ArrayType:
    return ArrayType((min(a.shape),), dtype)


def _potrf(a: np.ndarray) -> Any:
    """The factor in the upper triangle, from that of `a`; and the status."""
    return function("potrf", a.dtype)(a, lower=False, clean=False)


def _getrf(a: np.ndarray) -> Any:
    """Both factors in one matrix, and the row that each was swapped with, counted from 1."""
    both, pivots, _ = function("getrf", a.dtype)(a)
    if has_denormal_size(both.diagonal()).any():  # Scaling columns changes neither the pivots nor L.
        scales = lifts(abs(a).max(0) < np.sqrt(np.finfo(a.dtype).max), a.dtype)
        both, pivots, _ = function("getrf", a.dtype)(a * scales)
        both = np.tril(both, -1) + np.triu(both) / scales
    return both, pivots + 1


def _workspace(a: np.ndarray) -> int:
    """Room for blocks of 64 columns. With SciPy's default, LAPACK would work a column at a time."""
    return 66 * (a.shape[1] + 1)


def _geqrf(a: np.ndarray) -> Any:
    """R with the reflectors beneath it, and their scales."""
    return function("geqrf", a.dtype)(a, lwork=_workspace(a))[:2]


def _geqp3(a: np.ndarray) -> Any:
    """As geqrf, and the order of the columns, counted from 1."""
    packed, order, scales, *_ = function("geqp3", a.dtype)(a, lwork=_workspace(a))
    return packed, scales, order


def eigen_dtype(dtype: dtypes.DType, vectors: bool) -> dtypes.DType:
    """For eigenvalues alone LAPACK iterates on squares, which underflow in single precision even for zeros and ones."""
    return dtype if vectors else np.promote_types(dtype, dtypes.float64)


def _syevd(a: np.ndarray, *, vectors: bool) -> Any:
    """Rising eigenvalues from the upper triangle, the vectors if they are wanted, and the status."""
    name = "heevd" if a.dtype in dtypes.COMPLEX else "syevd"
    values, basis, status = function(name, eigen_dtype(a.dtype, vectors))(a, compute_v=vectors, lower=False)
    return values, *[basis] * vectors, status


def _gesvd(a: np.ndarray, *, vectors: bool) -> Any:
    """Falling singular values of a square matrix, U and V if they are wanted, and the status."""
    room = function("gesdd_lwork", a.dtype)(*a.shape, compute_uv=vectors)[0]
    # In single precision the size comes back rounded, perhaps down.
    u, values, vh, status = function("gesdd", a.dtype)(a, compute_uv=vectors, lwork=int(room.real * 1.001) + 1)
    return values, *[u, vh.conj().T] * vectors, status


def _geev(a: np.ndarray, *, left: bool, right: bool) -> Any:
    """Eigenvalues, the vectors that are wanted, and the status. A real matrix's conjugate pairs share two columns."""
    geev = function("geev", a.dtype)
    *values, lefts, rights, status = geev(a, compute_vl=left, compute_vr=right, lwork=2 * _workspace(a))
    return values[0] + 1j * values[1] if len(values) == 2 else values[0], *[lefts] * left, *[rights] * right, status


def _gees(a: np.ndarray) -> Any:
    """The Schur form, its vectors, and the status."""
    form, *_, basis, _, status = function("gees", a.dtype)(lambda *_: None, a, lwork=_workspace(a))
    return form, basis, status


potrf_p = Factorization("potrf", lambda a: [a, STATUS], _potrf, unrolled.cholesky)
getrf_p = Factorization("getrf", lambda a: [a, _vector(a, dtypes.int32)], _getrf, unrolled.lu)
geqrf_p = Factorization("geqrf", lambda a: [a, _vector(a, a.dtype)], _geqrf)
geqp3_p = Factorization("geqp3", lambda a: [a, _vector(a, a.dtype), ArrayType(a.shape[:1], dtypes.int32)], _geqp3)
syevd_p = Spectrum(
    "syevd", lambda a, vectors: [_vector(a, dtypes.real_part(a.dtype)), *[a] * vectors, STATUS], _syevd, jacobi.eigh
)
gesvd_p = Spectrum(
    "gesvd", lambda a, vectors: [_vector(a, dtypes.real_part(a.dtype)), *[a, a] * vectors, STATUS], _gesvd, jacobi.svd
)
geev_p = Factorization(
    "geev", lambda a, left, right: [_vector(a, complex_dtype(a.dtype)), *[a] * (left + right), STATUS], _geev
)
gees_p = Factorization("gees", lambda a: [a, a, STATUS], _gees)
