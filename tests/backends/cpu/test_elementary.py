"""The accuracy that docs/cpu.md states."""

import numpy as np
import pytest
from scipy import special

from ofx.backends.cpu.codegen import elementary
from ofx.core.ir.scalar import apply
from tests.backends.cpu.harness import elementwise

ULPS = {"exp": 1.1, "exp2": 1.1, "expm1": 2, "log": 1, "log1p": 1, "tanh": 5, "sin": 2, "cos": 2, "erf": 1.1}
ULPS |= {"erfc": 7, "atan": 2.5, "tan": 4, "asin": 3.5, "acos": 3.5, "sinh": 4, "cosh": 4, "cbrt": 1.1, "lgamma": 1}
ULPS |= {"asinh": 2.5, "acosh": 2.5, "atanh": 2.5}
SPECIAL = [
    0,
    np.inf,
    np.nan,
    1,
    2,
    3,
    0.5,
    1e-45,
    1e-39,
    1e-310,
    5e-324,
    88.72,
    88.73,
    103.9,
    128,
    149,
    709.78,
    745,
    1e30,
]


def samples(dtype, count=200_000):
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    ordinary = [rng.uniform(-reach, reach, count // 2) for reach in (1, 5, 150, 1100, 40_000, 2e9)]
    near_zeros = np.arange(25_000) * (np.pi / 2)
    return np.concatenate([anything, *ordinary, near_zeros, SPECIAL, np.negative(SPECIAL)], dtype=dtype)


def worst_ulps(got, exact):
    """Also checks that infinities, NaN and the sign of zero are as they should be."""
    rounded = exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(rounded[finite]))
    spacing = np.spacing(np.minimum(np.abs(rounded[finite]), np.finfo(got.dtype).max / 1.5))
    return np.max(np.abs(got[finite] - exact[finite]) / spacing)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", ULPS)
def test_float32_functions(name):
    x = samples(np.float32)
    x = x[x > 0] if name == "lgamma" else x  # The others go to the C library.
    exact = getattr(np, name, None) or getattr(special, name.replace("lgamma", "gammaln"))
    exact = exact(x.astype(np.float64))
    assert worst_ulps(elementwise(lambda v: apply(name, v), x), exact) <= ULPS[name]


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="needs a wider float to compare with")
@pytest.mark.parametrize("name", [name for name in ULPS if elementary.is_inlined(name, "double")])
def test_float64_functions(name):
    x = samples(np.float64, 50_000)
    assert (
        worst_ulps(elementwise(lambda v: apply(name, v), x), getattr(np, name)(x.astype(np.longdouble))) <= ULPS[name]
    )


def test_tanh_saturates_at_exactly_one():
    x = np.arange(*np.float32([6, 10]).view(np.int32), dtype=np.int32).view(np.float32)
    got = elementwise(lambda v: apply("tanh", v), x)
    assert got.max() == got[x > 8.2].min() == 1


@pytest.mark.parametrize(("name", "ulps"), [("pow", 0.51), ("atan2", 2.5)])
def test_float32_functions_of_two(name, ulps):
    x = samples(np.float32, 20_000)
    grid = np.float32([*SPECIAL, *np.negative(SPECIAL), -0.0])
    y = np.random.default_rng(1).permutation(x)
    x, y = np.concatenate([x, x, np.repeat(grid, len(grid))]), np.concatenate([y, np.rint(y), np.tile(grid, len(grid))])
    x, y = np.where(np.isnan(x), np.nan, x), np.where(np.isnan(y), np.nan, y)
    exact = getattr(np, name)(x.astype(np.float64), y.astype(np.float64))
    assert worst_ulps(elementwise(lambda a, b: apply(name, a, b), x, y), exact) <= ulps


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_other_functions_come_from_the_c_library(dtype):
    x, y = np.linspace(0.1, 0.9, 21, dtype=dtype), np.linspace(-3, 3.5, 21, dtype=dtype)
    x, unary = x - dtype(0.55), {"asin": np.arcsin, "erfc": special.erfc, "lgamma": special.gammaln}
    binary = {"atan2": np.arctan2, "nextafter": np.nextafter}
    got = elementwise(lambda a, b: [apply(name, a) for name in unary] + [apply(name, a, b) for name in binary], x, y)
    np.testing.assert_allclose(got, [f(x) for f in unary.values()] + [f(x, y) for f in binary.values()], rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_are_exact(dtype):
    rng, x = np.random.default_rng(1), samples(dtype, 20_000)
    edges, y = x[-2 * len(SPECIAL) :], rng.permutation(x)
    with np.errstate(all="ignore"):
        multiples = y * np.floor(2 ** rng.uniform(0, np.finfo(dtype).nmant + 2, y.size)).astype(dtype)
        x = np.concatenate([x, multiples, np.nextafter(multiples, dtype(0)), edges.repeat(edges.size)])
        y = np.concatenate([y, y, y, np.tile(edges, edges.size)])
        exact = np.fmod(x, y)
    got = elementwise(lambda x, y: apply("rem", x, y), x, y)
    np.testing.assert_array_equal(got, exact)
    np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))
