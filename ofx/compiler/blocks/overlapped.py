"""The block program that takes overlapping patches of a stencil's grid through several steps."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ofx.compiler.blocks.patches import VECTOR, Patch, plane_size
from ofx.compiler.blocks.stages import Stages
from ofx.compiler.blocks.stencils import Field, Neighbour
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import ZERO, Axis, Index, Point, flatten, unflatten
from ofx.core.ir.interning import Node
from ofx.core.ir.scalar import TRUE, Load, Position, Scalar
from ofx.kernel.barriers import with_barriers
from ofx.kernel.loop_ir import Kernel, Store
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import BLOCK_THREADS, VECTOR_BYTES, BlockProgram, For, Statement, Tile


def overlapped(stages: Stages, patch: Patch, first_step: int) -> BlockProgram:
    """Its slots are the body's inputs, then the new carries, then the tiles, and some may be unused.

    In place of the iteration it takes a number `n`, and starts at iteration `first_step + n * patch.steps`.
    """
    return _Writer(stages, patch, first_step).program()


def _kernel(rows: Sequence[Axis], stores: Sequence[Store]) -> Kernel:
    return Kernel(tuple(axis for axis in rows if axis.extent > 1), (), (), (), tuple(stores), 1)


def _axes(extents: Sequence[int]) -> list[Axis]:
    return [Axis(f"r{number}", extent) for number, extent in enumerate(extents)]


class _Writer:
    """Every stage runs over the whole tile. What it makes of the halo is wrong a little further in after each step."""

    def __init__(self, stages: Stages, patch: Patch, first_step: int) -> None:
        self.stages, self.stencil, self.patch = stages, stages.stencil, patch
        self.block, self.step = Axis("block", patch.blocks), Axis("step", patch.steps)
        corner = unflatten(self.block.as_index(), patch.counts)
        self.origin = [number * core - before for number, core, before in zip(corner, patch.core, patch.before)]
        self.first_carry = stages.iteration + 1
        first_tile, start = self.first_carry + 2 * self.stencil.carries, 0
        self.tiles: list[Tile] = []
        for slot, home in enumerate(stages.homes, first_tile):
            size = patch.gap + home.planes * plane_size(home.is_on_grid, patch.points, patch.gap)
            self.tiles.append(Tile(slot, home.dtype, size, start))
            start = round_up(self.tiles[-1].end, 4 * VECTOR_BYTES)
        earlier = scalar.apply(
            "mul", Load(dtypes.int32, stages.iteration, ZERO, None), scalar.const(patch.steps, dtypes.int32)
        )
        self.iteration = scalar.apply(
            "add", earlier, scalar.from_index(self.step.as_index() + first_step, dtypes.int32)
        )

    def program(self) -> BlockProgram:
        carries, step = range(self.stencil.carries), tuple(map(self._stage, self.stages.levels))
        body: list[Statement] = list(self._clear_gaps())
        body += map(self._several_at_once, [*map(self._load, carries), *self._load_constants()])
        body += [For(self.step, step)] if self.patch.steps > 1 else step
        body += map(self._store, carries)
        return BlockProgram(self.block, tuple(self.tiles), with_barriers(body, self.tiles), False, frozenset())

    def _several_at_once(self, stage: Kernel) -> Kernel:
        """`stage` with several points to each of its own, so that a thread waits for all of their loads together."""
        options = [
            (count, axis)
            for axis in stage.rows
            for count in range(1, self.patch.loads_in_flight + 1)
            if axis.extent % (count * VECTOR if axis is stage.rows[-1] else count) == 0
        ]
        if not options:
            return stage
        count, axis = min(options, key=lambda x: (ceil_div(stage.row_count, x[0] * BLOCK_THREADS * VECTOR), x[0]))
        part = Axis(axis.name, axis.extent // count)
        copies = [Rewriter({axis: part.as_index() + start}) for start in range(0, axis.extent, part.extent)]
        rows = [part if row is axis else row for row in stage.rows]
        return _kernel(rows, [copy(store) for copy in copies for store in stage.stores])

    def _address(self, home: int, component: Index | int, at: Sequence[Index], step: Index | int) -> tuple[int, Index]:
        """Where a point of the tile is before `step`."""
        _, components, alternates, is_on_grid = self.stages.homes[home]
        plane = (ZERO + step) % 2 * components * alternates + component
        start = plane * plane_size(is_on_grid, self.patch.points, self.patch.gap) + self.patch.gap
        return self.tiles[home].slot, start + (flatten(at, self.patch.extents) if is_on_grid else ZERO)

    def _clear_gaps(self) -> Iterator[Kernel]:
        """No result depends on them, but subnormal numbers there would slow a CPU down."""
        patch = self.patch
        for tile, home in zip(self.tiles, self.stages.homes):
            if home.is_on_grid:
                plane, place = rows = _axes([home.planes + 1, patch.gap])
                offset = plane.as_index() * (patch.points + patch.gap) + place.as_index()
                yield _kernel(rows, [Store(tile.slot, offset, scalar.zero(home.dtype), None, None)])

    def _coordinates(self, at: Sequence[Index]) -> list[Index]:
        """Where points of the tile are on the grid. They may be off it, along an axis that does not wrap."""
        places = zip(at, self.origin, self.stencil.grid, self.stencil.is_periodic)
        return [(index + origin) % size if wraps else index + origin for index, origin, size, wraps in places]

    def _along_line(self, place: Index, scale: int, read: Callable[[Index], Scalar]) -> Scalar:
        """`read` at a `place` of the tile's lines, which have `scale` elements to a point.

        A line that wraps is read in runs, since a remainder would hide that those are contiguous.
        """
        place, length = place + self.origin[-1] * scale, self.stencil.grid[-1] * scale
        value = read(place)
        for turn in range(place.low // length, place.high // length + 1) if self.stencil.is_periodic[-1] else ():
            other = place - turn * length
            value = scalar.select(scalar.in_range(other, length), read(other), value) if turn else value
        return value

    def _transfer(self, field: Field, extents: Sequence[int]) -> tuple[list[Axis], Point, Index, Index, int]:
        """A nest over `extents` in the order of memory, whose last axis takes the components that follow the grid.

        Gives its axes, the indices of the others, the component, the place along the last, and the elements to a point.
        """
        shape, last = field.type.shape, field.dims[-1]
        scale, sizes = math.prod(shape[last + 1 :]), dict(zip(field.dims, extents))
        rows = _axes([*(sizes.get(dim, size) for dim, size in enumerate(shape[:last])), extents[-1] * scale])
        *outer, place = (axis.as_index() for axis in rows)
        others = [dim for dim in range(last) if dim not in field.dims]
        component = flatten([outer[dim] for dim in others], tuple(shape[dim] for dim in others)) * scale + place % scale
        return rows, tuple(outer), component, place, scale

    def _in_memory(self, field: Field, outer: Point, lines: Sequence[Index], place: Index) -> tuple[Index, Scalar]:
        """The offset of an element of `field` in one of the grid's `lines`, and whether there is one."""
        last, moved = field.dims[-1], dict(zip(field.dims, lines))
        at = [*(moved.get(dim, index) for dim, index in enumerate(outer)), place]
        shape = (*field.type.shape[:last], math.prod(field.type.shape[last:]))
        return flatten(at, shape), scalar.all_of(*map(scalar.in_range, at, shape))

    def _load(self, carry: int) -> Kernel:
        field, slot, dtype = self.stencil.fields[carry], self.first_carry + carry, self.stages.homes[carry].dtype
        if not field.dims:
            component = (rows := _axes([field.components]))[0].as_index()
            value = Load(dtype, slot, component, None)
            return _kernel(rows, [Store(*self._address(carry, component, (), 0), value, None, None)])
        rows, outer, component, place, scale = self._transfer(field, self.patch.extents)
        line = [outer[dim] for dim in field.dims[:-1]]

        def read(along: Index) -> Scalar:
            offset, exists = self._in_memory(field, outer, self._coordinates(line), along)
            return Load(dtype, slot, offset, None if exists is TRUE else exists)

        goal = self._address(carry, component, [*line, place // scale], 0)
        return _kernel(rows, [Store(*goal, self._along_line(place, scale, read), None, None)])

    def _store(self, carry: int) -> Kernel:
        field, patch, dtype = self.stencil.fields[carry], self.patch, self.stages.homes[carry].dtype
        if field.dims:
            rows, outer, component, place, scale = self._transfer(field, patch.core)
            line = [outer[dim] + before for dim, before in zip(field.dims[:-1], patch.before)]
            place, on_grid = place + patch.before[-1] * scale, [a + b for a, b in zip(line, self.origin)]
            offset, is_own = self._in_memory(field, outer, on_grid, place + self.origin[-1] * scale)
            at = [*line, place // scale]
        else:
            component = offset = (rows := _axes([field.components]))[0].as_index()
            at, is_own = [], scalar.in_range(self.block.as_index(), 1)
        value = Load(dtype, *self._address(carry, component, at, patch.steps), None)
        slot = self.first_carry + self.stencil.carries + carry
        return _kernel(rows, [Store(slot, offset, value, None, None).only_where(is_own)])

    def _load_constants(self) -> Iterator[Kernel]:
        rows = _axes(self.patch.extents)
        at = [axis.as_index() for axis in rows]
        for load, (home, reader) in self.stages.constants.items():

            def read(along: Index, load: Load = load, reader: int = reader) -> Scalar:
                return self._placing(reader, None, [*self._coordinates(at[:-1]), along])(load)

            yield _kernel(rows, [Store(*self._address(home, 0, at, 0), self._along_line(at[-1], 1, read), None, None)])

    def _stage(self, level: list[int]) -> Kernel:
        extents, strip = list(self.patch.extents), self.patch.strip
        if not self.stencil.fields[level[0]].dims:
            extents, strip = [], 1
        if strip > 1:
            extents[-2] //= strip
        rows, stores = _axes(extents), []
        for line, field in itertools.product(range(strip), level):
            at = [axis.as_index() for axis in rows]
            if strip > 1:
                at[-2] = at[-2] * strip + line
            place, home = self._placing(field, at, self._coordinates(at)), self.stages.home_of[field]
            for component, value in enumerate(self.stencil.values[field]):
                goal = self._address(home, component, at, self.step.as_index() + 1)
                stores.append(Store(*goal, place(value), None, None))
        return _kernel(rows, stores)

    def _placing(self, field: int, at: Sequence[Index] | None, coordinates: Sequence[Index]) -> Rewriter:
        """Puts what `field` is computed from at a point `at` of the tile. With none, constants come from memory."""
        stages, given = self.stages, dict(zip(self.stencil.fields[field].axes, coordinates))

        def place(old: Node, new: Any) -> Node:
            if isinstance(old, Position):
                return scalar.from_index(new.index, new.dtype)
            if isinstance(old, Neighbour):
                moved = [index + shift for index, shift in zip(at or (), old.shift)]
                step = self.step.as_index() + int(old.field >= self.stencil.carries)
                return Load(old.dtype, *self._address(stages.home_of[old.field], old.component, moved, step), None)
            if not isinstance(old, Load):
                return new
            if old.slot == stages.iteration:
                return self.iteration
            if at and old in stages.constants:
                return Load(old.dtype, *self._address(stages.constants[old][0], 0, at, 0), None)
            inside = [scalar.in_range(index, axis.extent) for axis, index in given.items() if axis in old.axes]
            guard = scalar.all_of(*inside, new.guard or TRUE)
            return Load(new.dtype, new.slot, new.offset, None if guard is TRUE else guard)

        return Rewriter(given, place)
