"""Rewriting a kernel where vectors fit it badly.

A concatenation computes every operand at every point, unless it is cut into a kernel for each. A last axis of
two or three wastes most of a vector, unless it is written out and the lanes take the axis before it, or a vector holds
several rows. A reduction over a concatenation chooses an operand at every step, unless it takes a term from
each.
"""

from functools import partial, reduce
from typing import NamedTuple

from ofx.backends.cpu.codegen.lanes import LONGEST_PERIOD, choose_lanes
from ofx.backends.cpu.codegen.schedule import Schedule, schedule
from ofx.backends.cpu.codegen.stencils import in_bands, with_taps_written_out
from ofx.backends.cpu.codegen.substitution import substituted, substituting
from ofx.core.ir import scalar
from ofx.core.ir.index import ZERO, Axis, Index
from ofx.core.ir.scalar import InRange
from ofx.kernel.loop_ir import Kernel, Pass, Reduce

# Each piece must save this many instructions in a run of the program, to be worth compiling.
_SAVING = 40_000
# Estimates are rough, so another form of a kernel must promise to take at most this share of its time.
_GAIN = 0.6
_LONGEST_UNROLLED = 5
_MOST_UNROLLED_NODES = 600
# Shorter pieces of the last axis would have threads write the same cache lines.
_SHORTEST_PIECE = 16
# Pieces that write this much take turns, and write at least this much in a round. So many may share a function.
_UNCACHED_BYTES, _TURN_BYTES, _MOST_IN_TURN = 2**18, 2**14, 16


class Sweep(NamedTuple):
    """Pieces that go through memory together: each of the `units` is the same share of every one."""

    schedules: tuple[Schedule, ...]
    units: int

    @property
    def cost(self) -> float:
        return sum(each.cost for each in self.schedules)


def sweeps(kernel: Kernel, runs: int) -> list[Sweep]:
    """One after another, the pieces of a large kernel would each fetch the lines that they share."""
    schedules = tuple(map(schedule, pieces(kernel, runs)))
    nbytes = kernel.row_count * sum(store.value.dtype.itemsize for store in kernel.stores)
    if 1 < len(schedules) <= _MOST_IN_TURN and nbytes >= _UNCACHED_BYTES:
        return [Sweep(schedules, min(nbytes // _TURN_BYTES, max(each.units for each in schedules)))]
    return [Sweep((each,), each.units) for each in schedules]


def pieces(kernel: Kernel, runs: int) -> list[Kernel]:
    """Independent kernels that together do what `kernel` does, which runs about `runs` times."""
    if kernel.passes:
        kernel = _with_parts_unrolled(kernel)
        kernel = _with_columns_joined(with_taps_written_out(kernel)) if _is_worth_it(kernel, runs) else kernel
    if kernel.passes or kernel.loops or not kernel.rows or any(store.combine for store in kernel.stores):
        return [kernel]
    return [in_bands(piece) if _is_worth_it(piece, runs) else piece for piece in _fitted(kernel, runs)]


def _is_worth_it(kernel: Kernel, runs: int) -> bool:
    return choose_lanes(kernel)[1] * runs >= 2 * _SAVING


def _fitted(kernel: Kernel, runs: int) -> list[Kernel]:
    edges = _edges(kernel)
    last = kernel.rows[-1]
    can_unroll = last.extent <= _LONGEST_UNROLLED and last.extent * len(kernel.nodes) <= _MOST_UNROLLED_NODES
    # Each point of a short axis that picks among stacked arrays keeps only its own.
    can_unroll |= (
        len(edges.get(last, ())) + 1 == last.extent <= _SHORTEST_PIECE and len(kernel.nodes) <= _MOST_UNROLLED_NODES
    )
    if last.extent < _SHORTEST_PIECE * (len(edges.get(last, ())) + 1):
        edges.pop(last, None)
    if not ((edges or can_unroll or _has_short_rows(kernel)) and _is_worth_it(kernel, runs)):
        return [kernel]
    options = [_cut(kernel, axis, sorted(cuts)) or [kernel] for axis, cuts in edges.items()]
    options += [[_unrolled(kernel)]] if can_unroll else []
    options += [[kernel]] if _has_short_rows(kernel) else []
    priced = [[_cheapest(piece) for piece in option] for option in options]
    costs = [sum(each + _SAVING / runs for each, _ in option) for option in priced]
    return _side_by_side(priced[costs.index(min(costs))]) if min(costs) < _GAIN * choose_lanes(kernel)[1] else [kernel]


def _side_by_side(priced: list[tuple[float, Kernel]]) -> list[Kernel]:
    """A few pieces of one shape as one kernel, which fills each row in order, unless they want different lanes."""
    costs, parts = zip(*priced)
    if 1 < len(parts) <= _LONGEST_UNROLLED and all(part.rows == parts[0].rows for part in parts):
        whole = Kernel(parts[0].rows, (), (), (), tuple(store for part in parts for store in part.stores), 1)
        if choose_lanes(whole)[1] <= sum(costs):
            return [whole]
    return list(parts)


def _has_short_rows(kernel: Kernel) -> bool:
    return len(kernel.rows) > 1 and kernel.rows[-1].extent <= LONGEST_PERIOD


def _cheapest(kernel: Kernel) -> tuple[float, Kernel]:
    """`kernel` as it is, or with its short rows end to end."""
    plain = choose_lanes(kernel)[1], kernel
    if not _has_short_rows(kernel):
        return plain
    rows, places = _last_two_joined(kernel.rows)
    joined = Kernel(rows, (), (), (), substituted(kernel, places), 1)
    return min(plain, (choose_lanes(joined, rows[-1:])[1], joined), key=lambda option: option[0])


def _with_columns_joined(kernel: Kernel) -> Kernel:
    """A kernel with passes, with the short last lines of its columns end to end if that fills vectors better."""
    if len(kernel.columns) < 2 or kernel.columns[-1].extent > LONGEST_PERIOD or kernel.loops or kernel.has_totals:
        return kernel
    columns, places = _last_two_joined(kernel.columns)
    joined = substituting(places, columns)(kernel)
    return joined if choose_lanes(joined, columns[-1:])[1] < _GAIN * choose_lanes(kernel)[1] else kernel


def _last_two_joined(axes: tuple[Axis, ...]) -> tuple[tuple[Axis, ...], dict[Axis, Index]]:
    """The new axes, and the old two in terms of the last."""
    *outer, line, last = axes
    both = Axis(line.name, line.extent * last.extent)
    return (*outer, both), {line: both.as_index() // last.extent, last: both.as_index() % last.extent}


def _edges(kernel: Kernel) -> dict[Axis, set[int]]:
    """The places along each axis where a range test changes its answer."""
    edges: dict[Axis, set[int]] = {}
    for node in kernel.nodes:
        if isinstance(node, InRange):
            match node.index.terms:
                case ((Axis() as axis, 1),):
                    ends = (-node.index.offset, node.size - node.index.offset)
                    edges.setdefault(axis, set()).update(end for end in ends if 0 < end < axis.extent)
    return {axis: cuts for axis, cuts in edges.items() if cuts}


def _cut(kernel: Kernel, axis: Axis, cuts: list[int]) -> list[Kernel]:
    """By halves, so that a long concatenation is not rewritten whole for each operand."""
    if not cuts:
        return [kernel] if kernel.stores else []
    middle = cuts[len(cuts) // 2]
    parts = []
    for start, stop in ((0, middle), (middle, axis.extent)):
        part = Axis(axis.name, stop - start)
        rows = tuple(part if row is axis else row for row in kernel.rows if row is not axis or part.extent > 1)
        half = Kernel(rows, (), (), (), substituted(kernel, {axis: part.as_index() + start}), 1)
        parts += _cut(half, part, [cut - start for cut in cuts if start < cut < stop])
    return parts


def _unrolled(kernel: Kernel) -> Kernel:
    *rows, last = kernel.rows
    stores = [store for position in range(last.extent) for store in substituted(kernel, {last: ZERO + position})]
    return Kernel(tuple(rows), (), (), (), tuple(stores), 1)


def _with_parts_unrolled(kernel: Kernel) -> Kernel:
    """A plain reduction, without its outer column axis if that is short and picks the operand of a concatenation."""
    only, *later = kernel.passes
    if later or only.stores or only.totals or kernel.loops or len(kernel.columns) < 2:
        return kernel
    outer = kernel.columns[0]
    if outer.extent > min(_LONGEST_UNROLLED, _MOST_UNROLLED_NODES // len(kernel.nodes)) or outer not in _edges(kernel):
        return kernel
    parts, columns = [substituting({outer: ZERO + position}) for position in range(outer.extent)], kernel.columns[1:]
    reductions = {}
    for node in only.reductions:
        terms = reduce(partial(scalar.apply, node.operation), [part(node.value) for part in parts])
        reductions[node] = Reduce(node.dtype, node.operation, terms, columns)
    passes = (Pass(tuple(dict.fromkeys(reductions.values())), (), ()),)
    return Kernel(kernel.rows, columns, passes, (), substituted(kernel, reductions), kernel.splits)
