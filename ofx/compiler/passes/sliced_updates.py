"""Updating an array where it lies, when its slices are taken out, changed a little and put back, as caches are."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ofx.compiler.passes.counters import counters_of
from ofx.compiler.passes.movement import reshape
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Literal, Program, Value, with_programs
from ofx.core.ir.types import Axes, Shape
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import broadcast_to, convert, select, select_p
from ofx.core.tracing.primitive import Access
from ofx.core.tracing.staging import stage_closed
from ofx.lax.control.scan import scan_p
from ofx.lax.primitives.indexing import clamped, dynamic_slice_p, dynamic_update_slice_p, gather_p, scatter_p
from ofx.lax.primitives.movement import concatenate_p, iota_p, reshape_p, slice_p

Definitions = Mapping[Value, Equation]
# An index for each leading axis. One that is computed is clamped where it is used.
_Corner = tuple[int | Value, ...]


class _Slice(NamedTuple):
    """`whole[corner]` after some small `updates`, of which the last is listed first.

    With a `condition` it is put back only if that holds, as `.at[layer].set` drops a layer that is out of range.
    """

    whole: Value
    corner: _Corner
    updates: list[Equation]
    condition: Value | None = None


def with_slices_in_place(program: Program, truths: Collection[Value] = ()) -> Program:
    """`program`, in which such updates are made to the whole array, and the slices are read from that.

    The updates of a slice that is not put back after all are undone, once its readers have seen them.
    `truths` always hold, as the test that `.at[layer].set` makes of a loop's counter does.
    """
    definitions: dict[Value, Equation] = {var: equation for equation in program.equations for var in equation.outputs}
    equations = [_with_inner(equation, definitions) for equation in program.equations]
    # For each update of a slice, the array that the slices are put together as.
    goals: dict[Value, tuple[Value, _Slice]] = {}
    for equation in reversed(equations):
        slices = _put_back(equation, definitions, truths)
        found = {update.outputs[0]: (equation.outputs[0], each) for each in slices for update in each.updates}
        if goals.keys().isdisjoint(found):
            goals.update(found.items())
    if any(new is not old for new, old in zip(equations, program.equations)):
        program = Program(program.inputs, equations, program.outputs)
    if not goals:
        return program
    values: dict[Value, Array] = {}
    latest: dict[Value, Array] = {}
    undoings: dict[Value, list[Callable[[Array], Array]]] = defaultdict(list)

    def apply(equation: Equation, operands: list[Array]) -> Any:
        values.update(zip(equation.inputs, operands))
        if (var := next(iter(equation.outputs), None)) in latest:
            return reduce(lambda x, undo: undo(x), undoings[var], latest[var])
        if var not in goals:
            return equation.primitive.bind(*operands, **equation.params)
        goal, (whole, index, _, condition) = goals[var]
        corner = [
            constant(at, dtypes.int32) if isinstance(at, int) else convert(clamped(values[at], size), dtypes.int32)
            for at, size in zip(index, whole.type.shape)
        ]
        if condition:
            before = _read_within(values[whole], corner, equation, operands)
            undoings[goal].append(lambda x: _undone(values[condition], before, x, corner, equation, operands))
        latest[goal] = update_within(latest[goal] if goal in latest else values[whole], corner, equation, operands)
        return reshape(_sliced(latest[goal], index, corner), var.type.shape)

    ordered = _postponed(program, {goal for goal, each in goals.values() if each.condition})
    return stage_closed(lambda *inputs: ordered.run(inputs, apply, Literal.as_array), program.input_types).pruned()


def _postponed(program: Program, variables: Collection[Value]) -> Program:
    """`program`, with each of `variables` defined just before its first use."""
    equations: list[Equation] = []
    waiting: dict[Value, Equation] = {}
    for equation in program.equations:
        equations += [waiting.pop(x) for x in equation.inputs if x in waiting]
        if equation.outputs and equation.outputs[0] in variables:
            waiting[equation.outputs[0]] = equation
        else:
            equations.append(equation)
    return Program(program.inputs, [*equations, *waiting.values()], program.outputs)


def _with_inner(equation: Equation, definitions: Definitions) -> Equation:
    if not equation.primitive.holds_programs or equation.primitive.is_routine:
        return equation
    truths = _truths(equation, definitions)
    changed = equation._replace(params=with_programs(equation.params, lambda x: with_slices_in_place(x, truths)))
    return equation if changed.subprograms() == equation.subprograms() else changed


def _truths(loop: Equation, definitions: Definitions) -> set[Value]:
    """What holds in every step of a scan that has updates."""
    if loop.primitive is not scan_p or all(
        x.primitive is not dynamic_update_slice_p for x in loop.params["body"].equations
    ):
        return set()
    return {x for x, counter in counters_of(loop, definitions).items() if counter.first and not counter.step}


def _put_back(equation: Equation, definitions: Definitions, truths: Collection[Value]) -> list[_Slice]:
    """The slices, if the result of `equation` is one array with each of them back in its place."""
    if equation.primitive is concatenate_p and equation.params["axis"] == 0:
        slices = [_slice_behind(x, definitions, truths) for x in equation.inputs]
        whole = slices[0] and slices[0].whole
        are_in_order = all(each and each[:2] == (whole, (place,)) for place, each in enumerate(slices))
        if whole and are_in_order and whole.type.shape == equation.outputs[0].type.shape:
            return list(filter(None, slices))
    found: list[_Slice] = []
    for base, part, *starts in _update_chain(equation, definitions):
        each = _slice_behind(part, definitions, truths) or _chosen_slice(part, base, definitions, truths)
        if not each or _corner(starts, base.type.shape)[: len(each.corner)] != each.corner:
            break
        if not all(x.whole is each.whole and _are_apart(x.corner, each.corner) for x in found):
            break
        found.append(each)
        if part.type.shape != (1,) * len(each.corner) + each.whole.type.shape[len(each.corner) :]:
            break
        if base is each.whole:
            return found
    return []


def _corner(starts: Sequence[Value], shape: Shape) -> _Corner:
    return tuple(min(max(int(x.value), 0), n - 1) if isinstance(x, Literal) else x for x, n in zip(starts, shape))


def _are_apart(a: _Corner, b: _Corner) -> bool:
    return len(a) == len(b) and any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in zip(a, b))


def _update_chain(equation: Equation | None, definitions: Definitions) -> Iterator[Sequence[Value]]:
    while equation and equation.primitive is dynamic_update_slice_p:
        yield equation.inputs
        equation = definitions.get(equation.inputs[0])


def _slice_behind(value: Value, definitions: Definitions, truths: Collection[Value]) -> _Slice | None:
    updates = []
    while (equation := definitions.get(value)) and equation.primitive not in (slice_p, dynamic_slice_p):
        if equation.primitive is select_p and equation.inputs[0] in truths:
            value = equation.inputs[1]
            continue
        is_update = equation.primitive in (dynamic_update_slice_p, scatter_p)
        if is_update and equation.primitive.accesses(equation) == {0: Access.UPDATE}:
            updates.append(equation)
        elif equation.primitive is not reshape_p:
            return None
        value = equation.inputs[0]
    if not equation:
        return None
    (whole, *starts), shape = equation.inputs, value.type.shape
    corner = _corner(starts, whole.type.shape) if starts else equation.params["starts"]
    for leading in range(1, len(shape)):
        rest = whole.type.shape[leading:]
        if shape == (1,) * leading + rest and all(update.outputs[0].type.shape == rest for update in updates):
            return _Slice(whole, corner[:leading], updates)
    return None


def _chosen_slice(part: Value, base: Value, definitions: Definitions, truths: Collection[Value]) -> _Slice | None:
    """The updated slice, if `part` is either that or what `base` has in its place."""
    choice = definitions.get(part)
    if not choice or choice.primitive is not select_p or choice.inputs[0].type.shape:
        return None
    new, old = (_slice_behind(x, definitions, truths) for x in choice.inputs[1:])
    return new._replace(condition=choice.inputs[0]) if new and old == _Slice(base, new.corner, []) else None


def update_within(whole: Array, index: Sequence[Array], update: Equation, operands: Sequence[Array]) -> Array:
    """`whole`, with `update` made to `whole[index]` in place of the first of its `operands`."""
    _, part, *places = operands
    if update.primitive is dynamic_update_slice_p:
        return update.primitive.bind(whole, reshape(part, (1,) * len(index) + part.shape), *index, *places)
    indices, axes = _scattered_within(index, update, places)
    return scatter_p.bind(whole, part, *indices, **update.params | {"axes": axes, "batch": 0})


def _read_within(whole: Array, index: Sequence[Array], update: Equation, operands: Sequence[Array]) -> Array:
    """The elements that `update_within` would change."""
    _, part, *places = operands
    if update.primitive is dynamic_update_slice_p:
        return reshape(dynamic_slice_p.bind(whole, *index, *places, sizes=(1,) * len(index) + part.shape), part.shape)
    indices, axes = _scattered_within(index, update, places)
    return gather_p.bind(whole, *indices, axes=axes, batch=0)


def _undone(
    stays: Array, before: Array, whole: Array, index: Sequence[Array], update: Equation, operands: Sequence[Array]
) -> Array:
    """`whole`, with the elements that `update` changed as they were `before`, unless it `stays`."""
    part = select(stays, _read_within(whole, index, update, operands), before)
    setting = update._replace(params=update.params | {"combine": "set"}) if update.primitive is scatter_p else update
    return update_within(whole, index, setting, [whole, part, *operands[2:]])


def _scattered_within(index: Sequence[Array], update: Equation, places: Sequence[Array]) -> tuple[list[Array], Axes]:
    shape, batch = places[0].shape, range(update.params["batch"])
    leading = [broadcast_to(at, shape) for at in index]
    leading += [iota_p.bind(dtype=dtypes.int32, shape=shape, axis=axis) for axis in batch]
    axes = (*range(len(leading)), *(axis + len(index) for axis in update.params["axes"]))
    return [*leading, *places], axes


def _sliced(whole: Array, corner: _Corner, index: Sequence[Array]) -> Array:
    """`whole[index]`, with all of its axes. `corner` has what is known of `index`."""
    rest, known = whole.shape[len(index) :], tuple(at for at in corner if isinstance(at, int))
    if len(known) < len(index):
        zeros = [constant(0, dtypes.int32)] * len(rest)
        return dynamic_slice_p.bind(whole, *index, *zeros, sizes=(1,) * len(index) + rest)
    starts, limits = known + (0,) * len(rest), tuple(at + 1 for at in known) + rest
    return slice_p.bind(whole, starts=starts, limits=limits, strides=(1,) * whole.ndim)
