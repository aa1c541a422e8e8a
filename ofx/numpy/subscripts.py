"""What `x[index]` and `x.at[index]` mean."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ofx import lax
from ofx.core.debug import errors
from ofx.core.ir import dtypes
from ofx.core.ir.sizes import Size, SymbolicSize, as_size, slice_bounds, steps_within
from ofx.core.ir.types import Shape
from ofx.core.runtime.config import config
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, constant
from ofx.core.tracing.batching import on_each_element
from ofx.core.tracing.primitive import Tracer
from ofx.lax.operands import cast, cast_input, fitting, index_dtype
from ofx.lax.out_sharding import laid_out
from ofx.lax.primitives import elementwise
from ofx.lax.primitives.bounds_check import check_index
from ofx.lax.primitives.gather_scatter import GatherScatterMode, filler
from ofx.lax.primitives.indexing import Places, clamped, in_bounds, wrapped
from ofx.lax.primitives.movement import dilated
from ofx.numpy import arithmetic
from ofx.numpy.creation import asarray
from ofx.numpy.promotion import operand

PASSES_INDICES_ON = ("",)  # See `check_index`.
_COMBINE: dict[str, Callable[[Array, Array], Array]] = {"add": lax.add, "mul": lax.mul, "max": lax.max, "min": lax.min}


def _classified(item: Any) -> Any:
    """One entry of an index as None, an ellipsis, a slice, a Python integer, a NumPy array or an integer Array."""
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if isinstance(item, list | tuple | range):
        item = asarray(item, None if len(item) else int)
    if isinstance(item, Array):
        if item.dtype == dtypes.bool_ and isinstance(item, Tracer):
            raise errors.NonConcreteBooleanIndexError(
                f"Indexing by the traced mask {item.type} would give a shape that depends on data. Use where instead."
            )
        if item.dtype == dtypes.bool_:
            return np.asarray(item)
    elif isinstance(item, np.ndarray | np.generic | bool):
        item = np.asarray(item)
    elif hasattr(item, "__index__"):
        return as_size(item)
    if isinstance(item, Array | np.ndarray) and item.dtype in dtypes.SMALL_INTEGERS:
        return item.astype(dtypes.int32)
    if not isinstance(item, Array | np.ndarray) or item.dtype.kind not in "biu":
        described = item.dtype if hasattr(item, "dtype") else type(item).__name__
        raise errors.DTypeError(f"An index is made of integers, slices, masks, None and `...`, but got {described}.")
    return int(item) if isinstance(item, np.ndarray) and not item.ndim and item.dtype != bool else item


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool


def _entries(index: Any, shape: Shape) -> list[Any]:
    """The index with an entry for each axis, or None for a new one. An ellipsis stays, since it separates arrays."""
    items = [_classified(item) for item in (index if isinstance(index, tuple) else (index,))]
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    used = sum(item.ndim if _is_mask(item) else item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexError("An index can have only one `...`.")
    if used > len(shape):
        raise IndexError(f"Too many indices: an array of shape {shape} was indexed along {used} axes.")
    rest = ellipses[0] if ellipses else len(items)
    items[rest:rest] = [slice(None)] * (len(shape) - used)
    return items


class _Run(NamedTuple):
    """Rising positions along an axis. Unlike those of a `range`, they may be symbolic."""

    start: Size
    length: Size
    step: int = 1


class Selection:
    """The elements that an index picks from an array of `shape`.

    Slices and Python integers cut out a box. Traced integers move the box, and arrays of integers pick from it.
    """

    def __init__(self, shape: Shape, index: Any, mode: Any = None, wrap: bool = True) -> None:
        self.mode = None if mode is None else GatherScatterMode.from_any(mode)
        self.wrap = wrap
        entries = _entries(index, shape)
        self.uses_arrays = any(_is_mask(item) or getattr(item, "ndim", 0) for item in entries)
        # The array's shape, with an axis of size one for each 0-d mask.
        self.whole = list(shape)
        # The box, as rising positions along each axis, and the axes along which it is read backwards.
        self.ranges: list[_Run] = []
        self.reversed: list[int] = []
        self.picks: dict[int, Array] = {}
        sizes: list[int] = []
        # Where each run of neighbouring picks starts: among the result's axes, and among the array's.
        runs: list[tuple[int, int]] = []
        picking = False
        for item in entries:
            if item is None:
                sizes.append(1)
            elif type(item) is slice:
                sizes.append(self._add_slice(item))
            elif item is not Ellipsis:
                if not picking:
                    runs.append((len(sizes), len(self.ranges)))
                (self._add_mask if _is_mask(item) else self._add_pick)(item)
            picking = not (item is None or item is Ellipsis or type(item) is slice)
        # The arrays' axes stand where the arrays did if those are neighbours, and otherwise come first.
        position, self.axes_before = runs[0] if len(runs) == 1 else (0, 0)
        self.picked: Shape = ()
        if self.uses_arrays:
            try:
                self.picked = lax.broadcast_shapes(*[pick.shape for pick in self.picks.values()])
            except errors.ShapeError:
                types = [pick.type for pick in self.picks.values()]
                raise IndexError(f"The index arrays {types} do not broadcast.") from None
        self.shape = (*sizes[:position], *self.picked, *sizes[position:])

    def _add_slice(self, item: slice) -> int:
        axis = len(self.ranges)
        try:
            start, stop, step = slice_bounds(item, self.whole[axis])
        except errors.TracerIntegerConversionError:
            message = f"{item} has a traced bound, so its size is not known. Use lax.dynamic_slice."
            raise errors.TracedSliceError(message) from None
        length = steps_within(stop - start if step > 0 else start - stop, abs(step))
        if length in (0, 1):
            start, step = start * length, 1
        elif step < 0:
            start, step = start + 1 - dilated(length, -step), -step
            self.reversed.append(axis)
        self.ranges.append(_Run(start, length, step))
        return length

    def _add_mask(self, mask: np.ndarray) -> None:
        axis = len(self.ranges)
        if not mask.ndim:
            self.whole.insert(axis, 1)
        covered = tuple(self.whole[axis : axis + mask.ndim])
        # As in NumPy, an empty axis of a mask fits any.
        if any(size not in (0, other) for size, other in zip(mask.shape, covered)):
            raise IndexError(f"A mask of shape {mask.shape} does not match the axes of sizes {covered} it indexes.")
        for positions in np.atleast_1d(mask).nonzero():
            self._add_pick(positions)

    def _add_pick(self, item: Any) -> None:
        axis = len(self.ranges)
        size = self.whole[axis]
        if type(item) in (int, SymbolicSize):
            if (-size if self.wrap else 0) <= item < size:
                item += size * (item < 0)
                if not self.uses_arrays:
                    self.ranges.append(_Run(item, 1))
                    return
            elif self.mode is None and self.wrap and not config.clamp_python_indices:
                raise errors.OutOfBoundsError(f"index {item} is out of bounds for axis {axis} with size {size}")
            item = np.asarray(max(-size - 1, min(item, size))) if type(size) is int else asarray(item)
        if self.mode is None:
            check_index(item, -size * self.wrap, size - 1, f"axis {axis} with size {size}")
        if isinstance(item, np.ndarray) and type(size) is not int:
            item = asarray(item)
        if isinstance(item, np.ndarray):
            item = item.astype(np.int64)
            item = constant(np.clip(item + size * (self.wrap & (item < 0)), -1, size), index_dtype(size))
        elif self.wrap:
            item = wrapped(item, size)
        self.picks[axis] = clamped(item, size) if self.mode is GatherScatterMode.CLIP else item
        self.ranges.append(_Run(0, size if self.uses_arrays else 1))

    def _corner(self) -> list[Any]:
        moves = {} if self.uses_arrays else self.picks
        return [moves.get(axis, positions.start) for axis, positions in enumerate(self.ranges)]

    def _spans(self) -> list[int]:
        return [dilated(positions.length, positions.step) for positions in self.ranges]

    def _cut(self, x: Array, strided: bool = True) -> Array:
        """The box, or without `strided` all the elements that it spans."""
        starts, spans = self._corner(), self._spans()
        if self.picks and not self.uses_arrays:
            x, starts = lax.dynamic_slice(x, starts, spans, allow_negative_indices=False), [0] * x.ndim
        strides = [positions.step for positions in self.ranges] if strided else None
        return lax.slice(x, starts, list(map(operator.add, starts, spans)), strides)

    def _places(self) -> tuple[Places, tuple[int, ...]]:
        """What the arrays pick from the box, and the order that turns a gather's axes into the result's."""
        indices = [basics.broadcast_to(pick, self.picked) for pick in self.picks.values()]
        count, before = len(self.picked), self.axes_before
        rank = count + len(self.ranges) - len(indices)
        order = *range(count, count + before), *range(count), *range(count + before, rank)
        return Places(tuple([run.length for run in self.ranges]), indices, tuple(self.picks)), order

    def _fits(self) -> Array:
        return in_bounds(list(self.picks.values()), [self.whole[axis] for axis in self.picks])

    def read(self, x: Array, fill_value: Any = None) -> Array:
        fills = self.picks and self.mode is GatherScatterMode.FILL_OR_DROP
        if self.picks and x.size == 0:
            if not fills and 0 not in self.shape:
                raise IndexError(f"Cannot pick elements from the empty array {x.type}.")
            return basics.broadcast_to(filler(fill_value, x.dtype), self.shape)
        box = lax.rev(self._cut(lax.reshape(x, self.whole)), self.reversed)
        if self.uses_arrays:
            places, order = self._places()
            picked = places.read_or(box, filler(fill_value, x.dtype)) if fills else places.read(box)
            box = basics.transpose(picked, order)
        elif fills:
            box = elementwise.choose_p.bind(self._fits(), box, filler(fill_value, x.dtype))
        return lax.reshape(box, self.shape)

    def write(self, x: Array, values: Array, combine: str) -> Array:
        """`x` with `values`, which have its dtype, combined into the selected elements."""
        surplus = max(values.ndim - len(self.shape), 0)
        values = basics.broadcast_to(lax.squeeze(values, range(surplus)), self.shape)
        if 0 in (x.size, values.size):
            return x
        whole, sizes = lax.reshape(x, self.whole), [run.length for run in self.ranges]
        if self.uses_arrays:
            places, order = self._places()
            gathered = [*self.picked, *(size for axis, size in enumerate(sizes) if axis not in self.picks)]
            updates = basics.transpose(lax.reshape(values, [gathered[axis] for axis in order]), basics.inverse(order))
            box = lax.rev(places.write(lax.rev(self._cut(whole), self.reversed), updates, combine), self.reversed)
        else:
            box = lax.rev(lax.reshape(values, sizes), self.reversed)
            if combine != "set":
                box = _COMBINE[combine](self._cut(whole), box)
            if self.picks and self.mode in (None, GatherScatterMode.FILL_OR_DROP):
                box = elementwise.choose_p.bind(self._fits(), box, self._cut(whole))
        return lax.reshape(self._paste(whole, box), x.shape)

    def _paste(self, x: Array, box: Array) -> Array:
        if any(positions.step > 1 for positions in self.ranges):
            gaps = [(0, 0, positions.step - 1) for positions in self.ranges]
            own, spread = lax.pad(lax.full(box.shape, True), False, gaps), lax.pad(box, basics.zero_like(box), gaps)
            box = elementwise.choose_p.bind(own, spread, self._cut(x, strided=False))
        if box.shape == x.shape:
            return box
        return lax.dynamic_update_slice(x, box, self._corner(), allow_negative_indices=False)


def getitem(x: Array, index: Any) -> Array:
    return Selection(x.shape, index).read(x)


class Indexer:
    """`x.at[index]`, which `Array.at` explains."""

    __slots__ = ("array", "index")

    def __init__(self, array: Array, index: Any = ()) -> None:
        self.array, self.index = array, index

    def __getitem__(self, index: Any) -> "Indexer":
        return Indexer(self.array, index)

    def _select(
        self,
        mode: Any = None,
        wrap_negative_indices: bool = True,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
    ) -> Selection:
        return Selection(self.array.shape, self.index, mode, wrap_negative_indices)

    def _write(self, values: Any, combine: str, out_sharding: Any = None, **options: Any) -> Array:
        x = self.array
        values = asarray(values) if isinstance(values, list | tuple) or hasattr(values, "__jax_array__") else values
        values = cast_input(values, x.dtype, x.weak_type)
        return laid_out(self._select(**options).write(x, values, combine), out_sharding)

    def get(self, *, fill_value: Any = None, out_sharding: Any = None, **options: Any) -> Array:
        """`x[index]`. With `mode="fill"`, elements that are out of range are `fill_value`."""
        return laid_out(self._select(**options).read(self.array, fill_value), out_sharding)

    def set(self, values: ArrayLike, **options: Any) -> Array:
        """`x[index] = values`."""
        mask, x = self.index, self.array
        is_mask = isinstance(mask, Array) and mask.dtype == dtypes.bool_ and mask.shape == x.shape[: mask.ndim]
        if is_mask and np.ndim(values) == 0:
            # One value needs no count of the true elements, so the mask may be traced.
            spread = basics.broadcast_in_dim(mask, x.shape, tuple(range(mask.ndim)))
            values = cast_input(values, x.dtype, x.weak_type)
            return laid_out(basics.select(spread, values, x), options.get("out_sharding"))
        return self._write(values, "set", **options)

    def add(self, values: ArrayLike, **options: Any) -> Array:
        """`x[index] += values`."""
        return self._write(values, "add", **options)

    def subtract(self, values: ArrayLike, **options: Any) -> Array:
        """`x[index] -= values`."""
        return self._write(lax.neg(asarray(fitting(values, self.array.dtype), self.array.dtype)), "add", **options)

    def multiply(self, values: ArrayLike, **options: Any) -> Array:
        """`x[index] *= values`."""
        return self._write(values, "mul", **options)

    mul = multiply

    def _products(self, values: ArrayLike, **options: Any) -> Array:
        """For each element, the product of the values that go to it."""
        return Indexer(lax.full_like(self.array, 1), self.index).multiply(values, **options)

    def divide(self, values: ArrayLike, *, out_sharding: Any = None, **options: Any) -> Array:
        """`x[index] /= values`."""
        return laid_out(arithmetic.divide(self.array, self._products(values, **options)), out_sharding)

    def power(self, values: ArrayLike, *, out_sharding: Any = None, **options: Any) -> Array:
        """`x[index] **= values`."""
        return laid_out(arithmetic.power(self.array, self._products(values, **options)), out_sharding)

    def min(self, values: ArrayLike, **options: Any) -> Array:
        """`x[index] = minimum(x[index], values)`."""
        return self._write(values, "min", **options)

    def max(self, values: ArrayLike, **options: Any) -> Array:
        """`x[index] = maximum(x[index], values)`."""
        return self._write(values, "max", **options)

    def apply(self, func: Callable[[Array], Array], **options: Any) -> Array:
        """`x[index] = func(x[index])`, once for each time that an element is indexed."""
        counts = lax.full_like(self.array, 0, np.int32).at[self.index].add(1, **options)

        def again(turn: Array, x: Array) -> Array:
            [applied] = on_each_element(lambda element: [operand(func(element))], x)
            return lax.select(counts > turn, cast(applied, x.dtype, x.weak_type), x)

        return lax.fori_loop(0, counts.max(initial=0), again, self.array)
