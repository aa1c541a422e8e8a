"""Qwen 2 and 2.5 (Yang et al., 2024), and Qwen 3 (2025)."""

from dataclasses import dataclass

from ofx.models.llama import LayerTypes, Llama, LlamaConfig, naming
from ofx.models.parts import Attend
from ofx.models.settings import Count, Size


@dataclass(frozen=True)
class Qwen2Config(LlamaConfig):
    """The defaults are those of the `transformers` library."""

    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: Count = 28
    layer_types: LayerTypes | None = None

    has_qkv_bias = True

    def attend(self, layer: int) -> Attend:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return Attend(
            self.attention_dropout, window=self.sliding_window if self.use_sliding_window and slides else None
        )


class Qwen2(Llama):
    """A `Llama` with biases on its queries, keys and values.

    >>> config = ofx.models.Qwen2.Config(50, 16, 32, 1, 2, 1, 8)
    >>> ofx.models.Qwen2(config, key=ofx.random.key(0))(jnp.array([[1, 2, 3]])).shape
    (1, 3, 50)
    """

    Config = Qwen2Config
    naming = naming("qwen2", "Qwen2")


@dataclass(frozen=True)
class Qwen3Config(Qwen2Config):
    """The defaults are those of the `transformers` library."""

    head_dim: Size | None = 128

    has_qkv_bias = False
    has_head_norms = True


class Qwen3(Llama):
    """A `Llama` that normalises each head of its queries and keys.

    >>> config = ofx.models.Qwen3.Config(50, 16, 32, 1, 2, 1, 8)
    >>> ofx.models.Qwen3(config, key=ofx.random.key(0))(jnp.array([[1, 2, 3]])).shape
    (1, 3, 50)
    """

    Config = Qwen3Config
    naming = naming("qwen3", "Qwen3")
