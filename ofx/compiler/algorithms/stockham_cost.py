"""Choosing the stages, lines and threads of a Fourier transform's block, by the estimated time of each choice."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ofx.compiler.algorithms.stockham import End, Problem, Schedule, Stage, butterflies, tile_shape
from ofx.compiler.cost import soft_maximum
from ofx.compiler.target import Machine
from ofx.kernel.sizes import ceil_div, prime_factors, round_up

# By the bytes of a real number: the largest radix, and the largest that is a prime and so cannot be avoided.
_LARGEST_RADIX, LARGEST_PRIME = {4: 32, 8: 16}, {4: 47, 8: 23}
# A processor's registers and threads, and the registers that a thread needs besides those for its elements.
_REGISTERS, _THREADS, _SPARE_REGISTERS = 2**16, 2048, 28
_MOST_HELD_BYTES = 384
_BLOCK_THREADS = (64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024)
# Padding may add this much to the shared memory.
PADDING = 1.13
_SECTOR_BYTES, _LANES = 32, 32


class Rates(NamedTuple):
    """The constants that are fitted to timings on an H200, in a processor's cycles."""

    # For an instruction of 32 lanes: with the processor full, and from one wavefront alone.
    issue: float = 0.29
    lone_issue: float = 2.2
    # For each sector that is read from the L2 cache, or from a block's own rows, which the L1 cache keeps.
    load: float = 3.4
    own_load: float = 2.15
    # For each that is written, and more for each that is written in part.
    store: float = 0.32
    partial_store: float = 1.6
    # The waits for memory, and for a stage.
    latency: float = 420.0
    stage: float = 140.0
    # The instructions in a thread that would double the time, since long code overflows its cache.
    long_code: float = 26_000.0


RATES = Rates()


def schedule(machine: Machine, problem: Problem) -> Schedule:
    chosen = best_schedule(machine, problem)
    assert chosen, problem
    return chosen


@lru_cache(maxsize=512)
def best_schedule(machine: Machine, problem: Problem) -> Schedule | None:
    """None if a line does not fit in a block."""
    return min(schedules(machine, problem), key=lambda each: each.seconds, default=None)


def schedules(machine: Machine, problem: Problem) -> Iterator[Schedule]:
    for stages in _stages(problem):
        factoring = Factoring(machine, problem, stages)
        for threads in (n for n in _BLOCK_THREADS if n % machine.wavefront == 0):
            for rows, width in factoring.tiles(threads):
                if residents := factoring.residents(rows * width, threads):
                    seconds = factoring.seconds(rows, width, threads, residents)
                    yield Schedule(stages, rows, width, threads, residents, seconds)


@lru_cache(maxsize=256)
def _radices(length: int, itemsize: int) -> list[tuple[int, ...]]:
    """The most even ways to factor `length` in the fewest stages, and in one more. The largest radix is first."""

    def ways(n: int, most: int) -> Iterator[tuple[int, ...]]:
        for radix in range(min(n, most), 1, -1):
            if n % radix == 0 and (radix <= _LARGEST_RADIX[itemsize] or prime_factors(radix) == [radix]):
                yield from [(radix,)] if n == radix else ((radix, *rest) for rest in ways(n // radix, radix))

    found = sorted(ways(length, LARGEST_PRIME[itemsize]), key=lambda radices: (len(radices), sum(radices)))
    groups = [list(group)[:2] for _, group in itertools.groupby(found, len)]
    return [radices for group in groups[:2] for radices in group] if length > 1 else [(1,)]


def _stages(problem: Problem) -> Iterator[tuple[Stage, ...]]:
    """The last axis goes first, since it may be the real one. A copy at an end is offered if its runs are short."""
    axes = range(len(problem.lengths))[::-1]
    choices = [_radices(problem.lengths[axis], problem.itemsize)[: 4 if len(axes) == 1 else 2] for axis in axes]
    for chosen in itertools.product(*choices):
        stages = tuple(
            Stage(axis, radix, math.prod(radices[:place]), problem.is_real and axis == axes[0])
            for axis, radices in zip(axes, chosen)
            for place, radix in enumerate(radices)
        )
        first, last = (run * problem.inner < _LANES for run in _runs(problem, stages))
        heads = [(), (stages[0]._replace(radix=1),)][: 1 + first]
        tails = [(), (stages[-1]._replace(radix=1, span=problem.lengths[0]),)][: 1 + (last and not problem.is_turned)]
        yield from (head + stages + tail for head in heads for tail in tails)


def _runs(problem: Problem, stages: tuple[Stage, ...]) -> list[int]:
    """How many neighbouring butterflies touch neighbouring elements, in the first stage and in the last."""
    ends = (stages[0], (), 1), (stages[-1], stages[:-1], 2)
    return [
        math.prod(butterflies(stage, tile_shape(problem, done))[2 * stage.axis + skip :]) if stage.radix > 1 else _LANES
        for stage, done, skip in ends
    ]


class Factoring:
    """What some `stages` cost, whatever the block."""

    def __init__(self, machine: Machine, problem: Problem, stages: tuple[Stage, ...]) -> None:
        self.machine, self.problem, self.stages = machine, problem, stages
        shapes = [tile_shape(problem, stages[:done]) for done in range(len(stages) + 1)]
        self.sizes = [math.prod(shape) for shape in shapes]
        self.counts = [size // stage.radix for size, stage in zip(self.sizes, stages)]
        self.element_bytes = [problem.itemsize * (1 if stage.has_real_samples else 2) for stage in stages]
        exchanged = [size * nbytes for size, nbytes in zip(self.sizes, self.element_bytes)][1:]
        self.line_bytes = math.ceil(max(exchanged, default=0) * PADDING)
        self.work = [self._instructions(place) for place in range(len(stages))]
        self.runs = _runs(problem, stages)

    def tiles(self, threads: int) -> list[tuple[int, int]]:
        """The rows and width of those that fill a few rounds. They are whole rows, or else a run of neighbours."""
        outer, inner = self.problem.outer, self.problem.inner
        widest = max([count for stage, count in zip(self.stages, self.counts) if stage.radix > 1] or self.counts)
        fitting = {max(rounds * threads // widest, 1) for rounds in (1, 2, 3)}
        whole = {(min(lines // inner, outer), inner) for lines in fitting if lines >= inner}
        runs = {(1, min(1 << lines.bit_length() - 1, outer * inner)) for lines in fitting if inner > 1}
        return sorted(whole | runs)

    def residents(self, lines: int, threads: int) -> int:
        """The blocks that a processor has room for. It is zero too if whole wavefronts would have no work."""
        problem, shared = self.problem, lines * self.line_bytes
        each = zip(self._rounds(lines, threads), self.stages, self.element_bytes)
        held = max(rounds * stage.radix * nbytes for rounds, stage, nbytes in each)
        if held > _MOST_HELD_BYTES or shared > self.machine.shared_bytes or threads - lines * max(self.counts) >= 64:
            return 0
        spare = _SPARE_REGISTERS + min(max(problem.samples.operations, problem.spectrum.operations) // 2, 24)
        temporary = max(stage.radix for stage in self.stages) * problem.itemsize // 6
        # Each quarter of a processor has its own registers.
        wavefronts = _REGISTERS // (4 * _LANES * round_up(held // 4 + temporary + spare, 8)) * 4
        return min(min(wavefronts * _LANES, _THREADS) // threads, self.machine.shared_bytes // (shared + 1024) or 1)

    def seconds(self, rows: int, width: int, threads: int, residents: int, rates: Rates = RATES) -> float:
        machine, problem, lines = self.machine, self.problem, rows * width
        issuing = rates.issue * sum(ceil_div(lines * n, _LANES) * each for n, each in zip(self.counts, self.work))
        code = sum(rounds * each for rounds, each in zip(self._rounds(lines, threads), self.work))
        alone = rates.lone_issue * code + rates.stage * len(self.stages) * problem.sweeps
        moving = caching = 0.0
        for end, place in ((problem.samples, 0), (problem.spectrum, -1)):
            is_own = width == problem.inner and not (place and problem.is_turned)
            run = self.runs[place] * width if is_own else lines
            caching += lines * self.sizes[place] * self._access_cycles(end, min(run, _LANES), is_own, place, rates)
            moving += lines * self.sizes[place] * end.nbytes * machine.processors * machine.clock / machine.bandwidth
        memory = soft_maximum(moving, caching, power=6)
        blocks = ceil_div(ceil_div(problem.outer * problem.inner, lines), machine.processors)
        in_turn = (rates.latency + memory + max(issuing, alone)) * ceil_div(blocks, residents)
        cycles = soft_maximum(in_turn, blocks * soft_maximum(memory, issuing, power=4))
        return machine.launch + cycles * (1 + code / rates.long_code) / machine.clock

    def _rounds(self, lines: int, threads: int) -> list[int]:
        return [ceil_div(lines * count, threads) for count in self.counts]

    def _access_cycles(self, end: End, run: int, is_own: bool, place: int, rates: Rates) -> float:
        """For each element. A run starts and ends inside sectors, unless it and the lines are whole sectors."""
        pitch = self.sizes[place] * self.problem.inner if is_own else self.problem.inner
        grain = math.gcd(run * end.unit, pitch * end.unit, _SECTOR_BYTES) / _SECTOR_BYTES
        sectors = run * end.unit / _SECTOR_BYTES + 1 - grain
        partial = min(2 * (1 - grain), sectors)
        loading = sectors * (rates.own_load if is_own else rates.load)
        return (end.loads * loading + end.stores * (sectors * rates.store + partial * rates.partial_store)) / run

    def _instructions(self, place: int) -> float:
        """For one butterfly: its sums, its twiddle factors, its exchanges, and any work at an end."""
        problem, stage, last = self.problem, self.stages[place], len(self.stages) - 1
        each = sum(2.4 if prime == 2 else prime + 1 for prime in prime_factors(stage.radix))
        each += 6 * (stage.span > 1 and stage.radix > 1) + 1.25 * ((place > 0) + (place < last))
        each *= problem.sweeps * self.element_bytes[place] / 8
        for end, is_there in ((problem.samples, place == 0), (problem.spectrum, place == last)):
            each += is_there * (end.operations + 1.5 * (end.loads + end.stores))
        return stage.radix * each + (20 if stage.radix > 1 else 6) * problem.sweeps
