"""Kernel IR: one fused loop nest, the same for every target.

    for each point of `rows`, in parallel:
        for each of `passes`, in order:
            for each point of `columns`, in parallel:
                update the pass's reductions and totals, and do its stores
        run `loops`, and do `stores`

An elementwise kernel has only rows and stores. Values are expressions from `ofx.core.ir.scalar`, plus the
nodes defined here; `node.axes` tells at which level of the nest one can be computed. Which axis runs
along vector lanes or threads is the backend's choice, made from the strides of the loads and stores.

Buffers are numbered slots, so identical layers give the identical `Kernel`. A slot that is written may be
the same memory as one that is read, but only in a kernel without passes or loops, and only element for
element: a point's loads must all come before its stores.
"""

import math
from collections.abc import Sequence
from functools import cached_property

from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import Axis, Index, flatten, unflatten
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import TRUE, Const, Load, Scalar
from ofx.core.ir.types import Shape


def extents(axes: Sequence[Axis]) -> Shape:
    return tuple(axis.extent for axis in axes)


def position(axes: Sequence[Axis]) -> Index:
    """The row-major position of a point of `axes`."""
    return flatten([axis.as_index() for axis in axes], extents(axes))


def spread(index: Index, axes: Sequence[Axis]) -> dict[Axis, Index]:
    """Each of `axes` at the row-major position `index` among them."""
    return dict(zip(axes, unflatten(index, extents(axes))))


def identity(operation: str, dtype: DType) -> Const:
    """What a reduction by `operation` starts from."""
    return scalar.const(dtypes.identity(operation, dtype), dtype)


class Store(Node):
    """Writes `value` to element `offset` of buffer `slot`, where `guard` holds.

    With `combine` (add, mul, max, min, or set), many points may write one element. Each then folds its
    value into what is there, in any order; for set, any one of them wins. Unless it is set, the dtype is
    32 or 64 bits wide. A kernel with such a store has no passes, and no other unless a backend
    has written it out.
    """

    slot: int
    offset: Index
    value: Scalar
    guard: Scalar | None
    combine: str | None

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.offset, self.value) + (() if self.guard is None else (self.guard,))

    def only_where(self, *conditions: Scalar) -> "Store":
        guard = scalar.all_of(*conditions, self.guard or TRUE)
        return Store(self.slot, self.offset, self.value, None if guard is TRUE else guard, self.combine)


class Reduce(Scalar):
    """`value` combined over all the kernel's columns, in any order. Later passes and `Kernel.stores` may use it.

    `operation` is add, mul, max, min, and, or or xor; `identity` gives its starting value.
    """

    dtype: DType
    operation: str
    value: Scalar
    columns: tuple[Axis, ...]

    def complete(self) -> None:
        super().complete()
        self.axes = self.axes.difference(self.columns)

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.value,)


def needs_a_pass(node: Node) -> bool:
    return any(isinstance(part, Reduce) for part in in_order([node]))


class Total(Node):
    """Sums a float32 or float64 `value` down the rows, separately for each column.

    The backend deals the rows into `Kernel.splits` splits as it likes, and writes the sum over split `s`
    to element `s * stride + offset` of `slot`: zero if the split is empty. A later kernel adds the splits.
    """

    slot: int
    offset: Index
    stride: int
    value: Scalar

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.offset, self.value)


class Carry(Scalar):
    """The value that the loop over `counter` carries at `position`. It may differ along the axes `varying`."""

    dtype: DType
    counter: Axis
    position: int
    varying: frozenset[Axis]

    def complete(self) -> None:
        super().complete()
        self.axes = self.varying | {self.counter}


class Loop(Node):
    """A serial loop that each point runs by itself, and that may nest. It holds no `Reduce`.

    `carries` start as `initial`. Each iteration does `stores`, then all carries become `updated` at once.
    """

    counter: Axis
    carries: tuple[Carry, ...]
    initial: tuple[Scalar, ...]
    updated: tuple[Scalar, ...]
    stores: tuple[Store, ...]

    def complete(self) -> None:
        super().complete()
        self.axes = self.axes - {self.counter}

    def find_inputs(self) -> tuple[Node, ...]:
        return (*self.carries, *self.initial, *self.updated, *self.stores)


class LoopResult(Scalar):
    """A carry's value after the last iteration."""

    dtype: DType
    loop: Loop
    position: int

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.loop,)


class Pass(Node):
    """One sweep over the columns of a row."""

    reductions: tuple[Reduce, ...]
    stores: tuple[Store, ...]
    totals: tuple[Total, ...]

    def find_inputs(self) -> tuple[Node, ...]:
        return (*self.reductions, *self.stores, *self.totals)


class Nest(Node):
    """The loops of one kernel, of any kind."""

    @cached_property
    def nodes(self) -> list[Node]:
        """Everything in the kernel, each node after its inputs."""
        return in_order(self.inputs)

    @cached_property
    def slots(self) -> list[DType]:
        """The element type of each buffer."""
        found = {node.slot: node.dtype for node in self.nodes if isinstance(node, Load)}
        found |= {node.slot: node.value.dtype for node in self.nodes if isinstance(node, Store | Total)}
        return [found[slot] for slot in range(len(found))]

    @cached_property
    def written_slots(self) -> frozenset[int]:
        stores = (node for node in self.nodes if isinstance(node, Store | Total))
        return frozenset(store.slot for store in stores if store.slot < len(self.slots))

    @cached_property
    def needs_wide_indices(self) -> bool:
        """Whether 32-bit index arithmetic could overflow, with room left for a schedule to step past the end."""
        reaches = [abs(node.offset) + node.high - node.low for node in self.nodes if isinstance(node, Index)]
        return max(self.counted_points, *reaches, 0) >= 2**31 - 2**24

    @property
    def aliased_slots(self) -> frozenset[int]:
        """The slots that may be the same memory as another, because the kernel may work in place."""
        return frozenset()

    @property
    def may_never_end(self) -> bool:
        """Whether it has a loop that runs until its data says so, and so must not be run unless it is asked for."""
        return False

    @property
    def counted_points(self) -> int:
        """How far a schedule may count, besides the indices."""
        return 0


class Kernel(Nest):
    """The nest above. Axes are listed outermost first, none has an extent under 2, and there may be none."""

    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    passes: tuple[Pass, ...]
    loops: tuple[Loop, ...]
    stores: tuple[Store, ...]
    splits: int

    def find_inputs(self) -> tuple[Node, ...]:
        return (*self.passes, *self.loops, *self.stores)

    @property
    def aliased_slots(self) -> frozenset[int]:
        return frozenset(() if self.passes or self.loops else range(len(self.slots)))

    @property
    def has_reductions(self) -> bool:
        return any(each.reductions for each in self.passes)

    @property
    def has_totals(self) -> bool:
        return any(each.totals for each in self.passes)

    @property
    def row_count(self) -> int:
        return math.prod(extents(self.rows))

    @property
    def column_count(self) -> int:
        return math.prod(extents(self.columns))

    @property
    def counted_points(self) -> int:
        return self.row_count * self.column_count
