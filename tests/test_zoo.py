"""Small models of each kind train, alone and on a mesh. tests/models compares them with the transformers library."""

import json

import numpy as np
import pytest

import ofx
from ofx import models, nn, optim

KEY, RNG = ofx.random.key(0), np.random.default_rng(0)
TOKENS, LABELS, IMAGES = RNG.integers(0, 20, (4, 6)), np.arange(4) % 3, RNG.standard_normal((4, 3, 16, 16), np.float32)
# Each model's settings, inputs and targets.
ZOO = {
    "GPT2": ((20, 16, 8, 1, 2), (TOKENS,), TOKENS[:, ::-1]),
    "BERT": ((20, 8, 1, 2, 8), (TOKENS,), TOKENS[:, ::-1]),
    "T5": ((20, 8, 4, 8, 1, 2), (TOKENS, TOKENS), TOKENS[:, ::-1]),
    "ViT": ((16, 8, 8, 1, 2, 8, 3), (IMAGES,), LABELS),
    "ResNet": ((4, (8,), (1,), 3), (IMAGES,), LABELS),
    "Swin": ((4, 4, (2,), (2,), 2, 3), (IMAGES,), LABELS),
    "WideAndDeep": ((20, 6, 3, 2, (8,)), (TOKENS, IMAGES[:, :, 0, 0]), LABELS % 2),
}


def small(name):
    cls = getattr(models, name)
    return cls(cls.Config(*ZOO[name][0]), key=KEY)


@pytest.mark.parametrize("name", ZOO)
def test_loss_falls_alike_alone_and_fully_sharded(name):
    optimizer, (_, inputs, targets) = optim.sgd(0.1, 0.5), ZOO[name]

    def loss(model, inputs, targets):
        logits, model = nn.call(model, *inputs, key=KEY)
        return (nn.cross_entropy if logits.ndim > 1 else nn.binary_cross_entropy_with_logits)(logits, targets), model

    def step(model, state, inputs, targets):
        (value, model), grads = ofx.value_and_grad(loss, has_aux=True)(model, inputs, targets)
        updates, state = optimizer.update(grads, state, model)
        return optim.apply_updates(model, updates), state, value

    def losses(step):
        carry = (model := small(name), optimizer.init(model))
        for _ in range(8):
            *carry, value = step(*carry, inputs, targets)
            yield float(value)

    alone = list(losses(ofx.jit(step)))
    assert alone[-1] < 0.95 * alone[0]
    mesh, rows = ofx.make_mesh((min(ofx.device_count(), 2),), ("data",)), ofx.P("data")
    specs = nn.layouts(small(name), {"weight": rows}, ofx.P()), None, rows, rows
    np.testing.assert_allclose(list(losses(ofx.shard(step, mesh, specs))), alone, rtol=2e-3)


def test_cached_generation_is_what_the_whole_model_predicts():
    model = ofx.tree.map(lambda x: 4 * x, small("GPT2")).eval()
    text = model.generate(TOKENS[:, :3], 9)
    np.testing.assert_array_equal(text[:, 3:], model(text).argmax(-1)[:, 2:-1])
    drawn = np.asarray(
        model.generate(TOKENS[:, :3], 9, key=KEY, temperature=5.0, top_k=2, eos_token_id=int(text[0, 3]))
    )
    ended = np.cumsum(drawn[:, 3:] == text[0, 3], 1) > 0
    best_two = np.argsort(model(drawn), -1)[:, 2:-1, -2:]
    assert np.where(ended, drawn[:, 3:] == text[0, 3], (drawn[:, 3:, None] == best_two).any(-1)).all()
    assert ended.any() and (drawn != text).any()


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


def test_generate_at_its_edges():
    key = ofx.random.key(0)
    model = ofx.models.GPT2(ofx.models.GPT2.Config(300, 8, 8, 1, 2), key=key)
    assert model.generate([1, 2], 2, key=key, temperature=0).tolist() == model.generate([1, 2], 2).tolist()
    assert model.generate(np.uint8([1, 2]), 2, key=key, top_k=999).dtype == np.int32
    for prompt, options, message in [
        ([1, 300], {}, "tokens from 0 to 299"),
        ([1, 2], {"attention_mask": [1, 0]}, "padded on the left"),
        ([1, 2], {"attention_mask": [1, 1, 1]}, "attention_mask of the shape"),
        ([1, 2], {"top_k": 5}, "needs a key"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.generate(prompt, 2, **options)


@pytest.mark.parametrize("text", ["", "[]"])
def test_a_damaged_config_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=r"config\.json"):
        ofx.models.from_pretrained(tmp_path)
