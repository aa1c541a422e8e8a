"""Building the scalar expression for an element of an array, back to the arrays that are in memory."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ofx.core.ir import scalar
from ofx.core.ir.index import ZERO, Index, Point, flatten
from ofx.core.ir.program import Equation, Literal, Value, Var
from ofx.core.ir.scalar import FALSE, TRUE, Load, Scalar
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.basics import Reduction

# Python's stack is short, so deeper expressions are built in pieces.
_MAX_DEPTH = 60

Request = tuple[Var, Point, Scalar]


class _TooDeep(Exception):
    def __init__(self, request: Request) -> None:
        self.request = request


class Expressions:
    """Lowers the variables that have an equation in `inlined`; any other is read from memory, by `fetch`.

    An element that is asked for twice is built once. Building more than `limit` raises OverflowError.
    """

    def __init__(
        self, inlined: Mapping[Any, Equation], fetch: Callable[[Var, Index, Scalar], Scalar], limit: float = math.inf
    ) -> None:
        self.inlined = inlined
        self.limit = limit
        self.fetch = fetch
        # The results of the equations that were used, in the order that they were met.
        self.applied: dict[Var, None] = {}
        self.built: dict[Request, Scalar] = {}
        self._depth = 0

    def element(self, value: Value, at: Point, guard: Scalar = TRUE) -> Scalar:
        """`value[at]`, which need only be right, or in bounds, where `guard` holds."""
        if isinstance(value, Literal):
            return scalar.const(value.value, value.type.dtype)
        if guard is FALSE or 0 in value.type.shape:
            return scalar.zero(value.type.dtype)
        if value not in self.inlined:
            return self.fetch(value, flatten(at, value.type.shape), guard)
        request = (value, at, guard if at else TRUE)
        if request not in self.built:
            if self._depth >= _MAX_DEPTH:
                raise _TooDeep(request)
            (self._build if self._depth else self._build_in_pieces)(request)
        return self.built[request]

    def apply(self, equation: Equation, at: Point, guard: Scalar = TRUE) -> Scalar:
        """The element `at` of an equation's result."""
        self.applied[equation.outputs[0]] = None
        operands = [_Operand(self, value, guard) for value in equation.inputs]
        if isinstance(equation.primitive, Reduction):
            return _unrolled(equation.primitive.operation, operands[0], equation.params["axes"], at)
        return equation.primitive.lower(at, *operands, **equation.params)

    def _build(self, request: Request) -> None:
        var, at, guard = request
        if len(self.built) > self.limit:
            raise OverflowError("The expression is too large.")
        self._depth += 1
        try:
            self.built[request] = self.apply(self.inlined[var], at, guard)
        finally:
            self._depth -= 1

    def _build_in_pieces(self, request: Request) -> None:
        pending = [request]
        while pending:
            try:
                self._build(pending[-1])
                pending.pop()
            except _TooDeep as deep:
                pending.append(deep.request)


@dataclass(slots=True)
class _Operand:
    expressions: Expressions
    value: Value
    guard: Scalar

    @property
    def type(self) -> ArrayType:
        return self.value.type

    def __getitem__(self, at: Point) -> Scalar:
        return self.expressions.element(self.value, at, self.guard)

    def read(self, at: Point, *, when: Scalar) -> Scalar:
        return self.expressions.element(self.value, at, scalar.all_of(self.guard, when))


def _unrolled(operation: str, x: _Operand, axes: tuple[int, ...], at: Point) -> Scalar:
    kept = iter(at)
    choices = [
        [ZERO + i for i in range(size)] if axis in axes else [next(kept)] for axis, size in enumerate(x.type.shape)
    ]
    return reduce(lambda a, b: scalar.apply(operation, a, b), [x[point] for point in itertools.product(*choices)])


class Slots:
    """Numbers the variables that a kernel reads and writes, in the order that it first meets them."""

    def __init__(self, first: Sequence[Var] = ()) -> None:
        self.variables = list(first)
        self._numbers = {var: number for number, var in enumerate(first)}

    def __getitem__(self, var: Var) -> int:
        if var not in self._numbers:
            self._numbers[var] = len(self.variables)
            self.variables.append(var)
        return self._numbers[var]

    def load(self, var: Var, offset: Index, guard: Scalar) -> Scalar:
        safe = guard is TRUE or scalar.in_range(offset, var.type.size) is TRUE
        return Load(scalar.storage_dtype(var.type.dtype), self[var], offset, None if safe else guard)
