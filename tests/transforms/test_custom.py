"""The rules here are wrong on purpose, so that a result shows whether the rule was used."""

from functools import partial

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax

X = np.array([1, 2, 3], np.float32)


def by_jvp(scale):
    """x * scale, with the slope 10 * x * scale."""
    f = ofx.custom_jvp(lambda x: x * scale)
    f.defjvp(lambda xs, ts: (f(*xs), 10 * xs[0] * scale * ts[0]))
    return f


def by_vjp(scale):
    f = ofx.custom_vjp(lambda x: x * scale)
    f.defvjp(lambda x: (f(x), x), lambda x, g: (10 * x * scale * g,))
    return f


WRAPPERS = {
    "plain": lambda f: f,
    "jit": ofx.jit,
    "checkpoint": ofx.checkpoint,
    "vmap": ofx.vmap,
    "jit of vmap": lambda f: ofx.jit(ofx.vmap(f)),
    "vmap of jit": lambda f: ofx.vmap(ofx.jit(f)),
    "scan": lambda f: lambda *xs: lax.map(lambda row: f(*row), xs),
    "mapped cond": lambda f: ofx.vmap(lambda x, s: lax.cond(x > 0, f, jnp.add, x, s)),
}


@pytest.mark.parametrize("make", [by_jvp, by_vjp])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_rule_survives_with_a_closed_over_tracer(make, wrapper):
    f = WRAPPERS[wrapper](lambda x, scale: make(scale)(x))
    to_x, to_scale = ofx.grad(lambda x, scale: f(x, scale).sum(), (0, 1))(X, X + 1)
    np.testing.assert_allclose(to_x, 10 * X * (X + 1))
    np.testing.assert_allclose(to_scale, X)


@pytest.mark.parametrize("make", [by_jvp, by_vjp])
def test_second_derivative_differentiates_the_rule(make):
    assert ofx.grad(ofx.grad(make(2.0)))(3.0) == 20
    assert ofx.grad(ofx.grad(ofx.jit(make(2.0))))(3.0) == 20
    assert ofx.grad(lambda scale: ofx.grad(make(scale))(3.0))(2.0) == 30
    np.testing.assert_allclose(ofx.jacrev(ofx.grad(lambda x: make(2.0)(x).sum()))(X), 20 * np.eye(3))


def test_tracer_that_only_the_backward_rule_holds():
    def clipped(x, limit):
        f = ofx.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, None), lambda _, g: (jnp.minimum(g, limit),))
        return 2.5 * f(x)

    np.testing.assert_allclose(ofx.grad(lambda x: ofx.jit(ofx.vmap(clipped))(x, X).sum())(X), [1, 2, 2.5])


@pytest.mark.parametrize("wrapper", ["plain", "jit", "vmap", "scan"])
def test_zero_from_one_rule_may_enter_a_reverse_rule(wrapper):
    flat = ofx.custom_jvp(lambda x: x)
    flat.defjvp(lambda xs, ts: (flat(*xs), jnp.zeros_like(ts[0])))
    f = WRAPPERS[wrapper](lambda x: by_vjp(2.0)(flat(x)) * x)
    np.testing.assert_allclose(ofx.grad(lambda x: f(x).sum())(X), 2 * X)


def test_rule_may_make_array_constants():
    f = ofx.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g * jnp.array([1.0, 2.0, 3.0]),))
    looped = ofx.jit(lambda x: lax.fori_loop(0, 2, lambda _, y: f(y), x).sum())
    np.testing.assert_allclose(ofx.grad(looped)(X), X * X)


def test_python_control_flow_works_under_eager_grad():
    f = ofx.custom_jvp(lambda x: x if x > 0 else -x)
    f.defjvp(lambda xs, ts: (f(*xs), 2 * ts[0] if xs[0] > 0 else 3 * ts[0]))
    g = ofx.custom_vjp(f)
    g.defvjp(lambda x: (g(x), x), lambda x, ct: (4 * ct if x > 0 else 5 * ct,))
    assert [ofx.grad(h)(x) for h in (f, g) for x in (1.0, -1.0)] == [2, 3, 4, 5]


def test_nondiff_arguments_defaults_and_missing_cotangents():
    @partial(ofx.custom_vjp, nondiff_argnums=(1,))
    def apply(x, op, others=(1.0, 2)):
        return {"y": op(x) * others[0], "n": others[1]}

    apply.defvjp(lambda x, op, others: (apply(x, op, others), None), lambda op, _, g: (op(7 * g["y"]), None))
    assert ofx.grad(lambda x: apply(x, op=jnp.square)["y"])(2.0) == 49
    assert ofx.grad(lambda s: ofx.jit(apply, static_argnums=1)(2.0, jnp.square, (s, 2))["y"])(2.0) == 0

    power = ofx.custom_jvp(lambda n, x: x**n, nondiff_argnums=(0,))
    power.defjvp(lambda n, xs, ts: (power(n, *xs), n * ts[0]))
    np.testing.assert_allclose(ofx.grad(lambda x: ofx.vmap(power, (0, None))(X, x).sum())(2.0), 6)


def test_faulty_rules_are_explained():
    f = ofx.custom_vjp(lambda x: x)
    with pytest.raises(AttributeError, match="defvjp"):
        f(1.0)
    for bwd, message in [(lambda _, g: g, "must return a tuple"), (lambda _, g: (X,), "shapes")]:
        f.defvjp(lambda x: (x, None), bwd)
        with pytest.raises(TypeError, match=message):
            ofx.grad(f)(1.0)
    with pytest.raises(TypeError, match="Forward-mode"):
        ofx.jvp(f, (1.0,), (1.0,))
    g = ofx.custom_jvp(lambda x: x)
    g.defjvp(lambda xs, ts: ts[0])
    with pytest.raises(TypeError, match="pair"):
        ofx.grad(g)(1.0)


def residual_shapes(f, *args):
    return sorted(leaf.shape for leaf in ofx.tree.leaves(ofx.vjp(f, *args)[1]))


def test_checkpoint_stores_its_arguments_and_what_its_policy_names():
    def f(w, x):
        return jnp.sin(jnp.sin(x @ w))

    args = jnp.ones((3, 4)), jnp.ones((2, 3))
    dots = ofx.checkpoint_policies.dots_with_no_batch_dims_saveable
    assert residual_shapes(f, *args) == [(2, 3), (2, 4), (2, 4), (3, 4)]
    assert residual_shapes(ofx.checkpoint(f), *args) == [(2, 3), (3, 4)]
    assert residual_shapes(ofx.checkpoint(f, policy=dots), *args) == [(2, 3), (2, 4), (3, 4)]
    assert "barrier" in str(ofx.make_jaxpr(ofx.grad(lambda *a: ofx.checkpoint(f)(*a).sum()))(*args))


@pytest.mark.parametrize("wrap", [lambda f: f, ofx.jit, ofx.vmap])
def test_a_result_that_is_not_used_has_a_symbolic_zero(wrap):
    seen = []

    def backward(_, cotangents):
        seen.extend(isinstance(x, ofx.custom_derivatives.SymbolicZero) for x in cotangents)
        return (cotangents[0],)

    f = ofx.custom_vjp(lambda x: (x + 1, 2 * x))
    f.defvjp(lambda x: ((x.value + 1, 2 * x.value), None), backward, symbolic_zeros=True)
    assert ofx.grad(lambda x: wrap(f)(x)[0].sum())(jnp.ones(2)).tolist() == [1, 1]
    assert seen == [False, True]


def test_custom_gradient_of_a_function_that_also_returns_integers():
    f = ofx.custom_gradient(lambda x: ((x, x.astype(int)), lambda cotangents: 3 * cotangents[0]))
    assert ofx.grad(lambda x: f(x)[0])(1.0) == 3
