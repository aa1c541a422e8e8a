"""The launches of elimination.h, per_thread.h, bisection.h and jacobi.h."""

import math
from typing import Any

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.algorithms.templates import calling
from ofx.backends.gpu.codegen.entry import Entry
from ofx.backends.gpu.driver import Hardware
from ofx.compiler.algorithms.factorizations import TILE_BYTES, has_thread_for_each_matrix, has_thread_for_each_side
from ofx.compiler.planning.plan import Routine
from ofx.compiler.planning.routines import as_written
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import ArrayType
from ofx.kernel.sizes import ceil_div, round_up

_THREADS = 128
# Up to this many right sides, a triangular solve has a thread for each row.
_FEW_COLUMNS = 4
# The matrices of a block in which each thread has its own.
_ALONE = 64


def render_cholesky(step: Routine, hardware: Hardware, any_size: bool) -> Entry:
    a = _matrices(step)
    side, tile = a.shape[-1], _tile(a)
    matrices = _sharing(side, tile * a.dtype.itemsize, hardware)
    call = f"cholesky<{_arguments(_element(a.dtype), side, matrices, tile, step.params['symmetrize'])}>(b0, b1, count)"
    return _entry(step, "elimination", call, matrices, matrices * side)


def render_lu(step: Routine, hardware: Hardware, any_size: bool) -> Entry:
    a = _matrices(step)
    side = a.shape[-1]
    if has_thread_for_each_matrix(a):
        call = f"lu<{_arguments(_element(a.dtype), side, _ALONE)}>(b0, b1, b2, b3, count)"
        return _entry(step, "per_thread", call, _ALONE, _ALONE)
    lanes = 1 << (side - 1).bit_length()
    matrices = max(hardware.wavefront // lanes, 64 // lanes, 1)
    call = f"lu<{_arguments(_element(a.dtype), side, matrices, lanes)}>(b0, b1, b2, b3, count)"
    return _entry(step, "elimination", call, matrices, matrices * lanes)


def render_substitute(step: Routine, hardware: Hardware, any_size: bool) -> Entry:
    a, b = (array.type for array in as_written(step).operands)
    (side, width), tile = b.shape[-2:], _tile(a)
    systems = [
        f"elimination::System<{_arguments(_element(a.dtype), side, *each)}>" for each in step.params["triangles"]
    ]
    if has_thread_for_each_side(b):
        nbytes = (side * (side + width) + 2) * a.dtype.itemsize
        matrices = max(min(_THREADS // width, TILE_BYTES // nbytes, _ALONE), 1)
        call = f"solve<{_arguments(_element(a.dtype), side, matrices, width, *systems)}>(b0, b1, b2, count)"
        return _entry(step, "per_thread", call, matrices, matrices * width)
    (system,) = systems
    if width <= _FEW_COLUMNS:
        matrices = _sharing(side, tile * a.dtype.itemsize, hardware)
        call = f"solve_by_rows<{_arguments(system, matrices, tile, width)}>(b0, b1, b2, count)"
        return _entry(step, "elimination", call, matrices, matrices * side)
    chunks = ceil_div(width, _THREADS)
    lanes = width if chunks == 1 else _THREADS
    matrices = _sharing(lanes, tile * a.dtype.itemsize, hardware) if chunks == 1 else 1
    # Threads without a column still help to read the matrices.
    threads = max(round_up(matrices * lanes, hardware.wavefront), _THREADS)
    call = f"solve_by_columns<{_arguments(system, matrices, tile, lanes, threads)}>(b0, b1, b2, count, width)"
    return _entry(step, "elimination", call, matrices, threads, chunks, width=width)


def render_bisection(step: Routine, hardware: Hardware, any_size: bool) -> Entry:
    a = _matrices(step)
    side = a.shape[-1]
    matrices = _sharing(side, side * (side + 6) * a.dtype.itemsize, hardware)
    call = f"values<{_arguments(_element(a.dtype), side, matrices, step.params['symmetric'])}>(b0, b1, b2, count)"
    return _entry(step, "bisection", call, matrices, matrices * side)


def render_jacobi(step: Routine, hardware: Hardware, any_size: bool) -> Entry:
    a, symmetric, vectors = _matrices(step), step.params["symmetric"], step.params["vectors"]
    pairs, bases = ceil_div(a.shape[-1], 2), vectors * (1 if symmetric else 2)
    nbytes = ((1 + bases) * (2 * pairs + 1) + 4) * 2 * pairs * a.dtype.itemsize
    # The pairs of all the matrices fill a wavefront, which finds their rotations while the others wait.
    matrices = max(min(hardware.wavefront // pairs, TILE_BYTES // 2 // nbytes), 1)
    threads = min(round_up(matrices * pairs * pairs // 2, hardware.wavefront), hardware.block_threads // 2)
    results = ("b1, nullptr, nullptr, b2", "b1, b2, nullptr, b3", "b1, b2, b3, b4")[bases]
    shape = _arguments(_element(a.dtype), a.shape[-1], matrices, threads, symmetric, bases)
    call = f"decompose<{shape}>(b0, {results}, count)"
    return _entry(step, "jacobi", call, matrices, threads)


def _tile(a: ArrayType) -> int:
    """The elements for one matrix: an odd number of vectors, so that neighbouring matrices use different banks."""
    side, vector = a.shape[-1], 16 // a.dtype.itemsize
    return (ceil_div(side * max(round_up(side, vector), side | 1), vector) | 1) * vector


def _sharing(lanes: int, nbytes: int, hardware: Hardware) -> int:
    """How many matrices a block has: those that leave the fewest lanes idle, and the fewest of them."""
    counts = range(1, max(min(2 * _THREADS // lanes, TILE_BYTES * 3 // 4 // nbytes), 1) + 1)
    return max(counts, key=lambda n: min(n * lanes / max(round_up(n * lanes, hardware.wavefront), 64), 0.9))


def _matrices(step: Routine) -> ArrayType:
    return as_written(step).operands[0].type


def _element(dtype: DType) -> str:
    name = syntax.element_name(dtypes.real_part(dtype))
    return f"Complex<{name}>" if dtype in dtypes.COMPLEX else name


def _arguments(*values: Any) -> str:
    return ", ".join(str(x).lower() if isinstance(x, bool) else str(x) for x in values)


def _entry(step: Routine, header: str, call: str, matrices: int, threads: int, chunks: int = 1, **sizes: int) -> Entry:
    count = math.prod(_matrices(step).shape[:-2])
    blocks, numbers = ceil_div(count, matrices) * chunks, {"count": count, **sizes}
    headers, body = ["complex.h", *["elimination.h"] * (header == "per_thread"), f"{header}.h"], f"{header}::{call};"
    return calling(headers, as_written(step), body, _element, blocks=blocks, threads=threads, numbers=numbers)
