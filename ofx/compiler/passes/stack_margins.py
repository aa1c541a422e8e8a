"""Giving a loop's stack room for the rows that are joined to it, such as the first state, so that it is not copied."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ofx.compiler.graph import Graph
from ofx.compiler.primitives import ready_kernel_p, repeat_p, uninitialized_p
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.interning import Node
from ofx.core.ir.program import Equation, Literal, Program, Value, Var
from ofx.core.ir.scalar import Load
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.basics import add_p
from ofx.kernel.loop_ir import Store
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.tile_ir import BlockProgram
from ofx.lax.primitives.indexing import dynamic_update_slice_p
from ofx.lax.primitives.movement import concatenate_p

# A smaller stack is copied as soon as its margins would be written. A CPU has no launches to pay for those.
_FEWEST_BYTES = 2**20


def with_margins_in_stacks(program: Program, target: Target) -> Program:
    """`program`, which is legalized, with its own loops writing straight into what their stacks are joined to."""
    loops = [x for x in program.equations if x.primitive is repeat_p or isinstance(x.params.get("nest"), BlockProgram)]
    if not loops:
        return program
    graph, fewest_bytes = Graph(program), _FEWEST_BYTES // (8 if target.vector_bytes else 1)
    for loop in loops:
        before, widened = list[Equation](), loop
        for place in range(-loop.params.get("stacked", len(loop.outputs)), 0):
            if joint := _joint(graph, loop.outputs[place], fewest_bytes):
                writes, offset = _margins(joint, loop.outputs[place], stack := Var(joint.outputs[0].type))
                graph.redefine(joint.outputs, writes)
                if loop.primitive is ready_kernel_p:
                    widened = _storing_at(widened, place, stack, offset)
                else:
                    before.append(Equation(uninitialized_p, (), {"type": stack.type}, (Var(stack.type),), loop.line))
                    widened = _writing_at(widened, place, before[-1].outputs[0], stack, offset)
        if widened is not loop:
            graph.redefine(loop.outputs[:1], [*before, widened])
    return graph.rewritten()


def _joint(graph: Graph, stack: Var, fewest_bytes: int) -> Equation | None:
    """The concatenation that alone uses a `stack`, if it adds only a few rows."""
    joint = graph.only_user(stack)
    if not joint or joint.inputs.count(stack) > 1 or joint.primitive is not concatenate_p or joint.params["axis"]:
        return None
    is_bulk = joint.outputs[0].type.size > stack.type.size > 3 * joint.outputs[0].type.size / 4
    return joint if is_bulk and stack.type.nbytes >= fewest_bytes else None


def _margins(joint: Equation, old: Var, new: Var) -> tuple[list[Equation], int]:
    """The updates that make the result of `joint` from the `new` stack, and the row at which the `old` one starts."""
    writes, row, offset = list[Equation](), 0, 0
    for part in joint.inputs:
        if part is old:
            offset = row
        elif part.type.size:
            starts = map(_int32, (row, *[0] * (part.type.ndim - 1)))
            writes.append(Equation(dynamic_update_slice_p, (new, part, *starts), {}, (Var(new.type),), joint.line))
            (new,) = writes[-1].outputs
        row += part.type.shape[0]
    return [*writes[:-1], writes[-1]._replace(outputs=joint.outputs)], offset


def _writing_at(loop: Equation, place: int, start: Var, stack: Var, offset: int) -> Equation:
    """`loop`, which makes the longer `stack` from `start` at `place`, and writes its rows `offset` further on."""
    body: Program = loop.params["body"]
    given, made, row = Var(stack.type), Var(stack.type), Var(ArrayType((), dtypes.int32))
    equations = []
    for equation in body.equations:
        if body.outputs[place] in equation.outputs:
            _, update, step, *zeros = equation.inputs
            equations.append(Equation(add_p, (step, _int32(offset)), {}, (row,), equation.line))
            equation = equation._replace(inputs=(given, update, row, *zeros), outputs=(made,))
        equations.append(equation)
    body = Program(_with(body.inputs, place, given), equations, _with(body.outputs, place, made))
    inputs, outputs = _with(loop.inputs, place, start), _with(loop.outputs, place, stack)
    return loop._replace(inputs=inputs, params=loop.params | {"body": body}, outputs=outputs)


def _storing_at(kernel: Equation, place: int, stack: Var, offset: int) -> Equation:
    """The same for a loop that has become a `kernel`, whose last slots are its results."""
    slot, shift = len(kernel.inputs) + len(kernel.outputs) + place, offset * math.prod(stack.type.shape[1:])

    def moved(_: Node, node: Node) -> Node:
        if isinstance(node, Load) and node.slot == slot:
            return Load(node.dtype, slot, node.offset + shift, node.guard)
        if isinstance(node, Store) and node.slot == slot:
            return Store(slot, node.offset + shift, node.value, node.guard, node.combine)
        return node

    outputs = _with(kernel.outputs, place, stack)
    old: BlockProgram = kernel.params["nest"]
    nest = BlockProgram(
        old.block, old.tiles, tuple(map(Rewriter(then=moved), old.body)), old.interruptible, old.aliased
    )
    changes = {"nest": nest, "types": tuple(var.type for var in outputs)}
    return kernel._replace(params=kernel.params | changes, outputs=outputs)


def _with(values: Sequence[Value], place: int, value: Value) -> Any:
    return (*values[:place], value, *values[place:][1:])


def _int32(value: int) -> Literal:
    return Literal(ArrayType((), dtypes.int32), np.asarray(value, dtypes.int32))
