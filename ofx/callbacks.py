"""Calling Python from inside a transformed function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ofx.core import tree
from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array, as_array
from ofx.core.tracing.named_axes import named_axes
from ofx.core.tracing.subprograms import merge, partition
from ofx.lax.primitives.callback import VMAP_METHODS, Foreign, HostFunction, io_callback_p, pure_callback_p
from ofx.transforms.arguments import ShapeDtypeStruct, name_of, require_callable

__all__ = ["effects_barrier", "io_callback", "pure_callback"]

# Every step of a program has a result. A call that gives none gets this one.
_DONE = ArrayType((), dtypes.int32)


def result_types(described: Any) -> tuple[tuple[ArrayType, ...], tree.PyTreeDef]:
    """The types in a pytree of things with a shape and a dtype, and its structure."""
    leaves, structure = tree.flatten(described)
    for leaf in leaves:
        if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            raise DTypeError(f"Results are described by arrays or ShapeDtypeStructs, not by {leaf!r:.80}.")
    # As everywhere, a NumPy array stands for 32 bits unless x64 is on.
    arrays = [x if isinstance(x, Array | ShapeDtypeStruct) else as_array(np.empty((), x.dtype)) for x in leaves]
    return tuple(ArrayType(tuple(leaf.shape), x.dtype) for leaf, x in zip(leaves, arrays)), structure


def _call(primitive: Foreign, callback: Any, described: Any, arguments: Any, vmap_method: str | None) -> Any:
    require_callable(callback, primitive.name)
    leaves, argument_tree = tree.flatten(arguments)
    is_array = [isinstance(leaf, Array | np.ndarray | np.generic | int | float | complex) for leaf in leaves]
    others, arrays = partition(is_array, leaves)
    types, result_tree = result_types(described)
    name = name_of(callback)

    def flat(*values: np.ndarray) -> Sequence[Any]:
        args, kwargs = argument_tree.unflatten(merge(is_array, others, values))
        returned = callback(*args, **kwargs)
        if not types:
            return [np.zeros((), _DONE.dtype)] if primitive.has_effects else []
        if len(results := tree.leaves(returned)) != len(types):
            raise ShapeError(f"{name} returned {tree.structure(returned)}, where {result_tree} was declared.")
        return results

    if not (types or primitive.has_effects):
        return result_tree.unflatten([])
    params = {"function": HostFunction(flat, name), "types": types or (_DONE,), "vmap_method": vmap_method}
    return result_tree.unflatten(primitive.bind(*map(as_array, arrays), **params)[: len(types)])


def pure_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    sharding: Any = None,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """`callback(*args, **kwargs)` on the host, with NumPy arrays. It may be skipped or repeated, so it must be pure.

    `result_shape_dtypes` is a pytree of arrays or `ShapeDtypeStruct`s that describes the result. Under `vmap`,
    "sequential" calls it for each example; "expand_dims" and "broadcast_all" call it once, with a new first axis on
    every argument, which for an unmapped one has size 1 or the full size. It sees whole arrays, whatever `sharding` is.

    >>> float(ofx.jit(lambda x: ofx.pure_callback(np.cbrt, x, x))(8.0))
    2.0
    """
    if vmap_method not in VMAP_METHODS:
        raise ValueError(f"vmap_method is one of {VMAP_METHODS}, not {vmap_method!r}.")
    if vmap_method is None and any(axis.on_mesh for axis in named_axes.get()):
        vmap_method = "sequential"  # `shard_map` is a `vmap` here, and calls once for each device.
    return _call(pure_callback_p, callback, result_shape_dtypes, (args, kwargs), vmap_method)


def io_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    sharding: Any = None,
    ordered: bool = False,
    **kwargs: Any,
) -> Any:
    """As `pure_callback`, for a function with effects: each call is made exactly once, and always in order.

    Under `vmap` it is called for each example. On a mesh it is called by the process that has the first device.
    """
    return _call(io_callback_p, callback, result_shape_dtypes, (args, kwargs), "sequential")


def effects_barrier() -> None:
    """Returns once all callbacks so far have run, which is at once: a call does not return before its callbacks."""
