"""Routines that the runtime leaves to Python, which evaluates the primitive in place."""

import ctypes
import struct
from collections.abc import Callable

import numpy as np

from ofx.compiler.planning.plan import Routine
from ofx.compiler.planning.routines import as_written
from ofx.core.ir.types import ArrayType
from ofx.lax.primitives.routine import ROUTINES


def on_frame(step: Routine) -> Callable[[int], None]:
    """A function that carries out `step`, given the address of a frame: each operand and then each result."""
    step = as_written(step)
    primitive, params, count = ROUTINES[step.name], step.params, len(step.operands)
    viewers = [_viewer(dense.type) for dense in (*step.operands, *step.results)]
    frame = struct.Struct(f"{len(viewers)}P")

    def call(address: int) -> None:
        arrays = [view(at) for view, at in zip(viewers, frame.unpack(ctypes.string_at(address, frame.size)))]
        with np.errstate(all="ignore"):
            computed = primitive.evaluate(*arrays[:count], **params)
        for result, value in zip(arrays[count:], computed if primitive.multiple_results else [computed]):
            result[...] = value

    return call


def _viewer(type: ArrayType) -> Callable[[int], np.ndarray]:
    shape, dtype, at = type.shape, type.dtype, (ctypes.c_char * type.nbytes).from_address
    return lambda address: np.ndarray(shape, dtype, at(address))  # type: ignore[arg-type]
