"""Generated products and block programs are exact: in the IR's interpreter, and on a card if there is one."""

import random

import ml_dtypes
import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.compiler.planning.plan import Launch, Product, Repeat, walk
from ofx.kernel.printer import show
from ofx.kernel.sweep_ir import Sweep
from ofx.kernel.tile_ir import Contraction
from tests.compiler.interpreted import CARDS, check, nests, plan_of
from tests.compiler.random_programs import seeds
from tests.compiler.tile_programs import (
    bounded,
    fuse_every_chain,
    generate_products,
    random_chain,
    random_coded_product,
    random_convolution,
    random_decoding,
    random_gram_matrix,
    random_loop,
    random_product,
    random_search,
    random_table,
    small,
    split_every_sweep,
    sweep_every_chain,
)

ON_A_GPU = ofx.default_backend() == "gpu"


def card_for(seed):
    return None if ON_A_GPU else list(CARDS)[seed % len(CARDS)]


@pytest.mark.parametrize("seed", seeds(48))
def test_products_with_prologues_and_epilogues_are_exact(seed, monkeypatch):
    generate_products(monkeypatch.setattr, staged=seed % 2)
    check(*random_product(seed), card_for(seed))


@pytest.mark.parametrize("seed", seeds(8))
def test_a_product_with_its_own_transpose_is_half_computed_and_exact(seed, monkeypatch):
    function, arguments = random_gram_matrix(seed, monkeypatch.setattr)
    assert [nest.is_triangular for nest in nests(plan_of(function, *arguments), Contraction)] == [True]
    check(function, arguments, card_for(seed))


@pytest.mark.parametrize(("function", "is_half"), [(lambda x: x @ x.T, True), (lambda x: x @ x[::-1].T, False)])
def test_only_a_symmetric_product_is_mirrored(function, is_half):
    plan = plan_of(function, ofx.ShapeDtypeStruct((3000, 8192), np.float32))
    assert any(nest.is_triangular for nest in nests(plan, Contraction)) == is_half


@pytest.mark.parametrize("seed", seeds(24))
def test_tables_that_are_never_stored_are_exact(seed, monkeypatch):
    sweep_every_chain(monkeypatch.setattr)
    split_every_sweep(monkeypatch.setattr, 1 + seed % 4)
    function, arguments = random_table(seed)
    assert nests(plan_of(function, *arguments), Sweep)
    check(function, arguments, card_for(seed))


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan, np.finfo(np.float32).max, 2**24 - 1, 2.0**-100])
def test_the_highest_precision_keeps_what_float32_holds(odd, monkeypatch):
    sweep_every_chain(monkeypatch.setattr)
    rng = random.Random(0)
    x, y, values = (small(rng, (lines, 24), np.float32, 1) for lines in (40, 70, 70))
    # Each sum that has the odd number has no other term.
    x[3], y[5], values[:, 2] = 0, 0, 0
    x[3, 7] = y[5, 9] = values[11, 2] = odd

    def function(x, y, values):
        table = jnp.dot(x, y.T, precision="highest")
        weights = jnp.where(table > 0, 1.0, 0.0)
        finite = jnp.where(jnp.isnan(table), 0.5, table)
        return table.max(1), finite.max(1), finite.min(0), jnp.dot(weights, values, precision="highest")

    assert nests(plan_of(function, x, y, values), Sweep)
    with np.errstate(all="ignore"):
        check(function, [x, y, values], card_for(0), has_nan=True)


def test_the_highest_precision_does_not_overflow_where_float32_would_not(monkeypatch):
    sweep_every_chain(monkeypatch.setattr)
    x = np.eye(24, dtype=np.float32) * np.float32(2.0**64 - 2.0**51)

    def function(x, y):
        return jnp.dot(x, y.T, precision="highest").max(1)

    assert nests(plan_of(function, x, x), Sweep)
    check(function, [x, x], card_for(0), 2**-22)


@pytest.mark.parametrize("wanted", [(2,), (1, 2)])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("precision", ["default", "highest"])
def test_sweeps_along_rows_and_along_columns_agree_on_each_minimum(precision, dtype, wanted, monkeypatch):
    sweep_every_chain(monkeypatch.setattr)
    rng, rows = np.random.default_rng(0), 2**15 if ON_A_GPU else 70
    arguments = [rng.normal(size=shape).astype(dtype) for shape in ((rows, 48), (100, 48), (100,))]

    def chamfer(x, y, bias):
        return (bias - jnp.dot(x, y.T, precision=precision, preferred_element_type=np.float32)).min(1).sum()

    def lines_found(x, y, bias):
        *others, counts = ofx.grad(chamfer, wanted)(x, y, bias.astype(np.float32))
        return counts.sum(), others

    assert {sweep.own.name for sweep in nests(plan_of(lines_found, *arguments), Sweep)} == {"row", "column"}
    assert abs(ofx.jit(lines_found)(*arguments)[0] - rows) < 0.1


def at_peaks(table, values):
    return jnp.where(table == table.max(1, keepdims=True), values, 0).sum(1)


def narrow(table):
    return table.astype(ml_dtypes.bfloat16).astype(np.float32)


MEETING_THEIR_PEAKS = {
    "another product": lambda x, y: at_peaks(values=x @ y.T, table=x[::-1] @ y.T),
    "a given table": lambda x, y: at_peaks(narrow(x[:, :1] * y[:, 0]), x @ y.T),
    "a given softmax": lambda x, y: (ofx.nn.softmax(narrow(300 * x[:, :1] * y[:, 0])) * (x @ y.T)).sum(1),
    "the overall peak": lambda x, y: jnp.exp((s := (x @ y.T).astype(jnp.bfloat16) * 30) - s.max()).sum(1, np.float32),
    "a quotient": lambda x, y: ((s := x @ y.T) / s.max(1, keepdims=True) == 1).sum(1),
    "a whole quotient": lambda x, y: ((s := abs(x @ y.T)) / s.max(1, keepdims=True)).astype(int).sum(1),
}


@pytest.mark.parametrize("name", MEETING_THEIR_PEAKS)
def test_a_table_and_its_peaks_are_rounded_alike(name, monkeypatch):
    sweep_every_chain(monkeypatch.setattr)
    arguments = [
        np.random.default_rng(lines).normal(size=(lines, 24)).astype(np.float16).astype(np.float32)
        for lines in (70, 90)
    ]
    check(MEETING_THEIR_PEAKS[name], arguments, card_for(0), 1e-2)


def test_the_highest_precision_divides_by_a_denormal_total(monkeypatch):
    sweep_every_chain(monkeypatch.setattr)

    def regression(x, y, values):
        weights = jnp.exp(jnp.dot(x, y.T, precision="highest") - 104)
        return jnp.dot(weights / weights.sum(1, keepdims=True), values, precision="highest")

    ones = np.ones((32, 8), np.float32)
    assert nests(plan_of(regression, ones, ones, ones), Sweep)
    check(regression, [ones] * 3, card_for(0))


@pytest.mark.parametrize("seed", seeds(18))
def test_searches_of_a_table_keep_its_ties_and_its_nan(seed, monkeypatch):
    sweep_every_chain(monkeypatch.setattr)
    split_every_sweep(monkeypatch.setattr, 1 + seed % 4)
    function, arguments = random_search(seed)
    plan = plan_of(function, *arguments)
    assert nests(plan, Sweep) and not nests(plan, Contraction) and not any(isinstance(x, Product) for x in plan.steps)
    check(function, arguments, card_for(seed), has_nan=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_far_end_of_a_sort_meets_the_right_sums(axis, monkeypatch):
    sweep_every_chain(monkeypatch.setattr)
    arguments = [small(random.Random(lines), (lines, 24), np.float32) for lines in (40, 90)]
    check(lambda x, y: jnp.argsort((s := x @ y.T) * s.sum(axis, keepdims=True))[:, -3:], arguments, card_for(0))


@pytest.mark.parametrize("seed", seeds(12))
def test_attention_of_few_queries_is_exact_in_any_number_of_parts(seed, monkeypatch):
    sweep_every_chain(monkeypatch.setattr)
    split_every_sweep(monkeypatch.setattr, 1 + seed % 4)
    function, arguments = random_decoding(seed)
    assert len(nests(plan_of(function, *arguments), Sweep)) == 1
    check(function, arguments, card_for(seed), 2e-7, has_nan=True)


@pytest.mark.parametrize(
    "reduce",
    [lambda s: s.min(1).sum() + s.min(0).sum(), lambda s: jnp.exp(-s).mean(), lambda s: ofx.nn.logsumexp(s, 1)],
)
def test_a_large_table_that_is_only_reduced_is_not_stored(reduce):
    points = ofx.ShapeDtypeStruct((15_000, 64), np.float32)
    plan = plan_of(lambda x, y: reduce((y * y).sum(1) - 2 * jnp.dot(x, y.T, precision="default")), points, points)
    assert plan.arena_bytes < 2.1 * 15_000 * 64 * 4  # The points, rounded.
    assert show(nests(plan, Sweep)[0]).startswith("sweep batch < 1")


FIELDS = {
    "bytes": (np.uint8, lambda x: [x]),
    "signed bytes": (np.int8, lambda x: [x]),
    "reinterpreted": (np.uint8, lambda x: [x.astype(np.int8), (x.astype(np.int8) >> 1).astype(np.uint8)]),
    "nibbles": (np.uint8, lambda x: [x & 15, x >> 4]),
    "signed nibbles": (np.int8, lambda x: [x << 4 >> 4, x >> 4]),
    "unlike": (np.int8, lambda x: [x & 15, x >> 4]),
    "words": (np.int32, lambda x: [x >> 4 * at & 15 for at in range(8)]),
    "across bytes": (np.uint32, lambda x: [x >> 7 * at & 127 for at in range(4)]),
    "wide across bytes": (np.int32, lambda x: [x << 5 * at + 3 >> 24 for at in range(4)]),
}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("kind", FIELDS if ON_A_GPU else ["nibbles"])
def test_weights_in_fields_of_bits_are_widened_exactly(kind, dtype, monkeypatch):
    generate_products(monkeypatch.setattr, staged=False)
    (storage, fields), rng = FIELDS[kind], random.Random(0)

    def layer(x, words, scales, offsets):
        codes = jnp.stack(fields(words), -1).reshape(48, 4, 32).astype(np.float32)
        weights = (codes * scales + offsets).astype(dtype).reshape(48, 128)
        return jnp.dot(x, weights.T, preferred_element_type=np.float32)

    words = small(rng, (48, 128 // len(fields(np.ones(1, storage)))), storage, 2**31)
    check(layer, [small(rng, (3, 128), dtype), words, *small(rng, (2, 48, 4, 1), dtype)], card_for(0))


@pytest.mark.parametrize("seed", seeds(12))
def test_convolutions_with_epilogues_are_exact(seed):
    check(*random_convolution(seed), card_for(seed))


@pytest.mark.parametrize("seed", seeds(18))
def test_loops_in_blocks_are_exact(seed):
    function, arguments, tolerance = random_loop(seed)
    check(function, arguments, card_for(seed), tolerance)


@pytest.mark.parametrize("seed", seeds(6))
def test_chains_in_blocks_are_exact(seed, monkeypatch):
    fuse_every_chain(monkeypatch.setattr)
    function, arguments, tolerance = random_chain(seed)
    check(function, arguments, None if ON_A_GPU else "small", tolerance)


def recurrent_network(weights, inputs):
    def cell(state, given):
        keep, new, out = jnp.split(state @ weights + given, 3, axis=1)
        state = bounded(jnp.where(keep > 0, state, new))
        return state, state * bounded(out)

    return ofx.lax.scan(cell, inputs[0, :, : len(weights)], inputs)


@pytest.mark.parametrize("length", [16, 17])
def test_a_cell_too_wide_for_a_block_is_one_launch_a_step_with_no_copy(length):
    rng = random.Random(length)
    arguments = small(rng, (256, 768), np.float32, 1), small(rng, (length, 16, 768), np.float32)
    loop = next(step for step in plan_of(recurrent_network, *arguments).steps if isinstance(step, Repeat))
    assert (loop.count, [type(step) for step in loop.body]) == (length // 2, [Launch, Launch])
    check(recurrent_network, arguments, card_for(0))


@pytest.mark.parametrize("seed", seeds(4))
def test_ragged_products_and_their_gradients_are_exact(seed, monkeypatch):
    rng = random.Random(seed)
    generate_products(monkeypatch.setattr, staged=seed % 2)
    rows, groups = rng.choice([7, 300]), rng.choice([2, 5])
    sizes = np.array([rng.choice([0, 1, rows // groups, rows // groups]) for _ in range(groups)], np.int32)

    def with_gradients(x, w, sizes):
        y, pull_back = ofx.vjp(lambda x, w: ofx.lax.ragged_dot(x, w, sizes), x, w)
        return y, pull_back(y % 3)

    arguments = small(rng, (rows, 40), np.float32), small(rng, (groups, 40, 33), np.float32), sizes
    x, w = arguments[:2]
    owners = np.repeat(np.arange(groups + 1), [*sizes, rows - sizes.sum()])
    chosen = np.eye(groups + 1, groups, dtype=np.float32)[owners]
    y = np.einsum("mg,mk,gkn->mn", chosen, x, w)
    wanted = y, np.einsum("mg,mn,gkn->mk", chosen, y % 3, w), np.einsum("mg,mk,mn->gkn", chosen, x, y % 3)
    for got, want in zip(ofx.tree.leaves(ofx.jit(with_gradients)(*arguments)), wanted, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("card", ["sm_90", "gfx942"])
@pytest.mark.parametrize("precision", ["default", "highest"])
def test_the_weights_of_experts_are_not_copied(card, precision):
    shapes = ((16384, 2048), np.float32), ((32, 2048, 4096), np.float32), ((32,), np.int32)
    x, w, sizes = (ofx.ShapeDtypeStruct(*each) for each in shapes)
    plan = plan_of(lambda *arrays: ofx.lax.ragged_dot(*arrays, precision=precision), x, w, sizes, card=card)
    assert plan.arena_bytes < 4 * w.size / 2


@pytest.mark.parametrize("seed", seeds(8))
def test_large_products_of_bytes_go_to_the_library_in_any_layout(seed):
    rng = random.Random(seed)
    e4m3, e5m2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
    left, right = [(np.int8, np.int8), (e4m3, e4m3), (e4m3, e5m2), (e5m2, e4m3)][seed % 4]
    m, n, k = (rng.choice([1024, 1031]) if seed % 4 == 0 else rng.choice([336, 397]) for _ in range(3))
    axes = rng.randrange(2), rng.randrange(2)

    def product(x, y):
        sums = np.int32 if left is np.int8 else np.float32 if seed < 4 else ml_dtypes.bfloat16
        return ofx.lax.dot_general(x, y.T, ((axes[:1], axes[1:]), ((), ())), "default", sums)

    arguments = small(rng, (m, k) if axes[0] else (k, m), left), small(rng, (k, n) if axes[1] else (n, k), right)
    assert any(isinstance(step, Product) and step.dtype.itemsize == 1 for step in plan_of(product, *arguments).steps)
    check(product, arguments, None if ON_A_GPU else "sm_90")


@pytest.mark.parametrize("seed", seeds(8))
def test_amd_multiplies_eight_bit_floats_as_they_are(seed, monkeypatch):
    generate_products(monkeypatch.setattr, staged=seed % 2)
    kinds = ml_dtypes.float8_e4m3fn if seed % 3 else ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz
    function, arguments = random_coded_product(seed, kinds)
    (product,) = nests(plan_of(function, *arguments, card="gfx942"), Contraction)
    assert " as f8_e" in show(product)
    check(function, arguments, None if ON_A_GPU else "gfx942")


def test_eight_bit_floats_that_a_loop_computes_are_multiplied_as_they_are():
    def layers(x, weights):
        def layer(x, w):
            return (jnp.dot(x, w, precision="default", preferred_element_type=np.float32) % 3).astype(x.dtype), None

        return ofx.lax.scan(layer, x, weights)[0]

    rng = random.Random(0)
    arguments = [small(rng, shape, ml_dtypes.float8_e4m3fn) for shape in ((300, 400), (5, 400, 400))]
    assert any(isinstance(step, Product) and step.codings for step in walk(plan_of(layers, *arguments).steps))
    check(layers, arguments, None if ON_A_GPU else "sm_90")


@pytest.mark.parametrize("seed", seeds(6))
def test_a_staged_product_sums_its_columns_in_its_own_kernel(seed, monkeypatch):
    rng = random.Random(seed)
    generate_products(monkeypatch.setattr, staged=True)
    m, n, dtype = (
        rng.choice([64, 200, 333]),
        rng.choice([40, 64, 131, 300]),
        rng.choice([ml_dtypes.bfloat16, np.float32]),
    )

    def backward(dy, w, h):
        dh = jnp.where(h > 0, jnp.matmul(dy, w.T, precision="default"), 0)
        return dh, dh.sum(0, dtype=np.float32), (dh * h).sum(0, dtype=np.float32)

    arguments = small(rng, (m, 32), dtype, 1), small(rng, (n, 32), dtype, 1), small(rng, (m, n), dtype)
    assert [len(nest.totals) for nest in nests(plan_of(backward, *arguments), Contraction)] == [2]
    check(backward, arguments, card_for(seed))


def test_a_huge_table_that_is_reduced_both_ways_is_not_stored():
    def loss(images, texts):
        scores = images @ texts.T
        return (ofx.nn.logsumexp(scores, 0) + ofx.nn.logsumexp(scores, 1)).sum()

    points = ofx.ShapeDtypeStruct((2**17, 128), ml_dtypes.bfloat16)
    assert plan_of(ofx.grad(loss, (0, 1)), points, points).arena_bytes < 2**28
