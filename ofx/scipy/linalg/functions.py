"""Functions of a matrix, and the Sylvester equation. All but `expm` go through the Schur form, on the CPU."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ofx.numpy as jnp
from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.linalg import matrices as m
from ofx.numpy.promotion import inexact, promote_inexact
from ofx.scipy.linalg.decompositions import schur
from ofx.transforms.autodiff import jvp
from ofx.transforms.jit.jitted import jit

# The degree of Padé approximant for each precision, and the 1-norm up to which it is exact to rounding (Higham, 2005).
_PADE = {dtypes.float32: (7, 3.925724783138660), dtypes.float64: (13, 5.371920351148152)}


def expm(A: ArrayLike, *, upper_triangular: bool = False, max_squarings: int | None = None) -> Array:
    """The matrix exponential, by scaling and squaring. It is NaN if that would need more than any `max_squarings`."""
    return _expm(m.matrices("expm", inexact(A), square=True), bool(upper_triangular), max_squarings)


@jit(static_argnums=(1, 2))
def _expm(a: Array, upper_triangular: bool, max_squarings: int | None) -> Array:
    most = jnp.finfo(a.dtype).maxexp if max_squarings is None else max_squarings
    degree, reach = _PADE[dtypes.real_part(a.dtype)]
    excess = jnp.log2(lax.stop_gradient(jnp.linalg.matrix_norm(a, ord=1, keepdims=True)) / reach)
    squarings = jnp.where(excess < most + 1, jnp.clip(jnp.ceil(excess), 0, most), 0).astype(int)
    scaled = a * jnp.ldexp(jnp.ones_like(excess), -squarings)
    powers = [m.identity(a, *a.shape[-2:]), m.product(scaled, scaled)]
    while len(powers) <= degree // 2:
        powers.append(m.product(powers[-1], powers[1]))
    terms = [math.comb(degree, k) / math.perm(2 * degree, k) * powers[k // 2] for k in range(degree + 1)]
    even, odd = sum(terms[2::2], terms[0]), m.product(scaled, sum(terms[3::2], terms[1]))
    solve = partial(lax.linalg.triangular_solve, left_side=True) if upper_triangular else jnp.linalg.solve

    def square(i: Array, parts: tuple[Array, Array]) -> tuple[Array, Array]:
        # Ones are kept apart from diagonal elements that are near them, or a slow part would be rounded away.
        rest, ones = parts
        has_decayed = abs(m.diagonal(rest) + ones) < 0.5
        rest, ones = rest + powers[0] * jnp.where(has_decayed, ones, 0)[..., None], jnp.where(has_decayed, 0, ones)
        squared = m.product(rest, rest) + rest * (ones[..., None] + ones[..., None, :])
        return jnp.where(i < squarings, squared, rest), ones

    start = solve(even - odd, 2 * odd), m.diagonal(powers[0]).real
    rest, ones = lax.fori_loop(0, squarings.max(initial=0), square, start)
    return jnp.where(excess < most + 1, rest + powers[0] * ones[..., None], math.nan)


def expm_frechet(A: ArrayLike, E: ArrayLike, *, method: str | None = None, compute_expm: bool = True) -> Any:
    """`expm(A)` and its derivative in the direction `E`; or without `compute_expm`, only the derivative."""
    a, direction = promote_inexact(A, E)
    if a.shape != direction.shape:
        raise ShapeError(f"expm_frechet needs matrices of one shape, but got {a.type} and {direction.type}.")
    both = jvp(expm, (a,), (direction,))
    return both if compute_expm else both[1]


def _by_columns(start: Array, column: Callable[[Array, Array], Array]) -> Array:
    """`start`, with each column j in turn replaced by `column(the matrix so far, j)`."""
    if not start.size:
        return start
    return lax.fori_loop(0, start.shape[-1], lambda j, x: x.at[..., j].set(column(x, j)), start)


def _solve_leading(j: Array, triangle: Array, diagonal: Array, b: Array) -> Array:
    """Solves with the first j rows and columns of `triangle`, which has `diagonal` for its own. The rest is zero."""
    inside = m.indices(b.shape[-1]) < j
    a = jnp.where(m.band(triangle) == 0, jnp.where(inside, diagonal, 1)[..., None], triangle)
    return lax.linalg.triangular_solve(a, jnp.where(inside, b, 0), left_side=True)


def _apply(a: Array, x: Array) -> Array:
    return m.product(a, x[..., None])[..., 0]


def sqrtm(A: ArrayLike, blocksize: int = 1) -> Array:
    """The principal square root, which is always complex."""

    def body(a: Array) -> list[Array]:
        form, basis = schur(a, "complex")
        roots = jnp.sqrt(m.diagonal(form))

        def column(root: Array, j: Array) -> Array:
            sums = roots + roots[..., j, None]
            # Between two zero eigenvalues, zero is a solution if there is one.
            sums = jnp.where((sums == 0) & (form[..., j] == 0), 1, sums)
            return root[..., j] + _solve_leading(j, root, sums, form[..., j])

        root = _by_columns(jnp.where(m.band(form) == 0, roots[..., None], 0), column)
        return [m.product(basis, root, m.adjoint(basis))]

    def rule(a: Array, a_dot: Array) -> Any:
        root = sqrtm(a)
        return [root], [solve_sylvester(root, root, a_dot, tol=0)]

    return m.with_derivative(body, rule, m.matrices("sqrtm", inexact(A), square=True))[0]


def funm(A: ArrayLike, func: Callable[[Array], Array], disp: bool = True) -> Any:
    """`func`, which acts on complex numbers, extended to a matrix by Parlett's recurrence.

    That loses accuracy where eigenvalues are close, and is NaN where equal ones are coupled, as in a Jordan block.
    Without `disp`, an estimate of the error is a second result.
    """
    a = m.matrices("funm", inexact(A), square=True)
    form, basis = schur(a, "complex")
    values, eps = m.diagonal(form), float(jnp.finfo(a.dtype).eps)
    images = func(values).astype(form.dtype)

    def column(f: Array, j: Array) -> Array:
        gaps, above = values - values[..., j, None], m.upper(form, 1)[..., j]
        right_side = _apply(f, above) - above * images[..., j, None]
        return f[..., j] + _solve_leading(j, form, jnp.where(gaps == 0, 1, gaps), right_side)

    result = m.product(basis, _by_columns(jnp.where(m.band(form) == 0, images[..., None], 0), column), m.adjoint(basis))
    is_coupled = abs(m.upper(form, 1)) > math.sqrt(eps) * abs(form).max((-2, -1), keepdims=True, initial=0)
    result = m.nan_unless(~(is_coupled & (values[..., None] == values[..., None, :])).any((-2, -1)), result)
    if disp:
        return result
    gap = jnp.where(m.band(form) > 0, abs(values[..., None] - values[..., None, :]), math.inf).min((-2, -1))
    error = jnp.clip(eps / jnp.maximum(gap, eps) * jnp.linalg.matrix_norm(m.upper(form, 1), ord=1), eps, 1)
    return result, jnp.where(m.is_finite(result), error, math.inf)


@jit(static_argnames="method")
def solve_sylvester(A: ArrayLike, B: ArrayLike, C: ArrayLike, *, method: str = "schur", tol: float = 1e-8) -> Array:
    """The X for which `A @ X + X @ B == C`, or NaN if an eigenvalue of `A` and one of `B` sum to less than `tol`.

    The method "eigen" runs on a GPU too, but needs matrices that are far from defective.
    """
    a, b, c = promote_inexact(A, B, C)
    a, b = (m.matrices("solve_sylvester", x, square=True) for x in (a, b))
    if method not in ("schur", "eigen"):
        raise ValueError(f'method is "schur" or "eigen", not {method!r}.')
    if c.shape[-2:] != (a.shape[-1], b.shape[-1]):
        raise ShapeError(f"solve_sylvester cannot solve {a.type} and {b.type} for {c.type}.")
    batch = lax.broadcast_shapes(a.shape[:-2], b.shape[:-2], c.shape[:-2])
    a, b, c = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b, c))

    def solve(a: Array, b: Array, c: Array) -> Array:
        if method == "eigen":
            (left, u), (right, v) = jnp.linalg.eig(a), jnp.linalg.eig(b)
            sums = left[..., None] + right[..., None, :]
            x = m.product(u, m.product(jnp.linalg.solve(u, c), v) / sums, jnp.linalg.inv(v))
        else:
            (r, u), (s, v) = schur(a, "complex"), schur(b, "complex")
            sums = m.diagonal(r)[..., None] + m.diagonal(s)[..., None, :]

            def column(y: Array, j: Array) -> Array:
                right_side = y[..., j] - _apply(y, m.upper(s, 1)[..., j])
                return _solve_leading(jnp.asarray(r.shape[-1]), r, sums[..., j], right_side)

            x = m.product(u, _by_columns(m.product(m.adjoint(u), c.astype(u.dtype), v), column), m.adjoint(v))
        return m.nan_unless((abs(sums) >= tol).all((-2, -1)), x if c.dtype in dtypes.COMPLEX else x.real)

    fixed = lax.stop_gradient(a), lax.stop_gradient(b)
    return lax.custom_linear_solve(
        lambda x: m.product(a, x) + m.product(x, b),
        c,
        lambda _, c: solve(*fixed, c),
        lambda _, c: solve(m.transposed(fixed[0]), m.transposed(fixed[1]), c),
    )
