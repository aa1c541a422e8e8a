"""Recognising the body of a loop as a stencil: each point of a grid is updated from the points around it.

The body is lowered to scalar expressions, so its spelling does not matter. The grid is taken to be a torus, on which a
read that wraps around is a short shift like any other. Fixed edges are then the conditions that pads and updates leave.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ofx.compiler import cost
from ofx.compiler.fusion.expressions import Expressions
from ofx.core.ir import scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import ZERO, Axis, Index, Point, flatten, unflatten
from ofx.core.ir.program import Equation, Literal, Program, Value, Var
from ofx.core.ir.scalar import FALSE, TRUE, InRange, Load, Scalar
from ofx.core.ir.types import ArrayType, Axes, Shape
from ofx.core.tracing.primitive import Role
from ofx.kernel.rewriting import operands_if
from ofx.lax.primitives.indexing import scatter_p
from ofx.lax.primitives.products import dot_general_p

# The most components of a field, or terms of a sum, and how far the extents of staggered fields may differ.
_MOST_COMPONENTS, _SLACK = 32, 8
# The most elements that are lowered, and the additions up to which a value is computed again at each shift.
_MOST_ELEMENTS, _TRIVIAL_COST = 6000, 2
_FARTHEST_SHIFT = 16

Shift = tuple[int, ...]


class NoStencil(Exception):
    pass


class Neighbour(Scalar):
    """One component of a field, at a `shift` from the point that is being computed."""

    dtype: DType
    field: int
    component: int
    shift: Shift


class Field(NamedTuple):
    """An array whose `dims` lie along the grid. Its others number the components. A counter has no such `dims`."""

    type: ArrayType
    dims: Axes

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(Axis(f"grid{number}", self.type.shape[dim]) for number, dim in enumerate(self.dims))

    @property
    def component_shape(self) -> Shape:
        return tuple(size for dim, size in enumerate(self.type.shape) if dim not in self.dims)

    @property
    def components(self) -> int:
        return math.prod(self.component_shape)

    def points(self) -> list[Point]:
        """Each component, at the point that `axes` name."""
        found = []
        for component in range(self.components):
            at = list(unflatten(ZERO + component, self.component_shape))
            for dim, axis in zip(self.dims, self.axes):
                at.insert(dim, axis.as_index())
            found.append(tuple(at))
        return found


class Stencil(NamedTuple):
    """`fields` are the carries, then their new values, then some intermediates. `values` compute all but the first.

    Those are listed each after all that it reads. Their loads are of the body's inputs by position.
    """

    grid: Shape
    is_periodic: tuple[bool, ...]
    carries: int
    fields: list[Field]
    values: dict[int, list[Scalar]]


def is_local(equation: Equation) -> bool:
    """Whether an element of its result may depend on just a few of its operands'."""
    primitive = equation.primitive
    if primitive.is_reduction:
        return equation.inputs[0].type.size <= _MOST_COMPONENTS * equation.outputs[0].type.size
    if primitive is dot_general_p:
        depth = math.prod(equation.inputs[0].type.shape[axis] for axis in equation.params["contracting"][0])
        return depth <= _MOST_COMPONENTS
    return primitive.is_barrier or not (primitive.is_opaque or primitive.has_effects or primitive is scatter_p)


def find_stencil(body: Program, carries: int) -> Stencil:
    """`body` is legalized, and takes its carries last. Short leading axes are a batch if they can be, or components."""
    if not all(is_local(x) and not x.primitive.is_contraction for x in body.equations):
        raise NoStencil
    shape = max(body.output_types, key=lambda type: type.size).shape
    long = [size for size in shape if size > _MOST_COMPONENTS + _SLACK]
    leading = [size for size in shape[: shape.index(long[0])] if size > 1] if long else []
    for batch in reversed(range(len(leading) + 1) if long else ()):
        try:
            return _Reader(_without_barriers(body), carries, (*leading[:batch], *long)).stencil()
        except (NoStencil, OverflowError):
            continue
    raise NoStencil


def _without_barriers(body: Program) -> Program:
    passed: dict[Value, Value] = {}
    equations = []
    for equation in body.equations:
        inputs = tuple(passed.get(x, x) for x in equation.inputs)
        if equation.primitive.is_barrier:
            passed.update(zip(equation.outputs, inputs))
        else:
            equations.append(equation._replace(inputs=inputs))
    return Program(body.inputs, equations, [passed.get(x, x) for x in body.outputs])


def _as_field(type: ArrayType, grid: Shape) -> Field | None:
    sizes, dims = iter(enumerate(type.shape)), []
    for extent in grid:
        slack = _SLACK if extent > _MOST_COMPONENTS + _SLACK else 0
        dims += [next((dim for dim, size in sizes if abs(size - extent) <= slack), -1)]
    field = Field(type, () if -1 in dims else tuple(dims))
    return field if 0 < field.components <= _MOST_COMPONENTS else None


def _conjuncts(condition: Scalar) -> list[Scalar]:
    return [part for operand in operands_if(condition, "and") for part in _conjuncts(operand)] or [condition]


class _Requests(Expressions):
    """Notes which elements of its operands an equation asks for."""

    def __init__(self) -> None:
        super().__init__({}, lambda *_: TRUE)
        self.of: dict[Value, dict[tuple[Point, Scalar, Field], None]] = defaultdict(dict)
        self.reader: Field
        self._numbers: dict[Value, int] = {}

    def element(self, value: Value, at: Point, guard: Scalar = TRUE) -> Scalar:
        if isinstance(value, Literal) or guard is FALSE or not value.type.size:
            return super().element(value, at, guard)
        self.of[value][at, guard, self.reader] = None
        number = self._numbers.setdefault(value, len(self._numbers))
        return Load(scalar.storage_dtype(value.type.dtype), number, flatten(at, value.type.shape), None)


class _Reader(Expressions):
    def __init__(self, body: Program, carries: int, grid: Shape) -> None:
        super().__init__({x.outputs[0]: x for x in body.equations}, self._load, _MOST_ELEMENTS)
        self.body, self.carried = body, body.inputs[-carries:]
        fields = [field for var in self.carried if (field := _as_field(var.type, grid))]
        if len(fields) < carries:
            raise NoStencil
        self.grid = tuple(map(max, zip(*[[axis.extent for axis in field.axes] for field in fields if field.dims])))
        self.fields = fields * 2
        self.numbers: dict[Value, int] = {var: number for number, var in enumerate(self.carried)}
        self.wraps: set[int] = set()
        self.reader = fields[0]

    def stencil(self) -> Stencil:
        carries, stored = len(self.carried), self._stored()
        for var, field in stored.items():
            is_carried = var in self.body.outputs and self.fields[self.body.outputs.index(var)].dims == field.dims
            self.numbers[var] = carries + self.body.outputs.index(var) if is_carried else len(self.fields)
            self.fields += [] if is_carried else [field]
        values = {}
        for var, field in reversed(stored.items()):
            self.reader, self.built = field, {}
            values[self.numbers[var]] = [self.apply(self.inlined[var], at) for at in field.points()]
        for number, output in enumerate(self.body.outputs, carries):
            if number not in values:
                self.reader, self.built = self.fields[number], {}
                values[number] = [self.element(output, at) for at in self.reader.points()]
        is_periodic = tuple(number in self.wraps for number in range(len(self.grid)))
        return Stencil(self.grid, is_periodic, carries, self.fields, values)

    def _stored(self) -> dict[Var, Field]:
        """The values that cost something and are read at several shifts, from the last to the first."""
        costs: dict[Value, int] = defaultdict(int)
        for equation in self.body.equations:
            own = cost.elementwise_cost(equation) if equation.primitive.role is Role.ELEMENTWISE else 0
            own += equation.primitive.is_reduction * _MOST_COMPONENTS
            costs[equation.outputs[0]] = own + sum(costs[x] for x in set(equation.inputs))
        requests, stored, count = _Requests(), {}, 0
        for var, field in zip(self.body.outputs, self.fields):
            requests.of[var].update({(at, TRUE, field): None for at in field.points()})
        for equation in reversed(self.body.equations):
            wanted = list(requests.of[var := equation.outputs[0]])
            if costs[var] > _TRIVIAL_COST and (own_field := self._field_if_shifted(equation, wanted)):
                stored[var], wanted = own_field, [(at, TRUE, own_field) for at in own_field.points()]
            if (count := count + len(wanted)) > _MOST_ELEMENTS:
                raise NoStencil
            for at, guard, requests.reader in wanted:
                requests.apply(equation, at, guard)
        return stored

    def _field_if_shifted(self, equation: Equation, wanted: Sequence[tuple[Point, Scalar, Field]]) -> Field | None:
        field = _as_field(equation.outputs[0].type, self.grid)
        if not (field and field.dims) or any(axis.extent > size for axis, size in zip(field.axes, self.grid)):
            return None
        # What is only moved is better stored as it was computed, unless its axes were merged then.
        is_reshaped = equation.primitive.keeps_bytes and not _as_field(equation.inputs[0].type, self.grid)
        if equation.primitive.role is Role.MOVEMENT and not is_reshaped:
            return None
        try:
            shifts = {self._shortest(self._place(field, *request)[1]) for request in wanted}
        except NoStencil:
            return None
        return field if len(shifts) > 1 else None

    def element(self, value: Value, at: Point, guard: Scalar = TRUE) -> Scalar:
        if value not in self.numbers or guard is FALSE:
            return super().element(value, at, guard)
        component, distances = self._place(self.fields[self.numbers[value]], at, guard, self.reader)
        shift = self._shortest(distances)
        self.wraps.update(number for number, pair in enumerate(zip(shift, distances)) if pair[0] != pair[1])
        return Neighbour(scalar.storage_dtype(value.type.dtype), self.numbers[value], component, shift)

    def _load(self, var: Var, offset: Index, guard: Scalar) -> Scalar:
        is_safe = guard is TRUE or scalar.in_range(offset, var.type.size) is TRUE
        dtype = scalar.storage_dtype(var.type.dtype)
        return Load(dtype, self.body.inputs.index(var), offset, None if is_safe else guard)

    def _place(self, field: Field, at: Point, guard: Scalar, reader: Field) -> tuple[int, Shift]:
        """The component that is read, and how far that is from the reader's point."""
        component = flatten([x for dim, x in enumerate(at) if dim not in field.dims], field.component_shape)
        if component.terms or len(reader.dims) < len(field.dims):
            raise NoStencil
        # An edge is copied from a fixed place, under a condition that fixes the reader's place as well.
        zeros = [ZERO, *(x.index for x in _conjuncts(guard) if isinstance(x, InRange) and x.size == 1)]
        distances = []
        for dim, axis in zip(field.dims, reader.axes):
            options = [at[dim] - axis.as_index() + zero for zero in zeros]
            if (distance := next((option for option in options if not option.terms), None)) is None:
                raise NoStencil
            distances.append(distance.offset)
        return component.offset, tuple(distances)

    def _shortest(self, distances: Shift) -> Shift:
        shift = tuple((distance + size // 2) % size - size // 2 for distance, size in zip(distances, self.grid))
        if any(abs(step) > (_FARTHEST_SHIFT if size > _SLACK else 0) for step, size in zip(shift, self.grid)):
            raise NoStencil
        return shift
