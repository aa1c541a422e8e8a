"""The protocol that a backend implements."""

import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ofx.core.ir.types import ArrayType

# What a backend compiles. Every backend takes the IR's `Program`, which is built on the devices defined here.
Code = TypeVar("Code")
# An array's memory, freed with its last reference. On the CPU it is a NumPy array of the `stored` shape and
# dtype, with any strides, and several arrays may be views of one; on a GPU it is the backend's own object.
# An array that shares another's memory holds its own `view()` of it, which is how donation knows to copy.
Memory = Any
# Takes the memory of each argument and returns that of each result. On a GPU it returns before the work is done.
Executable = Callable[..., Sequence[Memory]]
# The same for several devices at once: a list of arguments, and then of results, for each local device.
# An optional second argument is a checksum, in which all processes must agree if the program has collectives.
MeshExecutable = Callable[..., Sequence[Sequence[Memory]]]


@dataclass(eq=False)
class Device:
    """One processor with its own memory. There is one such object for each. Joining a job renumbers it."""

    backend: "Backend"
    id: int
    device_kind: str
    process_index: int = 0
    # Whether this process drives it.
    is_local: bool = True

    @property
    def platform(self) -> str:
        return "cpu" if self.backend.name == "cpu" else "gpu"

    def memory_stats(self) -> dict[str, int]:
        """Bytes in use, cached for reuse, reserved (those two together), at the peak and in all; see docs/limits.md."""
        self.require_local()
        reserved, cached, peak, limit = self.backend.memory_use(self)
        sizes = {"bytes_in_use": reserved - cached, "bytes_cached": cached, "bytes_reserved": reserved}
        return sizes | {"peak_bytes_in_use": peak, "bytes_limit": limit}

    def require_local(self) -> None:
        if not self.is_local:
            raise ValueError(f"{self} belongs to process {self.process_index}; this one has ofx.local_devices().")

    def __repr__(self) -> str:
        return f"{self.backend.name}:{self.id}"


@dataclass(frozen=True)
class KernelReport:
    """One launch site. From `binary` to `occupancy`, the fields are for fused kernels on a GPU.

    The first of `lines` is that of its main work, and `scope` that line's named scopes, joined by "/".
    """

    name: str
    kind: str  # "fused" or "library"
    source: str
    lines: tuple[str, ...]
    binary: builtins.bytes | None = None
    registers: int | None = None
    spills: int | None = None
    shared_bytes: int | None = None
    # The blocks that a compute unit holds at once, by their registers, shared memory and threads.
    occupancy: int | None = None
    # The size of the arrays that it reads or writes, in whole or in part, and that of the parts.
    bytes: int = 0
    bytes_moved: int = 0
    # The seconds that the cost model expects one launch to take, on a GPU.
    estimate: float | None = None
    scope: str = ""
    operands: tuple[ArrayType, ...] = ()
    results: tuple[ArrayType, ...] = ()
    # In one call. Before it is run, a loop of unknown length counts once, as does each branch.
    launches: int = 1
    # The operations of one launch's products, or if it has none its others on floats, and the device's FLOP/s for such.
    flops: int | None = None
    peak_rate: float | None = None

    @property
    def facts(self) -> list[str]:
        if self.registers is None:
            return [self.kind]
        shared = [f"{self.shared_bytes:,} B shared"] if self.shared_bytes else []
        return [f"{self.registers} registers", f"{self.spills} spills", *shared, f"occupancy {self.occupancy}"]


class Note(NamedTuple):
    """Why the compiler did something costly, and the user's line that it concerns."""

    text: str
    line: str


class Holder(NamedTuple):
    """Some `arrays` that hold `bytes` at the peak: an argument, the results, or intermediates that are alike."""

    name: str
    bytes: int
    arrays: int
    line: str = ""
    scope: str = ""

    @property
    def description(self) -> str:
        return f"{self.name} ({self.arrays:,} arrays)" if self.arrays > 1 else self.name


@dataclass(frozen=True)
class Compilation:
    """What a backend made of a program. `holders` leave out the arguments."""

    kernels: tuple[KernelReport, ...]
    launches: int | None
    peak_bytes: int
    notes: tuple[Note, ...] = ()
    holders: tuple[Holder, ...] = ()


class MemoryUse(NamedTuple):
    """In bytes: what ofx holds of a device, how much of that is free, the most it has held, and the device's size."""

    reserved: int
    cached: int
    peak: int
    limit: int


MOST_SPANS = 50_000


class Timings(NamedTuple):
    """One call: each site's launches and seconds, and the site and seconds of the first `MOST_SPANS` launches."""

    launches: list[int]
    seconds: list[float]
    spans: list[tuple[int, float]]


class Timed(NamedTuple):
    """A program that times its kernels. `run` is called as a `MeshExecutable`, and times the first local device."""

    compilation: Compilation
    run: Callable[[Sequence[Sequence[Memory]]], Timings]


class BackendUnavailable(RuntimeError):
    """A backend cannot be used. `has_hardware` says that a card is there all the same, so the user should hear why."""

    def __init__(self, reason: str, *, has_hardware: bool = False) -> None:
        super().__init__(reason)
        self.has_hardware = has_hardware


class Backend(ABC, Generic[Code]):
    """Memory and compilation for one kind of device. The package `ofx.backends.NAME` holds it as `backend`."""

    name: str

    @abstractmethod
    def devices(self) -> Sequence[Device]:
        """The same devices of this machine each time, at least one; or raises `BackendUnavailable`."""

    @abstractmethod
    def upload(self, value: np.ndarray, device: Device) -> Memory:
        """A copy of `value`, which may have any strides and may change as soon as this returns."""

    def upload_scalar(self, value: np.ndarray, device: Device) -> Memory:
        """As `upload`, for a 0-d value that one computation will only read. The memory may be shared."""
        return self.upload(value, device)

    @abstractmethod
    def download(self, memory: Memory, type: ArrayType) -> np.ndarray:
        """The value, once it is ready, as a read-only array."""

    @abstractmethod
    def wait(self, memory: Memory) -> None:
        """Returns once the value is ready, and raises if computing it failed."""

    def is_ready(self, memory: Memory) -> bool:
        """Whether `wait` would return at once."""
        return True

    @abstractmethod
    def duplicate(self, memory: Memory, type: ArrayType) -> Memory:
        """A dense copy on the same device."""

    @abstractmethod
    def lend(self, memory: Memory, type: ArrayType, stream: int | None) -> np.ndarray:
        """A NumPy array at the address of `memory`, which it keeps alive and safe from donation.

        On a GPU it must not be read, and the value is ready for later work on DLPack's `stream`.
        """

    @abstractmethod
    def borrow(self, described: np.ndarray, device: Device, may_copy: bool) -> Memory:
        """The memory at the address of `described`, which is never overwritten. On a GPU it must be dense."""

    def memory_use(self, device: Device) -> MemoryUse:
        raise NotImplementedError(f"The {self.name} backend does not count its memory.")

    def release_memory(self) -> int:
        """Frees what is cached on all its devices, and returns the bytes."""
        return 0

    def stream_number(self, device: Device) -> int | None:
        """DLPack's number for the stream that runs the work of `device`."""
        return None

    @abstractmethod
    def compile(
        self, program: Code, device: Device, *, donated: frozenset[int] = frozenset(), eager: bool = False
    ) -> Executable:
        """Makes `program` runnable, from any thread.

        The arguments at `donated` may be overwritten, unless something else can still see their memory.
        An `eager` program is one operation, which is likely to come again with other shapes.
        """

    def compile_for_mesh(self, program: Code, devices: Sequence[Device], donated: frozenset[int]) -> MeshExecutable:
        """As `compile`, for a program with collectives that each of `devices`, a flattened mesh, runs."""
        raise NotImplementedError(f"The {self.name} backend cannot run a program on several devices.")

    def compile_timed(self, program: Code, devices: Sequence[Device], donated: frozenset[int]) -> Timed:
        """As `compile_for_mesh`, with a clock around each kernel. There may be just one device."""
        raise NotImplementedError(f"The {self.name} backend cannot time its kernels.")

    def measure_bandwidth(self, device: Device) -> float:
        """The bytes a second, read plus written, of a copy that is too large for the caches."""
        raise NotImplementedError(f"The {self.name} backend cannot time its kernels.")

    @abstractmethod
    def explain(self, program: Code, architecture: str | None, donated: frozenset[int]) -> Compilation:
        """Compiles for `architecture`, which needs no device, or else for the first device. Runs nothing."""
