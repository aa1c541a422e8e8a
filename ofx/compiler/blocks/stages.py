"""One step of a stencil as stages over tiles: what each computes, where its fields lie, and how far it reaches."""

from collections import defaultdict
from typing import NamedTuple

from ofx.compiler.blocks.stencils import Neighbour, Stencil
from ofx.core.ir import scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Load, Scalar


class Home(NamedTuple):
    """A tile with a plane for each of a field's components. One that `alternates` has each twice: old and new."""

    dtype: DType
    components: int
    alternates: bool
    is_on_grid: bool = True

    @property
    def planes(self) -> int:
        return self.components * (1 + self.alternates)


class Stages:
    """`levels` lists the fields that each stage computes. `iteration` is the slot of the loop's counter."""

    def __init__(self, stencil: Stencil, iteration: int) -> None:
        self.stencil, self.iteration = stencil, iteration
        self.nodes = {field: in_order(values) for field, values in stencil.values.items()}
        self.reads = {field: [x for x in nodes if isinstance(x, Neighbour)] for field, nodes in self.nodes.items()}
        self.levels = self._levels()
        self.homes: list[Home] = []
        # The home of each field, and of each constant that is brought into a tile, with a field that reads it.
        self.home_of: dict[int, int] = {}
        self.constants: dict[Load, tuple[int, int]] = {}
        self._place_fields()
        for field, nodes in self.nodes.items():
            for load in nodes:
                if isinstance(load, Load) and load not in self.constants and self._is_worth_a_tile(load, field):
                    self.constants[load] = len(self.homes), field
                    self.homes.append(Home(load.dtype, 1, False))
        self.reach = self._reach()
        # What each step reads from memory all the same, for each point.
        loads = {x for nodes in self.nodes.values() for x in nodes if isinstance(x, Load) and x not in self.constants}
        self.step_bytes = sum(load.dtype.itemsize for load in loads if len(load.axes) == len(stencil.grid))

    def _levels(self) -> list[list[int]]:
        """Each as early as it can be, except that carries wait for the end, where they share their work."""
        level: dict[int, int] = {}
        for field, reads in self.reads.items():
            level[field] = max((level.get(read.field, -1) + 1 for read in reads), default=0)
        needed, last = {read.field for reads in self.reads.values() for read in reads}, max(level.values())
        levels: list[list[int]] = [[] for _ in range(last + 2)]
        for field, number in level.items():
            levels[number if field in needed else last if self.stencil.fields[field].dims else last + 1].append(field)
        return list(filter(None, levels))

    def _place_fields(self) -> None:
        """A carry is overwritten once only its own point still needs it. An intermediate's tile is used again."""
        stencil, level_of = self.stencil, {field: at for at, level in enumerate(self.levels) for field in level}
        last_read: dict[int, float] = defaultdict(lambda: -1)
        for field, reads in self.reads.items():
            for read in reads:
                last_read[read.field] = max(last_read[read.field], level_of[field] + any(read.shift) / 2)

        def home(field: int, alternates: bool) -> Home:
            own = stencil.fields[field]
            return Home(scalar.storage_dtype(own.type.dtype), own.components, alternates, bool(own.dims))

        for old, new in enumerate(range(stencil.carries, 2 * stencil.carries)):
            self.home_of[old] = self.home_of[new] = len(self.homes)
            self.homes.append(home(old, last_read[old] > level_of[new]))
        free_after: dict[int, float] = {}
        for field in (field for level in self.levels for field in level if field not in self.home_of):
            spare = [at for at, end in free_after.items() if end < level_of[field]]
            place = next((at for at in spare if self.homes[at] == home(field, False)), len(self.homes))
            self.homes[place : place + 1] = [home(field, False)]
            self.home_of[field], free_after[place] = place, max(last_read[field], level_of[field])

    def _is_worth_a_tile(self, load: Load, field: int) -> bool:
        """Whether it varies along the lines of the grid, and is the same in every step."""
        varies = not load.axes.isdisjoint(self.stencil.fields[field].axes[-1:])
        return varies and not any(self.changes(node) for node in in_order([load]))

    def changes(self, node: Node) -> bool:
        return isinstance(node, Neighbour) or (isinstance(node, Load) and node.slot == self.iteration)

    def _reach(self) -> list[tuple[int, int]]:
        """Along each axis, how many points before and after its own a point needs for one step."""
        reach = []
        for axis in range(len(self.stencil.grid)):
            needs: dict[int, set[int]] = defaultdict(set)
            needs.update({field: {0} for field in range(self.stencil.carries, 2 * self.stencil.carries)})
            for field, reads in reversed(self.reads.items()):
                for read in (read for read in reads if read.shift):
                    needs[read.field].update(place + read.shift[axis] for place in needs[field])
            places = set().union(*needs.values())
            reach.append((-min(places), max(places)))
        return reach

    def values(self, level: list[int]) -> list[Scalar]:
        return [value for field in level for value in self.stencil.values[field]]
