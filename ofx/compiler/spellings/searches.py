"""`argmax` and `argmin` of lines that are too long to be kept between their two passes."""

import math
from functools import partial

from ofx import lax
from ofx.compiler.graph import Graph
from ofx.compiler.spellings.rules import replace
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Literal, Value
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Primitive
from ofx.lax.operands import other_axes, replaced
from ofx.lax.primitives.elementwise import eq_p, ne_p, or_p
from ofx.lax.primitives.indexing import take_along
from ofx.lax.primitives.movement import iota_p
from ofx.lax.primitives.reductions import reduce_max_p, reduce_min_p

# The most bytes of its lines that a block keeps, and of a whole array that the caches do.
_KEPT_BYTES, _CACHED_BYTES = 2**18, 2**24
# Memory gives so many bytes at a time, so neighbouring lines are searched together.
_BURST_BYTES = 64


def search_by_groups(graph: Graph, target: Target) -> None:
    for search in graph.program.equations:
        if search.primitive is reduce_min_p and search.inputs[0].type.size and (peak := _peak_sought(graph, search)):
            (axis,), type = search.params["axes"], peak.inputs[0].type
            size, itemsize = type.shape[axis], type.dtype.itemsize
            together = min(math.prod(type.shape[axis + 1 :]), _BURST_BYTES // itemsize)
            # A group's extreme is moved three times, and the members of the best group bring their neighbours.
            width = min(1 << math.isqrt(3 * size // together).bit_length(), size)
            # A table of distances may be far too large to exist, and so may a part of it.
            fits = type.nbytes * (1 / width + 2 * width / size) <= target.chunk_bytes
            if fits and type.nbytes > _CACHED_BYTES and size * together * itemsize > _KEPT_BYTES:
                function = partial(_by_groups, peak.primitive, axis, width, search.outputs[0].type.dtype)
                replace(graph, [*peak.outputs, *search.outputs], function, peak.inputs, search.line)


def _peak_sought(graph: Graph, search: Equation) -> Equation | None:
    """The reduction to the extremes whose first places `search` finds, if it is written as `lax.argmax` writes it."""

    def made_by(x: Value, *primitives: Primitive) -> Equation | None:
        maker = graph.definitions.get(x)
        return maker if maker and maker.primitive in primitives else None

    axes, shape = search.params["axes"], search.inputs[0].type.shape
    if not (choice := made_by(search.inputs[0], basics.select_p)):
        return None
    found, places, last = choice.inputs
    counting = made_by(places, iota_p)
    counts = counting and (counting.params["axis"],) == axes and dtypes.is_integer(places.type.dtype)
    if not (counts and isinstance(last, Literal) and last.value == shape[axes[0]] - 1):
        return None
    either = made_by(found, or_p)
    if not (equal := made_by(either.inputs[0] if either else found, eq_p)):
        return None
    (x, extremes), nans = equal.inputs, either and made_by(either.inputs[1], ne_p)
    if not (nans.inputs == (x, x) if nans else not (either or dtypes.is_inexact(x.type.dtype))):
        return None
    # Other work on the extremes, such as a softmax, needs the second pass anyway.
    spread = graph.only_user(extremes) and made_by(extremes, basics.broadcast_in_dim_p)
    if spread and spread.params["axes"] == other_axes(len(shape), axes):
        (extremes,) = spread.inputs
    peak = made_by(extremes, reduce_max_p, reduce_min_p)
    return peak if peak and (peak.inputs, peak.params["axes"]) == ((x,), axes) else None


def _by_groups(reduce: Primitive, axis: int, width: int, dtype: dtypes.DType, x: Array) -> list[Array]:
    """The extremes and their places, which lie in the first best group or in what is left after the last group."""
    search, (count, rest) = lax.argmax if reduce is reduce_max_p else lax.argmin, divmod(x.shape[axis], width)
    whole = lax.slice_in_dim(x, 0, count * width, axis=axis)
    groups = lax.reshape(whole, (*x.shape[:axis], count, width, *x.shape[axis + 1 :]))
    start = lax.mul(search(reduce.bind(groups, axes=(axis + 1,)), axis, dtype), width)

    def place(member: Array, start: Array) -> Array:
        return lax.select(lax.lt(member, width), lax.add(start, member), lax.add(member, (count - 1) * width))

    members = lax.broadcasted_iota(dtype, replaced(x.shape, axis, width + rest), axis)
    candidates = take_along(x, place(members, lax.expand_dims(start, (axis,))), axis)
    return [reduce.bind(candidates, axes=(axis,)), place(search(candidates, axis, dtype), start)]
