"""The operations of `ofx.core.ir.scalar` as LLVM instructions. None of them traps or gives poison.

A bool is an i1 in registers and an i8 in memory. A narrow float is held as its bits.
"""

import operator
from collections.abc import Callable

from ofx.backends.cpu.codegen import elementary, llvm
from ofx.backends.cpu.codegen.builder import BITS, Function, Value
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.scalar import MATH, ON_BOOLEANS, Const

_ELEMENTS = {dtypes.bool_: "i1", dtypes.float32: "float", dtypes.float64: "double"}
_OPERATORS: dict[str, Callable[..., Value]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "eq": Value.equals, "ne": Value.differs,
}  # fmt: skip
_INTRINSICS = {"floor": "floor", "ceil": "ceil", "rint": "rint", "trunc": "trunc", "sqrt": "sqrt", "popcount": "ctpop"}
_ORDERINGS = {"f": "fcmp o", "i": "icmp s", "u": "icmp u"}
_EXTREMES = {"f": "{}imum", "i": "s{}", "u": "u{}"}


def element_of(dtype: DType) -> str:
    return _ELEMENTS.get(dtype) or f"i{dtype.itemsize * 8}"


def stored_element_of(dtype: DType) -> str:
    return "i8" if dtype == dtypes.bool_ else element_of(dtype)


def to_memory(value: Value) -> Value:
    return value.cast("zext", "i8") if value.element == "i1" else value


def from_memory(value: Value, dtype: DType) -> Value:
    return value.differs(0) if dtype == dtypes.bool_ else value


def constant(code: Function, node: Const) -> Value:
    element = element_of(node.dtype)
    if element[0] == "i":
        return code.constant(node.bits, element)
    if node.value != node.value:  # A Python float might not keep a NaN's bits.
        return code.constant(node.bits, f"i{BITS[element]}").cast("bitcast", element)
    return code.constant(float(node.value), element)


def apply(operation: str, source: DType, result: DType, *operands: Value) -> Value:
    """`operation` on operands of dtype `source`."""
    x = operands[0]
    code = x.code
    if operation in _OPERATORS:
        return _OPERATORS[operation](*operands)
    if operation in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[operation], x)
    kind = dtypes.kind(source)
    match operation:
        case "select":
            return code.select(*operands)
        case "convert":
            return _convert(x, source, result)
        case "bitcast":
            return from_memory(to_memory(x).cast("bitcast", stored_element_of(result)), result)
        case "lt" | "le":
            return code.binary(_ORDERINGS[kind] + operation, *operands)
        case "max" | "min":
            return code.intrinsic(_EXTREMES[kind].format(operation), *operands)
        case "abs":
            return x if kind == "u" else abs(x)
        case "rsqrt":
            return 1 / code.intrinsic("sqrt", x)
        case "div" if kind == "f":
            # LLVM takes a lane of 0 / 0 for zero, and then drops a select that zeroes it. The fence costs nothing.
            return code.intrinsic("arithmetic.fence", x) / operands[1]
        case "rem" if kind == "f":
            return elementary.evaluate("fmod", *operands)
        case "div" | "rem":
            return _divide(operation, x, operands[1], signed=kind == "i")
        case "shl" | "shr" | "sar":
            return _shift(operation, *operands)
        case "clz":
            text = code.call(f"llvm.ctlz.{x.mangled}", x.type, x, code.constant(0, "i1"))
            return code.pure(x.element, x.lanes, text, x)
        case _ if operation in MATH:
            return elementary.evaluate(operation, *operands)
    raise NotImplementedError(f"The CPU backend has no operation {operation!r} on {source}.")


def combine(operation: str, dtype: DType, total: Value, value: Value) -> Value:
    """One step of a reduction or a scatter."""
    if dtype == dtypes.bool_:
        operation = ON_BOOLEANS.get(operation, operation)
    if total.is_float and operation in ("max", "min") and not llvm.host().is_arm:
        # Much quicker than IEEE's maximum, for leaving open which of two zeros wins.
        better = value > total if operation == "max" else value < total
        return total.code.select(value.differs(value), value, total.code.select(better, value, total))
    return apply(operation, dtype, dtype, total, value)


def across_lanes(operation: str, dtype: DType, value: Value) -> Value:
    """The lanes of `value` combined, half with half."""
    left_over = []
    while value.lanes > 1:
        half = value.lanes // 2
        left_over += [value.lane(value.lanes - 1)] * (value.lanes % 2)
        halves = [value.shuffled(range(at, at + half)) if half > 1 else value.lane(at) for at in (0, half)]
        value = combine(operation, dtype, *halves)
    for other in left_over:
        value = combine(operation, dtype, value, other)
    return value


def _divide(operation: str, x: Value, y: Value, *, signed: bool) -> Value:
    code = x.code
    instruction = ("s" if signed else "u") + operation
    if y.number is not None and 0 < y.number < 2 ** BITS[y.element] - 1:
        return code.binary(instruction, x, y)
    by_zero = y.equals(0)
    unsafe = by_zero | (x.equals(1 << BITS[x.element] - 1) & y.equals(-1)) if signed else by_zero
    return code.select(by_zero, -1 if operation == "div" else x, code.binary(instruction, x, code.select(unsafe, 1, y)))


def _shift(operation: str, x: Value, count: Value) -> Value:
    code, width = x.code, BITS[x.element]
    instruction = {"shl": "shl", "shr": "lshr", "sar": "ashr"}[operation]
    if count.number is not None and 0 <= count.number < width:
        return code.binary(instruction, x, count)
    shifted = code.binary(instruction, x, code.intrinsic("umin", count, width - 1))
    return shifted if operation == "sar" else code.select(count.below(width), shifted, 0)


def _convert(x: Value, source: DType, result: DType) -> Value:
    element, signed = element_of(result), dtypes.kind(source) == "i"
    if source == dtypes.bfloat16:
        return (x.resized("i32") << 16).cast("bitcast", "float")
    if source == dtypes.float16:
        return _from_half(x)
    if result in dtypes.NARROW_FLOATS:
        return _to_half(x) if result == dtypes.float16 else _to_bfloat(x)
    if result == dtypes.bool_:
        return x.differs(0)
    if dtypes.kind(result) == "f":
        if x.is_float:
            return x.cast("fpext" if element == "double" else "fptrunc", element)
        return x.cast("sitofp" if signed else "uitofp", element)
    if x.is_float:
        return _to_integer(x, element, signed=dtypes.kind(result) == "i")
    return x.resized(element, signed=signed)


def _to_integer(x: Value, element: str, *, signed: bool) -> Value:
    # LLVM's own saturating conversion works lane by lane on x86.
    code, size = x.code, 2 ** (BITS[element] - signed)
    low, too_high = -size * signed, x >= size
    zero = code.constant(0, x.element)
    inside = code.select(x > low, code.select(too_high, zero, x), code.select(x.equals(x), low, zero))
    return code.select(too_high, size - 1, inside.cast("fptosi" if signed else "fptoui", element))


def _to_bfloat(x: Value) -> Value:
    bits = x.as_bits()
    rounded = bits + (bits.logical_shift(16) & 1) + 0x7FFF
    return x.code.select(x.differs(x), bits | 0x400000, rounded).logical_shift(16).resized("i16")


def _from_half(x: Value) -> Value:
    if llvm.host().converts_halves:
        return x.cast("bitcast", "half").cast("fpext", "float")
    bits = x.resized("i32")
    moved = (bits & 0x7FFF) << 13
    size = x.code.select(
        moved >= 0x7C00 << 13, moved | 0x7F800000, (moved.cast("bitcast", "float") * 2.0**112).as_bits()
    )
    return (size | ((bits & 0x8000) << 16)).cast("bitcast", "float")


def _to_half(x: Value) -> Value:
    if llvm.host().converts_halves:
        return x.cast("fptrunc", "half").as_bits()
    code, size = x.code, abs(x)
    bits = size.as_bits()
    normal = (bits + ((bits >> 13) & 1) + (0xFFF - (112 << 23))) >> 13
    # Adding a half leaves a denormal's digits, rounded, in the low bits.
    finite = code.select(size < 2.0**-14, (size + 0.5).as_bits() - 0x3F000000, normal)
    magnitude = code.select(size < 65520, finite, code.select(x.differs(x), code.constant(0x7E00, "i32"), 0x7C00))
    return (magnitude | (x.as_bits().logical_shift(16) & 0x8000)).resized("i16")
