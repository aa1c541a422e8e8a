"""Reverse-mode differentiation: running a linear program backwards, from cotangents of outputs to those of inputs."""

from collections.abc import Sequence
from typing import Any

from ofx.core.debug.source import at_line
from ofx.core.ir.program import Equation, Literal, Program, Value, Var
from ofx.core.tracing import masks
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import select_p
from ofx.core.tracing.masks import Cotangent, Masked, unmask
from ofx.core.tracing.primitive import Linear, Role


def transpose_flat(
    program: Program, arguments: Sequence[Array | Linear], cotangents: Sequence[Cotangent]
) -> list[Array | None]:
    """A cotangent for each `Linear` argument of `program`, and None for the others and for zeros."""
    return list(map(unmask, _Transposer(program, arguments, keep_masks=False).run(cotangents)))


def transpose_masked(
    program: Program, arguments: Sequence[Array | Linear], cotangents: Sequence[Cotangent]
) -> list[Cotangent]:
    """As `transpose_flat`, for a program that is called by another: the results keep their masks."""
    return _Transposer(program, arguments, keep_masks=True).run(cotangents)


class _Transposer:
    def __init__(self, program: Program, arguments: Sequence[Array | Linear], keep_masks: bool) -> None:
        self.program = program
        self.known: dict[Value, Array] = {
            var: x for var, x in zip(program.inputs, arguments, strict=True) if not isinstance(x, Linear)
        }
        self.cotangents: dict[Value, Array | Masked] = {}
        self.linear: list[tuple[Equation, list[Any]]] = []
        # The values whose cotangents may yet meet a slope. Moving a mask any further would be wasted work.
        self.need_masks: set[Value] = set(program.inputs if keep_masks else ())
        for equation in program.equations:
            self.prepare(equation)

    def read(self, value: Value) -> Array | Linear:
        if isinstance(value, Literal):
            return value.as_array()
        return self.known[value] if value in self.known else Linear(value.type)

    def prepare(self, equation: Equation) -> None:
        """Queues a linear equation, or computes one that is not: a checkpoint holds both kinds."""
        primitive = equation.primitive
        operands: list[Any] = [self.read(value) for value in equation.inputs]
        if Linear in map(type, operands):
            self.linear.append((equation, operands))
            moves_onward = primitive.role is Role.MOVEMENT and not self.need_masks.isdisjoint(equation.inputs)
            if moves_onward or primitive.role is Role.ELEMENTWISE or primitive.passes_masks:
                self.need_masks.update(equation.outputs)
        else:
            with at_line(equation.line):
                result = primitive.bind(*operands, **equation.params)
            self.known.update(zip(equation.outputs, result if primitive.multiple_results else [result]))

    def run(self, cotangents: Sequence[Cotangent]) -> list[Cotangent]:
        for value, cotangent in zip(self.program.outputs, cotangents, strict=True):
            if cotangent is not None and isinstance(value, Var) and value not in self.known:
                self.accumulate(value, cotangent)
        for equation, operands in reversed(self.linear):
            if self.cotangents.keys().isdisjoint(equation.outputs):
                continue
            with at_line(equation.line):
                for value, operand, result in zip(equation.inputs, operands, self.transpose(equation, operands)):
                    if result is not None and type(operand) is Linear:
                        self.accumulate(value, result)
        return [self.cotangents.get(var) for var in self.program.inputs]

    def transpose(self, equation: Equation, operands: list[Any]) -> Sequence[Cotangent]:
        primitive, params = equation.primitive, equation.params
        cotangents: list[Any] = [self.cotangents.pop(var, None) for var in equation.outputs]
        if primitive is select_p and type(operands[0]) is not Linear:
            return masks.through_select(cotangents[0], *operands)
        if Masked in map(type, cotangents) and not primitive.passes_masks:
            if primitive.role is Role.ELEMENTWISE:
                return masks.through_elementwise(primitive, cotangents[0], operands, params)
            if primitive.role is Role.MOVEMENT:
                return masks.through_movement(primitive, cotangents, operands, params)
            cotangents = list(map(unmask, cotangents))
        return primitive.transpose(cotangents if primitive.multiple_results else cotangents[0], *operands, **params)

    def accumulate(self, value: Value, cotangent: Array | Masked) -> None:
        if type(cotangent) is Masked and value not in self.need_masks:
            cotangent = unmask(cotangent)
        if not value.type.shape:
            cotangent = masks.sum_to_scalar(cotangent)
        earlier = self.cotangents.get(value)
        self.cotangents[value] = cotangent if earlier is None else masks.add_cotangents(earlier, cotangent)
