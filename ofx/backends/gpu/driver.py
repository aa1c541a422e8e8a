"""The interface to a vendor's runtime, compiler and libraries.

Addresses are plain integers; streams, events, functions and graphs are whatever the driver likes. Any thread
may call, but never two at once for one card, and always after `activate`. Only `cards`, `hardware`,
`compiler_version` and `compile` are free of those rules, and `has_passed` and collectives of the first.
A call that fails raises `DeviceError`.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ofx.core.ir.dtypes import DType

if TYPE_CHECKING:
    from ofx.backends.gpu.runtime.routines.vendor import Libraries
    from ofx.compiler.planning.plan import Product

Stream = Any
Event = Any
Module = Any
Graph = Any
Communicator = Any

# Every vendor takes this many bytes of kernel arguments.
MAX_ARGUMENT_BYTES = 3840
UNIQUE_ID_BYTES = TENSOR_MAP_BYTES = 128


class DeviceError(RuntimeError):
    """The vendor's runtime, compiler or BLAS reported a failure."""


@dataclass(frozen=True)
class Hardware:
    """What generated code depends on."""

    architecture: str
    wavefront: int
    # Compute units, or multiprocessors.
    processors: int
    # The shared memory that a block can declare in its source, and the most that it can ask for at launch.
    static_shared_bytes: int
    shared_bytes: int
    # Whether one instruction adds two or four floats atomically.
    vector_atomics: bool = False
    # Without the vendor's BLAS, products run on a generated kernel.
    has_blas: bool = True
    # The dtypes of operands and result, by name, for which it has no kernels worth calling.
    blas_lacks: tuple[tuple[str, str], ...] = ()
    # The largest block that leaves each thread enough registers.
    block_threads: int = 1024
    # Set for a second try at a kernel that spilled: with less unrolling, or with fewer blocks on a processor.
    saves_registers: bool = False
    spends_registers: bool = False
    # Set for a plain kernel that is to have the schedule in this place of the ranking.
    rank: int = 0
    # The dtypes of one byte that the vendor's BLAS multiplies, by name.
    blas_bytes: tuple[str, ...] = ()
    # Whether a graph is quicker if its independent launches are in branches.
    runs_branches: bool = False
    # The bytes a second that the memory's bus could move, if the card tells.
    peak_bandwidth: int = 0


class Card(NamedTuple):
    name: str
    hardware: Hardware
    blas_workspace_bytes: int = 2**25
    # Why graphs are not replayed unless the user asks, and what to warn of when the card is first used.
    why_no_graphs: str = ""
    warning: str = ""


class Resources(NamedTuple):
    """What one kernel uses: registers a thread, 32-bit registers spilled to memory, and declared shared memory."""

    registers: int
    spills: int
    shared_bytes: int


@dataclass(frozen=True)
class Binary:
    """Machine code, and the resources of each kernel in it by name."""

    code: bytes
    kernels: dict[str, Resources]


class Grid(NamedTuple):
    """The shape of a launch. It has dynamic `shared_bytes` only if the hardware allows more than can be declared.

    Only a kernel that itself waits for earlier ones, as generated kernels do, `starts_early`: before they have ended.
    """

    blocks: int
    threads: int
    shared_bytes: int = 0
    starts_early: bool = False


class TensorMap(NamedTuple):
    """How the copy engine fetches a `box` from the three-dimensional array in a kernel's buffer `slot`.

    Dimensions are listed innermost first, and `strides`, in bytes, leave that one out. A line of the box is one panel
    of a tile, and is permuted as such. float32 is rounded to TensorFloat-32.
    """

    slot: int
    dtype: DType
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


class Blas(ABC):
    """The vendor's matrix products on one card."""

    @abstractmethod
    def prepare(self, product: "Product") -> Callable[[int, int, int, Stream], None]:
        """A function that starts `product`, given the addresses of result, left and right, and a stream.

        The addresses include the operands' offsets. Products may be captured.
        Asking again for a product of the same layout should be quick.
        """

    def needs_workspace(self, product: "Product") -> bool:
        """Two products that do never overlap in time."""
        return True


class Collectives(ABC):
    """The vendor's library with NCCL's interface."""

    name: str
    # What to tell a user whose collective failed or never finished.
    advice: str

    @abstractmethod
    def function(self, name: str) -> Callable[..., Any]:
        """The native function `ncclNAME`, which takes a stream as an integer, and returns a value for `check`."""

    @abstractmethod
    def data_type(self, code: int) -> Any:
        """The argument for an `ncclDataType_t`."""

    @abstractmethod
    def operation(self, code: int) -> Any:
        """The argument for an `ncclRedOp_t`."""

    @abstractmethod
    def check(self, returned: Any) -> Any:
        """Raises `DeviceError` if a function failed."""

    @abstractmethod
    def unique_id(self) -> bytes:
        """The name of a new communicator."""

    @abstractmethod
    def join(self, unique_id: bytes, size: int, rank: int) -> Communicator:
        """Makes the current card a rank, and returns once all ranks have joined."""

    @abstractmethod
    def check_communicator(self, communicator: Communicator) -> None:
        """Raises `DeviceError` if queued work has failed."""

    @abstractmethod
    def abort(self, communicator: Communicator) -> None:
        """Ends its queued work, finished or not, and releases it."""


class Driver(ABC):
    """One vendor's libraries. Making a driver loads none of them."""

    name: str

    @abstractmethod
    def cards(self) -> list[Card]:
        """The cards by ordinal, at least one; or raises `BackendUnavailable`, quickly if there is none."""

    @abstractmethod
    def hardware(self, architecture: str) -> Hardware:
        """A typical card of `architecture`, which need not be present. Raises `ValueError` for an unknown one."""

    @abstractmethod
    def compiler_version(self) -> str: ...

    @abstractmethod
    def compile(self, source: str, architecture: str) -> Binary:
        """Compiles HIP C++ with IEEE arithmetic, no contraction and denormals kept. Needs no card."""

    @abstractmethod
    def activate(self, ordinal: int) -> None:
        """Makes a card the current one of this thread. This is called for every run, so it must be quick."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Device memory aligned to 256 bytes. Raises `MemoryError` if there is too little."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Releases device memory that no queued work uses."""

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> int:
        """Page-locked host memory, kept until the process ends. Kernels can read it at the same address."""

    @abstractmethod
    def memory_size(self) -> int:
        """The bytes that the current card has."""

    @abstractmethod
    def copy_to_device(self, destination: int, source: int, nbytes: int, stream: Stream) -> None:
        """Queues a copy from pinned memory."""

    @abstractmethod
    def copy_to_host(self, destination: int, source: int, nbytes: int, stream: Stream) -> None:
        """Queues a copy to any host memory."""

    @abstractmethod
    def copy_on_device(self, destination: int, source: int, nbytes: int, stream: Stream) -> None: ...

    @abstractmethod
    def create_stream(self) -> Stream:
        """A stream that does not synchronise with the default one."""

    @abstractmethod
    def is_idle(self, stream: Stream) -> bool:
        """Whether all its work is done. There is no call that blocks instead, as Ctrl-C could not end it."""

    @abstractmethod
    def create_event(self, *, timed: bool = False) -> Event: ...

    @abstractmethod
    def destroy_event(self, event: Event) -> None: ...

    @abstractmethod
    def seconds_between(self, first: Event, second: Event) -> float:
        """The time on the card between two timed events that have passed."""

    @abstractmethod
    def record_event(self, event: Event, stream: Stream) -> None: ...

    @abstractmethod
    def queue_wait(self, event: Event, stream: Stream) -> None:
        """Makes the later work of `stream` wait until `event` has passed."""

    @abstractmethod
    def has_passed(self, event: Event) -> bool:
        """Whether the work before the last `record_event`, if there was one, is done."""

    @abstractmethod
    def load(self, code: bytes) -> Module:
        """Loads a binary's code."""

    @abstractmethod
    def unload(self, module: Module) -> None:
        """Releases code that no queued work uses."""

    @abstractmethod
    def launcher(self, module: Module, name: str, grid: Grid, arguments: ctypes.Array[Any]) -> Callable[[Stream], None]:
        """A function that queues the kernel `name` on a one-dimensional grid, with what `arguments` then holds.

        That is the kernel's parameters, packed: each is one 8-byte word, except that the last may be several.
        """

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        """The argument that a kernel takes for the array at `address`, on a card that has a copy engine."""
        raise NotImplementedError(f"The {self.name} backend has no tensor maps.")

    @abstractmethod
    def begin_capture(self, stream: Stream) -> None:
        """Records what is queued on `stream` instead of running it, in relaxed mode: other calls stay legal."""

    @abstractmethod
    def end_capture(self, stream: Stream) -> Graph:
        """The recorded work, instantiated."""

    @abstractmethod
    def replay(self, graph: Graph, stream: Stream) -> None: ...

    @abstractmethod
    def destroy_graph(self, graph: Graph) -> None:
        """Releases a graph that is not running."""

    @abstractmethod
    def open_collectives(self) -> Collectives:
        """Loads the library for all cards. Called once."""

    @abstractmethod
    def open_blas(self, workspace: int, workspace_bytes: int) -> Blas:
        """BLAS for the current card, with device memory for its own use. Called once, if the card `has_blas`."""

    def libraries(self) -> "Libraries":
        """How to find the vendor's FFT and LAPACK."""
        raise NotImplementedError(f"The {self.name} backend has no libraries for transforms or factorisations.")
