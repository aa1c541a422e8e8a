"""Small factorisations as native functions, which call OpenBLAS for a range of the matrices on one thread.

A call into Python would cost more than the work. Large matrices do go that way, to SciPy's threaded LAPACK.
"""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ofx.compiler.planning.plan import Routine
from ofx.core.ir import dtypes
from ofx.kernel.sizes import round_up
from ofx.lax.linalg.lapack import denormal_lift, eigen_dtype

_MAX_SIDE, _MAX_SOLVE_COST = 128, 2**24
_LETTERS = {dtypes.float32: "s", dtypes.float64: "d", dtypes.complex64: "c", dtypes.complex128: "z"}
_ROUTINES = ("potrf", "getrf", "geqrf", "trsm", "syevd", "gesvd")
# A rough count of the instructions that one call takes, besides its arithmetic.
_CALL_COST = 1000


class Native(NamedTuple):
    """IR for a function whose units are matrices, the symbols that it calls, and the cost of all units."""

    source: str
    symbols: tuple[str, ...]
    units: int
    cost: float


def native(step: Routine, name: str) -> Native | None:
    if step.name not in _ROUTINES:
        return None
    *batch, columns, rows = step.operands[0].type.shape
    cost, count = rows * columns * step.operands[-1].type.shape[-1], math.prod(batch)
    if max(rows, columns) > _MAX_SIDE or cost > _MAX_SOLVE_COST or not count * cost:
        return None
    arrays = [*step.operands, *step.results]
    writer = _Writer(name, step.operands[0].type.dtype, rows, columns, [x.type.nbytes // count for x in arrays])
    getattr(writer, step.name)(*map(_Pointer, writer.strides), **step.params)
    return Native(writer.finish(), tuple(writer.symbols), count, count * (_CALL_COST + cost))


class _Pointer(str):
    """The name of a pointer in the IR."""


class _Writer:
    """Its methods take a pointer to one problem's part of each operand and result, as `lax.linalg.lapack` has them."""

    def __init__(self, name: str, dtype: dtypes.DType, m: int, n: int, strides: Sequence[int]) -> None:
        self.name, self.dtype, self.m, self.n = name, dtype, m, n
        self.is_complex = dtype in dtypes.COMPLEX
        self.strides = {f"%array{slot}": stride for slot, stride in enumerate(strides)}
        # Enough elements for any one of the workspaces that these functions take.
        self.room = 6 * n * n + 80 * (m + n)
        self.symbols: dict[str, None] = {}
        self.constants: list[str] = []
        self.body: list[str] = []
        self.scratch_bytes = 0

    def potrf(self, a: _Pointer, factor: _Pointer, status: _Pointer) -> None:
        self.call("potrf", "U", self.n, self.copy(a, factor), self.n, status)

    def getrf(self, a: _Pointer, both: _Pointer, pivots: _Pointer) -> None:
        self.call("getrf", self.m, self.n, self.copy(a, both), self.m, pivots, self.scratch(1))
        with self.at_denormals(both, once=True):  # OpenBLAS skips such a pivot. LAPACK's own routine divides by it.
            self.call("getrf2", self.m, self.n, self.copy(a, both), self.m, pivots, self.scratch(1))

    def geqrf(self, a: _Pointer, packed: _Pointer, taus: _Pointer) -> None:
        self.call("geqrf", self.m, self.n, self.copy(a, packed), self.m, taus, *self.workspace(), self.scratch(1))

    def trsm(self, a: _Pointer, b: _Pointer, x: _Pointer, *, lower: bool, transpose: bool, unit: bool) -> None:
        """Its matrices are row-major, so BLAS sees their transposes, and solves from the right."""
        width = self.strides[b] // (self.n * self.dtype.itemsize)
        choices = "R", "LU"[lower], "NT"[transpose], "NU"[unit]
        self.copy(b, x)
        if not unit:
            a, lift = self.copy(a, self.scratch(self.n**2)), self.dtype.type(denormal_lift(self.dtype))
            with self.at_denormals(a, once=False):
                between, along = (1, self.n) if transpose else (self.n, 1)
                self.call("scal", self.n, lift, self.line("equation", a, between), along)
                self.call("scal", width, lift, self.line("right", x, width), 1)
        self.call("trsm", *choices, width, self.n, self.dtype.type(1), a, self.n, x, width)

    def syevd(self, a: _Pointer, values: _Pointer, *rest: _Pointer, vectors: bool) -> None:
        n, dtype = self.n, eigen_dtype(self.dtype, vectors)
        if dtype == self.dtype:
            basis, found = self.copy(a, rest[0] if vectors else self.scratch(n * n)), values
        else:
            self.call(f"lag2{_LETTERS[dtype]}", n, n, a, n, basis := self.scratch(2 * n * n), n, rest[-1])
            self.dtype, found = dtype, self.scratch(2 * n)
        spaces = [word for _ in range(2 + self.is_complex) for word in self.workspace()]
        self.call("heevd" if self.is_complex else "syevd", "NV"[vectors], "U", n, basis, n, found, *spaces, rest[-1])
        if found is not values:
            self.body.append(
                f"%wide = load <{n} x double>, ptr {found}, align 8\n"
                f"%narrow = fptrunc <{n} x double> %wide to <{n} x float>\n"
                f"store <{n} x float> %narrow, ptr {values}, align 4"
            )

    def gesvd(self, a: _Pointer, values: _Pointer, *rest: _Pointer, vectors: bool) -> None:
        n, vh = self.n, self.scratch(self.n**2)
        matrices = self.copy(a, self.scratch(n * n)), n, values, rest[0] if vectors else vh, n, vh, n
        spaces = *self.workspace(), *[self.scratch(self.room) for _ in range(1 + self.is_complex)]
        self.call("gesdd", "NA"[vectors], n, n, *matrices, *spaces, rest[-1])
        if vectors:
            self.call("omatcopy", "C", "TC"[self.is_complex], n, n, self.dtype.type(1), vh, n, rest[1], n)

    @contextlib.contextmanager
    def at_denormals(self, matrix: _Pointer, once: bool) -> Iterator[None]:
        """Runs the calls inside for each `%line` whose element on the diagonal is denormal or zero."""
        bits, infinite = f"i{8 * self.dtype.itemsize}", complex(math.inf, math.inf) if self.is_complex else math.inf
        exponents = int.from_bytes(self.dtype.type(infinite).tobytes(), sys.byteorder)
        self.body.append("br label %lines\nlines:\n%line = phi i64 [0, %each], [%following, %checked]")
        self.body.append(
            f"%bits = load {bits}, ptr {self.line('diagonal', matrix, self.m + 1)}, align 4\n"
            f"%exponents = and {bits} %bits, {exponents}\n%is_denormal = icmp eq {bits} %exponents, 0\n"
            "br i1 %is_denormal, label %denormal, label %checked\ndenormal:"
        )
        yield
        self.body.append(
            f"br label {'%finished' if once else '%checked'}\nchecked:\n%following = add i64 %line, 1\n"
            f"%is_left = icmp ult i64 %following, {min(self.m, self.n)}\n"
            "br i1 %is_left, label %lines, label %finished\nfinished:"
        )

    def line(self, name: str, matrix: _Pointer, stride: int) -> _Pointer:
        self.body.append(f"%{name} = getelementptr [{stride * self.dtype.itemsize} x i8], ptr {matrix}, i64 %line")
        return _Pointer(f"%{name}")

    def call(self, function: str, *arguments: Any) -> None:
        """Fortran takes everything by reference, and then the length of each string."""
        self.symbols[symbol := f"scipy_{_LETTERS[self.dtype]}{function}_"] = None
        pointers = [f"ptr {x if isinstance(x, _Pointer) else self.constant(x)}" for x in arguments]
        self.body.append(f"call void @{symbol}({', '.join(pointers + ['i64 1' for x in arguments if type(x) is str])})")

    def constant(self, value: Any) -> str:
        data = (
            value.encode() if isinstance(value, str) else (np.int32(value) if type(value) is int else value).tobytes()
        )
        text, name = "".join(f"\\{byte:02X}" for byte in data), f"@{self.name}.{len(self.constants)}"
        self.constants.append(f'{name} = private constant [{len(data)} x i8] c"{text}", align 16')
        return name

    def scratch(self, elements: int) -> _Pointer:
        pointer = _Pointer(f"%scratch{self.scratch_bytes}")
        self.body.append(f"{pointer} = getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}")
        self.scratch_bytes += round_up(elements * self.dtype.itemsize, 64)
        return pointer

    def workspace(self) -> tuple[_Pointer, int]:
        return self.scratch(self.room), self.room

    def copy(self, source: _Pointer, destination: _Pointer) -> _Pointer:
        self.body.append(f"call ptr @memcpy(ptr {destination}, ptr {source}, i64 {self.strides[source]})")
        return destination

    def finish(self) -> str:
        parts = [
            f"{array}.slot = getelementptr ptr, ptr %frame, i64 {slot}\n{array}.all = load ptr, ptr {array}.slot\n"
            f"{array} = getelementptr [{stride} x i8], ptr {array}.all, i64 %unit"
            for slot, (array, stride) in enumerate(self.strides.items())
        ]
        lines = [
            *self.constants,
            f"define void @{self.name}(ptr %frame, i64 %begin, i64 %end) #0 {{",
            f"entry:\n%scratch = call ptr @malloc(i64 {self.scratch_bytes})\nbr label %each",
            "each:\n%unit = phi i64 [%begin, %entry], [%next, %latch]",
            *parts,
            *self.body,
            "br label %latch\nlatch:",
            "%next = add i64 %unit, 1\n%more = icmp ult i64 %next, %end\nbr i1 %more, label %each, label %done",
            "done:\ncall void @free(ptr %scratch)\nret void\n}",
        ]
        return "\n".join(lines)


def module(functions: Sequence[Native]) -> str:
    # With opaque pointers, each call states its own signature.
    symbols = {"memcpy", "malloc", "free"}.union(*[function.symbols for function in functions])
    return "\n".join([*(f"declare void @{symbol}()" for symbol in sorted(symbols)), *(x.source for x in functions)])
