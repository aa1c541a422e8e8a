"""Fourier transforms: their results on the default device, and their launches on cards that are absent."""

import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.compiler.algorithms import stockham_cost
from tests.backends.gpu.algorithm_programs import check
from tests.backends.gpu.fourier_programs import CASES, convolved, filtered, transforming
from tests.backends.gpu.test_factorizations import thorough

pytestmark = pytest.mark.filterwarnings("ignore:.*has been compiled")


@pytest.mark.parametrize("name", CASES)
def test_result_is_numpys(name):
    check(CASES[name])


def every_kind(xp, z):
    length = z.shape[1]
    return xp.fft.fft(z, axis=1), xp.fft.ifft(z, axis=1), xp.fft.rfft(z.real, axis=1), xp.fft.irfft(z, length, 1)


@thorough
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, n), np.complex64) for n in (1, 2, 47, 53, 1024, 6000, 3**10, 50_000)]
    + [((2, 30, 3), np.complex64), ((1, 44_100, 5), np.complex64), ((3, 23 * 12), np.complex128)],
)
def test_every_kind_at_every_sort_of_length(shape, dtype):
    check(lambda: transforming(every_kind, shape, dtype))


@thorough
@pytest.mark.parametrize("seed", range(12))
def test_any_schedule_gives_the_same_result(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(stockham_cost, "schedule", lambda *given: rng.choice(list(stockham_cost.schedules(*given))))
    shape = [rng.choice([2, 5, 6, 9, 16, 20, 33]) for _ in range(3)]
    axes = rng.sample(range(3), rng.randint(1, 3))
    lengths = [shape[axis] + rng.choice([0, shape[axis]]) for axis in axes]
    first, second = rng.choice([("rfftn", "irfftn"), ("fftn", "ifftn"), ("irfftn", "rfftn"), ("ifftn", "ifftn")])

    def function(xp, z):
        middle = getattr(xp.fft, first)(z.real if first == "rfftn" else z, lengths, axes)
        return middle[1:].T, getattr(xp.fft, second)(middle + middle[:1] * 0.5, lengths, axes)

    check(lambda: transforming(function, shape, np.complex64))


def test_one_frequency_can_scale_a_whole_array():
    check(lambda: transforming(lambda xp, x: x * xp.fft.rfft(x[0])[3].real, (4, 30)))


@pytest.mark.parametrize("length", [30, 1024, 2**16])
def test_real_lines_keep_to_themselves_and_have_real_ends(length):
    x = np.random.default_rng(0).normal(size=(4, length)).astype(np.float32)
    x[0, 1], x[3] = np.nan, x[3] * 1e30
    spectrum = np.asarray(ofx.jit(jnp.fft.rfft)(x))
    np.testing.assert_allclose(spectrum[1:3], np.fft.rfft(x[1:3]), atol=2e-6 * length**0.5)
    np.testing.assert_array_equal(spectrum[1:, [0, -1]].imag, 0)


def test_the_inverse_ignores_what_no_real_signal_has():
    spectrum = np.ones((2, 201), np.complex64)
    spectrum[:, [0, -1]] += 1e20j
    np.testing.assert_allclose(ofx.jit(jnp.fft.irfft)(spectrum), np.eye(400)[[0, 0]], atol=1e-6)


# The function, the shape of its argument, the most launches, and the most memory as a multiple of that argument.
COUNTS = {
    "a filter": (lambda x: filtered(jnp, x), (40_000, 400), 1, 2),
    "a filter down columns": (lambda x: filtered(jnp, x, 0), (400, 40_000), 1, 2),
    "a filter of long rows": (lambda x: filtered(jnp, x), (256, 2**16), 4, 4.1),
    "a convolution": (lambda x: convolved(jnp, x), (8000, 500), 2, 2.1),
    "a spectrogram": (lambda x: abs(jnp.fft.rfft(x * jnp.hanning(400))), (40_000, 400), 2, 1.6),
    "channels last": (lambda x: jnp.fft.rfft2(x, axes=(1, 2)), (12, 85, 85, 200), 3, 4.1),
    "small planes": (jnp.fft.rfft2, (4096, 32, 32), 1, 2.1),
}


@pytest.mark.parametrize("name", COUNTS)
def test_few_launches_and_no_library(name):
    pytest.importorskip("cuda.bindings.nvrtc")
    function, shape, launches, copies = COUNTS[name]
    report = ofx.explain(function, target="sm_90")(ofx.ShapeDtypeStruct(shape, np.float32))
    assert report.launches <= launches
    assert report.peak_bytes <= copies * 4 * np.prod(shape)
    assert all(kernel.kind == "fused" for kernel in report.kernels)
