"""Random programs on awkward shapes, with the schedules that only large arrays would otherwise get."""

import dataclasses
import math
import os
import re

import numpy as np
import pytest

import ofx
import ofx.compiler.cache
import ofx.numpy as jnp
from ofx.backends.cpu import backend, compiled_module
from ofx.backends.cpu.codegen import lanes, pieces, schedule, steps

SEEDS = int(os.environ.get("OFX_TEST_SEEDS", "60"))
EXTENTS = [2, 3, 4, 5, 7, 8, 16, 17, 31, 48, 64, 100, 130, 300]


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(ofx.compiler.cache, "_private_folder", lambda: None)
    monkeypatch.setattr(pieces, "_SAVING", 0)
    monkeypatch.setattr(lanes, "_HEAVY_COST", 0)
    monkeypatch.setattr(schedule, "_UNIT_COST", 64)
    monkeypatch.setattr(schedule, "_UNCACHED_POINTS", 0)
    monkeypatch.setattr(schedule, "_LONG_READ_BYTES", 2**12)
    monkeypatch.setattr(steps, "_THREAD_COST", 1)
    monkeypatch.setattr(steps, "_TASK_COST", 1)
    monkeypatch.setattr(compiled_module, "_CACHED_BYTES", 2**15)


def added_at(xp, x, where, updates):
    if xp is jnp:
        return x.at[where].add(updates)
    x = x.copy()
    np.add.at(x, where, updates)
    return x


def random_step(rng, shape):
    """A function of an array of `shape` that is exact on small whole numbers."""
    axis, order = int(rng.integers(len(shape))), rng.permutation(len(shape)).tolist()
    size, before = shape[axis], (slice(None),) * axis
    start, step = int(rng.integers(size)), int(rng.choice([1, 2, 3, 7, -1]))
    widths = rng.integers(0, 3, (len(shape), 2)).tolist()
    picks = rng.integers(0, size, size, np.int32)
    options = [
        lambda xp, x: x.transpose(order),
        lambda xp, x: x.reshape([shape[place] for place in order]),
        lambda xp, x: x[(*before, slice(start, None, step))],
        lambda xp, x: xp.pad(x, widths, constant_values=3),
        lambda xp, x: xp.concatenate([x + 1, x[(*before, slice(start, None))] * 2, -x], axis),
        lambda xp, x: xp.stack([x, x * 2, x - 1][: 2 + start % 2], -1).reshape((*shape[:-1], -1)),
        lambda xp, x: x + xp.roll(x, 1, axis),
        lambda xp, x: x - x.max(axis, keepdims=True),
        lambda xp, x: (x % 7) * ((x % 7).sum(axis, keepdims=True, dtype=x.dtype) % 5),
        lambda xp, x: x + x.min(tuple(order[:2]), keepdims=True),
        lambda xp, x: x + x.sum(tuple(range(axis + 1)), keepdims=True, dtype=x.dtype) % 9,
        lambda xp, x: xp.where(x % 2 == 0, x[(*before, picks)], x),
        lambda xp, x: added_at(xp, x, (*before, picks), x % 3),
    ]
    return options[rng.integers(len(options))]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_programs_match_numpy(seed):
    rng = np.random.default_rng(seed)
    while math.prod(shape := tuple(rng.choice(EXTENTS, rng.integers(1, 4)).tolist())) > 30_000:
        pass
    want = x = rng.integers(-9, 10, shape).astype(rng.choice(["f4", "f4", "i4", "i2"]))
    chain = []
    for _ in range(rng.integers(1, 5)):
        chain.append(random_step(rng, want.shape))
        want = chain[-1](np, want)

    def program(value):
        for step in chain:
            value = step(jnp, value)
        return value

    got = ofx.jit(program, donate_argnums=[0][: seed % 2])(ofx.device_put(x, backend.devices()[0]))
    np.testing.assert_array_equal(np.asarray(got), want)


@pytest.mark.parametrize("reduction, dtype", [("sum", "f4"), ("max", "f4"), ("sum", "i4"), ("any", "?")])
@pytest.mark.parametrize("count, width", [(2, 32), (3, 7), (5, 300)])
def test_a_reduction_over_joined_arrays_takes_a_term_from_each(reduction, dtype, count, width):
    def reduced(xp, table, *parts):
        return getattr(table * xp.stack(parts, -2).reshape(3, 1, -1), reduction)(-1)

    rng = np.random.default_rng(0)
    table = (rng.integers(-4, 5, (3, 37, count * width)) * (rng.random(count * width) < 0.2)).astype(dtype)
    parts = rng.integers(-1, 2, (count, 3, width)).astype(dtype)
    function = ofx.jit(lambda *args: reduced(jnp, *args))
    np.testing.assert_array_equal(function(table, *parts), reduced(np, table, *parts))
    assert not any(
        "select i1" in kernel.source and "alloca" in kernel.source
        for kernel in ofx.explain(function, "cpu")(table, *parts).kernels
    )


@pytest.mark.parametrize("shape", [(3, 2), (2, 33), (300, 2), (9, 5, 3)])
@pytest.mark.parametrize("row", [(), (20,)])
def test_last_value_that_is_set_at_a_place_wins(shape, row):
    indices = np.random.default_rng(0).integers(0, 7, shape)
    values = np.arange(indices.size * (row[0] if row else 1), dtype=np.float32).reshape(*shape, *row)
    want = np.zeros((7, *row), np.float32)
    want[indices] = values
    with ofx.default_device(ofx.devices("cpu")[0]):
        found = ofx.jit(lambda i, x: jnp.zeros(want.shape).at[i.T].set(x))(indices.T.copy(), values)
    np.testing.assert_array_equal(found, want)


@pytest.mark.parametrize(("dtype", "columns"), [("float32", 576), ("float32", 21), ("bfloat16", 1000), ("int8", 333)])
def test_a_reduction_prefetches_only_a_large_array(dtype, columns):
    large = np.random.default_rng(0).integers(-99, 99, (2**21 // columns, columns)).astype(dtype)
    row_maxima = ofx.jit(lambda x: x.max(1))
    with ofx.default_device(ofx.devices("cpu")[0]):
        np.testing.assert_array_equal(row_maxima(large), large.max(1))
    if columns == 576:
        sources = [ofx.explain(row_maxima, "cpu")(x).kernels[0].source for x in (large, large[:1])]
        assert ["prefetch" in source for source in sources] == [True, False]


def test_a_costly_function_of_spread_invariants_is_computed_before_its_loop():
    def relax(x, y):
        return ofx.lax.fori_loop(0, 5, lambda _, best: (jnp.sqrt(abs(x[:, None] - y)) + best[::-1]).min(1), x)

    x, y = np.arange(40, dtype=np.float32) ** 2, np.zeros(40, np.float32)
    repeated = [kernel for kernel in ofx.explain(relax, "cpu")(x, y).kernels if kernel.launches > 1]
    assert repeated and not any("sqrt" in kernel.source for kernel in repeated)
    np.testing.assert_array_equal(ofx.jit(relax)(x, y), np.arange(40))


@pytest.mark.parametrize(("width", "dtype"), [(17, "f4"), (22, "f4"), (47, "i4"), (35, "i2")])
def test_a_scatter_updates_a_short_row_in_either_layout(width, dtype):
    rng = np.random.default_rng(0)
    table, updates = (rng.integers(-9, 10, (rows, width)).astype(dtype) for rows in (7, 150))
    ids = rng.integers(0, 7, 150)
    both = ofx.jit(lambda x, u, turned, i: (x.at[i].add(u), x.T.at[:, i].add(turned).T))
    with ofx.default_device(ofx.devices("cpu")[0]):
        for found in both(table, updates, updates.T.copy(), ids):
            np.testing.assert_array_equal(found, added_at(np, table, ids, updates))


def test_rows_at_a_loops_index_are_read_without_gathers():
    def weighted(x):
        return ofx.lax.fori_loop(3, 9, lambda t, total: total * 2 + x[t] * t, x[0])

    x = np.random.default_rng(0).integers(-9, 10, (9, 37)).astype(np.float32)
    with ofx.default_device(ofx.devices("cpu")[0]):
        np.testing.assert_array_equal(
            ofx.jit(weighted)(x), 64 * x[0] + sum(2 ** (8 - t) * t * x[t] for t in range(3, 9))
        )
    assert all(each.launches == 1 and "gather" not in each.source for each in ofx.explain(weighted, "cpu")(x).kernels)


@pytest.mark.parametrize("dtype", ["f4", "i1", "?"])
def test_runs_that_start_anywhere_are_clamped_and_wrapped_as_other_indices_are(dtype):
    def runs(xp, x, starts):
        places = starts[:, None] + xp.arange(37)
        return x[places % 50], x[xp.clip(places, 0, 49)], x[xp.where(places % 3 == 0, places - 9, places) % 50]

    x, starts = np.random.default_rng(0).integers(-1, 50, 50).astype(dtype), np.arange(-40, 56, dtype=np.int32)
    with ofx.default_device(ofx.devices("cpu")[0]):
        for got, want in zip(ofx.jit(lambda *arrays: runs(jnp, *arrays))(x, starts), runs(np, x, starts)):
            np.testing.assert_array_equal(got, want)


def test_a_mapped_slice_is_loaded_in_vectors():
    crop = ofx.vmap(lambda x, start: ofx.lax.dynamic_slice(x, (start,), (512,)), (None, 0))
    report = ofx.explain(crop, "cpu")(np.zeros(999, "f4"), np.zeros(9, "i4"))
    assert re.search(r"load <\d+ x float>", report.kernels[-1].source)


@pytest.mark.parametrize(("bins", "width"), [(45, 3), (21, 5), (6, 7)])
def test_passes_over_short_lines_take_several_in_a_vector(bins, width, monkeypatch):
    def spread(xp, coarse, fine):
        y = (coarse[:, :, None] * fine.reshape(5, bins, width)).reshape(fine.shape)
        y = y - y.max(1, keepdims=True)
        return y, y.sum(1), abs(y).min(1)

    joined, join = [], pieces._with_columns_joined
    monkeypatch.setattr(pieces, "_GAIN", math.inf)
    monkeypatch.setattr(pieces, "_with_columns_joined", lambda x: joined.append(join(x) is not x) or join(x))
    rng = np.random.default_rng(bins)
    arrays = [rng.integers(-9, 10, (5, size)).astype("f4") for size in (bins, bins * width)]
    with ofx.default_device(ofx.devices("cpu")[0]):
        for got, want in zip(ofx.jit(lambda *arrays: spread(jnp, *arrays))(*arrays), spread(np, *arrays)):
            np.testing.assert_array_equal(got, want)
    assert any(joined)


@pytest.mark.parametrize("shape", [(67, 2101), (3, 41, 7, 173)])
def test_a_normalisation_over_leading_axes_is_one_kernel(shape, monkeypatch):
    def normalised(x):
        leading = tuple(range(x.ndim // 2))
        return (x - x.mean(leading)) / (x.var(leading) + 1) ** 0.5

    target = dataclasses.replace(compiled_module.target(), busy_rows=8)
    monkeypatch.setattr(compiled_module, "target", lambda: target)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    with ofx.default_device(ofx.devices("cpu")[0]):
        np.testing.assert_allclose(ofx.jit(normalised)(x), normalised(x.astype(float)), atol=1e-5)
    assert len(ofx.explain(normalised, "cpu")(x).kernels) == 1
