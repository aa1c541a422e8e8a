"""Eigenvalues and singular values of tiny real matrices, by Jacobi rotations that are written out and so fuse.

Each element is an array over the whole stack. Operands are finite, and they and the results are as `lapack` has them.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ofx.core.ir import dtypes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.control.iteration import scan
from ofx.lax.linalg.matrices import where
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives.movement import stack

Rows = list[list[Array]]

# With more rows, repeated values can slow the rotations so much that no fixed number will do.
MAX_ROWS = 3
# One more than float32 has been seen to need. float64 takes another, in which the digits double.
_SWEEPS = 5


class _Rotation(NamedTuple):
    """With the tangent of half the angle for a cosine, a small rotation is a small correction, which rounds less."""

    sine: Array
    half: Array

    def __call__(self, x: Array, y: Array) -> tuple[Array, Array]:
        return x - self.sine * (y + self.half * x), y + self.sine * (x - self.half * y)

    def turn(self, rows: Rows, p: int, q: int) -> None:
        for k, pair in enumerate(zip(rows[p], rows[q])):
            rows[p][k], rows[q][k] = self(*pair)


def _rotation(half: Array) -> _Rotation:
    return _Rotation((half + half) / (1 + half * half), half)


def _sign(x: Array) -> Array:
    return where(x < 0, -1, basics.convert(x == x, x.dtype))


def _half_tangent(x: Array, y: Array) -> Array:
    """The tangent of half the angle, within a right one, whose tangent is `y / x`. Nothing large is squared."""
    larger = lax.max(abs(x), abs(y))
    u, v = x / larger, y / larger
    length = lax.sqrt(u * u + v * v)
    return where(y == 0, 0, v / where(u < 0, u - length, u + length))


def _diagonalize(a: Array, b: Array, d: Array) -> tuple[Array, Array, _Rotation]:
    """The diagonal that a rotation of both sides leaves of [[a, b], [b, d]], and that rotation."""
    tangent = _half_tangent((d - a) * 0.5, b)
    return a - tangent * b, d + tangent * b, _rotation(tangent / (1 + lax.sqrt(1 + tangent * tangent)))


def _swept(rotate: Callable[..., None], rows: Rows, *bases: Rows) -> Any:
    """The matrices after enough sweeps, in which `rotate(p, q, rows, *bases)` changes them for each pair of rows."""

    def sweep(matrices: Any, _: None) -> tuple[Any, None]:
        for p, q in itertools.combinations(range(len(rows)), 2):
            rotate(p, q, *matrices)
        return matrices, None

    if len(rows) <= 2:
        return sweep([rows, *bases], None)[0]
    return scan(sweep, [rows, *bases], None, _SWEEPS + (rows[0][0].dtype == dtypes.float64))[0]


def _scaled(rows: Rows) -> tuple[Rows, Array]:
    """One step either way leaves room for every sum, and for the digits of small elements."""
    largest = functools.reduce(lax.max, [abs(x) for row in rows for x in row])
    top = np.finfo(largest.dtype).maxexp
    scale = where(largest < 1, 2.0 ** (top // 2), where(largest > 2.0 ** (top - 16), 2.0**-16, _sign(largest)))
    return [[x * scale for x in row] for row in rows], scale


def _identity(a: Array, wanted: bool) -> Rows:
    zero, size = basics.zeros(a.type.with_shape(a.shape[:-2])), a.shape[-1]
    return [[zero + 1 if i == j else zero for j in range(size * wanted)] for i in range(size)]


def _sorted(keys: Sequence[Array], rows: Rows) -> tuple[list[Array], Rows]:
    """Rising keys, and the row of each. Equal ones keep their order."""
    lines = [[key, *row] for key, row in zip(keys, rows)]
    for end in reversed(range(len(lines))):
        for i in range(end):
            swaps, both = lines[i][0] > lines[i + 1][0], list(zip(lines[i], lines[i + 1]))
            lines[i : i + 2] = [where(swaps, y, x) for x, y in both], [where(swaps, x, y) for x, y in both]
    return [line[0] for line in lines], [line[1:] for line in lines]


def _results(values: Sequence[Array], scale: Array, bases: Sequence[Rows]) -> list[Any]:
    matrices = [stack([stack(row, -1) for row in rows], -2) for rows in bases]
    status = basics.zeros(scale.type.with_dtype(dtypes.int32))
    return [stack([x / scale for x in values], -1), *matrices, status]


def eigh(a: Array, vectors: bool) -> list[Array]:
    size = a.shape[-1]

    def rotate(p: int, q: int, rows: Rows, basis: Rows) -> None:
        rows[p][p], rows[q][q], rotation = _diagonalize(rows[p][p], rows[q][p], rows[q][q])
        rows[q][p] = basics.zeros(scale.type)
        for k in sorted({*range(size)} - {p, q}):
            (g, h), (i, j) = sorted((p, k)), sorted((q, k))
            rows[h][g], rows[j][i] = rotation(rows[h][g], rows[j][i])
        rotation.turn(basis, p, q)

    triangle, scale = _scaled([[a[..., i, j] for j in range(i + 1)] for i in range(size)])
    triangle, basis = _swept(rotate, triangle, _identity(a, vectors))
    values, basis = _sorted([row[-1] for row in triangle], basis)
    return _results(values, scale, [basis] * vectors)


def svd(a: Array, vectors: bool) -> list[Array]:
    size = a.shape[-1]

    def rotate(p: int, q: int, rows: Rows, u: Rows, v: Rows) -> None:
        # Flipping a row so that both ends of the diagonal have one sign keeps the angles small.
        flip, zero = _sign(rows[p][p]) * _sign(rows[q][q]), basics.zeros(scale.type)
        (w, x), (y, z) = (rows[p][p], rows[p][q]), (rows[q][p] * flip, rows[q][q] * flip)
        symmetrizing = _rotation(_half_tangent(w + z, x - y))
        first, second, right = _diagonalize(symmetrizing(w, y)[0], *symmetrizing(x, z))
        left = _rotation(flip * (symmetrizing.half + right.half) / (1 - symmetrizing.half * right.half))
        rows[p][p], rows[p][q], rows[q][p], rows[q][q] = first, zero, zero, second * flip
        for k in sorted({*range(size)} - {p, q}):
            rows[p][k], rows[q][k] = left(rows[p][k], rows[q][k])
            rows[k][p], rows[k][q] = right(rows[k][p], rows[k][q])
        left.turn(u, p, q)
        right.turn(v, p, q)

    rows, scale = _scaled([[a[..., j, i] for j in range(size)] for i in range(size)])
    rows, u, v = _swept(rotate, rows, _identity(a, vectors), _identity(a, vectors))
    both = [[x * _sign(rows[i][i]) for x in u[i]] + v[i] for i in range(size)]
    keys, both = _sorted([-abs(rows[i][i]) for i in range(size)], both)
    bases = [[row[:size] for row in both], [row[size:] for row in both]]
    return _results([-key for key in keys], scale, bases * vectors)
