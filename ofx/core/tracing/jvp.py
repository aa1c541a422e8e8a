"""Forward-mode differentiation: each value travels with its tangent."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import add, zeros
from ofx.core.tracing.primitive import Linear, Params, Primitive, Tangent, Trace, Tracer, under


class JVPTracer(Tracer):
    """A value whose tangent is not known to be zero."""

    __slots__ = ("primal", "tangent")

    def __init__(self, owner: Trace, primal: Array, tangent: Array) -> None:
        self.owner = owner
        self.type = primal.type
        self.primal = primal
        self.tangent = tangent

    def concrete(self, error: Any, use: str) -> Any:
        # Branching on the value is harmless, but a float that left would take no derivative along.
        if use in ("float()", "complex()", "NumPy", "tolist()"):
            raise error(
                f"{use} would lose the derivative of a {self.type} that is being differentiated. "
                "Use ofx.numpy, or lax.stop_gradient if no derivative is wanted."
            )
        return self.primal.concrete(error, use)

    def __repr__(self) -> str:
        return f"Differentiated<{self.primal!r}>"


class JVPTrace(Trace):
    """Applies each primitive's `jvp` rule."""

    def pair(self, primal: Array, tangent: Tangent) -> Array:
        return primal if tangent is None else JVPTracer(self, primal, tangent)

    def unpair(self, arrays: Sequence[Array]) -> tuple[list[Array], list[Tangent]]:
        primals = list(arrays)
        tangents: list[Tangent] = [None] * len(primals)
        for position, array in enumerate(arrays):
            if type(array) is JVPTracer and array.owner is self:
                primals[position], tangents[position] = array.primal, array.tangent
        return primals, tangents

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        for operand in operands:
            if type(operand) is JVPTracer and operand.owner is self:
                break
        else:
            return self.forward(primitive, operands, params)
        with under(self.parent):
            result, tangent = primitive.jvp(*self.unpair(operands), **params)
        return list(map(self.pair, result, tangent)) if primitive.multiple_results else self.pair(result, tangent)


def jvp_flat(
    function: Callable[..., Sequence[Array]], primals: Sequence[Array], tangents: Sequence[Tangent]
) -> tuple[list[Array], list[Tangent]]:
    """The results of a function of flat arrays, and their tangents."""
    with JVPTrace() as trace:
        return trace.unpair(function(*map(trace.pair, primals, tangents)))


def instantiate(tangent: Tangent, type: ArrayType) -> Array:
    """`tangent` as an array, even if it is zero."""
    return zeros(type) if tangent is None else tangent


def add_tangents(x: Tangent, y: Tangent) -> Tangent:
    return y if x is None else x if y is None else add(x, y)


def nonzero(tangents: Iterable[Tangent]) -> tuple[bool, ...]:
    return tuple([tangent is not None for tangent in tangents])


def only_where(flags: Iterable[bool], tangents: Iterable[Tangent], primals: Iterable[Array | Linear]) -> list[Tangent]:
    """An array for each tangent that is flagged, and None for the others: a loop or a branch needs one pattern."""
    return [instantiate(t, primal.type) if flag else None for flag, t, primal in zip(flags, tangents, primals)]
