"""`jit` follows what changes behind its back: a module that is closed over, and settings inside plain objects."""

import functools
import gc
import weakref

import pytest

import ofx
import ofx.numpy as jnp
from ofx import nn

MODEL = None


class Settings:
    offset = 0.0

    def __init__(self):
        self.gain, self.extras, self.steps = 2.0, {"shift": [0.0]}, 0

    def apply(self, x):
        return self.gain * x + self.offset + self.extras["shift"][0]


class Scale(nn.Module):
    def __init__(self):
        self.weight, self.settings = jnp.ones(1), Settings()

    def forward(self, x):
        return self.settings.apply(self.weight * x)[0] * (1 if self.training else -1)


class Trainer:
    def __init__(self, model):
        self.model = model

    def predict(self, x):
        return self.model(x)


def warm(function, *args):
    """The result, once the function has its warm path."""
    return [float(function(*args)) for _ in range(4)][-1]


def with_global(x):
    return MODEL(x)


def through_a_global(model, monkeypatch):
    monkeypatch.setitem(globals(), "MODEL", model)
    return ofx.jit(lambda x: with_global(x))


WAYS = {
    "itself": lambda model, _: ofx.jit(model),
    "closure": lambda model, _: ofx.jit(lambda x: model(x)),
    "global": through_a_global,
    "partial": lambda model, _: ofx.jit(functools.partial(Scale.forward, model)),
    "attribute": lambda model, _: ofx.jit(Trainer(model).predict),
    "inner jit": lambda model, _: ofx.jit(lambda x, inner=ofx.jit(lambda x: model(x)): inner(x)),  # noqa: B008
    "transformed": lambda model, _: ofx.jit(lambda x: ofx.checkpoint(ofx.vmap(model))(x[None])[0]),
    "argument": lambda model, _: functools.partial(ofx.jit(lambda model, x: model(x)), model),
    "static": lambda model, _: functools.partial(ofx.jit(Trainer.predict, static_argnums=0), Trainer(model)),
}


@pytest.mark.parametrize("way", WAYS)
def test_changes_to_a_module_are_followed(way, monkeypatch):
    model = Scale()
    function = WAYS[way](model, monkeypatch)
    assert warm(function, 1.0) == 2
    model.weight = jnp.full(1, 3.0)
    assert function(1.0) == warm(function, 1.0) == 6
    model.eval()
    assert function(1.0) == warm(function, 1.0) == -6
    model.settings.gain = 5.0
    assert function(1.0) == warm(function, 1.0) == -15
    model.settings.offset = 1.0
    assert function(1.0) == warm(function, 1.0) == -16
    model.settings.extras["shift"][0] = 1.0
    assert function(1.0) == -17


def test_a_module_that_takes_the_place_of_another_is_followed():
    model = Scale()
    function = ofx.jit(lambda x: model(x))
    assert warm(function, 1.0) == 2
    model = ofx.tree.map(lambda weight: 2 * weight, model)
    assert function(1.0) == 4


def test_a_static_argument_is_followed_only_in_what_the_code_names():
    traces, settings = [], Settings()

    @functools.partial(ofx.jit, static_argnums=0)
    def function(settings, x):
        traces.append(x)
        return settings.apply(x)

    assert warm(function, settings, 1.0) == 2
    settings.steps += 1
    assert warm(function, settings, 1.0) == 2 and len(traces) == 1
    settings.gain = 3.0
    assert function(settings, 1.0) == 3


def test_a_module_that_is_within_reach_but_unused_costs_no_trace():
    class Loop(Trainer):
        traces = 0

        def step(self, state):
            Loop.traces += 1
            return ofx.tree.map(lambda weight: weight + 1, state.model if hasattr(state, "model") else state)

    loop = Loop(Scale())
    step = ofx.jit(loop.step)
    for _ in range(5):
        loop.model = step(loop.model)
    assert (Loop.traces, loop.model.weight.tolist()) == (1, [6])


def test_watching_keeps_no_function_alive():
    def function(x, model=Scale()):  # noqa: B008
        return model(x)

    warm(ofx.jit(function), 1.0)
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None
