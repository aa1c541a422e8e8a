"""The table of operators. A function's signature says what its operator accepts.

Inputs are passed by position and attributes by name, so one parameter serves where an attribute later became an input.
A `Literal` annotation lists an attribute's supported values. A parameter named `opset` gets the model's version,
one named `outputs` the number of results that the node uses, and one named `stream` its random numbers.
Several results are a tuple.
"""

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from ofx.onnx.values import Static, Value, dynamic, static

Function = TypeVar("Function", bound=Callable[..., Any])
# From a node's attributes, with its inputs among them, to the thing that is unsupported, if any.
# An input is None if it is left out, an array if it is a constant, and otherwise `...`.
Check = Callable[[dict[str, Any]], str | Literal[False] | None]


class Operator:
    """A function, with what the graph needs to know about it.

    `folds`: if all inputs are static, so is the result. `reads_types_only`: the inputs' values make no difference.
    `fixed`: the places of inputs that are better static than trained. `refuses`: a check that is made at load.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        folds: bool = True,
        reads_types_only: bool = False,
        fixed: Sequence[int] = (),
        refuses: Check | None = None,
    ) -> None:
        self.function, self.folds, self.reads_types_only = function, folds, reads_types_only
        self._fixed, self._refuses = fixed, refuses
        self._signature = inspect.signature(function)
        inputs = [each for each in self._signature.parameters.values() if each.kind < each.KEYWORD_ONLY]
        self._kinds = [each.annotation for each in inputs]
        self.required_inputs = sum(each.default is each.empty for each in inputs)

    def _kind(self, place: int) -> Any:
        return self._kinds[min(place, len(self._kinds) - 1)]

    def _as_annotated(self, x: Value, place: int) -> Any:
        if (kind := self._kind(place)) is Value:
            return x
        return static(x) if kind is Static else dynamic(x)

    def is_static(self, place: int) -> bool:
        return self._kind(place) is Static or place in self._fixed

    def context(self, **facts: Any) -> dict[str, Any]:
        """Those of `facts` that the function asks for."""
        return {name: value for name, value in facts.items() if name in self._signature.parameters}

    def faults(
        self, constants: Sequence[np.ndarray | None], names: Sequence[str], attributes: dict[str, Any]
    ) -> list[str]:
        """All that is unsupported about a node whose inputs have these `names`, and values where those are known."""
        parameters = self._signature.parameters
        found = [f"attribute {name}" for name in attributes if name not in parameters]
        accepted = {name: value for name, value in attributes.items() if name in parameters}
        for name, value in accepted.items():
            annotation = parameters[name].annotation
            if typing.get_origin(annotation) is Literal and value not in typing.get_args(annotation):
                found.append(f"{name}={value!r}")
        inputs = [... if name and value is None else value for name, value in zip(names, constants)]
        try:
            bound = self._signature.bind(*inputs, **accepted)
        except TypeError as error:
            return [*found, str(error)]
        bound.apply_defaults()
        refused = self._refuses and self._refuses(bound.arguments)
        return [*found, refused] if refused else found

    def apply(self, inputs: Sequence[Value], attributes: dict[str, Any]) -> tuple[Value, ...]:
        results = self.function(*[self._as_annotated(x, place) for place, x in enumerate(inputs)], **attributes)
        return results if isinstance(results, tuple) else (results,)


_OPERATORS: dict[str, dict[int, Operator]] = {}


def operator(name: str, since: int = 1, **traits: Any) -> Callable[[Function], Function]:
    """Registers a function as the meaning of `name` from opset `since` until the next one that is registered."""

    def register(function: Function) -> Function:
        _OPERATORS.setdefault(name, {})[since] = Operator(function, **traits)
        return function

    return register


def find(name: str, opset: int) -> Operator | None:
    versions = _OPERATORS.get(name, {})
    return versions.get(max((since for since in versions if since <= opset), default=0))
