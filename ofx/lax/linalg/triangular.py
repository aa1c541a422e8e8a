"""Solving triangular and tridiagonal systems."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir.types import ArrayType
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.core.tracing.jvp import add_tangents
from ofx.core.tracing.primitive import Batched, Linear, Tangent
from ofx.lax.control.iteration import scan
from ofx.lax.linalg import lapack, unrolled
from ofx.lax.linalg import matrices as m
from ofx.lax.primitives import movement, reductions
from ofx.lax.primitives.routine import Routine


class TriangularSolve(Routine):
    """The x for which `a @ x == b`, or with `transpose`, `a.mT @ x == b`. Only one triangle of `a` is read."""

    def batch_rank(self, a: ArrayType, b: ArrayType, **_: Any) -> int:  # type: ignore[override]
        return a.ndim - 2

    def infer(self, a: ArrayType, b: ArrayType, **_: Any) -> ArrayType:
        return b

    def evaluate(self, a: np.ndarray, b: np.ndarray, *, lower: bool, transpose: bool, unit: bool) -> np.ndarray:
        if not unit and (is_denormal := lapack.has_denormal_size(a.diagonal(0, -2, -1))).any():
            scales = lapack.lifts(is_denormal, a.dtype)[..., None]
            a, b = a * (scales.mT if transpose else scales), b * scales
        if b.size and lapack.is_worth_vectorizing(a):
            return unrolled.triangular_solve(unrolled.NUMPY, a, b, lower=lower, transpose=transpose, unit=unit)
        x, trsm = np.empty(b.shape, b.dtype), lapack.function("trsm", a.dtype)
        for at in np.ndindex(a.shape[:-2]) if b.size else ():
            # BLAS sees the transposes, so it solves from the right.
            x[at] = trsm(1, a[at].T, b[at].T, side=1, lower=not lower, trans_a=transpose, diag=unit).T
        return x

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent], **params: Any) -> tuple[Array, Tangent]:
        (a, b), (a_dot, b_dot) = primals, tangents
        x = self.bind(a, b, **params)
        if a_dot is not None:
            a_dot = m.transposed(a_dot) if params["transpose"] else a_dot
            is_lower = params["lower"] != params["transpose"]
            b_dot = add_tangents(b_dot, -m.triangle_times(a_dot, x, is_lower=is_lower, strict=params["unit"]))
        return x, None if b_dot is None else self.bind(a, b_dot, **params)

    def transpose(self, cotangent: Array, a: Any, b: Any, *, transpose: bool, **params: Any) -> list[Tangent]:
        if isinstance(a, Linear):
            return super().transpose()
        return [None, self.bind(a, cotangent, transpose=not transpose, **params)]

    def batch(self, a: Batched, b: Batched, **params: Any) -> Batched:  # type: ignore[override]
        if a.axis is not None or b.axis is None:
            return super().batch(a, b, **params)
        # With one matrix, the examples are just more columns.
        last = b.value.ndim - 1
        columns = basics.move_axis(b.value, b.axis, last)
        solved = self.bind(a.value, movement.collapse(columns, last - 1), **params)
        return Batched(movement.reshape(solved, columns.shape), last)

    def expand(self, a: Array, b: Array, **params: Any) -> Any:
        if not b.size:
            return b
        fuses = a.shape[-1] <= lapack.MAX_FUSED
        return unrolled.triangular_solve(unrolled.TRACED, a, b, **params) if fuses else NotImplemented


trsm_p = TriangularSolve("trsm")


def triangular_solve(
    a: ArrayLike,
    b: ArrayLike,
    *,
    left_side: bool = False,
    lower: bool = False,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """The x for which `x @ a == b`, or on the `left_side`, `a @ x == b`. Only one triangle of `a` is read."""
    a, given = m.matrices("triangular_solve", a, square=True), as_array(b)
    is_vector = given.ndim == a.ndim - 1
    b = given[..., None] if is_vector else given if left_side or given.ndim < 2 else m.transposed(given)
    if b.shape[:-1] != a.shape[:-1]:
        raise ShapeError(f"triangular_solve cannot solve {a.type} for {given.type}.")
    if b.dtype != a.dtype:
        raise DTypeError(f"triangular_solve needs one dtype, but got {a.type} and {given.type}.")
    params = {"lower": bool(lower), "transpose": bool(transpose_a) == bool(left_side), "unit": bool(unit_diagonal)}
    x = trsm_p.bind(m.conjugate(a) if conjugate_a else a, basics.convert(b, b.dtype), **params)
    return x[..., 0] if is_vector else x if left_side else m.transposed(x)


def tridiagonal_solve(dl: Array, d: Array, du: Array, b: Array, *, perturb_singular: bool = False) -> Array:
    """Solves for the columns of `b`, with pivoting. The matrix has `d` on its diagonal, `dl[1:]` below and `du[:-1]`
    above. With `perturb_singular`, a pivot that is lost in rounding is replaced by a small one."""
    bands, b = [as_array(x) for x in (dl, d, du)], m.matrices("tridiagonal_solve", b)
    if any(not x.type.matches(b.type.with_shape(b.shape[:-1])) for x in bands):
        raise ShapeError(f"tridiagonal_solve cannot solve the diagonals {[x.type for x in bands]} for {b.type}.")
    if not b.size:
        return b
    dl, d, du, b = (basics.move_axis(x, b.ndim - 2, 0) for x in (*[x[..., None] for x in bands], b))
    zero = basics.zeros(d[:1].type)
    dl, du = movement.concatenate([dl[1:], zero], 0), movement.concatenate([du[:-1], zero], 0)
    smallest = reductions.reduce_max(abs(dl) + abs(d) + abs(du), (0,)) * float(np.finfo(b.dtype).eps)
    smallest = m.where(smallest == 0, math.sqrt(np.finfo(b.dtype).tiny), smallest)

    def eliminate(carried: Any, following: Any) -> Any:
        row = (*carried[:2], zero[0], carried[2])
        swaps = abs(following[0]) > abs(row[0])
        pivot, other = ([m.where(swaps, x, y) for x, y in zip(*pair)] for pair in ((following, row), (row, following)))
        if perturb_singular:
            pivot[0] = m.where(abs(pivot[0]) < smallest, basics.convert(smallest, b.dtype), pivot[0])
        return tuple(x - other[0] / pivot[0] * y for x, y in zip(other[1:], pivot[1:])), pivot

    def substitute(later: Any, row: Any) -> Any:
        x = (row[3] - row[1] * later[0] - row[2] * later[1]) / row[0]
        return (x, later[0]), x

    # A row of zeros at the end lets the last step be like the others.
    rest = [movement.concatenate([x[1:], basics.zeros(x[:1].type)], 0) for x in (d, du, b)]
    rows = scan(eliminate, (d[0], du[0], b[0]), (dl, *rest))[1]
    solution = scan(substitute, (basics.zeros(b[0].type),) * 2, rows, reverse=True)[1]
    return basics.move_axis(solution, 0, b.ndim - 2)
