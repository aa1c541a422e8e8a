"""Elementwise activation functions."""

import math
from collections.abc import Callable
from typing import Any

from ofx import lax
from ofx import numpy as jnp
from ofx.core.ir import dtypes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.primitives.elementwise import choose_p, erfc_p
from ofx.lax.special.functions import Composed, softplus_p
from ofx.numpy.promotion import inexact, operand, promote, promote_inexact, restored, widened
from ofx.typing import ArrayLike

# Past this size every gate is shut or open to the last bit.
_SATURATED = 1000.0
_GELU_LINEAR, _GELU_CUBIC = math.sqrt(2 / math.pi), math.sqrt(2 / math.pi) * 0.044715


class Gated(Composed):
    """`x * gate(library, x)`, rounded once. `slope` gives the gate's derivative from `x` and the gate.

    As one primitive it can keep a zero of the gate or of its slope from meeting an infinity.
    """

    def __init__(self, name: str, gate: Callable[[Any, Any], Any], slope: Callable[[Array, Array], Array]) -> None:
        super().__init__(name, lambda xp, x: xp.select(x < -_SATURATED, -_SATURATED, x) * gate(xp, x), self._tangent)
        self.gate, self.slope = gate, slope

    def __call__(self, x: Array) -> Array:
        return x * self.gate(lax, x) if x.dtype in dtypes.COMPLEX else self.bind(x)

    def _tangent(self, t: Array, _: Array, x: Array) -> Array:
        share, near = self.gate(lax, widened(x)), lax.clamp(-_SATURATED, widened(x), _SATURATED)
        return t * restored(share + near * self.slope(near, share), x)


_silu = Gated("silu", lambda xp, x: xp.logistic(x), lambda _, share: share * (1 - share))
_tanh_gelu = Gated(
    "gelu",
    lambda xp, x: xp.logistic(
        x * (x * x * (2 * _GELU_CUBIC) + 2 * _GELU_LINEAR)
    ),  # (1 + tanh(u)) / 2, without cancelling
    lambda x, share: share * (1 - share) * (x * x * (6 * _GELU_CUBIC) + 2 * _GELU_LINEAR),
)
_exact_gelu = Gated(
    "exact_gelu",
    lambda xp, x: 0.5 * xp.erfc(x * -math.sqrt(0.5)),
    lambda x, _: lax.exp(x * x * -0.5) * math.tau**-0.5,
)
_exact_gelu.eager_limit = erfc_p.eager_limit


def _choose(condition: Array, *cases: ArrayLike) -> Array:
    """`where`, for cases whose slopes are finite, so that the gradient needs no mask."""
    return choose_p.bind(*jnp.broadcast_arrays(condition, *promote(*cases)))


def identity(x: ArrayLike) -> Array:
    """`x` itself.

    >>> ofx.nn.identity(jnp.array([-2.0, 0.0, 2.0]))
    Array([-2.,  0.,  2.], dtype=float32)
    """
    return operand(x)


def relu(x: ArrayLike) -> Array:
    """`maximum(x, 0)`, with a slope of zero at zero.

    >>> ofx.nn.relu(jnp.array([-2.0, 0.0, 2.0]))
    Array([0., 0., 2.], dtype=float32)
    """
    x = operand(x)
    zero = basics.zero_like(x)
    return choose_p.bind(lax.le(x, zero), zero, x)


def relu6(x: ArrayLike) -> Array:
    """`relu`, capped at 6.

    >>> ofx.nn.relu6(jnp.array([-2.0, 2.0, 8.0]))
    Array([0., 2., 6.], dtype=float32)
    """
    return lax.clamp(0, inexact(x), 6)


def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 1e-2) -> Array:
    """`x`, scaled by `negative_slope` where it is negative.

    >>> ofx.nn.leaky_relu(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([-0.02,  0.  ,  2.  ], dtype=float32)
    """
    x = operand(x)
    return _choose(x >= 0, x, negative_slope * x)


def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`.

    >>> ofx.nn.sigmoid(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([0.12, 0.5 , 0.88], dtype=float32)
    """
    return lax.logistic(inexact(x))


def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`, without overflow.

    >>> ofx.nn.softplus(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([0.13, 0.69, 2.13], dtype=float32)
    """
    return softplus_p.bind(inexact(x))


def log_sigmoid(x: ArrayLike) -> Array:
    """`log(sigmoid(x))`, without underflow.

    >>> ofx.nn.log_sigmoid(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([-2.13, -0.69, -0.13], dtype=float32)
    """
    return -softplus(-inexact(x))


def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`.

    >>> ofx.nn.silu(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([-0.24,  0.  ,  1.76], dtype=float32)
    """
    return _silu(inexact(x))


def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """`x` times the normal distribution function at `x`, by default in its approximation by tanh.

    >>> ofx.nn.gelu(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([-0.05,  0.  ,  1.95], dtype=float32)
    """
    return (_tanh_gelu if approximate else _exact_gelu)(inexact(x))


def mish(x: ArrayLike) -> Array:
    """`x * tanh(softplus(x))`.

    >>> ofx.nn.mish(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([-0.25,  0.  ,  1.94], dtype=float32)
    """
    x = inexact(x)
    return jnp.where(x > _SATURATED, x, jnp.where(x < -_SATURATED, -0.0, x * lax.tanh(softplus(x))))


def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    >>> ofx.nn.elu(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([-0.86,  0.  ,  2.  ], dtype=float32)
    """
    x = inexact(x)
    return _choose(x > 0, x, alpha * lax.expm1(_choose(x > 0, 0, x)))


def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`elu`, stretched so that its slope is continuous for every `alpha`.

    >>> ofx.nn.celu(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([-0.86,  0.  ,  2.  ], dtype=float32)
    """
    x = inexact(x)
    return _choose(x > 0, x, alpha * lax.expm1(_choose(x > 0, 0, x) / alpha))


def selu(x: ArrayLike) -> Array:
    """`elu` with the constants that keep a mean of zero and a variance of one (Klambauer et al., 2017).

    >>> ofx.nn.selu(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([-1.52,  0.  ,  2.1 ], dtype=float32)
    """
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def glu(x: ArrayLike, axis: int = -1) -> Array:
    """The first half of `axis`, gated by the sigmoid of the second half.

    >>> ofx.nn.glu(jnp.array([4.0, 6.0, 0.0, 0.0]))
    Array([2., 3.], dtype=float32)
    """
    value, gate = jnp.split(x, 2, axis)
    return value * sigmoid(gate)


def soft_sign(x: ArrayLike) -> Array:
    """`x / (abs(x) + 1)`.

    >>> ofx.nn.soft_sign(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([-0.67,  0.  ,  0.67], dtype=float32)
    """
    x = inexact(x)
    return jnp.where(jnp.isinf(x), lax.sign(x), x / (jnp.abs(x) + 1))


def squareplus(x: ArrayLike, b: ArrayLike = 4) -> Array:
    """`(x + sqrt(x ** 2 + b)) / 2`.

    >>> ofx.nn.squareplus(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([0.41, 1.  , 2.41], dtype=float32)
    """
    given, b = promote_inexact(x, b)
    x, b = widened(given), widened(b)
    # The values at x and -x multiply to b / 4, which gives the small one without cancellation.
    large = abs(x) / 2 + jnp.hypot(x, lax.sqrt(b)) / 2
    return restored(jnp.where(x < 0, b / 4 / large, large), given)


def sparse_plus(x: ArrayLike) -> Array:
    """`relu`, rounded off by a parabola between -1 and 1.

    >>> ofx.nn.sparse_plus(jnp.array([-2.0, 0.0, 2.0]))
    Array([0.  , 0.25, 2.  ], dtype=float32)
    """
    x = inexact(x)
    return jnp.where(x <= -1, 0, jnp.where(x >= 1, x, (x + 1) ** 2 / 4))


def sparse_sigmoid(x: ArrayLike) -> Array:
    """The slope of `sparse_plus`: a ramp from 0 at -1 to 1 at 1.

    >>> ofx.nn.sparse_sigmoid(jnp.array([-2.0, 0.0, 2.0]))
    Array([0. , 0.5, 1. ], dtype=float32)
    """
    return 0.5 * jnp.clip(inexact(x) + 1, 0, 2)


def hard_tanh(x: ArrayLike) -> Array:
    """`x` limited to the range from -1 to 1.

    >>> ofx.nn.hard_tanh(jnp.array([-2.0, 0.0, 2.0]))
    Array([-1.,  0.,  1.], dtype=float32)
    """
    x = operand(x)
    return _choose(x > 1, 1, _choose(x < -1, -1, x))


def hard_sigmoid(x: ArrayLike) -> Array:
    """A ramp from 0 at -3 to 1 at 3.

    >>> ofx.nn.hard_sigmoid(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([0.17, 0.5 , 0.83], dtype=float32)
    """
    return relu6(inexact(x) + 3) / 6


def hard_silu(x: ArrayLike) -> Array:
    """`x * hard_sigmoid(x)`.

    >>> ofx.nn.hard_silu(jnp.array([-2.0, 0.0, 2.0])).round(2)
    Array([-0.33,  0.  ,  1.67], dtype=float32)
    """
    x = inexact(x)
    return jnp.where(x >= 3, x, jnp.where(x <= -3, -0.0, x * (x + 3) / 6))


def log1mexp(x: ArrayLike) -> Array:
    """`log(1 - exp(-x))`, accurate for small and for large `x`.

    >>> ofx.nn.log1mexp(jnp.array([1e-10, 1.0])).round(2)
    Array([-23.03,  -0.46], dtype=float32)
    """
    x = inexact(x)
    return jnp.where(x < math.log(2), lax.log(-lax.expm1(-x)), lax.log1p(-lax.exp(-x)))


swish, hard_swish = silu, hard_silu
