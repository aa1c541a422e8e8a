"""cuFFT, cuBLAS and cuSOLVER. The numbers below are from cublas_api.h and cusolver_common.h."""

from functools import cache

from ofx.backends.gpu.driver import DeviceError
from ofx.backends.gpu.runtime.routines.vendor import Libraries, Library

_NAMES = {"fft": ("cufft", "cufft"), "blas": ("cublas", "cublas"), "solver": ("cusolver", "cusolverDn")}
_ENUMS = {
    "plain": 0, "transpose": 1, "adjoint": 2, "lower": 0, "upper": 1, "non-unit": 0, "unit": 1, "right": 1,
    "values": 0, "vectors": 1,
}  # fmt: skip


@cache
def _load(kind: str) -> Library:
    from cuda import pathfinder

    name, prefix = _NAMES[kind]
    try:
        return Library(str(pathfinder.load_nvidia_dynamic_lib(name).abs_path), prefix, "_v2" if kind == "blas" else "")
    except pathfinder.DynamicLibNotFoundError as error:
        raise DeviceError(f"This needs NVIDIA's {name}, which comes with ofx's `cuda` extra.") from error


LIBRARIES = Libraries(_load, _ENUMS, spoils_operands=False)
