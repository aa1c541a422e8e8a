"""`pmap` in a job of several processes: each gives and gets its own devices' examples, and collectives span all."""

from collections.abc import Callable, Sequence
from typing import Any

from ofx.core import tree
from ofx.core.debug.errors import ShapeError
from ofx.core.sharding.layout import Layout
from ofx.core.sharding.mesh import Mesh
from ofx.core.tracing.array import Array, StoredArray, type_of
from ofx.parallel.array import ShardedArray
from ofx.parallel.launch import to_layout


def across_processes(
    compiled: Callable[..., Any], mesh: Mesh, in_axes: Any, out_axes: Any, static: Sequence[int]
) -> Callable[..., Any]:
    """`compiled`, which maps over all of the one-dimensional `mesh`, for the examples of the local devices."""
    local = Mesh(mesh.local_devices, mesh.axis_names)

    def relabel(values: Any, axes: Any, source: Mesh, goal: Mesh) -> Any:
        leaves, structure = tree.flatten(values)
        each = tree.broadcast_prefix(axes, values, is_leaf=lambda axis: axis is None)
        return structure.unflatten(_relabel(x, axis, source, goal) for x, axis in zip(leaves, each))

    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes = tuple(in_axes) if isinstance(in_axes, list | tuple) else (in_axes,) * len(args)
        pairs = enumerate(zip(args, axes, strict=True))
        whole = [arg if place in static else relabel(arg, axis, local, mesh) for place, (arg, axis) in pairs]
        return relabel(compiled(*whole, **relabel(kwargs, 0, local, mesh)), out_axes, mesh, local)

    return mapped


def _relabel(x: Any, axis: int | None, source: Mesh, goal: Mesh) -> Any:
    """The local devices' pieces of `x` on `source`, as those of an array on `goal`."""
    if isinstance(x, Array) and not isinstance(x, StoredArray):
        raise NotImplementedError("A pmap across processes cannot be transformed further; ofx.shard_map can.")
    if axis is None and not isinstance(x, ShardedArray):
        return x
    type = type_of(x)
    layout, shape = Layout.broadcast(type.ndim), list(type.shape)
    if axis is not None:
        if not -type.ndim <= axis < type.ndim or shape[axis] != source.size:
            raise ShapeError(f"pmap maps {type} along axis {axis}, but this process has {source.size} of the devices.")
        layout, shape[axis] = layout.split(axis % type.ndim, source.axis_names), goal.size
    memories = [memory.view() for memory in to_layout(x, source, layout).live_memories()]
    return ShardedArray(type.with_shape(tuple(shape)), goal, layout, memories)
