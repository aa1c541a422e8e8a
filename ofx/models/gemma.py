"""Gemma (Gemma Team, 2024), Gemma 2, and the text model of Gemma 3."""

from dataclasses import dataclass
from typing import Any, ClassVar

import ofx.numpy as jnp
from ofx import Array, nn
from ofx.models.llama import Block, LayerTypes, Llama, LlamaConfig, naming
from ofx.models.parts import Activation, Attend, Keys, capped
from ofx.models.settings import Count, Positive, Size
from ofx.nn.precision import wide


class OffsetNorm(nn.Module):
    """An RMS norm whose weight is what its gain has above one."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight, self.plain = jnp.zeros(width, jnp.float32), nn.RMSNorm(width, eps, elementwise_affine=False)

    def forward(self, x: Array) -> Array:
        return (self.plain(wide(x)) * (1 + wide(self.weight))).astype(x.dtype)


@dataclass(frozen=True)
class GemmaConfig(LlamaConfig):
    """The defaults are those of Gemma 7B."""

    vocab_size: Size = 256000
    hidden_size: Size = 3072
    intermediate_size: Size = 24576
    num_hidden_layers: Count = 28
    num_attention_heads: Size = 16
    head_dim: Size | None = 256
    max_position_embeddings: Size = 8192
    hidden_act: Activation = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True

    @classmethod
    def translated(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """The first files say "gelu", and mean the approximation. Later ones have another key."""
        function = settings.pop("hidden_activation", None) or settings.get("hidden_act", "gelu")
        if settings.get("use_bidirectional_attention"):
            raise ValueError("It has use_bidirectional_attention, which ofx's Gemma does not implement.")
        return super().translated(settings) | {"hidden_act": "gelu_pytorch_tanh" if function == "gelu" else function}

    def norm(self, width: int) -> nn.Module:
        return OffsetNorm(width, self.rms_norm_eps)


class Gemma(Llama):
    """A `Llama` with scaled embeddings and GELU.

    >>> config = ofx.models.Gemma.Config(50, 16, 32, 1, 2, 1, 8)
    >>> ofx.models.Gemma(config, key=ofx.random.key(0))(jnp.array([[1, 2, 3]])).shape
    (1, 3, 50)
    """

    Config: ClassVar[Any] = GemmaConfig
    naming = naming("gemma", "Gemma")

    def _embedded(self, tokens: Array) -> Array:
        return self.embed_tokens(tokens) * jnp.asarray(self.config.hidden_size**0.5, self.embed_tokens.weight.dtype)


@dataclass(frozen=True)
class Gemma2Config(GemmaConfig):
    """The defaults are those of Gemma 2 2B. Without `layer_types`, one in `sliding_window_pattern` layers sees all."""

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 2
    layer_types: LayerTypes | None = None
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    def to_json(self) -> dict[str, Any]:
        types = ["sliding_attention" if self.slides(n) else "full_attention" for n in range(self.num_hidden_layers)]
        return super().to_json() | {"hidden_activation": self.hidden_act, "layer_types": types}

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return (layer + 1) % self.sliding_window_pattern != 0

    def attend(self, layer: int) -> Attend:
        window = self.sliding_window if self.slides(layer) else None
        return Attend(self.attention_dropout, self.query_pre_attn_scalar**-0.5, window, self.attn_logit_softcapping)


class SandwichBlock(Block):
    """Each branch has a norm after it, as well as before."""

    def __init__(self, config: LlamaConfig, layer: int, keys: Keys) -> None:
        super().__init__(config, layer, keys)
        self.pre_feedforward_layernorm = config.norm(config.hidden_size)
        self.post_feedforward_layernorm = config.norm(config.hidden_size)

    def forward(self, x: Array, *where: Any) -> tuple[Array, Any]:
        y, cache = self.self_attn(self.input_layernorm(x), *where)
        x = x + self.post_attention_layernorm(y)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x))), cache


class Gemma2(Gemma):
    """A `Gemma` with twice the norms, soft limits on scores and logits, and a window in every other layer.

    >>> config = ofx.models.Gemma2.Config(50, 16, 32, 1, 2, 1, 8)
    >>> ofx.models.Gemma2(config, key=ofx.random.key(0))(jnp.array([[1, 2, 3]])).shape
    (1, 3, 50)
    """

    Config: ClassVar[Any] = Gemma2Config
    naming = naming("gemma2", "Gemma2")
    _block = SandwichBlock

    def logits(self, features: Array) -> Array:
        return capped(super().logits(features), self.config.final_logit_softcapping)


@dataclass(frozen=True)
class Gemma3Config(Gemma2Config):
    """The defaults are those of the `transformers` library."""

    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    rope_theta: Positive = 1e6
    sliding_window_pattern: Size = 6
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    rope_local_base_freq: Positive = 10000.0

    has_head_norms = True

    @classmethod
    def translated(cls, settings: dict[str, Any]) -> dict[str, Any]:
        match settings.get("rope_parameters"):
            case {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": theta}}:
                settings |= {"rope_parameters": full, "rope_local_base_freq": theta}
            case {"sliding_attention": other}:
                raise ValueError(f"rope_parameters has {other} for sliding layers, which ofx does not implement.")
        return super().translated(settings)

    def rotary(self, layer: int) -> nn.RotaryEmbedding:
        if self.slides(layer):
            return nn.RotaryEmbedding(self.head_shape[1], self.rope_local_base_freq)
        return super().rotary(layer)


class Gemma3(Gemma2):
    """A `Gemma2` that normalises each head of its queries and keys, and has a window in five layers of six.

    >>> config = ofx.models.Gemma3.Config(50, 16, 32, 1, 2, 1, 8)
    >>> ofx.models.Gemma3(config, key=ofx.random.key(0))(jnp.array([[1, 2, 3]])).shape
    (1, 3, 50)
    """

    Config = Gemma3Config
    naming = naming("gemma3_text", "Gemma3")
