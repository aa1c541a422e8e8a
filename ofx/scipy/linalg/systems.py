"""Linear systems. A right side is one vector, or vectors if its shape allows with one axis fewer, or matrices."""

from collections.abc import Callable
from typing import Any

import ofx.numpy as jnp
from ofx import lax
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.linalg import cholesky_lu
from ofx.lax.linalg import matrices as m
from ofx.numpy.linalg.systems import for_each_system
from ofx.numpy.promotion import promote_inexact
from ofx.scipy.linalg.decompositions import cho_factor

_TRANSPOSITIONS = {0: 0, "N": 0, 1: 1, "T": 1, 2: 2, "C": 2}


def _solve(name: str, a: ArrayLike, b: ArrayLike, solver: Callable[[Array, Array], Array], trans: Any = 0) -> Array:
    if trans not in _TRANSPOSITIONS:
        raise ValueError(f"trans is one of {list(_TRANSPOSITIONS)}, not {trans!r}.")
    x, y = promote_inexact(a, b)
    x = m.matrices(name, m.conjugate(x) if _TRANSPOSITIONS[trans] == 2 else x, square=True)
    is_vector = y.ndim == 1 or (y.ndim == x.ndim - 1 and y.shape[-1] == x.shape[-1])
    return for_each_system(name, x, basics.convert(y, y.dtype), is_vector, lambda b: solver(x, b))


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
) -> Array:
    """Solves with one triangle of `a`: as it is (0, "N"), transposed (1, "T"), or also conjugated (2, "C")."""

    def solver(a: Array, b: Array) -> Array:
        options = {"lower": lower, "transpose_a": _TRANSPOSITIONS[trans] > 0, "unit_diagonal": unit_diagonal}
        return lax.linalg.triangular_solve(a, b, left_side=True, **options)

    return _solve("solve_triangular", a, b, solver, trans)


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool], b: ArrayLike, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    """Solves with the matrix that `cho_factor` factorised."""
    factor, lower = c_and_lower

    def solver(factor: Array, b: Array) -> Array:
        for is_adjoint in (not lower, lower):
            options = {"lower": lower, "transpose_a": is_adjoint, "conjugate_a": is_adjoint}
            b = lax.linalg.triangular_solve(factor, b, left_side=True, **options)
        return b

    return _solve("cho_solve", factor, b, solver)


def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solves with the matrix that `lu_factor` factorised. `trans` is as for `solve_triangular`."""

    def solver(both: Array, b: Array) -> Array:
        order = lax.linalg.lu_pivots_to_permutation(lu_and_piv[1], both.shape[-1])
        order = jnp.broadcast_to(order, both.shape[:-1])
        return cholesky_lu.lu_solve(both, order, b, transpose=_TRANSPOSITIONS[trans] > 0)

    return _solve("lu_solve", lu_and_piv[0], b, solver, trans)


def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    debug: bool = False,
    check_finite: bool = True,
    assume_a: str = "gen",
) -> Array:
    """As `numpy.linalg.solve`; or if `a` is positive definite ("pos"), by Cholesky, from one triangle."""
    if assume_a not in ("gen", "sym", "her", "pos"):
        raise ValueError(f'assume_a is "gen", "sym", "her" or "pos", not {assume_a!r}.')
    if assume_a != "pos":
        return jnp.linalg.solve(a, b)

    def by_cholesky(a: Array, b: Array) -> Array:
        factor = cho_factor(lax.stop_gradient(a), lower)

        def transposed(_: Any, b: Array) -> Array:
            return m.conjugate(cho_solve(factor, m.conjugate(b)))

        return lax.custom_linear_solve(lambda x: m.product(a, x), b, lambda _, b: cho_solve(factor, b), transposed)

    return _solve("solve", a, b, by_cholesky)


def inv(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The inverse."""
    return jnp.linalg.inv(a)


def det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The determinant."""
    return jnp.linalg.det(a)
