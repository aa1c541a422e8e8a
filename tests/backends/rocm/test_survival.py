"""Interrupts, memory, profiles and forks on emulated cards."""

import itertools

import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from tests.backends.gpu import control_programs


def test_the_general_tests_pass(emulate):
    quick = "not (in_memory or ordered_scatters or exits or nesting or division)"
    paths = ["tests/survival", "tests/transforms/jit/test_profiling.py"]
    command = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *paths, "-k", quick]
    emulate(command, cards="gfx942,gfx942")


def cancel_a_long_loop():
    def count(x, steps):
        return lax.fori_loop(0, steps, lambda i, x: (x * 3 + i) % 1009, x)

    def interrupt(stream):
        del driver.is_idle
        raise KeyboardInterrupt

    x, run = jnp.ones((), "int32"), ofx.jit(count, static_argnums=1)
    endless, driver = run.lower(x, 2**31 - 1).compile(), ofx.devices()[0].backend.driver
    # The card starts its work at the first wait, so that is where Ctrl-C has to come.
    driver.is_idle = interrupt
    with pytest.raises(KeyboardInterrupt):
        endless(x)
    wanted, steps = 1, 1_500_001
    for i in range(steps):
        wanted = (wanted * 3 + i) % 1009
    assert "*cancelled" in ofx.explain(run)(x, steps).kernels[-1].source
    assert run(x, steps) == wanted


def test_a_cancelled_kernel_ends_and_the_next_runs_in_full(emulate):
    assert "emulator:" not in emulate(cancel_a_long_loop, timeout=120).stderr


def factorise():
    from tests.emulator import libhipsolver

    assert jnp.linalg.cholesky(4 * jnp.eye(140))[0, 0] == 2
    assert [handle.mode.name for handle in libhipsolver.handles.values()] == ["HIPSOLVER_DETERMINISTIC_RESULTS"]


def test_the_solver_is_asked_for_results_that_repeat(emulate):
    emulate(factorise)


@pytest.mark.parametrize(("cards", "graphs"), [("gfx942", "1"), ("gfx1100", "0")])
def test_gated_loops_and_branches_agree_with_python(emulate, cards, graphs):
    command = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/backends/gpu/test_gating.py"]
    emulate([*command, "-k", "stops"], cards=cards, variables={"OFX_GRAPHS": graphs})


def interrupt_a_loop_that_never_ends():
    def interrupt(event):
        if next(looks) == 20:
            del driver.has_passed
            raise KeyboardInterrupt
        return has_passed(event)

    run, x = ofx.jit(control_programs.shifting), jnp.asarray(control_programs.X)
    driver, looks = ofx.devices()[0].backend.driver, itertools.count()
    # The loop must not read its flag by a copy, which would wait for the stream.
    has_passed, driver.has_passed, driver.copy_to_host = driver.has_passed, interrupt, None
    with pytest.raises(KeyboardInterrupt):
        run(x, 2**31 - 1)
    del driver.copy_to_host
    control_programs.check(control_programs.shifting, [3])


def test_a_loop_that_is_queued_ahead_can_be_interrupted(emulate):
    assert "emulator:" not in emulate(interrupt_a_loop_that_never_ends).stderr
