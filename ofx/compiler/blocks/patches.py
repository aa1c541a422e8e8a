"""Choosing the patch of a stencil's grid that a block takes, and how many steps it takes it through."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ofx.compiler import cost
from ofx.compiler.blocks.stages import Stages
from ofx.compiler.blocks.stencils import Neighbour
from ofx.compiler.target import Machine, Target
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import InRange, Load
from ofx.core.ir.types import Shape
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import BLOCK_THREADS, VECTOR_BYTES

_STEPS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 25, 32)
_HEIGHTS = (1, 2, 4, 8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 192)
_WIDTHS = (32, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192)
# Planes start at multiples of this many elements. A thread takes this many points of a line at once.
_PLANE_ALIGNMENT, VECTOR = 16, 4
# The most nodes for which a thread takes several lines at once, and so loads their common neighbours once.
_NODES_IN_A_STRIP, _TALLEST_STRIP = 200, 4
# The vectors that a thread of a card asks memory for before it waits.
_LOADS_IN_FLIGHT = 12
# A second kernel, for the steps that are left over, is only worth compiling for this gain.
_GAIN_OF_A_REMAINDER = 1.05

# The shared memory that a block needs besides its tiles, and the most blocks that a processor gains by holding.
_RESERVED_BYTES, _MOST_RESIDENTS = 1024, 4
# On a CPU, in additions: for a byte from memory, and from the shared cache if the fields are no larger than this.
_MEMORY_BYTE, _CACHE_BYTE, _CACHED_BYTES = 6.0, 2.5, 10 * 2**20
# A line of a patch is as slow to start as so many bytes are to stream.
_MISSED_BYTES = 800
# For a load or a store, to start a line, and to move an element of a field whose components are interleaved.
_ACCESS, _LINE, _INTERLEAVED = 2.0, 300, 100


class _Rates(NamedTuple):
    """Constants that are fitted to timings on a card. Unless they are shares, they count a processor's cycles."""

    # For each point: an addition, a byte of a tile, and moving an element whose components are interleaved.
    addition: float = 0.0066
    tile_byte: float = 0.004
    interleaved: float = 0.07
    # The waits of a stage and of a block, and the share by which one block alone is slower. Others fill these.
    stage: float = 230.0
    block: float = 500.0
    alone: float = 1.1
    # The share of a copy's bandwidth, and how far each further block overlaps moving with computing.
    memory_share: float = 0.74
    overlap: float = 0.25


_RATES = _Rates()


class Patch(NamedTuple):
    """A tile of `extents`, in which `steps` leave a `core` right that starts `before` points in.

    A thread takes `strip` lines at once. Planes lie `gap` elements apart, which the shifts at their ends fall into.
    """

    steps: int
    extents: Shape
    before: Shape
    core: Shape
    counts: Shape
    strip: int
    gap: int
    loads_in_flight: int

    @property
    def points(self) -> int:
        return math.prod(self.extents)

    @property
    def blocks(self) -> int:
        return math.prod(self.counts)


class _Work(NamedTuple):
    """For each point of a stage: additions, and the loads and stores of tiles with their bytes."""

    arithmetic: float
    accesses: float
    nbytes: float


def choose_patch(stages: Stages, count: int, target: Target) -> tuple[Patch, float] | None:
    """The best patch for a loop of `count` steps, and the loop's time: in seconds, or on a CPU in additions."""
    return min(candidates(stages, count, target), key=lambda each: each[1] * _penalty(each[0], count), default=None)


def _penalty(patch: Patch, count: int) -> float:
    return _GAIN_OF_A_REMAINDER if count % patch.steps else 1


def candidates(stages: Stages, count: int, target: Target) -> Iterator[tuple[Patch, float]]:
    machine, stencil = target.machine, stages.stencil
    levels = [level for level in stages.levels if stencil.fields[level[0]].dims]
    largest = max(len(in_order(stages.values(level))) for level in levels)
    shares_lines = machine and len(stencil.grid) > 1 and any(stages.reach[-2])
    strip = max([size for size in (2, _TALLEST_STRIP) if shares_lines and size * largest <= _NODES_IN_A_STRIP] or [1])
    work = [_work(stages, level, strip) for level in levels]
    room = machine.shared_bytes - _RESERVED_BYTES if machine else target.tile_bytes
    point_bytes = sum(home.planes * home.dtype.itemsize for home in stages.homes if home.is_on_grid)
    shifts = {read.shift for reads in stages.reads.values() for read in reads if read.shift}
    for extents in _extents(stencil.grid, room // point_bytes, strip):
        strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
        farthest = max(abs(sum(map(math.prod, zip(shift, strides)))) for shift in shifts)
        gap = round_up(farthest, _PLANE_ALIGNMENT)
        if (nbytes := tile_bytes(stages, math.prod(extents), gap)) > room:
            continue
        for steps in (steps for steps in _STEPS if steps <= count):
            if not (cut := _cut(stages, extents, steps)):
                break
            patch = Patch(steps, extents, *cut, strip, gap, _LOADS_IN_FLIGHT if machine else 1)
            launches = ceil_div(count, steps)
            if machine:
                yield patch, launches * _on_a_card(machine, stages, work, patch, count / launches, nbytes)
            else:
                yield patch, launches * _on_a_cpu(target, stages, work, patch, count / launches)


def plane_size(is_on_grid: bool, points: int, gap: int) -> int:
    return points + gap if is_on_grid else 1


def tile_bytes(stages: Stages, points: int, gap: int) -> int:
    sizes = [(gap + x.planes * plane_size(x.is_on_grid, points, gap)) * x.dtype.itemsize for x in stages.homes]
    return sum(round_up(size, 4 * VECTOR_BYTES) for size in sizes)


def _extents(grid: Shape, most_points: int, strip: int) -> Iterator[Shape]:
    def sizes(axis: int) -> list[int]:
        multiple, ladder = (_WIDTHS[0], _WIDTHS) if axis == len(grid) - 1 else (1, _HEIGHTS)
        multiple = strip if axis == len(grid) - 2 else multiple
        whole = round_up(grid[axis], multiple)
        return sorted({whole, *(size for size in ladder if size % multiple == 0 and size < 2 * whole)})

    for extents in itertools.product(*map(sizes, range(len(grid)))):
        if math.prod(extents) <= most_points and (len(grid) < 3 or 8 * math.prod(extents) > most_points):
            yield extents


def _cut(stages: Stages, extents: Shape, steps: int) -> tuple[Shape, Shape, Shape] | None:
    """Where the core starts, its extents, and how many cover the grid. Lines are cut between vectors."""
    stencil, parts = stages.stencil, []
    for axis, (extent, size, (low, high)) in enumerate(zip(extents, stencil.grid, stages.reach)):
        multiple = VECTOR if axis == len(extents) - 1 else 1
        before = round_up(steps * low, multiple)
        core = (extent - before - steps * high) // multiple * multiple
        if 2 * core < extent:
            return None
        count = ceil_div(size, core)
        parts.append((before, round_up(ceil_div(size, count), multiple), count))
    starts, cores, counts = zip(*parts)
    return starts, cores, counts


def _work(stages: Stages, level: list[int], strip: int) -> _Work:
    values = stages.values(level)
    nodes = in_order(values, stages.constants.__contains__)
    loads = {
        (read.field, read.component, read.shift[:-2], sum(read.shift[-2:-1]) + line, read.shift[-1]): read.dtype
        for read in nodes
        if isinstance(read, Neighbour) and read.shift
        for line in range(strip)
    }
    others = [*values, *(node for node in nodes if isinstance(node, Load) and (node.axes or node.offset.terms))]
    nbytes = sum(dtype.itemsize for dtype in loads.values()) / strip + sum(node.dtype.itemsize for node in others)
    arithmetic = cost.arithmetic(nodes) + sum(isinstance(node, InRange) for node in nodes)
    return _Work(arithmetic, len(loads) / strip + len(others), nbytes)


def _moved(stages: Stages, patch: Patch) -> tuple[float, float]:
    """The bytes that a block moves to and from memory, and how many of those elements are interleaved."""
    fields = [field for field in stages.stencil.fields[: stages.stencil.carries] if field.dims]
    points = patch.points + math.prod(patch.core)
    nbytes = points * sum(field.components * field.type.dtype.itemsize for field in fields)
    nbytes += patch.points * (sum(load.dtype.itemsize for load in stages.constants) + patch.steps * stages.step_bytes)
    return nbytes, points * sum(x.components for x in fields if math.prod(x.type.shape[x.dims[-1] + 1 :]) > 1)


def _on_a_card(machine: Machine, stages: Stages, work: list[_Work], patch: Patch, steps: float, nbytes: int) -> float:
    rates, rounds = _RATES, ceil_div(patch.blocks, machine.processors)
    residents = min(machine.shared_bytes // (nbytes + _RESERVED_BYTES), rounds, _MOST_RESIDENTS)
    points = round_up(patch.points, BLOCK_THREADS * VECTOR * patch.strip)
    each = sum(cost.soft_maximum(x.arithmetic * rates.addition, x.nbytes * rates.tile_byte) for x in work)
    cycles = steps * (points * each * (1 + rates.alone / residents) + len(stages.levels) * rates.stage / residents)
    moved, interleaved = _moved(stages, patch)
    computing = rounds * (cycles + interleaved * rates.interleaved + rates.block / residents) / machine.clock
    moving = patch.blocks * moved / (rates.memory_share * machine.bandwidth)
    return machine.launch + cost.soft_maximum(computing, moving, power=1 + rates.overlap * (residents - 1))


def _on_a_cpu(target: Target, stages: Stages, work: list[_Work], patch: Patch, steps: float) -> float:
    lines = patch.points // patch.extents[-1]
    each = sum(patch.points * additions(stages, x.arithmetic, x.accesses, 0) + lines * _LINE for x in work)
    moved, interleaved = _moved(stages, patch)
    moving = additions(stages, interleaved * _INTERLEAVED, 0, moved + lines * _MISSED_BYTES)
    return round_up(patch.blocks, target.threads) * (steps * each + moving)


def additions(stages: Stages, arithmetic: float, accesses: float, nbytes: float) -> float:
    """A CPU's time for some work on the fields of a stencil, in additions."""
    is_cached = sum(field.type.nbytes for field in stages.stencil.fields[: stages.stencil.carries]) <= _CACHED_BYTES
    return arithmetic + accesses * _ACCESS + nbytes * (_CACHE_BYTE if is_cached else _MEMORY_BYTE)
