"""Loading what the `transformers` library saves: a config.json beside safetensors files."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import ofx
from ofx.models.base import PretrainedModel
from ofx.models.bert import BERT, RoBERTa, XLMRoBERTa
from ofx.models.dinov2 import DINOv2
from ofx.models.folders import CONFIG, GENERATION_CONFIG, Source, read_object
from ofx.models.gemma import Gemma, Gemma2, Gemma3
from ofx.models.generation import TextGenerator
from ofx.models.gpt2 import GPT2
from ofx.models.llama import Llama
from ofx.models.mistral import Mistral, Mixtral
from ofx.models.qwen import Qwen2, Qwen3
from ofx.models.resnet import ResNet
from ofx.models.swin import Swin
from ofx.models.t5 import T5
from ofx.models.vit import ViT
from ofx.models.whisper import Whisper

_MODELS: tuple[type[PretrainedModel], ...] = (
    BERT, DINOv2, Gemma, Gemma2, Gemma3, GPT2, Llama, Mistral, Mixtral, Qwen2, Qwen3, ResNet, RoBERTa, Swin, T5, ViT,
    Whisper, XLMRoBERTa,
)  # fmt: skip
_BY_TYPE: dict[str, Any] = {model.naming.model_type: model for model in _MODELS}


def from_pretrained(name: str | os.PathLike[str], *, dtype: Any = None, revision: str | None = None) -> Any:
    """The model in a folder, or of that `name` on the Hugging Face hub, in eval mode.

    Its weights are float32, or of `dtype`. `revision` is a branch, tag or commit on the hub. A setting that the model
    does not implement, and a weight that is missing, left over or too large for `dtype`, raise `ValueError`.

    >>> ofx.models.Llama(ofx.models.Llama.Config(50, 8, 16, 1, 2), key=ofx.random.key(0)).save_pretrained(folder)
    >>> ofx.models.from_pretrained(folder, dtype="bfloat16")(jnp.array([[1, 2, 3]])).dtype.name
    'bfloat16'
    """
    source = Source(name, revision)
    settings = read_object(config_file := source.require(CONFIG))
    if (cls := _BY_TYPE.get(str(settings.get("model_type")))) is None:
        raise ValueError(f"{name} is a {settings.get('model_type')!r} model, and ofx has {', '.join(_BY_TYPE)}.")
    with _blaming(config_file):
        settings = cls.Config.translated({**cls.naming.defaults, **settings})
        config = _config(cls, settings)
    weights = {cls.naming.plain(key): value for key, value in source.weights().items()}
    config = cls.config_for(config, weights)

    def build() -> Any:
        with _blaming(config_file):
            model = cls(config, key=ofx.random.key(0))
        return model if dtype is None else model.to(dtype)

    model, published = ofx.eval_shape(build), {CONFIG: settings | {"_name_or_path": str(name)}}
    with _blaming(name):
        model.load_state_dict(cls.naming_for(config).from_file(weights, model.state_dict()))
    if isinstance(model, TextGenerator):
        if generation_file := source.find(GENERATION_CONFIG):
            settings = published[GENERATION_CONFIG] = read_object(generation_file)
        with _blaming(generation_file or config_file):
            model.generation_config = model.generation_config.from_json(settings)
    model._published = json.dumps(published)
    return model.eval()


@contextlib.contextmanager
def _blaming(culprit: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot load {culprit}. {error}") from None


def _config(cls: Any, settings: dict[str, Any]) -> Any:
    for key, value in {"quantization_config": None, **cls.naming.assumed}.items():
        if settings.get(key, value) != value:
            raise ValueError(f"It has {key}={settings[key]!r:.80}, which ofx's {cls.__name__} does not implement.")
    match settings.get("id2label"), settings.get("architectures"):
        case (dict() | None) as labels, ([str(), *_] | [] | None) as classes:
            derived = {"num_labels": len(labels or range(2))} | ({"architecture": classes[0]} if classes else {})
            return cls.Config.from_json(derived | settings)
    raise ValueError("id2label must be an object, and architectures a list of names.")
