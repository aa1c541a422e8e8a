"""Quicker forms of the logistic function, and of the operations whose results are rounded to narrow floats."""

import itertools

from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.interning import Node
from ofx.core.ir.scalar import Apply, Const, Scalar
from ofx.kernel.rewriting import operands_if

# These take narrow operands as they are, two lanes at a time.
PAIRED = ("add", "sub", "mul", "fma")
_QUICK = ("logistic", "exp", "erfc")
_DEEPEST = 12
_ONE = scalar.const(1, dtypes.float32)


def quickened(node: Node) -> Node:
    """`node`, or the form of it that prelude.h has."""
    if isinstance(node, Apply) and (x := _logistic_of(node)):
        return Apply(node.dtype, "logistic", (x,))
    if not (isinstance(node, Apply) and node.operation == "convert" and node.dtype in dtypes.NARROW_FLOATS):
        return node
    (wide,) = node.operands
    if isinstance(wide, Apply) and wide.operation in PAIRED:
        operands = [x for x in (_narrowed(operand, node.dtype) for operand in wide.operands) if x]
        if len(operands) == len(wide.operands):
            return Apply(node.dtype, wide.operation, tuple(operands))
    if scaling := _scaling_of_bytes(wide, node.dtype):
        return Apply(node.dtype, "fma", scaling)
    if not (inside := _between_roundings(wide, node.dtype)) or not any(x.operation in _QUICK for x in inside):
        return node
    rebuilt: dict[Scalar, Scalar] = {}
    for each in inside:
        operation = (
            f"quick_{each.operation}" if each.operation in _QUICK and each.dtype == dtypes.float32 else each.operation
        )
        rebuilt[each] = Apply(each.dtype, operation, tuple(rebuilt.get(x, x) for x in each.operands))
    return scalar.convert(rebuilt[wide], node.dtype)


def _scaling_of_bytes(value: Scalar, dtype: DType) -> tuple[Scalar, ...]:
    """`a, b, c`, if `value` is `a * b + c` of narrow floats and bytes, as a quantised weight is."""
    for product, term in itertools.permutations(operands_if(value, "add"), 2):
        factors = operands_if(product, "mul")
        narrow = [x for x in (_narrowed(each, dtype) for each in (*factors, term)) if x]
        if len(narrow) == 3 and any(map(_is_byte, factors)):
            return tuple(narrow)
    return ()


def _is_byte(wide: Scalar) -> bool:
    return any(source.dtype in (dtypes.int8, dtypes.uint8) for source in operands_if(wide, "convert"))


def _between_roundings(value: Scalar, dtype: DType) -> list[Apply]:
    """The operations of `value`, operands first, if they are few and start from narrow floats, as a gate's do."""
    found: dict[Apply, None] = {}

    def visit(node: Scalar, depth: int) -> bool:
        if node in found or isinstance(node, Const) or _narrowed(node, dtype):
            return True
        if not isinstance(node, Apply) or depth > _DEEPEST or not all(visit(x, depth + 1) for x in node.operands):
            return False
        found[node] = None
        return True

    return list(found) if visit(value, 0) else []


def _narrowed(wide: Scalar, dtype: DType) -> Scalar | None:
    """The narrow float that `wide` is, exactly."""
    if isinstance(wide, Const):
        narrow = scalar.const(wide.value, dtype) if abs(wide.value) < 2**15 else None
        return narrow if narrow and scalar.convert(narrow, wide.dtype) is wide else None
    if _is_byte(wide):
        return Apply(dtype, "convert", (wide,))
    return next((source for source in operands_if(wide, "convert") if source.dtype == dtype), None)


def _logistic_of(value: Scalar) -> Scalar | None:
    """`x`, if `value` is `1 / (1 + exp(-x))`."""
    for operation, constants in (("div", (_ONE,)), ("add", (_ONE,)), ("exp", ()), ("neg", ())):
        operands = operands_if(value, operation)
        if not operands or operands[:-1] != constants:
            return None
        value = operands[-1]
    return value
