"""Polynomials, as vectors of coefficients with the highest power first."""

import math
from typing import Any

from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.linalg import matrices
from ofx.numpy import linalg
from ofx.numpy.calculus import trim_zeros
from ofx.numpy.creation import asarray, eye, ones
from ofx.numpy.linalg.systems import epsilon
from ofx.numpy.padding import pad
from ofx.numpy.products import convolve
from ofx.numpy.promotion import inexact, operand, promote, promote_inexact
from ofx.numpy.shapes import atleast_1d, broadcast_to, concatenate, roll, stack


def polyval(p: ArrayLike, x: ArrayLike, *, unroll: int = 16) -> Array:
    """The polynomial with coefficients `p`, highest power first, at `x`."""
    coefficients, at = promote(p, x)
    start = lax.full(lax.broadcast_shapes(coefficients.shape[1:], at.shape), 0, at.dtype)
    return lax.scan(lambda total, c: (total * at + c, None), start, coefficients, unroll=unroll)[0]


def polyadd(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The sum of two polynomials."""
    short, long = sorted(promote(a1, a2), key=len)
    return long.at[len(long) - len(short) :].add(short)


def polysub(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The difference of two polynomials."""
    x, y = promote(a1, a2)
    return polyadd(x, -y)


def polymul(a1: ArrayLike, a2: ArrayLike, *, trim_leading_zeros: bool = False) -> Array:
    """The product of two polynomials."""
    factors = [trim_zeros(x, "f") if trim_leading_zeros else x for x in promote_inexact(a1, a2)]
    return convolve(*[x if x.size else pad(x, (0, 1)) for x in factors], precision="highest")  # type: ignore[arg-type]


def polydiv(u: ArrayLike, v: ArrayLike, *, trim_leading_zeros: bool = False) -> tuple[Array, Array]:
    """The quotient and remainder of two polynomials."""
    rest, divisor = promote_inexact(u, v)
    digits = []
    for position in range(len(rest) - len(divisor) + 1):
        digits.append(rest[position] / divisor[0])
        rest = rest.at[position : position + len(divisor)].add(-digits[-1] * divisor).at[position].set(0)
    return asarray(digits or [0], rest.dtype), trim_zeros(rest, "f") if trim_leading_zeros else rest


def polyder(p: ArrayLike, m: int = 1) -> Array:
    """The `m`-th derivative of a polynomial."""
    if m < 0:
        raise ValueError(f"polyder needs an order that is not negative, but got {m}.")
    x = inexact(p)
    for _ in range(m):
        x = x[:-1] * lax.iota(x.dtype, len(x))[:0:-1]
    return x


def polyint(p: ArrayLike, m: int = 1, k: Any = None) -> Array:
    """The `m`-th antiderivative of a polynomial, with the constants of integration `k`."""
    x = inexact(p)
    for constant in broadcast_to(asarray(0 if k is None else k, x.dtype), m):
        x = concatenate([x / (len(x) - lax.iota(x.dtype, len(x))), constant[None]])
    return x


def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """The matrix whose columns are `N` successive powers of the vector `x`, by default the highest first."""
    x = operand(x)
    if x.ndim != 1:
        raise ShapeError(f"vander takes a vector, not {x.type}.")
    count = len(x) if N is None else N
    powers = stack([x**0] + [x] * count, 1)[:, :count].cumprod(1)
    return powers if increasing else powers[:, ::-1]


def polyfit(
    x: ArrayLike, y: ArrayLike, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    """The coefficients, highest power first, of the polynomial that fits each column of `y` best, with weights `w`.

    `full` adds the residuals, rank, singular values and `rcond`. `cov` adds the covariance, which may be "unscaled".
    """
    x, y, w = promote_inexact(x, y, 1.0 if w is None else w)
    if deg < 0 or x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(y) != len(x) or w.shape not in ((), x.shape):
        raise ShapeError(f"polyfit cannot fit degree {deg} to x of {x.type}, y of {y.type} and weights of {w.type}.")
    rcond = len(x) * epsilon(x) if rcond is None else rcond
    columns = (...,) + (None,) * (y.ndim - 1)
    design = vander(x, deg + 1) * w[..., None]
    # Powers differ hugely in size, and would look dependent unless they were scaled.
    scale = linalg.norm(design, axis=0)
    design = design / scale
    solution, residuals, rank, values = linalg.lstsq(design, y * w[columns], rcond)
    coefficients = solution / scale[columns]
    if full:
        return coefficients, residuals, rank, values, inexact(rcond)
    if not cov:
        return coefficients
    gram = matrices.product(matrices.adjoint(design), design)
    covariance = (linalg.inv(gram) / linalg.outer(scale, scale))[columns]
    if cov == "unscaled":
        return coefficients, covariance
    if len(x) <= deg + 1:
        raise ValueError("To scale the covariance, polyfit needs more points than coefficients.")
    return coefficients, covariance * residuals / (len(x) - deg - 1)


def roots(p: ArrayLike, *, strip_zeros: bool = True) -> Array:
    """The complex roots of a polynomial. Under `jit`, pass `strip_zeros=False`: each leading zero then gives a NaN."""
    p = atleast_1d(inexact(p))
    if p.ndim != 1:
        raise ShapeError(f"roots takes one vector of coefficients, not {p.type}.")
    count = max(len(p) - 1, 0)
    missing = matrices.where((p != 0).any(), (p != 0).argmax(), count) if count else 0
    if strip_zeros:
        p, count = p[int(missing) :], count - int(missing)
    elif count:
        p = matrices.where((p == 0).all(), 1, roll(p, -missing))
    companion = matrices.where(matrices.indices(count)[:, None] == 0, -p[1:] / p[:1], eye(count, k=-1, dtype=p.dtype))
    found = linalg.eigvals(companion)
    if strip_zeros or not count:
        return found
    # Moving the zeros to the end added as many roots of zero.
    found = found[(found == 0).argsort()]
    return matrices.where(matrices.indices(count) < count - missing, found, complex(math.nan, math.nan))


def poly(seq_of_zeros: ArrayLike) -> Array:
    """The coefficients of the monic polynomial with these roots, or of a square matrix's characteristic polynomial."""
    zeros = atleast_1d(inexact(seq_of_zeros))
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] > 0:
        zeros = linalg.eigvals(zeros)
    if zeros.ndim != 1:
        raise ShapeError(f"poly takes a vector or a square matrix that is not empty, not {zeros.type}.")
    if not zeros.size:
        return ones((), zeros.dtype)
    start = eye(1, len(zeros) + 1, dtype=zeros.dtype)[0]
    return lax.scan(lambda p, zero: (p - zero * roll(p, 1), None), start, zeros)[0]
