"""Generated products and block programs are exact: in the IR's interpreter, and on a card if there is one."""

import pytest

import ofx
from tests.compiler.interpreted import CARDS, check
from tests.compiler.random_programs import seeds
from tests.compiler.tile_programs import generate_products, random_loop, random_product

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
