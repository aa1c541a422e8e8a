"""A matrix product of any size in LLVM IR, for those that are over before BLAS has packed its operands.

A slab of up to six rows of the left operand stays in the first-level cache while it meets each panel of the right
one, a panel being as many columns as fit in the remaining registers. Operands are read where they lie, unless
the caller asks for them to be packed, as a transposed right one must be.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ofx.backends.cpu.codegen import llvm
from ofx.backends.cpu.codegen.builder import BITS, Function, Value

SLAB_ROWS = 6
# The most steps along k in one go, and the most bytes of the right operand that are packed at once.
MAX_DEPTH = 384
PACKED_BYTES = 2**18
# Slabs of a transposed operand are packed several at a time, so that its cache lines are read whole.
_SLABS_PER_GROUP = 8
_PACKED_SLAB_ROWS = 8
_PACKED_SLAB_ELEMENTS = (MAX_DEPTH + 2) * _PACKED_SLAB_ROWS


class Tile(NamedTuple):
    """One task's part of a product: the arguments of each function that can do it. Flags are 0 or 1."""

    result: Value
    left: Value
    right: Value
    m: Value
    n: Value
    k: Value
    result_leading: Value
    left_leading: Value
    right_leading: Value
    left_transposed: Value
    right_transposed: Value
    depth: Value
    packs_left: Value
    packs_right: Value


def tile_function() -> tuple[Function, Tile]:
    code = _function_of(Tile._fields, 3)
    return code, Tile(*code.parameters)


def panel_width(element: str) -> int:
    host = llvm.host()
    return host.vector_bytes * host.vector_registers // BITS[element]


def functions(element: str) -> dict[str, Function]:
    """`tile`, and what it calls."""
    slabs = {
        f"slab{rows}x{width}": _slab(element, rows, width)
        for rows in range(1, SLAB_ROWS + 1)
        for width in (panel_width(element), panel_width(element) // 2)
    }
    packers = {"pack": _pack(element), "pack_transposed": _pack_transposed(element), "pack_slabs": _pack_slabs(element)}
    return {"tile": _tile(element), "edge": _edge(element), **packers, **slabs}


def _whole_then_partial(code: Function, count: Value, lanes: int) -> Iterator[Value | None]:
    """Has its body written twice: for `count` filling the lanes, and with a mask for when it does not."""
    with code.when(count >= lanes):
        yield None
    with code.when(count < lanes, rarely=True):
        yield code.vector(range(lanes), "i32") < count.resized("i32")


class _Slab(NamedTuple):
    """Some rows of the result, `panels` wide, to which `depth` more terms are added unless they are the `first`."""

    result: Value
    left: Value
    right: Value
    panels: Value
    depth: Value
    first: Value
    result_leading: Value
    row_stride: Value
    left_step: Value
    panel_stride: Value
    right_step: Value


def _function_of(fields: Sequence[str], pointers: int) -> Function:
    return Function(**{name: "ptr" if place < pointers else "i64" for place, name in enumerate(fields)})


def _slab(element: str, rows: int, width: int) -> Function:
    code = _function_of(_Slab._fields, 3)
    slab = _Slab(*code.parameters)
    lines = [slab.left.advanced(slab.row_stride * row, element) for row in range(rows)]
    with code.loop(0, slab.panels) as panels:
        panel = slab.right.advanced(panels.counter * slab.panel_stride, element)
        with code.loop(0, slab.depth, [code.constant(0, element, width)] * rows) as terms:
            across = code.load(panel.advanced(terms.counter * slab.right_step, element), element, width)
            for line, total in zip(lines, terms.carries):
                factor = code.load(line.advanced(terms.counter * slab.left_step, element), element)
                terms.updated.append(code.intrinsic("fma", factor, across, total))
        for adds in (False, True):
            with code.when(slab.first.equals(not adds)):
                pointer = slab.result.advanced(panels.counter * width, element)
                for total in terms.updated:
                    code.store(pointer, total + code.load(pointer, element, width, hoist=False) if adds else total)
                    pointer = pointer.advanced(slab.result_leading, element)
    return code


def _call_slab(code: Function, slab: _Slab, rows: Value, width: int) -> None:
    for count in range(1, SLAB_ROWS + 1):
        with code.when(rows.equals(count)):
            code.do(code.call(f"slab{count}x{width}", "void", *slab))


def _edge(element: str) -> Function:
    """A last panel with too few `columns`. Unless they are exactly half, it is worked out to one side and copied."""
    code = _function_of((*_Slab._fields, "rows", "columns"), 3)
    *fields, rows, columns = code.parameters
    slab, width = _Slab(*fields), panel_width(element)
    spare, is_half = code.stack(SLAB_ROWS * width * BITS[element] // 8), columns.equals(width // 2)
    aside = slab._replace(
        result=code.select(is_half, slab.result, spare),
        first=code.select(is_half, slab.first, 1),
        result_leading=code.select(is_half, slab.result_leading, width),
    )
    for lanes, fits in ((width // 2, columns <= width // 2), (width, columns > width // 2)):
        with code.when(fits):
            _call_slab(code, aside, rows, lanes)
    with code.when(~is_half), code.loop(0, rows) as down:
        mask = code.vector(range(width), "i32") < columns.resized("i32")
        pointer = slab.result.advanced(down.counter * slab.result_leading, element)
        before = code.load(pointer, element, width, mask & slab.first.equals(0), hoist=False)
        total = code.load(spare.advanced(down.counter * width, element), element, width, mask, hoist=False)
        code.store(pointer, before + total, mask)
    return code


def _pack(element: str) -> Function:
    """Copies `depth` rows of `n` columns to panels, `panel_stride` apart."""
    code = Function(packed="ptr", source="ptr", n="i64", depth="i64", leading="i64", panel_stride="i64")
    packed, source, n, depth, leading, panel_stride = code.parameters
    width = panel_width(element)
    with code.loop(0, depth) as terms, code.loop(0, (n + (width - 1)) // width) as panels:
        origin = source.advanced(terms.counter * leading, element).advanced(panels.counter * width, element)
        place = packed.advanced(terms.counter * width, element).advanced(panels.counter * panel_stride, element)
        for mask in _whole_then_partial(code, n - panels.counter * width, width):
            code.store(place, code.load(origin, element, width, mask, hoist=False))
    return code


def _pack_transposed(element: str) -> Function:
    """The same from a transposed source, a square at a time. Columns past `n` repeat the last."""
    code = Function(packed="ptr", source="ptr", n="i64", depth="i64", leading="i64", panel_stride="i64")
    packed, source, n, depth, leading, panel_stride = code.parameters
    width = panel_width(element)
    side = min(8, llvm.host().vector_bytes * 8 // BITS[element])
    with code.loop(0, (n + (width - 1)) // width * (width // side)) as strips:
        column = strips.counter * side
        lines = [source.advanced(code.intrinsic("smin", column + j, n - 1) * leading, element) for j in range(side)]
        strip = packed.advanced(column // width * panel_stride + column % width, element)
        with code.loop(0, (depth + (side - 1)) // side) as squares:
            term = squares.counter * side
            for mask in _whole_then_partial(code, depth - term, side):
                square = [code.load(line.advanced(term, element), element, side, mask, hoist=False) for line in lines]
                for step, vector in enumerate(_transposed(square)):
                    code.store(strip.advanced(term * width, element).advanced(step * width, element), vector)
    return code


def _transposed(square: list[Value]) -> list[Value]:
    """Each round swaps one bit of the row's number with that bit of the lane's."""
    side, bit = len(square), 1
    while bit < side:
        square = [
            square[row & ~bit].shuffled(
                [(lane & ~bit | row & bit) + side * bool(lane & bit) for lane in range(side)], square[row | bit]
            )
            for row in range(side)
        ]
        bit *= 2
    return square


def _rows_of(slab: Value, m: Value) -> tuple[Value, Value]:
    """A slab's first row, and how many it has. Slabs are even, since one with few rows would wait for its own sums."""
    slabs = (m + (SLAB_ROWS - 1)) // SLAB_ROWS
    fewest, larger = m // slabs, m % slabs
    return slab * fewest + m.code.intrinsic("smin", slab, larger), fewest + (slab < larger).resized("i64")


def _packed_slab(packed: Value, slab: Value, element: str) -> Value:
    return packed.advanced(slab % _SLABS_PER_GROUP * _PACKED_SLAB_ELEMENTS, element)


def _pack_slabs(element: str) -> Function:
    """Copies the slabs from `begin` to `end` of a transposed left operand, eight steps along k at a time."""
    code = _function_of(("packed", "source", "m", "depth", "leading", "begin", "end"), 2)
    packed, source, m, depth, leading, begin, end = code.parameters
    with code.loop(0, (depth + 7) // 8) as eights, code.loop(begin, end) as slabs:
        row, term = _rows_of(slabs.counter, m)[0], eights.counter * 8
        place = _packed_slab(packed, slabs.counter, element).advanced(term * _PACKED_SLAB_ROWS, element)
        for mask in _whole_then_partial(code, m - row, _PACKED_SLAB_ROWS):
            for step in range(8):
                line = source.advanced(code.intrinsic("smin", term + step, depth - 1) * leading, element)
                column = code.load(line.advanced(row, element), element, _PACKED_SLAB_ROWS, mask, hoist=False)
                code.store(place.advanced(step * _PACKED_SLAB_ROWS, element), column)
    return code


def _tile(element: str) -> Function:
    code, tile = tile_function()
    width = panel_width(element)
    packed_right = code.stack(PACKED_BYTES)
    packed_left = code.stack(_SLABS_PER_GROUP * _PACKED_SLAB_ELEMENTS * BITS[element] // 8)
    left_transposed, right_transposed = tile.left_transposed.equals(1), tile.right_transposed.equals(1)
    packs_left, packs_right = tile.packs_left.equals(1), tile.packs_right.equals(1)
    row_stride = code.select(left_transposed, 1, tile.left_leading)
    left_step = code.select(left_transposed, tile.left_leading, 1)
    panel_stride = code.select(packs_right, tile.depth * width, width)
    slabs, panels = (tile.m + (SLAB_ROWS - 1)) // SLAB_ROWS, tile.n // width
    with code.loop(0, (tile.k + tile.depth - 1) // tile.depth) as blocks:
        start = blocks.counter * tile.depth
        depth = code.intrinsic("smin", tile.depth, tile.k - start)
        left = tile.left.advanced(start * left_step, element)
        right = tile.right.advanced(start * code.select(right_transposed, 1, tile.right_leading), element)
        for name, applies in (("pack", packs_right & ~right_transposed), ("pack_transposed", right_transposed)):
            with code.when(applies):
                code.do(code.call(name, "void", packed_right, right, tile.n, depth, tile.right_leading, panel_stride))
        with code.loop(0, slabs) as down:
            with code.when(packs_left & (down.counter % _SLABS_PER_GROUP).equals(0)):
                group = down.counter, code.intrinsic("smin", down.counter + _SLABS_PER_GROUP, slabs)
                code.do(code.call("pack_slabs", "void", packed_left, left, tile.m, depth, tile.left_leading, *group))
            row, rows = _rows_of(down.counter, tile.m)
            unpacked = left.advanced(row * row_stride, element)
            slab = _Slab(
                result=tile.result.advanced(row * tile.result_leading, element),
                left=code.select(packs_left, _packed_slab(packed_left, down.counter, element), unpacked),
                right=code.select(packs_right, packed_right, right),
                panels=panels,
                depth=depth,
                first=blocks.counter.equals(0).resized("i64"),
                result_leading=tile.result_leading,
                row_stride=row_stride,
                left_step=code.select(packs_left, _PACKED_SLAB_ROWS, left_step),
                panel_stride=panel_stride,
                right_step=code.select(packs_right, width, tile.right_leading),
            )
            with code.when(panels > 0):
                _call_slab(code, slab, rows, width)
            with code.when(tile.n % width > 0):
                last = slab._replace(
                    result=slab.result.advanced(panels * width, element),
                    right=slab.right.advanced(panels * panel_stride, element),
                    panels=code.constant(1, "i64"),
                )
                code.do(code.call("edge", "void", *last, rows, tile.n % width))
    return code
