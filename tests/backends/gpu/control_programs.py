"""Loops and branches over arrays that no block holds, on integers so that every result is exact."""

import numpy as np

import ofx
import ofx.numpy as jnp
from ofx import lax

SIZE = 70_001


def until(x, stop, step):
    """Applies `step` to the arrays `x` so many times, in a loop whose length the compiler cannot know."""
    return lax.while_loop(lambda state: state[0] < stop, lambda state: (state[0] + 1, step(*state)), (0, x))


def shifting(x, stop):
    return until(x, stop, lambda i, x: (jnp.roll(x, 1) + 2 * x[::-1] + i) % 1009)


def converging(x, stop):
    def step(state):
        x, _ = state
        return x - jnp.sign(jnp.roll(x, 3)), jnp.abs(x).max()

    return lax.while_loop(lambda state: state[1] > 0, step, (x * 0 + stop, stop))


def swapping(x, stop):
    return until((x.astype("int8"), jnp.ones(SIZE, "int8")), stop, lambda i, pair: pair[::-1])


def branching(x, stop):
    def step(i, x):
        def inner(x):
            return lax.cond(i % 2 == 0, jnp.cumsum, lambda x: x[::-1], x) % 1009

        return lax.switch(x.sum() % 3, [lambda x: x, inner, lambda x: x.at[i].add(1)], x + i)

    return until(x, stop, step), lax.fori_loop(0, 5, step, x), step(stop, x)


def nested(x, stop):
    def step(i, x):
        return until(
            lax.fori_loop(0, 3, lambda j, x: jnp.roll(x, 1) + x.max() % 7 + j, x), i % 3, lambda _, x: x[::-1]
        )[1]

    return until(x, stop, step)


def multiplying(x, stop):
    """The library's product cannot be skipped, so it must not write a carry behind a closed gate."""
    turn = jnp.roll(jnp.eye(512, dtype="float64"), 1, 0)
    start = jnp.resize(x, (512, 512)).astype("float64")
    last = until((start, start), stop, lambda i, pair: (turn @ pair[1], pair[1] + 1))
    return last, until(start, stop, lambda i, x: (turn @ x + i) % 7)


PROGRAMS = shifting, converging, swapping, branching, nested, multiplying
X = np.random.default_rng(0).integers(0, 9, SIZE).astype(np.int32)


def check(program, stops):
    run = ofx.jit(program)
    for stop in map(np.int32, stops):
        with ofx.default_device("cpu"), ofx.disable_jit():
            wanted = program(jnp.asarray(X), stop)
        ofx.tree.map(np.testing.assert_array_equal, run(X, stop), wanted)
