"""Choosing schedules by lot and not by their estimates, so that small programs reach all of them."""

import random
from contextlib import contextmanager

import pytest

from ofx import compiler
from ofx.backends.gpu import compiled_module
from ofx.backends.gpu.codegen import effort, entry, flat, staged
from ofx.compiler import estimates, staged_cost, tile_search
from tests.compiler.tile_programs import generate_products


@contextmanager
def drawn_schedules(seed):
    rng, caches = (
        random.Random(seed),
        (entry._schedule, tile_search.best_staging, estimates.of_nest, compiled_module._tiled_kernel),
    )
    with pytest.MonkeyPatch.context() as patch:
        generate_products(patch.setattr, staged=True)
        patch.setattr(compiler, "cached", lambda _, build: build())
        patch.setattr(effort, "seconds", lambda *_: rng.uniform(1e-5, 2e-5))
        patch.setattr(flat, "_FEW_POINTS", 0)
        patch.setattr(staged_cost, "seconds", lambda *_: rng.uniform(1e-5, 2e-5))
        # With only two blocks, each takes several tiles.
        patch.setattr(staged, "persistent_blocks", lambda tiles, _: min(tiles, 2))
        try:
            for cache in caches:
                cache.cache_clear()
            yield
        finally:
            for cache in caches:
                cache.cache_clear()
