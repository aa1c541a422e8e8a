"""Time each of these computations in the several ways that a user might write it, and check that they agree.

    python benchmarks/spellings.py [--big] [--lib jax] [REGEX]

The spellings of a computation do the same arithmetic at the same precision, so slowest/fastest would ideally be 1.
Where a product stands beside a multiply and a sum, both take bfloat16 and accumulate in float32, or both are in full
float32. A spelling in another layout gets its inputs in that layout, and is not timed putting its result back.
Exit status 1 if any spelling differs from the first.

`COMPUTATIONS[name](lib, lib.numpy, big)` gives a dict of `Spelling`s by name.
"""

import argparse
import functools
import importlib
import re
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

BURST_SECONDS = 0.02
BF16 = ml_dtypes.bfloat16
COMPUTATIONS = {}
DEFAULT_PRECISION_PRODUCTS = {"weight_gradient"}  # of float32, which a GPU may round to TF32
rng = np.random.default_rng(17)


class Spelling(NamedTuple):
    function: Callable
    args: tuple
    restore: Callable = np.asarray  # puts the result, on the host, in the layout of the first spelling


def computation(build):
    COMPUTATIONS[build.__name__] = build
    return build


def normal(*shape, scale=1.0, dtype=np.float32):
    return (rng.standard_normal(shape, dtype=np.float32) * np.float32(scale)).astype(dtype)


def stored(x, *axes):
    """A copy of `x` that is laid out with its axes in this order, by default reversed."""
    return np.ascontiguousarray(x.transpose(*axes))


def channels_last(x):
    return np.moveaxis(x, 1, -1)


def joined(arrays):
    return np.concatenate([np.asarray(x).ravel() for x in arrays])


def on(args, *functions):
    """Spellings that take the same arguments, under their functions' names."""
    return {function.__name__: Spelling(function, args) for function in functions}


@computation
def batched_product(lib, jnp, big):
    batch, m, k, n, dtype = (48, 900, 520, 1100, BF16) if big else (6, 90, 130, 110, np.float32)
    a, b = normal(batch, m, k, dtype=dtype), normal(batch, k, n, dtype=dtype)

    def operator(a, b):
        return a @ b

    def einsum(a, b):
        return jnp.einsum("bik,bkj->bij", a, b)

    def vmap(a, b):
        return lib.vmap(jnp.dot)(a, b)

    def vmap_of_inner_products(a, b):
        return lib.vmap(lib.vmap(lib.vmap(jnp.vdot, (None, 1)), (0, None)))(a, b)

    def broadcast_and_sum(a, b):
        return (a[..., None].astype(jnp.float32) * b[:, None].astype(jnp.float32)).sum(2).astype(dtype)

    return on((a, b), operator, einsum, vmap, vmap_of_inner_products, broadcast_and_sum) | {
        "stored_transposed": Spelling(lambda a, b: a @ b.swapaxes(1, 2), (a, stored(b, 0, 2, 1)))
    }


@computation
def convolution(lib, jnp, big):
    """A 3 x 3 convolution and a ReLU."""
    batch, height, width, c, dtype = (40, 60, 76, 160, BF16) if big else (2, 30, 38, 24, np.float32)
    x, w = normal(batch, height, width, c, dtype=dtype), normal(3, 3, c, c, scale=0.05, dtype=dtype)

    def shifts(x):
        padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        return [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]

    def last(x, w):
        y = lib.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return lib.nn.relu(y)

    def first(x, w):
        return lib.nn.relu(lib.lax.conv(x, w, (1, 1), "SAME"))

    def vmap_over_images(x, w):
        return lib.vmap(lambda image: last(image[None], w)[0])(x)

    def patches(x, w):
        return lib.nn.relu(jnp.concatenate(shifts(x), -1) @ w.reshape(-1, c))

    def shifted_products(x, w):
        taps = zip(shifts(x), w.reshape(9, c, c))
        return lib.nn.relu(sum(jnp.dot(s, tap, preferred_element_type=jnp.float32) for s, tap in taps)).astype(dtype)

    return {
        "channels_last": Spelling(last, (x, w)),
        "channels_first": Spelling(first, (stored(x, 0, 3, 1, 2), stored(w, 3, 2, 0, 1)), channels_last),
    } | on((x, w), vmap_over_images, patches, shifted_products)


@computation
def causal_attention(lib, jnp, big):
    batch, length, heads, dtype = (10, 1100, 14, BF16) if big else (2, 150, 3, np.float32)
    args = tuple(normal(batch, length, heads, 64, dtype=dtype) for _ in range(3))

    def library(q, k, v):
        return lib.nn.dot_product_attention(q, k, v, is_causal=True)

    def einsum(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) / 8
        share = lib.nn.softmax(jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -jnp.inf))
        return jnp.einsum("bhqk,bkhd->bqhd", share.astype(dtype), v)

    def additive_mask(q, k, v):
        scores = jnp.matmul(q, k.swapaxes(-1, -2), preferred_element_type=jnp.float32) * 64**-0.5
        return lib.nn.softmax(scores + jnp.triu(jnp.full((length, length), -1e9), 1)).astype(dtype) @ v

    def vmap_over_heads(q, k, v):
        return lib.vmap(lib.vmap(additive_mask, 1, 1))(q, k, v)

    def softmax_by_hand(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bqhk", q / 8, k, preferred_element_type=jnp.float32)
        scores = jnp.where(jnp.arange(length)[:, None, None] >= jnp.arange(length), scores, -1e30)
        share = jnp.exp(scores - scores.max(-1, keepdims=True))
        return jnp.einsum("bqhk,bkhd->bqhd", (share / share.sum(-1, keepdims=True)).astype(dtype), v)

    heads_first = Spelling(additive_mask, tuple(stored(x, 0, 2, 1, 3) for x in args), lambda y: y.swapaxes(1, 2))
    return on(args, library, einsum, vmap_over_heads, softmax_by_hand) | {"heads_first": heads_first}


@computation
def weight_gradient(lib, jnp, big):
    """The gradient of a two-layer network's squared error with respect to its first matrix."""
    batch, inputs, hidden, outputs = (14_000, 900, 2100, 300) if big else (300, 90, 210, 30)
    w, v = normal(inputs, hidden, scale=inputs**-0.5), normal(hidden, outputs, scale=hidden**-0.5)
    rest = v, normal(batch, inputs), normal(batch, outputs)

    def error(w, v, x, y):
        return jnp.square(jnp.tanh(x @ w) @ v - y).sum() / 2

    def grad(*args):
        return lib.grad(error)(*args)

    def grad_of_vmap(w, v, x, y):
        return lib.grad(lambda w: lib.vmap(error, (None, None, 0, 0))(w, v, x, y).sum())(w)

    def vjp(w, v, x, y):
        guess, pull = lib.vjp(lambda w: jnp.einsum("bh,ho->bo", jnp.tanh(jnp.einsum("bi,ih->bh", x, w)), v), w)
        return pull(guess - y)[0]

    def by_hand(w, v, x, y):
        h = jnp.tanh(x @ w)
        return x.T @ ((h @ v - y) @ v.T * (1 - h**2))

    columns = lib.grad(lambda w, v, x, y: jnp.square(v @ jnp.tanh(w @ x) - y).sum() / 2)
    return on((w, *rest), grad, grad_of_vmap, vjp, by_hand) | {
        "examples_in_columns": Spelling(columns, tuple(map(stored, (w, *rest))), np.transpose)
    }


@computation
def time_stepping(lib, jnp, big):
    """The final angles of many damped pendulums."""
    pendulums, steps = (3_000_000 if big else 5000), 60

    def step(state):
        angle, speed = state
        speed = speed - 0.05 * (jnp.sin(angle) + 0.1 * speed)
        return angle + 0.05 * speed, speed

    def scan(*state):
        return lib.lax.scan(lambda state, _: (step(state), None), state, None, length=steps)[0][0]

    def fori_loop(*state):
        return lib.lax.fori_loop(0, steps, lambda _, state: step(state), state)[0]

    def while_loop(*state):
        return lib.lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, step(c[1])), (0, state))[1][0]

    def python_loop(*state):
        for _ in range(steps):
            state = step(state)
        return state[0]

    def vmap_of_scan(*state):
        return lib.vmap(scan)(*state)

    def stacked_state(*state):
        return lib.lax.fori_loop(0, steps, lambda _, y: jnp.stack(step(y.T), -1), jnp.stack(state, -1))[:, 0]

    args = normal(pendulums, scale=0.5), normal(pendulums, scale=0.3)
    return on(args, scan, fori_loop, while_loop, python_loop, vmap_of_scan, stacked_state)


@computation
def layer_norm(lib, jnp, big):
    rows, width = (70_000, 1400) if big else (600, 350)
    x, gain = normal(rows, width), normal(width)

    def mean_and_var(x, gain):
        return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain

    def library(x, gain):
        return lib.nn.standardize(x, epsilon=1e-5) * gain

    def vmap_over_rows(x, gain):
        return lib.vmap(lambda row: gain * (row - row.mean()) * (row.var() + 1e-5) ** -0.5)(x)

    def einsum(x, gain):
        centred = x - jnp.einsum("rf->r", x)[:, None] / width
        variance = jnp.einsum("rf,rf->r", centred, centred, precision="highest") / width
        return centred * lib.lax.rsqrt(variance + 1e-5)[:, None] * gain

    def features_first(x, gain):
        return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5) * gain[:, None]

    return on((x, gain), mean_and_var, library, vmap_over_rows, einsum) | {
        "features_first": Spelling(features_first, (stored(x), gain), np.transpose)
    }


@computation
def kernel_density(lib, jnp, big):
    """A sum of Gaussians between two clouds of points in space."""
    n, m = (14_000, 17_000) if big else (700, 850)
    x, y = normal(n, 3), normal(m, 3)

    def broadcast(x, y):
        return jnp.exp(-((x[:, None] - y) ** 2).sum(-1)).sum(1)

    def nested_vmap(x, y):
        return lib.vmap(lambda a: lib.vmap(lambda b: jnp.exp(-jnp.sum(jnp.square(a - b))))(y).sum())(x)

    def einsum(x, y):
        d = x[:, None] - y
        return jnp.exp(-jnp.einsum("ijk,ijk->ij", d, d, precision="highest")).sum(1)

    def by_coordinate(x, y):
        return jnp.exp(-sum((x[:, k, None] - y[:, k]) ** 2 for k in range(3))).sum(1)

    def map_in_batches(x, y):
        return lib.lax.map(lambda a: jnp.exp(-jnp.square(a - y).sum(-1)).sum(), x, batch_size=n // 7)

    def coordinates_first(x, y):
        return jnp.exp(-jnp.square(x[:, :, None] - y[:, None]).sum(0)).sum(1)

    return on((x, y), broadcast, nested_vmap, einsum, by_coordinate, map_in_batches) | on(
        (stored(x), stored(y)), coordinates_first
    )


@computation
def cross_entropy_gradient(lib, jnp, big):
    rows, classes = (5000, 21_003) if big else (200, 1003)

    def one_hot(logits, labels):
        return -(lib.nn.one_hot(labels, classes) * lib.nn.log_softmax(logits)).sum(-1).mean()

    def take_along_axis(logits, labels):
        return -jnp.take_along_axis(lib.nn.log_softmax(logits), labels[:, None], -1).mean()

    def indexing(logits, labels):
        return (lib.nn.logsumexp(logits, -1) - logits[jnp.arange(rows), labels]).mean()

    def vmap_over_rows(logits, labels):
        return -lib.vmap(lambda row, label: lib.nn.log_softmax(row)[label])(logits, labels).mean()

    def log_of_softmax(logits, labels):
        return -jnp.log(jnp.where(labels[:, None] == jnp.arange(classes), lib.nn.softmax(logits), 0).sum(-1)).mean()

    def log_of_probability(logits, labels):
        return -jnp.log(lib.nn.softmax(logits)[jnp.arange(rows), labels]).mean()

    args = normal(rows, classes), rng.integers(0, classes, rows, np.int32)
    losses = one_hot, take_along_axis, indexing, vmap_over_rows, log_of_softmax, log_of_probability
    return {loss.__name__: Spelling(lib.grad(loss), args) for loss in losses}


@computation
def sums_by_group(lib, jnp, big):
    rows, width, groups = (1_500_000, 44, 30_011) if big else (12_000, 22, 301)
    x, ids = normal(rows, width), rng.integers(0, groups, rows, np.int32)

    def segment_sum(x, ids):
        return lib.ops.segment_sum(x, ids, groups)

    def at_add(x, ids):
        return jnp.zeros((groups, width)).at[ids].add(x)

    def both_indices(x, ids):
        return jnp.zeros((groups, width)).at[ids[:, None], jnp.arange(width)].add(x)

    def vmap_of_bincount(x, ids):
        return lib.vmap(lambda column: jnp.bincount(ids, column, length=groups), 1, 1)(x)

    def gradient_of_lookup(x, ids):
        return lib.grad(lambda table: (table[ids] * x).sum())(jnp.zeros((groups, width)))

    def features_first(x, ids):
        return jnp.zeros((width, groups)).at[:, ids].add(x)

    return on((x, ids), segment_sum, at_add, both_indices, vmap_of_bincount, gradient_of_lookup) | {
        "features_first": Spelling(features_first, (stored(x), ids), np.transpose)
    }


@computation
def periodic_laplacian(lib, jnp, big):
    height, width = (7000, 9001) if big else (350, 451)
    stencil = np.float32([[0, 1, 0], [1, -4, 1], [0, 1, 0]])

    def roll(u):
        return sum(jnp.roll(u, shift, axis) for axis in (0, 1) for shift in (1, -1)) - 4 * u

    def pad_and_slice(u):
        p = jnp.pad(u, 1, mode="wrap")
        return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u

    def modular_indices(u):
        i, j = jnp.arange(height), jnp.arange(width)
        return u[(i - 1) % height] + u[(i + 1) % height] + u[:, (j - 1) % width] + u[:, (j + 1) % width] - 4 * u

    def second_differences(u):
        return jnp.diff(jnp.vstack([u[-1:], u, u[:1]]), 2, 0) + jnp.diff(jnp.hstack([u[:, -1:], u, u[:, :1]]), 2, 1)

    def convolve(u):
        return lib.scipy.signal.convolve2d(jnp.pad(u, 1, mode="wrap"), stencil, "valid", precision="highest")

    return on((normal(height, width),), roll, pad_and_slice, modular_indices, second_differences, convolve)


@computation
def max_pooling(lib, jnp, big):
    batch, height, width, c = (60, 150, 118, 88) if big else (4, 50, 58, 22)
    x = normal(batch, height, width, c)

    def pool(x, window):
        return lib.lax.reduce_window(x, -jnp.inf, lib.lax.max, window, window, "VALID")

    def reduce_window(x):
        return pool(x, (1, 2, 2, 1))

    def reshape(x):
        return x.reshape(batch, height // 2, 2, width // 2, 2, c).max((2, 4))

    def strided_slices(x):
        return functools.reduce(jnp.maximum, [x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)])

    def vmap_over_planes(x):
        return lib.vmap(lib.vmap(lambda plane: pool(plane, (2, 2)), 2, 2))(x)

    return on((x,), reduce_window, reshape, strided_slices, vmap_over_planes) | {
        "channels_first": Spelling(lambda x: pool(x, (1, 1, 2, 2)), (stored(x, 0, 3, 1, 2),), channels_last)
    }


@computation
def running_sum(lib, jnp, big):
    """Cumulative sums over time of many series."""
    steps, series = (500, 130_000) if big else (250, 900)
    x = normal(steps, series)

    def cumsum(x):
        return jnp.cumsum(x, 0)

    def associative_scan(x):
        return lib.lax.associative_scan(jnp.add, x)

    def scan(x):
        return lib.lax.scan(lambda total, row: (total + row, total + row), jnp.zeros_like(x[0]), x)[1]

    def vmap_of_scan(x):
        return lib.vmap(scan, 1, 1)(x)

    def fori_loop_in_place(x):
        return lib.lax.fori_loop(1, steps, lambda t, x: x.at[t].add(x[t - 1]), x)

    return on((x,), cumsum, associative_scan, scan, vmap_of_scan, fori_loop_in_place) | {
        "time_last": Spelling(lambda x: jnp.cumsum(x, -1), (stored(x),), np.transpose)
    }


@computation
def causal_convolution_gradient(lib, jnp, big):
    """Of a dilated layer, with respect to its input and its weights."""
    batch, length, c, dtype = (12, 15_000, 192, BF16) if big else (2, 1500, 48, np.float32)

    def shifts(x):
        return [jnp.pad(x, ((0, 0), (lag, 0), (0, 0)))[:, :length] for lag in (8, 4, 0)]

    def library(x, w):
        return lib.lax.conv_general_dilated(x, w, (1,), [(8, 0)], None, (4,), ("NWC", "WIO", "NWC"))

    def concatenated(x, w):
        return jnp.concatenate(shifts(x), -1) @ w.reshape(-1, c)

    def stacked(x, w):
        return jnp.einsum("blck,kco->blo", jnp.stack(shifts(x), -1), w)

    def shifted_products(x, w):
        return sum(shift @ tap for shift, tap in zip(shifts(x), w))

    def gradient(layer):
        return lib.grad(lambda x, w: jnp.square(layer(x, w).astype(jnp.float32)).sum(), (1, 0))

    args = normal(batch, length, c, dtype=dtype), normal(3, c, c, scale=0.05, dtype=dtype)
    layers = library, concatenated, stacked, shifted_products
    return {layer.__name__: Spelling(gradient(layer), args, joined) for layer in layers}


@computation
def predictive_variance(lib, jnp, big):
    """The diagonal of a Gaussian process's covariance."""
    n, m = (6000, 9000) if big else (500, 700)

    def squares(prior, scale, a):
        return jnp.diag(prior) - (scale[:, None] * a * a).sum(0)

    def einsum(prior, scale, a):
        return jnp.einsum("ii->i", prior) - jnp.einsum("ki,ki->i", scale[:, None] * a, a, precision="highest")

    def diagonal_of_product(prior, scale, a):
        return jnp.diag(prior - jnp.dot(a.T * scale, a, precision="highest"))

    def diagonal_matrix(prior, scale, a):
        return jnp.diag(prior - jnp.linalg.multi_dot([a.T, jnp.diag(scale), a], precision="highest"))

    return on((normal(m, m), normal(n), normal(n, m)), squares, einsum, diagonal_of_product, diagonal_matrix)


@computation
def grouped_decoding(lib, jnp, big):
    """One query for each of 32 heads, of which four share their keys and values."""
    batch, length, dtype = (24, 6000, BF16) if big else (1, 900, np.float32)
    args = normal(batch, 32, 128, scale=0.1, dtype=dtype), *(normal(batch, 8, length, 128, dtype=dtype) for _ in "kv")

    def attend(q, k, v):
        return lib.nn.softmax(q @ k.swapaxes(-1, -2)) @ v

    def grouped(q, k, v):
        return attend(q.reshape(batch, 8, 4, 128), k, v).reshape(q.shape)

    def repeat(q, k, v):
        return attend(q[:, :, None], jnp.repeat(k, 4, 1), jnp.repeat(v, 4, 1))[:, :, 0]

    def broadcast(q, k, v):
        return attend(q.reshape(batch, 8, 4, 1, 128), k[:, :, None], v[:, :, None]).reshape(q.shape)

    def vmap(q, k, v):
        return lib.vmap(attend, (2, None, None), 2)(q.reshape(batch, 8, 4, 1, 128), k, v).reshape(q.shape)

    return on(args, grouped, repeat, broadcast, vmap)


@computation
def nearest_neighbours(lib, jnp, big):
    def top_k(x):
        return lib.lax.top_k(-x, 12)[1]

    def argsort(x):
        return jnp.argsort(x)[:, :12]

    def descending(x):
        return jnp.argsort(-x, descending=True)[:, :12]

    def reversed_sort(x):
        return jnp.argsort(-x)[:, ::-1][:, :12]

    def vmap_over_rows(x):
        return lib.vmap(lambda row: row.argsort()[:12])(x)

    def approx_min_k(x):
        return lib.lax.approx_min_k(x, 12, recall_target=1.0)[1]

    # No two distances in a row are equal, since spellings would break ties differently.
    rows, length = (9000, 7000) if big else (150, 3000)
    x = rng.permuted(np.broadcast_to(np.arange(length, dtype=np.float32), (rows, length)), axis=1)
    return on((x,), top_k, argsort, descending, reversed_sort, vmap_over_rows, approx_min_k) | {
        "queries_last": Spelling(lambda x: jnp.argsort(x, 0)[:12], (stored(x),), np.transpose)
    }


@computation
def ranks(lib, jnp, big):
    rows, length = (3000, 7000) if big else (40, 3000)

    def argsort_twice(x):
        return jnp.argsort(jnp.argsort(x))

    def scatter(x):
        return jnp.zeros(x.shape, int).at[jnp.arange(rows)[:, None], jnp.argsort(x)].set(jnp.arange(length))

    def sort_by_key(x):
        # The barrier hides that the keys are a permutation.
        return lib.lax.sort_key_val(lib.lax.optimization_barrier(jnp.argsort(x)), jnp.indices(x.shape)[1])[1]

    def vmap_of_scatter(x):
        return lib.vmap(lambda row: jnp.empty(length, int).at[row.argsort()].set(jnp.arange(length)))(x)

    def put_along_axis(x):
        return jnp.put_along_axis(jnp.zeros(x.shape, int), jnp.argsort(x), jnp.arange(length), 1, inplace=False)

    x = normal(rows, length)
    return on((x,), argsort_twice, scatter, sort_by_key, vmap_of_scatter, put_along_axis) | {
        "rows_last": Spelling(lambda x: jnp.argsort(jnp.argsort(x, 0), 0), (stored(x),), np.transpose)
    }


def measure(lib, spelling, seconds):
    """The median time of a warm call, and the result in the common layout."""
    compiled, args = lib.jit(spelling.function), lib.device_put(spelling.args)
    result = spelling.restore(lib.device_get(compiled(*args)))

    def timed(calls):
        start = time.perf_counter()
        for _ in range(calls):
            last = compiled(*args)
        lib.block_until_ready(last)
        return (time.perf_counter() - start) / calls

    burst = max(2, min(200, int(BURST_SECONDS / timed(2))))
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(timed(burst))
    return statistics.median(times), result


def fault(result, reference, tolerance):
    """How `result` differs from `reference`, or None."""
    if (result.shape, result.dtype) != (reference.shape, reference.dtype):
        return f"gives {result.dtype}{list(result.shape)}, not {reference.dtype}{list(reference.shape)}"
    result, reference = np.asarray(result, np.float32), np.asarray(reference, np.float32)
    error = np.linalg.norm(result - reference) / np.linalg.norm(reference)
    return None if error <= tolerance else f"is off by {error:.1e}"


def compare(lib, name, big, seconds):
    """Print a computation's times, and return whether all its spellings agree."""
    print(name, flush=True)
    spellings = COMPUTATIONS[name](lib, importlib.import_module(f"{lib.__name__}.numpy"), big)
    uses_tf32 = big and name in DEFAULT_PRECISION_PRODUCTS
    times, reference, agree = [], None, True
    for label, spelling in spellings.items():
        step, result = measure(lib, spelling, seconds)
        if reference is None:
            reference, tolerance = result, 1e-2 if result.dtype == BF16 else 5e-3 if uses_tf32 else 2e-5
        why = fault(result, reference, tolerance)
        print(f"  {label:24}{step * 1e3:10.3f} ms{f'  FAILED: {why}' if why else ''}", flush=True)
        times.append(step)
        agree &= why is None
    print(f"  {'slowest/fastest':24}{max(times) / min(times):10.2f}")
    return agree


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", metavar="REGEX", help="only computations with a match")
    parser.add_argument("--big", action="store_true", help="sizes for a data-centre GPU")
    parser.add_argument("--lib", default="ofx", choices=["ofx", "jax"])
    parser.add_argument("--seconds", default=0.2, type=float, help="time spent on warm calls per spelling")
    options = parser.parse_args()
    try:
        names = list(filter(re.compile(options.pattern).search, COMPUTATIONS))
    except re.error as error:
        parser.error(f"{options.pattern!r} is not a regular expression: {error}")
    if not names:
        parser.error(f"{options.pattern!r} matches none of {', '.join(COMPUTATIONS)}")
    lib = importlib.import_module(options.lib)
    print(f"{options.lib} {lib.__version__} on {lib.devices()[0]}")
    agreeing = sum(compare(lib, name, options.big, options.seconds) for name in names)
    print(f"{agreeing}/{len(names)} agree")
    sys.exit(agreeing < len(names))


if __name__ == "__main__":
    main()
