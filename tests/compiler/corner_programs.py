"""Seeded random programs on what the others avoid: empty and size-one axes, constants, zeros, infinities and NaN.

Every finite value is a small multiple of a power of two, so sums are exact in any order and results can be compared
exactly, down to the sign of a zero.
"""

import math
import random

import numpy as np

import ofx
import ofx.numpy as jnp
from ofx import lax
from tests.compiler import random_programs as programs

SIZES = [0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 9]
FINITE = [0.0, 0.0, -0.0, -0.0, 1.0, -1.0, 2.0, -0.5]
SPECIAL = [np.inf, -np.inf, np.nan]


def random_shape(rng):
    return tuple(rng.choice(SIZES) for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3])))


def random_values(rng, shape):
    choices = rng.choice([FINITE, FINITE, FINITE * 2 + SPECIAL, [-0.0]])
    return np.array(rng.choices(choices, k=math.prod(shape)), np.float32).reshape(shape)


class Builder(programs.Builder):
    def like(self, shape):
        if self.rng.random() < 0.25 or not self.pool[-1].size or not (filled := [x for x in self.pool if x.size]):
            return constant(self, tuple(shape))
        return programs.Builder(self.rng.random(), filled).like(shape)

    def body(self):
        seed, outer = self.rng.random(), self.pool[-2:]

        def function(*arrays):
            inner = Builder(seed, [*outer, *arrays], self.depth + 1)
            inner.run(inner.rng.randrange(4), STEPS)
            return tuple(inner.like(x.shape) for x in arrays)

        return function

    def index(self, low, high):
        """A constant, or an integer that depends on the arguments, and so is mapped when they are."""
        number = self.rng.randrange(low, high)
        return number if self.rng.random() < 0.4 else (number + (self.pick() > 0).sum() - low) % (high - low) + low


def constant(b, shape):
    if shape and b.rng.random() < 0.5:
        return b.rng.choice([0.0, 1.0, 2.0]) - lax.broadcasted_iota(np.float32, shape, b.rng.randrange(len(shape)))
    number = b.rng.choice(FINITE * 3 + SPECIAL)
    return jnp.float32(number).reshape(shape) if math.prod(shape) == 1 else jnp.full(shape, number, np.float32)


def fresh(b, x):
    return constant(b, random_shape(b.rng))


def arithmetic(b, x):
    y = b.like(b.rng.choice([x.shape, x.shape, (), [b.rng.choice([1, size]) for size in x.shape]]))
    small = jnp.where(y > 1, 2.0, jnp.where(y < 0, -1.0, 0.0 * y))
    choices = [jnp.add, jnp.subtract, lambda x, y: x * small, lambda x, y: x / small, lambda x, y: -x]
    return b.rng.choice([*choices, lambda x, y: jnp.where(x < y, x, y), lambda x, y: jnp.abs(x)])(x, y)


def quotient_of_constants(b, x):
    return x / jnp.clip(b.rng.choice([0, 1, 2]) - lax.iota(np.int32, x.size), -2, 2).reshape(x.shape)


def total(b, x):
    return x.sum([axis for axis in range(x.ndim) if b.rng.random() < 0.6], keepdims=b.rng.random() < 0.5)


def running_total(b, x):
    return jnp.cumsum(x, b.axis(x)) if x.ndim else None


def product(b, x):
    if x.ndim:
        return jnp.matmul(x, jnp.sign(b.like((x.shape[-1], b.rng.choice(SIZES)))), precision="highest")


def reshape(b, x):
    return b.rng.choice([x.reshape(-1), x[None], x[..., None], x.squeeze(), x.T, jnp.roll(x, b.index(0, 3))])


def sliced(b, x):
    return x[tuple(slice(b.rng.randint(0, size // 2), b.rng.randint(size // 2, size)) for size in x.shape)]


def joined(b, x):
    if not x.ndim:
        return jnp.stack([x, b.like(())])
    axis = b.axis(x)
    others = [b.like((*x.shape[:axis], b.rng.randrange(3), *x.shape[axis + 1 :])) for _ in range(b.rng.randrange(3))]
    return jnp.concatenate(b.rng.sample([x, *others], 1 + len(others)), axis)


def padded(b, x):
    return lax.pad(x, b.like(()), [(b.rng.randrange(2), b.rng.randrange(2), b.rng.randrange(2)) for _ in x.shape])


def dynamic(b, x):
    sizes = [b.rng.choice([size, min(size, 1), b.rng.randint(0, size)]) for size in x.shape]
    starts = [b.index(-1, size + 1) for size in x.shape]
    if b.rng.random() < 0.5:
        return lax.dynamic_slice(x, starts, sizes)
    return lax.dynamic_update_slice(x, b.like(sizes), starts)


def indexed(b, x):
    if x.ndim and len(x):
        rows = b.index(0, len(x)) if b.rng.random() < 0.5 else b.integers((b.rng.randrange(3),), 0, len(x))
        return x[rows] if b.rng.random() < 0.5 else x.at[rows].add(b.like(x[rows].shape))


def scan(b, x):
    if b.depth < 3:
        body, length = b.body(), b.rng.choice([0, 1, 1, 2, 4])

        def advance(carry, row):
            *carry, y = body(*carry, row)
            return carry, y

        carry, ys = lax.scan(advance, [x, b.pick()], b.like((length, *b.pick().shape)), reverse=b.rng.random() < 0.3)
        b.pool += b.rng.sample([*carry, ys], 3)


def counted_loop(b, x):
    if b.depth < 2:
        body = b.body()
        b.pool += lax.fori_loop(0, b.index(0, 3), lambda i, pair: body(pair[0], jnp.roll(pair[1], i)), (x, b.pick()))


def switch(b, x):
    if b.depth < 3:
        b.pool += lax.switch(b.index(-1, 3), [b.body(), b.body()], x, b.pick())


STEPS = [fresh, quotient_of_constants, running_total, product, sliced, padded, dynamic, indexed, programs.transformed]
STEPS += [arithmetic, total, reshape, joined] * 2 + [scan, counted_loop, switch]


def with_grad(function, arrays):
    return ofx.grad(lambda xs: sum(y.sum() for y in function(xs))), arrays


def with_jvp(function, arrays):
    return lambda xs: ofx.jvp(function, (xs,), (xs,))[1], arrays


def corner_case(seed):
    """A function from a list of arrays to a list of arrays, under some transformations, and arguments for it."""
    rng = random.Random(seed)
    count = rng.choice([1, 2, 4, 7])

    def function(arrays):
        return Builder(seed, arrays).run(count, STEPS).pool[-3:]

    case = function, [random_values(rng, random_shape(rng)) for _ in range(2)]
    for transform in rng.choices([with_grad, with_grad, with_jvp, programs.with_vmap], k=rng.choice([0, 0, 1, 1, 2])):
        case = transform(*case)
    return case


def assert_identical(got, want):
    """Equal, with zeros of the same sign. The sign of a NaN means nothing."""
    np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_array_equal(np.signbit(got) & (want == 0), np.signbit(want) & (want == 0), "signs of zeros")
