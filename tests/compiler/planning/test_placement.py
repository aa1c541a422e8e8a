"""Concatenations and transposes that are made in place, and kernels that leave a loop."""

import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax, nn
from ofx.compiler.fusion import placement
from ofx.compiler.planning.plan import Launch, Repeat, launch_sites, walk
from ofx.kernel.loop_ir import Kernel, Nest
from ofx.kernel.sweep_ir import Sweep
from ofx.kernel.tile_ir import is_staged
from tests.compiler.interpreted import CARDS, check, nests, plan_of
from tests.compiler.random_programs import seeds
from tests.compiler.tile_programs import (
    BF16,
    bounded,
    generate_products,
    random_transposed_result,
    small,
    sweep_every_chain,
)

ON_A_GPU = ofx.default_backend() == "gpu"


def random_concatenation(seed):
    rng = random.Random(seed)
    rows, width, axis = rng.choice([33, 48, 70]), rng.choice([16, 40]), rng.randrange(2)
    makers = [
        lambda x, w: x @ w,
        lambda x, w: nn.relu(x @ w + w[0]),
        lambda x, w: nn.relu(x @ x[::-1].T) @ x,
        lambda x, w: (x @ w.T).reshape(width, rows).T,
        lambda x, w: x - x.max(1, keepdims=True),
        lambda x, w: jnp.roll(x, 1, 0),
        lambda x, w: x,
    ]
    chosen, ending = [rng.choice(makers) for _ in range(rng.randint(2, 4))], rng.randrange(4)

    def joined(x, w):
        return jnp.concatenate([make(x, w) for make in chosen], axis)

    def function(x, w):
        if ending == 0:
            return joined(x, w).at[3].add(1)
        if ending == 1:
            return joined(x, w), joined(x, w).sum(0), chosen[0](x, w)
        if ending == 2:
            return lax.cond(x[0, 0] > 0, joined, lambda x, w: joined(-x, w), x, w)
        return lax.fori_loop(0, 3, lambda _, y: joined(jnp.sign(y[-rows:, -width:]), w), joined(x, w))

    return function, [small(rng, shape, np.float32, 1) for shape in ((rows, width), (width, width))]


@pytest.mark.parametrize("seed", seeds(24))
def test_pieces_that_are_placed_are_exact(seed, monkeypatch):
    monkeypatch.setattr(placement, "_gains", lambda joining, storage, _: joining.outputs[0] in storage.required)
    generate_products(monkeypatch.setattr, staged=seed % 2)
    sweep_every_chain(monkeypatch.setattr)
    check(*random_concatenation(seed), None if ON_A_GPU else list(CARDS)[seed % len(CARDS)])


@pytest.mark.parametrize("seed", seeds(8))
def test_an_epilogue_stores_a_transpose(seed, monkeypatch):
    function, arguments = random_transposed_result(seed, monkeypatch.setattr)
    assert is_staged(plan_of(function, *arguments).steps[-1].calls[0].kernel)
    check(function, arguments, None if ON_A_GPU else list(CARDS)[seed % len(CARDS)])


def test_the_gradient_of_joint_projections_is_not_copied_together():
    def loss(qkv):
        q, k, v = (x.reshape(4, 1024, 8, 64) for x in jnp.split(qkv, 3, -1))
        return nn.dot_product_attention(q, k, v).astype(np.float32).sum()

    qkv = ofx.ShapeDtypeStruct((4, 1024, 1536), BF16)
    writers = [x for x in launch_sites(plan_of(ofx.grad(loss), qkv)) if qkv.shape in [y.shape for y in x.results]]
    assert writers
    assert all(isinstance(step.calls[0].kernel, Sweep) for step in writers)


def test_a_stack_of_many_pieces_does_not_choose_among_them():
    plan = plan_of(lambda x: jnp.stack([jnp.roll(x, n, 1) for n in range(24)]), np.zeros((2048, 512), np.float32))
    assert sum(nest.row_count for nest in nests(plan, Kernel)) <= 2048 * 512 * 24
    assert max(nest.row_count for nest in nests(plan, Kernel)) == 2048 * 512


def test_a_copy_of_weights_is_made_once_for_a_loop():
    x, w = (ofx.ShapeDtypeStruct((rows, 1150), np.float32) for rows in (4096, 1150))
    plan = plan_of(lambda x, w: lax.fori_loop(0, 9, lambda _, h: jnp.tanh(h @ w), x), x, w)

    def reading_weights(steps):
        launches = [step for step in walk(steps) if isinstance(step, Launch)]
        return [x for x in launches if w.shape in [operand.shape for operand in x.operands]]

    assert reading_weights(plan.steps)
    assert not reading_weights([step for step in plan.steps if isinstance(step, Repeat)])


def test_so_is_a_padded_copy_of_a_large_table():
    x, table = (ofx.ShapeDtypeStruct(shape, np.float32) for shape in ((150, 1450), (1450, 126721)))
    plan = plan_of(lambda x, table: lax.fori_loop(0, 9, lambda _, h: jnp.tanh(h @ table) @ table.T, x), x, table)
    (loop,) = [step for step in plan.steps if isinstance(step, Repeat)]
    assert any(isinstance(step, Launch) and step.results[0].size > table.size for step in plan.steps)
    assert all(x.size < table.size for step in loop.body if isinstance(step, Launch) for x in step.results)


@pytest.mark.parametrize("is_counted", [False, True])
def test_a_loop_that_may_never_end_leaves_only_one_that_is_sure_to_run(is_counted):
    def function(n, w):
        def step(_, h):
            return jnp.tanh(h @ w) + lax.while_loop(lambda m: m != 1, lambda m: m // 2, n)

        return lax.fori_loop(0, 5 if is_counted else n, step, w)

    plan = plan_of(function, np.int32(0), ofx.ShapeDtypeStruct((3000, 3000), np.float32))
    before = [call.kernel for step in plan.steps if isinstance(step, Launch) for call in step.calls]
    assert any(nest.may_never_end for nest in nests(plan, Nest))
    assert any(nest.may_never_end for nest in before) == is_counted


@pytest.mark.parametrize("seed", seeds(6))
def test_loops_whose_copies_are_hoisted_are_exact(seed):
    rng = random.Random(seed)
    x, w = small(rng, (40, 300), np.float32), small(rng, (300, 300), np.float32)

    def inner(h, scale):
        return lax.scan(lambda h, _: (bounded(h @ jnp.roll(w * scale, seed + 1, 0)), h[0]), h, length=2)

    def function(x, scales):
        return lax.while_loop(lambda c: c[1] < seed % 3, lambda c: (lax.scan(inner, c[0], scales)[0], c[1] + 1), (x, 0))

    check(function, [x, np.float32([1, -1])], None if ON_A_GPU else list(CARDS)[seed % len(CARDS)])
