"""The tails of the normal distribution, and their inverse."""

import math

from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array
from ofx.lax.primitives import elementwise as lax
from ofx.lax.special.functions import erf_inv
from ofx.lax.special.series import Formula, fit, in_scipy

_ROOT_HALF, _ROOT_TAU = math.sqrt(0.5), math.sqrt(math.tau)
_scaled_tail = fit(lambda u: in_scipy("erfcx")(3 / u - 3) / u)


def _erfcx(x: Array) -> Array:
    u = 3 / (3 + abs(x))
    right = _scaled_tail(u) * u
    return lax.select(x < 0, 2 * lax.exp(x * x) - right, right)


def _log_ndtr(x: Array) -> Array:
    y = x * _ROOT_HALF
    return lax.select(x < 0, lax.log(_erfcx(abs(y)) / 2) - x * x / 2, lax.log1p(-lax.erfc(y) / 2))


def _log_ndtr_slope(result: Array, x: Array) -> Array:
    return lax.select(x < 0, 2 / erfcx_p(abs(x) * _ROOT_HALF), lax.exp(-x * x / 2 - lax.max(result, -1))) / _ROOT_TAU


def lower_quantile(log_p: Array) -> Array:
    """The `x` with this `log_ndtr(x)`, for probabilities under 0.05: from the asymptote, by Halley's method."""
    x = -lax.sqrt(-2 * log_p - lax.log(-2 * math.tau * log_p))
    for _ in range(3 if x.dtype == dtypes.float64 else 2):
        scaled = _erfcx(-x * _ROOT_HALF) / 2
        excess, run = lax.log(scaled) - x * x / 2 - log_p, scaled * _ROOT_TAU
        x = x - excess * run / (1 + excess * (x * run + 1) / 2)
    return x


def _ndtri(p: Array) -> Array:
    tail = lax.min(p, 1 - p)
    far = lax.select(tail == 0, math.inf, -lower_quantile(lax.log(tail)))
    return lax.select(tail < 0.05, lax.sign(p - 0.5) * far, erf_inv(2 * p - 1) / _ROOT_HALF)


# The slope of erfcx comes from the fit, since its differential equation cancels for large arguments.
erfcx_p = Formula("erfcx", _erfcx, reference=in_scipy("erfcx"), is_stable=True)
log_ndtr_p = Formula("log_ndtr", _log_ndtr, [_log_ndtr_slope], in_scipy("log_ndtr"), is_stable=True)
ndtri_p = Formula("ndtri", _ndtri, [lambda r, _: _ROOT_TAU * lax.exp(r * r / 2)], in_scipy("ndtri"), is_stable=True)
