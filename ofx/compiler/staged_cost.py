"""The cost model of a staged product, whose wavefronts share their operands in shared memory."""

import math
import operator
from typing import NamedTuple

from ofx.compiler.cost import REGISTERS, SECTOR_BYTES, Problem, fetched_bytes, soft_maximum, transposes_right
from ofx.compiler.target import Machine
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import VECTOR_BYTES
from ofx.kernel.tiling import TEAM_ROWS, Staging

# The most steps from a convolution's first tap to its last.
LONGEST_REACH = 16
# How much more a load costs if each lane's element is in a sector of its own.
_SCATTERED = 3


class Rates(NamedTuple):
    """The constants that are fitted to timings. Unless they say otherwise, they count a processor's cycles."""

    # To start a block, for each slice's barrier, and more where factors pass through registers.
    block: float = 200.0
    slice: float = 290.0
    preparing: float = 290.0
    # Waits: for a slice and for each of its bytes, for loads into registers, and for each load of an epilogue.
    latency: float = 510.0
    lone_fetch: float = 0.013
    loading: float = 1500.0
    epilogue_latency: float = 510.0
    # For a byte that comes from the shared cache, and for one that passes through shared memory.
    fetch: float = 0.0082
    shared: float = 0.0046
    # The bytes that each run of neighbours costs beyond its own, and more if it straddles lines.
    run: float = 46.0
    straddling: float = 210.0
    # For an instruction: with the processor full, and from one wavefront alone.
    issue: float = 0.24
    lone_issue: float = 0.5
    # In instructions: for a slice, a vector that is copied, a narrower load, a factor that is read into a register, one
    # that is transposed, and a result.
    loop: float = 63.0
    vector: float = 34.0
    narrow: float = 49.0
    reading: float = 4.9
    transposing: float = 10.0
    result: float = 18.0
    # The share of the multiplying that shows among the other work, and that of the bandwidth which is reached.
    matrix_weight: float = 0.675
    bandwidth_share: float = 0.94
    overlap: float = 1.9


RATES = Rates()


def holds_left(machine: Machine, problem: Problem) -> bool:
    """Whether teams need the left operand in registers."""
    (left,), is_wide = problem.lefts, machine.is_asynchronous and problem.dtype.itemsize == 4
    return is_wide and (transposes_right(machine, problem) or not (left.is_strided and left.runs_along_depth))


def shared_bytes(machine: Machine, problem: Problem, staging: Staging) -> int:
    """The shared memory of a block."""
    (height, width), halo = staging.shape, LONGEST_REACH * (problem.taps > 1)
    left = (height + halo) * staging.depth if problem.results == 1 else height * (staging.depth + halo)
    left, right = (round_up(size * problem.dtype.itemsize, 1024) for size in (left, width * staging.depth))
    if staging.helpers:
        sums = round_up(height * width * (problem.kept_bytes or problem.dtype.itemsize), 1024) * (staging.helpers > 1)
        return sums + staging.stages * (left + problem.summed_taps * right)
    return (
        staging.stages * left + (staging.stages + 2 * transposes_right(machine, problem)) * problem.summed_taps * right
    )


class Registers(NamedTuple):
    """What each thread of a specialised block starts with, and what it then has in each role."""

    usual: int
    consumer: int
    producer: int
    epilogue: int

    @property
    def widest(self) -> int:
        """The columns of one instruction, for which the assembler allows only the usual registers."""
        return (self.usual - 32) // 32 * 64


def registers(machine: Machine, problem: Problem, staging: Staging) -> Registers | None:
    """None if there are too few."""
    teams, team = staging.teams + staging.helpers, 4 * machine.wavefront
    usual = min(REGISTERS // (teams * team) // 8 * 8, 168)
    consumer = math.prod(staging.shape) // (staging.teams * team) + 32
    consumer += holds_left(machine, problem) * (staging.squares * staging.depth // 2 * problem.taps + 8)
    is_bulk = all(x.is_strided for x in (*problem.lefts, *problem.rights))
    producer = 32 if is_bulk else 72
    producer += transposes_right(machine, problem) * (24 * ceil_div(staging.columns * staging.depth, 16 * team))
    counts, sizes = [round_up(consumer, 8), producer, 56], (staging.teams, 1, staging.helpers - 1)
    wishes = (
        counts[0] + 24,
        producer + (8 if is_bulk else 96),
        min(64 + 2 * problem.operations + 8 * problem.result_bytes, 168),
    )
    left = usual * teams - sum(map(operator.mul, counts, sizes))
    if left < 0:
        return None
    # What is left goes round, and registers are dealt eight at a time.
    for role in (2, 1, 0) * 12:
        if counts[role] < wishes[role] and left >= 8 * sizes[role]:
            counts[role], left = counts[role] + 8, left - 8 * sizes[role]
    return Registers(usual, *counts)


def residents(machine: Machine, problem: Problem, staging: Staging) -> int:
    """The blocks that a processor has room for (the occupancy)."""
    (left,), (right,), threads = problem.lefts, problem.rights, staging.teams * 4 * machine.wavefront
    registers = math.prod(staging.shape) * problem.results / threads + 56
    registers -= 24 * (machine.is_asynchronous and left.is_strided and right.is_strided)
    registers += holds_left(machine, problem) * (staging.squares * staging.depth // 2 * problem.taps + 16)
    registers = max(registers, 56 + min(problem.operations, 64))
    results = math.prod(staging.shape) * problem.dtype.itemsize
    nbytes = max(shared_bytes(machine, problem, staging), results) + (2048 if machine.copies_ahead else 0)
    return max(min((machine.shared_bytes + 1024) // nbytes, int(REGISTERS / threads / registers), 4), 1)


def seconds(machine: Machine, problem: Problem, staging: Staging, rates: Rates = RATES) -> float:
    batch, m, n, k = problem[:4]
    (height, width), (left,), (right,), depth = staging.shape, problem.lefts, problem.rights, staging.depth
    blocks, slices = batch * ceil_div(m, height) * ceil_div(n, width), ceil_div(k, depth)
    threads, itemsize, taps = staging.teams * 4 * machine.wavefront, problem.dtype.itemsize, problem.taps
    in_teams, transposes = machine.is_asynchronous, transposes_right(machine, problem)

    # For each slice: a thread's instructions, and the bytes fetched. What is not copied as it is waits for its loads.
    copying, fetched, waits = 0.0, 0.0, False
    for operand, lines, count in ((left, min(height, m), 1), (right, min(width, n), problem.summed_taps)):
        for load in operand.loads[: 1 if operand.pieces else None]:
            is_contiguous = load.runs_along_lines if operand.runs_along_lines else load.runs_along_depth
            runs, pitch = (depth, load.depth_step) if load.runs_along_lines else (lines, load.line_step)
            fetched += count * fetched_bytes(load._replace(others=()), lines, depth)
            fetched += count * runs * (rates.run + rates.straddling * bool(pitch % (2 * SECTOR_BYTES)))
            if not (in_teams and operand.is_strided):
                vector = load.alignment if is_contiguous and load.element_bytes == load.itemsize else load.itemsize
                each = rates.vector if vector >= VECTOR_BYTES else rates.narrow * (1 if is_contiguous else _SCATTERED)
                each *= max(load.pieces, 1)
                copying += count * lines * depth / threads * (load.operations + each * load.itemsize / vector)
                waits |= not operand.pieces or vector < VECTOR_BYTES
    # Without teams, each wavefront reads and rounds its own factors.
    held = height * holds_left(machine, problem) if in_teams else (height + 4 * width) * (itemsize == 4)
    preparing = (held * taps * rates.reading + width * transposes * rates.transposing) * depth / threads
    passing = (height + width * problem.summed_taps + 2 * width * transposes) * depth * itemsize
    # On AMD's cards each of the four wavefronts reads the right operand once, for all its rows.
    passing += (height + width * (height // TEAM_ROWS if machine.copies_ahead else 4)) * taps * depth * itemsize
    matrix_cycles = height * width * depth * taps / dict(machine.staged_rates)[problem.dtype]
    multiplying = soft_maximum(matrix_cycles * rates.matrix_weight, passing * rates.shared, power=6)

    sums = height * width * problem.results / threads
    ending = sums * (problem.operations + rates.result + rates.narrow * bool(n * itemsize % VECTOR_BYTES)) + 50
    results = min(height, m) * min(width, n) * problem.result_bytes * problem.results
    issuing = (slices * (copying + preparing + rates.loop) + ending) * threads / 32 * rates.issue
    busy = soft_maximum(slices * multiplying, issuing, (slices * fetched + results) * rates.fetch, power=2)

    # Teams multiply while threads copy, but not while those prepare the factors.
    working = soft_maximum(multiplying, rates.slice + copying * rates.lone_issue)
    working += preparing * rates.lone_issue + rates.preparing * bool(held)
    arriving = rates.latency + fetched * rates.lone_fetch
    each_slice = rates.loading + working if waits else soft_maximum(working, arriving / (staging.stages - 1))
    alone = rates.block + arriving + slices * each_slice + ending * rates.lone_issue
    alone += sums * max(problem.result_bytes - itemsize, 0) / VECTOR_BYTES * rates.epilogue_latency
    rounds, room = ceil_div(blocks, machine.processors), residents(machine, problem, staging)
    if staging.helpers:
        feeding = (copying * staging.teams + rates.loop) * 2.5
        slice_cycles = soft_maximum(
            matrix_cycles,
            passing * 0.006,
            feeding,
            fetched * rates.fetch,
            arriving / (staging.stages - 1) + waits * 1000,
            150,
            power=4,
        )
        finishing = sums * threads * (problem.operations + 8) / 128 / (0.5, 0.5, 0.8)[staging.helpers - 1]
        summing = slices * slice_cycles + sums * 4
        each = soft_maximum(summing, finishing) if staging.helpers > 1 else summing + finishing / 2
        moved = left.nbytes + right.nbytes + batch * m * n * problem.result_bytes
        cycles = rounds * each + arriving + min(summing, finishing) + 1000
        return machine.launch + soft_maximum(
            cycles / machine.clock, moved / machine.bandwidth / rates.bandwidth_share, power=5
        )
    # The blocks on a processor wait side by side, and take turns at working.
    whole, rest = divmod(rounds, room)
    cycles = sum(
        count * soft_maximum(together * busy, alone, power=rates.overlap)
        for count, together in ((whole, room), (bool(rest), rest))
    )
    cycles = max(cycles, rounds * slices * matrix_cycles)
    moved = left.nbytes + right.nbytes + batch * m * n * problem.result_bytes * problem.results
    return machine.launch + soft_maximum(cycles / machine.clock, moved / machine.bandwidth / rates.bandwidth_share)
