"""The cost model of a staged product, whose wavefronts share their operands in shared memory."""

import math
import operator
from collections.abc import Iterable, Iterator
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
_MOST_REGISTERS = 232


class Rates(NamedTuple):
    """The constants that are fitted to timings. Unless they say otherwise, they count a processor's cycles."""

    # To start a block, for each slice's barrier, and more where factors pass through registers.
    block: float = 93.0
    slice: float = 320.0
    preparing: float = 200.0
    # Waits: for a slice and for each of its bytes, for loads into registers, and for each load of an epilogue.
    latency: float = 400.0
    lone_fetch: float = 0.014
    loading: float = 780.0
    epilogue_latency: float = 150.0
    # For a byte that comes from the shared cache, and for one that passes through shared memory.
    fetch: float = 0.0077
    shared: float = 0.004
    # The bytes that each run of neighbours costs beyond its own, and more if it straddles lines.
    run: float = 55.0
    straddling: float = 220.0
    # For an instruction: with the processor full, and from one wavefront alone.
    issue: float = 0.19
    lone_issue: float = 0.67
    # In instructions: for a slice, a vector that is copied, a narrower load, a factor that is read into a register, one
    # that is transposed, and a result.
    loop: float = 89.0
    vector: float = 42.0
    narrow: float = 64.0
    reading: float = 9.1
    transposing: float = 14.0
    result: float = 20.0
    # The share of the multiplying that shows among the other work, and that of the bandwidth which is reached.
    matrix_weight: float = 0.8
    bandwidth_share: float = 1.11
    # How well resources overlap, with each other and with memory: 1 is not at all.
    overlap: float = 2.6
    memory_overlap: float = 1.7
    # The instructions for each operation of an epilogue.
    operation: float = 1.22
    # With helpers: the cycles to hand over a sum, and how much longer one team takes over an epilogue, or consumers do.
    gathering: float = 0.022
    lone_ending: float = 1.19
    direct_ending: float = 0.919
    # The same where lines of the tile do not divide among the threads.
    uneven: float = 1.4


RATES = Rates()
SPECIALIZED_RATES = Rates(
    block=190,
    slice=370,
    preparing=180,
    latency=910,
    lone_fetch=0.015,
    loading=1500,
    epilogue_latency=360,
    fetch=0.0041,
    shared=0.0066,
    run=71,
    straddling=200,
    issue=1.3,
    lone_issue=2.4,
    vector=13,
    narrow=49,
    reading=1.5,
    transposing=10,
    result=10,
    matrix_weight=0.91,
    bandwidth_share=1.1,
    overlap=2.2,
    memory_overlap=1.9,
    operation=0.79,
)


def holds_left(machine: Machine, problem: Problem) -> bool:
    """Whether teams need the left operand in registers."""
    (left,), is_wide = problem.lefts, machine.is_asynchronous and problem.dtype.itemsize == 4
    return is_wide and (transposes_right(machine, problem) or not (left.is_strided and left.runs_along_depth))


def shared_bytes(machine: Machine, problem: Problem, staging: Staging) -> int:
    """The shared memory of a block."""
    (height, width), halo = staging.shape, LONGEST_REACH * (problem.taps > 1)
    left = (height + halo) * staging.depth if problem.results == 1 else height * (staging.depth + halo)
    itemsize = problem.dtype.itemsize
    left, right = round_up(left * itemsize, 1024), round_up(width * staging.depth * itemsize, 1024)
    if staging.helpers:
        sums = round_up(height * width * (problem.kept_bytes or itemsize), 1024) * (staging.helpers > 1)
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
    if left < 0 or max(counts) > _MOST_REGISTERS:
        return None
    # What is left goes round, and registers are dealt eight at a time.
    for role in (2, 1, 0) * 12:
        if left >= 8 * sizes[role] and counts[role] < min(wishes[role], _MOST_REGISTERS):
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


class _Work(NamedTuple):
    """What a tile takes: from `copying` to `passing`, for each slice. Instructions are those of all threads."""

    # The tiles that a processor gets, and the slices of each.
    rounds: int
    slices: int
    copying: float
    fetched: float
    # Whether an operand passes through registers, and so waits for its loads.
    waits: bool
    reading: float
    transposing: float
    matrix_cycles: float
    passing: float
    ending: float
    result_bytes: float


def _work(machine: Machine, problem: Problem, staging: Staging, rates: Rates) -> _Work:
    (height, width), (left,), (right,), depth = staging.shape, problem.lefts, problem.rights, staging.depth
    itemsize, taps, in_teams = problem.dtype.itemsize, problem.taps, machine.is_asynchronous
    copying, fetched, waits, transposes = 0.0, 0.0, False, transposes_right(machine, problem)
    for operand, lines, count in (
        (left, min(height, problem.m), 1),
        (right, min(width, problem.n), problem.summed_taps),
    ):
        for load in operand.loads[: 1 if operand.pieces else None]:
            is_contiguous = load.runs_along_lines if operand.runs_along_lines else load.runs_along_depth
            runs, pitch = (depth, load.depth_step) if load.runs_along_lines else (lines, load.line_step)
            fetched += count * fetched_bytes(load._replace(others=()), lines, depth)
            fetched += count * runs * (rates.run + rates.straddling * bool(pitch % (2 * SECTOR_BYTES)))
            if not (in_teams and operand.is_strided):
                vector = load.alignment if is_contiguous and load.element_bytes == load.itemsize else load.itemsize
                each = rates.vector if vector >= VECTOR_BYTES else rates.narrow * (1 if is_contiguous else _SCATTERED)
                each *= max(load.pieces, 1)
                copying += count * lines * depth * (load.operations + each * load.itemsize / vector)
                waits |= not operand.pieces or vector < VECTOR_BYTES
    # Without teams, each wavefront reads and rounds its own factors.
    held = height * holds_left(machine, problem) if in_teams else (height + 4 * width) * (itemsize == 4)
    passing = (height + width * problem.summed_taps + 2 * width * transposes) * depth * itemsize
    # On AMD's cards each of the four wavefronts reads the right operand once, for all its rows.
    passing += (height + width * (height // TEAM_ROWS if machine.copies_ahead else 4)) * taps * depth * itemsize
    matrix_cycles = height * width * depth * taps / dict(machine.staged_rates)[problem.dtype]
    each_result = (
        problem.operations * rates.operation + rates.result + rates.narrow * bool(problem.n * itemsize % VECTOR_BYTES)
    )
    tiles = problem.batch * staging.tiles(problem.m, problem.n, is_triangular=problem.is_triangular)
    return _Work(
        ceil_div(tiles, machine.processors),
        ceil_div(problem.k, depth),
        copying,
        fetched,
        waits,
        held * taps * depth * rates.reading,
        width * transposes * depth * rates.transposing,
        matrix_cycles,
        passing,
        height * width * problem.results * each_result,
        min(height, problem.m) * min(width, problem.n) * problem.result_bytes * problem.results,
    )


def seconds(machine: Machine, problem: Problem, stagings: Iterable[Staging]) -> Iterator[float]:
    """The estimate of each. Those with tiles of one size share most of it."""
    (batch, m, n), works = problem[:3], dict[object, _Work]()
    moved = (
        sum(x.nbytes for x in (*problem.lefts, *problem.rights))
        + batch * m * n * problem.result_bytes * problem.results
    )
    for staging in stagings:
        rates, in_cycles = (SPECIALIZED_RATES, _in_roles) if staging.helpers else (RATES, _in_turns)
        if (tile := (staging.shape, staging.depth, in_cycles)) not in works:
            works[tile] = _work(machine, problem, staging, rates)
        work = works[tile]
        cycles = max(in_cycles(machine, problem, staging, rates, work), work.rounds * work.slices * work.matrix_cycles)
        moving = moved / machine.bandwidth / rates.bandwidth_share
        yield machine.launch + soft_maximum(cycles / machine.clock, moving, power=rates.memory_overlap)


def _in_turns(machine: Machine, problem: Problem, staging: Staging, rates: Rates, work: _Work) -> float:
    """The blocks on a processor wait side by side, and take turns at working."""
    threads, rounds, slices = staging.teams * 4 * machine.wavefront, work.rounds, work.slices
    copying, preparing, ending = (
        work.copying / threads,
        (work.reading + work.transposing) / threads,
        work.ending / threads + 50,
    )
    multiplying = soft_maximum(work.matrix_cycles * rates.matrix_weight, work.passing * rates.shared, power=6)
    issuing = (slices * (copying + preparing + rates.loop) + ending) * threads / 32 * rates.issue
    busy = soft_maximum(
        slices * multiplying, issuing, (slices * work.fetched + work.result_bytes) * rates.fetch, power=2
    )

    # Teams multiply while threads copy, but not while those prepare the factors.
    working = soft_maximum(multiplying, rates.slice + copying * rates.lone_issue)
    working += preparing * rates.lone_issue + rates.preparing * bool(work.reading)
    arriving = rates.latency + work.fetched * rates.lone_fetch
    each_slice = rates.loading + working if work.waits else soft_maximum(working, arriving / (staging.stages - 1))
    alone = rates.block + arriving + slices * each_slice + ending * rates.lone_issue
    loaded = math.prod(staging.shape) * problem.results * max(problem.result_bytes - problem.dtype.itemsize, 0)
    alone += loaded / threads / VECTOR_BYTES * rates.epilogue_latency
    whole, rest = divmod(rounds, room := residents(machine, problem, staging))
    return sum(
        count * soft_maximum(together * busy, alone, power=rates.overlap)
        for count, together in ((whole, room), (bool(rest), rest))
    )


def _in_roles(machine: Machine, problem: Problem, staging: Staging, rates: Rates, work: _Work) -> float:
    """The slowest role sets the pace, except for the first slice and the last epilogue."""
    team, sums, rounds, slices = 4 * machine.wavefront, math.prod(staging.shape), work.rounds, work.slices
    multiplying = soft_maximum(work.matrix_cycles * rates.matrix_weight, work.passing * rates.shared, power=6)
    # While one team prepares its factors, the other can multiply.
    preparing = (
        work.reading / team * rates.lone_issue / staging.teams + rates.preparing * bool(work.reading)
    ) / staging.teams
    producing = rates.slice + (work.copying + work.transposing) / team * rates.lone_issue
    arriving = rates.latency + work.fetched * rates.lone_fetch
    each_slice = soft_maximum(multiplying + preparing, producing, arriving / (staging.stages - 1), power=4)
    summing = slices * each_slice + sums * rates.gathering
    ending = work.ending / team * rates.issue * (1 if staging.helpers == 3 else rates.lone_ending)
    ending = ending * (1 if staging.columns.bit_count() == 1 else rates.uneven) + rates.block * (1 + problem.has_totals)
    fetching = (slices * work.fetched + work.result_bytes) * rates.fetch
    if staging.helpers == 1:
        loaded = max(problem.result_bytes - problem.dtype.itemsize, 0) * rates.epilogue_latency
        ending = ending * rates.direct_ending + sums * loaded / team / VECTOR_BYTES
        return arriving + rounds * soft_maximum(summing + ending, fetching, power=rates.overlap)
    return arriving + rounds * soft_maximum(summing, ending, fetching, power=rates.overlap) + min(summing, ending) / 2
