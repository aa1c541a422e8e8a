"""`associative_scan` as one primitive, against the same scan written as a loop in Python."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ofx
import ofx.numpy as jnp
from ofx import lax

rng = np.random.default_rng(0)


def affine(p, q):
    return p[0] * q[0], q[0] * p[1] + q[1]


def online_softmax(p, q):
    top = jnp.maximum(p[0], q[0])
    return top, p[1] * jnp.exp(p[0] - top) + q[1] * jnp.exp(q[0] - top)


def rotation(p, q):
    return p[0] * q[0] - p[1] * q[1], p[0] * q[1] + p[1] * q[0]


def larger(p, q):
    return tuple(jnp.where(p[0] >= q[0], *pair) for pair in zip(p, q))


def first_and_last(p, q):
    return p[0], q[1]


COMBINERS = [affine, online_softmax, rotation, larger, first_and_last]


def by_loop(combine, xs, reverse):
    step, states = -1 if reverse else 1, []
    for x in list(zip(*xs))[::step]:
        states.append(combine(states[-1], x) if states else x)
    return tuple(jnp.stack(parts[::step]) for parts in zip(*states))


def uniform(*shape):
    return rng.uniform(0.5, 1, shape).astype(np.float32)


def assert_close(got, want):
    for a, b in zip(ofx.tree.leaves(got), ofx.tree.leaves(want), strict=True):
        assert_allclose(a, b, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("combine", COMBINERS)
def test_values_and_two_derivatives_are_those_of_a_loop(combine, reverse):
    xs, weights, direction = [(uniform(6, 2), uniform(6, 2)) for _ in range(3)]

    def everything(scan):
        def loss(xs):
            return sum((jnp.sin(y) * w).sum() for y, w in zip(scan(xs), weights))

        only_second = ofx.grad(lambda x: loss((xs[0], x)))(xs[1])
        return scan(xs), only_second, ofx.jvp(ofx.grad(loss), (xs,), (direction,))

    def scan(xs):
        return lax.associative_scan(combine, xs, reverse)

    assert "associative_scan" in str(ofx.make_jaxpr(scan)(xs))
    assert_close(everything(scan), everything(lambda xs: by_loop(combine, xs, reverse)))


def test_a_combiner_may_close_over_a_scalar():
    def loss(scan, rate, x):
        def decayed(p, q):
            return p[0] + q[0], p[1] * jnp.exp(-rate * q[0]) + q[1]

        return scan(decayed, (jnp.ones_like(x), x), False)[1].sum()

    gradient, arguments = ofx.vmap(ofx.grad(loss, (1, 2)), (None, 0, None)), (uniform(2), uniform(9))
    assert_close(
        ofx.jit(lambda *given: gradient(lax.associative_scan, *given))(*arguments), gradient(by_loop, *arguments)
    )


def test_a_combiner_that_is_not_elementwise_still_works():
    x = uniform(7, 2, 2)
    assert_close(lax.associative_scan(jnp.matmul, x), by_loop(lambda p, q: (p[0] @ q[0],), (x,), False)[0])
    assert_close(lax.associative_scan(lambda p, q: np.asarray(p) + np.asarray(q), x), np.cumsum(x, 0))


def test_a_scan_of_tangents_can_be_transposed():
    gains = uniform(7)

    def linear(scan):
        return ofx.linear_transpose(lambda x: scan(affine, (gains, x), False)[1], gains)(gains)

    assert_close(linear(lax.associative_scan), linear(by_loop))


def test_narrow_floats_accumulate_in_float32():
    total = lax.associative_scan(lambda a, b: a + b * 1, jnp.full(1001, 1 + 2**-7, jnp.bfloat16))
    assert_array_equal(total, (np.arange(1, 1002) * np.float32(1 + 2**-7)).astype(jnp.bfloat16))


def test_the_gradient_of_a_running_product_passes_zeros():
    x = np.float32([2, 3, 0, 5, 7, 0, 2, 2, 2, 2])
    assert_array_equal(ofx.grad(lambda x: jnp.cumprod(x).sum())(x), [4, 2, 246, 0, 0, 0, 0, 0, 0, 0])


@pytest.mark.parametrize("reverse", [False, True])
def test_the_gradient_of_a_long_scan_does_not_drift(reverse):
    x = np.zeros(100_003, np.float32)
    gradient = ofx.jit(ofx.grad(lambda x: lax.cumlogsumexp(x, reverse=reverse).sum()))(x)
    expected = np.cumsum(1 / np.arange(x.size, 0, -1))
    assert_allclose(gradient, expected if reverse else expected[::-1], rtol=2e-5)


@pytest.mark.parametrize(
    "xs",
    [(uniform(9, 2) * np.exp(1j * uniform(9, 2)), uniform(9, 2) + 1j), (uniform(9, 1), uniform(9, 3) * (1 - 2j))],
    ids=["complex", "broadcast"],
)
def test_complex_and_broadcast_parts_are_one_scan(xs):
    def everything(scan):
        return ofx.value_and_grad(lambda xs: sum(jnp.abs(y - 1).sum() for y in scan(affine, xs, False)))

    assert "associative_scan" in str(ofx.make_jaxpr(everything(lax.associative_scan))(xs))
    assert_close(ofx.jit(everything(lax.associative_scan))(xs), everything(by_loop)(xs))


def test_a_combiner_that_reads_a_shape_is_not_broadcast():
    def combine(p, q):
        return jnp.maximum(p[0], q[0]), p[1] + q[1] + q[0].shape[-1]

    xs = uniform(9, 1), uniform(9, 3)
    assert_close(lax.associative_scan(combine, xs), by_loop(combine, xs, False))
