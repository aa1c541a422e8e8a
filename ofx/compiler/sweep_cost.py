"""The cost model of a sweep, and of the kernels that would do its work on stored matrices."""

import math
from collections.abc import Sequence

from ofx.compiler import cost
from ofx.compiler.cost import Operand, Problem, soft_maximum
from ofx.compiler.target import Machine
from ofx.core.ir import dtypes
from ofx.core.ir.interning import Node
from ofx.core.ir.scalar import Load
from ofx.kernel.loop_ir import Store
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.sweep_ir import SQUARE, Sweep, feature_of
from ofx.kernel.tile_ir import VECTOR_BYTES, Dot

# A processor's cycles for an operation on a point, and the operations that an access there counts for.
_POINT_ISSUE, _POINT_ACCESS = 0.007, 30
# The least cycles that a block takes over a square, the squares that its start is worth, and the blocks side by side.
_SQUARE_CYCLES, _STARTING, _RESIDENTS = 1000, 1, 3
# The shares that it reaches of the bandwidth, and of the matrix cores' rate where wavefronts round their own factors.
_BANDWIDTH_SHARE, _ROUNDING_SHARE = 0.45, 0.35


def seconds(machine: Machine, sweep: Sweep, nbytes: int) -> float:
    """A mask that lets it skip squares is taken to be causal."""
    down, across = (ceil_div(axis.extent, SQUARE) for axis in (sweep.own, sweep.streamed))
    skips = sweep.shortcuts and sweep.shortcuts.route and sweep.shortcuts.skips
    squares, points = (across + 1) / 2 if skips else across, _at_points(sweep)
    cycles = (cost.arithmetic(points) + _POINT_ACCESS * sum(isinstance(x, Load | Store) for x in points)) * _POINT_ISSUE
    for dot in (*sweep.scores, *sweep.mixes):
        share = _ROUNDING_SHARE if dot.right.dtype == dtypes.float32 and machine.is_asynchronous else 1
        cycles += feature_of(dot.right).extent / dict(machine.staged_rates)[dot.right.dtype] / share
    rounds = ceil_div(sweep.batch.extent * down, machine.processors)
    waiting = ceil_div(rounds, _RESIDENTS) * (squares + _STARTING) * _SQUARE_CYCLES
    computing = soft_maximum(rounds * squares * SQUARE**2 * cycles, waiting) / machine.clock
    return machine.launch + soft_maximum(computing, nbytes / machine.bandwidth / _BANDWIDTH_SHARE, power=2)


def unfused_seconds(machine: Machine, sweeps: Sequence[Sweep], itemsize: int) -> float:
    """Each product once, and the work between them in a pass over the matrices for each direction and dependence."""
    products = {dot: _product(sweep, dot, itemsize) for sweep in sweeps for dot in (*sweep.scores, *sweep.mixes)}
    nodes, first = {node for sweep in sweeps for node in _at_points(sweep)}, sweeps[0]
    passes = [(len(sweep.scores) + bool(sweep.mixes)) * bool(sweep.folds or sweep.shortcuts) for sweep in sweeps]
    moved = sum(sorted(passes)[-2:]) + sum(isinstance(node, Load | Store) for node in nodes)
    points = first.batch.extent * first.own.extent * first.streamed.extent
    between = 2 * machine.launch * len(sweeps) + cost.streaming(
        machine, moved * points * itemsize, points * cost.arithmetic(nodes)
    )
    return between + sum(cost.library_product(machine, problem) for problem in products.values())


def _at_points(sweep: Sweep) -> list[Node]:
    return [node for node in sweep.nodes if node.axes >= {sweep.own, sweep.streamed}]


def _product(sweep: Sweep, dot: Dot, itemsize: int) -> Problem:
    batch, m, dtype, size = sweep.batch.extent, sweep.own.extent, dot.right.dtype, dot.right.dtype.itemsize
    # A long side would be padded to whole vectors.
    length = sweep.streamed.extent if sweep.streamed.extent < 4 * SQUARE else round_up(sweep.streamed.extent, 8)
    n, k = (feature_of(dot.right).extent, length)[:: 1 if dot.depth is sweep.streamed else -1]
    alignment = math.gcd(k * size, VECTOR_BYTES)
    left, right = ((Operand(k * size, size, size, alignment, batch * lines * k * size),) for lines in (m, n))
    return Problem(batch, m, n, k, dtype, False, left, right, 1, itemsize, 0)
