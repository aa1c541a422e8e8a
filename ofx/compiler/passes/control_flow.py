"""Rewriting scan, while and cond as the two kinds of control flow that a plan has."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ofx.compiler.passes.movement import reshape
from ofx.compiler.primitives import repeat_p, switch_p, uninitialized_p
from ofx.core.ir import dtypes
from ofx.core.ir.program import Program, Var
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import convert
from ofx.lax.primitives.elementwise import max_p, min_p, sub_p
from ofx.lax.primitives.indexing import dynamic_slice_p, dynamic_update_slice_p
from ofx.lax.primitives.movement import iota_p

if TYPE_CHECKING:
    from ofx.compiler.passes.legalize import Legalizer


def lower_scan(
    trace: "Legalizer",
    operands: Sequence[Array],
    *,
    body: Program,
    length: int,
    num_consts: int,
    num_carry: int,
    reverse: bool,
    reason: str,
) -> list[Array]:
    consts, xs = operands[:num_consts], operands[num_consts + num_carry :]
    stacks = [uninitialized_p.bind(type=y.with_shape((length, *y.shape))) for y in body.output_types[num_carry:]]
    state = [*map(trace.unshared, operands[num_consts : num_consts + num_carry]), *stacks]

    def step(iteration: Array, *state: Array) -> list[Array]:
        i = sub_p.bind(_int32(length - 1), iteration) if reverse else iteration
        results = body(*consts, *state[:num_carry], *[i if _counts_steps(trace, x) else _row(x, i) for x in xs])
        return results[:num_carry] + [_with_row(ys, i, y) for ys, y in zip(state[num_carry:], results[num_carry:])]

    if length <= 1:
        return step(_int32(0), *state) if length else state
    program, captured = trace.nested(in_loop=True).stage(step, [ArrayType((), dtypes.int32), *[x.type for x in state]])
    params = {"body": program, "count": length, "num_consts": len(captured), "stacked": len(stacks), "reason": reason}
    return trace.record(repeat_p, trace.in_memory([*captured, *state]), params)


def lower_while(
    trace: "Legalizer", operands: Sequence[Array], *, condition: Program, body: Program, num_consts: int, reason: str
) -> list[Array]:
    consts = operands[:num_consts]

    def flagged(carry: Sequence[Array]) -> list[Array]:
        return [convert(condition(*consts, *carry)[0], dtypes.int32), *carry]

    def step(_: Array, *carry: Array) -> list[Array]:
        return flagged(body(*consts, *carry))

    state = flagged(operands[num_consts:])
    program, captured = trace.nested(in_loop=True).stage(step, [x.type for x in state])
    params = {"body": program, "count": None, "num_consts": len(captured), "stacked": 0, "reason": reason}
    return trace.record(repeat_p, trace.in_memory([*captured, *state]), params)[1:]


def lower_cond(trace: "Legalizer", operands: Sequence[Array], *, branches: tuple[Program, ...]) -> list[Array]:
    index = min_p.bind(max_p.bind(operands[0], _int32(0)), _int32(len(branches) - 1))
    staged = [trace.nested(in_loop=False).stage(lambda run=branch: run(*operands[1:]), []) for branch in branches]
    shared = {id(x): x for _, captured in staged for x in captured}

    def taking_all(program: Program, captured: list[Array]) -> Program:
        own = dict(zip(map(id, captured), program.inputs))
        return Program([own.get(key) or Var(x.type) for key, x in shared.items()], program.equations, program.outputs)

    params = {"branches": tuple(taking_all(*pair) for pair in staged)}
    return trace.record(switch_p, trace.in_memory([index, *shared.values()]), params)


def _counts_steps(trace: "Legalizer", xs: Array) -> bool:
    return xs.ndim == 1 and xs.dtype == dtypes.int32 and trace.producer(xs, iota_p) is not None


def _int32(value: int) -> Array:
    return constant(value, dtypes.int32)


def _row(xs: Array, i: Array) -> Array:
    return reshape(dynamic_slice_p.bind(xs, i, *[_int32(0)] * (xs.ndim - 1), sizes=(1, *xs.shape[1:])), xs.shape[1:])


def _with_row(ys: Array, i: Array, y: Array) -> Array:
    return dynamic_update_slice_p.bind(ys, reshape(y, (1, *y.shape)), i, *[_int32(0)] * y.ndim)
