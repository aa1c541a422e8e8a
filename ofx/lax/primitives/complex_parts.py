"""How each elementwise primitive acts on the real and imaginary parts of complex operands."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import formulas
from ofx.lax.primitives.operation import Operation, Rule

Parts = tuple[Array, Array]
RULES: dict[Operation, Rule] = {}


def _rule_of(primitive: Operation) -> Rule:
    return lambda rule: RULES.setdefault(primitive, rule)


def _constant(value: float, like: Parts) -> Parts:
    zero = basics.zeros(like[0].type)
    return zero + value, zero


def _times_i(z: Parts) -> Parts:
    return -z[1], z[0]


def _over_i(z: Parts) -> Parts:
    return z[1], -z[0]


def _is_negative(x: Array) -> Array:
    """Also true of -0.0, which decides the side of a branch cut."""
    return (x < 0) | (1 / x < 0)


def _scaled(length: Array, factor: Array) -> Array:
    """A product in which an exact zero outweighs an overflowed length."""
    return lax.select(factor == 0, factor, length * factor)


def _with_sign(size: Array, x: Array) -> Array:
    return lax.select(_is_negative(x), -size, size)


def _unless_far(z: Parts, near: Parts, far: Parts) -> Parts:
    """`far` where one is lost beside the square of `z`, and the usual formulas might overflow."""
    is_far = lax.max(abs(z[0]), abs(z[1])) > 1e9
    return lax.select(is_far, far[0], near[0]), lax.select(is_far, far[1], near[1])


def _growth(function: Callable[[Array], Array], x: Array, factor: Array) -> Array:
    """`function(x) * factor`, for exp, sinh or cosh. Where the first alone would overflow, it comes in two halves."""
    is_large = (x if function is lax.exp else abs(x)) > math.log(np.finfo(x.dtype).max) - 1
    first = function(lax.select(is_large, x / 2, x))
    return _scaled(lax.select(is_large, first if function is lax.exp else 2 * abs(first), 1), _scaled(first, factor))


RULES[lax.complex_p] = lambda x, y: tuple(basics.broadcast_to(part, x.shape or y.shape) for part in (x, y))
RULES[lax.real_p] = lambda z: z[0]
RULES[lax.imag_p] = lambda z: z[1]
RULES[lax.conj_p] = lambda z: (z[0], -z[1])
RULES[lax.neg_p] = lambda z: (-z[0], -z[1])
RULES[lax.sub_p] = lambda z, w: (z[0] - w[0], z[1] - w[1])
RULES[lax.eq_p] = lambda z, w: (z[0] == w[0]) & (z[1] == w[1])
RULES[lax.ne_p] = lambda z, w: (z[0] != w[0]) | (z[1] != w[1])


@_rule_of(lax.mul_p)
def _mul(z: Parts, w: Parts) -> Parts:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


@_rule_of(lax.div_p)
def _div(z: Parts, w: Parts) -> Parts:
    # Smith's method: scaling by the divisor's larger part keeps its squared length from overflowing.
    wide = abs(w[0]) >= abs(w[1])
    large, small = lax.select(wide, w[0], w[1]), lax.select(wide, w[1], w[0])
    ratio = lax.select(small == 0, small, small / large)
    scale = large + small * ratio
    real = lax.select(wide, z[0] + z[1] * ratio, z[0] * ratio + z[1])
    return real / scale, lax.select(wide, z[1] - z[0] * ratio, z[1] * ratio - z[0]) / scale


@_rule_of(lax.abs_p)
def _abs(z: Parts) -> Array:
    return lax.hypot_p.bind(*z)


@_rule_of(lax.sign_p)
def _sign(z: Parts) -> Parts:
    # The length may overflow, and an infinite part outweighs any other.
    size = lax.max(abs(z[0]), abs(z[1]))
    x, y = (lax.select(abs(part) == math.inf, lax.sign(part), part / lax.max(size, 1)) for part in z)
    length = _abs((x, y))
    length = lax.select(length == 0, 1, length)
    return x / length, y / length


def _square(z: Parts) -> Parts:
    return (z[0] - z[1]) * (z[0] + z[1]), 2 * (z[0] * z[1])


@_rule_of(lax.integer_pow_p)
def _integer_pow(z: Parts, *, y: int) -> Parts:
    if y == 0:
        return _constant(1, z)
    power = formulas.by_squaring(z, abs(y), lambda a, b: _square(a) if a is b else _mul(a, b))
    return _div(_constant(1, z), power) if y < 0 else power


@_rule_of(lax.exp_p)
def _exp(z: Parts) -> Parts:
    return _growth(lax.exp, z[0], lax.cos(z[1])), _growth(lax.exp, z[0], lax.sin(z[1]))


@_rule_of(lax.expm1_p)
def _expm1(z: Parts) -> Parts:
    real, imaginary = _exp(z)
    near = lax.expm1(z[0]) * lax.cos(z[1]) - 2 * lax.square(lax.sin(z[1] / 2))
    return lax.select(z[0] > 1, real - 1, near), imaginary


@_rule_of(lax.log_p)
def _log(z: Parts) -> Parts:
    large, small = lax.max(abs(z[0]), abs(z[1])), lax.min(abs(z[0]), abs(z[1]))
    ratio = lax.select(small == large, 1, small / large)
    return lax.log(large) + lax.log1p(ratio * ratio) / 2, lax.atan2(z[1], z[0])


@_rule_of(lax.log1p_p)
def _log1p(z: Parts) -> Parts:
    x, y = z
    far, angle = _log((1 + x, y))
    return lax.select(_abs(z) < 0.5, lax.log1p(x * (2 + x) + y * y) / 2, far), angle


@_rule_of(lax.pow_p)
def _pow(z: Parts, w: Parts) -> Parts:
    real, imaginary = _exp(_mul(w, _log(z)))
    is_one, is_zero = (w[0] == 0) & (w[1] == 0), (z[0] == 0) & (z[1] == 0) & (w[0] > 0)
    return lax.select(is_one, 1, lax.select(is_zero, 0, real)), lax.select(is_one | is_zero, 0, imaginary)


@_rule_of(lax.sqrt_p)
def _sqrt(z: Parts) -> Parts:
    x, y = z
    # Scaling by a power of four is exact, and keeps the sum away from both ends of the range.
    root = lax.select(abs(x) + abs(y) > 1, basics.zero_like(x) + 0.5, 2.0**12)
    large = lax.sqrt((abs(x * root**2) + _abs((x * root**2, y * root**2))) / 2) / root
    small = lax.select((large == 0) | (abs(y) == math.inf), large, abs(y) / (2 * large))
    height = lax.select(x < 0, large, small)
    return lax.select(x < 0, small, large), _with_sign(height, y)


@_rule_of(lax.sinh_p)
def _sinh(z: Parts) -> Parts:
    return _growth(lax.sinh, z[0], lax.cos(z[1])), _growth(lax.cosh, z[0], lax.sin(z[1]))


@_rule_of(lax.cosh_p)
def _cosh(z: Parts) -> Parts:
    return _growth(lax.cosh, z[0], lax.cos(z[1])), _growth(lax.sinh, z[0], lax.sin(z[1]))


@_rule_of(lax.tanh_p)
def _tanh(z: Parts) -> Parts:
    # The addition theorem, in which nothing overflows.
    along, across = lax.tanh(z[0]), lax.tan(z[1])
    scale = 1 + lax.square(along * across)
    return along * (1 + across * across) / scale, across / lax.square(lax.cosh(z[0])) / scale


def _roots_beside_one(z: Parts) -> tuple[Parts, Parts]:
    """The square roots of 1 - z and 1 + z, from which Kahan's formulas give the inverse sine and cosine."""
    return _sqrt((1 - z[0], -z[1])), _sqrt((1 + z[0], z[1]))


@_rule_of(lax.asin_p)
def _asin(z: Parts) -> Parts:
    (a, b), (c, d) = _roots_beside_one(z)
    far = lax.atan2(z[0], abs(z[1])), _with_sign(_log(z)[0] + math.log(2), z[1])
    return _unless_far(z, (lax.atan2(z[0], a * c - b * d), lax.asinh(a * d - b * c)), far)


@_rule_of(lax.acos_p)
def _acos(z: Parts) -> Parts:
    (a, b), (c, d) = _roots_beside_one(z)
    far = lax.atan2(abs(z[1]), z[0]), -_with_sign(_log(z)[0] + math.log(2), z[1])
    return _unless_far(z, (2 * lax.atan2(a, c), lax.asinh(c * b - d * a)), far)


@_rule_of(lax.acosh_p)
def _acosh(z: Parts) -> Parts:
    (a, b), (c, d) = _sqrt((z[0] - 1, z[1])), _sqrt((z[0] + 1, z[1]))
    size, angle = _log(z)
    return _unless_far(z, (lax.asinh(a * c + b * d), 2 * lax.atan2(b, c)), (size + math.log(2), angle))


@_rule_of(lax.atanh_p)
def _atanh(z: Parts) -> Parts:
    above, below = _log1p(z), _log1p((-z[0], -z[1]))
    angle = (above[1] - below[1]) / 2
    return _unless_far(z, ((above[0] - below[0]) / 2, angle), (_sign(z)[0] / _abs(z), angle))


@_rule_of(lax.logistic_p)
def _logistic(z: Parts) -> Parts:
    # Of exp(z) and exp(-z), the one that cannot overflow.
    is_left = z[0] < 0
    real, imaginary = _exp((-abs(z[0]), lax.select(is_left, z[1], -z[1])))
    return _div((lax.select(is_left, real, 1), lax.select(is_left, imaginary, 0)), (1 + real, imaginary))


def _rotated(rule: Any) -> Any:
    """The circular function of a hyperbolic one, or the other way about."""
    return lambda z: _over_i(rule(_times_i(z)))


RULES[lax.sin_p] = _rotated(_sinh)
RULES[lax.tan_p] = _rotated(_tanh)
RULES[lax.atan_p] = _rotated(_atanh)
RULES[lax.asinh_p] = _rotated(_asin)
RULES[lax.cos_p] = lambda z: _cosh(_times_i(z))
RULES[lax.rsqrt_p] = lambda z: _div(_constant(1, z), _sqrt(z))
RULES[lax.exp2_p] = lambda z: _exp((z[0] * math.log(2), z[1] * math.log(2)))
RULES[lax.tanh_tangent_p] = lambda t, r: _mul(t, _mul((1 - r[0], -r[1]), (1 + r[0], r[1])))
RULES[lax.logistic_tangent_p] = lambda t, r: _mul(t, _mul(r, (1 - r[0], -r[1])))
