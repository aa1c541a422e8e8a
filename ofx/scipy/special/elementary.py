"""Logarithms, entropies and their relatives."""

import math

import ofx.numpy as jnp
from ofx import lax, nn
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.special import logarithms
from ofx.lax.special.functions import polynomial
from ofx.lax.special.series import cases
from ofx.numpy.promotion import inexact, promote_inexact
from ofx.numpy.reductions import Axis
from ofx.scipy.special.arguments import floats
from ofx.transforms.custom import custom_jvp


def expit(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`."""
    return lax.logistic(inexact(x))


def logit(x: ArrayLike) -> Array:
    """`log(x / (1 - x))`, the inverse of `expit`."""
    p = inexact(x)
    return lax.select(abs(p - 0.5) < 0.25, 2 * lax.atanh(2 * p - 1), lax.log(p / (1 - p)))


def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * log(y)`, which is zero where `x` is."""
    return logarithms.xlogy(*floats("xlogy", x, y))


def xlog1py(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * log1p(y)`, which is zero where `x` is."""
    return logarithms.xlog1py(*floats("xlog1py", x, y))


def entr(x: ArrayLike) -> Array:
    """`-x * log(x)`: zero at zero, and minus infinity below."""
    (p,) = floats("entr", x)
    return lax.select(p < 0, -math.inf, _entropy(p))


@custom_jvp
def _entropy(p: Array) -> Array:
    return -xlogy(p, p)


_entropy.defjvps(lambda t, _, p: t * (-1 - lax.log(p)))


def rel_entr(p: ArrayLike, q: ArrayLike) -> Array:
    """`p * log(p / q)`: zero where `p` is, and infinite where either is no probability."""
    x, y = floats("rel_entr", p, q)
    is_regular = ((x > 0) & (y > 0)) | jnp.isnan(x) | jnp.isnan(y)
    log_ratio = lax.select(abs(x - y) < y / 2, lax.log1p((x - y) / y), lax.log(x) - lax.log(y))
    return cases(is_regular, x * log_ratio, (x == 0) & (y >= 0), jnp.zeros_like(x), math.inf)


def kl_div(p: ArrayLike, q: ArrayLike) -> Array:
    """`rel_entr(p, q) - p + q`, which is never negative."""
    x, y = floats("kl_div", p, q)
    return rel_entr(x, y) + (y - x)


def _box_cox(logarithm: Array, power: Array) -> Array:
    # For a small exponent the quotient's derivatives cancel, and those of its series do not.
    exponent = jnp.where((power == 0) & jnp.isinf(logarithm), 0, power * logarithm)
    is_small = abs(exponent) < 0.25
    near = logarithm * polynomial(exponent, [1 / math.factorial(n) for n in range(12, 0, -1)])
    return lax.select(is_small, near, lax.expm1(exponent) / lax.select(is_small, 1, power))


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
