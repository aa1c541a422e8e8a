"""Which factorisations and solves have kernels of their own, which hold each matrix in shared memory."""

import math
from collections.abc import Sequence
from typing import Any

from ofx.compiler.target import Target
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Params, Primitive
from ofx.lax.linalg import jacobi, lapack
from ofx.lax.linalg.cholesky_lu import Triangles
from ofx.lax.linalg.triangular import trsm_p

# What every card lets a block declare, less a little for what goes beside the matrices.
TILE_BYTES = 45_000


class Substitute(Primitive):
    """As `trsm_p`."""

    is_routine = True

    def infer(self, a: ArrayType, b: ArrayType, **_: Any) -> ArrayType:
        return b


class Diagonalize(Primitive):
    """As `syevd_p` if the matrices are `symmetric`, and otherwise as `gesvd_p`."""

    is_routine = True
    multiple_results = True

    def infer(self, a: ArrayType, *, symmetric: bool, vectors: bool) -> list[ArrayType]:
        return (lapack.syevd_p if symmetric else lapack.gesvd_p).infer(a, vectors=vectors)


substitute_p = Substitute("substitute")
bisection_p, jacobi_p = Diagonalize("bisection"), Diagonalize("jacobi")


def lower_routine(target: Target, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
    """The results, or None if `primitive` is to be a step as it is. Complex routines are others by now."""
    if isinstance(primitive, Triangles):
        return None if _has_kernel(target, operands[0]) else primitive.compose(*operands, **params)
    if primitive is trsm_p and _has_kernel(target, operands[0]):
        return substitute_p.bind(*operands, **params)
    if isinstance(primitive, lapack.Spectrum):
        return _lower_spectrum(target, primitive, *operands, **params)
    return None


def _most_rows(a: Array, tiles: int = 1) -> int:
    return math.isqrt(TILE_BYTES // (tiles * a.itemsize)) - 2


def _has_kernel(target: Target, a: Array, tiles: int = 1) -> bool:
    return target.has_algorithms and a.shape[-1] <= _most_rows(a, tiles)


def _lower_spectrum(target: Target, primitive: lapack.Spectrum, a: Array, *, vectors: bool) -> list[Array] | None:
    symmetric = primitive is lapack.syevd_p
    if not _has_kernel(target, a, 1 + vectors * (1 if symmetric else 2)):
        return None
    if a.shape[-1] <= jacobi.MAX_ROWS:
        return primitive.by_rotations(a, vectors)
    return (jacobi_p if vectors else bisection_p).bind(a, symmetric=symmetric, vectors=vectors)
