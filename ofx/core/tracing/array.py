"""Arrays: the base class that users see, and the kind that holds data."""

import operator
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ofx.core.debug import errors
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.packing import packed, stored
from ofx.core.ir.sizes import SymbolicSize
from ofx.core.ir.types import ArrayType, Shape
from ofx.core.late import LateModule
from ofx.core.runtime import devices
from ofx.core.runtime.backend import Device, Memory
from ofx.core.runtime.config import config
from ofx.core.runtime.guards import note_transfer
from ofx.core.sharding.layout import SingleDeviceSharding
from ofx.core.tracing.array_methods import ArrayMethods

_display = LateModule("ofx.display.arrays")
_basics = LateModule("ofx.core.tracing.basics")


class Array(ArrayMethods):
    """An immutable n-dimensional array, concrete or traced, with NumPy's operators and methods.

    `ofx.numpy.array` and its relatives make one. In place of assignment, `at` gives a changed copy.

    >>> jnp.arange(4).reshape(2, 2).at[0, 0].set(9).sum(axis=0)
    Array([11,  4], dtype=int32)
    """

    __slots__ = ("type", "__weakref__")  # noqa: RUF023
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    type: ArrayType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def weak_type(self) -> bool:
        return self.type.weak_type

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def itemsize(self) -> int:
        return self.type.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.type.nbytes

    @property
    def unrounded(self) -> "Array | None":
        """For a Python float that was passed to `jit`, the float64 that this was rounded from."""
        return None

    def concrete(self, error: "type[errors.ConcretizationTypeError]", use: str) -> np.ndarray:  # type: ignore[valid-type]
        """The value. If there is none yet, raises `error`, saying that `use` needed it."""
        raise NotImplementedError

    def __len__(self) -> int:
        if not self.shape:
            raise errors.ArgumentTypeError("len() of a 0-d array")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.concrete(errors.TracerBoolConversionError, "A Python condition"))

    def __int__(self) -> int:
        return int(self._number("int()"))

    def __float__(self) -> float:
        return float(self._number("float()"))

    def __complex__(self) -> complex:
        return complex(self._number("complex()"))

    def __index__(self) -> int:
        value = self.concrete(errors.TracerIntegerConversionError, "A size or Python index")
        return operator.index(value)  # type: ignore[arg-type]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.dtype in dtypes.KEYS:
            raise errors.ArgumentTypeError("A random key is not a NumPy array; ofx.random.key_data gives its bits.")
        return np.array(self.concrete(errors.TracerArrayConversionError, "NumPy"), dtype, copy=copy)

    def item(self, *index: Any) -> Any:
        return self.concrete(errors.ConcretizationTypeError, "item()").item(*index)

    def tolist(self) -> Any:
        return self.concrete(errors.ConcretizationTypeError, "tolist()").tolist()

    def _number(self, use: str) -> Any:
        if self.shape:
            raise errors.ArgumentTypeError(f"{use} takes a 0-d array, not {self.type}.")
        return self.concrete(errors.ConcretizationTypeError, use).item()

    if not TYPE_CHECKING:  # So that a type checker refuses the assignment too.

        def __setitem__(self, index: Any, value: Any) -> None:
            raise errors.ImmutableArrayError(
                f"Cannot assign to part of a {self.type}: arrays are immutable. "
                "In place of `x[index] = y`, write `x = x.at[index].set(y)`."
            )

    # Only a `StoredArray` has these. Users have no way to tell a type checker that an array is not traced.
    if TYPE_CHECKING:
        committed: bool

        @property
        def is_fully_addressable(self) -> bool: ...
        @property
        def is_fully_replicated(self) -> bool: ...
        @property
        def device(self) -> Any: ...
        @property
        def sharding(self) -> Any: ...
        @property
        def addressable_shards(self) -> list["Piece"]: ...
        def addressable_data(self, index: int) -> "Array": ...
        def block_until_ready(self) -> Self: ...
        def copy_to_host_async(self) -> None: ...
        def delete(self) -> None: ...
        def devices(self) -> set[Device]: ...
        def is_deleted(self) -> bool: ...
        def is_ready(self) -> bool: ...
        def to_numpy(self) -> np.ndarray: ...
        def tobytes(self, order: Any = "C") -> bytes: ...
        def __copy__(self) -> Self: ...


ArrayLike = Array | np.ndarray | np.generic | bool | int | float | complex


class Piece(NamedTuple):
    """What `device` holds of an array: the part `index`, or one of the terms of that part."""

    device: Device
    index: tuple[slice, ...]  # type: ignore[assignment]
    data: Array
    # How many devices come before this one in holding the same part.
    replica_id: int = 0


class StoredArray(Array):
    """An array that has a value, on one device or across a mesh."""

    __slots__ = ()

    def to_numpy(self) -> np.ndarray:
        raise NotImplementedError

    def is_deleted(self) -> bool:
        raise NotImplementedError

    def devices(self) -> set[Device]:
        raise NotImplementedError

    def concrete(self, error: Any, use: str) -> np.ndarray:
        return self.to_numpy()

    def addressable_data(self, index: int) -> Array:
        """One of the pieces that this process's devices hold."""
        return self.addressable_shards[index].data

    def copy_to_host_async(self) -> None:
        """A hint that changes nothing: the copy is made when it is needed."""

    @property
    def device(self) -> Any:
        """The device, or the layout of an array on several."""
        return self.sharding

    def platform(self) -> str:
        """Where the array is: "cpu" or "gpu"."""
        return next(iter(self.devices())).platform

    def on_device_size_in_bytes(self) -> int:
        """The size of the pieces that this process's devices hold."""
        return sum(stored(shard.data.type).nbytes for shard in self.addressable_shards)

    def tobytes(self, order: Any = "C") -> bytes:
        """The elements' bytes, as NumPy gives them."""
        return self.to_numpy().tobytes(order)

    def byteswap(self) -> Array:
        """The array with the bytes of each element in reverse order."""
        return _restore(self.to_numpy().byteswap(), False)

    def clone(self) -> Array:
        """An equal array that outlives the deletion of this one."""
        return self.__copy__()

    def _repr_html_(self) -> str | None:
        return _display.array_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.to_numpy(), self.weak_type)

    def __deepcopy__(self, memo: Any) -> "StoredArray":
        return self.__copy__()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.shape else format(str(self), spec)

    def __str__(self) -> str:
        return repr(self) if self.is_deleted() or self.dtype in dtypes.KEYS else str(self.to_numpy())

    def __repr__(self) -> str:
        if self.is_deleted():
            return f"Array(deleted, type={self.type})"
        if self.dtype in dtypes.KEYS:
            return f"Array({self.shape}, dtype={dtypes.short_name(self.dtype)})"
        values = np.array2string(self.to_numpy(), separator=", ", prefix="Array(")
        shape = f", shape={self.shape}" if self.size == 0 else ""
        weakness = ", weak_type=True" if self.weak_type else ""
        return f"Array({values}{shape}, dtype={self.dtype.name}{weakness})"


class ConcreteArray(StoredArray):
    """An array in a device's memory. One that is `committed` draws work to its device; any other follows the work."""

    __slots__ = ("committed", "device", "memory")
    is_fully_addressable = is_fully_replicated = True

    device: Device

    def __init__(self, type: ArrayType, memory: Memory, device: Device, committed: bool = False) -> None:
        self.type = type
        self.memory = memory  # None once deleted
        self.device = device
        self.committed = committed

    def memory_on(self, device: Device, only_to_read: bool = False) -> Memory:
        """This array's memory if it is on `device`, or else a copy there, which may be shared if `only_to_read`."""
        if self.memory is None:
            raise errors.deleted(self.type)
        if device is self.device:
            return self.memory
        note_transfer(self.type, self.device, device)
        if only_to_read and type(self.memory) is np.ndarray and not self.type.shape:
            return device.backend.upload_scalar(self.memory, device)
        return device.backend.upload(self.device.backend.download(self.memory, self.type), device)

    def to_numpy(self) -> np.ndarray:
        note_transfer(self.type, self.device, None)
        return self.device.backend.download(self.memory_on(self.device), self.type)

    @property
    def sharding(self) -> SingleDeviceSharding:
        return SingleDeviceSharding(self.device)

    @property
    def addressable_shards(self) -> list["Piece"]:
        return [Piece(self.device, (slice(None),) * self.ndim, self)]

    def unsafe_buffer_pointer(self) -> int:
        """The address of the first element, in the device's memory."""
        memory = self.memory_on(self.device)
        return memory.ctypes.data if self.device.platform == "cpu" else memory.address

    def block_until_ready(self) -> "ConcreteArray":
        self.device.backend.wait(self.memory_on(self.device))
        return self

    def is_ready(self) -> bool:
        """Whether `block_until_ready` would return at once."""
        return self.device.backend.is_ready(self.memory_on(self.device))

    def devices(self) -> set[Device]:
        return {self.device}

    def delete(self) -> None:
        self.memory = None

    def is_deleted(self) -> bool:
        return self.memory is None

    def __copy__(self) -> "ConcreteArray":
        return ConcreteArray(self.type, self.memory_on(self.device).view(), self.device, self.committed)


def _restore(value: np.ndarray, weak_type: bool) -> ConcreteArray:
    device = devices.current_device()
    return ConcreteArray(ArrayType(value.shape, value.dtype, weak_type), device.backend.upload(value, device), device)


def type_of(value: Any) -> ArrayType:
    """The type that `value` has as an array."""
    if isinstance(value, Array):
        return value.type
    if type(value) is int or type(value) is float:
        return _scalar_type(dtypes.named(type(value)), True)
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(value, "filled"):
            raise errors.DTypeError("A masked array would lose its mask. Pass x.filled(value), or x.data and x.mask.")
        return ArrayType(value.shape, dtypes.by_default(dtypes.named(value.dtype)))
    for python_type in (bool, int, float, complex):
        if isinstance(value, python_type):
            return ArrayType((), dtypes.named(python_type), python_type is not bool)
    if isinstance(value, SymbolicSize):
        return type_of(0)
    raise errors.DTypeError(f"Expected an array or a number, but got a {type(value).__name__}: {value!r:.60}")


def on_host(value: Any, dtype: DType) -> np.ndarray:
    """A NumPy value or a number in a `dtype` that ofx chose for it, and which must not change its integers."""
    result = np.asarray(value, dtype)
    if result is not value and dtype.kind in "iu" and not config.wrap_wide_integers and np.any(result != value):
        lost = np.asarray(value)[result != value].flat[0]
        raise OverflowError(
            f"A NumPy input holds {lost}, which does not fit {dtype}. 64-bit inputs become 32-bit unless x64 is on: "
            "pass jnp.asarray(x, x.dtype) to keep all the bits, or convert it yourself to drop some."
        )
    return result


def constant(value: Any, dtype: DType, weak_type: bool = False) -> ConcreteArray:
    """A host copy of a Python or NumPy value. If it is 0-d, tracing makes it a literal."""
    if type(value) is SymbolicSize:
        return _basics.size_p.bind(size=value, dtype=dtype, weak_type=weak_type)
    if isinstance(value, float) and abs(value) > 6e4:
        with np.errstate(over="ignore"):
            memory = np.array(value, dtype)
    else:
        memory = np.array(value, dtype, order="C")
    if memory.shape:
        return ConcreteArray(ArrayType(memory.shape, dtype, weak_type), packed(memory), devices.host())
    return ConcreteArray(_scalar_type(dtype, weak_type), memory, devices.host())


@cache
def _scalar_type(dtype: DType, weak_type: bool) -> ArrayType:
    return ArrayType((), dtype, weak_type)


def as_array(value: Any) -> Array:
    """`value` if it is an array, or else a constant of its default type."""
    if isinstance(value, Array):
        return value
    _, dtype, weak_type = type_of(value)
    return constant(value if weak_type else on_host(value, dtype), dtype, weak_type)


def placement(operands: Sequence[ConcreteArray]) -> tuple[Device, bool]:
    """The device for work on `operands`, and whether the results are committed to it."""
    found = None
    for operand in operands:
        if operand.committed and operand.device is not found:
            if found is not None:
                raise errors.ArgumentValueError(
                    f"Operands are committed to both {found} and {operand.device}; ofx.device_put moves one."
                )
            found = operand.device
    return (devices.current_device(), False) if found is None else (found, True)
