"""Linear maps, lookups, dropout, and layers in a row."""

from collections.abc import Callable, Iterator
from typing import Any

from ofx import lax, random
from ofx import numpy as jnp
from ofx.core.tracing.array import Array
from ofx.errors import ShapeError
from ofx.nn.calling import next_key
from ofx.nn.module import Module


def uniform_weights(key: Array, shape: tuple[int, ...], fan_in: float) -> Array:
    bound = max(fan_in, 1) ** -0.5
    return random.uniform(key, shape, jnp.float32, -bound, bound)


def dropout_rate(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"Dropout needs a probability from 0 to 1, not {p}.")
    return p


def dropout(x: Array, rate: float, training: bool) -> Array:
    if not training or not rate:
        return x
    return jnp.where(random.bernoulli(next_key(), 1 - rate, x.shape), x / (1 - rate or 1), 0)


def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    if jnp.shape(x)[-1:] != weight.shape[1:]:
        raise ShapeError(f"Linear takes {weight.shape[1]} features, but got the shape {jnp.shape(x)}.")
    y = jnp.matmul(x, weight.T)
    return y if bias is None else y + bias


class Linear(Module):
    """`x @ weight.T + bias`, along the last axis.

    `weight` is `[out_features, in_features]`. It and the `bias`, if there is one, start uniform, drawn with `key`.

    >>> ofx.nn.Linear(3, 5, key=ofx.random.key(0))(jnp.ones((2, 3))).shape
    (2, 5)
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, key: Array) -> None:
        first, second = random.split(key)
        self.weight = uniform_weights(first, (out_features, in_features), in_features)
        self.bias = uniform_weights(second, (out_features,), in_features) if bias else None

    def forward(self, x: Array) -> Array:
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """A row of `weight` for each integer. One that is out of range gives NaN. The row `padding_idx` is not trained.

    `weight` is `[num_embeddings, embedding_dim]`, and starts normal, drawn with `key`.

    >>> ofx.nn.Embedding(10, 4, key=ofx.random.key(0))(jnp.array([[1, 2, 3]])).shape
    (1, 3, 4)
    """

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, key: Array) -> None:
        self.weight = random.normal(key, (num_embeddings, embedding_dim), jnp.float32)
        self.padding_idx = None if padding_idx is None else range(num_embeddings)[padding_idx]
        if padding_idx is not None:
            self.weight = self.weight.at[padding_idx].set(0)

    def forward(self, indices: Array) -> Array:
        indices = jnp.asarray(indices)
        if jnp.issubdtype(indices.dtype, jnp.signedinteger):  # A negative one must not count from the end.
            indices = jnp.where(indices < 0, jnp.int32(len(self.weight)), indices)
        rows = jnp.take(self.weight, indices, axis=0)
        if self.padding_idx is None:
            return rows
        is_padding = indices == jnp.int32(self.padding_idx)  # It may not fit the dtype of the indices.
        return jnp.where(is_padding[..., None], lax.stop_gradient(rows), rows)

    def attend(self, x: Array) -> Array:
        """The product of `x` with every row: an output layer that is tied to this one."""
        return jnp.matmul(x, self.weight.T)


class Dropout(Module):
    """In training, zeroes each element with the probability `p`, and scales the others up. It needs `nn.call`.

    >>> y, _ = ofx.nn.call(ofx.nn.Dropout(0.5), jnp.ones(99), key=ofx.random.key(0))
    >>> jnp.unique(y).tolist(), ofx.nn.Dropout(0.5).eval()(jnp.ones(2)).tolist()
    ([0.0, 2.0], [1.0, 1.0])
    """

    def __init__(self, p: float = 0.5) -> None:
        self.p = dropout_rate(p)

    def forward(self, x: Array) -> Array:
        return dropout(x, self.p, self.training)


class Flatten(Module):
    """Joins all axes from `start_dim` on.

    >>> ofx.nn.Flatten()(jnp.ones((2, 3, 4))).shape
    (2, 12)
    """

    def __init__(self, start_dim: int = 1) -> None:
        self.start_dim = start_dim

    def forward(self, x: Array) -> Array:
        return lax.collapse(x, self.start_dim)


class Sequential(Module):
    """Applies modules and plain functions in turn. Their paths are their positions.

    >>> first, second = (ofx.nn.Linear(2, 2, key=key) for key in ofx.random.split(ofx.random.key(0)))
    >>> list(ofx.nn.Sequential(first, ofx.nn.relu, second).state_dict())
    ['0.weight', '0.bias', '2.weight', '2.bias']
    """

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for position, layer in enumerate(layers):
            if not callable(layer):
                raise TypeError(
                    f"Sequential takes each layer as an argument of its own, but got a {type(layer).__name__}."
                )
            setattr(self, str(position), layer)
        self._length = len(layers)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return Sequential(*list(self)[position])
        return getattr(self, str(range(self._length)[position]))

    def __setitem__(self, position: int, layer: Callable[..., Any]) -> None:
        setattr(self, str(range(self._length)[position]), layer)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self._length))

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x
