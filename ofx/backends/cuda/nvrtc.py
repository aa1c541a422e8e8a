"""NVIDIA's run-time compiler, which needs no card."""

import importlib
import re
from functools import cache
from typing import Any

from ofx.backends.gpu.driver import Binary, DeviceError, Resources
from ofx.core.runtime.backend import BackendUnavailable

# NVRTC's own cache is off: ofx has one, and a hit there would leave out the report of resources.
_OPTIONS = ["--std=c++17", "--fmad=false", "--minimal", "--no-cache", "--ptxas-options=-v", "--disable-warnings"]


@cache
def _api() -> Any:
    try:
        api = importlib.import_module("cuda.bindings.nvrtc")
        api.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise BackendUnavailable("Compiling for NVIDIA needs NVRTC, which comes with ofx's `cuda` extra.") from error
    return api


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise DeviceError(f"NVRTC reported {returned[0].name}.")
    return returned[-1]


def version() -> str:
    _, major, minor = _api().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def capability(architecture: str) -> int:
    """The number in a name such as "sm_90"."""
    known = {f"sm_{number}": number for number in _checked(_api().nvrtcGetSupportedArchs())}
    if architecture not in known:
        raise ValueError(f"{version()} does not compile for {architecture!r}; it knows {', '.join(known)}.")
    return known[architecture]


def compile(source: str, architecture: str) -> Binary:
    api = _api()
    # wgmma is only in this variant of Hopper's instruction set.
    architecture = "sm_90a" if architecture == "sm_90" else architecture
    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *_OPTIONS)]
    program = _checked(api.nvrtcCreateProgram(source.encode(), b"ofx.cu", 0, [], []))
    try:
        (failed,) = api.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if failed:
            raise DeviceError(f"NVRTC rejected a generated kernel, which is a fault in ofx:\n{log}")
        return Binary(_fetch(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN), _resources(log))
    finally:
        api.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    content = bytearray(_checked(get_size(program)))
    _checked(get(program, content))
    return bytes(content)


def _resources(log: str) -> dict[str, Resources]:
    def count(unit: str, report: str) -> int:
        found = re.search(rf"(\d+) {unit}", report)
        return int(found[1]) if found else 0

    reports = [part.split("'", 1) for part in log.split("Compiling entry function '")[1:]]
    return {
        name: Resources(count("registers", text), count("bytes spill stores", text) // 4, count("bytes smem", text))
        for name, text in reports
    }
