import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.backends.gpu.codegen import planes, scatter
from ofx.compiler.spellings import scatter_sums
from ofx.kernel.loop_ir import Kernel
from tests.compiler.interpreted import check, nests, plan_of
from tests.compiler.random_programs import seeds
from tests.compiler.tile_programs import small


def random_deposit(seed, setattr):
    """Several scatters into one grid, which are made to count as large."""
    setattr(scatter_sums, "_MANY_UPDATES", 1)
    setattr(planes, "MANY_POINTS", 1)
    setattr(scatter, "_MANY_UPDATES", 1 if seed % 2 else 2**17)
    rng = random.Random(seed)
    window, dtype = rng.choice([(), (), (2,), (4,)]), rng.choice([np.float32, np.int32])
    shifts = rng.sample([(a, b) for a in range(3) for b in range(-1, 3)], rng.randint(2, 10))
    is_chained, is_mapped = rng.random() < 0.5, rng.random() < 0.3

    def deposit(grid, i, j, charge):
        if not is_chained:
            return grid + sum(jnp.zeros_like(grid).at[i + a, j + b].add(charge * (a + 1)) for a, b in shifts)
        for a, b in shifts:
            grid = grid.at[i + a, j + b].add(charge * (a + 1))
        return grid

    lead = (2,) * is_mapped
    places = [small(rng, (*lead, 300), np.int32, 8) for _ in range(2)]
    arguments = [small(rng, (*lead, 7, 9, *window), dtype), *places, small(rng, (*lead, 300, *window), dtype)]
    return ofx.vmap(deposit) if is_mapped else deposit, arguments


@pytest.mark.parametrize("seed", seeds(12))
def test_scatters_that_become_one_are_exact(seed, monkeypatch):
    function, arguments = random_deposit(seed, monkeypatch.setattr)
    assert sum(bool(x.stores[0].combine) for x in nests(plan_of(function, *arguments), Kernel)) <= 2
    check(function, arguments, None if ofx.default_backend() == "gpu" else "sm_90")


def test_the_gradient_of_interpolation_is_one_scatter():
    def loss(volume, places):
        return (ofx.scipy.ndimage.map_coordinates(volume, list(places), 1) ** 2).sum()

    shapes = (ofx.ShapeDtypeStruct(shape, np.float32) for shape in ((99, 99, 99), (3, 2**20)))
    assert sum(bool(x.stores and x.stores[0].combine) for x in nests(plan_of(ofx.grad(loss), *shapes), Kernel)) == 1
