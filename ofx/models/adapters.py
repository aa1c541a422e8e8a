"""LoRA adapters in the files of the PEFT library."""

import math
import os
import re
from typing import Any

import ofx
from ofx import nn
from ofx.models.folders import Source, read_object, write_folder
from ofx.nn.adapting import LINEAR_KINDS
from ofx.nn.module import listed
from ofx.nn.surgery import matching_layers

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX, _FACTORS = "base_model.model.", ("lora_A", "lora_B")
# Variants that change the result, and that have no weights of their own to give them away.
_UNSUPPORTED = ("alora_invocation_tokens", "layer_replication", "use_dora", "use_qalora")


def _layer_names(model: Any, path: str) -> tuple[str, str]:
    return model.naming_for(model.config).layer_names(path, model.architecture)


def _keys(layer_name: str) -> list[str]:
    return [f"{_PREFIX}{layer_name}.{factor}.weight" for factor in _FACTORS]


def save_adapter(model: Any, folder: str | os.PathLike[str], base_name: str | None) -> None:
    layers = {
        _layer_names(model, path)[0]: each for path, each in model.named_modules() if isinstance(each, nn.LoRALinear)
    }
    if not layers:
        raise ValueError("This model has no adapters. nn.add_lora gives it some.")
    if others := [path for path in nn.trainable(model).state_dict() if not path.endswith(_FACTORS)]:
        raise ValueError(f"An adapter would leave out {listed(others)}, which are trained too. Use save_pretrained.")
    first = next(iter(layers.values()))
    rank, alpha = len(first.lora_A), first.lora_alpha
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": base_name,
        "task_type": "CAUSAL_LM" if model.architecture.endswith(("CausalLM", "LMHeadModel")) else None,
        "target_modules": list(layers),
        "fan_in_fan_out": bool(model.naming.transposed),
        "lora_dropout": first.dropout.p,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: len(each.lora_A) for name, each in layers.items() if len(each.lora_A) != rank},
        "alpha_pattern": {name: each.lora_alpha for name, each in layers.items() if each.lora_alpha != alpha},
    }
    weights = {key: x for name, each in layers.items() for key, x in zip(_keys(name), (each.lora_A, each.lora_B))}
    write_folder(folder, _WEIGHTS, weights, {_CONFIG: settings})


def load_adapter(model: Any, source: Source) -> Any:
    settings, weights = read_object(source.require(_CONFIG)), ofx.load(source.require(_WEIGHTS))
    faults = [key for key in _UNSUPPORTED if settings.get(key)]
    if settings.get("peft_type") != "LORA":
        faults.append("peft_type")
    # These starts take a part out of the base model's weights.
    if re.match("pissa|olora|corda|loftq|lora_ga", str(settings.get("init_lora_weights"))):
        faults.append("init_lora_weights")
    if faults:
        raise ValueError(f"{source.name} has {faults[0]}={settings.get(faults[0])!r}, and ofx has only plain LoRA.")
    factors: dict[str, Any] = {}
    for path in matching_layers(model, LINEAR_KINDS, "*"):
        for name in _layer_names(model, path):
            if all(key in weights for key in _keys(name)):
                factors[path] = name, *map(weights.pop, _keys(name))
    if weights:
        raise ValueError(f"{source.name} has {listed(list(weights))}, which adapt no linear layer of this model.")
    model = nn.add_lora(model, list(factors), 1, lora_dropout=settings.get("lora_dropout", 0), key=ofx.random.key(0))
    patterns, layers = settings.get("alpha_pattern") or {}, dict(model.named_modules())
    for path, (name, down, up) in factors.items():
        layer, rank = layers[path], len(down)
        if (down.shape, up.shape) != ((rank, layer.lora_A.shape[1]), (len(layer.lora_B), rank)):
            raise ValueError(f"{source.name} has factors {down.type} and {up.type}, which do not fit {path}.")
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
        layer.lora_alpha = next(alphas, settings.get("lora_alpha", 8))
        layer.lora_alpha *= math.sqrt(rank) if settings.get("use_rslora") else 1
        layer.lora_A, layer.lora_B = down.astype("float32"), up.astype("float32")
    return model
