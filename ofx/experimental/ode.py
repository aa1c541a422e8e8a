"""Ordinary differential equations, by Dormand and Prince's adaptive Runge-Kutta method of order 5 (1980)."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ofx.numpy as jnp
from ofx import lax
from ofx.core import tree
from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.core.tracing.subprograms import cut, merge, partition
from ofx.custom_derivatives import closure_convert
from ofx.numpy.promotion import inexact
from ofx.transforms.autodiff import vjp
from ofx.transforms.custom import custom_vjp

__all__ = ["odeint"]

State = list[Array]
Field = Callable[..., State]

# Each stage's weights for the slopes before it. The last stage is at the result, and starts the next step.
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
# The result's weights less those of the embedded method of order 4.
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


class _Limits(NamedTuple):
    rtol: float
    atol: float
    mxstep: float
    hmax: float

    def norm(self, errors: State, sizes: State) -> Array:
        """The root mean square of `errors`, each as a multiple of what is tolerated."""
        total = sum((abs(e / (self.atol + self.rtol * abs(y))) ** 2).sum() for e, y in zip(errors, sizes))
        return jnp.sqrt(total / max(sum(y.size for y in sizes), 1))


def _combined(weights: Sequence[float], slopes: Sequence[State], step: Array) -> State:
    return [(step * sum(w * k for w, k in zip(weights, ks) if w)).astype(ks[0].dtype) for ks in zip(*slopes)]


def _first_step(limits: _Limits, y: State, slope: State, dtype: Any) -> Array:
    size, speed = limits.norm(y, y), limits.norm(slope, y)
    return jnp.where((size > 1e-5) & (speed > 1e-5), 0.01 * size / speed, 1e-6).astype(dtype)


def _advance(field: Field, limits: _Limits, y: State, slope: State, size: Array, start: Array, end: Array) -> Any:
    """The state at `end`, its slope, and the step size to go on with. The state is NaN if `end` is out of reach."""
    # Time is counted from the start, so that small steps still count late in a long run.
    span, direction = abs(end - start), jnp.sign(end - start)

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, done, size, y, slope = state
        shortest = 4 * jnp.finfo(size.dtype).eps * done
        size = jnp.maximum(jnp.minimum(size, limits.hmax), shortest)
        is_last = size >= span - done
        reached = jnp.where(is_last, span, done + size)
        step, slopes = reached - done, [slope]
        for weights in _STAGES:
            new = [a + b for a, b in zip(y, _combined(weights, slopes, direction * step))]
            slopes.append(field(new, start + direction * (done + step * sum(weights))))
        # Differences of slopes keep rounding out of the estimate.
        changes = [[k - first for k, first in zip(each, slope)] for each in slopes[1:]]
        error = limits.norm(_combined(_ERROR[1:], changes, step), [jnp.maximum(abs(a), abs(b)) for a, b in zip(y, new)])
        # A jump in the field may need a shorter step than the times can tell apart.
        is_good = error <= jnp.where(size > shortest, 1, 1e4)
        is_stuck = ~is_good & (size <= shortest)
        proposed = step * jnp.clip(jnp.nan_to_num(0.9 * error**-0.2), 0.2, 10).astype(step.dtype)
        size = jnp.where(is_good & is_last, jnp.maximum(size, proposed), jnp.minimum(proposed, 10 * size))
        accepted, rejected = (reached, new, slopes[-1]), (done, y, slope)
        done, y, slope = tree.tree_map(functools.partial(jnp.where, is_good), accepted, rejected)
        return count + 1, done, jnp.where(is_stuck, 0, size), y, slope

    def goes_on(state: tuple[Any, ...]) -> Array:
        count, done, size, *_ = state
        return (done < span) & (count < limits.mxstep) & (size > 0)

    _, done, size, y, slope = lax.while_loop(goes_on, attempt, (0, jnp.zeros_like(span), size, y, slope))
    return [jnp.where(done == span, leaf, math.nan) for leaf in y], slope, size


@functools.partial(custom_vjp, nondiff_argnums=(0, 1))
def _solve(field: Field, limits: _Limits, y0: State, times: Array, args: State) -> State:
    def closed(y: State, t: Array) -> State:
        return field(y, t, *args)

    def to_next_time(carry: Any, interval: tuple[Array, Array]) -> tuple[Any, State]:
        y, slope, size = carry
        carry = _advance(closed, limits, y, slope, size, *interval)
        return carry, carry[0]

    slope = closed(y0, times[0])
    start = y0, slope, _first_step(limits, y0, slope, times.dtype)
    later = lax.scan(to_next_time, start, (times[:-1], times[1:]))[1]
    return [jnp.concatenate([first[None], rest]) for first, rest in zip(y0, later)]


def _solve_and_keep(field: Field, limits: _Limits, y0: State, times: Array, args: State) -> tuple[State, Any]:
    ys = _solve(field, limits, y0, times, args)
    return ys, (ys, times, args)


def _solve_adjoint(field: Field, limits: _Limits, kept: Any, cotangents: State) -> tuple[Any, ...]:
    """Solves backwards for the state, its cotangent and that of the arguments, all under the same error control."""
    ys, times, args = kept
    is_real = tuple(dtypes.is_inexact(x.dtype) for x in args)
    fixed, varying = partition(is_real, args)

    def augmented(state: State, t: Array) -> State:
        y, adjoint, _ = cut(state, len(ys), len(ys))
        slope, pull_back = vjp(lambda y, varying: field(y, t, *merge(is_real, fixed, varying)), y, list(varying))
        return [*slope, *tree.leaves(pull_back([-x for x in adjoint]))]

    def along_flow(y: State, t: Array, cotangent: State) -> Array:
        return jnp.asarray(sum((a * b).real.sum() for a, b in zip(field(y, t, *args), cotangent)), t.dtype)

    def to_previous_time(carry: Any, point: Any) -> tuple[Any, Array]:
        (adjoint, totals), (y, given, start, end) = carry, point
        state = [*y, *[a + b for a, b in zip(adjoint, given)], *totals]
        slope = augmented(state, start)
        state = _advance(augmented, limits, state, slope, _first_step(limits, state, slope, start.dtype), start, end)[0]
        return tuple(cut(state, len(ys), len(ys))[1:]), along_flow(y, start, given)

    zeros = [jnp.zeros_like(y[0]) for y in ys], [jnp.zeros_like(x) for x in varying]
    points = [y[1:] for y in ys], [x[1:] for x in cotangents], times[1:], times[:-1]
    (adjoint, totals), to_later = lax.scan(to_previous_time, zeros, points, reverse=True)
    to_times = jnp.concatenate([-along_flow([y[0] for y in ys], times[0], adjoint)[None], to_later])
    return [a + x[0] for a, x in zip(adjoint, cotangents)], to_times, merge(is_real, [None] * len(fixed), totals)


_solve.defvjp(_solve_and_keep, _solve_adjoint)


def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: ArrayLike,
    *args: Any,
    rtol: float = 1.4e-8,
    atol: float = 1.4e-8,
    mxstep: float = math.inf,
    hmax: float = math.inf,
) -> Any:
    """The solution of `dy/dt = func(y, t, *args)` at each of the times `t`, from the pytree `y0` at the first.

    Steps are at most `hmax` long. A time that `mxstep` steps from the one before do not reach gets NaN.
    Reverse-mode gradients come from the adjoint equation, in memory that does not grow with the number of steps.

    >>> decay = odeint(lambda y, t, rate: -rate * y, 1.0, jnp.array([0.0, 1.0]), 2.0)
    >>> round(float(decay[-1]), 4)
    0.1353
    """
    times = jnp.asarray(t)
    if times.ndim != 1 or not times.size or dtypes.kind(times.dtype) != "f":
        raise DTypeError(f"odeint needs a vector of times as floats, not {times.type}.")
    (leaves, structure), (arg_leaves, arg_structure) = tree.flatten(y0), tree.flatten(args)
    start, arrays = [inexact(leaf) for leaf in leaves], [as_array(leaf) for leaf in arg_leaves]
    start = [y.astype(jnp.result_type(y, times) if y.weak_type else y.dtype) for y in start]

    def flat(y: State, t: Array, *arrays: Array) -> State:
        derivative = func(structure.unflatten(y), t, *arg_structure.unflatten(arrays))
        slopes, sizes = [jnp.asarray(x) for x in tree.leaves(derivative)], [x.size for x in y]
        # As in JAX, only the order of the elements counts, so that a list may stand for an array.
        if len(slopes) != len(y) and sum(x.size for x in slopes) == sum(sizes):
            slopes = jnp.split(jnp.concatenate(slopes, None), list(itertools.accumulate(sizes[:-1])))
        if [x.size for x in slopes] != sizes:
            raise ShapeError(f"The derivative of {[str(x.type) for x in y]} cannot be {[str(x.type) for x in slopes]}.")
        if any(jnp.iscomplexobj(slope) and not jnp.iscomplexobj(x) for slope, x in zip(slopes, y)):
            raise DTypeError("The derivative of a real state is complex. Make y0 complex too.")
        return [slope.reshape(x.shape).astype(x.dtype) for slope, x in zip(slopes, y)]

    field, captured = closure_convert(flat, start, times[0], *arrays)
    return structure.unflatten(_solve(field, _Limits(rtol, atol, mxstep, hmax), start, times, [*arrays, *captured]))
