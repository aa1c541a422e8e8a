"""Hypergeometric functions. Where a series cancels to nothing in float64, the result is NaN."""

import math

import ofx.numpy as jnp
from ofx import lax
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.special.series import Formula, cases, repeat_while, series
from ofx.scipy.special.arguments import floats
from ofx.scipy.special.gammas import gammasgn


def _degree(a: Array) -> Array:
    """After how many terms a rising factorial of `a` is zero."""
    return lax.select((a <= 0) & (a == lax.floor(a)), -a, math.inf)


def _without_slope(a: Array) -> Array:
    """Zero, with a derivative of NaN: a series that is cut short lacks terms of its derivative in `a`."""
    return 0 * lax.sqrt(a - lax.stop_gradient(a))


def _gamma_ratio(above: list[Array], below: list[Array], exponent: Array | float = 0.0) -> Array:
    """A product of gamma functions over another, times `exp(exponent)`."""
    size = lax.exp(sum(map(lax.lgamma, above)) - sum(map(lax.lgamma, below)) + exponent)
    return lax.select(size == 0, 0, size * math.prod(map(gammasgn, above + below)))


def _hyp1f1(a: Array, b: Array, x: Array) -> Array:
    # Kummer's transformation makes the argument positive, so that the terms do not alternate.
    is_turned = (x < 0) & (_degree(b) == math.inf)
    p, z = lax.select(is_turned, b - a, a), lax.select(is_turned, -x, x)
    is_far = (z > 500) & (_degree(p) == math.inf)
    terms = lax.select(_degree(b) < math.inf, _degree(a), math.inf)
    near = series(lambda n: (p + (n - 1)) * z / ((b + (n - 1)) * n), ~is_far, x, -b, terms)
    far = series(lambda n: (n - p) * (b - p + n - 1) / (n * z), is_far, x)
    far = far * _gamma_ratio([b], [p], lax.select(is_turned, 0, z) + (p - b) * lax.log(z))
    return cases(_degree(b) < _degree(a), math.inf, is_far, far, is_turned, near * lax.exp(x), near)


def _gauss_series(a: Array, b: Array, c: Array, z: Array, wanted: Array, terms: Array | float = math.inf) -> Array:
    return series(lambda n: (a + (n - 1)) * (b + (n - 1)) * z / ((c + (n - 1)) * n), wanted, z, -c, terms)


def _towards_one(a: Array, b: Array, c: Array, gap: Array, wanted: Array) -> Array:
    """The function at `1 - gap`: its differential equation is followed from 0.9 by Taylor series."""

    def advance(left: Array, value: Array, slope: Array) -> tuple[Array, Array, Array]:
        z, target = 1 - left, lax.max(left * 0.7, gap)
        h = left - target

        def add_term(n: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            value, slope, before, last = state
            bend = (n + a) * (n + b) * before * h - ((1 - 2 * z) * n + c - (a + b + 1) * z) * (n + 1) * last
            term = bend * h / (z * left * (n + 1) * (n + 2))
            return value + term, slope + (n + 2) * term / h, last, term

        value, slope, *_ = lax.fori_loop(0, 80, add_term, (value + slope * h, slope, value, slope * h))
        return target, value, slope

    start = jnp.full_like(gap, 0.9)
    slope = a * b / c * _gauss_series(a + 1, b + 1, c + 1, start, wanted)
    state = 1 - start, _gauss_series(a, b, c, start, wanted), slope
    return repeat_while(lambda left, *_: wanted & (left > gap), advance, *state)[1]


def _hyp2f1(a: Array, b: Array, c: Array, x: Array) -> Array:
    degree = lax.min(_degree(a), _degree(b))
    is_polynomial = (degree < math.inf) & ((abs(x) > 0.9) | (_degree(c) < math.inf))
    # Pfaff's transformation takes a negative argument to between zero and one.
    is_turned = (x < 0) & ~is_polynomial
    q, z = lax.select(is_turned, c - b, b), lax.select(is_turned, x / (x - 1), x)
    gap = lax.select(is_turned, 1 / (1 - x), 1 - x)
    is_near = is_polynomial | (z <= 0.9)
    near = _gauss_series(a, q, c, z, is_near, lax.select(is_polynomial, degree, math.inf))
    inside = lax.select(is_near, near, _towards_one(a, q, c, gap, ~is_near & (gap > 0)))
    return cases(
        *(jnp.isnan(a + b + c + x), math.nan),
        *(x == 0, 1),
        *(_degree(c) < degree, math.inf),
        *(is_polynomial, near + _without_slope(lax.select(_degree(a) == degree, a, b))),
        *((x > 1) | ((x == 1) & (c <= a + b)), math.inf),
        *(x == 1, _gamma_ratio([c, c - a - b], [c - a, c - b])),
        lax.select(is_turned, inside * gap**a, inside),
    )


hyp1f1_p = Formula("hyp1f1", _hyp1f1, [None, None, lambda _, a, b, x: a / b * hyp1f1(a + 1, b + 1, x)])
hyp2f1_p = Formula("hyp2f1", _hyp2f1, [*[None] * 3, lambda _, a, b, c, x: a * b / c * hyp2f1(a + 1, b + 1, c + 1, x)])


def hyp1f1(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """Kummer's confluent hypergeometric function."""
    return hyp1f1_p(*floats("hyp1f1", a, b, x))


def hyp2f1(a: ArrayLike, b: ArrayLike, c: ArrayLike, x: ArrayLike) -> Array:
    """Gauss's hypergeometric function, for `x` up to one."""
    return hyp2f1_p(*floats("hyp2f1", a, b, c, x))
