"""Finding the conditions outside which a softmax has no weight, and the block mask of where they hold."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ofx.compiler.fusion.emitter import Emitter
from ofx.compiler.passes.movement import reshape
from ofx.compiler.sweeps.algebra import Softmax, at_each_point, factors, is_given, product
from ofx.compiler.sweeps.regions import Region
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import ZERO, Axis, Digit, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import FALSE, TRUE, Apply, Const, Load, Scalar
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.kernel.rewriting import Rewriter, operands_if
from ofx.kernel.sweep_ir import SQUARE, SQUARES_PER_WORD
from ofx.kernel.tile_ir import Dot
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement
from ofx.lax.primitives.reductions import reduce_max_p, reduce_or_p

# No finite score makes up for a term below `_ABYSS`. Below `_LOW`, a constant is worth treating as a mask.
_ABYSS = -1e29
_LOW = -1000.0
# A term below this is a mask too, if the operands of the scores turn out to be too small to make up for it.
_DEEP = -1e8
# Looking at them pays from this many lines on.
_MANY_LINES = 512
# Even two to the power of anything below this is zero in float32.
_UNDERFLOW = -150.0
_SOMEWHERE, _NOT_EVERYWHERE = 1, 2


class Gate(NamedTuple):
    """Where `condition` fails, the logit is at most `ceiling`, provided that each of some scores is within a limit."""

    condition: Scalar
    ceiling: float
    limits: dict[Dot, float]

    @property
    def lowest(self) -> float:
        """The peak above which such a logit has no weight, with room for its rounding."""
        return 0.99 * self.ceiling - _UNDERFLOW


def assuming(conditions: Sequence[Scalar], hold: bool) -> dict[Scalar, Scalar]:
    """The constants that stand for `conditions`, or for those that they negate."""
    negated = {operand: FALSE if hold else TRUE for c in conditions for operand in operands_if(c, "not")}
    return {**dict.fromkeys(conditions, TRUE if hold else FALSE), **negated}


def find_gates(logit: Scalar, region: Region) -> list[Gate]:
    gates: dict[Scalar, Gate] = {}
    for condition, term in _candidates(logit):
        if condition.axes.isdisjoint((region.row, region.column)) or not is_given(condition):
            continue
        if term and any(node in assuming(list(gates), True) for node in in_order([term])):
            continue
        # Searching a bias for masked squares would take as long as using it, unless heads share it.
        if term and term.axes >= {region.batch, region.row, region.column} and _run_of_alike(term, region.batch) == 1:
            continue
        limits: dict[Dot, float] = {}
        may_limit = condition.axes >= {region.row, region.column} and region.column.extent >= _MANY_LINES
        if term:
            ceiling = _ceiling(logit, {term: _ABYSS}, None)
        else:
            ceiling = _ceiling(Rewriter(assuming([condition], False))(logit), {}, limits if may_limit else None)
        if ceiling <= _LOW:
            gates[condition] = Gate(condition, ceiling, limits)
    return list(gates.values())


def _candidates(logit: Scalar) -> Iterator[tuple[Scalar, Scalar | None]]:
    """Conditions that select, and then conditions on a term, each with that term."""
    nodes = at_each_point([logit])
    for node in nodes:
        for condition in operands_if(node, "select")[:1]:
            yield from ((condition, None), (scalar.apply("not", condition), None))
    for node in nodes:
        for term in operands_if(node, "add"):
            if term.dtype == dtypes.float32:
                yield scalar.apply("not", scalar.apply("le", term, scalar.const(_ABYSS, term.dtype))), term


def _ceiling(value: Scalar, known: dict[Node, float], limits: dict[Dot, float] | None) -> float:
    """A bound on `value` from above, for finite scores, or for those within the `limits` that it may add to."""
    for node in at_each_point([value]):
        if isinstance(node, Const) and node.dtype in dtypes.FLOATS:
            known[node] = float(node.value) if node.value == node.value else math.inf
        elif isinstance(node, Apply) and node.dtype in dtypes.FLOATS and node not in known:
            bounds = [known.get(operand, math.inf) for operand in node.operands]
            if node.operation in ("select", "convert"):
                known[node] = max(bounds[-2:])
            elif node.operation in ("add", "sub"):
                least = min(bounds) if node.operation == "add" else bounds[0]
                known[node] = least / 2 if least <= _ABYSS / 16 else math.inf
                if limits is not None and _ABYSS / 16 < least <= _DEEP and (found := _scaled_score(node)):
                    score, scale = found
                    known[node], limits[score] = least / 2, min(limits.get(score, math.inf), -least / 4 / scale)
            elif node.operation == "mul" and any(isinstance(x, Const) and x.value > 0 for x in node.operands):
                known[node] = bounds[0] * bounds[1]
    return known.get(value, math.inf)


def _scaled_score(total: Apply) -> tuple[Dot, float] | None:
    """The score of which one operand of `total` is a multiple, with the size of the factor."""
    for parts in map(factors, total.operands):
        score, *others = [x for x in parts if not isinstance(x, Const)] or parts
        scale = math.prod(abs(float(x.value)) for x in parts if isinstance(x, Const))
        if isinstance(score, Dot) and not others and 0 < scale < math.inf:
            return score, scale
    return None


def may_exceed(score: Dot, limit: float, emitter: Emitter) -> Scalar:
    """Whether its operands are so large that `score` might be beyond `limit` somewhere."""
    largest = []
    for operand in (score.left, score.right):
        axes = sorted(operand.axes, key=lambda axis: (axis.name != "batch", axis is score.depth))
        sizes = emitter.table(scalar.apply("abs", scalar.convert(operand, dtypes.float32)), axes)
        found = emitter.call(lambda x: reduce_max_p.bind(x, axes=tuple(range(x.ndim))), sizes)
        largest.append(Load(dtypes.float32, emitter.slots[found], ZERO, None))
    is_within = scalar.apply("le", product(largest), scalar.const(limit / score.depth.extent, dtypes.float32))
    return scalar.apply("not", is_within)


def vanish(terms: Sequence[Scalar], gate: Gate, softmax: Softmax) -> bool:
    """Whether all `terms` are zero where the gate is shut, in rows that have a higher peak. Factors count as finite."""
    is_peak = scalar.apply("eq", softmax.logit, softmax.peak)
    zeros: set[Node] = {softmax.weight, is_peak}
    conditions = assuming([gate.condition], False)
    for node in at_each_point(terms):
        if (isinstance(node, Const) and node.value == 0) or conditions.get(node) is FALSE:  # type: ignore[call-overload]
            zeros.add(node)
        elif isinstance(node, Apply):
            found = [operand in zeros for operand in node.operands]
            if node.operation == "select":
                is_zero = found[2] if found[0] else found[1] and (found[2] or conditions.get(node.operands[0]) is TRUE)
            else:
                rules = {"mul": any(found), "and": any(found), "add": all(found), "sub": all(found)}
                is_zero = rules.get(node.operation, found[0] and node.operation in ("div", "neg", "convert"))
            if is_zero:
                zeros.add(node)
    return zeros.issuperset(terms)


def make_routes(gates: Sequence[Gate], region: Region, emitter: Emitter) -> dict[Axis, Load]:
    """The route of a sweep, as `Shortcuts` describes it, for each axis that it may own."""
    opened = scalar.all_of(*[gate.condition for gate in gates])
    alike = _run_of_alike(opened, region.batch)
    distinct = Axis("distinct", region.batch.extent // alike)
    codes = (scalar.const(code, dtypes.uint32) for code in (_SOMEWHERE, _NOT_EVERYWHERE))
    code = Rewriter({region.batch: distinct.as_index() * alike})(scalar.select(opened, *codes))
    squares = emitter.call(_by_square, emitter.table(code, (distinct, region.row, region.column)))
    routes = {}
    for own, order in ((region.row, (0, 1, 2)), (region.column, (0, 2, 1))):
        words = emitter.call(lambda x, order=order: _as_words(basics.transpose(x, order)), squares)  # type: ignore[misc]
        start = region.batch.as_index() // alike * math.prod(words.type.shape[1:])
        routes[own] = Load(dtypes.uint32, emitter.slots[words], start, None)
    return routes


def holds_somewhere(condition: Scalar, axis: Axis, region: Region, emitter: Emitter) -> Load:
    """Whether `condition` holds at any point of a line along `axis`."""
    alike, own = _run_of_alike(condition, region.batch), region.other(axis)
    distinct = Axis("distinct", region.batch.extent // alike)
    table = emitter.table(Rewriter({region.batch: distinct.as_index() * alike})(condition), (distinct, own, axis))
    lines = emitter.call(lambda x: reduce_or_p.bind(x, axes=(2,)), table)
    offset = region.batch.as_index() // alike * own.extent + own.as_index()
    return Load(dtypes.bool_, emitter.slots[lines], offset, None)


def _run_of_alike(value: Scalar, batch: Axis) -> int:
    """How many neighbours along `batch` have the same `value`, as the heads of one example do."""
    run = batch.extent
    for node in in_order([value], lambda node: isinstance(node, Digit) and node.number is batch.as_index()):
        if isinstance(node, Digit) and node.number is batch.as_index():
            run = math.gcd(run, node.divisor)
        elif isinstance(node, Index) and batch in node.inputs:
            return 1
    return run


def _in_groups(x: Array, sizes: Sequence[int]) -> Array:
    """`x` with each axis after the first cut into groups of its size, of which the last is filled with zeros."""
    config = ((0, 0, 0), *[(0, -length % size, 0) for length, size in zip(x.shape[1:], sizes)])
    x = movement.pad(x, basics.zero_like(x), config)
    return reshape(x, (len(x), *[n for length, size in zip(x.shape[1:], sizes) for n in (length // size, size)]))


def _by_square(codes: Array) -> Array:
    return reduce_or_p.bind(_in_groups(codes, (SQUARE, SQUARE)), axes=(2, 4))


def _as_words(squares: Array) -> Array:
    groups = _in_groups(squares, (1, SQUARES_PER_WORD))
    everywhere = basics.convert(lax.eq(groups, _SOMEWHERE), dtypes.uint32)
    bits = lax.bitwise_or(lax.bitwise_and(groups, _SOMEWHERE), lax.shift_left(everywhere, SQUARES_PER_WORD))
    places = movement.broadcasted_iota(dtypes.uint32, groups.shape, 4)
    return reduce_or_p.bind(lax.shift_left(bits, places), axes=(2, 4))
