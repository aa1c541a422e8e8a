"""A triangular solve for many right sides, which is mostly products. A unit of work is a panel of them.

The panel is solved in scratch memory, which keeps the solution negated, so that each step only adds products.
"""

import math

from ofx.backends.cpu.codegen import gemm, llvm
from ofx.backends.cpu.codegen.builder import Function, Value
from ofx.backends.cpu.codegen.helpers import Rendered, call, first_lanes, whole_lanes
from ofx.backends.cpu.codegen.operations import element_of
from ofx.backends.cpu.codegen.packing import Packing
from ofx.compiler.planning.plan import Routine
from ofx.core.ir import dtypes
from ofx.kernel.sizes import ceil_div

_PANEL_BYTES = 2**20
# The rows that take in earlier ones together, and how many of those at a time.
_CHUNK, _TERMS = 48, 144
# Less work is not worth compiling for.
_FEWEST_COLUMNS, _FEWEST_PRODUCTS = 8, 2**16


def render_solve(step: Routine) -> Rendered | None:
    """None if `step` is not for this kernel."""
    if (type := step.operands[1].type).dtype not in (dtypes.float32, dtypes.float64):
        return None
    (*batch, n, columns), host, element = type.shape, llvm.host(), element_of(type.dtype)
    lanes, widest = whole_lanes(element), host.vector_registers // 8
    if columns < _FEWEST_COLUMNS or type.size * n < _FEWEST_PRODUCTS or n * widest * host.vector_bytes > _PANEL_BYTES:
        return None
    panels = ceil_div(columns, widest * lanes)
    tile = gemm.Tile(6, ceil_div(columns, panels * lanes))
    code, width = Function(frame="ptr", begin="i64", end="i64"), tile.vectors * lanes
    frame, begin, end = code.parameters
    # Rows and terms are numbered in the order in which they are solved.
    sign = 1 if step.params["lower"] != step.params["transpose"] else -1
    row_step, term_step = (sign, sign * n) if step.params["transpose"] else (sign * n, sign)
    tables = [
        code.table([each * stride for each in range(min(count, n))])
        for stride, count in ((row_step, _CHUNK), (term_step, _TERMS))
    ]
    panel = code.stack(n * width * type.dtype.itemsize)

    def row(number: Value) -> Value:
        return panel.advanced(number * width, element)

    def vectors(number: Value) -> list[Value]:
        return [
            code.load(row(number).advanced(at, element), element, lanes, hoist=False) for at in range(0, width, lanes)
        ]

    with code.loop(begin, end) as units:
        matrix, first = units.counter // panels, units.counter % panels * width
        a, b, x = (code.load(frame.advanced(slot, "ptr"), "ptr") for slot in range(3))
        a = a.advanced(matrix * (n * n) + (sign < 0) * (n * n - 1), element)
        b, x = (each.advanced((matrix * n + (sign < 0) * (n - 1)) * columns + first, element) for each in (b, x))
        count = code.intrinsic("smin", columns - first, width)

        def entry(i: Value, j: Value) -> Value:
            return a.advanced(i * row_step + j * term_step, element)

        def take_in(start: Value, rows: int, earlier: Value, terms: Value) -> None:
            operands = row(start), entry(start, earlier), *tables, row(earlier)
            sizes = code.intrinsic("smin", n - start, rows), 1, terms, 0, width, 0, width, lanes
            call(code, gemm.microkernel(element, tile), *operands, *sizes)

        if panels * tile.vectors > ceil_div(columns, lanes):
            # Whatever the stack held in the last panel's spare vectors might be denormal, and slow to multiply.
            with code.when(count < width), code.loop(0, n * tile.vectors) as each:
                code.store(panel.advanced(each.counter * lanes, element), code.constant(0, element, lanes))
        call(code, Packing(element, False), panel, b, count, n, sign * columns, width, 0)
        with code.loop(0, n) as rows:
            i, slab, chunk = rows.counter, rows.counter // tile.rows * tile.rows, rows.counter // _CHUNK * _CHUNK
            if n > _CHUNK:
                with code.when(i.equals(chunk) & (i > 0)), code.loop(0, (i + (_TERMS - 1)) // _TERMS) as blocks:
                    earlier = blocks.counter * _TERMS
                    take_in(i, _CHUNK, earlier, code.intrinsic("smin", i - earlier, _TERMS))
            with code.when(i.equals(slab) & (i > chunk)):
                take_in(i, tile.rows, chunk, i - chunk)
            # A loop runs at least once, so its last term is not kept.
            with code.loop(slab, i + 1, vectors(i) * 2) as terms:
                factor, sums = code.load(entry(i, terms.counter), element), terms.carries[: tile.vectors]
                terms.updated = [
                    *(gemm.multiply_add(factor, *pair) for pair in zip(vectors(terms.counter), sums)),
                    *sums,
                ]
            for at, total in zip(range(0, width, lanes), terms.updated[tile.vectors :]):
                solved = total if step.params["unit"] else total / code.load(entry(i, i), element)
                code.store(row(i).advanced(at, element), -solved)
                mask = first_lanes(count - at, lanes) if columns % width else None
                code.store(x.advanced(i * (sign * columns) + at, element), solved, mask)
    units_count = math.prod(batch) * panels
    return Rendered(code, units_count, units_count * n * (n / 2 + 40) * tile.vectors)
