"""Large products of plain matrices, as tiles that the pool's threads each give to OpenBLAS."""

from functools import cache
from typing import NamedTuple

from ofx.backends.cpu.codegen import llvm
from ofx.backends.cpu.codegen.builder import Function, module
from ofx.backends.cpu.codegen.operations import element_of
from ofx.backends.cpu.codegen.steps import NUMBER, Word, Work, address, fewest_tasks
from ofx.backends.cpu.runtime import blas
from ofx.compiler.cache import cached
from ofx.compiler.planning.plan import Matrices, Plan, Product
from ofx.kernel.sizes import ceil_div, round_up

_COLUMNS_TOGETHER = 64
_ROW_MAJOR, _NOT_TRANSPOSED = 101, 111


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


def work(plan: Plan, product: Product) -> Work:
    m, n, k, left, right, size = product.m, product.n, product.k, product.left, product.right, product.dtype.itemsize
    cost = product.batch * (m * n * k + 4 * (m * k + k * n + m * n)) * size / llvm.host().vector_bytes
    rows, columns = _tile_shape(product, fewest_tasks(cost))
    numbers = _Numbers(
        *(m, n, k, rows, columns),
        *(left.batch_stride, left.leading, left.transposed),
        *(right.batch_stride, right.leading, right.transposed),
    )

    def start(matrices: Matrices) -> Word:
        item, offset = address(plan, matrices.buffer)
        return Word(item, offset + matrices.offset * size)

    frame = [address(plan, product.result), start(left), start(right), *[Word(NUMBER, number) for number in numbers]]
    tiles = product.batch * ceil_div(m, rows) * ceil_div(n, columns)
    return Work(f"blas.{element_of(product.dtype)}", frame, tiles, cost)


def _even_part(size: int, parts: int, multiple: int) -> int:
    return round_up(ceil_div(size, parts), multiple)


def _tile_shape(product: Product, threads: int) -> tuple[int, int]:
    """The rows and columns of a tile with which the busiest thread finishes soonest."""
    m, n, per_matrix, options = product.m, product.n, ceil_div(threads, product.batch), []
    for across in range(1, threads + 1):
        columns = min(_even_part(n, across, _COLUMNS_TOGETHER), n)
        for down in {1, threads, ceil_div(threads, across), max(threads // across, 1), per_matrix}:
            rows = min(_even_part(m, down, 2), m)
            rounds = ceil_div(product.batch * ceil_div(m, rows) * ceil_div(n, columns), threads)
            # Fetching an operand takes as long as some more rows or columns would.
            options.append((rounds * (rows * columns + 8 * rows + 12 * columns), -rows, -columns))
    _, rows, columns = min(options)
    return -rows, -columns


def _tiles(element: str) -> Function:
    """Finds each tile from `begin` to `end`, and multiplies it."""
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
        arguments = [
            code.constant(_ROW_MAJOR, "i64"),
            *(given[f"{side}_transposed"] + _NOT_TRANSPOSED for side in ("left", "right")),
            *(code.intrinsic("smin", rows, m - row), code.intrinsic("smin", columns, n - column), given["k"]),
            code.constant(1, element),
            *(left.advanced(batch * given["left_batch_stride"] + row * row_stride, element), given["left_leading"]),
            right.advanced(batch * given["right_batch_stride"] + column * column_stride, element),
            *(given["right_leading"], code.constant(0, element)),
            *(result.advanced((batch * m + row) * n + column, element), n),
        ]
        narrow = [x.resized("i32") if x.element == "i64" else x for x in arguments]
        code.do(code.call(blas.PRODUCTS[element], "void", *narrow))
    return code


@cache
def function_address(function: str) -> int:
    """The native code that a `Work` from here names."""
    element = function.removeprefix("blas.")
    blas.load([blas.PRODUCTS[element]])
    code = cached(f"{llvm.host().name}\n{function}", lambda: llvm.compile_module(module({"tiles": _tiles(element)})))
    return llvm.Library([code], ["tiles"], permanent=True).addresses["tiles"]
