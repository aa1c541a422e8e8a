"""Chains whose intermediates dwarf their ends run in chunks, and give the same numbers."""

import dataclasses
import random

import numpy as np
import pytest

import ofx
from ofx import compiler, lax
from ofx.backends.cpu import compiled_module
from tests.compiler.interpreted import staged
from tests.compiler.tile_programs import small

pytestmark = pytest.mark.skipif(ofx.default_backend() != "cpu", reason="its sizes are those at which a CPU cuts")


CHAINS = {
    "best scores": (lambda q, x: lax.top_k(q @ x.T, 3), [(840, 8), (5003, 8)], [np.float32] * 2),
    "gradient of a square": (
        ofx.grad(lambda q, k: (ofx.nn.relu(q @ k.T) @ k).sum(), (0, 1)),
        [(2100, 8), (2002, 8)],
        [np.float32] * 2,
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_in_chunks_is_exact_and_takes_less_memory(name):
    function, shapes, types = CHAINS[name]
    arguments = [small(random.Random(at), *pair, 1) for at, pair in enumerate(zip(shapes, types))]
    (program, given), target = staged(function, *arguments), compiled_module.target()
    whole = compiler.lower(program, dataclasses.replace(target, largest_intermediate=2**60))
    assert 2 * compiler.lower(program, target).arena_bytes < whole.arena_bytes
    for got, want in zip(ofx.tree.leaves(ofx.jit(function)(*arguments)), program.interpret(*given), strict=True):
        np.testing.assert_array_equal(got, want)
