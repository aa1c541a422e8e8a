"""A root: one named array, as a loop over its own points that a kernel can take in."""

import math
from collections.abc import Hashable, Mapping
from enum import Enum
from typing import NamedTuple

from ofx.compiler import cost
from ofx.compiler.fusion.expressions import Expressions, Slots
from ofx.compiler.fusion.materialize import Storage, updates_in_place
from ofx.compiler.primitives import partial_sums_p, place_p
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import ZERO, Axis, Digit, Index, Point, flatten, unflatten
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.program import Equation, Var
from ofx.core.ir.scalar import FALSE, TRUE, Load, Scalar
from ofx.core.ir.types import Axes, Shape
from ofx.core.tracing.basics import inverse
from ofx.kernel import loop_ir
from ofx.kernel.loop_ir import Store
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.tile_ir import ONCE, Contraction, Dot, DotOfCodes, OrderedDot
from ofx.lax.primitives.indexing import scatter_p

# The least depth of a product that is worth a block.
SPLIT_DEPTH = 256
_MANY_POINTS = 2**22


def split_depth(depth: int, splits: int) -> int:
    """The terms in each of `splits` parts of a sum. The last may have fewer."""
    return depth if splits == 1 else round_up(ceil_div(depth, splits), SPLIT_DEPTH)


class Kind(Enum):
    MAP = "each point gives one element"
    REDUCE = "each row of points gives one element"
    TOTAL = "each column of points gives one element for each split"
    CONTRACT = "each point gives one element, which is a sum of products"
    PLACE = "each point gives one element of a larger array"
    UPDATE = "each point overwrites its own element of an existing array"
    SCATTER = "points may meet in an element of an existing array"


class Contribution(NamedTuple):
    """What a point gives, to which element, and whether it does."""

    value: Scalar
    offset: Index
    guard: Scalar = TRUE


class Traversal(NamedTuple):
    """The elements of an array of `shape` line by line, where a line runs along `axes`."""

    shape: Shape
    axes: Axes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def lines(self) -> int:
        return math.prod(size for axis, size in enumerate(self.shape) if axis not in self.axes)

    @property
    def neighbours(self) -> int:
        """How many lines lie side by side in memory."""
        return math.prod(self.shape[max(self.axes) + 1 :])

    def point(self, position: Index) -> Point:
        order = (*[axis for axis in range(len(self.shape)) if axis not in self.axes], *self.axes)
        at = unflatten(position, tuple(self.shape[axis] for axis in order))
        return tuple(at[place] for place in inverse(order))


class _Study(NamedTuple):
    """A root as it is lowered by itself, with the numbers of its outline for variables."""

    weight: int
    reads: dict[int, list[Index]]
    # Where to cut the points into axes, so that no index needs a division.
    cuts: set[int]
    built: list[tuple[int, Point, Scalar]]


class Root:
    """The equation for `var`, run over `points` points, which make up `rows` rows if it has any.

    The points of a map come in the order of memory, unless it has a `traversal`.
    """

    def __init__(self, equation: Equation, storage: Storage, traversal: Traversal | None = None) -> None:
        self.equation, self.traversal = equation, traversal
        (self.var,) = equation.outputs
        self.is_required = self.var in storage.required
        self.rows: int | None = None
        # The array that an update or scatter writes into.
        self.base: Var | None = None
        if storage.is_fusible(equation):
            self.kind, self.points = Kind.MAP, self.var.type.size
        elif equation.primitive.is_contraction:
            self.kind, self.points = Kind.CONTRACT, self.var.type.size
            self._holders = list(map(storage.holder, equation.inputs)) if "nest" in equation.params else []
        elif equation.primitive is place_p:
            self.kind, self.points = Kind.PLACE, equation.inputs[0].type.size
        elif updates_in_place(equation):
            self.kind = Kind.SCATTER if equation.primitive is scatter_p else Kind.UPDATE
            self.points, self.base = equation.inputs[1].type.size, storage.holder(equation.inputs[0])
        else:
            self.kind = Kind.TOTAL if equation.primitive is partial_sums_p else Kind.REDUCE
            self.points, self.rows = equation.inputs[0].type.size, equation.params.get("rows", self.var.type.size)
        self._study(storage)
        # Whether it is a large map that a card should pass through tiles.
        self.transposes = (
            bool(storage.target.machine) and self.kind is Kind.MAP and not traversal and self._is_crosswise()
        )

    def _is_crosswise(self) -> bool:
        """Whether neighbouring points read different sectors of an array of its size, and others read their rest."""
        large = [(var, x) for var, offsets in self.reads.items() if 2 * var.type.size >= self.points for x in offsets]
        for var, offset in large if self.points >= _MANY_POINTS else ():
            steps = {
                x.divisor: abs(step) for x, step in offset.terms if isinstance(x, Digit) and x.number is self.position
            }
            if steps.get(1, 0) * var.type.dtype.itemsize >= cost.SECTOR_BYTES and 1 in steps.values():
                return True
        return False

    def _study(self, storage: Storage) -> None:
        """Learns what the root reads and how."""
        self.position = Axis("point", self.points).as_index()
        outline, made = storage.outlines.of([self.equation], storage.inlined), storage.outlines.made
        if not (study := made.get(key := (_Study, outline.key, self.traversal))):
            study = made[key] = self._lowered_alone(storage, outline.numbers)
        variables = list(outline.numbers)
        self.weight: int = study.weight
        self.cuts: set[int] = study.cuts
        self.reads: dict[Var, list[Index]] = {variables[number]: offsets for number, offsets in study.reads.items()}
        # The large reads and costly values that another root, with the same ones, would get for free.
        self.shareable: list[Hashable] = [
            *((var, offsets[0]) for var, offsets in self.reads.items() if 4 * var.type.size >= self.points > 1),
            *((variables[number], *rest) for number, *rest in study.built if variables[number] in storage.recomputed),
        ]
        if self.kind is Kind.CONTRACT:
            self.shareable = []
        if self.kind is Kind.UPDATE:  # A loop's writes to its stacks go together, and with them its reads of carries.
            self.shareable += [(start, self.points) for start in self.equation.inputs[2:] if isinstance(start, Var)]

    def _lowered_alone(self, storage: Storage, numbers: Mapping[Var, int]) -> "_Study":
        slots = Slots()
        expressions = Expressions(storage.inlined, slots.load)
        nodes = in_order(self.contribution(expressions, self.position))
        study = _Study(len(nodes), {}, set(), [(numbers[var], at, guard) for var, at, guard in expressions.built])
        for node in nodes:
            if isinstance(node, Load):
                study.reads.setdefault(numbers[slots.variables[node.slot]], []).append(node.offset)
            elif isinstance(node, Digit) and node.number is self.position:
                study.cuts.update((node.divisor, node.divisor * (node.modulus or 1)))
        return study

    def follows(self, other: "Root") -> bool:
        """Whether each point reads only the element of `other` that the same point, or its row, computes."""
        repeats, rest = divmod(self.points, other.var.type.size)
        if rest or other.kind not in (Kind.MAP, Kind.REDUCE, Kind.CONTRACT):
            return False
        return all(offset is other.element(self.position // repeats) for offset in self.reads[other.var])

    def element(self, position: Index) -> Index:
        """Where in its array the result goes that comes at `position`."""
        return flatten(self.traversal.point(position), self.traversal.shape) if self.traversal else position

    def contribution(self, expressions: Expressions, position: Index) -> Contribution:
        if self.kind is Kind.MAP:
            offset = self.element(position)
            return Contribution(expressions.apply(self.equation, unflatten(offset, self.var.type.shape)), offset)
        expressions.applied[self.var] = None
        if self.kind is Kind.CONTRACT:
            return Contribution(self._product(expressions, position), position)
        if self.kind is Kind.PLACE:
            (piece,), params = self.equation.inputs, self.equation.params
            value = expressions.element(piece, unflatten(position, piece.type.shape))
            return Contribution(value, Rewriter({params["element"]: position})(params["offset"]))
        if self.rows is not None:
            return self._reduced(expressions, position, self.points // self.rows)
        _, update, *indices = self.equation.inputs
        shape = self.var.type.shape
        at = unflatten(position, update.type.shape)
        value = expressions.element(update, at)
        if self.kind is Kind.UPDATE:
            room = [size - taken + 1 for size, taken in zip(shape, update.type.shape)]
            starts = [scalar.to_index(expressions.element(start, ()), limit) for start, limit in zip(indices, room)]
            return Contribution(value, flatten([start + i for start, i in zip(starts, at)], shape))
        axes, batch, rank = self.equation.params["axes"], self.equation.params["batch"], indices[0].type.ndim
        picks = {axis: expressions.element(index, at[:rank]) for axis, index in zip(axes, indices)}
        others = iter(at[:batch] + at[rank:])
        goal = [
            scalar.to_index(picks[axis], size) if axis in picks else next(others) for axis, size in enumerate(shape)
        ]
        inside = scalar.all_of(*[scalar.is_index(pick, shape[axis]) for axis, pick in picks.items()])
        if (combine := self.equation.params["combine"]) != self.combine:
            decisive = TRUE if scalar.ON_BOOLEANS[combine] == "or" else FALSE
            value, inside = decisive, scalar.all_of(inside, value if decisive is TRUE else scalar.apply("not", value))
        return Contribution(value, flatten(goal, shape), inside)

    @property
    def combine(self) -> str | None:
        """How updates meet. Of booleans, only those that decide the outcome are stored, and so need no atomics."""
        if self.kind is not Kind.SCATTER:
            return None
        return "set" if self.var.type.dtype == dtypes.bool_ else self.equation.params["combine"]

    @property
    def signature(self) -> Hashable:
        """Products with the same one can share a kernel."""
        if self.equation.params["staged"] or self.equation.params.get("is_alone"):
            return self
        params = self.equation.params
        return self.var.type.shape, self.equation.inputs[0].type[:2], params["exact"], params.get("codings")

    @property
    def frame(self) -> Contraction:
        """A product's axes, and a store that says which element each of their points gives, if any."""
        if "nest" in self.equation.params:
            return self.equation.params["nest"]
        *outer, m, n = self.var.type.shape
        axes = Axis("batch", math.prod(outer)), Axis("row", m), Axis("column", n)
        store = Store(0, loop_ir.position(axes), scalar.zero(self.var.type.dtype), None, None)
        frame = Contraction(*axes, (store,), (), self.equation.params["exact"], None, ONCE, ONCE, 0)
        wanted = frame.below_diagonal if self.equation.params.get("is_triangular") else TRUE
        return frame.replace(stores=(store.only_where(wanted),))

    def _indexed_product(self, expressions: Expressions) -> Scalar:
        def read(_: Node, node: Node) -> Node:
            if not isinstance(node, Load):
                return node
            return expressions.fetch(self._holders[node.slot], node.offset, node.guard or TRUE)

        return Rewriter(then=read)(self.frame.stores[0].value)

    def _product(self, expressions: Expressions, position: Index) -> Scalar:
        if "nest" in self.equation.params:
            return self._indexed_product(expressions)
        left, right = self.equation.inputs
        *split, batch, row, column = unflatten(position, self.var.type.shape)
        depth = Axis("depth", split_depth(left.type.shape[2], self.equation.params["splits"]))
        term = depth.as_index() + sum(split, ZERO) * depth.extent
        inside, zero = scalar.in_range(term, left.type.shape[2]), scalar.zero(left.type.dtype)
        points = (left, (batch, row, term)), (right, (batch, term, column))
        first, second = (scalar.select(inside, expressions.element(x, at, inside), zero) for x, at in points)
        if codings := self.equation.params.get("codings"):
            return scalar.convert(DotOfCodes(dtypes.float32, first, second, depth, codings), self.var.type.dtype)
        dot = OrderedDot if self.equation.params.get("ordered") else Dot
        return scalar.convert(dot(cost.sum_dtype(left.type.dtype), first, second, depth), self.var.type.dtype)

    def _reduced(self, expressions: Expressions, position: Index, columns: int) -> Contribution:
        (x,) = self.equation.inputs
        if self.kind is Kind.TOTAL:
            return Contribution(expressions.element(x, unflatten(position, x.type.shape)), position % columns)
        at = Traversal(x.type.shape, self.equation.params["axes"]).point(position)
        return Contribution(expressions.element(x, at), position // columns)
