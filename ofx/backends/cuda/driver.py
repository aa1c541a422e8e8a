"""The driver interface on CUDA's driver API."""

import ctypes
import dataclasses
import importlib
import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from ofx.backends.cuda import nvrtc, structures
from ofx.backends.gpu.driver import (
    Binary,
    Blas,
    Card,
    Collectives,
    DeviceError,
    Driver,
    Event,
    Graph,
    Grid,
    Hardware,
    Module,
    Stream,
    TensorMap,
)
from ofx.core.runtime.backend import BackendUnavailable

_STATIC_SHARED_BYTES = 48 * 1024
# The most shared memory for a block, in KiB, by compute capability. Others have 99.
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_OLDEST_DRIVER = 13000
_OUT_OF_MEMORY, _NO_DEVICE, _NOT_READY = 2, 100, 600


def _checked(returned: tuple[Any, ...]) -> Any:
    """The value in a binding's (status, value), if there is one."""
    if returned[0]:
        kind = MemoryError if returned[0] == _OUT_OF_MEMORY else DeviceError
        raise kind(f"CUDA reported {returned[0].name}.")
    return returned[-1]


def _pointer(handle: Any) -> Any:
    """A binding's handle, converted once for the calls that go through ctypes, which is quicker than the bindings."""
    return ctypes.c_void_p.from_param(int(handle))


def _hardware(capability: int, processors: int, shared_bytes: int) -> Hardware:
    sizes = 32, processors, _STATIC_SHARED_BYTES, shared_bytes
    floats = ("float8_e4m3fn", "float8_e5m2") if capability >= 89 else ()
    return Hardware(
        f"sm_{capability}", *sizes, vector_atomics=capability >= 90, blas_bytes=("int8", *floats), runs_branches=True
    )


class CudaDriver(Driver):
    """Uses each card's primary context, which other libraries in the process share."""

    name = "cuda"

    def __init__(self) -> None:
        self._activators: dict[int, Callable[[], int]] = {}

    @cached_property
    def _api(self) -> Any:
        return importlib.import_module("cuda.bindings.driver")

    @cached_property
    def _library(self) -> ctypes.CDLL:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")

    def cards(self) -> list[Card]:
        # The bindings take a tenth of a second to import, so look for the system's library first.
        try:
            _ = self._library
        except OSError:
            has_hardware = os.path.exists("/dev/nvidiactl")
            raise BackendUnavailable("NVIDIA's driver is not installed.", has_hardware=has_hardware) from None
        try:
            api = self._api
        except ImportError:
            reason = "An NVIDIA card needs ofx's `cuda` extra, which is not installed."
            raise BackendUnavailable(reason, has_hardware=os.path.exists("/dev/nvidiactl")) from None
        if status := api.cuInit(0)[0]:
            raise BackendUnavailable(f"CUDA did not start: {status.name}.", has_hardware=status != _NO_DEVICE)
        if _checked(api.cuDriverGetVersion()) < _OLDEST_DRIVER:
            raise BackendUnavailable("NVIDIA's driver is too old: CUDA 13 needs version 580.", has_hardware=True)
        cards = [self._card(ordinal) for ordinal in range(_checked(api.cuDeviceGetCount()))]
        if not cards:
            raise BackendUnavailable("CUDA found no card.")
        try:
            for card in cards:
                nvrtc.capability(card.hardware.architecture)
        except (BackendUnavailable, ValueError) as reason:
            raise BackendUnavailable(str(reason), has_hardware=True) from None
        return cards

    def _card(self, ordinal: int) -> Card:
        api = self._api
        device = _checked(api.cuDeviceGet(ordinal))

        def attribute(name: str) -> int:
            key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _checked(api.cuDeviceGetAttribute(key, device))

        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        sizes = attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        name = _checked(api.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        # The clock is in kilohertz, the width in bits, and data moves on both edges.
        bandwidth = attribute("MEMORY_CLOCK_RATE") * 1000 * attribute("GLOBAL_MEMORY_BUS_WIDTH") // 4
        return Card(name, dataclasses.replace(_hardware(capability, *sizes), peak_bandwidth=bandwidth))

    def hardware(self, architecture: str) -> Hardware:
        capability = nvrtc.capability(architecture)
        return _hardware(capability, 132, _SHARED_KIB.get(capability, 99) * 1024)

    def compiler_version(self) -> str:
        return nvrtc.version()

    def compile(self, source: str, architecture: str) -> Binary:
        return nvrtc.compile(source, architecture)

    def activate(self, ordinal: int) -> None:
        if ordinal not in self._activators:
            context = _checked(self._api.cuDevicePrimaryCtxRetain(_checked(self._api.cuDeviceGet(ordinal))))
            self._activators[ordinal] = partial(self._library.cuCtxSetCurrent, _pointer(context))
        if status := self._activators[ordinal]():
            _checked((self._api.CUresult(status),))

    def allocate(self, nbytes: int) -> int:
        return int(_checked(self._api.cuMemAlloc(nbytes)))

    def free(self, address: int) -> None:
        _checked(self._api.cuMemFree(address))

    def allocate_pinned(self, nbytes: int) -> int:
        return int(_checked(self._api.cuMemHostAlloc(nbytes, 0)))

    def memory_size(self) -> int:
        return int(_checked(self._api.cuMemGetInfo()))

    def copy_to_device(self, destination: int, source: int, nbytes: int, stream: Stream) -> None:
        _checked(self._api.cuMemcpyHtoDAsync(destination, source, nbytes, stream))

    def copy_to_host(self, destination: int, source: int, nbytes: int, stream: Stream) -> None:
        _checked(self._api.cuMemcpyDtoHAsync(destination, source, nbytes, stream))

    def copy_on_device(self, destination: int, source: int, nbytes: int, stream: Stream) -> None:
        _checked(self._api.cuMemcpyDtoDAsync(destination, source, nbytes, stream))

    def create_stream(self) -> Stream:
        return _checked(self._api.cuStreamCreate(self._api.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def is_idle(self, stream: Stream) -> bool:
        returned = self._api.cuStreamQuery(stream)
        return returned[0] != _NOT_READY and not _checked(returned)

    def create_event(self, *, timed: bool = False) -> Event:
        flags = self._api.CUevent_flags
        return _checked(self._api.cuEventCreate(flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING))

    def destroy_event(self, event: Event) -> None:
        _checked(self._api.cuEventDestroy(event))

    def seconds_between(self, first: Event, second: Event) -> float:
        return _checked(self._api.cuEventElapsedTime(first, second)) / 1000

    def record_event(self, event: Event, stream: Stream) -> None:
        _checked(self._api.cuEventRecord(event, stream))

    def queue_wait(self, event: Event, stream: Stream) -> None:
        _checked(self._api.cuStreamWaitEvent(stream, event, 0))

    def has_passed(self, event: Event) -> bool:
        returned = self._api.cuEventQuery(event)
        return returned[0] != _NOT_READY and not _checked(returned)

    def load(self, code: bytes) -> Module:
        return _checked(self._api.cuModuleLoadData(code))

    def unload(self, module: Module) -> None:
        _checked(self._api.cuModuleUnload(module))

    def launcher(self, module: Module, name: str, grid: Grid, arguments: ctypes.Array[Any]) -> Callable[[Stream], None]:
        api, attributes = self._api, self._api.CUfunction_attribute
        function = _checked(api.cuModuleGetFunction(module, name.encode()))
        if grid.shared_bytes:
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(api.cuFuncSetAttribute(function, limit, grid.shared_bytes))
        capability = _checked(api.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_BINARY_VERSION, function))
        config = structures.LaunchConfig.of(grid, starts_early=grid.starts_early and capability >= 90)
        first = ctypes.addressof(arguments)
        places = (ctypes.c_size_t * len(arguments))(*range(first, first + ctypes.sizeof(arguments), 8))
        launch = partial(
            self._library.cuLaunchKernelEx, ctypes.byref(config), _pointer(function), ctypes.byref(places), None
        )
        last_stream = None

        def start(stream: Stream, _alive: object = arguments) -> None:
            nonlocal last_stream
            if stream is not last_stream:
                config.stream, last_stream = int(stream), stream
            if status := launch():
                _checked((api.CUresult(status),))

        return start

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        status, encoded = structures.encode(self._library, tensor_map, address)
        return _checked((self._api.CUresult(status), encoded))

    def begin_capture(self, stream: Stream) -> None:
        _checked(self._api.cuStreamBeginCapture(stream, self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))

    def end_capture(self, stream: Stream) -> Graph:
        recorded = _checked(self._api.cuStreamEndCapture(stream))
        try:
            return _checked(self._api.cuGraphInstantiate(recorded, 0))
        finally:
            self._api.cuGraphDestroy(recorded)

    def replay(self, graph: Graph, stream: Stream) -> None:
        _checked(self._api.cuGraphLaunch(graph, stream))

    def destroy_graph(self, graph: Graph) -> None:
        _checked(self._api.cuGraphExecDestroy(graph))

    def open_collectives(self) -> Collectives:
        from ofx.backends.cuda.nccl import Nccl

        return Nccl()

    def open_blas(self, workspace: int, workspace_bytes: int) -> Blas:
        from ofx.backends.cuda.blas import CublasLt

        return CublasLt(workspace, workspace_bytes)

    def libraries(self) -> Any:
        from ofx.backends.cuda.libraries import LIBRARIES

        return LIBRARIES
