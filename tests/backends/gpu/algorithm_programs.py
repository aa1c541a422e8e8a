"""Small cases of each kernel of docs/algorithms.md, checked against NumPy."""

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.lax.primitives.order_statistics import order_statistics_p

BF16 = ml_dtypes.bfloat16


def awkward(shape, dtype, seed=0):
    """Numbers with many ties, and for floats both zeros, both infinities and NaNs of both signs."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    x = np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    if dtype.kind in "iu":
        common = np.array([0, 1, 7, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    else:
        common = np.array([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, -np.nan]).astype(dtype)
    return np.where(rng.random(shape) < 0.3, rng.choice(common, shape), x)


def assert_same_bits(actual, expected):
    actual = np.asarray(actual)
    assert actual.dtype == expected.dtype
    assert_array_equal(*[np.ascontiguousarray(x).view(f"u{x.itemsize}") for x in (actual, expected)])


def stable_order(keys, axis):
    with np.errstate(invalid="ignore"):
        return np.lexsort([x.astype(np.float32) if x.dtype == BF16 else x for x in keys[::-1]], axis)


def sorting(shape, axis, *types, num_keys=1):
    """`lax.sort` of an array of each of `types`."""
    arrays = [awkward(shape, dtype, seed) for seed, dtype in enumerate(types)]

    def check(results):
        order = stable_order(arrays[:num_keys], axis)
        for result, x in zip(results, arrays, strict=True):
            assert_same_bits(result, np.take_along_axis(x, order, axis))

    return lambda *xs: lax.sort(xs, axis, num_keys=num_keys), arrays, check


def ordering(shape, axis, dtype):
    x = awkward(shape, dtype)
    return lambda x: jnp.argsort(x, axis), [x], lambda order: assert_array_equal(order, stable_order([x], axis))


def largest(shape, k, distinct):
    x = np.random.default_rng(0).integers(distinct, size=shape).astype(np.float32)

    def check(results):
        order = np.argsort(-x, kind="stable")[..., :k]
        assert_array_equal(results[1], order)
        assert_array_equal(results[0], np.take_along_axis(x, order, -1))

    return lambda x: lax.top_k(x, k), [x], check


def selecting(shape, count, dtype):
    x = awkward(shape, dtype)
    places = np.random.default_rng(0).integers(shape[-1], size=(*shape[:-1], count), dtype=np.int32)
    places.flat[0], places.flat[-1] = 0, shape[-1] - 1

    def check(results):
        positions = np.take_along_axis(stable_order([x], -1), places, -1)
        assert_array_equal(results[0], positions)
        assert_same_bits(results[1], np.take_along_axis(x, positions, -1))

    return (
        lambda *given: [order_statistics_p.bind(*given, positions=flag) for flag in (True, False)],
        [x, places],
        check,
    )


def running_sum(shape, axis, dtype=np.int32, reverse=False):
    """Of small whole numbers, so that every order of adding gives the same."""
    x, flipped = np.random.default_rng(0).integers(-3, 4, shape), (axis,) if reverse else ()
    expected = np.flip(np.cumsum(np.flip(x, flipped), axis), flipped).astype(dtype)
    return lambda x: lax.cumsum(x, axis, reverse), [x.astype(dtype)], lambda y: assert_same_bits(y, expected)


def affine(p, q):
    return p[0] * q[0], q[0] * p[1] + q[1]


def recurrence(shape, axis, reverse=False, dtype=np.uint32):
    """Odd gains forget nothing as they wrap around, so any element out of order shows."""
    gains, x = awkward(shape[: axis + 1], dtype, 1), awkward(shape, dtype, 2)

    def spread(gains):
        return (gains | 1).reshape(gains.shape + (1,) * (x.ndim - gains.ndim))

    def function(gains, x):
        return lax.associative_scan(affine, (jnp.broadcast_to(spread(gains), shape), x), reverse, axis)[1]

    def check(result):
        steps = [np.moveaxis(y, axis, 0)[:: -1 if reverse else 1] for y in (spread(gains), x, np.asarray(result))]
        assert_array_equal(steps[2][0], steps[1][0])
        assert_array_equal(steps[2][1:], steps[0][1:] * steps[2][:-1] + steps[1][1:])

    return function, [gains, x], check


CASES = {
    "one_lane": lambda: ordering((300, 4), 1, np.float32),
    "written_out": lambda: sorting((3, 50), 0, np.uint32, np.float16, np.float64, num_keys=2),
    "lanes": lambda: sorting((11, 100), 1, np.float32, np.int8),
    "lanes_down_columns": lambda: ordering((3, 33, 7), 1, BF16),
    "lanes_of_wide_keys": lambda: sorting((2, 512), 1, np.float64),
    "block": lambda: ordering((3, 513), 1, np.float32),
    "full_block": lambda: ordering((8192,), 0, np.int16),
    "block_of_two_keys": lambda: sorting((1500, 2), 0, bool, np.int64, np.float16, num_keys=2),
    "radix": lambda: sorting((2, 8193), 1, np.float32),
    "radix_with_positions": lambda: ordering((9001, 2), 0, np.float16),
    "radix_with_payload": lambda: sorting((4500,), 0, np.int64, np.uint8),
    "radix_of_two_keys": lambda: sorting((8200,), 0, np.int8, BF16, np.float64, num_keys=2),
    "radix_of_many_tiles": lambda: sorting((140_001,), 0, np.uint8, np.float64),
    "many_rows": lambda: ordering((5, 30_000), 1, np.uint8),
    "largest_in_groups": lambda: largest((3, 5003), 10, 900),
    "largest_of_equals": lambda: largest((2, 20_011), 3, 2),
    "select": lambda: selecting((2, 9001), 5, np.float32),
    "select_of_narrow_floats": lambda: selecting((20_003,), 16, BF16),
    "scan_of_short_rows": lambda: running_sum((301, 33), 1, np.float32),
    "scan_of_bytes": lambda: running_sum((3, 5000), 1, np.int8, reverse=True),
    "scan_of_narrow_floats": lambda: running_sum((700, 40), 0, BF16),
    "scan_of_one_row": lambda: recurrence((20_011,), 0),
    "scan_of_narrow_lines": lambda: recurrence((2, 3001, 7), 1, reverse=True),
    "scan_of_many_narrow_lines": lambda: recurrence((70, 20, 3), 1, dtype=np.uint64),
    "scan_of_columns": lambda: recurrence((3, 100, 33), 1, reverse=True),
    "scan_of_long_columns": lambda: recurrence((2100, 37), 0),
    "scan_of_short_columns": lambda: recurrence((6, 20, 30), 0),
}


def check(case, transform=ofx.jit):
    with ofx.enable_x64():
        function, arrays, compare = case()
        compare(transform(function)(*map(jnp.asarray, arrays)))
