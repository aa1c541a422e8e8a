import jax
import numpy as np
import pytest

import ofx

IMAGE = np.random.default_rng(0).normal(size=(5, 9, 2)).astype(np.float32)


@pytest.mark.parametrize("method", ["nearest", "bilinear", "lanczos3", "cubic", "bicubic-pytorch", "area"])
def test_resizing_is_that_of_jax(method):
    antialias = method not in ("cubic", "bicubic-pytorch")
    got, want = (library.image.resize(IMAGE, (12, 4, 2), method, antialias) for library in (ofx, jax))
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "antialias"),
    [("nearest", True), ("bilinear", True), ("lanczos3", False), ("bicubic-pytorch", False), ("area", True)],
)
def test_simple_ratios_give_what_all_the_weights_give(method, antialias):
    x = np.random.default_rng(0).normal(size=(12, 6, 1)).astype(np.float32)
    for shape in ((24, 18, 3), (6, 2, 1), (18, 4, 2)):
        if method == "nearest":
            want = jax.image.resize(x, shape, method)
        else:
            scales = np.float32(shape) / np.float32(x.shape)
            want = ofx.image.scale_and_translate(x, shape, (0, 1, 2), scales, np.zeros(3), method, antialias)
        np.testing.assert_allclose(ofx.image.resize(x, shape, method, antialias), want, atol=2e-5)


def test_gradient_in_the_translation_is_that_of_jax():
    def slope(library):
        def total(shift):
            moved = library.image.scale_and_translate(IMAGE, (6, 6, 2), (0, 1), np.array([1.3, 0.6]), shift, "lanczos5")
            return (moved**2).sum()

        return library.jit(library.grad(total))(np.array([1.1, -0.7]))

    np.testing.assert_allclose(slope(ofx), slope(jax), rtol=1e-4)
