"""Running kernels of the loop IR and the tile IR in NumPy, so that passes are tested without a card.

It raises where a card would only go wrong: at an access out of bounds, at a missing barrier, and where blocks meet.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ofx.core.ir.index import Axis, Digit, Dynamic, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Apply, Const, InRange, Load, Position
from ofx.kernel import reference
from ofx.kernel.loop_ir import Kernel, Loop, LoopResult, Nest, Reduce, Store, Total, identity
from ofx.kernel.sweep_ir import Lowest, Sweep
from ofx.kernel.tile_ir import Barrier, BlockProgram, Contraction, Dot, For, If, While


class KernelFault(Exception):
    """The kernel breaks a rule of its IR."""


def run(nest: Nest, buffers: Sequence[np.ndarray]) -> None:
    """Runs `nest` on the bytes of `buffers`, which it updates."""
    arrays = [buffer.view(dtype) for buffer, dtype in zip(buffers, nest.slots, strict=True)]
    with np.errstate(all="ignore"):
        if not isinstance(nest, BlockProgram):
            return _Stage(nest, arrays, {}).run()
        writers = [np.full(len(array), -1) for array in arrays]
        for number in range(nest.block.extent):
            _Block(nest, arrays, writers, number).run(nest.body)


class _Stage:
    """Computes all points at once. Each axis that is not `fixed` is a dimension of every value."""

    def __init__(self, root: Any, arrays: Sequence[np.ndarray], fixed: dict[Node, Any]) -> None:
        self.root, self.arrays, self.values = root, arrays, dict(fixed)
        nodes = in_order([root])
        serial = {node.counter for node in nodes if isinstance(node, Loop)}
        own = (*root.rows, *root.columns) if isinstance(root, Kernel) else ()
        own = (root.row, root.split, root.tap) if isinstance(root, Contraction) else own
        own = (root.split,) if isinstance(root, Sweep) else own
        found = dict.fromkeys([*own, *(node for node in nodes if isinstance(node, Axis))])
        self.axes = [axis for axis in found if axis not in fixed and axis not in serial]
        for place, axis in enumerate(self.axes):
            self.values[axis] = np.arange(axis.extent).reshape(-1, *[1] * (len(self.axes) - place - 1))
        # The slot and the elements of each access, and whether it writes.
        self.accesses: list[tuple[int, np.ndarray, bool]] = []

    def run(self) -> None:
        if isinstance(self.root, Contraction):
            for total in self.root.totals:
                self._total(total, [self.root.row])
            return self._store(self.root.stores)
        if isinstance(self.root, Sweep):
            return self._store(self.root.stores)
        for each in self.root.passes:
            for total in each.totals:
                self._total(total, self.root.rows)
            self._store(each.stores)
        for loop in self.root.loops:
            self.value(loop)
        self._store(self.root.stores)

    def value(self, root: Node) -> Any:
        for node in in_order([root], lambda node: node in self.values or isinstance(node, Loop)):
            if node not in self.values:
                self.values[node] = self._compute(node)
        return self.values[root]

    def _compute(self, node: Node) -> Any:
        values = self.values
        match node:
            case Const():
                return np.asarray(node.value)
            case Index():
                return np.asarray(sum((values[atom] * weight for atom, weight in node.terms), node.offset))
            case Digit():
                quotient = values[node.number] // node.divisor
                return quotient % node.modulus if node.modulus else quotient
            case Dynamic():
                return values[node.value].astype(np.int64)
            case Position():
                return values[node.index].astype(node.dtype)
            case InRange():
                return np.asarray((values[node.index] >= 0) & (values[node.index] < node.size))
            case Apply():
                return reference.apply(node.operation, [values[x] for x in node.operands], node.dtype)
            case Load():
                offset, wanted = np.broadcast_arrays(values[node.offset], values[node.guard] if node.guard else True)
                result = np.ones(offset.shape, node.dtype)  # Not zero, which nothing may count on.
                result[wanted] = self.arrays[node.slot][self._checked(node.slot, offset[wanted], False)]
                return result
            case Lowest():
                return self._lowest(node)
            case Reduce():
                return self._fold(node.operation, values[node.value], node.columns)
            case Dot() if isinstance(self.root, Contraction) and self.root.split.extent * self.root.tap.extent > 1:
                return self._dot_in_parts(node)
            case Dot():
                left, right = self._factors(node)
                return self._fold("add", left * right, [node.depth])
            case Loop():
                return self._loop(node)
            case LoopResult():
                return values[node.loop][node.position]
        raise KernelFault(f"{node} is used outside the loop that gives it a value.")

    def _factors(self, dot: Dot) -> list[np.ndarray]:
        given = [self.values[x].astype(dot.right.dtype) for x in dot.inputs]
        return [x.view(dtype).astype(dot.dtype) for x, dtype in zip(given, dot.factor_dtypes)]

    def _dot_in_parts(self, dot: Dot) -> np.ndarray:
        """The first split gets all the terms."""
        nest, taps = self.root, []
        left, right = self._factors(dot)
        moved = dot.depth if nest.has_result_for_each_tap else nest.row
        left, steps = np.broadcast_arrays(left, self.values[moved])
        for tap in range(nest.tap.extent):
            later = np.roll(left, -tap * nest.spacing, self.axes.index(moved))
            is_wanted = (steps + tap * nest.spacing < moved.extent) & (self.values[nest.tap] == tap)
            taps.append(self._fold("add", np.where(is_wanted, later * right, 0), [dot.depth]))
        sums = np.where(self.values[nest.split] == 0, sum(taps), 0)
        return sums if nest.has_result_for_each_tap else self._fold("add", sums, [nest.tap])

    def _fold(self, operation: str, value: np.ndarray, axes: Sequence[Axis]) -> np.ndarray:
        shape = [axis.extent if axis in axes else 1 for axis in self.axes]
        whole = np.broadcast_to(value, np.broadcast_shapes(value.shape, shape))
        places = tuple(place for place, axis in enumerate(self.axes) if axis in axes)
        start = identity(operation, value.dtype).value
        if isinstance(self.root, Sweep) and self.root.streamed in axes:
            whole = np.where(self._is_in_part(), whole, start)
        return np.asarray(reference.function_of(operation).reduce(whole, places, value.dtype, None, True, start))

    def _is_in_part(self) -> np.ndarray:
        return self.values[self.root.streamed] // self.root.part == self.values[self.root.split]

    def _lowest(self, node: Lowest) -> np.ndarray:
        """A part that has too few lines is filled up with the highest key."""
        keys, is_in_part = np.broadcast_arrays(self.values[node.value], self._is_in_part())
        keys, along = np.where(is_in_part, keys, identity("min", keys.dtype).value), self.axes.index(node.columns[0])
        order = np.lexsort((keys, keys == keys, ~is_in_part), along)
        places = np.zeros([1] * keys.ndim, int) + self.values[node.place.as_index()]
        positions = np.take_along_axis(order, places, along)
        return np.take_along_axis(keys, positions, along) if node.operation == "key" else positions.astype(node.dtype)

    def _loop(self, loop: Loop) -> list[np.ndarray]:
        carried = [self.value(initial) for initial in loop.initial]
        for iteration in range(loop.counter.extent):
            self.values.update(zip(loop.carries, carried))
            self.values[loop.counter] = np.asarray(iteration)
            carried = [self.value(updated) for updated in loop.updated]
            self._store(loop.stores)
            self.values = {node: value for node, value in self.values.items() if loop.counter not in node.axes}
        return carried

    def _checked(self, slot: int, elements: np.ndarray, writes: bool) -> np.ndarray:
        if elements.size and not 0 <= elements.min() <= elements.max() < len(self.arrays[slot]):
            raise KernelFault(f"Slot {slot} has no element {elements.min()} or {elements.max()}.")
        self.accesses.append((slot, elements, writes))
        return elements

    def _store(self, stores: Sequence[Store]) -> None:
        parts = [(self.value(x.offset), self.value(x.value), self.value(x.guard) if x.guard else True) for x in stores]
        for store, part in zip(stores, parts):
            # An update that is the same at many points is made by each of them.
            points = np.empty([axis.extent for axis in self.axes] if store.combine else [], bool)
            offset, value, wanted, _ = np.broadcast_arrays(*part, points)
            elements = self._checked(store.slot, offset[wanted], True)
            if store.combine in (None, "set"):
                self.arrays[store.slot][elements] = value[wanted]
            else:
                reference.function_of(store.combine).at(self.arrays[store.slot], elements, value[wanted])

    def _total(self, total: Total, rows: Sequence[Axis]) -> None:
        """The first split gets all the rows."""
        offset, sums = self.value(total.offset), self._fold("add", self.value(total.value), rows)
        array = self.arrays[total.slot]
        array[: self.root.splits * total.stride] = 0
        offset, sums = np.broadcast_arrays(offset, sums)
        array[offset] = sums


class _Block:
    """One block of a program. `writers` has, for each element of each buffer, the block that wrote it."""

    def __init__(self, nest: BlockProgram, arrays: list[np.ndarray], writers: list[np.ndarray], number: int) -> None:
        shared = np.full(nest.shared_bytes, 0xFF, np.uint8)
        self.arrays = [*arrays, *(shared[tile.start : tile.end].view(tile.dtype) for tile in nest.tiles)]
        self.starts = {tile.slot: tile.start for tile in nest.tiles}
        self.writers, self.number = writers, number
        self.fixed: dict[Node, Any] = {nest.block: np.asarray(number)}
        # The bytes that were read and written since the last barrier: of each buffer by its slot, and shared.
        self.touched: list[tuple[int | None, np.ndarray, bool]] = []

    def run(self, statements: Sequence[Node]) -> None:
        for statement in statements:
            match statement:
                case Barrier():
                    self.touched.clear()
                case For():
                    for iteration in range(statement.counter.extent):
                        self.fixed[statement.counter] = np.asarray(iteration)
                        self.run(statement.body)
                case While():
                    while self._holds(statement.condition):
                        self.run(statement.body)
                case If():
                    self.run(statement.body if self._holds(statement.condition) else statement.otherwise)
                case _:
                    (stage := _Stage(statement, self.arrays, self.fixed)).run()
                    self._note(stage)

    def _holds(self, condition: Node) -> bool:
        value = (stage := _Stage(condition, self.arrays, self.fixed)).value(condition)
        self._note(stage)
        return bool(value)

    def _note(self, stage: _Stage) -> None:
        new = []
        for slot, elements, writes in stage.accesses:
            itemsize, space = self.arrays[slot].itemsize, None if slot in self.starts else slot
            if space is not None:
                if not np.isin(self.writers[slot][elements], (-1, self.number)).all():
                    raise KernelFault(f"Block {self.number} uses elements of slot {slot} that another wrote.")
                if writes:
                    self.writers[slot][elements] = self.number
            touched = np.add.outer(np.unique(elements) * itemsize + self.starts.get(slot, 0), range(itemsize))
            for other_space, other, other_writes in self.touched:
                if space == other_space and (writes or other_writes) and np.isin(touched, other).any():
                    raise KernelFault(f"A barrier is missing before this use of slot {slot}.")
            new.append((space, touched, writes))
        self.touched += new
