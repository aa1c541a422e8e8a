"""How the files of the `transformers` library name an architecture's weights and settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ofx.numpy as jnp
from ofx import Array
from ofx.nn.module import listed

# In a name, the place of the index along a weight's first axis, for files that hold each slice apart.
EACH = "{each}"

VISION_LAYERS = (
    (r"attention\.\w+\.(q|k|v)(uery|ey|alue)$", r"attention.\1_proj"), ("attention.output.dense", "attention.o_proj"),
    ("intermediate.dense", "mlp.fc1"), ("output.dense", "mlp.fc2"),
)  # fmt: skip


def _renamed(name: str, substitutions: Sequence[tuple[str, str]]) -> str:
    for pattern, replacement in substitutions:
        name = re.sub(pattern, replacement, name)
    return name


@dataclass(frozen=True)
class Naming:
    model_type: str
    architecture: str
    # What the names of the body begin with, in a file that has a head.
    prefix: str
    # Substitutions, made in turn, from a path in the model to a name in the file, without the prefix.
    renames: Sequence[tuple[str, str]] = ()
    # The settings for which the model implements one value, and the library's defaults where the config has others.
    assumed: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Weights that a file may hold twice: by the name of each copy, that of the one which the model keeps.
    tied: Mapping[str, str] = field(default_factory=dict)
    # Patterns of the names that the model may do without, and of those of matrices stored the other way round.
    unused: str = ""
    transposed: str = ""
    # Substitutions from a name in the file to that of the layer in version 5 of the library, which PEFT goes by.
    layer_renames: Sequence[tuple[str, str]] = ()

    def name_of(self, path: str) -> str:
        return _renamed(path, self.renames)

    def layer_names(self, path: str, architecture: str) -> tuple[str, str]:
        """The name of a layer in today's library, and in files and earlier versions."""
        name = self.with_prefix(self.name_of(f"{path}.weight").removesuffix(".weight"), architecture)
        return _renamed(name, self.layer_renames), name

    def with_prefix(self, name: str, architecture: str) -> str:
        is_bare = not self.prefix or (architecture.endswith("Model") and "Head" not in architecture)
        return name if is_bare or re.match(r"(lm_head|cls|classifier)\b", name) else f"{self.prefix}.{name}"

    def plain(self, name: str) -> str:
        """A name without the prefix, and in today's spelling."""
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name.removeprefix(f"{self.prefix}.")))

    def to_file(self, state: Mapping[str, Array]) -> dict[str, Array]:
        named: dict[str, Array] = {}
        for path, value in state.items():
            if EACH in (name := self.name_of(path)):
                named |= {name.format(each=index): part for index, part in enumerate(value)}
            else:
                named[name] = value.T if re.fullmatch(self.transposed, name) else value
        # PyTorch's batch norms count their steps, which makes no difference to them.
        counters = [name.replace("running_var", "num_batches_tracked") for name in named if "running_var" in name]
        return named | dict.fromkeys(counters, jnp.zeros((), jnp.int64))

    def from_file(self, weights: dict[str, Array], like: Mapping[str, Any]) -> dict[str, Array]:
        """The weights by the paths of `like`. Anything missing or left over, copies and spares apart, is an error."""
        names = {path: self.name_of(path) for path in like}
        parts = {
            path: [name.format(each=index) for index in range(like[path].shape[0])] if EACH in name else [name]
            for path, name in names.items()
        }
        needed, weights = {name for each in parts.values() for name in each}, dict(weights)
        for copy, kept in self.tied.items():
            if copy in weights and copy not in needed:
                if differ(weights, copy, kept):
                    raise ValueError(f"It has {copy} untied from {kept}, which its settings or ofx's model tie.")
                weights.setdefault(kept, weights.pop(copy))
        if missing := sorted(needed - weights.keys()):
            raise ValueError(f"It lacks {listed(missing)}, which its settings call for.")
        if unknown := [name for name in weights if name not in needed and not re.fullmatch(self.unused, name)]:
            raise ValueError(f"It has {listed(unknown)}, for which its settings leave no place.")

        def assembled(name: str, values: list[Array]) -> Array:
            return (
                jnp.stack(values) if EACH in name else values[0].T if re.fullmatch(self.transposed, name) else values[0]
            )

        return {path: assembled(name, [weights.pop(part) for part in parts[path]]) for path, name in names.items()}


def differ(weights: Mapping[str, Array], first: str, second: str) -> bool:
    return first in weights and second in weights and not jnp.array_equal(weights[first], weights[second])
