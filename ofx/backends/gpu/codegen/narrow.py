"""Quicker forms of the operations whose results are rounded to narrow floats."""

from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.interning import Node
from ofx.core.ir.scalar import Apply, Const, Scalar
from ofx.kernel.rewriting import operands_if

# These take narrow operands as they are, two lanes at a time.
PAIRED = ("add", "sub", "mul")
_ONE = scalar.const(1, dtypes.float32)


def quickened(node: Node) -> Node:
    """`node`, or if it rounds the result of one operation, the form of it that prelude.h has for narrow floats."""
    if not (isinstance(node, Apply) and node.operation == "convert" and node.dtype in dtypes.NARROW_FLOATS):
        return node
    (wide,) = node.operands
    if isinstance(wide, Apply) and wide.operation in PAIRED:
        operands = [x for x in (_narrowed(operand, node.dtype) for operand in wide.operands) if x]
        return Apply(node.dtype, wide.operation, tuple(operands)) if len(operands) == 2 else node
    if (x := _logistic_of(wide)) and _narrowed(x, node.dtype):
        return scalar.convert(Apply(wide.dtype, "quick_logistic", (x,)), node.dtype)
    return node


def _narrowed(wide: Scalar, dtype: DType) -> Scalar | None:
    """The narrow float that `wide` is, exactly."""
    if isinstance(wide, Const):
        narrow = scalar.const(wide.value, dtype) if abs(wide.value) < 2**15 else None
        return narrow if narrow and scalar.convert(narrow, wide.dtype) is wide else None
    return next((source for source in operands_if(wide, "convert") if source.dtype == dtype), None)


def _logistic_of(value: Scalar) -> Scalar | None:
    """`x`, if `value` is `1 / (1 + exp(-x))`."""
    for operation, constants in (("div", (_ONE,)), ("add", (_ONE,)), ("exp", ()), ("neg", ())):
        operands = operands_if(value, operation)
        if not operands or operands[:-1] != constants:
            return None
        value = operands[-1]
    return value
