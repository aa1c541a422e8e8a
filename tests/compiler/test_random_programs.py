"""Compiled code equals the reference interpreter."""

import numpy as np
import pytest

import ofx
from ofx.core.tracing.array import type_of
from ofx.core.tracing.staging import stage
from tests.compiler.random_programs import random_case, seeds


@pytest.mark.parametrize("seed", seeds(150))
def test_compiled_code_equals_the_interpreter(seed):
    compare(seed, *random_case(seed), 1e-4)


@pytest.mark.parametrize("seed", seeds(40 if ofx.default_backend() == "gpu" else 4))
def test_compiled_attention_and_convolution_equal_the_interpreter(seed):
    # Rounding the interpreter's own factors to TensorFloat-32 moves some gradients by 1%.
    compare(seed, *random_case(seed, with_matrices=True), 2e-2 if ofx.devices()[0].backend.name == "cuda" else 5e-3)


def compare(seed, function, arrays, tolerance):
    program, captured = stage(lambda *xs: function(list(xs)), [type_of(x) for x in arrays])
    expected = program.interpret(*map(np.asarray, captured), *arrays)
    compiled = ofx.jit(function, donate_argnums=(0,) * (seed % 2))
    for _ in range(2):  # The second call may replay a graph, and finds used memory.
        results = compiled([ofx.device_put(x) for x in arrays])
        for got, want in zip(results, expected, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * (np.abs(want).max() + 0.02), equal_nan=False)
