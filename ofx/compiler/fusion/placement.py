"""Making a concatenation or a transpose in place: the kernel that computes an element stores it where it belongs.

That saves a copy of what must be stored anyway, and a concatenation's choice among all its pieces at each element.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

from ofx.compiler import cost
from ofx.compiler.fusion.materialize import Storage
from ofx.compiler.fusion.readings import LONGEST_PROLOGUE
from ofx.compiler.graph import onward
from ofx.compiler.primitives import contraction_p, indexed_product_p, join_p, place_p, ready_kernel_p
from ofx.compiler.target import Machine
from ofx.core.ir.index import Axis, Index, flatten, unflatten
from ofx.core.ir.interning import Node
from ofx.core.ir.program import Equation, Program, Value, Var
from ofx.core.tracing.basics import transpose_p
from ofx.core.tracing.primitive import Role
from ofx.kernel.loop_ir import Store
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.sweep_ir import Sweep
from ofx.lax.primitives.movement import concatenate_p

# In additions: what it takes to find whether an element is in a piece.
_CHOICE = 3
# The fewest neighbours that a product should store together.
_SHORTEST_RUN = 32

# An axis that numbers the elements of a piece, and where each of them goes.
_Place = tuple[Axis, Index]


def with_pieces_placed(program: Program, storage: Storage) -> Program:
    """`program`, or one with those stored concatenations and transposes made in place that gain by it."""
    machine, replaced = storage.target.machine, dict[Var, list[Equation]]()
    if not machine or storage.target.is_block or storage.target.any_size:
        return program
    for equation in program.equations:
        if equation.primitive is concatenate_p and _gains(equation, storage, machine):
            _place(equation, _places_in_concatenation(equation), storage, replaced)
        elif equation.primitive is transpose_p and _suits_an_epilogue(equation, storage):
            _place(equation, [_place_in_transpose(equation)], storage, replaced)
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
    copied = [x for x in pieces if not (_sweep_for(x, storage) or _product_before(x, storage))]
    return sum(cost.streaming(machine, 2 * x.type.nbytes, storage.cost_of(x) * x.type.size) for x in copied) < together


def _suits_an_epilogue(transposing: Equation, storage: Storage) -> bool:
    """Whether it follows a staged product, and keeps long runs of that one's columns or of its rows together."""
    maker = transposing.outputs[0] in storage.required and _product_before(transposing.inputs[0], storage)
    if not (maker and maker.params.get("staged")):
        return False
    columns = maker.params["nest"].column.extent if "nest" in maker.params else maker.outputs[0].type.shape[-1]
    (element, offset), run = _place_in_transpose(transposing), Axis("run", _SHORTEST_RUN).as_index()
    return any(Rewriter({element: run * step})(offset) is run for step in (1, columns))


def _place_in_transpose(transposing: Equation) -> _Place:
    (x,), (result,) = transposing.inputs, transposing.outputs
    element = Axis("element", x.type.size)
    return element, flatten(onward(transposing, unflatten(element.as_index(), x.type.shape)), result.type.shape)


def _places_in_concatenation(joining: Equation) -> Iterator[_Place]:
    lengths = [math.prod(x.type.shape[joining.params["axis"] :]) for x in joining.inputs]
    for piece, length, start in zip(joining.inputs, lengths, itertools.accumulate(lengths, initial=0)):
        element = Axis("element", piece.type.size)
        yield element, element.as_index() // length * sum(lengths) + element.as_index() % length + start


def _product_before(piece: Value, storage: Storage) -> Equation | None:
    """A generated product whose epilogue could compute `piece`."""
    pending = [piece]
    for _ in range(LONGEST_PROLOGUE):
        if pending and (equation := storage.definitions.get(pending.pop(0))):
            if equation.primitive in (contraction_p, indexed_product_p):
                return equation
            if equation.primitive.keeps_bytes or equation.primitive.role is Role.ELEMENTWISE:
                pending += [x for x in equation.inputs if x.type.size == piece.type.size and x not in pending]
    return None


def _sweep_for(piece: Value, storage: Storage) -> Equation | None:
    """The sweep that gives `piece`, if nothing else needs that."""
    while (equation := storage.definitions.get(piece)) and len(storage.users[piece]) == 1:
        if piece in storage.required:
            break
        if not equation.primitive.keeps_bytes:
            is_sweep = equation.primitive is ready_kernel_p and isinstance(equation.params["nest"], Sweep)
            return equation if is_sweep else None
        (piece,) = equation.inputs
    return None


def _place(joining: Equation, places: Iterable[_Place], storage: Storage, replaced: dict[Var, list[Equation]]) -> None:
    (whole,), equations, parts = joining.outputs, [], []
    for piece, (element, offset) in zip(joining.inputs, places):
        parts.append(part := Var(whole.type))
        if maker := _sweep_for(piece, storage):
            (current,) = replaced.get(maker.outputs[0], [maker])
            replaced[maker.outputs[0]] = [_storing_in_place(current, storage.holder(piece), part, (element, offset))]
        else:
            params = {"type": whole.type, "element": element, "offset": offset}
            equations.append(Equation(place_p, (piece,), params, (part,), joining.line))
    replaced[whole] = [*equations, Equation(join_p, tuple(parts), {}, (whole,), joining.line)]


def _storing_in_place(launch: Equation, piece: Var, part: Var, place: _Place) -> Equation:
    slot, (element, offset) = len(launch.inputs) + launch.outputs.index(piece), place

    def moved(_: Node, node: Node) -> Node:
        if not (isinstance(node, Store) and node.slot == slot):
            return node
        return Store(slot, Rewriter({element: node.offset})(offset), node.value, node.guard, None)

    outputs = tuple(part if var is piece else var for var in launch.outputs)
    changes = {"nest": Rewriter(then=moved)(launch.params["nest"]), "types": tuple(var.type for var in outputs)}
    return launch._replace(params=launch.params | changes, outputs=outputs)
