"""Generated factorisations and triangular solves."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import ofx
import ofx.numpy as jnp
from ofx import compiler, lax
from ofx.backends.cpu import compiled_module
from ofx.backends.cpu.runtime import executable
from tests.backends.cpu.harness import call_fenced
from tests.backends.gpu.factorization_programs import spectra


def generated(function, *arguments):
    program = ofx.make_jaxpr(function)(*[jnp.asarray(x, x.dtype) for x in arguments])
    module = compiled_module.assemble(compiler.lower(program, compiled_module.target()))
    assert not module.routines and not module.symbols
    return call_fenced(executable.load(module, program.output_types), arguments)


@pytest.mark.parametrize(
    "count, n, columns, dtype",
    [(1, 101, 37, np.float32), (2, 301, 130, np.float64), (3, 47, 64, np.float32), (19, 13, 3, np.float32)],
)
def test_triangular_solves_are_exact(count, n, columns, dtype):
    rng = np.random.default_rng(n)
    a, x = (rng.integers(-3, 4, (count, n, width)).astype(dtype) for width in (n, columns))
    a[:, range(n), range(n)] = rng.choice([-2, 1, 4], (count, n))
    for (lower, transpose), unit in zip(itertools.product([False, True], repeat=2), [False, True, False, False]):
        is_read = np.tri(n, k=-unit, dtype=bool) if lower else np.tri(n, k=-unit, dtype=bool).T
        whole = a * is_read + np.eye(n, dtype=dtype) * unit
        options = {"left_side": True, "lower": lower, "transpose_a": transpose, "unit_diagonal": unit}
        arguments = np.where(is_read, a, np.nan).astype(dtype), (whole.mT if transpose else whole) @ x
        (solved,) = generated(lambda a, b, options=options: lax.linalg.triangular_solve(a, b, **options), *arguments)
        assert_array_equal(solved, x)


@pytest.mark.parametrize("n, dtype", [(5, np.float32), (7, np.float64), (31, np.float32)])
def test_many_small_matrices_factorise_as_in_lapack(n, dtype):
    rng = np.random.default_rng(n)
    factor = np.tril(rng.integers(-3, 4, (37, n, n)), -1).astype(dtype) + 2 * np.eye(n, dtype=dtype)
    square = factor @ factor.mT
    square[4, -1, -1], square[36, 2, 2] = -1, np.nan
    factor[4], factor[36, 2:, 2:] = (np.tril(np.full((side, side), np.nan)) for side in (n, n - 2))
    assert_array_equal(generated(lax.linalg.cholesky, square)[0], factor)

    a = rng.normal(size=(37, n, n)).astype(dtype)
    a[3, :, 1] = 0
    both, pivots, _ = generated(lax.linalg.lu, a)
    with pytest.warns(scipy.linalg.LinAlgWarning):
        expected = [scipy.linalg.lu_factor(each) for each in a]
    assert_array_equal(pivots, [each[1] for each in expected])
    assert_allclose(both, [each[0] for each in expected], atol=1000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("count, n, columns", [(1, 60, 65), (9, 5, 3)])
@pytest.mark.parametrize("exponent", [-140, 120])
def test_a_solve_divides_by_a_diagonal_that_has_no_exact_inverse(count, n, columns, exponent):
    rng = np.random.default_rng(n)
    a = np.tril(rng.integers(-1, 2, (count, n, n)), -1) + 41 * np.eye(n)
    x = rng.integers(-3, 4, (count, n, columns))
    arguments = [np.ldexp(each, exponent).astype(np.float32) for each in (a, a @ x)]
    (solved,) = generated(lambda a, b: lax.linalg.triangular_solve(a, b, left_side=True, lower=True), *arguments)
    assert_array_equal(solved, x)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("n, dtype", [(4, np.float32), (11, np.float64), (31, np.float32)])
def test_the_values_of_hard_matrices_are_accurate(n, dtype, symmetric):
    decompose, arguments, check = spectra(n, dtype, symmetric, vectors=False, each=2)
    with ofx.enable_x64():
        check([None, *generated(lambda a: decompose(a)[1], *arguments), None])


@pytest.mark.parametrize("function", [jnp.linalg.eigvalsh, jnp.linalg.svdvals])
def test_small_values_on_a_diagonal_keep_their_digits(function):
    values = np.float32([0, 1e-20, 1e-9, 1, 1, 3]) * np.arange(1, 10, dtype=np.float32)[:, None]
    (found,) = generated(function, values[:, None] * np.eye(6, dtype=np.float32))
    assert_allclose(np.sort(found), values, rtol=3e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("n", [10, 130])
def test_eigenvalues_alone_of_bipartite_graphs_keep_their_digits(n, dtype):
    graphs, expected = np.zeros((4, n, n), dtype), np.zeros((4, n))
    for graph, values, (left, right) in zip(graphs, expected, [(3, 4), (6, 3), (3, 2), (7, 2)]):
        graph[:left, left : left + right] = graph[left : left + right, :left] = 1
        values[[0, -1]] = np.sqrt(left * right) * np.array([-1, 1])
    with ofx.default_device(ofx.devices("cpu")[0]):
        assert_allclose(ofx.jit(jnp.linalg.eigvalsh)(graphs), expected, atol=2e-6)
