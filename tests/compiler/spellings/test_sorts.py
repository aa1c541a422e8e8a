"""The ends of a sort are chosen without sorting, and ranks take one sort."""

import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.compiler.passes.simplify import simplify
from ofx.compiler.spellings import respell, sorts
from ofx.lax.primitives.sorting import sort_p
from tests.compiler.interpreted import check, staged, target_for
from tests.compiler.spellings.respelled import count_respelled, spoil
from tests.compiler.tile_programs import small

FUNCTIONS = [
    lambda x, k: jnp.argsort(x)[:, :k],
    lambda x, k: jnp.argsort(x)[:, 1 : k + 1],
    lambda x, k: jnp.argsort(x.T, 0)[-k:],
    lambda x, k: jnp.argsort(x)[::-1, ::-1][:, :k],
    lambda x, k: jnp.argsort(x, descending=True)[:, :k],
    lambda x, k: 1 / jnp.sort(x)[:, k],
    lambda x, k: 1 / jnp.sort(x, descending=True)[:, :k],
]


def ranks(x):
    return jnp.argsort(jnp.argsort(x, 0), 0)


def random_sort(seed):
    rng = random.Random(seed)
    x, k = small(rng, (3, 30), rng.choice([np.float32, np.float32, np.int8, np.uint32]), 2), rng.randint(1, 7)
    x = x * np.sign(small(rng, x.shape, x.dtype)) if x.dtype == np.float32 else x  # Zeros of both signs.
    spoil(rng, x, x, x)
    function = FUNCTIONS[seed % len(FUNCTIONS)]
    return lambda x: (function(x, k), ranks(x.T[1:])), x


def test_random_sorts_keep_their_ties_zeros_and_nans(monkeypatch):
    for name, value in {"_MANY": 0, "VERY_MANY": 0, "_SHORTEST_ROW": 2, "_SHARE": 1 / 2}.items():
        monkeypatch.setattr(sorts, name, value)
    assert count_respelled(random_sort, 35, monkeypatch) == 35


def sorted_elements(function):
    program = simplify(staged(function, ofx.ShapeDtypeStruct((512, 8192), np.float32))[0])
    return sum(x.inputs[0].type.size for x in respell(program, target_for("sm_90")).equations if x.primitive is sort_p)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_little_is_sorted_for_an_end(function):
    assert sorted_elements(lambda x: function(x, 10)) < 512 * 8192 / 8


def test_ranks_take_one_sort():
    assert sorted_elements(ranks) == 512 * 8192


def test_compiled_ends_and_ranks_are_exact():
    check(lambda x: (FUNCTIONS[3](x, 6), ranks(x)), [small(random.Random(0), (300, 400), np.float32, 50)])


@pytest.mark.parametrize("shape", [(1003, 70), (4001, 2, 9)])
def test_the_largest_along_a_leading_axis_keep_their_ties(shape, monkeypatch):
    monkeypatch.setattr(sorts, "_UNCACHED", 0)
    x = small(random.Random(0), shape, np.float32, 40)
    check(lambda x: ofx.lax.top_k(x, 6, axis=0), [x], "sm_90")
