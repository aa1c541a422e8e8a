"""Vectorising: each value stands for one example, and carries all of them along an extra axis."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array, as_array
from ofx.core.tracing.basics import batch_size, move_batch
from ofx.core.tracing.primitive import Batched, Params, Primitive, Trace, Tracer, under
from ofx.core.tracing.subprograms import Flags, placeholder


class BatchTracer(Tracer):
    """A value that differs between examples."""

    __slots__ = ("batched",)

    def __init__(self, owner: Trace, batched: Batched) -> None:
        self.owner = owner
        self.type = batched.value.type.with_shape(batched.shape)
        self.batched = batched

    def origin(self) -> str:
        return " It is mapped by vmap, so it has a value for each example."


class BatchTrace(Trace):
    """Applies each primitive's `batch` rule."""

    def wrap(self, x: Batched) -> Array:
        return x.value if x.axis is None else BatchTracer(self, x)

    def unwrap(self, x: Array) -> Batched:
        return x.batched if type(x) is BatchTracer and x.owner is self else Batched(x, None)

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        if not any(map(self.owns, operands)):
            return self.forward(primitive, operands, params)
        with under(self.parent):
            try:
                result = primitive.batch(*map(self.unwrap, operands), **params)
            except (TypeError, ValueError, IndexError):
                if not primitive.multiple_results:
                    # If the operands do not fit, say so in the shapes that the user wrote.
                    primitive.infer(*[operand.type for operand in operands], **params)
                raise
        return list(map(self.wrap, result)) if primitive.multiple_results else self.wrap(result)


def batch_flat(function: Callable[..., Sequence[Array]], arguments: Sequence[Batched]) -> list[Batched]:
    """The results of a function of flat arrays for every example."""
    with BatchTrace() as trace:
        return list(map(trace.unwrap, function(*map(trace.wrap, arguments))))


def batch_stacked(function: Callable[..., Sequence[Array]], arguments: Sequence[Batched]) -> list[Array]:
    """As `batch_flat`, with every result mapped along its first axis."""
    size = batch_size(arguments)
    return [move_batch(result, size) for result in batch_flat(function, arguments)]


def on_each_element(function: Callable[..., Sequence[Any]], *arrays: Array) -> list[Array]:
    """The results of a user's function of scalars, at each element of `arrays`, which have one shape."""
    if not arrays[0].shape:
        return list(map(as_array, function(*arrays)))
    return batch_stacked(partial(on_each_element, function), [Batched(x, 0) for x in arrays])


def is_mapped(values: Sequence[Batched]) -> Flags:
    return tuple([x.axis is not None for x in values])


def placed(x: Batched, mapped: bool, size: int, axis: int = 0) -> Batched:
    """`x` mapped along `axis` if it is to be `mapped`, and otherwise as it is."""
    return Batched(move_batch(x, size, axis), axis) if mapped else x


def mapped_at(example: ArrayType, axis: int | None, size: int) -> Batched:
    """A placeholder for `size` examples along `axis`."""
    shape = example.shape if axis is None else (*example.shape[:axis], size, *example.shape[axis:])
    return Batched(placeholder(example.with_shape(shape)), axis)
