"""The gradient of `where` drops a NaN from the branch that was not selected."""

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax

X = np.array([-4, 0, 9, 16], np.float32)
SLOPES = [0, 0, 1 / 6, 1 / 8]

root = ofx.custom_jvp(jnp.sqrt)
root.defjvps(lambda t, result, x: t / (2 * result))

ROOTS = {
    "plain": jnp.sqrt,
    "chain": lambda x: jnp.exp(jnp.log(x) / 2),
    "moved": lambda x: jnp.sqrt(x[::-1]).reshape(2, 2).T.T.reshape(4)[::-1],
    "gathered": lambda x: jnp.sqrt(x[::-1])[np.array([3, 2, 1, 0])],
    "split": lambda x: jnp.concatenate(jnp.split(jnp.sqrt(x), 2)),
    "twice": lambda x: (lambda r: 0.25 * r + 0.75 * r)(jnp.sqrt(x)),
    "jit": ofx.jit(jnp.sqrt),
    "before jit": lambda x: ofx.jit(lambda r: r * 1)(jnp.sqrt(x)),
    "checkpoint": ofx.checkpoint(jnp.sqrt),
    "custom_jvp": root,
    "vmap": ofx.vmap(jnp.sqrt),
    "sum": lambda x: jnp.sqrt(jnp.stack([x, x])).mean(0),
    "max": lambda x: jnp.sqrt(jnp.stack([x, x / 2])).max(0),
    "cumsum": lambda x: jnp.cumsum(jnp.sqrt(jnp.stack([x, x])), 0)[1] / 2,
    "scatter": lambda x: jnp.zeros(4).at[np.arange(4)].add(jnp.sqrt(x)),
    "product with a vector": lambda x: jnp.full(2, 0.5) @ jnp.sqrt(jnp.stack([x, x])),
    "map": lambda x: lax.map(jnp.sqrt, x),
    "before map": lambda x: lax.map(lambda r: r * 1, jnp.sqrt(x)),
    "carry": lambda x: lax.fori_loop(0, 2, lambda _, r: r**0.5**0.5, x),
    "const": lambda x: (lambda r: lax.fori_loop(0, 2, lambda _, total: total + r / 2, jnp.zeros(4)))(jnp.sqrt(x)),
    "stacked carry": lambda x: lax.scan(lambda r, _: (jnp.sqrt(r), r), x, length=2)[1][1],
    "while": lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, jnp.sqrt(s[1])), (0, x))[1],
    "cond": lambda x: lax.cond(x[2] > 0, jnp.sqrt, jnp.negative, x),
    "before cond": lambda x: lax.cond(x[2] > 0, lambda r: r * 1, jnp.zeros_like, jnp.sqrt(x)),
}


@pytest.mark.parametrize("name", ROOTS)
def test_mask_travels_to_the_slope(name):
    gradient = ofx.grad(lambda x: jnp.where(x > 1, ROOTS[name](x), 0).sum())
    np.testing.assert_allclose(gradient(X), SLOPES, rtol=1e-6)
    np.testing.assert_allclose(ofx.jit(gradient)(X), SLOPES, rtol=1e-6)


def test_mask_leaves_a_jitted_where():
    np.testing.assert_allclose(ofx.grad(lambda x: ofx.jit(jnp.where)(x > 1, jnp.sqrt(x), 0).sum())(X), SLOPES)


@pytest.mark.parametrize(
    "inside",
    [
        lambda r: lax.map(lambda pair: jnp.where(pair[0] > 1, pair[1], 0), (X, r)),
        lambda r: lax.fori_loop(0, 2, lambda _, r: jnp.where(X > 1, r, 0), r),
        lambda r: lax.fori_loop(0, 2, lambda _, total: total + jnp.where(X > 1, r / 2, 0), jnp.zeros(4)),
        lambda r: lax.cond(r[2] > 0, lambda: jnp.where(X > 1, r, 0), lambda: jnp.zeros(4)),
    ],
)
def test_mask_leaves_control_flow(inside):
    np.testing.assert_allclose(ofx.jit(ofx.grad(lambda x: inside(jnp.sqrt(x)).sum()))(X), SLOPES, rtol=1e-6)


def test_mask_is_kept_where_a_loop_reads_single_elements_of_a_long_array():
    def f(x):
        r = jnp.sqrt(x)
        return lax.fori_loop(0, len(x), lambda i, total: total + jnp.where(x[i] > 1, r[i], 0), 0.0)

    np.testing.assert_allclose(ofx.jit(ofx.grad(f))(np.tile(X, 2000)), SLOPES * 2000, rtol=1e-6)


def test_rows_that_are_not_selected_stay_out_of_the_gradient_of_a_vector():
    rows = jnp.sqrt(X)[:, None] * jnp.ones(2)
    assert ofx.grad(lambda w: jnp.where(X > 1, rows @ w, 0).sum())(jnp.ones(2)).tolist() == [7, 7]


def test_two_masks_add_with_their_union():
    def f(x):
        r = jnp.sqrt(x)
        return jnp.where(x == 9, r, 0).sum() + jnp.where(x != 16, 0, r).sum()

    np.testing.assert_allclose(ofx.grad(f)(X), SLOPES)


def test_scalar_operand_is_masked_before_it_is_summed():
    assert ofx.grad(lambda s: jnp.where(X > 1, s * jnp.sqrt(X), 0).sum())(2.0) == 7
    assert ofx.grad(lambda s: jnp.where(X > 99, jnp.sqrt(s), X).sum())(-2.0) == 0


def test_second_derivative_is_masked_too():
    np.testing.assert_allclose(
        ofx.vmap(ofx.grad(ofx.grad(lambda x: jnp.where(x > 1, jnp.sqrt(x), 0))))(X)[:3], [0, 0, -1 / 108], 1e-6
    )


def test_nan_on_a_selected_path_stays():
    assert np.isnan(ofx.grad(lambda x: jnp.where(x < 1, jnp.sqrt(x), x).sum())(X)[0])


def test_mapped_cond_drops_nan_even_through_products_and_shared_operands():
    def loss(w, rows):
        return ofx.vmap(lambda x: lax.cond(x[0] > 0, lambda: jnp.sqrt(x * w) @ jnp.ones(2), lambda: x @ w))(rows).sum()

    w, rows = np.ones(2, np.float32), np.array([[4, 16], [-1, -2]], np.float32)
    to_w, to_rows = ofx.grad(loss, (0, 1))(w, rows)
    np.testing.assert_allclose(to_w, [1 - 1, 2 - 2])
    np.testing.assert_allclose(to_rows, [[1 / 4, 1 / 8], [1, 1]])
