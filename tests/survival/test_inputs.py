"""Limits are refused clearly, and nothing that a user passes crashes the process."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.core.runtime import limits
from ofx.errors import LimitError

EITHER_WAY = pytest.mark.parametrize("wrap", [lambda f: f, ofx.jit], ids=["eager", "jit"])


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint32"])
def test_integer_division_never_traps(dtype):
    def divide(x, y):
        return lax.div(x, y), lax.rem(x, y), x // y, x % y, lax.div(x, y * 0), x // jnp.array(-1).astype(dtype)

    least = np.iinfo(dtype).min
    x, y = (jnp.asarray(np.resize(np.array(v).astype(dtype), 37), dtype) for v in ([7, least, 0], [0, -1, 0]))
    compiled = ofx.jit(divide)(x, y)
    assert_array_equal(compiled, divide(x, y))
    assert compiled[0][0] == np.array(-1).astype(dtype)
    assert (compiled[0][1], compiled[1][0], compiled[1][1]) == (least, 7, 0)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_wild_indices_stay_inside_the_array(dtype):
    def reach(x, i):
        unchecked = x.at[i].get(mode="promise_in_bounds"), x.at[i].add(1, mode="promise_in_bounds")
        sliced = lax.dynamic_slice(x, [i[0]], [2]), lax.dynamic_update_slice(x, x[:2], [i[0]])
        return x[i], x.at[i].set(0), *sliced, lax.switch(i[0], [jnp.sin, jnp.negative], x), *unchecked

    x, bounds = np.arange(1, 11, dtype=np.float32), np.iinfo(dtype)
    wild = jnp.asarray(np.array([bounds.max, bounds.min or 2**31, bounds.max // 2 + 1], dtype), dtype)
    picked, written, piece, updated, switched, unchecked, _ = ofx.jit(reach)(x, wild)
    assert_array_equal(picked, [10, 1 if bounds.min else 10, 10])
    assert_array_equal(written, x)
    assert_array_equal(piece, x[-2:])
    assert_array_equal(updated, [*x[:-2], 1, 2])
    assert_array_equal(switched, -x)
    assert np.isin(unchecked, x).all()


def awkward(x):
    unaligned = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), 1)
    unaligned[...] = x
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    swapped = x.astype(x.dtype.newbyteorder())
    strided = x[::-1, ::-1], np.asfortranarray(x), np.repeat(x, 3, 1)[:, ::3], np.broadcast_to(x[:1], x.shape)
    return x, x, unaligned, records["value"], swapped, swapped[::-1], *strided


@EITHER_WAY
@pytest.mark.parametrize("dtype", ["float32", "int16", "float64"])
def test_numpy_inputs_may_lie_any_way_in_memory(wrap, dtype):
    double = wrap(lambda x: jnp.add(x, x))
    for x in awkward((np.arange(96 * 101) % 1000).reshape(96, 101).astype(dtype)):
        assert_array_equal(double(x), 2 * x)
        assert_array_equal(double(jnp.asarray(x)), 2 * x)
        assert_array_equal(ofx.device_put(x), x)


@EITHER_WAY
@pytest.mark.parametrize(
    ("shape", "message"),
    [((1,) * 65, "at most 64 axes"), ((2**40, 2**40), r"2\*\*56"), ((0, 2**70), r"2\*\*56"), ((2**63,), r"2\*\*56")],
)
def test_impossible_shapes_are_refused(wrap, shape, message):
    with pytest.raises(LimitError, match=message):
        wrap(lambda x: jnp.broadcast_to(x, shape))(1.0)


def test_a_position_past_32_bits_does_not_wrap():
    found = [ofx.eval_shape(jnp.argmax, ofx.ShapeDtypeStruct((rows, 2**16), "int8")) for rows in (2**15, 2**15 + 1)]
    assert [position.dtype for position in found] == [np.int32, np.int64]


def test_a_small_product_with_a_huge_result_runs_out_of_memory():
    with pytest.raises(ofx.errors.OutOfMemoryError, match="TiB"):
        jnp.ones((4 * 10**6, 1)) @ jnp.ones((1, 4 * 10**6))


def test_an_endless_python_loop_is_refused_while_it_is_traced(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(limits, "MOST_EQUATIONS", 1000)
    with pytest.raises(LimitError, match=r"at most 1,000 operations.*lax\.scan"):
        ofx.jit(endless)(1.0)


def test_a_loop_too_long_to_count_is_refused():
    with pytest.raises(LimitError, match="4,294,967,296"):
        lax.scan(lambda x, _: (x + 1, None), 0.0, length=2**32)


def test_nesting_works_to_a_depth_and_is_refused_past_it():
    def nested(depth):
        return jnp.sin if depth == 0 else ofx.jit(lambda x: nested(depth - 1)(x))

    np.testing.assert_allclose(ofx.grad(nested(25))(0.0), 1)
    with pytest.raises(LimitError, match="call itself"):
        nested(-1)(0.0)


@pytest.mark.parametrize("use", [ofx.jit(lambda tree: tree), ofx.tree.leaves, ofx.tree_util.tree_flatten_with_path])
def test_a_pytree_may_be_deep_but_not_hold_itself(use):
    deep, cycle = 1.0, []
    for _ in range(190):
        deep = {"inner": deep}
    assert all(use(deep) for _ in range(3))
    cycle.append(cycle)
    with pytest.raises(LimitError, match="hold itself"):
        use(cycle)


@pytest.mark.parametrize("wide", [np.array([1, 2**31]), np.array([2**32], np.uint64), np.int64(-(2**40))])
def test_integers_that_do_not_fit_are_refused_and_not_wrapped(wide):
    doubled, everywhere = ofx.jit(lambda x: 2 * x), ofx.NamedSharding(ofx.make_mesh((1,), ("x",)), ofx.P())
    for _ in range(3):  # The warm path checks too.
        doubled(wide // 2**30)
    placers = [lambda x: ofx.device_put(x, everywhere), lambda x: ofx.make_array_from_process_local_data(everywhere, x)]
    for function in jnp.asarray, jnp.abs, lambda x: jnp.add(x, 1), ofx.device_put, doubled, *placers:
        with pytest.raises(OverflowError, match="does not fit"):
            function(wide)
    np.testing.assert_array_equal(jnp.asarray(wide, wide.dtype), wide)
    np.testing.assert_array_equal(jnp.asarray(wide, np.int32), wide.astype(np.int32))
    np.testing.assert_allclose(jnp.float32(1) * wide, wide)


def test_integers_that_do_not_fit_are_not_wrapped_into_an_array():
    x = jnp.arange(3)
    writers = [
        x.at[0].set,
        x.at[x > 0].set,
        x.at[0].subtract,
        lambda value: x.at[9].get(mode="fill", fill_value=value),
        lambda value: x.max(initial=value),
        lambda value: jnp.pad(x, 1, constant_values=value),
        lambda value: jnp.insert(x, 0, value),
        lambda value: jnp.place(x, x > 0, value, inplace=False),
        lambda value: jnp.full_like(x, value),
    ]
    for write in writers:
        with pytest.raises(OverflowError, match="does not fit"):
            write(np.int64(2**40))
    assert_array_equal(jnp.zeros(1, "int64").at[0].set(np.int64(2**40)), [2**40])
