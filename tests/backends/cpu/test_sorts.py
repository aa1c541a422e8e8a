"""Sorts whose keys share 32 bits with their positions, and those that just fail to."""

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp

argsort = ofx.jit(jnp.argsort)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with ofx.default_device(ofx.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("lowest", [-(2**31), -5, 2**31 - 2**22 - 1])
@pytest.mark.parametrize("span", [0, 9, 2**21 - 1, 2**21, 2**22])
def test_integers_are_ordered_stably_whatever_their_range(lowest, span):
    keys = np.random.default_rng(0).choice([0, span // 3, span], (33, 1024)) + lowest
    np.testing.assert_array_equal(argsort(keys.astype(np.int32)), np.argsort(keys, kind="stable"))


def test_integers_whose_range_overflows_are_ordered():
    keys = np.random.default_rng(0).choice(np.int32([-(2**31), 0, 2**31 - 1]), (33, 1024))
    np.testing.assert_array_equal(argsort(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize(("dtype", "length"), [("u2", 2**15), ("u2", 2**15 + 1), ("f2", 2**15), ("i1", 300)])
def test_narrow_keys_are_ordered_stably(dtype, length):
    keys = np.random.default_rng(0).integers(0, 256, (2, length * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    np.testing.assert_array_equal(argsort(keys), np.argsort(keys.astype(np.float32), kind="stable"))
    assert ("i64[" in str(ofx.explain(argsort, "cpu")(keys))) == (length > 2**15)
