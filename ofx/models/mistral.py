"""Mistral (Jiang et al., 2023), and Mixtral (2024), its mixture of experts."""

from dataclasses import dataclass

from ofx import nn
from ofx.models.llama import Llama, LlamaConfig, naming
from ofx.models.naming import EACH
from ofx.models.parts import Attend, Keys, activation
from ofx.models.settings import Positive, Size


@dataclass(frozen=True)
class MistralConfig(LlamaConfig):
    """The defaults are those of Mistral 7B."""

    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096

    def attend(self, layer: int) -> Attend:
        return Attend(self.attention_dropout, window=self.sliding_window)


class Mistral(Llama):
    """A `Llama` in which each token sees the last `sliding_window` tokens.

    >>> config = ofx.models.Mistral.Config(50, 16, 32, 1, 2, 1, 8, sliding_window=2)
    >>> ofx.models.Mistral(config, key=ofx.random.key(0))(jnp.array([[1, 2, 3]])).shape
    (1, 3, 50)
    """

    Config = MistralConfig
    naming = naming("mistral", "Mistral")


@dataclass(frozen=True)
class MixtralConfig(MistralConfig):
    """The defaults are those of Mixtral 8x7B."""

    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def check(self) -> None:
        super().check()
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError(f"num_experts_per_tok={self.num_experts_per_tok} is more than num_local_experts.")

    def mlp(self, keys: Keys) -> nn.Module:
        sizes = self.hidden_size, self.intermediate_size, self.num_local_experts, self.num_experts_per_tok
        return nn.MixtureOfExperts(*sizes, activation(self.hidden_act), key=next(keys))


class Mixtral(Llama):
    """A `Mistral` that sends each token through `num_experts_per_tok` of `num_local_experts` networks in each layer.

    >>> config = ofx.models.Mixtral.Config(50, 16, 32, 1, 2, 1, 8, num_local_experts=4)
    >>> ofx.models.Mixtral(config, key=ofx.random.key(0))(jnp.array([[1, 2, 3]])).shape
    (1, 3, 50)
    """

    Config = MixtralConfig
    naming = naming(
        "mixtral", "Mixtral",
        renames=(
            ("router$", "gate.weight"), ("gate$", f"experts.{EACH}.w1.weight"), ("down$", f"experts.{EACH}.w2.weight"),
            ("up$", f"experts.{EACH}.w3.weight"), ("mlp", "block_sparse_moe"),
        ),
        router_jitter_noise=0.0,
    )  # fmt: skip
