"""Recognising work that differs from earlier work only in its arrays, so that identical layers are lowered once."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ofx.core.equality import exactly
from ofx.core.ir.program import Equation, Program, Value, Var, with_programs


class Outline(NamedTuple):
    """Two with the same `key` compute the same from the variables at the same places among their `numbers`."""

    key: tuple[Any, ...]
    numbers: dict[Var, int]


def outline_of_program(program: Program) -> Hashable:
    """Equal for two programs if they differ only in their variables. Their lines count."""
    numbers = {var: number for number, var in enumerate(program.inputs)}

    def named(values: Sequence[Value]) -> tuple[Any, ...]:
        return tuple([numbers[x] if isinstance(x, Var) else (x.type, x.value.tobytes()) for x in values])

    parts: list[Any] = [program.input_types]
    for primitive, inputs, params, outputs, line in program.equations:
        plain = with_programs(params, outline_of_program)  # type: ignore[arg-type]
        parts.append((primitive, named(inputs), exactly(tuple(plain.items())), line))
        numbers.update(zip(outputs, itertools.count(len(numbers))))
    return *parts, named(program.outputs)


class Outlines:
    """Serves a program and its bodies. Its callers keep what they make of an outline in `made`, by numbers."""

    def __init__(self) -> None:
        self.made: dict[Hashable, Any] = {}
        self._operations: dict[Hashable, int] = {}
        self._operation_of: dict[Var, int] = {}

    def of(self, equations: Sequence[Equation], inlined: Mapping[Var, Equation]) -> Outline:
        """The outline of `equations`, and of all the `inlined` ones that they read."""
        numbers = {equation.outputs[0]: number for number, equation in enumerate(equations)}
        key: list[Any] = [len(equations)]
        for equation in (reached := list(equations)):
            key.append(self._operation(equation))
            for x in equation.inputs:
                if not isinstance(x, Var):
                    key.append(x.value.tobytes())
                elif x in numbers:
                    key.append(numbers[x])
                else:
                    numbers[x] = len(numbers)
                    key.append("inlined" if x in inlined else "stored")
                    if x in inlined:
                        reached.append(inlined[x])
        return Outline(tuple(key), numbers)

    def _operation(self, equation: Equation) -> int:
        """A number for all that an equation is, apart from its variables and its line."""
        (result,) = equation.outputs
        if result not in self._operation_of:
            # A product's `stored` are variables, which have had their effect on what is inlined.
            params = [(name, exactly(value)) for name, value in equation.params.items() if name != "stored"]
            whole = equation.primitive, result.type, *[x.type for x in equation.inputs], *params
            self._operation_of[result] = self._operations.setdefault(whole, len(self._operations))
        return self._operation_of[result]
