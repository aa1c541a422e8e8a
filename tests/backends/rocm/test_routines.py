"""hipFFT, hipSOLVER, callbacks and users' kernels, on an emulated card."""

import re

import pytest


def test_routines_run(emulate):
    files = ["tests/lax/linalg/test_libraries.py", "tests/test_callbacks.py"]
    # The emulated hipSOLVER has no Xgeev. Two dtypes leave out no function's signature.
    chosen = "not (eigenvectors or looped or few-complex or few-float64 or many-float or many-complex128 or printing)"
    process = emulate(["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files, "-k", chosen])
    assert int(re.findall(r"(\d+) passed", process.stdout)[-1]) >= 30


@pytest.mark.parametrize(("cards", "share"), [("gfx942", ["0", "0.5"]), ("gfx1100", ["0.5", "1"])])
def test_small_factorisations_and_fourier_transforms_run(emulate, cards, share):
    files = [f"tests/backends/gpu/test_{name}.py" for name in ("factorizations", "fourier")]
    chosen = [*files, "-k", "numpys", "-p", "tests.emulator.sample", "--share"]
    process = emulate(["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *chosen, *share], cards=cards)
    assert int(re.findall(r"(\d+) passed", process.stdout)[-1]) >= 2


def run_a_kernel_with_a_typo():
    import ofx

    kernel = ofx.extend.hip_kernel('extern "C" __global__ void fill(float* y) { *y = typo; }', "fill")
    with pytest.raises(RuntimeError, match=r"(?s)rejected the source of fill:.*typo"):
        kernel(results=ofx.ShapeDtypeStruct((), "float32"), blocks=1)


def test_a_fault_in_the_users_kernel_is_not_called_ofxs(emulate):
    emulate(run_a_kernel_with_a_typo)


def factorize_without_kernels():
    import ofx.numpy as jnp
    from ofx.scipy.linalg import solve_triangular

    for routine in (jnp.linalg.cholesky, lambda a: solve_triangular(a, a)):
        with pytest.raises(NotImplementedError, match="rocBLAS has no kernels for gfx906"):
            routine(jnp.eye(140)).block_until_ready()
    assert jnp.ones(3).sum() == 3


def test_a_card_that_rocblas_lacks_gets_an_error_and_not_a_dead_process(emulate):
    emulate(factorize_without_kernels, cards="gfx906")
