"""Writing each use of a region as one expression, back to the products that it comes from."""

import math
from collections import ChainMap
from collections.abc import Container, Mapping, Sequence

from ofx.compiler.fusion import operands
from ofx.compiler.fusion.expressions import Expressions
from ofx.compiler.graph import Graph
from ofx.compiler.sweeps import regions, selections
from ofx.compiler.sweeps.refusals import Unsuited
from ofx.compiler.sweeps.regions import Region, Use
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import Axis, Index, Point, unflatten
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.program import Equation, Value, Var
from ofx.core.ir.scalar import TRUE, Load, Scalar
from ofx.core.tracing.primitive import Role
from ofx.core.tracing.subprograms import cut
from ofx.kernel.loop_ir import Reduce
from ofx.kernel.rewriting import operands_if
from ofx.kernel.tile_ir import VECTOR_BYTES, Dot
from ofx.lax.primitives.sorting import top_k_p

_MOST_ELEMENTS = 400
# A mask or bias that takes more steps than this is computed once, and read from memory.
_MOST_STEPS = 40


class Copied(Scalar):
    """An operand that is better read from a dense copy, along `axes_in_order`."""

    dtype: DType
    value: Scalar
    axes_in_order: tuple[Axis, ...]

    def complete(self) -> None:
        super().complete()
        self.axes = frozenset(self.axes_in_order)

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.value,)


class Reader:
    """`loose` defines arrays that come from other products of the same kind. `results` are those of any region's uses.

    Reading raises OverflowError if the expression is too large.
    """

    def __init__(self, region: Region, graph: Graph, loose: Mapping[Var, Equation], results: Container[Value]) -> None:
        self.region, self.graph, self.results = region, graph, results
        own = {var: graph.definitions[var] for var in list(region.points)[1:]}
        self._matrices = Expressions(ChainMap(own, loose), self._fetch, _MOST_ELEMENTS)  # type: ignore[arg-type]
        self._sides = Expressions({}, self._fetch)
        self._folds: dict[Value, tuple[Index, Scalar]] = {}
        self._steps: int | None = None
        # Whether any product that was read may not round its factors.
        self.exact = False
        self._other_products: set[Var] = set()

    def read(self, use: Use) -> Scalar:
        """The uses are read in order. The value of a fold of floats, or of a mix, is float32."""
        value = self._matrices.element(use.source, self.region.points[use.source])
        if use.equation is None or use.axis is None:
            return value
        if use.equation.primitive is top_k_p:
            value = value if use.source is use.equation.inputs[0] else selections.mirrored(value, use.axis)
            return selections.top_k(value, use.axis, use.shape[-1])[use.equation.outputs.index(use.var)]
        value = scalar.convert(value, dtypes.accumulator(value.dtype))
        if use.partner:
            self.exact |= use.equation.params["exact"]
            partner = use.equation.inputs[use.equation.inputs[0] is use.source]
            (feature,) = regions.axes_of(use.partner) - {self.region.batch, use.axis}
            dtype = partner.type.dtype
            if use.var.type.dtype == self._narrowest(partner) and not use.equation.params["exact"]:
                dtype = use.var.type.dtype
            return Dot(dtypes.float32, value, self._operand(partner, use.partner, use.axis, feature, dtype), use.axis)
        fold = Reduce(value.dtype, use.equation.primitive.operation, value, (use.axis,))  # type: ignore[attr-defined]
        fold = selections.first_extreme(fold) or fold
        if math.prod(use.shape) == use.var.type.size:
            self._folds[use.var] = use.offset, scalar.convert(fold, use.var.type.dtype)
        return fold

    def check_one_origin(self, values: Sequence[Scalar]) -> None:
        """A product that is computed again has other last bits, so it must not meet its own stored maximum."""
        graph, points = self.graph, self.region.points
        end, derived = max(graph.places[use.var] for use in self.region.uses), set[Value]()
        pending = list(self._other_products)
        while pending:
            users = [graph.program.equations[place] for place in graph.users[pending.pop()] if place < end]
            found = {var for user in users for var in user.outputs if var not in points and var not in derived}
            derived |= found
            pending += found
        if any(isinstance(node, Load) and graph.slots.variables[node.slot] in derived for node in in_order(values)):
            raise Unsuited("it meets another table and what is made of that, which a sweep would round otherwise")

    def _fetch(self, var: Var, offset: Index, guard: Scalar) -> Scalar:
        if var in self._folds and self._folds[var][0] is offset:
            return self._folds[var][1]
        equation, at = self.graph.definitions.get(var), unflatten(offset, var.type.shape)
        if equation and guard is TRUE and (equation is self.region.seed or var not in self.results):
            score = regions.is_shallow_product(equation) and self._score(equation, at)
            if score:
                self._other_products |= {var} - self.region.points.keys()
                return scalar.convert(score, var.type.dtype)
        spans_both = self.region.lines <= offset.axes
        if not (equation and self._is_local(var)):
            return self.graph.slots.load(var, offset, guard)
        if equation.primitive.role is Role.ELEMENTWISE and not (spans_both or self._needs_no_memory(var)):
            return self.graph.slots.load(var, offset, guard)
        if self._steps is not None:
            self._steps += 1
            if self._steps > _MOST_STEPS:
                raise OverflowError("The expression is too large.")
        elif equation.primitive.role is Role.ELEMENTWISE or len(equation.inputs) > 1:
            self._steps = 0
            try:
                return self._sides.apply(equation, at, guard)
            except OverflowError:
                return self.graph.slots.load(var, offset, guard)
            finally:
                self._steps = None
        return self._sides.apply(equation, at, guard)

    def _is_local(self, var: Value) -> bool:
        """Whether any element of `var` can be computed by itself."""
        equation = self.graph.definitions.get(var)
        if equation is None or var in self.results or equation.primitive.multiple_results:
            return False
        return equation.primitive.role is not Role.OTHER

    def _needs_no_memory(self, var: Var) -> bool:
        """Whether a few steps make `var` of positions, constants and this region's folds."""
        pending: list[Value] = [var]
        for _ in range(_MOST_STEPS // 2):
            if not pending:
                return True
            if (value := pending.pop()) not in self._folds:
                if not self._is_local(value):
                    return False
                pending += [x for x in self.graph.definitions[value].inputs if isinstance(x, Var)]
        return False

    def _score(self, product: Equation, at: Point) -> Dot | None:
        region = self.region
        shared, *free = cut(at, *[len(axes) for _, axes in operands.result_axes(product)[:2]])
        found = [regions.axes_of(shared + part) - {region.batch} for part in free]
        orders = (region.row, region.column), (region.column, region.row)
        if not (lines := next((order for order in orders if found == [x.as_index().axes for x in order]), None)):
            return None
        self.exact |= product.params["exact"]
        depths = tuple(product.inputs[0].type.shape[axis] for axis in product.params["contracting"][0])
        feature = Axis("feature", math.prod(depths))
        narrowest = set(map(self._narrowest, product.inputs))
        dtype = narrowest.pop() if len(narrowest) == 1 else dtypes.float32
        sides = {}
        for side, (x, line) in enumerate(zip(product.inputs, lines)):
            point = operands.operand_point(product, side, shared, free[side], unflatten(feature.as_index(), depths))
            sides[line] = self._operand(x, point, line, feature, dtype)
        return Dot(dtypes.float32, sides[region.row], sides[region.column], feature)

    def _narrowest(self, x: Value) -> DType:
        """The dtype that `x` was widened from, or else its own."""
        chain = operands.history(x, self.graph, self.results)
        return (chain[-1].inputs[0] if chain else x).type.dtype

    def _operand(self, x: Value, at: Point, line: Axis, feature: Axis, dtype: DType) -> Scalar:
        values = []
        for value in operands.readings(x, at, operands.history(x, self.graph, self.results), self.graph):
            if value.dtype != dtype and (source := operands_if(value, "convert")):
                (value,) = source
            values.append(value)
            if isinstance(value, Load) and value.dtype == dtype and line.as_index().axes <= value.axes:
                ragged = feature.extent * dtype.itemsize % VECTOR_BYTES and value.offset.stride(feature) == 1
                if ragged or operands.moves_in_vectors(value, feature):
                    return value
        return Copied(dtype, scalar.convert(values[0], dtype), (self.region.batch, line, feature))
