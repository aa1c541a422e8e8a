"""Arranging a program so that an array of which it changes a small part can stay where it is."""

from collections.abc import Container, Sequence

from ofx.compiler.passes.row_loops import with_rows_stacked
from ofx.compiler.passes.stacked_updates import with_stacks_carried
from ofx.compiler.target import Target
from ofx.core.ir.program import Equation, Program, Value, Var, with_programs
from ofx.core.tracing import access
from ofx.core.tracing.primitive import Access, Role
from ofx.lax.control.checkpoint import barrier_p
from ofx.lax.primitives.indexing import dynamic_slice_p
from ofx.lax.primitives.movement import slice_p

# A device that the host has to drive passes over this many elements in the time that a step takes to launch.
_ELEMENTS_IN_A_LAUNCH = 2**21
# A loop within a kernel keeps up to this many parts of an array in registers, which is quicker than any step.
_PARTS_IN_REGISTERS = 48
# Copying a slice of this many elements costs more than the step that avoiding it may take.
_FEWEST_IN_A_LARGE_SLICE = 2**15


def keep_in_place(program: Program, target: Target, is_loop: bool = False) -> Program:
    """`program`, which may be the body of a loop, with each small read done before the array is overwritten."""
    program = with_stacks_carried(with_rows_stacked(program))
    equations = [_with_inner(equation, target) for equation in access.reads_first(program.equations)]
    outlasted = _outlasted_arrays(equations)
    # A loop might otherwise run in one kernel, where every step visits every element of the carry.
    is_launched = target.machine is not None and not target.is_block
    carries = _sparse_carries(program, _ELEMENTS_IN_A_LAUNCH if is_launched else 0) if is_loop else set()
    arranged: list[Equation] = []
    renamed: dict[Value, Value] = {}
    sliced = {equation.inputs[0] for equation in equations if _is_large_slice(equation)}
    for position, equation in enumerate(equations):
        inputs = tuple(renamed.get(value, value) for value in equation.inputs)
        is_update = _part_access(equation) is Access.UPDATE and isinstance(inputs[1], Var)
        is_sliced = is_update and equation.inputs[0] in sliced
        if is_sliced and (awaited := _awaited(equations, position, program.outputs, outlasted)) is not None:
            # To the fuser the array then seems never to be overwritten, so it reads the slice where it lies.
            held = (*inputs[:2], *[renamed.get(value, value) for value in awaited])
            passed = tuple(Var(value.type) for value in held)
            arranged.append(Equation(barrier_p, held, {}, passed, equation.line))
            renamed.update(zip(awaited, passed[2:]))
            inputs = (*passed[:2], *inputs[2:])
        is_held_read = _is_held_read(equation, outlasted)
        if not is_held_read and carries.isdisjoint(equation.outputs):
            arranged.append(equation._replace(inputs=inputs))
            continue
        early = Var(equation.outputs[0].type)
        barrier = Equation(barrier_p, (early,), {}, equation.outputs, equation.line)
        if is_held_read:  # The array passes the barrier too, so whatever overwrites it waits for the read.
            renamed[equation.inputs[0]] = later = Var(inputs[0].type)
            barrier = barrier._replace(inputs=(early, inputs[0]), outputs=(*equation.outputs, later))
        arranged += [equation._replace(inputs=inputs, outputs=(early,)), barrier]
    return Program(program.inputs, arranged, [renamed.get(value, value) for value in program.outputs])


def _part_access(equation: Equation) -> Access | None:
    return None if equation.primitive.holds_programs else equation.primitive.accesses(equation).get(0)


def _is_held_read(equation: Equation, outlasted: Container[Value]) -> bool:
    return _part_access(equation) is Access.READ and equation.inputs[0] in outlasted


def _is_large_slice(equation: Equation) -> bool:
    if equation.primitive not in (slice_p, dynamic_slice_p):
        return False
    return equation.outputs[0].type.size >= _FEWEST_IN_A_LARGE_SLICE


def _awaited(
    equations: Sequence[Equation], position: int, outputs: Sequence[Value], outlasted: Container[Value]
) -> list[Value] | None:
    """What the update at `position` must wait for, besides its operands, to come after all that reads its array.

    None if a reader comes later, or if storing those values would cost about as much as copying what they read.
    """
    array, part = equations[position].inputs[:2]
    needed, ancestors = {part}, {position}
    for earlier in reversed(range(position)):
        if not needed.isdisjoint(equations[earlier].outputs):
            needed.update(equations[earlier].inputs)
            ancestors.add(earlier)
    later = set(outputs).union(*[equation.inputs for equation in equations[position + 1 :]])
    # `fused` values read the array wherever they are used. Other readers are followed up to a value that is used later.
    fused, followed, awaited, copied = {array}, set[Value](), list[Value](), 0
    for place, equation in enumerate(equations[:position]):
        reads = not (fused.isdisjoint(equation.inputs) or _is_held_read(equation, outlasted))
        copied += equation.outputs[0].type.nbytes if _is_large_slice(equation) and equation.inputs[0] is array else 0
        if reads and equation.primitive.role is not Role.OTHER:
            fused.update(equation.outputs)
        elif place not in ancestors and (reads or not followed.isdisjoint(equation.inputs)):
            awaited += [x for x in equation.outputs if x in later]
            followed.update(x for x in equation.outputs if x not in later)
    return awaited if fused.isdisjoint(later) and 2 * sum(x.type.nbytes for x in awaited) <= copied else None


def _outlasted_arrays(equations: Sequence[Equation]) -> set[Value]:
    """Arrays of which a small read is used after they are overwritten. Fused into that use, it would force a copy."""
    overwritten: dict[Value, int] = {}
    last_use: dict[Value, int] = {}
    found = set()
    for position, equation in reversed(list(enumerate(equations))):
        accesses, inputs = equation.primitive.accesses(equation), equation.inputs
        updated = [inputs[place] for place, kind in accesses.items() if kind is Access.UPDATE]
        overwritten.update(dict.fromkeys(updated, position))
        later = [last_use.get(var, position) for var in equation.outputs]
        end = position if updated or equation.primitive.is_opaque else max(later)
        last_use.update({value: max(end, last_use.get(value, end)) for value in inputs})
        is_tiny_read = _part_access(equation) is Access.READ and _is_tiny(equation.outputs[0].type.size, inputs[0])
        if is_tiny_read and end > overwritten.get(inputs[0], end):
            found.add(inputs[0])
    return found


def _sparse_carries(body: Program, fewest: int) -> set[Value]:
    """The results of at least `fewest` elements that are an input with only a few elements changed."""
    changed: dict[Value, int] = dict.fromkeys(body.inputs, 0)
    for equation in body.equations:
        is_update = _part_access(equation) is Access.UPDATE
        if (is_update or equation.primitive.keeps_bytes) and equation.inputs[0] in changed:
            part = equation.inputs[1].type.size if is_update else 0
            changed[equation.outputs[0]] = max(changed[equation.inputs[0]], part)
    return {x for x in body.outputs if changed.get(x) and x.type.size >= fewest and _is_tiny(changed[x], x)}


def _is_tiny(size: int, whole: Value) -> bool:
    return _PARTS_IN_REGISTERS * size <= whole.type.size


def _with_inner(equation: Equation, target: Target) -> Equation:
    primitive = equation.primitive
    if not primitive.holds_programs or primitive.is_routine:
        return equation
    params = with_programs(equation.params, lambda inner: keep_in_place(inner, target, primitive.is_loop))
    return equation._replace(params=params)
