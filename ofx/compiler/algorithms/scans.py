"""A parallel scan as one kernel, or two if its rows must be cut into chunks to fill the card."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from ofx.compiler.algorithms import host
from ofx.compiler.algorithms.formulas import Formula, elements_of
from ofx.compiler.fusion.expressions import Expressions
from ofx.compiler.passes.complex_parts import without_complex
from ofx.compiler.passes.simplify import Simplifier, simplify
from ofx.compiler.target import Target
from ofx.core.ir import scalar
from ofx.core.ir.index import Axis
from ofx.core.ir.program import Equation, Program
from ofx.core.ir.scalar import Apply, Load
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import reduce_sum_p
from ofx.core.tracing.primitive import Primitive, Role
from ofx.kernel.loop_ir import Carry
from ofx.kernel.sizes import ceil_div
from ofx.lax.primitives.combiners import Combiner, composed

_THREADS = 256
# Neighbouring lines that a block reads together, if it can, and the fewest that fill a sector of memory.
_WIDE, _NARROW = 32, 8
# The most bytes that an element may have. A thread holds `_THREAD_BYTES` of them, or twice that if reading and
# combining them takes few operations.
_ELEMENT_BYTES, _THREAD_BYTES, _FEW_OPERATIONS = 32, 64, 12
# All of a thread's loads are in flight together, so an element counts for at least this much with each.
_BYTES_FOR_A_LOAD = 1
_COSTLY = scalar.MATH | {"div", "rem"}
# A block may as well take this many tiles in turn as wait for another launch. A thread adds up this many chunks.
_FEW_TILES, _MOST_CHUNKS = 4, 64
# Up to this many elements, narrow tiles waste less than a second launch would.
_SMALL = 2**20
# Up to these lengths, the composition fuses with its neighbours, or lets a loop run within a thread.
_SHORT, _SHORT_IN_A_LOOP = 4, 48


class Step(NamedTuple):
    """A combiner as expressions of the parts of two elements."""

    earlier: tuple[Carry, ...]
    later: tuple[Carry, ...]
    both: Formula


class Tiling(NamedTuple):
    """A block takes `rows` by `width` lines, each with `segments` threads that hold `items` neighbours.

    It scans `tiles` of those in turn, which are one of the `chunks` of its lines. If it is `staged`, its lines are too
    few or too short for neighbouring threads to read neighbouring addresses, so elements pass through shared memory.
    """

    rows: int
    width: int
    segments: int
    items: int
    staged: bool
    tiles: int
    chunks: int


class ScanChunks(Primitive):
    """Scans `elements`, which are over (outer, position, inner) and load the operands, within each chunk.

    It gives the parts `stored`: for each chunk as a whole if `totals`. If not, it starts each chunk from those totals,
    which are the last operands.
    """

    is_routine = True
    multiple_results = True

    def infer(self, *operands: ArrayType, stored: tuple[tuple[int, ArrayType], ...], **_: Any) -> list[ArrayType]:
        return [type for _, type in stored]

    def prune(self, equation: Equation, used: Sequence[bool]) -> Equation:
        stored = tuple(compress(equation.params["stored"], used))
        return equation._replace(
            params=equation.params | {"stored": stored}, outputs=tuple(compress(equation.outputs, used))
        )


scan_chunks_p = ScanChunks("scan")


def lower_associative_scan(
    trace: Simplifier,
    target: Target,
    rows: Sequence[Array],
    *,
    in_loop: bool,
    combine: Combiner,
    axis: int,
    reverse: bool,
) -> list[Array]:
    shape, program = rows[0].shape, without_complex(simplify(combine.program), target)
    combine = Combiner(program, combine.reduction)
    nbytes = len(rows) * max(4, *[x.itemsize for x in rows])
    # The kernel is compiled for one shape, while the composition of a reduction serves many.
    serves_others = target.any_size and combine.reduction is not None
    has_kernel = target.has_algorithms and not (target.is_block or serves_others) and nbytes <= _ELEMENT_BYTES
    is_short = shape[axis] <= (_SHORT_IN_A_LOOP if in_loop else _SHORT) or 0 in shape
    is_host = target.vector_bytes and not (target.is_block or target.any_size)
    is_long_sum = combine.reduction is reduce_sum_p and not is_short
    if is_host and is_long_sum and host.sums_by_vectors(rows[0], axis, target.threads):
        return [host.running_sums(rows[0], axis, reverse)]
    is_composed = combine.reduction and not (is_host and host.loops_beat_blocks(shape, axis))
    if not (target.has_algorithms or is_short or is_composed):
        return host.scan(rows, combine, axis, reverse)
    if not has_kernel or is_short or any(each.primitive.role is not Role.ELEMENTWISE for each in program.equations):
        return composed(*rows, combine=combine, axis=axis, reverse=reverse)
    outer, length, inner = sizes = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    elements, operands = elements_of(trace, rows, tuple(map(Axis, ("outer", "position", "inner"), sizes)))
    if combine.reduction is reduce_sum_p:  # A sum starts from 0.0, so it is never -0.0.
        (value,) = elements.values
        elements = Formula(elements.over, (scalar.apply("add", value, scalar.zero(value.dtype)),))
    step = _step(program)
    operations = [node.operation for node in (*elements.nodes, *step.both.nodes) if isinstance(node, Apply)]
    is_light = len(operations) <= _FEW_OPERATIONS and _COSTLY.isdisjoint(operations) and not 1 < inner < _WIDE
    nbytes = max(nbytes, _BYTES_FOR_A_LOAD * sum(isinstance(node, Load) for node in elements.nodes))
    tiling = _tiling(outer, length, inner, (2 if is_light else 1) * _THREAD_BYTES // nbytes, target.busy_rows)
    params = {"elements": elements, "step": step, "tiling": tiling, "reverse": reverse}
    if tiling.chunks > 1:
        types = [ArrayType((outer, tiling.chunks, inner), value.dtype) for value in elements.values]
        operands += scan_chunks_p.bind(*operands, **params, totals=True, stored=tuple(enumerate(types)))
    return scan_chunks_p.bind(*operands, **params, totals=False, stored=tuple(enumerate(x.type for x in rows)))


def _step(program: Program) -> Step:
    count, turn = len(program.outputs), Axis("turn", 2)
    parts = {var: Carry(var.type.dtype, turn, place, frozenset()) for place, var in enumerate(program.inputs)}
    expressions = Expressions({each.outputs[0]: each for each in program.equations}, lambda var, *_: parts[var])
    both = Formula((), tuple(expressions.element(output, ()) for output in program.outputs))
    return Step(tuple(parts.values())[:count], tuple(parts.values())[count:], both)


def _tiling(outer: int, length: int, inner: int, most: int, busy_blocks: int) -> Tiling:
    """With up to about `most` items for each thread."""
    lines, staged = outer * inner, inner < _WIDE
    if staged:
        # An odd number of items keeps neighbouring threads in different banks.
        segments = min(ceil_div(length, max(most - 1, 3) | 1), _THREADS // inner)
        items = min(ceil_div(length, segments), max(most - 1, 3)) | 1
        rows, width = min(_THREADS // (segments * inner), outer), inner
    else:
        is_small = length <= _FEW_TILES * most * _THREADS // _NARROW and lines * length <= _SMALL
        segments, limit = 1, _THREADS // (_NARROW if is_small else _WIDE)
        while segments < limit and segments * most < length and segments * lines < 2 * busy_blocks * _THREADS:
            segments *= 2
        rows, width = 1, _THREADS // segments
        items = ceil_div(length, segments * ceil_div(length, segments * most))
    blocks, tiles = ceil_div(lines, rows * width), ceil_div(length, segments * items)
    is_whole = tiles <= _FEW_TILES or 3 * blocks >= busy_blocks
    each = tiles if is_whole else ceil_div(tiles, min(2 * busy_blocks // blocks, _MOST_CHUNKS * segments))
    return Tiling(rows, width, segments, items, staged, each, ceil_div(tiles, each))
