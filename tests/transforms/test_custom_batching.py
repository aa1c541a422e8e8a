"""`custom_vmap` under the other transformations. The rules here differ from their functions, to show which ran."""

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.custom_batching import custom_vmap, sequential_vmap

XS = np.arange(3, dtype=np.float32)


def sine_or_cosine():
    f = custom_vmap(lambda x, y: jnp.sin(x) * y)
    f.def_vmap(lambda size, mapped, x, y: (jnp.cos(x) * y, any(mapped)))
    return f


@pytest.mark.parametrize("inner", [lambda f: f, ofx.jit])
def test_only_vmap_uses_the_rule(inner):
    f = inner(sine_or_cosine())
    np.testing.assert_allclose(f(XS, 2.0), 2 * np.sin(XS), rtol=1e-6)
    np.testing.assert_allclose(ofx.grad(f)(1.0, 2.0), 2 * np.cos(1), rtol=1e-6)
    np.testing.assert_allclose(ofx.vmap(f, (0, None))(XS, 2.0), 2 * np.cos(XS), rtol=1e-6)


def test_a_mapped_tangent_follows_the_rule():
    f = sine_or_cosine()
    slope = lambda x, t: ofx.jvp(lambda x: f(x, 2.0), (x,), (t,))[1]  # noqa: E731
    for axes in (0, 0), (0, None), (None, 0):
        x, t = (XS if axis == 0 else XS[1] for axis in axes)
        np.testing.assert_allclose(ofx.vmap(slope, axes)(x, t), -2 * np.sin(x) * t, rtol=1e-6)
    np.testing.assert_allclose(ofx.jacfwd(f)(XS, 2.0), np.diag(-2 * np.sin(XS)), rtol=1e-6)


def test_sequential_vmap_nests_and_sees_what_it_closes_over():
    def total(scale, x):
        return ofx.vmap(ofx.vmap(sequential_vmap(lambda x: x * scale)), 1)(x).sum()

    assert "scan" in str(ofx.make_jaxpr(total)(2.0, jnp.ones((2, 3))))
    assert ofx.jit(ofx.grad(total))(2.0, jnp.ones((2, 3))) == 6


def test_wrappers_stack():
    f = ofx.custom_vjp(custom_vmap(lambda x: x))
    f.def_vmap(lambda size, mapped, x: (2 * x, True))
    f.defvjp(lambda x: (f(x), None), lambda _, g: (3 * g,))
    assert (ofx.vmap(f)(XS).tolist(), ofx.grad(f)(1.0)) == ([0, 2, 4], 3)


def test_a_rule_that_does_not_fit_is_refused():
    f = custom_vmap(lambda x: x)
    for rule, words in (lambda *_: ([XS], [True]), "returns"), (lambda *_: (XS[:2], True), "for 3 examples"):
        f.def_vmap(rule)
        with pytest.raises(ValueError, match=words):
            ofx.vmap(f)(XS)
