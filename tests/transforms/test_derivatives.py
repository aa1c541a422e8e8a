import jax
import numpy as np
import pytest

import ofx
import ofx.numpy as jnp

X = np.array([0.3, -1.2, 0.8], np.float32)
M = np.arange(6, dtype=np.float32).reshape(2, 3) / 5


def model(lib):
    return lambda p, s: {"y": lib.numpy.sin(p["m"] @ p["x"]) * s, "z": (p["x"] ** 3).sum()}


def with_aux(lib):
    return lambda x, s=1.0: (lib.numpy.cos(x * s).sum(), {"twice": 2 * x})


CASES = {
    "jacfwd": lambda lib: lib.jacfwd(model(lib), (0, 1))({"m": M, "x": X}, 2.0),
    "jacrev": lambda lib: lib.jacrev(model(lib), (0, 1))({"m": M, "x": X}, 2.0),
    "hessian": lambda lib: lib.hessian(model(lib))({"m": M, "x": X}, 2.0),
    "hessian with aux": lambda lib: lib.hessian(with_aux(lib), has_aux=True)(X),
    "aux and keywords": lambda lib: lib.value_and_grad(with_aux(lib), has_aux=True)(X, s=3.0),
    "jvp with aux": lambda lib: lib.jvp(with_aux(lib), (X,), (X,), has_aux=True),
    "negative argnums": lambda lib: lib.grad(lambda a, b: a * b * b, -1)(2.0, 3.0),
    "unused argument": lambda lib: lib.grad(lambda a, b: a.sum(), (0, 1))(X, M),
    "constant result": lambda lib: lib.grad(lambda a: 1.0)(X),
    "complex to real": lambda lib: lib.grad(lambda z: abs(z * z))(1 + 2j),
    "holomorphic": lambda lib: lib.grad(lib.numpy.sin, holomorphic=True)(1 + 2j),
    "narrow": lambda lib: lib.grad(lambda x: (x * x).sum())(X.astype(np.float16)),
    "transpose": lambda lib: lib.linear_transpose(lambda x, y: M @ x - y, X, 1.0)(X[:2]),
    "transposed scan": lambda lib: lib.linear_transpose(
        lambda x: lib.lax.scan(lambda c, v: (2 * c + v, c), 0.0, x)[1], X
    )(X),
    "pullback through jit": lambda lib: lib.jit(lambda f: f(X))(lib.jit(lambda x: lib.vjp(lib.numpy.sin, x)[1])(X)),
    "python if": lambda lib: [lib.grad(lambda x: x**2 if x > 0 else -x)(x) for x in (3.0, -3.0)],
    "nested closures": lambda lib: lib.grad(lambda x: x * lib.grad(lambda y: x + y * x)(1.0))(2.0),
    "vmap axes": lambda lib: lib.vmap(
        lambda d, s: (d["m"] * d["x"] + s, 1.0, s), ({"m": 1, "x": -1}, None), (-1, 0, None)
    )({"m": M, "x": X}, X[0]),
    "vmap keywords": lambda lib: lib.vmap(lambda a, b: a @ b, None)(X, b=M),
    "vmap size": lambda lib: lib.vmap(lambda: X, axis_size=2, out_axes=1)(),
    "vmap of nothing": lambda lib: lib.vmap(lib.numpy.sum)(M[:0]),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_jax(name):
    got, want = CASES[name](ofx), CASES[name](jax)
    assert repr(ofx.tree.structure(got)) == repr(jax.tree.structure(want))
    for ours, theirs in zip(ofx.tree.leaves(got), jax.tree.leaves(want)):
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=1e-5, atol=1e-6, strict=True)


def test_gradient_is_as_weakly_typed_as_its_argument():
    assert ofx.grad(lambda x: x * np.float32(2))(1.0).weak_type
    assert not ofx.grad(lambda x: ofx.lax.stop_gradient(x) * 0 + x)(np.float32(1)).weak_type


def test_integers_have_tangents_that_hold_nothing():
    slope, nothing = ofx.grad(lambda x, n: x * n, (0, 1), allow_int=True)(1.0, 3)
    assert (slope, nothing.dtype) == (3, ofx.float0)
    assert ofx.jvp(lambda x, n: (x * n, n), (1.0, 3), (1.0, nothing))[1][1].dtype == ofx.float0


def test_backward_equations_keep_the_line_of_their_forward_operation():
    def f(x):
        y = jnp.sin(x)
        return y.sum()

    (product,) = [e for e in ofx.make_jaxpr(ofx.grad(f))(X).equations if e.primitive.name == "mul"]
    assert "jnp.sin(x)" in ofx.core.debug.errors.quote(product.line)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: ofx.grad(jnp.sin)(X), TypeError, r"scalar-output.*f32\[3\]"),
        (lambda: ofx.grad(jnp.sin)(1), TypeError, "real- or complex-valued inputs"),
        (lambda: ofx.grad(lambda x: x > 0)(1.0), TypeError, "real-valued outputs"),
        (lambda: ofx.grad(jnp.sin, 1)(1.0), TypeError, "argnums=1"),
        (lambda: ofx.grad(jnp.sin, has_aux=True)(1.0), TypeError, "pair"),
        (lambda: ofx.grad(lambda x: float(x) * x)(1.0), TypeError, "lose the derivative"),
        (lambda: ofx.jvp(jnp.sin, (X,), (M,)), ValueError, "shapes"),
        (lambda: ofx.vjp(jnp.sin, X)[1]((X,)), ValueError, "tree structure"),
        (lambda: ofx.linear_transpose(jnp.sin, X)(X), TypeError, "not linear"),
        (lambda: ofx.linear_transpose(lambda x: jnp.where(x > 0, x, 0), X)(X), TypeError, "not linear"),
        (lambda: ofx.vmap(jnp.add)(X, M), ValueError, r"args\[0\].*has 3.*args\[1\].*has 2"),
        (lambda: ofx.vmap(jnp.sin)(1.0), ValueError, "cannot map"),
        (lambda: ofx.vmap(jnp.sin, (0, 0))(X), ValueError, "prefix"),
        (lambda: ofx.vmap(jnp.sin, out_axes=None)(X), ValueError, "out_axes"),
        (lambda: ofx.vmap(lambda x: x if x else -x)(X), TypeError, "vmap"),
    ],
)
def test_mistake_is_explained(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_the_tangents_of_integers_pass_through_jit_and_vmap():
    slopes = ofx.jit(ofx.grad(lambda w, i: w[i], (0, 1), allow_int=True))
    echo = ofx.jit(lambda x: x)
    for _ in range(3):  # The third call takes the warm path.
        of_weights, of_index = echo(slopes(jnp.ones(2), 1))
        assert (of_weights.tolist(), of_index.dtype) == ([0, 1], ofx.float0)
    of_x, of_n = ofx.jacrev(lambda x, n: x * n, (0, 1), allow_int=True)(jnp.ones(2), np.int32(3))
    assert (of_x.tolist(), of_n.shape) == ([[3, 0], [0, 3]], (2,))
    assert jnp.zeros_like(of_n).dtype == jnp.zeros(2, ofx.float0).dtype == ofx.float0


def test_a_complex_cotangent_of_a_real_value_and_a_boolean_axis_are_refused():
    with pytest.raises(TypeError, match="must have the dtypes"):
        ofx.linear_transpose(lambda x: x, 1.0)(1j)
    with pytest.raises(TypeError, match="must be an int"):
        ofx.vmap(jnp.sum, in_axes=True)
