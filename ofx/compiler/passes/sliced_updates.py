"""Updating an array where it lies, when its slices are taken out, changed a little and put back, as caches are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ofx.compiler.passes.movement import reshape
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Literal, Program, Value, with_programs
from ofx.core.ir.types import Shape
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import broadcast_to
from ofx.core.tracing.primitive import Access
from ofx.core.tracing.staging import stage_closed
from ofx.lax.primitives.indexing import dynamic_update_slice_p, scatter_p
from ofx.lax.primitives.movement import concatenate_p, iota_p, reshape_p, slice_p

Definitions = Mapping[Value, Equation]


class _Slice(NamedTuple):
    """`whole[corner]` after some small `updates`, of which the last is listed first."""

    whole: Value
    corner: tuple[int, ...]
    updates: list[Equation]


def with_slices_in_place(program: Program) -> Program:
    """`program`, in which such updates are made to the whole array, and the slices are read from that."""
    equations = list(map(_with_inner, program.equations))
    definitions: dict[Value, Equation] = {var: equation for equation in equations for var in equation.outputs}
    # For each update of a slice, the array that the slices are put together as.
    goals: dict[Value, tuple[Value, _Slice]] = {}
    for equation in reversed(equations):
        slices = _put_back(equation, definitions)
        found = {update.outputs[0]: (equation.outputs[0], each) for each in slices for update in each.updates}
        if goals.keys().isdisjoint(found):
            goals.update(found.items())
    if any(new is not old for new, old in zip(equations, program.equations)):
        program = Program(program.inputs, equations, program.outputs)
    if not goals:
        return program
    values: dict[Value, Array] = {}
    latest: dict[Value, Array] = {}

    def apply(equation: Equation, operands: list[Array]) -> Any:
        values.update(zip(equation.inputs, operands))
        if (var := next(iter(equation.outputs), None)) in latest:
            return latest[var]
        if var not in goals:
            return equation.primitive.bind(*operands, **equation.params)
        goal, (whole, index, _) = goals[var]
        corner = [constant(at, dtypes.int32) for at in index]
        latest[goal] = update_within(latest[goal] if goal in latest else values[whole], corner, equation, operands)
        return _sliced(latest[goal], index, var.type.shape)

    return stage_closed(lambda *inputs: program.run(inputs, apply, Literal.as_array), program.input_types).pruned()


def _with_inner(equation: Equation) -> Equation:
    if not equation.primitive.holds_programs or equation.primitive.is_routine:
        return equation
    changed = equation._replace(params=with_programs(equation.params, with_slices_in_place))
    return equation if changed.subprograms() == equation.subprograms() else changed


def _put_back(equation: Equation, definitions: Definitions) -> list[_Slice]:
    """The slices, if the result of `equation` is one array with each of them back in its place."""
    if equation.primitive is concatenate_p and equation.params["axis"] == 0:
        slices = [_slice_behind(x, definitions) for x in equation.inputs]
        whole = slices[0] and slices[0].whole
        are_in_order = all(each and each[:2] == (whole, (place,)) for place, each in enumerate(slices))
        if whole and are_in_order and whole.type.shape == equation.outputs[0].type.shape:
            return list(filter(None, slices))
    found: list[_Slice] = []
    for base, part, *starts in _update_chain(equation, definitions):
        each = _slice_behind(part, definitions)
        corner = tuple(int(x.value) if isinstance(x, Literal) else None for x in starts)
        if not each or corner[: len(each.corner)] != each.corner:
            break
        if any(
            x.whole is not each.whole or x.corner == each.corner or len(x.corner) != len(each.corner) for x in found
        ):
            break
        found.append(each)
        if part.type.shape != (1,) * len(each.corner) + each.whole.type.shape[len(each.corner) :]:
            break
        if base is each.whole:
            return found
    return []


def _update_chain(equation: Equation | None, definitions: Definitions) -> Iterator[Sequence[Value]]:
    while equation and equation.primitive is dynamic_update_slice_p:
        yield equation.inputs
        equation = definitions.get(equation.inputs[0])


def _slice_behind(value: Value, definitions: Definitions) -> _Slice | None:
    updates = []
    while (equation := definitions.get(value)) and equation.primitive is not slice_p:
        is_update = equation.primitive in (dynamic_update_slice_p, scatter_p)
        if is_update and equation.primitive.accesses(equation) == {0: Access.UPDATE}:
            updates.append(equation)
        elif equation.primitive is not reshape_p:
            return None
        value = equation.inputs[0]
    if not equation:
        return None
    whole, shape = equation.inputs[0], value.type.shape
    for leading in range(1, len(shape)):
        rest = whole.type.shape[leading:]
        if shape == (1,) * leading + rest and all(update.outputs[0].type.shape == rest for update in updates):
            return _Slice(whole, equation.params["starts"][:leading], updates)
    return None


def update_within(whole: Array, index: Sequence[Array], update: Equation, operands: Sequence[Array]) -> Array:
    """`whole`, with `update` made to `whole[index]` in place of the first of its `operands`."""
    _, part, *places = operands
    if update.primitive is dynamic_update_slice_p:
        return update.primitive.bind(whole, reshape(part, (1,) * len(index) + part.shape), *index, *places)
    shape, batch = places[0].shape, range(update.params["batch"])
    leading = [broadcast_to(at, shape) for at in index]
    leading += [iota_p.bind(dtype=dtypes.int32, shape=shape, axis=axis) for axis in batch]
    axes = (*range(len(leading)), *(axis + len(index) for axis in update.params["axes"]))
    return scatter_p.bind(whole, part, *leading, *places, **update.params | {"axes": axes, "batch": 0})


def _sliced(whole: Array, index: tuple[int, ...], shape: Shape) -> Array:
    starts, limits = index + (0,) * len(shape), tuple(at + 1 for at in index) + shape
    return reshape(slice_p.bind(whole, starts=starts, limits=limits, strides=(1,) * whole.ndim), shape)
