"""Random programs for generated products and block programs.

They work on small integers, whose sums are exact in any order and any precision, so a dropped term shows.
"""

import functools
import itertools
import random

import ml_dtypes
import numpy as np

import ofx
import ofx.numpy as jnp
from ofx import lax, nn
from ofx.compiler import cost, sweep_cost, tile_search
from ofx.compiler.blocks import chains
from ofx.compiler.fusion import routes
from ofx.compiler.spellings import sorts
from ofx.compiler.sweeps import regions

BF16 = ml_dtypes.bfloat16
SIZES = [1, 2, 3, 7, 8, 13, 16, 24, 33, 64, 96, 131]


def generate_products(setattr, *, staged):
    """Keeps products from the library, and stages those that can be if `staged`, whatever their estimates."""
    setattr(cost, "library_product", lambda *_: 2.0)
    setattr(routes, "best_tiling", lambda *args: (tile_search.best_tiling(*args)[0] + 1e-3 * staged, None))


def sweep_every_chain(setattr):
    setattr(regions.Region, "may_gain", True)
    setattr(sweep_cost, "unfused_seconds", lambda *_: 1.0)
    for name, value in {"_MANY": 0, "VERY_MANY": 0, "_SHORTEST_ROW": 2, "_SHARE": 1}.items():
        setattr(sorts, name, value)


def small(rng, shape, dtype, limit=3):
    return np.random.default_rng(rng.getrandbits(32)).integers(-limit, limit + 1, shape).astype(dtype)


def random_operand(rng, batch, lines, depth, dtype):
    """The arrays that a `[batch, lines, depth]` operand is stored in, and its prologue."""
    kind = rng.choice(
        ["plain", "plain", "transposed", "transposed", "sliced", "gathered", "scaled", "packed", "joined"]
    )
    if kind == "transposed":
        return [small(rng, (batch, depth, lines), dtype)], lambda x: x.mT
    if kind == "sliced":
        start = rng.choice([1, 8])
        return [small(rng, (batch, lines, depth + 8), dtype)], lambda x: x[..., start : start + depth]
    if kind == "gathered":
        return [small(rng, (batch, 5, depth), dtype), small(rng, lines, np.int32, 2)], lambda x, rows: x[:, rows + 2]
    if kind == "scaled":
        arrays = [small(rng, (batch, depth, lines), np.int8), small(rng, lines, dtype, 2)]
        return arrays, lambda codes, scales: (codes.astype(dtype) * scales).mT
    if kind == "packed" and depth % 2 == 0:

        def unpack(packed):
            return jnp.stack([packed & 15, packed >> 4], -1).reshape(batch, lines, depth).astype(dtype) - 8

        return [small(rng, (batch, lines, depth // 2), np.uint8, 127)], unpack
    if kind == "joined":
        parts = [small(rng, (batch, lines, size), dtype) for size in (depth // 2, depth - depth // 2)]
        return parts, lambda *parts: jnp.concatenate(parts, -1)
    return [small(rng, (batch, lines, depth), dtype)], lambda x: x


def random_product(seed):
    rng = random.Random(seed)
    batch, m, n = rng.choice([1, 1, 3, 10]), rng.choice(SIZES), rng.choice(SIZES)
    if seed % 2:
        m, n = m + 32, n + 32
    depth = rng.choice([5, 16, 37, 64, 200, 256, *([1030, 2048] if batch * m * n < 1000 else [])])
    dtype = rng.choice([BF16, BF16, np.float16, np.float32, np.float32, np.int8])
    sums = np.int32 if dtype is np.int8 else np.float32
    precision = rng.choice(["default", "default", "highest"])
    (xs, left), (ys, right), (zs, other) = (random_operand(rng, batch, lines, depth, dtype) for lines in (m, n, n))
    epilogue = rng.choice(["none", "bias", "narrow", "pair", "update", "sum", "gates", "total", "residual"])
    gates = next(count for count in (4, 3, 2, 1) if n % count == 0)

    def function(xs, ys, zs, bias, residual, mask):
        def product(y):
            return jnp.einsum("bmk,bnk->bmn", left(*xs), y, precision=precision, preferred_element_type=sums)

        result = product(right(*ys))
        return {
            "none": lambda: result,
            "bias": lambda: (result, nn.relu(result + bias)),
            "narrow": lambda: (result % 16).astype(dtype) * bias.astype(dtype),
            "pair": lambda: jnp.maximum(result, product(other(*zs))),
            "update": lambda: lax.dynamic_update_slice(
                jnp.ones((batch, 3 * m, n), sums), result, (0, bias[0].astype(int) + 3, 0)
            ),
            "total": lambda: (result % 7, (result % 7 + bias).sum((0, 1))),
            "residual": lambda: jnp.where(mask, result, residual.astype(sums)),
            "sum": lambda: result.max(-1),
            "gates": lambda: functools.reduce(lambda a, b: jnp.maximum(a, -b), jnp.split(result + bias, gates, -1)),
        }[epilogue]()

    residual = small(rng, (batch, m, n), dtype)
    leaves, structure = ofx.tree.flatten((xs, ys, zs, small(rng, n, sums), residual, residual[::-1] > 0))
    return lambda *leaves: function(*ofx.tree.unflatten(structure, leaves)), leaves


def random_coded_product(seed, kinds):
    """A product of any two of some `kinds` of 8-bit float, in any layout, with or without a scale for each line."""
    rng = random.Random(seed)
    batch, depth = rng.choice([1, 1, 3]), rng.choice([37, 64, 96, 200, 530])
    m, n = rng.choice([33, 70, 131] if seed % 2 else [1, 7, 24]), rng.choice([40, 48, 96])
    axes, is_scaled = (rng.choice([1, 2]), rng.choice([1, 2])), rng.random() < 0.4
    formats = kinds[seed // 2 % len(kinds)], kinds[seed // 4 % len(kinds)]

    def function(x, y, row_scales, column_scales):
        numbers = (axes[:1], axes[1:]), ((0,), (0,))
        if not is_scaled:
            return nn.relu(lax.dot_general(x, y, numbers, preferred_element_type=np.float32))
        scales = {"lhs_scale": row_scales, "rhs_scale": column_scales}
        return lax.scaled_dot(x, y, **scales, dimension_numbers=numbers, preferred_element_type=np.float32)

    def laid_out(lines, terms, axis, dtype):
        return small(rng, (batch, lines, terms) if axis == 2 else (batch, terms, lines), dtype, 7)

    codes = [laid_out(lines, depth, axis, dtype) for lines, axis, dtype in zip((m, n), axes, formats)]
    return function, [*codes, *(laid_out(lines, 1, axis, np.float32) for lines, axis in zip((m, n), axes))]


def random_gram_matrix(seed, setattr):
    """A product with its own transpose, which is made to be half computed."""
    rng = random.Random(seed)
    shape = rng.choice([1, 2]), rng.choice([256, 270, 391]), rng.choice([40, 530])
    x = small(rng, shape, rng.choice([np.float32, np.float16]), 1)
    setattr(routes._Router, "_by_half", lambda *args: (-1, *args[2:], 1 + seed % 2 * (shape[2] > 512)))
    return rng.choice([lambda x: x @ x.mT, lambda x: (y := x.reshape(-1, shape[1])).T @ y + 1]), [x]


def random_transposed_result(seed, setattr):
    """A product that is made to be staged whole, and whose result is wanted in another order."""
    rng = random.Random(seed)
    dtype, channels, side = rng.choice([np.float32, np.float16]), rng.choice([32, 40]), rng.choice([33, 38])
    function, shapes = rng.choice(
        [
            (lambda x, w: nn.relu(lax.conv(x, w, (1, 1), "SAME")), [(4, 8, 9, side), (channels, 8, 3, 3)]),
            (lambda x, w: (x @ w + w[0]).reshape(3, side, 2, -1).swapaxes(1, 2), [(3, side, 48), (48, 2 * channels)]),
            (lambda x, w: nn.relu(x @ w).mT, [(3, side, 48), (48, channels)]),
        ]
    )
    generate_products(setattr, staged=True)
    setattr(routes._Router, "_splits", lambda _, whole: [(1, whole, 0.0)])
    return function, [small(rng, shape, dtype) for shape in shapes]


def split_every_sweep(setattr, parts):
    """Deals the lines of each sweep into up to so many `parts`, and lets any have few queries."""

    def count(machine, sweep, nbytes):
        squares = -(-sweep.streamed.extent // 64)
        return -(-squares // -(-squares // parts))

    setattr(sweep_cost, "best_split", count)
    setattr(regions, "_LONG_CACHE", 16)
    setattr(regions, "_LARGE_CACHE", 0)


def random_search(seed):
    """The nearest points, in a table with many ties and in some seeds with infinities, NaN and zeros of both signs."""
    rng = random.Random(seed)
    batch, m, n, depth = rng.choice([1, 2]), rng.choice([16, 70]), rng.choice([33, 130, 257, 600]), rng.choice([8, 24])
    dtype, precision = rng.choice([BF16, np.float16, np.float32]), rng.choice(["default", "highest"])
    sums, k = rng.choice([dtype, np.float32]), rng.choice([1, 2, 3, 5, 10, 16, 32])
    kinds = ["argmin", "top_k", "argmax", "top_k of columns", "argmax of columns", "positions", "rank", "first", "last"]
    uses = dict.fromkeys([kinds[seed % len(kinds)], rng.choice(kinds[:-2])])

    def function(x, y, scales, odd):
        table = jnp.einsum("bmk,bnk->bmn", x, y, precision=precision, preferred_element_type=sums)
        # The sign of a sum that is zero, and of a NaN that arithmetic makes, is the device's own.
        table = jnp.where(odd == 1, jnp.where(table == 0, 1, table * 37 / scales), odd)
        made = {
            "argmin": lambda: (table.argmin(-1), table.min(-1)),
            "argmax": lambda: table.argmax(-1),
            "argmax of columns": lambda: table.argmax(-2),
            "top_k": lambda: lax.top_k(table, k),
            "top_k of columns": lambda: lax.top_k(table, min(k, m), axis=-2),
            "positions": lambda: lax.top_k(jnp.clip(table, -40, 40), k)[1],
            "first": lambda: jnp.argsort(table, descending=seed % 2 == 0)[..., :k],
            "last": lambda: jnp.argsort(table, descending=seed % 2 == 0)[..., ::-1][..., :k],
            "rank": lambda: (table > 3).sum(-1),
        }
        return [made[use]() for use in uses]

    odd = np.ones((m, n), sums)
    for row in rng.sample(range(m), 10 * (seed % 3 > 0)):
        places = rng.sample(range(n), rng.choice([2, n - 2, n]))
        values = rng.choice([[np.inf], [-np.inf], [0.0, -0.0], [np.inf, -np.inf, np.nan]])
        odd[row, places] = rng.choices(values, k=len(places))
    x, y = (small(rng, (batch, lines, depth), dtype, 2) for lines in (m, n))
    return function, [x, y, small(rng, n, sums, 1) * 2 + 5, odd]


def random_decoding(seed):
    """A few queries of grouped heads over a cache that is partly filled.

    Scores are so far apart that the weights are 1 for those that tie and 0 for the rest, so the sums are exact.
    A sweep divides them by the total weight and multiplies them again, which may round.
    """
    rng = random.Random(seed)
    batch, heads, length, depth = (
        rng.choice([1, 2]),
        rng.choice([1, 3]),
        rng.choice([70, 200, 513]),
        rng.choice([8, 40]),
    )
    group, queries = rng.choice([(1, 1), (1, 1), (4, 1), (1, 3), (3, 7)])
    dtype = rng.choice([BF16, np.float16, *[np.float32] * (group * queries > 1)])
    shut, precision = rng.choice([None, -np.inf, -1e30]), rng.choice(["default", "highest"])

    def function(q, k, v, filled):
        options = {"precision": precision, "preferred_element_type": np.float32}
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k, **options) * 256
        if shut:
            scores = jnp.where(jnp.arange(length) < filled[:, None, None, None, None], scores, shut)
        weights = jnp.exp2(scores - scores.max(-1, keepdims=True))
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(dtype), v, **options), weights.sum(-1), scores.max(-1)

    shapes = (batch, queries, heads, group, depth), *[(batch, length, heads, depth)] * 2
    filled = np.array([rng.choice([0, 1, 65, length]) for _ in range(batch)], np.int32)
    return function, [*(small(rng, shape, dtype, 1) for shape in shapes), filled]


def random_table(seed):
    """A table of scores between two sets of points, and some things that are made of its lines."""
    rng = random.Random(seed)
    batch, m, n, depth = (
        rng.choice([1, 3]),
        rng.choice([16, 70, 129]),
        rng.choice([17, 64, 200]),
        rng.choice([8, 24, 72]),
    )
    dtype, width = rng.choice([BF16, np.float16, np.float32]), rng.choice([8, 40])
    uses = rng.sample(
        ["nearest", "farthest", "within", "spread", "weighed", "pooled", "above the rest"], rng.choice([1, 2, 3])
    )
    # An odd number of 13 bits is more than TensorFloat-32 holds.
    is_exact = rng.random() < 0.5
    scale = 4099 if is_exact and dtype is np.float32 and not {"spread", "above the rest"} & set(uses) else 1

    def function(x, y, bias, values):
        def product(pattern, a, b):
            precision = "highest" if is_exact else "default"
            return jnp.einsum(pattern, a, b, precision=precision, preferred_element_type=np.float32)

        table = bias - 2 * product("bmk,bnk->bmn", x, y)
        weights = jnp.clip(table, 0, 3).astype(dtype)
        made = {
            "nearest": lambda: table.min(-1),
            "farthest": lambda: table.max(-2),
            "within": lambda: jnp.where(table < 2, 1.0, 0.0).sum(-1),
            "spread": lambda: jnp.abs(table).sum((-2, -1)),
            "weighed": lambda: product("bmn,bnw->bmw", weights, values),
            "pooled": lambda: product("bmn,bmk->bnk", weights, x),
            "above the rest": lambda: (table - table.min(-1, keepdims=True)).sum(-1),
        }
        return [made[use]() for use in uses]

    shapes = (batch, m, depth), (batch, n, depth), (batch, n, width)
    x, y, values = (small(rng, shape, dtype, 2) for shape in shapes)
    return function, [x * scale, y, small(rng, n, np.float32), values * scale]


def random_convolution(seed):
    """A layer with its gradients, each of whose convolutions has an epilogue."""
    rng = random.Random(seed)
    sides, window = [rng.choice([5, 9, 14]) for _ in range(rng.choice([1, 2, 2]))], rng.choice([2, 3, 3, 5])
    inputs, outputs, dtype = rng.choice([3, 8, 24, 40]), rng.choice([5, 16, 48, 72]), rng.choice([BF16, np.float32])
    stride, dilation = rng.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
    space, batch = "HW"[: len(sides)], rng.choice([2, 7])
    layout = rng.choice([f"N{space}C", f"N{space}C", f"NC{space}"])
    settings = {"rhs_dilation": (dilation,) * len(sides), "dimension_numbers": (layout, f"{space}IO", f"N{space}C")}

    def layer(x, w, bias):
        y = lax.conv_general_dilated(x, w, (stride,) * len(sides), "SAME", precision="default", **settings)
        return nn.relu(y + bias)

    def function(x, w, bias):
        y, pull_back = ofx.vjp(layer, x, w, bias)
        dx, dw, _ = pull_back(jnp.minimum(y, 1))
        return y, y.astype(np.float32).sum(range(y.ndim - 1)), jnp.where(x > 0, dx, x), jnp.maximum(dw, w)

    shape = (batch, *sides, inputs) if layout[-1] == "C" else (batch, inputs, *sides)
    shapes = shape, (*[window] * len(sides), inputs, outputs), (outputs,)
    return function, [small(rng, each, dtype, 1) for each in shapes]


def bounded(x):
    """Keeps integers small. Its derivative is one."""
    return x - lax.stop_gradient(jnp.round(x / 4) * 4)


def random_step(rng, width, dtype):
    """A change of a `[batch, width]` state that keeps its rows apart."""
    shift, precision = rng.randrange(1, width), rng.choice(["default", "highest"])

    def product(x, w):
        return jnp.matmul(x.astype(dtype), w.astype(dtype), precision=precision, preferred_element_type=np.float32)

    def doubled_until_large(row):
        return lax.while_loop(lambda v: jnp.abs(v).sum() < 9, lambda v: 2 * jnp.abs(v) + 1, row)

    steps = [
        lambda x, w, i: product(x, w),
        lambda x, w, i: product(x, w.T) + x,
        lambda x, w, i: product(bounded(product(x, w[:, :5])), w[:5]),
        lambda x, w, i: x + x.sum(1, keepdims=True),
        lambda x, w, i: x - lax.stop_gradient(x.max(1, keepdims=True)),
        lambda x, w, i: jnp.roll(x, shift, 1) + x,
        lambda x, w, i: x + jnp.arange(len(x))[:, None] % 3 + i,
        lambda x, w, i: x + w[i % width],
        lambda x, w, i: jnp.take_along_axis(x, jnp.abs(x).astype(int) % width, 1),
        lambda x, w, i: lax.cond(i % 2 == 0, lambda: product(x, w), lambda: 1 - x),
        lambda x, w, i: lax.fori_loop(0, 3, lambda _, y: bounded(product(y, w)), x),
        lambda x, w, i: x + lax.stop_gradient(ofx.vmap(doubled_until_large)(lax.stop_gradient(x))),
        lambda x, w, i: x + ofx.random.randint(ofx.random.key(i), x.shape, 0, 2),
        lambda x, w, i: jnp.cumsum(x, 1),
    ]
    return rng.choice(steps)


def random_loop(seed):
    rng = random.Random(seed)
    batch, width, length = rng.choice([1, 5, 12, 48, 130]), rng.choice([6, 16, 32, 37, 64]), rng.choice([5, 9])
    steps = [random_step(rng, width, rng.choice([BF16, np.float32])) for _ in range(rng.randint(1, 3))]
    summary = rng.choice(
        [lambda x: x, lambda x: x.sum(1), lambda x: x.sum(0), lambda x: x.sum() / 4, lambda x: x.T @ x]
    )
    reverse, kind = rng.random() < 0.3, rng.choice(["scan", "scan", "gradient", "while", "mapped"])

    def scanned(x, w, inputs):
        def step(x, given):
            x = bounded(x + given[0])
            for change in steps:
                x = bounded(change(x, w, given[1]))
            return x, summary(x)

        return lax.scan(step, x, (inputs, jnp.arange(len(inputs))), reverse=reverse)

    def counted(x, w, inputs):
        def step(state):
            return scanned(state[0], w, inputs[:1])[0], state[1] + 1

        return lax.while_loop(lambda state: state[1] < length + w[0, 0], step, (x, 0))

    functions = {
        "scan": scanned,
        "gradient": ofx.grad(lambda *arrays: scanned(*arrays)[0].sum(), (0, 1, 2)),
        "while": counted,
        "mapped": lambda x, w, inputs: ofx.vmap(scanned, (None, 0, None))(x, jnp.stack([w, -w, w.T]), inputs),
    }
    shapes = (batch, width), (width, width), (length, batch, width)
    # Gradients outgrow the integers that a float holds.
    return functions[kind], [small(rng, shape, np.float32, 1) for shape in shapes], 3e-2 if kind == "gradient" else 0


def fuse_every_chain(setattr):
    """Makes small chains go into blocks where they can, whatever their estimates."""
    setattr(chains, "_WORTH_FUSING_BYTES", 1)
    setattr(chains, "_LEAST_GAIN", 0)


def random_chain(seed):
    """A small network on many rows, alone or mapped, with its gradient or with summaries of its result."""
    rng = random.Random(seed)
    rows, widths = rng.choice([96, 1000, 1536]), [rng.choice([5, 16, 24, 32]) for _ in range(rng.randint(3, 4))]
    dtype, kind = rng.choice([BF16, np.float32]), rng.choice(["value", "summaries", "gradient", "mapped"])

    def network(x, *weights):
        for w in weights:
            x = bounded(jnp.matmul(x.astype(dtype), w.astype(dtype), preferred_element_type=np.float32) + w[0])
            x = x + lax.stop_gradient(x.max(1, keepdims=True)) * (seed % 2)
        return x

    def summaries(x, *weights):
        y = network(x, *weights)
        return y.sum(0) / 4, (y * y).sum() - 1, y.T @ x, y.sum(1)

    def gradient(x, *weights):
        y, pull_back = ofx.vjp(lambda first, last: network(x, first, *weights[1:-1], last), weights[0], weights[-1])
        return pull_back(y % 2)

    def mapped(x, *weights):
        return ofx.vmap(lambda *weights: summaries(x, *weights))(*[jnp.stack([w, -w, w * w]) for w in weights])

    arguments = [small(rng, shape, np.float32, 1) for shape in [(rows, widths[0]), *itertools.pairwise(widths)]]
    function = {"value": network, "summaries": summaries, "gradient": gradient, "mapped": mapped}[kind]
    return function, arguments, 1e-2 if kind == "gradient" else 0
