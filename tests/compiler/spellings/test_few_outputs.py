import random

import numpy as np

import ofx
from ofx import lax
from ofx.kernel.loop_ir import Kernel
from tests.compiler.interpreted import nests, plan_of
from tests.compiler.spellings.respelled import count_respelled, spoil
from tests.compiler.tile_programs import BF16, small


def random_last_layer(seed):
    rng = random.Random(seed)
    rank, dtype, outputs = rng.randint(1, 3), rng.choice([np.float32, BF16]), rng.randint(1, 2)
    window, dilations = ([rng.randint(1, most) for _ in range(rank)] for most in (3, 2))
    x = small(rng, (rng.randint(1, 2), 73, *[rng.randint(5, 7) for _ in range(rank)]), dtype, 1)
    kernel, padding = small(rng, (outputs, 73, *window), dtype, 1), rng.choice(["SAME", "VALID"])
    spoil(rng, x, kernel)
    return lambda x, w: lax.conv_general_dilated(x, w, (1,) * rank, padding, rhs_dilation=dilations), x, kernel


def test_few_outputs_give_the_same_numbers(monkeypatch):
    with np.errstate(invalid="ignore"):
        assert count_respelled(random_last_layer, 24, monkeypatch) >= 12


def test_one_output_channel_is_a_product_and_a_sum_of_taps():
    shapes = (ofx.ShapeDtypeStruct(shape, np.float32) for shape in ((8, 64, 128, 128), (1, 64, 3, 3)))
    plan = plan_of(lambda x, w: lax.conv(x, w, (1, 1), "SAME"), *shapes)
    assert not any(nest.passes for nest in nests(plan, Kernel))
