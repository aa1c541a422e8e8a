"""Generated products and block programs are exact: in the IR's interpreter, and on a card if there is one."""

import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.compiler.planning.plan import Launch, Repeat
from tests.compiler.interpreted import CARDS, check, plan_of
from tests.compiler.random_programs import seeds
from tests.compiler.tile_programs import (
    bounded,
    fuse_every_chain,
    generate_products,
    random_chain,
    random_loop,
    random_product,
    small,
)

ON_A_GPU = ofx.default_backend() == "gpu"


def card_for(seed):
    return None if ON_A_GPU else list(CARDS)[seed % len(CARDS)]


@pytest.mark.parametrize("seed", seeds(48))
def test_products_with_prologues_and_epilogues_are_exact(seed, monkeypatch):
    generate_products(monkeypatch.setattr, staged=seed % 2)
    check(*random_product(seed), card_for(seed))


@pytest.mark.parametrize("seed", seeds(18))
def test_loops_in_blocks_are_exact(seed):
    function, arguments, tolerance = random_loop(seed)
    check(function, arguments, card_for(seed), tolerance)


@pytest.mark.parametrize("seed", seeds(6))
def test_chains_in_blocks_are_exact(seed, monkeypatch):
    fuse_every_chain(monkeypatch.setattr)
    function, arguments, tolerance = random_chain(seed)
    check(function, arguments, None if ON_A_GPU else "small", tolerance)


def recurrent_network(weights, inputs):
    def cell(state, given):
        keep, new, out = jnp.split(state @ weights + given, 3, axis=1)
        state = bounded(jnp.where(keep > 0, state, new))
        return state, state * bounded(out)

    return ofx.lax.scan(cell, inputs[0, :, : len(weights)], inputs)


@pytest.mark.parametrize("length", [16, 17])
def test_a_cell_too_wide_for_a_block_is_one_launch_a_step_with_no_copy(length):
    rng = random.Random(length)
    arguments = small(rng, (256, 768), np.float32, 1), small(rng, (length, 16, 768), np.float32)
    loop = next(step for step in plan_of(recurrent_network, *arguments).steps if isinstance(step, Repeat))
    assert (loop.count, [type(step) for step in loop.body]) == (length // 2, [Launch, Launch])
    check(recurrent_network, arguments, card_for(0))


@pytest.mark.parametrize("seed", seeds(4))
def test_ragged_products_and_their_gradients_are_exact(seed, monkeypatch):
    rng = random.Random(seed)
    generate_products(monkeypatch.setattr, staged=seed % 2)
    rows, groups = rng.choice([7, 300]), rng.choice([2, 5])
    sizes = np.array([rng.choice([0, 1, rows // groups, rows // groups]) for _ in range(groups)], np.int32)

    def with_gradients(x, w, sizes):
        y, pull_back = ofx.vjp(lambda x, w: ofx.lax.ragged_dot(x, w, sizes), x, w)
        return y, pull_back(y % 3)

    arguments = small(rng, (rows, 40), np.float32), small(rng, (groups, 40, 33), np.float32), sizes
    x, w = arguments[:2]
    owners = np.repeat(np.arange(groups + 1), [*sizes, rows - sizes.sum()])
    chosen = np.eye(groups + 1, groups, dtype=np.float32)[owners]
    y = np.einsum("mg,mk,gkn->mn", chosen, x, w)
    wanted = y, np.einsum("mg,mn,gkn->mk", chosen, y % 3, w), np.einsum("mg,mk,mn->gkn", chosen, x, y % 3)
    for got, want in zip(ofx.tree.leaves(ofx.jit(with_gradients)(*arguments)), wanted, strict=True):
        np.testing.assert_array_equal(got, want)
