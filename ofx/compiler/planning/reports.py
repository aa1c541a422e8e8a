"""What `explain` and `profile` show of a plan, on any backend."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ofx.compiler.estimates import bytes_moved
from ofx.compiler.planning import plan
from ofx.compiler.planning.plan import Branch, Launch, Plan, Product, Repeat, Routine, Step, bytes_touched
from ofx.compiler.planning.routines import as_written
from ofx.core.debug.source import scope_of
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import Axis
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import COMPARISONS, Apply
from ofx.core.ir.types import ArrayType
from ofx.core.runtime.backend import Compilation, Holder, KernelReport
from ofx.kernel.loop_ir import Kernel, Nest, Reduce, Total
from ofx.kernel.tile_ir import BlockProgram, Contraction, Dot, For, If, While, dots_in

Site = Launch | Product | Routine
_NO_ARITHMETIC = COMPARISONS | {"convert", "bitcast", "select"}


class Arithmetic(NamedTuple):
    """The operations of a step's products, or if it has none, its others on floats."""

    flops: int
    dtype: DType
    is_product: bool
    exact: bool = True


def compilation(
    whole: Plan, kernels: Sequence[KernelReport], peak_rate: Callable[[Arithmetic], float] | None = None
) -> Compilation:
    """Completes a report for each step that computes. `peak_rate` gives the device's FLOP/s for a kind of work."""

    def completed(kernel: KernelReport, step: Site, launches: int) -> KernelReport:
        work, (operands, results) = _arithmetic(step), _types(step)
        return replace(
            kernel,
            lines=tuple(dict.fromkeys(map(str, filter(None, step.lines)))),
            scope="/".join(scope_of(step.lines[0])) if step.lines else "",
            operands=operands,
            results=results,
            launches=launches,
            bytes=bytes_touched(step),
            bytes_moved=_bytes_moved(step),
            flops=work and work.flops,
            peak_rate=peak_rate(work) if peak_rate and work and work.flops else None,
        )

    reports = [completed(kernel, *site) for kernel, site in zip(kernels, _sites(whole.steps, 1), strict=True)]
    notes = tuple(dict.fromkeys(note._replace(line=str(note.line)) for note in whole.notes))
    return Compilation(tuple(reports), plan.count_launches(whole.steps), whole.peak_bytes, notes, _holders(whole))


def _sites(steps: Sequence[Step], launches: int) -> Iterator[tuple[Site, int]]:
    for step in steps:
        if isinstance(step, Site):
            yield step, launches
        elif isinstance(step, Repeat | plan.While):
            yield from _sites(step.body, launches * (step.count if isinstance(step, Repeat) else 1))
        elif isinstance(step, Branch):
            yield from _sites(sum(step.branches, ()), launches)


def _types(step: Site) -> tuple[tuple[ArrayType, ...], tuple[ArrayType, ...]]:
    if isinstance(step, Launch):
        return step.operands, step.results
    if isinstance(step, Routine):
        step = as_written(step)
        return tuple(array.type for array in step.operands), tuple(array.type for array in step.results)
    batch, m, n, k = (step.batch,) if step.batch > 1 else (), step.m, step.n, step.k
    left, right = step.codings or (step.dtype, step.dtype)
    operands = ArrayType((*batch, m, k), left), ArrayType((*batch, k, n), right)
    return operands, (ArrayType((*batch, m, n), step.result_dtype),)


def _bytes_moved(step: Site) -> int:
    moved = sum(_moved_by(call.kernel) for call in step.calls) if isinstance(step, Launch) else math.inf
    return int(min(moved, bytes_touched(step)))


@lru_cache(maxsize=1024)
def _moved_by(nest: Nest) -> int:
    return bytes_moved(nest.nodes, {tile.slot for tile in nest.tiles} if isinstance(nest, BlockProgram) else ())


def _arithmetic(step: Site) -> Arithmetic | None:
    """None if it is a library's secret, or depends on data."""
    if isinstance(step, Product):
        return Arithmetic(
            2 * step.batch * step.m * step.n * step.k, dtypes.int8 if step.codings else step.dtype, True, step.exact
        )
    if not isinstance(step, Launch):
        return None
    parts = [part for call in step.calls if (part := _arithmetic_of(call.kernel))]
    if len(parts) < len(step.calls):
        return None
    main = max(parts, key=lambda part: (part.is_product, part.flops))
    return main._replace(flops=sum(part.flops for part in parts if part.is_product == main.is_product))


@lru_cache(maxsize=1024)
def _arithmetic_of(nest: Nest) -> Arithmetic | None:
    if any(isinstance(node, While) for node in nest.nodes):
        return None
    if dots := dots_in([nest]):
        exact = any(isinstance(node, Contraction) and node.exact for node in (nest, *nest.nodes))
        return Arithmetic(_flops(nest, frozenset(), True), dots[0].factor_dtypes[1], True, exact)
    has_doubles = any(isinstance(node, Apply) and node.dtype == dtypes.float64 for node in nest.nodes)
    return Arithmetic(_flops(nest, frozenset(), False), dtypes.float64 if has_doubles else dtypes.float32, False)


def _flops(statement: Node, outer: frozenset[Axis], of_products: bool) -> int:
    """For one point of the `outer` axes."""
    if isinstance(statement, BlockProgram | For):
        axis = statement.counter if isinstance(statement, For) else statement.block
        return axis.extent * sum(_flops(inner, outer | {axis}, of_products) for inner in statement.body)
    if isinstance(statement, If):
        branches = statement.body, statement.otherwise
        return max(sum(_flops(inner, outer, of_products) for inner in branch) for branch in branches)
    total, columns = 0, statement.columns if isinstance(statement, Kernel) else ()
    taps = [statement.tap] if isinstance(statement, Contraction) else []
    for node in in_order([statement]):
        if isinstance(node, Dot):
            total += 2 * math.prod(axis.extent for axis in node.axes.union([node.depth], taps) - outer)
        elif not of_products and isinstance(node, Reduce | Total) and dtypes.kind(node.value.dtype) == "f":
            total += math.prod(axis.extent for axis in node.axes.union(columns) - outer)
        elif not of_products and isinstance(node, Apply) and node.operation not in _NO_ARITHMETIC:
            total += math.prod(axis.extent for axis in node.axes - outer) if dtypes.kind(node.dtype) == "f" else 0
    return total


def _holders(whole: Plan) -> tuple[Holder, ...]:
    """All that the peak has but the arguments. Intermediates of one type, line and scope go together."""
    donated = {result for result, _ in whole.donations}
    results = [nbytes for place, nbytes in enumerate(whole.result_bytes) if place not in donated]
    alike: dict[tuple[str, str, str], list[int]] = {}
    for nbytes, type, line in whole.at_peak:
        alike.setdefault((str(type or "copies"), str(line), "/".join(scope_of(line))), []).append(nbytes)
    return (
        Holder("results", sum(results), len(results)),
        *(Holder(name, sum(sizes), len(sizes), *where) for (name, *where), sizes in alike.items()),
        Holder("gaps between intermediates", whole.arena_bytes - sum(x.nbytes for x in whole.at_peak), 0),
    )
