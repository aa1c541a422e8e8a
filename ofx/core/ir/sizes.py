"""Sizes that are not known yet, such as that of a batch."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from ofx.core.debug.errors import InconclusiveDimensionOperation

# A value for each variable, by name.
Values = Mapping[str, int]
# The least value of each variable.
Variables = Mapping[str, int]


def sample_values(variables: Variables) -> list[Values]:
    """Where sizes are compared: an ordinary point, a step from it along each variable, a far point, and the least."""
    ordinary = {name: variables[name] + 100 + 6 * place for place, name in enumerate(sorted(variables))}
    steps = [ordinary | {name: value + 1} for name, value in ordinary.items()]
    return [ordinary, *steps, {name: 11 * value + 4 for name, value in ordinary.items()}, variables]


class SymbolicSize:
    """A function of some variables, each an integer with a least value. `text` is its formula."""

    def __init__(self, text: str, variables: Variables, at: Callable[[Values], int]) -> None:
        self.text, self.variables, self.at = text, variables, at

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SymbolicSize) or self.variables.keys() != other.variables.keys():
            return False
        return self is other or all(self.at(values) == other.at(values) for values in sample_values(self.variables))

    def __hash__(self) -> int:
        return hash(frozenset(self.variables))

    def __index__(self) -> int:
        raise InconclusiveDimensionOperation(
            f"The size {self} has no value. It can be in the shape of a ShapeDtypeStruct that is given to eval_shape."
        )

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Any) -> Any:
        return combined("{} + {}", operator.add, self, other)

    def __sub__(self, other: Any) -> Any:
        return combined("{} - {}", operator.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return combined("{} - {}", operator.sub, other, self)

    def __mul__(self, other: Any) -> Any:
        return combined("{}*{}", operator.mul, other, self)

    def __floordiv__(self, other: Any) -> Any:
        return combined("floordiv({}, {})", operator.floordiv, self, other)

    def __mod__(self, other: Any) -> Any:
        return combined("mod({}, {})", operator.mod, self, other)

    __radd__, __rmul__ = __add__, __mul__


Size = int | SymbolicSize


def size_at(size: Size, values: Values) -> int:
    return size.at(values) if isinstance(size, SymbolicSize) else operator.index(size)


def variables_of(*sizes: Size) -> Variables:
    return {name: least for size in sizes if isinstance(size, SymbolicSize) for name, least in size.variables.items()}


def combined(template: str, operation: Callable[..., int], *sizes: Size) -> Size:
    """`operation` of the sizes, whose formulas fill `template`."""
    if not (variables := variables_of(*sizes)):
        return operation(*sizes)
    texts = [f"({size})" if " " in str(size) and template[0] == "{" else str(size) for size in sizes]
    return SymbolicSize(template.format(*texts), variables, lambda at: operation(*[size_at(x, at) for x in sizes]))
