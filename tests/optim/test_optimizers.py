"""The optimizers against their definitions in NumPy. tests/models/libraries mixes them with Optax's."""

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import optim

START, GRADS = np.float32([1, -2, 0.5]), np.random.default_rng(0).standard_normal((6, 3), np.float32)


def trained(optimizer, grads=GRADS, start=START):
    @ofx.jit
    def step(params, state, g):
        updates, state = optimizer.update({"w": g}, state, params)
        return optim.apply_updates(params, updates), state

    params = {"w": jnp.asarray(start)}
    state = optimizer.init(params)
    for g in grads:
        params, state = step(params, state, g)
    return np.asarray(params["w"])


def by_definition(decay=0.0, trust=False, eps=1e-8):
    w, m, v = START.astype(float), 0, 0
    for t, g in enumerate(GRADS, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        step = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + eps) + decay * w
        w = w - 0.1 * step * (np.linalg.norm(w) / np.linalg.norm(step) if trust else 1)
    return w


@pytest.mark.parametrize(
    ("optimizer", "want"),
    [
        (optim.sgd(0.1), START - 0.1 * GRADS.sum(0)),
        (optim.sgd(0.1, 0.5), START - 0.1 * (2 - 0.5 ** np.arange(5, -1, -1)) @ GRADS),
        (optim.sgd(0.1, 0.5, nesterov=True), START - 0.1 * (2 - 0.5 ** np.arange(6, 0, -1)) @ GRADS),
        (optim.sgd(optim.linear_decay(1.0, 4)), START - np.array([1, 0.75, 0.5, 0.25, 0, 0]) @ GRADS),
        (optim.adam(0.1), by_definition()),
        (optim.adamw(0.1, weight_decay=0.3), by_definition(0.3)),
        (optim.adamw(0.1, weight_decay=0.3, mask=lambda params: {"w": False}), by_definition()),
        (optim.lamb(0.1, weight_decay=0.3), by_definition(0.3, trust=True, eps=1e-6)),
        (optim.chain(optim.clip(0.5), optim.sgd(1)), START - GRADS.clip(-0.5, 0.5).sum(0)),
        (
            optim.chain(optim.clip_by_global_norm(1.0), optim.sgd(1)),
            START - sum(g / max(np.linalg.norm(g), 1) for g in GRADS),
        ),
    ],
)
def test_steps_follow_the_definition(optimizer, want):
    np.testing.assert_allclose(trained(optimizer), want, rtol=1e-5, atol=1e-6)


def test_accumulation_is_a_step_on_the_mean():
    want = trained(optim.adam(0.1), GRADS.reshape(2, 3, 3).mean(1))
    np.testing.assert_allclose(trained(optim.accumulate(optim.adam(0.1), 3), [*GRADS, GRADS[0]]), want, rtol=1e-5)


def test_a_step_that_is_not_finite_leaves_no_trace():
    grads = np.insert(GRADS, 2, np.inf, 0)
    np.testing.assert_allclose(trained(optim.skip_nonfinite(optim.adam(0.1)), grads), by_definition(), rtol=1e-5)


def test_master_weights_keep_steps_that_bfloat16_loses():
    ones = np.ones((100, 1), jnp.bfloat16)
    assert trained(optim.sgd(1e-3), ones, ones[0]) == 1
    assert trained(optim.with_master_weights(optim.sgd(1e-3)), ones, ones[0]) == np.array(0.9, jnp.bfloat16)


@pytest.mark.parametrize("decay", [optim.cosine_decay(2.0, 900, 0.2), optim.exponential_decay(2.0, 900, 0.1)])
def test_warm_up_meets_decay_without_a_jump(decay):
    rates = np.asarray(optim.with_warmup(decay, 100)(jnp.arange(1001)))
    np.testing.assert_allclose(rates[[0, 50, 100, 1000]], [0, 1, 2, 0.2], rtol=1e-5)
    assert abs(np.diff(rates)).max() < 0.0201


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.adamw(0.1, weight_decay=0.5),
        optim.lamb(0.1, weight_decay=0.5),
        optim.with_master_weights(optim.sgd(0.1, 0.9, weight_decay=0.5)),
        optim.clip_by_global_norm(1.0),
    ],
)
def test_weights_frozen_midway_get_updates_of_zero_and_do_not_count(optimizer):
    model = ofx.nn.Linear(2, 2, key=ofx.random.key(0))
    state = optimizer.update(model, optimizer.init(model), model)[1]
    model.freeze("weight")
    small, large = (ofx.tree.map(lambda x, by=by: x * (by if x.ndim == 2 else 1), model) for by in (1, 100))
    first, second = (optimizer.update(grads, state, model)[0] for grads in (small, large))
    assert not first.weight.any() and first.bias.all() and (first.bias == second.bias).all()
