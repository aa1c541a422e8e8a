"""Bessel functions and spherical harmonics."""

import math

import ofx.numpy as jnp
from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.special.bessel import bessel_i1_p
from ofx.numpy.promotion import restored
from ofx.scipy.special.arguments import floats
from ofx.transforms.jit.jitted import jit

i0 = jnp.i0


def i0e(x: ArrayLike) -> Array:
    """`exp(-|x|) * i0(x)`, without overflow."""
    return lax.bessel_i0e(*floats("i0e", x))


def i1e(x: ArrayLike) -> Array:
    """`exp(-|x|) * i1(x)`, without overflow."""
    return lax.bessel_i1e(*floats("i1e", x))


def i1(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and of order one."""
    return bessel_i1_p(*floats("i1", x))


@jit(static_argnames=("v", "n_iter"))
def bessel_jn(z: ArrayLike, *, v: int, n_iter: int = 50) -> Array:
    """The Bessel functions of the first kind of orders 0 to `v`, along a new first axis.

    Miller's recurrence runs down from order `n_iter`, or from as much higher as `z` needs. Past 1e6 it gives NaN.
    """
    (given,) = floats("bessel_jn", z)
    x = lax.select(abs(given) <= 1e6, given, math.nan).astype(dtypes.float64)
    reach = jnp.nanmax(lax.stop_gradient(abs(x)), initial=v)
    top = jnp.maximum((reach + 12 * jnp.cbrt(reach)).astype(int) + 20, n_iter)

    def descend(state: tuple[Array, Array], order: Array) -> tuple[tuple[Array, Array], Array]:
        """The ratio of this order to the one below, and twice the sum of the even orders from here over that one."""
        ratio = x / (2 * order - x * state[0])
        return (ratio, ratio * (state[1] + 2 * (1 - order % 2))), ratio

    state = lax.fori_loop(0, top - v, lambda i, state: descend(state, top - i)[0], (jnp.zeros_like(x),) * 2)
    (_, evens), ratios = lax.scan(descend, state, jnp.arange(1, v + 1), reverse=True)
    return restored(jnp.cumprod(jnp.concatenate([1 / (1 + evens)[None], ratios]), 0), given)


@jit(static_argnames=("diff_n", "n_max"))
def sph_harm_y(
    n: ArrayLike, m: ArrayLike, theta: ArrayLike, phi: ArrayLike, diff_n: int | None = None, n_max: int | None = None
) -> Array:
    """The spherical harmonic of degree `n` and order `m`, at the polar angle `theta` and the azimuth `phi`."""
    if diff_n:
        raise NotImplementedError("sph_harm_y takes no diff_n. Differentiate it with ofx.jacfwd.")
    degree, order, polar, azimuth = jnp.broadcast_arrays(*floats("sph_harm_y", n, m, theta, phi))

    def ascend(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Normalised Legendre functions: along the diagonal up to the order, and then by degree alone."""
        (before, last), k = state, lax.convert_element_type(i, polar.dtype)
        weight = lax.sqrt(jnp.maximum(((k - 1) ** 2 - order**2) / (4 * (k - 1) ** 2 - 1), 0))
        scale = lax.sqrt((4 * k * k - 1) / jnp.maximum(k * k - order**2, 1))
        higher = scale * (lax.cos(polar) * last - weight * before)
        diagonal = -lax.sqrt(1 + 0.5 / k) * abs(lax.sin(polar)) * last
        return last, lax.select(k > degree, last, lax.select(k <= abs(order), diagonal, higher))

    top = degree.max(initial=0).astype(int) if n_max is None else n_max
    start = jnp.zeros_like(polar), jnp.full_like(polar, 1 / math.sqrt(4 * math.pi))
    legendre = lax.fori_loop(1, top + 1, ascend, start)[1] * lax.select(order < 0, 1 - 2 * (order % 2), 1)
    legendre = lax.select(abs(order) > degree, 0, lax.select(degree > top, math.nan, legendre))
    return legendre * lax.exp(1j * order * azimuth)
