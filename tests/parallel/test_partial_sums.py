"""The terms of a sum stay apart only through operations that treat them as they would the total."""

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax


def one_row_each(terms, dtype):
    rows = ofx.NamedSharding(ofx.make_mesh((len(terms),), ("x",)), ofx.P("x"))
    return ofx.device_put(np.tile(np.array(terms, dtype)[:, None], 4096), rows)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_sum_is_finished_before_it_is_narrowed(dtype):
    x = one_row_each([100_001, -100_000], np.float32)
    assert ofx.jit(lambda x: x.sum(0).astype(dtype).max())(x) == 1


def test_an_integer_sum_wraps_before_a_product_widens_it():
    def total(x):
        return lax.dot(lax.reduce_sum(x, (0,)), jnp.ones(4096, np.int8), preferred_element_type=np.int32)

    assert ofx.jit(total)(one_row_each([100, 100], np.int8)) == (200 - 256) * 4096


SIXTEEN_BIT_SUMS = {
    "sum": lambda x: x.sum(0),
    "product": lambda x: x.T @ jnp.ones((len(x), 8), x.dtype),
    "scatter": lambda x: jnp.zeros_like(x[:1]).at[jnp.zeros(len(x), int)].add(x),
    "loop": lambda x: lax.fori_loop(0, 2, lambda _, total: total + (x / 2).sum(0), jnp.zeros(4096, x.dtype)),
}


@pytest.mark.parametrize("name", SIXTEEN_BIT_SUMS)
def test_sixteen_bit_terms_are_added_in_float32(name):
    terms = np.tile(np.float16([60_000, 60_000, 60_000, -60_000, -60_000, -59_968])[:, None], 4096)
    x = ofx.device_put(terms, ofx.NamedSharding(ofx.make_mesh((2,), ("x",)), ofx.P("x")))
    result = ofx.jit(SIXTEEN_BIT_SUMS[name])(x)
    assert result.dtype == np.float16
    np.testing.assert_array_equal(result, 32)


@pytest.mark.parametrize(
    "scale", [lambda x, s: x * s, lambda x, s: x / (1 / s), lambda x, s: x[:, None] @ s[None, None]]
)
def test_a_sum_is_finished_before_it_is_scaled(scale):
    x = one_row_each([2**24, 1 - 2**24], np.float32)
    np.testing.assert_allclose(ofx.jit(lambda x, s: scale(x.sum(0), s).mean())(x, np.float32(0.3)), 0.3, rtol=1e-5)
