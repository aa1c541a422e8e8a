"""Applying a function of small arrays across larger ones, by `vmap`."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.operands import canonical_axis, integers
from ofx.numpy.arithmetic import where
from ofx.numpy.creation import arange, asarray, zeros_like
from ofx.numpy.promotion import operand
from ofx.numpy.shapes import broadcast_to, expand_dims, moveaxis
from ofx.transforms.vmap import vmap


def _core_axes(signature: str) -> list[list[list[str]]]:
    """The names of the core axes of each argument, and of each result."""
    group = r"\((\w+(,\w+)*)?\)"
    text = signature.replace(" ", "")
    if not re.fullmatch(f"{group}(,{group})*->{group}(,{group})*", text):
        raise ValueError(f'A signature looks like "(m,n),(n)->(m)", not {signature!r}.')
    return [[re.findall(r"\w+", names) for names in re.findall(r"\((.*?)\)", side)] for side in text.split("->")]


def _check_core(arrays: Sequence[Array], cores: Sequence[Sequence[str]], sizes: dict[str, int]) -> None:
    if len(arrays) != len(cores) or not all(
        x.ndim >= len(core) and all(sizes.setdefault(name, n) == n for name, n in zip(core[::-1], x.shape[::-1]))
        for x, core in zip(arrays, cores)
    ):
        raise ShapeError(f"{[x.type for x in arrays]} do not fit the core axes {cores}, with sizes {sizes}.")


def vectorize(
    pyfunc: Callable[..., Any], *, excluded: Collection[int | str] = frozenset(), signature: str | None = None
) -> Callable[..., Any]:
    """Makes a function of scalars, or of the core axes that `signature` names, broadcast over all other axes."""
    inputs, outputs = (None, None) if signature is None else _core_axes(signature)

    @functools.wraps(pyfunc)
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        names = [name for name in given if name not in excluded]
        cores = [[]] * len(names) if inputs is None else inputs
        if len(cores) != len(names):
            raise TypeError(f"The signature {signature!r} takes {len(cores)} arrays, but got {len(names)}.")
        mapped = {name: core for name, core in zip(names, cores) if given[name] is not None}
        arrays, sizes = [asarray(given[name]) for name in mapped], dict[str, int]()
        _check_core(arrays, list(mapped.values()), sizes)

        def call(*values: Array) -> Any:
            merged = given | dict(zip(mapped, values))
            result = pyfunc(*[merged[i] for i in range(len(args))], **{name: merged[name] for name in kwargs})
            if outputs is not None:
                _check_core(list(map(asarray, result if isinstance(result, tuple) else [result])), outputs, sizes)
            return result

        leads = [x.shape[: x.ndim - len(core)] for x, core in zip(arrays, mapped.values())]
        shape = lax.broadcast_shapes(*leads)
        # An argument is not mapped along the axes that it would only be repeated along.
        varies = [
            [-axis <= len(lead) and lead[axis] == shape[axis] for axis in range(-len(shape), 0)] for lead in leads
        ]
        function: Callable[..., Any] = call
        for axis in reversed(range(len(shape))):
            function = vmap(function, tuple(0 if flags[axis] else None for flags in varies))
        kept = [tuple(itertools.compress(shape, flags)) for flags in varies]
        return function(*[x.reshape(own + x.shape[len(lead) :]) for x, lead, own in zip(arrays, leads, kept)])

    return vectorized


def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any) -> Array:
    """Applies a function to each vector along `axis`. The axes of its result take that axis's place."""
    x = operand(arr)
    axis = canonical_axis(axis, x.ndim)
    function: Callable[..., Any] = lambda vector: func1d(vector, *args, **kwargs)  # noqa: E731
    for _ in range(x.ndim - 1):
        function = vmap(function)
    result = asarray(function(moveaxis(x, axis, -1)))
    return moveaxis(result, range(x.ndim - 1, result.ndim), range(axis, axis + result.ndim - x.ndim + 1))


def apply_over_axes(func: Callable[[Array, int], Array], a: ArrayLike, axes: Sequence[int]) -> Array:
    """Applies a reduction `func(x, axis)` along each of `axes` in turn, keeping the axes."""
    x = operand(a)
    for axis in integers(axes):
        reduced = func(x, axis)
        x = reduced if reduced.ndim == x.ndim else expand_dims(reduced, axis)
    return x


def fromfunction(function: Callable[..., Any], shape: Any, *, dtype: Any = float, **kwargs: Any) -> Array:
    """The array whose element at each position is `function` of that position."""
    sizes = integers(shape)
    function = functools.partial(function, **kwargs)
    for axis in reversed(range(len(sizes))):
        function = vmap(function, tuple(0 if other == axis else None for other in range(len(sizes))))
    return function(*[arange(size, dtype=dtype) for size in sizes])


def piecewise(x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """At each element, the function or value of the last condition that holds. One more of them is the default."""
    x, conditions = operand(x), asarray(condlist, bool)
    conditions = conditions if conditions.ndim > x.ndim or isinstance(condlist, list | tuple) else conditions[None]
    if len(funclist) - len(conditions) not in (0, 1):
        raise ValueError(f"piecewise got {len(conditions)} conditions for {len(funclist)} functions.")
    values = [asarray(vectorize(lambda v, f=f: f(v, *args, **kw))(x) if callable(f) else f, x.dtype) for f in funclist]
    result = broadcast_to(values[-1], x.shape) if len(values) > len(conditions) else zeros_like(x)
    for condition, value in zip(conditions, values):
        result = where(condition, value, result)
    return result
