"""Operands that a kernel would read across their lines are copied first."""

import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.compiler import cost
from tests.compiler.interpreted import check, plan_of
from tests.compiler.tile_programs import small

FUNCTIONS = [
    lambda x, y: (x * y.mT).sum(2),
    lambda x, y: (x * y.mT).max(1),
    lambda x, y: (x + y.mT - (x * y.mT).max((1, 2), keepdims=True), (x * y[0].T).sum((0, 1))),
    lambda x, y: x * y[1, ::-1].T,
    lambda x, y: (jnp.sign(x) * y[::-1].mT).sum(2) + y[:, 0],
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_turned_operands_are_exact(function, monkeypatch):
    rng = random.Random(0)
    arguments = [small(rng, shape, np.float32) for shape in ((9, 37, 41), (9, 41, 37))]
    plain = len(plan_of(function, *arguments).steps)
    monkeypatch.setattr(cost, "STREWN_CYCLES", 1e6)
    assert len(plan_of(function, *arguments).steps) > plain
    check(function, arguments, None if ofx.default_backend() == "gpu" else "sm_90")


@pytest.mark.parametrize(("function", "launches"), [(FUNCTIONS[0], 2), (lambda x, y: (x.mT * y.mT).sum(2), 1)])
def test_only_operands_that_disagree_are_turned(function, launches):
    x = ofx.ShapeDtypeStruct((64, 512, 512), np.float32)
    assert len(plan_of(function, x, x).steps) == launches
