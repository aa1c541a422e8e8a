"""Loops that fill an array row by row, as `x.at[t].set(f(x[t - 1]))` does, rewritten to stack their rows.

The loop then carries the last few rows and not the array, so it can run in one kernel.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ofx import lax
from ofx.compiler.passes.counters import Counter, counter_at, counters_of
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Literal, Program, Value
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.staging import stage_closed
from ofx.core.tracing.subprograms import cut
from ofx.lax.control.scan import scan_p, scan_tree
from ofx.lax.primitives.indexing import dynamic_slice_p, dynamic_update_slice_p

_MOST_ROWS_BACK = 8
# The stack stands beside the array for a while, so a huge one is better updated in place.
_MOST_BYTES = 2**29


class _Filling(NamedTuple):
    """Each step writes the next row along `axis`, from `first` on in this `direction`."""

    axis: int
    first: int
    direction: int
    # The array as a step takes it, and after each update.
    versions: list[Value]
    # For each slice that may see a written row, how many steps ago that was.
    ages: dict[Value, int]


def with_rows_stacked(program: Program) -> Program:
    """`program`, with its own scans rewritten."""
    scans = [equation for equation in program.equations if equation.primitive is scan_p]
    definitions: dict[Value, Equation] = {var: e for e in program.equations for var in e.outputs} if scans else {}
    found = {id(scan): plan for scan in scans if (plan := _plan(scan, definitions))}
    if not found:
        return program

    def apply(equation: Equation, operands: list[Array]) -> Any:
        if id(equation) in found:
            return _stacking(*found[id(equation)], operands, **equation.params)
        return equation.primitive.bind(*operands, **equation.params)

    return stage_closed(lambda *inputs: program.run(inputs, apply, Literal.as_array), program.input_types).pruned()


def _plan(scan: Equation, outer: Mapping[Value, Equation]) -> tuple[dict[int, _Filling], dict[Value, Counter]] | None:
    body, length, carried = scan.params["body"], scan.params["length"], scan.params["num_carry"]
    carries = body.inputs[scan.params["num_consts"] :][:carried]
    updated = {e.inputs[0] for e in body.equations if e.primitive is dynamic_update_slice_p}
    places = [
        place for place, var in enumerate(carries) if var in updated and 1 < length <= max(var.type.shape or (0,))
    ]
    if not places:
        return None
    counters = counters_of(scan, outer)
    fillings = {place: found for place in places if (found := _filling(body, carries[place], place, counters, length))}
    return (fillings, counters) if fillings else None


def _filling(
    body: Program, carry: Value, place: int, counters: Mapping[Value, Counter], length: int
) -> _Filling | None:
    versions, reads, writes = [carry], [], []
    for equation in body.equations:
        if equation.primitive is dynamic_update_slice_p and equation.inputs[0] is versions[-1]:
            writes.append(equation)
            versions.append(equation.outputs[0])
        elif equation.primitive is dynamic_slice_p and equation.inputs[0] in versions:
            reads.append(equation)
    uses = [x for x in (*body.outputs, *(x for e in body.equations for x in e.inputs)) if x in versions]
    if body.outputs[place] is not versions[-1] or len(uses) != len(reads) + len(writes) + 1:
        return None
    shape = carry.type.shape

    def rows(equation: Equation, axis: int) -> Counter | None:
        block = equation.outputs[0] if equation.primitive is dynamic_slice_p else equation.inputs[1]
        starts = counter_at(equation.inputs[axis - len(shape)], counters, length)
        return starts.clamped(shape[axis] - 1) if starts and block.type.shape[axis] == 1 else None

    for axis, extent in enumerate(shape):
        touched = [row for equation in (*writes, *reads) if (row := rows(equation, axis))]
        if len(touched) < len(writes) + len(reads) or abs((written := touched[0]).step) != 1:
            continue
        is_dense = 2 * extent * sum(equation.inputs[1].type.size for equation in writes) >= carry.type.size
        is_one_row = all(x == written for x in touched[: len(writes)])
        if not (is_dense and is_one_row) or carry.type.nbytes // extent * length > _MOST_BYTES:
            return None
        ages = dict[Value, int]()
        for equation, read in zip(reads, touched[len(writes) :]):
            age = written.plus(read, -1).times(written.step)
            if max(age.ends) < 0 or (age.first > 0 and age.ends[1] >= length):  # No step has written these yet.
                continue
            if age.step or age.first > _MOST_ROWS_BACK:
                return None
            ages[equation.outputs[0]] = age.first
        return _Filling(axis, written.first, written.step, versions, ages)
    return None


def _stacking(
    fillings: Mapping[int, _Filling],
    counters: Mapping[Value, Counter],
    operands: Sequence[Array],
    *,
    body: Program,
    length: int,
    num_consts: int,
    num_carry: int,
    reverse: bool,
) -> list[Array]:
    consts, carry, xs = cut(operands, num_consts, num_carry)
    owners = {version: place for place, filling in fillings.items() for version in filling.versions}

    def step(_: None, state: list[Any], x: list[Array]) -> Any:
        # In this step, a version of the array that has been updated stands for the row being written.
        def apply(equation: Equation, operands: list[Array]) -> Any:
            primitive, inputs, params, outputs, _ = equation
            if outputs and (known := counters.get(outputs[0])) and not known.step:
                return constant(known.first, *outputs[0].type[1:])
            if not inputs or (place := owners.get(inputs[0])) is None:
                return primitive.bind(*operands, **params)
            axis, _, _, versions, ages = fillings[place]
            age = 0 if primitive is dynamic_update_slice_p else ages.get(outputs[0])
            if age is None:
                return primitive.bind(carry[place], *operands[1:], **params)
            start = axis - carry[place].ndim
            if age:
                operands[0] = state[place][age - 1]
            elif inputs[0] is versions[0]:
                operands[0] = lax.dynamic_slice_in_dim(
                    carry[place], operands[start], 1, axis, allow_negative_indices=False
                )
            operands[start] = constant(0, operands[start].dtype)
            if primitive is dynamic_update_slice_p and operands[1].shape == operands[0].shape:
                return operands[1]
            if params.get("sizes") == operands[0].shape:
                return operands[0]
            return primitive.bind(*operands, **params)

        given = [carry[place] if place in fillings else value for place, value in enumerate(state)]
        results, ys = cut(body.run([*consts, *given, *x], apply, Literal.as_array), num_carry)
        rows = {place: lax.squeeze(results[place], (filling.axis,)) for place, filling in fillings.items()}
        following = [[x, *state[at]][:-1] if at in fillings else x for at, x in enumerate(results)]
        return following, (ys, rows)

    def earlier_rows(x: Array, filling: _Filling) -> list[Array]:
        ages = range(1, max(filling.ages.values(), default=0) + 1)
        return [lax.index_in_dim(x, filling.first - age * filling.direction, filling.axis) for age in ages]

    start = [earlier_rows(x, fillings[place]) if place in fillings else x for place, x in enumerate(carry)]
    # Stacks that would come out backwards are made by a scan in the other direction, if little else must turn too.
    turns = all((filling.direction < 0) != reverse for filling in fillings.values())
    turns = turns and len(body.outputs) == num_carry and all(x.ndim == 1 for x in xs)
    xs, reverse = [lax.rev(x, (0,)) if turns else x for x in xs], reverse != turns
    results, (ys, stacks) = scan_tree(step, None, start, xs, length, reverse)
    for place, (axis, first, direction, _, _) in fillings.items():
        stack = stacks[place] if (direction < 0) == reverse else lax.rev(stacks[place], (0,))
        stack = lax.transpose(stack, (*range(1, axis + 1), 0, *range(axis + 1, stack.ndim)))
        results[place] = _with_rows(carry[place], stack, min(first, first + (length - 1) * direction), axis)
    return [*results, *ys]


def _with_rows(x: Array, rows: Array, lowest: int, axis: int) -> Array:
    """`x` with `rows` from the `lowest` on. If they are most of it, the others are joined to them."""
    if 2 * rows.size <= x.size:
        return lax.dynamic_update_slice_in_dim(x, rows, constant(lowest, dtypes.int32), axis)
    before, _, after = lax.split(x, (lowest, rows.shape[axis], x.shape[axis] - lowest - rows.shape[axis]), axis)
    return lax.concatenate([part for part in (before, rows, after) if part.shape[axis]], axis)
