"""Giving a computation its quickest spelling. docs/spellings.md lists the rules.

None changes a result beyond the order of sums and the rounding inside a product, nor where it has NaN or infinity.
"""

from collections.abc import Callable, Sequence

from ofx.compiler.graph import Graph
from ofx.compiler.passes.simplify import simplify
from ofx.compiler.spellings import (
    batches,
    convolutions,
    few_outputs,
    narrowing,
    regular_indices,
    scatter_sums,
    searches,
    selections,
    shifts,
    sorts,
)
from ofx.compiler.target import Target
from ofx.core.ir.program import Program
from ofx.core.tracing.primitive import Primitive
from ofx.lax.primitives.indexing import gather_p, scatter_p
from ofx.lax.primitives.movement import concatenate_p
from ofx.lax.primitives.products import dot_general_p
from ofx.lax.primitives.reductions import reduce_min_p
from ofx.lax.primitives.sorting import sort_p, top_k_p

Rule = Callable[[Graph, Target], None]

_ON_PRODUCTS: Sequence[Rule] = (
    narrowing.cut_before_products,
    selections.look_up_rows,
    convolutions.join_stacked,
    convolutions.join_summed,
    convolutions.join_side_by_side,
    convolutions.join_shifted_results,
    convolutions.put_channels_innermost,
    few_outputs.multiply_before_shifting,
    batches.multiply_before_widening,
    batches.contract_summed_batches,
    batches.multiply_repeats_once,
    batches.swap_transposed,
)
# The rules in order, by a primitive that a program must have for them.
_RULES: dict[Primitive, Sequence[Rule]] = {
    sort_p: (sorts.select_ends, sorts.expand_top_k, sorts.invert_permutations),
    top_k_p: (sorts.expand_top_k,),
    gather_p: (regular_indices.slice_at_regular_indices,),
    scatter_p: (regular_indices.slice_at_regular_indices, scatter_sums.chain_summed, scatter_sums.stack_chained),
    dot_general_p: _ON_PRODUCTS,
    reduce_min_p: (searches.search_by_groups,),
    concatenate_p: (shifts.cut_stacks_as_windows,),
}
# These give sweeps what they look for: a `top_k`, and as lines the heads that share their keys.
_BEFORE_SWEEPS: dict[Primitive, Sequence[Rule]] = {
    sort_p: (sorts.select_ends,),
    dot_general_p: (batches.group_few_queries,),
}


def respell(program: Program, target: Target) -> Program:
    """`program`, which is simplified, after each rule has redefined what it can. Bodies are left as they are."""
    return _with_those_needed(program, {top_k_p: _RULES[top_k_p]} if target.any_size else _RULES, target)


def respell_for_sweeps(program: Program, target: Target) -> Program:
    return program if target.any_size else _with_those_needed(program, _BEFORE_SWEEPS, target)


def _with_those_needed(program: Program, table: dict[Primitive, Sequence[Rule]], target: Target) -> Program:
    primitives = {equation.primitive for equation in program.equations}
    rules = list({rule: None for primitive, listed in table.items() if primitive in primitives for rule in listed})
    return with_rules(program, rules, target) if rules else program


def with_rules(program: Program, rules: Sequence[Rule], target: Target) -> Program:
    graph = Graph(program)
    for rule in rules:
        rule(graph, target)
        if (rewritten := graph.rewritten()) is not graph.program:
            graph = Graph(simplify(rewritten))
    return graph.program
