"""Minimising a smooth function by BFGS (Nocedal and Wright, "Numerical Optimization", chapters 3 and 6)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ofx.numpy as jnp
from ofx import lax
from ofx.core import tree
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.promotion import inexact
from ofx.transforms.autodiff import value_and_grad

__all__ = ["OptimizeResults", "minimize"]


class OptimizeResults(NamedTuple):
    """The last point `x`, with its value `fun` and gradient `jac`, and counts of evaluations and iterations.

    `status` is 0 after convergence, 1 if the iterations ran out, and 3 if a line search found no better point.
    """

    x: Array
    success: Any
    status: Any
    fun: Array
    jac: Array
    hess_inv: Array
    nfev: Any
    njev: Any
    nit: Any


class _Trial(NamedTuple):
    step: Array
    value: Array
    slope: Array
    gradient: Array


def _either(condition: Array, first: Any, second: Any) -> Any:
    return tree.tree_map(lambda x, y: jnp.where(condition, x, y), first, second)


def _times(matrix: Array, vector: Array) -> Array:
    return (matrix * vector).sum(-1)


def _updated_inverse(inverse: Array, moved: Array, change: Array) -> Array:
    """The inverse Hessian after a step `moved` made a `change` in the gradient. It stays positive definite."""
    curvature, image = _times(moved, change), _times(inverse, change)
    cross = jnp.outer(moved, (1 + _times(change, image) / curvature) / 2 * moved - image) / curvature
    return jnp.where((curvature > 0) & jnp.isfinite(cross).all(), inverse + cross + cross.T, inverse)


def _line_search(attempt: Callable[[Array], _Trial], start: _Trial, step: Array, limit: int) -> tuple[_Trial, Array]:
    """The best trial, which meets the strong Wolfe conditions unless `limit` ran out, and the number of trials."""
    # Near the minimum, rounding hides a decrease that the slope still shows.
    noise = 4 * jnp.finfo(start.value.dtype).eps * abs(start.value)

    def narrow(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, _, step, best, bound = state
        new = attempt(step)
        is_lower = new.value <= jnp.minimum(start.value + 1e-4 * step * start.slope, best.value) + noise
        is_past = new.slope * jnp.sign(bound.step - best.step) >= 0
        best, bound = _either(is_lower, (new, _either(is_past, best, bound)), (best, new))
        # The lowest point of a parabola, kept away from the ends.
        width = bound.step - best.step
        lowest = -best.slope * width / (2 * (bound.value - best.value - best.slope * width))
        share = jnp.clip(jnp.nan_to_num(lowest), 0.1, 0.9)
        step = jnp.where(jnp.isinf(width), 4 * step, best.step + share * width)
        return count + 1, is_lower & (abs(new.slope) <= -0.9 * start.slope), step, best, bound

    state = 0, False, step, start, start._replace(step=jnp.full_like(step, math.inf))
    count, _, _, best, _ = lax.while_loop(lambda state: (state[0] < limit) & ~state[1], narrow, state)
    return best, count


def _bfgs(
    evaluate: Callable[[Array], tuple[Array, Array]],
    x: Array,
    maxiter: int | None = None,
    norm: float = math.inf,
    gtol: float = 1e-5,
    line_search_maxiter: int = 20,
) -> OptimizeResults:
    def goes_on(now: OptimizeResults) -> Array:
        return ~now.success & (now.status == 1) & (now.nit < (200 * x.size if maxiter is None else maxiter))

    def iterate(now: OptimizeResults) -> OptimizeResults:
        def attempt(step: Array) -> _Trial:
            value, gradient = evaluate(now.x + step * direction)
            return _Trial(step, value, _times(gradient, direction), gradient)

        direction = -_times(now.hess_inv, now.jac)
        step = jnp.where(now.nit == 0, jnp.minimum(1, 1 / jnp.linalg.norm(now.jac)), 1)
        start = _Trial(jnp.zeros_like(step), now.fun, _times(now.jac, direction), now.jac)
        best, count = _line_search(attempt, start, step, line_search_maxiter)
        moved = best.step * direction
        change = best.gradient - now.jac
        # The identity may be off by a factor that rounding would never let the updates undo (equation 6.20).
        unit = _times(moved, change / (length := jnp.linalg.norm(change))) / length
        inverse = _updated_inverse(now.hess_inv * jnp.where((now.nit == 0) & (unit > 0), unit, 1), moved, change)
        status, calls = jnp.where((now.x + moved == now.x).all() | (best.step == 0), 3, 1), now.nfev + count
        is_level = jnp.linalg.norm(best.gradient, norm) < gtol
        point = jnp.where(best.step == 0, now.x, now.x + moved)
        return OptimizeResults(point, is_level, status, best.value, best.gradient, inverse, calls, calls, now.nit + 1)

    value, gradient = evaluate(x)
    is_level, identity = jnp.linalg.norm(gradient, norm) < gtol, jnp.eye(x.size, dtype=x.dtype)
    last = lax.while_loop(goes_on, iterate, OptimizeResults(x, is_level, 1, value, gradient, identity, 1, 1, 0))
    return last._replace(status=jnp.where(last.success, 0, last.status))


def minimize(
    fun: Callable[..., Array],
    x0: ArrayLike,
    args: tuple[Any, ...] = (),
    *,
    method: str,
    tol: float | None = None,
    options: dict[str, Any] | None = None,
) -> OptimizeResults:
    """A local minimum of `fun(x, *args)` from the vector `x0`. The one `method` is "BFGS".

    `options` are `maxiter`, `line_search_maxiter`, and the `gtol` (by default `tol`) for the gradient's `norm`.
    """
    if method.lower() != "bfgs":
        raise ValueError(f"The method of minimize is 'BFGS', not {method!r}.")
    if not isinstance(args, tuple):
        raise TypeError(f"The args of minimize are a tuple, not a {type(args).__name__}.")
    if (x := inexact(x0)).ndim != 1:
        raise ShapeError(f"minimize starts from a vector, not {x.type}.")
    evaluate = value_and_grad(lambda x: jnp.astype(fun(x, *args), x.dtype))
    defaults: dict[str, Any] = {} if tol is None else {"gtol": tol}
    return _bfgs(evaluate, x, **defaults | (options or {}))
