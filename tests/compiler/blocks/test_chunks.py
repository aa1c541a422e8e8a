"""Chains whose intermediates dwarf their ends run in chunks, and give the same numbers."""

import dataclasses
import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import compiler, lax, nn
from ofx.backends.cpu import compiled_module
from ofx.backends.cpu.runtime import executable
from tests.compiler.interpreted import staged
from tests.compiler.tile_programs import small

pytestmark = pytest.mark.skipif(ofx.default_backend() != "cpu", reason="it runs its plans on a CPU")


def both_ways(diagonal):
    """Reduced along rows and columns, with steps that keep every number a small integer."""

    def loss(a, b):
        s = a @ b.T
        peaks = lax.stop_gradient(s.max(0) + s.max(1, keepdims=True))
        return ((2 * s - peaks) * b[:, 1]).sum() + (diagonal(abs(s)) * a[:, 0]).sum()

    return ofx.value_and_grad(loss, (0, 1))


def with_itself(z):
    i = jnp.arange(len(z))
    return nn.relu((z @ z.T).at[i, i].set(0) - z.sum(1) - z.sum(1, keepdims=True)).sum()


def attention_in_a_layer(q, k, w):
    return abs((nn.relu(q @ k.mT - 2) @ k) @ w).sum()


CHAINS = {
    "best scores": (lambda q, x: lax.top_k(q @ x.T, 3), [(211, 6), (1201, 6)]),
    "gradient of a square": (ofx.grad(lambda q, k: (nn.relu(q @ k.T) @ k).sum(), (0, 1)), [(503, 6), (499, 6)]),
    "diagonal": (both_ways(jnp.diagonal), [(503, 6)] * 2),
    "labels": (both_ways(lambda s: s[jnp.arange(503), jnp.arange(503) // 2]), [(503, 6)] * 2),
    "labels of columns": (both_ways(lambda s: s.T[jnp.arange(480), jnp.arange(480)[::-1]]), [(480, 6)] * 2),
    "with itself": (ofx.value_and_grad(with_itself), [(503, 6)]),
    "kernel": (ofx.grad(lambda z: abs(z @ z.T - z.sum(1) - z.sum(1, keepdims=True)).sum()), [(503, 6)]),
    "late gradient": (ofx.grad(attention_in_a_layer, (0, 1, 2)), [(3, 307, 6), (3, 311, 6), (6, 6)]),
}


def host(**changes):
    return dataclasses.replace(compiled_module.target(), **changes)


def check(name, target):
    function, shapes = CHAINS[name]
    arguments = [small(random.Random(at), shape, np.float32, 1) for at, shape in enumerate(shapes)]
    program, given = staged(function, *arguments)
    plan, whole = (compiler.lower(program, x) for x in (target, host(cache_bytes=0, largest_intermediate=2**60)))
    assert 2 * plan.arena_bytes < whole.arena_bytes
    results = executable.load(compiled_module.assemble(plan), program.output_types)(*given)
    for got, want in zip(results, program.interpret(*given), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_in_chunks_is_exact_and_takes_less_memory(name):
    check(name, host(cache_bytes=2**17, largest_intermediate=2**17))


@pytest.mark.parametrize("name", ["best scores", "gradient of a square", "kernel"])
def test_chunks_that_only_save_memory_need_no_divisor(name):
    check(name, host(cache_bytes=0, largest_intermediate=2**19, chunk_bytes=2**17))


@pytest.mark.parametrize("transform", [lambda f: f, ofx.grad], ids=["forward", "backward"])
def test_a_symmetric_contrastive_loss_stores_no_square(transform):
    def loss(a, b):
        s, i = a @ b.T, jnp.arange(len(a))
        return -(nn.log_softmax(s, 0)[i, i] + nn.log_softmax(s, 1)[i, i]).mean()

    program = ofx.make_jaxpr(transform(loss))(*[ofx.ShapeDtypeStruct((16411, 64), "float32")] * 2)
    assert compiler.lower(program, host(threads=2, cache_bytes=2**23)).arena_bytes < 16411**2 / 4


@pytest.mark.parametrize(("rows", "columns", "depth"), [(385, 673, 8), (700, 579, 70), (2044, 2113, 400)])
def test_a_score_has_the_same_bits_in_each_pass(rows, columns, depth):
    """With scores this large, a difference in the last bit makes the weight of the largest zero or infinite."""

    def largest_weights(a, b):
        s = a @ b.T
        return jnp.exp(s - s.max(0)).max(0), jnp.exp(s - s.max(1, keepdims=True)).max(0).max()

    rng = np.random.default_rng(0)
    program, given = staged(largest_weights, *[1e5 * rng.standard_normal((n, depth), "f4") for n in (rows, columns)])
    plan = compiler.lower(program, host(cache_bytes=2**17, largest_intermediate=2**12))
    assert plan.arena_bytes < 2 * rows * columns
    for weights in executable.load(compiled_module.assemble(plan), program.output_types)(*given):
        np.testing.assert_array_equal(weights, 1)


def nearest_both_ways(a, b):
    scores = a @ b.T
    return scores.max(0).sum() + scores.max(1).sum()


def largest_scores_in_a_layer(a, b):
    scores = a @ b.T
    return jnp.sin(
        jnp.where(scores >= lax.stop_gradient(scores).max(1, keepdims=True), scores / 9, 0) @ b @ b.T[:, :9]
    ).sum()


def roots_of_gaps(a, b):
    scores = a @ b.T
    peaks = lax.stop_gradient(scores)
    return (jnp.sqrt(peaks.max(0) - peaks) * jnp.sqrt(peaks.max(1, keepdims=True) - peaks) * scores).sum()


@pytest.mark.parametrize("loss", [nearest_both_ways, largest_scores_in_a_layer, roots_of_gaps])
def test_a_product_that_is_computed_again_is_not_compared_with_its_earlier_self(loss):
    """The two may differ in their last bits, so it is stored."""
    program = ofx.make_jaxpr(ofx.grad(loss))(*[ofx.ShapeDtypeStruct((size, 70), "float32") for size in (997, 1009)])
    assert compiler.lower(program, host(cache_bytes=2**14, largest_intermediate=2**12)).arena_bytes > 997 * 1009
