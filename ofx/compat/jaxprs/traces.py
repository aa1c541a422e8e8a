"""Primitives, traces and tracers with JAX's protocol, for interpreters that users write."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ofx.core.ir.types import ArrayType
from ofx.core.late import LateModule
from ofx.core.tracing import primitive as own
from ofx.core.tracing.array import Array
from ofx.transforms.arguments import abstract_type

_translation = LateModule("ofx.compat.jaxprs.translation")


class Primitive:
    """What JAX's own primitives and those of libraries have in common."""

    multiple_results = call_primitive = False

    def __init__(self, name: str) -> None:
        self.name = name

    def bind(self, *operands: Any, **params: Any) -> Any:
        if isinstance(trace := own.current_trace(), Trace):
            return self.send(trace, operands, params)
        return self.apply(*operands, **params)

    def bind_with_trace(self, trace: own.Trace, operands: Sequence[Any], avals: Any, params: own.Params) -> Any:
        with own.under(trace):
            return self.bind(*operands, **params)

    def get_bind_params(self, params: own.Params) -> own.Params:
        return params

    def send(self, trace: "Trace", operands: Sequence[Any], params: own.Params) -> Any:
        return trace.process_primitive(self, operands, params)

    def apply(self, *operands: Any, **params: Any) -> Any:
        """The result, from ofx's operations."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name


class Trace(own.Trace):
    """A subclass defines `process_primitive`, and may define `process_custom_jvp_call`."""

    def process(self, primitive: own.Primitive, operands: Sequence[Array], params: own.Params) -> Any:
        return _translation.bind_as_jax(primitive, operands, params)

    def process_primitive(self, primitive: Primitive, tracers: Sequence[Any], params: own.Params) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a process_primitive method.")

    def full_raise(self, value: Any) -> Any:
        return value


class _AnyTracer(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, own.Tracer) if cls is Tracer else super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, own.Tracer) if cls is Tracer else super().__subclasscheck__(subclass)


class Tracer(own.Tracer, metaclass=_AnyTracer):
    """Each of ofx's tracers counts as one of these. A subclass sets `_trace` and has an `aval`."""

    __slots__ = ("_trace", "aval")
    aval: Any

    def __init__(self, trace: Trace, aval: Any = None) -> None:
        self._trace = trace
        if aval is not None:
            self.aval = aval

    @property
    def owner(self) -> Trace:  # type: ignore[override]
        return self._trace

    @property
    def type(self) -> ArrayType:  # type: ignore[override]
        return abstract_type(self.aval)


class TraceTag:
    """Marks traces that belong to one transformation."""


@contextmanager
def take_current_trace() -> Iterator[own.Trace]:
    """The trace stays current, so that one which is made in the block has it for a parent."""
    yield own.current_trace()


def set_current_trace(trace: own.Trace, check_leaks: bool = False) -> own.under:
    return own.under(trace)


def full_lower(value: Any) -> Any:
    lower: Callable[[], Any] | None = getattr(value, "full_lower", None)
    return value if lower is None else lower()
