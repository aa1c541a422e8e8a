"""Sorts, top-k and scans: their results on the default device, and their launches on cards that are absent."""

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from tests.backends.gpu.algorithm_programs import CASES, affine, check
from tests.compiler import interpreted


@pytest.mark.parametrize("name", CASES)
def test_compiled_result_is_numpys(name):
    check(CASES[name])


@pytest.mark.parametrize(
    "name", ["lanes_down_columns", "radix_with_payload", "block_of_two_keys", "radix", "scan_of_narrow_lines"]
)
def test_eager_result_is_numpys(name):
    check(CASES[name], lambda function: function)


def recurrence(x):
    return lax.associative_scan(affine, (jnp.tanh(x), x))[1]


# The function, the shape of its argument, the most launches, and the most memory as a multiple of that argument.
COUNTS = {
    "long argsort": (jnp.argsort, (16_000_000,), 12, 6.1),
    "sort of long rows": (jnp.sort, (64, 128_256), 8, 4.1),
    "argsort of short rows": (jnp.argsort, (2000, 5000), 1, 2),
    "top_k": (lambda x: lax.top_k(2 * x, 50), (64, 128_256), 8, 1.1),
    "median": (jnp.median, (2**23,), 14, 1.1),
    "long sum": (jnp.cumsum, (2**24,), 2, 2.1),
    "recurrence": (recurrence, (256, 65536), 1, 2),
    "gradient of a recurrence": (ofx.grad(lambda x: recurrence(x).sum()), (256, 65536), 4, 5),
}


@pytest.mark.parametrize("name", COUNTS)
def test_few_launches_and_little_memory(name):
    pytest.importorskip("cuda.bindings.nvrtc")
    function, shape, launches, copies = COUNTS[name]
    report = ofx.explain(function, target="sm_90")(ofx.ShapeDtypeStruct(shape, np.float32))
    assert report.launches <= launches
    assert report.peak_bytes <= copies * 4 * np.prod(shape)


def test_a_loop_that_sorts_and_scans_can_run_in_one_kernel(monkeypatch):
    def loop(x):
        return lax.fori_loop(0, 3, lambda _, x: lax.cumsum(jnp.sort(x) + jnp.argsort(x), 1) % 101, x)

    monkeypatch.setattr("ofx.compiler.estimates.of_steps", lambda *_: np.inf)
    x = np.random.default_rng(0).integers(100, size=(6, 20), dtype=np.int32)
    assert len(interpreted.plan_of(loop, x, card="small").steps) == 1
    interpreted.check(loop, [x], "small", 0)


def test_quantiles_of_long_rows_and_their_gradient():
    x, fractions = np.random.default_rng(0).standard_normal((2, 9000), np.float32), np.float32([0, 0.3, 1])
    x[1, ::7] = np.nan
    found = ofx.jit(ofx.vmap(lambda q: jnp.nanquantile(x, q, 1)))(fractions)
    np.testing.assert_allclose(found, np.nanquantile(x, fractions, 1), rtol=1e-4)
    assert set(np.flatnonzero(ofx.jit(ofx.grad(jnp.median))(x[0]))) == set(np.argsort(x[0])[4499:4501])
