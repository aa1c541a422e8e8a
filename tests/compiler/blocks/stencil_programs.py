"""Loops over stencils: some as people write them, and some drawn at random."""

import numpy as np

import ofx
import ofx.numpy as jnp
from ofx import lax


def heat(steps, u):
    def step(_, u):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))

    return lax.fori_loop(0, steps, step, u)


def insulated(steps, u):
    def step(_, u):
        p = jnp.pad(u, 1, mode="edge")
        u = u + 0.2 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)
        return u.at[0].set(u[1]).at[:, -1].set(u[:, 0]).at[5, 7].add(1.0)

    return lax.fori_loop(0, steps, step, u)


def convolved(steps, u):
    weights = np.float32([[1, 4, 1], [4, -20, 4], [1, 4, 1]]) / 32
    return lax.fori_loop(0, steps, lambda _, u: u + ofx.scipy.signal.convolve2d(u, weights, "same"), u)


def waves(steps, u):
    def step(state, amplitude):
        before, now = state
        p = jnp.pad(now, 2)
        near = p[1:-3, 2:-2] + p[3:-1, 2:-2] + p[2:-2, 1:-3] + p[2:-2, 3:-1]
        far = p[:-4, 2:-2] + p[4:, 2:-2] + p[2:-2, :-4] + p[2:-2, 4:]
        after = 2 * now - before + 0.1 * u**2 * (4 / 3 * near - far / 12 - 5 * now)
        return (now, after.at[12, 20].add(amplitude)), None

    return lax.scan(step, (jnp.zeros_like(u), u), jnp.arange(steps) / 8)[0]


def maxwell(steps, e):
    """Yee's staggered grid."""

    def step(_, fields):
        e, hx, hy = fields
        hx, hy = hx - 0.5 * jnp.diff(e, axis=1), hy + 0.5 * jnp.diff(e, axis=0)
        return e.at[1:-1, 1:-1].add(0.5 * (jnp.diff(hy, axis=0)[:, 1:-1] - jnp.diff(hx, axis=1)[1:-1])), hx, hy

    return lax.fori_loop(0, steps, step, (e, jnp.zeros_like(e[:, 1:]), jnp.zeros_like(e[1:])))


def reacting(steps, u):
    """Gray and Scott's two species in one array, by Heun's method."""

    def rate(q):
        spread = sum(jnp.roll(q, shift, axis) for shift in (1, -1) for axis in (1, 2)) - 4 * q
        made = q[0] * q[1] ** 2
        return jnp.stack([0.16 * spread[0] - made + 0.04 * (1 - q[0]), 0.08 * spread[1] + made - 0.1 * q[1]])

    def step(_, q):
        return q + 0.25 * (rate(q) + rate(q + 0.5 * rate(q)))

    return lax.fori_loop(0, steps, step, jnp.stack([u, 1 - u]))


def streaming(steps, u):
    """A lattice Boltzmann method with four velocities, which lie along the last axis."""

    def step(_, f):
        f = f + 1.2 * (f.mean(-1, keepdims=True) - f)
        return jnp.stack([jnp.roll(f[..., i], (-1) ** i, i // 2) for i in range(4)], -1)

    return lax.fori_loop(0, steps, step, u[..., None] * jnp.arange(1.0, 5))


def life(steps, u):
    def step(_, alive):
        count = sum(jnp.roll(alive.astype("int8"), (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))
        return (count == 3) | (alive & (count == 4))

    return lax.fori_loop(0, steps, step, u > 0.6)


def spins(steps, u):
    def sweep(i, s):
        field = sum(jnp.roll(s, shift, axis) for shift in (1, -1) for axis in (0, 1))
        chance = jnp.array([1.0, 1.0, 1.0, 0.17, 0.03])[(s * field + 4) // 2]
        colour = (jnp.arange(s.shape[0])[:, None] + jnp.arange(s.shape[1])) % 2
        noise = ofx.random.uniform(ofx.random.fold_in(ofx.random.key(1), i), s.shape)
        return jnp.where((noise < chance) & (colour == i % 2), -s, s)

    return lax.fori_loop(0, steps, sweep, jnp.where(u > 0.5, 1, -1).astype("int8"))


WRITTEN = heat, insulated, convolved, waves, maxwell, reacting, streaming, life, spins


def drawn(seed):
    """A function and its arguments. Its arithmetic is rounded, so a change in the order of two steps shows."""
    rng = np.random.default_rng(seed)
    rank = rng.choice([1, 2, 2, 2, 3])
    batch = [(), (), (3,)][rng.integers(3)] if rank < 3 else ()
    shape = (*batch, *map(int, rng.integers(*{1: (4100, 6000), 2: (65, 120), 3: (41, 48)}[rank], rank)))
    dtype = rng.choice(["float32", "float32", "int32", "float64", "bfloat16"])
    fields, steps, reverse = int(rng.integers(1, 4)), int(rng.integers(2, 24 if rank < 3 else 5)), rng.random() < 0.3
    plan = rng.integers(2**30)

    def shifted(rng, x):
        axis, by = int(rng.integers(len(batch), x.ndim)), int(rng.choice([-2, -1, 1, 1, 2] if rank < 3 else [-1, 1]))
        size, kind = x.shape[axis], rng.choice(["roll", "constant", "wrap", "edge", "update"])
        if kind == "roll":
            return jnp.roll(x, by, axis)
        if kind == "update":
            inner = (slice(None),) * axis + (slice(2, -2),)
            return x.at[inner].set(lax.slice_in_dim(x, 2 + by, size - 2 + by, axis=axis))
        by = int(np.sign(by)) if kind == "edge" else by
        padded = jnp.pad(x, [(abs(by),) * 2 if dim == axis else (0, 0) for dim in range(x.ndim)], str(kind))
        return lax.slice_in_dim(padded, abs(by) + by, abs(by) + by + size, axis=axis)

    def run(start, coefficient, forcing):
        def step(carry, force):
            rng, (count, state) = np.random.default_rng(plan), carry
            line = jnp.arange(shape[-1]) % 5 < 2
            values = list(state)
            for _ in range(fields + rng.integers(3 if rank < 3 else 1)):
                a, b, c = (values[at] for at in rng.integers(len(values), size=3))
                extra = [coefficient, shifted(rng, coefficient), force, count.astype(dtype) % 3, c][rng.integers(5)]
                mixed = jnp.where(line, shifted(rng, a), b) if rng.random() < 0.3 else shifted(rng, a) - shifted(rng, b)
                values.append((mixed * 3 + extra) % 1009 if dtype == "int32" else mixed * 0.4 + extra * 0.2)
            kept = values[-fields:] if rng.random() < 0.7 else [*state[1:], values[-1]]
            return (count + 1, kept), None

        return lax.scan(step, (0, list(start)), forcing, reverse=reverse)[0]

    def values(*shape):
        return (rng.random(shape) * (9 if dtype == "int32" else 1)).astype(jnp.dtype(dtype))

    return run, (values(fields, *shape), values(*shape), values(steps, shape[-1]))
