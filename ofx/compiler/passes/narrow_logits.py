"""The exponentials that a card may take by its approximate instruction, as in a softmax of narrow floats.

That errs by one rounding of the argument, which is far less than such a float has had. The choice is made for an
equation, not in a kernel, so that every kernel that computes the value gives the same bits.
"""

from ofx.compiler.passes.simplify import Simplifier
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import broadcast_in_dim_p, convert_p, select_p, transpose_p, where_p
from ofx.lax.primitives.elementwise import div_p, mul_p, sub_p
from ofx.lax.primitives.movement import reshape_p, slice_p

_DEEPEST = 12
# For each step that may lead from a narrow float to a logit, the operand to follow.
_FOLLOWED = dict.fromkeys((sub_p, mul_p, div_p, convert_p, broadcast_in_dim_p, reshape_p, slice_p, transpose_p), 0)
_FOLLOWED |= {select_p: 1, where_p: 1}


def is_shifted_logit(trace: Simplifier, x: Array) -> bool:
    """Whether `x` is a narrow float, perhaps scaled or masked, less something else, in float32."""
    if x.dtype != dtypes.float32 or not trace.producer(x, sub_p):
        return False
    for _ in range(_DEEPEST):
        if not (equation := trace.producer(x)) or equation.primitive not in _FOLLOWED:
            return False
        if (x := trace.operands_of(equation)[_FOLLOWED[equation.primitive]]).dtype in dtypes.NARROW_FLOATS:
            return True
    return False
