"""The online softmax: summing exponentials in the same pass that finds their peak, so that a row is read once."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from ofx.core.ir import scalar
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import Scalar
from ofx.kernel.loop_ir import Pass, Reduce
from ofx.kernel.rewriting import operands_if


class OnlineSum(NamedTuple):
    """`sum` adds up `weight * exp(peak.value - base)`, where `base` is the same for the whole row."""

    sum: Reduce
    peak: Reduce
    weight: Scalar
    base: Scalar


def online_sums(first: Pass, second: Pass) -> list[OnlineSum]:
    """All that `second` does, if it can be done during `first`; or else nothing."""
    found = [_as_online(each, first) for each in second.reductions]
    return [] if second.stores or second.totals or None in found else list(filter(None, found))


def _as_online(sum: Reduce, first: Pass) -> OnlineSum | None:
    peaks = {each.value: each for each in first.reductions if each.operation == "max"}
    factors = list(_factors(sum.value)) if sum.operation == "add" else []
    for place, factor in enumerate(factors):
        exponent = operands_if(factor, "exp") or operands_if(factor, "quick_exp")
        logit, base = (exponent and operands_if(exponent[0], "sub")) or (factor, factor)
        if logit in peaks and base.axes.isdisjoint(sum.columns):
            others = factors[:place] + factors[place + 1 :] or [scalar.const(1, sum.dtype)]
            weight = reduce(lambda a, b: scalar.apply("mul", a, b), others)
            if set(first.reductions).isdisjoint(in_order([weight])):
                return OnlineSum(sum, peaks[logit], weight, base)
    return None


def _factors(value: Scalar) -> Iterator[Scalar]:
    for operand in operands_if(value, "mul"):
        yield from _factors(operand)
    if not operands_if(value, "mul"):
        yield value
