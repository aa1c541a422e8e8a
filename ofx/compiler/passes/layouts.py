"""Layout assignment: choosing the order in memory of the axes of arrays that are computed from each other.

Channels-first code transposes around each convolution. Once the work between those is done channels last, they cancel.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from ofx.compiler.graph import Graph, onward
from ofx.compiler.passes.movement import reshape
from ofx.compiler.passes.simplify import Simplifier
from ofx.core.ir.index import Axis, Index, Point, flatten, unflatten
from ofx.core.ir.program import Equation, Literal, Program, Value, Var
from ofx.core.ir.types import Axes
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import Reduction, broadcast_in_dim_p, inverse, transpose, transpose_p
from ofx.core.tracing.primitive import Params, Role
from ofx.lax.primitives.indexing import gather_p, scatter_p
from ofx.lax.primitives.movement import concatenate_p, iota_p, pad_p, reshape_p, slice_p

# Smaller arrays stay in the cache. A shorter last axis would waste most of a vector.
_FEWEST_ELEMENTS, _SHORTEST_LINE = 2**15, 8
_SPREAD = 8
# Those that keep the rank, and their parameters that have an entry for each axis.
_BY_AXIS = {pad_p: ("config",), slice_p: ("starts", "limits", "strides"), concatenate_p: ()}


def assign_layouts(program: Program) -> Program:
    """`program`, which is simplified, with each family of arrays in the order that most of its neighbours have."""
    if not any(map(_moves_last_axis, program.equations)):
        return program
    layouts = _Layouts(Graph(program))
    if not layouts.orders:
        return program
    with Simplifier() as trace:
        inputs = [trace.new_input(type) for type in program.input_types]
        return trace.finish(inputs, program.run(inputs, layouts.apply, Literal.as_array))[0].pruned()


def _is_large(value: Value) -> bool:
    return value.type.ndim > 1 and value.type.size >= _FEWEST_ELEMENTS * (1 if value.type.ndim > 2 else 8)


def _moves_last_axis(equation: Equation) -> bool:
    if equation.primitive is not transpose_p or not _is_large(x := equation.inputs[0]):
        return False
    return equation.params["permutation"][-1] != x.type.ndim - 1


def _suits_any_order(equation: Equation) -> bool:
    is_alike = equation.primitive.role is Role.ELEMENTWISE or equation.primitive in _BY_AXIS
    return is_alike and not equation.primitive.multiple_results and _is_large(equation.outputs[0])


def _formless(program: Program) -> set[Value]:
    """Broadcasts, and what is computed from them alone, such as a mask or one label in each row."""
    found = set[Value]()
    for primitive, inputs, params, outputs, _ in program.equations:
        is_label = primitive is scatter_p and params["batch"] and inputs[2].type.shape[params["batch"] :] in ((), (1,))
        arrays = inputs[:1] if is_label else [x for x in inputs if x.type.ndim]
        is_derived = (is_label or primitive.role is Role.ELEMENTWISE) and found.issuperset(arrays)
        if is_derived or primitive in (broadcast_in_dim_p, iota_p):
            found.update(outputs)
    return found


def _is_view(equation: Equation) -> bool:
    return equation.primitive in (transpose_p, reshape_p)


class _Layouts:
    """A *family* is arrays that equations which suit any order connect. `orders` has those that are rearranged."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.orders: dict[Value, Axes] = {}
        # The views that are then just a reshape of such an array, and the arrays once they are computed.
        self.reshaped: dict[Value, Value] = {}
        self.arranged: dict[Value, Array] = {}
        families = self._families()
        # The order that each member's family has chosen, or None until it has.
        self.chosen: dict[Value, Axes | None] = {var: None for family in families for var in family}
        for family in families:
            self._choose(family)

    def _families(self) -> list[list[Value]]:
        """In the order of the program. A broadcast has no layout, and so connects nothing."""
        leaders: dict[Value, Value] = {}
        formless = _formless(self.graph.program)

        def leader(var: Value) -> Value:
            while leaders.setdefault(var, var) is not var:
                leaders[var] = leaders[leaders[var]]
                var = leaders[var]
            return var

        for equation in filter(_suits_any_order, self.graph.program.equations):
            for x in equation.inputs:
                if x.type.ndim and x not in formless:
                    leaders[leader(x)] = leader(equation.outputs[0])
        families = defaultdict(list)
        for var in leaders:
            families[leader(var)].append(var)
        return list(families.values())

    def _choose(self, family: list[Value]) -> None:
        """Each neighbour whose layout is settled votes for it, with its bytes."""
        plain, votes, views = tuple(range(family[0].type.ndim)), Counter[Axes](), []
        computed = list(filter(self._is_computed, family))
        for var in family:
            axes = [Axis(f"axis{number}", size) for number, size in enumerate(var.type.shape)]
            at = tuple(axis.as_index() for axis in axes)
            neighbours = self._readers(var, at) if self._is_computed(var) else self._source(var, at)
            wanted = {other: _order(offset, axes) or plain for other, offset in neighbours}
            views += [(other, var, order) for other, order in wanted.items() if self._is_computed(var)]
            # A tie goes to the order of a product, whose epilogue can then do the work.
            is_product = any(self._is_product(other) for other in wanted)
            votes.update(dict.fromkeys(wanted.values(), var.type.nbytes + is_product))
        best = max(votes, key=votes.__getitem__, default=plain)
        line = best[-2:] if best[-2] + 1 == best[-1] else best[-1:]  # Channels may be cut into groups.
        is_long = all(math.prod(var.type.shape[axis] for axis in line) >= _SHORTEST_LINE for var in computed)
        is_better = votes[best] > votes[plain] and best[-1] != plain[-1] and is_long
        self.chosen |= dict.fromkeys(family, best if is_better else plain)
        if is_better:
            self.orders |= dict.fromkeys(computed, best)
            self.reshaped |= {view: var for view, var, order in views if order == best and view not in self.chosen}

    def _is_product(self, var: Value) -> bool:
        return var in self.graph.definitions and self.graph.definitions[var].primitive.is_contraction

    def _is_computed(self, var: Value) -> bool:
        return var in self.graph.definitions and _suits_any_order(self.graph.definitions[var])

    def _placed(self, var: Value, at: Point, is_member: bool) -> Iterator[tuple[Value, Index]]:
        """`var` and where its element `at` is, unless that is for a family still to choose."""
        if order := self.chosen[var] if is_member else tuple(range(var.type.ndim)):
            yield var, flatten([at[axis] for axis in order], tuple(var.type.shape[axis] for axis in order))

    def _source(self, var: Value, at: Point) -> Iterator[tuple[Value, Index]]:
        """The array that a view shows."""
        while (equation := self.graph.definitions.get(var)) and _is_view(equation):
            (source,) = equation.inputs
            if equation.primitive is transpose_p:
                at = tuple(at[axis] for axis in inverse(equation.params["permutation"]))
            else:
                at = unflatten(flatten(at, var.type.shape), source.type.shape)
            var = source
        # A matrix that is spread out from a small table is gathered where it is read, in either order.
        table = equation.inputs[0] if equation and equation.primitive is gather_p else None
        if table and var.type.ndim == 2 and _SPREAD * table.type.size <= var.type.size:
            return iter(())
        return self._placed(var, at, var in self.chosen and self._is_computed(var))

    def _readers(self, var: Value, at: Point, is_view: bool = False) -> Iterator[tuple[Value, Index]]:
        """The views of `var` that are read in an order of their own."""
        users = [self.graph.program.equations[place] for place in self.graph.users[var]]
        others = [user for user in users if not (_is_view(user) or isinstance(user.primitive, Reduction))]
        if var in self.graph.outputs or not all(map(_suits_any_order, others)):
            yield from self._placed(var, at, False)
        elif is_view and others:
            yield from self._placed(var, at, True)
        for user in filter(_is_view, users):
            yield from self._readers(user.outputs[0], onward(user, at), True)

    def apply(self, equation: Equation, operands: list[Array]) -> Any:
        primitive, inputs, params, outputs, _ = equation
        result: Var | None = next(iter(outputs), None)
        if result in self.reshaped:
            return reshape(self.arranged[self.reshaped[result]], result.type.shape)
        if result in self.orders:
            order = self.orders[result]
            operands = [transpose(x, order) if x.ndim else x for x in operands]
            self.arranged[result] = primitive.bind(*operands, **_reordered(equation, order))
            return transpose(self.arranged[result], inverse(order))
        if isinstance(primitive, Reduction) and inputs[0] in self.orders:
            order = self.orders[inputs[0]]
            kept = [axis for axis in order if axis not in params["axes"]]
            axes = tuple(place for place, axis in enumerate(order) if axis not in kept)
            return transpose(primitive.bind(self.arranged[inputs[0]], axes=axes), tuple(map(kept.index, sorted(kept))))
        return primitive.bind(*operands, **params)


def _order(offset: Index, axes: list[Axis]) -> Axes | None:
    """The axes from outermost to innermost, if `offset` is their position in some order."""
    strides = [offset.stride(axis) for axis in axes]
    if None in strides:
        return None
    order = tuple(sorted(range(len(axes)), key=lambda axis: -(strides[axis] or 2**63)))
    long = [axis for axis in order if axes[axis].extent > 1]
    return tuple(range(len(axes))) if long == sorted(long) else order


def _reordered(equation: Equation, order: Axes) -> Params:
    params = equation.params
    if equation.primitive is concatenate_p:
        return {"axis": order.index(params["axis"])}
    return params | {name: tuple(params[name][axis] for axis in order) for name in _BY_AXIS.get(equation.primitive, ())}
