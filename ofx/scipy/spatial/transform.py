"""Rotations in three dimensions, as in SciPy."""

import math
import re
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from ofx import numpy as jnp
from ofx.core.debug.errors import ArgumentTypeError, ArgumentValueError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, ArrayLike

__all__ = ["Rotation", "Slerp"]

# Below this squared angle, a series takes the place of a quotient whose derivatives would be 0 / 0.
_SMALL = 1e-6


def _floats(x: Any, *last: int) -> Array:
    x = jnp.asarray(x)
    if x.shape[x.ndim - len(last) :] != last:
        raise ShapeError(f"Expected an array whose shape ends with {last}, but got {x.type}.")
    return x.astype(dtypes.to_inexact(x.dtype))


def _squared(x: Array) -> Array:
    return jnp.sum(x * x, -1, keepdims=True)


def _unit(x: Array) -> Array:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def _axes(seq: str) -> list[int]:
    if not re.fullmatch(r"[xyz]{1,3}|[XYZ]{1,3}", seq) or re.search(r"(.)\1", seq):
        raise ArgumentValueError(f"Axes are one to three of xyz or of XYZ, no two neighbours alike, not {seq!r}.")
    return ["xyz".index(letter) for letter in seq.lower()]


class Rotation(NamedTuple):
    """A rotation or a stack of them, as unit quaternions (x, y, z, w).

    >>> turn = ofx.scipy.spatial.transform.Rotation.from_euler("z", 90, degrees=True)
    >>> abs(turn.apply(jnp.array([1.0, 0, 0]))).round(3).tolist()
    [0.0, 1.0, 0.0]
    """

    quat: Array

    @classmethod
    def from_quat(cls, quat: ArrayLike) -> "Rotation":
        return cls(_unit(_floats(quat, 4)))

    @classmethod
    def from_rotvec(cls, rotvec: ArrayLike, degrees: bool = False) -> "Rotation":
        vector = _floats(rotvec, 3) * (math.pi / 180 if degrees else 1)
        squared = _squared(vector)
        is_small = squared < _SMALL
        angle = jnp.sqrt(jnp.where(is_small, 1, squared))
        scale = jnp.where(is_small, 1 / 2 - squared / 48 + squared**2 / 3840, jnp.sin(angle / 2) / angle)
        real = jnp.where(is_small, 1 - squared / 8 + squared**2 / 384, jnp.cos(angle / 2))
        return cls(jnp.concatenate([scale * vector, real], -1))

    @classmethod
    def from_mrp(cls, mrp: ArrayLike) -> "Rotation":
        vector = _floats(mrp, 3)
        return cls(jnp.concatenate([2 * vector, 1 - _squared(vector)], -1) / (1 + _squared(vector)))

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> "Rotation":
        matrix = _floats(matrix, 3, 3)
        a, b, c, d, e, f, g, h, i = (matrix[..., row, column] for row in range(3) for column in range(3))
        # Each row is a multiple of the quaternion. That with the largest diagonal element loses the fewest digits.
        rows = [
            [1 + a - e - i, b + d, c + g, h - f],
            [b + d, 1 - a + e - i, f + h, c - g],
            [c + g, f + h, 1 - a - e + i, d - b],
            [h - f, c - g, d - b, 1 + a + e + i],
        ]
        outer = jnp.stack([jnp.stack(row, -1) for row in rows], -2)
        best = jnp.argmax(jnp.diagonal(outer, axis1=-2, axis2=-1), -1)
        return cls(_unit(jnp.take_along_axis(outer, best[..., None, None], -2)[..., 0, :]))

    @classmethod
    def from_euler(cls, seq: str, angles: ArrayLike, degrees: bool = False) -> "Rotation":
        """Small letters name fixed axes, and capitals those that turn with the body."""
        axes, turns = _axes(seq), _floats(jnp.atleast_1d(jnp.asarray(angles)), len(seq))
        units = jnp.eye(3, dtype=turns.dtype)
        vectors = [jnp.tensordot(turn, units[axis], 0) for turn, axis in zip(jnp.unstack(turns, axis=-1), axes)]
        steps = [cls.from_rotvec(vector, degrees) for vector in vectors]
        return reduce(cls.__mul__, steps if seq.isupper() else steps[::-1])

    @classmethod
    def identity(cls, num: int | None = None, dtype: Any = float) -> "Rotation":
        return cls(jnp.broadcast_to(jnp.array([0, 0, 0, 1], dtype), (4,) if num is None else (num, 4)))

    @classmethod
    def concatenate(cls, rotations: Sequence["Rotation"]) -> "Rotation":
        return cls(jnp.concatenate([jnp.atleast_2d(rotation.quat) for rotation in rotations]))

    @property
    def single(self) -> bool:
        return self.quat.ndim == 1

    def as_quat(self, canonical: bool = False, scalar_first: bool = False) -> Array:
        """With `canonical`, the first of w, x, y and z that is not zero is positive."""
        quat = jnp.roll(self.quat, 1, -1)
        if canonical:
            quat = quat * jnp.sign(jnp.take_along_axis(quat, jnp.argmax(quat != 0, -1, keepdims=True), -1))
        return quat if scalar_first else jnp.roll(quat, -1, -1)

    def as_matrix(self) -> Array:
        x, y, z, w = jnp.unstack(self.quat, axis=-1)
        rows = [
            [w * w + x * x - y * y - z * z, 2 * (x * y - z * w), 2 * (x * z + y * w)],
            [2 * (x * y + z * w), w * w - x * x + y * y - z * z, 2 * (y * z - x * w)],
            [2 * (x * z - y * w), 2 * (y * z + x * w), w * w - x * x - y * y + z * z],
        ]
        return jnp.stack([jnp.stack(row, -1) for row in rows], -2)

    def as_rotvec(self, degrees: bool = False) -> Array:
        vector, real = jnp.split(self.as_quat(canonical=True), [3], -1)
        squared = _squared(vector)
        is_small = squared < _SMALL
        sine = jnp.sqrt(jnp.where(is_small, 1, squared))
        scale = jnp.where(is_small, 2 + squared / 3 + 3 * squared**2 / 20, 2 * jnp.arctan2(sine, real) / sine)
        return scale * vector * (180 / math.pi if degrees else 1)

    def as_mrp(self) -> Array:
        vector, real = jnp.split(self.as_quat(canonical=True), [3], -1)
        return vector / (1 + real)

    def as_euler(self, seq: str, degrees: bool = False) -> Array:
        """By the method of Bernardes and Viollet (2022). In gimbal lock, the third angle is zero."""
        if len(axes := _axes(seq)) != 3:
            raise ArgumentValueError(f"as_euler needs three axes, not {seq!r}.")
        is_fixed = seq.islower()
        i, j, k = axes if is_fixed else axes[::-1]
        is_proper, k = i == k, 3 - i - j
        sign = (i - j) * (j - k) * (k - i) // 2
        q = jnp.unstack(self.quat, axis=-1)
        a, b, c, d = q[3], q[i], q[j], q[k] * sign
        if not is_proper:
            a, b, c, d = a - c, b + d, c + a, d - b
        middle = 2 * jnp.arctan2(jnp.hypot(c, d), jnp.hypot(a, b))
        half_sum, half_difference = jnp.arctan2(b, a), jnp.arctan2(d, c)
        tolerance, side = max(1e-7, 4 * float(jnp.finfo(middle.dtype).eps)), -1 if is_fixed else 1
        half_difference = jnp.where(middle <= tolerance, side * half_sum, half_difference)
        half_sum = jnp.where(middle >= math.pi - tolerance, side * half_difference, half_sum)
        first, last = half_sum - half_difference, half_sum + half_difference
        if not is_proper:
            middle, last = middle - math.pi / 2, last * sign
        angles = jnp.stack([first, middle, last] if is_fixed else [last, middle, first], -1)
        angles = jnp.where(abs(angles) > math.pi, angles - jnp.sign(angles) * 2 * math.pi, angles)
        return jnp.rad2deg(angles) if degrees else angles

    def apply(self, vectors: ArrayLike, inverse: bool = False) -> Array:
        matrix, columns = (self.inv() if inverse else self).as_matrix(), _floats(vectors, 3)[..., None]
        return jnp.matmul(matrix, columns, precision="highest")[..., 0]

    def inv(self) -> "Rotation":
        return Rotation(jnp.concatenate([-self.quat[..., :3], self.quat[..., 3:]], -1))

    def magnitude(self) -> Array:
        return 2 * jnp.arctan2(jnp.linalg.norm(self.quat[..., :3], axis=-1), abs(self.quat[..., 3]))

    def mean(self, weights: ArrayLike | None = None) -> "Rotation":
        """The rotation whose matrix is nearest to all of these, in the sum of squares."""
        quats = jnp.atleast_2d(self.quat)
        weighted = quats if weights is None else quats * _floats(weights, len(quats))[:, None]
        return Rotation(jnp.linalg.eigh(jnp.matmul(weighted.T, quats, precision="highest"))[1][:, -1])

    def __mul__(self, other: "Rotation") -> "Rotation":  # type: ignore[override]
        """`other`, and then this."""
        (u, s), (v, t) = (jnp.split(quat, [3], -1) for quat in jnp.broadcast_arrays(self.quat, other.quat))
        real = s * t - jnp.sum(u * v, -1, keepdims=True)
        return Rotation.from_quat(jnp.concatenate([s * v + t * u + jnp.cross(u, v), real], -1))

    def __len__(self) -> int:
        if self.single:
            raise ArgumentTypeError("A single rotation has no len().")
        return len(self.quat)

    def __getitem__(self, index: Any) -> "Rotation":  # type: ignore[override]
        if self.single:
            raise ArgumentTypeError("A single rotation cannot be indexed.")
        return Rotation(self.quat[index])


class Slerp(NamedTuple):
    """Turns at a steady rate from each of some rotations to the next. `init` makes one, which is called with times."""

    times: Array
    timedelta: Array
    rotations: Rotation
    rotvecs: Array

    @classmethod
    def init(cls, times: ArrayLike, rotations: Rotation) -> "Slerp":
        if not isinstance(rotations, Rotation) or rotations.single or len(rotations) < 2:
            raise ArgumentValueError("Slerp needs a Rotation that is a stack of at least two.")
        times, starts = _floats(times, len(rotations)), Rotation(rotations.quat[:-1])
        return cls(times, jnp.diff(times), starts, (starts.inv() * Rotation(rotations.quat[1:])).as_rotvec())

    def __call__(self, times: ArrayLike) -> Rotation:
        times = _floats(times)
        at = jnp.clip(jnp.searchsorted(self.times, times) - 1, 0, len(self.timedelta) - 1)
        part = (times - self.times[at]) / self.timedelta[at]
        return Rotation(self.rotations.quat[at]) * Rotation.from_rotvec(self.rotvecs[at] * part[..., None])
