"""The members of a stored array that concern its memory and devices."""

import copy
from typing import Any

from ofx.core.tracing.array import Array, ConcreteArray, StoredArray
from ofx.numpy.creation import asarray
from ofx.transforms.transfer import device_put


def to_device(x: Array, /, device: Any, *, stream: None = None) -> Array:
    """This array on a device, or in a layout."""
    if stream is not None:
        raise NotImplementedError("to_device takes no stream: ofx orders its own work.")
    return device_put(x, device)


def _copy_to_host_async(x: StoredArray) -> None:
    """A hint that the value will be read. It is copied when it is."""


def _pointer(x: ConcreteArray) -> int:
    """The address of the first element, in the device's memory."""
    memory = x.memory_on(x.device)
    return memory.ctypes.data if x.device.platform == "cpu" else memory.address


_MEMBERS: dict[str, Any] = {
    "addressable_data": lambda x, index: x.addressable_shards[index].data,
    "byteswap": lambda x: asarray(x.to_numpy().byteswap(), x.dtype),
    "clone": copy.copy,
    "copy_to_host_async": _copy_to_host_async,
    "device": property(lambda x: x.sharding, doc="The device, or the layout of an array on several."),
    "on_device_size_in_bytes": lambda x: sum(shard.data.nbytes for shard in x.addressable_shards),
    "platform": lambda x: next(iter(x.devices())).platform,
    "tobytes": lambda x, order="C": x.to_numpy().tobytes(order),
}

for _name, _member in _MEMBERS.items():
    setattr(StoredArray, _name, _member)
ConcreteArray.unsafe_buffer_pointer = _pointer  # type: ignore[attr-defined]
ConcreteArray.is_fully_replicated = True  # type: ignore[attr-defined]
