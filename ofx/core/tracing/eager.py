"""Running one primitive at once: in NumPy for small arrays on a CPU, and otherwise as a compiled program."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ofx.core.debug import errors
from ofx.core.debug.source import user_line
from ofx.core.debug.tracebacks import fold_interrupt
from ofx.core.ir import dtypes
from ofx.core.ir.packing import is_packed, packed, unpacked
from ofx.core.ir.program import Equation, Program, Var, programs_among
from ofx.core.ir.types import ArrayType
from ofx.core.late import LateModule
from ofx.core.runtime import limits
from ofx.core.runtime.backend import Device, Executable, Memory
from ofx.core.runtime.config import config
from ofx.core.runtime.devices import current_device
from ofx.core.runtime.memory import out_of_memory
from ofx.core.tracing.array import Array, ConcreteArray, StoredArray, placement

if TYPE_CHECKING:
    from ofx.core.tracing.primitive import Params, Primitive

# An operation that would take more elements than this on the side, in NumPy, is compiled.
MOST_SCRATCH = 2**24

_on_mesh = LateModule("ofx.parallel.launch")
# Unpacking this many elements is still far quicker than compiling.
_MOST_UNPACKED = 2**18


def require_stored(operands: Sequence[Any]) -> Sequence[Any]:
    for operand in operands:
        if not isinstance(operand, StoredArray):
            raise errors.UnexpectedTracerError(
                f"A traced {operand.type} was used after its transformation had ended. A transformed function "
                f"must return its results, not store them in a global, list or attribute.{operand.origin()}"
            )
    return operands


def run(primitive: "Primitive", operands: Sequence[Any], params: "Params", is_checked: bool = False) -> Any:
    # This is one function, since every call shows in the time of a small operation.
    try:
        if config.checks_calls and not (is_checked or primitive.role.name == "MOVEMENT"):
            return _run_checked(primitive, require_stored(operands), params)
        items = tuple(params.items()) if params else ()
        if params and ("mesh" in params or (primitive.holds_programs and _states_layouts(params))):
            return _run_on_mesh(primitive, operands, items)
        inputs: tuple[ArrayType, ...] = ()
        device, committed = current_device(), False
        for operand in operands:
            if type(operand) is not ConcreteArray:
                return _run_on_mesh(primitive, operands, items)
            inputs += (operand.type,)
            if operand.committed:
                committed = True
        if committed:
            device, _ = placement(operands)
        prepared = _prepare_large if primitive.holds_programs or primitive.is_foreign else prepare
        types, execute = prepared(primitive, inputs, items, device, config.deterministic)
        memories = []
        for operand in operands:
            is_here = operand.device is device and operand.memory is not None
            memories.append(operand.memory if is_here else operand.memory_on(device, not primitive.keeps_bytes))
        made = execute(*memories)
    except KeyboardInterrupt as interrupt:
        fold_interrupt(interrupt)
        raise
    if primitive.multiple_results:
        return _arrays(types, made, device, committed)
    return ConcreteArray(types[0], made[0], device, committed)


def _arrays(types: Sequence[ArrayType], memories: Sequence[Memory], device: Device, committed: bool) -> list[Array]:
    return [ConcreteArray(type, memory, device, committed) for type, memory in zip(types, memories, strict=True)]


def _run_on_mesh(primitive: "Primitive", operands: Sequence[Any], items: tuple[tuple[str, Any], ...]) -> Any:
    program = _as_program(primitive, tuple([operand.type for operand in operands]), items)
    results = _on_mesh.launcher_for(program, require_stored(operands))(operands)
    return results if primitive.multiple_results else results[0]


def _run_checked(primitive: "Primitive", operands: Sequence[Any], params: "Params") -> Any:
    from ofx.core.debug.checks import checked  # It interprets programs, which needs this module.

    def call() -> Sequence[Array]:
        result = run(primitive, operands, params, is_checked=True)
        return result if primitive.multiple_results else [result]

    general = _as_program(primitive, tuple([operand.type for operand in operands]), tuple(params.items()))
    program = Program(general.inputs, [general.equations[0]._replace(line=user_line())], general.outputs)
    results = checked(primitive.name, program, operands, call)
    return results if primitive.multiple_results else results[0]


def _states_layouts(params: "Params") -> bool:
    return any(program.meshes for program in programs_among(params))


@lru_cache(maxsize=256)
def _as_program(primitive: "Primitive", inputs: tuple[ArrayType, ...], items: tuple[tuple[str, Any], ...]) -> Program:
    inferred = primitive.infer(*inputs, **dict(items))
    arguments, results = (
        tuple(map(Var, inputs)),
        tuple(map(Var, inferred if primitive.multiple_results else [limits.check_type(inferred)])),
    )
    return Program(arguments, [Equation(primitive, arguments, dict(items), results, "")], results)


def _prepare(
    primitive: "Primitive", inputs: tuple[ArrayType, ...], items: tuple[tuple[str, Any], ...], device: Device, _: bool
) -> tuple[Sequence[ArrayType], Executable]:
    """The last argument is `config.deterministic`, which the backend reads for itself."""
    program, params = _as_program(primitive, inputs, items), dict(items)
    outputs = program.output_types
    if any(map(is_packed, (*inputs, *outputs))):
        return outputs, _on_packed(primitive, params, program, device)
    if device.platform == "cpu":
        size = max((math.prod(type.shape) for type in (*inputs, *outputs)), default=0)
        is_small = size <= primitive.eager_limit and primitive.scratch_size(*inputs, **params) <= MOST_SCRATCH
        is_plain = dtypes.SMALL.isdisjoint([type.dtype for type in (*inputs, *outputs)])
        # NumPy takes a type of a few bits for a whole byte, which is only right for moving it.
        if is_small and (is_plain or primitive.role.name == "MOVEMENT"):
            return outputs, _with_numpy(primitive, params, device)
    elif primitive.keeps_bytes:
        return outputs, lambda memory: [memory.view()]
    return outputs, device.backend.compile(program, device, eager=not programs_among(params))


# Loops and callbacks are new each time that a cell runs, and may hold much memory.
prepare, _prepare_large = lru_cache(maxsize=2048)(_prepare), lru_cache(maxsize=128)(_prepare)


def _on_packed(primitive: "Primitive", params: "Params", program: Program, device: Device) -> Executable:
    """NumPy can move such elements only by unpacking them all, and kernels for any size cannot tell them apart."""
    size = max(type.size for type in (*program.input_types, *program.output_types))
    if device.platform != "cpu" or primitive.role.name != "MOVEMENT" or size > _MOST_UNPACKED:
        return device.backend.compile(program, device)
    move = _with_numpy(primitive, params, device)
    return lambda *memories: list(map(packed, move(*map(unpacked, memories, program.input_types))))


def _with_numpy(primitive: "Primitive", params: "Params", device: Device) -> Executable:
    def execute(*operands: np.ndarray) -> list[np.ndarray]:
        try:
            with np.errstate(all="ignore"):
                result = primitive.evaluate(*operands, **params)
        except MemoryError as error:
            # NumPy's own error says what it asked for.
            if (shape := getattr(error, "shape", None)) is None:
                raise
            raise out_of_memory(device, math.prod(shape) * error.dtype.itemsize) from None  # type: ignore[attr-defined]
        results = list(map(np.asarray, result)) if primitive.multiple_results else [np.asarray(result)]
        shared = set(map(id, operands))
        return [memory.view() if id(memory) in shared else memory for memory in results]

    return execute
