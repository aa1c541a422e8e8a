"""Fourier transforms through cuFFT or hipFFT."""

import math
import weakref
from collections.abc import Callable
from ctypes import byref, c_longlong, c_size_t, c_void_p
from functools import lru_cache, partial

from ofx.backends.gpu.runtime.context import Context
from ofx.compiler.planning.plan import Routine
from ofx.core.ir import dtypes
from ofx.core.ir.types import Shape
from ofx.lax.primitives.fourier import FftType

# The same in cufft.h and hipfft.h.
_TYPES = {"R2C": 0x2A, "C2R": 0x2C, "C2C": 0x29, "D2Z": 0x6A, "Z2D": 0x6C, "Z2Z": 0x69}
_DIRECTIONS = {FftType.FFT: (-1,), FftType.IFFT: (1,)}
_LETTERS = {dtypes.float32: "R", dtypes.float64: "D", dtypes.complex64: "C", dtypes.complex128: "Z"}


class _Plan:
    """A batch of dense transforms. It has no memory of its own, and is given `work_bytes` for each run."""

    def __init__(self, context: Context, type: str, lengths: Shape, batch: int) -> None:
        self.library = context.driver.libraries().load("fft")
        self.handle, size = self.library.create(), c_size_t()
        self.library("SetAutoAllocation", self.handle, 0)
        # Without an embedding, the strides are ignored and the layout is dense.
        layout = None, c_longlong(1), c_longlong(0)
        shape = len(lengths), (c_longlong * len(lengths))(*lengths)
        self.library("MakePlanMany64", self.handle, *shape, *layout * 2, _TYPES[type], c_longlong(batch), byref(size))
        self.library("SetStream", self.handle, c_void_p(int(context.stream)))
        self.work_bytes = size.value
        weakref.finalize(self, context.retired.append, (partial(self.library, "Destroy"), self.handle))


# Plans are slow to make, and hold little.
_plan = lru_cache(maxsize=256)(_Plan)


def prepare(step: Routine, context: Context) -> Callable[..., None]:
    (operand,), (result,), kind, lengths = step.operands, step.results, step.params["kind"], step.params["lengths"]
    type, batch = f"{_LETTERS[operand.type.dtype]}2{_LETTERS[result.type.dtype]}", operand.type.shape[: -len(lengths)]
    if not operand.type.size:
        return lambda *_: None
    plan = _plan(context, type, lengths, math.prod(batch))
    # cuFFT overwrites the operand of a transform to real numbers, and rocFFT may overwrite any.
    spoils = kind == FftType.IRFFT or context.driver.libraries().spoils_operands

    def transform(source: int, destination: int) -> None:
        work = context.pool(plan.work_bytes).take()
        if spoils:
            copy = context.pool(operand.type.nbytes).take()
            context.driver.copy_on_device(copy.address, source, operand.type.nbytes, context.stream)
            source = copy.address
        if plan.work_bytes:
            plan.library("SetWorkArea", plan.handle, c_void_p(work.address))
        plan.library(f"Exec{type}", plan.handle, c_void_p(source), c_void_p(destination), *_DIRECTIONS.get(kind, ()))

    return transform
