"""Matrix products as tiles for the pool's threads, each done by gemm.py or by BLAS."""

from functools import cache
from typing import NamedTuple

from ofx.backends.cpu.codegen import gemm, llvm
from ofx.backends.cpu.codegen.builder import Function
from ofx.backends.cpu.codegen.objects import compile_functions
from ofx.backends.cpu.codegen.operations import element_of
from ofx.backends.cpu.codegen.steps import NUMBER, Word, Work, address, fewest_tasks
from ofx.backends.cpu.runtime import blas
from ofx.compiler.cache import cached
from ofx.compiler.planning.plan import Matrices, Plan, Product
from ofx.kernel.sizes import ceil_div, round_up

# A right operand that meets no more rows than this, or spans no more bytes, is not worth packing.
_FEW_ROWS = 24
_COMPACT_BYTES = 2**15
# One that is too large for the cache is then read this many long lines at a time, which the prefetcher can follow.
_CACHED_BYTES, _LONG_LINE_BYTES, _STREAMS = 2**22, 2048, 8
# Lines this many bytes apart share a few cache sets, and evict each other.
_CONFLICTING_STRIDE = 2048
# BLAS is the quicker once every size is this large.
_LARGE_SIZE = 768


class _Numbers(NamedTuple):
    """What follows the result and the two operands in a product's frame."""

    m: int
    n: int
    k: int
    tile_rows: int
    tile_columns: int
    left_batch_stride: int
    left_leading: int
    left_transposed: int
    right_batch_stride: int
    right_leading: int
    right_transposed: int
    depth: int
    packs_left: int
    packs_right: int


def uses_blas(product: Product) -> bool:
    if max(product.m, product.n, product.k, product.left.leading, product.right.leading) > blas.LARGEST_SIZE:
        return False
    return min(product.m, product.n, product.k) >= _LARGE_SIZE or not llvm.host().has_fma


def work(plan: Plan, product: Product) -> Work:
    m, n, k, left, right = product.m, product.n, product.k, product.left, product.right
    element, size, by_blas = element_of(product.dtype), product.dtype.itemsize, uses_blas(product)
    width = gemm.panel_width(element)
    cost = product.batch * (m * n * k + 4 * (m * k + k * n + m * n)) * size / llvm.host().vector_bytes
    streams = m <= _FEW_ROWS and not right.transposed and k * n * size > _CACHED_BYTES and n * size >= _LONG_LINE_BYTES
    depth = _even_part(k, ceil_div(k, _STREAMS if streams else gemm.MAX_DEPTH), 8)
    widest = n if by_blas else gemm.PACKED_BYTES // size // depth // width * width
    rows, columns = _tile_shape(product, widest, width, fewest_tasks(cost))
    is_compact = rows <= _FEW_ROWS or depth * right.leading * size <= _COMPACT_BYTES
    packs_left = left.transposed and left.leading * size % _CONFLICTING_STRIDE == 0
    numbers = _Numbers(
        *(m, n, k, rows, columns),
        *(left.batch_stride, left.leading, left.transposed),
        *(right.batch_stride, right.leading, right.transposed),
        *(depth, packs_left, right.transposed or n % (width // 2) != 0 or not is_compact),
    )

    def start(matrices: Matrices) -> Word:
        item, offset = address(plan, matrices.buffer)
        return Word(item, offset + matrices.offset * size)

    frame = [address(plan, product.result), start(left), start(right), *[Word(NUMBER, number) for number in numbers]]
    tiles = product.batch * ceil_div(m, rows) * ceil_div(n, columns)
    return Work(f"{'blas' if by_blas else 'gemm'}.{element}", frame, tiles, cost)


def _even_part(size: int, parts: int, multiple: int) -> int:
    return round_up(ceil_div(size, parts), multiple)


def _tile_shape(product: Product, widest: int, width: int, threads: int) -> tuple[int, int]:
    """The rows and columns of a tile with which the busiest thread finishes soonest."""
    m, n = product.m, product.n
    fewest, per_matrix = ceil_div(n, widest), ceil_div(threads, product.batch)
    options = []
    for across in range(fewest, fewest + threads):
        columns = min(_even_part(n, across, width), n)
        for down in {1, threads, ceil_div(threads, across), max(threads // across, 1), per_matrix}:
            rows = min(_even_part(m, down, 2), m)
            rounds = ceil_div(product.batch * ceil_div(m, rows) * ceil_div(n, columns), threads)
            # Fetching an operand takes as long as some more rows or columns would.
            options.append((rounds * (rows * columns + 8 * rows + 12 * columns), -rows, -columns))
    _, rows, columns = min(options)
    return -rows, -columns


def _tiles(element: str) -> Function:
    """Finds each tile from `begin` to `end`, and calls `tile` on it."""
    code = Function(frame="ptr", begin="i64", end="i64")
    frame, begin, end = code.parameters
    result, left, right = (code.load(frame.advanced(place, "ptr"), "ptr") for place in range(3))
    given = {name: code.load(frame.advanced(3 + place, "i64"), "i64") for place, name in enumerate(_Numbers._fields)}
    m, n, rows, columns = given["m"], given["n"], given["tile_rows"], given["tile_columns"]
    down, across = (m + rows - 1) // rows, (n + columns - 1) // columns
    row_stride = code.select(given["left_transposed"].equals(1), 1, given["left_leading"])
    column_stride = code.select(given["right_transposed"].equals(1), given["right_leading"], 1)
    with code.loop(begin, end) as tiles:
        band = tiles.counter // across
        batch, row, column = band // down, band % down * rows, tiles.counter % across * columns
        arguments = given | {
            "result": result.advanced((batch * m + row) * n + column, element),
            "left": left.advanced(batch * given["left_batch_stride"] + row * row_stride, element),
            "right": right.advanced(batch * given["right_batch_stride"] + column * column_stride, element),
            "m": code.intrinsic("smin", rows, m - row),
            "n": code.intrinsic("smin", columns, n - column),
            "result_leading": n,
        }
        code.do(code.call("tile", "void", *[arguments[name] for name in gemm.Tile._fields]))
    return code


@cache
def function_address(function: str) -> int:
    """The native code that a `Work` from here names."""
    method, element = function.split(".")

    def build() -> tuple[bytes, ...]:
        tile = blas.functions(element) if method == "blas" else gemm.functions(element)
        return compile_functions({"tiles": _tiles(element), **tile})

    if method == "blas":
        blas.load()
    code = cached(f"{llvm.host().name}\n{function}", build)
    return llvm.Library(code, ["tiles"], permanent=True).addresses["tiles"]
