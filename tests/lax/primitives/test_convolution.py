"""A convolution of spread elements is computed by phases, once it is large enough."""

import random

import numpy as np
import pytest

import ofx
from ofx import lax
from ofx.lax.primitives import convolution


@pytest.mark.parametrize("seed", range(16))
def test_phases_equal_the_plain_convolution(seed, monkeypatch):
    rng, groups = random.Random(seed), 1 + seed % 2
    window, spacings = ([rng.randint(1, most) for _ in range(2)] for most in (5, 3))
    padding = [(rng.randrange(-1, 6), rng.randrange(-1, 6)) for _ in range(2)]
    numbers = np.random.default_rng(seed)
    x = numbers.integers(-3, 4, (2, 2 * groups, 7, 8)).astype(np.float32)
    w = numbers.integers(-3, 4, (3 * groups, 2, *window)).astype(np.float32)

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (1, 1 + seed // 12), padding, spacings, feature_group_count=groups)

    want = convolve(x, w)
    monkeypatch.setattr(convolution, "_WORTH_PHASES", 0)
    np.testing.assert_array_equal(ofx.jit(convolve)(x, w), want)


def test_a_large_transposed_convolution_copies_no_zeros():
    x, w = (ofx.ShapeDtypeStruct(shape, np.float32) for shape in ((8, 32, 32, 32), (4, 4, 32, 32)))
    report = ofx.explain(lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME"), target="cpu")(x, w)
    spread_patches = 4 * 8 * 64 * 64 * 4 * 4 * 32
    assert report.peak_bytes < spread_patches / 3
