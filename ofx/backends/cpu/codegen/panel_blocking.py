"""How a product is cut up: into tiles for the registers, panels and blocks for the caches, and units for threads."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ofx.backends.cpu.codegen import denormals, llvm
from ofx.backends.cpu.codegen.contraction import PERIODS, Vectors, cheapest_reading, factors
from ofx.backends.cpu.codegen.gemm import Tile
from ofx.backends.cpu.codegen.lanes import register_lanes
from ofx.backends.cpu.codegen.steps import fewest_tasks
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis
from ofx.core.ir.scalar import Load, Scalar
from ofx.kernel.factors import is_separable, line_pitch, neighbours, part_along
from ofx.kernel.loop_ir import position
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import Contraction, OrderedDot

# A tile has a pointer for each row, and needs this many sums to hide the latency of each.
_MOST_ROWS, _MOST_VECTORS, _FEWEST_SUMS = 8, 4, 8
# The most terms in one go, and the most bytes of the right operand that are packed at once and of sums that wait.
_MOST_TERMS, _PACKED_BYTES, _SUMS_BYTES = 384, 2**18, 2**18
# Rows are packed and finished this many at a time, which whole tiles and vectors fill.
_CHUNK, _LONGEST_TABLE = 48, 256
# A right operand that meets no more rows than this, or spans no more bytes, is not worth packing.
_FEW_ROWS, _COMPACT_BYTES = 24, 2**15
# From this many multiplications on, a few rows get tiles that fit them.
_WORTH_FITTING = 2**20
# From this many elements of the left operand on, a few columns take it in groups, of up to this many bytes.
_WORTH_GROUPING, _GROUP_BYTES = 2**17, 16
# From this many instructions on, a product is worth the code that deals with denormal factors.
_WORTH_MINDING = 2**19
# Terms this many bytes apart are not prefetched, and may share a few cache sets.
_FAR_STRIDE = 1024


class Blocking(NamedTuple):
    """A unit of work is `rows` rows of `panels` panels, each a `tile` wide, and takes `depth` terms at a time.

    The `rest` of the columns are a narrower panel, which goes with the last block. `left` and `right` say how each
    factor is read to be packed, unless it is used where it lies. One chunk in `sampling_period`, if any, is
    searched for denormal factors.
    """

    tile: Tile
    rest: int
    rest_tile: Tile
    rows: int
    chunk: int
    panels: int
    depth: int
    left: Vectors | None
    right: Vectors | None
    has_epilogue: bool
    sampling_period: int
    units: int
    cost: float


def choose_blocking(product: Contraction, runs: int) -> Blocking:
    """For a product that a program `runs` about so many times."""
    (dot,), batch, m, n = product.dots, product.batch.extent, product.row.extent, product.column.extent
    k, size, (left, right) = dot.depth.extent, dot.dtype.itemsize, factors(dot)
    lanes, is_ordered = register_lanes(size), isinstance(dot, OrderedDot)
    is_in_place = _is_read_in_place(left, product.row, dot.depth, n > _MOST_VECTORS * lanes)
    lefts = None if is_in_place else cheapest_reading(left, product.row, dot.depth)[1]
    rights = cheapest_reading(right, product.column, dot.depth)[1]
    is_across = not lefts.along_depth if lefts else _runs_across(left, dot.depth)
    options = [*_tilings(m, n, lanes, runs * batch * m * n * k >= _WORTH_FITTING)]
    may_group = 2 * n <= _MOST_VECTORS * lanes and m >= 2 * _CHUNK and (is_across or not is_ordered)
    if may_group and runs * batch * m * k >= _WORTH_GROUPING:
        axis, most = product.row if is_across else dot.depth, _GROUP_BYTES // size
        most = (
            neighbours(left.offset, axis, most)
            if isinstance(left, Load) and is_in_place
            else math.gcd(most, axis.extent)
        )
        options += _groupings(m, n, lanes, most, is_across)
    cycles, tile, rest, rest_tile = min(options, key=lambda option: option[0])
    width, cost = tile.vectors * lanes, batch * (2 * cycles * k + 4 * (m * k + k * n + m * n) / lanes)

    # Runs must start where blocks do.
    multiple = math.lcm(lanes, *(x.run for x in (lefts, rights) if x and x.along_depth))
    most_terms = _MOST_TERMS // 3 if is_across and not is_ordered else _MOST_TERMS
    multiple = lanes * max(PERIODS) if is_ordered and k > most_terms else multiple
    depth = _even_part(k, ceil_div(k, most_terms), multiple)
    height = math.lcm(_CHUNK, lefts.run) if lefts and is_across else tile.rows * tile.band
    together = 1 if rights.along_depth else math.lcm(width, rights.run) // width
    plain = position((product.batch, product.row, product.column))
    has_epilogue = [(x.value, x.offset, x.guard) for x in product.stores] != [(dot, plain, None)]
    # Processors with the widest vectors have a second-level cache of 1 MiB or more.
    packed_bytes = _PACKED_BYTES * max(llvm.host().vector_bytes // 32, 1)
    widest = max(packed_bytes // size // depth // width // together, 1) * together
    room = _SUMS_BYTES // size if has_epilogue and depth < k else m * (n + width)

    whole, tasks, shapes = max((n - rest) // width, 1), fewest_tasks(cost), []
    for across in range(fewest := ceil_div(whole, widest), min(fewest + tasks, whole + 1)):
        panels = min(_even_part(whole, across, together), whole)
        columns, blocks = min(panels * width + rest, n), batch * ceil_div(whole, panels)
        least = ceil_div(m, max(room // round_up(columns, lanes), height))
        for down in {least, round_up(least, tasks), max(least, ceil_div(tasks, blocks)), max(least, tasks // blocks)}:
            rows = min(_even_part(m, down, height), m)
            units = blocks * ceil_div(m, rows)
            # Fetching an operand takes as long as some more rows or columns would.
            shapes.append((ceil_div(units, tasks) * (rows * columns + 8 * rows + 12 * columns), units, rows, panels))
    _, units, rows, panels = min(shapes)
    is_dense = tile.group == 1 and _is_dense(right, product.column, dot.depth, rows, min(depth, k), rest % lanes)
    chunk = rows if rows <= (2 * _CHUNK if lefts or has_epilogue else _LONGEST_TABLE) else math.lcm(_CHUNK, height)
    packed = lefts, None if is_dense else rights
    minds = dot.dtype == dtypes.float32 and denormals.are_slow() and depth <= denormals.MOST_TERMS and not is_ordered
    each_row = min(n, panels * width + rest) * min(depth, k)
    minds &= rows * each_row >= denormals.FEWEST_MULTIPLICATIONS and runs * cost >= _WORTH_MINDING
    period = ceil_div(min(denormals.PERIOD // each_row, rows), chunk) if minds else 0
    return Blocking(tile, rest, rest_tile, rows, chunk, panels, depth, *packed, has_epilogue, period, units, cost)


def _even_part(size: int, parts: int, multiple: int) -> int:
    return round_up(ceil_div(size, parts), multiple)


# The cycles for each term, the tile of whole panels, the columns that those leave, and their tile.
_Tiling = tuple[float, Tile, int, Tile]


def _tilings(m: int, n: int, lanes: int, fits: bool) -> Iterator[_Tiling]:
    for vectors in range(min(_MOST_VECTORS, ceil_div(n, lanes)), 0, -1):
        (panels, rest), (cycles, tile) = divmod(n, vectors * lanes), _quickest(m, vectors, fits)
        more, rest_tile = _quickest(m, ceil_div(rest, lanes), fits) if rest else (0, tile)
        yield panels * cycles + more, tile, rest, rest_tile


def _groupings(m: int, n: int, lanes: int, most: int, of_rows: bool) -> Iterator[_Tiling]:
    for group in 2, 4:
        if group <= min(most, lanes) and (vectors := ceil_div(n * group, lanes)) <= _MOST_VECTORS:
            cycles, tile = _quickest(m // group if of_rows else m, vectors, False)
            tile = tile._replace(band=group) if of_rows else tile._replace(terms=group)
            yield cycles / tile.terms + 2 * vectors, tile, n, tile


def _quickest(m: int, vectors: int, fits: bool) -> tuple[float, Tile]:
    most, options = min((llvm.host().vector_registers - 1) // vectors - 1, _MOST_ROWS), []
    # Most products get the tallest tile, so that few microkernels are compiled.
    for rows in range(most, 0, -1) if fits and m < _CHUNK else [most]:
        sums, loads = rows * vectors, rows + vectors + 1
        cycles = (max(sums, 1.5 * loads, _FEWEST_SUMS) + loads / 4) / 2
        options.append((ceil_div(m, rows) * cycles, Tile(rows, vectors)))
    return min(options, key=lambda option: option[0])


def _is_read_in_place(left: Scalar, row: Axis, depth: Axis, is_wide: bool) -> bool:
    if not (isinstance(left, Load) and is_separable(left, row, depth)):
        return False
    step = (left.offset.stride(depth) or 1) * left.dtype.itemsize
    return step < _FAR_STRIDE or left.offset.stride(row) != 1 or not is_wide


def _runs_across(left: Scalar, depth: Axis) -> bool:
    """Whether a tile takes each term from another cache line, which the next tiles then need again."""
    return isinstance(left, Load) and all(abs(step) > 2 for _, step in part_along(left.offset, depth).terms)


def _is_dense(right: Scalar, column: Axis, depth: Axis, rows: int, terms: int, last_lanes: int) -> bool:
    """Whether the right operand is as good where it lies as in panels."""
    if not isinstance(right, Load) or (step := line_pitch(right, column, depth)) is None:
        return False
    if last_lanes and llvm.host().vector_bytes == 16:  # A masked load would test each lane.
        return False
    step *= right.dtype.itemsize
    is_compact = abs(terms * step) <= _COMPACT_BYTES or 0 <= step <= _MOST_VECTORS * llvm.host().vector_bytes
    return rows <= _FEW_ROWS or (is_compact and not last_lanes)
