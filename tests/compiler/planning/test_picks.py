"""Summing the one element that a label picks takes no pass over the row, and changes no bit."""

import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.kernel.loop_ir import Kernel
from ofx.kernel.rewriting import operands_if
from tests.compiler.interpreted import nests, plan_of, run_plan, staged
from tests.compiler.random_programs import seeds
from tests.compiler.tile_programs import small


def picked(x, labels):
    return jnp.where(labels[:, None] == jnp.arange(x.shape[1]), x, 0).sum(1)


def spread(x, labels):
    return jnp.where(labels[:, None] == jnp.arange(x.shape[1]), x.max(1, keepdims=True), 0)


FUNCTIONS = [
    picked,
    lambda x, labels: picked(-x, labels),
    lambda x, labels: x * picked(x - x.sum(1, keepdims=True), labels)[:, None],
    lambda x, labels: picked(x * picked(x[:, ::-1], labels)[:, None], labels + 1),
    lambda x, labels: picked(jnp.pad(x, ((0, 0), (2, 1))), labels) + x.sum(1),
    lambda x, labels: picked(x.T, labels[0] + 0 * x[0].astype(int).clip(0, 0)),
    lambda x, labels: spread(x, labels) / x.sum(1, keepdims=True),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_picks_keep_labels_out_of_range_nans_and_the_sign_of_zero(function):
    for seed in seeds(2):
        rng = random.Random(seed)
        x, labels = small(rng, (24, 7), np.float32), small(rng, (24,), np.int32, 6) + 3
        x.flat[rng.sample(range(x.size), 6)] = [np.nan, np.inf, -np.inf] * 2
        program, given = staged(function, x, labels)
        (want,) = program.interpret(*given)
        on_a_card = run_plan(plan_of(function, x, labels), given, program.output_types)[0]
        for got in (on_a_card, np.asarray(ofx.jit(function)(x, labels))):
            np.testing.assert_array_equal(got, want)
            np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def kernel_of_gradient(probabilities):
    gradient = ofx.grad(lambda x, labels: jnp.log(probabilities(ofx.nn.softmax(x), labels)).sum())
    (kernel,) = nests(plan_of(gradient, np.empty((2000, 3000), np.float32), np.empty(2000, np.int32)), Kernel)
    return kernel


def divisions_at_each_point(kernel):
    return sum(bool(operands_if(node, "div")) and not node.axes.isdisjoint(kernel.columns) for node in kernel.nodes)


def test_the_gradient_of_the_log_of_a_picked_probability_takes_three_passes():
    kernel = kernel_of_gradient(picked)
    assert (len(kernel.passes), divisions_at_each_point(kernel)) == (3, 0)


def test_the_cotangent_of_an_indexed_probability_is_divided_once_a_row():
    assert divisions_at_each_point(kernel_of_gradient(lambda p, labels: p[jnp.arange(len(p)), labels])) == 1
