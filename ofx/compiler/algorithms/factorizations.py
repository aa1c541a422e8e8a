"""Which factorisations and solves have kernels of their own, which hold each matrix in shared memory."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ofx.compiler.target import Target
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Params, Primitive
from ofx.kernel.sizes import ceil_div
from ofx.lax.linalg import jacobi, lapack
from ofx.lax.linalg import matrices as m
from ofx.lax.linalg.cholesky_lu import Triangles, cholesky_p
from ofx.lax.linalg.triangular import trsm_p
from ofx.lax.primitives.movement import pad_in_dim

# What every card lets a block declare, less a little for what goes beside the matrices.
TILE_BYTES = 45_000
_MOST_BLOCKS = 5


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
    if primitive is cholesky_p and (rows := _block_rows(target, operands[0])):
        return _cholesky_by_blocks(operands[0], rows, **params)
    if isinstance(primitive, Triangles):
        return None if _has_kernel(target, operands[0]) else primitive.compose(*operands, **params)
    if primitive is trsm_p and _has_kernel(target, operands[0]):
        return substitute_p.bind(*operands, **params)
    if primitive is trsm_p and (rows := _block_rows(target, operands[0])):
        return _solve_by_blocks(operands[0], operands[1], rows, **params)
    if isinstance(primitive, lapack.Spectrum):
        return _lower_spectrum(target, primitive, *operands, **params)
    return None


def _most_rows(a: Array, tiles: int = 1) -> int:
    return math.isqrt(TILE_BYTES // (tiles * a.itemsize)) - 2


def _has_kernel(target: Target, a: Array, tiles: int = 1) -> bool:
    return target.has_algorithms and a.shape[-1] <= _most_rows(a, tiles)


def _block_rows(target: Target, a: Array) -> int | None:
    """The rows of a block, if several matrices are a few times too large for a kernel. One alone suits the library."""
    size = a.shape[-1]
    blocks = ceil_div(size, _most_rows(a))
    is_suited = target.has_algorithms and not target.any_size and a.size > size * size and 1 < blocks <= _MOST_BLOCKS
    return ceil_div(size, blocks) if is_suited else None


def _cholesky_by_blocks(a: Array, rows: int, *, symmetrize: bool) -> Array:
    rest, size, strips = m.hermitian_part(a) if symmetrize else a, a.shape[-1], []
    while rest.shape[-1] > rows:
        corner = cholesky_p.bind(rest[..., :rows, :rows], symmetrize=False)
        beside = trsm_p.bind(corner, m.transposed(rest[..., rows:, :rows]), lower=True, transpose=False, unit=False)
        strips.append(m.joined([corner, m.transposed(beside)], -2))
        rest = rest[..., rows:, rows:] - m.product(m.transposed(beside), beside)
    strips.append(cholesky_p.bind(rest, symmetrize=False))
    factor = m.joined([pad_in_dim(strip, 0, a.ndim - 2, size - strip.shape[-2], 0) for strip in strips], -1)
    # A failure anywhere reaches the last element.
    return m.lower(m.nan_unless(strips[-1][..., -1, -1] > 0, factor))


def _solve_by_blocks(a: Array, b: Array, rows: int, *, lower: bool, transpose: bool, unit: bool) -> Array:
    solve, parts = partial(trsm_p.bind, lower=lower, transpose=transpose, unit=unit), []
    is_downward = lower != transpose
    now, later = (slice(rows), slice(rows, None)) if is_downward else (slice(-rows, None), slice(-rows))
    while a.shape[-1] > rows:
        parts.append(solve(a[..., now, now], b[..., now, :]))
        beside = m.transposed(a[..., now, later]) if transpose else a[..., later, now]
        a, b = a[..., later, later], b[..., later, :] - m.product(beside, parts[-1])
    parts.append(solve(a, b))
    return m.joined(parts if is_downward else parts[::-1], -2)


def _lower_spectrum(target: Target, primitive: lapack.Spectrum, a: Array, *, vectors: bool) -> list[Array] | None:
    symmetric = primitive is lapack.syevd_p
    if not _has_kernel(target, a, 1 + vectors * (1 if symmetric else 2)):
        return None
    if a.shape[-1] <= jacobi.MAX_ROWS:
        return primitive.by_rotations(a, vectors)
    return (jacobi_p if vectors else bisection_p).bind(a, symmetric=symmetric, vectors=vectors)
