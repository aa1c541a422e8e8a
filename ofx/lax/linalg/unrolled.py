"""Small factorisations written element by element, each element being an array over the whole stack.

Traced, they fuse with their neighbours and call no library. In NumPy, they beat a loop over many matrices.
Operands and results are as `lapack` has them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ofx.core.ir import dtypes
from ofx.lax.linalg import matrices
from ofx.lax.primitives import elementwise, movement


class Operations(NamedTuple):
    where: Callable[..., Any]
    sqrt: Callable[..., Any]
    stack: Callable[..., Any]


NUMPY = Operations(np.where, np.sqrt, np.stack)
TRACED = Operations(matrices.where, elementwise.sqrt, movement.stack)


def _rows(a: Any) -> list[list[Any]]:
    return [[a[..., j, i] for j in range(a.shape[-2])] for i in range(a.shape[-1])]


def _stacked(ops: Operations, rows: list[list[Any]]) -> Any:
    return ops.stack([ops.stack(column, -1) for column in zip(*rows)], -2)


def cholesky(ops: Operations, a: Any) -> list[Any]:
    rows, failed = _rows(a), False
    for j, row in enumerate(rows):
        pivot = row[j].real
        failed = (pivot <= 0) | failed  # As in OpenBLAS, a NaN is no failure: it spreads only to what depends on it.
        root = ops.sqrt(pivot)
        row[j:] = [root.astype(a.dtype), *[x / root for x in row[j + 1 :]]]
        for i in range(j + 1, len(rows)):
            rows[i][i:] = [x - row[i].conj() * y for x, y in zip(rows[i][i:], row[i:])]
    return [_stacked(ops, rows), failed.astype(dtypes.int32)]  # type: ignore[attr-defined]


def lu(ops: Operations, a: Any) -> list[Any]:
    def size(x: Any) -> Any:
        return abs(x.real) + abs(x.imag) if a.dtype in dtypes.COMPLEX else abs(x)

    rows, pivots = _rows(a), []
    for j in range(min(a.shape[-2:])):
        top = rows[j]
        best, largest = (size(top[j]) < 0).astype(dtypes.int32) + j, size(top[j])
        for i in range(j + 1, len(rows)):
            larger = size(rows[i][j]) > largest
            best, largest = ops.where(larger, i, best), ops.where(larger, size(rows[i][j]), largest)
        pivots.append(best + 1)
        for i in range(j + 1, len(rows)):
            chosen = best == i
            rows[j] = [ops.where(chosen, x, y) for x, y in zip(rows[i], rows[j])]
            rows[i] = [ops.where(chosen, x, y) for x, y in zip(top, rows[i])]
        divisor = ops.where(rows[j][j] == 0, 1, rows[j][j])
        for row in rows[j + 1 :]:
            row[j] = row[j] / divisor
            row[j + 1 :] = [x - row[j] * y for x, y in zip(row[j + 1 :], rows[j][j + 1 :])]
    return [_stacked(ops, rows), ops.stack(pivots, -1)]


def triangular_solve(ops: Operations, a: Any, b: Any, *, lower: bool, transpose: bool, unit: bool) -> Any:
    solved: dict[int, Any] = {}
    for i in range(a.shape[-1])[:: 1 if lower != transpose else -1]:
        rest = b[..., i, :]
        for j, known in solved.items():
            rest = rest - (a[..., j, i, None] if transpose else a[..., i, j, None]) * known
        solved[i] = rest if unit else rest / a[..., i, i, None]
    return ops.stack([solved[i] for i in sorted(solved)], -2)
