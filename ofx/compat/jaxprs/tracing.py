"""The functions that make jaxprs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ofx.compat.jaxprs.syntax import ClosedJaxpr, Jaxpr
from ofx.core.tracing.array import Array, as_array
from ofx.core.tracing.partial_eval import partial_eval_flat
from ofx.core.tracing.primitive import Linear
from ofx.core.tracing.staging import stage
from ofx.core.tracing.subprograms import keep_inputs
from ofx.transforms.arguments import Chosen, Numbers, Static, abstract_type, named_after
from ofx.transforms.tracing import result_shapes, trace_abstractly


def make_jaxpr(fun: Callable[..., Any], static_argnums: Numbers = (), return_shape: bool = False) -> Callable[..., Any]:
    static = Chosen(fun, "static", static_argnums, None)

    @named_after(fun)
    def traced(*args: Any, **kwargs: Any) -> Any:
        staged = trace_abstractly(fun, *static.wrap(Static, args, kwargs))
        closed = ClosedJaxpr(Jaxpr.of(staged.program, len(staged.captured)), staged.captured)
        return (closed, result_shapes(staged)) if return_shape else closed

    return traced


class PartialVal(NamedTuple):
    """A value that is known, or else its type."""

    aval: Any
    value: Any

    @staticmethod
    def known(value: Any) -> "PartialVal":
        return PartialVal(None, value)

    @staticmethod
    def unknown(aval: Any) -> "PartialVal":
        return PartialVal(aval, None)


def trace_to_jaxpr_nounits(function: Callable[..., Any], inputs: Sequence[PartialVal]) -> tuple[Any, Any, Any]:
    """Tells which results do not depend on the unknown inputs."""

    def of_unknown(*unknown: Array) -> list[Array]:
        rest = iter(unknown)
        return list(map(as_array, function(*[value if aval is None else next(rest) for aval, value in inputs])))

    arguments = [Linear(abstract_type(aval)) for aval, _ in inputs if aval is not None]
    results, program, residuals = partial_eval_flat(of_unknown, arguments)
    jaxpr = Jaxpr.of(program, len(residuals))
    avals = iter(jaxpr.out_avals)
    return jaxpr, [PartialVal(next(avals) if x is None else None, x) for x in results], residuals


def trace_to_jaxpr_dynamic(function: Callable[..., Any], in_avals: Sequence[Any]) -> tuple[Jaxpr, Any, list[Array]]:
    program, captured = stage(function, list(map(abstract_type, in_avals)))
    jaxpr = Jaxpr.of(program, len(captured))
    return jaxpr, jaxpr.out_avals, captured


def dce_jaxpr(jaxpr: Jaxpr, used_outputs: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """The part of a jaxpr that those outputs need, and which of the constants and inputs it still takes."""
    program, captured = jaxpr.as_program()
    if captured:
        raise ValueError(f"A jaxpr's literals are scalars, but one is a {captured[0].type}.")
    pruned = program.pruned(used_outputs)
    return Jaxpr.of(keep_inputs(pruned, pruned.used_inputs)), list(pruned.used_inputs)
