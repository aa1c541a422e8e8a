"""Divisors, and bits packed into bytes."""

from ofx import lax
from ofx.core.debug.errors import DTypeError
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.arithmetic import where
from ofx.numpy.padding import pad
from ofx.numpy.promotion import promote, truth
from ofx.numpy.shapes import broadcast_arrays, flat_if_none, moveaxis


def gcd(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The greatest common divisor."""
    x, y = broadcast_arrays(*promote(x1, x2))
    if not dtypes.is_integer(x.dtype):
        raise DTypeError(f"gcd and lcm take integers, not {x.type}.")

    def euclid(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        x, y = pair
        return where(y == 0, x, y), x % y

    return abs(lax.while_loop(lambda pair: pair[1].any(), euclid, (x, y))[0])


def lcm(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The least common multiple."""
    x, y = promote(x1, x2)
    return abs(x) * (abs(y) // gcd(x, y))


def _bit_places(bitorder: str) -> Array:
    if bitorder not in ("big", "little"):
        raise ValueError(f'bitorder is "big" or "little", not {bitorder!r}.')
    return lax.iota(dtypes.uint8, 8)[:: 1 if bitorder == "little" else -1]


def packbits(a: ArrayLike, axis: int | None = None, bitorder: str = "big") -> Array:
    """Packs each eight truth values along `axis` into a byte."""
    x, axis = flat_if_none(truth(a), axis)
    x = moveaxis(x, axis, -1).astype(dtypes.uint8)
    x = pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 8)])
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // 8, 8)
    return moveaxis(lax.reduce_or(groups << _bit_places(bitorder), (-1,)), -1, axis)


def unpackbits(a: ArrayLike, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Array:
    """Unpacks each byte along `axis` into eight bits, and keeps `count` of them all."""
    x, axis = flat_if_none(a, axis)
    if x.dtype != dtypes.uint8:
        raise DTypeError(f"unpackbits takes uint8, not {x.type}.")
    bits = lax.collapse((moveaxis(x, axis, -1)[..., None] >> _bit_places(bitorder)) & 1, -2)
    bits = pad(bits, [(0, 0)] * (x.ndim - 1) + [(0, max((count or 0) - bits.shape[-1], 0))])
    return moveaxis(bits[..., :count], -1, axis)
