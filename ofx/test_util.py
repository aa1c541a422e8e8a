"""Checking derivatives against finite differences."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ofx.core import tree
from ofx.core.ir import dtypes
from ofx.core.tracing.array import as_array, constant
from ofx.transforms.autodiff import jvp, vjp

__all__ = ["check_grads", "check_jvp", "check_vjp"]

# By the bytes of a real number: the step of a central difference, and how far from it a derivative may be.
_STEPS = {2: 6e-2, 4: 2e-3, 8: 1e-5}
_TOLERANCES = {2: 1e-1, 4: 2e-3, 8: 1e-5}


def _precision(*values: Any) -> int:
    found = [as_array(leaf).dtype for leaf in tree.leaves(values) if getattr(leaf, "dtype", None) != dtypes.float0]
    return min((dtypes.real_part(dtype).itemsize for dtype in found if dtypes.is_inexact(dtype)), default=8)


def _wide(x: Any) -> np.ndarray:
    return np.zeros(np.shape(x)) if getattr(x, "dtype", None) == dtypes.float0 else np.asarray(x).astype(complex)


def _direction(values: Any, seed: int) -> Any:
    normal = np.random.default_rng(seed).standard_normal

    def like(value: Any) -> Any:
        shape, dtype, _ = as_array(value).type
        if not dtypes.is_inexact(dtype):
            return np.zeros(shape, dtypes.float0)
        return constant(normal(shape) + 1j * normal(shape) if dtype in dtypes.COMPLEX else normal(shape), dtype)

    return tree.tree_map(like, values)


def _slope(f: Callable[..., Any], args: Any, direction: Any, step: float | None) -> Any:
    h = step or _STEPS[_precision(args)]

    def at(distance: float) -> Any:
        return f(*tree.tree_map(lambda x, d: x if d.dtype == dtypes.float0 else x + distance * d, args, direction))

    return tree.tree_map(lambda above, below: (_wide(above) - _wide(below)) / (2 * h), at(h), at(-h))


def _compare(got: Any, want: Any, precision: int, atol: float | None, rtol: float | None, what: str) -> None:
    atol, rtol = (_TOLERANCES[precision] if given is None else given for given in (atol, rtol))
    for one, other in zip(tree.leaves(got), tree.leaves(want), strict=True):
        # The error of a difference grows with the size of the whole array.
        np.testing.assert_allclose(_wide(one), _wide(other), rtol * np.size(one), atol * np.size(one), err_msg=what)


def check_jvp(
    f: Callable[..., Any],
    f_jvp: Callable[..., Any],
    args: Sequence[Any],
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
    err_msg: str = "",
) -> None:
    """Raises `AssertionError` unless `f_jvp(args, tangents)` gives `f`'s value and slope in a random direction."""
    args, direction = tuple(args), _direction(tuple(args), 0)
    value, tangent = f_jvp(args, direction)
    precision = _precision(args, value)
    _compare(value, f(*args), precision, atol, rtol, f"{err_msg} primal")
    _compare(tangent, _slope(f, args, direction, eps), precision, atol, rtol, f"{err_msg} tangent")


def check_vjp(
    f: Callable[..., Any],
    f_vjp: Callable[..., Any],
    args: Sequence[Any],
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
    err_msg: str = "",
) -> None:
    """Raises `AssertionError` unless `f_vjp(*args)` gives `f`'s value and a pullback that transposes its slope."""

    def pairing(xs: Any, ys: Any) -> float:
        return sum(np.sum(_wide(x) * _wide(y)).real for x, y in zip(tree.leaves(xs), tree.leaves(ys), strict=True))

    args = tuple(args)
    value, pullback = f_vjp(*args)
    direction, weights, precision = _direction(args, 0), _direction(value, 1), _precision(args, value)
    _compare(value, f(*args), precision, atol, rtol, f"{err_msg} primal")
    got, want = pairing(direction, pullback(weights)), pairing(_slope(f, args, direction, eps), weights)
    _compare(got, want, precision, atol, rtol, f"{err_msg} cotangent projection")


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Raises `AssertionError` unless the derivatives of `f` at `args`, up to `order`, match finite differences.

    >>> ofx.test_util.check_grads(jnp.sin, (1.0,), order=2)
    """
    if order < 1:
        return
    args, limits = tuple(args), (atol, rtol, eps)
    if "fwd" in modes:
        check_jvp(f, functools.partial(jvp, f), args, *limits, err_msg="JVP")
        check_grads(lambda *xs: jvp(f, xs, _direction(xs, order)), args, order - 1, modes, *limits)
    if "rev" in modes:

        def pulled(*xs: Any) -> Any:
            value, pullback = vjp(f, *xs)
            return [x for x in tree.leaves(pullback(_direction(value, order))) if x.dtype != dtypes.float0]

        check_vjp(f, functools.partial(vjp, f), args, *limits, err_msg="VJP")
        check_grads(pulled, args, order - 1, modes, *limits)
