"""Short ways for common eager calls: a pure function is traced once for its types, and then runs as one operation.

That skips its Python, and on a GPU all of its launches but one.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, wraps
from typing import Any

from ofx.core.debug.tracebacks import fold_interrupt
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import ArrayType
from ofx.core.runtime.backend import Device, Executable
from ofx.core.runtime.config import config
from ofx.core.runtime.devices import current_device
from ofx.core.tracing import eager
from ofx.core.tracing.array import Array, ConcreteArray, constant
from ofx.core.tracing.primitive import EAGER, current_trace
from ofx.core.tracing.staging import stage_closed

PASSES_CALLS_ON = True  # See `is_called_by_user`.
# Only ever an operand, which nothing can delete. It is not asked for zeros, since -0.0 equals 0.0.
_number = lru_cache(maxsize=256, typed=True)(constant)


def composed(function: Callable[..., Array], x: Array, *options: Hashable) -> Array:
    """`function(x, *options)`."""
    if type(x) is not ConcreteArray or x.memory is None or current_trace() is not EAGER:
        return function(x, *options)
    device = x.device
    found = (x.committed or device is current_device()) and _prepared(function, device, config.state, options, x.type)
    if not found:
        return function(x, *options)
    try:
        return ConcreteArray(found[0], found[1](x.memory)[0], device, x.committed)
    except KeyboardInterrupt as interrupt:
        fold_interrupt(interrupt)
        raise


def composed_binary(function: Callable[[Any, Any], Array], numbers: Mapping[DType, Sequence[type]]) -> Any:
    """`function`. `numbers` lists the kinds of Python number that take on the dtype of an array before them."""

    @wraps(function)
    def shortened(x: Any, y: Any, /) -> Array:
        if type(x) is not ConcreteArray or x.memory is None or current_trace() is not EAGER:
            return function(x, y)
        device, committed = x.device, x.committed
        if type(y) is ConcreteArray and y.device is device and y.memory is not None:
            other, committed = y, committed or y.committed
        elif type(y) in numbers.get(x.type.dtype, ()) and 0 < abs(y) < 2**31 and not x.type.weak_type:
            other = _number(y, x.type.dtype, True)
        else:
            return function(x, y)
        is_here = committed or device is current_device()
        found = is_here and _prepared(function, device, config.state, (), x.type, other.type)
        if not found:
            return function(x, y)
        try:
            made = found[1](x.memory, y.memory if other is y else other.memory_on(device, True))
        except KeyboardInterrupt as interrupt:
            fold_interrupt(interrupt)
            raise
        return ConcreteArray(found[0], made[0], device, committed)

    return shortened


@lru_cache(maxsize=2048)
def _prepared(
    function: Callable[..., Array], device: Device, _: Hashable, options: tuple[Hashable, ...], *types: ArrayType
) -> tuple[ArrayType, Executable] | None:
    """The type of the result and what computes it, unless the call must go the long way.

    The third argument is `config.state`. Some options check each call, or depend on who makes it.
    """
    is_lenient = config.numpy_dtype_promotion == "standard" and config.numpy_rank_promotion == "allow"
    if config.checks_calls or not is_lenient or any(type.dtype in dtypes.SMALL for type in types):
        return None
    program = stage_closed(lambda *arrays: [function(*arrays, *options)], types)
    match program.equations:
        case [only] if (only.inputs, only.outputs) == (program.inputs, program.outputs):
            items = tuple(only.params.items())
            return program.output_types[0], eager.prepare(only.primitive, types, items, device, config.deterministic)[1]
        case [_, *_] if device.platform == "gpu":
            return program.output_types[0], device.backend.compile(program, device, eager=True)
    return None
