"""Scalar expressions: what a primitive's `lower` rule returns and a backend renders.

Build them with the functions at the end, which keep three promises to backends. Complex numbers and
keys never appear. Arithmetic is never on float16 or bfloat16: those are only loaded, stored, selected,
bitcast and converted. Booleans meet only and, or, xor, not, eq, ne, select and convert.

The operations of `Apply`, whose operands share one dtype unless stated:

| Operations | Meaning |
|---|---|
| add, sub, mul, neg, abs | IEEE, each rounded and never contracted; integers wrap |
| div, rem | rounding towards zero on integers: x / 0 has all bits set, x % 0 is x, MIN / -1 is MIN; rem is C's fmod |
| max, min | NaN if either is NaN |
| and, or, xor, not, popcount, clz | bitwise |
| shl, shr, sar | left, logical and arithmetic shifts; a count outside the width shifts everything out |
| eq, ne, lt, le | give bool; only ne holds for NaN |
| select | (bool, if true, if false) |
| convert | to nearest even; float to integer truncates and saturates, NaN giving 0; to bool is != 0 |
| bitcast | to the node's dtype, of the same width |
| those in `MATH` | as C's function of that name on float32 or float64; rsqrt is 1 / sqrt |
| quick_exp | only for a GPU: exp on float32, which may err by one rounding of its argument |
"""

import sys
from typing import Any, Protocol

import numpy as np

from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import ZERO, Dynamic, Index, Point
from ofx.core.ir.interning import Node
from ofx.core.ir.types import ArrayType

COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
MATH = frozenset({
    "floor", "ceil", "rint", "trunc", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p", "pow",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    "erf", "erfc", "lgamma", "nextafter",
})  # fmt: skip
ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


class Scalar(Node):
    """One number at each point of a kernel's axes."""

    dtype: DType


class Const(Scalar):
    """A number, held as its bits so that -0.0 and NaN stay themselves."""

    dtype: DType
    bits: int

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits.to_bytes(self.dtype.itemsize, sys.byteorder), self.dtype)[0]

    def __repr__(self) -> str:
        return str(self.value)


class Load(Scalar):
    """Element `offset` of the kernel's buffer `slot`. Where `guard` is false, any value, and memory is not touched."""

    dtype: DType
    slot: int
    offset: Index
    guard: Scalar | None

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.offset,) if self.guard is None else (self.offset, self.guard)

    def __repr__(self) -> str:
        return f"b{self.slot}[{self.offset}]"


class Position(Scalar):
    """An index as a value of an integer dtype."""

    dtype: DType
    index: Index

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.index,)

    def __repr__(self) -> str:
        return f"({self.index})"


class InRange(Scalar):
    """Whether `0 <= index < size`."""

    dtype: DType
    index: Index
    size: int

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.index,)

    def __repr__(self) -> str:
        return f"(0 <= {self.index} < {self.size})"


class Apply(Scalar):
    """One of the operations listed above."""

    dtype: DType
    operation: str
    operands: tuple[Scalar, ...]

    def find_inputs(self) -> tuple[Node, ...]:
        return self.operands

    def __repr__(self) -> str:
        return f"{self.operation}(...)"


class Operand(Protocol):
    """An array as a `lower` rule sees it: any element can be asked for."""

    @property
    def type(self) -> ArrayType: ...

    def __getitem__(self, at: Point) -> Scalar:
        """The element `at`, which must be in bounds."""

    def read(self, at: Point, *, when: Scalar) -> Scalar:
        """The element `at` wherever `when` holds. Elsewhere `at` may be out of bounds, and the value is arbitrary."""


def storage_dtype(dtype: DType) -> DType:
    return dtypes.uint64 if dtype == dtypes.key else dtype


def const(value: Any, dtype: DType) -> Const:
    return Const(storage_dtype(dtype), int.from_bytes(np.asarray(value, dtype).tobytes(), sys.byteorder))


TRUE, FALSE = const(True, dtypes.bool_), const(False, dtypes.bool_)


def zero(dtype: DType) -> Const:
    return Const(storage_dtype(dtype), 0)


def apply(operation: str, *operands: Scalar) -> Scalar:
    """`operation` on operands of one dtype. Narrow floats are widened, and the result rounded back."""
    dtype = operands[0].dtype
    if dtype == dtypes.bool_:
        return _apply_to_booleans(ON_BOOLEANS.get(operation, operation), operands)
    if dtype in dtypes.NARROW_FLOATS:
        wide = apply(operation, *[convert(operand, dtypes.float32) for operand in operands])
        return wide if operation in COMPARISONS else convert(wide, dtype)
    if dtype == dtypes.int32 and (folded := _apply_to_indices(operation, operands)):
        return folded
    return Apply(dtypes.bool_ if operation in COMPARISONS else dtype, operation, operands)


def _apply_to_indices(operation: str, operands: tuple[Scalar, ...]) -> Scalar | None:
    """Keeps arithmetic on iotas and loop counters in index form, where strides and bounds are known."""
    if operation not in ("add", "sub", "mul", "lt", "le") or not all(isinstance(x, Position | Const) for x in operands):
        return None
    a, b = (x.index if isinstance(x, Position) else ZERO + int(x.value) for x in operands)  # type: ignore[attr-defined]
    if operation in COMPARISONS:
        slack = b - a - (operation == "lt")
        return TRUE if slack.low >= 0 else FALSE if slack.high < 0 else None
    if operation == "mul":
        result = None if a.terms and b.terms else a * b.offset if a.terms else b * a.offset
    else:
        result = a + b if operation == "add" else a - b
    return from_index(result, dtypes.int32) if result and max(-result.low, result.high) < 2**31 else None


def _apply_to_booleans(operation: str, operands: tuple[Scalar, ...]) -> Scalar:
    if operation in ("lt", "le"):
        return apply("and" if operation == "lt" else "or", apply("not", operands[0]), operands[1])
    if operation == "not" and isinstance(operands[0], Const):
        return FALSE if operands[0] is TRUE else TRUE
    if operation in ("and", "or"):
        neutral = TRUE if operation == "and" else FALSE
        for one, other in (operands, operands[::-1]):
            if isinstance(one, Const) or one is other:
                return other if one is neutral else one
    return Apply(dtypes.bool_, operation, operands)


def all_of(*conditions: Scalar) -> Scalar:
    result: Scalar = TRUE
    for condition in conditions:
        result = apply("and", result, condition)
    return result


def select(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    if condition is TRUE or if_true is if_false:
        return if_true
    return if_false if condition is FALSE else Apply(if_true.dtype, "select", (condition, if_true, if_false))


def convert(value: Scalar, dtype: DType) -> Scalar:
    """Narrow floats convert to and from float32 alone; other dtypes go by way of it."""
    if value.dtype == dtype:
        return value
    if dtypes.float32 not in (value.dtype, dtype) and {value.dtype, dtype}.intersection(dtypes.NARROW_FLOATS):
        return convert(convert(value, dtypes.float32), dtype)
    if isinstance(value, Const) and value.dtype in dtypes.NARROW_FLOATS:
        return const(value.value, dtype)
    return Apply(dtype, "convert", (value,))


def bitcast(value: Scalar, dtype: DType) -> Scalar:
    dtype = storage_dtype(dtype)
    return value if value.dtype == dtype else Apply(dtype, "bitcast", (value,))


def in_range(index: Index, size: int) -> Scalar:
    if index.low >= 0 and index.high < size:
        return TRUE
    return FALSE if index.high < 0 or index.low >= size or size <= 0 else InRange(dtypes.bool_, index, size)


def from_index(index: Index, dtype: DType) -> Scalar:
    whole = dtypes.int32 if max(-index.low, index.high) < 2**31 else dtypes.int64
    return convert(Position(whole, index) if index.terms else const(index.offset, whole), dtype)


def to_index(value: Scalar, size: int) -> Index:
    """An integer of any dtype, clamped to `range(size)`."""
    if isinstance(value, Const):
        return ZERO + min(max(int(value.value), 0), size - 1)
    if isinstance(value, Position) and in_range(value.index, size) is TRUE:
        return value.index
    highest = const(min(size - 1, np.iinfo(value.dtype).max), value.dtype)
    return Dynamic(apply("min", apply("max", value, zero(value.dtype)), highest), size).as_index()


def is_index(value: Scalar, size: int) -> Scalar:
    """Whether an integer of any dtype lies in `range(size)`."""
    if isinstance(value, Position):
        return in_range(value.index, size)
    highest = const(min(size - 1, np.iinfo(value.dtype).max), value.dtype)
    return all_of(apply("le", zero(value.dtype), value), apply("le", value, highest))
