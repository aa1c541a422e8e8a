"""The functions of `lax` and `nn` that are compositions of primitives."""

import jax
import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax, nn

RNG = np.random.default_rng(0)
X, W, CUBE = (RNG.normal(size=shape).astype(np.float32) for shape in [(7, 4), (3, 4, 5), (2, 7, 4)])
IMAGES, KERNELS = (RNG.normal(size=shape).astype(np.float32) for shape in [(2, 4, 5, 3), (3, 2, 18, 2)])
SIZES, LAYOUT = np.array([4, 0, 2]), ("NHWC", "HWIO", "NHWC")
SHAPES = (2, 9, 8, 3), (3, 2, 3, 4), (2, 3)

CASES = {
    "approx": lambda lax: [lax.approx_max_k(X, 2), lax.approx_min_k(X, 2, 0)],
    "index_take": lambda lax: lax.index_take(W, (np.array([0, 7]), np.array([1, 2])), (0, 2)),
    "local": lambda lax: lax.conv_general_dilated_local(IMAGES, KERNELS, (1, 2), "VALID", (2, 3), None, None, LAYOUT),
    "scatter_apply": lambda lax: lax.scatter_apply(
        X[0], np.array([[1], [3], [1]]), lax.exp, lax.ScatterDimensionNumbers((), (0,), (0,)), update_shape=(3,)
    ),
    "ragged_dot": lambda lax: lax.ragged_dot(X, W, SIZES),
    "ragged contraction": lambda lax: lax.ragged_dot_general(
        CUBE, CUBE, np.stack([SIZES, SIZES[::-1]]), lax.RaggedDotDimensionNumbers((([1], [1]), ([0], [0])), [1], [])
    ),
    "ragged rows": lambda lax: lax.ragged_dot_general(
        X, W, SIZES, lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
    ),
    "shapes": lambda lax: [
        *[f(*SHAPES, "SAME", LAYOUT) for f in (lax.conv_general_shape_tuple, lax.conv_transpose_shape_tuple)],
        lax.conv_general_permutations(LAYOUT),
        lax.reduce_window_shape_tuple((9, 2), (3, 4), (2, 1), [(1, 0), (0, 0)], (2, 1), (1, 1)),
        lax.shape_as_value((2, 3)),
    ],
    "platform": lambda lax: lax.platform_dependent(X, tpu=lax.exp, default=lax.composite(lax.sin, "my.sine")),
    "broadcast_like": lambda lax: lax.broadcast_like(X[0], X) + lax.empty((0,), np.float32).sum(),
}


@pytest.mark.parametrize("name", CASES)
def test_result_is_that_of_jax(name):
    got, want = (library.tree.leaves(CASES[name](library.lax)) for library in (ofx, jax))
    for ours, theirs in zip(got, want, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def test_gradient_of_ragged_dot():
    slope = ofx.jit(ofx.grad(lambda w, sizes: lax.ragged_dot(X, w, sizes).sum()))(W, SIZES)
    np.testing.assert_allclose(slope[..., 0], [X[:4].sum(0), np.zeros(4), X[4:6].sum(0)], rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_upper_half_of_a_product(dtype):
    limits = np.iinfo(dtype)
    x, y = RNG.integers(limits.min, limits.max, (2, 200), dtype, endpoint=True)
    want = [a * b >> limits.bits for a, b in zip(x.tolist(), y.tolist())]
    assert lax.mulhi(jnp.asarray(x, dtype), jnp.asarray(y, dtype)).tolist() == want


def test_blocks_have_their_own_scales():
    scales = CUBE[..., :2]
    wide = CUBE * scales.repeat(2, -1)
    np.testing.assert_allclose(nn.scaled_matmul(CUBE, CUBE, scales, scales), wide @ wide.mT, atol=1e-4)


def test_scales_that_whole_lines_of_narrow_floats_share_are_applied_to_the_sums():
    x, y = (RNG.integers(-7, 8, shape).astype(np.float32) for shape in ((6, 2, 4), (2, 5, 6)))
    rows, columns = (RNG.integers(1, 8, shape).astype(np.float32) for shape in ((1, 2, 2), (1, 5, 1)))
    options = {"dimension_numbers": (((0,), (2,)), ((1,), (0,))), "preferred_element_type": np.float32}
    got = lax.scaled_dot(*(z.astype("float8_e4m3fn") for z in (x, y)), lhs_scale=rows, rhs_scale=columns, **options)
    np.testing.assert_array_equal(got, np.einsum("kbm,bnk->bmn", x * rows.repeat(2, 2), y * columns))


@pytest.mark.parametrize(("mode", "error"), [("mxfp8", 2**-4), ("nvfp4", 0.2)])
def test_rounded_product_is_near_the_exact_one(mode, error):
    x, configs = RNG.normal(size=(3, 32)).astype(np.float32), [nn.get_scaled_dot_general_config(mode)] * 3
    rounded = nn.scaled_dot_general(x, np.eye(32) * 6, (((1,), (0,)), ((), ())), configs=configs) / 6
    assert 1e-3 < abs(rounded - x).max() < error * abs(x).max()
