"""GPT-2 (Radford et al., 2019): a transformer that predicts each next token."""

from dataclasses import dataclass
from typing import Any

import ofx.numpy as jnp
from ofx import Array, nn
from ofx.models.generation import TextGenerator
from ofx.models.naming import Naming
from ofx.models.parts import (
    MLP,
    Activation,
    Attend,
    Keys,
    by_head,
    embedding,
    keys_from,
    require_length,
    through,
    visible,
)
from ofx.models.settings import Count, Positive, Probability, Settings, Size


@dataclass(frozen=True)
class GPT2Config(Settings):
    """Settings by their names in the `transformers` library. The sizes are by default those of the smallest GPT-2."""

    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Count = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: Activation = "gelu_new"
    resid_pdrop: Probability = 0.1
    layer_norm_epsilon: Positive = 1e-5
    attn_pdrop: Probability = 0.0
    embd_pdrop: Probability | None = None  # As resid_pdrop.

    def check(self) -> None:
        self.require_multiple("n_embd", "n_head")

    @property
    def embedding_dropout(self) -> float:
        return self.resid_pdrop if self.embd_pdrop is None else self.embd_pdrop

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"embd_pdrop": self.embedding_dropout}


class Block(nn.Module):
    def __init__(self, config: GPT2Config, keys: Keys) -> None:
        width = config.n_embd
        self.norm1, self.norm2 = (nn.LayerNorm(width, config.layer_norm_epsilon) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, key=next(keys)), nn.Linear(width, width, key=next(keys))
        self.mlp = MLP(width, config.n_inner or 4 * width, config.activation_function, keys)
        self.attend, self.dropout, self.heads = Attend(config.attn_pdrop), nn.Dropout(config.resid_pdrop), config.n_head

    def forward(self, x: Array, cache: nn.KVCache | None, at: Any, mask: Any) -> tuple[Array, nn.KVCache | None]:
        q, k, v = jnp.split(by_head(self.qkv(self.norm1(x)), 3 * self.heads), 3, -2)
        y, cache = self.attend.causally(q, k, v, cache, at, mask)
        x = x + self.dropout(self.out(y))
        return x + self.dropout(self.mlp(self.norm2(x))), cache


class GPT2(TextGenerator):
    """`model(tokens)` gives the logits of the token after each of `[batch, length]`. `attention_mask` is 0 at padding.

    >>> model = ofx.models.GPT2(ofx.models.GPT2.Config(50, 16, 8, 1, 2), key=ofx.random.key(0))
    >>> model.generate(jnp.array([[1, 2, 3]]), 4).shape
    (1, 7)
    """

    Config = GPT2Config
    naming = Naming(
        "gpt2", "GPT2LMHeadModel", "transformer",
        renames=(
            ("^tokens", "wte"), ("^positions", "wpe"), ("^blocks", "h"), ("^norm", "ln_f"), ("norm", "ln_"),
            ("qkv", "attn.c_attn"), ("out", "attn.c_proj"), ("up", "c_fc"), ("down", "c_proj"),
        ),
        assumed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "tie_word_embeddings": True},
        defaults={"attn_pdrop": 0.1, "embd_pdrop": 0.1},
        tied={"lm_head.weight": "wte.weight"},
        unused=r".*\.attn\.(masked_)?bias",
        transposed=r".*\.c_\w+\.weight",
    )  # fmt: skip

    def __init__(self, config: GPT2Config = GPT2Config(), *, key: Array) -> None:
        keys = keys_from(key)
        self.tokens = embedding(config.vocab_size, config.n_embd, keys)
        self.positions = embedding(config.n_positions, config.n_embd, keys)
        self.blocks = [Block(config, keys) for _ in range(config.n_layer)]
        self.norm = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.dropout, self.config = nn.Dropout(config.embedding_dropout), config

    def max_length(self) -> int:
        return self.config.n_positions

    def new_caches(self, batch: int, capacity: int) -> list[nn.KVCache]:
        heads, dtype = self.config.n_head, self.tokens.weight.dtype
        return [nn.KVCache.empty(batch, capacity, heads, self.config.n_embd // heads, dtype) for _ in self.blocks]

    def decode(
        self, tokens: Array, positions: Array, mask: Any, context: Any = None, caches: Any = None, at: Any = None
    ) -> tuple[Array, Any]:
        x = self.dropout(self.tokens(tokens) + self.positions(positions))
        x, caches = through(self.blocks, x, caches, at, visible(mask))
        return self.norm(x), caches

    def logits(self, features: Array) -> Array:
        return self.tokens.attend(features)

    def forward(self, tokens: Any, attention_mask: Array | None = None) -> Array:
        require_length(tokens := jnp.asarray(tokens), self.config.n_positions)
        return self.logits(self.decode(tokens, jnp.arange(tokens.shape[-1]), attention_mask)[0])
