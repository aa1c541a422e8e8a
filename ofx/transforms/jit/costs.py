"""Counting the work in a program, under the names that XLA uses."""

import math
from collections import Counter

from ofx.core.ir.program import Equation, Program
from ofx.core.tracing.primitive import Role

_TRANSCENDENTAL = """acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 log log1p logistic pow
rsqrt sin sinh sqrt tan tanh"""


def _operations(equation: Equation) -> int:
    primitive, inputs, params, outputs, _ = equation
    if primitive.is_contraction:
        shape = inputs[1].type.shape
        summed = [shape[axis] for axis in params["contracting"][1]] if "contracting" in params else shape[:-1]
        return 2 * outputs[0].type.size * math.prod(summed)
    if primitive.is_reduction:
        return max(inputs[0].type.size - outputs[0].type.size, 0)
    return outputs[0].type.size if primitive.role is Role.ELEMENTWISE and not primitive.keeps_bytes else 0


def count_work(program: Program) -> Counter[str]:
    """The operations in products, reductions and elementwise work, and the bytes of every operand and result.

    As in XLA, the body of a loop counts once, and a `cond` counts as its largest branch.
    """
    counts: Counter[str] = Counter()
    for equation in program.equations:
        if inner := list(map(count_work, equation.subprograms())):
            for part in [max(inner, key=Counter.total)] if "branches" in equation.params else inner:
                counts.update(part)
            continue
        kind = "transcendentals" if equation.primitive.name in _TRANSCENDENTAL.split() else "flops"
        counts[kind] += _operations(equation)
        counts["bytes accessed"] += sum(value.type.nbytes for value in (*equation.inputs, *equation.outputs))
    return counts
