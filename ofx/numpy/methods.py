"""Gives `Array` its operators and methods."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ofx import lax
from ofx.core.debug.errors import ImmutableArrayError
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array
from ofx.core.tracing.python_floats import keeping_digits
from ofx.lax.out_sharding import laid_out, with_out_sharding
from ofx.numpy import (
    arithmetic,
    creation,
    indexing,
    interop,
    ordering,
    products,
    reductions,
    shapes,
    standard,
    storage,
    subscripts,
)

PASSES_INDICES_ON = ("",)  # See `check_index`.
PASSES_CALLS_ON = True  # See `is_called_by_user`.
# Lists and tuples are let in so that they meet a clear error, instead of comparing as unequal.
_OPERANDS = (Array, float, int, np.ndarray, np.generic, complex, list, tuple)


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Array, other: Any) -> Any:
        if isinstance(other, _OPERANDS) or hasattr(other, "__jax_array__"):
            operands = (other, self) if reflected else (self, other)
            return function(*operands) if self.type.shape else keeping_digits(function, *operands)
        return NotImplemented

    return method


def _unary_operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self: keeping_digits(function, self)


def _iterate(x: Array) -> Iterator[Array]:
    if not x.shape:
        raise TypeError("Cannot iterate over a 0-d array.")
    # In chunks, so that a loop that stops early does not pay for the rest.
    chunks = (x[start : start + 128] if len(x) > 128 else x for start in range(0, len(x), 128))
    return itertools.chain.from_iterable(map(lax.unstack, chunks))


def _refuse_assignment(x: Array, index: Any, value: Any) -> None:
    raise ImmutableArrayError(
        f"Cannot assign to part of a {x.type}: arrays are immutable. "
        "In place of `x[index] = y`, write `x = x.at[index].set(y)`."
    )


def _reshape(x: Array, *shape: Any, order: str = "C", out_sharding: Any = None) -> Array:
    """The same elements in another shape, given as a tuple or as separate sizes."""
    return laid_out(shapes.reshape(x, shape[0] if len(shape) == 1 else shape, order), out_sharding)


def _transpose(x: Array, *axes: Any) -> Array:
    """Reorders the axes, given as a tuple or one by one; by default in reverse."""
    return shapes.transpose(x, axes[0] if len(axes) == 1 else axes or None)


def _astype(x: Array, dtype: Any, copy: bool = False, device: Any = None) -> Array:
    """The array in another dtype."""
    return creation.astype(x, dtype, copy=copy, device=device)


def _compress(x: Array, condition: Any, axis: int | None = None, **options: Any) -> Array:
    """The slices along `axis` for which `condition` holds."""
    return indexing.compress(condition, x, axis, **options)


def _view(x: Array, dtype: Any = None, type: None = None) -> Array:
    """The same bytes as another dtype. The last axis grows or shrinks to fit."""
    if type is not None:
        raise NotImplementedError("view takes no `type`: its result is always an Array.")
    dtype = x.dtype if dtype is None else dtypes.named(dtype)
    shape = x.shape
    if x.itemsize != dtype.itemsize:
        if not shape or shape[-1] * x.itemsize % dtype.itemsize:
            raise ValueError(f"The last axis of {x.type} does not hold a whole number of {dtype} elements.")
        shape = (*shape[:-1], shape[-1] * x.itemsize // dtype.itemsize)
    if x.dtype in dtypes.COMPLEX:
        x = lax.stack([lax.real(x), lax.imag(x)], -1)
    x = x.astype(np.uint8) if x.dtype == dtypes.bool_ else x
    part = dtypes.uint8 if dtype == dtypes.bool_ else dtypes.real_part(dtype)
    if part.itemsize > x.itemsize:
        x = x.reshape(-1, part.itemsize // x.itemsize)
    x = lax.bitcast_convert_type(x, part)
    if dtype in dtypes.COMPLEX:
        x = lax.complex(*lax.unstack(x.reshape(-1, 2), 1))
    return x.astype(dtype).reshape(shape)


def _round(x: Array, ndigits: int | None = None) -> Array:
    return arithmetic.round(x).astype(int) if ndigits is None else arithmetic.round(x, ndigits)


_BINARY: dict[str, Callable[..., Any]] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.true_divide,
    "floordiv": arithmetic.floor_divide,
    "mod": arithmetic.remainder,
    "divmod": arithmetic.divmod,
    "pow": arithmetic.power,
    "matmul": products.matmul,
    "and": arithmetic.bitwise_and,
    "or": arithmetic.bitwise_or,
    "xor": arithmetic.bitwise_xor,
    "lshift": arithmetic.left_shift,
    "rshift": arithmetic.right_shift,
}
_SAME_NAME = {
    arithmetic: "clip conj conjugate round",
    creation: "copy",
    ordering: "argpartition argsort searchsorted sort",
    indexing: "choose diagonal nonzero take trace",
    products: "dot",
    reductions: "all any argmax argmin cumprod cumsum max mean min prod ptp std sum var",
    shapes: "squeeze swapaxes",
}
_MEMBERS: dict[str, Any] = {
    **{f"__{name}__": _operator(function) for name, function in _BINARY.items()},
    **{f"__r{name}__": _operator(function, reflected=True) for name, function in _BINARY.items()},
    **{name: getattr(module, name) for module, names in _SAME_NAME.items() for name in names.split()},
    "__eq__": _operator(arithmetic.equal),
    "__ne__": _operator(arithmetic.not_equal),
    "__lt__": _operator(arithmetic.less),
    "__le__": _operator(arithmetic.less_equal),
    "__gt__": _operator(arithmetic.greater),
    "__ge__": _operator(arithmetic.greater_equal),
    "__neg__": _unary_operator(arithmetic.negative),
    "__pos__": arithmetic.positive,
    "__abs__": _unary_operator(arithmetic.absolute),
    "__invert__": arithmetic.invert,
    "__round__": _round,
    "__getitem__": subscripts.getitem,
    "__setitem__": _refuse_assignment,
    "__iter__": _iterate,
    "__contains__": lambda x, value: bool(reductions.any(arithmetic.equal(x, value))),
    "astype": _astype,
    "compress": _compress,
    "flatten": with_out_sharding(shapes.ravel),
    "ravel": with_out_sharding(shapes.ravel),
    "repeat": with_out_sharding(indexing.repeat),
    "__array_namespace__": standard.namespace,
    "__dlpack__": interop.to_dlpack,
    "__dlpack_device__": interop.dlpack_device,
    "to_device": storage.to_device,
    "reshape": _reshape,
    "transpose": _transpose,
    "view": _view,
    "at": property(subscripts.Indexer, doc=subscripts.Indexer.__doc__),
    "T": property(shapes.transpose),
    "mT": property(shapes.matrix_transpose),
    "real": property(arithmetic.real),
    "imag": property(arithmetic.imag),
}

for _name, _member in _MEMBERS.items():
    setattr(Array, _name, _member)
