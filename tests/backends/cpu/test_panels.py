"""Generated products of any size. The numbers are small integers, so that every sum is exact."""

import operator

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.backends.cpu.codegen import denormals, panel_blocking, steps
from tests.backends.cpu.test_contraction import integers, run

SIZES = [
    (3, 7, 16, 9), (5, 13, 33, 17), (1, 101, 401, 530), (1, 290, 900, 35), (2, 9, 390, 4), (1, 50, 500, 64),
    (1, 509, 43, 1031), (1, 256, 257, 129), (40, 21, 5, 48),
]  # fmt: skip
LAYOUTS = ["mk,kn", "km,kn", "mk,nk", "km,nk"]


def operands(layout, dtype=np.float32, **sizes):
    return [integers(*map(sizes.get, letters), dtype=dtype) for letters in layout.split(",")]


@pytest.mark.parametrize("b, m, k, n", SIZES)
def test_every_layout(b, m, k, n, monkeypatch):
    monkeypatch.setattr(panel_blocking, "_WORTH_FITTING", 0)
    for layout in LAYOUTS:
        spec = f"b{layout.replace(',', ',b')}"
        x, w = operands(spec, b=b, m=m, k=k, n=n)
        result, _ = run(lambda x, w, spec=spec: jnp.einsum(f"{spec}->bmn", x, w), x, w)
        assert_array_equal(result, np.einsum(f"{spec}->bmn", x, w, optimize=True))


@pytest.mark.parametrize("n, dtype", [(3, np.float32), (12, np.int8), (17, np.float32), (32, np.float32)])
def test_few_columns_take_the_left_operand_in_groups(n, dtype, monkeypatch):
    monkeypatch.setattr(panel_blocking, "_WORTH_GROUPING", 0)
    sums = "int32" if dtype is np.int8 else "float32"
    for layout, m, k in ("mk,kn", 1301, 52), ("mk,nk", 1203, 58), ("km,kn", 1300, 59), ("km,kn", 1302, 55):
        x, w = operands(layout, dtype, m=m, k=k, n=n)
        result, _ = run(lambda x, w, spec=layout: jnp.einsum(f"{spec}->mn", x, w, preferred_element_type=sums), x, w)
        assert_array_equal(result, np.einsum(f"{layout}->mn", x.astype(sums), w.astype(sums)))


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize("m, k, n", [(301, 801, 67), (700, 40, 1001), (611, 900, 333), (99, 50, 11)])
def test_an_epilogue_in_place_adds_once(m, k, n, threads, monkeypatch):
    monkeypatch.setattr(steps, "thread_count", lambda: threads)
    total, x, w, bias = integers(m, n), integers(m, k), integers(k, n), integers(n)
    result, plan = run(lambda total, x, w, b: total + abs(x @ w + b), total.copy(), x, w, bias, donated={0})
    assert_array_equal(result, total + abs(x @ w + bias))
    assert (len(plan.steps), plan.donations) == (1, ((0, 0),))


def test_a_factor_is_not_overwritten_by_its_own_product():
    x, w = integers(200, 200), integers(200, 200) // 2
    assert_array_equal(run(lambda x, w: x + x @ w, x.copy(), w, donated={0})[0], x + x @ w)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.int8], ids=lambda dtype: dtype.__name__)
def test_narrow_operands_are_not_copied(dtype, layout):
    x, w = operands(layout, dtype, m=131, k=403, n=93)
    sums = "int32" if dtype is np.int8 else "float32"
    result, plan = run(lambda x, w: jnp.einsum(f"{layout}->mn", x, w, preferred_element_type=sums), x, w)
    assert_array_equal(result, np.einsum(f"{layout}->mn", x.astype(sums), w.astype(sums)))
    assert plan.arena_bytes <= result.nbytes + 256


@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.parametrize("layout", LAYOUTS[:3:2])
def test_long_sums_of_large_bytes_are_exact(m, layout):
    x, w = (each // 3 * 2 + 125 for each in operands(layout, np.int8, m=m, k=40_001, n=67))
    result, _ = run(lambda x, w: jnp.einsum(f"{layout}->mn", x, w, preferred_element_type="int32"), x, w)
    assert_array_equal(result, np.einsum(f"{layout}->mn", x.astype("f8"), w.astype("f8"), optimize=True))


def test_doubles():
    x, w = integers(75, 301, dtype=np.float64) + 2**30, integers(301, 301, dtype=np.float64)
    for product in lambda x, w: x @ w, lambda x, w: x @ w.T:
        assert_array_equal(ofx.jit(product)(jnp.asarray(x, "float64"), jnp.asarray(w, "float64")), product(x, w))


@pytest.mark.parametrize("spec", ["mk,kn", "mk,nk", "km,kn"])
@pytest.mark.parametrize("side", [0, 1])
def test_four_bit_operands_are_unpacked_as_they_are_read(spec, side):
    def product(xp, x, codes, scales):
        groups = xp.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, 32).astype("float32")
        w = (groups * scales[..., None] - 7).reshape(len(codes), -1)
        return xp.einsum(f"{spec}->mn", *[(w, x), (x, w)][side])

    sizes = dict.fromkeys("mnk", 77) | dict(zip(spec.split(",")[side], (203, 13 * 32)))
    arguments = operands(spec, **sizes)[1 - side], integers(203, 13 * 16, dtype=np.uint8, low=0, high=256)
    result, plan = run(lambda *args: product(jnp, *args), *arguments, integers(203, 13))
    assert_array_equal(result, product(np, *arguments, integers(203, 13)))
    assert plan.arena_bytes <= result.nbytes + 256


@pytest.mark.parametrize(
    "inputs, outputs, stride, dilation, groups, layout",
    [(3, 20, 1, 1, 1, "NHWC"), (32, 5, 2, 1, 1, "NHWC"), (24, 72, 1, 2, 1, "NCHW"), (36, 48, 1, 1, 3, "NHWC")],
)
def test_convolutions_and_their_gradients_store_no_patches(inputs, outputs, stride, dilation, groups, layout):
    def both(x, w):
        numbers = layout, "HWIO", layout
        convolve = lambda x, w: lax.conv_general_dilated(  # noqa: E731
            x, w, (stride,) * 2, "SAME", None, (dilation,) * 2, numbers, groups
        )
        y, pull_back = ofx.vjp(convolve, x, w)
        return jnp.concatenate([each.ravel() for each in (y, *pull_back(y % 3))])

    x = integers(*map({"N": 2, "H": 19, "W": 23, "C": inputs}.get, layout))
    w = integers(5, 5, inputs // groups, outputs)
    result, plan = run(both, x, w)
    assert_array_equal(result, ofx.make_jaxpr(both)(x, w).interpret(x, w)[0])
    assert plan.arena_bytes < 5 * result.nbytes


def test_a_narrow_convolution_stores_no_patches():
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 1, 1, None, "float32")

    x, w = integers(3, 201, 13, dtype=ml_dtypes.bfloat16), integers(9, 13, 37, dtype=ml_dtypes.bfloat16)
    result, plan = run(convolve, x, w)
    assert_array_equal(result, ofx.make_jaxpr(convolve)(x, w).interpret(x, w)[0])
    assert plan.arena_bytes < 3 * x.nbytes


@pytest.mark.parametrize("dtype", [np.float32, np.int8], ids=lambda dtype: dtype.__name__)
def test_the_weights_of_experts_are_not_copied(dtype):
    def experts(x, codes, scales, sizes):
        return lax.ragged_dot(x, codes if dtype is np.float32 else codes.astype(x.dtype) * scales, sizes)

    x, codes, scales = integers(200, 700), integers(4, 700, 630, dtype=dtype), integers(4, 1, 630)
    arguments = x, codes, scales, np.array([130, 0, 7, 63], np.int32)
    result, plan = run(experts, *arguments)
    assert_array_equal(result, ofx.make_jaxpr(experts)(*arguments).interpret(*arguments)[0])
    assert plan.arena_bytes < 4 * codes.size


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_grouped_rows_are_gathered_and_narrowed_by_their_product(dtype):
    x, w, sizes = integers(701, 130, dtype=dtype), integers(3, 130, 99, dtype=dtype), np.array([300, 0, 390], np.int32)
    result, plan = run(lax.ragged_dot, x, w, sizes)
    expected = [part.astype(np.float32) @ w[at].astype(np.float32) for at, part in ((0, x[:300]), (2, x[300:690]))]
    assert_array_equal(result, np.concatenate([*expected, np.zeros((11, 99))]).astype(dtype))
    assert plan.arena_bytes < 1.7 * result.nbytes


def test_heads_are_read_where_they_lie():
    q, k = integers(2, 50, 3, 24), integers(2, 70, 3, 24)
    result, plan = run(lambda q, k: jnp.einsum("bqhd,bkhd->bhqk", q, k), q, k)
    assert_array_equal(result, np.einsum("bqhd,bkhd->bhqk", q, k))
    assert plan.arena_bytes == 0


def test_a_loop_does_not_copy_its_stacked_weights():
    x, stack = integers(40, 150), integers(3, 150, 150)
    result, plan = run(lambda x, stack: lax.scan(lambda x, w: (jnp.sign(x @ w), None), x, stack)[0], x, stack)
    assert_array_equal(result, np.sign(np.sign(np.sign(x @ stack[0]) @ stack[1]) @ stack[2]))
    assert plan.arena_bytes < stack[0].nbytes


def test_gathered_padded_joined_and_spread_operands():
    def products(xp, table, rows, w):
        joined, padded = xp.concatenate([table[:45], table[45:90]], 1), xp.pad(w, ((3, 67), (1, 2)))
        spread = xp.broadcast_to(table[0], (45, 70))
        return xp.concatenate([table[rows] @ w, (joined @ padded)[:, 1:-2], spread @ w[::-1], joined[:, ::2] @ w])

    arguments = integers(100, 70), integers(57, dtype=np.int32, low=0, high=100), integers(70, 37)
    assert_array_equal(run(lambda *args: products(jnp, *args), *arguments)[0], products(np, *arguments))


def test_an_infinity_stays_in_its_own_row_and_column():
    x, w = integers(45, 101, low=1), integers(67, 101, low=1)
    x[44, -1] = w[3, -1] = w[-1, 0] = np.inf
    assert_array_equal(run(lambda x, w: x @ w.T, x, w)[0], (x[:, None] * w).sum(-1))


@pytest.mark.skipif(not denormals.are_slow(), reason="this processor multiplies them as they are")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m, k, n", [(101, 801, 331), (5204, 60, 7), (2602, 62, 17), (909, 130, 80)])
def test_blocks_of_denormal_factors_are_summed_in_float64(m, k, n, layout, monkeypatch):
    monkeypatch.setattr(panel_blocking, "_WORTH_MINDING", 0)
    x, w = operands(layout, m=m, k=k, n=n)
    exact = np.einsum(f"{layout}->mn", x, w, optimize=True)
    tiny, finish = x * np.float32(2.0**-140), abs if layout.startswith("k") else operator.pos
    # In float32, each term would be rounded to zero.
    result, _ = run(lambda x, w: finish(jnp.einsum(f"{layout}->mn", x, w)), tiny, w * np.float32(2.0**-16))
    assert result.any() and np.abs(result.astype(float) * 2.0**149 - finish(exact) / 128).max() <= 4
    result, _ = run(lambda x, w: finish(jnp.einsum(f"{layout}->mn", x, w)), tiny, w * np.float32(2.0**100))
    assert_array_equal(result, finish(exact) * np.float32(2.0**-40))


@pytest.mark.parametrize("left, right", [(-140, 100), (100, -140), (-70, -70)])
def test_denormal_factors_and_sums_are_kept(left, right):
    x, w = integers(40, 50), integers(50, 60)
    result, _ = run(lambda x, w: x @ w, np.ldexp(x, left), np.ldexp(w, right))
    assert_array_equal(result, np.ldexp(x @ w, left + right))
