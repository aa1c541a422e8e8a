"""The Fourier transform of rows that are dealt across devices, with one all-to-all between two local transforms."""

import math
from collections.abc import Callable

from ofx.core.ir import dtypes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.across.cyclic import Cyclic, along_rows
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives.movement import collapse, iota, reshape

# The unscaled transform along the first axis, on one device, with this sign in the exponent.
Local = Callable[[Array, int], Array]


def rows_needed(size: int, count: int) -> int:
    """How many rows each of `count` devices needs for a transform of `size`."""
    if size % count**2 == 0:
        return size // count
    return count << ((2 * size - 2) // count**2).bit_length()


def transform(cyclic: Cyclic, x: Array, size: int, sign: int, local: Local) -> Array:
    """The transform of the first `size` rows. Each device has `rows_needed`, and those past the end are zero."""
    whole = len(x) * cyclic.count
    if whole == size:
        return _four_step(cyclic, x, sign, local)
    # Bluestein's algorithm: a transform of any length is a convolution with a chirp, of a length that suits.
    numbers = basics.convert(cyclic.numbers(len(x)), dtypes.int64)
    distances = lax.min(numbers, whole - numbers)
    chirp = _roots(lax.rem(distances * distances, 2 * size), 2 * size, sign, x)
    response = _four_step(cyclic, lax.select(distances < size, lax.conj(chirp), 0), -1, local) * (1 / whole)
    spectrum = _four_step(cyclic, x * along_rows(chirp, x), -1, local)
    return _four_step(cyclic, spectrum * along_rows(response, x), 1, local) * along_rows(chirp, x)


def _four_step(cyclic: Cyclic, x: Array, sign: int, local: Local) -> Array:
    count, length = cyclic.count, len(x)
    twiddles = _roots(cyclic.rank * iota(cyclic.dtype, length), count * length, sign, x)
    parts = reshape(local(x, sign) * along_rows(twiddles, x), (length // count, count, *x.shape[1:]))
    return collapse(local(cyclic.shard.all_to_all(basics.move_axis(parts, 1, 0), cyclic.label), sign), 0, 2)


def _roots(powers: Array, order: int, sign: int, like: Array) -> Array:
    """Powers of a root of unity. A small angle keeps more of its digits."""
    nearest = lax.select(2 * powers > order, powers - order, powers)
    angles = basics.convert(nearest, dtypes.real_part(like.dtype)) * (sign * 2 * math.pi / order)
    return lax.complex(lax.cos(angles), lax.sin(angles))
