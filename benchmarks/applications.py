"""Applications written by a model that had not read the compiler. The first ten are bound by products or convolutions.

    python benchmarks/race.py --suite benchmarks/applications.py [--big]

The workloads have the form of those in workloads.py.
"""

import itertools

import ml_dtypes
import numpy as np

WORKLOADS = {}
rng = np.random.default_rng(7)
BF16 = ml_dtypes.bfloat16


def workload(build):
    WORKLOADS[build.__name__] = build
    return build


def normal(*shape, scale=1.0, dtype=np.float32):
    return (rng.standard_normal(shape, dtype=np.float32) * np.float32(scale)).astype(dtype)


def uniform(*shape):
    return rng.random(shape, dtype=np.float32)


def integers(high, *shape):
    return rng.integers(0, high, shape, dtype=np.int32)


def weight(*shape, dtype=np.float32):
    """A matrix or a convolution kernel whose last axis is the output, scaled by its fan-in."""
    return normal(*shape, scale=np.prod(shape[:-1]) ** -0.5, dtype=dtype)


def linear(inputs, outputs):
    return {"w": weight(inputs, outputs), "b": normal(outputs, scale=0.1)}


def affine(p, x):
    """Parameters are kept in float32 and cast to the type of the activations."""
    return x @ p["w"].astype(x.dtype) + p["b"].astype(x.dtype)


def standardise(jnp, x, axes=-1):
    wide = x.astype(jnp.float32)
    return ((wide - wide.mean(axes, keepdims=True)) / jnp.sqrt(wide.var(axes, keepdims=True) + 1e-5)).astype(x.dtype)


@workload
def vit_adamw_step(lib, jnp, big):
    """A whole mixed-precision training step of a vision transformer, with label smoothing and AdamW."""
    batch, side, width, depth, classes, dtype = (
        (96, 224, 384, 6, 1000, BF16) if big else (3, 112, 192, 2, 100, np.float32)
    )
    grid = side // 16

    def loss(params, images, labels):
        patches = (
            images.reshape(batch, grid, 16, grid, 16, 3).transpose(0, 1, 3, 2, 4, 5).reshape(batch, grid * grid, -1)
        )
        token = jnp.tile(params["token"].astype(dtype), (batch, 1, 1))
        x = jnp.concatenate([token, affine(params["embed"], patches)], 1) + params["position"].astype(dtype)
        for p in params["blocks"]:
            q, k, v = (
                t.reshape(batch, -1, width // 64, 64) for t in jnp.split(affine(p["qkv"], standardise(jnp, x)), 3, -1)
            )
            attention = lib.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q / 8, k).astype(jnp.float32)).astype(dtype)
            x = x + affine(p["out"], jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape))
            x = x + affine(p["down"], lib.nn.gelu(affine(p["up"], standardise(jnp, x))))
        logits = affine(params["head"], standardise(jnp, x[:, 0]).astype(jnp.float32))
        targets = 0.9 * lib.nn.one_hot(labels, classes) + 0.1 / classes
        return -(targets * lib.nn.log_softmax(logits)).sum(-1).mean()

    def step(params, first, second, images, labels):
        value, grads = lib.value_and_grad(loss)(params, images, labels)
        first = lib.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
        second = lib.tree.map(lambda v, g: 0.99 * v + 0.01 * g**2, second, grads)
        params = lib.tree.map(lambda p, m, v: p - 1e-3 * (m / (jnp.sqrt(v) + 1e-8) + 0.05 * p), params, first, second)
        return value, params, first, second

    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    params = {
        "embed": linear(768, width),
        "token": normal(1, 1, width),
        "position": normal(grid * grid + 1, width, scale=0.1),
        "blocks": [{name: linear(*shape) for name, shape in shapes.items()} for _ in range(depth)],
        "head": linear(width, classes),
    }
    first, second = lib.tree.map(np.zeros_like, params), lib.tree.map(lambda p: np.full_like(p, 1e-4), params)
    return step, (params, first, second, normal(batch, side, side, 3, dtype=dtype), integers(classes, batch))


@workload
def wavenet_grad(lib, jnp, big):
    """Gated, dilated causal convolutions with skip connections that predict the next audio sample."""
    batch, length, c, depth, dtype = (6, 15_999, 192, 10, BF16) if big else (2, 1499, 40, 5, np.float32)

    def loss(params, audio):
        x, skips = params["embed"][audio[:, :-1]].astype(dtype), 0
        for i, (kernel, project) in enumerate(params["layers"]):
            h = lib.lax.conv_general_dilated(
                x, kernel, (1,), [(2 * 2**i, 0)], rhs_dilation=(2**i,), dimension_numbers=("NWC", "WIO", "NWC")
            )
            residual, skip = jnp.split((jnp.tanh(h[..., :c]) * lib.nn.sigmoid(h[..., c:])) @ project, 2, -1)
            x, skips = (x + residual) * 0.5**0.5, skips + skip
        log_p = lib.nn.log_softmax((lib.nn.elu(skips) @ params["head"]).astype(jnp.float32))
        return -jnp.take_along_axis(log_p, audio[:, 1:, None], -1).mean()

    layers = [(weight(3, c, 2 * c, dtype=dtype), weight(c, 2 * c, dtype=dtype)) for _ in range(depth)]
    params = {"embed": normal(256, c), "layers": layers, "head": weight(c, 256, dtype=dtype)}
    return lib.value_and_grad(loss), (params, integers(128, batch, length + 1) + integers(128, batch, length + 1))


@workload
def gan_penalty_grad(lib, jnp, big):
    """A discriminator's gradient, with an R1 penalty, against a generator of transposed convolutions."""
    batch, seed, c = (100, 6, 48) if big else (3, 3, 6)

    def generate(params, z):
        x = affine(params[0], z).reshape(batch, seed, seed, -1)
        for kernel in params[1:]:
            x = lib.lax.conv_transpose(lib.nn.silu(standardise(jnp, x, (0, 1, 2))), kernel, (2, 2), "SAME")
        return jnp.tanh(x)

    def judge(params, x):
        for kernel in params[:-1]:
            x = lib.nn.silu(
                lib.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            )
        return x.reshape(batch, -1) @ params[-1]

    def loss(critic, generator, real, z):
        slope = lib.grad(lambda x: judge(critic, x).sum())(real)
        adversarial = lib.nn.softplus(judge(critic, generate(generator, z))) + lib.nn.softplus(-judge(critic, real))
        return adversarial.mean() + 5 * jnp.square(slope).sum((1, 2, 3)).mean()

    widths = [3, 2 * c, 4 * c, 8 * c, 12 * c]
    pairs = list(itertools.pairwise(widths))
    critic = [1.5 * weight(4, 4, a, b) for a, b in pairs] + [weight(seed * seed * widths[-1], 1)]
    generator = [linear(100, seed * seed * widths[-1])] + [weight(4, 4, b, a) for a, b in reversed(pairs)]
    return lib.value_and_grad(loss), (
        critic,
        generator,
        2 * uniform(batch, 16 * seed, 16 * seed, 3) - 1,
        normal(batch, 100),
    )


@workload
def volume_segmenter(lib, jnp, big):
    """Inference with a 3-D network on medical scans: instance norm, max pooling, and averaging over a mirror image."""
    batch, shape, c, dtype = (2, (72, 88, 60), 48, BF16) if big else (1, (12, 20, 18), 12, np.float32)
    layout = ("NDHWC", "DHWIO", "NDHWC")

    def block(x, kernel):
        y = lib.lax.conv_general_dilated(x, kernel, (1, 1, 1), "SAME", dimension_numbers=layout)
        return lib.nn.leaky_relu(standardise(jnp, y, (1, 2, 3)))

    def network(p, x):
        fine = block(block(x, p[0]), p[1])
        coarse = lib.lax.reduce_window(fine, -jnp.inf, lib.lax.max, (1, 2, 2, 2, 1), (1, 2, 2, 2, 1), "VALID")
        coarse = block(block(coarse, p[2]), p[3])
        raised = lib.lax.conv_transpose(coarse, p[4], (2, 2, 2), "VALID", dimension_numbers=layout)
        return lib.nn.softmax((block(jnp.concatenate([fine, raised], -1), p[5]) @ p[6]).astype(jnp.float32))

    def run(params, scans):
        return (network(params, scans) + jnp.flip(network(params, jnp.flip(scans, 3)), 3)) / 2

    kernels = [(3, 4, c), (3, c, c), (3, c, 2 * c), (3, 2 * c, 2 * c), (2, 2 * c, c), (3, 2 * c, c)]
    params = [weight(k, k, k, i, o, dtype=dtype) for k, i, o in kernels] + [weight(c, 5, dtype=dtype)]
    return run, (params, normal(batch, *shape, 4, dtype=dtype))


@workload
def lora_preference_grad(lib, jnp, big):
    """Direct preference optimisation of low-rank adapters on a frozen decoder with rotary positions."""
    pairs, length, width, depth, vocab, dtype = (
        (6, 700, 1152, 3, 12_003, BF16) if big else (1, 90, 192, 2, 1003, np.float32)
    )

    def rotate(x):
        angle = jnp.arange(length)[:, None, None] * 10_000.0 ** (-jnp.arange(48) / 48)
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate(
            [a * jnp.cos(angle) - b * jnp.sin(angle), b * jnp.cos(angle) + a * jnp.sin(angle)], -1
        ).astype(dtype)

    def log_likelihood(base, adapters, tokens, prompts):
        x = base["table"][tokens[:, :-1]]
        for p, adapter in zip(base["blocks"], adapters):
            h = standardise(jnp, x)
            projected = {name: h @ p[name] for name in "qkv"}
            for name, (a, b) in adapter.items():
                projected[name] += 0.25 * (h @ a.astype(dtype)) @ b.astype(dtype)
            q, k, v = (projected[name].reshape(2 * pairs, length, -1, 96) for name in "qkv")
            x = x + lib.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True).reshape(x.shape) @ p["o"]
            x = x + jnp.square(lib.nn.relu(standardise(jnp, x) @ p["up"])) @ p["down"]
        logits = (standardise(jnp, x) @ base["table"].T).astype(jnp.float32) * width**-0.5
        log_p = jnp.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0] - lib.nn.logsumexp(logits, -1)
        return jnp.mean(log_p, -1, where=jnp.arange(length) >= jnp.tile(prompts, 2)[:, None])

    def loss(adapters, base, tokens, prompts):
        ratio = log_likelihood(base, adapters, tokens, prompts) - log_likelihood(base, [{}] * depth, tokens, prompts)
        return -lib.nn.log_sigmoid(2 * (ratio[:pairs] - ratio[pairs:])).mean()

    shapes = dict.fromkeys("qkvo", (width, width)) | {"up": (width, 3 * width), "down": (3 * width, width)}
    blocks = [{name: weight(*shape, dtype=dtype) for name, shape in shapes.items()} for _ in range(depth)]
    adapters = [{name: (weight(width, 12), weight(12, width)) for name in "qv"} for _ in range(depth)]
    base = {"table": normal(vocab, width, dtype=dtype), "blocks": blocks}
    return lib.value_and_grad(loss), (
        adapters,
        base,
        integers(vocab, 2 * pairs, length + 1),
        integers(length // 2, pairs),
    )


@workload
def navier_stokes_pinn_grad(lib, jnp, big):
    """A physics-informed network whose loss holds first and second derivatives in space."""
    points, width = (15_000, 400) if big else (400, 60)

    def flow(params, x):
        for p in params[:-1]:
            x = jnp.sin(affine(p, x))
        return affine(params[-1], x)

    def residual(params, x):
        velocity = flow(params, x)[:2]
        first = lib.jacfwd(flow, 1)(params, x)
        second = lib.jacfwd(lib.jacfwd(flow, 1), 1)(params, x)
        momentum = first[:2] @ velocity + first[2] - 0.05 * jnp.trace(second[:2], axis1=1, axis2=2)
        return jnp.square(momentum).sum() + jnp.square(first[0, 0] + first[1, 1])

    def loss(params, inside, lid):
        return (
            lib.vmap(residual, (None, 0))(params, inside).mean()
            + jnp.square(flow(params, lid) - jnp.array([1.0, 0, 0])).mean()
        )

    sizes = [2, width, width, width, width, 3]
    params = [linear(a, b) for a, b in itertools.pairwise(sizes)]
    return lib.value_and_grad(loss), (params, normal(points, 2), normal(points // 10, 2))


@workload
def coupled_cluster_doubles(lib, jnp, big):
    """Three updates of doubles amplitudes by ladder and ring contractions of density-fitted integrals."""
    o, v, auxiliary = (26, 102, 330) if big else (7, 26, 60)

    def run(factors, occupied, virtual):
        factors = factors + factors.transpose(0, 2, 1)
        oo, ov, vv = factors[:, :o, :o], factors[:, :o, o:], factors[:, o:, o:]
        oovv, oooo = jnp.einsum("Qia,Qjb->ijab", ov, ov), jnp.einsum("Qki,Qlj->klij", oo, oo)
        vvvv, ovov = jnp.einsum("Qac,Qbd->abcd", vv, vv), jnp.einsum("Qkj,Qbc->kbjc", oo, vv)
        gap = occupied[:, None] - virtual
        denominator = gap[:, None, :, None] + gap[None, :, None, :]
        t = oovv / denominator
        for _ in range(3):
            holes = oooo + jnp.einsum("klcd,ijcd->klij", oovv, t)
            ladders = jnp.einsum("abcd,ijcd->ijab", vvvv, t) + jnp.einsum("klij,klab->ijab", holes, t)
            u = 2 * t - t.swapaxes(2, 3)
            dressed = oovv + 0.5 * jnp.einsum("klcd,jlbd->kjcb", oovv, u)
            rings = jnp.einsum("ikac,kjcb->ijab", u, dressed)
            rings -= jnp.einsum("ikac,kbjc->ijab", t, ovov) + jnp.einsum("kjac,kbic->ijab", t, ovov)
            t = (oovv + ladders + rings + rings.transpose(1, 0, 3, 2)) / denominator
        return jnp.einsum("ijab,ijab->", 2 * oovv - oovv.swapaxes(2, 3), t), t

    return run, (
        normal(auxiliary, o + v, o + v, scale=0.3 * (v * auxiliary**0.5) ** -0.5),
        -1 - uniform(o),
        0.5 + 2 * uniform(v),
    )


@workload
def topic_factorisation(lib, jnp, big):
    """Non-negative matrix factorisation by multiplicative updates on the Kullback-Leibler divergence."""
    documents, words, topics = (7000, 4100, 500) if big else (450, 610, 50)

    def run(counts, w, h):
        def update(_, state):
            w, h = state
            h = h * (w.T @ (counts / (w @ h + 1e-9))) / w.sum(0)[:, None]
            return w * ((counts / (w @ h + 1e-9)) @ h.T) / h.sum(1), h

        w, h = lib.lax.fori_loop(0, 10, update, (w, h))
        fit = w @ h
        return w, h, (lib.scipy.special.xlogy(counts, counts / fit) - counts + fit).mean()

    counts = rng.integers(0, 6, (documents, words), np.uint8).astype(np.float32)
    return run, (counts, 0.1 + uniform(documents, topics), 0.1 + uniform(topics, words))


@workload
def critic_ensemble_step(lib, jnp, big):
    """A soft actor-critic update of ten Q-networks, with a squashed Gaussian policy, momentum and Polyak averaging."""
    batch, width = (6000, 750) if big else (100, 100)

    def network(params, x):
        for p in params[:-1]:
            x = lib.nn.silu(standardise(jnp, affine(p, x)))
        return affine(params[-1], x)

    def values(critics, states, actions):
        return lib.vmap(network, (0, None))(critics, jnp.concatenate([states, actions], -1))[..., 0]

    def step(critics, targets, momentum, actor, data):
        mean, log_std = jnp.split(network(actor, data["next"]), 2, -1)
        std = jnp.exp(jnp.clip(log_std, -5, 0))
        raw = mean + std * lib.random.normal(lib.random.key(3), mean.shape)
        log_p = (
            lib.scipy.stats.norm.logpdf(raw, mean, std) - 2 * (jnp.log(2.0) - raw - lib.nn.softplus(-2 * raw))
        ).sum(-1)
        future = values(targets, data["next"], jnp.tanh(raw)).min(0) - 0.02 * log_p
        goal = data["reward"] + 0.99 * jnp.where(data["done"], 0, future)
        value, grads = lib.value_and_grad(lambda c: jnp.square(values(c, data["state"], data["action"]) - goal).mean())(
            critics
        )
        momentum = lib.tree.map(lambda m, g: 0.9 * m + g, momentum, grads)
        critics = lib.tree.map(lambda p, m: p - 0.01 * m, critics, momentum)
        return value, critics, lib.tree.map(lambda t, p: 0.995 * t + 0.005 * p, targets, critics), momentum

    def layers(*sizes):
        return [linear(a, b) for a, b in itertools.pairwise(sizes)]

    critics, targets = (
        lib.tree.map(lambda *members: np.stack(members), *[layers(393, width, width, width, 1) for _ in range(10)])
        for _ in range(2)
    )
    data = {
        "state": normal(batch, 376),
        "action": np.tanh(normal(batch, 17)),
        "next": normal(batch, 376),
        "reward": 3 + normal(batch),
        "done": uniform(batch) < 0.05,
    }
    return step, (critics, targets, lib.tree.map(np.zeros_like, critics), layers(376, width, width, 34), data)


@workload
def cross_network_grad(lib, jnp, big):
    """A click-through model: 26 embedded fields and 13 numbers, full-rank feature crosses, then a deep tower."""
    batch, rows, size, tower, dtype = (30_000, 5003, 48, 1000, BF16) if big else (300, 203, 10, 120, np.float32)
    width = 26 * size + 13

    def loss(params, ids, numbers, clicks):
        embedded = params["tables"][jnp.arange(26), ids].reshape(batch, -1).astype(dtype)
        x = start = jnp.concatenate([embedded, jnp.log1p(numbers)], -1)
        for p in params["crosses"]:
            x = start * affine(p, x) + x
        for p in params["tower"]:
            x = lib.nn.gelu(affine(p, x))
        logits = affine(params["head"], x.astype(jnp.float32))[:, 0]
        return (lib.nn.softplus(logits) - clicks * logits).mean()

    params = {
        "tables": normal(26, rows, size, scale=0.5),
        "crosses": [linear(width, width) for _ in range(4)],
        "tower": [linear(width, tower), linear(tower, tower // 2)],
        "head": linear(tower // 2, 1),
    }
    return lib.value_and_grad(loss), (
        params,
        integers(rows, batch, 26),
        (3 * uniform(batch, 13)).astype(dtype),
        uniform(batch) < 0.1,
    )


@workload
def mel_loss_grad(lib, jnp, big):
    """A vocoder's loss between log-mel spectrograms at three resolutions."""
    clips, samples = (64, 110_250) if big else (3, 11_025)

    def log_mel(audio, size, hop, bands):
        padded = jnp.pad(audio, ((0, 0), (size // 2, size // 2)), mode="reflect")
        frames = padded[:, hop * jnp.arange(samples // hop)[:, None] + jnp.arange(size)]
        spectrum = jnp.fft.rfft(frames * jnp.hanning(size))
        mel = np.log1p(np.fft.rfftfreq(size, 1 / 22_050) / 700)
        filters = np.maximum(0, 1 - np.abs(mel[:, None] / mel[-1] * (bands + 1) - np.arange(1, bands + 1)))
        return jnp.log((spectrum.real**2 + spectrum.imag**2) @ filters.astype(np.float32) / size + 0.1)

    def loss(audio, target):
        settings = [(400, 100, 40), (1024, 240, 80), (1800, 450, 100)]
        return sum(jnp.square(log_mel(audio, *s) - log_mel(target, *s)).mean() for s in settings)

    return lib.value_and_grad(loss), (normal(clips, samples), normal(clips, samples))


@workload
def graph_attention_grad(lib, jnp, big):
    """Two layers of graph attention, with a softmax over each node's incoming edges, on a citation-sized graph."""
    nodes, edges, dtype = (169_343, 1_166_243, BF16) if big else (2708, 13_264, np.float32)

    def loss(params, x, senders, receivers, labels, training):
        for w, a in params[0]:
            h = (x @ w).astype(jnp.float32).reshape(nodes, 6, 20)
            scores = (lib.nn.silu(h[senders] + h[receivers]) * a).sum(-1)
            top = lib.lax.stop_gradient(jnp.full((nodes, 6), -jnp.inf).at[receivers].max(scores))
            share = jnp.exp(scores - top[receivers])
            share = share / jnp.zeros((nodes, 6)).at[receivers].add(share)[receivers]
            x = lib.nn.elu(h.at[receivers].add(share[..., None] * h[senders])).reshape(nodes, -1).astype(dtype)
        log_p = lib.nn.log_softmax((x @ params[1]).astype(jnp.float32))
        return -(log_p[jnp.arange(nodes), labels] * training).sum() / training.sum()

    params = [(weight(n, 120, dtype=dtype), normal(6, 20, scale=0.2)) for n in (100, 120)], weight(120, 40, dtype=dtype)
    graph = integers(nodes, edges), np.sort((nodes * uniform(edges) ** 2).astype(np.int32) % nodes)
    return lib.value_and_grad(loss), (
        params,
        normal(nodes, 100, dtype=dtype),
        *graph,
        integers(40, nodes),
        uniform(nodes) < 0.5,
    )


@workload
def asian_option_greeks(lib, jnp, big):
    """Monte Carlo prices under stochastic volatility, with pathwise sensitivities in forward mode."""
    paths, days = (750_000, 126) if big else (3000, 63)

    def prices(market, strikes):
        spot, rate, volatility, reversion, roughness = market
        dt = 0.5 / days

        def day(state, key):
            log_s, log_v, total = state
            z = lib.random.normal(key, (2, paths)) * dt**0.5
            v = jnp.exp(log_v)
            log_s += (rate - v**2 / 2) * dt + v * z[0]
            log_v += reversion * (jnp.log(volatility) - log_v) * dt + roughness * (0.8 * z[1] - 0.6 * z[0])
            return (log_s, log_v, total + jnp.exp(log_s)), None

        start = jnp.full(paths, jnp.log(spot)), jnp.full(paths, jnp.log(volatility)), jnp.zeros(paths)
        average = lib.lax.scan(day, start, lib.random.split(lib.random.key(5), days))[0][2] / days
        value = jnp.exp(-0.5 * rate) * (lib.nn.softplus(100 * (average - strikes[:, None])) / 100).mean(1)
        return value, value

    def run(markets, strikes):
        return lib.jacfwd(prices, has_aux=True)(markets[0], strikes)

    return run, (
        np.float32([[1, 0.03, 0.2, 1.5, 0.6], [1.02, 0.04, 0.25, 2, 0.5]]),
        np.linspace(0.8, 1.2, 11, dtype=np.float32),
    )


@workload
def tagger_crf_grad(lib, jnp, big):
    """The likelihood of a linear-chain conditional random field on sentences of unequal length."""
    batch, length, tags = (600, 150, 37) if big else (12, 50, 19)

    def sentence(transitions, emissions, labels, size):
        def forward(alpha, inputs):
            emission, present = inputs
            joint = lib.nn.logsumexp(alpha[:, None] + transitions, 0) + emission
            scale = lib.nn.logsumexp(joint)
            return jnp.where(present, joint - scale, alpha), jnp.where(present, scale, 0)

        present = jnp.arange(length) < size
        scales = lib.lax.scan(forward, lib.nn.log_softmax(emissions[0]), (emissions[1:], present[1:]))[1]
        gold = emissions[jnp.arange(length), labels] @ present + transitions[labels[:-1], labels[1:]] @ present[1:]
        return lib.nn.logsumexp(emissions[0]) + scales.sum() - gold

    def loss(transitions, emissions, labels, sizes):
        return lib.vmap(sentence, (None, 0, 0, 0))(transitions, emissions, labels, sizes).mean()

    args = (
        normal(tags, tags),
        normal(batch, length, tags),
        integers(tags, batch, length),
        length - integers(length - 5, batch),
    )
    return lib.value_and_grad(loss, (0, 1)), args


@workload
def sinkhorn_colour_transfer(lib, jnp, big):
    """Entropic optimal transport between two palettes in the log domain, then the barycentric map."""
    n, m = (7000, 9100) if big else (350, 450)

    def run(x, y):
        cost = jnp.square(x[:, None] - y).sum(-1)

        def update(_, potentials):
            f = -0.05 * lib.nn.logsumexp((potentials[1] - cost) / 0.05, 1, b=1 / m)
            return f, -0.05 * lib.nn.logsumexp((f[:, None] - cost) / 0.05, 0, b=1 / n)

        f, g = lib.lax.fori_loop(0, 25, update, (jnp.zeros(n), jnp.zeros(m)))
        return f.mean() + g.mean(), lib.nn.softmax((g - cost) / 0.05) @ y

    return run, (uniform(n, 3), uniform(m, 3) ** 2)


@workload
def optical_flow_loss_grad(lib, jnp, big):
    """An unsupervised flow loss: bilinear warping, structural similarity, and edge-aware smoothness."""
    batch, height, width = (12, 375, 1242) if big else (2, 47, 155)

    def warp(image, flow):
        where = [jnp.arange(height)[:, None] + flow[..., 0], jnp.arange(width) + flow[..., 1]]
        return lib.vmap(lambda plane: lib.scipy.ndimage.map_coordinates(plane, where, order=1, mode="nearest"), 2, 2)(
            image
        )

    def pool(x):
        return lib.lax.reduce_window(x, 0.0, lib.lax.add, (1, 3, 3, 1), (1, 1, 1, 1), "VALID") / 9

    def loss(flow, a, source):
        b = lib.vmap(warp)(source, flow)
        mean_a, mean_b = pool(a), pool(b)
        spread, covariance = pool(a * a) + pool(b * b) - mean_a**2 - mean_b**2, pool(a * b) - mean_a * mean_b
        similarity = (
            (2 * mean_a * mean_b + 1e-4) * (2 * covariance + 9e-4) / ((mean_a**2 + mean_b**2 + 1e-4) * (spread + 9e-4))
        )
        total = 0.85 * (1 - similarity).mean() / 2 + 0.15 * jnp.sqrt(jnp.square(a - b) + 1e-3).mean()
        for axis in (1, 2):
            edges = jnp.abs(jnp.diff(a, axis=axis)).mean(-1, keepdims=True)
            total += 0.01 * (jnp.abs(jnp.diff(flow, axis=axis)) * jnp.exp(-edges)).mean()
        return total

    flow = normal(batch, 1, 1, 2, scale=4) + normal(batch, height, width, 2, scale=0.7)
    return lib.value_and_grad(loss), (flow, uniform(batch, height, width, 3), uniform(batch, height, width, 3))


@workload
def gene_counts_elbo_grad(lib, jnp, big):
    """Variational inference for a zero-inflated negative binomial model of single-cell counts."""
    cells, genes, draws = (6500, 3100, 5) if big else (130, 310, 4)
    gammaln = lib.scipy.special.gammaln

    def elbo(posterior, counts, kinds, key):
        keys = lib.random.split(key, len(posterior))
        z = {
            name: mean + jnp.exp(log_std) * lib.random.normal(k, mean.shape)
            for k, (name, (mean, log_std)) in zip(keys, posterior.items())
        }
        r = jnp.exp(z["dispersion"])
        odds = z["depth"][:, None] + z["expression"][kinds] - z["dispersion"]
        zero = r * lib.nn.log_sigmoid(-odds)
        positive = gammaln(counts + r) - gammaln(r) - gammaln(counts + 1) + zero + counts * lib.nn.log_sigmoid(odds)
        likelihood = jnp.where(counts == 0, jnp.logaddexp(z["dropout"], zero), positive) - lib.nn.softplus(z["dropout"])
        divergence = sum(
            (mean**2 + jnp.exp(2 * log_std) - 1 - 2 * log_std).sum() / 2 for mean, log_std in posterior.values()
        )
        return (likelihood.sum() - divergence) / cells

    def loss(posterior, counts, kinds):
        return -lib.vmap(lambda key: elbo(posterior, counts, kinds, key))(
            lib.random.split(lib.random.key(9), draws)
        ).mean()

    shapes = {"depth": (cells,), "expression": (14, genes), "dispersion": (genes,), "dropout": (genes,)}
    posterior = {name: (normal(*shape, scale=0.5), normal(*shape, scale=0.1) - 1.5) for name, shape in shapes.items()}
    return lib.value_and_grad(loss), (posterior, np.floor(20 * uniform(cells, genes) ** 5), integers(14, cells))


@workload
def particle_mesh_gravity(lib, jnp, big):
    """Cosmological particles: cloud-in-cell painting, a Poisson solve by FFT, and reading the forces back."""
    side, particles = (160, 3_000_000) if big else (24, 12_000)
    offsets = np.indices((2, 2, 2), dtype=np.int32).reshape(3, 8).T

    def run(x, v):
        k = 2 * jnp.pi * jnp.fft.fftfreq(side)
        k2 = k[:, None, None] ** 2 + k[:, None] ** 2 + (2 * jnp.pi * jnp.fft.rfftfreq(side)) ** 2
        green = jnp.where(k2 > 0, -jnp.exp(-k2) / jnp.maximum(k2, 1e-9), 0)

        def step(state, _):
            x, v = state
            corners = jnp.floor(x)[:, None] + offsets
            share = (1 - jnp.abs(x[:, None] - corners)).prod(-1)
            cells = tuple(jnp.moveaxis(corners.astype(jnp.int32) % side, -1, 0))
            density = jnp.zeros((side,) * 3).at[cells].add(share)
            potential = jnp.fft.irfftn(green * jnp.fft.rfftn(density), density.shape)
            force = (
                jnp.stack([jnp.roll(potential, 1, axis) - jnp.roll(potential, -1, axis) for axis in range(3)], -1) / 2
            )
            v = v + 0.2 * (force[cells] * share[..., None]).sum(1)
            return (x + 0.2 * v, v), density.var()

        return lib.lax.scan(step, (x, v), None, length=4)

    return run, (side * uniform(particles, 3), normal(particles, 3, scale=0.3))


@workload
def implicit_als_sweep(lib, jnp, big):
    """Half a sweep of alternating least squares for implicit feedback: one small Cholesky solve for each user."""
    users, items, history, rank = (30_000, 26_744, 70, 40) if big else (300, 1682, 30, 20)

    def run(factors, seen, plays, lengths):
        shared = factors.T @ factors + 0.1 * jnp.eye(rank)

        def user(seen, plays, length):
            y = factors[seen] * (jnp.arange(history) < length)[:, None]
            confidence = 10 * jnp.log1p(plays)
            factor = lib.scipy.linalg.cho_factor(shared + (y.T * confidence) @ y, lower=True)
            return lib.scipy.linalg.cho_solve(factor, (1 + confidence) @ y)

        return lib.vmap(user)(seen, plays, lengths)

    histories = integers(items, users, history), 1 + integers(20, users, history), 1 + integers(history, users)
    return run, (normal(items, rank, scale=0.1), *histories)


@workload
def cox_bootstrap(lib, jnp, big):
    """Bayesian bootstrap replicates of a proportional hazards model with tied times, each given five gradient steps."""
    patients, replicates = (90_001, 500) if big else (2001, 20)

    def run(x, days, died):
        order = jnp.argsort(-days)
        x, days, died = x[order], days[order], died[order]
        last_tied = jnp.searchsorted(-days, -days, side="right") - 1

        def fit(key):
            w = lib.random.exponential(key, (patients,))

            def loss(beta):
                risk = x @ beta
                at_risk = jnp.cumsum(w * jnp.exp(risk))[last_tied]
                return -jnp.average(risk - jnp.log(at_risk), weights=w * died)

            return lib.lax.fori_loop(0, 5, lambda _, beta: beta - 0.5 * lib.grad(loss)(beta), jnp.zeros(13))

        betas = lib.vmap(fit)(lib.random.split(lib.random.key(11), replicates))
        return betas, jnp.quantile(betas, jnp.array([0.025, 0.5, 0.975]), axis=0)

    x = normal(patients, 13)
    days = 300 * rng.exponential(size=patients) * np.exp(-x @ normal(13, scale=0.2))
    return run, (x, np.minimum(days, 1500).astype(np.int32), uniform(patients) < 0.7)
