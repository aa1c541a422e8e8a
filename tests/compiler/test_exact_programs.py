"""Random programs of operations that round the same way in any order: compiled code must match bit for bit."""

import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.tracing.array import type_of
from ofx.core.tracing.staging import stage
from tests.compiler import random_programs as programs

DTYPES = [dtypes.bool_, *dtypes.SIGNED, *dtypes.UNSIGNED, *dtypes.FLOATS, dtypes.complex64]
MOVES = [programs.transpose, programs.reshape, programs.sliced, programs.concatenate, programs.dynamic]


def combine(b, x):
    y = b.like([b.rng.choice([1, size, size]) for size in x.shape])
    choices = [jnp.add, lambda x, y: jnp.where(x == y, y, x[::-1] if x.ndim else x)]
    if x.dtype.kind != "c":
        choices += [jnp.multiply, jnp.maximum, jnp.minimum, lambda x, y: jnp.where(x < y, x + y, x)]
    if x.dtype.kind in "iu":
        choices += [jnp.subtract, jnp.bitwise_xor, jnp.floor_divide, jnp.remainder, jnp.right_shift]
    return b.rng.choice(choices)(x, y)


def reduce(b, x):
    axes = tuple(axis for axis in range(x.ndim) if b.rng.random() < 0.5)
    if x.dtype.kind != "c":
        function = b.rng.choice([jnp.max, jnp.min] + [jnp.sum, jnp.prod] * (x.dtype.kind in "iu"))
        return function(x, axes, keepdims=b.rng.random() < 0.5).astype(x.dtype)


def scatter(b, x):
    if x.ndim and x.dtype.kind != "c":
        rows = b.integers((7,), -1, x.shape[0] + 1)
        method = b.rng.choice(["max", "min"] + ["add", "multiply"] * (x.dtype.kind in "iu"))
        return getattr(x.at[rows], method)(b.like((7, *x.shape[1:])))


def by_way_of_another_dtype(b, x):
    if x.dtype.kind != "c":
        return x.astype(b.rng.choice(DTYPES)).astype(x.dtype)


def rank(b, x):
    if x.ndim and x.dtype.kind != "c" and x.size < 5000:
        axis = b.axis(x)
        return jnp.sort(x, axis) if b.rng.random() < 0.3 else jnp.argmax(x, axis).astype(x.dtype)


def loop(b, x):
    y = b.like(x.shape)
    return lax.scan(lambda pair, _: ((pair[1], pair[0] + y), pair[0]), (x, y), None, 3)[1]


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("seed", programs.seeds(70))
def test_compiled_code_equals_the_interpreter_exactly(seed):
    dtype, rng = DTYPES[seed % len(DTYPES)], random.Random(seed)
    steps = [*MOVES, combine, combine, combine, reduce, reduce, scatter, by_way_of_another_dtype, rank, loop]
    values = [np.random.default_rng(seed).normal(0, 40, programs.random_shape(rng)) for _ in range(2)]
    arrays = [jnp.asarray(x + 1j * x.T.reshape(x.shape) if dtype.kind == "c" else x).astype(dtype) for x in values]

    def function(*xs):
        return programs.Builder(seed, xs).run(12, steps).pool[-3:]

    program, captured = stage(function, [type_of(x) for x in arrays])
    expected = program.interpret(*map(np.asarray, (*captured, *arrays)))
    for got, want in zip(ofx.jit(function)(*arrays), expected, strict=True):
        assert got.dtype == want.dtype == dtype
        wide = dtypes.accumulator(dtype)
        np.testing.assert_array_equal(np.asarray(got).astype(wide), want.astype(wide), strict=True)
