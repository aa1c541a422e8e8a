"""What becomes a kernel on the matrix cores, which needs no card, and on a card what those kernels compute."""

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import compiler, nn
from ofx.backends.gpu.compiled_module import Toolchain
from ofx.backends.gpu.driver import Hardware
from ofx.compiler.planning.plan import Product, count_launches, walk
from ofx.compiler.sweeps import masks
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.subprograms import placeholder, stage_tree
from ofx.kernel.sweep_ir import Sweep
from ofx.kernel.tile_ir import Contraction, is_staged
from ofx.parallel.launch import plan_for
from tests.backends.gpu import matrix_programs as programs
from tests.backends.gpu.matrix_programs import BF16, CASES, F32, attend, causally
from tests.compiler import interpreted
from tests.compiler.interpreted import NoDriver
from tests.compiler.random_programs import seeds
from tests.compiler.tile_programs import split_every_sweep, sweep_every_chain

on_a_gpu = pytest.mark.skipif(ofx.default_backend() != "gpu", reason="needs a GPU backend")


def target_for(architecture):
    return Toolchain(NoDriver(), Hardware(architecture, 32, 108, 48 * 1024, 163 * 1024)).target()


def plan_of(function, *shapes, dtype=BF16, architecture="sm_80"):
    with ofx.default_matmul_precision("default"):
        staged = stage_tree(function, *[placeholder(ArrayType(shape, np.dtype(dtype))) for shape in shapes])
    return compiler.lower(staged.program, target_for(architecture))


def nests(plan):
    return interpreted.nests(plan, Sweep) + list(filter(is_staged, interpreted.nests(plan, Contraction)))


def gradient(function):
    return lambda *xs: ofx.grad(lambda xs: (function(*xs).astype(F32) ** 2).sum())(xs)


@pytest.mark.parametrize("name", CASES)
def test_no_product_is_left_to_the_library(name):
    case = CASES[name]
    plan = plan_of(case.with_gradient, *case.shapes, dtype=case.dtype)
    assert len(nests(plan)) == case.kernels
    assert not any(isinstance(step, Product) for step in walk(plan.steps))


@pytest.mark.parametrize("name", ["causal", "checkpointed", "window_with_a_cap", "softmax_by_hand", "scanned"])
def test_memory_is_linear_in_length_and_masked_squares_are_skipped(name):
    def plan(length):
        shapes = [(*shape[:-2], length, shape[-1]) for shape in CASES[name].shapes]
        return plan_of(gradient(CASES[name].function), *shapes)

    short, long = plan(4096), plan(16384)
    assert long.peak_bytes < 4.1 * short.peak_bytes
    assert all(nest.shortcuts.route and nest.shortcuts.skips for nest in nests(long))


@pytest.mark.parametrize(
    "weigh", [lambda s: jnp.nan_to_num(nn.softmax(s)), lambda s: nn.softmax(s) - nn.softmax(2 * s)]
)
def test_weights_that_are_cleaned_or_combined_are_not_stored(weigh):
    assert plan_of(lambda q, k, v: weigh(causally(q @ k.mT)) @ v, *[(8, 4096, 64)] * 3).arena_bytes < 8 * 4096 * 4096


def with_an_added_mask(q, k, v):
    scores = jnp.matmul(q, k.mT, preferred_element_type=F32) / 8
    return nn.softmax(scores + jnp.triu(jnp.full(scores.shape[-2:], -1e9), 1)).astype(v.dtype) @ v


def test_an_added_mask_skips_squares():
    plan = plan_of(gradient(with_an_added_mask), *[(8, 1024, 64)] * 3)
    assert [nest.shortcuts.skips for nest in nests(plan)] == [True] * 3


@on_a_gpu
@pytest.mark.parametrize("size", [1, 2**18])
def test_a_score_can_outweigh_an_added_mask(size, monkeypatch):
    sweep_every_chain(monkeypatch.setattr)
    monkeypatch.setattr(masks, "_MANY_LINES", 0)
    q, k, v = np.random.default_rng(0).standard_normal((3, 200, 16)).astype(BF16)
    # Only the first query meets the last key's large feature, so its open scores stay moderate.
    q[:, 0], k[:, 0] = 0, 0
    q[0, 0] = k[-1, 0] = size
    with ofx.default_matmul_precision("default"):
        got = ofx.jit(with_an_added_mask)(q, k, v)
    np.testing.assert_array_equal(got[0], v[0 if size == 1 else -1])


def test_heads_are_split_and_merged_without_copies():
    plan = plan_of(lambda x: CASES["packed_heads"].function(x), (2, 75, 192))
    assert count_launches(plan.steps) == 3  # Two of them summarise the mask.
    assert plan.arena_bytes < plan.result_bytes[0] / 4


def test_identical_layers_share_their_kernels_and_their_mask():
    def layers(x):
        for _ in range(4):
            x = attend(x * 2, x * 3, x * 4, causally)
        return x

    plan = plan_of(layers, (2, 256, 64))
    assert len(nests(plan)) == 4 and len(set(nests(plan))) == 1
    assert count_launches(plan.steps) <= 2 + 4 * 2


def test_a_convolution_copies_no_patches():
    x, w = (32, 56, 56, 64), (3, 3, 64, 64)
    assert plan_of(gradient(programs.convolve), x, w).arena_bytes < 4 * 2 * np.prod(x)  # Patches take nine.


def test_a_mapped_convolution_copies_no_input():
    x, w = (50, 1, 32, 32, 64), (50, 3, 3, 64, 64)
    assert plan_of(gradient(ofx.vmap(programs.convolve)), x, w).arena_bytes < 4 * 2 * np.prod(x)


def test_a_large_product_of_odd_size_is_padded_for_the_library():
    plan = plan_of(gradient(lambda x, w: nn.softmax(x @ w.T)), (2048, 768), (50257, 768))
    products = [step for step in plan.steps if isinstance(step, Product)]
    assert len(products) == 3
    assert all(step.n % 8 == step.left.leading % 8 == step.right.leading % 8 == 0 for step in products)


@on_a_gpu
@pytest.mark.parametrize("pattern", ["ik,kj->ij", "ki,jk->ij"])
def test_padded_products_equal_numpys(pattern):
    sizes, rng = {"i": 1025, "j": 1027, "k": 1029}, np.random.default_rng(0)
    a, b = (rng.integers(-1, 2, [sizes[axis] for axis in axes]).astype(F32) for axes in pattern[:5].split(","))
    got = ofx.jit(lambda a, b: jnp.einsum(pattern, a, b))(a.astype(np.float16), b.astype(np.float16))
    np.testing.assert_array_equal(got, np.einsum(pattern, a, b, optimize=True))


def classifier_loss(x, w):
    return -nn.log_softmax(x @ w)[:, 0].mean()


def exact_attention(q, k, v):
    return jnp.matmul(nn.softmax(jnp.matmul(q, k.T, precision="highest")), v, precision="highest")


@pytest.mark.parametrize(
    ("function", "shapes", "options"),
    [
        (attend, [(256, 64)] * 3, {"architecture": "gfx906"}),
        (attend, [(256, 64)] * 3, {"architecture": "gfx1100", "dtype": F32}),
        (attend, [(8, 1, 64), (8, 999, 64), (8, 999, 64)], {}),
        (attend, [(600, 512)] * 3, {}),
        (exact_attention, [(8192, 128)] * 3, {"dtype": F32, "architecture": "sm_90"}),
        (classifier_loss, [(4096, 256), (256, 1000)], {}),
    ],
)
def test_what_would_not_gain_stays_unfused(function, shapes, options):
    plan = plan_of(gradient(function), *shapes, **options)
    assert not any(isinstance(nest, Sweep) for nest in nests(plan))


@on_a_gpu
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_equal_the_interpreters(name):
    programs.check(CASES[name])


@on_a_gpu
@pytest.mark.parametrize("seed", seeds(24))
def test_random_programs_equal_the_interpreter(seed, monkeypatch):
    sweep_every_chain(monkeypatch.setattr)
    split_every_sweep(monkeypatch.setattr, 1 + seed % 3)
    programs.check(programs.random_case(seed))


def test_each_device_of_a_mesh_fuses_its_own_heads():
    mesh = ofx.sharding.AbstractMesh((4,), ("heads",))
    function = ofx.shard(gradient(CASES["causal"].function), mesh, ofx.P("heads"), ofx.P("heads"))
    x = ofx.ShapeDtypeStruct((8, 512, 64), BF16)
    with ofx.default_matmul_precision("default"):
        program = ofx.jit(function).lower(x, x, x).jaxpr
    plan = compiler.lower(plan_for(program, [x] * 3, lambda _: 0).program, target_for("sm_80"))
    assert [nest.batch.extent for nest in nests(plan)] == [2, 2, 2]
