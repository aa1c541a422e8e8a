"""Putting barriers between the stages of a block program, only where one stage's memory meets another's."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Load
from ofx.kernel.loop_ir import Store
from ofx.kernel.tile_ir import Barrier, Contraction, For, If, Statement, Tile, While

_SPARE = -1


class _Access(NamedTuple):
    """Bytes of a buffer, or of shared memory if `slot` is None."""

    slot: int | None
    start: int
    end: int
    writes: bool

    def meets(self, other: "_Access") -> bool:
        overlaps = self.slot == other.slot and self.start < other.end and other.start < self.end
        return overlaps and (self.writes or other.writes)


def with_barriers(body: Sequence[Statement], tiles: Iterable[Tile]) -> tuple[Statement, ...]:
    """Control flow starts and ends with nothing pending, so each straight run of stages is looked at by itself."""
    by_slot = {tile.slot: tile for tile in tiles}

    def accesses(root: Node) -> list[_Access]:
        found = [_Access(_SPARE, 0, 1, True)] if isinstance(root, Contraction) and root.spare_bytes else []
        for node in in_order([root]):
            if isinstance(node, Load | Store):
                tile, writes = by_slot.get(node.slot), isinstance(node, Store)
                found.append(_Access(None, tile.start, tile.end, writes) if tile else _Access(node.slot, 0, 1, writes))
        return found

    def placed(statements: Sequence[Statement], pending: list[_Access]) -> tuple[Statement, ...]:
        done: list[Statement] = []
        for statement in statements:
            if isinstance(statement, For | While | If):
                done += [Barrier()] if pending else []
                pending = [] if isinstance(statement, For) else accesses(statement.condition)
                body = placed(statement.body, pending)
                if isinstance(statement, For):
                    done.append(For(statement.counter, body))
                elif isinstance(statement, While):
                    done.append(While(statement.condition, body))
                else:
                    done.append(If(statement.condition, body, placed(statement.otherwise, pending)))
                    pending = []
                continue
            own = accesses(statement)
            if any(new.meets(old) for new in set(own) for old in set(pending)):
                done.append(Barrier())
                pending = []
            done.append(statement)
            pending = pending + own
        return (*done, Barrier()) if pending else tuple(done)

    return placed(body, [])
