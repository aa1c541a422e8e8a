"""The tile IR: products with whatever is fused into them, and programs that one block runs on tiles in shared memory.

A `Contraction`, like a `Kernel`, says what is computed and not by whom. Launched by itself it is spread over a grid. As
a *stage* of a `BlockProgram` it is run by the threads of one block. Tiles are read and written through indices like any
buffer, so transposing, slicing, shifting and gathering them need no operations of their own.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, cast

from ofx.core.ir.dtypes import NARROW_FLOATS, DType
from ofx.core.ir.index import ZERO, Axis
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Apply, Load, Scalar, in_range
from ofx.kernel.loop_ir import Kernel, Nest, Store, Total
from ofx.kernel.sizes import ceil_div
from ofx.kernel.tiling import TEAM_ROWS, Staging, Tiling

# The most that a thread of a GPU loads or stores at once.
VECTOR_BYTES = 16
BLOCK_THREADS = 256
# The `split` or `tap` of a contraction that has none.
ONCE = Axis("once", 1)


class Dot(Scalar):
    """The sum of `left * right` along `depth`, in `dtype` and in any order. `left` is first given `right`'s dtype."""

    dtype: DType
    left: Scalar
    right: Scalar
    depth: Axis

    def complete(self) -> None:
        super().complete()
        self.axes = self.axes - {self.depth}

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.left, self.right)

    @property
    def factor_dtypes(self) -> tuple[DType, DType]:
        """What the left and the right operand are multiplied as."""
        return self.right.dtype, self.right.dtype


class OrderedDot(Dot):
    """Summed in an order that depends on the depth alone, so that any part of a product has the bits of the whole."""

    dtype: DType
    left: Scalar
    right: Scalar
    depth: Axis


class DotOfCodes(Dot):
    """Its operands are the bytes of 8-bit floats, whose dtypes are its `codings`."""

    dtype: DType
    left: Scalar
    right: Scalar
    depth: Axis
    codings: tuple[DType, DType]

    @property
    def factor_dtypes(self) -> tuple[DType, DType]:
        return self.codings


def dots_in(roots: Iterable[Node]) -> list[Dot]:
    return [node for node in in_order(roots) if isinstance(node, Dot)]


class Contraction(Nest):
    """Does `stores` at each point of `batch`, `row` and `column`.

    Their values are the *epilogue*: any expression of `Dot`s, which share one depth and one dtype. A dot's operands are
    the *prologue*: any expressions, the left one without `column` and the right one without `row`. Unless `exact`,
    float32 factors may be rounded to TensorFloat-32. Unless it is staged, the epilogue may work in place. If it is,
    it may have `totals`, with a split for each `TEAM_ROWS` rows.

    Only a staged one has a `split` or a `tap`. The depth is dealt into the parts of `split`, each with its own sums. At
    each `tap` the left operand is read `spacing` steps further on, so that one tile of it serves them all. If the
    stores' offsets have the tap, those steps are along the depth. If not, they go down the rows, and taps are summed.
    """

    batch: Axis
    row: Axis
    column: Axis
    stores: tuple[Store, ...]
    totals: tuple[Total, ...]
    exact: bool
    tiling: Tiling | Staging | None
    split: Axis
    tap: Axis
    spacing: int

    def find_inputs(self) -> tuple[Node, ...]:
        return (*self.stores, *self.totals)

    def replace(self, **changes: Any) -> "Contraction":
        return Contraction(*[changes.get(name, getattr(self, name)) for name in self.fields])

    @property
    def has_result_for_each_tap(self) -> bool:
        return any(self.tap in store.offset.axes for store in self.stores)

    @property
    def below_diagonal(self) -> Scalar:
        """Whether a point of a square result is on the diagonal or below it."""
        return in_range(self.row.as_index() - self.column.as_index(), self.row.extent)

    @property
    def is_triangular(self) -> bool:
        """Whether it stores nothing else, so that a schedule may leave out the tiles above."""
        is_square = self.row.extent == self.column.extent and not self.totals
        return is_square and all(store.guard is self.below_diagonal for store in self.stores)

    @cached_property
    def dots(self) -> list[Dot]:
        return dots_in(self.inputs)

    @cached_property
    def epilogue(self) -> list[Node]:
        """The nodes of the stores and totals, down to the dots."""
        return in_order(self.inputs, lambda node: isinstance(node, Dot))

    @cached_property
    def kept(self) -> Scalar:
        """What the epilogue needs of the first dot: the dot itself, unless all that it does with it is to round it."""
        (user, *others) = [node for node in self.epilogue if self.dots[0] in node.inputs]
        rounds = isinstance(user, Apply) and user.operation == "convert" and user.dtype in NARROW_FLOATS
        return cast(Scalar, user) if rounds and not others else self.dots[0]

    @property
    def splits(self) -> int:
        return ceil_div(self.row.extent, TEAM_ROWS)

    @property
    def shape_of_totals(self) -> tuple[int, int] | None:
        """Their splits and columns, if the results are one matrix with these columns, and so can have any."""
        offset = self.stores[0].offset - self.column.as_index()
        is_matrix = self.batch.extent == self.split.extent == 1 and not self.has_result_for_each_tap
        return (self.splits, self.column.extent) if is_matrix and offset % self.column.extent is ZERO else None

    @property
    def spare_bytes(self) -> int:
        """The shared memory in which wavefronts that split the depth add up their sums."""
        if not isinstance(self.tiling, Tiling) or self.tiling.depth_parts == 1:
            return 0
        return sum(dot.dtype.itemsize for dot in self.dots) * self.tiling.sum_slots * BLOCK_THREADS

    @property
    def aliased_slots(self) -> frozenset[int]:
        if isinstance(self.tiling, Staging):
            return frozenset()
        return frozenset(node.slot for node in self.epilogue if isinstance(node, Load | Store))

    @property
    def counted_points(self) -> int:
        return self.split.extent * self.batch.extent * self.row.extent * self.column.extent


def is_staged(nest: Nest) -> bool:
    return isinstance(nest, Contraction) and isinstance(nest.tiling, Staging)


class Tile(Node):
    """A block's own array, which has the number `slot` and lies in shared memory from byte `start`."""

    slot: int
    dtype: DType
    size: int
    start: int

    @property
    def end(self) -> int:
        return self.start + self.size * self.dtype.itemsize


class Barrier(Node):
    """Every thread of the block waits here. Only then may it use what others wrote, or overwrite what they read."""


class For(Node):
    """Runs `body` for each value of `counter`, in order."""

    counter: Axis
    body: tuple["Statement", ...]

    def find_inputs(self) -> tuple[Node, ...]:
        return self.body


class While(Node):
    """Runs `body` for as long as `condition` holds."""

    condition: Scalar
    body: tuple["Statement", ...]

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.condition, *self.body)


class If(Node):
    condition: Scalar
    body: tuple["Statement", ...]
    otherwise: tuple["Statement", ...]

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.condition, *self.body, *self.otherwise)


Stage = Kernel | Contraction
Statement = Stage | Barrier | For | While | If


class BlockProgram(Nest):
    """Each of `block` runs `body`, and no block reads what another writes. Conditions are the same for all its threads.

    The slots of `tiles` follow those of the buffers. A stage has no `Total` and no `Loop`. A program that is
    `interruptible` may run for long, and so looks at the host's cancel flag.
    """

    block: Axis
    tiles: tuple[Tile, ...]
    body: tuple[Statement, ...]
    interruptible: bool
    aliased: frozenset[int]

    def find_inputs(self) -> tuple[Node, ...]:
        return self.body

    @cached_property
    def slots(self) -> list[DType]:
        found = super().slots
        return found[: len(found) - len(self.tiles)]

    @property
    def aliased_slots(self) -> frozenset[int]:
        return self.aliased

    @property
    def may_never_end(self) -> bool:
        return any(isinstance(node, While) for node in self.nodes)

    @property
    def shared_bytes(self) -> int:
        return max((tile.end for tile in self.tiles), default=0)
