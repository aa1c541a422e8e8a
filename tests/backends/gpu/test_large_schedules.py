"""The schedules that only large kernels get, on small integers at awkward sizes: patches, reordering and scatters."""

import dataclasses
import random

import numpy as np
import pytest
import scipy.special

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.backends.gpu.codegen import entry, flat, patches, row_layout, scatter
from ofx.compiler.blocks import gathers, reordering
from ofx.kernel import interpreter
from ofx.kernel.loop_ir import Kernel
from tests.compiler.interpreted import CARDS, check, nests, plan_of
from tests.compiler.random_programs import seeds
from tests.compiler.tile_programs import BF16, small

on_a_gpu = pytest.mark.skipif(ofx.default_backend() != "gpu", reason="needs a GPU backend")


def treat_all_as_large(setattr):
    setattr(patches, "_MANY_POINTS", 1)
    setattr(patches, "_RESULTS_PER_PROCESSOR", 0)
    setattr(reordering, "_MANY_POINTS", 2)
    setattr(gathers, "_LONG_LINE_BYTES", 0)
    setattr(scatter, "_MANY_UPDATES", 2)


@pytest.fixture
def all_are_large(monkeypatch):
    treat_all_as_large(monkeypatch.setattr)
    monkeypatch.setattr(entry, "_schedule", entry._schedule.__wrapped__)


def random_windows(seed):
    rng = random.Random(seed)
    channels, sides = rng.choice([3, 8, 20]), [rng.choice([7, 12, 19]) for _ in range(2)]
    width, stride, dtype = rng.choice([3, 4, 5]), rng.choice([1, 1, 2]), rng.choice([BF16, np.float32])
    layout = rng.choice([("NHWC", "HWIO", "NHWC"), ("NCHW", "HWIO", "NCHW")])

    each = rng.choice([1, 1, 4]) if channels % 4 == 0 else 1

    def convolve(x, w):
        options = {"feature_group_count": channels // each, "preferred_element_type": np.float32}
        return lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=layout, **options)

    def pool(x, w):
        window, strides = ([n if letter in "HW" else 1 for letter in layout[0]] for n in (width, stride))
        return lax.reduce_window(x.astype(np.float32), 0.0, lax.add, window, strides, "SAME")

    def with_gradient(x, w, function=rng.choice([convolve, convolve, pool])):  # noqa: B008
        y, pull_back = ofx.vjp(function, x, w)
        return y, pull_back(y % 2)

    shape = (2, *sides, channels) if layout[0] == "NHWC" else (2, channels, *sides)
    return with_gradient, [small(rng, shape, dtype, 1), small(rng, (width, width, each, channels), dtype, 1)]


def random_movement(seed):
    rng = random.Random(seed)
    shape = [rng.choice([2, 3, 5, 16, 33, 70, 128]) for _ in range(rng.choice([2, 2, 3]))]
    shape[0] = min(shape[0], max(40_000 // int(np.prod(shape[1:])), 2))
    order, count = rng.sample(range(len(shape)), len(shape)), rng.choice([3, 5, 9])
    moves = [
        lambda x, y: x.T,
        lambda x, y: x.transpose(order) + 1,
        lambda x, y: (x.T - y.T.astype(x.dtype), x.T * 2),
        lambda x, y: jnp.pad(x[::-1], 1).T,
        lambda x, y: (x[..., :-1:2] * x[..., 1::2]).T,
        lambda x, y: jnp.stack([jnp.roll(x, shift, 0) * shift for shift in range(count)], -1),
    ]
    return moves[seed % len(moves)], [small(rng, shape, rng.choice([np.int8, BF16, np.float32])) for _ in range(2)]


def random_scatter(seed):
    rng = random.Random(seed)
    rows, width, count = rng.choice([3, 700, 20_000]), rng.choice([1, 3, 8]), rng.choice([5, 3001])
    dtype, method = rng.choice([np.float32, np.float32, np.int32]), rng.choice(["add", "add", "max", "min"])
    places = (np.random.default_rng(seed).zipf(1.3, count) % (rows + 1)).astype(np.int32)
    places = np.sort(places) if seed % 2 else places
    arguments = [small(rng, (rows, width), dtype), places, small(rng, (count, width), dtype)]
    return lambda table, places, updates: getattr(table.at[places], method)(updates), arguments


def random_pairs(seed):
    rng = random.Random(seed)
    (m, n), depth = rng.sample([16, 19, 40, 67], 2), rng.choice([5, 10, 24, 37])
    sums = [
        lambda x, y: jnp.square(x[:, None] - y).sum(-1),
        lambda x, y: (x[:, :, None] + y.T).min(1) * 2,
        lambda x, y: abs(x[None] - y[:, None]).max(-1).T,
        lambda x, y: ((x[:, None] * y[:5])[:, :, None] * y[-4:]).sum(-1),
    ]
    return sums[seed % len(sums)], [small(rng, (lines, depth), np.float32) for lines in (m, n)]


def random_gather(seed):
    rng = random.Random(seed)
    length, dtype = rng.choice([37, 301]), rng.choice([np.int8, BF16, np.float32])
    picks = [
        lambda x, at: x[:, at] * 2,
        lambda x, at: x[:, at].max(-1),
        lambda x, at: x[:, at] - x[:, at[::-1]].min(-1)[..., None],
    ]
    return picks[seed % 3], [small(rng, (311, length), dtype), small(rng, (length // 3, 6), np.int32, length - 1)]


PROGRAMS = [random_windows, random_pairs, random_movement, random_gather, random_scatter]


@on_a_gpu
@pytest.mark.parametrize("seed", seeds(15))
@pytest.mark.parametrize("program", PROGRAMS)
def test_results_are_exact(program, seed, all_are_large):
    check(*program(seed))


def crossed_scatter(seed):
    """Its updates lie with their features first."""
    rng = random.Random(seed)
    features, groups, count = rng.choice([20, 44]), rng.choice([30, 500]), 3307
    places = (np.random.default_rng(seed).zipf(1.3, count) % (groups + 1)).astype(np.int32)
    table, updates = (small(rng, (features, size), np.float32) for size in (groups, count))
    return lambda table, places, updates: table.at[:, places].add(updates), [table, places, updates]


@on_a_gpu
@pytest.mark.parametrize("seed", seeds(4))
def test_a_scatter_across_its_windows_is_exact(seed, all_are_large):
    check(*crossed_scatter(seed))


def test_the_patches_of_such_a_scatter_make_each_update_once(monkeypatch):
    run, periods = interpreter.run, []

    def in_patches(nest, buffers):
        if nest.stores[0].combine:
            hopper = dataclasses.replace(CARDS["sm_90"], vector_atomics=True)
            (thread, _, rewrite, period), _ = flat.choose_layout(nest, hopper, False)
            nest = Kernel((thread, rewrite.lane), (), (), (), tuple(map(rewrite, nest.stores)), 1)
            periods.append(period)
        run(nest, buffers)

    monkeypatch.setattr(interpreter, "run", in_patches)
    check(*crossed_scatter(0), "sm_90")
    assert periods == [64]


@pytest.mark.parametrize("seed", seeds(6))
def test_gathering_from_a_tile_changes_nothing(seed, all_are_large, monkeypatch):
    run, programs = interpreter.run, []

    def through_a_tile(nest, buffers):
        programs.append(gathers.from_lines_in_tiles(nest, 1, 2**16))
        run(programs[-1] or nest, buffers)

    monkeypatch.setattr(interpreter, "run", through_a_tile)
    check(*random_gather(seed), "sm_90")
    assert any(programs)


@pytest.mark.parametrize("seed", seeds(20))
def test_reordering_through_tiles_changes_nothing(seed, all_are_large, monkeypatch):
    run = interpreter.run
    monkeypatch.setattr(interpreter, "run", lambda nest, buffers: run(reordering.through_tiles(nest) or nest, buffers))
    check(*random_movement(seed), "sm_90")


@pytest.mark.parametrize(
    ("kind", "function", "shapes"),
    [
        ("block", lambda x: x.T, [(50257, 667)]),
        ("block", lambda x: jnp.stack([x, -x, 2 * x], -1), [(1000, 1000)]),
        ("patches", lambda x: abs(x[:, None] - x).sum(-1), [(3000, 10)]),
        ("scatter", lambda x, i: x.at[i.astype(int)].add(1), [(256,), (10**6,)]),
        (
            "patches",
            lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=96),
            [(8, 96, 56, 56), (96, 1, 7, 7)],
        ),
    ],
)
def test_large_kernels_get_them(kind, function, shapes):
    kernels = nests(plan_of(function, *[ofx.ShapeDtypeStruct(shape, np.float32) for shape in shapes]), Kernel)
    assert kind in [entry._schedule(kernel, CARDS["sm_90"], None, False).kind for kernel in kernels]


@on_a_gpu
def test_a_negation_survives_among_integer_extrema():
    def extrema(a, b, c):
        chosen = jnp.where(a > -b, a, -b)
        negated = jnp.maximum(jnp.maximum(a, -b), -c), jnp.minimum(jnp.minimum(abs(a), b * -1), c)
        return *negated, jnp.maximum(chosen, c), jnp.clip(7 - a, b, c), jnp.clip(~a, 0, 99), jnp.clip(a + -9, b, c + b)

    check(extrema, [small(random.Random(seed), 999, np.int32, 500) for seed in range(3)])


def log_sums(x):
    return ofx.nn.logsumexp(x, 0), ofx.nn.logsumexp(x, 0, b=0.5), jnp.exp(x - x.max(0)).sum(0)


def test_a_column_too_long_to_keep_is_read_once_for_its_peak_and_its_sum():
    (kernel,) = nests(plan_of(log_sums, np.empty((9000, 3000), np.float32)), Kernel)
    assert "add_online" in entry._schedule(kernel, CARDS["sm_90"], None, False).body


@on_a_gpu
def test_sums_made_with_their_peaks_keep_special_values(monkeypatch):
    monkeypatch.setattr(row_layout, "_MOST_WORDS", dict.fromkeys(row_layout._MOST_WORDS, -1))
    x = np.random.default_rng(0).normal(0, 30, (333, 1300)).astype(np.float32)
    x[:, 0], x[:300, 1], x[7, 2], x[9, 3], x[:, 4], x[:, 5] = -np.inf, -np.inf, np.inf, np.nan, np.arange(333), -3e38
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        wanted = (total := scipy.special.logsumexp(wide, 0)), total + np.log(0.5), np.exp(wide - wide.max(0)).sum(0)
    for got, want in zip(ofx.jit(log_sums)(x), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-6)


@on_a_gpu
def test_roots_and_quotients_are_correctly_rounded():
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 2**32, (2, 2**16), np.uint32).view(np.float32)
    x[:6] = 0.0, -0.0, np.inf, -np.inf, 1e-45, 3.4e38
    divisors = 3, -7, 12, 0.3, 1e-3, 1.9999999, 12345.678
    roots, quotients, *by_constants = ofx.jit(lambda x, y: (jnp.sqrt(x), x / y, *[x / c for c in divisors]))(x, y)
    with np.errstate(all="ignore"):
        pairs = [(roots, np.sqrt(x)), (quotients, x / y)]
        # The remainder of a tiny dividend underflows, and so may the quotient.
        is_plain = (abs(x) > 1e-30) | (x == 0)
        pairs += [(got[is_plain], (x / np.float32(c))[is_plain]) for got, c in zip(by_constants, divisors)]
    for got, want in pairs:
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got)[want == 0], np.signbit(want)[want == 0])


@on_a_gpu
@pytest.mark.parametrize("count", [2**14, 2**14 + 1])
def test_powers_are_within_four_units_in_the_last_place(count):
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        x = np.float32(2 ** (rng.uniform(-1, 1, count) * rng.choice([1e-4, 1, 8, 140], count)))
        y = np.float32(rng.uniform(-150, 130, count) / np.log2(x))
        x[::7], y[::5] = -x[::7], np.round(y[::5])
        odd = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan, 1e-42, 3e38, 2**24 - 1, 2**24 + 2]
        x[: 17**2], y[: 17**2] = (grid.ravel() for grid in np.meshgrid(odd, odd))
        got, want = np.asarray(ofx.jit(lax.pow)(x, y)), np.float_power(x, y).astype(np.float32)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    apart = got.view(np.int32).astype(np.int64) - want.view(np.int32)
    assert abs(apart[~np.isnan(want)]).max() <= 4


@on_a_gpu
@pytest.mark.parametrize("shape", [(90, 6000), (300, 4999), (1100, 4800), (3, 37, 1616)])
def test_lines_that_a_block_shares_out_are_exact(shape):
    def centred(x):
        x = x - x.max(-2, keepdims=True)
        return x * (x * x).sum(-2, keepdims=True)

    check(centred, [small(random.Random(0), shape, np.float32)])
