"""Each way in which a backend can call a library: every dtype, one large matrix, a few, and many small ones."""

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax

DTYPES = ["float32", "float64", "complex64", "complex128"]
ON_GPU = ofx.default_backend() != "cpu"


def draw(shape, dtype):
    rng = np.random.default_rng(0)
    return (
        rng.normal(size=shape) + 1j * rng.normal(size=shape) if "complex" in dtype else rng.normal(size=shape)
    ).astype(dtype)


def run(function, *arrays):
    # On the CPU, large matrices go to the same functions whether or not they are compiled.
    compiled = ofx.jit(function) if ON_GPU or arrays[0].shape[-1] < 130 else function
    return ofx.tree.map(np.asarray, compiled(*[jnp.asarray(x, x.dtype) for x in arrays]))


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1000 * np.finfo(got.dtype).eps * abs(want).max())


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 130, 130), (140, 5, 5)], ids=["few", "many"])
def test_factorisations(shape, dtype):
    a, identity = draw(shape, dtype), np.eye(shape[-1], dtype=dtype)
    positive = a @ adjoint(a) + shape[-1] * identity
    tall = a[..., :-1]

    def factorise(a, positive, tall):
        linalg = jnp.linalg
        solved = lax.linalg.triangular_solve(positive, tall, left_side=True), linalg.solve(positive, tall)
        spectra = linalg.eigh(positive), linalg.eigvalsh(positive), linalg.svd(a), linalg.svdvals(a)
        return linalg.cholesky(positive), lax.linalg.lu(tall), linalg.qr(tall), *solved, *spectra

    factor, (both, _, order), (q, r), y, x, (w, v), only_w, (u, s, vh), only_s = run(factorise, a, positive, tall)
    assert_close(factor, np.linalg.cholesky(positive))
    assert_close(
        (np.tril(both, -1) + identity[:, :-1]) @ np.triu(both)[:, :-1], np.take_along_axis(tall, order[..., None], 1)
    )
    assert_close(q @ r, tall)
    assert_close(adjoint(q) @ q - identity[1:, 1:] + 1, np.ones_like(r))
    assert_close(np.triu(positive) @ y, tall)
    assert_close(positive @ x, tall)
    assert_close(v * w[:, None] @ adjoint(v), positive)
    assert_close(u * s[:, None] @ vh, a)
    for got, want in ((w, np.linalg.eigvalsh(positive)), (only_w, w), (s, np.linalg.svdvals(a)), (only_s, s)):
        assert_close(got, want)


def test_a_batch_of_matrices_too_large_for_a_kernel():
    a = draw((3, 74, 74), "complex64")
    positive = a @ adjoint(a) + 74 * np.eye(74, dtype=a.dtype)
    factor, x = run(lambda positive, a: (jnp.linalg.cholesky(positive), jnp.linalg.solve(positive, a)), positive, a)
    assert_close(factor, np.linalg.cholesky(positive))
    assert_close(positive @ x, a)


@pytest.mark.parametrize("dtype", DTYPES)
def test_eigenvectors(dtype):
    a = draw((2, 9, 9), dtype)
    (w, v), only_w = run(lambda a: (jnp.linalg.eig(a), jnp.linalg.eigvals(a)), a)
    assert_close(v * w[:, None], a @ v)
    assert_close(np.linalg.norm(v, axis=1), np.ones((2, 9)))
    assert_close(np.sort(abs(only_w)), np.sort(abs(w)))


@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_fourier_transforms_leave_their_operand_alone(dtype):
    def transforms(fft, z):
        return fft.fft(z), fft.ifftn(z), fft.rfft2(z.real), fft.irfft(z, 59), fft.irfftn(z, z.shape, (0, 1, 2)), z + 0

    z = draw((3, 53, 106), dtype)  # No generated kernel has so large a prime.
    for got, want in zip(run(lambda z: transforms(jnp.fft, z), z), transforms(np.fft, z)):
        assert got.dtype == want.dtype
        assert_close(got, want)


@pytest.mark.parametrize("shape", [(3, 3, 3), (3, 6, 6), (3, 200, 200)], ids=["fused", "batched", "looped"])
def test_a_bad_matrix_spoils_only_its_own_results(shape):
    a = np.stack([np.eye(shape[-1], dtype=np.float32)] * 3)
    a[1, 1, 1], a[2, 1, 1] = 0, np.nan
    linalg = jnp.linalg
    factor, inverse, (sign, _), w, s = run(
        lambda a: [f(a) for f in (linalg.cholesky, linalg.inv, linalg.slogdet, linalg.eigvalsh, linalg.svdvals)], a
    )
    for result, finite in ((factor, 1), (inverse, 1), (w, 2), (s, 2)):
        assert [np.isfinite(x).all() for x in result] == [True] * finite + [False] * (3 - finite)
    np.testing.assert_array_equal(sign, [1, 0, np.nan])


def test_libraries_run_inside_loops():
    a = draw((53, 53), "float32") + 20 * np.eye(53, dtype=np.float32)
    step = ofx.jit(lambda a, x: lax.fori_loop(0, 3, lambda _, x: jnp.fft.fft(jnp.linalg.solve(a, x)).real, x))
    want = a[0]
    for _ in range(3):
        want = np.fft.fft(np.linalg.solve(a, want)).real
    for _ in range(3):  # Later calls replay graphs on a GPU.
        assert_close(np.asarray(step(a, a[0])), want)


def test_small_matrices_fuse_and_large_ones_are_explained():
    def kinds(size):
        report = ofx.explain(jnp.linalg.cholesky)(ofx.ShapeDtypeStruct((100, size, size), "float32"))
        return [kernel.source for kernel in report.kernels if kernel.kind == "library"]

    assert kinds(3) == []
    assert kinds(600) == ["potrf(f32[100,600,600]) -> f32[100,600,600], i32[100]"]


@pytest.mark.skipif(not ON_GPU, reason="the CPU has them all")
@pytest.mark.parametrize("function", [lax.linalg.schur, lax.linalg.eig, lambda a: lax.linalg.qr(a, pivoting=True)])
def test_what_a_gpu_lacks_is_refused(function):
    with pytest.raises(NotImplementedError, match="do not offer"):
        run(function, draw((5, 5), "float32"))


SCALE = """
#include <hip/hip_runtime.h>
extern "C" __global__ void scale(const float* x, float* y, long long size, long long factor) {
  long long i = blockIdx.x * 64LL + threadIdx.x;
  if (i < size) y[i] = x[i] * factor;
}
"""


def test_a_kernel_of_the_users():
    kernel = ofx.extend.hip_kernel(SCALE, "scale", reference=None if ON_GPU else lambda x: x * 3)

    def triple(x):
        return kernel(x + 1, results=x, blocks=2, threads=64, numbers=(x.size, 3)) - 3

    x = draw((2, 100), "float32")
    assert_close(np.asarray(triple(x[0])), 3 * x[0])
    assert_close(run(ofx.vmap(triple), x), 3 * x)


@pytest.mark.skipif(ON_GPU, reason="the vendors' libraries take reciprocals")
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_denormal_diagonal_divides_like_any_other(dtype, compiled):
    def solutions(a, b):
        triangles = [
            lax.linalg.triangular_solve(a, b, left_side=True, lower=True, transpose_a=turned)
            for turned in (False, True)
        ]
        return *triangles, jnp.linalg.solve(a, b)

    a, b, small = draw((2, 6, 6), dtype) + 3 * np.eye(6, dtype=dtype), draw((2, 6, 3), dtype), np.finfo(dtype).tiny / 32
    results = (ofx.jit(solutions) if compiled else solutions)(*[jnp.asarray(x * small, dtype) for x in (a, b)])
    for result, matrix in zip(results, (np.tril(a), np.tril(a).mT, a), strict=True):
        np.testing.assert_allclose(result, np.linalg.solve(matrix, b), atol=2000 * np.finfo(dtype).eps)


@pytest.mark.skipif(ON_GPU, reason="a GPU's larger factors are NaN throughout")
@pytest.mark.parametrize("shape", [(3, 3), (40, 3, 3), (6, 6)])
def test_a_nan_spreads_only_to_the_part_of_a_cholesky_factor_that_depends_on_it(shape):
    a = np.broadcast_to(4 * np.eye(shape[-1], dtype=np.float32), shape).copy()
    a[..., 1, 1] = np.nan
    expected = a / 2
    expected[..., 1:, 1:] = np.tril(np.full_like(a[..., 1:, 1:], np.nan))
    for function in (jnp.linalg.cholesky, ofx.jit(jnp.linalg.cholesky)):
        np.testing.assert_array_equal(function(a), expected)
