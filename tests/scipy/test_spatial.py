"""Rotations agree with SciPy's."""

import itertools

import numpy as np
import pytest
from scipy.spatial import transform as reference

import ofx
from ofx import numpy as jnp
from ofx.scipy.spatial.transform import Rotation, Slerp

VECTORS = np.concatenate([np.random.default_rng(0).standard_normal((6, 3)), [[0, 0, 0], [1e-4, 0, 0], [0, 3.1, 0]]])
OURS, THEIRS = Rotation.from_rotvec(VECTORS), reference.Rotation.from_rotvec(VECTORS)
ORDERS = ["".join(axes) for axes in itertools.product("xyz", repeat=3) if axes[0] != axes[1] != axes[2]]


def assert_close(ours, theirs):
    ours, theirs = (x.as_matrix() if hasattr(x, "as_matrix") else x for x in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("form", ["matrix", "rotvec", "mrp", "quat"])
def test_each_form_is_read_and_written(form):
    written = getattr(THEIRS, f"as_{form}")()
    assert_close(getattr(OURS, f"as_{form}")(), written)
    assert_close(getattr(Rotation, f"from_{form}")(written), THEIRS)


@pytest.mark.parametrize("order", [*ORDERS, *map(str.upper, ORDERS)])
def test_euler_angles_even_in_gimbal_lock(order):
    assert_close(OURS[:6].as_euler(order), THEIRS[:6].as_euler(order))
    angles = np.array([[20, middle, 50] for middle in ((0, 180) if order[0] == order[2] else (90, -90))])
    locked = Rotation.from_euler(order, angles, degrees=True)
    assert_close(locked, reference.Rotation.from_euler(order, angles, degrees=True))
    assert_close(Rotation.from_euler(order, locked.as_euler(order)), locked)


def test_operations():
    def run(rotations):
        products = rotations[0] * rotations.inv()
        return products, products.magnitude(), rotations.apply(VECTORS[0], inverse=True), rotations.mean(np.arange(9))

    for ours, theirs in zip(ofx.jit(run)(OURS), run(THEIRS)):
        assert_close(ours, theirs)
    times = [0, 0.3, 4.5, 8]
    assert_close(ofx.vmap(Slerp.init(np.arange(9), OURS))(jnp.array(times)), reference.Slerp(range(9), THEIRS)(times))


def test_derivatives_are_finite_at_the_identity():
    assert_close(ofx.jacrev(lambda v: Rotation.from_rotvec(v).as_rotvec())(jnp.zeros(3)), np.eye(3))
