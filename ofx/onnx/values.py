"""What flows along a graph's edges.

A tensor is a NumPy array while it follows from shapes and constants alone, and an ofx array once it depends on data.
A sequence is a list of tensors, and an optional that is empty is None.
"""

import functools
from typing import Annotated, Any, NamedTuple

import numpy as np

from ofx import Array, errors, lax, random
from ofx import numpy as jnp

# An operator gets its inputs as ofx arrays, unless they are annotated with one of these.
Static = Annotated[Any, "a NumPy array, since it decides a shape"]
Value = Annotated[Any, "whatever is on the edge"]


class UnsupportedError(NotImplementedError):
    """A model or a function uses something that has no counterpart. `features` names each such thing."""

    def __init__(self, message: str, features: tuple[str, ...] = ()) -> None:
        super().__init__(message + "".join(f"\n  {feature}" for feature in features))
        self.features = features


class Stream(NamedTuple):
    """The random numbers of one place in a run: a node, within the nodes and the loop steps that `path` numbers."""

    root: Array | None = None
    path: tuple[Any, ...] = ()

    def at(self, number: Any) -> "Stream":
        return Stream(self.root, (*self.path, number))

    def key(self, seed: float) -> Array:
        numbers = (*self.path, np.float32(seed).view(np.uint32))
        return functools.reduce(random.fold_in, numbers, random.key(0) if self.root is None else self.root)


def dynamic(value: Value) -> Any:
    """`value` with ofx arrays for tensors. 64-bit types stay as they are."""
    if isinstance(value, list):
        return [dynamic(item) for item in value]
    return jnp.asarray(value, value.dtype) if isinstance(value, np.ndarray | np.generic) else value


def known(value: Value) -> np.ndarray | None:
    """A tensor's elements, or None if it is being traced."""
    try:
        return np.asarray(lax.stop_gradient(value) if isinstance(value, Array) else value)
    except errors.TracerArrayConversionError:
        return None


def static(value: Value) -> Any:
    """The elements of a tensor that decides a shape."""
    if value is None:
        return None
    if (elements := known(value)) is None:
        raise errors.ConcretizationTypeError(
            f"A shape in this model depends on the values of a traced {value.type}. Call the function outside jit "
            "and vmap, or, if those values follow from one of its inputs, close over that input as a NumPy array."
        )
    return elements


def integers(value: Static) -> list[int]:
    """A tensor or an attribute as a flat list."""
    return [int(item) for item in np.ravel(value)]


def integer(value: Static) -> int:
    return int(np.asarray(value).item())


def axis_in(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise errors.ShapeError(f"An array of {ndim} dimensions has no axis {axis}.")
    return axis % ndim


def along(vector: Any, axis: int, ndim: int) -> Any:
    """`vector` shaped to broadcast along one axis of `ndim`."""
    return vector.reshape([-1 if i == axis % ndim else 1 for i in range(ndim)])


def is_float(x: Value) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def widened(x: Array) -> Array:
    """`x` in float32 if it is a narrower float, so that a formula rounds once."""
    return x.astype(jnp.float32) if is_float(x) and x.dtype.itemsize < 4 else x
