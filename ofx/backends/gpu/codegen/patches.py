"""The schedule of a sum whose terms share their loads: register tiling, for windows and for sums over pairs.

A thread takes a patch of the results and a patch of the terms at a time. Written out, those need far fewer loads than
they have points, since neighbouring windows overlap, or a point's coordinates serve all of its pairs.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from ofx.backends.gpu.codegen import access, syntax
from ofx.backends.gpu.codegen.unrolling import Placing, with_vectors
from ofx.backends.gpu.codegen.vector_writer import Code, VectorWriter
from ofx.backends.gpu.codegen.writer import Procedure
from ofx.backends.gpu.driver import Hardware
from ofx.compiler import cost
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import Axis, Index, unflatten
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import Load, Scalar
from ofx.kernel.loop_ir import Kernel, Loop, Reduce, Store, Total, identity
from ofx.kernel.rewriting import operands_if
from ofx.kernel.sizes import ceil_div
from ofx.kernel.tile_ir import BLOCK_THREADS, VECTOR_BYTES

# The most points and operations in a patch, and the most sums that a thread holds.
_MOST_POINTS, _MOST_OPERATIONS, _MOST_SUMS = 256, 1500, 32
# In instructions: a load with its address and guard, and a step of the loop.
_LOAD_COST, _STEP_COST = 8, 20
# A smaller kernel is not worth the longer code.
_MANY_POINTS = 2**22
# With fewer, threads have to share their sums.
_RESULTS_PER_PROCESSOR = 256
# The fewest lines that each must meet, for pairs to be worth a patch.
_MANY_PARTNERS = 16

Patch = Mapping[Axis, int]


class _Sums(NamedTuple):
    """A kernel of one pass as sums along `summed` for each point of `kept`, the slowest axes first."""

    kept: list[Axis]
    summed: list[Axis]
    sums: Sequence[Reduce | Total]
    splits: int


def _sums_of(kernel: Kernel) -> _Sums | None:
    if len(kernel.passes) != 1 or kernel.passes[0].stores or any(isinstance(node, Loop) for node in kernel.nodes):
        return None
    reductions, totals = kernel.passes[0].reductions, kernel.passes[0].totals
    if totals and (reductions or kernel.stores):
        return None
    accesses = access.find_accesses(in_order(kernel.passes))

    def ordered(axes: Sequence[Axis], offset: Index) -> list[Axis]:
        return sorted(axes, key=lambda axis: -(access.usual_stride(offset, axis) or 2**40))

    if not accesses:
        return None
    largest = accesses[0].offset
    lead = kernel.stores[0].offset if kernel.stores and not largest.axes.issuperset(kernel.rows) else largest
    rows, columns = ordered(kernel.rows, lead), ordered(kernel.columns, largest)
    return _Sums(columns, rows, totals, kernel.splits) if totals else _Sums(rows, columns, reductions, 1)


def choose_patch(kernel: Kernel, hardware: Hardware) -> Patch | None:
    """The extents with which the fewest instructions are run, if the kernel's terms share their loads."""
    if kernel.row_count * kernel.column_count < _MANY_POINTS or not (sums := _sums_of(kernel)):
        return None
    nodes, axes = in_order([each.value for each in sums.sums]), [*sums.kept, *sums.summed]
    loads = [node for node in nodes if isinstance(node, Load)]
    # A step that cannot be told is taken to reach something new.
    known = [[load.offset.stride(axis) for axis in axes] for load in loads]
    strides = [[2**40 * 17**at if step is None else step for at, step in enumerate(each)] for each in known]
    size = len(loads) + cost.arithmetic(nodes)
    results = sums.splits * math.prod(axis.extent for axis in sums.kept)
    shares = any(_overlaps(load, axes) for load in loads) or _are_pairs(loads, sums)
    if results < _RESULTS_PER_PROCESSOR * hardware.processors or not shares:
        return None

    @cache
    def instructions(patch: tuple[int, ...]) -> float:
        points, held = math.prod(patch), math.prod(patch[: len(sums.kept)])
        if points > _MOST_POINTS or points * size > _MOST_OPERATIONS or held * len(sums.sums) > _MOST_SUMS:
            return math.inf
        each = _STEP_COST + points * (cost.arithmetic(nodes) + len(sums.sums))
        for load, steps in zip(loads, strides):
            reached = {0}
            for step, extent in zip(steps, patch):
                reached = {at + step * i for at in reached for i in range(extent)}
            apart = [step * extent if abs(step) == 1 else step for step, extent in zip(steps, patch)]
            width = math.gcd(VECTOR_BYTES // load.dtype.itemsize, *apart)
            each += _LOAD_COST * len({at // width for at in reached}) + len(reached) * (load.dtype.itemsize < 4)
        counts = [ceil_div(axis.extent, extent) for axis, extent in zip(axes, patch)]
        threads = sums.splits * math.prod(counts[: len(sums.kept)])
        return each * math.prod(counts) * max(2 * BLOCK_THREADS * hardware.processors / threads, 1)

    options = [_extents(axis, axis in sums.kept) for axis in axes]
    best, last = (1,) * len(axes), None
    while best != last:
        last = best
        for i, j in itertools.combinations(range(len(axes)), 2):
            moves = itertools.product(options[i], options[j])
            best = min(((*best[:i], a, *best[i + 1 : j], b, *best[j + 1 :]) for a, b in moves), key=instructions)
    return dict(zip(axes, best)) if instructions(best) < math.inf else None


def _overlaps(load: Load, axes: Sequence[Axis]) -> bool:
    """Whether it meets its elements several times, along axes that all move it."""
    points = math.prod(axis.extent for axis in axes if load.offset.stride(axis))
    reach = sum(abs(load.offset.stride(axis) or 0) * (axis.extent - 1) for axis in axes)
    return points >= 2 * (reach + 1)


def _are_pairs(loads: Sequence[Load], sums: _Sums) -> bool:
    """Whether each line of every array meets many of the others, as in a product or a table of distances."""
    lacking = [set(sums.kept) - load.axes for load in loads if not load.axes.isdisjoint(sums.summed)]
    partners = min((math.prod(axis.extent for axis in axes) for axes in lacking), default=0)
    is_plain = all(load.offset.stride(axis) is not None for load in loads for axis in (*sums.kept, *sums.summed))
    return is_plain and partners >= _MANY_PARTNERS and not set.intersection(*lacking)


def _extents(axis: Axis, may_overhang: bool) -> list[int]:
    whole = [extent for extent in range(1, 12) if axis.extent % extent == 0]
    return sorted({*whole, *((2, 4, 8) if may_overhang or axis.extent > 16 else ())} & set(range(axis.extent + 1)))


def schedule_patches(kernel: Kernel, hardware: Hardware, patch: Patch) -> Procedure:
    sums, writer = _sums_of(kernel), VectorWriter(kernel, hardware)
    assert sums
    kept_counts, summed_counts = (tuple(ceil_div(x.extent, patch[x]) for x in axes) for axes in sums[:2])
    threads, steps = sums.splits * math.prod(kept_counts), math.prod(summed_counts)
    unit = writer.new_axis("unit", threads, f"({writer.index})block * {BLOCK_THREADS} + thread")
    writer.line(f"if ({unit.name} >= {threads}) return;")

    def corners(position: Index, counts: tuple[int, ...]) -> list[Index]:
        named = zip(unflatten(position, counts), counts)
        return [writer.new_axis("patch", count, writer.text(index)).as_index() for index, count in named]

    def points(axes: Sequence[Axis], starts: Sequence[Index]) -> Iterator[dict[Any, Index]]:
        for offsets in itertools.product(*[range(patch[axis]) for axis in axes]):
            yield {axis: start * patch[axis] + offset for axis, start, offset in zip(axes, starts, offsets)}

    def limits(point: Mapping[Axis, Index]) -> dict[Axis, Scalar]:
        return {axis: _inside(index, axis.extent) for axis, index in point.items()}

    split, *starts = corners(unit.as_index(), (sums.splits, *kept_counts))
    results = list(points(sums.kept, starts))
    operations = [each.operation if isinstance(each, Reduce) else "add" for each in sums.sums]
    neutral = [identity(operation, each.value.dtype) for operation, each in zip(operations, sums.sums)]
    names = [[writer.name("sum") for _ in sums.sums] for _ in results]
    for row in names:
        writer.line(
            " ".join(f"{syntax.type_name(x.dtype)} {name} = {syntax.literal(x)};" for name, x in zip(row, neutral))
        )

    step = Axis("step", steps)
    first, stop = (f"(i64){writer.text(split + end)} * {steps} / {sums.splits}" for end in (0, 1))
    with writer.loop(f"{writer.index} step = {first}, stop = {stop}; step < stop; step++", 1):
        writer.bind(step, ["step"])
        updates, terms = list[tuple[str, str]](), list[Scalar]()
        for term in points(sums.summed, corners(step.as_index(), summed_counts)):
            is_real = scalar.all_of(*limits(term).values())
            for result, row in zip(results, names):
                place = Placing(result | term, limits(result | term))
                terms += [scalar.select(is_real, place(each.value), x) for each, x in zip(sums.sums, neutral)]
                updates += zip(row, operations)
        for (name, operation), value in zip(updates, with_vectors(terms)):
            if operation == "add" and (factors := _exact_factors(value)):
                writer.line(f"{name} = fmaf({', '.join(map(writer.text, factors))}, {name});")
            else:
                writer.line(f"{name} = {syntax.operation(operation, [name, writer.text(value)], *[value.dtype] * 2)};")

    stores = []
    for result, row in zip(results, names):
        given = {each: Code(each.value.dtype, name, None) for each, name in zip(sums.sums, row)}
        place = Placing(result | {each: x for each, x in given.items() if isinstance(each, Reduce)}, limits(result))
        totals = [each for each in given if isinstance(each, Total)]
        own = [Store(x.slot, place(x.offset) + split * x.stride, given[x], None, None) for x in totals]
        stores += [store.only_where(*limits(result).values()) for store in (*own, *map(place, kernel.stores))]
    writer.store_vectors(with_vectors(stores))
    return writer.finish("patches", ceil_div(threads, BLOCK_THREADS), BLOCK_THREADS, residents=2)


def _inside(index: Index, size: int) -> Scalar:
    return Placing({})(scalar.in_range(index, size))


def _exact_factors(term: Scalar) -> tuple[Scalar, ...]:
    """The product of two narrow floats is exact in float32, so fusing it with an addition changes no rounding."""
    factors = operands_if(term, "mul")
    sources = [source.dtype for factor in factors for source in operands_if(factor, "convert")]
    is_exact = term.dtype == dtypes.float32 and len(sources) == 2 and set(sources) <= set(dtypes.NARROW_FLOATS)
    return factors if is_exact else ()
