"""Compiling changes no NaN, infinity or signed zero, and takes constants and empty arrays anywhere."""

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.core.tracing.array import type_of
from ofx.core.tracing.staging import stage
from tests.compiler.corner_programs import assert_identical, corner_case
from tests.compiler.random_programs import seeds


@pytest.mark.parametrize("seed", seeds(100))
def test_compiled_code_equals_the_interpreter_in_corners(seed):
    function, arrays = corner_case(seed)
    program, captured = stage(lambda *xs: function(list(xs)), [type_of(x) for x in arrays])
    expected = program.interpret(*map(np.asarray, captured), *arrays)
    results = ofx.jit(function, donate_argnums=(0,) * (seed % 2))([ofx.device_put(x) for x in arrays])
    for got, want in zip(results, expected, strict=True):
        assert_identical(np.asarray(got), want)


def test_a_constant_may_be_reshaped_into_a_result():
    assert ofx.jit(lambda: jnp.float32(7).reshape(1, 1))().tolist() == [[7]]
    assert ofx.jit(lambda x: x.sum(0, keepdims=True))(jnp.zeros(0)).tolist() == [0]


def test_a_quotient_of_zeros_that_is_not_selected_leaves_no_nan():
    def f(x):
        for size in 1, 2:
            x = jnp.append(x / (size - lax.iota(np.float32, size)), 0.0)
        return x

    assert ofx.jit(f)(jnp.array([8.0])).tolist() == [4, 0, 0]


@pytest.mark.parametrize("terms", [1, 3, 20, 100])
def test_a_sum_of_negative_zeros_is_positive_zero(terms):
    def in_a_loop(x):
        return lax.scan(lambda *carry_and_row: (carry_and_row[1].sum(), None), 1.0, jnp.stack([x, x, x]))[0]

    for function in jnp.sum, lambda x: x @ jnp.ones(terms), in_a_loop:
        assert not np.signbit(ofx.jit(function)(jnp.full(terms, -0.0)))


def test_parameters_that_are_equal_but_not_the_same_are_kept_apart():
    class Reciprocal(ofx.extend.Primitive):
        def infer(self, x, *, of):
            return x

        def compute(self, x, *, of):
            return x / of[0]

    reciprocal = Reciprocal("reciprocal")
    both = ofx.jit(lambda x: [reciprocal.bind(x, of=(zero,)) for zero in (0.0, -0.0)])
    assert both(np.float32(1)) == [np.inf, -np.inf]
