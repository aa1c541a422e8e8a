"""The time of sorts, factorisations and the library's transforms. The constants are fitted to an H200, in float32."""

import math
from typing import NamedTuple

from ofx.compiler import cost
from ofx.compiler.algorithms import factorizations
from ofx.compiler.planning import plan
from ofx.compiler.planning.routines import as_written
from ofx.compiler.target import Machine
from ofx.core.ir import dtypes


class _Library(NamedTuple):
    """What one of the library's factorisations takes."""

    # Its multiplications over the cube of the side, and those that a processor does in a cycle.
    work: float
    rate: float
    # The microseconds that it waits for each row, and more for each thousand elements in one.
    row: float
    long_row: float = 0
    # A processor's cycles for each element.
    element: float = 0


# For one matrix at a time, and for a batch in one call. That of `geev` is a guess.
_LOOPED = {
    "potrf": _Library(1 / 6, 62, 0.3),
    "getrf": _Library(1 / 3, 60, 1.25, 1.0),
    "geqrf": _Library(2 / 3, 60, 3.9, 0.4),
    "trsm": _Library(1 / 2, 55, 0.25),
    "syevd": _Library(5, 60, 7.5, 2.0),
    "gesvd": _Library(10, 60, 80),
    "geev": _Library(25, 60, 100),
}
_BATCHED = {
    "potrf": _Library(1 / 6, 4.8, 0.8),
    "getrf": _Library(1 / 3, 1.0, 8),
    "geqrf": _Library(2 / 3, 0.45, 1, element=36),
    "trsm": _Library(1 / 2, 12, 0.4),
}
# A solve for one vector waits less for each row. A processor's cycles for each row of a batch of small SVDs.
_FOR_A_VECTOR, _BATCHED_SVD_CYCLES = _Library(1 / 2, 55, 0.05), 17_000
# How many times as long as a copy of their arrays some kernels take, if they are bound by memory.
_PASSES = {"move_by_digit": 2.25, "cholesky": 1.8, "lu": 1.5, "substitute": 1.9}


def seconds(machine: Machine, step: plan.Routine) -> float:
    step = as_written(step)
    nbytes, rate = plan.bytes_touched(step), machine.processors * machine.clock
    copying = cost.streaming(machine, nbytes)
    if step.name == "fft":
        # Each axis takes a pass. So does packing real numbers, but at a length that is a power of two.
        lengths, is_real = step.params["lengths"], step.params["kind"].is_real
        return copying * (len(lengths) + 0.4 + is_real * (lengths[-1].bit_count() > 1 or len(lengths) > 1) * 1.6)
    if step.name in _LOOPED:
        return copying + _of_library(step, rate)
    busy, waiting = _cycles(step)
    moving = _PASSES.get(step.name, 1) * nbytes / machine.bandwidth
    return cost.streaming(machine, 0) + cost.soft_maximum(moving, busy / rate, waiting / machine.clock)


def _of_library(step: plan.Routine, rate: float) -> float:
    a, width = step.operands[0].type, step.operands[-1].type.shape[-1]
    count, (short, long) = math.prod(a.shape[:-2]), sorted(a.shape[-2:])
    is_complex = a.dtype in dtypes.COMPLEX
    if step.name == "gesvd" and factorizations.has_batched_svd(count, long):
        return count * long * _BATCHED_SVD_CYCLES / rate
    is_batched = step.name in _BATCHED and factorizations.are_many(count, long)
    is_vector = step.name == "trsm" and width == 1
    fit = _BATCHED[step.name] if is_batched else _FOR_A_VECTOR if is_vector else _LOOPED[step.name]
    multiplications = fit.work * (width if step.name == "trsm" else short) * (4 if is_complex else 1)
    waiting = (1 if is_batched else count) * short * (fit.row + fit.long_row * long / 1000) * 1e-6
    return waiting + a.size * (multiplications / fit.rate + fit.element) / rate


def _cycles(step: plan.Routine) -> tuple[float, float]:
    """Of a generated kernel: those of all the processors together, and those that one row or matrix must take."""
    if not step.operands or len((a := step.operands[0].type).shape) < 2:
        return 0, 0
    n = a.shape[-1]
    count, slowness = a.size / max(n * n, 1), (a.dtype.itemsize / 4) ** 0.7
    match step.name:
        case "order_in_block":
            return 0.88 * a.nbytes, a.dtype.itemsize * (3000 + 0.65 * n)
        case "order_in_lanes":
            rounds = (a.shape[1] - 1).bit_length()
            return a.size / a.shape[1] * 2**rounds * (0.6 + 0.032 * rounds**2) * slowness, 200 * rounds**2
        case "cholesky":
            return count * 0.02 * n**3 * slowness, 450 * n
        case "lu" if not factorizations.has_thread_for_each_matrix(a):
            return count * (1.6 * n**2 + 0.035 * n**3) * slowness, 600 * n + 4 * n**2
        case "substitute":
            return 0, 300 * n
        case "bisection":
            return count * (4.5 * n**2 + 0.17 * n**3) * slowness, 2500 * n + 45 * n**2
        case "jacobi":
            slowness *= (0.9 if step.params["symmetric"] else 1.7) if step.params["vectors"] else 0.6
            return count * (25 * n + 2 * n**3) * slowness, 300 * n**2 * slowness
    return 0, 0
