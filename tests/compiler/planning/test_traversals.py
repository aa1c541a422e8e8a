"""A normalisation is one kernel that reads its array once, whichever axis it runs along."""

import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.backends.gpu.codegen.row_layout import RowLayout
from ofx.kernel.loop_ir import Kernel
from tests.compiler.interpreted import CARDS, check, nests, plan_of
from tests.compiler.random_programs import seeds
from tests.compiler.tile_programs import BF16, small


def layer_norm(x, axis):
    return (x - x.mean(axis, keepdims=True)) / jnp.sqrt(x.var(axis, keepdims=True) + 1e-5)


@pytest.mark.parametrize("normalise", [layer_norm, ofx.nn.softmax])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize(("shape", "axis"), [((700, 70_000), 0), ((64, 96, 56, 56), 1), ((70_000, 700), 1)])
def test_a_normalisation_keeps_its_lines_in_registers(normalise, dtype, shape, axis):
    (kernel,) = nests(plan_of(lambda x: normalise(x, axis), ofx.ShapeDtypeStruct(shape, dtype)), Kernel)
    layout = RowLayout(kernel, CARDS["sm_90"], None, False)
    assert layout.kept
    assert layout.storage == "registers"


@pytest.mark.parametrize("rows", [8, 600, 5000, 70_000])
def test_what_a_block_keeps_fits_its_registers(rows):
    for columns in (100, 1000, 4000, 10_000):
        x = ofx.ShapeDtypeStruct((columns, rows), np.float32)
        for kernel in nests(plan_of(lambda x: (x - x.max(0)).min(0), x), Kernel):
            if kernel.passes and (layout := RowLayout(kernel, CARDS["sm_90"], None, False)).storage == "registers":
                assert len(layout.kept) * layout.steps * layout.lane.extent * layout.threads <= 2**15
                assert len(layout.kept) * layout.steps * layout.lane.extent <= 24 or layout.threads < 1024


def random_program(seed):
    rng = random.Random(seed)
    shape = [rng.choice([12, 13]), rng.choice([5, 6]), rng.choice([1, 5]), rng.choice([16, 20])]
    axes = [rng.choice([(1,), (1,), (1,), (1, 2), (0,), (3,)]) for _ in range(3)]
    steps = [
        lambda x, y, axes: x - x.max(axes, keepdims=True),
        lambda x, y, axes: x * ((x * y).sum(axes, keepdims=True) % 3) + y,
        lambda x, y, axes: (x - x.min(axes, keepdims=True)[::-1]) % 7,
        lambda x, y, axes: (x + y[:, ::-1] - x.sum(axes, keepdims=True)).reshape(len(x), -1).reshape(x.shape) % 5,
    ]
    chosen = [rng.choice(steps) for _ in axes]

    def function(x, y):
        values = [x]
        for step, along in zip(chosen, axes):
            values.append(step(values[-1], y, along))
        return values[-1].reshape(len(x), -1), values[1], values[2].sum(axes[0])

    return function, [small(rng, shape, np.int32) for _ in range(2)]


@pytest.mark.parametrize("seed", seeds(12))
def test_random_programs_keep_their_results(seed):
    check(*random_program(seed), "small")
    check(*random_program(seed))


def test_a_large_transpose_that_is_also_reduced_gets_a_kernel_without_passes():
    def function(x):
        y = jnp.exp(x.T)
        return y, y.max(1)

    transposing, reducing = nests(plan_of(function, ofx.ShapeDtypeStruct((3000, 2000), np.float32)), Kernel)
    assert not transposing.passes
    assert not any(each.stores for each in reducing.passes)
