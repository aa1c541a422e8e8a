"""A convolution that is written with shifted slices gives the same numbers, in the kernels of `lax.conv`."""

import itertools
import random

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.compiler.planning.plan import bytes_touched, launch_sites
from ofx.compiler.spellings import shifts
from tests.compiler.interpreted import check, plan_of
from tests.compiler.spellings.respelled import count_respelled, spoil
from tests.compiler.tile_programs import BF16, small


def shifted(x, axes, offsets, counts, strides, way):
    """`x[i * stride + offset]` along `axes`, with zeros outside. The last way loses an element that it need not."""
    for axis, offset, count, stride in zip(axes, offsets, counts, strides):
        low, stop = max(-offset, 0), offset + (count - 1) * stride + 1
        high = max(stop - x.shape[axis], 0)
        if way == "lossy" and x.shape[axis] > 1:
            x, high = lax.slice_in_dim(x, 0, -1, axis=axis), high + 1
        if way == "concatenate":
            before, after = (jnp.zeros((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype) for n in (low, high))
            x = jnp.concatenate([part for part in (before, x, after) if part.size], axis)
        else:
            x = jnp.pad(x, [(low, high) if at == axis else (0, 0) for at in range(x.ndim)])
        x = lax.slice_in_dim(x, offset + low, stop + low, stride, axis)
    return x


def random_convolution(seed):
    rng = random.Random(seed)
    space = "xyz"[: rng.choice([1, 1, 2, 2, 3])]
    group = rng.choice(["", "", "g"])
    layout, result = ("".join(rng.sample(each := f"b{space}{group}{last}", len(each))) for last in "co")
    layout = f"b{space}{group}c" if rng.random() < 0.4 else layout
    sizes = {name: rng.choice([1, 3, 4, 6] if name in space else [1, 2, 3]) for name in f"b{space}gc"} | {"o": 3}
    lines = [range(start := rng.randint(-3, 1), start + rng.randint(2, 4), rng.choice([1, 1, 2])) for _ in space[:2]]
    taps = list(itertools.product(*lines, *[[0]] * len(space[2:])))
    taps = rng.choice([taps, taps, taps[::-1], rng.sample(taps, len(taps)), taps[1:] + taps[-1:]])
    counts, strides = [rng.randint(1, 5) for _ in space], [rng.choice([1, 1, 2]) for _ in space]
    ways = [rng.choice(["pad"] * 20 + ["concatenate"] * 10 + ["lossy"]) for _ in taps]
    form, is_swapped, place = rng.choice(["sum", "stack", "concatenate", "rows"]), rng.random() < 0.3, rng.randrange(3)

    def einsum(x_labels, x, w_labels, w):
        operands = [(x_labels, x), (w_labels, w)][:: -1 if is_swapped else 1]
        return jnp.einsum(f"{operands[0][0]},{operands[1][0]}->{result}", operands[0][1], operands[1][1])

    def convolve(x, w):
        axes = [layout.index(name) for name in space]
        copies = [shifted(x, axes, tap, counts, strides, way).astype(w.dtype) for tap, way in zip(taps, ways)]
        if form == "sum":
            return sum((einsum(layout, copy, f"c{group}o", w[k]) for k, copy in enumerate(copies)), w.max())
        if form == "stack":
            return einsum(f"{layout[:place]}k{layout[place:]}", jnp.stack(copies, place), f"kc{group}o", w)
        if form == "rows" and layout[-1] == "c" and not group:
            rows = jnp.stack(copies, -1).reshape(-1, sizes["c"] * len(taps))
            return rows @ w.swapaxes(0, 1).reshape(-1, 3)
        return einsum(layout, jnp.concatenate(copies, layout.index("c")), f"c{group}o", w.reshape(-1, *w.shape[2:]))

    def function(x, w):
        y, pull = ofx.vjp(convolve, x, w)
        return y, pull(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 3 - 1)

    x = small(rng, [sizes[name] for name in layout], rng.choice([np.float32, np.float32, np.float16]))
    w = small(rng, [len(taps), *[sizes[name] for name in f"c{group}o"]], np.float32)
    spoil(rng, x, w)
    return function, x, w


def test_random_convolutions_and_their_gradients_keep_their_results_and_their_nans(monkeypatch):
    assert count_respelled(random_convolution, 60, monkeypatch) >= 25


def random_stack(seed):
    rng = random.Random(seed)
    axes, join, place = (
        rng.choice([[0], [2], [0, 1], [1, 2]]),
        rng.choice([jnp.stack, jnp.concatenate]),
        rng.randrange(3),
    )
    lines = [
        range(start := rng.randint(-3, 1), start + 6 // len(axes) * step, step) for step in rng.choices([1, 2], k=2)
    ]
    taps = list(itertools.product(*lines[: len(axes)]))
    taps = rng.choice([taps, taps[::-1], rng.sample(taps, len(taps))])
    counts, strides = rng.choices([1, 3, 4], k=2), rng.choices([1, 2], k=2)
    x = small(rng, (5, 4, 6), rng.choice([np.float32, np.int8, bool]), 50)
    return lambda x: join([shifted(x, axes, tap, counts, strides, "pad") for tap in taps], place), x


def test_stacks_of_shifted_slices_keep_their_elements(monkeypatch):
    monkeypatch.setattr(shifts, "_MANY_ELEMENTS", 1)
    assert count_respelled(random_stack, 30, monkeypatch) >= 10


def random_patches(seed):
    rng = random.Random(seed)
    rank, channels, layout = rng.choice([1, 2]), rng.choice([1, 2, 3]), rng.choice(["N{}C", "NC{}"])
    window, strides = ([rng.randint(1, 3) for _ in range(rank)] for _ in range(2))
    numbers = layout.format("HW"[:rank]), "HW"[:rank] + "IO", layout.format("HW"[:rank])

    def convolve(x, w):
        patches = lax.conv_general_dilated_patches(x, window, strides, "SAME", dimension_numbers=numbers)
        return jnp.tensordot(patches, w, (numbers[0].index("C"), 0))

    x = small(rng, [channels if name == "C" else rng.randint(1, 4) for name in numbers[0]], np.float32)
    w = small(rng, (channels * np.prod(window), 3), np.float32)
    spoil(rng, x, w)
    return gradient(convolve), x, w


def test_products_with_patches_keep_their_results(monkeypatch):
    assert count_respelled(random_patches, 20, monkeypatch) >= 6


def copies(x):
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return [padded[:, i : i + x.shape[1], j : j + x.shape[2]] for i in range(3) for j in range(3)]


def library(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def concatenated(x, w):
    return jnp.concatenate(copies(x), -1) @ w.reshape(-1, w.shape[-1])


def stacked(x, w):
    return jnp.einsum("bhwck,kco->bhwo", jnp.stack(copies(x)[::-1], -1), w.reshape(9, *w.shape[2:])[::-1])


def patches(x, w):
    rows = lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return rows @ w.transpose(2, 0, 1, 3).reshape(-1, w.shape[-1])


def summed(x, w):
    return sum(copy @ w[k // 3, k % 3] for k, copy in enumerate(copies(x)))


def in_a_loop(convolve):
    return lambda x, w: lax.fori_loop(0, 3, lambda _, x: jnp.tanh(convolve(x, w)), x)


def gradient(convolve):
    return ofx.grad(lambda x, w: (convolve(x, w) ** 2).sum(), (0, 1))


@pytest.mark.parametrize("spelling", [concatenated, stacked, patches, summed])
def test_shifted_slices_move_no_more_bytes_than_the_library_convolution(spelling):
    arguments = np.empty((8, 40, 48, 64), BF16), np.empty((3, 3, 64, 64), BF16)
    for transform in (lambda f: f, in_a_loop):
        own, best = (launch_sites(plan_of(transform(f), *arguments)) for f in (spelling, library))
        assert sum(map(bytes_touched, own)) <= 1.1 * sum(map(bytes_touched, best))
    own, best = (plan_of(gradient(f), *arguments) for f in (spelling, library))
    assert len(list(launch_sites(own))) <= len(list(launch_sites(best))) + 2


@pytest.mark.parametrize("card", ["sm_90", None])
def test_the_compiled_gradient_of_a_sum_of_shifted_products_is_exact(card):
    rng = random.Random(0)
    check(gradient(summed), [small(rng, shape, np.float32, 1) for shape in ((2, 12, 12, 32), (3, 3, 32, 32))], card)
