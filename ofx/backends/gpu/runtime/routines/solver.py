"""The routines of `ofx.lax.linalg.lapack`, through cuSOLVER and cuBLAS or hipSOLVER and hipBLAS.

Many small matrices go to a batched function, in one call. Large ones each fill the card, and go one at a time.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Iterable
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from ofx.backends.gpu.runtime.context import Context
from ofx.backends.gpu.runtime.memory import Memory
from ofx.backends.gpu.runtime.routines.vendor import Library
from ofx.compiler.algorithms.factorizations import are_many, has_batched_svd
from ofx.compiler.planning.plan import Routine
from ofx.core.ir import dtypes

_LETTERS = {dtypes.float32: "S", dtypes.float64: "D", dtypes.complex64: "C", dtypes.complex128: "Z"}
# cudaDataType and hipDataType.
_DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.complex64: 4, dtypes.complex128: 5}
# From this length on, a triangular solve for one vector is quicker by the function for vectors.
_LONG_VECTOR = 256
# Some batched kernels count matrices in a 16-bit dimension of their grid.
_MAX_BATCH = 2**16 - 16


def lacking(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"This GPU's libraries do not offer {what}. Compute it on the CPU, with "
        'ofx.device_put(x, ofx.devices("cpu")[0]), or call SciPy through ofx.pure_callback.'
    )


@functools.cache
def _open(context: Context, name: str) -> tuple[Library, c_void_p]:
    libraries, card = context.driver.libraries(), context.driver.cards()[context.ordinal]
    library = libraries.load(name)
    if reason := libraries.why_no_algebra(card.hardware.architecture):
        raise lacking(f"factorizations and triangular solves, since {reason}")
    handle = library.create()
    library("SetStream", handle, c_void_p(int(context.stream)))
    if (setting := context.driver.libraries().repeatable.get(name)) and library.has(setting[0]):
        library(setting[0], handle, setting[1])
    return library, handle


@functools.cache
def _settings(context: Context, kind: str) -> c_void_p:
    """An object of default settings, which some functions ask for."""
    return _open(context, "solver")[0].create(f"Create{kind}")


class _Stack(NamedTuple):
    """An array with `stride` bytes for each problem."""

    address: int
    stride: int

    def __call__(self, problem: int = 0) -> c_void_p:
        return c_void_p(self.address + problem * self.stride)


def prepare(step: Routine, context: Context) -> Callable[..., None]:
    *batch, columns, rows = step.operands[0].type.shape
    if max(rows, columns, step.operands[-1].type.shape[-1]) >= 2**31:
        raise ValueError(f"{step.name} on a GPU takes matrices with fewer than 2**31 rows and columns.")
    if step.name == "geev" and step.params["left"]:
        raise lacking("left eigenvectors")
    if step.name == "geev" and not _open(context, "solver")[0].has("Xgeev"):
        raise lacking("the eigenvalues of a matrix that is not Hermitian")
    count, dtype = math.prod(batch), step.operands[0].type.dtype
    strides = [array.type.nbytes // max(count, 1) for array in (*step.operands, *step.results)]

    def solve(*addresses: int) -> None:
        for done in range(0, count, _MAX_BATCH):
            stacks = [_Stack(address + done * stride, stride) for address, stride in zip(addresses, strides)]
            call = _Call(context, dtype, min(count - done, _MAX_BATCH), rows, columns)
            getattr(call, step.name)(*stacks, **step.params)

    return solve


class _Call:
    """One routine on `count` matrices of m rows and n columns. Its methods take the operands and then the results."""

    def __init__(self, context: Context, dtype: dtypes.DType, count: int, m: int, n: int) -> None:
        self.context, self.dtype, self.count, self.m, self.n = context, dtype, count, m, n
        self.enums = context.driver.libraries().enums
        self.are_many = are_many(count, max(m, n))
        # Memory that is dropped goes to the next taker, so it is held until all the work is queued.
        self.held: list[Memory] = []

    def potrf(self, a: _Stack, factor: _Stack, status: _Stack) -> None:
        n, upper, lower = self.n, self.enums["upper"], self.enums["lower"]
        if self.are_many:
            self.copy(a, factor)
            return self.solver("potrfBatched", upper, n, self.pointers(factor), n, status(), self.count)
        # cuSOLVER finds a lower factor two or three times as quickly as an upper one.
        turned = self.scratch(a.stride)
        work = self.workspace("potrf", lower, n, turned, n)
        for i in range(self.count):
            self.adjoint(a(i), turned)
            self.solver("potrf", lower, n, turned, n, *work, status(i))
            self.adjoint(turned, factor(i))

    def getrf(self, a: _Stack, both: _Stack, pivots: _Stack) -> None:
        m, n, status = self.m, self.n, self.scratch(4 * self.count)
        self.copy(a, both)
        singly: Iterable[int] = range(self.count)
        if self.are_many and m == n:
            self.blas("getrfBatched", n, self.pointers(both), n, pivots(), status, self.count)
            # After a pivot of zero, cuBLAS's batched function gives wrong factors. Those matrices are done again.
            singly = np.flatnonzero(self.context.read(status.value or 0, np.empty(self.count, np.int32))).tolist()
            for i in singly:
                self.context.driver.copy_on_device(both(i).value or 0, a(i).value or 0, a.stride, self.context.stream)
        work, _ = self.workspace("getrf", m, n, both(), m)
        for i in singly:
            self.solver("getrf", m, n, both(i), m, work, pivots(i), status)

    def geqrf(self, a: _Stack, packed: _Stack, taus: _Stack) -> None:
        m, n = self.m, self.n
        self.copy(a, packed)
        if self.are_many:
            tables = self.pointers(packed), m, self.pointers(taus)
            return self.blas("geqrfBatched", m, n, *tables, byref(c_int()), self.count)
        work, status = self.workspace("geqrf", m, n, packed(), m), self.scratch(4)
        for i in range(self.count):
            self.solver("geqrf", m, n, packed(i), m, taus(i), *work, status)

    def trsm(self, a: _Stack, b: _Stack, x: _Stack, *, lower: bool, transpose: bool, unit: bool) -> None:
        """Its matrices are row-major, so BLAS sees their transposes, and solves from the right."""
        n, width = self.n, b.stride // (self.n * self.dtype.itemsize)
        choices = "right", ("lower", "upper")[lower], ("plain", "transpose")[transpose], ("non-unit", "unit")[unit]
        start = *[self.enums[choice] for choice in choices], width, n, self.number(1)
        self.copy(b, x)
        if self.are_many:
            return self.blas("trsmBatched", *start, self.pointers(a), n, self.pointers(x), width, self.count)
        for i in range(self.count):
            if width == 1 and n >= _LONG_VECTOR:
                turn = self.enums[("transpose", "plain")[transpose]]
                self.blas("trsv", start[1], turn, start[3], n, a(i), n, x(i), 1)
            else:
                self.blas("trsm", *start, a(i), n, x(i), width)

    def syevd(self, a: _Stack, values: _Stack, *rest: _Stack, vectors: bool) -> None:
        n, basis, status = self.n, rest[0] if vectors else self.like(a), rest[-1]
        name = "heev" if self.dtype in dtypes.COMPLEX else "syev"
        start = self.enums["vectors" if vectors else "values"], self.enums["upper"], n
        self.copy(a, basis)
        work = self.workspace(f"{name}d", *start, basis(), n, values())
        for i in range(self.count):
            self.solver(f"{name}d", *start, basis(i), n, values(i), *work, status(i))

    def gesvd(self, a: _Stack, values: _Stack, *rest: _Stack, vectors: bool) -> None:
        n, copy, status = self.n, self.like(a), rest[-1]
        u, v = rest[:2] if vectors else (self.like(a), self.like(a))
        self.copy(a, copy)
        if has_batched_svd(self.count, n):
            start = self.enums["vectors" if vectors else "values"], n, n, copy(), n, values(), u(), n, v(), n
            end = _settings(self.context, "GesvdjInfo"), self.count
            return self.solver(
                "gesvdjBatched", *start, *self.workspace("gesvdjBatched", *start, after=end), status(), *end
            )
        work, job = self.workspace("gesvd", n, n), ctypes.c_byte(ord("A" if vectors else "N"))
        vh, unconverged = self.scratch(a.stride), self.scratch(values.stride)
        for i in range(self.count):
            self.solver("gesvd", job, job, n, n, copy(i), n, values(i), u(i), n, vh, n, *work, unconverged, status(i))
            if vectors:
                self.adjoint(vh, v(i))

    def geev(self, a: _Stack, values: _Stack, *rest: _Stack, left: bool, right: bool) -> None:
        (library, handle), n, copy = _open(self.context, "solver"), c_int64(self.n), self.like(a)
        basis, status = rest[0] if right else self.like(a), rest[-1]
        own, complex_ = _DATA_TYPES[self.dtype], _DATA_TYPES[np.result_type(self.dtype, np.complex64)]
        jobs = _settings(self.context, "Params"), self.enums["values"], self.enums["vectors" if right else "values"]

        def problem(i: int) -> tuple[Any, ...]:
            return handle, *jobs, n, own, copy(i), n, complex_, values(i), own, None, n, own, basis(i), n, own

        self.copy(a, copy)
        device_bytes, host_bytes = c_size_t(), c_size_t()
        library("Xgeev_bufferSize", *problem(0), byref(device_bytes), byref(host_bytes))
        work = self.scratch(device_bytes.value), device_bytes, ctypes.create_string_buffer(host_bytes.value), host_bytes
        for i in range(self.count):
            library("Xgeev", *problem(i), *work, status(i))
        self.context.wait()  # The host's workspace must outlast the work.

    def adjoint(self, source: c_void_p, destination: c_void_p) -> None:
        """Of one square matrix. The second term of the sum is not read, since its factor is zero."""
        n, forms = self.n, (self.enums["adjoint"], self.enums["plain"])
        self.blas("geam", *forms, n, n, self.number(1), source, n, self.number(0), source, n, destination, n)

    def solver(self, name: str, *arguments: Any) -> None:
        library, handle = _open(self.context, "solver")
        library(_LETTERS[self.dtype] + name, handle, *arguments)

    def blas(self, name: str, *arguments: Any) -> None:
        library, handle = _open(self.context, "blas")
        library(_LETTERS[self.dtype] + name, handle, *arguments)

    def workspace(self, name: str, *before: Any, after: tuple[Any, ...] = ()) -> tuple[c_void_p, int]:
        """The memory that the function `name` asks for, and its size in elements."""
        size = c_int()
        self.solver(f"{name}_bufferSize", *before, byref(size), *after)
        return self.scratch(size.value * self.dtype.itemsize), size.value

    def scratch(self, nbytes: int) -> c_void_p:
        self.held.append(self.context.pool(nbytes).take())
        return c_void_p(self.held[-1].address)

    def like(self, stack: _Stack) -> _Stack:
        return _Stack(self.scratch(stack.stride * self.count).value or 0, stack.stride)

    def pointers(self, stack: _Stack) -> c_void_p:
        """A table on the card of each problem's address."""
        self.held.append(self.context.upload(stack.address + stack.stride * np.arange(self.count, dtype=np.int64)))
        return c_void_p(self.held[-1].address)

    def number(self, value: int) -> Any:
        return ctypes.create_string_buffer(np.array(value, self.dtype).tobytes(), 16)

    def copy(self, source: _Stack, destination: _Stack) -> None:
        nbytes, context = source.stride * self.count, self.context
        context.driver.copy_on_device(destination.address, source.address, nbytes, context.stream)
