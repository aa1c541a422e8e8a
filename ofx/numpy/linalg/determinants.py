"""Determinants, whose derivatives exist for singular matrices too."""

import math
from typing import Any, NamedTuple

import numpy as np

from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.linalg import matrices as m
from ofx.lax.linalg.cholesky_lu import lu_solve
from ofx.lax.primitives.movement import pad_in_dim
from ofx.numpy.linalg.decompositions import qr, svd
from ofx.numpy.linalg.systems import inv
from ofx.numpy.promotion import doubled, inexact, restored


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _parity(pivots: Array, like: Array) -> Array:
    swaps = (pivots != m.indices(pivots.shape[-1])).sum(-1)
    return basics.convert(1 - 2 * (swaps % 2), like.dtype)


def _trace_of_solution(a: Array, b: Array) -> Array:
    return (m.transposed(inv(a)) * b).sum((-2, -1))


def slogdet(a: ArrayLike, *, method: str | None = None) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its size, which does not overflow. `method` is "lu" or "qr"."""
    if method not in (None, "lu", "qr"):
        raise ValueError(f'method is "lu" or "qr", not {method!r}.')

    def body(a: Array) -> list[Array]:
        if method == "qr":
            factors, taus = qr(a, "raw")
            sign = m.where(taus == 0, 1, -taus / m.conjugate(taus)).prod(-1)
        else:
            factors, pivots, _ = lax.linalg.lu(a)
            sign = _parity(pivots, a)
        diagonal = m.diagonal(factors)
        return [sign * lax.sign(diagonal).prod(-1) + 0, lax.log(abs(diagonal)).sum(-1)]

    def rule(a: Array, a_dot: Array) -> Any:
        result, change = slogdet(a, method=method), _trace_of_solution(a, a_dot)
        turn = (change - m.real(change)) * result.sign if a.dtype in dtypes.COMPLEX else None
        return result, [turn, m.real(change)]

    return SlogdetResult(*m.with_derivative(body, rule, m.matrices("slogdet", inexact(a), square=True)))


def _adjugate(a: Array) -> Array:
    """`det(a) * inv(a)`, also where one pivot is zero.

    The smallest pivot is swapped for one as large as any, and the Sherman-Morrison formula then undoes that.
    """
    both, pivots, order = lax.linalg.lu(a)
    diagonal, size = m.diagonal(both), a.shape[-1]
    is_least = m.indices(size) == abs(diagonal).argmin(-1)[..., None]
    scale = abs(diagonal).max(-1, keepdims=True)
    scale = basics.convert(m.where(scale == 0, 1, scale), a.dtype)
    least, others = m.where(is_least, diagonal, 0).sum(-1, keepdims=True), m.where(is_least, 1, diagonal).prod(-1)
    swapped = m.where((m.band(a) == 0) & (is_least | (diagonal == 0))[..., None], scale[..., None], both)
    inverse = lu_solve(swapped, order, m.identity(a, size, size))
    column = lax.linalg.triangular_solve(swapped, basics.convert(is_least, a.dtype), left_side=True)
    row = m.where(is_least[..., None], inverse, 0).sum(-2, keepdims=True)
    correction = ((scale - least) * (scale * column))[..., None] * row
    return (others * _parity(pivots, a))[..., None, None] * (least[..., None] * inverse + correction)


def _adjugate_tangent(a: Array, a_dot: Array) -> Array:
    """In the bases of the singular vectors, each element is a product of singular values, so nothing is divided."""
    # Singular vectors have no derivative where their values tie, which the inverse does not mind.
    sizes = svd(fixed := lax.stop_gradient(a), compute_uv=False)
    is_regular = (sizes[..., -1] > 1e-2 * sizes[..., 0])[..., None, None]
    u, values, vh = svd(m.where(is_regular, fixed, a))
    is_diagonal = m.band(a) == 0
    # At row i and column j, the product of all values but those two.
    rows, last = m.where(is_diagonal, 1, values[..., None, :]), a.ndim - 1
    before = pad_in_dim(lax.cumprod(rows, last), 1, last, 1, -1)
    after = pad_in_dim(lax.cumprod(rows, last, reverse=True), 1, last, -1, 1)
    others, inner = m.where(is_diagonal, 0, before * after), m.product(m.adjoint(u), a_dot, m.adjoint(vh))
    moved = m.where(is_diagonal, (others * m.diagonal(inner)[..., None, :]).sum(-1, keepdims=True), -others * inner)
    general = det(m.product(u, vh))[..., None, None] * m.product(m.adjoint(vh), moved, m.adjoint(u))
    regular = m.where(is_regular, a, m.identity(a, *a.shape[-2:]))
    inverse, change = inv(regular), _trace_of_solution(regular, a_dot)[..., None, None]
    plain = det(regular)[..., None, None] * (change * inverse - m.product(inverse, a_dot, inverse))
    return m.where(is_regular, plain, general)


def _smooth_adjugate(a: Array) -> Array:
    return m.with_derivative(
        lambda a: [_adjugate(a)], lambda a, a_dot: ([_smooth_adjugate(a)], [_adjugate_tangent(a, a_dot)]), a
    )[0]


def det(a: ArrayLike) -> Array:
    """The determinant."""
    x = m.matrices("det", inexact(a), square=True)
    # In float64, products of three float32 numbers stay in range, and cancel far less.
    if x.shape[-1] == 2:
        y = doubled(x)
        return restored(y[..., 0, 0] * y[..., 1, 1] - y[..., 0, 1] * y[..., 1, 0], x)
    if x.shape[-1] == 3:
        y = doubled(x)
        minors = (y[..., 1, j] * y[..., 2, k] - y[..., 1, k] * y[..., 2, j] for j, k in ((1, 2), (2, 0), (0, 1)))
        return restored(sum(y[..., 0, i] * minor for i, minor in enumerate(minors)), x)  # type: ignore[arg-type]
    if x.shape[-1] < 2:
        return m.diagonal(x).prod(-1)

    def body(a: Array) -> list[Array]:
        # By logarithms, since a product of pivots can overflow on its way to a moderate result.
        sign, logarithm = slogdet(a)
        both, pivots, _ = lax.linalg.lu(a)
        direct = _parity(pivots, a) * m.diagonal(both).prod(-1)
        is_safe = abs(lax.log(abs(m.diagonal(both)))).sum(-1) < -math.log(np.finfo(a.dtype).tiny)
        return [m.where(is_safe, direct, sign * lax.exp(logarithm))]

    def rule(a: Array, a_dot: Array) -> Any:
        return [det(a)], [(m.transposed(_smooth_adjugate(a)) * a_dot).sum((-2, -1))]

    return m.with_derivative(body, rule, x)[0]
