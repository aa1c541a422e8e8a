"""Loading and saving folders, and what is refused. `libraries/` exchanges them with other libraries."""

import dataclasses
import json

import numpy as np
import pytest

import ofx
from ofx import models

KEY = ofx.random.key(0)


def saved(folder, **changes):
    (model := models.Llama(models.Llama.Config(20, 8, 8, 1, 2), key=KEY)).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return model


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' model, and ofx has bert"),
        ({"model_type": "gpt2", "scale_attn_weights": False}, "scale_attn_weights=False"),
        ({"model_type": "gpt2", "n_layer": 1}, "no model.safetensors.*pickled"),
    ],
)
def test_what_cannot_be_loaded_is_named(settings, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        models.from_pretrained(tmp_path)


def test_a_head_that_the_settings_wrongly_call_tied_is_not_dropped(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 0}))
    ofx.save(tmp_path / "model.safetensors", {"wte.weight": np.zeros((2, 2)), "lm_head.weight": np.ones((2, 2))})
    with pytest.raises(ValueError, match=r"lm_head\.weight untied from wte\.weight"):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize("text", ["", "[]"])
def test_a_damaged_config_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=r"config\.json"):
        ofx.models.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"num_attention_heads": 0}, {"hidden_size": "8"}, {"num_key_value_heads": 3}, {"attention_dropout": 2},
        {"hidden_act": "sine"}, {"rms_norm_eps": None}, {"tie_word_embeddings": "false"}, {"id2label": 3},
        {"rope_scaling": {"rope_type": "longrope"}}, {"rope_parameters": 1}, {"quantization_config": {"bits": 4}},
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_setting_is_named_with_its_file(change, tmp_path):
    saved(tmp_path, **change)
    with pytest.raises(ValueError, match=rf"config\.json.*{next(iter(change))}"):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", [name for name in models.__all__ if hasattr(getattr(models, name), "naming")])
def test_every_setting_of_every_model_is_checked(name):
    config = getattr(models, name).Config
    assert config.from_json(json.loads(json.dumps(config().to_json()))).to_json() == config().to_json()
    for field in dataclasses.fields(config):
        with pytest.raises(ValueError, match=field.name):
            config.from_json({field.name: -1.5})


def test_weights_that_do_not_fit_are_named(tmp_path):
    for change, message in ({"num_hidden_layers": 2}, "lacks layers.1"), ({"num_hidden_layers": 0}, "has layers.0"):
        model = saved(tmp_path, **change)
        with pytest.raises(ValueError, match=message):
            models.from_pretrained(tmp_path)
    model.norm.weight = 1e5 * model.norm.weight
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"norm\.weight holds values that do not fit in float16"):
        models.from_pretrained(tmp_path, dtype="float16")


def test_each_weight_comes_from_the_file_that_the_index_names(tmp_path):
    def load(file):
        places = dict.fromkeys(weights, "rest.safetensors") | {"model.norm.weight": file}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        return models.from_pretrained(tmp_path)

    saved(tmp_path)
    weights = ofx.load((tmp_path / "model.safetensors").rename(tmp_path / "rest.safetensors"))
    ofx.save(
        tmp_path / "new" / "rest.safetensors", {"model.norm.weight": np.full(8, 7.0), "lm_head.weight": np.ones(1)}
    )
    ofx.save(tmp_path / "empty.safetensors", {})
    assert load("new/rest.safetensors").norm.weight.tolist() == [7] * 8
    for file, message in ("empty.safetensors", "lacks them"), ("../rest.safetensors", "outside"), (3, "weight_map"):
        with pytest.raises(ValueError, match=message):
            load(file)


def test_saving_keeps_the_settings_that_ofx_has_no_use_for(tmp_path):
    saved(tmp_path / "old", bos_token_id=5)
    (tmp_path / "old" / "generation_config.json").write_text('{"eos_token_id": [3, 4], "top_p": 0.9}')
    (model := models.from_pretrained(tmp_path / "old")).save_pretrained(tmp_path / "new")
    assert model.generation_config.eos_token_id == (3, 4)
    assert json.loads((tmp_path / "new" / "config.json").read_text())["bos_token_id"] == 5
    assert json.loads((tmp_path / "new" / "generation_config.json").read_text()) == {
        "eos_token_id": [3, 4],
        "top_p": 0.9,
    }


def test_an_adapter_that_would_lose_trained_weights_is_refused(tmp_path):
    model = ofx.nn.add_lora(saved(tmp_path), "q_proj", key=KEY).freeze("norm.*", frozen=False)
    with pytest.raises(ValueError, match=r"leave out norm\.weight"):
        model.save_adapter(tmp_path)
