"""Arrays whose rows are much shorter than a vector, and reductions that have neighbouring columns in its lanes."""

import random
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ofx
import ofx.numpy as jnp
from ofx import compiler, nn
from ofx.backends.cpu import compiled_module
from ofx.backends.cpu.codegen import pieces
from ofx.backends.cpu.codegen.lanes import choose_lanes
from ofx.backends.cpu.codegen.schedule import schedule
from ofx.backends.cpu.runtime import executable
from tests.backends.cpu.harness import call_fenced, normal
from tests.backends.cpu.test_contraction import integers

MOVES = [
    lambda xp, x: xp.concatenate([x, -x, xp.flip(x, -2)], -2),
    lambda xp, x: xp.concatenate([x, -x, xp.flip(x, -1)], -1),
    lambda xp, x: xp.flip(x, (-1, -2)),
    lambda xp, x: xp.roll(x, 1, -1) - x,
    lambda xp, x: xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 2)]),
    lambda xp, x: xp.pad(x, 1),
    lambda xp, x: xp.concatenate([x[..., 1:], x[..., :1] > 0], -1),
    lambda xp, x: x * x[..., :1] + x[..., :1, :],
    lambda xp, x: xp.repeat(x, 2, -1)[..., 1:, :],
    lambda xp, x: x[..., ::2] + xp.arange(x.shape[-2]).astype(x.dtype)[:, None],
]


def run(function, *arguments):
    program = ofx.make_jaxpr(function)(*arguments)
    plan = compiler.lower(program, replace(compiled_module.target(), busy_rows=8))
    return call_fenced(executable.load(compiled_module.assemble(plan), program.output_types), arguments)[0], plan


@pytest.mark.parametrize("seed", range(30))
def test_short_rows_are_moved_as_numpy_moves_them(seed, monkeypatch):
    monkeypatch.setattr(pieces, "_SAVING", 0)
    draw = random.Random(seed)
    shape = *draw.choice([(), (3,)]), draw.choice([5, 64, 211]), draw.choice([2, 3, 4, 5, 7, 12])
    x = integers(*shape, dtype=draw.choice([np.int8, np.int8, np.int16, np.float32]), low=-99, high=99)
    first, second = MOVES[seed % len(MOVES)], draw.choice([*MOVES, *[lambda xp, x: x] * 8])
    assert_array_equal(run(lambda x: second(jnp, first(jnp, x)), x)[0], second(np, first(np, x)))


@pytest.mark.parametrize("move", MOVES[:3])
def test_short_rows_of_bytes_take_at_most_an_instruction_for_each(move):
    result, plan = run(lambda x: move(jnp, x), integers(100_003, 3, dtype=np.int8))
    parts = [part for step in plan.steps for call in step.calls for part in pieces.pieces(call.kernel, 1)]
    assert sum(choose_lanes(part)[1] for part in parts) <= result.size


@pytest.mark.parametrize("shape, axis", [((5, 62, 33, 7), 1), ((130, 4099), 0)])
def test_a_softmax_over_a_leading_axis_is_one_kernel(shape, axis):
    x = normal(*shape)
    result, plan = run(lambda x: nn.softmax(x, axis), x)
    assert_allclose(result, np.exp(x) / np.exp(x).sum(axis, keepdims=True), 1e-5)
    assert len(plan.steps) == 1


@pytest.mark.parametrize("width, units", [(100, 1), (1024, 4)])
def test_threads_take_long_parts_of_a_scatters_rows(width, units):
    table, rows, x = integers(3, width), integers(500, dtype=np.int32, low=0, high=3), integers(500, width)
    result, plan = run(lambda table, rows, x: table.at[rows].add(x), table, rows, x)
    assert_array_equal(result, table + np.eye(3)[rows].T @ x)
    assert schedule(plan.steps[-1].calls[0].kernel).units == units


@pytest.mark.parametrize("seed", range(16))
def test_pieces_that_take_turns_write_everything(seed, monkeypatch):
    for name, value in {"_SAVING": 0, "_UNCACHED_BYTES": 256, "_TURN_BYTES": 256}.items():
        monkeypatch.setattr(pieces, name, value)
    draw = random.Random(seed)
    x, axis = integers(draw.choice([3, 9]), draw.choice([7, 40]), draw.choice([37, 64, 130])), seed % 3
    cuts = [slice(draw.choice([0, 1, 2]) if seed % 4 else 0, None) for _ in range(3)]

    def joined(xp, x):
        return xp.concatenate(
            [y[(slice(None),) * axis + (cut,)] for y, cut in zip((x, -x, xp.flip(x, axis)), cuts)], axis
        )

    assert_array_equal(run(lambda x: joined(jnp, x), x)[0], joined(np, x))


@pytest.mark.parametrize("lengths, schedules", [((48, 48), 1), ((48, 32), 2)])
def test_a_large_concatenation_goes_through_memory_once(lengths, schedules):
    x = integers(9000, 48)
    result, plan = run(lambda x: jnp.hstack([x[:, : lengths[0]], -x[:, : lengths[1]]]), x)
    assert_array_equal(result, np.hstack([x[:, : lengths[0]], -x[:, : lengths[1]]]))
    (sweep,) = pieces.sweeps(plan.steps[0].calls[0].kernel, 100)
    assert len(sweep.schedules) == schedules


@pytest.mark.parametrize("mode", ["wrap", "symmetric", "reflect", "edge", "constant"])
@pytest.mark.parametrize("shape, widths", [((90, 16), [(0, 0), (1, 1)]), ((21, 451), [(1, 2), (3, 1)])])
def test_short_and_long_rows_are_padded_as_numpy_pads_them(shape, widths, mode, monkeypatch):
    monkeypatch.setattr(pieces, "_SAVING", 0 if shape[1] == 16 else 10**9)
    x = normal(*shape)
    assert_array_equal(run(lambda x: jnp.pad(x, widths, mode), x)[0], np.pad(x, widths, mode))


def test_products_of_bytes_that_do_not_fill_a_register_compile():
    x, move = integers(50_000, 17, dtype=np.int8), MOVES[7]
    assert_array_equal(run(lambda x: move(jnp, move(jnp, x)), x)[0], move(np, move(np, x)))
