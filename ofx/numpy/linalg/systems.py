"""Linear systems and inverses."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.control.custom import custom_call
from ofx.lax.linalg import matrices as m
from ofx.lax.linalg.cholesky_lu import lu_inverse, lu_solve
from ofx.numpy.linalg.decompositions import svd
from ofx.numpy.promotion import inexact, promote_inexact
from ofx.numpy.shapes import moveaxis


def epsilon(x: Array) -> float:
    """The distance from one to the next float of `x`'s dtype."""
    return float(np.finfo(x.dtype).eps)


def for_each_system(name: str, a: Array, b: Array, is_vector: bool, solver: Callable[[Array], Array]) -> Array:
    """`solver` of a right side that has just the leading axes of `a`, applied to one that may have others.

    Where many right sides share a matrix they become its columns, so that it is factorised and read only once.
    """
    given, b = b, b[..., None] if is_vector else b
    if b.ndim < 2 or b.shape[-2] != a.shape[-1]:
        raise ShapeError(f"{name} cannot solve {a.type} for {given.type}.")
    batch = lax.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    own = (1,) * (len(batch) + 2 - a.ndim) + a.shape[:-2]
    shared = [axis for axis, size in enumerate(batch) if own[axis] != size]
    last = range(-len(shared), 0)
    columns = moveaxis(basics.broadcast_to(b, batch + b.shape[-2:]), shared, last)
    width = math.prod(columns.shape[-len(shared) - 1 :])
    x = moveaxis(solver(columns.reshape(*a.shape[:-1], width)).reshape(columns.shape), last, shared)
    return x[..., 0] if is_vector else x


def solve_general(a: Array, b: Array) -> Array:
    """For matrices and right sides with the same leading axes."""
    both, _, order = lax.linalg.lu(lax.stop_gradient(a))
    return lax.custom_linear_solve(
        lambda x: m.product(a, x),
        b,
        lambda _, b: lu_solve(both, order, b),
        lambda _, b: lu_solve(both, order, b, transpose=True),
    )


def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """The x for which `a @ x == b`. `b` is one vector, or else matrices whose leading axes broadcast against `a`'s."""
    x, y = promote_inexact(a, b)
    x = m.matrices("solve", x, square=True)
    return for_each_system("solve", x, basics.convert(y, y.dtype), y.ndim == 1, lambda b: solve_general(x, b))


def inv(a: ArrayLike) -> Array:
    """The inverse. To apply it to something, `solve` is quicker and more accurate."""

    def body(a: Array) -> list[Array]:
        both, _, order = lax.linalg.lu(a)
        return [lu_inverse(both, order)]

    def rule(a: Array, a_dot: Array) -> Any:
        inverse = inv(a)
        return [inverse], [-m.product(inverse, a_dot, inverse)]

    return m.with_derivative(body, rule, m.matrices("inv", inexact(a), square=True))[0]


def _wide_pinv_tangent(a: Array, p: Array, a_dot: Array) -> Array:
    """Golub and Pereyra's formula, which holds while the rank stays the same. Its squares are all of the short side."""
    turned = m.adjoint(m.product(a_dot, p))
    right = m.product(m.adjoint(a_dot), m.product(m.adjoint(p), p))
    inner = turned - m.adjoint(turned) - m.product(turned, m.product(a, p)) - m.product(a, right)
    return right + m.product(p, inner)


def pinv(a: ArrayLike, rtol: Any = None, hermitian: bool = False, *, rcond: Any = None) -> Array:
    """The pseudo-inverse. Singular values up to `rtol`, or `rcond`, times the largest count as zero."""
    x = m.matrices("pinv", inexact(a))
    if not (rtol is None or rcond is None):
        raise ValueError("pinv takes rtol or rcond, but not both.")
    rtol = rcond if rtol is None else rtol
    cutoff = basics.convert(inexact(10 * max(x.shape[-2:]) * epsilon(x) if rtol is None else rtol), m.real(x).dtype)

    def body(a: Array, cutoff: Array) -> list[Array]:
        u, values, vh = svd(a, full_matrices=False, hermitian=hermitian)
        inverses = m.where(values <= cutoff[..., None] * values[..., :1], 0, 1 / values)
        return [m.product(m.adjoint(vh), inverses[..., None] * m.adjoint(u))]

    def rule(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        (a, cutoff), a_dot = primals, tangents[0]
        p = pinv(a, cutoff, hermitian)
        if a_dot is None:
            return [p], [None]
        a_dot = m.hermitian_part(a_dot) if hermitian else a_dot
        if a.shape[-2] <= a.shape[-1]:
            return [p], [_wide_pinv_tangent(a, p, a_dot)]
        return [p], [m.adjoint(_wide_pinv_tangent(*map(m.adjoint, (a, p, a_dot))))]

    return custom_call(body, rule, [x, cutoff])[0]


def lstsq(a: ArrayLike, b: ArrayLike, rcond: Any = None, *, numpy_resid: bool = False) -> tuple[Array, ...]:
    """The shortest x that minimises `norm(a @ x - b)`, the squared residuals, the rank of `a` and its singular values.

    With `numpy_resid`, which `jit` cannot have, the residuals are empty unless `a` is tall and of full rank.
    """
    a, given = promote_inexact(a, b)
    if a.ndim != 2 or given.ndim not in (1, 2) or len(a) != len(given):
        raise ShapeError(
            f"lstsq takes a matrix, and a vector or matrix of as many rows, not {a.type} and {given.type}."
        )
    b = given[:, None] if given.ndim == 1 else given
    rcond = epsilon(a) * max(a.shape) if rcond is None else m.where(inexact(rcond) < 0, epsilon(a), inexact(rcond))
    values = svd(a, full_matrices=False).S
    x, rank = m.product(pinv(a, rcond), b), (values > rcond * values[:1]).sum()
    errors = b - m.product(a, x)
    residuals = m.real(errors * m.conjugate(errors)).sum(0)
    if numpy_resid and (a.shape[0] <= a.shape[1] or rank < a.shape[1]):
        residuals = residuals[:0]
    return x[:, 0] if given.ndim == 1 else x, residuals, rank, values


def tensorinv(a: ArrayLike, ind: int = 2) -> Array:
    """The inverse under `tensordot` over `ind` axes."""
    x = inexact(a)
    size = math.prod(x.shape[:ind])
    if ind < 1 or size != math.prod(x.shape[ind:]):
        raise ShapeError(f"tensorinv needs as many elements in the first {ind} axes of {x.type} as in the others.")
    return inv(x.reshape(size, size)).reshape(x.shape[ind:] + x.shape[:ind])


def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """The x for which `tensordot(a, x, x.ndim) == b`, once any `axes` of `a` are moved to its end."""
    x, y = promote_inexact(a, b)
    if axes is not None:
        x = moveaxis(x, axes, range(-len(axes), 0))
    if x.shape[: y.ndim] != y.shape or x.size != y.size**2:
        raise ShapeError(f"tensorsolve needs a square system, but got {x.type} and {y.type}.")
    return solve(x.reshape(y.size, y.size), y.ravel()).reshape(x.shape[y.ndim :])
