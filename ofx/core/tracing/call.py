"""Calling a program: what `jit` becomes under another transformation."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from ofx.core import tree
from ofx.core.ir.program import Equation, Literal, Program, Value
from ofx.core.ir.types import ArrayType
from ofx.core.tracing import access
from ofx.core.tracing.array import Array
from ofx.core.tracing.batching import batch_flat
from ofx.core.tracing.jvp import jvp_flat
from ofx.core.tracing.masks import Cotangent
from ofx.core.tracing.partial_eval import PartialEvalTrace, partial_eval_program
from ofx.core.tracing.primitive import Access, Batched, Primitive, Tangent
from ofx.core.tracing.staging import stage_closed
from ofx.core.tracing.subprograms import cached, derive, keep_inputs, keep_outputs, merge, partition, stage_tree
from ofx.core.tracing.transposition import transpose_masked


class Inlined(Primitive):
    """A primitive that computes its parameter `body`, and is replaced by it in the compiler."""

    multiple_results = True
    holds_programs = True
    eager_limit = -1

    def infer(self, *operands: ArrayType, body: Program, **_: Any) -> list[ArrayType]:
        return list(body.output_types)

    def evaluate(self, *operands: np.ndarray, body: Program, **_: Any) -> list[np.ndarray]:
        return body.interpret(*operands)

    def expand(self, *operands: Array, body: Program, **_: Any) -> list[Array]:
        return body(*operands)


class Call(Inlined):
    """Each transformation of a call is a call of the transformed body, which is traced once and kept."""

    def apply(self, body: Program, operands: Sequence[Array], **params: Any) -> list[Array]:
        """As `bind`, but an output that is an input, a constant or a repeat is not computed again."""
        trimmed = _without_copies(body)
        values: dict[Value, Array] = dict(zip(body.inputs, operands))
        if trimmed.outputs or trimmed.has_effects:
            values.update(zip(trimmed.outputs, self.bind(*operands, body=trimmed, **params)))
        return [value.as_array() if isinstance(value, Literal) else values[value] for value in body.outputs]

    def transformed(self, interpreter: Callable[..., Any], *arguments: Any, body: Program, **params: Any) -> Any:
        program, captured, result_tree = derive(interpreter, body, *arguments)
        return result_tree.unflatten(self.apply(program, [*captured, *tree.leaves(arguments)], **params))

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent], **params: Any) -> Any:
        return self.transformed(jvp_flat, primals, tangents, **params)

    def partial_eval(self, trace: PartialEvalTrace, *operands: Array, body: Program, **_: Any) -> list[Array]:
        unknown = trace.unknown(operands)
        halves = partial_eval_program(body, unknown)
        now, later = partition(unknown, operands)
        known = self.apply(halves.known, now)
        deferred = trace.record(self, [*known[halves.num_known :], *later], {"body": halves.unknown})
        return merge(halves.deferred, known, deferred)

    def passes_masks(self, equation: Equation) -> bool:
        return True

    def transpose(self, cotangents: Sequence[Cotangent], *operands: Any, **params: Any) -> list[Cotangent]:
        return self.transformed(transpose_masked, operands, cotangents, **params)

    def batch(self, *operands: Batched, **params: Any) -> list[Batched]:
        return self.transformed(batch_flat, operands, **params)

    def accesses(self, equation: Equation) -> Mapping[int, Access]:
        return access.of_inputs([equation.params["body"]])

    def prune(self, equation: Equation, used: Sequence[bool]) -> Equation:
        body = keep_outputs(equation.params["body"], tuple(used))
        return equation._replace(
            inputs=tuple(compress(equation.inputs, body.used_inputs)),
            params={**equation.params, "body": keep_inputs(body, body.used_inputs)},
            outputs=tuple(compress(equation.outputs, used)),
        )


@cached
def _without_copies(program: Program) -> Program:
    inputs = set(program.inputs)
    fresh = [value for value in dict.fromkeys(program.outputs) if not (isinstance(value, Literal) or value in inputs)]
    return program if len(fresh) == len(program.outputs) else Program(program.inputs, program.equations, fresh)


call_p = Call("call")


def as_one_call(function: Callable[[], Any]) -> Any:
    """`function()`, compiled as a whole even outside `jit`."""
    program, captured, result_tree = stage_tree(function)
    return result_tree.unflatten(call_p.apply(program, captured))


def inline_calls(program: Program) -> Program:
    """`program` with the equations of each call in its place."""

    def apply(equation: Equation, operands: list[Array]) -> Any:
        if equation.primitive is call_p:
            return equation.params["body"].run(operands, apply, Literal.as_array)
        return equation.primitive.bind(*operands, **equation.params)

    if all(equation.primitive is not call_p for equation in program.equations):
        return program
    return stage_closed(lambda *inputs: program.run(inputs, apply, Literal.as_array), program.input_types)
