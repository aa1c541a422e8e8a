"""Small models of each kind train, alone and on a mesh. `libraries/` compares them with the transformers library."""

import dataclasses

import numpy as np
import pytest

import ofx
from ofx import models, nn, optim

KEY, RNG = ofx.random.key(0), np.random.default_rng(0)
TOKENS, LABELS, IMAGES = RNG.integers(0, 20, (4, 6)), np.arange(4) % 3, RNG.standard_normal((4, 3, 16, 16), np.float32)
# Each model's settings, inputs and targets.
ZOO = {
    "GPT2": ((20, 16, 8, 1, 2), (TOKENS,), TOKENS[:, ::-1]),
    "Mixtral": ((20, 8, 8, 1, 2, 1), (TOKENS,), TOKENS[:, ::-1]),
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


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("GPT2", "attn_pdrop"),
        ("GPT2", "embd_pdrop"),
        ("BERT", "attention_probs_dropout_prob"),
        ("ViT", "attention_probs_dropout_prob"),
        ("Mixtral", "attention_dropout"),
        ("Swin", "attention_probs_dropout_prob"),
        ("Swin", "hidden_dropout_prob"),
        ("Swin", "drop_path_rate"),
    ],
)
def test_each_rate_in_a_config_acts_in_training_alone(name, setting):
    cls, (sizes, inputs, _) = getattr(models, name), ZOO[name]
    off = {field.name: 0.0 for field in dataclasses.fields(cls.Config) if "drop" in field.name}
    plain, rarely, often = (cls(cls.Config(*sizes, **off | {setting: rate}), key=KEY) for rate in (0.0, 1e-9, 0.5))
    np.testing.assert_allclose(nn.call(rarely, *inputs, key=KEY)[0], want := plain(*inputs), atol=1e-5)
    assert abs(nn.call(often, *inputs, key=KEY)[0] - want).max() > 1e-4
    np.testing.assert_array_equal(often.eval()(*inputs), want)


def test_t5_in_float16_has_room_for_large_sums():
    model = small("T5").eval()
    block = model.encoder.blocks[0]
    block.up.weight, block.down.weight = 1000 * block.up.weight, 1000 * block.down.weight
    want = model(TOKENS)
    np.testing.assert_allclose(model.to("float16")(TOKENS).astype("float32"), want, atol=0.05)
