"""Rewriting floats and integers of a byte or less, so that no later stage meets one.

Each is held as its code, in a byte. Arithmetic decodes it to a float32 or int32, and encodes its result.
"""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from ofx import lax
from ofx.compiler.passes.codes import as_halved_fnuz, decoded, encoded, packed, unpacked
from ofx.compiler.passes.packed_blocks import read_block, with_update
from ofx.compiler.passes.products import suits_coded_dot
from ofx.compiler.primitives import coded_dot_p
from ofx.compiler.target import Target
from ofx.core.debug.errors import DTypeError
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.packing import is_packed, stored
from ofx.core.ir.program import Equation, Literal, Program, Value, with_programs
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import Reduction, broadcast_to, convert, convert_p
from ofx.core.tracing.call import Inlined
from ofx.core.tracing.primitive import Params, Primitive, Role
from ofx.core.tracing.staging import stage_closed
from ofx.lax.control.checkpoint import barrier_p
from ofx.lax.control.cond import cond_p
from ofx.lax.control.loops import while_p
from ofx.lax.control.scan import scan_p
from ofx.lax.primitives.bits import bitcast
from ofx.lax.primitives.callback import Callback, HostFunction, hip_kernel_p
from ofx.lax.primitives.collectives import all_gather_p, all_to_all_p, permute_p
from ofx.lax.primitives.elementwise import (
    bitcast_p,
    clz_p,
    nextafter_p,
    population_count_p,
    shift_right_arithmetic_p,
    shift_right_logical_p,
)
from ofx.lax.primitives.indexing import dynamic_slice_p, dynamic_update_slice_p, gather_p, scatter_p
from ofx.lax.primitives.movement import reshape_p
from ofx.lax.primitives.products import dot_general_p

_FEEL_THE_WIDTH = (clz_p, population_count_p, shift_right_arithmetic_p, shift_right_logical_p)
# How many operands come before the indices.
_ARRAYS = {gather_p: 1, dynamic_slice_p: 1, dynamic_update_slice_p: 2, scatter_p: 2}

# An 8-bit float's dtype, and codes in it.
_Source = tuple[DType, Array]


def without_small_types(program: Program, target: Target) -> Program:
    """The same program on the same bytes: a small argument or result is made of uint8.

    Products of the 8-bit floats that the `target` multiplies take their bytes.
    """
    return _coded(program, target, [True] * len(program.inputs), [True] * len(program.outputs))


def with_wide_arithmetic(program: Program) -> Program:
    """The same program, in which small types are only moved and converted, so that no sum of them is left partial."""
    return _widened_locally(program, lambda type: type)


def _widened_locally(program: Program, at_ends: Callable[[ArrayType], ArrayType]) -> Program:
    if not _has_small(program):
        return program

    def held(x: Array) -> Array:
        return bitcast(x, _held(x.type).dtype)

    def apply(equation: Equation, operands: list[Array]) -> Any:
        primitive, inputs, params, outputs, _ = equation
        if not _involves_small(equation) or _only_copies(equation):
            return primitive.bind(*operands, **params)
        if _runs_programs(primitive):
            return primitive.bind(*operands, **_with_bodies(params, partial(_widened_locally, at_ends=_held)))
        wide = [
            convert(bitcast(x, given.type.dtype), _wide(given.type).dtype) if _is_small(given.type) else x
            for x, given in zip(operands, inputs)
        ]
        made = zip(_unrounded(equation, wide), outputs)
        results = [held(convert(x, var.type.dtype)) if _is_small(var.type) else x for x, var in made]
        return results if primitive.multiple_results else results[0]

    def run(*arguments: Array) -> list[Array]:
        results = program.run(list(map(held, arguments)), apply, lambda literal: held(literal.as_array()))
        return [bitcast(x, at_ends(type).dtype) for x, type in zip(results, program.output_types)]

    return stage_closed(run, list(map(at_ends, program.input_types)))


def _held(type: ArrayType) -> ArrayType:
    """A device that lacks an element gives zero for it, so a dtype that has no zero is moved as its codes."""
    return type.with_dtype(dtypes.uint8) if _is_small(type) and np.float32(0).astype(type.dtype) != 0 else type


def _widened_program(program: Program) -> Program:
    """The same program on float32 and int32, in which a small number is rounded after every operation."""
    if not _has_small(program):
        return program
    types = [_wide(type) if _is_small(type) else type for type in program.input_types]
    return stage_closed(lambda *arguments: program.run(arguments, _rounded, _literal), types)


def _coded(program: Program, target: Target, as_stored: Sequence[bool], stores: Sequence[bool]) -> Program:
    """It takes codes, or the memory of the inputs that come `as_stored`. It gives memory where it `stores`."""
    if not _has_small(program):
        return program

    def run(*arguments: Array) -> list[Array]:
        inputs = list(zip(program.inputs, arguments, as_stored))
        coder = _Coder(target, {var: x for var, x, is_memory in inputs if is_memory and is_packed(var.type)})
        codes = [unpacked(x, var.type) if is_memory else x for var, x, is_memory in inputs]
        results = zip(program.outputs, program.run(codes, coder.apply, _literal_code), stores)
        return [coder.memory_of(x, codes) if is_memory else codes for x, codes, is_memory in results]

    held = [stored(type) if is_memory else type for type, is_memory in zip(program.input_types, as_stored)]
    return stage_closed(run, [ArrayType(type.shape, dtypes.uint8) if _is_small(type) else type for type in held])


class _Coder:
    """Applies equations to codes. Loops, calls and updates use the packed `memory` of an input where it lies."""

    def __init__(self, target: Target, memory: dict[Value, Array]) -> None:
        self.target, self.memory = target, memory
        # The codes from which wider floats were made, for the products that can take them.
        self.sources: dict[Value, _Source] = {}
        self.product_sizes: set[int] = set()

    def apply(self, equation: Equation, operands: list[Array]) -> Any:
        primitive, inputs, params, outputs, _ = equation
        sources = list(filter(None, map(self._source, inputs, operands)))
        if primitive is dot_general_p and len(sources) == 2:
            if (product := _coded_product(equation, self.target, self.product_sizes, *sources)) is not None:
                return product
        elif len(sources) == len(inputs) == 1 and not primitive.multiple_results:
            ((dtype, codes),) = sources
            if primitive.role is Role.MOVEMENT:
                self.sources[outputs[0]] = dtype, primitive.bind(codes, **params)
            elif primitive is convert_p and params["dtype"] in dtypes.FLOATS:
                self.sources[outputs[0]] = dtype, codes
        if primitive is dot_general_p:
            self.product_sizes.add(outputs[0].type.size)
        if not _involves_small(equation):
            return primitive.bind(*operands, **params)
        if _only_copies(equation):
            result = self._on_memory(equation, operands) if inputs[0] in self.memory else None
            return primitive.bind(*operands, **params) if result is None else result
        if primitive is bitcast_p:
            return bitcast(operands[0], dtypes.uint8 if _is_small(outputs[0].type) else params["dtype"])
        if _runs_programs(primitive):
            return self._control_flow(equation, operands)
        wide = [_wide_operand(x, codes) for x, codes in zip(inputs, operands)]
        made = zip(_unrounded(equation, wide), outputs)
        results = [encoded(x, var.type.dtype) if _is_small(var.type) else x for x, var in made]
        return results if primitive.multiple_results else results[0]

    def _source(self, x: Value, operand: Array) -> _Source | None:
        is_coded = _is_small(x.type) and _multiplied_as(x.type.dtype, self.target) is not None
        return (x.type.dtype, operand) if is_coded else self.sources.get(x)

    def memory_of(self, x: Value, codes: Array) -> Array:
        return self.memory[x] if x in self.memory else packed(codes, x.type)

    def _codes_of(self, x: Value, memory: Array) -> Array:
        self.memory[x] = memory
        return unpacked(memory, x.type)

    def _on_memory(self, equation: Equation, operands: list[Array]) -> Array | None:
        """The result of a movement that can be done on the packed memory of its first operand."""
        primitive, memory, result = equation.primitive, self.memory[equation.inputs[0]], equation.outputs[0]
        if primitive is dynamic_slice_p:
            return read_block(equation, memory, operands[1:])
        if primitive is reshape_p and is_packed(result.type):
            self.memory[result] = lax.reshape(memory, stored(result.type).shape)
        if primitive in (dynamic_update_slice_p, scatter_p):
            updated = with_update(equation, memory, operands[1], operands[2:])
            return None if updated is None else self._codes_of(result, updated)
        return None

    def _control_flow(self, equation: Equation, operands: list[Array]) -> list[Array]:
        """A carry or a result is packed if it is like an operand that came so, as a cache that is updated is."""
        primitive, inputs, params, outputs, _ = equation
        consts = params["num_consts"] if primitive in (scan_p, while_p) else 0
        carried = params["num_carry"] if primitive is scan_p else len(inputs)
        kinds = {x.type[:2] for x in inputs[consts:] if x in self.memory}

        def is_stored(x: Value, place: int) -> bool:
            has_whole_rows = x.type.ndim > 1 and x.type.shape[-1] % 2 == 0
            return x.type[:2] in kinds and (primitive is not scan_p or place < carried or has_whole_rows)

        as_stored = [x in self.memory if at < 0 else is_stored(x, at) for at, x in enumerate(inputs, -consts)]
        stores = [is_stored(x, place) for place, x in enumerate(outputs)]
        given = [self.memory_of(x, codes) if flag else codes for x, codes, flag in zip(inputs, operands, as_stored)]

        def coded(program: Program) -> Program:
            is_test = program is params.get("condition")
            return _coded(program, self.target, as_stored[primitive is cond_p :], [False] if is_test else stores)

        results = zip(outputs, primitive.bind(*given, **_with_bodies(params, coded)), stores)
        return [self._codes_of(var, x) if is_memory else x for var, x, is_memory in results]


def _runs_programs(primitive: Primitive) -> bool:
    return isinstance(primitive, Inlined) or primitive in (scan_p, while_p, cond_p)


def _with_bodies(params: Params, change: Callable[[Program], Program]) -> Params:
    run = {name: value for name, value in params.items() if name in ("body", "condition", "branches")}
    return params | with_programs(run, change)


def _only_copies(equation: Equation) -> bool:
    """Whether it makes its small results by copying small operands."""
    primitive, inputs, params, _, _ = equation
    copies = primitive.role is Role.MOVEMENT or primitive in (barrier_p, all_gather_p, all_to_all_p, permute_p)
    copies |= primitive is scatter_p and params["combine"] == "set"
    indices = inputs[_ARRAYS.get(primitive, len(inputs)) :]
    return copies and bool(inputs) and not any(_is_small(x.type) for x in indices)


def _multiplied_as(dtype: DType, target: Target) -> DType | None:
    """The 8-bit float that the target multiplies in place of the small `dtype`, if it has one."""
    choices = (dtype, np.dtype(ml_dtypes.float8_e4m3fnuz)) if dtype == ml_dtypes.float8_e4m3fn else (dtype,)
    return next((x for x in choices if x in target.byte_product_dtypes or target.generates_products_of(x)), None)


def _coded_product(equation: Equation, target: Target, earlier: Container[int], *sources: _Source) -> Array | None:
    params, dtype = equation.params, equation.outputs[0].type.dtype
    codings = tuple(x for given, _ in sources if (x := _multiplied_as(given, target)) is not None)
    is_generated, codes = target.generates_products_of(codings[0]), [x for _, x in sources]
    # The library's sums keep few bits, and it does not multiply two of the kind that has the wider range.
    lacks = not is_generated and (params["exact"] or all("e5m2" in coding.name for coding in codings))
    if lacks or dtype == dtypes.float64:
        return None
    if not suits_coded_dot(
        codes[0], codes[1], params["contracting"], params["batch"], is_generated=is_generated, earlier=earlier
    ):
        return None
    halved = [coding != given for coding, (given, _) in zip(codings, sources)]
    codes = [as_halved_fnuz(x) if is_halved else x for x, is_halved in zip(codes, halved)]
    sums = dtypes.float32 if any(halved) else _widened(dtype)
    product = coded_dot_p.bind(*codes, **params | {"dtype": sums, "codings": codings})
    product = convert(lax.mul(product, 2.0 ** sum(halved)), _widened(dtype)) if any(halved) else product
    return encoded(product, dtype) if dtype in dtypes.SMALL else product


def widened_dot(left: Array, right: Array, *, codings: tuple[DType, ...], dtype: DType, **params: Any) -> Array:
    """A `coded_dot` for a block program, which has neither library nor instructions for it."""
    left, right = (convert(decoded(x, coding), dtypes.bfloat16) for x, coding in zip((left, right), codings))
    return convert(dot_general_p.bind(left, right, dtype=dtypes.float32, **params), dtype)


def _is_small(type: ArrayType) -> bool:
    return type.dtype in dtypes.SMALL


def _wide(type: ArrayType) -> ArrayType:
    return type.with_dtype(dtypes.accumulator(type.dtype))


def _has_small(program: Program) -> bool:
    if "has small types" not in program.derived:
        found = any(map(_is_small, (*program.input_types, *program.output_types)))
        program.derived["has small types"] = found or any(map(_involves_small, program.equations))
    return program.derived["has small types"]


def _involves_small(equation: Equation) -> bool:
    if any(value.type.dtype in dtypes.SMALL for value in (*equation.inputs, *equation.outputs)):
        return True
    return equation.primitive.holds_programs and any(map(_has_small, equation.subprograms()))


def _literal(literal: Literal) -> Array:
    dtype = literal.type.dtype
    return constant(literal.value, dtypes.accumulator(dtype)) if dtype in dtypes.SMALL else literal.as_array()


def _literal_code(literal: Literal) -> Array:
    return constant(literal.value.view(np.uint8), dtypes.uint8) if _is_small(literal.type) else literal.as_array()


def _wide_operand(x: Value, held: Array) -> Array:
    if not _is_small(x.type):
        return held
    return _literal(x) if isinstance(x, Literal) else decoded(held, x.type.dtype)


def _widened(parameter: Any) -> Any:
    return dtypes.accumulator(parameter) if isinstance(parameter, np.dtype) and parameter in dtypes.SMALL else parameter


def _rounded(equation: Equation, operands: list[Array]) -> Any:
    primitive, _, params, outputs, _ = equation
    if not _involves_small(equation):
        return primitive.bind(*operands, **params)
    results = _unrounded(equation, operands)
    if primitive.multiple_results:
        return results
    if _only_copies(equation) or not _is_small(type := outputs[0].type):
        return results[0]
    return decoded(encoded(results[0], type.dtype), type.dtype)


def _unrounded(equation: Equation, operands: list[Array]) -> list[Array]:
    primitive, inputs, params, outputs, _ = equation
    if primitive is bitcast_p:
        source, goal = inputs[0].type.dtype, params["dtype"]
        code = encoded(operands[0], source) if source in dtypes.SMALL else bitcast(operands[0], dtypes.uint8)
        return [decoded(code, goal) if goal in dtypes.SMALL else bitcast(code, goal)]
    if isinstance(primitive, Callback):
        return _call_back(equation, operands)
    if primitive.is_routine and any(_is_small(var.type) for var in outputs):
        raise DTypeError(f"{primitive} cannot give a result of a byte or less, such as {outputs[0].type}.")
    if primitive is hip_kernel_p:  # It would read the wide type's bytes as its own.
        small = next(x.type for x in inputs if _is_small(x.type))
        raise DTypeError(f"The kernel {params['entry']} cannot take {small}. Bitcast or convert it to uint8.")
    if primitive.is_contraction and _is_small(inputs[0].type):
        # These hold every small number exactly, and matrix cores are quicker on them than on the wide types.
        narrow = dtypes.int8 if dtypes.is_integer(inputs[0].type.dtype) else dtypes.bfloat16
        operands = [*(convert(x, narrow) for x in operands[:2]), *operands[2:]]
    if primitive in _FEEL_THE_WIDTH:
        result: Any = _on_bits(primitive, outputs[0].type.dtype, *operands)
    elif primitive is nextafter_p:
        result = _next_after(outputs[0].type.dtype, *operands)
    elif isinstance(primitive, Reduction) and not operands[0].size:
        result = _empty_reduction(primitive.operation, outputs[0].type)
    else:
        params = with_programs(params, _widened_program)
        result = primitive.bind(*operands, **{name: _widened(value) for name, value in params.items()})
    if primitive is convert_p and params["dtype"] in dtypes.SMALL_INTEGERS and dtypes.is_inexact(inputs[0].type.dtype):
        limits = ml_dtypes.iinfo(params["dtype"])
        result = lax.clamp(int(limits.min), result, int(limits.max))
    return result if primitive.multiple_results else [result]


def _call_back(equation: Equation, operands: list[Array]) -> list[Array]:
    """The host narrows the arguments and widens the results, so the user's function sees only the types it named."""
    primitive, inputs, params, outputs, _ = equation
    function, depth = params["function"], len(params.get("loops", ()))
    given = [x.type.dtype for x in inputs]
    wide = tuple(x.type.with_dtype(_widened(x.type.dtype)) for x in outputs)

    def on_wide(*values: np.ndarray) -> list[np.ndarray]:
        narrow = [value.astype(dtype, copy=False) for value, dtype in zip(values, given)]
        results = function(narrow, [type.with_shape(type.shape[depth:]) for type in params["types"]])
        return [result.astype(type.dtype, copy=False) for result, type in zip(results, wide)]

    return primitive.bind(*operands, **params | {"function": HostFunction(on_wide, function.name), "types": wide})


def _on_bits(primitive: Primitive, dtype: DType, x: Array, *count: Array) -> Array:
    """Counts or shifts with the bits of `x` at the top of their word."""
    bits = ml_dtypes.iinfo(dtype).bits
    result = primitive.bind(lax.shift_left(x, 32 - bits), *count)
    return lax.shift_right_logical(result, 32 - bits) if count else lax.min(result, bits)


def _next_after(dtype: DType, x: Array, toward: Array) -> Array:
    is_zero = lax.eq(x, 0.0)
    grows = lax.bitwise_or(is_zero, lax.eq(lax.lt(x, toward), lax.gt(x, 0.0)))
    code = convert(encoded(lax.abs(x), dtype), dtypes.int32)
    size = decoded(lax.select(grows, lax.add(code, 1), lax.sub(code, 1)), dtype)
    stepped = lax.mul(size, lax.sign(lax.select(is_zero, toward, x)))
    differ = lax.bitwise_or(lax.lt(x, toward), lax.gt(x, toward))
    return lax.select(differ, stepped, lax.select(lax.ne(x, x), x, toward))


def _empty_reduction(operation: str, type: ArrayType) -> Array:
    wide = dtypes.accumulator(type.dtype)
    start = dtypes.identity(operation, wide)
    if operation in ("max", "min") and not np.isinf(start.astype(type.dtype)):
        limits = (ml_dtypes.iinfo if dtypes.is_integer(wide) else ml_dtypes.finfo)(type.dtype)
        start = np.array(limits.min if operation == "max" else limits.max).astype(wide)
    return broadcast_to(constant(start, wide), type.shape)
