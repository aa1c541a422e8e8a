"""Running totals, which one loop walks down if many lie side by side, and which go by vectors or chunks if not."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.backends.cpu.codegen.lanes import choose_lanes, register_lanes
from ofx.compiler.algorithms import host
from tests.backends.cpu.test_short_rows import run

SHAPES = [(1, 70, 300), (5, 33, 61), (1, 1100, 256), (7, 250, 1), (3, 101, 2), (1, 5003, 1)]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_running_totals_are_numpys(shape, reverse):
    rng, turn = np.random.default_rng(0), np.s_[:, :: -1 if reverse else 1]
    whole = rng.integers(-9, 9, shape, np.int32)
    x = whole.astype(np.float32)
    x[turn][0, :3], x[turn][0, -9, 0], x[turn][0, -20, -1] = -0.0, np.nan, np.inf
    sums, highest, products = ofx.jit(
        lambda x, whole: (lax.cumsum(x, 1, reverse), lax.cummax(x, 1, reverse), lax.cumprod(whole | 1, 1, reverse))
    )(x, whole)
    assert_array_equal(sums, np.cumsum(x[turn], 1)[turn])
    assert not np.signbit(np.asarray(sums)[turn][0, :3]).any()
    assert_array_equal(highest, np.maximum.accumulate(x[turn], 1)[turn])
    assert_array_equal(products, np.cumprod(whole[turn] | 1, 1, np.int32)[turn])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_walk_keeps_the_order_of_its_operands(reverse):
    gains, inputs = np.random.default_rng(1).integers(-4, 4, (2, 75, 260), np.int32) | 1
    expected, state = np.empty_like(inputs), 0
    for t in range(75)[:: -1 if reverse else 1]:
        expected[t] = state = gains[t] * state + inputs[t]
    scan = ofx.jit(lambda *xs: lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), xs, reverse))
    assert_array_equal(scan(gains, inputs)[1], expected)


@pytest.mark.parametrize(("dtype", "length"), [("float32", 32), ("float32", 45), ("int32", 79), ("float16", 33)])
def test_running_sums_of_rows_are_numpys(dtype, length):
    x = np.random.default_rng(0).integers(-9, 9, (1024, length)).astype(dtype)
    for reverse, turn in enumerate([np.s_[:], np.s_[:, ::-1]]):
        sums, plan = run(partial(lax.cumsum, axis=1, reverse=bool(reverse)), x)
        assert_array_equal(sums, np.cumsum(x[turn], 1, dtype)[turn])
        assert "running_sums" in [getattr(step, "name", None) for step in plan.steps]


def test_running_sums_of_a_row_neither_drift_nor_fall(monkeypatch):
    monkeypatch.setattr(host, "sums_by_vectors", lambda *_: True)
    x = np.random.default_rng(0).choice(np.float32([0, 0.1, 0.7]), 100_003)
    assert_array_equal(run(lax.cumsum, x)[0], np.cumsum(x, dtype=np.float64).astype(np.float32))


def test_a_long_walk_does_not_drift():
    x = np.full((4096, 256), 0.1, np.float32)
    assert_allclose(ofx.jit(lax.cumsum)(x), np.cumsum(x, 0, np.float64), 2e-6)


def test_a_recurrence_that_python_unrolls_takes_two_registers_a_step():
    def steps(xp, x):
        for _ in range(20):
            x = x - 0.1 * xp.sin(x)
        return x

    x = np.random.default_rng(2).standard_normal(3001, np.float32)
    result, plan = run(lambda x: steps(jnp, x), x)
    assert_allclose(result, steps(np, x), 1e-5)
    lanes, _ = choose_lanes(plan.steps[0].calls[0].kernel)
    assert lanes.width == 2 * register_lanes(4)
