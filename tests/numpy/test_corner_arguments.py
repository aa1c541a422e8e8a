"""Arguments that are odd but have a meaning, and mistakes that would otherwise give a plausible number."""

import ml_dtypes
import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.experimental.ode import odeint
from ofx.scipy import linalg, stats

GRID = np.arange(1.0, 7, dtype=np.float32).reshape(2, 3)

AS_NUMPY = {
    "empty mask": lambda xp: xp.arange(3)[np.zeros(0, bool)],
    "trim_zeros of a scalar": lambda xp: xp.trim_zeros(xp.array(1)),
    "lexsort of scalars": lambda xp: xp.lexsort((3, 1, 2)),
    "far diagonals": lambda xp: xp.eye(2, k=2**40) + xp.tril(xp.ones((2, 2)), -(2**33)),
    "mgrid of nothing": lambda xp: xp.mgrid[()],
    "steps along the other axis": lambda xp: xp.trapezoid(GRID, dx=GRID[0], axis=0),
    "lcm that wraps": lambda xp: xp.lcm(np.int8([-10, 0]), np.int8([13, 0])),
    "spacing of float16": lambda xp: xp.spacing(np.float16([-3, -4])),
    "byteswap": lambda xp: xp.asarray(GRID * (1 + 2j)).byteswap().view(np.uint8),
}


@pytest.mark.parametrize("name", AS_NUMPY)
def test_odd_arguments_mean_what_they_do_in_numpy(name):
    np.testing.assert_array_equal(AS_NUMPY[name](jnp), AS_NUMPY[name](np))


def test_odd_arguments_mean_what_they_do_in_jax():
    assert jnp.bincount(jnp.array([-2, -1])).tolist() == [2]
    assert jnp.take_along_axis(GRID[0], jnp.array([1, 7]), 0, mode="one_hot").tolist() == [2, 0]
    assert jnp.fft.fft(jnp.zeros(0)).shape == (0,)
    assert linalg.cho_solve((np.stack([2 * np.eye(4)] * 3), True), np.ones((4, 2))).shape == (3, 4, 2)
    np.testing.assert_allclose(jnp.logaddexp(1 + 1j, 2j), np.log(np.exp(1 + 1j) + np.exp(2j)), rtol=1e-5)
    path = odeint(lambda y, t: [y[1], -y[0]], jnp.array([1.0, 0.0]), jnp.array([0.0, 1.0]))
    np.testing.assert_allclose(path[1], [np.cos(1), -np.sin(1)], rtol=1e-4)
    with ofx.numpy_dtype_promotion("strict"), ofx.numpy_rank_promotion("raise"):
        assert jnp.where(True, GRID[0], GRID).shape == GRID.shape
        assert jnp.sort_complex(jnp.array([1, 0])).tolist() == [0, 1]
        assert stats.gaussian_kde(GRID[0]).weights.dtype == np.float32


def test_four_bit_integers_are_read_from_the_low_bits_up():
    nibbles = lax.bitcast_convert_type(jnp.array([0x9F], jnp.uint8), ml_dtypes.int4)
    assert nibbles.astype(int).tolist() == [[-1, -7]]
    assert ofx.jit(lambda x: x.view(jnp.uint8))(nibbles).tolist() == [[0x9F]]


def test_products_round_their_factors_as_an_algorithm_says():
    x = GRID / 7
    for precision, dtype in ("BF16_BF16_F32", jnp.bfloat16), (lax.DotAlgorithm("float16", "float16", "float32"), "f2"):
        rounded = x.astype(dtype).astype(float)
        np.testing.assert_allclose(jnp.matmul(x, x.T, precision=precision), rounded @ rounded.T, rtol=1e-6)
    a, b = jnp.ones((1, 2), jnp.float8_e4m3fn), jnp.ones((2, 1), jnp.float8_e5m2)
    assert lax.dot(a, b, preferred_element_type="float32") == 2


MISTAKES = {
    "initial value": lambda: jnp.sum(GRID, 1, initial=jnp.zeros((4, 1))),
    "is boolean": lambda: jnp.nanmean(GRID, where=GRID),
    "covariance": lambda: jnp.cov(GRID, dtype="int32"),
    "real numbers": lambda: jnp.arange(3j),
    "empty axis": lambda: jnp.take(jnp.ones(0), jnp.array([0])),
    "not both": lambda: jnp.linalg.pinv(GRID, 0.1, rcond=0.2),
    "index_dtype": lambda: lax.argmax(GRID, 0, "float32"),
    "as many scalars": lambda: lax.reduce(GRID, GRID[0], lax.add, (0,)),
    "distinct axes": lambda: lax.gather(
        GRID, jnp.array([[1, 2]]), lax.GatherDimensionNumbers((), (0, 1), (0, 0)), (1, 1)
    ),
    "updates with 1 axes": lambda: lax.scatter(
        GRID[0], jnp.array([[1]]), GRID[:1, :1], lax.ScatterDimensionNumbers((), (0,), (0,))
    ),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_mistakes_are_refused_with_their_cause(words):
    with pytest.raises((TypeError, ValueError, IndexError), match=words):
        MISTAKES[words]()


@pytest.mark.parametrize(
    ("transform", "peak"),
    [
        (jnp.fft.ifft, 1),
        (jnp.fft.irfft, 1),
        (lambda x: jnp.fft.rfft(x, norm="forward"), 1),
        (lambda x: jnp.fft.fft2(x.reshape(32, 32), norm="ortho").ravel(), 32),
        (lambda x: ofx.lax.fft(x, "IFFT", x.shape), 1),
    ],
)
def test_a_scaled_fourier_transform_overflows_only_where_its_result_does(transform, peak):
    for function in (transform, ofx.jit(transform)):
        result = np.asarray(function(jnp.full(1024, 1e36))) / np.float32(1e36)
        np.testing.assert_allclose(result, peak * (np.arange(len(result)) == 0), atol=1e-4)


@pytest.mark.parametrize("transform", [jnp.fft.ifft, jnp.fft.irfft, lambda x: jnp.fft.rfft(x.real, norm="forward")])
def test_the_gradient_of_a_scaled_fourier_transform_is_scaled_first_too(transform):
    def gradient(x, size):
        y, backward = ofx.vjp(transform, x)
        return backward(jnp.full_like(y, size))[0]

    x = jnp.ones(1024, np.complex64)
    for function in (gradient, ofx.jit(gradient)):
        np.testing.assert_allclose(np.asarray(function(x, 1e36)) / np.float32(1e36), gradient(x, 1.0), atol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_scaling_an_inverse_transform_does_not_round_its_operand(compiled):
    # The terms of the middle frequency are only added and subtracted, so these integers cancel exactly.
    x = np.arange(100, dtype=np.float32).reshape(10, 10)
    x[:, 1] -= 5
    y = (ofx.jit(jnp.fft.ifft) if compiled else jnp.fft.ifft)(x)
    np.testing.assert_array_equal(y[:, 5].real, 0)
