"""The tile IR's chain of products. Like any nest, it means what the values of its stores say."""

from collections.abc import Iterable
from typing import Any, Literal

from ofx.core.ir.dtypes import DType, int32
from ofx.core.ir.index import Axis
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Load, Scalar
from ofx.kernel.loop_ir import Nest, Reduce, Store
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import Dot, dots_in

# A mask is summarised in squares of this side, and a word of a route describes this many of them.
SQUARE = 64
SQUARES_PER_WORD = 16
# A lane keeps this many of the lowest keys at most, and those of a line take so many bytes of registers for each.
MOST_PLACES, PLACE_BYTES = 32, 32


class Shortcuts(Node):
    """What a sweep may assume of the softmax of `logit`, whose maximum is `peak`, as long as no row is in doubt.

    `route` is the start of a table of words: for each square of own lines, enough for all streamed squares. Bit `s` of
    a word is set if all of `gates` hold somewhere in its square `s`, and bit `16 + s` if they hold everywhere. If the
    sweep `skips`, a point adds nothing unless they all hold.

    A row is in doubt if its peak is `lowest` or less, as when it is masked entirely. The sweep that finds the peaks
    stores whether any is, for each of `doubt_count` squares of rows, from the start of `doubts`. Later ones load that.
    That sweep doubts every row from the start if it `is_wary`.
    """

    logit: Scalar
    peak: Scalar
    # The operation that makes a weight of `logit - peak`: "exp" or "exp2".
    exponential: str
    gates: tuple[Scalar, ...]
    route: Load | None
    skips: bool
    lowest: float
    doubts: Load | Store
    doubt_count: int
    is_wary: Scalar

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.logit, self.peak, *self.gates, self.doubts, self.is_wary, *filter(None, [self.route]))

    def replace(self, **changes: Any) -> "Shortcuts":
        return Shortcuts(*[changes.get(name, getattr(self, name)) for name in self.fields])


class Lowest(Reduce):
    """The lowest keys `value` of a line, in order along `place`. Of equal keys the earlier comes first.

    Its `operation` says what it gives of each: the "key", or its "position". Keys are int32, or else float32, of
    which only the first is found. For those NaN is lowest and the two zeros are equal, as for `argmin`.
    """

    dtype: DType
    operation: str
    value: Scalar
    columns: tuple[Axis, ...]
    place: Axis

    def complete(self) -> None:
        super().complete()
        self.axes = self.axes | self.place.as_index().axes

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.value, self.place.as_index())

    def giving(self, operation: str) -> "Lowest":
        return Lowest(
            self.value.dtype if operation == "key" else int32, operation, self.value, self.columns, self.place
        )


class Sweep(Nest):
    """For each of `batch` and each `own` line, one pass along the `streamed` lines of a matrix that is never stored.

    Its elements are made of *scores*, which are `Dot`s of an own and a streamed line. Along `streamed` they are
    reduced (*folds*), searched (*selections*) or weigh the lines of another array (*mixes*). Those do not nest, except
    in a sweep that finds the peak of its shortcuts: there, all others are proportional to `exp(logit - peak)`.

    The streamed lines are dealt into the parts of `split`, in runs of `part`, and each has its own of all those.
    Its `factors` say whether float32 may be rounded to TensorFloat-32, or whether the streamed lines already are.
    """

    batch: Axis
    own: Axis
    streamed: Axis
    stores: tuple[Store, ...]
    shortcuts: Shortcuts | None
    split: Axis
    factors: Literal["exact", "roundable", "rounded"]

    def find_inputs(self) -> tuple[Node, ...]:
        return (*self.stores, *filter(None, [self.shortcuts]))

    def replace(self, **changes: Any) -> "Sweep":
        return Sweep(*[changes.get(name, getattr(self, name)) for name in self.fields])

    @property
    def exact(self) -> bool:
        return self.factors == "exact"

    @property
    def part(self) -> int:
        return round_up(ceil_div(self.streamed.extent, self.split.extent), SQUARE)

    @property
    def lines(self) -> frozenset[Axis]:
        """The axes along which a value varies if each point has its own."""
        return self.own.as_index().axes | {self.streamed}

    @property
    def finds_peak(self) -> bool:
        return bool(self.shortcuts and isinstance(self.shortcuts.peak, Reduce))

    @property
    def folds(self) -> list[Reduce]:
        return [node for node in in_order(self.stores) if isinstance(node, Reduce) and not isinstance(node, Lowest)]

    @property
    def selections(self) -> list[Lowest]:
        return selections_in(self.stores)

    @property
    def mixes(self) -> list[Dot]:
        return [dot for dot in dots_in(self.stores) if dot.depth is self.streamed]

    @property
    def scores(self) -> list[Dot]:
        return [dot for dot in dots_in(self.stores) if dot.depth is not self.streamed]


def selections_in(roots: Iterable[Node]) -> list[Lowest]:
    """Each once, as what gives its positions."""
    return list({node.giving("position"): None for node in in_order(roots) if isinstance(node, Lowest)})


def feature_of(value: Scalar) -> Axis:
    """The axis along a line of a sweep's operand."""
    return next(axis for axis in value.axes if axis.name == "feature")
