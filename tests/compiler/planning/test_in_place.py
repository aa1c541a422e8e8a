"""A loop that reads or writes a few rows at each step touches only those, and so does its gradient."""

import math
import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.compiler.planning.plan import Copy, Launch, Repeat, While, walk
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.staging import stage_closed
from ofx.lax.control import loops
from tests.compiler.planning.test_plans import plan_of
from tests.compiler.random_programs import seeds

ROWS, WIDTH, STEPS = 640, 8, 6
# On a CPU the last update of a row wins. On a GPU any may, so there they are made equal.
ALIKE = 1 if ofx.default_backend() == "cpu" else 2


def loop(step):
    return lambda x: lax.fori_loop(0, STEPS, step, x)


def open_loop(step):
    """The count depends on data."""
    return lambda x: lax.fori_loop(0, STEPS + (x.ravel()[0] > 9), step, x)


def total(term, repeat=lax.fori_loop):
    return lambda x: repeat(0, STEPS, lambda i, so_far: so_far + jnp.sin(term(i, x)).sum(), 0.0)


def open_repeat(start, stop, step, first):
    # The compiler would count the steps of a loop that tested with <.
    return lax.while_loop(lambda s: s[0] != stop, lambda s: (s[0] + 1, step(*s)), (start, first))[1]


def recurrence(i, x):
    return x.at[i + 1].set(jnp.sin(x[i]) + x[i + 2])


def read_after_update(i, x):
    updated = x.at[i].set(1.0)
    return updated.at[i + 1].add(x[i])


def swap(i, x):
    return x.at[i].set(x[2 * i + 1]).at[2 * i + 1].set(x[i])


def several_fields(x):
    def step(i, fields):
        a, b, c = fields
        return a.at[i + 1].set(b[i] * c[i]), b.at[i + 1].set(a[i] + c[i + 1]), c.at[i + 1].set(a[i + 1] - b[i + 1])

    return sum(lax.fori_loop(0, STEPS, step, (x, 2 * x, 3 * x)))


def layered_cache(x):
    def step(i, cache):
        for layer in range(2):
            cache = cache.at[layer, i].set(jnp.tanh(cache[1 - layer, i]))
        return cache

    return lax.fori_loop(0, STEPS, step, x.reshape(2, -1, WIDTH))


def mapped(function):
    return lambda x: ofx.vmap(function)(x.reshape(2, -1, WIDTH))


def own_row(i, x):
    return i + (x[0, 0] > 0)


PROGRAMS = {
    "recurrence": loop(recurrence),
    "open recurrence": open_loop(recurrence),
    "nested": loop(lambda i, x: lax.fori_loop(0, 4, lambda j, x: x.at[4 * i + j].add(x[j]), x)),
    "nested and read": loop(lambda i, x: lax.fori_loop(0, 4, lambda j, y: y.at[4 * i + j].add(1.0), x).at[i].add(x[1])),
    "cond": loop(lambda i, x: lax.cond(i % 2 == 0, lambda x: recurrence(i, x), lambda x: x, x)),
    "cond on a closure": loop(lambda i, x: lax.cond(x[i, 0] > 0, lambda: x.at[i].set(x[0]), lambda: x.at[0].add(x[i]))),
    "loop in a cond": loop(lambda i, x: lax.cond(i % 2 == 0, loop(recurrence), lambda x: x, x)),
    "where": loop(lambda i, x: jnp.where(i % 2 == 0, recurrence(i, x), x)),
    "jit": loop(ofx.jit(recurrence)),
    "checkpoint": total(ofx.checkpoint(lambda i, x: x[i])),
    "read after update": loop(read_after_update),
    "swap": loop(swap),
    "several fields": several_fields,
    "layered cache": layered_cache,
    "scatter": loop(lambda i, x: x.at[i + jnp.arange(3) // 2].add(x[3 * i + jnp.arange(3)])),
    "scatter that sets": loop(lambda i, x: x.at[i + jnp.arange(3) // 2].set(x[3 * i + jnp.arange(3) // ALIKE])),
    "read": total(lambda i, x: x[i]),
    "open read": total(lambda i, x: x[i], open_repeat),
    "two reads": total(lambda i, x: x[i] * x[i + 1] * x[0]),
    "gather": total(lambda i, x: x[i * jnp.arange(3)]),
    "nested read": total(lambda i, x: total(lambda j, x: x[i * j])(x)),
    "read in a cond": total(lambda i, x: lax.cond(i % 2 == 0, lambda: x[i], lambda: x[0] * x[i])),
    "read of a reshape": total(lambda i, x: x.reshape(-1)[i]),
    "read of a transpose": total(lambda i, x: x.T[:, i]),
    "read of an invariant": total(lambda i, x: jnp.exp(x)[i]),
    "masked read": lambda x: jnp.where(x[0, 0] > 0, total(lambda i, x: x[i])(jnp.exp(x)), 0),
    "mapped": mapped(loop(recurrence)),
    "mapped rows": mapped(loop(lambda i, x: recurrence(own_row(i, x), x))),
    "mapped open loop": mapped(open_loop(recurrence)),
    "mapped cond": mapped(loop(lambda i, x: lax.cond(x[i, 0] > 0, lambda: recurrence(i, x), lambda: x))),
}
# The gradient of a while_loop stores whole states, and that of these two chooses between whole cotangents.
COPY_IN_REVERSE = {"open recurrence", "mapped open loop", "where", "mapped cond"}


def gradient(function):
    return ofx.grad(lambda x: jnp.sin(function(x)).sum())


def largest_step_in_a_loop(function):
    """In elements."""

    def size(step):
        if isinstance(step, Launch):
            return max(math.prod(axis.extent for axis in (*k.rows, *k.columns)) for k, _ in step.calls)
        return step.source.nbytes // 4 if isinstance(step, Copy) else 0

    steps = list(walk(plan_of(function, (10 * ROWS, WIDTH)).steps))
    repeated = [inner for step in steps if isinstance(step, Repeat | While) for inner in walk(step.body)]
    repeated += [step for step in steps if isinstance(step, Launch) and any(k.loops for k, _ in step.calls)]
    return max(map(size, repeated))


@pytest.mark.parametrize("name", PROGRAMS)
def test_steps_touch_only_their_rows(name):
    assert largest_step_in_a_loop(PROGRAMS[name]) < ROWS


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in COPY_IN_REVERSE])
def test_steps_of_the_gradient_touch_only_their_rows(name):
    assert largest_step_in_a_loop(gradient(PROGRAMS[name])) < ROWS


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients_are_right_in_place(name):
    check_values_and_gradient(PROGRAMS[name])


def check_values_and_gradient(function):
    x, direction = np.random.default_rng(0).uniform(-1, 1, (2, 2 * ROWS, WIDTH)).astype(np.float32)

    def slope(x, direction):
        value, tangent = ofx.jvp(function, (x,), (direction,))
        return value, tangent * jnp.cos(value)

    value, terms = stage_closed(slope, [ArrayType(x.shape, x.dtype)] * 2).interpret(x, direction)
    np.testing.assert_allclose(ofx.jit(function)(x), value, atol=1e-5)
    along = np.vdot(np.asarray(ofx.jit(gradient(function))(x), float), direction)
    np.testing.assert_allclose(along, terms.sum(dtype=float), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
def test_a_scatter_into_narrow_elements_does_not_widen_them_all(dtype):
    def function(x):
        return loop(lambda i, x: x.at[i + jnp.arange(3) // 2].add(1))(x.astype(dtype))

    assert largest_step_in_a_loop(function) < ROWS
    assert ofx.jit(function)(jnp.zeros((ROWS, WIDTH)))[:8, 0].tolist() == [2, 3, 3, 3, 3, 3, 1, 0]


@pytest.mark.parametrize(
    "pick", [lambda x, i: x[i], lambda x, i: x[i + (x[0, 0] > 0)], lambda x, i: x[i * jnp.arange(2)]]
)
def test_the_gradient_of_many_slices_is_added_into_one_array(pick):
    plan = plan_of(ofx.grad(lambda x: sum(jnp.sin(pick(x, i)).sum() for i in range(40))), (100, 400))
    kernels = [kernel for step in walk(plan.steps) if isinstance(step, Launch) for kernel, _ in step.calls]
    work = sum(math.prod(axis.extent for axis in (*k.rows, *k.columns)) * len(k.nodes) for k in kernels)
    assert work < 100 * 100 * 400 and plan.arena_bytes < 2 * plan.argument_bytes[0]


def random_step(seed, depth=0):
    """A function of an index and three arrays, which reads and writes their rows in any order, and may swap them."""

    def step(i, arrays):
        rng, versions = random.Random(seed), list(arrays)
        arrays = list(arrays)
        for _ in range(rng.randrange(1, 5)):
            which, inner = rng.randrange(3), random_step(rng.random(), depth + 1)
            other = random_step(rng.random(), depth + 1)
            at = rng.choice([i, i + 1, 2, i + jnp.arange(2), i + (arrays[0][i, 0] > 0)])
            row = jnp.sin(rng.choice(versions)[rng.choice([i, i + 1, 2])] + rng.choice(arrays)[at])
            match rng.randrange(8 if depth < 2 else 5):
                case 0 | 1 | 2:
                    arrays[which] = getattr(arrays[which].at[at], rng.choice(["set", "add"]))(row)
                case 3:
                    arrays[which] = jnp.where(i % 2 == 0, arrays[which].at[at].set(row), arrays[which])
                case 4:
                    rng.shuffle(arrays)
                case 5 | 6:
                    arrays = lax.cond(row.ravel()[0] > 0, inner, rng.choice([other, lambda _, xs: xs]), i, arrays)
                case 7:
                    arrays = rng.choice([lax.fori_loop, lax.fori_loop, open_repeat])(0, 2, inner, arrays)
            versions += arrays
        return arrays

    return step


@pytest.mark.parametrize("seed", seeds(4))
def test_random_updates_in_place(seed):
    def function(x):
        return jnp.stack(lax.fori_loop(0, 3, random_step(seed), [x, 2 * x, x * x]))

    check_values_and_gradient(mapped(function) if seed % 4 == 3 else function)


def attend(h, cache):
    return jnp.tanh(ofx.nn.softmax(cache @ h) @ cache)


def unrolled_layers(i, h, caches):
    for layer in range(len(caches)):
        caches = caches.at[layer, i].set(h)
        h = attend(h, caches[layer])
    return h, caches


def scanned_layers(i, h, caches):
    def layer(h, cache):
        cache = cache.at[i].set(h).at[i + 1].add(cache[0, i % 8])
        return attend(h, cache), cache

    return lax.scan(layer, h, caches, reverse=True)


def scattering_layer(i, h, cache):
    """Its updates have positions of their own, as those for the sequences of a batch do."""
    cache = cache.at[i + 512 * jnp.arange(2)].add(h).at[i + 1].set(h)
    cache = ofx.vmap(lambda row, at: row.at[at].set(h[0]))(cache, (jnp.arange(1024) + i) % 64)
    return attend(h, cache), cache


def scanned_scatters(i, h, caches):
    return lax.scan(lambda h, cache: scattering_layer(i, h, cache), h, caches)


def layers_put_back(i, h, caches):
    for layer in range(len(caches)):
        h, cache = scattering_layer(i, h, caches[layer])
        caches = caches.at[layer].set(cache)
    return h, caches


def layers_put_back_at_the_end(i, h, caches):
    changed = {}
    for layer in 2, 0, 3:
        h, changed[layer] = scattering_layer(i, h, caches[layer])
    for layer in 0, 3, 2:
        caches = caches.at[layer].set(changed[layer])
    return h, caches


def counted_layers(i, h, caches):
    def layer(number, state):
        h, cache = scattering_layer(i, state[0], state[1][number])
        return h, state[1].at[number].set(cache)

    return lax.fori_loop(0, len(caches), layer, (h, caches))


def layers_by_number(i, h, caches):
    def layer(state, number):
        h, cache = scattering_layer(i, state[0], state[1][number])
        return (h, lax.dynamic_update_index_in_dim(state[1], cache, number, 0)), None

    return lax.scan(layer, (h, caches), jnp.arange(4) ** 2 - 1)[0]


def layers_that_may_be_out_of_range(i, h, caches):
    def layer(state, number):
        h, cache = scattering_layer(i, state[0], state[1][number])
        return (h, state[1].at[number].set(cache)), None

    return lax.scan(layer, (h, caches), jnp.arange(6) ** 2 - 5)[0]


def layers_put_back_before_they_are_read(i, h, caches):
    for number in jnp.arange(3) * 3 - i:
        cache = caches[number].at[i].set(h).at[i].add(1.0)
        caches = caches.at[number].set(cache)
        h = attend(h, cache)
    return h, caches


def layers_read_before_they_are_updated(i, h, caches):
    for number in jnp.arange(3) * 3 - i:
        h, caches = attend(h, caches[number]), caches.at[number, i].set(h)
    return h, caches


def restacked_layers(i, h, caches):
    changed = []
    for cache in caches:
        h, cache = scattering_layer(i, h, cache)
        changed.append(cache)
    return h, jnp.stack(changed)


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 0, 2), (0, 1, 2), (0, 1)])
def test_slices_may_be_put_back_in_other_places(order):
    def function(x):
        changed, y = [x[at].at[at].add(1.0) for at in order], x
        for place, each in enumerate(changed):
            y = y.at[place].set(each)
        return jnp.stack(changed), y, changed[0].sum(0), x[0].sum(0)

    x = jnp.arange(3 * 600 * 8.0).reshape(3, 600, 8) % 7
    ofx.tree.map(np.testing.assert_array_equal, ofx.jit(function)(x), function(x))


def test_slices_at_computed_places_may_coincide_or_be_out_of_range():
    def function(x, a, b):
        first, second = x[a].at[jnp.array([1, 5])].add(1.0), x[b].at[2].add(2.0)
        both = lax.dynamic_update_index_in_dim(lax.dynamic_update_index_in_dim(x, first, a, 0), second, b, 0)
        beyond, _ = lax.scan(lambda y, at: (y.at[at].set(y[at].at[3].add(1.0)), None), x, jnp.arange(10) - 5)
        return both, beyond, x.at[b].set(x[b].at[4].add(3.0)), first.sum(0)

    x, compiled = jnp.arange(3 * 600 * 8.0).reshape(3, 600, 8) % 7, ofx.jit(function)
    for places in jnp.array([(0, 1), (1, 1), (7, -1), (-9, 3)]):
        with ofx.disable_jit():
            expected = function(x, *places)
        ofx.tree.map(np.testing.assert_array_equal, compiled(x, *places), expected)


def test_fields_that_are_updated_through_slices_need_no_other_memory():
    def run(e, h):
        def step(fields, _):
            e, h = fields
            h = h.at[:, :-1].add(e[:, 1:] - e[:, :-1])
            return (e.at[1:, 1:].add(h[1:, 1:] - h[1:, :-1]), h), h[7, 7]

        return lax.scan(step, (e, h), length=20)

    assert plan_of(run, (300, 300), (300, 300), donated=[0, 1]).arena_bytes < 300 * 300


@pytest.mark.parametrize(
    "layers",
    [
        unrolled_layers,
        scanned_layers,
        scanned_scatters,
        layers_put_back,
        layers_put_back_at_the_end,
        restacked_layers,
        counted_layers,
        layers_by_number,
        layers_that_may_be_out_of_range,
        layers_put_back_before_they_are_read,
        layers_read_before_they_are_updated,
    ],
)
def test_the_caches_of_layers_are_updated_where_they_lie(layers):
    def decode(h, caches):
        return lax.fori_loop(0, 3, lambda i, state: layers(i, *state), (h, caches))

    shapes = (64,), (4, 1024, 64)
    assert plan_of(decode, *shapes, donated=[1]).arena_bytes < 1024 * 64 * 4 / 2
    arguments = [np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in shapes]
    with ofx.disable_jit():
        expected = decode(*map(jnp.asarray, arguments))
    for got, want in zip(ofx.jit(decode)(*arguments), expected):
        np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("steps", [0, 3, 100])
def test_steps_of_an_open_loop_share_the_states_that_its_gradient_copies(steps, monkeypatch):
    fold_backwards, states = loops.fold_backwards, []

    def counting(loop, goes_on, advance, start, visit, total):
        def noted(state, total):
            ofx.debug.callback(lambda: states.append(None))
            return visit(state, total)

        return fold_backwards(loop, goes_on, advance, start, noted, total)

    monkeypatch.setattr(loops, "fold_backwards", counting)
    x = np.random.default_rng(0).standard_normal((4096, WIDTH), np.float32)
    found, want = (
        ofx.grad(lambda x, repeat=repeat: jnp.sin(repeat(0, steps, recurrence, x)).sum())(x)
        for repeat in (open_repeat, lax.fori_loop)
    )
    np.testing.assert_allclose(found, want, rtol=1e-4, atol=1e-5)
    assert len(states) == math.ceil(steps / 64)
