"""Awkward dimensions are padded from one large product to the next, and the padding never shows."""

import functools
import itertools
import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.compiler.passes import padding
from ofx.compiler.passes.simplify import simplify
from ofx.compiler.planning.plan import launch_sites
from tests.compiler.interpreted import check, plan_of, staged
from tests.compiler.random_programs import seeds

# Most of these make something of zeros: a NaN, an infinity, or a number that would win a reduction.
STEPS = [
    lambda x: x + 1,
    lambda x: jnp.where(x == 0, 1, x) * 0 + x / x.shape[-1],
    lambda x: (x * x + 1) / (x * x + 1).max(-1, keepdims=True),
    lambda x: x - (-abs(x) - 1).max(-1, keepdims=True),
    lambda x: x + jnp.log(abs(x) + 1).min(-1, keepdims=True),
    lambda x: ofx.nn.softmax(x / 64),
    lambda x: ofx.nn.standardize(x),
    lambda x: x - x.mean(0),
    lambda x: jnp.roll(x, 1, -1),
    lambda x: jnp.cumsum(x, -1) / 8,
    lambda x: x.reshape(-1, x.shape[-1]).T.T.reshape(x.shape),
    lambda x: jnp.tanh(x.reshape(len(x), -1)).reshape(x.shape),
    lambda x: x * (x > 0).all(-1, keepdims=True) + x,
]


@pytest.mark.parametrize("seed", seeds(16))
def test_results_are_those_of_the_unpadded_program(seed, monkeypatch):
    monkeypatch.setattr(padding, "_LARGE_PRODUCT", 1)
    rng = random.Random(seed)
    widths = [rng.choice([41, 45]), *[rng.choice([41, 48, 50]) for _ in range(3)]]
    steps = [rng.sample(STEPS, 2) for _ in widths[1:]]

    def loss(weights, x):
        for w, (first, second) in zip(weights, steps):
            x = second(first(x @ (w / w.shape[0])))
        return (jnp.sin(x) * jnp.cos(jnp.arange(x.size)).reshape(x.shape)).sum(), x

    # Integers would tie, and rounding would then decide the gradient of a maximum.
    normal = functools.partial(np.random.default_rng(seed).standard_normal, dtype=np.float32)
    weights = [4 * normal(shape) for shape in itertools.pairwise(widths)]

    def function(x, *weights):
        return ofx.tree.leaves(ofx.grad(loss, has_aux=True)(weights, x))

    arguments = [normal((2, 43, widths[0])), *weights]
    # Some of the gradients nearly cancel, so in float32 the order of a sum would show.
    with ofx.enable_x64(True), monkeypatch.context() as doubled:
        doubled.setattr(padding, "VECTOR_BYTES", 2 * padding.VECTOR_BYTES)
        program, given = staged(function, *[x.astype(np.float64) for x in arguments])
        padded = padding.pad_dimensions(program := simplify(program))
    assert padded is not program
    for got, want in zip(padded.interpret(*given), program.interpret(*given), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-9 * np.abs(want).max(), equal_nan=False)
    if ofx.default_backend() == "gpu":
        check(function, arguments, tolerance=1e-3)


def test_a_network_of_awkward_width_copies_only_its_arguments():
    def network(x, *weights):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.sum(-1)

    def launches(width):
        shapes = [(20000, width), *[(width, width)] * 4]
        return len(list(launch_sites(plan_of(network, *[ofx.ShapeDtypeStruct(x, "bfloat16") for x in shapes]))))

    assert launches(650) <= launches(656) + 2
