"""Each shape of kernel, at sizes that leave tails, fill no vector, and need threads."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ofx.backends.cpu.codegen.pieces import pieces
from ofx.backends.cpu.codegen.schedule import schedule
from ofx.core.ir import scalar
from ofx.core.ir.index import ZERO, Axis
from ofx.core.ir.scalar import apply, const, in_range, select
from ofx.kernel.loop_ir import Carry, Loop, LoopResult, Pass, Reduce, Total
from tests.backends.cpu.harness import F32, I32, axes, kernel, load, normal, run, run_in_place, store

SHAPES = [(2, 2), (3, 7), (100, 3), (5, 17), (16, 64), (301, 259), (2, 9001), (9001, 2), (1100, 10)]


@pytest.mark.parametrize(("m", "n"), SHAPES)
def test_broadcast_transpose_and_reverse(m, n):
    x, y, z = normal(m, n), normal(n, m), normal(m)
    rows, (i, j) = axes(m, n)
    value = apply("mul", apply("add", load(0, i * n + (n - 1 - j)), load(1, j * m + i)), load(2, i))
    got = run(kernel(rows, store(3, i * n + j, value), store(4, j * m + i, value)), [x, y, z], (m, n), (n, m))
    assert_array_equal(got[0], (x[:, ::-1] + y.T) * z[:, None])
    assert_array_equal(got[1], got[0].T)


@pytest.mark.parametrize(("m", "n"), SHAPES)
def test_digits_of_a_flat_axis(m, n):
    x, y = normal(m), normal(n)
    rows, (i,) = axes(m * n)
    (got,) = run(kernel(rows, store(2, i, apply("sub", load(0, i // n), load(1, i % n)))), [x, y], (m, n))
    assert_array_equal(got, x[:, None] - y)


@pytest.mark.parametrize(("m", "n"), SHAPES)
@pytest.mark.parametrize("step", [1, 2])
def test_guarded_loads_pad(m, n, step):
    x = normal(m, n * step)
    rows, (i, j) = axes(m + 2, n + 3)
    inside = scalar.all_of(in_range(i - 1, m), in_range(j - 2, n))
    value = select(inside, load(0, ((i - 1) * n + j - 2) * step, guard=inside), const(7, F32))
    (got,) = run(kernel(rows, store(1, i * (n + 3) + j, value)), [x], (m + 2, n + 3))
    assert_array_equal(got, np.pad(x[:, ::step], ((1, 1), (2, 1)), constant_values=7))


@pytest.mark.parametrize(("m", "n"), SHAPES)
def test_in_place_update_touches_each_point_once(m, n):
    x = normal(m, n)
    rows, (i, j) = axes(m, n)
    doubled = apply("add", load(0, i * n + j), load(0, i * n + j))
    assert_array_equal(run_in_place(kernel(rows, store(0, i * n + j, doubled)), x), x * 2)
    guarded = kernel(rows, store(0, i * n + j, doubled, apply("lt", doubled, const(0, F32))))
    assert_array_equal(run_in_place(guarded, x), np.where(x < 0, x * 2, x))


@pytest.mark.parametrize(("n", "shift"), [(2048, 0), (2048, 3), (2049, 0)])
def test_results_larger_than_the_caches(n, shift):
    x = np.arange(1500 * n, dtype=I32).reshape(-1, n)
    rows, (i, j) = axes(*x.shape)
    (got,) = run(kernel(rows, store(1, i * n + j + shift, load(0, i * n + j, I32))), [x], (x.size + shift,))
    assert_array_equal(got[shift:], x.ravel())


@pytest.mark.parametrize(("widths", "count"), [((70, 1, 33, 64, 19), 5), ((1, 1), 1), ((1, 1, 1), 1), ((2, 1, 2), 1)])
def test_concatenation_is_cut_or_unrolled(widths, count):
    parts = [normal(1_000_000 // sum(widths) + 1, width) + slot for slot, width in enumerate(widths)]
    want = np.tanh(np.concatenate(parts, axis=1))
    rows, (i, j) = axes(*want.shape)
    value = const(0, F32)
    for slot, width in enumerate(widths):
        column = j - sum(widths[:slot])
        inside = in_range(column, width)
        value = select(inside, apply("tanh", load(slot, i * width + column, guard=inside)), value)
    joined = kernel(rows, store(len(parts), i * sum(widths) + j, value))
    assert len(rewritten := pieces(joined, 1)) == count and joined not in rewritten
    assert_allclose(run(joined, parts, want.shape)[0], want, rtol=1e-6)


def softmax_kernel(m, n, by_columns):
    (row, column), (i, j) = axes(m, n)
    at = j * m + i if by_columns else i * n + j
    top = Reduce(F32, "max", load(0, at), (column,))
    grown = apply("exp", apply("sub", load(0, at), top))
    total = Reduce(F32, "add", grown, (column,))
    passes = Pass((top,), (), ()), Pass((total,), (), ()), Pass((), (store(1, at, apply("div", grown, total)),), ())
    return kernel([row], store(2, i, top), columns=[column], passes=passes)


@pytest.mark.parametrize(("m", "n"), SHAPES)
@pytest.mark.parametrize("by_columns", [False, True])
def test_softmax(m, n, by_columns):
    x = normal(n, m) if by_columns else normal(m, n)
    x[0, 1] = np.nan
    got, top = run(softmax_kernel(m, n, by_columns), [x], x.shape, (m,))
    axis = 0 if by_columns else 1
    grown = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
    assert_allclose(got, grown / grown.sum(axis, keepdims=True), rtol=1e-5)
    assert_array_equal(top, x.max(axis))


def test_lanes_follow_the_dense_axis_and_exp_is_kept():
    along_rows, along_columns = (schedule(softmax_kernel(512, 512, by_columns)) for by_columns in (True, False))
    assert along_rows.lanes.axis in along_rows.lanes.kernel.rows
    assert along_columns.lanes.axis in along_columns.lanes.kernel.columns
    assert [[node.operation for node in kept] for kept in along_columns.kept] == [[], ["exp"], []]


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "?"])
def test_every_reduction_over_two_axes(dtype):
    dtype = np.dtype(dtype)
    x = (np.random.default_rng(0).integers(-9, 300, (5, 3, 37)) | (dtype.kind != "b")).astype(dtype)
    (row, *columns), (i, j, k) = axes(*x.shape)
    rules = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    rules |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    reductions = tuple(Reduce(dtype, name, load(0, i * 111 + j * 37 + k, dtype), tuple(columns)) for name in rules)
    stores = [store(slot, i, node) for slot, node in enumerate(reductions, 1)]
    got = run(kernel([row], *stores, columns=columns, passes=[Pass(reductions, (), ())]), [x], *[(5,)] * len(rules))
    for result, rule in zip(got, rules.values()):
        assert_array_equal(result, rule.reduce(x, (1, 2), dtype))


def test_a_long_sum_does_not_drift():
    x = np.full(10**7 + 3, 0.1, F32)
    columns, (j,) = axes(len(x))
    total = Reduce(F32, "add", load(0, j), columns)
    (got,) = run(kernel([], store(1, ZERO, total), columns=columns, passes=[Pass((total,), (), ())]), [x], ())
    assert_allclose(got, x.sum(dtype=np.float64), rtol=3e-6)


@pytest.mark.parametrize(("m", "n"), [*SHAPES[:6], (400_001, 3), (50_000, 16)])
@pytest.mark.parametrize("splits", [1, 5])
def test_totals(m, n, splits):
    x = normal(m, n) / 100 + np.float32(0.1)
    (row, column), (i, j) = axes(m, n)
    row_sum = Reduce(F32, "add", load(0, i * n + j), (column,))
    total = Total(1, j, n, apply("mul", load(0, i * n + j), row_sum))
    passes = Pass((row_sum,), (), ()), Pass((), (), (total,))
    (got,) = run(kernel([row], columns=[column], passes=passes, splits=splits), [x], (splits, n))
    assert_allclose(got.sum(0), (x * x.sum(1, np.float64, keepdims=True)).sum(0), rtol=3e-6)


@pytest.mark.parametrize(("m", "n"), [*SHAPES, (3000, 64), (500, 1)])
@pytest.mark.parametrize("combine", ["add", "max"])
def test_gather_and_scatter_with_duplicates(m, n, combine):
    rng = np.random.default_rng(0)
    table, source = rng.integers(-99, 99, (2, 11, n), I32)
    where = rng.integers(-2, 13, m, I32)
    rows, (i, j) = axes(m, n)
    index = load(1, i, I32)
    row = scalar.to_index(index, 11)
    update = store(0, row * n + j, load(2, (10 - row) * n + j, I32), scalar.is_index(index, 11), combine)
    got = run_in_place(kernel([axis for axis in rows if axis.extent > 1], update), table, where, source)
    valid = where[(where >= 0) & (where < 11)]
    (np.add if combine == "add" else np.maximum).at(table, valid, source[10 - valid])
    assert_array_equal(got, table)


def test_scatter_of_one_value_counts_every_point():
    rows, _ = axes(7, 21)
    assert run_in_place(kernel(rows, store(0, ZERO, const(1, I32), combine="add")), np.zeros(1, I32)) == 147


@pytest.mark.parametrize("n", [2, 8, 21, 1000])
def test_nested_loops_swap_their_carries_and_store(n):
    x = np.arange(n, dtype=I32)
    rows, (i,) = axes(n)
    outer, inner = Axis("t", 300), Axis("u", 3)
    a, b = (Carry(I32, outer, position, frozenset(rows)) for position in range(2))
    c = Carry(I32, inner, 0, frozenset([*rows, outer]))
    added = Loop(inner, (c,), (a,), (apply("add", c, scalar.from_index(inner.as_index(), I32)),), ())
    record = store(1, outer.as_index() * n + i, a)
    loop = Loop(outer, (a, b), (load(0, i, I32), const(5, I32)), (b, LoopResult(I32, added, 0)), (record,))
    history, last = run(kernel(rows, store(2, i, LoopResult(I32, loop, 1)), loops=[loop]), [x], (300, n), (n,))
    first, second = x, np.full(n, 5)
    for row in history:
        assert_array_equal(row, first)
        first, second = second, first + 3
    assert_array_equal(last, second)


def test_a_long_chain_needs_no_recursion():
    rows, (i,) = axes(9)
    value = load(0, i, I32)
    for step in range(1500):
        value = apply("xor", value, const(step, I32))
    x = np.arange(9, dtype=I32)
    assert_array_equal(run(kernel(rows, store(1, i, value)), [x], (9,))[0], x ^ np.bitwise_xor.reduce(np.arange(1500)))
