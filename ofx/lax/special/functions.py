"""Special functions that no backend has. Each is one formula, which runs in NumPy and expands for compiling."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ofx.core.ir import dtypes
from ofx.core.ir.scalar import Scalar, apply, const, select
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.lax.operands import aligned, known
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import formulas
from ofx.lax.primitives.operation import Operation, unary

_ON_HOST = SimpleNamespace(
    **{name: getattr(np, name) for name in ("log", "log1p", "sqrt", "exp", "tan", "tanh", "floor", "sign")},
    select=np.where,
    logistic=formulas.logistic,
    erf=lambda x: lax.erf_p.reference(np.asarray(x)),
    erfc=lambda x: lax.erfc_p.reference(np.asarray(x)),
)


class Composed(Operation):
    """A function of one float, given as `composition(library, x)` for either `lax` or its like in NumPy."""

    def __init__(self, name: str, composition: Callable[..., Any], derivative: Callable[..., Array]) -> None:
        super().__init__(name, "f", lambda x, **params: composition(_ON_HOST, x, **params), [derivative])
        self.composition = composition

    def expand(self, x: Array, **params: Any) -> Array:
        wide = basics.convert(x, dtypes.accumulator(x.dtype))
        return basics.convert(self.composition(lax, wide, **params), x.dtype, x.weak_type)


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Horner's rule, from the highest power down."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


# M. Giles, "Approximating the erfinv function" (2010), in single precision: the centre, then the tails.
_CENTRE = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
    -0.00125372503, -0.00417768164, 0.246640727, 1.50140941,
)  # fmt: skip
_TAILS = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
    -0.0076224613, 0.00943887047, 1.00167406, 2.83297682,
)  # fmt: skip


def _erf_inv(xp: Any, x: Any) -> Any:
    w = -xp.log1p(x * -x)
    y = xp.select(w < 5, polynomial(w - 2.5, _CENTRE), polynomial(xp.sqrt(w) - 3, _TAILS)) * x
    if x.dtype == dtypes.float64:
        # Past the polynomials' range, start from erfc's asymptote. Halley's method then gives all the digits.
        size = abs(x)
        depth = -xp.log1p(-size)
        y = xp.select(w > 15, xp.sqrt(depth - xp.log(math.pi * depth) / 2), abs(y))
        for _ in range(3):
            excess = xp.select(size < 0.5, xp.erf(y) - size, (1 - size) - xp.erfc(y))
            step = excess * xp.exp(y * y) * (math.sqrt(math.pi) / 2)
            y = y - step / (1 + y * step)
        y = y * xp.sign(x)
    return xp.select(abs(x) == 1, x * math.inf, y)


BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def _polygamma(xp: Any, x: Any, *, order: int) -> Any:
    # Reflect negative arguments, step upwards by the recurrence, then sum the asymptotic series.
    z = xp.select(x < 0, 1 - x, x)
    steps = 0
    for _ in range(10 + order):
        steps, z = steps + (1 / z) ** (order + 1), z + 1
    factorial = math.factorial
    series = [b * factorial(2 * k + order - 1) / factorial(2 * k) for k, b in enumerate(BERNOULLI, 1)]
    tail = (polynomial(1 / (z * z), [*series[::-1], 0]) + factorial(order) / (2 * z)) * (1 / z) ** order
    leading = factorial(order - 1) * (1 / z) ** order if order else -xp.log(z)
    positive = (-1) ** (order + 1) * (leading + tail + float(factorial(order)) * steps)
    # Each derivative of the cotangent is a polynomial in the cotangent.
    slope = np.array([1.0, 0.0])
    for _ in range(order):
        slope = np.polymul(np.polyder(slope), [-math.pi, 0, -math.pi])
    cotangent = 1 / xp.tan(math.pi * (x - xp.floor(x + 0.5)))
    reflected = (-1) ** order * positive - math.pi * polynomial(cotangent, slope.tolist())
    pole = (x <= 0) & (x == xp.floor(x))
    # The sign of a zero says which side of its pole is meant.
    return xp.select(pole & (x != 0), math.inf if order % 2 else math.nan, xp.select(x < 0, reflected, positive))


def _render_logaddexp(x: Scalar, y: Scalar) -> Scalar:
    gap = select(apply("eq", x, y), const(0, x.dtype), apply("abs", apply("sub", x, y)))
    return _add_exponentials(apply("max", x, y), gap)


def _add_exponentials(larger: Scalar, gap: Scalar) -> Scalar:
    return apply("add", larger, apply("log1p", apply("exp", apply("neg", gap))))


def _logaddexp_share(t: Array, r: Array, own: Array, other: Array) -> Array:
    # Equal infinities have no difference, and share the gradient as equal numbers do.
    return lax.mul(t, lax.logistic(lax.sub(*[lax.select(_same_infinity(own, other), 0, x) for x in (own, other)])))


def _same_infinity(x: Array, y: Array) -> Array:
    return lax.bitwise_and(lax.eq(x, y), lax.eq(lax.abs(x), math.inf))


erf_inv_p = Composed("erf_inv", _erf_inv, lambda t, r, x: t * (lax.exp(r * r) * (math.sqrt(math.pi) / 2)))
polygamma_p = Composed("polygamma", _polygamma, lambda t, r, x, *, order: t * polygamma(order + 1, x))
lgamma_p = Operation("lgamma", "f", formulas.from_math(math.lgamma), [lambda t, r, x: t * digamma(x)])
lgamma_p.eager_limit = lax.erf_p.eager_limit
logaddexp_p = Operation(
    "logaddexp",
    "f",
    np.logaddexp,
    [_logaddexp_share, lambda t, r, x, y: _logaddexp_share(t, r, y, x)],
    formula=_render_logaddexp,
)
softplus_p = Operation(
    "softplus",
    "f",
    lambda x: np.logaddexp(x, 0),
    [lambda t, r, x: lax.mul(t, lax.logistic(x))],
    formula=lambda x: _add_exponentials(apply("max", x, const(0, x.dtype)), apply("abs", x)),
)

erf_inv = unary(erf_inv_p, "The inverse of the error function.")
lgamma = unary(lgamma_p, "The logarithm of the absolute value of the gamma function.")


def digamma(x: ArrayLike) -> Array:
    """The derivative of `lgamma`."""
    return polygamma_p.bind(as_array(x), order=0)


def polygamma(m: ArrayLike, x: ArrayLike) -> Array:
    """The `m`-th derivative of `digamma`. The order `m` is one number, and cannot be traced."""
    order = known(m, "The order of polygamma")
    if order.size != 1 or order.item() < 0 or order.item() % 1:
        raise ValueError(f"polygamma needs one whole, non-negative order, not {m}.")
    x = as_array(x)
    # The factorials of a high order overflow float32.
    wide = basics.convert(x, dtypes.float64) if order.item() > 8 and dtypes.kind(x.dtype) == "f" else x
    return basics.convert(polygamma_p.bind(wide, order=int(order.item())), x.dtype, x.weak_type)


def logaddexp(x: ArrayLike, y: ArrayLike) -> Array:
    """`log(exp(x) + exp(y))`, without overflow."""
    return logaddexp_p.bind(*aligned("logaddexp", x, y))
