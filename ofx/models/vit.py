"""The Vision Transformer (Dosovitskiy et al., 2021): an image as a sequence of patches."""

from dataclasses import dataclass

import ofx
import ofx.numpy as jnp
from ofx import Array, nn
from ofx.models.base import PretrainedModel
from ofx.models.naming import VISION_LAYERS, Naming
from ofx.models.parts import MLP, Activation, Attend, Attention, Keys, keys_from
from ofx.models.settings import Count, Positive, Probability, Settings, Size


@dataclass(frozen=True)
class ViTConfig(Settings):
    """Settings by their names in the `transformers` library. The defaults are those of ViT-B/16."""

    image_size: Size = 224
    patch_size: Size = 16
    hidden_size: Size = 768
    num_hidden_layers: Count = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    num_labels: Size = 1000
    num_channels: Size = 3
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: Probability = 0.0
    layer_norm_eps: Positive = 1e-12
    attention_probs_dropout_prob: Probability = 0.0

    def check(self) -> None:
        self.require_multiple("hidden_size", "num_attention_heads")


class Block(nn.Module):
    def __init__(self, config: ViTConfig, keys: Keys) -> None:
        self.norm1, self.norm2 = (nn.LayerNorm(config.hidden_size, config.layer_norm_eps) for _ in range(2))
        self.attention = Attention(
            config.hidden_size, config.num_attention_heads, Attend(config.attention_probs_dropout_prob), keys
        )
        self.mlp = MLP(config.hidden_size, config.intermediate_size, config.hidden_act, keys)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: Array) -> Array:
        x = x + self.dropout(self.attention(self.norm1(x)))
        return x + self.dropout(self.mlp(self.norm2(x)))


class ViT(PretrainedModel):
    """`model(images)` gives the logits of each of `[batch, channels, height, width]`.

    >>> model = ofx.models.ViT(ofx.models.ViT.Config(8, 4, 6, 1, 2, 12, 10), key=ofx.random.key(0))
    >>> model(jnp.ones((1, 3, 8, 8))).shape
    (1, 10)
    """

    Config = ViTConfig
    naming = Naming(
        "vit", "ViTForImageClassification", "vit",
        renames=(
            ("^patches", "embeddings.patch_embeddings.projection"), ("^positions", "embeddings.position_embeddings"),
            ("^cls_token", "embeddings.cls_token"), ("^blocks", "encoder.layer"), ("^norm", "layernorm"),
            (r"attention\.(?=query|key|value)", "attention.attention."), (r"attention\.out", "attention.output.dense"),
            ("mlp.up", "intermediate.dense"), ("mlp.down", "output.dense"), ("norm1", "layernorm_before"),
            ("norm2", "layernorm_after"),
        ),
        layer_renames=(*VISION_LAYERS, ("encoder.layer", "layers")),
        assumed={"qkv_bias": True},
    )  # fmt: skip

    def __init__(self, config: ViTConfig = ViTConfig(), *, key: Array) -> None:
        keys, width, patch = keys_from(key), config.hidden_size, config.patch_size
        self.patches = nn.Conv2d(config.num_channels, width, patch, patch, key=next(keys))
        self.cls_token = jnp.zeros((1, 1, width), jnp.float32)
        length = 1 + (config.image_size // patch) ** 2
        self.positions = 0.02 * ofx.random.normal(next(keys), (1, length, width), jnp.float32)
        self.blocks = nn.Sequential(*[Block(config, keys) for _ in range(config.num_hidden_layers)])
        self.norm, self.dropout = nn.LayerNorm(width, config.layer_norm_eps), nn.Dropout(config.hidden_dropout_prob)
        self.classifier, self.config = nn.Linear(width, config.num_labels, key=next(keys)), config

    def encode(self, images: Array) -> Array:
        """The features of the class token, and then of each patch."""
        if images.shape[1:] != (wanted := (self.config.num_channels, *[self.config.image_size] * 2)):
            raise ValueError(f"This ViT takes a batch of images of the shape {wanted}, but got {images.shape}.")
        x = ofx.lax.collapse(self.patches(images), 2).mT
        x = jnp.concatenate([jnp.broadcast_to(self.cls_token, (len(x), 1, x.shape[2])), x], 1)
        return self.norm(self.blocks(self.dropout(x + self.positions)))

    def forward(self, images: Array) -> Array:
        return self.classifier(self.encode(images)[:, 0])
