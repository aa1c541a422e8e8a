"""Products with few rows. The numbers are small integers, so that every sum is exact."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ofx
import ofx.numpy as jnp
from ofx import compiler, lax
from ofx.backends.cpu import compiled_module
from ofx.backends.cpu.codegen import thin_blocking
from ofx.backends.cpu.runtime import executable
from ofx.compiler.passes import products
from ofx.compiler.planning.plan import Launch, walk
from ofx.kernel.tile_ir import Contraction
from tests.backends.cpu.harness import call_fenced

SIZES = [(2, 64, 1031), (3, 1001, 67), (7, 9001, 100), (13, 131, 517), (16, 1296, 96), (31, 700, 1100)]


def integers(*shape, dtype=np.float32, low=-3, high=4):
    return np.random.default_rng(sum(shape)).integers(low, high, shape).astype(dtype)


def run(function, *arguments, donated=()):
    """The result, and the plan, which has a generated product."""
    program = ofx.make_jaxpr(function)(*arguments)
    plan = compiler.lower(program, compiled_module.target(), frozenset(donated))
    kernels = [call.kernel for step in walk(plan.steps) if isinstance(step, Launch) for call in step.calls]
    assert any(isinstance(kernel, Contraction) for kernel in kernels)
    compiled = executable.load(compiled_module.assemble(plan), program.output_types)
    return (compiled(*arguments) if donated else call_fenced(compiled, arguments))[0], plan


@pytest.mark.parametrize("m, k, n", SIZES)
def test_every_layout(m, k, n):
    x, w = integers(m, k), integers(k, n)
    assert_array_equal(run(lambda x, w: x @ w, x, w)[0], x @ w)
    assert_array_equal(run(lambda x, w: x.T @ w.T, x.T.copy(), w.T.copy())[0], x @ w)
    assert_array_equal(run(lambda x, w: w.T @ x, x.T.copy(), w)[0], (x @ w).T)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.int8], ids=lambda dtype: dtype.__name__)
@pytest.mark.parametrize("m, axis", [(1, 0), (1, 1), (5, 0), (5, 1)])
def test_narrow_operands_are_not_copied(dtype, m, axis):
    x, w = integers(2, m, 331), integers(2, 331, 331)
    dimensions, sums = (((2,), (1 + axis,)), ((0,), (0,))), "int32" if dtype is np.int8 else "float32"

    def product(x, w):
        return lax.dot_general(x, w, dimensions, preferred_element_type=sums)

    result, plan = run(product, x.astype(dtype), w.astype(dtype))
    assert_array_equal(result, x @ (w.mT if axis else w))
    assert plan.arena_bytes == 0


@pytest.mark.parametrize("n", [70, 300, 301, 2110])
def test_short_lines_and_pairs_of_bfloat16_across_the_columns(n):
    x, w = integers(8, 1001, dtype=ml_dtypes.bfloat16), integers(1001, n, dtype=ml_dtypes.bfloat16)
    w[5, 2], w[7, n - 1] = np.inf, np.nan
    for rows in 1, 8:
        result, _ = run(lambda x, w: lax.dot(x, w, preferred_element_type="float32"), x[:rows], w)
        with np.errstate(invalid="ignore"):
            assert_array_equal(result, x[:rows].astype(np.float32) @ w.astype(np.float32))


@pytest.mark.parametrize(("m", "dtype"), [(2, "float16"), (12, "bfloat16"), (5, "float32"), (16, "float32")])
def test_short_lines_are_streamed_if_narrow_or_out_of_the_caches(m, dtype, monkeypatch):
    monkeypatch.setattr(products, "_IN_MEMORY", 3 * 1001 * 67 if dtype == "float32" else 2**30)
    x, w = integers(3, m, 1001), integers(3, 1001, 67)
    narrow = [each.astype(jnp.dtype(dtype)) for each in (x, w)]
    result, plan = run(lambda x, w: jnp.matmul(x, w, preferred_element_type="float32"), *narrow)
    assert_array_equal(result, x @ w)
    assert thin_blocking.is_streamed(plan.steps[-1].calls[0].kernel, compiled_module.target())


def test_doubles():
    x, w = integers(5, 301, dtype=np.float64) + 2**30, integers(301, 301, dtype=np.float64)
    x, w = jnp.asarray(x, "float64"), jnp.asarray(w, "float64")
    for product in lambda x, w: x @ w, lambda x, w: x @ w.T:
        assert_array_equal(ofx.jit(product)(x, w), product(np.asarray(x), np.asarray(w)))


@pytest.mark.parametrize("m, group", [(1, 32), (3, 16), (9, 22)])
@pytest.mark.parametrize("along_depth", [True, False])
def test_four_bit_weights_are_unpacked_as_they_are_read(m, group, along_depth):
    def product(xp, x, codes, scales):
        groups = xp.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, group).astype("float32")
        w = (groups * scales[..., None] - 7).reshape(len(codes), -1)
        return x @ (w.T if along_depth else w)

    codes, scales = integers(203, 37 * group, dtype=np.uint8, low=0, high=256), integers(203, 74)
    x = integers(m, 74 * group if along_depth else 203)
    result, plan = run(lambda *args: product(jnp, *args), x, codes, scales)
    assert_array_equal(result, product(np, x, codes, scales))
    assert plan.arena_bytes == 0


def test_eight_bit_floats_are_decoded_as_they_are_read():
    x, w = integers(1, 301), integers(301, 259).astype(jnp.float8_e4m3fn)
    result, plan = run(lambda x, w: x @ w.astype("float32"), x, w)
    assert_array_equal(result, x @ w.astype("float32"))
    assert plan.arena_bytes == 0


@pytest.mark.parametrize("n", [67, 1000, 1031])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_epilogue_in_place_adds_once_where_blocks_overlap(n, transposed):
    total, x, w = integers(3, n), integers(3, 1001), integers(1001, n)

    def accumulate(total, x, w):
        return total + x @ (w.T if transposed else w)

    result, plan = run(accumulate, total.copy(), x, w.T.copy() if transposed else w, donated={0})
    assert_array_equal(result, total + x @ w)
    assert (len(plan.steps), plan.donations) == (1, ((0, 0),))


def test_an_infinity_stays_in_its_own_row_and_column():
    x, w = integers(5, 1001, low=1), integers(67, 1001, low=1)
    x[4, -1] = w[3, -1] = w[-1, 0] = np.inf
    assert_array_equal(run(lambda x, w: x @ w.T, x, w)[0], (x[:, None] * w).sum(-1))


def test_gated_products_of_two_layouts_with_a_bias():
    def gated(xp, x, gate, up, bias):
        return xp.maximum(x @ gate + bias, 0) * (x @ up.T)

    arguments = integers(4, 200), integers(200, 401), integers(401, 200), integers(401)
    assert_array_equal(run(lambda *args: gated(jnp, *args), *arguments)[0], gated(np, *arguments))


def test_narrow_weights_stay_narrow_in_a_loop():
    def steps(x, w):
        return lax.fori_loop(0, 3, lambda _, x: jnp.sign(x @ w), x)

    x, w = integers(1, 300), integers(300, 300)
    result, plan = run(steps, x.astype(ml_dtypes.bfloat16), w.astype(ml_dtypes.bfloat16))
    assert_array_equal(result, np.sign(np.sign(np.sign(x @ w) @ w) @ w))
    assert plan.arena_bytes < w.size


def test_small_quantized_weights_are_not_unpacked_before_a_loop():
    layer = ofx.nn.quantize(ofx.nn.Linear(256, 256, False, key=ofx.random.key(0)), 4)
    steps = ofx.explain(lambda layer, x: lax.fori_loop(0, 9, lambda _, x: layer(x), x), "cpu")(layer, jnp.ones(256))
    assert steps.peak_bytes < 1.5 * layer.codes.nbytes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_that_no_vector_could_read_are_copied_first(dtype):
    x, w = integers(4, 300), integers(300, 900)
    result = ofx.jit(lambda x, w: lax.dot(x, w[:, ::-3], preferred_element_type="float32"))(
        jnp.asarray(x, dtype), jnp.asarray(w, dtype)
    )
    assert_array_equal(result, x @ w[:, ::-3])
