"""The cost model of a sweep, and of the kernels that would do its work on stored matrices."""

import math
from collections.abc import Callable, Sequence

from ofx.compiler import cost
from ofx.compiler.cost import Operand, Problem, soft_maximum
from ofx.compiler.target import Machine
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Load
from ofx.kernel.loop_ir import Store
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.sweep_ir import SQUARE, Lowest, Sweep, feature_of
from ofx.kernel.tile_ir import ONCE, VECTOR_BYTES, Dot

# A processor's cycles for an operation on a point, and the operations that an access there counts for.
_POINT_ISSUE, _POINT_ACCESS = 0.007, 30
# The least cycles that a block takes over a square, the squares that its start is worth, and the blocks side by side.
_SQUARE_CYCLES, _STARTING, _RESIDENTS = 1000, 1, 3
# The shares that it reaches of the bandwidth, and of the matrix cores' rate where wavefronts round their own factors.
_BANDWIDTH_SHARE, _ROUNDING_SHARE = 0.45, 0.35
# The first if it reads long lines only once, and what is left of the second if factors are split in two.
_STREAMING_SHARE, _SPLIT_SHARE, _CROWDING = 1.1, 0.28, 0.5
# With more bytes in a line it rounds its own factors again for each tile, and takes this many times as long.
_ROOMY_LINE_BYTES, _CROWDED = 1088, 1.5
# Its share of that rate on float32 that was rounded beforehand.
_ROUNDED_SHARE = 0.7
# A block that is alone on its processor: its cycles for each byte of a line that it streams, and its share of the work.
_LINE_BYTE_CYCLES, _ALONE = 2.8, 0.8
# In operations: for each key of an argmin and of a top_k, and for a turn at inserting one, and more for each place.
_FIRST_LOWEST, _FILTERING, _TURN, _TURN_PLACE = 8, 6, 90, 16
# The seconds of a kernel that combines parts, beyond its bytes, and of a sort, with its cycles for each key.
_COMBINING, _SORTING, _SORTING_CYCLES = 1e-6, 8e-6, 3.5
# The fewest squares in a part, the gain that is worth having parts, and the lines of a product that is not thin.
_FEWEST_SQUARES, _LEAST_GAIN, _THIN = 2, 1.15, 16
# With this many times as many keys as queries, a causal mask shuts few squares.
_OBLONG = 4


def seconds(machine: Machine, sweep: Sweep, nbytes: int) -> float:
    """A mask that lets it skip squares is taken to be causal."""
    down, across = ceil_div(sweep.own.extent, SQUARE), sweep.part // SQUARE
    skips = sweep.shortcuts and sweep.shortcuts.route and sweep.shortcuts.skips and sweep.split is ONCE
    skips = skips and down > 1 and (not sweep.finds_peak or sweep.streamed.extent < _OBLONG * sweep.own.extent)
    squares, points = (across + 1) / 2 if skips else across, _at_points(sweep)
    operations = cost.arithmetic(points) + _POINT_ACCESS * sum(isinstance(x, Load | Store) for x in points)
    cycles = (operations + sum(_searching(each, across) for each in sweep.selections)) * _POINT_ISSUE
    line_bytes = sum(feature_of(x.right).extent * x.right.dtype.itemsize for x in (*sweep.scores, *sweep.mixes))
    is_crowded = rounds_wide_lines(machine, sweep) and line_bytes > _ROOMY_LINE_BYTES
    multiplying = sum(_multiplying(machine, sweep, dot) for dot in (*sweep.scores, *sweep.mixes))
    cycles += multiplying * (_CROWDED if is_crowded else 1)
    rounds = ceil_div(sweep.batch.extent * down * sweep.split.extent, machine.processors)
    streams = down == 1 and across >= _FEWEST_SQUARES and not any(isinstance(x, Store) for x in points)
    alone = max(_SQUARE_CYCLES, _LINE_BYTE_CYCLES * line_bytes * streams, _ALONE * SQUARE**2 * cycles * (rounds == 1))
    waiting = ceil_div(rounds, _RESIDENTS) * (squares + _STARTING) * alone
    computing = soft_maximum(rounds * squares * SQUARE**2 * cycles, waiting) / machine.clock
    share, overlap = (_STREAMING_SHARE, 5) if streams else (_BANDWIDTH_SHARE, 2)
    return machine.launch + soft_maximum(computing, nbytes / machine.bandwidth / share, power=overlap)


def rounds_wide_lines(machine: Machine, sweep: Sweep) -> bool:
    """Whether its wavefronts round wide lines of float32 themselves, where stored products would have wgmma."""
    is_wide = any(x.right.dtype == dtypes.float32 and feature_of(x.right).extent > SQUARE for x in sweep.scores)
    return is_wide and sweep.factors == "roundable" and machine.is_asynchronous


def _multiplying(machine: Machine, sweep: Sweep, dot: Dot) -> float:
    """The cycles for each point."""
    dtype, width = dot.right.dtype, feature_of(dot.right).extent
    if sweep.factors == "rounded" and dtype == dtypes.float32:
        # Past two squares of width, the tiles leave shared memory for one block only.
        return width / dict(machine.staged_rates)[dtype] / _ROUNDED_SHARE * max(width / (2 * SQUARE), 1) ** 0.8
    share = _ROUNDING_SHARE if dtype == dtypes.float32 and machine.is_asynchronous else 1
    if machine.instruction(dtype, False).rounds:
        # Wide lines of float32 leave registers for only short tiles.
        share *= (_SPLIT_SHARE if sweep.exact else 1) / max(width / SQUARE, 1) ** _CROWDING
    return width / dict(machine.staged_rates)[dtype] / share


def _searching(selection: Lowest, squares: int) -> float:
    """The operations for each point. Keys are taken to come in no order, so ever fewer are among the lowest so far."""
    if selection.value.dtype == dtypes.float32:
        return _FIRST_LOWEST
    count, turns = selection.place.extent, 0.0
    for seen in (2**power for power in range(squares.bit_length())):
        # A wavefront takes as many turns as its busiest lane has keys to insert, of its 16 in a square.
        expected = 0.4 * count / seen
        turns += min(seen, squares + 1 - seen) * min(16, 32 * expected, expected + 2 * expected**0.5 + 0.3)
    # Each place takes about half a turn more, to be stored.
    return _FILTERING + (turns + count / 2) * (_TURN + _TURN_PLACE * count) / (16 * squares)


def combining(machine: Machine, sweep: Sweep) -> float:
    """The kernels that make the results of a sweep that is split from its parts."""
    if sweep.split is ONCE:
        return 0.0
    parts = sweep.batch.extent * sweep.own.extent * sweep.split.extent
    width = len(sweep.folds) + sum(feature_of(mix.right).extent for mix in sweep.mixes)
    choosing = sum(_choosing(machine, parts * each.place.extent, each) for each in sweep.selections)
    return choosing + bool(width) * (_COMBINING + cost.streaming(machine, 2 * 4 * parts * width))


def _choosing(machine: Machine, candidates: float, selection: Lowest) -> float:
    if selection.place.extent == 1:
        return cost.streaming(machine, 8 * candidates)
    return _SORTING + candidates * _SORTING_CYCLES / (machine.processors * machine.clock)


def best_split(machine: Machine, sweep: Sweep, nbytes: int) -> int:
    """Into how many parts to deal the streamed lines. None is empty."""
    squares, blocks = ceil_div(sweep.streamed.extent, SQUARE), sweep.batch.extent * ceil_div(sweep.own.extent, SQUARE)
    is_masked = bool(sweep.shortcuts and sweep.shortcuts.route)
    if is_masked and sweep.finds_peak and sweep.streamed.extent < _OBLONG * sweep.own.extent:
        return 1  # Neither its parts nor the sweeps after it would skip what the mask shuts.
    # In parts, it does without the two kernels that make a block mask.
    masking = 2 * cost.streaming(machine, 0) if is_masked and sweep.finds_peak else 0
    times = {1: (seconds(machine, sweep, nbytes) + masking) / _LEAST_GAIN}
    for waves in (0.25, 0.5, 1, 2, 4):
        wanted = min(int(waves * machine.processors) // blocks, squares // _FEWEST_SQUARES)
        if wanted > 1 and (count := ceil_div(squares, ceil_div(squares, wanted))) not in times:
            split = sweep.replace(split=Axis("split", count))
            times[count] = seconds(machine, split, nbytes) + combining(machine, split)
    return min(times, key=times.__getitem__)


def unfused_seconds(
    machine: Machine, sweeps: Sequence[Sweep], itemsize: int, bytes_of: Callable[[Sequence[Node]], int]
) -> float:
    """Each product once, and the work between them in a pass over the matrices for each direction and dependence."""
    products = {dot: sweep for sweep in sweeps for dot in (*sweep.scores, *sweep.mixes)}
    nodes, first = {node for sweep in sweeps for node in _at_points(sweep)}, sweeps[0]
    passes = [(len(x.scores) + bool(x.mixes)) * bool(x.folds or x.selections or x.shortcuts) for x in sweeps]
    moved = sum(sorted(passes)[-2:]) + sum(isinstance(node, Load | Store) for node in nodes)
    points = first.batch.extent * first.own.extent * first.streamed.extent
    total = 2 * machine.launch * len(sweeps)
    total += cost.streaming(machine, moved * points * itemsize, points * cost.arithmetic(nodes))
    for sweep in sweeps:
        for selection in (each for each in sweep.selections if each.place.extent > 1):
            # The best groups of a line are chosen first, and then the best of their members.
            members = math.sqrt(sweep.streamed.extent * selection.place.extent)
            total += 2 * _choosing(machine, points / sweep.streamed.extent * members, selection)
    for dot, sweep in products.items():
        if sweep.own.extent < _THIN:
            lines = next(x for x in (dot.right, dot.left) if sweep.streamed in x.axes)
            total += cost.streaming(machine, bytes_of([lines]) + points * itemsize)
        else:
            total += cost.library_product(machine, _product(sweep, dot, itemsize))
    return total


def _at_points(sweep: Sweep) -> list[Node]:
    nodes = in_order([sweep], lambda node: isinstance(node, Dot) and node.depth is not sweep.streamed)
    operands = set(in_order(mix.right for mix in sweep.mixes))
    return [node for node in nodes if node.axes >= sweep.lines and node not in operands]


def _product(sweep: Sweep, dot: Dot, itemsize: int) -> Problem:
    batch, m, dtype, size = sweep.batch.extent, sweep.own.extent, dot.right.dtype, dot.right.dtype.itemsize
    # A long side would be padded to whole vectors.
    length = sweep.streamed.extent if sweep.streamed.extent < 4 * SQUARE else round_up(sweep.streamed.extent, 8)
    n, k = (feature_of(dot.right).extent, length)[:: 1 if dot.depth is sweep.streamed else -1]
    alignment = math.gcd(k * size, VECTOR_BYTES)
    left, right = ((Operand(k * size, size, size, alignment, batch * lines * k * size),) for lines in (m, n))
    return Problem(batch, m, n, k, dtype, sweep.exact, left, right, 1, itemsize, 0)
