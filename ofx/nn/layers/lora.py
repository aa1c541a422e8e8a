"""Low-rank adaptation (Hu et al., 2021)."""

from ofx import numpy as jnp
from ofx.core.tracing.array import Array
from ofx.nn.layers.basic import Dropout, Linear, uniform_weights
from ofx.nn.layers.quantized import QuantizedLinear
from ofx.nn.module import Module
from ofx.nn.precision import wide


def dense(layer: Linear | QuantizedLinear, change: Array | None = None) -> Linear:
    """A plain layer with the weight of `layer`, plus `change`."""
    weight = layer.dequantized() if isinstance(layer, QuantizedLinear) else layer.weight
    result = Linear.__new__(Linear)
    result.weight, result.bias = weight if change is None else (wide(weight) + change).astype(weight.dtype), layer.bias
    return result.train(layer.training)


class LoRALinear(Module):
    """`base_layer(x) + lora_alpha / r * x @ lora_A.T @ lora_B.T`, where the two matrices have the rank `r`.

    They are float32, and `lora_B` starts at zero. `lora_dropout` applies to their input. See `add_lora`.

    >>> first, second = ofx.random.split(ofx.random.key(0))
    >>> layer = ofx.nn.LoRALinear(ofx.nn.Linear(6, 5, key=first), r=2, key=second)
    >>> layer.lora_A.shape, layer.lora_B.shape, layer.merged().weight.shape
    ((2, 6), (5, 2), (5, 6))
    """

    def __init__(
        self,
        base_layer: Linear | QuantizedLinear,
        r: int = 8,
        lora_alpha: float = 8,
        lora_dropout: float = 0.0,
        *,
        key: Array,
    ) -> None:
        if r < 1:
            raise ValueError(f"An adapter needs a rank r of at least 1, not {r}.")
        self.base_layer = base_layer
        outputs, inputs = base_layer.shape if isinstance(base_layer, QuantizedLinear) else base_layer.weight.shape
        self.lora_A = uniform_weights(key, (r, inputs), inputs)
        self.lora_B = jnp.zeros((outputs, r), jnp.float32)
        self.lora_alpha, self.dropout = lora_alpha, Dropout(lora_dropout)
        self.train(base_layer.training)

    def merged(self) -> Linear:
        """One plain layer that computes the same."""
        return dense(self.base_layer, self.lora_alpha / len(self.lora_A) * wide(self.lora_B) @ wide(self.lora_A))

    def forward(self, x: Array) -> Array:
        y = self.base_layer(x)
        narrow = jnp.matmul(self.dropout(x), self.lora_A.T.astype(y.dtype)) * (self.lora_alpha / len(self.lora_A))
        return y + narrow @ self.lora_B.T.astype(y.dtype)
