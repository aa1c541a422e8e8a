"""Normalisation. Statistics are computed in float32 at least, whatever the dtype of the input."""

from collections.abc import Sequence

from ofx import lax
from ofx import numpy as jnp
from ofx.core.tracing.array import Array
from ofx.errors import ShapeError
from ofx.nn.calling import update_buffers
from ofx.nn.module import Module
from ofx.nn.precision import wide


class _Norm(Module):
    def _set_up(self, shape: int | Sequence[int], eps: float, weight: bool, bias: bool) -> None:
        self.shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        self.eps = eps
        self.weight = jnp.ones(self.shape, jnp.float32) if weight else None
        self.bias = jnp.zeros(self.shape, jnp.float32) if bias else None

    def _require(self, x: Array, found: tuple[int, ...], where: str) -> None:
        if found != self.shape:
            raise ShapeError(f"{type(self).__name__} takes {self.shape} {where}, but got the shape {x.shape}.")

    def _finish(self, y: Array, like: Array, trailing: int = 0) -> Array:
        """Scales and shifts `y`, in which `trailing` axes follow those of the weights."""
        if self.weight is not None:
            y = y * self.weight.reshape(*self.shape, *[1] * trailing)
        if self.bias is not None:
            y = y + self.bias.reshape(*self.shape, *[1] * trailing)
        return y.astype(jnp.result_type(like, 1.0))

    def _rescaled(self, x: Array, axes: tuple[int, ...]) -> Array:
        return x * lax.rsqrt((x**2).mean(axes, keepdims=True) + self.eps)

    def _standardized(self, x: Array, axes: tuple[int, ...]) -> Array:
        return self._rescaled(x - x.mean(axes, keepdims=True), axes)


class LayerNorm(_Norm):
    """Gives the last axes, of `normalized_shape`, a mean of 0 and a variance of 1, then scales and shifts them.

    `eps` is added to the variance. Without `elementwise_affine` there are no weights, and without `bias` no shift.

    >>> ofx.nn.LayerNorm(2, eps=0)(jnp.array([1.0, 5.0])).round(3).tolist()
    [-1.0, 1.0]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self._set_up(normalized_shape, eps, elementwise_affine, elementwise_affine and bias)

    def forward(self, x: Array) -> Array:
        self._require(x, x.shape[-len(self.shape) :], "as its last axes")
        return self._finish(self._standardized(wide(x), tuple(range(-len(self.shape), 0))), x)


class RMSNorm(_Norm):
    """Divides the last axes by their root mean square, then scales them.

    They have `normalized_shape`. `eps` is added to the mean square. Without `elementwise_affine` there is no weight.

    >>> ofx.nn.RMSNorm(4)(jnp.array([0.0, 0.0, 0.0, 8.0])).round(3).tolist()
    [0.0, 0.0, 0.0, 2.0]
    """

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 2**-23, elementwise_affine: bool = True
    ) -> None:
        self._set_up(normalized_shape, eps, elementwise_affine, False)

    def forward(self, x: Array) -> Array:
        self._require(x, x.shape[-len(self.shape) :], "as its last axes")
        return self._finish(self._rescaled(wide(x), tuple(range(-len(self.shape), 0))), x)


class GroupNorm(_Norm):
    """Normalises each of `num_groups` groups of the channels of `[batch, channels, ...]`, for each example.

    `eps` is added to the variance. With `affine`, each of the `num_channels` has a scale and a shift.

    >>> ofx.nn.GroupNorm(2, 4)(jnp.array([[1.0, 3.0, 10.0, 30.0]])).round(3).tolist()
    [[-1.0, 1.0, -1.0, 1.0]]
    """

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        if num_channels % num_groups:
            raise ValueError(f"GroupNorm cannot divide {num_channels} channels into {num_groups} groups.")
        self._set_up(num_channels, eps, affine, affine)
        self.num_groups = num_groups

    def forward(self, x: Array) -> Array:
        self._require(x, x.shape[1:2], "channels along axis 1")
        groups = wide(x).reshape(len(x), self.num_groups, x.shape[1] // self.num_groups, *x.shape[2:])
        return self._finish(self._standardized(groups, tuple(range(2, groups.ndim))).reshape(x.shape), x, x.ndim - 2)


class BatchNorm(_Norm):
    """Normalises each channel of `[batch, channels, ...]`.

    In training it uses the batch's statistics, over all devices, and `nn.call` returns its new running ones.

    Those move by the share `momentum` at each step, and serve in eval mode. `eps` is added to the variance.
    With `affine`, each of the `num_features` channels has a scale and a shift.

    >>> y, norm = ofx.nn.call(ofx.nn.BatchNorm1d(1, momentum=0.5), jnp.array([[1.0], [3.0]]))
    >>> y.round(3).tolist(), norm.running_mean.tolist()
    ([[-1.0], [1.0]], [1.0])
    """

    running_mean: Array
    running_var: Array

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True) -> None:
        self._set_up(num_features, eps, affine, affine)
        self.momentum = momentum
        self.register_buffer("running_mean", jnp.zeros(num_features, jnp.float32))
        self.register_buffer("running_var", jnp.ones(num_features, jnp.float32))

    def forward(self, x: Array) -> Array:
        self._require(x, x.shape[1:2], "channels along axis 1")
        values, shape, axes = wide(x), (-1, *[1] * (x.ndim - 2)), (0, *range(2, x.ndim))
        mean = values.mean(axes) if self.training else self.running_mean
        centred = values - mean.reshape(shape)
        variance = (centred**2).mean(axes) if self.training else self.running_var
        if self.training:
            if (count := x.size // x.shape[1]) < 2:
                raise ShapeError(f"In training, BatchNorm needs several values for each channel, but got {x.shape}.")
            update_buffers(
                self,
                running_mean=self.running_mean + self.momentum * (mean - self.running_mean),
                running_var=self.running_var + self.momentum * (variance * (count / (count - 1)) - self.running_var),
            )
        return self._finish(centred * lax.rsqrt(variance + self.eps).reshape(shape), x, x.ndim - 2)


BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm
