"""What the kernels of all products share: reading a factor through its prologue, and running the epilogue on sums."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ofx.backends.cpu.codegen import operations
from ofx.backends.cpu.codegen.builder import Function, Value
from ofx.backends.cpu.codegen.evaluation import Evaluator
from ofx.backends.cpu.codegen.lanes import Lanes, register_lanes
from ofx.backends.cpu.codegen.substitution import substituting
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import Axis, Digit, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Apply, Load, Scalar
from ofx.kernel.loop_ir import Kernel, Store
from ofx.kernel.sizes import ceil_div
from ofx.kernel.tile_ir import Contraction, Dot

PERIODS = 1, 2, 4


class Vectors(NamedTuple):
    """A run of `lanes * period` elements along the depth, or else across it, as `period` vectors.

    Neighbours go to different vectors, so that a lane takes all of those that share a byte.
    """

    along_depth: bool
    lanes: int
    period: int

    @property
    def run(self) -> int:
        return self.lanes * self.period


def factors(dot: Dot) -> tuple[Scalar, Scalar]:
    """Bytes are multiplied as floats, which is quicker, and exact while a sum has at most 1,024 terms."""
    dtype = dtypes.float32 if dot.right.dtype == dtypes.int8 else dot.dtype
    return scalar.convert(scalar.convert(dot.left, dot.right.dtype), dtype), scalar.convert(dot.right, dtype)


def in_words(factor: Scalar, line: Axis) -> Scalar:
    """A bfloat16 factor that runs along `line` as the halves of words, which one instruction each widens."""
    load = factor.operands[0] if isinstance(factor, Apply) and factor.operation == "convert" else None
    if not (isinstance(load, Load) and load.dtype == dtypes.bfloat16 and load.guard is None):
        return factor
    others = [step for atom, step in load.offset.terms if atom is not line]
    if load.offset.stride(line) != 1 or math.gcd(line.extent, load.offset.offset, *others) % 2:
        return factor
    word = Load(dtypes.uint32, load.slot, load.offset // 2, None)
    low = scalar.apply("shl", word, scalar.const(16, dtypes.uint32))
    high = scalar.apply("and", word, scalar.const(0xFFFF0000, dtypes.uint32))
    return scalar.bitcast(scalar.select(scalar.in_range(load.offset % 2, 1), low, high), dtypes.float32)


def lanes_of(values: Sequence[Scalar], lane: Axis) -> Lanes:
    stores = tuple(Store(0, lane.as_index(), value, None, None) for value in values)
    return Lanes(Kernel((lane,), (), (), (), stores, 1), lane, lane.extent)


def cheapest_reading(factor: Scalar, line: Axis, depth: Axis) -> tuple[float, Vectors]:
    """The vectors in which a factor is best read, and the instructions that each then takes."""
    for axis in depth, line:
        if isinstance(factor, Load) and factor.guard is None and factor.offset.stride(axis) == 1:
            return 1, Vectors(axis is depth, register_lanes(factor.dtype.itemsize), 1)
    return min(_readings(factor, line, depth), key=lambda way: way[0] / way[1].lanes)


def _readings(factor: Scalar, line: Axis, depth: Axis) -> Iterator[tuple[float, Vectors]]:
    whole = register_lanes(factor.dtype.itemsize)
    for axis in depth, line:
        has_digits = any(isinstance(node, Digit) and axis in node.axes for node in in_order([factor]))
        for lanes, period in itertools.product((whole, whole // 2), PERIODS) if has_digits else [(whole, 1)]:
            vectors, lane = Vectors(axis is depth, lanes, period), Axis("lane", lanes)
            if lanes > 1 and axis.extent % period == 0 and (period == 1 or vectors.run <= axis.extent):
                start = Axis("run", max(axis.extent // vectors.run, 1)).as_index() * vectors.run
                places = [start + lane.as_index() * period + part for part in range(period)]
                values = [substituting({axis: place})(factor) for place in places]
                yield _instructions(lanes_of(values, lane), values) / period, vectors


def _instructions(lanes: Lanes, values: Sequence[Scalar]) -> float:
    """A load of every other element is charged by the lane, which is how narrow ones are done."""
    nodes = [node for node in in_order(values) if node.axes]
    strided = sum(isinstance(node, Load) and lanes.stride(node.offset) not in (0, 1) for node in nodes)
    return sum(map(lanes.cost, nodes)) + strided * lanes.width


def interleaved(vectors: Sequence[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    even, odd = interleaved(vectors[::2]), interleaved(vectors[1::2])
    return even.shuffled([place + side for place in range(even.lanes) for side in (0, even.lanes)], odd)


class ContractionRenderer:
    """Writes a function that is called as those of render.py are. `axes` has the values of the open loops."""

    def __init__(self, product: Contraction) -> None:
        self.product, self.code = product, Function(frame="ptr", begin="i64", end="i64")
        (self.dot,) = product.dots
        self.left, self.right = factors(self.dot)
        self.element, self.sum_element = map(operations.element_of, (self.right.dtype, self.dot.dtype))
        self.axes: dict[Node, Value] = {}

    def index(self, name: str, value: Value, highest: int, multiple: int = 1) -> Index:
        """`value` as an index, of which it is then known that it is a `multiple`."""
        axis = Axis(name, highest // multiple + 1)
        self.axes[axis] = value // multiple
        return axis.as_index() * multiple

    def evaluator(self, lanes: Lanes) -> Evaluator:
        assert lanes.axis
        return Evaluator(self.code, lanes, self.axes | {lanes.axis: self.code.constant(0, "i64")})

    def read(self, nodes: Sequence[Scalar], lane: Axis, lanes: int) -> list[Value]:
        """A vector of `lanes` for each node. Those past the extent of `lane` are zero."""
        evaluator = self.evaluator(lanes_of(nodes, lane))
        values = [evaluator.value(node).spread(max(lane.extent, 2)) for node in nodes]
        if lane.extent == lanes:
            return values
        places = [place if place < lane.extent else values[0].lanes for place in range(lanes)]
        return [value.shuffled(places, self.code.constant(0, self.element, value.lanes)) for value in values]

    def finish_row(self, sums: Value, start: Value, width: Value, lanes: int, multiple: int, new: Value | None) -> None:
        """Runs the epilogue on `width` columns of the current row, from `start`, which is a `multiple`.

        The last vector overlaps the one before. If results replace what they read, the columns before `new` are done.
        """
        code, product, lane = self.code, self.product, Axis("lane", lanes)
        steps = (width + (lanes - 1)) // lanes if width.number is None else ceil_div(width.number, lanes)
        with code.loop(0, steps) as across:
            step, n = across.counter * lanes, product.column.extent
            multiple = math.gcd(n, multiple, lanes)
            place = step if multiple == lanes else code.intrinsic("smin", step, width - lanes)
            column = self.index("column", start + place, n - lanes, multiple) + lane.as_index()
            total = Load(self.dot.dtype, -1, lane.as_index(), None)
            stores = tuple(map(substituting({product.column: column, self.dot: total}), product.stores))
            evaluator = self.evaluator(Lanes(Kernel((lane,), (), (), (), stores, 1), lane, lanes))
            evaluator.values[total] = code.load(
                sums.advanced(place, self.element), self.sum_element, lanes, hoist=False
            )
            evaluator.evaluate([operand for store in stores for operand in store.inputs])
            fresh = None
            if new:
                repeated = code.intrinsic("smax", new - start, step) - place
                fresh = code.vector(range(lanes), "i32") >= repeated.resized("i32")
            for store in stores:
                evaluator.access.store(store, fresh)
