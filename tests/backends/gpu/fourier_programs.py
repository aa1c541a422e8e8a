"""Small cases of each way that a Fourier transform runs on a card, checked against NumPy in float64."""

import numpy as np

import ofx.numpy as jnp
from tests.backends.gpu.factorization_programs import normal, wide


def transforming(function, shape, dtype=np.float32):
    """`function(numpy, x)`, which may give several arrays, to a few units in the last place of their norms."""
    x = normal(np.random.default_rng(0), shape, dtype).astype(dtype)

    def check(results):
        expected = function(np, wide(x))
        for got, want in zip(*[each if isinstance(each, tuple) else (each,) for each in (results, expected)]):
            assert got.shape == want.shape
            error, size = np.linalg.norm(wide(got) - want), np.linalg.norm(want)
            assert error <= 4 * np.finfo(dtype).eps * size, error / size

    return lambda x: function(jnp, x), [x], check


def filtered(xp, x, axis=-1):
    spectrum = xp.fft.rfft(x, axis=axis)
    return xp.fft.irfft(spectrum * xp.tanh(abs(spectrum)), x.shape[axis], axis)


def convolved(xp, x):
    length = x.shape[-1]
    return xp.fft.irfft(xp.fft.rfft(x, 2 * length) * xp.fft.rfft(x[0], 2 * length))[..., 3 : length + 3]


CASES = {
    "fourier_of_rows": lambda: transforming(lambda xp, x: xp.fft.fft(x), (7, 400), np.complex64),
    "fourier_of_short_rows": lambda: transforming(lambda xp, x: abs(xp.fft.rfft(x)), (301, 12)),
    "fourier_of_real_columns": lambda: transforming(lambda xp, x: xp.fft.rfft(x, axis=1), (2, 85, 37), np.float64),
    "fourier_to_real_planes": lambda: transforming(lambda xp, x: xp.fft.irfft2(x), (5, 9, 11), np.complex64),
    "fourier_and_back": lambda: transforming(convolved, (5, 243)),
    "fourier_of_long_rows": lambda: transforming(filtered, (2, 2**16)),
}
