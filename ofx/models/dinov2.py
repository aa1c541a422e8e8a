"""DINOv2 (Oquab et al., 2023): a vision transformer trained without labels, for images of any size."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

import ofx
import ofx.numpy as jnp
from ofx import Array, nn
from ofx.models.base import PretrainedModel
from ofx.models.naming import VISION_LAYERS, Naming
from ofx.models.parts import MLP, Activation, Attend, Attention, DropPath, Keys, keys_from
from ofx.models.settings import Count, Positive, Probability, Settings, Size


@dataclass(frozen=True)
class DINOv2Config(Settings):
    """Settings by their names in the `transformers` library. The defaults are those of its ViT-B/14."""

    image_size: Size = 224
    patch_size: Size = 14
    hidden_size: Size = 768
    num_hidden_layers: Count = 12
    num_attention_heads: Size = 12
    mlp_ratio: Positive = 4
    num_channels: Size = 3
    hidden_act: Activation = "gelu"
    layer_norm_eps: Positive = 1e-6
    layerscale_value: Positive = 1.0
    hidden_dropout_prob: Probability = 0.0
    attention_probs_dropout_prob: Probability = 0.0
    drop_path_rate: Probability = 0.0
    architecture: Literal["Dinov2Model", "Dinov2ForImageClassification"] = "Dinov2Model"
    num_labels: Size = 1000

    def check(self) -> None:
        self.require_multiple("hidden_size", "num_attention_heads")


def _bicubic(old: int, new: int) -> np.ndarray:
    """The matrix that resamples an axis as PyTorch does, whose cubic is sharper than that of `ofx.image`."""
    at = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(at) + np.arange(-1, 3)
    gap = abs(taps - at)
    weights = np.where(gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * (gap - 2) ** 2)
    return (weights[..., None] * (taps.clip(0, old - 1)[..., None] == np.arange(old))).sum(1)


class Block(nn.Module):
    def __init__(self, config: DINOv2Config, keys: Keys) -> None:
        width = config.hidden_size
        self.norm1, self.norm2 = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.attention = Attention(width, config.num_attention_heads, Attend(config.attention_probs_dropout_prob), keys)
        self.mlp = MLP(width, int(config.mlp_ratio * width), config.hidden_act, keys)
        self.scale1, self.scale2 = (jnp.full(width, config.layerscale_value, jnp.float32) for _ in range(2))
        self.dropout, self.drop_path = nn.Dropout(config.hidden_dropout_prob), DropPath(config.drop_path_rate)

    def forward(self, x: Array) -> Array:
        x = x + self.drop_path(self.scale1 * self.dropout(self.attention(self.norm1(x))))
        return x + self.drop_path(self.scale2 * self.mlp(self.norm2(x)))


class DINOv2(PretrainedModel):
    """`model(images)` gives the features of the class token and of each patch, or with a head the logits.

    Images are `[batch, channels, height, width]`, of any size.

    >>> model = ofx.models.DINOv2(ofx.models.DINOv2.Config(8, 4, 6, 1, 2), key=ofx.random.key(0))
    >>> model(jnp.zeros((1, 3, 8, 12))).shape
    (1, 7, 6)
    """

    Config = DINOv2Config
    naming = Naming(
        "dinov2", "Dinov2Model", "dinov2",
        renames=(
            ("^patches", "embeddings.patch_embeddings.projection"), ("^positions", "embeddings.position_embeddings"),
            (r"^(\w+_token)", r"embeddings.\1"), ("^blocks", "encoder.layer"), ("^norm", "layernorm"),
            (r"attention\.(?=query|key|value)", "attention.attention."), (r"attention\.out", "attention.output.dense"),
            ("mlp.up", "mlp.fc1"), ("mlp.down", "mlp.fc2"), (r"scale(\d)", r"layer_scale\1.lambda1"),
        ),
        layer_renames=VISION_LAYERS,
        assumed={"qkv_bias": True, "use_swiglu_ffn": False, "use_mask_token": True},
    )  # fmt: skip

    def __init__(self, config: DINOv2Config = DINOv2Config(), *, key: Array) -> None:
        keys, width, patch = keys_from(key), config.hidden_size, config.patch_size
        self.patches = nn.Conv2d(config.num_channels, width, patch, patch, key=next(keys))
        self.cls_token = jnp.zeros((1, 1, width), jnp.float32)
        self.register_buffer("mask_token", jnp.zeros((1, width), jnp.float32))  # Only pretraining uses it.
        length = 1 + (config.image_size // patch) ** 2
        self.positions = 0.02 * ofx.random.normal(next(keys), (1, length, width), jnp.float32)
        self.blocks = nn.Sequential(*[Block(config, keys) for _ in range(config.num_hidden_layers)])
        self.norm, self.dropout = nn.LayerNorm(width, config.layer_norm_eps), nn.Dropout(config.hidden_dropout_prob)
        has_head, self.config = config.architecture != "Dinov2Model", config
        self.classifier = nn.Linear(2 * width, config.num_labels, key=next(keys)) if has_head else None

    def encode(self, images: Array) -> Array:
        """The features of the class token, and then of each patch."""
        x, side = jnp.moveaxis(self.patches(images), 1, 3), self.config.image_size // self.config.patch_size
        grid = self.positions[0, 1:].reshape(side, side, -1)
        if x.shape[1:3] != (side, side):
            rows, columns = (jnp.asarray(_bicubic(side, size), jnp.float32) for size in x.shape[1:3])
            grid = jnp.einsum("yi,xj,ijc->yxc", rows, columns, grid, precision="highest").astype(grid.dtype)
        first = jnp.broadcast_to(self.cls_token + self.positions[:, :1], (len(x), 1, x.shape[3]))
        return self.norm(self.blocks(self.dropout(jnp.concatenate([first, ofx.lax.collapse(x + grid, 1, 3)], 1))))

    def forward(self, images: Array) -> Array:
        x = self.encode(images)
        return x if self.classifier is None else self.classifier(jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], -1))
