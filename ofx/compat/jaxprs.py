"""ofx's programs in the wrappers in which libraries expect JAX's. They can be printed and run, but not read."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ofx.core import tree
from ofx.core.ir.program import Program
from ofx.core.tracing.array import Array, as_array
from ofx.core.tracing.partial_eval import partial_eval_flat
from ofx.core.tracing.primitive import Linear
from ofx.core.tracing.staging import stage
from ofx.core.tracing.subprograms import Flags, keep_inputs
from ofx.transforms.arguments import Chosen, Numbers, Static, abstract_type, describe
from ofx.transforms.tracing import result_shapes, trace_abstractly


class ClosedJaxpr:
    """A program, and the arrays that are its first inputs."""

    def __init__(self, jaxpr: Program, consts: Sequence[Array]) -> None:
        self.jaxpr, self.consts = jaxpr, list(consts)
        self.in_avals = list(map(describe, jaxpr.input_types[len(consts) :]))
        self.out_avals = list(map(describe, jaxpr.output_types))

    def __repr__(self) -> str:
        return repr(self.jaxpr)


def make_jaxpr(fun: Callable[..., Any], static_argnums: Numbers = (), return_shape: bool = False) -> Callable[..., Any]:
    static = Chosen(fun, "static", static_argnums, None)

    def traced(*args: Any, **kwargs: Any) -> Any:
        staged = trace_abstractly(fun, *static.wrap(Static, args, kwargs))
        closed = ClosedJaxpr(staged.program, staged.captured)
        return (closed, result_shapes(staged)) if return_shape else closed

    return traced


def eval_jaxpr(jaxpr: Program, consts: Sequence[Any], *args: Any) -> list[Array]:
    return jaxpr(*map(as_array, [*consts, *args]))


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
    """Flax's `scan` asks this which results of its body do not depend on the loop."""

    def of_unknown(*unknown: Array) -> list[Array]:
        rest = iter(unknown)
        return list(map(as_array, function(*[value if aval is None else next(rest) for aval, value in inputs])))

    arguments = [Linear(abstract_type(aval)) for aval, _ in inputs if aval is not None]
    results, program, residuals = partial_eval_flat(of_unknown, arguments)
    types = map(describe, program.output_types)
    return program, [PartialVal(next(types) if x is None else None, x) for x in results], residuals


def trace_to_jaxpr_dynamic(function: Callable[..., Any], in_avals: Sequence[Any]) -> tuple[Program, Any, list[Array]]:
    """Newer releases of Flax ask the same with this and `dce_jaxpr`."""
    program, captured = stage(function, list(map(abstract_type, in_avals)))
    return program, list(map(describe, program.output_types)), captured


def dce_jaxpr(jaxpr: Program, used_outputs: Sequence[bool]) -> tuple[Program, Flags]:
    """The part of a program that those outputs need, and which of the inputs it still takes."""
    pruned = jaxpr.pruned(used_outputs)
    return keep_inputs(pruned, pruned.used_inputs), pruned.used_inputs


def flatten_fun_nokwargs(function: Callable[..., Any], arguments: tree.PyTreeDef) -> tuple[Any, Any]:
    """`function` on leaves, and a function that gives its result's structure once it has run."""
    structures = []

    def flat(*leaves: Array) -> list[Any]:
        results, structure = tree.flatten(function(*arguments.unflatten(leaves)))
        structures.append(structure)
        return results

    return flat, lambda: structures[-1]


def flatten_fun(function: Callable[..., Any], arguments: tree.PyTreeDef) -> tuple[Any, Any]:
    """As `flatten_fun_nokwargs`, where `arguments` is the structure of (args, kwargs)."""
    return flatten_fun_nokwargs(lambda args, kwargs: function(*args, **kwargs), arguments)
