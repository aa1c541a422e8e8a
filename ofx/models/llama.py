"""Llama (Touvron et al., 2023), and the decoder that its relatives share. Paths are those of `transformers`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import ofx.numpy as jnp
from ofx import Array, nn
from ofx.models.generation import TextGenerator
from ofx.models.naming import Naming
from ofx.models.parts import Activation, Attend, Keys, activation, by_head, embedding, keys_from, through, visible
from ofx.models.settings import Count, Pairs, Positive, Probability, Settings, Size

LayerTypes = tuple[Literal["full_attention", "sliding_attention"], ...]


@dataclass(frozen=True)
class LlamaConfig(Settings):
    """Settings by their names in the `transformers` library. The defaults are those of Llama 7B.

    A relative of Llama overrides the methods, which make the parts that differ.
    """

    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    hidden_act: Activation = "silu"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_scaling: Pairs | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: Probability = 0.0

    has_qkv_bias: ClassVar[bool] = False
    has_head_norms: ClassVar[bool] = False

    def check(self) -> None:
        vars(self)["num_key_value_heads"] = self.num_key_value_heads or self.num_attention_heads
        self.require_multiple("num_attention_heads", "num_key_value_heads")
        if self.head_dim is None:
            self.require_multiple("hidden_size", "num_attention_heads")
            vars(self)["head_dim"] = self.hidden_size // self.num_attention_heads
        if self.head_shape[1] % 2:
            raise ValueError(f"head_dim={self.head_dim} is odd, and rotary embeddings turn pairs.")
        if len(types := getattr(self, "layer_types", None) or ()) not in (0, self.num_hidden_layers):
            raise ValueError(f"layer_types has {len(types)} items for num_hidden_layers={self.num_hidden_layers}.")

    @classmethod
    def translated(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Since version 5 the library has both rotary settings in one object."""
        if not isinstance(scaling := settings.pop("rope_parameters", None) or {}, dict):
            raise ValueError(f"rope_parameters is {scaling!r:.80}, but an object is needed.")
        if "rope_theta" in scaling:
            settings["rope_theta"] = scaling.pop("rope_theta")
        return settings if scaling in ({}, {"rope_type": "default"}) else settings | {"rope_scaling": scaling}

    @property
    def head_shape(self) -> tuple[int, int]:
        """The number of heads for keys and values, and the width of each."""
        return self.num_key_value_heads or 0, self.head_dim or 0

    def norm(self, width: int) -> nn.Module:
        return nn.RMSNorm(width, self.rms_norm_eps)

    def rotary(self, layer: int) -> nn.RotaryEmbedding:
        return nn.RotaryEmbedding(self.head_shape[1], self.rope_theta, dict(self.rope_scaling or ()))

    def attend(self, layer: int) -> Attend:
        return Attend(self.attention_dropout)

    def mlp(self, keys: Keys) -> nn.Module:
        return GatedMLP(self, keys)


class GatedMLP(nn.Module):
    def __init__(self, config: LlamaConfig, keys: Keys) -> None:
        width, hidden, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_proj, self.up_proj = (nn.Linear(width, hidden, bias, key=next(keys)) for _ in range(2))
        self.down_proj, self.function = nn.Linear(hidden, width, bias, key=next(keys)), activation(config.hidden_act)

    def forward(self, x: Array) -> Array:
        return self.down_proj(self.function(self.gate_proj(x)) * self.up_proj(x))


class RotaryAttention(nn.Module):
    def __init__(self, config: LlamaConfig, layer: int, keys: Keys) -> None:
        self.heads, (self.shared_heads, size) = config.num_attention_heads, config.head_shape
        width, bias = config.hidden_size, config.attention_bias or config.has_qkv_bias
        self.q_proj = nn.Linear(width, self.heads * size, bias, key=next(keys))
        self.k_proj, self.v_proj = (nn.Linear(width, self.shared_heads * size, bias, key=next(keys)) for _ in range(2))
        self.o_proj = nn.Linear(self.heads * size, width, config.attention_bias, key=next(keys))
        self.q_norm, self.k_norm = (config.norm(size) if config.has_head_norms else nn.identity for _ in range(2))
        self.rotary, self.attend = config.rotary(layer), config.attend(layer)

    def forward(self, x: Array, cache: Any, at: Any, mask: Any, positions: Array) -> tuple[Array, Any]:
        q = self.rotary(self.q_norm(by_head(self.q_proj(x), self.heads)), positions)
        k = self.rotary(self.k_norm(by_head(self.k_proj(x), self.shared_heads)), positions)
        y, cache = self.attend.causally(q, k, by_head(self.v_proj(x), self.shared_heads), cache, at, mask)
        return self.o_proj(y), cache


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, layer: int, keys: Keys) -> None:
        self.self_attn, self.mlp = RotaryAttention(config, layer, keys), config.mlp(keys)
        self.input_layernorm, self.post_attention_layernorm = (config.norm(config.hidden_size) for _ in range(2))

    def forward(self, x: Array, *where: Any) -> tuple[Array, Any]:
        y, cache = self.self_attn(self.input_layernorm(x), *where)
        x = x + y
        return x + self.mlp(self.post_attention_layernorm(x)), cache


def naming(model_type: str, family: str, renames: Any = (), **assumed: Any) -> Naming:
    return Naming(
        model_type, f"{family}ForCausalLM", "model", renames,
        assumed={"partial_rotary_factor": 1.0, "rope_interleaved": False, **assumed},
        tied={"lm_head.weight": "embed_tokens.weight"},
        unused=r".*rotary_emb\.inv_freq",
    )  # fmt: skip


class Llama(TextGenerator):
    """`model(tokens)` gives the logits of the token after each of `[batch, length]`. `attention_mask` is 0 at padding.

    This is Llama 1 to 3, and SmolLM2.

    >>> config = ofx.models.Llama.Config(50, 16, 32, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2)
    >>> ofx.models.Llama(config, key=ofx.random.key(0))(jnp.array([[1, 2, 3]])).shape
    (1, 3, 50)
    """

    Config: ClassVar[Any] = LlamaConfig
    naming = naming("llama", "Llama")
    _block: ClassVar[type[Block]] = Block

    def __init__(self, config: LlamaConfig | None = None, *, key: Array) -> None:
        config, keys = config or self.Config(), keys_from(key)
        if type(config) is not self.Config:
            raise TypeError(f"{type(self).__name__} takes a {self.Config.__name__}, not a {type(config).__name__}.")
        self.embed_tokens = embedding(config.vocab_size, config.hidden_size, keys)
        self.layers = [self._block(config, layer, keys) for layer in range(config.num_hidden_layers)]
        self.norm, self.config, is_tied = config.norm(config.hidden_size), config, config.tie_word_embeddings
        self.lm_head = None if is_tied else nn.Linear(config.hidden_size, config.vocab_size, False, key=next(keys))

    def _embedded(self, tokens: Array) -> Array:
        return self.embed_tokens(tokens)

    def max_length(self) -> None:
        return None

    def new_caches(self, batch: int, capacity: int) -> list[nn.KVCache]:
        heads, size = self.config.head_shape
        return [nn.KVCache.empty(batch, capacity, heads, size, self.embed_tokens.weight.dtype) for _ in self.layers]

    def decode(
        self, tokens: Array, positions: Array, mask: Any, context: Any = None, caches: Any = None, at: Any = None
    ) -> tuple[Array, Any]:
        x, caches = through(self.layers, self._embedded(tokens), caches, at, visible(mask), positions)
        return self.norm(x), caches

    def logits(self, features: Array) -> Array:
        return self.embed_tokens.attend(features) if self.lm_head is None else self.lm_head(features)

    def forward(self, tokens: Any, attention_mask: Array | None = None) -> Array:
        tokens = jnp.asarray(tokens)
        return self.logits(self.decode(tokens, jnp.arange(tokens.shape[-1]), attention_mask)[0])
