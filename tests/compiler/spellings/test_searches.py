"""A search along long lines reads them once."""

import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.compiler.estimates import bytes_moved
from ofx.compiler.spellings import searches
from ofx.kernel.loop_ir import Kernel
from tests.compiler.interpreted import check, nests, plan_of
from tests.compiler.random_programs import seeds
from tests.compiler.spellings.respelled import count_respelled, spoil
from tests.compiler.tile_programs import BF16, small


@pytest.fixture
def all_are_long(monkeypatch):
    monkeypatch.setattr(searches, "_KEPT_BYTES", 0)
    monkeypatch.setattr(searches, "_CACHED_BYTES", 0)


def random_search(seed):
    rng = random.Random(seed)
    shape = [rng.choice([2, 3, 17]) for _ in range(rng.randrange(3))]
    shape.insert(axis := rng.randint(0, len(shape)), rng.choice([5, 64, 131]))
    dtype = rng.choice([np.float32, np.float32, BF16, np.int8, np.uint32, np.bool_])
    x = small(rng, shape, np.float32, rng.choice([1, 40])).clip(0 if dtype is np.uint32 else -99).astype(dtype)
    if dtype in (np.float32, BF16):
        spoil(rng, x, x, x)
        x[...] = rng.choice([x, x, x, -np.inf, np.inf])
    search, extreme = rng.choice([(jnp.argmax, jnp.max), (jnp.argmin, jnp.min)])
    return lambda x: (search(x, axis), extreme(x, axis)), x


def test_random_searches_keep_their_ties_and_nans(all_are_long, monkeypatch):
    assert count_respelled(random_search, 60, monkeypatch) == len(seeds(60))


@pytest.mark.parametrize("seed", seeds(4))
def test_their_kernels_are_exact(seed, all_are_long):
    function, x = random_search(seed)
    check(function, [x], has_nan=True)


def test_a_search_that_ignores_nans_stays_as_it_is(all_are_long, monkeypatch):
    def search(x):
        return jnp.where(x == x.max(), jnp.arange(131), 130).min()

    assert count_respelled(lambda seed: (search, np.full(131, np.nan, np.float32)), 1, monkeypatch) == 0


def test_places_may_be_counted_in_floats(all_are_long):
    check(lambda x: jnp.where(x == x.max(), ofx.lax.iota(np.float32, 131), 130).min(), [np.arange(131) % 77])


@pytest.mark.parametrize(("shape", "axis"), [((10168, 3300), 0), ((256, 151936), 1), ((33000001,), 0)])
def test_a_large_array_is_read_once(shape, axis):
    x = ofx.ShapeDtypeStruct(shape, np.float32)
    kernels = nests(plan_of(lambda x: x.argmax(axis), x), Kernel)
    assert sum(bytes_moved(kernel.nodes) * max(len(kernel.passes), 1) for kernel in kernels) < 1.1 * 4 * x.size


def test_a_table_of_distances_takes_no_memory():
    points = ofx.ShapeDtypeStruct((10**6, 3), np.float32)
    assert plan_of(lambda x, y: ((x[:, None] - y) ** 2).sum(-1).argmin(0), points, points).arena_bytes < 2**24
