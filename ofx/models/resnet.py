"""ResNet (He et al., 2016), with the stride in the 3x3 convolution."""

from dataclasses import dataclass
from typing import Literal

from ofx import Array, nn
from ofx.models.base import PretrainedModel
from ofx.models.naming import Naming
from ofx.models.parts import Keys, keys_from
from ofx.models.settings import Settings, Size


@dataclass(frozen=True)
class ResNetConfig(Settings):
    """Settings by their names in the `transformers` library. The defaults are those of ResNet-50."""

    embedding_size: Size = 64
    hidden_sizes: tuple[Size, ...] = (256, 512, 1024, 2048)
    depths: tuple[Size, ...] = (3, 4, 6, 3)
    num_labels: Size = 1000
    num_channels: Size = 3
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"

    def check(self) -> None:
        self.require_as_many("hidden_sizes", "depths")


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, keys: Keys) -> None:
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False, key=next(keys))
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Array) -> Array:
        return self.norm(self.convolution(x))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, kind: str, keys: Keys) -> None:
        narrow = outputs // 4
        shapes = {
            "basic": [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)],
            "bottleneck": [(inputs, narrow, 1, 1), (narrow, narrow, 3, stride), (narrow, outputs, 1, 1)],
        }
        self.layers = [ConvNorm(*shape, keys) for shape in shapes[kind]]
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, keys) if inputs != outputs or stride > 1 else None

    def forward(self, x: Array) -> Array:
        y = self.layers[0](x)
        for layer in self.layers[1:]:
            y = layer(nn.relu(y))
        return nn.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(PretrainedModel):
    """`model(images)` gives the logits of each of `[batch, channels, height, width]`.

    >>> model = ofx.models.ResNet(ofx.models.ResNet.Config(4, (8,), (1,), 10), key=ofx.random.key(0)).eval()
    >>> model(jnp.ones((1, 3, 8, 8))).shape
    (1, 10)
    """

    Config = ResNetConfig
    naming = Naming(
        "resnet", "ResNetForImageClassification", "resnet",
        renames=(
            ("^stem", "embedder.embedder"), (r"\.layers\.", ".layer."), (r"^(stages\.\d+)", r"encoder.\1.layers"),
            ("norm", "normalization"), ("classifier", "classifier.1"),
        ),
        assumed={"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False},
        unused=".*num_batches_tracked",
    )  # fmt: skip

    def __init__(self, config: ResNetConfig = ResNetConfig(), *, key: Array) -> None:
        keys, inputs = keys_from(key), config.embedding_size
        stages: list[nn.Sequential] = []
        self.stem, self.pool = ConvNorm(config.num_channels, inputs, 7, 2, keys), nn.MaxPool2d(3, 2, 1)
        for width, depth in zip(config.hidden_sizes, config.depths, strict=True):
            first = Block(inputs, width, 2 if stages else 1, config.layer_type, keys)
            others = [Block(width, width, 1, config.layer_type, keys) for _ in range(depth - 1)]
            stages.append(nn.Sequential(first, *others))
            inputs = width
        self.stages = nn.Sequential(*stages)
        self.classifier, self.config = nn.Linear(inputs, config.num_labels, key=next(keys)), config

    def encode(self, images: Array) -> Array:
        """The last feature map, as `[batch, channels, height, width]`."""
        return self.stages(self.pool(nn.relu(self.stem(images))))

    def forward(self, images: Array) -> Array:
        return self.classifier(self.encode(images).mean((-2, -1)))
