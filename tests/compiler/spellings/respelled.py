"""Comparing programs before and after they are respelled."""

import numpy as np

from ofx.compiler import spellings
from ofx.compiler.passes.simplify import simplify
from ofx.compiler.planning.plan import Product, launch_sites
from ofx.compiler.spellings import rules
from ofx.kernel.tile_ir import Contraction
from tests.compiler.interpreted import nests, plan_of, staged, target_for
from tests.compiler.random_programs import seeds


def count_respelled(make, count, monkeypatch, target=None):
    """How many of the programs that `make` gives for `count` seeds are changed. Their results must not be."""
    monkeypatch.setattr(rules, "_FEWEST_MULTIPLICATIONS", 1)
    changed = 0
    for seed in seeds(count):
        program, given = staged(*make(seed))
        rewritten = spellings.respell(simple := simplify(program), target or target_for("sm_90"))
        changed += rewritten is not simple
        for got, want in zip(rewritten.interpret(*given), program.interpret(*given), strict=True):
            assert got.dtype == want.dtype
            np.testing.assert_array_equal(got.astype(float), want.astype(float), strict=True, err_msg=f"seed {seed}")
    return changed


def spoil(rng, *arrays):
    """Perhaps puts a few infinities and NaNs among their floats."""
    for x in arrays:
        for _ in range(rng.choice([0, 0, 1, 2]) if x.dtype.kind not in "iu" else 0):
            x.flat[rng.randrange(x.size)] = rng.choice([np.inf, -np.inf, np.nan])


def multiplications(function, *arguments):
    """Those of a card's matrix products."""
    plan = plan_of(function, *arguments)
    library = [step.batch * step.m * step.n * step.k for step in launch_sites(plan) if isinstance(step, Product)]
    own = [x.batch.extent * x.row.extent * x.column.extent * x.dots[0].depth.extent for x in nests(plan, Contraction)]
    return sum(library) + sum(own)
