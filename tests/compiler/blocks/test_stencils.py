"""Temporal blocking gives the bits of the plain loop: in the interpreter, and on the default device."""

from functools import partial

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import compiler, lax
from ofx.compiler.blocks import loops, patches, temporal
from ofx.compiler.planning.plan import count_launches
from ofx.kernel.tile_ir import BlockProgram
from tests.compiler.blocks import stencil_programs as programs
from tests.compiler.interpreted import nests, plan_of, run_plan, staged, target_for
from tests.compiler.random_programs import seeds


def unsuited(*_):
    raise loops.Unsuited("")


def compare(function, arguments, card, seed, monkeypatch):
    """Runs the loop plainly, and then with a patch that is drawn from those that the cost model weighs."""
    program, given = staged(function, *arguments)
    chosen = []

    def choose(stages, count, target):
        options = [patch for patch, _ in patches.candidates(stages, count, target)]
        few = sorted(options, key=lambda patch: patch.blocks * -(-count // patch.steps))[: len(options) // 4 + 1]
        chosen.append(few[np.random.default_rng(seed).integers(len(few))])
        return chosen[0], 0.0

    def run():
        if card:
            return run_plan(compiler.lower(program, target_for(card)), given, program.output_types)
        device = ofx.devices()[0]
        made = device.backend.compile(program, device)(*[device.backend.upload(x, device) for x in given])
        return [device.backend.download(*pair) for pair in zip(made, program.output_types)]

    monkeypatch.setattr(compiler, "cached", lambda key, build: build())
    monkeypatch.setattr(loops, "in_blocks", unsuited)
    monkeypatch.setattr(
        loops, "may_be_a_stencil", lambda params, _: temporal.may_be_a_stencil(params, target_for("sm_90"))
    )
    monkeypatch.setattr(temporal, "choose_patch", choose)
    monkeypatch.setattr(loops, "plain_time", lambda *_: 0.0)
    wanted = run()
    monkeypatch.setattr(loops, "plain_time", lambda *_: 1.0)
    for got, want in zip(run(), wanted, strict=True):
        assert np.isfinite(want.astype(np.float64)).all()
        np.testing.assert_array_equal(got.reshape(-1).view(np.uint8), want.reshape(-1).view(np.uint8), str(chosen))
    assert chosen


@pytest.mark.parametrize(
    ("program", "card"),
    [*((each, None) for each in programs.WRITTEN), (programs.convolved, "gfx942"), (programs.maxwell, "sm_90")],
)
def test_a_written_stencil_keeps_its_bits(program, card, monkeypatch):
    u = np.random.default_rng(0).random((75, 141), np.float32)
    compare(partial(program, 7), [u], card, 0, monkeypatch)


@pytest.mark.parametrize("card", [None, "gfx942"])
@pytest.mark.parametrize("seed", seeds(2))
def test_a_drawn_stencil_keeps_its_bits(seed, card, monkeypatch):
    compare(*programs.drawn(seed), card, seed, monkeypatch)


@pytest.mark.parametrize("steps", [39, 40, 42])
def test_a_long_loop_of_patches_knows_its_step(steps, monkeypatch):
    candidates = patches.candidates
    monkeypatch.setattr(patches, "candidates", lambda *given: [x for x in candidates(*given) if x[0].steps == 2])
    compare(
        partial(programs.waves, steps), [np.random.default_rng(0).random((70, 70), np.float32)], None, 0, monkeypatch
    )


def test_a_large_grid_takes_several_steps_for_each_launch():
    plan = plan_of(partial(programs.heat, 60), ofx.ShapeDtypeStruct((4000, 4001), "float32"))
    assert nests(plan, BlockProgram) and count_launches(plan.steps) <= 15
    assert plan.arena_bytes < 1.01 * plan.result_bytes[0] and not plan.notes


@pytest.mark.parametrize(
    "step",
    [
        lambda u: u + u.T,
        lambda u: u + u[::-1],
        lambda u: u + jnp.roll(u, 100, 0),
        lambda u: jnp.roll(u, 1, 0) + u[3],
        lambda u: jnp.roll(u, 1, 0) - u.mean(),
        lambda u: u.ravel().at[1:].add(u.ravel()[:-1]).reshape(u.shape),
    ],
)
def test_a_step_that_reads_from_afar_is_no_stencil(step, monkeypatch):
    weighed = []
    monkeypatch.setattr(temporal, "choose_patch", lambda *given: weighed.append(given))
    for each in step, lambda u: u + jnp.roll(u, 1, 0):
        plan_of(partial(lax.fori_loop, 0, 9, lambda _, u, f=each: f(u)), ofx.ShapeDtypeStruct((4000, 4000), "float32"))
    assert len(weighed) == 1
