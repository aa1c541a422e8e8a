"""Loops and branches that the host does not wait for. Without a card, only the choice of them is tested."""

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.backends.gpu.codegen.entry import render_launch
from ofx.backends.gpu.gating import Gating
from ofx.compiler.planning.plan import Branch, Copy, Launch, Product, While, walk
from tests.backends.gpu import control_programs as programs
from tests.compiler.interpreted import CARDS, plan_of, target_for


@pytest.mark.parametrize("program", programs.PROGRAMS)
def test_a_loop_stops_after_any_number_of_iterations(program):
    programs.check(program, [0, 1, 2, 3] if program is programs.multiplying else [0, 1, 2, 5, 12, 0, 3])


def gated(function, *arguments):
    """For each loop of unknown length and each branch, whether it has gates."""

    def render(step):
        return render_launch(step.calls, CARDS["sm_90"], False) if isinstance(step, Launch) else None

    steps = plan_of(function, *arguments).steps
    gating = Gating(steps, target_for("sm_90").machine, render)
    return [step in gating for step in walk(steps) if isinstance(step, While | Branch)]


def test_a_loop_that_would_copy_a_large_carry_alternates_between_two_buffers():
    [loop] = [step for step in plan_of(programs.shifting, programs.X, np.int32(0)).steps if isinstance(step, While)]
    *first, branch = loop.body
    steps = [*first, *branch.branches[1]]
    assert not [step for step in steps if isinstance(step, Copy) and step.source.nbytes > 4]
    assert gated(programs.shifting, programs.X, np.int32(0)) == [True, True]


def test_the_host_waits_where_skipping_would_take_longer():
    def rarely(x, stop):
        return lax.cond(stop > 0, jnp.sin, jnp.cos, x)

    assert gated(rarely, ofx.ShapeDtypeStruct((2**20,), "float32"), np.int32(0)) == [True]
    assert gated(rarely, ofx.ShapeDtypeStruct((2**29,), "float32"), np.int32(0)) == [False]


def test_the_host_waits_for_a_callback():
    def noisy(x, stop):
        return lax.cond(stop > 0, lambda: ofx.debug.print("{}", x), lambda: None)

    assert gated(noisy, programs.X, np.int32(0)) == [False]


@pytest.mark.parametrize("writes_the_carry", [False, True])
def test_the_library_runs_behind_a_closed_gate_only_if_it_writes_no_carry(writes_the_carry):
    def loop(w, x, stop):
        def step(i, state):
            total, factor = state
            return (factor @ w if writes_the_carry else total + factor @ w), factor + 1

        return programs.until((x, w), stop, step)

    arguments = *[ofx.ShapeDtypeStruct((512, 512), "float64")] * 2, np.int32(0)
    assert any(isinstance(step, Product) for step in walk(plan_of(loop, *arguments).steps))
    assert gated(loop, *arguments) == [not writes_the_carry]
