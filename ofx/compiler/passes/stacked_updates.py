"""Carrying a stack whose slices a scan takes in and gives out with small changes, as layers do their caches."""

from collections.abc import Sequence
from typing import Any

from ofx.compiler.passes.movement import reshape
from ofx.compiler.passes.sliced_updates import update_within
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Literal, Program, Value
from ofx.core.tracing import access
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.primitive import Access
from ofx.core.tracing.staging import stage_closed
from ofx.core.tracing.subprograms import cut, merge, partition
from ofx.lax.control.scan import scan_p, scan_tree
from ofx.lax.primitives.indexing import dynamic_slice_p, dynamic_update_slice_p, gather_p, scatter_p
from ofx.lax.primitives.movement import iota

_UPDATES = dynamic_update_slice_p, scatter_p


def with_stacks_carried(program: Program) -> Program:
    """`program`, in whose own scans such stacks are updated in place and not copied slice by slice."""
    found = {id(e): chains for e in program.equations if e.primitive is scan_p and (chains := _chains(**e.params))}
    if not found:
        return program

    def apply(equation: Equation, operands: list[Array]) -> Any:
        if id(equation) in found:
            return _scan_in_place(found[id(equation)], operands, **equation.params)
        return equation.primitive.bind(*operands, **equation.params)

    return stage_closed(lambda *inputs: program.run(inputs, apply, Literal.as_array), program.input_types).pruned()


def _chains(*, body: Program, length: int, num_consts: int, num_carry: int, **_: Any) -> dict[int, list[Value]]:
    """For each of the ys that is one of the xs after small updates, its versions from that last one back."""
    xs, accesses = set(body.inputs[num_consts + num_carry :]), access.of_values(body)
    updates: dict[Value, Value] = {}
    # An earlier version that is used otherwise would have to be kept.
    kept = set(body.outputs)
    for equation in body.equations:
        if equation.primitive in _UPDATES and equation.inputs[0] not in updates.values():
            updates[equation.outputs[0]] = equation.inputs[0]
        elif equation.primitive not in (dynamic_slice_p, gather_p):
            kept.update(equation.inputs)
    chains = {}
    for place, y in enumerate(body.outputs[num_carry:] if length > 1 else ()):
        chain = [y]
        while (earlier := updates.get(chain[-1])) and earlier not in kept and accesses[earlier] is Access.UPDATE:
            chain.append(earlier)
        if len(chain) > 1 and chain[-1] in xs and body.outputs.count(y) == 1:
            chains[place] = chain
    return chains


def _scan_in_place(
    chains: dict[int, list[Value]],
    operands: Sequence[Array],
    *,
    body: Program,
    length: int,
    reverse: bool,
    **counts: int,
) -> list[Array]:
    consts, carry, xs = cut(operands, counts["num_consts"], counts["num_carry"])
    arrays = dict(zip(body.inputs[len(consts) + len(carry) :], xs))
    owners = {version: place for place, chain in chains.items() for version in chain}
    is_stack = [place in chains for place in range(len(body.outputs) - len(carry))]

    def step(consts: Any, state: Any, x: Any) -> Any:
        (carry, given), (i, slices) = state, x
        stacks = dict(given)

        def read(stack: Array, starts: Sequence[Array], sizes: Sequence[int]) -> Array:
            return reshape(dynamic_slice_p.bind(stack, i, *starts, sizes=(1, *sizes)), sizes)

        def whole(place: int) -> Array:
            return read(stacks[place], [constant(0, dtypes.int32)] * (stacks[place].ndim - 1), stacks[place].shape[1:])

        def apply(equation: Equation, operands: list[Array]) -> Any:
            primitive, inputs, params, outputs, _ = equation
            if primitive in _UPDATES and (place := owners.get(outputs[0])) is not None:
                stacks[place] = update_within(stacks[place], [i], equation, operands)
                versions[outputs[0]] = stacks[place]
                return whole(place)
            if primitive is dynamic_slice_p and inputs[0] in versions:
                return read(versions[inputs[0]], operands[1:], params["sizes"])
            return primitive.bind(*operands, **params)

        versions = {chain[-1]: stacks[place] for place, chain in chains.items()}
        slices = [whole(owners[var]) if var in owners else x for var, x in zip(arrays, slices)]
        carry, ys = cut(body.run([*consts, *carry, *slices], apply, Literal.as_array), len(carry))
        return (carry, stacks), partition(is_stack, ys)[0]

    start = list(carry), {place: arrays[chain[-1]] for place, chain in chains.items()}  # type: ignore[index]
    sliced = iota(dtypes.int32, length), [None if var in owners else x for var, x in arrays.items()]
    (carry, stacks), ys = scan_tree(step, consts, start, sliced, length, reverse)
    return [*carry, *merge(is_stack, ys, [stacks[place] for place in chains])]
