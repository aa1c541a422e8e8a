"""The cost model applied to the steps of a plan."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from functools import lru_cache

from ofx.compiler import cost, routine_cost, staged_cost, sweep_cost
from ofx.compiler.algorithms import stockham_cost
from ofx.compiler.cost import Operand, Problem, soft_maximum
from ofx.compiler.planning import plan
from ofx.compiler.target import Machine
from ofx.compiler.tile_search import describe
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Load
from ofx.kernel.loop_ir import Kernel, Loop, Nest, Reduce, Store
from ofx.kernel.sizes import ceil_div
from ofx.kernel.sweep_ir import Sweep
from ofx.kernel.tile_ir import BLOCK_THREADS, VECTOR_BYTES, Barrier, BlockProgram, Contraction, For, If, While
from ofx.kernel.tiling import Staging, Tiling

# The iterations that a loop of unknown length is taken to run, and the seconds for the host to read a flag.
TYPICAL_ITERATIONS, ROUND_TRIP = 64, 18e-6
# In cycles: the least that a stage takes, a fold across a team, and a thread's operation while it waits for each.
_STAGE_CYCLES, _FOLD_CYCLES, _SERIAL_CYCLES = 70.0, 100.0, 3.0
# The same in a thread's loop, which has fewer others beside it.
_LOOP_CYCLES = 4.5
# A processor's cycles for an atomic update.
_ATOMIC_CYCLES = 2.7
# How many times as long as a copy of its arrays a scan takes.
_SCAN_PASSES = 1.7


def of_steps(machine: Machine, steps: Sequence[plan.Step]) -> float:
    return sum(of_step(machine, step) for step in steps)


def of_step(machine: Machine, step: plan.Step) -> float:
    match step:
        case plan.Launch():
            start = machine.launch + cost.FIRST_LOAD
            times = [max(of_nest(machine, call.kernel) - start, 0) for call in step.calls]
            return start + max(*times, sum(times) / (2 if max(times) < machine.launch else 1))
        case plan.Product():
            return cost.library_product(machine, _problem(step))
        case plan.Copy():
            return cost.streaming(machine, 2 * step.source.nbytes)
        case plan.Routine():
            return _of_routine(machine, step)
        case plan.Repeat():
            return step.count * of_steps(machine, step.body)
        case plan.While():
            is_doubled = any(isinstance(inner, plan.Branch) and inner.index == step.flag for inner in step.body)
            iterations = TYPICAL_ITERATIONS / (2 if is_doubled else 1)
            return ROUND_TRIP + iterations * (machine.launch + of_steps(machine, step.body))
        case plan.Branch():
            return machine.launch + max(of_steps(machine, branch) for branch in step.branches)
    return 0.0


def _of_routine(machine: Machine, step: plan.Routine) -> float:
    if elements := step.params.get("elements"):
        operations = elements.counted_points * (_work(elements.nodes) + 3 * _work(step.params["step"].both.nodes))
        return cost.streaming(machine, _SCAN_PASSES * plan.bytes_touched(step), operations)
    if transform := step.params.get("transform"):
        return stockham_cost.schedule(machine, transform.problem).seconds
    return routine_cost.seconds(machine, step)


def _problem(product: plan.Product) -> Problem:
    itemsize = product.dtype.itemsize

    def operand(matrices: plan.Matrices, lines: int, runs_along_depth: bool) -> tuple[Operand]:
        alignment = math.gcd(VECTOR_BYTES, matrices.leading * itemsize, matrices.offset * itemsize)
        nbytes = lines * product.k * itemsize * (product.batch if matrices.batch_stride else 1)
        steps = matrices.leading * itemsize, itemsize
        return (Operand(*(steps if runs_along_depth else steps[::-1]), itemsize, alignment, nbytes),)

    left, right = product.left, product.right
    sides = operand(left, product.m, not left.transposed), operand(right, product.n, right.transposed)
    sizes = product.batch, product.m, product.n, product.k
    # Matrix cores take 8-bit floats as quickly as they take integers.
    return Problem(
        *sizes,
        dtypes.int8 if product.codings else product.dtype,
        product.exact,
        *sides,
        1,
        product.result_dtype.itemsize,
        0,
    )


@lru_cache(maxsize=1024)
def of_nest(machine: Machine, nest: Nest) -> float:
    if isinstance(nest, Contraction):
        if isinstance(nest.tiling, Staging):
            return next(staged_cost.seconds(machine, describe(nest), [nest.tiling]))
        assert nest.tiling
        return cost.contraction(machine, describe(nest), nest.tiling)
    if isinstance(nest, Sweep):
        return sweep_cost.seconds(machine, nest, bytes_moved(nest.nodes))
    if isinstance(nest, BlockProgram):
        return _of_blocks(machine, nest)
    assert isinstance(nest, Kernel)
    loops = [node for node in nest.nodes if isinstance(node, Loop)]
    serial = sum(loop.counter.extent * _work(in_order([loop])) for loop in loops)
    once = [node for node in nest.nodes if node.axes.isdisjoint(nest.columns) and not isinstance(node, Reduce)]
    operations = nest.row_count * (serial or nest.column_count * (_work(nest.nodes) - _work(once)) + _work(once))
    streaming = cost.streaming(machine, bytes_moved(nest.nodes), operations)
    atomics = sum(_atomics(node) for node in nest.nodes if isinstance(node, Store) and node.combine)
    cycles = max(serial * _LOOP_CYCLES, atomics * _ATOMIC_CYCLES / machine.processors)
    return max(streaming, machine.launch + cycles / machine.clock)


def _atomics(store: Store) -> float:
    """The requests that a scatter makes of the cache. Neighbours share one."""
    run = max((axis.extent for axis in store.axes if store.offset.stride(axis) == 1), default=1)
    return math.prod(axis.extent for axis in store.axes) / min(run, 4)


def _work(nodes: Sequence[Node]) -> int:
    return cost.arithmetic(nodes) + sum(isinstance(node, Load | Store) for node in nodes)


def bytes_moved(nodes: Sequence[Node], tiles: Container[int] = ()) -> int:
    """Loads of one buffer are taken to meet in the cache, wherever they might overlap."""
    accesses: dict[tuple[int, type, int], list[Index]] = defaultdict(list)
    for node in nodes:
        if isinstance(node, Load | Store) and node.slot not in tiles:
            itemsize = (node.value if isinstance(node, Store) else node).dtype.itemsize
            accesses[node.slot, type(node), itemsize].append(node.offset)
    return sum(itemsize * _elements_at(offsets) for (*_, itemsize), offsets in accesses.items())


def _elements_at(offsets: Sequence[Index]) -> int:
    """Offsets that lie mostly apart count for themselves, and the others as the largest of them."""
    total, largest, reach = 0, 0, -math.inf
    for offset in sorted(offsets, key=lambda offset: offset.low):
        if offset.low > reach:
            total, largest = total + largest, 0
        largest = max(largest, min(math.prod(axis.extent for axis in offset.axes), offset.high - offset.low + 1))
        reach = max(reach, (offset.low + offset.high) / 2)
    return total + largest


def _strewn(access: Load | Store, axes: Sequence[Axis]) -> int:
    """Its elements along `axes`, if each has a sector to itself."""
    own = [axis for axis in axes if axis in access.offset.axes]
    itemsize = (access.value if isinstance(access, Store) else access).dtype.itemsize
    is_apart = own and all(abs(access.offset.stride(axis) or 0) * itemsize >= cost.SECTOR_BYTES for axis in own)
    return math.prod(axis.extent for axis in own) if is_apart else 0


def _of_blocks(machine: Machine, program: BlockProgram) -> float:
    tiles = {tile.slot for tile in program.tiles}

    def cycles(statement: Node) -> float:
        match statement:
            case Barrier():
                return cost.BARRIER_CYCLES
            case For():
                return statement.counter.extent * sum(map(cycles, statement.body))
            case While():
                return TYPICAL_ITERATIONS * sum(map(cycles, statement.body))
            case If():
                return max(sum(map(cycles, branch)) for branch in (statement.body, statement.otherwise))
            case Contraction(tiling=Tiling() as tiling):
                return cost.contraction(machine, describe(statement, tiles), tiling, in_block=True) * machine.clock
        assert isinstance(statement, Kernel)
        each = statement.row_count * statement.column_count / BLOCK_THREADS
        work = _work(statement.nodes) * soft_maximum(_SERIAL_CYCLES, each * BLOCK_THREADS / 64)
        outside = [x for x in statement.nodes if isinstance(x, Load | Store) and x.slot not in tiles]
        strewn = sum(_strewn(x, (*statement.rows, *statement.columns)) for x in outside) * cost.STREWN_CYCLES
        return _STAGE_CYCLES + _FOLD_CYCLES * len(statement.passes) + work + strewn

    # A second block on a processor fills many of the first one's waits.
    rounds = ceil_div(program.block.extent, machine.processors)
    overlap = 1.5 if rounds > 1 and 2 * program.shared_bytes < machine.shared_bytes else 1
    computing = sum(map(cycles, program.body)) * rounds / overlap / machine.clock
    moving = bytes_moved(program.nodes, tiles) / machine.bandwidth
    return machine.launch + cost.FIRST_LOAD + soft_maximum(computing, moving)
