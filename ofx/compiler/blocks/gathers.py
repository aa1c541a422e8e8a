"""Gathering along a line from a copy of it in a tile. From memory, each element would cost a whole sector."""

from ofx.core.ir.index import Axis, Dynamic
from ofx.core.ir.scalar import Load
from ofx.kernel.loop_ir import Kernel, Loop, Store
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.tile_ir import Barrier, BlockProgram, Tile

# A shorter line is read by so few blocks that their own caches serve.
_LONG_LINE_BYTES = 2**13


def from_lines_in_tiles(kernel: Kernel, processors: int, room: int) -> BlockProgram | None:
    """The same kernel with a block for each step of its first axis, if each gathers much of a line within `room`."""
    if len(kernel.rows) < 2 or kernel.rows[0].extent < processors or kernel.has_totals:
        return None
    if any(isinstance(node, Loop) or (isinstance(node, Store) and node.combine) for node in kernel.nodes):
        return None
    block, *others = kernel.rows
    gathers = [node for node in kernel.nodes if isinstance(node, Load) and _gathers_in_a_line(node, block)]
    if len({(load.slot, dict(load.offset.terms)[block]) for load in gathers}) != 1:
        return None
    first, points = gathers[0], kernel.row_count * kernel.column_count // block.extent
    along = Axis("along", dict(first.offset.terms)[block])
    tile, start = Tile(len(kernel.slots), first.dtype, along.extent, 0), block.as_index() * along.extent
    if not _LONG_LINE_BYTES <= tile.end <= room or 2 * points * len(gathers) < along.extent:
        return None
    copy = Store(tile.slot, along.as_index(), Load(tile.dtype, first.slot, start + along.as_index(), None), None, None)

    def from_tile(old: object, new: Load) -> Load:
        return Load(new.dtype, tile.slot, new.offset - start, new.guard) if old in gathers else new

    rewrite = Rewriter(then=from_tile)
    rest = Kernel(
        tuple(others), kernel.columns, tuple(map(rewrite, kernel.passes)), (), tuple(map(rewrite, kernel.stores)), 1
    )
    body = Kernel((along,), (), (), (), (copy,), 1), Barrier(), rest
    return BlockProgram(block, (tile,), body, False, kernel.aliased_slots)


def _gathers_in_a_line(load: Load, block: Axis) -> bool:
    """Whether data chooses among the single elements of a line, which must all exist, that `block` numbers."""
    length = dict(load.offset.terms).get(block, 0)
    within = load.offset - block.as_index() * length
    picks = any(
        isinstance(x, Dynamic) and x.axes - {block} and x.extent * step == length and step <= 2
        for x, step in within.terms
    )
    return picks and load.guard is None and 0 <= within.low <= within.high < length
