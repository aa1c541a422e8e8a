"""Saying why a table of scores is stored, for `explain`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ofx.compiler.graph import Graph
from ofx.compiler.planning.plan import Launch, Plan, Product, Repeat, walk
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation
from ofx.core.ir.types import ArrayType
from ofx.core.runtime.backend import Note
from ofx.core.runtime.memory import size_text
from ofx.core.tracing import basics
from ofx.core.tracing.primitive import Role
from ofx.kernel.sweep_ir import MOST_PLACES, Sweep
from ofx.kernel.tile_ir import Contraction
from ofx.lax.primitives.elementwise import exp2_p, exp_p, mul_p
from ofx.lax.primitives.indexing import gather_p
from ofx.lax.primitives.movement import concatenate_p, pad_p, slice_p
from ofx.lax.primitives.reductions import reduce_max_p, reduce_min_p
from ofx.lax.primitives.sorting import sort_p, top_k_p

# A smaller table is not worth a note, and its uses are followed this far.
_LARGE, _MOST_ARRAYS = 2**20, 200
FOLDS = basics.reduce_sum_p, reduce_max_p, reduce_min_p
_VERBS = {concatenate_p: "concatenated", slice_p: "sliced", pad_p: "padded", sort_p: "sorted", gather_p: "indexed"}


class Unsuited(Exception):
    """A table is better left as it is. The message says why, in words that follow "because"."""


class Refusal(NamedTuple):
    """Why the `table` that is made at a `line` of the user's is stored."""

    table: ArrayType
    line: str
    reason: str


def needs_whole(user: Equation | None, owner: Equation | None) -> str:
    """Why a sweep cannot serve `user`, which is None for the program's end. The program is a body of `owner`."""
    if user is None and owner:
        return "it leaves the body of a loop or a cond, as it does for a gradient unless that body is under checkpoint"
    if user is None:
        return "it is returned"
    if user.primitive in _VERBS:
        return f"it is {_VERBS[user.primitive]}"
    if user.primitive is top_k_p:
        return f"{user.params['k']} of each line are chosen, and a sweep keeps up to {MOST_PLACES}, of 16 or 32 bits"
    if user.primitive.is_contraction:
        return "the product that takes it is not along its lines, or not 8 to 256 wide"
    if user.primitive in FOLDS and dtypes.is_inexact(user.outputs[0].type.dtype):
        return "it is reduced along something else than its whole rows or columns, as for the gradient of a bias"
    return f"{user.primitive} takes it, which a sweep cannot do"


def is_table(graph: Graph, product: Equation) -> bool:
    """Whether a result is used as scores are: it is compared along its lines, or its exponentials are summed."""
    size, is_stack = product.outputs[0].type.size, product.primitive.is_reduction or product.params["batch"][0]
    if size < _LARGE or not (is_stack or all(2 * x.type.size <= size for x in product.inputs)):
        return False
    pending, seen, primitives = list(product.outputs), set(product.outputs), set()
    while pending and len(seen) < _MOST_ARRAYS:
        for user in map(graph.program.equations.__getitem__, graph.users[pending.pop()]):
            primitives.add(user.primitive)
            if user.primitive.role is not Role.OTHER and user.outputs[0] not in seen:
                seen.add(user.outputs[0])
                pending.append(user.outputs[0])
    is_summed = any(primitive.is_reduction or primitive.is_contraction for primitive in primitives)
    is_compared = not primitives.isdisjoint((reduce_max_p, reduce_min_p, top_k_p, sort_p))
    return is_compared or (is_summed and not primitives.isdisjoint((exp_p, exp2_p)))


def is_written_out_product(graph: Graph, equation: Equation) -> bool:
    terms = graph.definitions.get(equation.inputs[0]) if equation.primitive is basics.reduce_sum_p else None
    makers = [graph.definitions.get(x) for x in terms.inputs] if terms and terms.primitive is mul_p else [None]
    return all(maker and maker.primitive is basics.broadcast_in_dim_p for maker in makers)


def with_refusals(plan: Plan, refusals: Sequence[Refusal]) -> Plan:
    """`plan` with notes on the large tables that it stores. A later pass may have kept one in a block."""
    if not (large := [each for each in dict.fromkeys(refusals) if each.table.size >= _LARGE]):
        return plan
    lines: set[str] = set()
    for step in walk(plan.steps):
        kernels = [call.kernel for call in step.calls] if isinstance(step, Launch) else []
        if isinstance(step, Product) or any(isinstance(kernel, Contraction | Sweep) for kernel in kernels):
            lines.update(map(str, step.lines))  # type: ignore[union-attr]
    has_loops, notes = any(isinstance(step, Repeat) for step in walk(plan.steps)), []
    for table, line, reason in (each for each in large if str(each.line) in lines):
        how = "stored in chunks" if has_loops and plan.arena_bytes + sum(plan.result_bytes) < table.nbytes else "stored"
        notes.append(Note(f"The table of scores {table} ({size_text(table.nbytes)}) is {how}, because {reason}.", line))
    return replace(plan, notes=(*notes, *plan.notes))
