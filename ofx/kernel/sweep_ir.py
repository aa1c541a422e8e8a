"""The tile IR's chain of products. Like any nest, it means what the values of its stores say."""

from ofx.core.ir.index import Axis
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Load, Scalar
from ofx.kernel.loop_ir import Nest, Reduce, Store
from ofx.kernel.tile_ir import Dot, dots_in

# A mask is summarised in squares of this side, and a word of a route describes this many of them.
SQUARE = 64
SQUARES_PER_WORD = 16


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


class Sweep(Nest):
    """For each of `batch` and each `own` line, one pass along the `streamed` lines of a matrix that is never stored.

    Its elements are made of *scores*, which are `Dot`s of an own and a streamed line. Along `streamed` they are
    reduced (*folds*) or weigh the lines of another array (*mixes*). Those do not nest, except in a sweep that finds
    the peak of its shortcuts: there, all other folds and mixes are proportional to `exp(logit - peak)`.
    """

    batch: Axis
    own: Axis
    streamed: Axis
    stores: tuple[Store, ...]
    shortcuts: Shortcuts | None

    def find_inputs(self) -> tuple[Node, ...]:
        return (*self.stores, *filter(None, [self.shortcuts]))

    @property
    def folds(self) -> list[Reduce]:
        return [node for node in in_order(self.stores) if isinstance(node, Reduce)]

    @property
    def mixes(self) -> list[Dot]:
        return [dot for dot in dots_in(self.stores) if dot.depth is self.streamed]

    @property
    def scores(self) -> list[Dot]:
        return [dot for dot in dots_in(self.stores) if dot.depth is not self.streamed]


def feature_of(value: Scalar) -> Axis:
    """The axis along a line of a sweep's operand."""
    return next(axis for axis in value.axes if axis.name == "feature")
