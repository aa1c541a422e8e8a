import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.scipy.sparse import linalg as sparse

RNG = np.random.default_rng(0)
GENERAL = (RNG.normal(size=(8, 8)) + 6 * np.eye(8)).astype(np.float32)
B = RNG.normal(size=8).astype(np.float32)


def on_host(a, b):
    """A solver that cannot be differentiated itself."""
    return ofx.pure_callback(np.linalg.solve, b, a, b, vmap_method="sequential")


def solve(a, b, **options):
    fixed = lax.stop_gradient(a)
    options = {"transpose_solve": lambda _, b: on_host(fixed.T, b)} | options
    return lax.custom_linear_solve(lambda x: (a * x).sum(1), b, lambda _, b: on_host(fixed, b), **options)


def assert_gradients(solver, a):
    x, pulled = np.linalg.solve(a, B), np.linalg.solve(a.T, np.ones(8))
    total, (to_a, to_b) = ofx.jit(ofx.value_and_grad(lambda a, b: solver(a, b).sum().real, (0, 1)))(
        a, B.astype(a.dtype)
    )
    for got, want in ((total, x.sum().real), (to_a, -np.outer(pulled, x)), (to_b, pulled)):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_a_linear_solve_is_differentiated_by_its_equation():
    assert_gradients(solve, GENERAL)
    hessians = [ofx.hessian(lambda t, f=f: f(GENERAL + t * jnp.eye(8), B)[0])(0.5) for f in (solve, jnp.linalg.solve)]
    np.testing.assert_allclose(*hessians, rtol=1e-3)
    np.testing.assert_allclose(
        ofx.vmap(solve, (0, None))(np.stack([GENERAL, 2 * GENERAL]), B)[1], np.linalg.solve(2 * GENERAL, B), atol=1e-6
    )
    with pytest.raises(TypeError, match="transpose_solve"):
        ofx.grad(lambda b: solve(GENERAL, b, transpose_solve=None).sum())(B)


def test_a_linear_solve_may_give_more_results():
    def halve(b):
        return lax.custom_linear_solve(
            lambda x: {"v": 2 * x["v"]}, {"v": b}, lambda _, b: ({"v": b["v"] / 2}, 7), symmetric=True, has_aux=True
        )

    slope, steps = ofx.grad(lambda b: (halve(b)[0]["v"], halve(b)[1]), has_aux=True)(1.0)
    assert (slope, steps) == (0.5, 7)


def test_a_root_is_differentiated_by_its_equation():
    def bisect(f, _):
        def halve(ends):
            middle = sum(ends) / 2
            return jnp.where(f(middle) < 0, middle, ends[0]), jnp.where(f(middle) < 0, ends[1], middle)

        return lax.while_loop(lambda ends: ends[1] - ends[0] > 1e-5, halve, (0.0, 10.0))[0]

    def cube_root(c):
        return lax.custom_root(lambda x: x**3 - c, 1.0, bisect, lambda g, y: y / g(1.0))

    c = np.array([8, 27], np.float32)
    np.testing.assert_allclose(ofx.vmap(ofx.grad(cube_root))(c), c ** (-2 / 3) / 3, rtol=1e-4)
    np.testing.assert_allclose(ofx.jit(ofx.grad(ofx.grad(cube_root)))(8.0), -2 / 9 / 32, rtol=1e-4)


@pytest.mark.parametrize(("name", "is_complex"), [("cg", False), ("cg", True), ("bicgstab", True), ("gmres", True)])
def test_iterative_solvers(name, is_complex):
    a = GENERAL + np.complex64(1j) * np.triu(GENERAL, 1) if is_complex else GENERAL
    a = a @ a.conj().T / 6 if name == "cg" else a
    options = {"tol": 1e-6, "M": np.diag(1 / a.diagonal())} | ({"restart": 3} if name == "gmres" else {})
    assert_gradients(lambda a, b: getattr(sparse, name)(a, b, **options)[0], a)


@pytest.mark.parametrize("name", ["cg", "bicgstab", "gmres"])
def test_iterative_solvers_take_pytrees_and_end_when_exact(name):
    x, _ = getattr(sparse, name)(lambda x: (2 * x[0], 2 * x[1]), (B.reshape(2, 4), 1.0), x0=(np.ones((2, 4)), 0.0))
    np.testing.assert_allclose(x[0], B.reshape(2, 4) / 2, atol=1e-6)
    np.testing.assert_allclose(x[1], 0.5, atol=1e-6)


@pytest.mark.parametrize("name", ["cg", "bicgstab", "gmres"])
def test_a_system_without_a_real_solution_gets_none(name):
    solve, b = getattr(sparse, name), np.ones(2, np.float32)
    assert np.isnan(solve(np.diag([np.nan, 1]), b)[0]).all()
    with pytest.raises(TypeError, match="complex"):
        solve(np.eye(2) * (2 + 1j), b)
