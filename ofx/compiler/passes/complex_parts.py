"""Rewriting complex arrays as pairs of real ones, so that no later stage meets a complex number.

Random keys of 128 bits are taken apart in the same way.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from ofx.compiler.algorithms import fourier
from ofx.compiler.algorithms.factorizations import kernel_for
from ofx.compiler.passes.movement import stack_last, unstack_last
from ofx.compiler.passes.simplify import simplify
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Literal, Program
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.primitive import Primitive
from ofx.core.tracing.staging import stage_closed
from ofx.lax.linalg.cholesky_lu import Triangles
from ofx.lax.primitives.fourier import FftType, fft_p

# A real array, or the real and imaginary parts of a complex one.
Parts = Array | tuple[Array, ...]


class _Separated(tuple[Array, ...]):
    """Parts that were read from `whole`, which then need not be put together again."""

    whole: Array


class _OnInterleaved(Primitive):
    """A routine on the bytes of complex arrays. `written` has the true types of its operands and of its results."""

    is_routine = True
    multiple_results = True

    def __init__(self, routine: Primitive) -> None:
        super().__init__(routine.name)
        self.has_effects, self.is_foreign = routine.has_effects, routine.is_foreign

    def infer(self, *operands: ArrayType, written: tuple[Sequence[ArrayType], ...], **_: Any) -> list[ArrayType]:
        return list(map(_interleaved_type, written[1]))


_on_interleaved = cache(_OnInterleaved)


def without_complex(program: Program, target: Target) -> Program:
    """The same program on the same bytes: a complex argument or result gains a last axis of 2."""
    if not _has_complex(program):
        return program

    def interleaved(*arguments: Array) -> list[Array]:
        pairs = [_separate(x) if _is_complex(type) else x for x, type in zip(arguments, program.input_types)]
        results = program.run(pairs, partial(_apply, target), _literal)
        return [_interleave(x) if isinstance(x, tuple) else x for x in results]

    return simplify(stage_closed(interleaved, list(map(_interleaved_type, program.input_types))))


def _interleaved_type(type: ArrayType) -> ArrayType:
    return _part(type).with_shape((*type.shape, 2)) if _is_complex(type) else type


def _is_complex(type: ArrayType) -> bool:
    return type.dtype in dtypes.PAIRS


def _part(type: ArrayType) -> ArrayType:
    return type.with_dtype(dtypes.PAIRS[type.dtype])


def _involves_complex(equation: Equation) -> bool:
    values = (*equation.inputs, *equation.outputs)
    return any(_is_complex(value.type) for value in values) or any(map(_has_complex, equation.subprograms()))


def _has_complex(program: Program) -> bool:
    types = (*program.input_types, *program.output_types)
    return any(map(_is_complex, types)) or any(map(_involves_complex, program.equations))


def _separate(x: Array) -> Parts:
    parts = _Separated(unstack_last(x))
    parts.whole = x
    return parts


def _interleave(parts: tuple[Array, ...]) -> Array:
    return parts.whole if isinstance(parts, _Separated) else stack_last(parts)


def _literal(literal: Literal) -> Parts:
    if not _is_complex(literal.type):
        return literal.as_array()
    return tuple(constant(part, part.dtype) for part in literal.value.reshape(1).view(_part(literal.type).dtype))


def _apply(target: Target, equation: Equation, operands: list[Parts]) -> Any:
    if not _involves_complex(equation):
        return equation.primitive.bind(*_flatten(operands), **equation.params)
    if equation.primitive is fft_p:
        return _apply_fft(target, equation, operands)
    if equation.primitive.is_routine:
        types = [value.type for value in equation.inputs]
        if found := kernel_for(target, equation.primitive, types, equation.params):
            return _apply_routine(equation._replace(primitive=found[0], params=found[1]), operands)
        if isinstance(equation.primitive, Triangles):
            return _apply_composed(target, equation.primitive, equation, operands)
        return _apply_routine(equation, operands)
    if equation.primitive.holds_programs or equation.primitive.is_barrier:
        return _apply_control_flow(target, equation, operands)
    result = equation.primitive.expand_complex(*operands, **equation.params)
    return result if isinstance(result, Array) else tuple(result)


def _apply_fft(target: Target, equation: Equation, operands: list[Parts]) -> Any:
    parts, kind, lengths = _flatten(operands), equation.params["kind"], equation.params["lengths"]
    if fourier.has_kernels(target, parts[0].type, kind, lengths):
        parts = fourier.planar_fft_p.bind(*parts, kind=kind, lengths=lengths)
        return parts[0] if kind == FftType.IRFFT else tuple(parts)
    is_on_card = kind == FftType.IRFFT and target.has_algorithms
    return _apply_routine(equation, [fourier.hermitian_part(parts, lengths)] if is_on_card else operands)


def _apply_composed(target: Target, primitive: Triangles, equation: Equation, operands: list[Parts]) -> Any:
    def composed(a: Array) -> list[Array]:
        results = primitive.compose(a, **equation.params)
        return results if primitive.multiple_results else [results]

    program = simplify(stage_closed(composed, [equation.inputs[0].type]))
    results = program.run(operands, partial(_apply, target), _literal)
    return results if primitive.multiple_results else results[0]


def _apply_routine(equation: Equation, operands: list[Parts]) -> Any:
    written = tuple(tuple(value.type for value in values) for values in (equation.inputs, equation.outputs))
    arrays = [_interleave(x) if isinstance(x, tuple) else x for x in operands]
    results = _on_interleaved(equation.primitive).bind(*arrays, written=written, **equation.params)
    parts = [_separate(x) if _is_complex(type) else x for x, type in zip(results, written[1])]
    return parts if equation.primitive.multiple_results else parts[0]


def _apply_control_flow(target: Target, equation: Equation, operands: list[Parts]) -> list[Parts]:
    params, start = dict(equation.params), 0
    for name in ("num_consts", "num_carry"):
        if name in params:
            group = operands[start : start + params[name]]
            start += len(group)
            params[name] = len(_flatten(group))
    for name, value in params.items():
        if isinstance(value, Program):
            params[name] = _on_parts(target, value)
        elif name == "branches":
            params[name] = tuple(_on_parts(target, branch) for branch in value)
    results = equation.primitive.bind(*_flatten(operands), **params)
    return _regroup(iter(results), [var.type for var in equation.outputs])


def _on_parts(target: Target, program: Program) -> Program:
    """The program with two inputs or outputs for each complex one."""

    def flat(*arguments: Array) -> list[Array]:
        return _flatten(program.run(_regroup(iter(arguments), program.input_types), partial(_apply, target), _literal))

    types = [[_part(type)] * 2 if _is_complex(type) else [type] for type in program.input_types]
    return stage_closed(flat, [type for group in types for type in group])


def _flatten(values: Sequence[Parts]) -> list[Array]:
    return [part for value in values for part in (value if isinstance(value, tuple) else (value,))]


def _regroup(flat: Iterator[Array], types: Sequence[ArrayType]) -> list[Parts]:
    return [(next(flat), next(flat)) if _is_complex(type) else next(flat) for type in types]
