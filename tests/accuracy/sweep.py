"""Comparing a function of real numbers, and its first two derivatives in each argument, with mpmath."""

import itertools
import math
from typing import NamedTuple

import mpmath as mp
import numpy as np

import ofx

# Errors are counted in units of the dtype's rounding, for the value, the slope and the curvature.
ALLOWED = (300, 1000, 10_000)
# Two stand-ins for infinity. A limit is checked where they agree.
BEYOND = (2**1100, 2**2200)


class Case(NamedTuple):
    function: object
    exact: object
    domains: tuple
    # The least error to count in. Series and fits give float64 eleven digits.
    finest: float = 1e-13


def points(case, dtype):
    """Every combination of the arguments' values. A domain may depend on the dtype's limits."""
    domains = [domain(np.finfo(dtype)) if callable(domain) else domain for domain in case.domains]
    return np.array(list(itertools.product(*domains)), dtype)


def _real(exact, xs):
    try:
        y = mp.mpmathify(exact(*xs))
    except (ArithmeticError, ValueError, mp.libmp.NoConvergence):
        return mp.nan
    return y.real if y.imag == 0 else mp.nan


def _derivatives(exact, xs, i):
    """The value and three derivatives in argument `i`. At a kink or an edge they are NaN."""
    step = mp.ldexp(min(abs(xs[i]), 1) or mp.ldexp(min([1, *filter(None, map(abs, xs))]), -60), -70)
    a, b, y, c, d = (_real(exact, [*xs[:i], xs[i] + k * step, *xs[i + 1 :]]) for k in range(-2, 3))
    found = [y, (c - b) / (2 * step), (c - 2 * y + b) / step**2, (d - 2 * c + 2 * b - a) / (2 * step**3)]
    # The two sides disagree about a derivative that jumps.
    for order, left, right in (1, y - b, c - y), (2, a - 2 * b + y, y - 2 * c + d):
        if not abs(left - right) <= 1e-9 * abs(left + right) + mp.ldexp(step**order, -100):
            return found[:order] + [mp.nan] * (4 - order)
    return found


def _at(exact, xs, eps):
    """For each argument and order, the exact result, and the error that one rounding could explain."""
    with mp.workprec(450 + 3 * max(abs(mp.frexp(x)[1]) for x in xs)):
        table = [_derivatives(exact, xs, i) for i in range(len(xs))]
        moved = sum(abs(x * row[1]) for x, row in zip(xs, table) if mp.isfinite(row[1]))
        condition = moved / abs(table[0][0]) if table[0][0] else 0

        def noise(x, row, order):
            # A derivative need be no more accurate than what the rounding of the one before could hide.
            below = [abs(row[k]) / max(abs(x), 1) ** (order - k) for k in range(order)]
            terms = [abs(row[order]) * (1 + condition), abs(x * row[order + 1]), moved * (order == 0), *below]
            return eps * sum(term for term in terms if mp.isfinite(term))

        return [[(float(row[k]), float(noise(x, row, k))) for k in range(3)] for x, row in zip(xs, table)]


def _limit(exact, xs):
    """The value at infinity and its slopes, where they are plain: zero, one, infinite or some other constant."""
    with mp.workprec(5000):
        found = []
        for far in BEYOND:
            near = [mp.mpf(far) * math.copysign(1, x) if math.isinf(x) else mp.mpf(x) for x in xs]
            found.append(float(_real(exact, near)))
    value = found[0] if found[0] == found[1] else math.nan
    return [[(value, 1e-8 * abs(value)), (math.nan, 0), (math.nan, 0)]] * len(xs)


def expected(case, rows):
    """`[point, argument, order, (result, noise)]`, with NaN for what is not to be checked."""
    eps = max(float(np.finfo(rows.dtype).eps), case.finest)
    return np.array(
        [
            _at(case.exact, list(map(mp.mpf, xs)), eps) if all(map(math.isfinite, xs)) else _limit(case.exact, xs)
            for xs in rows.tolist()
        ]
    )


def computed(case, rows, transform):
    """`[point, argument, order]`."""

    def slope(f, i):
        return ofx.grad(lambda *xs: f(*xs).sum(), i)

    def table(*xs):
        chains = [[case.function] for _ in xs]
        for i, chain in enumerate(chains):
            for _ in range(2):
                chain.append(slope(chain[-1], i))
        return [[f(*xs) for f in chain] for chain in chains]

    with ofx.enable_x64(rows.dtype == np.float64):
        return np.moveaxis(np.array(transform(table)(*map(ofx.numpy.asarray, rows.T))), -1, 0)


def faults(rows, got, want):
    """A line for each result that is wrong."""
    limits = np.finfo(rows.dtype)
    exact, noise = np.moveaxis(want, -1, 0)
    # At zero, a difference of zeros is only as small as its step.
    floor = np.where((rows == 0).any(-1), 1e-35, 1000 * limits.tiny)[:, None, None]
    with np.errstate(all="ignore"):
        rounded = exact.astype(rows.dtype)
        is_close = abs(got - exact) <= noise * ALLOWED + floor
    is_checked = ~np.isnan(exact)
    # A derivative is not checked once it, or one before it, overflows.
    is_checked[..., 1:] &= ~np.isinf(rounded).cumsum(-1).astype(bool)[..., 1:]
    is_checked[:, 1:, 0] = False
    # The chain rule forms cubes on its way to a second derivative.
    is_checked[((abs(rows) > 1e12) | ((abs(rows) < 1e-12) & (rows != 0))).any(-1), :, 2:] = False
    return [
        f"{'d' * order}f{f'/x{i}' * bool(order)}({', '.join(f'{x:.7g}' for x in rows[at])})"
        f" = {got[at, i, order]:.6g}, not {exact[at, i, order]:.6g}"
        for at, i, order in np.argwhere(is_checked & ~(is_close & np.isfinite(rounded)) & (got != rounded))
    ]
