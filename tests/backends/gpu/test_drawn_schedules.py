"""Whichever schedule the cost model chooses, the result is the same."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import ofx
from tests.backends.gpu.drawn_schedules import drawn_schedules
from tests.backends.gpu.test_schedules import CASES, LARGE, assert_agree, inputs, on_a_gpu, on_cpu
from tests.compiler.interpreted import check
from tests.compiler.random_programs import seeds
from tests.compiler.tile_programs import random_convolution, random_product


@on_a_gpu
@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("name", [name for name in CASES if name not in LARGE])
def test_any_layout_of_a_plain_kernel_agrees_with_the_cpu(name, seed):
    function, *specs = CASES[name]
    arguments = inputs(specs)
    with drawn_schedules(f"{name} {seed}"):
        got = ofx.jit(lambda *xs: function(*xs))(*arguments)
    assert_agree(got, on_cpu(function, *arguments))


@on_a_gpu
@pytest.mark.parametrize("seed", seeds(48))
def test_any_staging_is_exact(seed):
    with drawn_schedules(seed):
        check(*(random_product(2 * seed + 1) if seed % 4 else random_convolution(seed)))


@pytest.mark.parametrize("seed", seeds(6))
def test_any_staging_compiles_for_hopper(seed):
    pytest.importorskip("cuda.bindings.nvrtc")
    function, arguments = random_product(2 * seed + 1)
    with drawn_schedules(seed):
        kernels = ofx.explain(function, target="sm_90")(*arguments).kernels
    assert all(kernel.binary[:4] == b"\x7fELF" for kernel in kernels)


@on_a_gpu
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("function", "exact"), [(ofx.lax.exp, np.exp), (ofx.lax.erfc, scipy.special.erfc)])
def test_quick_functions_of_narrow_floats_are_nearly_always_correctly_rounded(function, exact, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    got = np.asarray(ofx.jit(function)(x), np.float64)
    with np.errstate(all="ignore"):
        want = exact(x.astype(np.float64)).astype(dtype).astype(np.float64)
    limits = ml_dtypes.finfo(dtype)
    np.testing.assert_allclose(got, want, rtol=float(limits.eps), atol=float(limits.smallest_subnormal))
    assert np.mean((got != want) & ~np.isnan(want)) < 1e-3
