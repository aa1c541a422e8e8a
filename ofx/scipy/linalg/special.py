"""Matrices with a pattern. Those that are made from vectors take them along the last axis, and map the others."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import ofx.numpy as jnp
from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.promotion import inexact, promote


def _vectors(*values: ArrayLike) -> list[Array]:
    """In one dtype, and with the same leading axes."""
    arrays = promote(*[jnp.atleast_1d(jnp.asarray(value)) for value in values])
    batch = lax.broadcast_shapes(*[x.shape[:-1] for x in arrays])
    return [jnp.broadcast_to(x, batch + x.shape[-1:]) for x in arrays]


def _picked(vector: Array, rows: int, columns: int, position: Callable[[Array, Array], Array]) -> Array:
    if not (rows and columns):
        return jnp.zeros((*vector.shape[:-1], rows, columns), vector.dtype)
    return vector[..., position(jnp.arange(rows)[:, None], jnp.arange(columns))]


def block_diag(*arrs: ArrayLike) -> Array:
    """The matrices along the diagonal of one that is otherwise zero."""
    blocks = promote(*[jnp.atleast_2d(x) for x in arrs or [jnp.zeros((1, 0))]])
    if any(x.ndim > 2 for x in blocks):
        raise ShapeError(f"block_diag takes matrices, but got {[x.type for x in blocks]}.")
    stops = np.cumsum([x.shape[1] for x in blocks]).tolist()
    rows = [jnp.pad(x, [(0, 0), (stop - x.shape[1], stops[-1] - stop)]) for x, stop in zip(blocks, stops)]
    return jnp.concatenate(rows)


def toeplitz(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """Constant along its diagonals, with the first column `c` and the first row `r`, by default its conjugate."""
    c, r = _vectors(c, jnp.asarray(c).conj() if r is None else r)
    line = jnp.concatenate([r[..., :0:-1], c], -1)
    return _picked(line, c.shape[-1], r.shape[-1], lambda i, j: r.shape[-1] - 1 + i - j)


def hankel(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """Constant along its antidiagonals, with the first column `c` and the last row `r`, by default zero."""
    c, r = _vectors(c, jnp.zeros_like(jnp.asarray(c)) if r is None else r)
    return _picked(jnp.concatenate([c, r[..., 1:]], -1), c.shape[-1], r.shape[-1], lambda i, j: i + j)


def circulant(c: ArrayLike) -> Array:
    """Each column is the one before, rolled by one. The first is `c`."""
    (c,) = _vectors(c)
    return _picked(c, c.shape[-1], c.shape[-1], lambda i, j: (i - j) % c.shape[-1])


def convolution_matrix(a: ArrayLike, n: int, mode: str = "full") -> Array:
    """The matrix whose product with a vector of length `n` is `convolve(a, vector, mode)`."""
    (a,) = _vectors(a)
    short, long = sorted((a.shape[-1], n))
    spans = {"full": (0, long + short - 1), "same": ((short - 1) // 2, long), "valid": (short - 1, long - short + 1)}
    if mode not in spans or short < 1:
        raise ValueError(f'convolution_matrix needs positive lengths and "full", "same" or "valid", not {mode!r}.')
    start, rows = spans[mode]
    line = jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(n - 1, n - 1)])
    return _picked(line, rows, n, lambda i, j: n - 1 + start + i - j)


def leslie(f: ArrayLike, s: ArrayLike) -> Array:
    """Ages a population: the birth rates `f` are in its first row, and the survival rates `s` below its diagonal."""
    f, s = _vectors(f, s)
    size = f.shape[-1]
    if size < 2 or s.shape[-1] != size - 1:
        raise ShapeError(
            f"leslie needs two or more birth rates and one survival rate fewer, not {f.type} and {s.type}."
        )
    return jnp.concatenate([f[..., None, :], jnp.where(jnp.eye(size - 1, size, dtype=bool), s[..., None], 0)], -2)


def _monic(name: str, a: ArrayLike, least: int) -> Array:
    """The other coefficients, negated and over the first."""
    a = inexact(_vectors(a)[0])
    if a.shape[-1] < least:
        raise ShapeError(f"{name} needs {least} or more coefficients, but got {a.type}.")
    return -a[..., 1:] / a[..., :1]


def companion(a: ArrayLike) -> Array:
    """A matrix whose eigenvalues are the roots of the polynomial `a`, with the coefficients in its first row."""
    row = _monic("companion", a, 2)
    size = row.shape[-1]
    return jnp.where(jnp.arange(size)[:, None] == 0, row[..., None, :], jnp.eye(size, k=-1, dtype=row.dtype))


def fiedler_companion(a: ArrayLike) -> Array:
    """A matrix of five diagonals whose eigenvalues are the roots of the polynomial `a`."""
    coefficients = _monic("fiedler_companion", a, 1)
    size = coefficients.shape[-1]
    i, j = np.indices((size, size))
    has_one = ((i % 2 == 0) & (j == i + 2)) | ((i % 2 == 1) & (j == np.maximum(i - 2, 0)))
    has_coefficient = (i % 2 == 0) & ((j == i + 1) | (j == np.maximum(i - 1, 0)))
    picked = _picked(coefficients, size, size, lambda i, j: jnp.maximum(i, j))
    return jnp.where(has_coefficient, picked, jnp.asarray(has_one, coefficients.dtype))


def fiedler(a: ArrayLike) -> Array:
    """The distances between the elements of `a`."""
    (a,) = _vectors(a)
    x, y = a[..., None], a[..., None, :]
    return abs(x - y) if jnp.issubdtype(a.dtype, jnp.inexact) else jnp.maximum(x, y) - jnp.minimum(x, y)


def dft(n: int, scale: str | None = None, *, dtype: Any = None) -> Array:
    """The matrix of the Fourier transform, divided by nothing, by "sqrtn" or by "n"."""
    if scale not in (None, "sqrtn", "n"):
        raise ValueError(f'scale is None, "sqrtn" or "n", not {scale!r}.')
    if dtype is not None and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise ValueError(f"The dtype must be complex to hold a Fourier matrix, not {jnp.dtype(dtype)}.")
    turns = np.outer(np.arange(n), np.arange(n)) % max(n, 1) / max(n, 1)
    return jnp.asarray(np.exp(-2j * np.pi * turns) / n ** {None: 0, "sqrtn": 0.5, "n": 1}[scale], dtype)


def hadamard(n: int, dtype: Any = int) -> Array:
    """Sylvester's matrix of orthogonal rows of 1 and -1. `n` is a power of 2."""
    if n < 1 or n & (n - 1):
        raise ValueError(f"hadamard needs a power of 2, not {n}.")
    return (1 - 2 * (lax.population_count(jnp.arange(n)[:, None] & jnp.arange(n)) & 1)).astype(dtype)


def helmert(n: int, full: bool = False) -> Array:
    """Orthonormal rows that compare each element with the mean of those before. The `full` one starts with the mean."""
    if n < 1:
        raise ValueError(f"helmert needs a positive size, not {n}.")
    i, j = np.indices((n, n))
    rows = np.where(i == 0, 1, (j < i) - i * (j == i)) / np.sqrt(np.where(i == 0, n, i * (i + 1)))
    return jnp.asarray(rows if full else rows[1:])


def hilbert(n: int) -> Array:
    """`1 / (i + j + 1)` at row i and column j."""
    return 1 / (jnp.arange(n)[:, None] + jnp.arange(n) + 1.0).astype(float)


def _exact(n: int, element: Callable[[int, int], int]) -> Array:
    """A matrix computed in Python's integers, and rounded once."""
    return jnp.asarray(np.array([element(i, j) for i in range(n) for j in range(n)], float).reshape(n, n))


def invhilbert(n: int) -> Array:
    """The inverse of `hilbert(n)`."""

    def element(i: int, j: int) -> int:
        choices = math.comb(n + i, n - j - 1) * math.comb(n + j, n - i - 1) * math.comb(i + j, i) ** 2
        return (-1) ** (i + j) * (i + j + 1) * choices

    return _exact(n, element)


def _of_kind(kind: str | None, n: int, lower: Callable[[int, int], int], symmetric: Callable[[int, int], int]) -> Array:
    if kind not in (None, "symmetric", "lower", "upper"):
        raise ValueError(f'kind is "symmetric", "lower" or "upper", not {kind!r}.')
    if kind == "upper":
        return _exact(n, lambda i, j: lower(j, i))
    return _exact(n, lower if kind == "lower" else symmetric)


def pascal(n: int, kind: str | None = None) -> Array:
    """The binomial coefficients as a "symmetric" matrix, or as a "lower" or "upper" triangle."""
    return _of_kind(kind, n, math.comb, lambda i, j: math.comb(i + j, i))


def invpascal(n: int, kind: str | None = None) -> Array:
    """The inverse of `pascal(n, kind)`."""

    def lower(i: int, j: int) -> int:
        return (-1) ** (i + j) * math.comb(i, j)

    return _of_kind(kind, n, lower, lambda i, j: sum(lower(k, i) * lower(k, j) for k in range(max(i, j), n)))
