"""A pytree as one vector."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ofx import lax
from ofx import numpy as jnp
from ofx.core import tree
from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import Shape
from ofx.core.tracing.array import Array

__all__ = ["ravel_pytree"]


@dataclass(frozen=True)
class _Unravel:
    """Equal for equal structures, so that it can be a static argument."""

    structure: tree.PyTreeDef
    shapes: tuple[Shape, ...]
    dtypes: tuple[DType, ...]
    common: DType

    def __call__(self, vector: Array) -> Any:
        vector, sizes = jnp.asarray(vector), list(map(math.prod, self.shapes))
        if vector.shape != (sum(sizes),):
            raise ShapeError(f"This pytree has {sum(sizes)} elements, so it cannot be made from a {vector.type}.")
        is_mixed = len(set(self.dtypes)) > 1
        if is_mixed and vector.dtype != self.common:
            raise DTypeError(f"This pytree of several dtypes is made from {self.common}, not from a {vector.type}.")
        pieces = map(lax.reshape, lax.split(vector, sizes) if sizes else (), self.shapes)
        return self.structure.unflatten(map(lax.convert_element_type, pieces, self.dtypes) if is_mixed else pieces)


def ravel_pytree(pytree: Any) -> tuple[Array, Callable[[Array], Any]]:
    """The elements of all the leaves in one vector, and a function from such a vector back to such a pytree.

    >>> vector, unravel = ofx.flatten_util.ravel_pytree({"a": jnp.ones(2), "b": 3.0})
    >>> vector.tolist(), float(unravel(2 * vector)["b"])
    ([1.0, 1.0, 3.0], 6.0)
    """
    leaves, structure = tree.flatten(pytree)
    arrays = list(map(jnp.asarray, leaves))
    common = jnp.result_type(*[x.dtype for x in arrays] or [jnp.float32])
    vector = jnp.concatenate([x.ravel().astype(common) for x in arrays] or [jnp.zeros(0, common)])
    return vector, _Unravel(structure, tuple(x.shape for x in arrays), tuple(x.dtype for x in arrays), common)
