"""Which factorisations and solves have kernels of their own, which hold each matrix in shared memory."""

import math
from collections.abc import Sequence
from typing import Any

from ofx.compiler.passes.simplify import Simplifier
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Params, Primitive
from ofx.lax.linalg import jacobi, lapack
from ofx.lax.linalg.cholesky_lu import Triangles
from ofx.lax.linalg.triangular import trsm_p

# What every card lets a block declare, less a little for what goes beside the matrices.
TILE_BYTES = 45_000
# Up to this many bytes in a column, and so many columns, one thread solves for a column.
_COLUMN_BYTES, _MOST_COLUMNS = 64, 16
# A matrix of up to this many bytes fits in a thread's registers.
_THREAD_BYTES = 576
# The library's batched functions give a matrix about one block, so they win from one matrix for this many rows.
_ROWS_PER_MATRIX = 64
_LARGEST_BATCHED_SVD = 32


class Substitute(Primitive):
    """As `trsm_p`, once for each of `triangles`, which have its `lower`, `transpose` and `unit`."""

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


def lower_routine(
    trace: Simplifier, target: Target, primitive: Primitive, operands: Sequence[Array], params: Params
) -> Any:
    """The results, or None if `primitive` is to be a step as it is. Complex routines are others by now."""
    if not (found := kernel_for(target, primitive, [x.type for x in operands], params)):
        return primitive.compose(*operands, **params) if isinstance(primitive, Triangles) else None
    kernel, params = found
    if isinstance(primitive, lapack.Spectrum) and operands[0].shape[-1] <= jacobi.MAX_ROWS:
        return primitive.by_rotations(operands[0], params["vectors"])
    if kernel is substitute_p and has_thread_for_each_side(operands[1].type):
        # Solving with an LU or a Cholesky factor takes two triangles of one matrix, which is then read once.
        first = trace.producer(operands[1], substitute_p)
        if first and first.inputs[0] is trace.value_of(operands[0]) and len(first.params["triangles"]) == 1:
            return kernel.bind(*trace.operands_of(first), triangles=first.params["triangles"] + params["triangles"])
    return None if kernel is primitive else kernel.bind(*operands, **params)


def kernel_for(
    target: Target, primitive: Primitive, operands: Sequence[ArrayType], params: Params
) -> tuple[Primitive, Params] | None:
    """The kernel that takes the place of a routine, and its parameters."""
    if isinstance(primitive, Triangles) and _fits(target, operands[0]):
        return primitive, params
    if primitive is trsm_p and _fits(target, operands[0]):
        return substitute_p, {"triangles": ((params["lower"], params["transpose"], params["unit"]),)}
    if isinstance(primitive, lapack.Spectrum):
        (a,), symmetric, vectors = operands, primitive is lapack.syevd_p, params["vectors"]
        is_complex = a.dtype in dtypes.COMPLEX
        if _fits(target, a, 1 + vectors * (1 if symmetric else 2)) and (symmetric or not is_complex):
            return jacobi_p if vectors or is_complex else bisection_p, {"symmetric": symmetric, "vectors": vectors}
    return None


def has_thread_for_each_side(b: ArrayType) -> bool:
    """Whether a solve for these right sides is small enough for that."""
    rows, columns = b.shape[-2:]
    return rows * b.dtype.itemsize <= _COLUMN_BYTES and columns <= _MOST_COLUMNS


def has_thread_for_each_matrix(a: ArrayType) -> bool:
    return a.shape[-1] ** 2 * a.dtype.itemsize <= _THREAD_BYTES


def are_many(count: int, side: int) -> bool:
    """Whether the library should take a batch in one call."""
    return count > 1 and count * _ROWS_PER_MATRIX >= side


def has_batched_svd(count: int, side: int) -> bool:
    return count > 1 and side <= _LARGEST_BATCHED_SVD


def _fits(target: Target, a: ArrayType, tiles: int = 1) -> bool:
    return target.has_algorithms and a.shape[-1] <= math.isqrt(TILE_BYTES // (tiles * a.dtype.itemsize)) - 2
