"""Custom derivatives inside `shard_map`, with the gradient taken outside it and inside it."""

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import P, lax

X = np.arange(1.0, 5, dtype=np.float32)


def with_vjp(function, backward):
    custom = ofx.custom_vjp(function)
    custom.defvjp(lambda *xs: (function(*xs), xs), backward)
    return custom


# The two operators of tensor parallelism (Shoeybi et al., 2019).
reduce_forwards = with_vjp(lambda x: lax.psum(x, "x"), lambda _, c: (c,))
reduce_backwards = with_vjp(lambda x: lax.pcast(x, "x", to="varying"), lambda _, c: (lax.psum(c, "x"),))
tripled = ofx.custom_jvp(lambda x: lax.psum(x, "x"))
tripled.defjvps(lambda t, *_: 3 * lax.psum(t, "x"))
# These know nothing of meshes.
plus = with_vjp(jnp.add, lambda _, c: (c, c))
clipped = with_vjp(lambda x: x, lambda _, c: (jnp.minimum(c, 5),))


def rank():
    return 1.0 + lax.axis_index("x")


# Each has the specs of its argument and its result, and its gradient.
CASES = {
    "sum forwards": (lambda x: reduce_forwards(x) ** 2, P("x"), P(), [8, 12, 8, 12]),
    "sum backwards": (lambda x: (reduce_backwards(x) * rank()) ** 2, P(), P("x"), 10 * X),
    "forward mode": (lambda x: tripled(x) ** 2, P("x"), P(), [24, 36, 24, 36]),
    "shared argument": (lambda x: plus(x, jnp.full(4, rank())), P(), P("x"), [2] * 4),
    "all shared": (lambda x: clipped(x) ** 2, P(), P(), [2, 4, 5, 5]),
}


def mapped(function, in_specs, out_specs):
    mesh = ofx.make_mesh((2,), ("x",), devices=ofx.devices()[:2])
    return ofx.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


@pytest.mark.parametrize("wrap", [lambda f: f, ofx.checkpoint])
@pytest.mark.parametrize("name", CASES)
def test_a_rule_sees_whole_cotangents_and_may_use_collectives(name, wrap):
    function, given, returned, want = CASES[name]
    outside = ofx.grad(lambda x: mapped(wrap(function), given, returned)(x).sum())
    inside = mapped(ofx.grad(lambda x: wrap(function)(x).sum()), given, given)
    np.testing.assert_array_equal([outside(X), inside(X)], [want, want])


def test_a_rule_may_name_the_axis_of_a_vmap_that_has_ended():
    centred = with_vjp(lambda x: x, lambda _, c: (c - lax.pmean(c, "i"),))
    each = ofx.vmap(lambda x, w: (centred(x), clipped(w)), (0, None), (0, None), "i")
    assert ofx.grad(lambda x: (ofx.jit(each)(x, 1.0)[0] * X).sum())(X).tolist() == [-1.5, -0.5, 0.5, 1.5]


def test_an_argument_without_a_spec_is_passed_as_it_is():
    cut = mapped(lambda x, options: x.reshape(len(options), -1), (P("x"), None), P("x"))
    assert (cut(X, "ab").shape, cut(X, "a").shape, cut(X, {7}).shape) == ((4, 1), (2, 2), (2, 2))


def test_a_callback_is_called_for_each_device():
    reverse = lambda x: ofx.pure_callback(np.flip, ofx.ShapeDtypeStruct.like(x), x)  # noqa: E731
    assert mapped(reverse, P("x"), P("x"))(X).tolist() == [2, 1, 4, 3]
