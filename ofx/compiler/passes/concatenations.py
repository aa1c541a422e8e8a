"""Working on the pieces of a concatenation that is only reduced or sliced apart again, as a flattened pytree is.

Each element of a concatenation chooses among all of its pieces, and so costs as much as one element of each.
"""

import heapq
import itertools
from functools import reduce

from ofx import lax
from ofx.compiler.graph import Graph
from ofx.compiler.passes.simplify import simplify
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Program, Value
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.call import call_p
from ofx.core.tracing.primitive import Role
from ofx.core.tracing.staging import stage_closed
from ofx.lax.operands import other_axes, replaced
from ofx.lax.primitives.movement import concatenate_p, slice_p
from ofx.lax.primitives.products import dot_general_p

# Fewer pieces, or fewer elements in all, are cheap to choose among. The work that is repeated for each has a limit.
_MANY_PIECES, _MANY_ELEMENTS, _MOST_EQUATIONS = 5, 2**22, 2048


def split_concatenations(program: Program) -> Program:
    costly = list(filter(_is_costly, program.equations))
    if not costly:
        return program
    graph, claimed = Graph(program), set[Value]()
    for joining in costly:
        chain, ends = _followers(joining, graph)
        made = [equation.outputs[0] for equation in (*chain, *ends)]
        if ends and claimed.isdisjoint(made) and len(chain) * len(ends) * len(joining.inputs) <= _MOST_EQUATIONS:
            claimed.update(made)
            for end in ends:
                graph.redefine(end.outputs, [_piece_by_piece(joining, _leading_to(end, chain), end)])
    return simplify(graph.rewritten()) if claimed else program


def _is_costly(equation: Equation) -> bool:
    if equation.primitive is not concatenate_p or len(equation.inputs) < _MANY_PIECES:
        return False
    # Pieces of one length are more likely a few fields, whose shared work is best done in one kernel.
    return equation.outputs[0].type.size >= _MANY_ELEMENTS and len({x.type.shape for x in equation.inputs}) > 1


def _followers(joining: Equation, graph: Graph) -> tuple[list[Equation], list[Equation]]:
    """The elementwise equations that follow, and those that end them. Nothing, if any needs the whole array."""
    (whole,), chain, ends = joining.outputs, [], []
    joined, waiting, axis = {whole}, list(graph.users[whole]), joining.params["axis"]
    seen = set(waiting)
    while waiting:
        equation = graph.program.equations[heapq.heappop(waiting)]
        if equation.primitive.role is Role.ELEMENTWISE:
            chain.append(equation)
            joined.add(equation.outputs[0])
            for user in set(graph.users[equation.outputs[0]]) - seen:
                seen.add(user)
                heapq.heappush(waiting, user)
        elif _can_end(equation, [x in joined for x in equation.inputs], axis):
            ends.append(equation)
        else:
            return [], []
    return (chain, ends) if joined.isdisjoint(graph.outputs) else ([], [])


def _can_end(equation: Equation, is_joined: list[bool], axis: int) -> bool:
    if equation.primitive is dot_general_p:
        side = is_joined.index(True)
        is_thin = any(x.type.ndim == len(axes) for x, axes in zip(equation.inputs, equation.params["contracting"]))
        alike = all(is_joined) and equation.params["contracting"][0] == equation.params["contracting"][1]
        return is_thin and not equation.params["batch"][side] and (alike or not all(is_joined))
    return equation.primitive.is_reduction or (equation.primitive is slice_p and equation.params["strides"][axis] == 1)


def _leading_to(end: Equation, chain: list[Equation]) -> list[Equation]:
    wanted, found = set(end.inputs), []
    for equation in reversed(chain):
        if equation.outputs[0] in wanted:
            wanted.update(equation.inputs)
            found.append(equation)
    return found[::-1]


def _piece_by_piece(joining: Equation, chain: list[Equation], end: Equation) -> Equation:
    axis, made = joining.params["axis"], {equation.outputs[0] for equation in (joining, *chain)}
    operands = tuple(dict.fromkeys(x for each in (joining, *chain, end) for x in each.inputs if x not in made))
    spans = list(itertools.pairwise(itertools.accumulate((x.type.shape[axis] for x in joining.inputs), initial=0)))

    def compute(*arrays: Array) -> list[Array]:
        whole = dict(zip(operands, arrays))
        pieces: dict[Value, list[Array]] = {joining.outputs[0]: [whole[x] for x in joining.inputs]}

        def cut(x: Value, along: int | None) -> list[Array]:
            if x in pieces or along is None or not x.type.shape:
                return pieces.get(x) or [whole[x]] * len(spans)
            return [lax.slice_in_dim(whole[x], *span, axis=along) for span in spans]

        for each in chain:
            parts = zip(*[cut(x, axis) for x in each.inputs])
            pieces[each.outputs[0]] = [each.primitive.bind(*part, **each.params) for part in parts]
        if end.primitive is slice_p:
            return [_sliced(pieces[end.inputs[0]], spans, axis, **end.params)]
        if end.primitive is not dot_general_p:
            return [_reduced(end, pieces[end.inputs[0]], axis)]
        side, contracting = int(end.inputs[0] not in pieces), end.params["contracting"]
        along = dict(zip(contracting[side], contracting[1 - side])).get(axis)
        wide = dtypes.accumulator(dtype := end.outputs[0].type.dtype)
        params = end.params | {"dtype": dtype if along is None else wide}
        products = [dot_general_p.bind(*pair, **params) for pair in zip(*[cut(x, along) for x in end.inputs])]
        if along is not None:
            return [basics.convert(reduce(basics.add, products), dtype)]
        before = side * (end.inputs[0].type.ndim - len(contracting[0]))
        return [
            lax.concatenate(products, before + other_axes(end.inputs[side].type.ndim, contracting[side]).index(axis))
        ]

    return Equation(
        call_p, operands, {"body": stage_closed(compute, [x.type for x in operands])}, end.outputs, end.line
    )


def _reduced(reduction: Equation, pieces: list[Array], axis: int) -> Array:
    axes, dtype, primitive = reduction.params["axes"], pieces[0].dtype, reduction.primitive
    if axis not in axes:
        return lax.concatenate(
            [primitive.bind(x, axes=axes) for x in pieces], other_axes(pieces[0].ndim, axes).index(axis)
        )
    wide = dtypes.float32 if dtype in dtypes.NARROW_FLOATS else dtype
    parts = [lax.expand_dims(primitive.bind(basics.convert(x, wide), axes=axes), (0,)) for x in pieces]
    return basics.convert(primitive.bind(lax.concatenate(parts, 0), axes=(0,)), dtype)


def _sliced(
    pieces: list[Array],
    spans: list[tuple[int, int]],
    axis: int,
    *,
    starts: tuple[int, ...],
    limits: tuple[int, ...],
    strides: tuple[int, ...],
) -> Array:
    parts = []
    for piece, (low, high) in zip(pieces, spans):
        first, last = (min(max(at[axis], low), high) - low for at in (starts, limits))
        parts.append(lax.slice(piece, replaced(starts, axis, first), replaced(limits, axis, last), strides))
    return lax.concatenate([part for part in parts if part.shape[axis]] or parts[:1], axis)
