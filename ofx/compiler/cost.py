"""The cost model: how many seconds a kernel takes on a `Machine`, whether it is generated or a library's.

It is deterministic, so results repeat and a card that is absent can be planned for. Each estimate is the soft maximum
of the times that the resources would take alone. docs/performance.md says how the constants were fitted.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from ofx.compiler.target import Machine
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import ZERO
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.program import Equation
from ofx.core.ir.scalar import Apply, InRange, Load
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.primitive import Primitive
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import BLOCK_THREADS, VECTOR_BYTES
from ofx.kernel.tiling import MatrixInstruction, Tiling

SECTOR_BYTES, LINE_BYTES = 32, 128
# In additions. Any other of `scalar.MATH` costs `MATH_COST`.
_COSTS = {"div": 4, "rem": 8, "sqrt": 4, "rsqrt": 5, "floor": 1, "ceil": 1, "rint": 1, "trunc": 1, "bitcast": 0}
_COSTS |= {"quick_exp": 5, "quick_logistic": 7, "logistic": 18, "quick_erfc": 18}
_COSTS |= dict.fromkeys(("sin", "cos", "log", "log1p", "erf"), 20) | dict.fromkeys(("pow", "erfc", "atan2"), 36)
MATH_COST = 12
# A gather is stored if each element is read at this many points, and all of them at the second number.
_SPREAD, _MANY_POINTS = 32, 2**23

REGISTERS, _SPARE_REGISTERS, _MOST_REGISTERS = 2**16, 32, 200
# A processor's cycles for a barrier, and for an element that has a line of the cache to itself.
BARRIER_CYCLES, STREWN_CYCLES = 40.0, 2.3
# How much slower a copy is if it reorders its elements.
REORDERING = 1.3
# The wait for memory that even the smallest kernel has, in seconds.
FIRST_LOAD = 0.6e-6
_TRIPS_OF_A_STORED_WORD = 2.4


class Rates(NamedTuple):
    """The constants that are fitted to timings. Unless they are shares, they count a processor's cycles."""

    # For an instruction of 32 lanes: with the processor full, and from one wavefront alone.
    issue: float = 0.37
    lone_issue: float = 4.3
    # The instructions for each operation of a prologue, many of which are done in pairs.
    prologue: float = 0.58
    # For each line of the cache that a load touches, and for each store, to memory and to a tile.
    line: float = 0.82
    store: float = 5.9
    tile_store: float = 4.0
    # For each byte that a block takes from the shared cache, and that its wavefronts each ask for.
    fetch: float = 0.011
    refetch: float = 0.01
    # Waits: for memory, for memory with the load started a step early, for a tile, and for a chained instruction.
    latency: float = 990.0
    prefetched_latency: float = 520.0
    tile_latency: float = 40.0
    chain: float = 23.0
    # Compilers start some of those early loads late, so this share of the lesser of wait and work still shows.
    exposed: float = 0.25
    # How much slower a block is if it has a processor to itself.
    solitude: float = 1.2
    # To start a block, and to fetch an instruction for the first time.
    block: float = 50.0
    code: float = 1.6
    # The shares that a generated kernel reaches of the matrix cores' rate, and of a copy's, which also writes.
    matrix_share: float = 0.5
    bandwidth_share: float = 1.05
    # The bytes that each run of neighbours costs memory beyond its own.
    run: float = 12.0
    # How far from perfectly a block's waits overlap its work: 1 is not at all.
    overlap: float = 2.4


RATES = Rates()
# No product that reads its operands straight from memory gets more of the matrix cores' rate, or waits fewer seconds.
_BEST_DIRECT_SHARE, _LEAST_WAIT = 0.33, 1e-6
# The share of the peaks that a library reaches, and its tile.
_LIBRARY_RATE, _LIBRARY_BANDWIDTH, _LIBRARY_TILE = 0.95, 0.95, 64
# In seconds: what it takes to start, and for each line's worth of depth that one tile works through.
_LIBRARY_START, _LIBRARY_STEP = 1.6e-6, 0.1e-6
# The first round of tiles has no others to hide its waits, and counts for so many more.
_LIBRARY_FIRST_ROUND = 1.5
# How much slower it is on lines that are not aligned, and on float32 matrices with a side shorter than its tile.
_LIBRARY_MISALIGNED, _LIBRARY_NARROW = 5.0, 2.3
# And on Hopper, if the right one does not run along the depth, unless the left one does and the result is this wide.
_LIBRARY_TURNED, _LIBRARY_WIDE = 1.9, 1024


def operation_cost(name: str) -> int:
    return _COSTS.get(name, MATH_COST if name in scalar.MATH else 1)


def arithmetic(nodes: Iterable[Node]) -> int:
    """The cost of computing each of `nodes` once, in additions."""
    return sum(operation_cost(node.operation) for node in nodes if isinstance(node, Apply) and not _is_free(node))


def _is_free(node: Apply) -> bool:
    """Narrow floats are widened and rounded along with the operation between, and unrolling resolves a position."""
    if node.operation == "convert":
        return node.dtype in dtypes.NARROW_FLOATS or node.operands[0].dtype in dtypes.NARROW_FLOATS
    return node.operation == "select" and isinstance(node.operands[0], InRange)


def elementwise_cost(equation: Equation) -> int:
    """In additions, for each element."""
    types = tuple([operand.type.with_shape(()) for operand in equation.inputs])
    return _cost_of(equation.primitive, types, tuple(equation.params.items()))


@lru_cache(maxsize=1024)
def _cost_of(primitive: Primitive, types: tuple[ArrayType, ...], params: tuple[tuple[str, Any], ...]) -> int:
    operands = [Load(scalar.storage_dtype(type.dtype), slot, ZERO, None) for slot, type in enumerate(types)]
    nodes = in_order([primitive.render(*operands, **dict(params))])  # type: ignore[attr-defined]
    operations = [node.operation for node in nodes if isinstance(node, Apply)]
    # Widening and rounding a narrow float are near free beside the operation between them.
    costs = [operation_cost(name) for name in operations if name != "convert"]
    return max(sum(costs), 1)


def is_spread_widely(size: int, points: float) -> bool:
    """Whether a gather of `size` elements that is read at so many `points` is better done once, beforehand."""
    return size > 1 and points >= max(_SPREAD * size, _MANY_POINTS)


def soft_maximum(*times: float, power: float = 3) -> float:
    """Resources overlap, though never perfectly."""
    total = 0.0
    for time in times:
        total += time**power
    return total ** (1 / power)


def computing(machine: Machine, operations: float) -> float:
    """That many additions' worth of arithmetic, spread over the card."""
    return operations * RATES.issue / (32 * machine.processors * machine.clock)


def recompute_budget(machine: Machine) -> int:
    """The additions that take as long as storing a word and reading it again, once or twice."""
    return int(_TRIPS_OF_A_STORED_WORD * 4 / machine.bandwidth / computing(machine, 1))


def streaming(machine: Machine, nbytes: float, operations: float = 0) -> float:
    """A kernel that moves `nbytes` in order, and does that many additions' worth of arithmetic."""
    return machine.launch + FIRST_LOAD + soft_maximum(nbytes / machine.bandwidth, computing(machine, operations))


class Operand(NamedTuple):
    """How an operand of a product lies in memory, and the additions that its prologue takes for each element.

    Steps are the bytes from one line, or one term, to the next. A vector of up to `alignment` bytes can be loaded.
    """

    line_step: float
    depth_step: float
    itemsize: int
    alignment: int
    nbytes: int
    operations: int = 0
    is_tile: bool = False
    # The other large arrays that its prologue reads.
    others: tuple["Operand", ...] = ()
    # Whether it is a plain matrix whose lines start at whole vectors, which a copy engine can fetch.
    is_strided: bool = False
    # If each vector is just a copy from one of some loads, as a concatenation's is, their number.
    pieces: int = 0
    # Whether data tells where each of its terms is.
    is_gathered: bool = False

    @property
    def loads(self) -> tuple["Operand", ...]:
        return (self, *self.others)

    @property
    def element_bytes(self) -> float:
        """Less than the itemsize where elements are packed."""
        return min(self.line_step or math.inf, self.depth_step or math.inf, self.itemsize)

    @property
    def is_shared(self) -> bool:
        """Whether many terms read each element, as they do the scale of their group."""
        return self.element_bytes < 1 / 4

    @property
    def runs_along_depth(self) -> bool:
        return 0 < self.depth_step <= self.itemsize

    @property
    def runs_along_lines(self) -> bool:
        return 0 < self.line_step <= self.itemsize and not self.runs_along_depth


class Problem(NamedTuple):
    """`dots` products of `[batch, m, k]` and `[batch, k, n]`, among the distinct operands `lefts` and `rights`."""

    batch: int
    m: int
    n: int
    k: int
    dtype: DType
    exact: bool
    lefts: tuple[Operand, ...]
    rights: tuple[Operand, ...]
    dots: int
    # For each element of the result: the bytes that the epilogue moves, and its arithmetic.
    result_bytes: int
    operations: int
    # A convolution's taps share the left operand: they each have a right one and are summed, or each give a result.
    summed_taps: int = 1
    results: int = 1
    # The bytes that the epilogue needs of each sum, if not those of a factor, and whether it sums its columns.
    kept_bytes: int = 0
    has_totals: bool = False
    # How many such products share a launch, if they have a direct tiling. An estimate is of this one's share.
    peers: int = 1
    # Whether only the diagonal and what lies below it are wanted.
    is_triangular: bool = False

    @property
    def taps(self) -> int:
        return self.summed_taps * self.results


def library_product(machine: Machine, problem: Problem) -> float:
    batch, m, n, k = problem[:4]
    operands = (*problem.lefts, *problem.rights)
    moved: float = sum(operand.nbytes for operand in operands) + batch * m * n * problem.result_bytes
    tiles = batch * ceil_div(m, _LIBRARY_TILE) * ceil_div(n, _LIBRARY_TILE)
    rate = machine.library_rate(problem.dtype, problem.exact) * _LIBRARY_RATE * machine.processors * machine.clock
    computing = tiles * _LIBRARY_TILE**2 * round_up(k, 32) / rate
    if any(operand.alignment < VECTOR_BYTES for operand in operands) or n * problem.dtype.itemsize % VECTOR_BYTES:
        computing *= _LIBRARY_MISALIGNED
        moved *= 1 if problem.dtype == dtypes.float32 else _LIBRARY_NARROW
    if problem.dtype == dtypes.float32:
        is_turned = transposes_right(machine, problem) and (
            problem.lefts[0].runs_along_lines or min(m, n) < _LIBRARY_WIDE
        )
        coarser = round_up(m, 2 * _LIBRARY_TILE) * round_up(n, 2 * _LIBRARY_TILE) * batch / tiles / _LIBRARY_TILE**2
        computing *= 1.35 if problem.exact else _LIBRARY_TURNED * coarser if is_turned else 1.1
        moved *= _LIBRARY_NARROW if min(m, n, k) < _LIBRARY_TILE and batch * m > _LIBRARY_TILE else 1.15
    # A library splits a long depth only where the batch is one.
    splits = max(min(machine.processors // tiles, k // 512), min(k // 4096, 8 * machine.processors // tiles), 1)
    splits = splits if batch == 1 else 1
    rounds = ceil_div(tiles * splits, 2 * machine.processors) + _LIBRARY_FIRST_ROUND
    chain = rounds * k * problem.dtype.itemsize / LINE_BYTES / splits
    times = moved / (machine.bandwidth * _LIBRARY_BANDWIDTH), computing, chain * _LIBRARY_STEP
    return machine.launch + _LIBRARY_START * (1 + (splits > 1)) + soft_maximum(*times)


class _Loading(NamedTuple):
    """What a wavefront spends on an operand in one step."""

    instructions: float
    cache_cycles: float
    registers: float
    operations: float = 0


def _loadings(problem: Problem, tiling: Tiling) -> list[_Loading]:
    sides = (problem.rights, problem.lefts) if tiling.transposed else (problem.lefts, problem.rights)
    lines = (tiling.left_slots, tiling.left_run), (tiling.right_count, tiling.right_run)
    depths = tiling.depth_slots, tiling.depth_run
    loads = [(x, side) for side, operands in enumerate(sides) for operand in operands for x in operand.loads]
    return [_loading(x, tiling.instruction, *lines[side], *depths, is_left=not side) for x, side in loads]


def resident_blocks(problem: Problem, tiling: Tiling) -> int:
    """The blocks that a processor's registers have room for (the occupancy). Zero if even one would spill."""
    loaded = sum(loading.registers for loading in _loadings(problem, tiling)) * (1 + tiling.prefetches)
    registers = _SPARE_REGISTERS + loaded + problem.dots * tiling.sum_slots * tiling.instruction.sum_dtype.itemsize / 4
    return 0 if registers > _MOST_REGISTERS else min(int(REGISTERS / BLOCK_THREADS / registers), 4)


def contraction(
    machine: Machine, problem: Problem, tiling: Tiling, *, in_block: bool = False, rates: Rates = RATES
) -> float:
    """A generated product, launched by itself or as a stage of one block."""
    batch, m, n, k = problem[:4]
    instruction, parts, waves = tiling.instruction, tiling.depth_parts, BLOCK_THREADS // machine.wavefront
    (height, width), operands = tiling.shape, (*problem.lefts, *problem.rights)
    down, across = ceil_div(m, height), ceil_div(n, width)
    blocks, steps = ceil_div(batch * down * across * parts, waves), ceil_div(k, tiling.step * parts)
    active = min(waves, batch * down * across * parts)

    # What one wavefront does: in each step, and then to add up the parts and store them.
    share = 1 if in_block or instruction.family == "scalar" else rates.matrix_share
    loadings = _loadings(problem, tiling)
    issued = sum(x.instructions + x.operations * rates.prologue for x in loadings) + problem.dots * tiling.instructions
    matrix_cycles = problem.dots * height * width * tiling.step / instruction.rate / share
    exchanged = 2 * problem.dots * tiling.sum_slots if parts > 1 else 0
    run = tiling.left_run if tiling.transposed else tiling.right_run * instruction.right_slots
    stores = tiling.sum_slots * max(1 / min(run, math.gcd(n, 4)), problem.result_bytes / VECTOR_BYTES) / parts
    ending = tiling.sum_slots * (problem.operations + 1) / parts + 4 * stores + exchanged + 30
    cache_cycles = steps * sum(x.cache_cycles for x in loadings) * (1 if in_block else rates.line) + exchanged
    cache_cycles += stores * (rates.tile_store if in_block else rates.store)
    issuing = (steps * issued + ending) * machine.wavefront / 32 * rates.issue
    busy = active * soft_maximum(steps * matrix_cycles, cache_cycles, issuing)

    latency = rates.tile_latency if all(operand.is_tile for operand in operands) else rates.latency
    working = max(rates.lone_issue * issued, rates.chain * tiling.depth_count, 4 * matrix_cycles)
    overlapped = max(rates.prefetched_latency, working) + rates.exposed * min(rates.prefetched_latency, working)
    alone = latency + steps * overlapped if tiling.prefetches else steps * (latency + working)
    alone += rates.lone_issue * ending + (2 * BARRIER_CYCLES + rates.tile_latency if parts > 1 else 0)
    if in_block:
        outside = sum(operand.nbytes for operand in operands if not operand.is_tile)
        return soft_maximum(blocks * busy, blocks * alone, outside * rates.fetch) / machine.clock

    # The tiles of a block share operands through the processor's own cache, though not all of the time.
    tiles = waves // parts
    columns = min(across, max(tiles // tiling.band, 1))
    rows = min(down, ceil_div(tiles, columns))

    def fetched(rows: int, columns: int) -> float:
        left = sum(fetched_bytes(x, min(rows * height, m), k) for x in problem.lefts)
        return left + sum(fetched_bytes(x, min(columns * width, n), k) for x in problem.rights)

    results = tiles * min(height, m) * min(width, n) * problem.result_bytes
    fetching = (fetched(rows, columns) * min(tiles / (rows * columns), batch) + results) * rates.fetch
    fetching += fetched(1, 1) * tiles * rates.refetch
    rounds = ceil_div(blocks * problem.peers, machine.processors)
    waiting = max(rounds / tiling.residents, 1) * (alone + rates.block)
    cycles = soft_maximum(rounds * busy, rounds * fetching, waiting, power=rates.overlap)
    cycles *= rates.solitude if min(rounds, tiling.residents) == 1 else 1
    cycles += rates.code * (issued * (1 + tiling.prefetches + (k % (tiling.step * parts) > 0)) + ending)
    # A block's tiles lie side by side, but its wavefronts do not keep in step.
    moved = batch * m * n * problem.result_bytes + sum(
        x.nbytes * (1 + rates.run / _run_bytes(x, lines, tiling.step * parts))
        for lines, side in ((height * rows**0.5, problem.lefts), (width * columns**0.5, problem.rights))
        for x in side
    )
    moving = moved * problem.peers / machine.bandwidth / rates.bandwidth_share
    return (machine.launch + soft_maximum(cycles / machine.clock, moving)) / problem.peers


def _run_bytes(operand: Operand, lines: float, depth: int) -> float:
    """The neighbouring bytes that the wavefronts of a block ask memory for in one step."""
    if operand.runs_along_lines:
        return (
            max(lines * operand.line_step, SECTOR_BYTES) if lines * operand.line_step < operand.depth_step else math.inf
        )
    return max(depth * operand.depth_step, SECTOR_BYTES) if depth * operand.depth_step < operand.line_step else math.inf


def transposes_right(machine: Machine, problem: Problem) -> bool:
    """Whether each slice of the right operand must be transposed in shared memory."""
    return machine.is_asynchronous and problem.dtype.itemsize == 4 and problem.rights[0].runs_along_lines


def least_seconds(machine: Machine, problem: Problem, *, staged: bool) -> float:
    """About the least that a tiling could take. A product that the library does sooner needs no search."""
    batch, m, n, k = problem[:4]
    instruction = machine.instruction(problem.dtype, problem.exact)
    share = machine.library_lead if staged else 1 if instruction.family == "scalar" else _BEST_DIRECT_SHARE
    share *= 2 if problem.is_triangular else 1
    computing = problem.dots * batch * m * n * k / (instruction.rate * share * machine.processors * machine.clock)
    moved = sum(x.nbytes for x in (*problem.lefts, *problem.rights)) + batch * m * n * problem.result_bytes
    return machine.launch / problem.peers + soft_maximum(
        computing + _LEAST_WAIT / problem.peers, moved / machine.bandwidth / RATES.bandwidth_share
    )


def fetched_bytes(operand: Operand, lines: int, depth: int) -> float:
    """The bytes in the sectors that hold that many lines."""
    others = sum(fetched_bytes(other, lines, depth) for other in operand.others) if operand.others else 0
    if operand.runs_along_depth:
        return others + lines * max(depth * operand.depth_step, SECTOR_BYTES)
    if operand.runs_along_lines:
        return others + depth * max(lines * operand.line_step, min(SECTOR_BYTES, operand.depth_step))
    return others + depth * lines * SECTOR_BYTES


@lru_cache(maxsize=4096)
def _loading(
    operand: Operand,
    instruction: MatrixInstruction,
    slots: int,
    run: int,
    depths: int,
    depth_run: int,
    *,
    is_left: bool,
) -> _Loading:
    elements = slots * depths
    neighbours = depth_run if operand.runs_along_depth else run if operand.runs_along_lines else 1
    vector = max(min(neighbours * operand.element_bytes, operand.alignment, VECTOR_BYTES), operand.itemsize)
    loads = elements / min(vector / operand.element_bytes, neighbours)
    lanes = [instruction.place(lane) for lane in range(instruction.lanes)]
    addresses = [
        int(line * run * operand.line_step + group % instruction.depth_groups * depth_run * operand.depth_step)
        for line, group in lanes
    ]
    if operand.is_tile:
        cycles = _bank_cycles(addresses, int(vector))
    else:
        cycles = max(len({at // LINE_BYTES for at in addresses}), len(set(addresses)) * int(vector) // LINE_BYTES)
    itemsize = instruction.dtype.itemsize
    if operand.is_shared:
        return _Loading(2 * loads, loads * cycles, loads)
    is_ready = operand.runs_along_depth and vector >= 4 and not operand.operations and not instruction.rounds
    packing = 0 if is_ready else elements * {1: 0.75, 2: 0.5}.get(itemsize, instruction.rounds)
    if is_ready and is_left and instruction.left_slots > 1:  # The words of a lane's lines must take turns.
        packing = elements * itemsize / 2
    registers = max(loads * max(vector / 4, 1), slots * instruction.depths * itemsize / 4)
    if instruction.family == "scalar":  # Each narrow factor is widened into a register of its own.
        registers = max(registers, elements)
    return _Loading(
        loads + packing * (not operand.operations), loads * cycles, registers, elements * operand.operations
    )


def _bank_cycles(addresses: list[int], vector: int) -> int:
    """Shared memory serves a line's worth of lanes at a time, and each of its 32 banks one word."""
    together = min(LINE_BYTES // vector, 32)
    cycles = 0
    for first in range(0, len(addresses), together):
        words = {(at + part) // 4 for at in addresses[first : first + together] for part in range(0, vector, 4)}
        banks = [word % 32 for word in words]
        cycles += max(map(banks.count, set(banks)))
    return cycles


def sum_dtype(dtype: DType) -> DType:
    """What products of `dtype` are summed in."""
    return dtypes.int32 if dtype == dtypes.int8 else dtypes.accumulator(dtype)
