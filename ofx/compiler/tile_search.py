"""Choosing a product's tiling: describing it to the cost model, and trying the tilings that it could have."""

import itertools
import math
from collections.abc import Container, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from ofx.compiler import cost, staged_cost
from ofx.compiler.cost import Operand, Problem
from ofx.compiler.target import Machine
from ofx.core.ir.index import ZERO, Axis, Dynamic, Index
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import Apply, InRange, Load, Scalar
from ofx.kernel.loop_ir import Store
from ofx.kernel.rewriting import Rewriter, as_chosen_loads
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.strided import as_strided
from ofx.kernel.tile_ir import BLOCK_THREADS, VECTOR_BYTES, Contraction
from ofx.kernel.tiling import Staging, Tiling

# The second finds how often the scale of a group of weights changes.
_PROBES, _GROUPED_STEP = (4, 512), 1 / 32
_WIDTHS = (32, 64, 128, 192, 256)
_COUNTS = (1, 2, 3, 4, 6, 8, 16)
# More than this in one step, or in the sums, makes long code for no gain.
_MOST_ELEMENTS, _MOST_SUMS = 192, 128
# The shared memory in which wavefronts may add up parts of the depth: in a kernel, and beside a block's tiles.
_SPARE_BYTES, SPARE_TILE_BYTES = 2**15, 2**13
# The same for barriers with the gap that aligns the tiles after them, and for the column sums of one team.
_BARRIER_BYTES, _TOTALS_BYTES, _MOST_STAGES = 2**10, 2**13, 8


class _Choice(NamedTuple):
    """What a `Tiling` follows from. A `depth_run` of zero is one vector."""

    transposed: bool
    left_count: int
    right_count: int
    depth_count: int
    depth_parts: int
    prefetches: bool
    depth_run: int


# The fields after the first that are best changed together.
_COUPLED = ((2, 3, 4), (2, 5), (0, 3), (1, 3, 4), (0, 2), (0, 1))


def tiled(
    nest: Contraction,
    machine: Machine,
    tiles: Container[int] | None = None,
    *,
    staged: bool = False,
    may_specialize: bool = True,
    peers: int = 1,
) -> Contraction:
    """`nest` with its best tiling. As a stage of a block program, it is given the slots that are `tiles`."""
    problem = describe(nest, tiles or ())._replace(peers=peers)
    tiling = (staged and best_staging(machine, problem, may_specialize)[1]) or best_tiling(
        machine, problem, tiles is not None
    )[1]
    return nest.replace(tiling=tiling)


def best_few(nest: Contraction, machine: Machine, count: int) -> list[Contraction]:
    """`nest`, and then itself with the other tilings of its kind that have the least estimates."""
    problem, ranked = describe(nest), list[Staging | Tiling]()
    if isinstance(nest.tiling, Staging):
        ranked += [staging for _, staging in _ranked_stagings(machine, problem, True)]
    elif nest.tiling:
        every = itertools.product([nest.tiling.transposed], *choices(machine, problem, nest.tiling.transposed, False))
        fitting = filter(None, (direct_tiling(machine, problem, _Choice(*each), False) for each in every))
        ranked += sorted(fitting, key=partial(cost.contraction, machine, problem))
    return [nest.replace(tiling=tiling) for tiling in dict.fromkeys([nest.tiling, *ranked[:count]])][:count]


def describe(nest: Contraction, tiles: Container[int] = ()) -> Problem:
    dots, depth = nest.dots, nest.dots[0].depth
    lefts, rights = (
        tuple(describe_operand(x, nest.batch, line, depth, tiles) for x in dict.fromkeys(values))
        for line, values in ((nest.row, [dot.left for dot in dots]), (nest.column, [dot.right for dot in dots]))
    )
    accesses = [node for node in nest.epilogue if isinstance(node, Load | Store)]
    large = [x for x in accesses if x.offset.axes >= {axis for axis in (nest.row, nest.column) if axis.extent > 1}]
    nbytes = sum((x.value if isinstance(x, Store) else x).dtype.itemsize for x in large)
    splits = nest.split.extent
    sizes = splits * nest.batch.extent, nest.row.extent, nest.column.extent, ceil_div(depth.extent, splits)
    taps = (1, nest.tap.extent) if nest.has_result_for_each_tap else (nest.tap.extent, 1)
    details = len(dots), nbytes, cost.arithmetic(nest.epilogue), *taps
    problem = Problem(*sizes, dots[0].factor_dtypes[1], nest.exact, lefts, rights, *details)
    return problem._replace(
        kept_bytes=nest.kept.dtype.itemsize, has_totals=bool(nest.totals), is_triangular=nest.is_triangular
    )


def describe_operand(value: Scalar, batch: Axis, line: Axis, depth: Axis, tiles: Container[int] = ()) -> Operand:
    """An operand as its largest load lays it out. Its bytes include those of the others."""
    nodes = in_order([value])

    def elements(load: Load) -> int:
        points = math.prod(axis.extent for axis in (batch, line, depth) if axis in load.offset.axes)
        return min(points, load.offset.high - load.offset.low + 1)

    loads = sorted((node for node in nodes if isinstance(node, Load)), key=lambda x: -elements(x) * x.dtype.itemsize)
    operations = cost.arithmetic(
        node for node in nodes if depth in node.axes and (line in node.axes or line.extent < 2)
    )
    if not loads:
        return Operand(0, 0, value.dtype.itemsize, VECTOR_BYTES, 0, operations, True)

    def laid_out(load: Load) -> Operand:
        itemsize = load.dtype.itemsize
        line_step, depth_step = (_step(load.offset, axis) * itemsize for axis in (line, depth))
        alignment = math.gcd(_alignment(load, depth if 0 < depth_step <= itemsize else line) * itemsize, VECTOR_BYTES)
        return Operand(line_step, depth_step, itemsize, alignment, elements(load) * itemsize, 0, load.slot in tiles)

    is_large = [4 * elements(load) >= elements(loads[0]) or load.axes >= {line, depth} for load in loads]
    peers = {load.slot: load for load in reversed(list(itertools.compress(loads, is_large)))}
    main, others = laid_out(peers.pop(loads[0].slot)), tuple(map(laid_out, peers.values()))
    if main.element_bytes < 1:  # Fields of a byte are widened and scaled in pairs.
        operations //= 2
    along = line if main.runs_along_lines else depth
    if (pieces := as_chosen_loads(value)) and all(_is_whole_vectors(*piece, along) for piece in pieces):
        main, operations = main._replace(pieces=len(pieces)), 0
    elif len(pieces) > 1:
        others = tuple(laid_out(load) for load, _ in pieces if load is not loads[0])
    nbytes, is_strided = (
        sum(x.nbytes for x in (main, *others)),
        as_strided(value, line, depth) or as_strided(value, depth, line),
    )
    main = main._replace(is_gathered=any(isinstance(node, Dynamic) and depth in node.axes for node in nodes))
    return main._replace(nbytes=nbytes, operations=operations, others=others, is_strided=bool(is_strided))


def _is_whole_vectors(load: Load, wanted: Scalar, axis: Axis) -> bool:
    """Whether each vector along `axis` is aligned, and is either wanted or not."""
    width = VECTOR_BYTES // load.dtype.itemsize
    lane, vector = Axis("lane", width), Axis("vector", ceil_div(axis.extent, width))
    in_vectors = Rewriter({axis: vector.as_index() * width + lane.as_index()})
    for node in in_order([wanted], lambda node: axis not in node.axes or isinstance(node, InRange)):
        if isinstance(node, InRange) and axis in node.axes:
            index = in_vectors(node.index)
            if lane in (index // math.gcd(node.size, width)).axes:
                return False
        elif axis in node.axes and not (isinstance(node, Apply) and node.operation in ("and", "or", "not")):
            return False
    start = in_vectors(load.offset) - lane.as_index()
    return axis.extent % width == 0 and start % width is ZERO


def _step(offset: Index, axis: Axis) -> float:
    """How far `offset` moves with each of the first few steps along `axis`, on average."""
    if (exact := offset.stride(axis)) is not None:
        return abs(exact)
    for steps in (min(axis.extent - 1, probe) for probe in _PROBES):
        moved = Rewriter({axis: ZERO + steps})(offset) - Rewriter({axis: ZERO})(offset)
        if moved is not ZERO:
            step = cost.SECTOR_BYTES if moved.terms else abs(moved.offset) / steps
            # However far it then jumps, an element that serves a group of steps is loaded seldom.
            return step if steps <= _PROBES[0] else min(step, _GROUPED_STEP)
    return 0


def _alignment(load: Load, axis: Axis) -> int:
    """What the start of each long run of neighbours along `axis` is a multiple of."""
    run = math.gcd(axis.extent, 2 * VECTOR_BYTES)
    start = Rewriter({axis: Axis("run", axis.extent // run).as_index() * run})(load.offset)
    return math.gcd(0 if load.guard else start.offset, *[weight for _, weight in start.terms], VECTOR_BYTES)


@lru_cache(maxsize=1024)
def best_tiling(machine: Machine, problem: Problem, in_block: bool = False) -> tuple[float, Tiling]:
    """The least estimate that a descent finds, two choices at a time, and the tiling that has it."""

    @cache
    def estimate(choice: _Choice) -> float:
        tiling = direct_tiling(machine, problem, choice, in_block)
        return cost.contraction(machine, problem, tiling, in_block=in_block) if tiling else math.inf

    found = []
    for transposed in (False, True):
        options = choices(machine, problem, transposed, in_block)
        best, last = _Choice(transposed, 1, 1, 1, 1, False, 0), None
        while best != last:
            last = best
            for pair in _COUPLED:
                names = [_Choice._fields[1 + at] for at in pair]
                moves = itertools.product(*[options[at] for at in pair])
                best = min((best._replace(**dict(zip(names, values))) for values in moves), key=estimate)
        found.append(best)
    tiling = direct_tiling(machine, problem, best := min(found, key=estimate), in_block)
    assert tiling
    return estimate(best), tiling


def choices(machine: Machine, problem: Problem, transposed: bool, in_block: bool) -> list[Sequence[Any]]:
    """The values that each field of a `_Choice` after the first may take."""
    unit = Tiling(machine.instruction(problem.dtype, problem.exact), False, 1, 1, 1, 1, 1, 1)
    extents = (problem.n, problem.m) if transposed else (problem.m, problem.n)
    depths = [count for count in (1, 2, 4, 8, 16) if count == 1 or count * unit.step < 2 * problem.k]
    parts = [count for count in (1, 2, 4, 8) if count <= BLOCK_THREADS // machine.wavefront]
    # Tiles have banks to keep apart, so there every length of run is worth trying.
    # A whole vector of packed terms would stride through the other operand.
    is_packed = any(x.runs_along_depth and x.depth_step < 1 for x in (*problem.lefts, *problem.rights))
    rest = ([False], (1, 2, 4, 8, 16)) if in_block else ((False, True), [0, *[16] * is_packed])
    return [*map(_counts, extents, unit.shape), depths, parts, *rest]


def direct_tiling(machine: Machine, problem: Problem, choice: _Choice, in_block: bool) -> Tiling | None:
    """None if it does not fit. The smallest always does."""
    transposed, left, right, depth, parts, prefetches, depth_run = choice
    instruction, waves = machine.instruction(problem.dtype, problem.exact), BLOCK_THREADS // machine.wavefront
    sides = (problem.rights, problem.lefts) if transposed else (problem.lefts, problem.rights)
    slots, depths = left * instruction.left_slots, depth * instruction.depths
    sums, step = problem.dots * slots * right * instruction.right_slots, depths * instruction.depth_groups
    loads = [(lines, load) for lines, side in zip((slots, right), sides) for x in side for load in x.loads]
    elements = depths * sum(lines for lines, load in loads if not load.is_shared)
    # Without matrix cores a compiler keeps more in registers than it loads.
    elements *= 3 if instruction.family == "scalar" else 1
    is_smallest = left * right * depth * parts == 1 and not prefetches
    if not is_smallest and (sums > _MOST_SUMS or elements > _MOST_ELEMENTS):
        return None
    spare = sums * instruction.sum_dtype.itemsize * BLOCK_THREADS
    if parts > 1 and (parts * step > problem.k or spare > (SPARE_TILE_BYTES if in_block else _SPARE_BYTES)):
        return None
    if prefetches and problem.k < 2 * parts * step:
        return None
    steps = [x.depth_step for side in sides for x in side if x.runs_along_depth]
    depth_run = depth_run or (int(VECTOR_BYTES / min(steps)) if steps else instruction.depths)
    runs = _line_run(sides[0], slots, transposed), _line_run(sides[1], right, not transposed)
    shape = instruction, transposed, left, right, depth, *runs, math.gcd(depths, 1 << depth_run.bit_length() - 1)
    tiling = Tiling(*shape, parts, 1, prefetches)
    residents = cost.resident_blocks(problem, tiling) or int(is_smallest)
    band = 1 if in_block else _band(problem, tiling, waves // parts)
    return Tiling(*shape, parts, band, prefetches, residents) if residents else None


@lru_cache(maxsize=1024)
def best_staging(machine: Machine, problem: Problem, may_specialize: bool = True) -> tuple[float, Staging | None]:
    return next(iter(_ranked_stagings(machine, problem, may_specialize)), (math.inf, None))


def _ranked_stagings(machine: Machine, problem: Problem, may_specialize: bool) -> list[tuple[float, Staging]]:
    found = stagings(machine, problem)
    found += specialized_stagings(machine, problem, found) if may_specialize else []
    return sorted(zip(staged_cost.seconds(machine, problem, found), found), key=lambda option: option[0])


def stagings(machine: Machine, problem: Problem) -> list[Staging]:
    rounds = machine.instruction(problem.dtype, False).rounds
    if problem.dots > 1 or problem.dtype not in dict(machine.staged_rates) or (problem.exact and rounds):
        return []
    in_teams, itemsize = machine.is_asynchronous, problem.dtype.itemsize
    # A tile's lines have whole squares and 32 bytes or more. The copy engine is slow on narrow panels.
    least = max(16, 32 // itemsize)
    unit = (64 // itemsize if in_teams else least) if problem.rights[0].runs_along_lines else 16
    widths = {round_up(ceil_div(problem.n, ceil_div(problem.n, widest)), unit) for widest in _WIDTHS}
    depths = {min(round_up(problem.k, least), nbytes // itemsize) for nbytes in (64, 128)}
    stages, teams = (2, 3, 4, 6)[: 1 + 2 * machine.copies_ahead + in_teams], (1, 2)[: 1 + in_teams]
    options, squares = [], (1, 2) if machine.copies_ahead else (1, 2, 4)
    is_lean = in_teams and all(x.is_strided for x in (*problem.lefts, *problem.rights))
    for sizes in itertools.product(squares, sorted(widths), sorted(depths), stages, teams):
        staging = Staging(*sizes)
        sums = math.prod(staging.shape) * problem.results / (staging.teams * 4 * machine.wavefront)
        if sums > machine.staged_sums or staging.stages > ceil_div(problem.k, staging.depth) + 1:
            continue
        if staged_cost.shared_bytes(machine, problem, staging) * (1.02 if in_teams else 2) <= machine.shared_bytes:
            residents = staged_cost.residents(machine, problem, staging) if is_lean else 1
            options.append(Staging(*sizes, residents=residents))
    # Even with many taps, the smallest fits once.
    return options or [Staging(1, 16, 16, 2)]


def specialized_stagings(machine: Machine, problem: Problem, plain: Sequence[Staging]) -> list[Staging]:
    """The tiles of `plain` with helpers, and as many stages as fit."""
    # One team alone cannot hide the waits of operands that it computes, or must look for.
    is_copied = all(x.is_strided or (x.pieces == 1 and not x.is_gathered) for x in (*problem.lefts, *problem.rights))
    if not (machine.is_asynchronous and is_copied) or problem.results > 1:
        return []
    options = []
    for squares, columns, depth, teams in dict.fromkeys((x.squares, x.columns, x.depth, x.teams) for x in plain):
        for helpers in range(max(1 + problem.has_totals, 3 - teams), 4):
            bare, single = (Staging(squares, columns, depth, stages, teams, helpers) for stages in (0, 1))
            fixed, each = (staged_cost.shared_bytes(machine, problem, x) for x in (bare, single))
            stages = min((machine.shared_bytes - _BARRIER_BYTES - fixed) // (each - fixed), _MOST_STAGES)
            has_room = not problem.has_totals or fixed >= (helpers - 1) * _TOTALS_BYTES
            if stages > 2 and has_room and staged_cost.registers(machine, problem, single):
                options.append(Staging(squares, columns, depth, stages, teams, helpers))
    return options


def _counts(extent: int, unit: int) -> list[int]:
    """The numbers of instructions side by side that waste little."""
    needed = ceil_div(extent, unit)
    fitting = [count for count in _COUNTS if count < 2 * needed and (count & count - 1 == 0 or needed % count == 0)]
    return fitting or [1]


def _line_run(operands: tuple[Operand, ...], slots: int, is_stored_along: bool) -> int:
    """As many neighbouring lines as make a vector of the operand, or else of the result."""
    wanted = max((VECTOR_BYTES / x.line_step for x in operands if x.runs_along_lines), default=0)
    return math.gcd(slots, 1 << max(int(wanted or (8 if is_stored_along else 1)).bit_length() - 1, 0))


def _band(problem: Problem, tiling: Tiling, tiles: int) -> int:
    """The rows of tiles in a block with which it fetches the least."""
    height, width = tiling.shape
    down, across = ceil_div(problem.m, height), ceil_div(problem.n, width)
    left, right = (sum(x.element_bytes for x in side) for side in (problem.lefts, problem.rights))
    bands = [band for band in (1, 2, 4, 8) if band == 1 or (band <= tiles < band * across and down % band == 0)]
    return min(bands, key=lambda band: band * height * left + min(tiles // band, across) * width * right)
