"""The Swin Transformer (Liu et al., 2021): attention within windows that shift, on ever coarser grids."""

from dataclasses import dataclass

import numpy as np

import ofx
import ofx.numpy as jnp
from ofx import Array, nn
from ofx.models.base import PretrainedModel
from ofx.models.naming import VISION_LAYERS, Naming
from ofx.models.parts import MLP, Activation, Attend, Attention, DropPath, Keys, keys_from
from ofx.models.settings import Positive, Probability, Settings, Size


@dataclass(frozen=True)
class SwinConfig(Settings):
    """Settings by their names in the `transformers` library. The sizes are by default those of Swin-T."""

    patch_size: Size = 4
    embed_dim: Size = 96
    depths: tuple[Size, ...] = (2, 2, 6, 2)
    num_heads: tuple[Size, ...] = (3, 6, 12, 24)
    window_size: Size = 7
    num_labels: Size = 1000
    num_channels: Size = 3
    mlp_ratio: Positive = 4.0
    hidden_act: Activation = "gelu"
    layer_norm_eps: Positive = 1e-5
    hidden_dropout_prob: Probability = 0.0
    attention_probs_dropout_prob: Probability = 0.0
    # That of the last block. It rises from zero in the first.
    drop_path_rate: Probability = 0.0

    def check(self) -> None:
        self.require_as_many("depths", "num_heads")
        if any((self.embed_dim << level) % heads for level, heads in enumerate(self.num_heads)):
            raise ValueError(
                f"num_heads={self.num_heads} do not divide embed_dim={self.embed_dim}, doubled each stage."
            )


def _padded(x: Array, multiple: int) -> Array:
    return jnp.pad(x, [(0, 0), *[(0, -size % multiple) for size in x.shape[1:3]], (0, 0)])


def _windows(x: Array, size: int) -> Array:
    """From `[batch, height, width, features]` to `[batch, rows, columns, size, size, features]`."""
    return x.reshape(len(x), x.shape[1] // size, size, x.shape[2] // size, size, x.shape[3]).swapaxes(2, 3)


class Block(nn.Module):
    def __init__(
        self, config: SwinConfig, width: int, heads: int, is_shifted: bool, drop_rate: float, keys: Keys
    ) -> None:
        self.norm1, self.norm2 = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.attention = Attention(width, heads, Attend(config.attention_probs_dropout_prob), keys)
        self.offsets = 0.02 * ofx.random.normal(next(keys), ((2 * config.window_size - 1) ** 2, heads), jnp.float32)
        self.mlp = MLP(width, int(config.mlp_ratio * width), config.hidden_act, keys)
        self.dropout, self.drop_path = nn.Dropout(config.hidden_dropout_prob), DropPath(drop_rate)
        self.window, self.is_shifted = config.window_size, is_shifted

    def _bias(self, size: int, shift: int, height: int, width: int) -> Array:
        """By relative position; and against pairs from opposite edges, which the shift has put in one window."""
        rows, columns = (place[:, None] - place + self.window - 1 for place in np.divmod(np.arange(size**2), size))
        bias = self.offsets[rows * (2 * self.window - 1) + columns].transpose(2, 0, 1)
        wrapped = 2 * (jnp.arange(height)[:, None] >= height - shift) + (jnp.arange(width) >= width - shift)
        regions = _windows(wrapped[None, :, :, None], size).reshape(-1, 1, size**2)
        return bias - 100 * (regions[..., None] != regions[..., None, :])

    def forward(self, x: Array) -> Array:
        size = min(self.window, *x.shape[1:3])
        shift = size // 2 if self.is_shifted and min(x.shape[1:3]) > self.window else 0
        grid = jnp.roll(_padded(self.norm1(x), size), -shift, (1, 2))
        windows, bias = _windows(grid, size), jnp.tile(self._bias(size, shift, *grid.shape[1:3]), (len(x), 1, 1, 1))
        y = self.attention(windows.reshape(-1, size**2, x.shape[3]), bias=bias).reshape(windows.shape)
        y = jnp.roll(y.swapaxes(2, 3).reshape(grid.shape), shift, (1, 2))[:, : x.shape[1], : x.shape[2]]
        x = x + self.drop_path(self.dropout(y))
        return x + self.dropout(self.mlp(self.norm2(x)))


class Merge(nn.Module):
    """Makes each two by two patches one, of twice the features."""

    def __init__(self, width: int, keys: Keys) -> None:
        self.norm, self.reduction = nn.LayerNorm(4 * width), nn.Linear(4 * width, 2 * width, False, key=next(keys))

    def forward(self, x: Array) -> Array:
        return self.reduction(self.norm(ofx.lax.collapse(_windows(_padded(x, 2), 2).swapaxes(3, 4), 3)))


class Swin(PretrainedModel):
    """`model(images)` gives the logits of each of `[batch, channels, height, width]`.

    >>> model = ofx.models.Swin(ofx.models.Swin.Config(2, 4, (2,), (2,), 2, 10), key=ofx.random.key(0))
    >>> model(jnp.ones((1, 3, 8, 8))).shape
    (1, 10)
    """

    Config = SwinConfig
    naming = Naming(
        "swin", "SwinForImageClassification", "swin",
        renames=(
            ("^patches", "embeddings.patch_embeddings.projection"), ("^patch_norm", "embeddings.norm"),
            (r"^stages\.(\d+)", r"encoder.layers.\1.blocks"), (r"^merges\.(\d+)", r"encoder.layers.\1.downsample"),
            (r"attention\.(?=query|key|value)", "attention.self."), (r"attention\.out", "attention.output.dense"),
            ("offsets", "attention.self.relative_position_bias_table"), ("mlp.up", "intermediate.dense"),
            ("mlp.down", "output.dense"), ("norm1", "layernorm_before"), ("norm2", "layernorm_after"),
            ("^norm", "layernorm"),
        ),
        layer_renames=VISION_LAYERS,
        assumed={"qkv_bias": True, "use_absolute_embeddings": False},
        defaults={"drop_path_rate": 0.1},
        unused=r".*relative_position_index",
    )  # fmt: skip

    def __init__(self, config: SwinConfig = SwinConfig(), *, key: Array) -> None:
        keys, widths = keys_from(key), [config.embed_dim << level for level in range(len(config.depths))]
        self.patches = nn.Conv2d(config.num_channels, widths[0], config.patch_size, config.patch_size, key=next(keys))
        self.patch_norm, self.dropout = nn.LayerNorm(widths[0]), nn.Dropout(config.hidden_dropout_prob)
        rates = iter(np.linspace(0, config.drop_path_rate, sum(config.depths)).tolist())
        self.stages = [
            nn.Sequential(*[Block(config, width, heads, n % 2 == 1, next(rates), keys) for n in range(depth)])
            for width, heads, depth in zip(widths, config.num_heads, config.depths, strict=True)
        ]
        self.merges = [Merge(width, keys) for width in widths[:-1]]
        self.norm = nn.LayerNorm(widths[-1], config.layer_norm_eps)
        self.classifier, self.config = nn.Linear(widths[-1], config.num_labels, key=next(keys)), config

    def encode(self, images: Array) -> Array:
        """The last grid, as `[batch, height, width, features]`."""
        whole_patches = _padded(jnp.moveaxis(images, 1, 3), self.config.patch_size)
        x = self.patch_norm(jnp.moveaxis(self.patches(jnp.moveaxis(whole_patches, 3, 1)), 1, 3))
        x = self.stages[0](self.dropout(x))
        for merge, stage in zip(self.merges, self.stages[1:]):
            x = stage(merge(x))
        return self.norm(x)

    def forward(self, images: Array) -> Array:
        return self.classifier(self.encode(images).mean((1, 2)))
