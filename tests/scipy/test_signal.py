"""`signal`, `ndimage` and `optimize` against SciPy."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.optimize
import scipy.signal

import ofx
import ofx.numpy as jnp
from ofx.scipy import ndimage, optimize, signal

RNG = np.random.default_rng(0)
X, Y, LONG = RNG.normal(size=(5, 6)), RNG.normal(size=(2, 3)), RNG.normal(size=(2, 101, 3))
SPECTRA = RNG.normal(size=(9, 2, 7)) * (1 + 2j)


@pytest.fixture(autouse=True)
def x64():
    with ofx.enable_x64(True):
        yield


def check(name, *args, **options):
    got, want = (ofx.tree.leaves(getattr(library, name)(*args, **options)) for library in (signal, scipy.signal))
    for ours, theirs in zip(got, want, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=1e-10)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolutions(mode):
    for name in ("convolve", "correlate", "convolve2d", "correlate2d", "fftconvolve"):
        check(name, X, Y * 1j, mode)
        check(name, Y, X, mode)
    check("fftconvolve", X[:2], Y[:1], mode, axes=1)
    check("convolve2d", X, Y, mode, "symm")
    check("correlate2d", X, Y, mode, "fill", 2.0)


@pytest.mark.parametrize("options", [{}, {"nfft": 21, "noverlap": 3, "detrend": "linear"}, {"return_onesided": False}])
def test_spectra(options):
    for boundary in (None, "zeros", "odd"):
        check("stft", LONG, 2.0, nperseg=15, axis=1, boundary=boundary, **options)
    check("welch", LONG, 2.0, ("tukey", 0.3), 16, axis=1, average="median", **options)
    check("csd", LONG[0, :, 0], LONG[1, :80, 0], nperseg=16, scaling="spectrum", **options)


def test_inverse_transform_and_trends():
    check("istft", SPECTRA[:, 0], 2.0)
    check("istft", SPECTRA[:, 0], nperseg=7, nfft=9, input_onesided=False, window="hamming", boundary=False)
    want = scipy.signal.istft(SPECTRA, freq_axis=0)[1]
    np.testing.assert_allclose(signal.istft(SPECTRA, freq_axis=0)[1], want, atol=1e-10)
    check("detrend", LONG, 1, bp=[1, 40])


@pytest.mark.parametrize("mode", ["constant", "nearest", "wrap", "mirror", "reflect"])
@pytest.mark.parametrize("order", [0, 1])
def test_reading_between_elements(order, mode):
    places, theirs = RNG.uniform(-9, 14, (2, 60)), f"grid-{mode}" if mode in ("constant", "wrap") else mode
    want = scipy.ndimage.map_coordinates(X, places, order=order, mode=theirs, cval=3)
    np.testing.assert_allclose(ndimage.map_coordinates(X, places, order, mode, 3), want, atol=1e-12)


@pytest.mark.parametrize("mode", ["constant", "nearest", "mirror"])
def test_interpolation_has_jaxs_derivatives(mode):
    jax = pytest.importorskip("jax")
    arguments = np.float32(X), RNG.uniform(-3, 9, (2, 30)).astype(np.float32), np.float32(2)

    def derivatives(lib):
        def loss(x, places, filler):
            return (lib.scipy.ndimage.map_coordinates(x, list(places), 1, mode) * filler).sum() ** 2

        return *lib.grad(loss, (0, 1, 2))(*arguments), lib.jacfwd(lib.grad(loss, 1))(*arguments)

    for got, want in zip(derivatives(ofx), derivatives(jax), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4 * np.abs(want).max())


def test_a_point_outside_passes_nothing_back_to_the_edge():
    gradient = ofx.grad(lambda x: (ndimage.map_coordinates(x, [np.float32([0.5, 7])], 1, cval=np.nan) ** 2).sum())
    np.testing.assert_array_equal(gradient(np.float32([1, 3, 5])), [2, 2, 0])


@pytest.mark.parametrize("order", [0, 1])
def test_an_infinite_tangent_stays_on_its_own_side_of_the_edge(order):
    def read(x, filler):
        return ndimage.map_coordinates(x, [np.float32([-3.25, 1.25, 7.25])], order, cval=filler)

    point, edges = (np.float32([np.inf, 3, 5, np.nan]), np.float32(2)), np.float32([np.inf, 4, 4, np.nan])
    np.testing.assert_array_equal(ofx.jvp(read, point, (edges, np.float32(1)))[1], [1, 4, 1])
    np.testing.assert_array_equal(ofx.jvp(read, point, (np.ones(4, "f4"), edges[0]))[1], [np.inf, 1, np.inf])
    assert ofx.vjp(read, *point)[1](np.float32([1, np.inf, 1]))[1] == 2
    nearest = ofx.jvp(
        lambda x: ndimage.map_coordinates(x, [np.float32([-3.25])], order, "nearest"), point[:1], (edges,)
    )
    np.testing.assert_array_equal(nearest, [[np.inf]] * 2)


@pytest.mark.parametrize(("order", "mode"), [(0, "nearest"), (1, "constant")])
def test_interpolation_has_a_transpose_and_a_slope_for_its_filler(order, mode):
    def read(x, filler=0.0):
        return ndimage.map_coordinates(x, [np.float64([0.25, 2, 7])], order, mode, filler)

    matrix = np.stack([read(x) for x in np.eye(3)])
    np.testing.assert_allclose(ofx.linear_transpose(read, Y[0])(Y[1])[0], matrix @ Y[1])
    np.testing.assert_array_equal(ofx.jacrev(read, 1)(Y[0], 1.0), [0, 0, mode == "constant"])


def test_minimum_of_rosenbrock():
    def rosenbrock(x, bend):
        return jnp.sum(bend * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    starts = np.array([[-1.2, 1, 0.5], [0, 0, 0], [1, 1, 1], [np.nan, 0, 0]])
    found = ofx.jit(ofx.vmap(lambda x: optimize.minimize(rosenbrock, x, (100,), method="BFGS")))(starts)
    assert found.status.tolist() == [0, 0, 0, 3]
    np.testing.assert_allclose(found.x[:3], 1, atol=1e-5)
    assert (
        found.nfev[0] < 2 * scipy.optimize.minimize(scipy.optimize.rosen, starts[0], jac=scipy.optimize.rosen_der).nfev
    )
