"""BERT (Devlin et al., 2019): a transformer that reads a whole text at once. And RoBERTa (Liu et al., 2019)."""

import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import ofx.numpy as jnp
from ofx import Array, nn
from ofx.models.base import PretrainedModel
from ofx.models.naming import Naming
from ofx.models.parts import (
    MLP,
    Activation,
    Attend,
    Attention,
    Keys,
    activation,
    embedding,
    keys_from,
    require_length,
    visible,
)
from ofx.models.settings import Count, Positive, Probability, Settings, Size


@dataclass(frozen=True)
class BERTConfig(Settings):
    """Settings by their names in the `transformers` library. The sizes are by default those of bert-base."""

    vocab_size: Size = 30522
    hidden_size: Size = 768
    num_hidden_layers: Count = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: Probability = 0.1
    layer_norm_eps: Positive = 1e-12
    # The head: BertForMaskedLM, BertForSequenceClassification, BertForTokenClassification, or BertModel for none.
    architecture: str = "BertForMaskedLM"
    num_labels: Size = 2
    attention_probs_dropout_prob: Probability = 0.0
    classifier_dropout: Probability | None = None  # As hidden_dropout_prob.

    def check(self) -> None:
        self.require_multiple("hidden_size", "num_attention_heads")


class Block(nn.Module):
    def __init__(self, config: BERTConfig, keys: Keys) -> None:
        self.attention = Attention(
            config.hidden_size, config.num_attention_heads, Attend(config.attention_probs_dropout_prob), keys
        )
        self.mlp = MLP(config.hidden_size, config.intermediate_size, config.hidden_act, keys)
        self.norm1, self.norm2 = (nn.LayerNorm(config.hidden_size, config.layer_norm_eps) for _ in range(2))
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: Array, mask: Array | None) -> Array:
        x = self.norm1(x + self.dropout(self.attention(x, mask=mask)))
        return self.norm2(x + self.dropout(self.mlp(x)))


_BODY = (
    ("^tokens", "embeddings.word_embeddings"), ("^positions", "embeddings.position_embeddings"),
    ("^types", "embeddings.token_type_embeddings"), ("^norm", "embeddings.LayerNorm"), ("^blocks", "encoder.layer"),
    (r"attention\.(?=query|key|value)", "attention.self."), (r"attention\.out", "attention.output.dense"),
    ("norm1", "attention.output.LayerNorm"), ("mlp.up", "intermediate.dense"), ("mlp.down", "output.dense"),
    ("norm2", "output.LayerNorm"),
)  # fmt: skip


class BERT(PretrainedModel):
    """`model(tokens)` gives the logits of its head, by default of each word.

    `attention_mask` is 0 at padding, and `token_type_ids` say which of two texts each token is in.

    >>> model = ofx.models.BERT(ofx.models.BERT.Config(50, 8, 1, 2, 16), key=ofx.random.key(0)).eval()
    >>> model(jnp.array([[1, 2, 3]])).shape, model.encode(jnp.array([[1, 2, 3]])).shape
    ((1, 3, 50), (1, 3, 8))
    """

    Config: ClassVar[Any] = BERTConfig
    naming = Naming(
        "bert", "BertForMaskedLM", "bert",
        renames=(
            *_BODY, ("^head.0", "cls.predictions.transform.dense"), ("^head.2", "cls.predictions.transform.LayerNorm"),
            ("^word_bias", "cls.predictions.bias"), ("^pooler", "pooler.dense"),
        ),
        assumed={"position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True},
        defaults={"attention_probs_dropout_prob": 0.1},
        tied={
            "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
            "cls.predictions.decoder.bias": "cls.predictions.bias",
        },
        unused=r".*position_ids|cls\.seq_relationship.*|pooler.*",
    )  # fmt: skip

    def __init__(self, config: BERTConfig | None = None, *, key: Array) -> None:
        config = config or self.Config()
        keys, width = keys_from(key), config.hidden_size
        self.tokens = embedding(config.vocab_size, width, keys)
        self.positions = embedding(config.max_position_embeddings, width, keys)
        self.types = embedding(config.type_vocab_size, width, keys)
        self.norm, self.dropout = nn.LayerNorm(width, config.layer_norm_eps), nn.Dropout(config.hidden_dropout_prob)
        self.blocks = [Block(config, keys) for _ in range(config.num_hidden_layers)]
        self.config, self.task = config, re.sub("^(Bert|Roberta|XLMRoberta)(For)?", "", config.architecture)
        if self.task in ("MaskedLM", "PreTraining"):
            mix = nn.Linear(width, width, key=next(keys))
            self.head = nn.Sequential(mix, activation(config.hidden_act), nn.LayerNorm(width, config.layer_norm_eps))
            self.word_bias = jnp.zeros(config.vocab_size, jnp.float32)
        elif self.task in ("SequenceClassification", "TokenClassification"):
            self.pooler = nn.Linear(width, width, key=next(keys)) if self.task.startswith("Sequence") else None
            self.classifier = nn.Linear(width, config.num_labels, key=next(keys))
            rate = config.classifier_dropout
            self.classifier_dropout = nn.Dropout(config.hidden_dropout_prob if rate is None else rate)
        elif self.task != "Model":
            raise ValueError(f"ofx has no head for the architectures {config.architecture}. BertModel has none at all.")

    def _positions_of(self, tokens: Array) -> Array:
        require_length(tokens, self.config.max_position_embeddings)
        return self.positions.weight[: tokens.shape[-1]]

    def _pooled(self, first: Array) -> Array:
        return jnp.tanh(self.pooler(first)) if self.pooler else first

    def encode(self, tokens: Any, attention_mask: Array | None = None, token_type_ids: Array | None = None) -> Array:
        """The features of each token, before the head."""
        tokens = jnp.asarray(tokens)
        types = self.types.weight[0] if token_type_ids is None else self.types(token_type_ids)
        x = self.dropout(self.norm(self.tokens(tokens) + self._positions_of(tokens) + types))
        for block in self.blocks:
            x = block(x, visible(attention_mask))
        return x

    def forward(self, tokens: Any, attention_mask: Array | None = None, token_type_ids: Array | None = None) -> Array:
        x = self.encode(tokens, attention_mask, token_type_ids)
        if self.task.endswith("Classification"):
            return self.classifier(self.classifier_dropout(x if self.pooler is None else self._pooled(x[..., 0, :])))
        return x if self.task == "Model" else self.tokens.attend(self.head(x)) + self.word_bias


@dataclass(frozen=True)
class RoBERTaConfig(BERTConfig):
    """The sizes are by default those of roberta-base."""

    vocab_size: Size = 50265
    max_position_embeddings: Size = 514
    type_vocab_size: Size = 1
    layer_norm_eps: Positive = 1e-5
    architecture: str = "RobertaForMaskedLM"
    pad_token_id: Count = 1


class RoBERTa(BERT):
    """A `BERT` whose positions count the tokens that are not `pad_token_id`.

    >>> model = ofx.models.RoBERTa(ofx.models.RoBERTa.Config(50, 8, 1, 2, 16), key=ofx.random.key(0)).eval()
    >>> model(jnp.array([[0, 7, 2]])).shape
    (1, 3, 50)
    """

    Config = RoBERTaConfig
    naming = Naming(
        "roberta", "RobertaForMaskedLM", "roberta",
        renames=(
            *_BODY, ("^head.0", "lm_head.dense"), ("^head.2", "lm_head.layer_norm"), ("^word_bias", "lm_head.bias"),
            ("^pooler", "classifier.dense"),
        ),
        assumed=BERT.naming.assumed,
        defaults=dict(BERT.naming.defaults, max_position_embeddings=512, type_vocab_size=2, layer_norm_eps=1e-12),
        tied={"lm_head.decoder.weight": "embeddings.word_embeddings.weight", "lm_head.decoder.bias": "lm_head.bias"},
        unused=r".*position_ids|pooler.*",
    )  # fmt: skip

    @classmethod
    def naming_for(cls, config: Any) -> Naming:
        if not config.architecture.endswith("SequenceClassification"):
            return cls.naming
        return replace(cls.naming, renames=(("^classifier", "classifier.out_proj"), *cls.naming.renames))

    def _positions_of(self, tokens: Array) -> Array:
        padding = self.config.pad_token_id
        require_length(tokens, self.config.max_position_embeddings - padding - 1)
        return self.positions(jnp.where(tokens == padding, 0, (tokens != padding).cumsum(-1)) + padding)

    def _pooled(self, first: Array) -> Array:
        return super()._pooled(self.classifier_dropout(first))


class XLMRoBERTa(RoBERTa):
    """A `RoBERTa` with published weights for a hundred languages.

    >>> ofx.models.XLMRoBERTa(ofx.models.XLMRoBERTa.Config(50, 8, 1, 2, 16), key=ofx.random.key(0)).tokens.weight.shape
    (50, 8)
    """

    naming = replace(RoBERTa.naming, model_type="xlm-roberta")
