"""Finding ROCm and AMD's cards, and saying what is missing. Nothing here loads a library of ROCm's."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from glob import glob
from importlib.util import find_spec
from pathlib import Path

from ofx.core.runtime.backend import BackendUnavailable

# The kernel driver's entry, its device file, and what takes their place under WSL.
KERNEL_DRIVER, DEVICE_FILE, WSL_DEVICE_FILE = Path("/sys/class/kfd/kfd"), Path("/dev/kfd"), Path("/dev/dxg")
_SYSTEM_FOLDERS = ("/usr/local/lib", "/usr/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/lib")
_LOADED_BY_HIP_PYTHON = ("amdhip64", "hiprtc", "rccl")
_VISIBILITY = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def has_card() -> bool:
    return DEVICE_FILE.exists() or KERNEL_DRIVER.exists()


def is_worth_asking() -> bool:
    """Whether HIP might find a card. Loading it to ask takes time that most machines need not spend."""
    return has_card() or WSL_DEVICE_FILE.exists() or bool(_named_root())


def require(name: str) -> Path:
    """The library `name`, or else an error that says how to get it."""
    if not (find_spec("rocm") and find_spec("rocm.bindings") and find_spec("msgpack")):
        reason = "ROCm needs hip-python and msgpack: install ofx with its `rocm` extra."
    elif path := find(name):
        return path
    else:
        where = f"under ROCM_PATH={_named_root()}" if _named_root() else "under /opt/rocm, conda or pip"
        reason = (
            f"There is no lib{name}.so {where}. Install ROCm 6.3 or later (AMD's rocm-hip-runtime-dev, or "
            "conda-forge's hip-runtime-amd), or set ROCM_PATH to the folder that holds its `lib`."
        )
    raise BackendUnavailable(reason, has_hardware=has_card())


def find(name: str) -> Path | None:
    """The file of the library `name`, such as "hipblas". hip-python loads the same one within `exported_root`."""
    from rocm.bindings.util.paths import get_library_path

    with exported_root():
        path = Path(os.fsdecode(get_library_path(name)))
    if path.parent != Path():
        return path.absolute()
    folders = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), *_SYSTEM_FOLDERS]
    found = [folder / path for folder in map(Path, folders) if (folder / path).exists()]
    if not found and name not in _LOADED_BY_HIP_PYTHON:
        # The name without a version comes only with a library's development package.
        places = map(Path, [f"{root()}/lib", *folders])
        found = [file for folder in places for file in sorted(folder.glob(f"lib{name}.so.*")) if file.exists()]
    return found[0] if found else None


def root() -> str:
    """The folder that ROCm is installed in, unless it comes from pip or the system's own packages."""
    versioned = sorted(glob("/opt/rocm-*"), key=lambda name: list(map(int, re.findall(r"\d+", name))), reverse=True)
    folders = ["/opt/rocm", sys.prefix, os.environ.get("CONDA_PREFIX"), *versioned]
    found = (folder for folder in folders if folder and Path(folder, "lib/libamdhip64.so").exists())
    return _named_root() or next(found, "/opt/rocm")


@contextmanager
def exported_root() -> Iterator[None]:
    """Shows `root()` to hip-python, which on its own knows nothing of conda."""
    if _named_root():
        yield
        return
    os.environ["ROCM_PATH"] = root()
    try:
        yield
    finally:
        os.environ.pop("ROCM_PATH", None)


def _named_root() -> str | None:
    return os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME")


def why_no_card() -> BackendUnavailable:
    """The likely reason for HIP to see no card."""
    if not has_card():
        return BackendUnavailable("There is no AMD card, or the amdgpu kernel driver is not loaded.")
    hidden = [f"{name}={os.environ[name]!r}" for name in _VISIBILITY if name in os.environ]
    if not DEVICE_FILE.exists():
        reason = f"{DEVICE_FILE} is missing. Start a container with `--device=/dev/kfd --device=/dev/dri`."
    elif not os.access(DEVICE_FILE, os.R_OK | os.W_OK):
        group = _group_of(DEVICE_FILE)
        reason = (
            f"You may not open {DEVICE_FILE}. Join its group with `sudo usermod -aG {group} $USER` and log in "
            f"again, or start a container with `--group-add {group}`."
        )
    elif hidden:
        return BackendUnavailable(f"HIP sees no card with {' and '.join(hidden)}.")
    else:
        reason = (
            "HIP sees no card. Check that you may open /dev/dri/renderD* (group `render`), and that this ROCm "
            "release supports the card: `rocminfo` should list it."
        )
    return BackendUnavailable(reason, has_hardware=True)


def _group_of(path: Path) -> str:
    try:
        return path.group()
    except KeyError:
        return str(path.stat().st_gid)


def why_no_blas(architecture: str) -> str | None:
    """Why products on `architecture` cannot go to hipBLAS, if they cannot."""
    return "OFX_ROCM_BLAS is 0" if os.environ.get("OFX_ROCM_BLAS") == "0" else why_no_rocblas(architecture)


def why_no_rocblas(architecture: str) -> str | None:
    """Why rocBLAS, on which hipBLAS and hipSOLVER are built, cannot serve `architecture`, if it cannot.

    It ends the process when it has no kernels for a card, so this looks for them where it would.
    """
    rocblas = find("rocblas")
    if not (find("hipblas") and rocblas):
        return "hipBLAS is not installed (AMD's package is `hipblas`)"
    if named := os.environ.get("ROCBLAS_TENSILE_LIBPATH"):
        folders = [Path(named)]
    else:
        beside = {rocblas.parent, rocblas.resolve().parent}
        folders = [folder / place for folder in beside for place in ("library", "../rocblas/library", "rocblas")]
    indexes = {f"TensileLibrary_lazy_{architecture}", f"TensileLibrary_{architecture}", "TensileLibrary"}
    for folder in folders:
        if any(file.name.partition(".")[0] in indexes for file in folder.rglob("TensileLibrary*")):
            return None
    return f"the installed rocBLAS has no kernels for {architecture}"
