"""Compositions that are one eager operation on a GPU. On a CPU they run primitive by primitive."""

from functools import partial

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "complex64"])
def test_a_mean_is_what_it_is_under_jit(dtype):
    for shape, axis in ((3, 5), 0), ((6, 7), (1,)), ((2, 9), None), ((4, 0), 0), ((3,), ()), ((0, 2), 0):
        x = jnp.arange(np.prod(shape)).reshape(shape).astype(dtype)
        mean = partial(jnp.mean, axis=axis, keepdims=True)
        got, want = mean(x), ofx.jit(mean)(x)
        assert got.type == want.type
        np.testing.assert_allclose(*(np.asarray(y).astype(complex) for y in (got, want)), rtol=1e-6)


def test_an_option_that_changes_a_composition_is_followed():
    x = jnp.arange(4).astype("int32") > 1
    for enabled in False, True, False:
        with ofx.enable_x64(enabled):
            assert x.mean().dtype == ofx.jit(jnp.mean)(x).dtype


def test_operands_are_broadcast_on_the_device_that_is_chosen():
    x, y = jnp.arange(6.0).reshape(2, 3), jnp.arange(2.0)[:, None]
    for device in ofx.devices()[0], ofx.devices("cpu")[0]:
        with ofx.default_device(device):
            assert (x - y).device is device
            np.testing.assert_array_equal(x - y, np.asarray(x) - np.asarray(y))
            np.testing.assert_array_equal(
                jnp.maximum(x * 1j, y + 0j), np.maximum(np.asarray(x) * 1j, np.asarray(y) + 0j)
            )
