"""Making a concatenation in place: each piece is stored where it belongs by the kernel that computes it.

That saves a copy of the pieces which must be stored anyway, and the choice among all pieces at each element.
"""

import itertools
import math
from typing import Any

from ofx.compiler import cost
from ofx.compiler.fusion.materialize import Storage
from ofx.compiler.primitives import contraction_p, indexed_product_p, join_p, place_p, ready_kernel_p
from ofx.compiler.target import Machine
from ofx.core.ir.index import Index
from ofx.core.ir.interning import Node
from ofx.core.ir.program import Equation, Program, Value, Var
from ofx.core.tracing.primitive import Role
from ofx.kernel.loop_ir import Store
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.sweep_ir import Sweep
from ofx.lax.primitives.movement import concatenate_p

# In additions: what it takes to find whether an element is in a piece.
_CHOICE = 3


def with_pieces_placed(program: Program, storage: Storage) -> Program:
    """`program`, or one with those of its stored concatenations made in place that are estimated to gain."""
    machine, replaced = storage.target.machine, dict[Var, list[Equation]]()
    if not machine or storage.target.is_block or storage.target.any_size:
        return program
    for joining in program.equations:
        if joining.primitive is concatenate_p and _gains(joining, storage, machine):
            _place(joining, storage, replaced)
    if not replaced:
        return program
    equations = [new for old in program.equations for new in replaced.get(next(iter(old.outputs), None), [old])]  # type: ignore[arg-type]
    return Program(program.inputs, equations, program.outputs).pruned()


def _gains(joining: Equation, storage: Storage, machine: Machine) -> bool:
    (whole,), pieces, axis = joining.outputs, joining.inputs, joining.params["axis"]
    shortest = min(math.prod(x.type.shape[axis:]) for x in pieces) * whole.type.dtype.itemsize
    if whole not in storage.required or shortest < cost.LINE_BYTES or not all(isinstance(x, Var) for x in pieces):
        return False
    choosing = sum(_CHOICE + storage.cost_of(x) for x in pieces)
    together = cost.streaming(machine, 2 * whole.type.nbytes, choosing * whole.type.size)
    copied = [x for x in pieces if pieces.count(x) > 1 or not _maker(x, storage)]
    return sum(cost.streaming(machine, 2 * x.type.nbytes, storage.cost_of(x) * x.type.size) for x in copied) < together


def _maker(piece: Value, storage: Storage) -> Equation | None:
    """The sweep or generated product that could store `piece` anywhere, since nothing else needs what it gives."""
    is_computed = False
    while (equation := storage.definitions.get(piece)) and len(storage.users[piece]) == 1:
        if piece in storage.required:
            break
        if equation.primitive in (contraction_p, indexed_product_p):
            return equation
        if equation.primitive is ready_kernel_p:
            return equation if isinstance(equation.params["nest"], Sweep) and not is_computed else None
        if not (equation.primitive.keeps_bytes or equation.primitive.role is Role.ELEMENTWISE):
            break
        is_computed |= not equation.primitive.keeps_bytes
        # An operand that is spread out, such as a bias, is not on the way.
        piece = min(equation.inputs, key=lambda x: (x.type.size < piece.type.size, _only_moves(x, storage)))
    return None


def _only_moves(x: Value, storage: Storage) -> bool:
    equation = storage.definitions.get(x)
    return not equation or (equation.primitive.role is Role.MOVEMENT and not equation.primitive.keeps_bytes)


def _place(joining: Equation, storage: Storage, replaced: dict[Var, list[Equation]]) -> None:
    (whole,), axis, equations, parts = joining.outputs, joining.params["axis"], [], []
    lengths = [math.prod(x.type.shape[axis:]) for x in joining.inputs]
    for piece, length, start in zip(joining.inputs, lengths, itertools.accumulate(lengths, initial=0)):
        params = {"type": whole.type, "start": start, "length": length, "stride": sum(lengths)}
        parts.append(part := Var(whole.type))
        maker = _maker(piece, storage) if joining.inputs.count(piece) == 1 else None
        if maker and maker.primitive is ready_kernel_p:
            (current,) = replaced.get(maker.outputs[0], [maker])
            replaced[maker.outputs[0]] = [_storing_in_place(current, storage.holder(piece), part, params)]
        else:
            equations.append(Equation(place_p, (piece,), params, (part,), joining.line))
    replaced[whole] = [*equations, Equation(join_p, tuple(parts), {}, (whole,), joining.line)]


def _storing_in_place(launch: Equation, piece: Var, part: Var, params: dict[str, Any]) -> Equation:
    slot = len(launch.inputs) + launch.outputs.index(piece)

    def moved(_: Node, node: Node) -> Node:
        if not (isinstance(node, Store) and node.slot == slot):
            return node
        offset: Index = place_p.offset(node.offset, **params)
        return Store(slot, offset, node.value, node.guard, None)

    outputs = tuple(part if var is piece else var for var in launch.outputs)
    changes = {"nest": Rewriter(then=moved)(launch.params["nest"]), "types": tuple(var.type for var in outputs)}
    return launch._replace(params=launch.params | changes, outputs=outputs)
