"""Rules for control flow. A subgraph reads what stays constant straight from the graph around it."""

from collections.abc import Sequence

from ofx import Array
from ofx import numpy as jnp
from ofx.core.ir.program import Program
from ofx.extend import ArrayType
from ofx.onnx.exporting.movement import take
from ofx.onnx.exporting.writer import ints, nodes, rule, subgraph

# A Loop's body takes the step's number and the condition before its carry.
_COUNTERS = ArrayType((), jnp.dtype("int64")), ArrayType((), jnp.dtype("bool"))


@rule("cond")
def cond(index: Array, *operands: Array, branches: Sequence[Program]) -> list[Array]:
    *earlier, last = branches
    if not (earlier and last.outputs):
        return last(*operands)
    then = subgraph(lambda: last(*operands), [])
    otherwise = subgraph(lambda: cond(index, *operands, branches=earlier), [])
    return nodes("If", [index >= len(earlier)], last.output_types, then_branch=then, else_branch=otherwise)


@rule("while")
def while_loop(*operands: Array, condition: Program, body: Program, num_consts: int) -> list[Array]:
    consts, carry = operands[:num_consts], operands[num_consts:]

    def step(number: Array, going: Array, *carry: Array) -> list[Array]:
        new = body(*consts, *carry)
        return [*condition(*consts, *new), *new]

    graph = subgraph(step, [*_COUNTERS, *body.output_types])
    return nodes("Loop", [None, *condition(*operands), *carry], body.output_types, body=graph) if carry else []


@rule("scan")
def scan(*operands: Array, body: Program, length: int, num_consts: int, num_carry: int, reverse: bool) -> list[Array]:
    consts, carry, xs = operands[:num_consts], operands[num_consts:][:num_carry], operands[num_consts + num_carry :]
    carried = body.output_types[:num_carry]
    stacked = [y.with_shape((length, *y.shape)) for y in body.output_types[num_carry:]]
    if not (length and body.outputs):
        return [*carry, *(jnp.zeros(y.shape, y.dtype) for y in stacked)]

    def step(number: Array, going: Array, *carry: Array) -> list[Array]:
        place = length - 1 - number if reverse else number
        return [going, *body(*consts, *carry, *(take(x, place, 0) for x in xs))]

    graph = subgraph(step, [*_COUNTERS, *carried])
    results = nodes("Loop", [ints(length), jnp.asarray(True), *carry], [*carried, *stacked], body=graph)
    return [*results[:num_carry], *(y[::-1] if reverse else y for y in results[num_carry:])]
