import numpy as np
import pytest
import scipy.linalg

import ofx
import ofx.numpy as jnp
from ofx.experimental.ode import odeint


def test_linear_system_follows_its_exponential():
    matrix, times = np.array([[-0.1, 2], [-2, -0.1]], np.float32), np.array([0, 0.5, 0.5, 7], np.float32)
    solve = ofx.vmap(lambda y: odeint(lambda y, t: {"y": (matrix * y["y"]).sum(1)}, {"y": y}, times)["y"], out_axes=2)
    np.testing.assert_allclose(solve(jnp.eye(2)), [scipy.linalg.expm(matrix * t) for t in times], atol=3e-6)


def test_gradients_are_those_of_the_exact_solution():
    def numerical(y0, times, rate, boost):
        return odeint(lambda y, t, rate, power: (boost * t**power - rate) * y, y0, times, rate, 1).sum()

    def exact(y0, times, rate, boost):
        return (y0 * jnp.exp(boost * (times**2 - times[0] ** 2) / 2 - rate * (times - times[0]))).sum()

    slopes, want = (ofx.jit(ofx.grad(f, range(4))) for f in (numerical, exact))
    # At zero the solution rests, so only the adjoint's own error can choose the steps.
    for y0 in (1.5, 0.0):
        arguments = y0, jnp.array([0.2, 1, 2.5]), 2.0, 0.7
        for pair in zip(slopes(*arguments), want(*arguments), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-6)


def test_times_out_of_reach_get_nan():
    ys = odeint(lambda y, t: y * y, 1.0, jnp.array([0, 0.5, 2, 3]))
    np.testing.assert_allclose(ys, [1, 2, np.nan, np.nan], rtol=1e-5)


def test_late_jump_in_the_field_is_passed():
    ys = odeint(lambda y, t: jnp.where(t > 300, 1.0, 0.0), 0.0, jnp.array([0.0, 302]))
    np.testing.assert_allclose(ys, [0, 2], atol=1e-3)


def test_a_real_state_cannot_have_a_complex_derivative():
    with pytest.raises(TypeError, match="complex"):
        odeint(lambda y, t: 1j * y, 1.0, np.float32([0, 1]))
