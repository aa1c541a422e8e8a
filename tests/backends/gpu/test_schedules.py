"""Programs whose shapes lead to each schedule: compiled without a card, and on one compared with the CPU."""

import re

import ml_dtypes
import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax

BF16 = ml_dtypes.bfloat16
on_a_gpu = pytest.mark.skipif(ofx.default_backend() != "gpu", reason="needs a GPU backend")


def layer_norm_gradients(x, gain, upstream):
    def norm(x, gain):
        centred = x - x.mean(-1, keepdims=True)
        return centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain

    return ofx.vjp(norm, x, gain)[1](upstream)


def wide_softmax(x):
    return ofx.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)


def diffuse(u):
    return u.at[1:-1, 1:-1].add(0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]))


def bins(x):
    return (jnp.abs(x[:, 0]) * 1000).astype(jnp.int32) % 60 - 5


def swing(y):
    return lax.scan(lambda y, _: (y + 0.1 * jnp.sin(y[::-1]), y[0]), y, None, length=30)


def recur(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(jnp.dot(h, w, precision="highest") / 16 + x),) * 2, xs[0], xs)


def f32(*shape):
    return shape, np.float32


CASES = {
    "vectors": (lambda x, b: jnp.tanh(x + b), f32(300, 256), f32(256)),
    "vectors_with_a_tail": (lambda x, b: (x + b, x > b), f32(257, 301), f32(301)),
    "vectors_of_bfloat16": (lambda x: x * 2 + 1, ((70001,), BF16)),
    "bytes": (lambda x: (x * 3).astype(jnp.int8), ((70003,), np.uint8)),
    "shifted_loads": (diffuse, f32(260, 264)),
    "odd_lines": (diffuse, f32(259, 263)),
    "padded": (lambda x: jnp.pad(jnp.exp(x), ((1, 2), (3, 1))), f32(270, 260)),
    "joined": (lambda x, y: jnp.concatenate([x, y], 1), f32(300, 128), f32(300, 100)),
    "strided": (lambda x: x[::-3] * 2, f32(200003)),
    "transposed": (lambda x: x.transpose(0, 2, 1) + 1, f32(3, 150, 203)),
    "transposed_bfloat16": (lambda x: x.T, ((264, 270), BF16)),
    "gather": (lambda x, t: t[bins(x)], f32(1100, 64), f32(50, 64)),
    "scatter_add": (lambda x, t: t.at[bins(x)].add(x), f32(1100, 64), f32(50, 64)),
    "scatter_max": (lambda x, t: t.at[bins(x)].max(x), f32(300, 7), f32(50, 7)),
    "thread_a_row": (ofx.nn.softmax, f32(1000, 7)),
    "part_of_a_wavefront_a_row": (ofx.nn.softmax, f32(1001, 72)),
    "block_a_row": (ofx.nn.softmax, f32(21, 4096)),
    "odd_rows": (ofx.nn.softmax, f32(70, 1001)),
    "rows_in_shared_memory": (ofx.nn.log_softmax, f32(530, 33001)),
    "results_in_shared_memory": (ofx.nn.softmax, f32(530, 40003)),
    "a_few_rows_in_shared_memory": (ofx.nn.softmax, f32(5, 10003)),
    "arithmetic_in_pairs": (lambda x, y: ofx.nn.silu(x * y - 0.5) + x, ((300, 256), BF16), ((256,), BF16)),
    "rows_of_bfloat16": (wide_softmax, ((90, 768), BF16)),
    "rows_read_again": (wide_softmax, ((530, 120008), BF16)),
    "contiguous_rows": (lambda x: x.max(1), f32(3, 300, 1500)),
    "contiguous_rows_two_passes": (lambda x: ofx.nn.softmax(x, axis=1), f32(40, 50, 41)),
    "two_column_axes": (lambda x: x.sum((0, 2)), f32(30, 11, 500)),
    "whole_array": (lambda x: (x.sum(), (x > 9).any(), x.argmax()), f32(100003)),
    "column_sums": (lambda x: x.sum(0), f32(1003, 72)),
    "wide_column_sums": (lambda x: x.sum(0), f32(70, 1001)),
    "totals_beside_reductions": (layer_norm_gradients, f32(101, 768), f32(768), f32(101, 768)),
    "short_totals": (layer_norm_gradients, f32(333, 23), f32(23), f32(333, 23)),
    "totals_in_memory": (layer_norm_gradients, f32(530, 8191), f32(8191), f32(530, 8191)),
    "loop_in_a_thread": (ofx.vmap(swing), f32(100, 2)),
    "packed": (lambda *xs: [x * x.sum() for x in xs], *[f32(n, 33) for n in range(1, 41)]),
    "packed_through_a_table": (lambda *xs: [x + 1 for x in xs], *[f32(n % 5 + 2, 9) for n in range(300)]),
    "long_counted_loop": (recur, f32(64, 64), f32(301, 32, 64)),
}
LARGE = {"results_in_shared_memory", "rows_in_shared_memory", "rows_read_again", "totals_in_memory"}


def inputs(specs):
    rng = np.random.default_rng(0)
    return [
        rng.integers(0, 256, shape, dtype)
        if dtype == np.uint8
        else rng.standard_normal(shape, np.float32).astype(dtype)
        for shape, dtype in specs
    ]


def on_cpu(function, *arguments):
    with ofx.default_device("cpu"):
        return ofx.jit(lambda *given: function(*given))(*arguments)


def assert_agree(got, want):
    for a, b in zip(ofx.tree.leaves(got), ofx.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        tolerance = 1e-2 if a.dtype == BF16 else 2e-5
        a, b = np.asarray(a).astype(np.float32), np.asarray(b).astype(np.float32)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * np.abs(b).mean())


def kernels_of(name, taller=1):
    pytest.importorskip("cuda.bindings.nvrtc")
    function, *specs = CASES[name]
    specs = [((shape[0] * taller, *shape[1:]) if shape[1:] else shape, dtype) for shape, dtype in specs]
    return ofx.explain(function, target="sm_90")(*[ofx.ShapeDtypeStruct(*spec) for spec in specs]).kernels


def body(kernel):
    return kernel.source.partition("__global__")[2]


@pytest.mark.parametrize("dtype", [np.float32, np.bool_])
def test_teams_go_at_their_own_pace_only_if_their_folds_cannot_overlap(dtype):
    def function(x, y):
        z = jnp.where((x > 0).astype(dtype).max(1, keepdims=True), x - y, 0)
        return (z / (z * z).sum(1, keepdims=True)).sum(0)

    pytest.importorskip("cuda.bindings.nvrtc")
    x = ofx.ShapeDtypeStruct((16384, 1024), np.float32)
    assert ("meet()" in body(ofx.explain(function, target="sm_90")(x, x).kernels[0])) == (dtype is np.float32)


@on_a_gpu
@pytest.mark.parametrize("name", CASES)
def test_schedule_agrees_with_the_cpu(name):
    function, *specs = CASES[name]
    arguments = inputs(specs)
    assert_agree(ofx.jit(function)(*arguments), on_cpu(function, *arguments))


@on_a_gpu
@pytest.mark.parametrize("name", [name for name in CASES if name not in LARGE and "packed" not in name])
def test_eager_operations_agree_with_the_cpu(name):
    function, *specs = CASES[name]
    arguments = inputs(specs)
    assert_agree(function(*map(jnp.asarray, arguments)), on_cpu(function, *arguments))


@on_a_gpu
def test_new_shapes_do_not_compile_again(monkeypatch):
    def work(n):
        x = jnp.asarray(np.ones((n, n + 3), np.float32))
        return float((jnp.sin(x) * 2 + x[0]).sum(1).max())

    for n in (20, 21, 22, 23):
        work(n)
    monkeypatch.setattr("ofx.backends.gpu.compiled_module.Toolchain._compile_batch", lambda *_: pytest.fail("compiled"))
    for n in range(24, 44):
        assert work(n) == pytest.approx((n + 3) * (2 * np.sin(1) + 1), rel=1e-5)


@on_a_gpu
def test_samplers_do_not_compile_for_new_shapes_and_give_the_compiled_bits(monkeypatch):
    def draw(n, key):
        samplers = ofx.random.normal, ofx.random.uniform, lambda *given: ofx.random.randint(*given, 0, 9)
        return [sample(part, (n, n + 3)) for sample, part in zip(samplers, ofx.random.split(key, 3))]

    key = ofx.random.key(1)
    want = ofx.jit(draw, static_argnums=0)(31, key)
    for n in (20, 21, 22, 23):
        draw(n, key)
    monkeypatch.setattr("ofx.backends.gpu.compiled_module.Toolchain._compile_batch", lambda *_: pytest.fail("compiled"))
    for got, expected in zip(draw(31, key), want):
        np.testing.assert_array_equal(got, expected)


@on_a_gpu
@pytest.mark.parametrize("count", [0, 1, 8, 37])
def test_a_small_while_loop_never_waits_to_read_its_flag(count, monkeypatch):
    from ofx.backends.gpu.runtime.context import Context

    def step(state):
        i, x, history = state
        return i + 1, x / x.sum() + 0.25, history.at[i].set(x[0])

    loop = ofx.jit(lambda n, *start: ofx.lax.while_loop(lambda state: state[0] < n, step, (0, *start)))
    start, read, reads = (np.linspace(1, 2, 300, dtype=np.float32), np.zeros(50, np.float32)), Context.read, []
    with ofx.default_device("cpu"):
        want = loop(count, *start)
    monkeypatch.setattr(Context, "read", lambda *given: reads.append(0) or read(*given))
    got = loop(count, *start)
    assert not reads
    for one, other in zip(got, want):
        np.testing.assert_allclose(one, other, rtol=1e-5)


@on_a_gpu
def test_an_exponential_of_narrow_logits_has_the_same_bits_in_every_kernel():
    def function(x):
        logits = x.astype(np.float32) * 1.3
        weights = jnp.exp(logits - 2)
        top = weights.max(1, keepdims=True)
        return logits, jnp.where(weights == top, top.sum(), 0)

    x = np.random.default_rng(0).normal(size=(64, 300)).astype(ml_dtypes.bfloat16)
    assert np.asarray(ofx.jit(function)(x)[1]).any(1).all()


@on_a_gpu
def test_division_is_correctly_rounded_over_the_whole_range():
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 2**32, (2, 2**17), np.uint32).view(np.float32)
    edges = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 1e-38, 3.4e38, -3.4e38, 1e38, 1e-30, 3, -7])
    # Lanes take the slow path together, so half of the pairs are ordinary and each edge case fills a vector.
    a[: 2**16], b[: 2**16] = rng.standard_normal((2, 2**16))
    a[: 4 * edges.size**2], b[: 4 * edges.size**2] = (grid.ravel().repeat(4) for grid in np.meshgrid(edges, edges))
    got = np.asarray(ofx.jit(jnp.divide)(a, b))
    with np.errstate(all="ignore"):
        want = a / b
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@on_a_gpu
@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_narrow_arithmetic_is_correctly_rounded_over_the_whole_range(dtype):
    a = np.arange(2**16, dtype=np.uint16).view(dtype)
    b = np.random.default_rng(0).permutation(a)
    *exact, logistic = ofx.jit(lambda a, b: (a + b, a - b, a * b, a * b + a, lax.logistic(a)))(a, b)
    with np.errstate(all="ignore"):
        for got, want in zip(exact, (a + b, a - b, a * b, a * b + a), strict=True):
            got, want = np.asarray(got, np.float32), want.astype(np.float32)
            np.testing.assert_array_equal(got, want)
            np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))
        want = (1 / (1 + np.exp(-a.astype(np.float64)))).astype(dtype).astype(np.float32)
    np.testing.assert_allclose(
        np.asarray(logistic, np.float32), want, rtol=float(ml_dtypes.finfo(dtype).eps), atol=3e-39
    )


@on_a_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("pattern", ["ik,kj->ij", "ki,jk->ij", "bik,bjk->bij", "bki,kj->bij"])
def test_products_match_numpy(pattern, dtype):
    sizes = {"b": 3, "i": 70, "j": 131, "k": 97}
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-1, 2, [sizes[axis] + 1 for axis in axes]) for axes in pattern.split("->")[0].split(","))

    def product(library, a, b):
        return library.einsum(pattern, a[(slice(1, None),) * a.ndim], b[(slice(-1),) * b.ndim])

    got = ofx.jit(lambda a, b: product(jnp, a, b))(jnp.asarray(a, dtype), jnp.asarray(b, dtype))
    np.testing.assert_array_equal(np.asarray(got).astype(int), product(np, a, b))


@pytest.mark.parametrize("name", CASES)
def test_schedule_compiles_without_spills(name):
    fused = [kernel for kernel in kernels_of(name) if kernel.kind == "fused"]
    assert fused
    assert all(kernel.binary[:4] == b"\x7fELF" and kernel.registers and not kernel.spills for kernel in fused)


@pytest.mark.parametrize("name", ["shifted_loads", "odd_lines", "block_a_row", "odd_rows"])
def test_large_arrays_move_sixteen_bytes_at_a_time(name):
    assert all("load<4>" in body(kernel) and "store<4>" in body(kernel) for kernel in kernels_of(name, 101))


@pytest.mark.parametrize("name", ["block_a_row", "odd_rows", "rows_in_shared_memory"])
def test_a_row_that_fits_is_read_once(name):
    (kernel,) = kernels_of(name)
    first_pass, _, later_passes = body(kernel).partition("in_wavefront")
    assert "load<4>" in first_pass or "copy_vector" in first_pass
    assert not re.search(r"load<|b0\[", later_passes)


def test_kernels_that_differ_only_in_size_share_their_code():
    (kernel,) = kernels_of("packed_through_a_table")
    assert kernel.source.count("INLINE void pack_") == 1
