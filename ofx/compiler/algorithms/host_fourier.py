"""Fourier transforms on a CPU, an axis at a time, with a line in each lane of a vector.

A line that is too long for the caches, or has too few others beside it, is folded into a matrix. Its transform is then
one of the columns, a twiddle for each element, and one of the rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ofx import lax
from ofx.compiler.passes.complex_parts import without_complex
from ofx.compiler.passes.movement import reshape
from ofx.compiler.passes.simplify import Simplifier
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.program import Literal
from ofx.core.ir.types import ArrayType, Axes, Shape
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Role
from ofx.core.tracing.staging import stage_closed
from ofx.kernel.sizes import prime_factors
from ofx.lax.control.checkpoint import barrier_p
from ofx.lax.operands import replaced
from ofx.lax.primitives.fourier import FftType, fft_p
from ofx.lax.primitives.routine import Routine

# A larger prime factor takes too long to sum term by term, and is left to SciPy.
LARGEST_PRIME = 256
# The most complex numbers in a line that is transformed whole, and the fewest elements of one that is worth folding.
_LONGEST_LINE, _WORTH_FOLDING = 4096, 1024
_LONGEST_SEARCH = 16


class FourierLines(Routine):
    """Transforms a stack of matrices along its rows or else its columns, and writes the lines as either."""

    def infer(self, x: ArrayType, *, kind: FftType, n: int, reads_rows: bool, writes_rows: bool) -> ArrayType:
        count, lines, length = x.shape if reads_rows else (x.shape[0], x.shape[2], x.shape[1])
        line = fft_p.infer(x.with_shape((length,)), kind=kind, lengths=(n,))
        return line.with_shape((count, lines, line.size) if writes_rows else (count, line.size, lines))

    def evaluate(self, x: np.ndarray, *, kind: FftType, n: int, reads_rows: bool, writes_rows: bool) -> np.ndarray:
        rows = fft_p.evaluate(x if reads_rows else x.mT, kind=kind, lengths=(n,))
        return rows if writes_rows else rows.mT


fourier_lines_p = FourierLines("fourier_lines")


def lower_host_fft(trace: Simplifier, target: Target, x: Array, *, kind: FftType, lengths: Shape, **params: Any) -> Any:
    """`x` has the bytes of the operand that was `written`. None leaves the transform to the library as it is."""
    (operand,), _ = params["written"]
    if not target.vector_bytes:
        return None
    if not operand.size or any(max(prime_factors(n), default=1) > LARGEST_PRIME or not _folds(n) for n in lengths):
        return None
    lanes = target.vector_bytes // x.dtype.itemsize
    order = _order_in_memory(trace, x, operand.ndim, len(lengths), lanes)
    steps = list(zip(order[-len(lengths) :], [*[kind.complex] * (len(lengths) - 1), kind], lengths))

    def transform(x: Array) -> Array:
        x = basics.transpose(x, basics.inverse(order))
        for axis, step, n in reversed(steps) if kind == FftType.RFFT else steps:
            before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
            y = _along_middle(reshape(x, (before, x.shape[axis], after)), step, n, lanes)
            x = reshape(y, replaced(x.shape, axis, y.shape[1]))
        return basics.transpose(x, order)

    return _on_bytes(target, transform, [x], [operand])


def _on_bytes(
    target: Target, function: Callable[..., Array], arrays: Sequence[Array], written: Sequence[ArrayType]
) -> list[Array]:
    program = without_complex(stage_closed(lambda *inputs: [function(*inputs)], written), target)
    return program.run(arrays, lambda each, inputs: each.primitive.bind(*inputs, **each.params), Literal.as_array)


def _order_in_memory(trace: Simplifier, x: Array, rank: int, transformed: int, lanes: int) -> Axes:
    """The permutation that brought the axes of `x` to the end, if they are as well transformed where they were."""
    for _ in range(_LONGEST_SEARCH):
        if not (equation := trace.producer(x)) or equation.primitive.role is Role.OTHER or not equation.inputs:
            break
        x = max(
            trace.operands_of(equation),
            key=lambda operand: (operand.size, trace.scalar_behind(operand) is operand, operand.dtype.itemsize),
        )
        if equation.primitive is basics.transpose_p and x.ndim == rank:
            order = equation.params["permutation"]
            if all(not 1 < math.prod(x.shape[axis + 1 :]) < lanes / 2 for axis in order[-transformed:]):
                return order
            break
    return tuple(range(rank))


def _folds(n: int) -> Sequence[int]:
    """The heights of the matrices that a line can be folded into, squarest first, and even before odd."""
    heights = [h for h in range(-(-n // _LONGEST_LINE), min(n, _LONGEST_LINE) + 1) if n % h == 0]
    return sorted(heights, key=lambda height: max(height, n // height) * (1 + height % 2))


def _along_middle(x: Array, kind: FftType, n: int, lanes: int) -> Array:
    count, _, lines = x.shape
    is_paired = kind in (FftType.RFFT, FftType.IRFFT) and n % 2 == 0
    is_lonely = (count if lines == 1 else lines) < lanes / 3 and n >= _WORTH_FOLDING
    if n > _LONGEST_LINE * (1 + is_paired) or is_lonely:
        return _folded(x, kind, n, _folds(n)[0])
    return _lines(x, kind, n)


def _lines(x: Array, kind: FftType, n: int) -> Array:
    count, length, lines = x.shape
    if lines > 1:
        return fourier_lines_p.bind(x, kind=kind, n=n, reads_rows=False, writes_rows=False)
    rows = fourier_lines_p.bind(reshape(x, (1, count, length)), kind=kind, n=n, reads_rows=True, writes_rows=True)
    return reshape(rows, (count, rows.shape[2], 1))


def _folded(x: Array, kind: FftType, n: int, height: int) -> Array:
    """Element `j` is at row `j // width` of the matrix, and frequency `k` at row `k % height` of its transform."""
    (count, _, lines), width, kept = x.shape, n // height, height // 2 + 1
    if kind == FftType.IRFFT:
        whole = lax.concatenate([x, _mirrored(lax.slice_in_dim(x, 1, (n + 1) // 2, axis=1), (1,))], 1)
        matrix = lax.slice_in_dim(reshape(whole, (count, width, height, lines)), 0, kept, axis=2)
        return reshape(_in_two_steps(matrix, (FftType.IFFT, width), (kind, height)), (count, n, lines))
    second = FftType.FFT if kind == FftType.RFFT else kind
    y = _in_two_steps(reshape(x, (count, height, width, lines)), (kind, height), (second, width))
    if kind != FftType.RFFT:
        return reshape(y, (count, n, lines))
    y = lax.concatenate([y, _mirrored(lax.slice_in_dim(y, 1, (height + 1) // 2, axis=2), (1, 2))], 2)
    # Whole rows are stored first, since cutting the last one short would cost a division for each element.
    (y,) = barrier_p.bind(lax.slice_in_dim(y, 0, n // 2 // height + 1, axis=1))
    return lax.slice_in_dim(reshape(y, (count, y.shape[1] * height, lines)), 0, n // 2 + 1, axis=1)


def _mirrored(x: Array, axes: Axes) -> Array:
    return lax.conj(lax.rev(x, axes))


def _in_two_steps(x: Array, first: tuple[FftType, int], second: tuple[FftType, int]) -> Array:
    """Transforms axes 1 and 2 in turn, with the twiddles between, and swaps them."""
    (count, _, across, lines), n = x.shape, first[1] * second[1]
    y = _lines(reshape(x, (count, x.shape[1], across * lines)), *first)
    down, real = y.shape[1], dtypes.real_part(y.dtype)
    turns = lax.mul(*[lax.broadcasted_iota(dtypes.int32, (down, across), axis) for axis in (0, 1)])
    sign = 1 if first[0] == FftType.IFFT else -1
    angles = basics.convert(lax.select(turns > n // 2, turns - n, turns), real) * (sign * 2 * math.pi / n)
    shape = count, down, across, lines
    y = reshape(y, shape) * basics.broadcast_in_dim(lax.complex(lax.cos(angles), lax.sin(angles)), shape, (1, 2))
    if lines == 1:
        params = {"kind": second[0], "n": second[1], "reads_rows": True, "writes_rows": False}
        y = fourier_lines_p.bind(reshape(y, shape[:3]), **params)
        return reshape(y, (*y.shape, 1))
    y = _lines(reshape(y, (count * down, across, lines)), *second)
    return basics.transpose(reshape(y, (count, down, y.shape[1], lines)), (0, 2, 1, 3))
