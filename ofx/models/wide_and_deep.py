"""Wide & Deep (Cheng et al., 2016): a linear model that memorises beside a network that generalises."""

import itertools
from dataclasses import dataclass

import ofx
import ofx.numpy as jnp
from ofx import Array, nn
from ofx.models.parts import embedding, keys_from


@dataclass(frozen=True)
class WideAndDeepConfig:
    """The sizes of the model. `vocab_size` counts the categories of all fields, which are numbered together."""

    vocab_size: int = 100_000
    num_sparse_fields: int = 26
    num_dense_fields: int = 13
    embedding_size: int = 16
    hidden_sizes: tuple[int, ...] = (1024, 512, 256)
    dropout: float = 0.0


class WideAndDeep(nn.Module):
    """`model(categories, numbers)` gives the logit of a click for each row.

    `crosses` are more categories, such as hashed pairs, for the wide part alone. Split the two tables by rows to
    spread them over a mesh.

    >>> model = ofx.models.WideAndDeep(ofx.models.WideAndDeep.Config(20, 2, 3, 4, (8,)), key=ofx.random.key(0))
    >>> model(jnp.array([[1, 12]]), jnp.ones((1, 3))).shape
    (1,)
    """

    Config = WideAndDeepConfig

    def __init__(self, config: WideAndDeepConfig = WideAndDeepConfig(), *, key: Array) -> None:
        keys = keys_from(key)
        self.wide = embedding(config.vocab_size, 1, keys)
        self.deep = embedding(config.vocab_size, config.embedding_size, keys)
        widths = [config.num_sparse_fields * config.embedding_size + config.num_dense_fields, *config.hidden_sizes]
        self.layers = [nn.Linear(*pair, key=next(keys)) for pair in itertools.pairwise(widths)]
        self.head, self.dropout = nn.Linear(widths[-1], 1, key=next(keys)), nn.Dropout(config.dropout)
        self.config = config

    def forward(self, categories: Array, numbers: Array, crosses: Array | None = None) -> Array:
        x = jnp.concatenate([ofx.lax.collapse(self.deep(categories), -2), numbers], -1)
        for layer in self.layers:
            x = self.dropout(nn.relu(layer(x)))
        memorised = self.wide(categories if crosses is None else jnp.concatenate([categories, crosses], -1))
        return (self.head(x) + memorised.sum(-2))[..., 0]
