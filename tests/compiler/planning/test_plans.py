"""What gets fused, stored and copied, counted on plans for a GPU-like target."""

import dataclasses

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.compiler import Target, lower
from ofx.compiler.planning.plan import Copy, Launch, Product, Repeat, count_launches, walk
from ofx.core.ir import dtypes
from ofx.core.ir.index import Digit
from ofx.core.ir.scalar import Load
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.staging import stage_closed

TARGET = Target("test", frozenset(dtypes.FLOATS), 256, 4096, 512, 4096, 60)


def plan_of(function, *shapes, donated=()):
    types = [ArrayType(shape, dtypes.float32) for shape in shapes]
    return lower(stage_closed(lambda *xs: ofx.tree.leaves(function(*xs)), types), TARGET, frozenset(donated))


def steps_of(plan, kind):
    return [step for step in walk(plan.steps) if isinstance(step, kind)]


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain


def pendulum(y):
    return lax.scan(lambda y, _: (y + 0.01 * jnp.stack([y[1], -jnp.sin(y[0])]), y[0]), y, None, length=500)


def cross_entropy(logits):
    labels = jnp.arange(logits.shape[0])[:, None]
    return -jnp.take_along_axis(ofx.nn.log_softmax(logits), labels, axis=-1).sum()


def indexed_cross_entropy(logits):
    return -ofx.nn.log_softmax(logits)[jnp.arange(len(logits)), jnp.arange(len(logits)) % 7].sum()


def small_network_as_a_flow(y, w):
    return lax.fori_loop(0, 500, lambda _, y: y + 0.01 * jnp.tanh(y @ w), y)


@pytest.mark.parametrize(
    ("function", "shapes", "launches"),
    [
        (lambda x, b: jnp.pad(jnp.tanh(x.T + b)[::2], 1).reshape(-1), [(512, 1024), (512,)], 1),
        (ofx.nn.softmax, [(4096, 1000)], 1),
        (ofx.grad(cross_entropy), [(4096, 5003)], 1),
        (ofx.grad(indexed_cross_entropy), [(4096, 5003)], 1),
        (small_network_as_a_flow, [(4096, 6), (6, 6)], 1),
        (ofx.grad(lambda x, g, u: (layer_norm(x, g) * u).sum(), (0, 1)), [(16, 512, 768), (768,), (16, 512, 768)], 2),
        (lambda *xs: [x - 0.1 * jnp.sin(x) for x in xs], [(n, 33) for n in range(1, 41)], 1),
        (ofx.vmap(pendulum, out_axes=(0, 1)), [(4096, 2)], 1),
    ],
)
def test_fused_programs_take_few_launches(function, shapes, launches):
    assert count_launches(plan_of(function, *shapes).steps) == launches


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, i: x[jnp.arange(5), i[:, 0]],
        lambda x, i: x[jnp.arange(5)[:, None], jnp.arange(4), i],
        lambda x, i: x[jnp.arange(5)[:, None], :, i],
        lambda x, i: x[jnp.arange(4), i],
        lambda x, i: x[jnp.arange(3), i[:3, 0]],
    ],
)
def test_picking_by_a_count_keeps_values_and_gradients(pick):
    x, i = jnp.arange(120.0).reshape(5, 4, 6), np.random.default_rng(0).integers(-8, 8, (5, 4))
    both = ofx.value_and_grad(lambda x, i: (pick(x, i) ** 2).sum())
    for got, want in zip(ofx.jit(both)(x, i), both(x, jnp.asarray(i))):
        np.testing.assert_array_equal(got, want)


def test_pairwise_terms_are_never_stored():
    energy = ofx.value_and_grad(lambda p: (1 / jnp.sqrt(((p[:, None] - p) ** 2).sum(-1) + 0.01)).sum())
    assert plan_of(energy, (2048, 3)).arena_bytes < 2048 * 2048


def test_products_read_transposes_and_slices_where_they_lie():
    plan = plan_of(lambda a, b: a.T[8:] @ b[:, :50], (64, 128), (64, 100))
    assert [type(step) for step in plan.steps] == [Product]


def test_identical_layers_share_their_kernels():
    def network(x, gain, *weights):
        for w in weights:
            x = jnp.tanh(layer_norm(x, gain) @ w) @ w
        return x

    def distinct(layers):
        plan = plan_of(network, (512, 256), (256,), *[(256, 256)] * layers)
        return {call.kernel for step in steps_of(plan, Launch) for call in step.calls}

    assert distinct(8) == distinct(1)


def test_temporaries_share_the_arena():
    plan = plan_of(lambda x, w: jnp.tanh(jnp.tanh(jnp.tanh(jnp.tanh(x @ w) @ w) @ w) @ w), (256, 256), (256, 256))
    assert plan.arena_bytes == 2 * 256 * 256 * 4


def test_a_donated_update_needs_no_memory():
    plan = plan_of(lambda p, m, g: (p - 0.9 * m - g, 0.9 * m + g), *[(1000,)] * 3, donated=(0, 1))
    assert (plan.peak_bytes, steps_of(plan, Copy)) == (3 * 4000, [])


@pytest.mark.parametrize(
    "step",
    [lambda i, u: u.at[i].set(2 * u[i - 1]), lambda _, u: u.at[1:-1].add(u[2:] - u[:-2])],
    ids=["one row", "stencil"],
)
def test_a_loop_does_not_copy_its_large_carry(step):
    plan = plan_of(lambda u: lax.fori_loop(0, 50, step, u), (512, 512), donated=(0,))
    assert [copy for copy in steps_of(plan, Copy) if copy.source.nbytes > 4096] == []


def test_a_long_chain_of_shifted_reads_does_not_grow_exponentially():
    def smooth(u):
        for _ in range(40):
            u = u[2:] + u[:-2] + u[1:-1]
        return u

    kernels = [call.kernel for step in steps_of(plan_of(smooth, (4096,)), Launch) for call in step.calls]
    assert sum(len(kernel.nodes) for kernel in kernels) < 40 * 100


def test_a_program_deeper_than_the_stack_compiles():
    def deep(x):
        for _ in range(1500):
            x = jnp.roll(x, 1)[::-1] * 1.0001
        return x

    x = np.arange(6, dtype=np.float32)
    np.testing.assert_allclose(ofx.jit(deep)(x), x * 1.0001**1500, rtol=1e-3)


def recurrent_loss(w, u, xs):
    return lax.scan(lambda h, x: (jnp.tanh(x @ w + h @ u), h), jnp.zeros(xs.shape[1:]), xs)[1].sum()


def leapfrog(w, position, momentum):
    def step(_, state):
        momentum = state[1] - 0.1 * jnp.tanh(state[0] @ w)
        position = state[0] + 0.1 * momentum
        return position, momentum - 0.1 * jnp.tanh(position @ w)

    return lax.fori_loop(0, 9, step, (position, momentum))


@pytest.mark.parametrize(
    ("function", "shapes", "loops"),
    [
        (ofx.grad(recurrent_loss, (0, 1, 2)), [(16, 16), (16, 16), (9, 8, 16)], 2),
        (leapfrog, [(16, 16), (8, 16), (8, 16)], 1),
    ],
)
def test_a_loop_keeps_only_the_product_that_it_must(function, shapes, loops):
    bodies = [list(walk(loop.body)) for loop in steps_of(plan_of(function, *shapes), Repeat)]
    assert [sum(isinstance(step, Product) for step in body) for body in bodies] == [1] * loops
    arrays = [np.random.default_rng(seed).normal(0, 0.3, shape).astype(np.float32) for seed, shape in enumerate(shapes)]
    with ofx.default_matmul_precision("highest"):
        for got, want in zip(ofx.jit(function)(*arrays), ofx.make_jaxpr(function)(*arrays).interpret(*arrays)):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def kernel_regression_in_chunks(xs, y, v):
    return lax.map(lambda x: jnp.exp(-((x[:, None] - y) ** 2)) @ v, xs)


def recurrence_beside_a_large_result(xs, y, v):
    def step(carry, x):
        h, total = carry
        return (jnp.tanh(h @ v[:8]), total + h.T @ h), (h, jnp.cumsum(x[:, None] * y, 1).max(1))

    return lax.scan(step, (v[:8], v[8:16]), xs)


def sum_of_products_with_one_matrix(xs, y, v):
    return lax.scan(lambda total, x: (total + v @ x.reshape(8, 16), None), jnp.outer(y, y[:16]), xs)


@pytest.mark.parametrize(
    "function", [kernel_regression_in_chunks, recurrence_beside_a_large_result, sum_of_products_with_one_matrix]
)
def test_a_loop_holds_the_large_arrays_of_one_step_at_a_time(function):
    assert plan_of(function, (512, 128), (65536,), (65536, 8)).arena_bytes < 4 * 128 * 65536 * 4


def test_a_loop_may_add_the_same_product_in_every_step():
    w = np.arange(64, dtype=np.float32).reshape(8, 8) % 3
    total = ofx.jit(lambda w: lax.scan(lambda total, _: (total + w @ w, None), w, None, length=5)[0])(w)
    np.testing.assert_array_equal(total, w + 5 * w @ w)


@pytest.mark.parametrize("mode", ["wrap", "reflect", "edge"])
def test_a_padding_that_a_filter_reads_is_stored_once(mode):
    plan = plan_of(lambda u, k: ofx.scipy.signal.convolve2d(jnp.pad(u, 2, mode), k, "valid"), (300, 400), (5, 5))
    assert [[type.size for type in step.results] for step in steps_of(plan, Launch)] == [[304 * 404], [300 * 400]]


def test_a_flattened_stencil_is_summed_in_whole_rows():
    plan = plan_of(lambda x: jnp.vdot(x, jnp.roll(x, 1, 1)), (750, 120))
    nodes = [node for launch in steps_of(plan, Launch) for call in launch.calls for node in call.kernel.nodes]
    assert any(isinstance(node, Load) and node.guard for node in nodes)
    assert not any(isinstance(node, Digit) for node in nodes)


@pytest.mark.parametrize("stores", [False, True])
def test_a_channels_first_input_can_be_transposed_once_for_all_its_windows(stores):
    types = [ArrayType(shape, dtypes.float32) for shape in ((2, 32, 20, 20), (16, 32, 3, 3))]
    program = stage_closed(lambda x, kernel: [lax.conv(x, kernel, (1, 1), "SAME")], types)
    plan = lower(program, dataclasses.replace(TARGET, transposes_before_windows=stores))
    calls = [call for launch in steps_of(plan, Launch) for call in launch.calls]
    [patches] = [call for call in calls if call.kernel.row_count == 9 * types[0].size]
    assert any(buffer.space == "argument" for buffer in patches.buffers) != stores


@pytest.mark.parametrize(
    "function",
    [lambda v, w: v @ w.T, lambda v, w: w.T @ v, lambda v, w: v[None] @ (2 * w).T, lambda v, w: (w.T * v).sum(1)],
)
def test_a_product_with_a_vector_reads_its_matrix_in_order(function):
    kernel = steps_of(plan_of(function, (512,), (512, 512)), Launch)[0].calls[0].kernel
    matrix = max((node for node in kernel.nodes if isinstance(node, Load)), key=lambda load: load.offset.high)
    assert matrix.offset.stride(kernel.columns[-1]) == 1


def test_a_loop_runs_in_one_kernel_whichever_axis_its_lanes_are():
    def paths(x):
        return lax.scan(lambda x, _: ((x + x.sum(0)) % 11, x[0]), x, length=9)

    assert count_launches(plan_of(paths, (3, 1000)).steps) == 1
    x = np.arange(3000, dtype=np.float32).reshape(3, 1000)
    with ofx.disable_jit():
        wanted = paths(x)
    for got, want in zip(ofx.jit(paths)(x), wanted):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(("length", "reverse"), [(16, False), (19, False), (19, True)])
def test_a_carry_that_cannot_be_overwritten_alternates_while_rows_are_stacked(length, reverse):
    def smooth(x, forcing):
        return lax.scan(lambda x, f: ((jnp.roll(x, 1) + x + f) % 7, x[:5]), x, forcing, reverse=reverse)

    assert not any(isinstance(step, Copy) for step in steps_of(plan_of(smooth, (5000,), (length,)), Repeat)[0].body)
    arguments = np.arange(5000, dtype=np.float32), np.arange(length, dtype=np.float32)
    with ofx.disable_jit():
        wanted = smooth(*arguments)
    for got, want in zip(ofx.jit(smooth)(*arguments), wanted):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda a, b: (a[0, :, None, :] * b[0, None]).sum(-1), 1),
        (lambda a, b: (b[:, :, None] * a[:, None]).sum(3, keepdims=True), 1),
        (lambda a, b: (a[:, None] * b[:, :, None]).sum((0, 3)), 1),
        (lambda a, b: ofx.vmap(ofx.vmap(lambda x, y: (x * y).sum(), (0, None)), (None, 0))(a[1], b[1]), 1),
        (lambda a, b: (a[:, None] * b[:, :, None]).sum((1, 3)), 0),
    ],
)
def test_a_product_that_is_spelled_as_a_sum_goes_to_the_library(function, count):
    shapes = (2, 170, 160), (2, 165, 160)
    assert [product.exact for product in steps_of(plan_of(function, *shapes), Product)] == [True] * count
    arguments = [np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32) for shape in shapes]
    with ofx.disable_jit():
        wanted = function(*arguments)
    np.testing.assert_array_equal(ofx.jit(function)(*arguments), wanted, strict=True)
