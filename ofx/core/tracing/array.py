"""Arrays: the base class that users see, and the kind that holds data."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ofx.core.debug import errors
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import ArrayType, Shape
from ofx.core.runtime import devices
from ofx.core.runtime.backend import Device, Memory
from ofx.core.sharding.layout import SingleDeviceSharding


class Array:
    """An immutable n-dimensional array, concrete or traced. `ofx.numpy` attaches its operators and methods."""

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
        if self.dtype == dtypes.key:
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

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> "Array": ...
        def __iter__(self) -> Any: ...
        def _unary(self) -> "Array": ...
        def _binary(self, other: Any) -> "Array": ...

        __neg__ = __pos__ = __abs__ = __invert__ = _unary
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = _binary
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = _binary
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __lshift__ = __rshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = _binary
        __eq__ = __ne__ = _binary  # type: ignore[assignment]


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

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.to_numpy(), self.weak_type)

    def __deepcopy__(self, memo: Any) -> "StoredArray":
        return self.__copy__()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.shape else format(str(self), spec)

    def __str__(self) -> str:
        return repr(self) if self.is_deleted() or self.dtype == dtypes.key else str(self.to_numpy())

    def __repr__(self) -> str:
        if self.is_deleted():
            return f"Array(deleted, type={self.type})"
        if self.dtype == dtypes.key:
            return f"Array({self.shape}, dtype=key<fry>)"
        values = np.array2string(self.to_numpy(), separator=", ", prefix="Array(")
        shape = f", shape={self.shape}" if self.size == 0 else ""
        return f"Array({values}{shape}, dtype={self.dtype.name}{', weak_type=True' * self.weak_type})"


class ConcreteArray(StoredArray):
    """An array in a device's memory. One that is `committed` draws work to its device; any other follows the work."""

    __slots__ = ("committed", "device", "memory")
    is_fully_addressable = is_fully_replicated = True

    def __init__(self, type: ArrayType, memory: Memory, device: Device, committed: bool = False) -> None:
        self.type = type
        self.memory = memory  # None once deleted
        self.device = device
        self.committed = committed

    def memory_on(self, device: Device) -> Memory:
        """This array's memory if it is on `device`, or else a copy there."""
        if self.memory is None:
            raise errors.deleted(self.type)
        return self.memory if device is self.device else device.backend.upload(self.to_numpy(), device)

    def to_numpy(self) -> np.ndarray:
        return self.device.backend.download(self.memory_on(self.device), self.type)

    @property
    def sharding(self) -> SingleDeviceSharding:
        return SingleDeviceSharding(self.device)

    @property
    def addressable_shards(self) -> list["Piece"]:
        return [Piece(self.device, (slice(None),) * self.ndim, self)]

    def block_until_ready(self) -> "ConcreteArray":
        self.device.backend.wait(self.memory_on(self.device))
        return self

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
    if isinstance(value, np.ndarray | np.generic):
        return ArrayType(value.shape, dtypes.by_default(dtypes.named(value.dtype)))
    for python_type in (bool, int, float, complex):
        if isinstance(value, python_type):
            return ArrayType((), dtypes.named(python_type), python_type is not bool)
    raise errors.DTypeError(f"Expected an array or a number, but got a {type(value).__name__}: {value!r:.60}")


def constant(value: Any, dtype: DType, weak_type: bool = False) -> ConcreteArray:
    """A host copy of a Python or NumPy value. If it is 0-d, tracing makes it a literal."""
    if isinstance(value, float) and abs(value) > 6e4:
        with np.errstate(over="ignore"):
            memory = np.array(value, dtype)
    else:
        memory = np.array(value, dtype, order="C")
    return ConcreteArray(ArrayType(memory.shape, dtype, weak_type), memory, devices.host())


def as_array(value: Any) -> Array:
    """`value` if it is an array, or else a constant of its default type."""
    if isinstance(value, Array):
        return value
    _, dtype, weak_type = type_of(value)
    return constant(value, dtype, weak_type)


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
