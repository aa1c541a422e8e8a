"""What every model with published weights can do."""

import json
import os
from typing import Any, ClassVar, Self

from ofx import Array, nn
from ofx.models import adapters
from ofx.models.folders import CONFIG, WEIGHTS, Source, write_folder
from ofx.models.naming import Naming


class PretrainedModel(nn.Module):
    """A model that `from_pretrained` loads, and that is saved for the `transformers` and PEFT libraries."""

    Config: ClassVar[Any]
    naming: ClassVar[Naming]
    config: Any
    # The JSON files that the model came with, as text. Saving keeps what ofx has no use for, such as names of labels.
    _published = "{}"

    @property
    def architecture(self) -> str:
        """The model's class in the `transformers` library."""
        return getattr(self.config, "architecture", self.naming.architecture)

    @classmethod
    def naming_for(cls, config: Any) -> Naming:
        """The names in a file, where they depend on the head."""
        return cls.naming

    @classmethod
    def config_for(cls, config: Any, weights: dict[str, Array]) -> Any:
        """`config`, corrected by what the weights in the file show."""
        return config

    def _json_files(self) -> dict[str, dict[str, Any]]:
        files, own = json.loads(self._published), self.config.to_json()
        settings = {**self.naming.defaults, **files.get(CONFIG, {}), **self.naming.assumed, **own}
        settings |= {"model_type": self.naming.model_type, "architectures": [self.architecture]}
        settings["dtype"] = next(iter(self.state_dict().values())).dtype.name
        if "num_labels" in own and len(settings.get("id2label") or ()) != own["num_labels"]:
            labels = [f"LABEL_{number}" for number in range(own["num_labels"])]
            settings |= {"id2label": dict(enumerate(labels)), "label2id": {name: n for n, name in enumerate(labels)}}
        for key in "architecture", "num_labels", "torch_dtype":
            settings.pop(key, None)
        return files | {CONFIG: settings}

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that `from_pretrained` and `transformers` open. Adapters are merged, and weights dequantized.

        >>> model = ofx.models.GPT2(ofx.models.GPT2.Config(50, 16, 8, 1, 2), key=ofx.random.key(0))
        >>> model.save_pretrained(folder)
        >>> ofx.models.from_pretrained(folder).config.n_embd
        8
        """
        model = nn.dequantize(nn.merge_lora(self))
        weights = self.naming_for(self.config).to_file(model.state_dict())
        weights = {self.naming.with_prefix(name, self.architecture): value for name, value in weights.items()}
        write_folder(folder, WEIGHTS, weights, model._json_files())

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Writes only the adapters from `nn.add_lora`, in a folder that `load_adapter` and PEFT open.

        >>> base = ofx.models.GPT2(ofx.models.GPT2.Config(50, 16, 8, 1, 2), key=ofx.random.key(0))
        >>> ofx.nn.add_lora(base, "qkv", r=2, key=ofx.random.key(1)).save_adapter(folder)
        >>> base.load_adapter(folder).blocks[0].qkv.lora_A.shape
        (2, 8)
        """
        adapters.save_adapter(self, folder, json.loads(self._published).get(CONFIG, {}).get("_name_or_path"))

    def load_adapter(self, name: str | os.PathLike[str], *, revision: str | None = None) -> Self:
        """A new model: this one with the LoRA adapters in a folder, or of that name on the hub."""
        return adapters.load_adapter(self, Source(name, revision))
