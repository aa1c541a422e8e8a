"""The array API standard's ways to find `ofx.numpy` and to ask what it can do."""

import sys
from types import ModuleType
from typing import Any

from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.runtime import devices
from ofx.core.runtime.backend import Device
from ofx.numpy.datatypes import isdtype

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
_STANDARD = (dtypes.bool_, *dtypes.SIGNED, *dtypes.UNSIGNED, dtypes.float32, dtypes.float64, *dtypes.COMPLEX)


def namespace(api_version: str | None) -> ModuleType:
    if api_version is not None and api_version not in VERSIONS:
        raise ValueError(f"ofx follows the array API standard from {VERSIONS[0]} to {VERSIONS[-1]}, not {api_version}.")
    return sys.modules["ofx.numpy"]


class NamespaceInfo:
    """What `ofx.numpy` offers."""

    def capabilities(self) -> dict[str, Any]:
        # Shapes may depend on data outside jit alone, so generic code should not count on it.
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> Device:
        return devices.current_device()

    def devices(self) -> list[Device]:
        return devices.devices()

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        kinds = {"real floating": float, "complex floating": complex, "integral": int, "indexing": int}
        return {kind: dtypes.named(python_type) for kind, python_type in kinds.items()}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        return {dtype.name: dtype for dtype in _STANDARD if kind is None or isdtype(dtype, kind)}
