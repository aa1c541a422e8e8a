"""How a product with few rows goes through its large operand: along which axis, and in what tiles and blocks."""

from collections.abc import Iterator
from typing import NamedTuple

from ofx.backends.cpu.codegen import llvm
from ofx.backends.cpu.codegen.contraction import Vectors, cheapest_reading, factors, in_words
from ofx.backends.cpu.runtime.pool import thread_count
from ofx.compiler.passes.products import is_thin, streams
from ofx.compiler.target import Target
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import Load
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import Contraction

# A tile reads no more lines than this side by side, and needs this many sums to hide the latency of each.
_MOST_LINES, _FEWEST_SUMS = 6, 8
# The bytes of the few rows that are packed at once, and of the sums of a block.
_PACKED_BYTES, _SUMS_BYTES = 40 * 2**10, 2**18
# A lane adds up this many terms before they join the sums in memory.
_MOST_STEPS = 256
# Across the columns, the bytes of the large operand in a block, and the terms that pay for fetching its sums. With more
# lines, those that are a power of two apart would evict each other.
_BLOCK_BYTES, _FEWEST_TERMS = 2**16, 32
# More rows than this need the first-level cache for themselves. AMD's processors then keep up with only so many terms.
LIGHT_ROWS, _ZEN_TERMS = 4, 16
# The most columns in a block, and what starting a block costs in columns: along the depth, and across.
_WIDEST, _STARTING = {True: 256, False: 4096}, {True: 4, False: 32}
# The instructions in whose time a vector comes from memory.
_MEMORY_COST = 12


class Blocking(NamedTuple):
    """A unit of work is a block of `width` columns, which takes `depth` terms at a time.

    Registers hold the sums of a tile: `rows` rows, by `lines` columns or runs of columns.
    """

    vectors: Vectors
    rows: int
    lines: int
    width: int
    depth: int
    units: int
    cost: float


def is_streamed(product: Contraction, target: Target) -> bool:
    (dot,) = product.dots
    sizes = product.row.extent, product.column.extent, dot.depth.extent
    if not is_thin(target, *sizes):
        return False
    along_depth = cheapest_reading(factors(dot)[1], product.column, dot.depth)[1].along_depth
    is_narrow = any(isinstance(x, Load) and x.dtype.itemsize < 4 for x in in_order([dot.right]))
    return streams(target, product.batch.extent, *sizes, along_depth=along_depth, is_narrow=is_narrow)


def choose_blocking(product: Contraction) -> Blocking:
    (dot,), batch, m, n = product.dots, product.batch.extent, product.row.extent, product.column.extent
    k, itemsize = dot.depth.extent, dot.dtype.itemsize
    reading, vectors = cheapest_reading(in_words(factors(dot)[1], product.column), product.column, dot.depth)
    loads = sum(isinstance(node, Load) for node in in_order([dot.right]))
    options = []
    for rows, lines in _tiles(m, vectors, spare=1 if reading <= 2 else 4):
        held = lines * (1 if vectors.along_depth else vectors.period)
        # For each vector of the large operand. Loads and arithmetic overlap, though never perfectly.
        # Across the columns, lines that are read again have often been evicted, and the few rows never have.
        fetching = loads + rows / held if vectors.along_depth else 2 * loads + rows / held / 2
        computing = rows + (reading - loads) / 2
        each = ceil_div(m, rows) * (max(fetching, computing, _FEWEST_SUMS / held) + fetching / 2)
        granule = lines * (1 if vectors.along_depth else vectors.run)
        widest = min(_WIDEST[vectors.along_depth], _SUMS_BYTES // itemsize // round_up(m, rows))
        # Short lines are best read whole.
        is_short = not vectors.along_depth and granule <= n <= widest // 2
        for width in _widths(n, granule, widest) | ({n} if is_short else set()):
            rounds = ceil_div(batch * ceil_div(n, width), thread_count())
            options.append(
                (rounds * (round_up(width, granule) + _STARTING[vectors.along_depth]) * each, rows, lines, width, each)
            )
    _, rows, lines, width, each = min(options)
    if vectors.along_depth:
        run, depth = vectors.run, min(_PACKED_BYTES // itemsize // round_up(m, rows), _MOST_STEPS * vectors.lanes)
    elif m > LIGHT_ROWS and llvm.host().is_zen:
        run, depth = vectors.lanes, _ZEN_TERMS
    else:
        run, depth = vectors.lanes, min(max(_BLOCK_BYTES // itemsize // n, _FEWEST_TERMS), _MOST_STEPS)
    depth = round_up(ceil_div(k // run * run, ceil_div(k // run * run, max(depth // run, 1) * run)), run)
    cost = batch * n * k / vectors.lanes * max(each, _MEMORY_COST)
    return Blocking(vectors, rows, lines, width, depth, batch * ceil_div(n, width), cost)


def _tiles(m: int, vectors: Vectors, spare: int) -> Iterator[tuple[int, int]]:
    """The rows and lines of the tiles that fit in registers, beside one vector of each line."""
    registers, each = llvm.host().vector_registers - spare, 1 if vectors.along_depth else vectors.period
    for rows in {ceil_div(m, groups) for groups in range(1, m + 1)}:
        most = min(registers // ((rows + 1) * each), _MOST_LINES, vectors.lanes)
        yield from ((rows, lines) for lines in range(1, most + 1))


def _widths(n: int, granule: int, widest: int) -> set[int]:
    """Multiples of `granule` that divide the columns about evenly. The last block overlaps the one before it."""
    fewest = ceil_div(n, max(widest // granule, 1) * granule)
    widths = {round_up(ceil_div(n, count), granule) for count in range(fewest, fewest + 2 * thread_count() + 2)}
    return {width for width in widths if width <= n}
