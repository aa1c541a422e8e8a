"""Eager calls that take a short way give what the long way gives."""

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


def test_numbers_that_compare_equal_stay_apart():
    x, i = jnp.ones(2), jnp.ones(2, "int32")
    assert [np.signbit(x * zero)[0] for zero in (0.0, -0.0, 0)] == [False, True, False]
    assert [(i * one).dtype.name for one in (1, 1.0, True)] == ["int32", "float32", "int32"]
    assert (i / 2**40)[0] == 2.0**-40


def test_a_remembered_call_still_follows_the_options_and_refuses_a_deleted_array():
    x, y = jnp.ones((2, 3)), jnp.zeros(3)
    assert (x / y).sum() == np.inf
    with ofx.numpy_rank_promotion("raise"), pytest.raises(ofx.errors.ShapeError):
        x / y
    with ofx.debug_infs(), pytest.raises(FloatingPointError):
        x / y
    x.delete()
    for call in (lambda: x / y, lambda: y / x, x.sum):
        with pytest.raises(RuntimeError, match="deleted"):
            call()
