"""Attention and convolution as people write them, for the tests of the matrix cores."""

import math
import random
import warnings
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import ofx
import ofx.numpy as jnp
from ofx import lax, nn
from ofx.core.tracing.array import type_of
from ofx.core.tracing.staging import stage

BF16, F16, F32 = ml_dtypes.bfloat16, np.float16, np.float32
CASES = {}


@dataclass(frozen=True, eq=False)
class Case:
    """`kernels` is how many sweeps or staged products the function and its gradient take on most cards."""

    function: object
    shapes: list
    dtype: object
    kernels: int

    def arguments(self):
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape).astype(self.dtype) for shape in self.shapes]

    def with_gradient(self, *arguments):
        result, pullback = ofx.vjp(self.function, *arguments)
        leaves, structure = ofx.tree.flatten(result)
        return [*leaves, *pullback(structure.unflatten([pattern(y.shape).astype(y.dtype) for y in leaves]))]


def case(*shapes, dtype=BF16, kernels=3):
    def register(function):
        CASES[function.__name__] = Case(function, list(shapes), dtype, kernels)
        return function

    return register


def pattern(shape, period=17):
    return (jnp.arange(math.prod(shape)) * 7 % 101 % period - period // 2).reshape(shape) / 8


def error_of(case):
    """The largest relative error of a compiled result, against the interpreter in float32."""
    arguments = case.arguments()
    with ofx.default_matmul_precision("default"), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*matrix cores")  # A failed self-check would hide them.
        results = ofx.jit(case.with_gradient)(*arguments)
    wide = [x.astype(F32) for x in arguments]
    program, captured = stage(case.with_gradient, list(map(type_of, wide)))
    errors = []
    for got, want in zip(results, program.interpret(*map(np.asarray, captured), *wide), strict=True):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert got.shape == want.shape
        np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
        errors.append(np.linalg.norm(np.nan_to_num(got - want)) / (np.linalg.norm(np.nan_to_num(want)) + 1e-9))
    return max(errors)


def check(case):
    assert error_of(case) < (2e-2 if case.dtype == BF16 else 4e-3)


def attend(q, k, v, adjust=lambda scores: scores):
    scores = adjust((q @ k.mT).astype(F32) / math.sqrt(q.shape[-1]))
    return nn.softmax(scores).astype(v.dtype) @ v


def positions(scores):
    return jnp.arange(scores.shape[-2])[:, None], jnp.arange(scores.shape[-1])


def causally(scores, fill=-jnp.inf):
    return jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, fill)


@case(*[(2, 192, 64)] * 3)
def causal(q, k, v):
    return attend(q, k, v, causally)


@case((2, 70, 40), (2, 133, 40), (2, 133, 24), dtype=F16)
def cross(q, k, v):
    return attend(q, k, v)


@case(*[(131, 128)] * 3, kernels=4)
def wide_heads(q, k, v):
    return attend(q, k, v, lambda scores: causally(scores, -1e9))


@case(*[(1, 90, 36)] * 3)
def odd_width(q, k, v):
    return attend(q, k, v, causally)


@case(*[(2, 100, 32)] * 3, dtype=F32)
def single_precision(q, k, v):
    return attend(q, k, v, causally)


@case((2, 80, 4, 32), (2, 80, 2, 32), (2, 80, 2, 32))
def library_call(q, k, v):
    return nn.dot_product_attention(q, k, v, is_causal=True, key_value_seq_lengths=jnp.array([80, 30]))


@case((2, 3, 100, 32), (2, 100, 32), (2, 100, 32))
def grouped_heads(q, k, v):
    scores = causally(jnp.einsum("hgqd,hkd->hgqk", q, k) * 0.125)
    return jnp.einsum("hgqk,hkd->qhgd", nn.softmax(scores), v)


@case((2, 75, 192))
def packed_heads(x):
    q, k, v = (part.reshape(2, 75, 2, 32).swapaxes(1, 2) for part in jnp.split(x, 3, -1))
    return attend(q, k, v, causally).swapaxes(1, 2).reshape(2, 75, 64)


@case(*[(2, 200, 32)] * 3)
def window_with_a_cap(q, k, v):
    def adjust(scores):
        i, j = positions(scores)
        return jnp.where((abs(i - j) > 20) & (j > 2), -1e30, 5 * jnp.tanh(scores / 5) - 0.02 * abs(i - j))

    return attend(q, k, v, adjust)


@case(*[(2, 2, 67, 32)] * 3, (2, 67, 67), ())
def learned_bias_and_scale(q, k, v, bias, scale):
    return attend(q, k, v, lambda scores: scores * (1 + scale / 8) + bias)


@case(*[(2, 150, 32)] * 3)
def added_mask(q, k, v):
    mask = np.where(np.tri(150, dtype=bool), 0, -np.inf).astype(F32)
    return attend(q, k, v, lambda scores: scores + mask)


def real_pairs(scores):
    i, j = positions(scores)
    lengths = jnp.array([45, 70])[:, None, None]
    return (i < lengths) & (j < lengths)


@case(*[(2, 75, 32)] * 3)
def padding_rows_get_zeros(q, k, v):
    scores = (q @ k.mT).astype(F32) / 6
    return nn.softmax(scores, where=real_pairs(scores)).astype(v.dtype) @ v


def hide_rows(scores, fill):
    i, j = positions(scores)
    return jnp.where((j <= i) & ((i != 5) | (jnp.arange(2)[:, None, None] == 0)), scores, fill)


@case(*[(2, 150, 32)] * 3)
def masked_row(q, k, v):
    return attend(q, k, v, lambda scores: hide_rows(scores, -1e30))


@case(*[(2, 150, 32)] * 3)
def masked_row_of_infinities(q, k, v):
    return attend(q, k, v, lambda scores: hide_rows(scores, -jnp.inf))


@case(*[(128, 32)] * 3, kernels=2)
def huge_scores(q, k, v):
    q, k = lax.stop_gradient((q * 2.0**20, k * 2.0**20))
    return nn.softmax(jnp.matmul(q, k.T, preferred_element_type=F32) * 0.3).astype(v.dtype) @ v


@case(*[(2, 96, 32)] * 3)
def dropout(q, k, v):
    weights = nn.softmax(causally((q @ k.mT).astype(F32) / 6))
    kept = ofx.random.bernoulli(ofx.random.key(0), 0.8, weights.shape)
    return jnp.where(kept, weights / 0.8, 0).astype(v.dtype) @ v


@case(*[(2, 96, 32)] * 3, kernels=5)
def softmax_by_hand(q, k, v):
    scores = causally(q @ k.mT / 6)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


@case(*[(2, 70, 32)] * 3)
def returned_weights(q, k, v):
    weights = nn.softmax(k @ q.mT / 6, axis=-2)
    return jnp.einsum("hkq,hkd->hdq", weights, v), lax.stop_gradient(weights)


@case(*[(2, 70, 32)] * 3, kernels=5)
def through_log_softmax(q, k, v):
    return jnp.exp(nn.log_softmax(causally((q @ k.mT).astype(F32) / 6))).astype(v.dtype) @ v


@case(*[(4, 70, 32)] * 3)
def reshaped_scores(q, k, v):
    scores = (q @ k.mT / 6).reshape(2, 2, 70, 70)
    return nn.softmax(scores, where=jnp.tril(jnp.ones((70, 70), bool))).reshape(4, 70, 70) @ v


@case((3, 70, 32), (70, 32), (70, 3, 32))
def mapped(q, k, v):
    return ofx.vmap(lambda *xs: attend(*xs, causally), (0, None, 1))(q, k, v)


@case(*[(2, 150, 32)] * 3)
def in_base_two(q, k, v):
    scores = causally(jnp.matmul(q, k.mT, preferred_element_type=F32) / 4)
    weights = jnp.exp2(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    return (weights / weights.sum(-1, keepdims=True)).astype(v.dtype) @ v


@case(*[(2, 96, 32)] * 3, kernels=4)
def checkpointed(q, k, v):
    return ofx.checkpoint(lambda *xs: attend(*xs, causally))(q, k, v)


@case((2, 96, 32), (2, 2, 96, 32), kernels=4)
def scanned(x, keys):
    return lax.scan(lambda x, k: (x + attend(x, k, x, causally), None), x, keys)[0]


@case(*[(2, 70, 32)] * 3, dtype=F16, kernels=7)
def second_derivative(q, k, v):
    return ofx.grad(lambda q: jnp.sin(attend(q, k, v, causally)).sum())(q)


def convolve(x, w, strides=(1, 1), padding="SAME", layout=("NHWC", "HWIO", "NHWC"), **options):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout, **options)


@case((3, 20, 19, 64), (3, 3, 64, 64))
def convolution(x, w):
    return convolve(x, w)


@case((2, 3, 30, 16), (1, 5, 16, 8))
def convolution_transposed(x, w):
    return convolve(x, w, padding=[(0, 0), (3, 5)], lhs_dilation=(1, 2), rhs_dilation=(1, 2))


@case((2, 15, 17, 3), (5, 4, 3, 20), dtype=F16)
def convolution_of_images(x, w):
    return convolve(x, w, (2, 2))


@case((4, 40, 40, 3), (5, 5, 3, 16))
def convolution_of_larger_images(x, w):
    return convolve(x, w)


@case((2, 16, 12, 11), (136, 16, 3, 2))
def convolution_channels_first(x, w):
    return convolve(x, w, (2, 1), [(0, 2), (-1, 1)], None, rhs_dilation=(1, 2))


@case((2, 9, 9, 48), (3, 3, 24, 32), dtype=F32)
def convolution_in_groups(x, w):
    return convolve(x, w, feature_group_count=2)


def random_case(seed):
    rng = random.Random(seed)
    return (random_convolution if seed % 3 == 0 else random_attention)(rng, rng.choice([BF16, BF16, F16, F32]))


def random_attention(rng, dtype):
    heads, queries, keys = rng.choice([1, 2, 3]), rng.randrange(16, 200), rng.randrange(16, 200)
    depth, width = (rng.choice([16, 32, 44, 48, 64, 80, 96, 128]) for _ in range(2))
    reach, fill, kinds = (
        rng.randrange(-20, 90),
        rng.choice([-1e30, -1e4, -jnp.inf]),
        rng.sample(range(6), rng.randrange(4)),
    )

    def adjust(scores):
        i, j = positions(scores)
        for kind in kinds:
            scores = [
                lambda x: jnp.where(j <= i + reach, x, fill),
                lambda x: jnp.where(i - j > reach + 40, fill, x),
                lambda x: jnp.where(np.arange(keys) < np.arange(1, heads + 1)[:, None, None] * 50, x, fill),
                lambda x: x + pattern((queries, keys), 13),
                lambda x: x * 0.7 - pattern((heads, 1, keys), 11),
                lambda x: x + jnp.where(i // 70 == j // 70, 0, -jnp.inf),
            ][kind](scores)
        return scores

    def function(q, k, v):
        return attend(q, k, v, adjust)

    transform = rng.choice([lambda f: f, ofx.jit, ofx.checkpoint])
    return Case(transform(function), [(heads, queries, depth), (heads, keys, depth), (heads, keys, width)], dtype, 3)


def random_convolution(rng, dtype):
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2])
    inputs, outputs = (rng.choice([8, 10, 16, 24, 33, 64]) for _ in range(2))
    window, strides, dilations = ([rng.randint(1, most) for _ in range(rank)] for most in (3, 2, 2))
    padding = [(rng.randrange(1, 3), rng.randrange(-1, 3)) for _ in range(rank)]
    space = [rng.randrange(6, [200, 20, 8][rank - 1]) for _ in range(rank)]
    letters = "DHW"[-rank:]
    layout = f"N{letters}C", f"{letters}IO", f"N{letters}C"
    options = {"rhs_dilation": dilations, "feature_group_count": groups}
    shapes = [(2, *space, inputs * groups), (*window, inputs, outputs * groups)]
    return Case(lambda x, w: convolve(x, w, strides, padding, layout, **options), shapes, dtype, 3)
