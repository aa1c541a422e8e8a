"""Each function against NumPy's or SciPy's, and under each transformation. Every case takes square matrices."""

import functools
import math
import os
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.fft
import scipy.linalg

import ofx
import ofx.numpy as jnp
from ofx import lax

OURS = SimpleNamespace(np=jnp, la=jnp.linalg, fft=jnp.fft, sl=ofx.scipy.linalg, sf=ofx.scipy.fft)
THEIRS = SimpleNamespace(np=np, la=np.linalg, fft=np.fft, sl=scipy.linalg, sf=scipy.fft)
N = 6
# Compiling every case is left to `make test-routines`.
SAMPLE = 1 if os.environ.get("OFX_TEST_EVERYTHING") else 3


def H(a):
    return a.conj().T


def positive(a):
    return a @ H(a) + a.T.conj() @ a


def outers(left, right):
    """Each pair of columns multiplied out, which does not depend on their phase."""
    return left[:, None, :] * right[None, :, :].conj()


def spectrum(w, v):
    return w, outers(v, v)


def singular(u, s, vh):
    return s, outers(u, H(vh))


def any_order(w, v=None):
    return (w**3).sum(), *([] if v is None else [(outers(v, v) * w).sum(-1)])


def similar(t, z):
    return z @ t @ H(z), t[2:, 0]


CASES = {
    "cholesky": lambda x, a: (x.la.cholesky(positive(a)), x.la.cholesky(positive(a[:3, :3]), upper=True)),
    "solve": lambda x, a: (x.la.solve(a, a[0] ** 2), x.la.solve(a[:3, :3], a.reshape(2, 3, 6))),
    "inv": lambda x, a: (x.la.inv(a), x.la.matrix_power(a, -3), x.la.matrix_power(a, 0)),
    "det": lambda x, a: [x.la.det(a[:n, :n]) for n in (1, 2, 3, 6)],
    "slogdet": lambda x, a: x.la.slogdet(a),
    "qr": lambda x, a: (x.la.qr(a[:, :4]), x.la.qr(a[:3]), x.la.qr(a, "r")),
    "eigh": lambda x, a: (spectrum(*x.la.eigh(a + H(a))), x.la.eigvalsh(a + H(a), "U")),
    "eig": lambda x, a: (any_order(*x.la.eig(a)), any_order(x.la.eigvals(a))),
    "svd": lambda x, a: [singular(*x.la.svd(b, full_matrices=False)) for b in (a, a[:4], a[:, :3])],
    "hermitian svd": lambda x, a: (singular(*x.la.svd(a + H(a), hermitian=True)), x.la.svdvals(a[1:])),
    "pinv": lambda x, a: (x.la.pinv(a[:4]), x.la.pinv(a[:, :2] @ a[:2], rtol=1e-4)),
    "lstsq": lambda x, a: x.la.lstsq(a[:, :3], a[:, 4:]),
    "vector norms": lambda x, a: [x.la.norm(a, p, 0) for p in (None, 0, 1, 3, -1, math.inf, -math.inf)],
    "matrix norms": lambda x, a: [x.la.norm(a[1:], p, (1, 0), True) for p in ("fro", "nuc", 1, -2, math.inf)],
    "cond": lambda x, a: (x.la.cond(a), x.la.cond(a, 1), x.la.matrix_rank(a[:, :2] @ a[:2], rtol=1e-4)),
    "tensors": lambda x, a: (
        x.la.tensorinv(a.reshape(2, 3, 6)),
        x.la.tensorsolve(a.reshape(2, 6, 3), a[0] ** 2, (0, 2)),
    ),
    "products": lambda x, a: (
        x.la.multi_dot([a[0], a[:, :2], a[:2], a]),
        x.la.trace(a, offset=1),
        x.la.cross(a[:, :3], a[0, 3:]),
    ),
    "fft": lambda x, a: (
        x.fft.fft(a, 8, 0, "ortho"),
        x.fft.ifft(a, 5),
        x.fft.fftn(a.reshape(2, 3, 3, 2)),
        x.fft.ifft2(a, norm="forward"),
    ),
    "rfft": lambda x, a: (
        x.fft.rfft(a.real, 5),
        x.fft.rfftn(a.real.reshape(2, 3, 3, 2)),
        x.fft.ihfft(a.real, norm="ortho"),
    ),
    "irfft": lambda x, a: (x.fft.irfft(a, 7, 0), x.fft.irfftn(a.reshape(2, 3, 3, 2)), x.fft.irfft2(a), x.fft.hfft(a)),
    "frequencies": lambda x, a: (
        x.fft.fftshift(a[1:]),
        x.fft.ifftshift(a[1:], 0) * x.fft.fftfreq(6, 1 / 6),
        x.fft.rfftfreq(5, 0.2) * a[0, 0],
    ),
    "dct": lambda x, a: (
        x.sf.dct(a, n=5),
        x.sf.idct(a, norm="ortho"),
        x.sf.dctn(a, 3, (7, 4), norm="forward"),
        x.sf.idctn(a, 3, norm="ortho"),
    ),
    "polyfit": lambda x, a: (x.np.polyfit(a[0].real, a[:, 1:3].real, 2, w=a[4].real, cov=True), x.np.poly(a[0])),
    "lu": lambda x, a: (x.sl.lu(a[:4]), x.sl.lu(a[:4, :3], permute_l=True), x.sl.lu_factor(a)),
    "lu_solve": lambda x, a: [x.sl.lu_solve(x.sl.lu_factor(a), a[0] ** 2, trans) for trans in (0, 1, 2)],
    "cho_solve": lambda x, a: (
        x.sl.cho_solve(x.sl.cho_factor(positive(a)), a),
        x.sl.solve(positive(a), a[0], lower=True, assume_a="pos"),
    ),
    "solve_triangular": lambda x, a: (
        x.sl.solve_triangular(a, a[0], "C", True),
        x.sl.solve_triangular(a[:3, :3], a[3:], unit_diagonal=True),
    ),
    "generalised eigh": lambda x, a: spectrum(*x.sl.eigh(a + H(a), positive(a))),
    "eigh_tridiagonal": lambda x, a: x.sl.eigh_tridiagonal(
        a[0].real, a[1, 1:].real, eigvals_only=True, select="i", select_range=(1, 3)
    ),
    "hessenberg": lambda x, a: x.sl.hessenberg(a, calc_q=True),
    "polar": lambda x, a: (x.sl.polar(a[:, :4]), x.sl.polar(a[:4], "left")),
    "expm": lambda x, a: x.sl.expm(a * 2),
    "qr_multiply": lambda x, a: x.sl.qr_multiply(a[:, :4], a[:2], conjugate=True),
    "patterns": lambda x, a: (
        x.sl.toeplitz(a[0], a[1, :4]),
        x.sl.toeplitz(a[0]),
        x.sl.hankel(a[0], a[1, :3]),
        x.sl.circulant(a[0]),
        x.sl.block_diag(a[:2], a[0]),
        x.sl.fiedler(a[0].real),
    ),
    "companions": lambda x, a: (
        x.sl.companion(a[0]),
        x.sl.fiedler_companion(a[0]),
        x.sl.fiedler_companion(a[0, :3]),
        x.sl.leslie(a[0], a[1, 1:]),
    ),
    "convolution_matrix": lambda x, a: [
        x.sl.convolution_matrix(a[0, :4], n, mode) for n in (2, 5) for mode in ("full", "same", "valid")
    ],
    "pivoted qr": lambda x, a: x.sl.qr(a[:, :4], mode="economic", pivoting=True),
    "sqrtm": lambda x, a: x.sl.sqrtm(a @ a + 40 * x.np.eye(N)) + 0j,
    "solve_sylvester": lambda x, a: x.sl.solve_sylvester(a, a[:3, :3] * 3, a[:, :3]),
    "funm": lambda x, a: x.sl.funm(a, x.np.sin) + 0j,
    "schur": lambda x, a: (
        similar(*x.sl.schur(a)),
        similar(*x.sl.rsf2csf(*x.sl.schur(a))),
        x.sl.rsf2csf(*x.sl.schur(a))[0].diagonal(-1),
    ),
    "full bases": lambda x, a: (
        x.la.qr(a[:, :4], "complete"),
        x.la.qr(a[:, :4], "raw"),
        [abs(H(u) @ u) for u in x.la.svd(a[:, :4])[::2]],
    ),
}
NO_DERIVATIVE = {"funm", "schur", "full bases"}
# These have no rule of their own, and compile loops.
SLOW_IF_COMPLEX = {"expm", "hessenberg", "polyfit"}
CPU_ONLY = {"pivoted qr", "sqrtm", "solve_sylvester", "funm", "schur"}


def draw(dtype, shape=(N, N), seed=0):
    parts = np.random.default_rng(seed).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)


def ours(name):
    if name in CPU_ONLY and ofx.default_backend() != "cpu":
        pytest.skip("no GPU library has it")
    return lambda a: ofx.tree.leaves(CASES[name](OURS, a))


def theirs(name, a):
    return ofx.tree.leaves(CASES[name](THEIRS, a))


def assert_close(got, want, tolerance):
    for position, (one, other) in enumerate(zip(got, want, strict=True)):
        assert np.shape(one) == np.shape(other), position
        scale = max(np.abs(other).max(initial=0), 1)
        np.testing.assert_allclose(np.asarray(one), other, 0, tolerance * scale, err_msg=f"result {position}")


def array(a):
    return jnp.asarray(a, a.dtype)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("name", CASES)
def test_values(name, dtype):
    got = ours(name)(array(draw(dtype)))
    assert_close(got, theirs(name, draw(dtype)), 2e-4 if dtype == "float32" else 1e-9)
    assert {np.finfo(x.dtype).bits for x in got if x.dtype.kind in "fc"} == {np.finfo(dtype).bits}


@pytest.mark.filterwarnings("ignore:.*has been compiled")
@pytest.mark.parametrize("name", list(CASES)[::SAMPLE])
def test_mapped_sharded_and_compiled(name):
    stack = draw("float64", (3, N, N))
    mesh = ofx.make_mesh((min(ofx.device_count(), 2),), ("data",), devices=ofx.devices()[:2])
    got = ofx.shard(ofx.vmap(ours(name)), mesh, in_specs=(ofx.P("data"),))(array(stack))
    assert_close(got, list(map(np.stack, zip(*[theirs(name, a) for a in stack]))), 1e-9)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float64") for name in CASES if name not in NO_DERIVATIVE]
    + [
        (name, "complex128")
        for name in CASES
        if name not in NO_DERIVATIVE and (SAMPLE == 1 or name not in SLOW_IF_COMPLEX)
    ],
)
def test_derivatives(name, dtype):
    def function(a):
        return [x for x in ours(name)(a) if x.dtype.kind in "fc"]

    a, step = draw(dtype), draw(dtype, seed=1)
    above, below = (function(array(a + h * step)) for h in (1e-6, -1e-6))
    slopes = [(np.asarray(x) - np.asarray(y)) / 2e-6 for x, y in zip(above, below)]
    assert_close(ofx.jvp(function, [array(a)], [array(step)])[1], slopes, 1e-5)
    weights = [draw(x.dtype.name, x.shape, seed=2) for x in slopes]
    (pulled,) = ofx.vjp(function, array(a))[1](list(map(array, weights)))
    assert_close(
        [(np.asarray(pulled) * step).sum().real], [sum((w * x).sum().real for w, x in zip(weights, slopes))], 1e-5
    )


def test_a_batch_of_matrices_is_split_without_communication():
    if ofx.device_count() < 2:
        pytest.skip("needs several devices")
    mesh = ofx.make_mesh((2,), ("data",), devices=ofx.devices()[:2])
    f = ofx.shard(lambda a: jnp.fft.fft(jnp.linalg.solve(a, jnp.linalg.eigh(a)[1])), mesh, in_specs=(ofx.P("data"),))
    report = ofx.explain(f)(ofx.ShapeDtypeStruct((8, N, N), "float32"))
    assert not report.collectives
    assert any(kernel.source.startswith("syevd(f32[4,6,6])") for kernel in report.kernels)


@pytest.mark.parametrize("shape", [(0, 0), (0, 5, 5), (3, 0), (0, 3)])
@pytest.mark.parametrize("compiled", [False, True])
def test_empty_matrices(shape, compiled):
    names = ["qr", "svd", "pinv"] + ["cholesky", "inv", "det", "slogdet", "eigh", "eig"] * (shape[-1] == shape[-2])

    def everything(la, a):
        return ofx.tree.leaves([getattr(la, name)(a) for name in names])

    a, function = np.zeros(shape, np.float32), functools.partial(everything, jnp.linalg)
    assert_close((ofx.jit(function) if compiled else function)(a), everything(np.linalg, a), 0)


@pytest.mark.parametrize(
    "call", ["dft(5, 'sqrtn')", "hadamard(8)", "helmert(4)", "helmert(3, True)", "hilbert(3)", "invhilbert(4)",
             "pascal(4)", "pascal(3, 'upper')", "invpascal(4)", "invpascal(4, 'lower')"],
)  # fmt: skip
def test_constant_matrices(call):
    assert_close([eval(f"sl.{call}", vars(OURS).copy())], [eval(f"sl.{call}", vars(THEIRS).copy())], 1e-6)


def test_the_determinant_of_a_singular_matrix_has_a_gradient():
    a = draw("float64", (5, 5))
    a[:, 1] = 0
    minors = [
        [np.linalg.det(np.delete(np.delete(a, i, 0), j, 1)) * (-1) ** (i + j) for j in range(5)] for i in range(5)
    ]
    assert_close([ofx.grad(jnp.linalg.det)(array(a))], [np.array(minors)], 1e-10)


def test_second_derivatives():
    def f(a):
        return (
            jnp.linalg.det(a)
            + jnp.linalg.inv(a)[0, 1]
            + jnp.linalg.cholesky(positive(a))[3, 1]
            + jnp.linalg.svdvals(a)[0]
        )

    a, step = draw("float64"), draw("float64", seed=1)
    above, below = (ofx.grad(f)(array(a + h * step)) for h in (1e-6, -1e-6))
    assert_close(
        [ofx.grad(lambda a: (ofx.grad(f)(a) * array(step)).sum())(array(a))], [np.asarray(above - below) / 2e-6], 1e-6
    )


def test_roots():
    np.testing.assert_allclose(np.sort(jnp.roots(jnp.array([0, 1, -3, 2]))), [1, 2], atol=1e-5)
    padded = ofx.jit(functools.partial(jnp.roots, strip_zeros=False))(jnp.array([0, 1, -3, 2]))
    np.testing.assert_allclose(np.sort(np.asarray(padded).real), [1, 2, np.nan], atol=1e-5)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_what_only_lax_has(dtype):
    a, linalg = draw(dtype), lax.linalg
    x, (packed, taus) = array(a), map(array, np.linalg.qr(a, "raw"))
    q, r = np.linalg.qr(a)
    assert_close(
        [linalg.ormqr(packed.T, taus, x, left=False), linalg.ormqr(packed.T, taus, x, transpose=True)],
        [a @ q, r],
        1e-12,
    )
    banded = np.diag(a[0, 1:], -1) + np.diag(a[1] * [0, 1, 1, 1, 1, 1]) + np.diag(a[2, :-1], 1)
    solved = linalg.tridiagonal_solve(x[0], array(banded.diagonal()), x[2], x[:, :2])
    assert_close([solved], [np.linalg.solve(banded, a[:, :2])], 1e-10)
    reduce = scipy.linalg.get_lapack_funcs("hetrd" if "complex" in dtype else "sytrd", [a])
    for lower in (True, False):
        assert_close(linalg.tridiagonal(array(a + H(a)), lower=lower), reduce(a + H(a), lower=lower)[:4], 1e-10)
    updated = np.asarray(linalg.cholesky_update(array(r.real), x[0].real))
    assert_close([updated], [np.linalg.cholesky(r.real.T @ r.real + np.outer(a[0].real, a[0].real)).T], 1e-10)
    assert_close([linalg.symmetric_product(x, x, alpha=2.0, beta=3.0)], [2 * a @ a.T + 3 * a], 1e-12)
    assert_close(
        [lax.fft(x, "ifft", (N,)), linalg.triangular_solve(x, x[:2], lower=True)],
        [np.fft.ifft(a), a[:2] @ np.linalg.inv(np.tril(a))],
        1e-10,
    )
    if ofx.default_backend() == "cpu":
        (w, left, _), (_, left_dot, _) = ofx.jvp(linalg.eig, [x], [x.T])
        assert_close(
            [H(left) @ x, left_dot],
            [np.asarray(w[:, None] * H(left)), np.asarray(linalg.eig(x + 1e-7 * x.T)[1] - left) / 1e-7],
            1e-4,
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jnp.linalg.inv(jnp.ones((2, 3))), r"square matrices .* f32\[2,3\]"),
        (lambda: jnp.linalg.solve(jnp.eye(2), jnp.ones(3)), "cannot solve"),
        (lambda: jnp.linalg.cholesky(jnp.eye(2, dtype="bfloat16")), "bf16"),
        (lambda: jnp.linalg.norm(jnp.ones(2), "fro"), "is a number"),
        (lambda: jnp.fft.rfft(jnp.ones(2, "complex64")), "real numbers"),
        (lambda: jnp.fft.fft(jnp.ones(2), 0), "positive length"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
