"""Projects written by a model that had not read the compiler. The first ten are bound by products or convolutions.

    python benchmarks/race.py --suite benchmarks/projects.py [--big]

The workloads have the form of those in workloads.py.
"""

import functools
import itertools

import ml_dtypes
import numpy as np

WORKLOADS = {}
rng = np.random.default_rng(17)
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


def weights(dtype, **shapes):
    return {name: weight(*shape, dtype=dtype) for name, shape in shapes.items()}


def layer_norm(jnp, x):
    wide = x.astype(jnp.float32)
    return ((wide - wide.mean(-1, keepdims=True)) / jnp.sqrt(wide.var(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def rms_norm(lib, x):
    wide = x.astype(np.float32)
    return (wide * lib.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


@workload
def latent_attention_prefill(lib, jnp, big):
    """Prompts through a decoder with multi-head latent attention, which caches one low-rank vector for each token."""
    batch, length, heads, d, rank, dtype = (6, 1450, 10, 128, 448, BF16) if big else (2, 115, 5, 32, 56, np.float32)
    width, hidden = heads * d, 27 * d

    def rotate(x):
        angle = jnp.outer(jnp.arange(length), 1e4 ** -jnp.linspace(0, 1, d // 4, endpoint=False))[:, None]
        cos, sin = jnp.cos(angle).astype(dtype), jnp.sin(angle).astype(dtype)
        even, odd = x[..., ::2], x[..., 1::2]
        return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)

    def block(x, p):
        h = rms_norm(lib, x)
        q = (rms_norm(lib, h @ p["q_down"]) @ p["q_up"]).reshape(batch, length, heads, -1)
        latent, position = jnp.split(h @ p["kv_down"], [rank], -1)
        k, v = jnp.split((rms_norm(lib, latent) @ p["kv_up"]).reshape(batch, length, heads, -1), 2, -1)
        q = jnp.concatenate([q[..., :d], rotate(q[..., d:])], -1)
        k = jnp.concatenate([k, jnp.repeat(rotate(position[:, :, None]), heads, 2)], -1)
        scores = jnp.einsum("bshd,bthd->bhst", q, k, preferred_element_type=jnp.float32) / (1.5 * d) ** 0.5
        attention = lib.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e30)).astype(dtype)
        x += jnp.einsum("bhst,bthd->bshd", attention, v).reshape(x.shape) @ p["out"]
        h = rms_norm(lib, x)
        return x + (lib.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], latent

    def run(embedding, layers, tokens):
        x, cache = lib.lax.scan(block, embedding[tokens], layers)
        return rms_norm(lib, x[:, -1]) @ embedding.T, cache

    shapes = {
        "q_down": (width, 5 * d),
        "q_up": (5 * d, 3 * width // 2),
        "kv_down": (width, rank + d // 2),
        "kv_up": (rank, 2 * width),
        "out": (width, width),
        "gate": (width, hidden),
        "up": (width, hidden),
        "down": (hidden, width),
    }
    layers = {name: normal(3, *shape, scale=shape[0] ** -0.5, dtype=dtype) for name, shape in shapes.items()}
    return run, (normal(4099, width, dtype=dtype), layers, integers(4099, batch, length))


@workload
def slot_attention_grad(lib, jnp, big):
    """Object discovery: slots compete for an image's features, and each is decoded into colours and a mask."""
    batch, side, c, slots = (22, 60, 96, 7) if big else (2, 14, 24, 5)

    def convolutions(x, kernels):
        for w in kernels:
            x = lib.nn.gelu(lib.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout))
        return x

    def loss(p, images, noise):
        ramp = jnp.mgrid[:side, :side].transpose(1, 2, 0) / (side - 1)
        grid = jnp.concatenate([ramp, 1 - ramp], -1)
        features = layer_norm(jnp, convolutions(images, p["encoder"]) + grid @ p["place"]).reshape(batch, -1, c)
        k, v, state = features @ p["k"], features @ p["v"], noise
        for _ in range(3):
            share = lib.nn.softmax(jnp.einsum("bnd,bsd->bns", k, layer_norm(jnp, state) @ p["q"]) * c**-0.5) + 1e-8
            update = jnp.einsum("bns,bnd->bsd", share / share.sum(1, keepdims=True), v)
            gate, proposal = jnp.split(jnp.concatenate([state, update], -1) @ p["cell"], 2, -1)
            state += lib.nn.sigmoid(gate) * (jnp.tanh(proposal) - state)
        canvas = convolutions(state.reshape(-1, 1, 1, c) + grid @ p["broadcast"], p["decoder"])
        drawn = (canvas @ p["paint"]).reshape(batch, slots, side, side, 4)
        return jnp.mean(((drawn[..., :3] * lib.nn.softmax(drawn[..., 3:], axis=1)).sum(1) - images) ** 2)

    layout = "NHWC", "HWIO", "NHWC"
    params = weights(np.float32, place=(4, c), broadcast=(4, c), cell=(2 * c, 2 * c), paint=(c, 4))
    params |= {name: weight(c, c) for name in "qkv"}
    params["encoder"] = [1.4 * weight(5, 5, n, c) for n in (3, c, c)]
    params["decoder"] = [1.4 * weight(n, n, c, c) for n in (5, 5, 3)]
    return lib.value_and_grad(loss), (params, uniform(batch, side, side, 3), normal(batch, slots, c))


@workload
def inverse_folding_grad(lib, jnp, big):
    """A protein's sequence from its backbone: node and edge updates over each residue's nearest neighbours."""
    proteins, residues, near, c = (7, 310, 30, 288) if big else (2, 45, 12, 56)

    def perceptron(x, layers):
        for w, b in layers[:-1]:
            x = lib.nn.gelu(x @ w + b, approximate=False)
        return x @ layers[-1][0] + layers[-1][1]

    def nll(params, atoms, neighbours, sequence, length):
        present = jnp.arange(residues) < length
        distance = jnp.linalg.norm(atoms[:, None, :, None] - atoms[neighbours][:, :, None], axis=-1)
        basis = jnp.exp(-(((distance[..., None] - jnp.linspace(2, 22, 16)) / 1.25) ** 2)).reshape(residues, near, -1)
        offset = jnp.clip(neighbours - jnp.arange(residues)[:, None], -32, 32) + 32
        edges = layer_norm(jnp, basis @ params["basis"] + params["offset"][offset])
        nodes = edges.mean(1)

        def context(nodes, edges):
            return jnp.concatenate([jnp.broadcast_to(nodes[:, None], edges.shape), edges, nodes[neighbours]], -1)

        for p in params["layers"]:
            edges = layer_norm(jnp, edges + perceptron(context(nodes, edges), p["edge"]))
            messages = perceptron(context(nodes, edges), p["message"]) * present[neighbours][..., None]
            nodes = layer_norm(jnp, nodes + messages.sum(1) / near)
            nodes = layer_norm(jnp, nodes + perceptron(nodes, p["node"]))
        target = 0.9 * lib.nn.one_hot(sequence, 21) + 0.1 / 21
        return -jnp.sum(present[:, None] * target * lib.nn.log_softmax(nodes @ params["head"]))

    def loss(params, *batch):
        return lib.vmap(functools.partial(nll, params))(*batch).sum() / batch[-1].sum()

    def stack(*sizes):
        return [(weight(m, n), normal(n, scale=0.1)) for m, n in itertools.pairwise(sizes)]

    layers = [
        {"edge": stack(3 * c, c, c, c), "message": stack(3 * c, c, c, c), "node": stack(c, 4 * c, c)} for _ in range(2)
    ]
    params = weights(np.float32, basis=(400, c), offset=(65, c), head=(c, 21)) | {"layers": layers}
    chain = normal(proteins, residues, 3, scale=2.2).cumsum(1)
    neighbours = np.square(chain[:, None] - chain[:, :, None]).sum(-1).argsort(-1)[..., :near].astype(np.int32)
    atoms = chain[:, :, None] + normal(proteins, residues, 5, 3)
    lengths = residues - integers(residues // 3, proteins)
    return lib.value_and_grad(loss), (params, atoms, neighbours, integers(21, proteins, residues), lengths)


@workload
def audio_codec_decoder(lib, jnp, big):
    """Residual codes to a waveform, with channels first: transposed convolutions, snakes and weight norm."""
    batch, frames, c = (11, 215, 1120) if big else (1, 23, 176)
    strides = 8, 5, 4, 2

    def kernel(p):
        return p["g"] * p["v"] / jnp.sqrt(jnp.sum(p["v"] ** 2, (1, 2), keepdims=True))

    def convolve(p, x, dilation=1):
        return lib.lax.conv_general_dilated(x, kernel(p), (1,), "SAME", rhs_dilation=(dilation,)) + p["b"]

    def snake(p, x):
        return x + jnp.sin(p["alpha"] * x) ** 2 / (p["alpha"] + 1e-9)

    def run(params, codes):
        x = sum(book[codes[:, i]] for i, book in enumerate(params["books"])).transpose(0, 2, 1)
        x = convolve(params["first"], x)
        for stride, (up, units) in zip(strides, params["stages"]):
            x = lib.lax.conv_transpose(snake(up, x), kernel(up), (stride,), "SAME", dimension_numbers=layout) + up["b"]
            for dilation, (wide, point) in zip((1, 3, 9), units):
                x = x + convolve(point, snake(point, convolve(wide, snake(wide, x), dilation)))
        return jnp.tanh(convolve(params["last"], snake(params["last"], x)))[:, 0]

    def layer(inputs, outputs, taps, gain=0.5):
        gains, alpha = gain * (0.75 + uniform(outputs, 1, 1) / 2), 0.5 + uniform(inputs, 1)
        return {"v": normal(outputs, inputs, taps), "g": gains, "b": normal(outputs, 1, scale=0.05), "alpha": alpha}

    def stage(n, stride):
        return layer(2 * n, n, 2 * stride, 1.2), [(layer(n, n, 7), layer(n, n, 1)) for _ in range(3)]

    layout = "NCH", "OIH", "NCH"
    params = {
        "books": [normal(1024, c // 2, scale=0.3) for _ in range(9)],
        "first": layer(c // 2, c, 7),
        "stages": [stage(c >> i, stride) for i, stride in enumerate(strides, 1)],
        "last": layer(c // 16, 1, 7),
    }
    return run, (params, integers(1024, batch, 9, frames))


@workload
def world_model_grad(lib, jnp, big):
    """A recurrent state-space model of an agent's episodes: a block-diagonal GRU, balanced KL and two-hot rewards."""
    steps, batch, memory, hidden, seen = (15, 1100, 3072, 768, 223) if big else (7, 18, 240, 90, 39)
    latent, blocks, bins, dtype = 60, 8, 255, BF16 if big else np.float32

    def head(x, layers):
        return (lib.nn.silu(rms_norm(lib, x.astype(dtype) @ layers[0])) @ layers[1]).astype(jnp.float32)

    def gaussian(x):
        return x[..., :latent], lib.nn.softplus(x[..., latent:]) + 0.1

    def divergence(q, p):
        return (jnp.log(p[1] / q[1]) + (q[1] ** 2 + (q[0] - p[0]) ** 2) / (2 * p[1] ** 2) - 0.5).sum(-1)

    def symlog(x):
        return jnp.sign(x) * jnp.log1p(jnp.abs(x))

    def loss(p, observations, actions, rewards, first):
        def observe(state, inputs):
            embedded, action, reset, key = inputs
            h, z = lib.tree.map(lambda x: jnp.where(reset[:, None], 0, x), state)
            x = lib.nn.silu(rms_norm(lib, jnp.concatenate([z, action], -1).astype(dtype) @ p["input"]))
            h = h.reshape(batch, blocks, -1)
            x = jnp.concatenate([h, jnp.repeat(x[:, None], blocks, 1)], -1)
            forget, candidate, update = jnp.split(jnp.einsum("bgi,gio->bgo", x, p["cell"]), 3, -1)
            update = lib.nn.sigmoid(update - 1)
            h = (update * jnp.tanh(lib.nn.sigmoid(forget) * candidate) + (1 - update) * h).reshape(batch, memory)
            mean, spread = gaussian(head(jnp.concatenate([h, embedded], -1), p["posterior"]))
            z = mean + spread * lib.random.normal(key, mean.shape)
            return (h, z), (h, z, (mean, spread))

        embedded = head(symlog(observations), p["encoder"]).astype(dtype)
        start = jnp.zeros((batch, memory), dtype), jnp.zeros((batch, latent))
        keys = lib.random.split(lib.random.key(5), steps)
        h, z, posterior = lib.lax.scan(observe, start, (embedded, actions, first, keys))[1]
        prior, state, stop = gaussian(head(h, p["prior"])), jnp.concatenate([h, z], -1), lib.lax.stop_gradient
        kl = jnp.maximum(divergence(stop(posterior), prior), 1) + jnp.maximum(divergence(posterior, stop(prior)), 1) / 5
        two_hot = jnp.maximum(1 - jnp.abs(symlog(rewards)[..., None] * 12.7 + 127 - jnp.arange(bins)), 0)
        surprise = -(two_hot * lib.nn.log_softmax(head(state, p["reward"]))).sum(-1)
        return (kl + surprise + jnp.square(head(state, p["decoder"]) - symlog(observations)).sum(-1)).mean()

    ends = {
        "encoder": (seen, hidden),
        "posterior": (memory + hidden, 2 * latent),
        "prior": (memory, 2 * latent),
        "reward": (memory + latent, bins),
        "decoder": (memory + latent, seen),
    }
    params = {name: (weight(m, hidden, dtype=dtype), weight(hidden, n, dtype=dtype)) for name, (m, n) in ends.items()}
    params["input"] = weight(latent + 21, hidden, dtype=dtype)
    params["cell"] = normal(blocks, memory // blocks + hidden, 3 * memory // blocks, scale=hidden**-0.5, dtype=dtype)
    episodes = normal(steps, batch, seen, scale=2), normal(steps, batch, 21), normal(steps, batch, scale=3)
    return lib.value_and_grad(loss), (params, *episodes, uniform(steps, batch) < 0.05)


@workload
def sequential_recommender_grad(lib, jnp, big):
    """Next-item prediction by gated attention without a softmax, biased by elapsed time, under a sampled softmax."""
    users, length, heads, d, items, negatives = (90, 211, 6, 96, 54_001, 3000) if big else (4, 51, 3, 24, 3707, 300)
    width, dtype = heads * d, BF16 if big else np.float32

    def unit(x):
        return x * lib.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6)

    def loss(params, history, seconds, counts, sampled):
        table, position = params["items"], jnp.arange(length)
        valid = position < counts[:, None]
        mask = (position[:, None] >= position) & valid[:, None]
        bucket = 32 - lib.lax.clz(jnp.abs(seconds[:, :, None] - seconds[:, None]))
        x = jnp.take(table, history[:, :-1], axis=0).astype(dtype)
        for p in params["layers"]:
            mixed = lib.nn.silu(layer_norm(jnp, x) @ p["uvqk"].astype(dtype))
            u, v, q, k = (part.reshape(users, length, heads, d) for part in jnp.split(mixed, 4, -1))
            bias = p["time"][bucket] + p["place"][position[:, None] - position + length - 1]
            scores = jnp.einsum("bnhd,bmhd->bhnm", q, k) * d**-0.5 + bias[:, None].astype(dtype)
            pooled = jnp.einsum("bhnm,bmhd->bnhd", lib.nn.silu(scores) * mask[:, None] / length, v)
            x = x + (u.reshape(x.shape) * layer_norm(jnp, pooled.reshape(x.shape))) @ p["out"].astype(dtype)
        query, following = unit(x.astype(jnp.float32)), history[:, 1:]
        right = 20 * jnp.sum(query * unit(table[following]), -1)
        wrong = 20 * jnp.dot(query.astype(dtype), unit(table[sampled]).astype(dtype).T).astype(jnp.float32)
        logits = jnp.concatenate([right[..., None], jnp.where(following[..., None] == sampled, -5e4, wrong)], -1)
        return jnp.sum((lib.nn.logsumexp(logits, -1) - right) * valid) / valid.sum()

    def layer():
        biases = {"time": normal(33, scale=0.3), "place": normal(2 * length - 1, scale=0.3)}
        return weights(np.float32, uvqk=(width, 4 * width), out=(width, width)) | biases

    params = {"items": normal(items, width), "layers": [layer() for _ in range(4)]}
    history = (items * uniform(users, length + 1) ** 3).astype(np.int32)
    seconds = integers(90_000, users, length).cumsum(1, dtype=np.int32)
    data = history, seconds, length - integers(length // 2, users), integers(items, negatives)
    return lib.value_and_grad(loss), (params, *data)


@workload
def private_training_step(lib, jnp, big):
    """Differentially private descent on a wide residual network: each example's gradient is clipped, then noised."""
    batch, side, c = (100, 36, 80) if big else (5, 16, 16)

    def convolve(x, w, stride=1):
        w = (w - w.mean((1, 2, 3), keepdims=True)) / (w.std((1, 2, 3), keepdims=True) * w[0].size ** 0.5)
        return lib.lax.conv(x[None], w, (stride, stride), "SAME")[0]

    def activate(x, gain):
        return lib.nn.silu(layer_norm(jnp, x.reshape(8, -1)).reshape(x.shape) * gain[:, None, None])

    def loss(params, image, label):
        x = convolve(image, params["stem"])
        for p, stride in zip(params["blocks"], (1, 2, 2)):
            h = activate(x, p["gains"][0])
            inner = activate(convolve(h, p["first"], stride), p["gains"][1])
            x = convolve(h, p["skip"], stride) + convolve(inner, p["second"])
        return -lib.nn.log_softmax(x.mean((1, 2)) @ params["head"])[label]

    def step(params, images, labels):
        losses, grads = lib.vmap(lib.value_and_grad(loss), (None, 0, 0))(params, images, labels)
        flat = jnp.concatenate([g.reshape(batch, -1) for g in lib.tree.leaves(grads)], 1)
        norms = jnp.linalg.norm(flat, axis=1)
        noise = 0.01 * lib.random.normal(lib.random.key(3), flat.shape[1:])
        return losses, norms, -4 * (jnp.minimum(1, 1 / norms) @ flat + noise) / batch

    def block(m, n):
        kernels = {"first": normal(n, m, 3, 3), "second": normal(n, n, 3, 3), "skip": normal(n, m, 1, 1)}
        return kernels | {"gains": (0.5 + uniform(m), 0.5 + uniform(n))}

    blocks = [block(m, n) for m, n in itertools.pairwise((c, 2 * c, 3 * c, 5 * c))]
    params = {"stem": normal(c, 3, 3, 3), "blocks": blocks, "head": weight(5 * c, 100)}
    return step, (params, normal(batch, 3, side, side), integers(100, batch))


@workload
def radar_nowcast(lib, jnp, big):
    """Two convolutional LSTMs read past radar frames, then forecast by feeding on their own output."""
    batch, past, future, rows, columns, c = (6, 5, 7, 300, 380, 88) if big else (2, 3, 4, 44, 60, 24)
    dtype, patch = BF16 if big else np.float32, 4
    grid = batch, rows // patch, columns // patch

    def run(cells, readout, frames):
        def advance(states, x):
            after = []
            for (w, b, peephole), (h, cell) in zip(cells, states):
                both = jnp.concatenate([x, h], -1)
                gates = lib.lax.conv_general_dilated(both, w, (1, 1), "SAME", dimension_numbers=layout) + b
                i, f, g, o = jnp.split(gates, 4, -1)
                cell = lib.nn.sigmoid(f + 1) * cell + lib.nn.sigmoid(i) * jnp.tanh(g)
                x = lib.nn.sigmoid(o + peephole * cell) * jnp.tanh(cell)
                after.append((x, cell))
            return after, None

        def forecast(states, _):
            frame = lib.nn.softplus(jnp.concatenate([h for h, _ in states], -1) @ readout)
            return advance(states, frame)[0], frame

        x = jnp.log1p(frames).astype(dtype).reshape(batch, past, grid[1], patch, grid[2], patch)
        x = x.transpose(1, 0, 2, 4, 3, 5).reshape(past, *grid, patch**2)
        states = lib.lax.scan(advance, [(jnp.zeros((*grid, c), dtype),) * 2] * 2, x)[0]
        y = lib.lax.scan(forecast, states, length=future)[1].reshape(future, *grid, patch, patch)
        return jnp.expm1(y.transpose(1, 0, 2, 4, 3, 5).reshape(batch, future, rows, columns).astype(jnp.float32))

    def cell(taps, inputs):
        kernel = weight(taps, taps, inputs + c, 4 * c, dtype=dtype)
        return kernel, normal(4 * c, scale=0.1, dtype=dtype), normal(c, scale=0.3, dtype=dtype)

    layout = "NHWC", "HWIO", "NHWC"
    frames = 30 * uniform(batch, past, rows, columns) ** 6
    return run, ([cell(5, patch**2), cell(3, c)], weight(2 * c, patch**2, dtype=dtype), frames)


@workload
def distillation_grad(lib, jnp, big):
    """A student's last layer and output matrix, trained on a teacher's soft-capped logits and on the true tokens."""
    batch, length, vocab, student, teacher = (7, 730, 32_003, 640, 1152) if big else (2, 45, 3001, 80, 144)
    dtype, temperature = BF16 if big else np.float32, 2.0

    def logits(h, table):
        return 30 * jnp.tanh(jnp.einsum("btd,vd->btv", rms_norm(lib, h), table).astype(jnp.float32) / 30)

    def loss(params, hidden, teacher_table, teacher_hidden, labels):
        gate, up = jnp.einsum("btd,gdf->gbtf", rms_norm(lib, hidden) * (1 + params["gain"]), params["gating"])
        hidden = hidden + (lib.nn.gelu(gate) * up) @ params["down"]
        ours, theirs = logits(hidden, params["table"]), logits(teacher_hidden, teacher_table)
        log_q, log_p = lib.nn.log_softmax(ours / temperature), lib.nn.log_softmax(theirs / temperature)
        soft = temperature**2 * jnp.sum(jnp.exp(log_p) * (log_p - log_q), -1)
        normaliser = lib.nn.logsumexp(ours, -1)
        hard = normaliser - jnp.take_along_axis(ours, jnp.maximum(labels, 0)[..., None], -1)[..., 0]
        hint = jnp.square((hidden @ params["hint"] - teacher_hidden).astype(jnp.float32)).mean(-1)
        return jnp.mean(0.7 * soft + 0.3 * hard + 0.1 * hint + 1e-4 * normaliser**2, where=labels != -100)

    params = weights(dtype, gating=(2, student, 6 * student), down=(6 * student, student), hint=(student, teacher))
    params["gain"] = normal(student, scale=0.1, dtype=dtype)
    params["table"] = normal(vocab, student, scale=student**-0.5, dtype=dtype)
    frozen = normal(vocab, teacher, scale=3 * teacher**-0.5, dtype=dtype), normal(batch, length, teacher, dtype=dtype)
    labels = np.where(uniform(batch, length) < 0.2, -100, integers(vocab, batch, length))
    return lib.value_and_grad(loss), (params, normal(batch, length, student, dtype=dtype), *frozen, labels)


@workload
def tabular_in_context(lib, jnp, big):
    """A prior-fitted transformer classifies a table's last rows, by attention across its columns and down its rows."""
    tables, rows, known, columns, heads, d = (2, 1050, 790, 27, 6, 64) if big else (1, 75, 55, 9, 3, 24)
    width = heads * d

    def attend(p, x, memory):
        q = jnp.einsum("ne,ehd->nhd", x, p["q"])
        k, v = jnp.einsum("me,cehd->cmhd", memory, p["kv"])
        return layer_norm(jnp, x + jnp.einsum("nhd,hde->ne", lib.nn.dot_product_attention(q, k, v), p["out"]))

    def classify(params, table, labels):
        z = (table - jnp.nanmean(table[:known], 0)) / jnp.nanstd(table[:known], 0)
        cells = jnp.stack([jnp.nan_to_num(z), jnp.isnan(z)], -1) @ params["cell"] + params["column"]
        targets = params["label"][jnp.pad(labels, (0, rows - known), constant_values=10)]
        x = jnp.concatenate([cells, targets[:, None]], 1)
        for p in params["layers"]:
            x = lib.vmap(attend, (None, 0, 0))(p["across"], x, x)
            x = lib.vmap(attend, (None, 1, 1), 1)(p["along"], x, x[:known])
            x = layer_norm(jnp, x + lib.nn.gelu(x @ p["up"]) @ p["down"])
        return lib.nn.softmax(x[known:, -1] @ params["head"] / 0.9)

    def attention():
        shapes = {"q": (width, heads, d), "kv": (2, width, heads, d), "out": (heads, d, width)}
        return {name: normal(*shape, scale=width**-0.5) for name, shape in shapes.items()}

    def layer():
        feed_forward = weights(np.float32, up=(width, 3 * width), down=(3 * width, width))
        return {"across": attention(), "along": attention()} | feed_forward

    params = weights(np.float32, cell=(2, width), column=(columns, width), label=(11, width), head=(width, 10))
    params["layers"] = [layer() for _ in range(3)]
    data = np.where(uniform(tables, rows, columns) < 0.07, np.nan, 3 + normal(tables, rows, columns, scale=5))
    return lib.vmap(classify, (None, 0, 0)), (params, data, integers(10, tables, known))


@workload
def lattice_gauge_smearing(lib, jnp, big):
    """Stout smearing of an SU(3) gauge field in four dimensions, with the plaquette in each time slice."""
    lattice = (36, 18, 18, 18) if big else (6, 4, 4, 4)

    def dagger(u):
        return jnp.conj(jnp.swapaxes(u, -1, -2))

    def trace(u):
        return jnp.trace(u, axis1=-2, axis2=-1)

    def times(*factors):
        return functools.reduce(lambda a, b: (a[..., None] * b[..., None, :, :]).sum(-2), factors)

    def exponential(m):
        """Of the traceless anti-Hermitian part, by a Taylor series."""
        x = (m - dagger(m)) / 2
        x -= trace(x)[..., None, None] * jnp.eye(3) / 3
        series = jnp.eye(3) + x / 5
        for order in (4, 3, 2, 1):
            series = jnp.eye(3) + times(x, series) / order
        return series

    def staple(u, mu, nu):
        ahead = jnp.roll(u[nu], -1, mu)
        above = times(u[nu], jnp.roll(u[mu], -1, nu), dagger(ahead))
        return above + jnp.roll(times(dagger(u[nu]), u[mu], ahead), 1, nu)

    def smear(u, _):
        staples = jnp.stack([sum(staple(u, mu, nu) for nu in range(4) if nu != mu) for mu in range(4)])
        loops = times(staples, dagger(u))
        return times(exponential(0.1 * loops), u), trace(loops).real.mean((0, 2, 3, 4)) / 18

    def run(real, imaginary):
        u, plaquettes = lib.lax.scan(smear, exponential(real + 1j * imaginary), length=4)
        return u.real, u.imag, plaquettes

    return run, (normal(4, *lattice, 3, 3, scale=0.25), normal(4, *lattice, 3, 3, scale=0.25))


@workload
def multigrid_electrostatics(lib, jnp, big):
    """V-cycles for the screened potential of a charge density in a box, with red-black Gauss-Seidel smoothing."""
    shape, levels = ((360, 296, 248), 4) if big else ((56, 40, 48), 3)

    def around(u):
        p = jnp.pad(u, 1)
        x, y = p[2:, 1:-1, 1:-1] + p[:-2, 1:-1, 1:-1], p[1:-1, 2:, 1:-1] + p[1:-1, :-2, 1:-1]
        return x + y + p[1:-1, 1:-1, 2:] + p[1:-1, 1:-1, :-2]

    def smooth(u, f, screening):
        parity = jnp.indices(u.shape).sum(0) % 2
        for colour in (0, 1):
            u = jnp.where(parity == colour, (f + around(u)) / (6 + screening), u)
        return u

    def restrict(x):
        a, b, c = x.shape
        return x.reshape(a // 2, 2, b // 2, 2, c // 2, 2).mean((1, 3, 5))

    def cycle(u, f, screening, level):
        u = smooth(u, f, screening)
        if level > 1:
            residual = 4 * restrict(f + around(u) - (6 + screening) * u)
            error = cycle(jnp.zeros_like(residual), residual, 4 * restrict(screening), level - 1)
            u += error.repeat(2, 0).repeat(2, 1).repeat(2, 2)
        return smooth(u, f, screening)

    def run(charge, screening):
        u = lib.lax.fori_loop(0, 4, lambda _, u: cycle(u, charge, screening, levels), jnp.zeros(shape))
        return u, sum(jnp.square(slope) for slope in jnp.gradient(u)).sum((1, 2)) / 2

    return run, (normal(*shape), 0.05 * uniform(*shape))


@workload
def mixed_logit_scores(lib, jnp, big):
    """Simulated likelihood of repeated choices with random tastes, and the information from each person's score."""
    people, occasions, options, draws = (3100, 13, 7, 500) if big else (70, 9, 5, 110)

    def likelihood(params, attributes, available, chosen, quantiles):
        tastes = params["mean"] + params["spread"] * lib.scipy.special.ndtri(quantiles)
        tastes = tastes.at[:, 0].set(-jnp.exp(tastes[:, 0]))
        utility = jnp.sum(attributes * tastes[:, None, None], -1) + params["constants"]
        log_p = lib.nn.log_softmax(jnp.where(available, utility, -jnp.inf))
        return lib.scipy.special.logsumexp(log_p[:, jnp.arange(occasions), chosen].sum(1)) - jnp.log(draws)

    def run(params, *panel):
        values, scores = lib.vmap(lib.value_and_grad(likelihood), (None, 0, 0, 0, 0))(params, *panel)
        scores = jnp.hstack(lib.tree.leaves(scores))
        return values.sum(), scores.sum(0), scores.T @ scores

    params = {"mean": normal(6, scale=0.3), "spread": 0.2 + 0.3 * uniform(6), "constants": normal(options, scale=0.5)}
    chosen = integers(options, people, occasions)
    available = (uniform(people, occasions, options) < 0.85) | (chosen[..., None] == np.arange(options))
    attributes = normal(people, occasions, options, 6, scale=0.5)
    return run, (params, attributes, available, chosen, 0.001 + 0.998 * uniform(people, draws, 6))


@workload
def smog_chemistry(lib, jnp, big):
    """Stiff photochemistry in every cell of an air quality model, by a two-stage Rosenbrock method."""
    cells, steps = (110_000, 24) if big else (950, 12)
    dt, gamma = 0.05, 1 + 0.5**0.5

    def tendency(y, temperature, sun):
        no, no2, o3, oh, ho2, fuel, aldehyde = y
        photolysis, titration = 2 * sun * no2, 900 * jnp.exp(-1500 / temperature) * no * o3
        source, oxidation = 0.05 * sun * o3, 60 * (temperature / 300) ** -1.5 * oh * fuel
        recycling, nitric, peroxide, split = 40 * ho2 * no, 25 * oh * no2, 8 * ho2**2, 0.1 * sun * aldehyde
        nitrogen = photolysis - titration - recycling
        radicals = [2 * source - oxidation + recycling - nitric, oxidation - recycling - 2 * peroxide + 2 * split]
        ozone = photolysis - titration - source
        return jnp.array([nitrogen, -nitrogen - nitric, ozone, *radicals, -oxidation, oxidation - split])

    def integrate(y, temperature, zenith):
        rate = functools.partial(tendency, temperature=temperature, sun=jnp.maximum(jnp.cos(zenith), 0))

        def step(_, y):
            factors = lib.scipy.linalg.lu_factor(jnp.eye(7) - gamma * dt * lib.jacfwd(rate)(y))
            first = lib.scipy.linalg.lu_solve(factors, rate(y))
            second = lib.scipy.linalg.lu_solve(factors, rate(y + dt * first) - 2 * first)
            return jnp.maximum(y + dt * (1.5 * first + 0.5 * second), 0)

        return lib.lax.fori_loop(0, steps, step, y)

    start = (0.5 + uniform(cells, 7)) * np.float32([0.2, 0.4, 1, 0.001, 0.002, 1.5, 0.3])
    return lib.vmap(integrate), (start, 270 + 40 * uniform(cells), 2 * uniform(cells))


@workload
def exoplanet_posterior_grad(lib, jnp, big):
    """Radial velocities of a star with three planets, for many walkers: Kepler's equation has its own derivative."""
    walkers, nights = (31_000, 870) if big else (190, 230)

    @lib.custom_jvp
    def kepler(mean, e):
        anomaly = mean + 0.85 * e * jnp.sign(jnp.sin(mean))
        for _ in range(5):
            anomaly -= (anomaly - e * jnp.sin(anomaly) - mean) / (1 - e * jnp.cos(anomaly))
        return anomaly

    @kepler.defjvp
    def kepler_jvp(primals, tangents):
        anomaly = kepler(*primals)
        return anomaly, (tangents[0] + tangents[1] * jnp.sin(anomaly)) / (1 - primals[1] * jnp.cos(anomaly))

    def signal(planet, days):
        frequency, phase, amplitude, h, k = planet
        e, periastron = 0.8 * jnp.tanh(jnp.hypot(h, k)), jnp.arctan2(h, k)
        half = kepler(2 * jnp.pi * jnp.mod(days * jnp.exp(frequency - 4) + phase, 1), e) / 2
        true = 2 * jnp.arctan2(jnp.sqrt(1 + e) * jnp.sin(half), jnp.sqrt(1 - e) * jnp.cos(half))
        return jnp.exp(amplitude) * (jnp.cos(true + periastron) + e * jnp.cos(periastron))

    def posterior(theta, days, velocity, error, instrument):
        model = lib.vmap(signal, (0, None))(theta["planets"], days).sum(0) + theta["offset"][instrument]
        scale = jnp.sqrt(error**2 + jnp.exp(2 * theta["jitter"])[instrument])
        prior = sum(jnp.sum(x**2) for x in lib.tree.leaves(theta)) / 2
        return lib.scipy.stats.t.logpdf(velocity, 4, model, scale).sum() - prior

    theta = {"planets": normal(walkers, 3, 5, scale=0.4), "offset": normal(walkers, 4), "jitter": normal(walkers, 4)}
    data = np.sort(90 * uniform(nights)), normal(nights, scale=3), 0.5 + uniform(nights), integers(4, nights)
    return lib.vmap(lib.value_and_grad(posterior), (0, None, None, None, None)), (theta, *data)


@workload
def wavelet_shrinkage(lib, jnp, big):
    """Denoising micrographs by the lifted 9/7 wavelet, with soft thresholds from each image's median detail."""
    shape = (19, 1400, 1880) if big else (3, 280, 376)
    lifts, gain = ((-1.586134342, -0.052980118), (0.882911075, 0.443506852)), 1.149604398

    def with_next(x):
        return x + jnp.concatenate([x[..., 1:], x[..., -1:]], -1)

    def with_last(x):
        return x + jnp.concatenate([x[..., :1], x[..., :-1]], -1)

    def analyse(x):
        even, odd = x[..., 0::2], x[..., 1::2]
        for predict, update in lifts:
            odd = odd + predict * with_next(even)
            even = even + update * with_last(odd)
        return (even * gain).mT, (odd / gain).mT

    def synthesise(low, high):
        even, odd = low.mT / gain, high.mT * gain
        for predict, update in reversed(lifts):
            even = even - update * with_last(odd)
            odd = odd - predict * with_next(even)
        return jnp.stack([even, odd], -1).reshape(*even.shape[:-1], -1)

    def denoise(photons):
        x, pyramid = 2 * jnp.sqrt(photons + 3 / 8), []
        for _ in range(3):
            (x, across), (down, diagonal) = map(analyse, analyse(x))
            pyramid.append((across, down, diagonal))
        threshold = 1.5 * jnp.median(jnp.abs(pyramid[0][2][::4, ::4])) / 0.6745
        for bands in reversed(pyramid):
            across, down, diagonal = (jnp.sign(b) * jnp.maximum(jnp.abs(b) - threshold, 0) for b in bands)
            x = synthesise(synthesise(x, across), synthesise(down, diagonal))
        return x**2 / 4 - 1 / 8

    return lib.vmap(denoise), (rng.integers(0, 900, shape, np.uint16),)


@workload
def galaxy_pair_counts(lib, jnp, big):
    """Weighted pairs in a periodic box, binned by separation and angle, and the multipoles of their counts."""
    chunks, chunk, shells, angles = (11, 900, 30, 20) if big else (5, 290, 12, 8)

    def run(positions, velocities, masses):
        shifted = positions.at[:, 2].add(0.01 * velocities) % 1
        edges = jnp.linspace(0.02, 0.5, shells + 1)

        def count(block):
            here, mass = block
            apart = here[:, None] - shifted
            apart -= jnp.round(apart)
            s = jnp.sqrt(jnp.sum(apart**2, -1))
            mu = jnp.abs(apart[..., 2]) / jnp.maximum(s, 1e-9)
            shell = jnp.floor((s - edges[0]) / (edges[1] - edges[0])).astype(jnp.int32)
            cell = shell * angles + jnp.minimum((mu * angles).astype(jnp.int32), angles - 1)
            cell = jnp.where((shell >= 0) & (shell < shells), cell, shells * angles)
            return jnp.bincount(cell.ravel(), jnp.outer(mass, masses).ravel(), length=shells * angles)

        pairs = lib.lax.map(count, (shifted.reshape(chunks, chunk, 3), masses.reshape(chunks, chunk))).sum(0)
        pairs, mu = pairs.reshape(shells, angles), (jnp.arange(angles) + 0.5) / angles
        legendre = jnp.stack([mu**0, 2.5 * (3 * mu**2 - 1), 9 / 8 * (35 * mu**4 - 30 * mu**2 + 3)])
        return pairs, (pairs * legendre[:, None]).mean(-1)

    galaxies = chunks * chunk
    return run, (uniform(galaxies, 3), normal(galaxies), 0.5 + uniform(galaxies))


@workload
def climate_bias_correction(lib, jnp, big):
    """Quantile delta mapping of projected daily temperatures in each grid cell, then an index of warm spells."""
    days, rows, columns = (1825, 73, 144) if big else (365, 6, 13)

    def correct(observed, historical, projected):
        levels = jnp.linspace(0.01, 0.99, 50)
        shift = jnp.quantile(observed, levels) - jnp.quantile(historical, levels)
        rank = jnp.interp(projected, jnp.quantile(projected, levels), levels)
        corrected = projected + jnp.interp(rank, levels, shift)
        excess = jnp.maximum(corrected - jnp.percentile(observed, 75), 0)
        spells = lib.lax.reduce_window(excess, jnp.inf, lib.lax.min, (3,), (1,), "SAME")
        return corrected, spells.reshape(-1, 365).sum(1)

    shape = days, rows, columns
    series = 5 + 20 * uniform(*shape), 3 + 25 * uniform(*shape), 6 + 27 * uniform(*shape)
    return lib.vmap(lib.vmap(correct, 1, 1), 1, 1), series


@workload
def haplotype_imputation(lib, jnp, big):
    """The Li-Stephens copying model: forward and backward passes over a reference panel give each allele's dosage."""
    samples, sites, panel = (310, 330, 5008) if big else (12, 150, 1002)

    def impute(alleles, reference, centimorgans):
        switch = -jnp.expm1(-4 * centimorgans)

        def emit(allele, column):
            return jnp.where(allele < 0, 1.0, jnp.where(column == allele, 0.99, 0.01))

        def forward(alpha, site):
            allele, column, jump = site
            alpha = ((1 - jump) * alpha + jump / panel) * emit(allele, column)
            alpha /= alpha.sum()
            return alpha, alpha

        def backward(beta, site):
            alpha, allele, column, jump = site
            posterior = alpha * beta
            beta *= emit(allele, column)
            return (1 - jump) * beta / beta.mean() + jump, jnp.sum(posterior * column) / posterior.sum()

        alphas = lib.lax.scan(forward, jnp.full(panel, 1 / panel), (alleles, reference, switch))[1]
        return lib.lax.scan(backward, jnp.ones(panel), (alphas, alleles, reference, switch), reverse=True)[1]

    reference = (uniform(sites, panel) < 0.5 * uniform(sites, 1)).astype(np.int8)
    alleles = np.where(uniform(samples, sites) < 0.7, np.int8(-1), reference.T[integers(panel, samples)])
    return lib.vmap(impute, (0, None, None)), (alleles, reference, 0.001 + 0.02 * uniform(sites))


@workload
def tight_binding_bands(lib, jnp, big):
    """A crystal's bands on a mesh of wave vectors, its density of states by orbital, and its Fermi level."""
    mesh, orbitals, energies = ((45, 45, 27), 10, 601) if big else ((9, 9, 7), 10, 201)
    cells = np.float32(list(itertools.product((-1, 0, 1), repeat=3)))

    def run(onsite, hopping):
        k = jnp.stack(jnp.meshgrid(*[(jnp.arange(n) + 0.5) / n for n in mesh], indexing="ij"), -1).reshape(-1, 3)
        phase = jnp.exp(2j * jnp.pi * (k[:, None] * cells).sum(-1))
        h = jnp.einsum("kr,rab->kab", phase, hopping[..., 0] + 1j * hopping[..., 1])
        bands, states = jnp.linalg.eigh(h + h.conj().mT + jnp.diag(onsite))
        peaks = lib.scipy.stats.norm.pdf(jnp.linspace(-6, 6, energies), bands[..., None], 0.15)
        density = jnp.einsum("kan,kne->ae", jnp.abs(states) ** 2, peaks) / len(k)

        def bisect(_, bounds):
            middle = (bounds[0] + bounds[1]) / 2
            short = lib.nn.sigmoid((middle - bands) / 0.1).sum(1).mean() < 0.2 * orbitals
            return jnp.where(short, middle, bounds[0]), jnp.where(short, bounds[1], middle)

        return bands, density, lib.lax.fori_loop(0, 24, bisect, (bands.min(), bands.max()))[0]

    return run, (np.linspace(-3, 3, orbitals, dtype=np.float32), normal(27, orbitals, orbitals, 2, scale=0.04))
