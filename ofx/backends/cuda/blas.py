"""Matrix products through cuBLASLt. The numbers below are from cublasLt.h and library_types.h."""

import ctypes
import dataclasses
import weakref
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import lru_cache
from typing import Any

from ofx.backends.gpu.driver import Blas, DeviceError, Stream
from ofx.compiler.planning.plan import ALIGNMENT, Buffer, Product
from ofx.core.ir import dtypes

_DATA_TYPES = {
    "float32": 0, "float64": 1, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14, "float8_e4m3fn": 28,
    "float8_e5m2": 29,
}  # fmt: skip
# By the dtype of the sums, and for TensorFloat-32.
_COMPUTE_TYPES, _COMPUTE_TF32 = {"float32": 68, "float64": 70, "int32": 72}, 77
_TRANSPOSE_A, _TRANSPOSE_B = 3, 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENT_A, _ALIGNMENT_B = 1, 3, 5, 6
_REDUCE_IN_COMPUTE_TYPE = 2
# A cublasLtMatmulHeuristicResult_t, which starts with the algorithm and then the size of its workspace.
_Heuristic, _WORKSPACE_WORD = c_uint64 * 12, 8
_NOWHERE = Buffer("arena", 0, 0)

Multiply = Callable[[int, int, int, Stream], None]


class CublasLt(Blas):
    """cuBLAS is column-major, so it is asked for the transposed product: its A is the right operand."""

    def __init__(self, workspace: int, workspace_bytes: int) -> None:
        from cuda import pathfinder

        try:
            path = pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path
        except pathfinder.DynamicLibNotFoundError as error:
            raise DeviceError("Products on an NVIDIA card need cuBLAS, which comes with ofx's `cuda` extra.") from error
        self._library = ctypes.CDLL(path)
        self._library.cublasLtGetStatusName.restype = ctypes.c_char_p
        self._library.cublasLtMatmul.argtypes = [c_void_p] * 14 + [c_size_t, c_void_p]
        self._workspace, self._workspace_bytes = workspace, workspace_bytes
        self._handle = self._create("cublasLt")
        self._prepared = lru_cache(maxsize=1024)(self._prepare)

    def prepare(self, product: Product) -> Multiply:
        return self._look_up(product)[0]

    def needs_workspace(self, product: Product) -> bool:
        return self._look_up(product)[1] > 0

    def _look_up(self, product: Product) -> tuple[Multiply, int]:
        left, right = (
            matrices._replace(buffer=_NOWHERE, offset=matrices.offset % ALIGNMENT)
            for matrices in (product.left, product.right)
        )
        return self._prepared(dataclasses.replace(product, result=_NOWHERE, left=left, right=right, lines=()))

    def _prepare(self, product: Product) -> tuple[Multiply, int]:
        """The function, and the bytes of the workspace that it uses."""
        left, right, m, n, k = product.left, product.right, product.m, product.n, product.k
        sums, fast = dtypes.accumulator(product.result_dtype), product.dtype == dtypes.float32 and not product.exact
        compute = _COMPUTE_TF32 if fast else _COMPUTE_TYPES[sums.name]
        left_dtype, right_dtype = product.codings or (product.dtype, product.dtype)
        operation = self._create("cublasLtMatmulDesc", compute, _DATA_TYPES[sums.name])
        self._set("cublasLtMatmulDesc", operation, _TRANSPOSE_A, c_int(right.transposed))
        self._set("cublasLtMatmulDesc", operation, _TRANSPOSE_B, c_int(left.transposed))

        def layout(dtype: dtypes.DType, shape: tuple[int, int], leading: int, batch_stride: int) -> c_void_p:
            made = self._create(
                "cublasLtMatrixLayout", _DATA_TYPES[dtype.name], *map(c_uint64, shape), c_int64(leading)
            )
            if product.batch > 1:
                self._set("cublasLtMatrixLayout", made, _BATCH_COUNT, c_int(product.batch))
                self._set("cublasLtMatrixLayout", made, _BATCH_STRIDE, c_int64(batch_stride))
            return made

        a = layout(right_dtype, (k, n) if right.transposed else (n, k), right.leading, right.batch_stride)
        b = layout(left_dtype, (m, k) if left.transposed else (k, m), left.leading, left.batch_stride)
        c = layout(product.result_dtype, (n, m), n, m * n)
        algorithm = self._choose_algorithm(product, operation, a, b, c)
        one, zero = (sums.type(value).tobytes() for value in (1, 0))
        matmul, start = self._library.cublasLtMatmul, (self._handle, operation, one)
        end = algorithm, self._workspace, algorithm[_WORKSPACE_WORD]

        def multiply(result: int, left: int, right: int, stream: Stream) -> None:
            self._check(matmul(*start, right, a, left, b, zero, result, c, result, c, *end, int(stream)))

        destroy_layout = self._library.cublasLtMatrixLayoutDestroy
        for destroy, made in [
            (self._library.cublasLtMatmulDescDestroy, operation),
            *[(destroy_layout, x) for x in (a, b, c)],
        ]:
            weakref.finalize(multiply, destroy, made).atexit = False
        return multiply, algorithm[_WORKSPACE_WORD]

    def _choose_algorithm(self, product: Product, operation: c_void_p, a: c_void_p, b: c_void_p, c: c_void_p) -> Any:
        kind = "cublasLtMatmulPreference"
        preference = self._create(kind)
        self._set(kind, preference, _MAX_WORKSPACE, c_uint64(self._workspace_bytes))
        # This leaves out the scheme that adds split products atomically, so results repeat.
        self._set(kind, preference, _REDUCTION_SCHEMES, c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        for attribute, matrices in ((_ALIGNMENT_A, product.right), (_ALIGNMENT_B, product.left)):
            address = matrices.offset * product.dtype.itemsize | ALIGNMENT
            self._set(kind, preference, attribute, c_uint32(address & -address))
        best, found = _Heuristic(), c_int()
        search = self._library.cublasLtMatmulAlgoGetHeuristic
        status = search(self._handle, operation, a, b, c, c, preference, 1, best, byref(found))
        self._library.cublasLtMatmulPreferenceDestroy(preference)
        self._check(status)
        if not found.value:
            raise DeviceError(f"cuBLAS has no kernel for {product}.")
        return best

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        made = c_void_p()
        self._check(getattr(self._library, f"{kind}Create")(byref(made), *arguments))
        return made

    def _set(self, kind: str, target: c_void_p, attribute: int, value: Any) -> None:
        setter = getattr(self._library, f"{kind}SetAttribute")
        self._check(setter(target, attribute, byref(value), c_size_t(ctypes.sizeof(value))))

    def _check(self, status: int) -> None:
        if status:
            raise DeviceError(f"cuBLAS reported {self._library.cublasLtGetStatusName(status).decode()}.")
