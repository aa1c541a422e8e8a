"""Products that select, that are used only in part, or that repeat themselves give the same numbers with less work."""

import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.compiler.planning.plan import Product, bytes_touched, launch_sites
from ofx.compiler.spellings import narrowing, selections
from ofx.kernel.loop_ir import Kernel
from ofx.kernel.tile_ir import Contraction
from tests.compiler.interpreted import check, nests, plan_of
from tests.compiler.spellings.respelled import count_respelled, multiplications, spoil
from tests.compiler.tile_programs import BF16, small


def with_gradient(function, count):
    def both(*arguments):
        y, pull = ofx.vjp(lambda *first: function(*first, *arguments[count:]), *arguments[:count])
        return y, pull((jnp.arange(y.size).reshape(y.shape) % 3 - 1).astype(y.dtype))

    return both


def f32(*shape):
    return ofx.ShapeDtypeStruct(shape, np.float32)


# Of a matrix of 5 x 5, a vector of 5, and labels of 2 x 5. The last few only look like selections.
SELECTIONS = [
    lambda m, v, i: ofx.nn.one_hot(i, 5, dtype=m.dtype) @ m,
    lambda m, v, i: ofx.nn.one_hot(i[0], 5, dtype=m.dtype).T @ m,
    lambda m, v, i: m.T @ ofx.nn.one_hot(i, 5, dtype=m.dtype, axis=1),
    lambda m, v, i: jnp.einsum("bnk,bkd->bdn", ofx.nn.one_hot(i, 5, dtype=m.dtype), jnp.stack([m, -m])),
    lambda m, v, i: jnp.einsum("bnk,bnd->bkd", ofx.nn.one_hot(i, 7, dtype=m.dtype), jnp.stack([m, -m])),
    lambda m, v, i: jnp.eye(5, dtype=m.dtype)[i] @ v,
    lambda m, v, i: jnp.where(i[..., None] - 1 == jnp.arange(5), m, 0) @ m,
    lambda m, v, i: jnp.diag(v) @ m,
    lambda m, v, i: -(jnp.diag(v) * 2) @ m,
    lambda m, v, i: m @ jnp.diag(v[1:], -1) @ m.T,
    lambda m, v, i: m.T @ jnp.diag(v) @ m,
    lambda m, v, i: m.T @ (jnp.diag(v).T @ m),
    lambda m, v, i: (m @ jnp.diag(v)).T @ m,
    lambda m, v, i: (jnp.diag(v) @ m).sum(0),
    lambda m, v, i: (jnp.diag(v) @ m)[:, i[0]].sum(0),
    lambda m, v, i: (jnp.diag(v) @ m)[i[0]].sum(0),
    lambda m, v, i: (jnp.diag(v) @ m).sum(1),
    lambda m, v, i: (ofx.vmap(jnp.diag)(m) @ jnp.stack([m] * 5)).reshape(5, 5, 5, 1).sum(1),
    lambda m, v, i: ofx.vmap(jnp.diag)(m) @ m,
    lambda m, v, i: jnp.eye(4, 5, 2, m.dtype) @ m,
    lambda m, v, i: (v * jnp.eye(5, dtype=m.dtype)) @ m,
    lambda m, v, i: jnp.where(i[0][:, None] == jnp.arange(5), m, 1) @ m,
    lambda m, v, i: (i[0] == jnp.arange(5) + jnp.zeros((5, 1), int)).astype(m.dtype) @ m,
    lambda m, v, i: (2 * jnp.arange(5)[:, None] // 3 == jnp.arange(5)).astype(m.dtype).T @ m,
]
# Of `y`, which is made from a product and is 3 x 6 x 6, and the labels.
PARTS = [
    lambda y, i: y[:, -1],
    lambda y, i: y[1:, 1::3, :2],
    lambda y, i: y[:, i[0, 0]],
    lambda y, i: lax.dynamic_slice(y, (i[0, 0], i[0, 1], i[0, 2]), (2, 5, 2)),
    lambda y, i: y[:, i[:, :1]],
    lambda y, i: y[jnp.arange(3), i[0, :3]],
    lambda y, i: jnp.take_along_axis(y, jnp.resize(i, (3, 6, 1)), 2, mode="clip"),
    lambda y, i: jnp.diagonal(y, 0, 1, 2),
    lambda y, i: jnp.trace(y, 1, 1, 2),
    lambda y, i: jnp.where(jnp.resize(i, (3, 1, 6)) == jnp.arange(6)[:, None], y, 0).sum(1),
]
BETWEEN = [
    lambda y, w: y + w[0],
    lambda y, w: y - w[0][:, None],
    lambda y, w: y - y.max(-1, keepdims=True),
    lambda y, w: y + y.mT,
    lambda y, w: y.mT,
    lambda y, w: (y @ w) % 5,
    lambda y, w: (w @ y) % 5,
    lambda y, w: (y @ y.mT) % 5,
    lambda y, w: (y.reshape(3, 6, 2, 3) * 2).reshape(y.shape),
    lambda y, w: (y.reshape(18, 6) + 1).reshape(y.shape),
]
# Of `x`, which is 4 x 3 x 5, and `w`, which is 2 x 5 x 6.
BATCHES = [
    lambda x, w: x @ jnp.repeat(w, 2, 0),
    lambda x, w: x @ jnp.tile(w, (2, 1, 1)),
    lambda x, w: jnp.einsum("bkd,bnk->dbn", jnp.broadcast_to(w[0], (4, 5, 6)), x),
    lambda x, w: jnp.repeat(x, 3, 1)[:, 1:] @ w[0],
    lambda x, w: jnp.repeat(jnp.repeat(x, 3, 1), 2, 0) @ jnp.repeat(w, 4, 0),
    lambda x, w: jnp.repeat(x, 2, 2) @ jnp.repeat(w[0], 2, 0),
    lambda x, w: (x[:2] @ w).transpose(2, 0, 1).sum(1),
    lambda x, w: (x[:2] @ w).sum((0, 1)),
    lambda x, w: (x[:2] @ w).mT,
    lambda x, w: (w[0].T @ x[..., None])[..., 0],
    lambda x, w: jnp.einsum("bni,bnj->bnij", x, x).sum(1),
    lambda x, w: x.astype(np.float32).mT.reshape(12, 5) @ w.astype(np.float32)[1],
]


def random_selection(seed):
    rng = random.Random(seed)
    function, dtype = SELECTIONS[seed % len(SELECTIONS)], rng.choice([np.float32, np.float32, BF16, np.int32])
    m, v, labels = small(rng, (5, 5), dtype, 1), small(rng, (5,), dtype, 1), small(rng, (2, 5), np.int32) + 2
    spoil(rng, m, v)
    return function if dtype == np.int32 or rng.random() < 0.3 else with_gradient(function, 2), m, v, labels


def random_part(seed):
    rng = random.Random(seed)
    steps, part = rng.choices(BETWEEN, k=rng.randrange(4)), PARTS[seed % len(PARTS)]

    def function(x, w, labels):
        y = x @ w
        for step in steps:
            y = step(y, w)
        return part(y, labels)

    x, w, labels = small(rng, (3, 6, 6), np.float32), small(rng, (6, 6), np.float32), small(rng, (2, 5), np.int32, 7)
    spoil(rng, x)
    return with_gradient(function, 2) if rng.random() < 0.3 else function, x, w, labels


def random_batch(seed):
    rng = random.Random(seed)
    x, w = (small(rng, shape, BF16 if seed // len(BATCHES) % 2 else np.float32, 1) for shape in ((4, 3, 5), (2, 5, 6)))
    spoil(rng, x, w)
    return with_gradient(BATCHES[seed % len(BATCHES)], 2), x, w


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(selections, "_ridge", lambda *_: 0)
    for name in ("_RUN_GAIN", "_ROWS_GAIN", "_ELEMENTS_GAIN"):
        monkeypatch.setattr(narrowing, name, 1)


@pytest.mark.parametrize(("make", "fewest"), [(random_selection, 30), (random_part, 25), (random_batch, 30)])
def test_random_products_keep_their_results_and_their_nans(make, fewest, monkeypatch, all_are_large):
    assert count_respelled(make, 45, monkeypatch) >= fewest


def embedding(table, tokens):
    return ofx.nn.one_hot(tokens, len(table)) @ table


def variances(k, a):
    return jnp.diag(k - a.T @ a)


@pytest.mark.parametrize(
    ("function", "arguments", "count"),
    [
        (embedding, [f32(32_000, 512), ofx.ShapeDtypeStruct((8, 1024), np.int32)], 1),
        (lambda v, m: jnp.diag(v) @ m, [f32(2000), f32(2000, 2000)], 2),
        (lambda a, b: jnp.trace(a @ b), [f32(2000, 2000)] * 2, 2),
        (variances, [f32(2000, 2000)] * 2, 2),
    ],
)
def test_neither_these_nor_their_gradients_multiply_matrices(function, arguments, count):
    assert multiplications(with_gradient(function, count), *arguments) == 0


@pytest.mark.parametrize("product", [lambda a, d: a.T @ d @ a, lambda a, d: a.T @ (d @ a)])
def test_a_diagonal_between_two_matrices_takes_no_pass_of_its_own(product):
    plan = plan_of(lambda a, v: jnp.diag(product(a, jnp.diag(v))), f32(6000, 9000), f32(6000))
    assert sum(len(kernel.passes) for kernel in nests(plan, Kernel)) == 1


def test_a_compiled_lookup_and_its_gradient_are_exact(all_are_large):
    rng = random.Random(0)
    check(with_gradient(embedding, 1), [small(rng, (90, 40), np.float32), small(rng, (80,), np.int32, 99)])


def test_the_gradient_of_a_one_hot_product_repeats_bit_for_bit_on_a_card():
    gradient = with_gradient(embedding, 1)
    plan = plan_of(gradient, f32(32_000, 512), ofx.ShapeDtypeStruct((8192,), np.int32))
    assert any("order" in getattr(step, "name", "") or "sort" in getattr(step, "name", "") for step in plan.steps)


@pytest.mark.parametrize("pick", [lambda y, i: y[:, -1], lambda y, i: y[:, i[0]], lambda y, i: y[jnp.arange(8), i]])
def test_only_the_logits_that_are_picked_are_computed(pick):
    def logits(x, hidden, head, i):
        return pick(ofx.nn.log_softmax(ofx.nn.standardize(x + jnp.tanh(x @ hidden)) @ head), i)

    arguments = f32(8, 512, 256), f32(256, 256), f32(256, 8000), ofx.ShapeDtypeStruct((8,), np.int32)
    assert 0 < multiplications(logits, *arguments) <= 2 * 8 * 256 * (256 + 8000)


def test_repeated_heads_are_multiplied_together():
    plan = plan_of(lambda q, k: q @ jnp.repeat(k, 4, 1).mT, f32(8, 32, 1, 128), f32(8, 8, 4096, 128))
    batches = [step.batch for step in plan.steps if isinstance(step, Product)]
    assert batches + [kernel.batch.extent for kernel in nests(plan, Contraction)] == [64]


def test_gradients_that_are_summed_over_examples_are_not_stored():
    def total(w, x):
        return ofx.vmap(ofx.grad(lambda w, x: jnp.tanh(x @ w).sum()), (None, 0))(w, x).mean(0)

    assert plan_of(total, f32(512, 512), f32(256, 16, 512)).arena_bytes < 256 * 512 * 512 // 2


@pytest.mark.parametrize("apply", [ofx.vmap(jnp.dot, (None, 0)), lambda w, x: (w * x[:, None]).sum(-1)])
def test_a_matrix_that_is_applied_to_each_row_takes_one_launch(apply):
    assert len(list(launch_sites(plan_of(apply, f32(256, 128), f32(100_000, 128))))) == 1


def test_widened_factors_are_read_as_they_are():
    x = ofx.ShapeDtypeStruct((2048, 2048), BF16)
    plan = plan_of(lambda x, w: x.astype(np.float32) @ w.astype(np.float32).T, x, x)
    assert sum(map(bytes_touched, launch_sites(plan))) == 8 * 2048**2
