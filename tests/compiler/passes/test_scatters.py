"""Scatters as a GPU plans them."""

import ml_dtypes
import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.kernel.loop_ir import Kernel
from tests.compiler.interpreted import check, nests, plan_of


@pytest.mark.parametrize(
    "scatter",
    [
        lambda x, ids: jnp.ones((3, 5, 7), x.dtype).at[..., ids].add(x),
        lambda x, ids: jnp.ones((7, 3, 5, 2), x.dtype).at[ids, :, :, ids % 2].max(jnp.moveaxis(x, -1, 0)),
        lambda x, ids: ofx.vmap(ofx.vmap(lambda row: jnp.bincount(ids, row, length=7)))(x),
        lambda x, ids: ofx.vmap(
            lambda rows, k: ofx.vmap(lambda row: jnp.bincount(ids + k, row, length=7))(rows), (1, 0)
        )(x, jnp.arange(5)),
        lambda x, ids: ofx.vmap(ofx.vmap(lambda row, k: jnp.bincount(ids + k, row, length=7)), (1, None))(
            x, jnp.arange(3)
        ),
    ],
)
def test_scatters_along_the_last_axis_into_a_transposed_array(scatter):
    rng = np.random.default_rng(0)
    arguments = [rng.integers(-9, 9, (3, 5, 90), np.int32), rng.integers(-2, 9, 90, np.int32)]
    check(scatter, arguments, "sm_90")
    np.testing.assert_array_equal(ofx.jit(scatter)(*arguments), scatter(*arguments))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_few_bins_are_summed_without_atomics(axis, dtype):
    rng = np.random.default_rng(0)
    bins, updates = rng.integers(-4, 5, 300).astype(np.int32), rng.integers(-3, 4, (300, 7)).astype(dtype)

    def function(x, bins, updates):
        return x.T.at[:, bins].add(updates.T) if axis else x.at[bins].add(updates)

    arguments = [updates[:3], bins, updates]
    assert not any(x.combine for kernel in nests(plan_of(function, *arguments), Kernel) for x in kernel.stores)
    check(function, arguments, "sm_90")


def test_a_pick_from_each_line_behind_another_axis_needs_no_scatter():
    rng = np.random.default_rng(0)
    arguments = [rng.integers(-3, 4, (2, 5, 6, 7)).astype(np.float32), rng.integers(0, 7, (2, 6)).astype(np.int32)]
    function = ofx.vmap(ofx.value_and_grad(lambda x, chosen: (x[:, jnp.arange(6), chosen] ** 2).sum()))
    assert not any(x.combine for kernel in nests(plan_of(function, *arguments), Kernel) for x in kernel.stores)
    check(function, arguments, "sm_90")


def test_updates_that_lie_across_their_windows_are_transposed_first():
    arguments = ofx.ShapeDtypeStruct((44, 100_000), np.float32), ofx.ShapeDtypeStruct((100_000,), np.int32)
    plan = plan_of(lambda x, ids: jnp.zeros((44, 3000)).at[:, ids].max(x), *arguments)
    (scatter,) = (kernel for kernel in nests(plan, Kernel) if kernel.stores[0].combine)
    (window,) = (axis for axis in scatter.rows if axis.extent == 44)
    assert scatter.stores[0].offset.stride(window) == scatter.stores[0].value.offset.stride(window) == 1


def test_updates_across_their_windows_need_no_copy_where_vectors_are_added():
    pytest.importorskip("cuda.bindings.nvrtc")
    arguments = ofx.ShapeDtypeStruct((44, 100_000), np.float32), ofx.ShapeDtypeStruct((100_000,), np.int32)
    explained = ofx.explain(lambda x, ids: jnp.zeros((44, 3000)).at[:, ids].add(x), target="sm_90")(*arguments)
    assert len(explained.kernels) == 3  # It fills, scatters, and transposes the table.
    assert any("atomicAdd((float4*)" in kernel.source.split('extern "C"')[-1] for kernel in explained.kernels)


@pytest.mark.parametrize(("dtype", "start", "term"), [(ml_dtypes.bfloat16, -1000, 1), (np.float16, -60_000, 70)])
def test_a_few_narrow_bins_are_rounded_once(dtype, start, term):
    arguments = [np.array([start, 1], dtype), np.zeros(1001, np.int32), np.full(1001, term, dtype)]
    check(lambda x, bins, updates: x.at[bins].add(updates), arguments, "sm_90")


def test_a_small_scatter_is_not_worth_a_copy_of_its_updates():
    x, ids = ofx.ShapeDtypeStruct((44, 100), np.float32), ofx.ShapeDtypeStruct((100,), np.int32)
    plan = plan_of(lambda table, x, ids: table.at[ids].add(x.T), ofx.ShapeDtypeStruct((3000, 44), np.float32), x, ids)
    assert all(kernel.row_count != 4400 or kernel.stores[0].combine for kernel in nests(plan, Kernel))
