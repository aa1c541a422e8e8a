"""Python functions that close over tracers, and are run later or under another trace."""

import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any

from ofx.core.ir.program import Program
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import EAGER, Params, Primitive, Trace, Tracer, current_trace

# How far to look. A tracer that lies deeper is reported as leaked if it is used.
_DEEPEST = 12


class Rebinding(Trace):
    """Puts other values in the place of the arrays that a function closes over, wherever it uses them."""

    def __init__(self, closure: Sequence[Array], values: Sequence[Array]) -> None:
        super().__init__()
        self.closure = closure
        self.values = dict(zip(map(id, closure), values))

    def owns(self, array: Array) -> bool:
        return id(array) in self.values

    def resolve(self, arrays: Iterable[Any]) -> list[Any]:
        return [self.values.get(id(array), array) for array in arrays]

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        return self.forward(primitive, self.resolve(operands), params)


def _is_live(tracer: Tracer) -> bool:
    trace = current_trace()
    while trace is not EAGER and not trace.owns(tracer):
        trace = trace.parent
    return trace is not EAGER


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        return (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
    if isinstance(value, types.CellType):
        try:
            return (value.cell_contents,)
        except ValueError:  # The variable has no value yet.
            return ()
    if isinstance(value, tuple | list | dict):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, type | types.ModuleType | Program) or not type(value).__dictoffset__:
        return ()
    return vars(value).values()


def reachable_tracers(*roots: Any) -> list[Array]:
    """The live tracers that these functions or objects hold, through closures, containers and attributes."""
    seen: dict[int, Any] = {}
    found: list[Array] = []
    level: Iterable[Any] = roots
    for _ in range(_DEEPEST):
        below: list[Any] = []
        for value in level:
            if value is not None and id(value) not in seen:
                seen[id(value)] = value
                if not isinstance(value, Array):
                    below += _held_by(value)
                elif isinstance(value, Tracer) and _is_live(value):
                    found.append(value)
        if not (level := below):
            break
    return found
