"""The identities that make a softmax between two products cheap: the online softmax."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from ofx.compiler.sweeps.refusals import Unsuited
from ofx.compiler.sweeps.regions import Region
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import Axis
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import FALSE, TRUE, Apply, Const, Scalar
from ofx.kernel.loop_ir import Reduce
from ofx.kernel.rewriting import Rewriter, operands_if
from ofx.kernel.sweep_ir import feature_of, selections_in
from ofx.kernel.tile_ir import Dot

ONE, _MINUS_ONE, _MINUS_INFINITY = (scalar.const(value, dtypes.float32) for value in (1, -1, -math.inf))


def is_sum(node: Node) -> bool:
    """Whether `node` is a fold or a mix, which takes a whole sweep."""
    return isinstance(node, Reduce) or (isinstance(node, Dot) and node.depth.name != "feature")


def at_each_point(roots: Iterable[Node]) -> list[Node]:
    """The nodes under `roots`, down to the scores, folds and mixes."""
    return in_order(roots, lambda node: isinstance(node, Dot | Reduce))


def is_given(value: Scalar) -> bool:
    """Whether `value` is known before any product is."""
    return not any(isinstance(node, Dot | Reduce) for node in at_each_point([value]))


def relaxed(values: Sequence[Scalar], pinned: Sequence[Scalar], region: Region, *, exact: bool) -> list[Scalar]:
    """`values` without roundings to narrow floats, and with a reciprocal for each divisor that a line shares.

    What is compared, cut to a whole number or `pinned` must come out the same wherever it is computed, so it stays
    rounded. Keys stay as they are, for their ties.
    """
    both = region.lines
    tests = [node for node in in_order(values) if isinstance(node, Apply) and node.operation in scalar.COMPARISONS]
    tests = [test for test in tests if both <= test.axes and _feels_rounding(test)]
    keys = [selection.value for selection in selections_in(values)]
    if any(operands_if(node, "exp") or operands_if(node, "exp2") for node in at_each_point([*tests, *keys])):
        raise Unsuited("exponentials of it are compared, and a sweep would round those otherwise")
    steps = [node for node in in_order(values) if isinstance(node, Apply) and both <= node.axes and _is_step(node)]
    compared, ranked = set(in_order([*tests, *steps, *pinned])), set(in_order(keys))

    def relax(old: Node, node: Scalar) -> Scalar:
        if (choice := operands_if(node, "select"))[1:] == (TRUE, FALSE):
            return choice[0]
        if not isinstance(node, Apply) or node.dtype != dtypes.float32 or old in ranked:
            return node
        first, last = node.operands[0], node.operands[-1]
        if node.operation == "convert" and first.dtype in dtypes.NARROW_FLOATS:
            wide = _widened(first)
            return wide if old not in compared or (isinstance(wide, Reduce) and wide.operation == "max") else node
        if node.operation == "div" and both <= first.axes and not both <= last.axes and not is_given(first):
            # A softmax's total is at least one. The reciprocal of another divisor might overflow.
            is_safe = isinstance(last, Const) or (old not in compared and (not exact or find_softmax([last])))
            return scalar.apply("mul", first, reciprocal(last)) if is_safe else node
        if node.operation == "max" and _MINUS_INFINITY in node.operands:
            return first if last is _MINUS_INFINITY else last
        return node

    return list(map(Rewriter(then=relax), values))


def _feels_rounding(test: Apply) -> bool:
    """Tests for NaN and infinity, which clean up after a softmax, do not."""
    left, right = test.operands
    return left is not right and not any(isinstance(x, Const) and math.isinf(x.value) for x in (left, right))


def _is_step(node: Apply) -> bool:
    truncates = dtypes.is_integer(node.dtype) and dtypes.is_inexact(node.operands[0].dtype)
    return node.operation in ("floor", "ceil", "trunc") or truncates


def _widened(narrow: Scalar) -> Scalar:
    """What is given keeps its rounding, since other kernels may have computed it too."""
    if source := operands_if(narrow, "convert"):
        if not is_given(source[0]):
            return scalar.convert(source[0], dtypes.float32)
        if choice := operands_if(source[0], "select"):
            narrow = scalar.select(choice[0], *[scalar.convert(x, narrow.dtype) for x in choice[1:]])
    if choice := operands_if(narrow, "select"):
        return scalar.select(choice[0], _widened(choice[1]), _widened(choice[2]))
    return scalar.convert(narrow, dtypes.float32)


def reciprocal(value: Scalar) -> Scalar:
    if isinstance(value, Const) and 1e-30 < abs(float(value.value)) < 1e30:
        return scalar.const(1 / float(value.value), dtypes.float32)
    return scalar.apply("div", ONE, value)


def to_tensor_float(value: Scalar) -> Scalar:
    """`value` with 10 bits after the point, to the nearest, and of two the even one."""

    def on_bits(operation: str, x: Scalar, y: int) -> Scalar:
        return scalar.apply(operation, x, scalar.const(y, dtypes.uint32))

    bits = scalar.bitcast(value, dtypes.uint32)
    is_odd = scalar.convert(on_bits("ne", on_bits("and", bits, 0x2000), 0), dtypes.uint32)
    rounded = on_bits("and", scalar.apply("add", on_bits("add", bits, 0xFFF), is_odd), 0xFFFFE000)
    nan = scalar.const(math.nan, dtypes.float32)
    return scalar.select(scalar.apply("ne", value, value), nan, scalar.bitcast(rounded, dtypes.float32))


class Softmax(NamedTuple):
    """`weight` is `exp` or `exp2` of `logit - peak`, and `total` is its sum along `axis`."""

    logit: Scalar
    peak: Reduce
    weight: Apply
    total: Reduce
    axis: Axis


def find_softmax(values: Sequence[Scalar]) -> Softmax | None:
    for node in in_order(values):
        if (power := operands_if(node, "exp") or operands_if(node, "exp2")) and (terms := operands_if(power[0], "sub")):
            logit, peak = terms
            if isinstance(peak, Reduce) and peak.operation == "max" and peak.value is logit and not is_given(logit):
                assert isinstance(node, Apply)
                return Softmax(logit, peak, node, Reduce(dtypes.float32, "add", node, peak.columns), peak.columns[0])
    return None


def factors(value: Scalar) -> list[Scalar]:
    """What `value` is the product of. A condition among them stands for one or zero."""
    if pair := operands_if(value, "mul"):
        return factors(pair[0]) + factors(pair[1])
    if negated := operands_if(value, "neg"):
        return [*factors(negated[0]), _MINUS_ONE]
    if (choice := operands_if(value, "select")) and isinstance(choice[2], Const) and choice[2].value == 0:
        return [*factors(choice[1]), choice[0]]
    return [value]


def product(parts: Sequence[Scalar]) -> Scalar:
    def times(x: Scalar, y: Scalar) -> Scalar:
        return scalar.select(y, x, scalar.zero(x.dtype)) if y.dtype == dtypes.bool_ else scalar.apply("mul", x, y)

    return reduce(times, parts)


class Averaging:
    """Rewrites sums that are weighted by `softmax` in terms of `averages`, which one sweep finds along with the peak.

    A mix is an average, scaled. A sum of weighted scores, which the gradient has, needs no sweep at all:
    `sum(p[j] * (g @ v[j]))` is `g @ sum(p[j] * v[j])`. Only values that are `early` enough can go into an average.
    `somewhere` tells whether a condition holds anywhere along a line.
    """

    def __init__(
        self, softmax: Softmax, early: Callable[[Scalar], bool], somewhere: Callable[[Scalar], Scalar]
    ) -> None:
        self.softmax, self.early, self.somewhere = softmax, early, somewhere
        self._averages: dict[object, Scalar] = {}
        self.rewrite = Rewriter(then=self._rewrite)

    @property
    def averages(self) -> list[Scalar]:
        return list(self._averages.values())

    def _rewrite(self, _: Node, node: Scalar) -> Scalar:
        axis = self.softmax.axis
        if isinstance(node, Dot) and node.depth is axis:
            return self._scaled(factors(node.left), node.right, lambda average: average) or node
        if isinstance(node, Reduce) and node.operation == "add" and node.columns == (axis,):
            parts = factors(node.value)
            for score in parts:
                if isinstance(score, Dot) and not is_sum(score):
                    own, streamed = (score.right, score.left) if axis in score.left.axes else (score.left, score.right)
                    parts.remove(score)
                    return self._scaled(parts, streamed, lambda average, own=own: _inner(own, average)) or node  # type: ignore[misc]
        return node

    def _scaled(self, parts: list[Scalar], lines: Scalar, finish: Callable[[Scalar], Scalar]) -> Scalar | None:
        """`finish` of the sum of `lines` weighted by the product of `parts`, if that is a multiple of an average."""
        _, _, weight, total, axis = self.softmax
        if weight not in parts:
            return None
        parts.remove(weight)
        inside = [part for part in parts if axis in part.axes or (isinstance(part, Const) and part is not _MINUS_ONE)]
        conditions = [part for part in inside if part.dtype == dtypes.bool_]
        if not all(map(self.early, (*inside, lines))) or not all(map(is_given, conditions)):
            return None
        key = frozenset(Counter(inside).items()), lines
        mix = Dot(dtypes.float32, product([weight, *inside]), lines, axis)
        average = self._averages.setdefault(key, scalar.apply("mul", mix, reciprocal(total)))
        # A line that is masked entirely averages to NaN, but is zero if conditions drop all of its weights.
        outside = [
            self.somewhere(scalar.all_of(*conditions)) if part in conditions else part
            for part in parts
            if part not in inside or part in conditions[-1:]
        ]
        if reciprocal(total) in outside:
            outside.remove(reciprocal(total))
        else:
            outside.insert(0 if any(part.dtype == dtypes.bool_ for part in outside) else len(outside), total)
        return product([finish(average), *outside])


def _inner(line: Scalar, average: Scalar) -> Scalar:
    terms = scalar.apply("mul", scalar.convert(line, dtypes.float32), average)
    return Reduce(dtypes.float32, "add", terms, (feature_of(average),))
