"""Making a whole array from its pieces, of which each process gives only its own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ofx.core import tree
from ofx.core.debug.errors import ShapeError
from ofx.core.ir.types import ArrayType, Shape
from ofx.core.runtime.backend import Device, Memory
from ofx.core.sharding.layout import Layout, NamedSharding, Sharding, SingleDeviceSharding
from ofx.core.sharding.mesh import Mesh
from ofx.core.tracing.array import Array, ConcreteArray, on_host, type_of
from ofx.parallel.array import ShardedArray, checksum_of, part_shape, with_padding

Index = tuple[slice, ...]


def make_array_from_callback(
    shape: Sequence[int], sharding: Sharding, data_callback: Callable[[Index], Any], dtype: Any = None
) -> Array:
    """An array of `shape` whose part at each index is `data_callback(index)`, asked only for local devices.

    >>> rows = ofx.NamedSharding(ofx.make_mesh((1,), ("data",)), ofx.P("data"))
    >>> ofx.make_array_from_callback((3,), rows, lambda index: np.arange(3)[index])
    Array([0, 1, 2], dtype=int32)
    """
    shape = tuple(shape)
    indices = _local_indices(shape, sharding)
    pieces: dict[str, Any] = {}
    for index in indices.values():
        if repr(index) not in pieces:
            pieces[repr(index)] = data_callback(index)
    return _assemble(shape, sharding, {device: pieces[repr(index)] for device, index in indices.items()}, dtype)


def make_array_from_single_device_arrays(
    shape: Sequence[int], sharding: Sharding, arrays: Sequence[Array], *, dtype: Any = None
) -> Array:
    """An array of `shape` from `arrays`, one on each local device of `sharding`, in any order."""
    shape = tuple(shape)
    wanted = list(_local_indices(shape, sharding, may_be_partial=True))
    found = [array.device if isinstance(array, ConcreteArray) else type(array).__name__ for array in arrays]
    if len(found) != len(wanted) or set(found) != set(wanted):
        raise ValueError(f"This process needs one array on each of {wanted}, but got {found}.")
    return _assemble(shape, sharding, {device: arrays[found.index(device)] for device in wanted}, dtype)


def make_array_from_process_local_data(sharding: Any, local_data: Any, global_shape: Any = None) -> Any:
    """A pytree of arrays, of which `local_data` has the parts that this process's devices hold, joined in order.

    Along a dimension where `local_data` is as long as `global_shape`, it is the whole. Without `global_shape`, the
    parts are taken to be of one size. Processes that hold the same part must give the same values.
    """
    leaves, structure = tree.flatten(local_data)
    shapes = tree.broadcast_prefix(global_shape, local_data, is_leaf=_is_shape)
    return structure.unflatten(map(_from_local_data, tree.broadcast_prefix(sharding, local_data), leaves, shapes))


def _is_shape(value: Any) -> bool:
    return value is None or (isinstance(value, tuple) and all(isinstance(size, int | np.integer) for size in value))


def _from_local_data(sharding: Sharding, data: Any, shape: Shape | None) -> Array:
    dtype = type_of(data).dtype
    data = data.to_numpy() if isinstance(data, Array) else on_host(data, dtype)
    if shape is None:
        shape = _whole_shape(data.shape, sharding)
    if len(shape) != data.ndim:
        raise ShapeError(f"Local data of shape {data.shape} cannot be part of an array of shape {shape}.")
    indices = _local_indices(shape, sharding).values()
    # For each dimension, where each of this process's parts lies in `data`.
    places: list[dict[range, slice]] = []
    for dim, size in enumerate(shape):
        parts = sorted({range(size)[index[dim]] for index in indices}, key=lambda part: part.start)
        lengths = list(map(len, parts))
        if parts and data.shape[dim] not in (size, sum(lengths)):
            raise ShapeError(
                f"Along dimension {dim} of an array of shape {shape} with {sharding}, this process gives its own "
                f"{sum(lengths)} elements or all {size}, but its data has shape {data.shape}."
            )
        starts = [part.start for part in parts] if data.shape[dim] == size else np.cumsum([0, *lengths])
        places.append({part: slice(start, start + len(part)) for part, start in zip(parts, starts)})

    def piece(index: Index) -> np.ndarray:
        return data[(*(place[range(size)[part]] for place, size, part in zip(places, shape, index)), ...)]

    return make_array_from_callback(shape, sharding, piece, dtype)


def _whole_shape(local: Shape, sharding: Sharding) -> Shape:
    if not isinstance(sharding, NamedSharding):
        return local
    mesh, layout = _layout(local, sharding)
    counts, shape = tuple(map(mesh.count, layout.splits)), []
    held: dict[int, list[Index]] = {}
    for position, device in enumerate(mesh.device_list):
        held.setdefault(device.process_index, []).append(layout.part_at(counts, mesh, position))
    for dim, (size, count) in enumerate(zip(local, counts)):
        shares = {len({index[dim].start for index in indices}) for indices in held.values()}
        if len(shares) > 1 or size * count % min(shares) or (size % min(shares) and min(shares) < count):
            raise ShapeError(f"With {sharding}, parts along dimension {dim} differ in size: give global_shape.")
        shape.append(size * count // shares.pop())
    return tuple(shape)


def _layout(shape: Shape, sharding: Sharding) -> tuple[Mesh, Layout]:
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)):
        raise TypeError(
            f"Expected a sharding with devices, such as ofx.NamedSharding(mesh, spec), not {sharding!r:.60}."
        )
    return sharding.mesh, sharding.spec.layout(ArrayType(shape, np.dtype(np.float32)), sharding.mesh)


def _local_indices(shape: Shape, sharding: Sharding, may_be_partial: bool = False) -> dict[Device, Index]:
    if isinstance(sharding, SingleDeviceSharding):
        return {sharding.device: (slice(None),) * len(shape)}
    mesh, layout = _layout(shape, sharding)
    if layout.partial and not may_be_partial:
        raise ShapeError(f"{sharding} is a sum, whose terms only ofx.make_array_from_single_device_arrays takes.")
    return {mesh.device_list[position]: layout.part_at(shape, mesh, position) for position in mesh.local_positions}


def _assemble(shape: Shape, sharding: Sharding, pieces: dict[Device, Any], dtype: Any) -> Array:
    found = {type_of(piece).dtype for piece in pieces.values()} if dtype is None else {np.dtype(dtype)}
    if len(found) != 1:
        raise ShapeError(f"The local pieces have the dtypes {sorted(map(str, found))}: give one, as `dtype`.")
    type, indices = ArrayType(shape, found.pop()), _local_indices(shape, sharding, may_be_partial=True)
    for device, piece in pieces.items():
        expected = part_shape(indices[device], shape)
        if np.shape(piece) != expected:
            raise ShapeError(f"{device} holds a part of shape {expected} of {type}, but was given {np.shape(piece)}.")
    if dtype is None:
        pieces = {device: x if isinstance(x, Array) else on_host(x, type.dtype) for device, x in pieces.items()}
    padded = type.with_shape(sharding.shard_shape(shape))
    memories = [_memory(piece, padded, device) for device, piece in pieces.items()]
    if isinstance(sharding, SingleDeviceSharding):
        return ConcreteArray(type, memories[0], sharding.device, True)
    mesh, layout = _layout(shape, sharding)
    first = next(iter(pieces.values()), None)
    is_whole = not (any(layout.splits) or layout.partial) and isinstance(first, np.ndarray | np.generic)
    return ShardedArray(type, mesh, layout, memories, checksum_of(first, mesh, layout) if is_whole else 0)


def _memory(piece: Any, padded: ArrayType, device: Device) -> Memory:
    if isinstance(piece, ConcreteArray) and piece.device is device and piece.type.matches(padded):
        return piece.memory_on(device).view()
    value = np.asarray(piece.to_numpy() if isinstance(piece, Array) else piece, padded.dtype)
    return device.backend.upload(with_padding(value, padded), device)
