"""The files of a model, in a folder or on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

import ofx
from ofx import Array
from ofx.nn.module import listed
from ofx.storage.files import replacing
from ofx.storage.loading import load_entries
from ofx.storage.saving import save_with_metadata

CONFIG, GENERATION_CONFIG, WEIGHTS = "config.json", "generation_config.json", "model.safetensors"
_INDEX = f"{WEIGHTS}.index.json"


class Source:
    """A folder, or a repository on the hub, whose files are downloaded as they are asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self._revision, self._folder = name, revision, Path(name).expanduser()
        self._hub: Any = None
        # Why the hub could not be asked about a file that the cache lacks.
        self._unreachable: Exception | None = None
        if self._folder.is_dir():
            return
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)):
            raise FileNotFoundError(f"{name} is neither a folder nor a name on the hub, such as openai-community/gpt2.")
        try:
            import huggingface_hub
        except ImportError:
            raise ImportError(f"{name} is no folder, and downloading it needs ofx's `models` extra.") from None
        self._hub = huggingface_hub

    def find(self, file: str) -> Path | None:
        if self._hub is None:
            return self._folder / file if (self._folder / file).is_file() else None
        try:
            return Path(self._hub.hf_hub_download(self.name, file, revision=self._revision))
        except self._hub.errors.LocalEntryNotFoundError as error:
            self._unreachable = error
        except self._hub.errors.EntryNotFoundError:
            pass
        return None

    def require(self, file: str, advice: str = "") -> Path:
        if (path := self.find(file)) is None:
            raise self._absent(file, advice)
        return path

    def _absent(self, file: str, advice: str) -> Exception:
        if self._unreachable:
            return FileNotFoundError(f"The cache has no {file} of {self.name}. {self._unreachable}")
        return FileNotFoundError(f"{self.name} has no {file}. {advice}".strip())

    def weights(self) -> dict[str, Array]:
        """Those of the one file, or else each from the file that the index names."""
        if (whole := self.find(WEIGHTS)) is not None:
            return ofx.load(whole)
        if (index := self.find(_INDEX)) is None:
            raise self._absent(WEIGHTS, "ofx does not load pickled weights, which can run code.")
        places, weights = read_object(index).get("weight_map"), dict[str, Array]()
        if not (isinstance(places, dict) and all(isinstance(file, str) for file in places.values())):
            raise ValueError(f"{index} needs a weight_map from the name of each weight to that of its file.")
        for file in dict.fromkeys(places.values()):
            if (written := PureWindowsPath(file)).anchor or ".." in written.parts:  # It reads both kinds of slash.
                raise ValueError(f"{index} names {file}, which is outside the model's folder.")
            names = {name for name, place in places.items() if place == file}
            weights |= load_entries(self.require(file), names)
            if missing := sorted(names - weights.keys()):
                raise ValueError(f"{index} puts {listed(missing)} in {file}, which lacks them.")
        return weights


def read_object(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file} holds a {type(value).__name__}, where an object is needed.")
    return value


def write_folder(
    folder: str | os.PathLike[str], name: str, weights: dict[str, Array], objects: dict[str, dict[str, Any]]
) -> None:
    """Writes the weights as `name`, and then JSON files. Each replaces an old one only once it is whole."""
    texts = {file: json.dumps(value, indent=2, sort_keys=True, default=_plain) for file, value in objects.items()}
    save_with_metadata(Path(folder, name), weights, {"format": "pt"})
    for file, text in texts.items():
        with replacing(Path(folder, file)) as stream:
            stream.write(f"{text}\n".encode())


def _plain(number: Any) -> Any:
    return number.item()
