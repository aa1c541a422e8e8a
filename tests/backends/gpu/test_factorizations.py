"""Small factorisations: their results on the default device, and their launches on cards that are absent."""

import os

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from tests.backends.gpu import factorization_programs as programs
from tests.backends.gpu.algorithm_programs import check

pytestmark = pytest.mark.filterwarnings("ignore:.*has been compiled")

IS_THOROUGH = ofx.default_backend() != "cpu" or os.environ.get("OFX_TEST_EVERYTHING")
thorough = pytest.mark.skipif(not IS_THOROUGH, reason="a CPU has none of these kernels")
SIZES = [(n, np.float32) for n in (5, 16, 30, 33, 64, 104, 105, 250)] + [(n, np.float64) for n in (8, 31, 73, 75)]
SIZES += [(12, np.float32), *[(n, np.complex64) for n in (8, 21, 73, 75)], (6, np.complex128), (51, np.complex128)]


@pytest.mark.parametrize("name", programs.CASES)
def test_result_is_numpys(name):
    check(programs.CASES[name])
    check(programs.CASES[name], lambda function: function)


@thorough
@pytest.mark.parametrize(("n", "dtype"), SIZES)
@pytest.mark.parametrize("factorization", [programs.cholesky, programs.lu])
def test_factors_of_every_size(factorization, n, dtype):
    check(lambda: factorization(3 + 300 // n, n, dtype))


@thorough
@pytest.mark.parametrize(("n", "dtype"), SIZES)
def test_solves_of_every_size(n, dtype):
    for width in (1, n):
        check(lambda width=width: programs.solves(1 + 300 // n, n, width, dtype, programs.FOUR_WAYS))


@thorough
def test_solves_for_one_long_vector():
    check(lambda: programs.solves(1, 300, 1, np.float32, programs.FOUR_WAYS))


@thorough
@pytest.mark.parametrize("width", [2, 7])
def test_every_kind_of_solve(width):
    check(lambda: programs.solves(5, 10, width, np.float32))


@thorough
@pytest.mark.parametrize("vectors", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("n", "dtype"), [*[(n, np.float32) for n in (1, 2, 3, 4, 5, 12, 30, 59)], (9, np.float64)])
def test_spectra_of_every_size(n, dtype, symmetric, vectors):
    check(lambda: programs.spectra(n, dtype, symmetric, vectors, each=1 + 100 // n**2))


@thorough
@pytest.mark.parametrize("vectors", [False, True])
@pytest.mark.parametrize(("n", "dtype"), [*[(n, np.complex64) for n in (1, 2, 3, 10, 51)], (9, np.complex128)])
def test_complex_spectra_of_every_size(n, dtype, vectors):
    check(lambda: programs.spectra(n, dtype, True, vectors, each=1 + 100 // n**2))


@thorough
@pytest.mark.parametrize(("n", "width", "dtype"), [(16, 16, np.float32), (8, 3, np.float64), (5, 2, np.complex64)])
def test_solves_with_both_triangles(n, width, dtype):
    check(lambda: programs.factored_solves(45, n, width, dtype))


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("n", "dtype"), [(2, np.float32), (3, np.float32), (3, np.float64)])
def test_values_of_tiny_matrices(n, dtype, symmetric):
    check(lambda: programs.spectra(n, dtype, symmetric, False, each=200))


@pytest.mark.parametrize("n", [3, 6])
def test_diagonal_matrices_keep_the_digits_of_each_element(n):
    elements = np.float32([3, -1e-9, 0, 0.1, -7, 3])[:n]
    values = ofx.jit(lambda a: (jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a)))(np.diag(elements))
    np.testing.assert_array_equal(values[0], np.sort(elements))
    np.testing.assert_allclose(values[1], np.sort(abs(elements))[::-1], rtol=3e-7)


@pytest.mark.parametrize(("name", "n", "launches"), [("cholesky", 40, 1), ("inv", 12, 3), ("eigvalsh", 12, 5)])
def test_small_matrices_need_few_launches_and_no_library(name, n, launches):
    pytest.importorskip("cuda.bindings.nvrtc")
    report = ofx.explain(getattr(jnp.linalg, name), target="sm_90")(ofx.ShapeDtypeStruct((30000, n, n), np.float32))
    assert report.launches <= launches
    assert all(kernel.kind == "fused" and not kernel.spills for kernel in report.kernels)
