"""Iterative solvers of `A @ x == b`. Each is differentiated by one more solve, so it must have converged.

`A` and the preconditioner `M`, an approximate inverse, are matrices or linear functions; `b` and the first guess
`x0` are arrays or pytrees. Iteration ends once `norm(b - A @ x) <= max(tol * norm(b), atol)`, or after `maxiter`.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import ofx.numpy as jnp
from ofx import lax
from ofx.core import tree
from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array
from ofx.lax.primitives.bits import power_of_two_near
from ofx.numpy.linalg import norm
from ofx.numpy.promotion import inexact
from ofx.transforms.autodiff import linear_transpose

__all__ = ["bicgstab", "cg", "gmres"]

Map = Callable[[Array], Array]
_dot = partial(jnp.vdot, precision="highest")
_matmul = partial(jnp.matmul, precision="highest")


def _as_function(operator: Any) -> Callable[[Any], Any]:
    if operator is None or callable(operator):
        return operator or (lambda x: x)
    shape = getattr(operator, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != shape[1]:
        raise ShapeError(f"A linear operator is a function or a square matrix, not {shape or type(operator).__name__}.")
    return partial(_matmul, operator) if isinstance(operator, Array | np.ndarray) else lambda x: operator @ x


def _as_leaf(part: Array, like: Array) -> Array:
    return (part if like.dtype in dtypes.COMPLEX else part.real).astype(like.dtype).reshape(like.shape)


def _solve(method: Any, A: Any, b: Any, x0: Any, tol: Any, atol: Any, maxiter: Any, M: Any, hermitian: bool) -> Any:
    """Runs `method` on the leaves, joined into one vector."""
    leaves, structure = tree.flatten(tree.tree_map(inexact, b))
    shapes, stops = [x.shape for x in leaves], list(itertools.accumulate(x.size for x in leaves))
    dtype = jnp.result_type(*leaves)

    def join(value: Any, role: str) -> Array:
        parts = list(map(jnp.asarray, tree.leaves(value)))
        if tree.structure(value) != structure or [x.shape for x in parts] != shapes:
            raise ShapeError(
                f"{role} must have the structure and shapes of b, {shapes}, not {[x.shape for x in parts]}."
            )
        if any(map(jnp.iscomplexobj, parts)) and dtype not in dtypes.COMPLEX:
            raise DTypeError(f"{role} is complex, but b is {dtype}. Make b complex too.")
        return jnp.concatenate([x.ravel() for x in parts]).astype(dtype)

    def split(vector: Array) -> Any:
        return structure.unflatten(list(map(_as_leaf, jnp.split(vector, stops[:-1]), leaves)))

    def on_vectors(operator: Any, role: str) -> Map:
        return lambda vector: join(_as_function(operator)(split(vector)), role)

    def iterate(matvec: Map, rhs: Array, start: Array, precondition: Map) -> Array:
        steps = 10 * rhs.size if maxiter is None else maxiter
        # The methods square the residual, which must stay in range.
        unit = power_of_two_near(size := norm(rhs))
        return (
            method(matvec, precondition, rhs / unit, start / unit, jnp.maximum(tol * size, atol) / unit, steps) * unit
        )

    rhs, precondition = join(b, "b"), on_vectors(M, "The result of M")
    zero = jnp.zeros_like(rhs)
    guess = zero if x0 is None else lax.stop_gradient(join(x0, "x0"))

    def forward(matvec: Map, rhs: Array) -> Array:
        # For a zero right side, as a derivative may have, any other start would never be good enough.
        return iterate(matvec, rhs, jnp.where(norm(rhs) == 0, 0, guess), precondition)

    def backward(vecmat: Map, rhs: Array) -> Array:
        transposed = linear_transpose(precondition, zero)
        return iterate(vecmat, rhs, zero, lambda x: transposed(x)[0])

    matvec = on_vectors(A, "The result of A")
    if hermitian and rhs.dtype not in dtypes.COMPLEX:
        return split(lax.custom_linear_solve(matvec, rhs, forward, symmetric=True))
    return split(lax.custom_linear_solve(matvec, rhs, forward, backward))


def _converge(step: Any, start: Any, goal: Array, maxiter: Any, can_go_on: Any = lambda state: True) -> Array:
    """The last x of a state that begins with a count, x and its residual. It is NaN if the residual is."""

    def goes_on(state: Any) -> Array:
        count, _, residual, *_ = state
        return (count < maxiter) & (norm(residual) > goal) & can_go_on(state)

    _, x, residual, *_ = lax.while_loop(goes_on, step, start)
    return jnp.where(jnp.isnan(residual).any(), math.nan, x)


def _conjugate_gradients(A: Map, M: Map, b: Array, x: Array, goal: Array, maxiter: Any) -> Array:
    def step(state: Any) -> Any:
        i, x, residual, direction, weight = state
        image = A(direction)
        length = weight / _dot(direction, image).real
        residual = residual - length * image
        steered = M(residual)
        new_weight = _dot(residual, steered).real
        return i + 1, x + length * direction, residual, steered + new_weight / weight * direction, new_weight

    residual = b - A(x)
    steered = M(residual)
    start = 0, x, residual, steered, _dot(residual, steered).real
    return _converge(step, start, goal, maxiter)


def _biconjugate_gradients(A: Map, M: Map, b: Array, x: Array, goal: Array, maxiter: Any) -> Array:
    shadow = b - A(x)

    def step(state: Any) -> Any:
        i, x, residual, direction, weight = state
        steered = M(direction)
        image = A(steered)
        length = _ratio(weight, _dot(shadow, image))
        half = residual - length * image
        second = M(half)
        second_image = A(second)
        damping = _ratio(_dot(second_image, half), _dot(second_image, second_image))
        residual = half - damping * second_image
        new_weight = _dot(shadow, residual)
        direction = residual + _ratio(new_weight, weight) * _ratio(length, damping) * (direction - damping * image)
        return i + 1, x + length * steered + damping * second, residual, direction, new_weight

    start = 0, x, shadow, shadow, _dot(shadow, shadow)
    # The method breaks down at a weight of zero.
    return _converge(step, start, goal, maxiter, lambda state: state[-1] != 0)


def _ratio(x: Array, y: Array) -> Array:
    """Zero where the divisor is, which happens once a solver is exact."""
    return jnp.where(y == 0, 0, x / y)


def _minimal_residuals(restart: int, A: Map, M: Map, b: Array, x: Array, goal: Array, maxiter: Any) -> Array:
    """Preconditioned from the right, so that the residual that it minimises is the true one."""
    size = min(restart, b.size)
    places = jnp.arange(size + 1)

    def extend(state: Any) -> Any:
        """One more vector of the basis. `rotation` keeps the projected matrix triangular."""
        k, basis, triangle, rotation = state
        vector, column = A(M(basis[k])), jnp.zeros(size + 1, b.dtype)
        for _ in range(2):  # Once is not enough to keep the basis orthogonal.
            overlaps = _matmul(basis.conj(), vector)
            vector, column = vector - _matmul(overlaps, basis), column + overlaps
        below = norm(vector)
        column = _matmul(rotation, column)
        length = jnp.hypot(abs(column[k]), below)
        cosine, sine = _ratio(column[k], length), _ratio(below, length)
        top, bottom = rotation[k], rotation[k + 1]
        rotation = rotation.at[k].set(cosine.conj() * top + sine * bottom).at[k + 1].set(cosine * bottom - sine * top)
        triangle = triangle.at[:, k].set(column.at[k].set(jnp.where(length == 0, 1, length))[:size])
        return k + 1, basis.at[k + 1].set(_ratio(vector, below)), triangle, rotation

    def cycle(state: Any) -> Any:
        i, x, residual = state
        length = norm(residual)
        basis = jnp.where(places[:, None] == 0, residual / length, 0)
        start = 0, basis, jnp.eye(size, dtype=b.dtype), jnp.eye(size + 1, dtype=b.dtype)
        k, basis, triangle, rotation = lax.while_loop(
            lambda state: (state[0] < size) & (abs(state[3][state[0], 0]) * length > goal), extend, start
        )
        projected = jnp.where(places < k, rotation[:, 0] * length, 0)[:size]
        x = x + M(_matmul(lax.linalg.triangular_solve(triangle, projected, left_side=True), basis[:size]))
        return i + 1, x, b - A(x)

    return _converge(cycle, (0, x, b - A(x)), goal, maxiter)


def cg(
    A: Any, b: Any, x0: Any = None, *, tol: Any = 1e-5, atol: Any = 0.0, maxiter: Any = None, M: Any = None
) -> tuple[Any, None]:
    """Conjugate gradients, for a Hermitian positive definite `A`. Returns the solution and None."""
    return _solve(_conjugate_gradients, A, b, x0, tol, atol, maxiter, M, hermitian=True), None


def bicgstab(
    A: Any, b: Any, x0: Any = None, *, tol: Any = 1e-5, atol: Any = 0.0, maxiter: Any = None, M: Any = None
) -> tuple[Any, None]:
    """Stabilised biconjugate gradients, for any square `A`. Returns the solution and None."""
    return _solve(_biconjugate_gradients, A, b, x0, tol, atol, maxiter, M, hermitian=False), None


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: Any = 1e-5,
    atol: Any = 0.0,
    restart: int = 20,
    maxiter: Any = None,
    M: Any = None,
    solve_method: str = "batched",
) -> tuple[Any, Array]:
    """Generalised minimal residuals, for any square `A`, in up to `maxiter` cycles of `restart` steps.

    Returns the solution, and -1 if that has a NaN or else 0. Both values of `solve_method` run the same code.
    """
    if solve_method not in ("batched", "incremental") or restart < 1:
        raise ValueError(
            f'gmres needs "batched" or "incremental" and a restart from 1, not {solve_method!r}, {restart}.'
        )
    x = _solve(partial(_minimal_residuals, restart), A, b, x0, tol, atol, maxiter, M, hermitian=False)
    return x, jnp.where(jnp.isnan(sum(map(norm, tree.leaves(x)))), -1, 0)
