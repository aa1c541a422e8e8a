"""Letting a CPU walk down the columns whose sums return to them, as a normalisation's do.

Summed split by split, each of those would take a pass over the whole array. A walk keeps a few columns in the cache for
all its passes, and is one kernel.
"""

import math

from ofx.compiler.graph import Graph, keeps_elements
from ofx.compiler.primitives import partial_sums_p
from ofx.compiler.target import Target
from ofx.core.ir.program import Equation, Program, Var
from ofx.core.tracing.basics import broadcast_in_dim_p, reduce_sum_p
from ofx.lax.primitives.movement import reshape_p

# A walk gains on an array of this many bytes, with columns up to this long, unless its rows are a multiple of this far
# apart and so crowd into a few sets of the cache.
_FEWEST_BYTES, _LONGEST_COLUMN, _CROWDED_BYTES = 2**19, 512, 512
_LONGEST_SEARCH = 32


def with_columns_walked(program: Program, target: Target) -> Program:
    sums = [x for x in program.equations if x.primitive is partial_sums_p and _suits_a_walk(x, target)]
    if not sums:
        return program
    graph = Graph(program)
    # Splits can share their pass with the sums of rows that they follow, as in Sinkhorn's iteration.
    of_rows = [
        x for x in program.equations if x.primitive.is_reduction and x.inputs[0].type.ndim - 1 in x.params["axes"]
    ]
    follows_rows = graph.ancestors_among([x.outputs[0] for x in of_rows])
    for _, (x,), params, (parts,), line in sums:
        shape, last = x.type.shape, graph.only_user(parts)
        if last and not follows_rows[x] and _returns(graph, last.outputs[0], x.type.size):
            count = next(count for count in range(len(shape)) if math.prod(shape[:count]) == params["rows"])
            total = Var(x.type.with_shape(shape[count:]))
            summing = Equation(reduce_sum_p, (x,), {"axes": tuple(range(count))}, (total,), line)
            flat = Equation(reshape_p, (total,), {"shape": last.outputs[0].type.shape}, last.outputs, line)
            graph.redefine([parts, *last.outputs], [summing, flat])
    return graph.rewritten()


def _suits_a_walk(sums: Equation, target: Target) -> bool:
    x, rows = sums.inputs[0].type, sums.params["rows"]
    is_wide = x.size // rows >= 16 * target.busy_rows and x.nbytes // rows % _CROWDED_BYTES != 0
    return bool(target.vector_bytes) and is_wide and rows <= _LONGEST_COLUMN and x.nbytes >= _FEWEST_BYTES


def _returns(graph: Graph, sums: Var, size: int) -> bool:
    """Whether `sums`, or what becomes of each, is broadcast to `size` elements again."""
    pending = [sums]
    for _ in range(_LONGEST_SEARCH):
        for user in (graph.program.equations[place] for place in (graph.users[pending.pop(0)] if pending else ())):
            if user.primitive is broadcast_in_dim_p and user.outputs[0].type.size == size:
                return True
            pending += user.outputs if keeps_elements(user) else ()
    return False
