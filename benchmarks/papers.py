"""Papers' programs, by a model that had not read the compiler. The first ten are bound by products or convolutions.

    python benchmarks/race.py --suite benchmarks/papers.py [--big]

The workloads have the form of those in workloads.py.
"""

import itertools

import ml_dtypes
import numpy as np

WORKLOADS = {}
rng = np.random.default_rng(23)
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
def translation_grad(lib, jnp, big):
    """An encoder-decoder with learned relative positions, padded sentences and smoothed labels."""
    batch, length, heads, d, words, dtype = (52, 118, 12, 64, 8103, BF16) if big else (3, 29, 3, 24, 503, np.float32)
    width = heads * d

    def attend(p, x, memory, bias):
        q, k, v = (jnp.einsum("btm,mhd->bthd", a, p[name]) for a, name in zip((x, memory, memory), "qkv"))
        logits = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / d**0.5 + bias
        mixed = jnp.einsum("bhqk,bkhd->bqhd", lib.nn.softmax(logits).astype(dtype), v)
        return jnp.einsum("bqhd,hdm->bqm", mixed, p["o"])

    def stack(layers, x, bias, memory=None, padding=None):
        for p in layers:
            h = rms_norm(lib, x)
            x += attend(p["self"], h, h, bias)
            if memory is not None:
                x += attend(p["cross"], rms_norm(lib, x), memory, padding)
            x += lib.nn.gelu(rms_norm(lib, x) @ p["up"]) @ p["down"]
        return rms_norm(lib, x)

    def loss(p, source, target, lengths):
        place = jnp.arange(length)
        relative = p["relative"][jnp.clip(place - place[:, None], -16, 16) + 16].transpose(2, 0, 1)
        present = place < lengths[:, None]
        padding = jnp.where(present, 0.0, -1e9)[:, None, None]
        memory = stack(p["encoder"], p["embedding"][source], relative + padding)
        shifted = jnp.pad(target, ((0, 0), (1, 0)))[:, :-1]
        causal = jnp.where(place <= place[:, None], relative, -1e9)
        x = stack(p["decoder"], p["embedding"][shifted], causal, memory, padding)
        logp = lib.nn.log_softmax((x @ p["embedding"].T).astype(jnp.float32) / width**0.5)
        labels = 0.9 * lib.nn.one_hot(target, words) + 0.1 / words
        return -jnp.sum((labels * logp).sum(-1) * present) / present.sum()

    def layer(*kinds):
        p = weights(dtype, up=(width, 4 * width), down=(4 * width, width))
        for kind in kinds:
            p[kind] = {name: weight(width, width, dtype=dtype).reshape(width, heads, d) for name in "qkv"}
            p[kind]["o"] = weight(heads, d, width, dtype=dtype)
        return p

    params = {"embedding": normal(words, width, dtype=dtype), "relative": normal(33, heads)}
    params |= {"encoder": [layer("self") for _ in range(2)], "decoder": [layer("self", "cross") for _ in range(2)]}
    sentences = integers(words, batch, length), integers(words, batch, length)
    return lib.value_and_grad(loss), (params, *sentences, length - integers(length // 2, batch))


@workload
def board_game_grad(lib, jnp, big):
    """A Go network's policy and value losses: a channels-first residual tower with squeeze and excitation."""
    batch, c, blocks, dtype = (210, 224, 5, BF16) if big else (3, 28, 2, np.float32)

    def convolve(x, w):
        y = lib.lax.conv(x, w, (1, 1), "SAME").astype(jnp.float32)
        mean, variance = y.mean((0, 2, 3), keepdims=True), y.var((0, 2, 3), keepdims=True)
        return ((y - mean) * lib.lax.rsqrt(variance + 1e-5)).astype(dtype)

    def loss(p, boards, visits, outcome):
        x = lib.nn.silu(convolve(boards, p["stem"]))
        for block in p["tower"]:
            h = convolve(lib.nn.silu(convolve(x, block["first"])), block["second"])
            gate = lib.nn.sigmoid(lib.nn.silu(h.mean((2, 3)) @ block["squeeze"]) @ block["excite"])
            x = lib.nn.silu(x + h * gate[:, :, None, None])
        logits = jnp.einsum("nchw,c->nhw", x, p["policy"]).reshape(batch, -1).astype(jnp.float32)
        value = jnp.tanh((x.mean((2, 3)) @ p["value"]).astype(jnp.float32))
        return jnp.mean((value - outcome) ** 2 - (lib.nn.softmax(visits) * lib.nn.log_softmax(logits)).sum(-1))

    def kernel(inputs):
        return normal(c, inputs, 3, 3, scale=(9 * inputs) ** -0.5, dtype=dtype)

    params = {name: normal(c, scale=0.5 * c**-0.5, dtype=dtype) for name in ("policy", "value")}
    params["stem"] = kernel(22)
    params["tower"] = [
        {"first": kernel(c), "second": kernel(c), **weights(dtype, squeeze=(c, c // 4), excite=(c // 4, c))}
        for _ in range(blocks)
    ]
    boards = (uniform(batch, 22, 19, 19) < 0.3).astype(dtype)
    return lib.value_and_grad(loss), (params, boards, normal(batch, 361, scale=2), uniform(batch))


@workload
def keypoint_matcher(lib, jnp, big):
    """Two images' keypoints attend to themselves and to each other, and a dual softmax matches them."""
    pairs, points, heads, d = (9, 1370, 4, 64) if big else (2, 137, 2, 24)
    width = heads * d

    def split(x):
        return x.reshape(points, heads, d).swapaxes(0, 1)

    def update(x, message, p):
        h = jnp.concatenate([x, message.swapaxes(0, 1).reshape(points, width) @ p["out"]], -1)
        return x + lib.nn.gelu(layer_norm(jnp, h @ p["mix"])) @ p["down"]

    def within(x, angle, p):
        q, k, v = (split(x @ p[name]) for name in "qkv")
        q, k = (
            a * jnp.cos(angle) + jnp.concatenate([-a[..., d // 2 :], a[..., : d // 2]], -1) * jnp.sin(angle)
            for a in (q, k)
        )
        return update(x, lib.nn.softmax(q @ k.mT / d**0.5) @ v, p)

    def match(params, descriptors, positions):
        a, b = descriptors
        angles = jnp.tile(positions @ params["frequency"], 2)
        for own, cross in params["layers"]:
            a, b = within(a, angles[0], own), within(b, angles[1], own)
            similarity = split(a @ cross["q"]) @ split(b @ cross["q"]).mT / d**0.5
            to_a = lib.nn.softmax(similarity) @ split(b @ cross["v"])
            to_b = lib.nn.softmax(similarity.mT) @ split(a @ cross["v"])
            a, b = update(a, to_a, cross), update(b, to_b, cross)
        scores = (a @ params["final"]) @ (b @ params["final"]).T / width
        seen = lib.nn.log_sigmoid(a @ params["seen"]) + lib.nn.log_sigmoid(b @ params["seen"]).T
        return lib.nn.log_softmax(scores, 0) + lib.nn.log_softmax(scores, 1) + seen

    def layer(names):
        square = dict.fromkeys(names, (width, width))
        return weights(np.float32, **square, mix=(2 * width, 2 * width), down=(2 * width, width))

    params = weights(np.float32, frequency=(2, d // 2), final=(width, width), seen=(width, 1))
    params["layers"] = [(layer(["q", "k", "v", "out"]), layer(["q", "v", "out"])) for _ in range(3)]
    return lib.vmap(match, (None, 0, 0)), (params, normal(pairs, 2, points, width), normal(pairs, 2, points, 2))


@workload
def load_forecaster_step(lib, jnp, big):
    """A momentum step of a forecaster that mixes along time and across meters in turn, under a quantile loss."""
    batch, history, horizon, meters, hidden = (38, 672, 168, 321, 900) if big else (5, 96, 24, 43, 110)

    def block(x, p):
        x += jnp.einsum("btc,ts->bsc", lib.nn.gelu(layer_norm(jnp, x)), p["time"])
        return x + lib.nn.gelu(layer_norm(jnp, x) @ p["up"]) @ p["down"], None

    def loss(p, past, future):
        mean, scale = past.mean(1, keepdims=True), past.std(1, keepdims=True)
        x, _ = lib.lax.scan(block, (past - mean) / scale, p["blocks"])
        error = future - (jnp.einsum("btc,qth->qbhc", x, p["head"]) * scale + mean)
        return jnp.mean(jnp.array([0.1, 0.5, 0.9])[:, None, None, None] * error + 0.5 * lib.nn.softplus(-2 * error))

    def step(params, velocity, past, future):
        value, grads = lib.value_and_grad(loss)(params, past, future)
        velocity = lib.tree.map(lambda v, g: 0.9 * v + g, velocity, grads)
        return value, lib.tree.map(lambda w, v: w - 0.05 * v, params, velocity), velocity

    shapes = {"time": (history, history), "up": (meters, hidden), "down": (hidden, meters)}
    blocks = {name: normal(4, *shape, scale=0.5 * shape[0] ** -0.5) for name, shape in shapes.items()}
    params = {"blocks": blocks, "head": normal(3, history, horizon, scale=history**-0.5)}
    series = 2 + normal(batch, history, meters), 2 + normal(batch, horizon, meters)
    return step, (params, lib.tree.map(np.zeros_like, params), *series)


@workload
def style_generator(lib, jnp, big):
    """Images from latents: each sample's style modulates the convolutions, with noise and a skip path for colour."""
    batch, c, start, dtype = (21, 256, 18, BF16) if big else (2, 28, 5, np.float32)

    def double(x):
        n, h, w, channels = x.shape
        return lib.image.resize(x, (n, 2 * h, 2 * w, channels), "bilinear")

    def modulated(x, latent, p, noise):
        style = 1 + latent @ p["style"]
        demodulation = lib.lax.rsqrt(style**2 @ (p["kernel"] ** 2).sum((0, 1)) + 1e-8)
        layout = "NHWC", "HWIO", "NHWC"
        x = lib.lax.conv_general_dilated(
            x * style[:, None, None], p["kernel"], (1, 1), "SAME", dimension_numbers=layout
        )
        return 2**0.5 * lib.nn.leaky_relu(x * demodulation[:, None, None] + 0.1 * noise + p["bias"], 0.2)

    def generate(params, latent, noises):
        latent = rms_norm(lib, latent)
        for w in params["mapping"]:
            latent = 2**0.5 * lib.nn.leaky_relu(latent @ w, 0.2)
        x, image = jnp.repeat(params["constant"][None], batch, 0), None
        for (first, second, colour), noise in zip(params["levels"], noises):
            x = modulated(x if image is None else double(x), latent, first, noise[0])
            x = modulated(x, latent, second, noise[1])
            image = x @ colour if image is None else double(image) + x @ colour
        return image

    def layer():
        return weights(dtype, style=(c, c), kernel=(3, 3, c, c)) | {"bias": normal(c, scale=0.1, dtype=dtype)}

    params = {
        "mapping": [weight(c, c, dtype=dtype) for _ in range(4)],
        "constant": normal(start, start, c, dtype=dtype),
    }
    params["levels"] = [(layer(), layer(), weight(c, 3, dtype=dtype)) for _ in range(4)]
    noises = [normal(2, batch, start << level, start << level, 1, dtype=dtype) for level in range(4)]
    return generate, (params, normal(batch, c, dtype=dtype), noises)


@workload
def arrhythmia_grad(lib, jnp, big):
    """Diagnoses from twelve-lead electrocardiograms: branches of long one-dimensional filters, under a focal loss."""
    batch, samples, c = (58, 2500, 56) if big else (2, 450, 12)

    def logits(p, leads):
        x = jnp.tanh(p["stem"] @ leads)
        for module in p["modules"]:
            narrow = (module["bottleneck"] @ x)[None]
            branches = [lib.lax.conv(narrow, w, (1,), "SAME")[0] for w in module["filters"]]
            x += lib.nn.elu(lib.nn.standardize(jnp.concatenate(branches), axis=-1))
        return p["classes"] @ x.mean(-1)

    def loss(p, records, labels):
        margin = lib.vmap(logits, (None, 0))(p, records) * (2 * labels - 1)
        return -jnp.mean(lib.nn.sigmoid(-margin) ** 2 * lib.nn.log_sigmoid(margin))

    def module():
        filters = [normal(c, c, taps, scale=(c * taps) ** -0.5) for taps in (19, 39)]
        return {"bottleneck": normal(c, 2 * c, scale=c**-0.5), "filters": filters}

    params = {"stem": normal(2 * c, 12, scale=0.3), "classes": normal(27, 2 * c, scale=0.1)}
    params["modules"] = [module() for _ in range(4)]
    records = normal(batch, 12, samples) + normal(batch, 12, 1)
    return lib.value_and_grad(loss), (params, records, np.float32(uniform(batch, 27) < 0.2))


@workload
def kronecker_preconditioning(lib, jnp, big):
    """K-FAC on a deep autoencoder: both curvature factors of each layer, inverted by Newton-Schulz iteration."""
    batch, width, depth = (9100, 1150, 5) if big else (310, 90, 3)

    def inverse(a):
        eye = jnp.eye(width)
        a += 0.5 * jnp.trace(a) / width * eye
        return lib.lax.fori_loop(0, 8, lambda _, x: x @ (2 * eye - a @ x), eye / jnp.abs(a).sum(1).max())

    def loss(probes, layers, data):
        x, inputs = data, []
        for w, probe in zip(layers, probes):
            inputs.append(x)
            x = jnp.tanh(jnp.dot(x, w) + probe)
        return 0.5 * jnp.sum((x - data) ** 2), inputs

    def step(layers, data):
        signals, inputs = lib.grad(loss, has_aux=True)([jnp.zeros_like(data)] * depth, layers, data)
        return [
            inverse(a.T @ a / batch) @ (a.T @ g / batch) @ inverse(g.T @ g / batch) for a, g in zip(inputs, signals)
        ]

    return step, ([weight(width, width) for _ in range(depth)], normal(batch, width, scale=0.5))


@workload
def jet_tagger_grad(lib, jnp, big):
    """A particle transformer: pairwise kinematics, embedded by a perceptron, bias the attention between particles."""
    jets, particles, heads, d, dtype = (330, 77, 8, 32, BF16) if big else (4, 27, 4, 12, np.float32)
    width = heads * d

    def loss(p, features, kinematics, counts, labels):
        log_pt, eta, phi = (kinematics[..., i] for i in range(3))
        turn = (phi[:, :, None] - phi[:, None] + jnp.pi) % (2 * jnp.pi) - jnp.pi
        log_r = 0.5 * jnp.log((eta[:, :, None] - eta[:, None]) ** 2 + turn**2 + 0.01)
        soft, total = (
            jnp.minimum(log_pt[:, :, None], log_pt[:, None]),
            jnp.logaddexp(log_pt[:, :, None], log_pt[:, None]),
        )
        pair = jnp.stack([log_r, soft + log_r, soft - total, total + log_r], -1).astype(dtype)
        bias = jnp.moveaxis(lib.nn.gelu(pair @ p["pair_in"]) @ p["pair_out"], -1, 1)
        real = jnp.arange(particles) < counts[:, None]
        x = features @ p["embed"]
        for layer in p["layers"]:
            q, k, v = jnp.unstack((layer_norm(jnp, x) @ layer["qkv"]).reshape(jets, particles, 3, heads, d), axis=2)
            x += lib.nn.dot_product_attention(q, k, v, bias, real[:, None, None]).reshape(x.shape) @ layer["out"]
            x += layer_norm(jnp, lib.nn.gelu(layer_norm(jnp, x) @ layer["up"])) @ layer["down"]
        pooled = jnp.mean(layer_norm(jnp, x).astype(jnp.float32), 1, where=real[..., None])
        return -jnp.take_along_axis(lib.nn.log_softmax(pooled @ p["classes"]), labels[:, None], 1).mean()

    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    params = weights(dtype, pair_in=(4, 48), pair_out=(48, heads), embed=(17, width))
    params |= {"classes": weight(width, 10), "layers": [weights(dtype, **shapes) for _ in range(5)]}
    data = normal(jets, particles, 17, dtype=dtype), normal(jets, particles, 3, scale=0.5)
    return lib.value_and_grad(loss), (params, *data, particles - integers(particles // 2, jets), integers(3, jets))


@workload
def unrolled_mri_grad(lib, jnp, big):
    """Accelerated MRI: steps toward the coils' undersampled measurements alternate with a shared learned denoiser."""
    slices, coils, rows, columns, c = (3, 5, 320, 184, 96) if big else (1, 3, 30, 46, 14)

    def denoise(kernels, image):
        x = jnp.stack([image.real, image.imag], 1)
        for w in kernels:
            x = lib.lax.conv_general_dilated(x, w, (1, 1), ((1, 1), (1, 1)))
            x = x if w is kernels[-1] else lib.nn.silu(x)
        return image + lib.lax.complex(x[:, 0], x[:, 1])

    def loss(kernels, truth, sensitivities, sampled):
        truth, maps = truth[..., 0] + 1j * truth[..., 1], sensitivities[..., 0] + 1j * sensitivities[..., 1]

        def measure(image):
            return sampled * jnp.fft.fft2(maps * image[:, None], norm="ortho")

        def combine(kspace):
            return jnp.sum(maps.conj() * jnp.fft.ifft2(kspace, norm="ortho"), 1)

        kspace = measure(truth)
        image = combine(kspace)
        for _ in range(4):
            image = denoise(kernels, image)
            image -= 0.5 * combine(measure(image) - kspace)
        return jnp.mean(jnp.abs(image - truth) ** 2)

    kernels = [normal(o, i, 3, 3, scale=(9 * i) ** -0.5) for i, o in itertools.pairwise((2, c, c, c, c, 2))]
    maps = normal(slices, coils, rows, columns, 2, scale=(2 * coils) ** -0.5)
    return lib.value_and_grad(loss), (kernels, normal(slices, rows, columns, 2), maps, uniform(columns) < 0.3)


@workload
def joint_video_denoiser(lib, jnp, big):
    """A rectified flow's velocity: text and video tokens have their own modulated weights, and attend jointly."""
    batch, frames, side, words, heads, d, dtype = (
        (2, 7, 42, 77, 11, 128, BF16) if big else (2, 3, 10, 13, 3, 32, np.float32)
    )
    width = heads * d

    def block(streams, layer, time):
        modulations = [jnp.split((time @ p["modulation"])[:, None], 6, -1) for p in layer]
        projected = [
            (layer_norm(jnp, x) * (1 + m[0]) + m[1]) @ p["qkv"] for x, m, p in zip(streams, modulations, layer)
        ]
        q, k, v = jnp.concatenate(projected, 1).reshape(batch, -1, 3, heads, d).transpose(2, 0, 3, 1, 4)
        scores = jnp.matmul(rms_norm(lib, q), rms_norm(lib, k).swapaxes(-1, -2)) * d**-0.5
        mixed = (lib.nn.softmax(scores.astype(jnp.float32)).astype(dtype) @ v).swapaxes(1, 2).reshape(batch, -1, width)
        updated = []
        for x, message, m, p in zip(streams, jnp.split(mixed, [words], 1), modulations, layer):
            x += m[2] * (message @ p["out"])
            updated.append(x + m[5] * (lib.nn.gelu((layer_norm(jnp, x) * (1 + m[3]) + m[4]) @ p["up"]) @ p["down"]))
        return updated

    def velocity(params, video, text, t):
        patches = video.reshape(batch, 16, frames, side // 2, 2, side // 2, 2).transpose(0, 2, 3, 5, 1, 4, 6)
        angle = 10 * t[:, None] * jnp.exp(-jnp.linspace(0, 6, 128))
        time = jnp.concatenate([jnp.sin(angle), jnp.cos(angle)], -1).astype(dtype)
        streams = text, patches.reshape(batch, -1, 64) @ params["embed"]
        for layer in params["layers"]:
            streams = block(streams, layer, time)
        out = (layer_norm(jnp, streams[1]) @ params["unembed"]).reshape(patches.shape)
        return out.transpose(0, 4, 1, 2, 5, 3, 6).reshape(video.shape)

    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 2 * width), "down": (2 * width, width)}
    params = weights(dtype, embed=(64, width), unembed=(width, 64))
    params["layers"] = [[weights(dtype, modulation=(256, 6 * width), **shapes) for _ in range(2)] for _ in range(2)]
    inputs = normal(batch, 16, frames, side, side, dtype=dtype), normal(batch, words, width, dtype=dtype)
    return velocity, (params, *inputs, uniform(batch))


@workload
def photonic_cavity(lib, jnp, big):
    """Maxwell's equations on a Yee grid with absorbing walls, and the field's spectrum on one plane."""
    shape, steps = ((214, 182, 95), 22) if big else ((38, 34, 21), 22)

    def curl(field, shift):
        def difference(component, axis):
            return shift * (field[component] - jnp.roll(field[component], shift, axis))

        return jnp.stack(
            [difference((i + 2) % 3, (i + 1) % 3) - difference((i + 1) % 3, (i + 2) % 3) for i in range(3)]
        )

    def run(electric, permittivity, frequencies):
        x, y, z = (jnp.linspace(-1, 1, n) ** 8 for n in shape)
        decay = jnp.exp(-0.3 * (x[:, None, None] + y[:, None] + z))

        def advance(state, t):
            e, h, spectrum = state
            h = decay * h - 0.5 * curl(e, -1)
            e = decay * e + 0.5 * curl(h, 1) / permittivity
            e = e.at[2, 9].add(jnp.sin(0.4 * t) * jnp.exp(-(((t - 10) / 5) ** 2)))
            return (e, h, spectrum + jnp.exp(1j * frequencies * t)[:, None, None] * e[2, -10]), None

        start = electric, jnp.zeros_like(electric), jnp.zeros((len(frequencies), *shape[1:]), jnp.complex64)
        (e, h, spectrum), _ = lib.lax.scan(advance, start, jnp.arange(steps, dtype=jnp.float32))
        return (permittivity * e**2 + h**2).sum(0), jnp.abs(spectrum) ** 2

    return run, (normal(3, *shape, scale=0.1), 1 + 11 * uniform(*shape), uniform(7))


@workload
def material_point_jelly(lib, jnp, big):
    """The material point method in two dimensions: particles scatter momentum to a grid and gather velocity back."""
    particles, cells = (1_300_000, 590) if big else (9100, 50)
    offsets, dt = np.int32(list(itertools.product(range(3), repeat=2))), 0.05

    def substep(_, state):
        x, v, affine, strain = state
        base = jnp.floor(x - 0.5).astype(jnp.int32)
        f = x - base
        spline = jnp.stack([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2], 1)
        w = (spline[:, offsets[:, 0], 0] * spline[:, offsets[:, 1], 1])[..., None]
        i, j, arm = base[:, :1] + offsets[:, 0], base[:, 1:] + offsets[:, 1], offsets - f[:, None]
        strain += dt * affine @ strain
        stress = strain @ strain.mT + (2 * jnp.log(jnp.linalg.det(strain)) - 1)[:, None, None] * jnp.eye(2)
        momentum = v[:, None] + jnp.einsum("pab,pnb->pna", affine - 4 * dt * stress, arm)
        mass = jnp.zeros((cells, cells, 1)).at[i, j].add(w)
        grid = jnp.zeros((cells, cells, 2)).at[i, j].add(w * momentum) / (mass + 1e-6) - dt * jnp.array([0.0, 1.0])
        grid = grid.at[:, :4, 1].max(0.0)
        near = w * grid[i, j]
        v = near.sum(1)
        return x + dt * v, v, 4 * (near[..., None] * arm[:, :, None]).sum(1), strain

    def run(x, v, affine, strain):
        return lib.lax.fori_loop(0, 4, substep, (x, v, affine, strain))

    motion = normal(particles, 2), normal(particles, 2, 2, scale=0.1)
    strain = np.eye(2, dtype=np.float32) + normal(particles, 2, 2, scale=0.05)
    return run, (3 + (cells - 6) * uniform(particles, 2), *motion, strain)


@workload
def cryo_em_refinement(lib, jnp, big):
    """Slices of a Fourier volume, filtered by each micrograph's contrast transfer, and the residuals put back."""
    images, side = (610, 150) if big else (17, 46)

    def residual(volume, image, quaternion, defocus, shift):
        w, *axis = quaternion / jnp.linalg.norm(quaternion)
        axis, k = jnp.array(axis), jnp.fft.fftfreq(side)
        plane = jnp.stack([*jnp.meshgrid(k, k, indexing="ij"), jnp.zeros((side, side))], -1)
        rotated = plane + 2 * jnp.cross(axis, jnp.cross(axis, plane) + w * plane)
        where = list(jnp.moveaxis(side * (rotated + 0.5), -1, 0))
        real, imaginary = (lib.scipy.ndimage.map_coordinates(part, where, order=1) for part in volume)
        k2 = (plane**2).sum(-1)
        phase = 40 * defocus * k2 - 15 * k2**2
        contrast = -(0.99 * jnp.sin(phase) + 0.1 * jnp.cos(phase)) * jnp.exp(-6 * k2)
        moved = (real + 1j * imaginary) * jnp.exp(-2j * jnp.pi * (plane[..., :2] * shift).sum(-1))
        error = contrast * moved - jnp.fft.fft2(image) / side
        return jnp.mean(error.real**2 + error.imag**2)

    def loss(volume, *particles):
        errors = lib.vmap(residual, (None, 0, 0, 0, 0))(volume, *particles)
        return errors.sum(), errors

    particles = normal(images, side, side), normal(images, 4), 1 + uniform(images), normal(images, 2)
    return lib.grad(loss, has_aux=True), (normal(2, side, side, side), *particles)


@workload
def local_kriging(lib, jnp, big):
    """A Matern field predicted at many sites, each from its own few stations, with the prediction's variance."""
    sites, stations, near = (83_000, 41_000, 27) if big else (830, 410, 19)

    def matern(a, b):
        r = jnp.sqrt(3 * ((a - b) ** 2).sum(-1) + 1e-12) / 0.3
        return (1 + r) * jnp.exp(-r)

    def run(places, readings, targets, neighbours):
        def predict(target, chosen):
            x = places[chosen]
            factor = jnp.linalg.cholesky(matern(x[:, None], x) + 0.2 * jnp.eye(near))
            right = jnp.column_stack([matern(x, target), readings[chosen], jnp.ones(near)])
            k, y, one = lib.scipy.linalg.solve_triangular(factor, right, lower=True).T
            mean = jnp.sum(one * y) / jnp.sum(one**2)
            variance = 1.2 - jnp.sum(k**2) + (1 - jnp.sum(k * one)) ** 2 / jnp.sum(one**2)
            return mean + jnp.sum(k * (y - mean * one)), variance

        return lib.vmap(predict)(targets, neighbours)

    return run, (uniform(stations, 2), normal(stations), uniform(sites, 2), integers(stations, sites, near))


@workload
def credit_portfolio_tail(lib, jnp, big):
    """A loan book under a factor copula: expected shortfall over scenarios, and each loan's and sector's share."""
    scenarios, loans, sectors = (27_000, 9300, 23) if big else (1900, 610, 23)

    def shortfall(exposure, probability, correlation, sector, factors):
        special = lib.scipy.special
        economy = 0.8 * factors[:, :1] + 0.6 * factors[:, 1:][:, sector]
        default = special.ndtr(
            (special.ndtri(probability) - jnp.sqrt(correlation) * economy) / jnp.sqrt(1 - correlation)
        )
        losses = jnp.sum(exposure * default * lib.nn.sigmoid(-0.3 * economy), 1)
        at_risk = lib.lax.stop_gradient(jnp.quantile(losses, 0.975))
        width = 0.1 * at_risk
        return at_risk + width * lib.nn.softplus((losses - at_risk) / width).mean() / 0.025

    def run(exposure, probability, correlation, sector, factors):
        value, slope = lib.value_and_grad(shortfall)(exposure, probability, correlation, sector, factors)
        return value, slope, lib.ops.segment_sum(exposure * slope, sector, sectors)

    book = np.exp(normal(loans)), 0.002 + 0.05 * uniform(loans), 0.1 + 0.2 * uniform(loans), integers(sectors, loans)
    return run, (*book, normal(scenarios, sectors + 1))


@workload
def skinned_mesh_fit_grad(lib, jnp, big):
    """Poses fitted to scans: a kinematic tree, blend skinning from four joints, and vertex normals from the faces."""
    frames, rows, columns, joints = (610, 106, 65, 15) if big else (9, 41, 33, 7)
    index = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)
    a, b, c, d = (corner.ravel() for corner in (index[:-1, :-1], index[1:, :-1], index[1:, 1:], index[:-1, 1:]))
    faces = np.concatenate([np.stack([a, b, c], 1), np.stack([a, c, d], 1)])

    def rigid(turn, offset):
        angle = jnp.linalg.norm(turn)
        cross = jnp.cross(jnp.eye(3), turn / angle)
        rotation = jnp.eye(3) + jnp.sin(angle) * cross + (1 - jnp.cos(angle)) * cross @ cross
        return jnp.eye(4).at[:3, :3].set(rotation).at[:3, 3].set(offset)

    def loss(pose, scan, offsets, bones, blend):
        local = lib.vmap(rigid)(pose, offsets)
        world = [local[0]]
        for joint in range(1, joints):
            world.append(world[(joint - 1) // 2] @ local[joint])
        transform = (jnp.stack(world)[bones, :3] * lib.nn.softmax(blend)[..., None, None]).sum(1)
        u, v = jnp.divmod(index.ravel(), columns)
        rest = jnp.stack([u / rows, v / columns, 0.1 * jnp.sin(6 * u / rows), jnp.ones(u.shape)], -1)
        vertices = (transform * rest[:, None]).sum(-1)
        corners = vertices[faces]
        facing = jnp.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        normals = jnp.zeros_like(vertices).at[faces].add(facing[:, None])
        normals /= jnp.sqrt((normals**2).sum(-1, keepdims=True) + 1)
        gap = vertices - scan
        return jnp.mean(jnp.log1p((gap**2).sum(-1)) + (normals * gap).sum(-1) ** 2)

    rig = normal(joints, 3, scale=0.1), integers(joints, index.size, 4), normal(index.size, 4)
    poses = normal(frames, joints, 3, scale=0.3)
    return lib.vmap(lib.value_and_grad(loss), (0, 0, None, None, None)), (poses, uniform(frames, index.size, 3), *rig)


@workload
def catchment_calibration_grad(lib, jnp, big):
    """A rainfall-runoff model with snow, soil and groundwater stores, scored by the Kling-Gupta efficiency."""
    basins, members, days = (671, 48, 730) if big else (41, 6, 365)

    def misfit(raw, rain, temperature, observed):
        melt, capacity, shape, fast, slow = lib.nn.sigmoid(raw) * jnp.array([6, 300, 3, 0.4, 0.05])

        def day(stores, weather):
            (snow, soil, ground), (falling, warmth) = stores, weather
            frozen = falling * lib.nn.sigmoid(-warmth)
            thaw = snow * -jnp.expm1(-0.02 * melt * lib.nn.softplus(warmth))
            water = falling - frozen + thaw
            runoff = water * (soil / (capacity + 50)) ** (1 + shape)
            soil += water - runoff - 0.1 * lib.nn.softplus(warmth) * jnp.tanh(soil / 60)
            return (
                snow + frozen - thaw,
                soil,
                (1 - slow) * ground + (1 - fast) * runoff,
            ), fast * runoff + slow * ground

        flow = lib.lax.scan(day, (jnp.float32(0), jnp.float32(30), jnp.float32(10)), (rain, temperature))[1]
        flow, observed = flow[60:], observed[60:]
        correlation = jnp.mean((flow - flow.mean()) * (observed - observed.mean())) / (flow.std() * observed.std())
        return jnp.linalg.norm(jnp.array([correlation, flow.std() / observed.std(), flow.mean() / observed.mean()]) - 1)

    season = np.float32(6 + 11 * np.sin(np.arange(days) * 2 * np.pi / 365))
    forcing = 12 * uniform(basins, days) ** 3, season + normal(basins, days, scale=3), 4 * uniform(basins, days)
    return lib.vmap(lib.vmap(lib.value_and_grad(misfit), (0, None, None, None))), (normal(basins, members, 5), *forcing)


@workload
def ultrasound_compounding(lib, jnp, big):
    """Plane-wave ultrasound: echoes are delayed, apodised and summed at each pixel, then compounded over angles."""
    angles, elements, samples, depth, across = (21, 128, 1900, 490, 305) if big else (3, 32, 400, 90, 55)

    def run(echoes, steering):
        z, x = jnp.meshgrid(jnp.linspace(8, 60, depth), jnp.linspace(-20, 20, across), indexing="ij")

        def channel(trace, position, transmit):
            delay = transmit + jnp.hypot(x - position, z)
            t = delay * (samples / 150)
            before = jnp.floor(t).astype(jnp.int32)
            echo = trace[before] + (t - before) * (trace[before + 1] - trace[before])
            aperture = jnp.clip(1.5 * (x - position) / z, -1, 1)
            return echo * jnp.exp(1j * delay) * (0.5 + 0.5 * jnp.cos(jnp.pi * aperture))

        def frame(shot):
            traces, angle = shot
            transmit = z * jnp.cos(angle) + x * jnp.sin(angle)
            return lib.vmap(channel, (0, 0, None))(traces, jnp.linspace(-19, 19, elements), transmit).sum(0)

        frames = lib.lax.map(frame, (lib.lax.complex(echoes[..., 0], echoes[..., 1]), steering))
        envelope = jnp.abs(frames.sum(0))
        return 20 * jnp.log10(envelope / envelope.max() + 0.01), envelope**2 / (jnp.abs(frames) ** 2).sum(0)

    return run, (normal(angles, elements, samples, 2), np.linspace(-0.25, 0.25, angles, dtype=np.float32))


@workload
def sphere_traced_scene(lib, jnp, big):
    """Rays march through blended spheres over a floor, and are shaded from the distance field's gradient."""
    height, width, blobs = (1050, 1680, 13) if big else (45, 72, 13)

    def render(centres, radii, colours):
        def distances(point):
            return jnp.append(jnp.linalg.norm(point - centres, axis=-1) - radii, point[1] + 1.5)

        def field(point):
            return -lib.nn.logsumexp(-4 * distances(point)) / 4

        def pixel(u, v):
            eye, ray = jnp.array([0.0, 7.0, 0.0]), jnp.array([u, -1.0, v])
            ray /= jnp.linalg.norm(ray)
            depth = lib.lax.fori_loop(0, 28, lambda _, t: t + 0.7 * field(eye + t * ray), 0.0)
            hit = eye + depth * ray
            facing = lib.grad(field)(hit)
            occlusion = sum(0.5**i * (0.2 * i - field(hit + 0.2 * i * facing)) for i in range(1, 4))
            albedo = (lib.nn.softmax(-4 * distances(hit))[:, None] * colours).sum(0)
            light = 0.2 + jnp.maximum(jnp.sum(facing * jnp.array([0.48, 0.8, 0.36])), 0)
            return (albedo * light * jnp.exp(-3 * occlusion - 0.03 * depth)) ** (1 / 2.2)

        return lib.vmap(lib.vmap(pixel, (0, None)), (None, 0))(
            jnp.linspace(-0.5, 0.5, width), jnp.linspace(-0.3, 0.3, height)
        )

    centres = np.float32([8, 0.4, 5]) * (uniform(blobs, 3) - 0.5) - np.float32([0, 1.7, 0])
    return render, (centres, 0.5 + 0.4 * uniform(blobs), 0.1 + 0.9 * uniform(blobs + 1, 3))


@workload
def bundle_adjustment_step(lib, jnp, big):
    """Structure from motion: robust reprojection Jacobians, summed into blocks, give damped Gauss-Newton updates."""
    cameras, points, sightings = (1723, 310_000, 2_900_000) if big else (31, 2100, 17_000)

    def project(camera, point):
        turn = 0.1 * camera[:3]
        point = point + 2 * jnp.cross(turn, point + jnp.cross(turn, point)) / (1 + jnp.sum(turn**2)) + camera[3:6]
        pixel = point[:2] / (point[2] + 12)
        r2 = jnp.sum(pixel**2)
        return (10 + camera[6]) * (1 + camera[7] * r2 + camera[8] * r2**2) * pixel

    def update(jacobian, error, owner, count):
        blocks = lib.ops.segment_sum(jnp.einsum("nra,nrb->nab", jacobian, jacobian), owner, count)
        slope = lib.ops.segment_sum(jnp.einsum("nra,nr->na", jacobian, error), owner, count)
        damping = 1 + 0.05 * jnp.trace(blocks, axis1=1, axis2=2)
        return -jnp.linalg.solve(blocks + damping[:, None, None] * jnp.eye(slope.shape[1]), slope[..., None])[..., 0]

    def step(poses, cloud, camera, point, observed):
        error = lib.vmap(project)(poses[camera], cloud[point]) - observed
        robust = (1 + (error**2).sum(-1, keepdims=True)) ** -0.25
        by_camera, by_point = lib.vmap(lib.jacfwd(project, (0, 1)))(poses[camera], cloud[point])
        moves = update(robust[..., None] * by_camera, robust * error, camera, cameras)
        return jnp.sum(robust**-2 - 1), moves, update(robust[..., None] * by_point, robust * error, point, points)

    seen = np.sort(integers(cameras, sightings)), integers(points, sightings), normal(sightings, 2)
    return step, (normal(cameras, 9, scale=0.3), normal(points, 3), *seen)
