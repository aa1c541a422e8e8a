"""Logarithms, entropies and their relatives."""

import math

import ofx.numpy as jnp
from ofx import lax, nn
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.special import incomplete
from ofx.lax.special.series import cases
from ofx.numpy.promotion import inexact, promote_inexact
from ofx.numpy.reductions import Axis
from ofx.scipy.special.arguments import floats


def expit(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`."""
    return lax.logistic(inexact(x))


def logit(x: ArrayLike) -> Array:
    """`log(x / (1 - x))`, the inverse of `expit`."""
    p = inexact(x)
    return lax.select(abs(p - 0.5) < 0.25, 2 * lax.atanh(2 * p - 1), lax.log(p / (1 - p)))


def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * log(y)`, which is zero where `x` is."""
    return incomplete.xlogy(*floats("xlogy", x, y))


def xlog1py(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * log1p(y)`, which is zero where `x` is."""
    return incomplete.xlog1py(*floats("xlog1py", x, y))


def entr(x: ArrayLike) -> Array:
    """`-x * log(x)`: zero at zero, and minus infinity below."""
    (p,) = floats("entr", x)
    return lax.select(p < 0, -math.inf, -xlogy(p, p))


def rel_entr(p: ArrayLike, q: ArrayLike) -> Array:
    """`p * log(p / q)`: zero where `p` is, and infinite where either is no probability."""
    x, y = floats("rel_entr", p, q)
    is_regular = ((x > 0) & (y > 0)) | jnp.isnan(x) | jnp.isnan(y)
    return cases(is_regular, x * (lax.log(x) - lax.log(y)), (x == 0) & (y >= 0), jnp.zeros_like(x), math.inf)


def kl_div(p: ArrayLike, q: ArrayLike) -> Array:
    """`rel_entr(p, q) - p + q`, which is never negative."""
    x, y = floats("kl_div", p, q)
    return rel_entr(x, y) - x + y


def _box_cox(logarithm: Array, power: Array) -> Array:
    # The second term is zero, and gives the derivative in the power.
    at_zero = logarithm + power * lax.select(lax.is_finite(logarithm), logarithm**2 / 2, 0)
    return lax.select(power == 0, at_zero, lax.expm1(power * logarithm) / lax.select(power == 0, 1, power))


def boxcox(x: ArrayLike, lmbda: ArrayLike) -> Array:
    """`(x**lmbda - 1) / lmbda`, or its limit `log(x)`."""
    base, power = promote_inexact(x, lmbda)
    return _box_cox(lax.log(base), power)


def boxcox1p(x: ArrayLike, lmbda: ArrayLike) -> Array:
    """`boxcox(1 + x, lmbda)`, accurate near zero."""
    base, power = promote_inexact(x, lmbda)
    return _box_cox(lax.log1p(base), power)


def softmax(x: ArrayLike, /, *, axis: Axis = None) -> Array:
    """`exp(x)`, scaled to sum to one along `axis`: by default, over all elements."""
    return nn.softmax(x, axis)


def log_softmax(x: ArrayLike, /, *, axis: Axis = None) -> Array:
    """`log(softmax(x))`, without underflow."""
    return nn.log_softmax(x, axis)
