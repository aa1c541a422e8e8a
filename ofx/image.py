"""Resampling images, and any other arrays."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import ofx.numpy as jnp
from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.sizes import variables_of
from ofx.core.ir.types import Shape
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.operands import canonical_axes, integers, replaced
from ofx.numpy.promotion import inexact, promote_inexact, widened
from ofx.transforms.jit.jitted import jit

__all__ = ["ResizeMethod", "resize", "scale_and_translate"]


class ResizeMethod(enum.Enum):
    """How a new pixel is made from the old ones around it."""

    NEAREST = 0
    LINEAR = 1
    LANCZOS3 = 2
    LANCZOS5 = 3
    CUBIC = 4
    CUBIC_PYTORCH = 5
    AREA = 6

    @classmethod
    def from_string(cls, s: str) -> "ResizeMethod":
        """The method for a name such as "nearest", "bilinear", "bicubic" or "lanczos3"."""
        name = "linear" if s == "triangle" else s.removeprefix("bi").removeprefix("tri").replace("-", "_")
        if name.upper() not in cls.__members__:
            raise ValueError(f"There is no way to resize called {s!r}; there are {', '.join(cls.__members__).lower()}.")
        return cls[name.upper()]


def _cubic(slope: float) -> Callable[[Array], Array]:
    """Keys's kernel (1981), which has this `slope` at a distance of one."""

    def kernel(x: Array) -> Array:
        near, far = ((slope + 2) * x - (slope + 3)) * x * x + 1, slope * (x - 1) * (x - 2) ** 2
        return jnp.where(x < 1, near, jnp.where(x < 2, far, 0))

    return kernel


_KERNELS: dict[ResizeMethod, Callable[[Array], Array]] = {
    ResizeMethod.LINEAR: lambda x: jnp.maximum(1 - x, 0),
    ResizeMethod.LANCZOS3: lambda x: jnp.where(x < 3, jnp.sinc(x) * jnp.sinc(x / 3), 0),
    ResizeMethod.LANCZOS5: lambda x: jnp.where(x < 5, jnp.sinc(x) * jnp.sinc(x / 5), 0),
    ResizeMethod.CUBIC: _cubic(-0.5),
    ResizeMethod.CUBIC_PYTORCH: _cubic(-0.75),
}
# The distance from which each kernel is zero.
_RADII = {
    ResizeMethod.LINEAR: 1,
    ResizeMethod.LANCZOS3: 3,
    ResizeMethod.LANCZOS5: 5,
    ResizeMethod.CUBIC: 2,
    ResizeMethod.CUBIC_PYTORCH: 2,
}
# With more shifted slices than this, a product with all the weights is quicker.
_MOST_TAPS = 8


def _weights(old: int, new: int, scale: Array, shift: Array, method: ResizeMethod, antialias: bool) -> Array:
    """The share of each old pixel (a row) in each new one (a column). Pixel `i` covers `i` to `i + 1`."""
    centres = (jnp.arange(new, dtype=scale.dtype) + 0.5 - shift) / scale
    # PyTorch repeats the edge where it does not antialias, and changes kernel where it does.
    method = ResizeMethod.CUBIC if method is ResizeMethod.CUBIC_PYTORCH and antialias else method
    margin = 2 if method is ResizeMethod.CUBIC_PYTORCH else 0
    pixels = jnp.arange(-margin, old + margin)
    offsets = centres - (pixels.astype(scale.dtype)[:, None] + 0.5)
    if method is ResizeMethod.AREA:
        shares = jnp.maximum(jnp.minimum(offsets + 0.5 / scale, 0.5) - jnp.maximum(offsets - 0.5 / scale, -0.5), 0)
    else:
        shares = _KERNELS[method](abs(offsets) / (jnp.maximum(1 / scale, 1) if antialias else 1))
    if margin:
        shares = jnp.zeros((old, new), shares.dtype).at[jnp.clip(pixels, 0, old - 1)].add(shares)
    totals = shares.sum(0)
    is_covered = (abs(totals) > 1e-4) & (True if margin else (centres >= 0) & (centres <= old))
    return jnp.where(is_covered, shares / jnp.where(is_covered, totals, 1), 0)


def _checked(image: ArrayLike, shape: Any, method: Any) -> tuple[Shape, ResizeMethod]:
    if len(shape) != jnp.ndim(image):
        raise ShapeError(f"The new shape needs a size for each axis of {jnp.shape(image)}, but is {shape}.")
    return integers(shape), ResizeMethod.from_string(method) if isinstance(method, str) else ResizeMethod(method)


def scale_and_translate(
    image: ArrayLike,
    shape: Sequence[int],
    spatial_dims: Sequence[int],
    scale: ArrayLike,
    translation: ArrayLike,
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: Any = lax.Precision.HIGHEST,
) -> Array:
    """An image of `shape` in which what was at `x` is at `x * scale + translation`. What comes from outside is zero."""
    shape, method = _checked(image, shape, method)
    if method is ResizeMethod.NEAREST:
        raise ValueError("scale_and_translate needs a method that interpolates, not 'nearest'.")
    x, (scales, shifts) = inexact(image), promote_inexact(scale, translation)
    for axis, factor, shift in zip(canonical_axes(spatial_dims, x.ndim), scales, shifts, strict=True):
        weights = _weights(x.shape[axis], shape[axis], factor, shift, method, antialias).astype(x.dtype)
        x = _by_product(x, weights, axis, precision)
    return x


def _by_product(x: Array, weights: Array, axis: int, precision: Any) -> Array:
    return jnp.moveaxis(jnp.tensordot(x, weights, (axis, 0), precision=precision), -1, axis)


def resize(
    image: ArrayLike,
    shape: Sequence[int],
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: Any = lax.Precision.HIGHEST,
) -> Array:
    """`image` stretched to `shape`, which includes any batch and channel axes. `antialias` smooths when shrinking."""
    return _resize(image, *_checked(image, shape, method), antialias, precision)


@jit(static_argnums=(1, 2, 3, 4))
def _resize(image: Array, shape: Shape, method: ResizeMethod, antialias: bool, precision: Any) -> Array:
    axes = [axis for axis, size in enumerate(shape) if size != image.shape[axis]]
    if method is ResizeMethod.NEAREST:
        for axis in axes:
            image = _nearest(image, axis, shape[axis])
        return image
    x = inexact(image)
    for axis in axes:
        old, new = x.shape[axis], shape[axis]
        scale = jnp.asarray(new / max(old, 1), jnp.result_type(float))
        weights = _weights(old, new, scale, jnp.zeros_like(scale), method, antialias).astype(x.dtype)
        reach = _reach(old, new, method, antialias)
        is_narrow = 0 < len(reach) <= _MOST_TAPS
        x = _by_phases(x, weights, axis, reach) if is_narrow else _by_product(x, weights, axis, precision)
    return x


def _nearest(image: Array, axis: int, new: int) -> Array:
    old = image.shape[axis]
    # The gradient of `repeat` is a sum, and no scatter.
    if not variables_of(old, new) and 0 < old < new and new % old == 0:
        return jnp.repeat(image, new // old, axis)
    centres = (jnp.arange(new, dtype=dtypes.float32) + 0.5) * old / new
    return jnp.take(image, centres.astype(int), axis, mode="clip")


def _reach(old: int, new: int, method: ResizeMethod, antialias: bool) -> range:
    """The pattern of weights repeats `gcd(old, new)` times. These are the old pixels that its first period may use."""
    if variables_of(old, new) or not old or not new:
        return range(0)
    step, period = Fraction(old, new), old // math.gcd(old, new)
    radius = (1 + step) / 2 if method is ResizeMethod.AREA else _RADII[method] * (step if antialias and step > 1 else 1)
    first, last = (step - 1) / 2, period - (step + 1) / 2
    return range(math.floor(first - radius) + 1, math.ceil(last + radius))


def _by_phases(x: Array, weights: Array, axis: int, reach: range) -> Array:
    """As `_by_product`, as a sum of the few shifted slices whose weights are not all zero."""
    old, new = weights.shape
    count, zero = math.gcd(old, new), jnp.zeros((), x.dtype)
    period, margins = old // count, (max(-reach.start, 0), max(reach.stop - old // count, 0))
    periods = jnp.arange(count)
    weights = jnp.pad(weights, (margins, (0, 0))).reshape(-1, count, new // count)
    padded = widened(lax.pad(x, zero, replaced([(0, 0, 0)] * x.ndim, axis, (*margins, 0))))

    def term(tap: int) -> Array:
        pixels = lax.slice_in_dim(padded, tap, tap + old - period + 1, period, axis)
        shares = widened(weights[periods * period + tap, periods])
        return jnp.expand_dims(pixels, axis + 1) * shares.reshape(*shares.shape, *[1] * (x.ndim - axis - 1))

    total = functools.reduce(lax.add, [term(tap + margins[0]) for tap in reach])
    return lax.collapse(total, axis, axis + 2).astype(x.dtype)
