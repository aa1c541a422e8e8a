"""The integers of a scan that move by the same amount in every step, as its indices mostly do."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ofx.core.ir.program import Equation, Literal, Value
from ofx.core.tracing import basics
from ofx.core.tracing.primitive import Role
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives.movement import iota_p, rev_p, slice_p

_MOST_DEPTH = 8


class Counter(NamedTuple):
    """`first + step * i` for each `i` below `length`."""

    first: int
    step: int
    length: int

    @property
    def ends(self) -> tuple[int, int]:
        return self.first, self.first + self.step * (self.length - 1)

    def plus(self, other: "Counter", times: int = 1) -> "Counter":
        return Counter(self.first + times * other.first, self.step + times * other.step, self.length)

    def times(self, factor: int) -> "Counter":
        return Counter(self.first * factor, self.step * factor, self.length)

    def reversed(self) -> "Counter":
        return Counter(self.ends[1], -self.step, self.length)

    def clamped(self, highest: int) -> "Counter | None":
        """Itself, held between 0 and `highest`, if that is a counter."""
        low, high = sorted(self.ends)
        if high <= 0 or low >= highest:
            return Counter(0 if high <= 0 else highest, 0, self.length)
        return self if low >= 0 and high <= highest else None


def counters_of(scan: Equation, outer: Mapping[Value, Equation]) -> dict[Value, Counter]:
    """The counters among the scalars of a scan's body. `outer` has the definitions of its operands."""
    body, length, consts = scan.params["body"], scan.params["length"], scan.params["num_consts"]
    sums = {x.outputs[0]: x.inputs for x in body.equations if x.primitive is basics.add_p}
    counters: dict[Value, Counter] = {}
    for place, (var, operand) in enumerate(zip(body.inputs, scan.inputs)):
        if var.type.shape or not (given := _elements(operand, outer, length)):
            continue
        if place < consts:
            counters[var] = given
        elif place >= consts + scan.params["num_carry"]:
            counters[var] = given.reversed() if scan.params["reverse"] else given
        elif (terms := sums.get(body.outputs[place - consts])) and terms[0] is var and isinstance(terms[1], Literal):
            counters |= {var: counter} if _fits(counter := given._replace(step=int(terms[1].value)), var) else {}
    for equation in body.equations:
        if equation.primitive.role is Role.ELEMENTWISE and not equation.outputs[0].type.shape:
            operands = [counter_at(x, counters, length) for x in equation.inputs]
            if result := _applied(equation, operands):
                counters[equation.outputs[0]] = result
    return counters


def counter_at(x: Value, counters: Mapping[Value, Counter], length: int) -> Counter | None:
    """That of `x`, which may be a literal."""
    return counters.get(x) or _elements(x, {}, length)


def _fits(counter: Counter, x: Value) -> bool:
    """Whether the dtype of `x` holds it without wrapping around."""
    if x.type.dtype.kind not in "iu":
        return x.type.dtype.kind == "b" and counter.first in (0, 1) and not counter.step
    return all(np.iinfo(x.type.dtype).min <= end <= np.iinfo(x.type.dtype).max for end in counter.ends)


def _elements(x: Value, definitions: Mapping[Value, Equation], length: int, depth: int = _MOST_DEPTH) -> Counter | None:
    """The `length` elements of a vector that a few operations make from nothing, or as many copies of such a scalar."""
    if x.type.dtype.kind not in "biu" or x.type.ndim > 1:
        return None
    if isinstance(x, Literal):
        return Counter(int(x.value), 0, length)
    if not (depth and (equation := definitions.get(x))):
        return None
    primitive, inputs, params, _, _ = equation
    if primitive is iota_p:
        return counter if _fits(counter := Counter(0, 1, length), x) else None
    if primitive in (rev_p, slice_p) and x.type.ndim:
        if not (whole := _elements(inputs[0], definitions, inputs[0].type.size, depth - 1)):
            return None
        if primitive is rev_p:
            return whole.reversed()
        return Counter(whole.first + whole.step * params["starts"][0], whole.step * params["strides"][0], length)
    if primitive.role is Role.ELEMENTWISE:
        return _applied(equation, [_elements(y, definitions, length, depth - 1) for y in inputs])
    return None


def _applied(equation: Equation, given: Sequence[Counter | None]) -> Counter | None:
    """The result of an elementwise `equation`, if that is a counter too."""
    operands, (x, *_) = list(filter(None, given)), equation.outputs
    if not given or len(operands) < len(given) or x.type.dtype.kind not in "biu":
        return None
    primitive, first, last = equation.primitive, operands[0], operands[-1]
    gaps = first.plus(last, -1).ends
    if not any(each.step for each in operands):
        result: Counter | None = _constant(equation, operands, 0)
    elif primitive in (basics.add_p, lax.sub_p):
        result = first.plus(last, 1 if primitive is basics.add_p else -1)
    elif primitive in (lax.neg_p, basics.convert_p):
        result = first.times(-1 if primitive is lax.neg_p else 1)
    elif primitive is lax.mul_p and not (first.step and last.step):
        result = first.times(last.first) if first.step else last.times(first.first)
    elif primitive is basics.select_p:
        result = operands[1 if first.first else 2]
    elif primitive in (lax.max_p, lax.min_p) and gaps[0] * gaps[1] >= 0:
        result = first if (sum(gaps) > 0) == (primitive is lax.max_p) else last
    elif primitive in (lax.lt_p, lax.le_p, lax.gt_p, lax.ge_p):
        result = start if (start := _constant(equation, operands, 0)) == _constant(equation, operands, 1) else None
    elif primitive in (lax.eq_p, lax.ne_p) and (gaps[0] * gaps[1] > 0 or gaps == (0, 0)):
        result = _constant(equation, operands, 0)
    else:
        return None
    return result if result and _fits(result, x) else None


@np.errstate(all="ignore")
def _constant(equation: Equation, operands: Sequence[Counter], end: int) -> Counter:
    """The result at one `end`, as if it held throughout."""
    values = [np.asarray(counter.ends[end], x.type.dtype) for counter, x in zip(operands, equation.inputs)]
    return Counter(int(equation.primitive.evaluate(*values, **equation.params)), 0, operands[0].length)
