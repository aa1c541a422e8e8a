"""Small stacks for each kernel of docs/linear-algebra.md, checked against NumPy and SciPy in float64."""

import itertools

import numpy as np
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import ofx.numpy as jnp
from ofx import lax
from ofx.scipy.linalg import cho_solve


def normal(rng, shape, dtype):
    x = rng.normal(size=shape)
    return (x + 1j * rng.normal(size=shape)) / 2**0.5 if np.dtype(dtype).kind == "c" else x


def wide(x):
    return np.asarray(x, np.result_type(x.dtype, np.float64))


def assert_within(units, got, want, size):
    """To `units` in the last place of `size`, which has an element for each matrix."""
    error = abs(wide(got) - want).reshape(len(want), -1).max(1)
    assert_array_equal(error <= units * (np.finfo(got.dtype).eps * size + np.finfo(got.dtype).smallest_subnormal), True)


def cholesky(count, n, dtype, symmetrize=True):
    rng = np.random.default_rng(n)
    root, noise = normal(rng, (2, count, n, n), dtype)
    positive = root @ root.mT.conj() / n + np.eye(n)
    a = (positive + (noise - noise.mT.conj() if symmetrize else np.triu(noise * np.nan, 1))).astype(dtype)
    a[0, -1, -1], a[1, 2, 1] = -1, np.nan

    def check(factor):
        assert_array_equal(factor[0], np.tril(a[0] * np.nan))
        assert np.isnan(factor[1, -1, -1])
        assert_within(8, factor[2:], np.linalg.cholesky(positive[2:]), 2)

    return lambda a: lax.linalg.cholesky(a, symmetrize_input=symmetrize), [a], check


def lu(count, n, dtype):
    rng = np.random.default_rng(n)
    a = normal(rng, (count, n, n), dtype).astype(dtype)
    # A NaN, a column of zeros, and ties for the pivot in rows that have moved.
    a[0, 1, 2], a[1, :, 1], a[2] = np.nan, 0, np.eye(n)[::-1] + np.eye(n) * (np.arange(n) > 0)

    def check(results):
        both, pivots, order = (np.asarray(x) for x in results)
        assert np.isnan(both[0]).all()
        assert_array_equal(np.sort(order), np.broadcast_to(np.arange(n), order.shape))
        # Larger complex matrices go to the library. cuBLAS compares moduli, where LAPACK compares |real| + |imaginary|.
        if a.dtype.kind != "c" or n <= 73:
            assert_array_equal(pivots[1:], [scipy.linalg.get_lapack_funcs("getrf", [x])(x)[1] for x in a[1:]])
        product = (np.tril(both, -1) + np.eye(n)) @ np.triu(both)
        assert_within(n, np.take_along_axis(a, order[..., None], 1)[1:], product[1:], 4)

    return lax.linalg.lu, [a], check


def solves(count, n, width, dtype, choices=None):
    """With each choice of `left_side`, `lower`, `transpose_a` and `unit_diagonal`. What may not be read is NaN."""
    rng = np.random.default_rng(n)
    full = (normal(rng, (count, n, n), dtype) / n + 2 * np.eye(n)).astype(dtype)
    b = normal(rng, (count, n, width), dtype).astype(dtype)
    choices = choices or list(itertools.product([True, False], repeat=4))

    def solve(full, b):
        for left, lower, transpose, unit in choices:
            a = jnp.where(np.tri(n, k=-unit, dtype=bool) if lower else ~np.tri(n, k=unit - 1, dtype=bool), full, np.nan)
            flags = {"left_side": left, "lower": lower, "transpose_a": transpose, "unit_diagonal": unit}
            x = lax.linalg.triangular_solve(a, b if left else b.mT, **flags)
            yield x if left else x.mT

    def check(results):
        for x, (left, lower, transpose, unit) in zip(results, choices, strict=True):
            a = (np.tril(full, -unit) if lower else np.triu(full, int(unit))) + unit * np.eye(n)
            assert_within(2 * n**0.5, x, np.linalg.solve(a.mT if transpose == left else a, b), abs(b).max())

    return lambda *arrays: list(solve(*arrays)), [full, b], check


def factored_solves(count, n, width, dtype):
    """With both triangles of an LU, and with a Cholesky factor both ways."""
    rng = np.random.default_rng(n)
    root, b = normal(rng, (count, n, n), dtype), normal(rng, (count, n, width), dtype).astype(dtype)
    a = (root @ root.mT.conj() / n + 2 * np.eye(n)).astype(dtype)

    def solve(a, b):
        return jnp.linalg.solve(a[:, ::-1], b[:, ::-1]), cho_solve((jnp.linalg.cholesky(a), True), b)

    def check(results):
        for x in results:
            assert_within(4 * n**0.5, x, np.linalg.solve(wide(a), b), abs(b).max())

    return solve, [a, b], check


def hard_matrices(n, dtype, symmetric, each=1):
    """Plain, huge, tiny, graded, of low rank, with repeated and close values, of small integers, and zero."""
    rng, limits = np.random.default_rng(n), np.finfo(dtype)
    plain, left, right = normal(rng, (3, each, n, n), dtype)
    left, right, signs = np.linalg.qr(left).Q, np.linalg.qr(right).Q, rng.choice([-1, 1], (each, 1, n))
    grades, close = np.logspace(0, -12, n), 1 + rng.normal(size=(each, 1, n)) * 10 ** rng.uniform(-9, 0, (each, 1, 1))
    spectra = [grades, np.arange(n) < 2, signs, 1 + np.arange(n) // 2, close, close * signs]
    scaled = [plain * scale for scale in (1, float(limits.max) / (8 * n), float(limits.tiny), grades * grades[:, None])]
    whole = rng.integers(-1, 2, plain.shape), np.eye(n)[rng.permuted(np.tile(np.arange(n), (each, 1)), axis=1)]
    a = np.concatenate(
        [*scaled, *[left * x @ (left if symmetric else right).mT.conj() for x in spectra], *whole, 0 * plain]
    )
    return (np.tril(a, -1) + np.tril(a, -1).mT.conj() + a.real * np.eye(n) if symmetric else a).astype(dtype)


def spectra(n, dtype, symmetric, vectors, each=1):
    a = hard_matrices(n, dtype, symmetric, each)
    spoiled = np.concatenate([a[:2], a])
    spoiled[0, -1, 0], spoiled[1, 0, 0] = np.nan, np.inf

    def decompose(a):
        if not symmetric:
            return jnp.linalg.svd(a) if vectors else (None, jnp.linalg.svdvals(a), None)
        values, basis = jnp.linalg.eigh(a, symmetrize_input=False)
        return (
            (basis, values, basis.mT.conj())
            if vectors
            else (None, jnp.linalg.eigvalsh(a, symmetrize_input=False), None)
        )

    def check(results):
        assert all(np.isnan(x[:2]).all() for x in results if x is not None)
        u, values, vh = (x if x is None else np.asarray(x)[2:] for x in results)
        want = (np.linalg.eigvalsh if symmetric else np.linalg.svdvals)(wide(a))
        # LAPACK's own error counts too, where it has no more digits than we do.
        units, norm = (4 + 2 * n**0.5) * (2 if np.finfo(dtype).bits == 64 else 1), abs(want).max(1)
        assert_within(units, values, want, norm)
        if vectors:
            assert_within(units, a, wide(u) * values[:, None] @ vh, norm)
            for basis in (u, vh):
                identity = np.broadcast_to(np.eye(n), a.shape)
                assert_allclose(wide(basis) @ basis.mT.conj(), identity, 0, 2 * units * np.finfo(dtype).eps)

    return decompose, [spoiled], check


# Between them they have each flag both ways, and each direction of a solve.
FOUR_WAYS = [
    (True, True, False, False),
    (True, True, True, True),
    (False, False, False, True),
    (False, False, True, False),
]

CASES = {
    "cholesky_of_many": lambda: cholesky(23, 6, np.float32),
    "cholesky_of_one_triangle": lambda: cholesky(4, 40, np.float64, symmetrize=False),
    "complex_cholesky": lambda: cholesky(9, 7, np.complex64),
    "lu_in_threads": lambda: lu(70, 6, np.float32),
    "lu_of_many": lambda: lu(11, 9, np.float64),
    "complex_lu": lambda: lu(5, 10, np.complex64),
    "solves_in_threads": lambda: factored_solves(70, 7, 1, np.float32),
    "lu_across_wavefronts": lambda: lu(4, 70, np.float32),
    "solve_by_rows": lambda: solves(13, 12, 3, np.complex64, FOUR_WAYS[:2]),
    "solve_by_columns": lambda: solves(9, 9, 11, np.float64, FOUR_WAYS[2:]),
    "solve_in_chunks": lambda: solves(2, 17, 150, np.float32, FOUR_WAYS[1:2]),
    "eigenvalues": lambda: spectra(12, np.float32, True, False),
    "singular_values": lambda: spectra(9, np.float64, False, False),
    "eigenvectors": lambda: spectra(7, np.float32, True, True),
    "complex_eigenvectors": lambda: spectra(5, np.complex64, True, True),
    "singular_vectors": lambda: spectra(6, np.float32, False, True),
}
