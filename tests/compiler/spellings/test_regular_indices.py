"""Indices that run in order, or in windows, are not read from memory, and their gradients scatter nothing."""

import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.compiler.spellings import regular_indices
from ofx.core.ir.index import Dynamic
from ofx.kernel.loop_ir import Kernel
from tests.compiler.interpreted import nests, plan_of
from tests.compiler.spellings.respelled import count_respelled, spoil
from tests.compiler.tile_programs import BF16, small


def random_indexing(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 3]) for _ in range(rng.randint(1, 3))]
    shape[axis := rng.randrange(len(shape))] = size = rng.choice([12, 90])
    shift, stride, dilation, width = (
        rng.randint(-3, 3),
        rng.choice([1, 2, 5]),
        rng.choice([1, 1, 2]),
        rng.choice([2, 20]),
    )
    count = max((size - width * dilation) // stride, 2)
    indices = [
        lambda: (jnp.arange(size) + shift) % size,
        lambda: jnp.arange(size - 2) + shift,
        lambda: jnp.arange(size).clip(1, size - 2),
        lambda: jnp.arange(size) * 5 % size,
        lambda: stride * jnp.arange(count)[:, None] + dilation * jnp.arange(width) + abs(shift),
        lambda: stride * jnp.arange(count)[:, None] + jnp.arange(width) + shift,
    ]
    chosen = rng.choices(indices, k=2)

    def function(x):
        ys, pull = ofx.vjp(lambda x: [x[(*[slice(None)] * axis, index())] for index in chosen], x)
        return ys, pull(ys)

    spoil(rng, x := small(rng, shape, rng.choice([np.float32, BF16])))
    return function, x


def test_random_indexing_keeps_its_results(monkeypatch):
    monkeypatch.setattr(regular_indices, "_MANY_PICKED", 1)
    assert count_respelled(random_indexing, 50, monkeypatch) >= 35


def neighbours(u):
    j = jnp.arange(u.shape[1])
    return u[:, (j + 1) % len(j)] * u[:, j - 1]


def frames(audio):
    return audio[:, 240 * jnp.arange(80)[:, None] + jnp.arange(1024)]


@pytest.mark.parametrize("function", [neighbours, frames])
def test_no_address_depends_on_data(function):
    plan = plan_of(ofx.grad(lambda x: jnp.sin(function(x)).sum()), ofx.ShapeDtypeStruct((64, 20_000), np.float32))
    assert not any(isinstance(node, Dynamic) for kernel in nests(plan, Kernel) for node in kernel.nodes)
