"""Every kind of collective on whatever devices there are: in one process or, from tests/mpi, in several."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import P, lax
from ofx.errors import DistributedError, ShapeError
from ofx.sharding import Mesh

COUNT = ofx.device_count()
pytestmark = pytest.mark.skipif(COUNT not in (4, 8), reason="needs four or eight devices")
one_process = pytest.mark.skipif(ofx.process_count() > 1, reason="needs all the devices in one process")


@pytest.fixture(scope="module")
def mesh():
    return ofx.make_mesh((2, COUNT // 2), ("x", "y"))


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(0, 9, shape).astype(dtype)


def per_device(mesh, function, x):
    """`function` of each device's x[i, j]."""

    def on_block(block):
        return ofx.tree.map(lambda y: y[None, None], function(block[0, 0]))

    mapped = ofx.shard_map(on_block, mesh=mesh, in_specs=P("x", "y"), out_specs=P("x", "y"), check_vma=False)
    return ofx.device_get(mapped(x))


@pytest.mark.parametrize("name", ["x", "y"])
def test_each_kind_within_the_groups_along_an_axis(mesh, name):
    axis, size = mesh.axis_names.index(name), mesh.shape[name]
    x = numbers(*mesh.axis_sizes, size, 3)

    def collectives(x):
        return (
            lax.psum(x, name),
            lax.pmax(x, name),
            lax.all_gather(x[0], name),
            lax.psum_scatter(x, name),
            lax.all_to_all(x, name, 0, 0),
            lax.ppermute(x, name, [(i, i + 1) for i in range(size - 1)]),
        )

    total, largest, gathered, scattered, swapped, shifted = per_device(mesh, collectives, x)
    np.testing.assert_array_equal(total, np.broadcast_to(x.sum(axis, keepdims=True), x.shape))
    np.testing.assert_array_equal(largest, np.broadcast_to(x.max(axis, keepdims=True), x.shape))
    np.testing.assert_array_equal(gathered, np.broadcast_to(x[:, :, :1].swapaxes(axis, 2), x.shape))
    np.testing.assert_array_equal(scattered, x.sum(axis, keepdims=True).swapaxes(axis, 2)[:, :, 0])
    np.testing.assert_array_equal(swapped, x.swapaxes(axis, 2))
    np.testing.assert_array_equal(shifted, np.delete(np.insert(x, 0, 0, axis), -1, axis))


def test_reductions_of_every_dtype(mesh):
    names = ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "float16", "bfloat16", "float64"]
    x = numbers(COUNT, 5) - 3
    x[1, 2] = np.nan

    def reductions(x):
        parts = [jnp.nan_to_num(x).astype("int32").astype(name) for name in names]
        return [(y.sum(0, dtype=y.dtype), y.max(0), y.min(0)) for y in parts], x.max(0), x.prod(0), (x * 1j).sum(0)

    found = ofx.device_get(ofx.shard(reductions, mesh, P(("x", "y")), P())(x))
    for actual, expected in zip(*map(ofx.tree.leaves, (found, ofx.device_get(ofx.jit(reductions)(x))))):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_large_collectives_in_a_loop_give_the_same_values_in_every_call(mesh):
    x, weights = numbers(COUNT, 300_000), numbers(3, 300_000)

    def layers(x, weights):
        return lax.scan(lambda x, w: ((x.sum(0) + x * w) % 7, x.max()), x, weights)

    sharded = ofx.shard(layers, mesh, (P(("x", "y")), P(None, "y")))
    expected = functools.reduce(lambda x, w: (x.sum(0) + x * w) % 7, weights, x)
    for _ in range(3):
        np.testing.assert_array_equal(sharded(x, weights)[0], expected)


@pytest.mark.parametrize("limit", [0, 500])
def test_loops_and_branches_that_depend_on_a_collective(mesh, limit):
    def grow(x):
        x = lax.while_loop(lambda x: x.sum() < limit, lambda x: x + x.max(), x)
        return lax.cond(x.sum() > 400, lambda: x - x.min(), lambda: x * x.sum())

    x = numbers(COUNT, 2)
    np.testing.assert_array_equal(ofx.shard(grow, mesh, P(("x", "y")))(x), ofx.jit(grow)(x))


def test_a_mesh_of_some_devices_in_another_order():
    mesh = Mesh(ofx.devices()[:0:-1], "x")
    x = numbers(7, 2)
    y = ofx.shard(lambda x: x - x.sum(0), mesh, P("x"), P())(x)
    if mesh.local_devices:
        np.testing.assert_array_equal(y, x - x.sum(0))
    else:
        with pytest.raises(DistributedError, match="holds no part"):
            np.asarray(y)


@one_process
def test_threads_on_meshes_that_overlap():
    devices, x = ofx.devices(), numbers(6, 2)

    def sweep(chosen):
        step = ofx.shard(lambda x: (x + x.sum(0)) % 11, Mesh(chosen, "x"), P("x"))
        return np.asarray(functools.reduce(lambda x, _: step(x), range(10), x))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(sweep, [devices[:2], devices[2:4], devices[2:0:-1], devices[:1]]))
    for result in results:
        np.testing.assert_array_equal(result, functools.reduce(lambda x, _: (x + x.sum(0)) % 11, range(10), x))


@pytest.mark.parametrize("spec", [P(), P("x"), P(None, "y"), P("y", "x"), P(("y", "x"))], ids=repr)
@pytest.mark.parametrize("shape", [(8, 4), (7, 3)], ids=["even", "uneven"])
def test_an_array_is_made_from_each_processs_pieces(mesh, spec, shape):
    whole, sharding = numbers(*shape), ofx.NamedSharding(mesh, spec)
    made = ofx.make_array_from_callback(shape, sharding, whole.__getitem__)
    np.testing.assert_array_equal(made, whole)
    shards = made.addressable_shards
    assert [shard.device for shard in shards] == ofx.local_devices()
    pieces = [shard.data for shard in reversed(shards)]
    np.testing.assert_array_equal(ofx.make_array_from_single_device_arrays(shape, sharding, pieces), whole)
    held = [sorted({i for shard in shards for i in range(size)[shard.index[dim]]}) for dim, size in enumerate(shape)]
    local = {"part": whole[np.ix_(*held)], "all": whole}
    for array in ofx.make_array_from_process_local_data(sharding, local, shape).values():
        np.testing.assert_array_equal(array, whole)
    if shape == (8, 4):
        np.testing.assert_array_equal(ofx.make_array_from_process_local_data(sharding, local["part"]), whole)


def test_pieces_that_do_not_fit_are_refused(mesh):
    rows = ofx.NamedSharding(mesh, P("x"))
    with pytest.raises(ShapeError, match=r"part of shape \(2,\) of f32\[4\], but was given \(3,\)"):
        ofx.make_array_from_callback((4,), rows, lambda index: np.ones(3))
    with pytest.raises(ValueError, match="one array on each of"):
        ofx.make_array_from_single_device_arrays((4,), rows, [])
    with pytest.raises(ShapeError, match="Along dimension 0"):
        ofx.make_array_from_process_local_data(rows, np.ones(3), (8,))


def test_pmap_takes_and_gives_the_examples_of_this_process():
    everyones = numbers(COUNT, 3)
    own = [device.id for device in ofx.local_devices()]
    share = ofx.pmap(lambda x, scale: (x * scale - lax.psum(x, "i"), lax.axis_index("i")), "i", in_axes=(0, None))
    y, index = share(everyones[own], 2.0)
    np.testing.assert_array_equal(index, own)
    expected = everyones * 2 - everyones.sum(0)
    np.testing.assert_array_equal(y, expected[own])
    np.testing.assert_array_equal(share(y, 1.0)[0], (expected - expected.sum(0))[own])
