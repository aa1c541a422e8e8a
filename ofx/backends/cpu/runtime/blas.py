"""OpenBLAS, as a way to do one tile of a product, or one small factorisation, on the calling thread."""

import ctypes
import importlib.util
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ofx.backends.cpu.codegen import llvm

PRODUCTS = {"float": "scipy_cblas_sgemm", "double": "scipy_cblas_dgemm"}


def load(symbols: Iterable[str]) -> None:
    """Lets generated code call `symbols`."""
    for symbol in symbols:
        llvm.define(symbol, _library()[symbol])


@cache
def _library() -> ctypes.CDLL:
    # Importing the package would make its symbols global, and SciPy would then use this one-thread copy.
    package = importlib.util.find_spec("scipy_openblas32")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("Matrix products on the CPU need the package scipy-openblas32.")
    path = next(Path(package.origin).with_name("lib").glob("libscipy_openblas*"))
    # OpenBLAS starts its threads as it loads, and they would spin beside ours.
    before = os.environ.get("OPENBLAS_NUM_THREADS")
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    try:
        library = ctypes.CDLL(str(path))
    finally:
        if before is None:
            os.unsetenv("OPENBLAS_NUM_THREADS")
        else:
            os.putenv("OPENBLAS_NUM_THREADS", before)
    library.scipy_openblas_set_num_threads(1)
    return library
