"""Floats and integers of a byte or less, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import compiler, lax
from ofx.compiler.planning import plan as steps
from ofx.core.ir import dtypes
from ofx.sharding import Mesh, NamedSharding, PartitionSpec
from tests.compiler.interpreted import check, plan_of, staged, target_for
from tests.compiler.random_programs import seeds


def assert_same(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(np.asarray(got).astype(np.float32), want.astype(np.float32))


@pytest.mark.parametrize("dtype", dtypes.SMALL_FLOATS, ids=str)
def test_every_float_and_every_tie_converts_as_in_ml_dtypes(dtype):
    every = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    values = np.sort(every.astype(np.float32))
    ties = np.concatenate([values[1:] / 2 + values[:-1] / 2, np.float32([np.inf, -np.inf, 3e38, 0, -0.0, 1e-30])])
    wide = np.concatenate([values, ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(0))])
    wide = wide[~((wide != 0) & (abs(wide) < 2e-38))]
    decoded, encoded = ofx.jit(lambda a, b: (a.astype(np.float32), b.astype(dtype)))(every, wide)
    assert_same(decoded, every.astype(np.float32))
    np.testing.assert_array_equal(np.asarray(encoded).view(np.uint8), wide.astype(dtype).view(np.uint8))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_top_k_and_argsort_order_every_code(name):
    """`top_k` puts a NaN first or last by its sign, and a sort puts it last."""
    x = np.arange(255, -1, -1, dtype=np.uint8).view(getattr(ml_dtypes, name))
    wide = x.astype(np.float32)
    ranks = np.where(np.isnan(wide), np.copysign(np.inf, wide), wide.clip(-3e38, 3e38))
    (values, places), order = ofx.jit(lambda x: (lax.top_k(x, 256), jnp.argsort(x)))(x)
    np.testing.assert_array_equal(ranks[places], np.sort(ranks)[::-1])
    assert_same(values, x[np.asarray(places)])
    np.testing.assert_array_equal(order, np.argsort(wide, kind="stable"))


@pytest.mark.parametrize("dtype", dtypes.SMALL_INTEGERS, ids=str)
def test_integers_wrap_and_floats_saturate(dtype):
    limits, x = jnp.iinfo(dtype), np.arange(-20, 20, dtype=np.int32)
    wrapped, saturated = ofx.jit(lambda x: (x.astype(dtype) * x[::-1].astype(dtype), (x / 2).astype(dtype)))(x)
    assert_same(wrapped, (x * x[::-1]).astype(dtype))
    assert_same(saturated, np.trunc(x / 2).clip(limits.min, limits.max).astype(np.int32).astype(dtype))


def test_the_upper_half_of_a_product_goes_by_the_narrow_width():
    x, y = np.divmod(np.arange(256), 16)
    assert_same(lax.mulhi(x.astype(jnp.uint4), y.astype(jnp.uint4)), (x * y >> 4).astype(jnp.uint4))


@pytest.mark.parametrize("wrap", [ofx.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4], ids=str)
def test_shifts_counts_and_empty_extremes_go_by_the_narrow_width(dtype, wrap):
    def function(x, n):
        shifts = lax.shift_right_logical(x, n), lax.shift_right_arithmetic(x, n)
        return *shifts, lax.population_count(x), lax.clz(x), lax.reduce_max(x[:0], (0,)), lax.reduce_min(x[:0], (0,))

    bits, counts = np.divmod(np.arange(256), 16)
    ones, lengths = (np.array([measure(int(x)) for x in bits]) for measure in (int.bit_count, int.bit_length))
    limits = jnp.iinfo(dtype)
    expected = bits >> counts, (bits - bits // 8 * 16) >> counts, ones, 4 - lengths, limits.min, limits.max
    for got, want in zip(wrap(function)(bits.astype(dtype), counts.astype(dtype)), expected, strict=True):
        assert_same(got, np.asarray(want).astype(dtype))


@pytest.mark.parametrize("dtype", [jnp.float8_e5m2, jnp.float8_e4m3fnuz, jnp.float4_e2m1fn], ids=str)
def test_nextafter_steps_to_a_neighbour_in_the_small_type(dtype):
    every = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    x, toward = np.repeat(every, len(every)), np.tile(every, len(every))
    values, wide, goal = np.unique(every.astype(np.float32)), x.astype(np.float32), toward.astype(np.float32)
    want = values[np.searchsorted(values, wide) + (goal > wide) - (goal < wide)]
    assert_same(ofx.jit(lax.nextafter)(x, toward), np.where(np.isnan(goal), goal, want).astype(dtype))


def test_arithmetic_rounds_after_each_step_in_loops_and_products():
    dtype = jnp.float8_e4m3fn
    x = np.random.default_rng(0).normal(size=(4, 4)).astype(dtype)
    wide = x.astype(np.float32)
    assert_same(jnp.asarray(x) * x + 1, x * x + np.array(1, dtype))
    assert_same(lax.scan(lambda c, row: (c + row, None), x[0], x[1:])[0], x[0] + x[1] + x[2] + x[3])
    assert_same(jnp.dot(x, x, preferred_element_type=np.float32, precision="highest"), wide @ wide)
    assert_same(jnp.sort(x)[:, -1], wide.max(1).astype(dtype))
    assert_same(ofx.grad(lambda x: (x.astype(np.float32) * 3).sum())(x), np.full((4, 4), 3, dtype))


def test_a_kernel_of_the_users_is_not_handed_widened_bytes():
    kernel = ofx.extend.hip_kernel("void copy() {}", "copy")
    with pytest.raises(TypeError, match=r"copy cannot take .*e5m2"):
        ofx.jit(lambda x: kernel(x, results=jnp.zeros(2), blocks=1))(jnp.ones(2, jnp.float8_e5m2))


def test_small_types_mix_only_with_python_numbers():
    with pytest.raises(ofx.dtypes.TypePromotionError, match="float8_e5m2"):
        jnp.ones(2, jnp.float8_e5m2) + jnp.ones(2)
    assert jnp.issubdtype(jnp.int4, jnp.signedinteger) and jnp.issubdtype(jnp.float8_e5m2, jnp.floating)


def test_a_callback_takes_and_gives_small_types():
    x = jnp.array([[1, -2], [3, 4]], jnp.float8_e5m2)

    def negated(row):
        return ofx.pure_callback(lambda v: (v.view(np.uint8) ^ 128).view(v.dtype), row, row, vmap_method="sequential")

    result = ofx.jit(ofx.vmap(negated))(x)
    assert (result.dtype, result.tolist()) == (x.dtype, [[-1, 2], [-3, -4]])


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float4_e2m1fn])
@pytest.mark.parametrize("shape", [(1,), (3, 5), (4, 3), (3, 32), (0, 3)])
def test_four_bits_take_half_a_byte(dtype, shape):
    value = np.random.default_rng(0).integers(0, 4, shape).astype(dtype)
    value = value if dtype == ml_dtypes.uint2 else (value.astype(np.float32) * 2 - 3).clip(-4, 3).astype(dtype)
    x = jnp.asarray(value)
    turned = ofx.jit(lambda x: (x.T, x.astype(jnp.float32), x[::-1]), donate_argnums=0)(x.copy())
    assert x.on_device_size_in_bytes() == turned[0].on_device_size_in_bytes() == (value.size + 1) // 2
    others = x, x.reshape(-1)[1:], jnp.from_dlpack(x), ofx.jit(lambda y: jnp.stack([y, value]))(value)
    wanted = value.T, value.astype(np.float32), value[::-1], value, value.ravel()[1:], value, np.stack([value] * 2)
    for got, want in zip((*turned, *others), wanted, strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(np.asarray(got).astype(np.float32), want.astype(np.float32), strict=True)


def test_packed_arrays_are_cut_inside_a_byte_by_a_mesh():
    value = np.random.default_rng(0).integers(-8, 8, (3, 10)).astype(ml_dtypes.int4)
    mesh = Mesh(ofx.devices("cpu")[:2], "x")
    x = ofx.device_put(value, NamedSharding(mesh, PartitionSpec(None, "x")))
    np.testing.assert_array_equal(np.asarray(ofx.jit(lambda x: x[:, ::-1])(x)), value[:, ::-1])
    np.testing.assert_array_equal(np.asarray(x.addressable_shards[1].data), value[:, 5:])


def through_layers(x, layers):
    def once(x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ ofx.jit(lambda w: w.astype(x.dtype))(w)), w[::-1]), x, layers)

    x = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, once(s[1])[0]), (0, x))[1]
    return lax.cond(x[0, 0] > 0, once, lambda x: (x, layers), x)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn])
def test_loops_read_small_weights_where_they_lie(dtype):
    def last(x, layers):
        return through_layers(x, layers)[0]

    x, layers = ofx.ShapeDtypeStruct((8, 1024), jnp.bfloat16), ofx.ShapeDtypeStruct((8, 1024, 1024), dtype)
    assert plan_of(last, x, layers).arena_bytes < 2**20
    rng = np.random.default_rng(0)
    for width in (3, 4):
        arguments = rng.standard_normal((2, width), np.float32), rng.integers(-4, 4, (3, width, width)).astype(dtype)
        check(through_layers, arguments, tolerance=1e-4)


def test_small_indices_are_not_read_as_codes():
    x = np.arange(7).astype(ml_dtypes.int4)
    assert_same(ofx.jit(lambda x, i: lax.dynamic_slice(x, [i], [2], allow_negative_indices=False))(x, -x[1]), x[:2])


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2])
def test_small_integers_serve_as_indices(dtype):
    def uses(x, i):
        numbers = lax.GatherDimensionNumbers((), (0,), (0,))
        slices = lax.dynamic_slice(x, [i[0]], [2]), lax.dynamic_update_slice(x, -x[:2], [i[1]]), jnp.roll(x, i[0])
        picks = x[i], jnp.take(x, i), jnp.take_along_axis(x, i, 0), lax.gather(x, i[:, None], numbers, (1,))
        return *slices, *picks, x.at[i].add(1)

    x, i = jnp.arange(40), np.array([-1, 2, 3]).astype(dtype)
    for run in (uses, ofx.jit(uses)):
        for got, want in zip(run(x, jnp.asarray(i)), uses(x, i.astype(np.int32)), strict=True):
            np.testing.assert_array_equal(got, want)


def test_random_blocks_of_packed_arrays_are_read_and_updated():
    for seed in seeds(25):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.integers(1, 7, rng.integers(1, 4)))
        sizes = [rng.choice([1, size, rng.integers(1, size + 1)]) for size in shape]

        def step(x, starts, sizes=sizes):
            block = lax.dynamic_slice(x, starts[::-1], sizes)
            x = lax.cond(starts[0] > 0, lax.dynamic_update_slice, lambda x, *_: x, x, block + 1, starts)
            return x.at[starts[:1]].set(x[:1]), block

        def steps_of(x, starts, step=step):
            return lax.scan(step, x.reshape(-1).reshape(x.shape), starts)

        x = rng.integers(-8, 8, shape).astype(ml_dtypes.int4)
        check(steps_of, [x, rng.integers(-2, 7, (4, len(shape)), np.int32)])


def row_by_row(cache, row, i):
    return lax.fori_loop(0, i, lambda t, x: x.at[t].set(row + x[t // 2]), cache)


@pytest.mark.parametrize("width", [256, 255])
@pytest.mark.parametrize(
    "update", [lambda x, row, i: x.at[i].set(row), lambda x, row, i: x.at[i, 3].set(1), row_by_row]
)
def test_updating_a_row_of_a_packed_array_touches_only_that(update, width):
    cache, row = (ofx.ShapeDtypeStruct(shape, jnp.int4) for shape in ((2**16, width), (width,)))
    plan = compiler.lower(staged(update, cache, row, np.int32(0))[0], target_for("sm_90"), frozenset([0]))
    kernels = [call.kernel for step in steps.launch_sites(plan) for call in step.calls]
    assert max(kernel.counted_points for kernel in kernels) <= 2 * width
    assert plan.arena_bytes < 2**14
    assert all(step.source.nbytes < 2**14 for step in steps.walk(plan.steps) if isinstance(step, steps.Copy))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu])
def test_a_stack_of_small_weights_stays_small_on_a_mesh(dtype):
    def network(x, layers, rows):
        x = lax.scan(lambda x, w: (x @ w.astype(x.dtype) % 5, None), x, layers)[0]
        return x, layers[0][rows], layers[0].astype(x.dtype)[rows]

    rng, mesh = np.random.default_rng(0), Mesh(ofx.devices("cpu")[:2], "x")
    x, layers = np.ones((2, 64), np.float32), rng.choice([1, 2, 4], (64, 64, 64)).astype(np.float32).astype(dtype)
    split = ofx.device_put(layers, NamedSharding(mesh, PartitionSpec(None, "x")))
    rows = np.int32([3, 60])
    for got, want in zip(ofx.jit(network)(x, split, rows), network(x, jnp.asarray(layers), rows), strict=True):
        assert_same(got, np.asarray(want))
    memory = ofx.jit(network).lower(x, split, rows).compile().memory_analysis()
    assert memory.temp_size_in_bytes < layers.size // 4


def test_the_rows_of_a_packed_array_are_read_without_compiling(monkeypatch):
    value = np.random.default_rng(0).integers(-8, 8, (9, 7)).astype(ml_dtypes.int4)
    x = ofx.device_put(value, cpu := ofx.devices("cpu")[0])
    monkeypatch.setattr(cpu.backend, "compile", None)
    assert [row.tolist() for row in x] == value.tolist()


@pytest.mark.parametrize("devices", [1, 2])
def test_an_iota_is_rounded(devices):
    x = ofx.device_put(
        np.zeros(40, np.float32), NamedSharding(Mesh(ofx.devices("cpu")[:devices], "x"), PartitionSpec("x"))
    )
    counted = ofx.jit(lambda x: x + lax.iota(jnp.float8_e5m2, 40).astype(x.dtype))(x)
    np.testing.assert_array_equal(counted, np.arange(40).astype(jnp.float8_e5m2).astype(np.float32))
