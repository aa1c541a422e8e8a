"""The IR: typed equations in single-assignment form. A program is never changed once it is built."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ofx.core.debug.source import at_line
from ofx.core.ir.types import ArrayType
from ofx.core.runtime import devices
from ofx.core.tracing.array import Array, ConcreteArray

if TYPE_CHECKING:
    from ofx.core.tracing.primitive import Params, Primitive


class Var:
    """A value that is defined once, by an equation or as an input."""

    __slots__ = ("type",)

    def __init__(self, type: ArrayType) -> None:
        self.type = type

    def __repr__(self) -> str:
        return f"Var({self.type})"


class Literal:
    """A 0-d constant. Larger constants are passed in as inputs, so a program is structure alone."""

    __slots__ = ("type", "value")

    def __init__(self, type: ArrayType, value: np.ndarray) -> None:
        self.type = type
        self.value = value

    def as_array(self) -> ConcreteArray:
        return ConcreteArray(self.type, self.value.view(), devices.host())

    def __repr__(self) -> str:
        return f"{self.value}:{self.type}"


Value = Var | Literal


class Equation(NamedTuple):
    """`outputs = primitive(*inputs, **params)`, written by the user at `line`."""

    primitive: "Primitive"
    inputs: tuple[Value, ...]
    params: "Params"
    outputs: tuple[Var, ...]
    line: str

    def subprograms(self) -> list["Program"]:
        return programs_among(self.params)

    @property
    def has_effects(self) -> bool:
        if self.primitive.has_effects or not self.params:
            return self.primitive.has_effects
        return any(program.has_effects for program in self.subprograms())


def programs_among(params: "Params") -> list["Program"]:
    """The programs among the parameters, where they stand alone or in a tuple."""
    groups = (value if isinstance(value, tuple) else (value,) for value in params.values())
    return [item for group in groups for item in group if isinstance(item, Program)]


def with_programs(params: "Params", change: Callable[["Program"], "Program"]) -> dict[str, Any]:
    """The parameters, with `change` applied to the programs among them."""

    def changed(value: Any) -> Any:
        if isinstance(value, tuple) and value and isinstance(value[0], Program):
            return tuple(map(change, value))
        return change(value) if isinstance(value, Program) else value

    return {name: changed(value) for name, value in params.items()}


class Program:
    """A function from arrays to arrays that closes over nothing. Programs compare by identity."""

    def __init__(self, inputs: Sequence[Var], equations: Sequence[Equation], outputs: Sequence[Value]) -> None:
        self.inputs = tuple(inputs)
        self.equations = tuple(equations)
        self.outputs = tuple(outputs)
        # What transformations made of this program, kept for as long as the program itself.
        self.derived: dict[Any, Any] = {}

    @cached_property
    def input_types(self) -> tuple[ArrayType, ...]:
        return tuple(var.type for var in self.inputs)

    @cached_property
    def output_types(self) -> tuple[ArrayType, ...]:
        return tuple(value.type for value in self.outputs)

    @cached_property
    def has_effects(self) -> bool:
        return any(equation.has_effects for equation in self.equations)

    @cached_property
    def meshes(self) -> frozenset[Any]:
        """The meshes that equations state layouts on. None stands for whichever one the program runs on."""
        own = {equation.params["mesh"] for equation in self.equations if "mesh" in equation.params}
        nested = (equation.subprograms() for equation in self.equations if equation.primitive.holds_programs)
        return frozenset(own).union(*(program.meshes for programs in nested for program in programs))

    def __call__(self, *arguments: Array) -> list[Array]:
        """Applies the equations under the current trace."""

        def apply(equation: Equation, operands: list[Array]) -> Any:
            return equation.primitive.bind(*operands, **equation.params)

        return self.run(arguments, apply, Literal.as_array)

    def interpret(self, *arguments: np.ndarray) -> list[np.ndarray]:
        """The reference result, from each primitive's NumPy implementation."""

        def apply(equation: Equation, operands: list[np.ndarray]) -> Any:
            return equation.primitive.interpret(equation, operands)

        with np.errstate(all="ignore"):
            return self.run(arguments, apply, lambda literal: literal.value)

    def run(
        self, arguments: Sequence[Any], apply: Callable[[Equation, list[Any]], Any], literal: Callable[[Literal], Any]
    ) -> list[Any]:
        """Runs the program on values of any kind, with `apply` for each equation and `literal` for each constant."""
        values = dict(zip(self.inputs, arguments, strict=True))

        def read(sources: Sequence[Value]) -> list[Any]:
            return [values[source] if isinstance(source, Var) else literal(source) for source in sources]

        for line, equations in itertools.groupby(self.equations, attrgetter("line")):
            with at_line(line):
                for equation in equations:
                    result = apply(equation, read(equation.inputs))
                    if equation.primitive.multiple_results:
                        values.update(zip(equation.outputs, result, strict=True))
                    else:
                        values[equation.outputs[0]] = result
        return read(self.outputs)

    def pruned(self, keep: Sequence[bool] | None = None) -> "Program":
        """The program with only the outputs to `keep` (by default all), and only the equations that they need."""
        outputs = self.outputs if keep is None else tuple(itertools.compress(self.outputs, keep))
        needed = set(outputs)
        equations = []
        for equation in reversed(self.equations):
            used = [var in needed for var in equation.outputs]
            if any(used) or equation.has_effects:
                equation = equation.primitive.prune(equation, used)
                needed.update(equation.inputs)
                equations.append(equation)
        return Program(self.inputs, equations[::-1], outputs)

    @cached_property
    def without_effects(self) -> "Program":
        """The program without the equations that are there only for their effects, to be run a second time."""
        if not self.has_effects:
            return self
        used = set(self.outputs).union(*(equation.inputs for equation in self.equations))
        equations = [
            equation._replace(params=with_programs(equation.params, lambda inner: inner.without_effects))
            for equation in self.equations
            if not used.isdisjoint(equation.outputs)
        ]
        return Program(self.inputs, equations, self.outputs)

    @cached_property
    def used_inputs(self) -> tuple[bool, ...]:
        """For each input, whether any equation or output mentions it."""
        mentioned = set(self.outputs).union(*(equation.inputs for equation in self.equations))
        return tuple(var in mentioned for var in self.inputs)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the structure that is the same in every process. Source lines do not count."""
        numbers = {var: number for number, var in enumerate(self.inputs)}

        def name(value: Value) -> Any:
            return numbers[value] if isinstance(value, Var) else (value.value.tobytes(), value.type)

        def describe(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(describe, value))
            return value.fingerprint if isinstance(value, Program) else value

        parts: list[Any] = [self.input_types]
        for primitive, inputs, params, outputs, _ in self.equations:
            parts.append((primitive.name, [*map(name, inputs)], describe(tuple(params.items()))))
            numbers.update(zip(outputs, itertools.count(len(numbers))))
        parts.append([*map(name, self.outputs)])
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def __repr__(self) -> str:
        return "\n".join(_format(self, variable_names()))


def variable_names() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=length))


def _format(program: Program, fresh: Iterator[str]) -> list[str]:
    names: dict[Value, str] = {}

    def define(variables: Sequence[Var]) -> str:
        names.update(zip(variables, fresh))
        return ", ".join(f"{names[var]}: {var.type}" for var in variables)

    def use(values: Sequence[Value]) -> list[str]:
        return [names[value] if isinstance(value, Var) else str(value.value) for value in values]

    lines = [f"program({define(program.inputs)}):"]
    for equation in program.equations:
        nested = equation.subprograms()
        params = [
            f"{name}={value}"
            for name, value in equation.params.items()
            if not (nested and isinstance(value[0] if value and isinstance(value, tuple) else value, Program))
        ]
        lines.append(f"  {define(equation.outputs)} = {equation.primitive}({', '.join(use(equation.inputs) + params)})")
        lines += [f"    {line}" for inner in nested for line in _format(inner, fresh)]
    return [*lines, f"  return {', '.join(use(program.outputs))}"]
