"""Loops that fill an array row by row."""

import functools
import tracemalloc

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.compiler.passes import stack_margins
from ofx.compiler.passes.counters import counters_of
from ofx.compiler.passes.row_loops import with_rows_stacked
from ofx.compiler.passes.simplify import simplify
from ofx.compiler.planning.plan import count_launches
from ofx.kernel.tile_ir import BlockProgram
from tests.compiler.interpreted import check, nests, plan_of, staged


def random_loop(rng, extent):
    """Near misses too: rows that wrap round, fall outside, repeat, or are read before and after they are written."""
    axis, direction = rng.integers(2), rng.choice([1, 1, 1, -1, -1, 2, 0])
    first, count = int(rng.integers(-1, 4)), int(extent - rng.integers(0, 7))
    reads, written = rng.integers(-3, 2, 3) * (direction or 1), rng.choice([0, 0, 0, 0, 0, 1], 2)
    part = [slice(None), slice(1, None), slice(2, 3)][rng.integers(3)]
    kind, is_twice, reverse = rng.integers(3), rng.integers(2), bool(rng.integers(2))

    def at(row, part=slice(None)):
        return (part, row) if axis else (row, part)

    def step(i, state):
        x, total = state
        t = (extent - 1 if direction < 0 else 0) + i * int(direction)
        x = x.at[at(t + written[0], part)].add((x[at(t + reads[0], part)] - x[at(t + reads[1])][part]) % 7)
        after = x.at[at(t + written[1])].set(x[at(t + reads[2])] + x[at(0)] % 3) if is_twice else x
        return after, total + x[at(t)].sum() - after[at(t + reads[0])].max()

    def loop(x):
        start = x.T if axis else x, jnp.int32(0)
        if kind == 0:
            return lax.fori_loop(first, count, step, start)
        steps = jnp.arange(first, count)[:: 1 if kind == 1 else -1]
        return lax.scan(lambda state, i: (step(i, state), state[1]), start, steps, reverse=reverse)

    return loop


@pytest.mark.parametrize("seed", range(40))
def test_random_loops_agree_with_the_interpreter(seed, monkeypatch):
    monkeypatch.setattr(stack_margins, "_FEWEST_BYTES", 1)
    rng = np.random.default_rng(seed)
    check(random_loop(rng, 14), [rng.integers(-9, 9, (14, 5), np.int32)], "small" if seed % 4 == 0 else None)


def recurrence(x):
    return lax.fori_loop(2, len(x), lambda t, x: x.at[t].add(x[t - 1] - x[t - 2] / 2), x)


def back_substitution(x):
    def solve(x):
        return lax.scan(lambda x, t: (x.at[t].set(x[t] - x[t + 1] / 3), None), x, jnp.arange(len(x) - 2, -1, -1))[0]

    return ofx.vmap(solve)(x.T)


@pytest.mark.parametrize("loop", [recurrence, back_substitution])
def test_such_a_loop_is_one_kernel(loop):
    assert count_launches(plan_of(loop, ofx.ShapeDtypeStruct((300, 100_000), np.float32)).steps) <= 4
    check(loop, [np.random.default_rng(0).standard_normal((30, 7), np.float32)], tolerance=1e-5)


def trajectory(x):
    states = lax.scan(lambda state, force: (state * 2 % 5 + force,) * 2, x[0], x)[1]
    return jnp.concatenate([x[:1], states, x[-1:]])


def upwards(x):
    return lax.fori_loop(0, len(x) - 1, lambda t, x: x.at[len(x) - 2 - t].add(x[len(x) - 1 - t] / 2), x)


@pytest.mark.parametrize("loop", [recurrence, upwards, trajectory])
def test_rows_that_are_joined_to_a_stack_cost_no_copy_of_it(loop, monkeypatch):
    plan = plan_of(loop, ofx.ShapeDtypeStruct((300, 100_000), np.float32))
    assert plan.arena_bytes < 10 * 100_000 * 4
    monkeypatch.setattr(stack_margins, "_FEWEST_BYTES", 1)
    for card in ("sm_90", None):
        check(loop, [np.random.default_rng(0).integers(-9, 9, (12, 7)).astype(np.float32)], card)


def test_an_empty_array_may_be_joined_to_a_stack(monkeypatch):
    def joined(x):
        return jnp.concatenate([x[:1], lax.scan(lambda state, row: (state + row,) * 2, x[0], x)[1], x[:0]])

    monkeypatch.setattr(stack_margins, "_FEWEST_BYTES", 1)
    check(joined, [np.random.default_rng(0).integers(-9, 9, (12, 7)).astype(np.float32)], None)


def test_columns_that_never_meet_are_left_to_threads():
    def running_sum(x):
        return lax.fori_loop(1, len(x), lambda t, x: x.at[t].add(x[t - 1]), x)

    assert not nests(plan_of(running_sum, ofx.ShapeDtypeStruct((500, 130_000), np.float32)), BlockProgram)


def test_a_loop_that_runs_in_blocks_leaves_room_too(monkeypatch):
    def rollout(x, w):
        return jnp.concatenate([x[None], lax.scan(lambda h, _: (h @ w % 3,) * 2, x, length=9)[1]])

    monkeypatch.setattr(stack_margins, "_FEWEST_BYTES", 1)
    rng = np.random.default_rng(0)
    arguments = [rng.integers(0, 3, shape).astype(np.float32) for shape in ((6, 32), (32, 32))]
    plan = plan_of(rollout, *arguments)
    assert nests(plan, BlockProgram)
    assert plan.arena_bytes < 9 * arguments[0].nbytes
    check(rollout, arguments, "sm_90")


def test_counters_are_what_the_steps_compute():
    operations = [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum, lambda a, b: -a]
    operations += [lambda a, b, test=test: jnp.where(test(a, b), a, b + 1) for test in (lax.lt, lax.ge, lax.eq, lax.ne)]
    found = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)

        def step(i, j, rng=rng):
            values = [i, j, *rng.integers(-9, 9, 2, np.int8)]
            for _ in range(8):
                values.append(operations[rng.integers(10)](*[values[at] for at in rng.integers(len(values), size=2)]))
            return i + np.int8(rng.integers(-30, 30)), values

        def loop(rng=rng, step=step):
            steps = (jnp.arange(20, dtype=np.int8) * np.int8(rng.integers(-8, 8)))[::-1][rng.integers(3) :: 3]
            return lax.scan(step, np.int8(rng.integers(-9, 9)), steps, reverse=bool(rng.integers(2)))[1]

        program = simplify(staged(loop)[0])
        (scan,) = (equation for equation in program.equations if equation.primitive.name == "scan")
        counters = counters_of(scan, {x.outputs[0]: x for x in program.equations})
        stacks, outputs = dict(zip(program.outputs, program.interpret())), scan.params["body"].outputs
        for stack, y in zip(scan.outputs, outputs):
            if stack in stacks and (counter := counters.get(y)):
                values = stacks[stack][:: -1 if scan.params["reverse"] else 1]
                assert values.tolist() == [counter.first + counter.step * i for i in range(counter.length)]
                found += 1
    assert found > 100


def test_planning_does_not_visit_every_step():
    def step(i, x):
        return x.at[i].set(x[i - 1] + functools.reduce(lambda h, k: (h ^ h >> 15) * k, range(3, 40), i))

    tracemalloc.start()
    plan_of(lambda x: lax.fori_loop(1, len(x), step, x), ofx.ShapeDtypeStruct((2**25,), np.int32))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_a_counter_of_64_bits_serves_too():
    def loop(x):
        return lax.fori_loop(jnp.asarray(2, "int64"), len(x), lambda t, x: x.at[t].add(x[t - 1] - x[t - 2**32]), x)

    def stacks(program):
        return [len(e.outputs) - e.params["num_carry"] for e in program.equations if e.primitive.name == "scan"]

    x = np.random.default_rng(0).integers(-9, 9, (14, 5), np.int32)
    assert stacks(with_rows_stacked(simplify(staged(loop, x)[0]))) == [1]
    check(loop, [x])
