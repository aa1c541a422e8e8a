import numpy as np
import pytest

import ofx
import ofx.numpy as jnp


@pytest.mark.parametrize("transform", [lambda f: f, ofx.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_long_products_with_a_vector_stay_accurate(transform, dtype):
    size = 2**20 + 5
    ones, tenths = jnp.ones(size, dtype), jnp.full((size, 2), 0.1, dtype)
    for x, y in [(ones, tenths[:, 0]), (ones, tenths), (tenths.T, ones)]:
        product = transform(jnp.matmul)(x, y)
        assert product.dtype == dtype
        np.testing.assert_allclose(product, size / 10, rtol=2e-4)
