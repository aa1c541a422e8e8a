"""Generated Fourier transforms, against NumPy's in double precision."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ofx
import ofx.numpy as jnp
from ofx import compiler
from ofx.backends.cpu import compiled_module
from ofx.backends.cpu.runtime import executable
from tests.backends.cpu.harness import call_fenced


def compiled(function, x):
    """The results, and whether they needed Python."""
    program = ofx.make_jaxpr(function)(jnp.asarray(x, x.dtype))
    module = compiled_module.assemble(compiler.lower(program, compiled_module.target()))
    return call_fenced(executable.load(module, program.output_types), [x]), bool(module.routines)


def check(shape, axes, dtype, *, is_native=True):
    rng, lengths = np.random.default_rng(sum(shape)), [shape[axis] for axis in axes]
    x = (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(np.result_type(dtype, "c8"))

    def every_kind(xp, x):
        kinds = xp.fft.fftn, xp.fft.ifftn, lambda x, *where: xp.fft.rfftn(x.real, *where), xp.fft.irfftn
        return [kind(x, lengths, axes) for kind in kinds]

    results, needs_python = compiled(lambda x: every_kind(jnp, x), x)
    assert needs_python != is_native
    for got, want in zip(results, every_kind(np, x.astype("c16")), strict=True):
        assert abs(got - want).max() <= 10 * np.finfo(dtype).eps * abs(want).max()


@pytest.mark.parametrize("n, dtype", [(1, "f4"), (2, "f4"), (15, "f8"), (84, "f4"), (960, "f8"), (11 * 251, "f4")])
def test_lines_of_any_length(n, dtype):
    check((19, n), [1], dtype)
    check((2, n, 21), [1], dtype)


@pytest.mark.parametrize("shape, axes", [((3, 29, 30), [1, 2]), ((6, 5, 9, 4), [0, 2, 3]), ((12, 10, 3), [1, 0])])
def test_several_axes(shape, axes):
    check(shape, axes, "float32")


@pytest.mark.parametrize("shape, axis", [((2**15,), 0), ((3, 1155), 1), ((2, 9000, 9), 1), ((7, 2 * 5005), 1)])
def test_long_lines_and_lone_ones_are_folded(shape, axis):
    check(shape, [axis], "float32")


def test_a_large_prime_is_left_to_scipy():
    check((20, 1009), [1], "float32", is_native=False)


def test_small_integers_are_exact_and_a_nan_stays_in_its_line():
    x = np.random.default_rng(0).integers(-9, 9, (37, 4)).astype(np.float32)
    x[5, 1] = x[36, 0] = np.nan
    (result,), _ = compiled(jnp.fft.rfft, x)
    assert_array_equal(np.isnan(result).any(1), np.isnan(x).any(1))
    assert_array_equal(result[6:36], np.fft.rfft(x[6:36]))


def test_columns_are_transformed_where_they_lie():
    explained = ofx.explain(lambda x: jnp.fft.rfft(x, axis=0), "cpu")(ofx.ShapeDtypeStruct((64, 100), np.float32))
    assert "f32[1,64,100]" in explained.kernels[0].source


@pytest.mark.parametrize("n", [2, 64, 90])
def test_a_real_transform_overflows_only_where_its_result_does(n):
    x = np.zeros((19, n), np.float32)
    x[:, 0], x[3, 1] = 3e38, np.inf
    (result,), _ = compiled(jnp.fft.rfft, x)
    assert_array_equal(result[4:], np.float32(3e38))
    assert_array_equal(result[3, [0, -1]], [np.inf, -np.inf])
