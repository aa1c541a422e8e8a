"""The public functions give JAX's values and gradients, ties and edges included."""

import jax
import numpy as np
import pytest

import ofx

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def tied(*shape):
    return rng.integers(-2, 3, shape).astype(np.float32)


def ties(lib, x, y):
    lax, jnp = lib.lax, lib.numpy
    extremes = (
        lax.max(x, y),
        lax.min(x, y),
        lax.abs(x),
        lax.clamp(-1.0, x, 1.0),
        jnp.clip(x, -1, 1),
        x.max(0),
        x.prod(1),
    )
    scattered = x.at[np.array([0, 0, 1])].max(y[:3]), lax.cummax(x, 1), lax.cumprod(x, 1, reverse=True)
    return extremes, scattered, lax.round(x / 2), lax.argmax(x, 1, np.int8), lax.select_n((y > 0) + 1, y, x, x * y)


def sorting(lib, x, y):
    lax, jnp = lib.lax, lib.numpy
    orders = jnp.argsort(x, descending=True), jnp.sort(x, 0, descending=True), jnp.median(x + y / 9, 1)
    return lax.sort((x, y), 0, num_keys=1), lax.top_k(x, 3), lax.top_k(x, 11), lax.top_k(y, 2, axis=0), orders


def sized(lib, x):
    jnp, labels = lib.numpy, (x + 2).astype(int)
    found = jnp.nonzero(x, size=9, fill_value=-1), jnp.unique(labels, True, True, True, size=8, fill_value=9)
    return found, jnp.bincount(labels, x, length=3), jnp.repeat(x, labels, total_repeat_length=20)


def pooling(lib, x):
    lax = lib.lax
    return (
        lax.reduce_window(x, -np.inf, lax.max, (1, 3, 2), (1, 2, 2), "SAME"),
        lax.reduce_window(x, np.inf, lax.min, (1, 5, 4), (1, 1, 2), "VALID"),
        lax.reduce_window(x - lax.stop_gradient(x - x.round()), -np.inf, lax.max, (1, 5, 5), (1, 2, 1), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (2, 3, 5), (1, 1, 2), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (2, 2, 3), (1, 1, 2), [(0, 0), (1, 2), (2, 0)], (1, 2, 1), (1, 1, 2)),
    )


def scans(lib, x, m):
    lax = lib.lax
    linear = lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (x, x + 1), reverse=True)
    pair = lax.reduce((x, -x), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), (0,))
    return linear, pair, lax.associative_scan(lib.numpy.matmul, m), lax.cumlogsumexp(x, 1)


def convolutions(lib, x, w):
    lax, layout = lib.lax, ("NHWC", "HWIO", "NHWC")

    def conv(x, w, *args, **options):
        return lax.conv_general_dilated(x, w, *args, **{"dimension_numbers": layout} | options)

    return (
        conv(x, w, (2, 3), "SAME"),
        conv(x, w, (1, 1), "SAME_LOWER", rhs_dilation=(1, 3)),
        conv(x, w, (2, 1), [(2, 0), (-1, 3)], (2, 3), (2, 1)),
        conv(x, w[:, :, :2], (1, 2), "VALID", feature_group_count=2),
        conv(x, w[:, :, :1], (1, 2), "SAME", feature_group_count=4),
        conv(x, w, (1, 1), "VALID", batch_group_count=2),
        conv(x, w, (1, 2), "SAME", dimension_numbers=("WNHC", "WHOI", "CHNW")),
        lax.conv_general_dilated_patches(x, (2, 3), (2, 1), "SAME", dimension_numbers=layout),
    )


def transposed_convolutions(lib, x, w):
    conv = lib.lax.conv_transpose
    named = [conv(x, w, (2, 4), padding, transpose_kernel=padding == "SAME") for padding in ("SAME", "VALID")]
    explicit = [conv(x, w, (2, 1), [(1, 0), (0, 1)], (1, 2), use_consistent_padding=flag) for flag in (False, True)]
    return named, explicit, conv(x, w, (1, 2), "SAME", (2, 2))


def blocks(lib, x, updates):
    lax, starts = lib.lax, np.int32([[[0, 1], [3, 0], [0, 1]], [[2, 2], [-1, 0], [1, 4]]])
    plain = lax.GatherDimensionNumbers((0, 3), (1,), (2, 1))
    batched = lax.GatherDimensionNumbers((2,), (1,), (1, 2), (0,), (0,))
    into = lax.ScatterDimensionNumbers((2,), (1,), (1, 2), (0,), (0,))
    modes = "clip", "fill"
    return (
        [lax.gather(x, starts, plain, (1, 1, 3), mode=mode, fill_value=7) for mode in modes],
        [lax.gather(x, starts, batched, (1, 1, 2), mode=mode, fill_value=7) for mode in modes],
        [f(x, starts, updates, into, mode=mode) for f in (lax.scatter_add, lax.scatter_sub) for mode in modes],
        lax.dynamic_slice(x, (-1, 9, 1), (1, 2, 3)),
        lax.dynamic_update_index_in_dim(x, x[:, 0] * 2, -2, 1),
    )


def special(lib, x):
    lax = lib.lax
    gammas = lax.lgamma(4 * x), lax.digamma(4 * x + 4.5), lax.polygamma(1.0, x + 2)
    return gammas, lax.erf_inv(x), lax.erfc(3 * x), lax.pow(x + 1, x), lax.rem(9 * x, x + 2), lib.numpy.log2(x + 1)


def bits(lib, x):
    lax = lib.lax
    words = lax.bitcast_convert_type(x, np.uint8)
    rounded = lax.reduce_precision(x * 300, 4, 3), lax.reduce_precision(x, 5, 10)
    return words, lax.bitcast_convert_type(words, np.int32), rounded


CASES = {
    ties: (tied(4, 5), tied(4, 5)),
    sorting: (tied(3, 13), normal(3, 13)),
    sized: (tied(7),),
    pooling: (tied(2, 6, 7),),
    scans: (normal(7, 3), normal(5, 2, 2)),
    convolutions: (normal(2, 5, 6, 4), normal(3, 2, 4, 4)),
    transposed_convolutions: (normal(2, 3, 4, 2), normal(3, 2, 2, 2)),
    blocks: (normal(2, 4, 5), normal(2, 3, 2)),
    special: (np.linspace(-0.93, 0.98, 12, dtype=np.float32),),
    bits: (normal(9),),
}


def values_and_gradients(lib, function, operands):
    def run(*operands):
        results = lib.tree.leaves(function(lib, *operands))
        weighted = [y * np.cos(np.arange(y.size)).reshape(y.shape) for y in results if y.dtype == np.float32]
        return sum(y.sum() for y in weighted), results

    gradients, results = lib.grad(run, tuple(range(len(operands))), has_aux=True)(*operands)
    return [*results, *gradients]


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_values_and_gradients_match(function):
    operands = CASES[function]
    want = jax.jit(values_and_gradients, static_argnums=(0, 1))(jax, function, operands)
    with ofx.default_matmul_precision("highest"):
        eager = values_and_gradients(ofx, function, operands)
        compiled = ofx.jit(values_and_gradients, static_argnums=(0, 1))(ofx, function, operands)
    for got in (eager, compiled):
        for position, (one, other) in enumerate(zip(got, want, strict=True)):
            np.testing.assert_allclose(
                np.asarray(one), np.asarray(other), 1e-4, 1e-4, err_msg=str(position), strict=True
            )


def test_special_functions_have_all_the_digits_of_float64():
    scipy = pytest.importorskip("scipy.special")
    x = np.array([-1 + 1e-15, -0.999999, -0.6, 1e-12, 0.3, 0.9, 1 - 1e-9])
    wide = ofx.numpy.asarray(x, np.float64)
    np.testing.assert_allclose(ofx.lax.erf_inv(wide), scipy.erfinv(x), 1e-14)
    np.testing.assert_allclose(ofx.lax.digamma(wide * 7.3), scipy.digamma(x * 7.3), 1e-13)
    np.testing.assert_allclose(ofx.lax.polygamma(3, wide * 7.3), scipy.polygamma(3, x * 7.3), 1e-13)


@pytest.mark.parametrize("size", [1, 16, 17, 300])
def test_cumulatives_span_blocks(size):
    x = rng.integers(-99, 99, (2, size, 3), np.int32)
    total, peak = ofx.jit(lambda x: (ofx.lax.cumsum(x, 1), ofx.lax.cummax(x, 1, reverse=True)))(x)
    np.testing.assert_array_equal(total, x.cumsum(1))
    np.testing.assert_array_equal(peak, np.maximum.accumulate(x[:, ::-1], 1)[:, ::-1])


@pytest.mark.parametrize("k", [0, 1, 6, 40])
def test_top_k_of_long_rows_prefers_earlier_ties(k):
    x = rng.integers(-128, [[-127], [-90], [127]], (3, 701)).astype(np.int8)
    values, positions = ofx.jit(lambda x: ofx.lax.top_k(x, k))(x)
    np.testing.assert_array_equal(positions, np.argsort(-x.astype(int), stable=True)[:, :k])
    np.testing.assert_array_equal(values, np.sort(x)[:, ::-1][:, :k])


def test_gradients_of_products_need_no_transposition():
    def loss(x, w, q):
        return ofx.numpy.einsum("bqd,bkd->bqk", x @ w, q).sum()

    program = ofx.make_jaxpr(ofx.grad(loss, (0, 1, 2)))(normal(2, 3, 4), normal(4, 5), normal(2, 6, 5))
    assert "dot_general" in str(program) and "transpose" not in str(program)


def test_precision_is_recorded_from_the_argument_or_the_default():
    def is_exact(**options):
        return "exact=True" in str(ofx.make_jaxpr(lambda x: ofx.numpy.dot(x, x, **options))(normal(2)))

    with ofx.default_matmul_precision(None):
        assert is_exact(precision="float32") and not is_exact() and not is_exact(precision=ofx.lax.Precision.HIGH)
    with ofx.default_matmul_precision("highest"):
        assert is_exact() and not is_exact(precision="default")


def test_the_count_of_top_k_is_any_known_integer():
    x = np.arange(5.0)
    np.testing.assert_array_equal(ofx.lax.top_k(x, ofx.numpy.array(2))[1], [4, 3])
    with pytest.raises(TypeError):
        ofx.lax.top_k(x, 2.0)
