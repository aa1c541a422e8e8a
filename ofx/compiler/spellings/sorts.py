"""Sorts of which only an end is used, and sorts of a permutation."""

from collections.abc import Sequence
from functools import partial

from ofx import lax
from ofx.compiler.graph import Graph
from ofx.compiler.spellings.rules import replace
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Value
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Role
from ofx.lax.primitives.indexing import scatter_p, take_along
from ofx.lax.primitives.movement import iota_p, pad_in_dim, rev_p, slice_p
from ofx.lax.primitives.sorting import BLOCK_LENGTH, VERY_MANY, ranks_of, sort_p, top_k_p

# Choosing beats sorting for this many elements, in rows this long, of which this share is used.
_MANY, _SHORTEST_ROW, _SHARE = 2**16, 256, 1 / 32
_MOST_DEPTH = 4
# From so many elements on, a gather from them misses a card's cache.
_UNCACHED = 2**24


def _sorts(graph: Graph) -> list[Equation]:
    sorts = [x for x in graph.program.equations if x.primitive is sort_p and x.params["num_keys"] == 1]
    return [
        x for x in sorts if x.inputs[0].type.size > _MANY and x.inputs[0].type.shape[x.params["axis"]] >= _SHORTEST_ROW
    ]


def select_ends(graph: Graph, target: Target) -> None:
    """`argsort(distances)[:, :k]` is found as `top_k` is."""
    for sort in _sorts(graph):
        axis, keys = sort.params["axis"], sort.inputs[0].type
        used = [run for x in sort.outputs for run in _used(graph, x, axis, _MOST_DEPTH)]
        # On a card, choosing takes more launches than a few rows that blocks can sort are worth.
        pays = not target.machine or keys.size > VERY_MANY or keys.shape[axis] > BLOCK_LENGTH
        if used and pays and dtypes.kind(keys.dtype) in "iuf":
            first, last = max(run.stop for run in used), keys.shape[axis] - min(run.start for run in used)
            if 0 < min(first, last) <= _SHARE * keys.shape[axis]:
                # A descending sort reverses its keys, which a sweep could not follow if they were reversed again.
                maker = graph.definitions.get(sort.inputs[0])
                flips = maker if maker and maker.primitive is rev_p and maker.params["axes"] == (axis,) else None
                end = partial(_end, axis, min(first, last), last < first, flips is not None)
                replace(graph, sort.outputs, end, [(flips or sort).inputs[0], *sort.inputs], sort.line)


def expand_top_k(graph: Graph, target: Target) -> None:
    """Those that no sweep has taken."""
    for primitive, inputs, params, outputs, line in graph.program.equations:
        if primitive is top_k_p:
            is_turned = bool(target.machine) and inputs[0].type.size > _UNCACHED and _is_turned(graph, inputs[0])
            replace(graph, outputs, partial(top_k_p.expand, **params, is_turned=is_turned), inputs, line)


def _is_turned(graph: Graph, x: Value) -> bool:
    """Whether a transpose has brought the last axis of `x` there, so that its elements lie far apart."""
    while (equation := graph.definitions.get(x)) and (
        equation.primitive.role is Role.ELEMENTWISE or equation.primitive is rev_p
    ):
        x = max(equation.inputs, key=lambda operand: operand.type.ndim)
    is_transpose = equation and equation.primitive is basics.transpose_p
    return bool(equation and is_transpose and equation.params["permutation"][-1] != x.type.ndim - 1)


def _used(graph: Graph, x: Value, axis: int, depth: int) -> list[range]:
    """Runs along `axis` outside which nothing reads `x`."""
    size, runs = x.type.shape[axis], []
    if x in graph.outputs or not depth:
        return [range(size)]
    for user in (graph.program.equations[place] for place in graph.users[x]):
        if user.primitive is slice_p:
            runs.append(range(user.params["starts"][axis], user.params["limits"][axis]))
        elif user.primitive is rev_p or (user.primitive.role is Role.ELEMENTWISE and len(user.outputs) == 1):
            later, turns = _used(graph, user.outputs[0], axis, depth - 1), axis in user.params.get("axes", ())
            runs += [range(size - run.stop, size - run.start) if turns else run for run in later]
        else:
            return [range(size)]
    return runs


def _end(axis: int, count: int, is_last: bool, is_flipped: bool, keys: Array, *operands: Array) -> list[Array]:
    """`operands` sorted by `keys`, or by their reverse, with zeros in all but `count` places at one end."""
    size, last = keys.shape[axis], keys.ndim - 1
    ranks = basics.move_axis(ranks_of(keys), axis, last)
    ranks = ranks if is_last else lax.bitwise_not(ranks)
    # At the last end, the later of equal elements are wanted.
    order = top_k_p.bind(ranks if is_last == is_flipped else lax.rev(ranks, (last,)), k=count)[1]
    order = lax.rev(lax.sub(size - 1, order), (last,)) if is_last else order
    margins = (size - count, 0) if is_last else (0, size - count)
    parts = [take_along(x, basics.move_axis(order, last, axis), axis) for x in operands]
    return [pad_in_dim(x, basics.zero_like(x), axis, *margins) for x in parts]


def invert_permutations(graph: Graph, target: Target) -> None:
    """In `argsort(argsort(x))`, the keys of the second sort say where each element goes."""
    for sort in _sorts(graph):
        keys, axis = sort.inputs[0], sort.params["axis"]
        earlier = graph.definitions.get(keys)
        if earlier and earlier.primitive is sort_p and earlier.params["axis"] == axis:
            counted = graph.definitions.get(earlier.inputs[earlier.outputs.index(keys)])
            is_permutation = counted and counted.primitive is iota_p and counted.params["axis"] == axis
            if is_permutation and keys.type.dtype in (dtypes.int32, dtypes.int64) and keys.type.shape[axis] < 2**31:
                replace(graph, sort.outputs, partial(_placed, axis), sort.inputs, sort.line)


def _placed(axis: int, keys: Array, *others: Array) -> Sequence[Array]:
    last = keys.ndim - 1
    goals, *moved = (basics.move_axis(x, axis, last) for x in (keys, *others))
    placed = [scatter_p.bind(basics.zeros(x.type), x, goals, axes=(last,), batch=last, combine="set") for x in moved]
    return [lax.broadcasted_iota(keys.dtype, keys.shape, axis), *[basics.move_axis(x, last, axis) for x in placed]]
