"""Reverse-mode differentiation: running a linear program backwards, from cotangents of outputs to those of inputs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ofx.core.debug.errors import DTypeError
from ofx.core.debug.source import at_line
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Literal, Program, Value, Var
from ofx.core.tracing import access, masks
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import select_p, where_p
from ofx.core.tracing.masks import Cotangent, Masked, unmask
from ofx.core.tracing.primitive import Access, Linear, Role

_FEW_READS = 8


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
        self.cotangents: dict[Value, Any] = {
            var: x.total for var, x in zip(program.inputs, arguments) if isinstance(x, Linear) and x.total is not None
        }
        self.linear: list[tuple[Equation, list[Any]]] = []
        # The values whose cotangents may yet meet a slope. Moving a mask any further would be wasted work.
        self.need_masks: set[Value] = set(program.inputs if keep_masks else ())
        # The values whose cotangents must tell the elements that nothing reads from those that happen to get zero.
        self.need_use: set[Value] = set()
        # For each value, the equations that read a small part of it.
        self.reads: Counter[Value] = Counter()
        for equation in access.reads_first(program.equations):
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
            self.reads.update(equation.inputs[place] for place in _parts_read(equation))
            moves_onward = primitive.only_adds(**equation.params) and not self.need_masks.isdisjoint(equation.inputs)
            if moves_onward or not primitive.only_adds(**equation.params) or primitive.passes_masks(equation):
                self.need_masks.update(equation.outputs)
            keeps_use = moves_onward or primitive.role is Role.ELEMENTWISE
            if primitive.asks_what_is_used() or (keeps_use and not self.need_use.isdisjoint(equation.inputs)):
                self.need_use.update(equation.outputs)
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
            for place in _parts_read(equation) if self.reads else ():
                value = equation.inputs[place]
                if type(operands[place]) is Linear and self.is_added_in_place(value):
                    operands[place] = Linear(value.type, self.cotangents.pop(value, None))
            with at_line(equation.line):
                for value, operand, result in zip(equation.inputs, operands, self.transpose(equation, operands)):
                    if result is not None and type(operand) is Linear:
                        self.accumulate(value, result)
        return [self.cotangents.get(var) for var in self.program.inputs]

    def is_added_in_place(self, value: Value) -> bool:
        """Where there is a pass over the whole cotangent anyway, a few parts are better added in that."""
        return self.reads[value] > _FEW_READS or access.of_values(self.program)[value] is not Access.WHOLE

    def transpose(self, equation: Equation, operands: list[Any]) -> Sequence[Cotangent]:
        primitive, params = equation.primitive, equation.params
        if not primitive.multiple_results and any(map(_is_a_choice, operands)):
            raise DTypeError(f"{primitive.name} chooses by a linear value, which is not linear and has no transpose.")
        cotangents: list[Any] = [self.cotangents.pop(var, None) for var in equation.outputs]
        if not self.need_use.isdisjoint(equation.outputs):
            cotangents = list(map(masks.with_mask, cotangents))
        if primitive in (select_p, where_p):
            return masks.through_select(cotangents[0], *operands, **params)
        if not primitive.holds_programs and type(operands[0]) is Linear and operands[0].total is not None:
            return masks.onto_total(primitive, cotangents[0], operands, params)
        if Masked in map(type, cotangents) and not primitive.passes_masks(equation):
            if primitive.role is Role.ELEMENTWISE:
                return masks.through_elementwise(primitive, cotangents[0], operands, params)
            if not primitive.multiple_results:
                rule = masks.through_movement if primitive.only_adds(**params) else masks.through_rows
                return rule(primitive, cotangents[0], operands, params)
            cotangents = list(map(unmask, cotangents))
        return primitive.transpose(cotangents if primitive.multiple_results else cotangents[0], *operands, **params)

    def accumulate(self, value: Value, cotangent: Array | Masked) -> None:
        if type(cotangent) is Masked and value not in self.need_masks:
            cotangent = unmask(cotangent)
        if not value.type.shape:
            cotangent = masks.sum_to_scalar(cotangent)
        self.cotangents[value] = masks.add_cotangents(self.cotangents.get(value), cotangent)


def _is_a_choice(operand: Array | Linear) -> bool:
    """Whether it is a mask or an index that is computed from linear values."""
    return type(operand) is Linear and not dtypes.is_inexact(operand.type.dtype)


def _parts_read(equation: Equation) -> list[int]:
    return [place for place, kind in equation.primitive.accesses(equation).items() if kind is Access.READ]
