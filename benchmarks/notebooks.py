"""Notebooks written by a model that had not read the compiler. The first ten are bound by products or convolutions.

    python benchmarks/race.py --suite benchmarks/notebooks.py [--big]

The workloads have the form of those in workloads.py.
"""

import functools

import ml_dtypes
import numpy as np

WORKLOADS = {}
rng = np.random.default_rng(29)
BF16 = ml_dtypes.bfloat16


def workload(build):
    WORKLOADS[build.__name__] = build
    return build


def normal(*shape, scale=1.0, dtype=np.float32):
    return (rng.standard_normal(shape, dtype=np.float32) * np.float32(scale)).astype(dtype)


def uniform(*shape, low=0.0, high=1.0):
    return low + (high - low) * rng.random(shape, dtype=np.float32)


def integers(high, *shape):
    return rng.integers(0, high, shape, dtype=np.int32)


def weight(*shape, dtype=np.float32):
    """A matrix or a convolution kernel whose last axis is the output, scaled by its fan-in."""
    return normal(*shape, scale=np.prod(shape[:-1]) ** -0.5, dtype=dtype)


def stacked(depth, **shapes):
    """The matrices of `depth` equal layers, for a scan."""
    return {name: normal(depth, *shape, scale=shape[0] ** -0.5) for name, shape in shapes.items()}


def layer_norm(jnp, x):
    wide = x.astype(jnp.float32)
    return ((wide - wide.mean(-1, keepdims=True)) / jnp.sqrt(wide.var(-1, keepdims=True) + 1e-5)).astype(x.dtype)


@workload
def diffusion_transformer_grad(lib, jnp, big):
    """Flow matching on image latents, by a transformer whose norms are modulated by the time and the class."""
    batch, side, heads, d, dtype = (34, 36, 12, 72, BF16) if big else (3, 18, 4, 24, np.float32)
    tokens, width = (side // 2) ** 2, heads * d

    def patchify(x):
        return x.reshape(batch, 4, side // 2, 2, side // 2, 2).transpose(0, 2, 4, 3, 5, 1).reshape(batch, tokens, 16)

    def loss(params, clean, noise, time, labels):
        p = lib.tree.map(lambda a: a.astype(dtype), params)
        phases = 10 * time[:, None] * jnp.exp(-jnp.arange(64) / 12)
        clock = jnp.hstack([jnp.cos(phases), jnp.sin(phases)]).astype(dtype)
        condition = lib.nn.silu(clock @ p["time"] + p["classes"][labels])

        def block(x, w):
            shift, scale, gate, shift2, scale2, gate2 = jnp.split((condition @ w["modulate"])[:, None], 6, -1)
            qkv = (layer_norm(jnp, x) * (1 + scale) + shift) @ w["qkv"]
            q, k, v = (part.reshape(batch, tokens, heads, d) for part in jnp.split(qkv, 3, -1))
            attended = lib.nn.dot_product_attention(layer_norm(jnp, q), layer_norm(jnp, k), v)
            x = x + gate * (attended.reshape(x.shape) @ w["out"])
            return x + gate2 * (lib.nn.gelu((layer_norm(jnp, x) * (1 + scale2) + shift2) @ w["up"]) @ w["down"]), None

        t = time[:, None, None, None]
        x = patchify((1 - t) * clean + t * noise).astype(dtype) @ p["embed"] + p["position"]
        x, _ = lib.lax.scan(block, x, p["blocks"])
        return jnp.mean(jnp.square(layer_norm(jnp, x) @ p["head"] - patchify(noise - clean)))

    blocks = stacked(
        4,
        modulate=(width, 6 * width),
        qkv=(width, 3 * width),
        out=(width, width),
        up=(width, 4 * width),
        down=(4 * width, width),
    )
    params = {
        "time": weight(128, width),
        "classes": normal(101, width, scale=0.3),
        "embed": weight(16, width),
        "position": normal(tokens, width, scale=0.3),
        "blocks": blocks,
        "head": weight(width, 16),
    }
    images = normal(batch, 4, side, side), normal(batch, 4, side, side)
    return lib.value_and_grad(loss), (params, *images, uniform(batch), integers(101, batch))


@workload
def bidirectional_gru_sleep_grad(lib, jnp, big):
    """Sleep staging from nights of unequal length, by a convolution and a recurrent network run in both directions."""
    batch, epochs, bands, hidden = (620, 75, 129, 700) if big else (14, 37, 43, 100)

    def gru(p, inputs, valid, reverse):
        def cell(h, step):
            drive, keep = step
            (xr, xz, xn), (hr, hz, hn) = jnp.split(drive, 3, 1), jnp.split(h @ p["recurrent"], 3, 1)
            update = lib.nn.sigmoid(xz + hz)
            new = (1 - update) * jnp.tanh(xn + lib.nn.sigmoid(xr + hr) * hn) + update * h
            h = jnp.where(keep[:, None], new, h)
            return h, h

        drives = inputs @ p["input"] + p["bias"]
        return lib.lax.scan(cell, jnp.zeros((batch, hidden)), (drives, valid), reverse=reverse)[1]

    def loss(p, spectra, lengths, stages):
        x = lib.lax.conv_general_dilated(spectra, p["filters"], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
        x, valid = lib.nn.elu(x).swapaxes(0, 1), jnp.arange(epochs)[:, None] < lengths
        states = jnp.concatenate([gru(p["forward"], x, valid, False), gru(p["backward"], x, valid, True)], -1)
        likelihood = jnp.sum(lib.nn.log_softmax(states @ p["head"]) * lib.nn.one_hot(stages.T, 5), -1)
        return -jnp.mean(likelihood, where=valid)

    def direction():
        gates = 3 * hidden
        return {"input": weight(hidden // 2, gates), "recurrent": weight(hidden, gates), "bias": normal(gates)}

    params = {
        "filters": weight(5, bands, hidden // 2),
        "forward": direction(),
        "backward": direction(),
        "head": weight(2 * hidden, 5),
    }
    data = normal(batch, epochs, bands), epochs - integers(epochs // 3, batch), integers(5, batch, epochs)
    return lib.value_and_grad(loss), (params, *data)


@workload
def point_cloud_segmenter(lib, jnp, big):
    """Parts of scanned objects: edge convolutions over known neighbours, a global maximum, and a pointwise head."""
    batch, points, neighbours, c = (36, 2500, 20, 96) if big else (3, 650, 10, 24)

    def dense(layer, x):
        return lib.nn.leaky_relu(x @ layer[0] + layer[1], 0.2)

    def segment(p, cloud, graph):
        x, levels = cloud - cloud.mean(0), []
        for first, second in p["edges"]:
            centre = jnp.repeat(x[:, None], neighbours, 1)
            x = dense(second, dense(first, jnp.concatenate([x[graph] - centre, centre], -1))).max(1)
            levels.append(x)
        local = jnp.hstack(levels)
        x = jnp.hstack([local, jnp.tile(dense(p["lift"], local).max(0), (points, 1))])
        return lib.nn.log_softmax(functools.reduce(lambda x, layer: dense(layer, x), p["head"], x) @ p["parts"])

    def layer(m, n):
        return weight(m, n), normal(n, scale=0.1)

    params = {
        "edges": [(layer(2 * m, n), layer(n, n)) for m, n in [(3, c), (c, c), (c, 2 * c)]],
        "lift": layer(4 * c, 12 * c),
        "head": [layer(16 * c, 6 * c), layer(6 * c, 3 * c)],
        "parts": weight(3 * c, 50),
    }
    data = normal(batch, points, 3), integers(points, batch, points, neighbours)
    return lib.vmap(segment, (None, 0, 0)), (params, *data)


@workload
def deep_operator_grad(lib, jnp, big):
    """A DeepONet for reaction and diffusion, trained on the equation's residual through forward derivatives."""
    functions, sensors, points, width = (1700, 101, 27000, 500) if big else (70, 101, 900, 100)

    def network(layers, x):
        for w, b in layers[:-1]:
            x = jnp.tanh(jnp.dot(x, w) + b)
        return jnp.dot(x, layers[-1][0]) + layers[-1][1]

    def loss(params, sources, x, t):
        branch, trunk = params
        coefficients = network(branch, sources) / width**0.5

        def solution(x, t):
            return t * jnp.sin(jnp.pi * x) * (coefficients @ network(trunk, jnp.stack([x, t], 1)).T)

        ones = jnp.ones(points)
        u, u_t = lib.jvp(lambda t: solution(x, t), (t,), (ones,))
        _, u_xx = lib.jvp(lambda x: lib.jvp(lambda x: solution(x, t), (x,), (ones,))[1], (x,), (ones,))
        forcing = lib.vmap(lambda source: jnp.interp(x, jnp.linspace(0, 1, sensors), source))(sources)
        return jnp.mean((u_t - 0.01 * u_xx - 0.5 * u**2 - forcing) ** 2)

    def init(inputs):
        return [(weight(m, width), normal(width, scale=0.3)) for m in (inputs, width, width, width)]

    sources = np.cumsum(normal(functions, sensors, scale=0.15), 1)
    return lib.value_and_grad(loss), ((init(sensors), init(2)), sources, uniform(points), uniform(points))


@workload
def tangent_kernel_regression(lib, jnp, big):
    """An infinitely wide ReLU network's predictions: its tangent kernel, and gradient descent in function space."""
    train, test, pixels, classes, steps = (10500, 3300, 5292, 100, 24) if big else (610, 170, 588, 10, 12)

    def kernel(a, b):
        cosine = tangent = 0.98 * a @ b.T
        for _ in range(2):
            angle = jnp.arccos(jnp.clip(cosine, -1, 1))
            cosine = 0.98 * (jnp.sin(angle) + (jnp.pi - angle) * cosine) / jnp.pi
            tangent = cosine + tangent * (1 - angle / jnp.pi)
        return tangent

    def prepare(images):
        x = images.astype(jnp.float32) / 255 - 0.5
        return x / jnp.linalg.norm(x, axis=1, keepdims=True)

    def run(images, labels, held_out):
        x = prepare(images)
        gram, targets = kernel(x, x), lib.nn.one_hot(labels, classes)
        means = gram.mean(0)
        gram = gram - means - means[:, None] + means.mean()
        targets -= targets.mean(0)

        def descend(state, _):
            dual, momentum = state
            residual = targets - gram @ dual
            momentum = 0.5 * momentum + 0.1 * residual
            return (dual + momentum, momentum), jnp.mean(residual**2)

        (dual, _), curve = lib.lax.scan(descend, (jnp.zeros_like(targets),) * 2, None, length=steps)
        cross = kernel(prepare(held_out), x) - means
        return (cross - cross.mean(1, keepdims=True)) @ dual, curve

    images, held_out = (rng.integers(0, 256, (n, pixels), dtype=np.uint8) for n in (train, test))
    return run, (images, integers(classes, train), held_out)


@workload
def style_transfer_grad(lib, jnp, big):
    """The gradient in an image of its distance from one picture's content and another's Gram matrices."""
    height, width, c = (600, 840, 64) if big else (56, 72, 12)

    def activations(stages, image):
        x, taps = image[None], []
        for stage in stages:
            for w in stage:
                x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="reflect")
                x = lib.lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
                x = lib.nn.gelu(x)
            taps.append(x[0])
            x = lib.lax.reduce_window(x, 0.0, lib.lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 2
        return taps

    def gram(x):
        return jnp.einsum("hwc,hwd->cd", x, x) / (x.shape[0] * x.shape[1])

    def loss(image, stages, content, styles):
        taps = activations(stages, image)
        style = sum(jnp.mean((gram(tap) - target @ target.T) ** 2) for tap, target in zip(taps, styles))
        roughness = jnp.mean(jnp.diff(image, axis=0) ** 2) + jnp.mean(jnp.diff(image, axis=1) ** 2)
        return jnp.mean((taps[2] - activations(stages, content)[2]) ** 2) + 10 * style + 0.01 * roughness

    widths = [(3, c), (c, 2 * c), (2 * c, 4 * c), (4 * c, 8 * c)]
    stages = [[1.4 * weight(3, 3, m, n), 1.4 * weight(3, 3, n, n)] for m, n in widths]
    styles = [weight(n, n) for _, n in widths]
    return lib.value_and_grad(loss), (normal(height, width, 3), stages, normal(height, width, 3), styles)


@workload
def lindblad_evolution(lib, jnp, big):
    """A driven cavity and its qubits lose energy: Runge-Kutta steps of the master equation for the density matrix."""
    size, channels, steps, dt = (840, 3, 8, 0.05) if big else (84, 3, 4, 0.05)

    def dagger(a):
        return jnp.conj(jnp.swapaxes(a, -1, -2))

    def run(static, drive, jumps, state):
        static, drive, jumps, state = (a[..., 0] + 1j * a[..., 1] for a in (static, drive, jumps, state))
        static, drive = static + dagger(static), drive + dagger(drive)
        decay = jnp.sum(dagger(jumps) @ jumps, 0)

        def rate(rho, t):
            coherent = -1j * (static + jnp.cos(3 * t) * drive - 0.5j * decay) @ rho
            return coherent + dagger(coherent) + (jumps @ rho @ dagger(jumps)).sum(0)

        def step(rho, t):
            k1 = rate(rho, t)
            k2 = rate(rho + dt / 2 * k1, t + dt / 2)
            k3 = rate(rho + dt / 2 * k2, t + dt / 2)
            k4 = rate(rho + dt * k3, t + dt)
            rho = rho + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return rho, (jnp.diagonal(rho).real, jnp.vdot(rho, rho).real)

        pure = jnp.outer(state, state.conj())
        rho, (populations, purity) = lib.lax.scan(step, pure / jnp.trace(pure), dt * jnp.arange(steps))
        return jnp.abs(rho), populations, purity

    operators = [normal(*lead, size, size, 2, scale=0.4 * size**-0.5) for lead in [(), (), (channels,)]]
    return run, (*operators, normal(size, 2))


@workload
def cellular_automaton_grad(lib, jnp, big):
    """A neural cellular automaton learns to grow a picture: Sobel perception, a tiny network and random updates."""
    batch, side, channels, hidden, steps = (22, 72, 24, 320, 26) if big else (2, 22, 12, 64, 7)
    sobel = np.outer([1, 2, 1], [-1, 0, 1]) / 8
    senses = np.tile(np.stack([np.outer([0, 1, 0], [0, 1, 0]), sobel, sobel.T]), (channels, 1, 1))[:, None]

    def loss(p, seeds, fires, target):
        def step(x, fire):
            wrapped = jnp.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)), mode="wrap")
            seen = lib.lax.conv_general_dilated(
                wrapped, jnp.asarray(senses, jnp.float32), (1, 1), "VALID", feature_group_count=channels
            )
            h = lib.nn.silu(jnp.einsum("bchw,cd->bdhw", seen, p["sense"]) + p["bias"][:, None, None])
            alive = lib.nn.sigmoid(4 * x[:, 3:4])
            return x + 0.1 * fire * alive * jnp.einsum("bdhw,dc->bchw", h, p["react"]), None

        grown, _ = lib.lax.scan(step, seeds, fires)
        return jnp.mean((grown[:, :4] - target) ** 2)

    def train(p, *data):
        value, grads = lib.value_and_grad(loss)(p, *data)
        return value, lib.tree.map(lambda g: g / (jnp.linalg.norm(g) + 1e-8), grads)

    params = {"sense": weight(3 * channels, hidden), "bias": normal(hidden, scale=0.1)}
    params["react"] = weight(hidden, channels)
    fires = uniform(steps, batch, 1, side, side) < 0.5
    return train, (params, normal(batch, channels, side, side, scale=0.5), fires, uniform(4, side, side))


@workload
def infomax_unmixing(lib, jnp, big):
    """Independent components of magnetoencephalograms, by the natural gradient of extended Infomax."""
    subjects, sensors, samples, steps = (2, 306, 110000, 12) if big else (2, 38, 5500, 10)

    def unmix(recording):
        x = recording - recording.mean(axis=1, keepdims=True)
        root = jnp.linalg.cholesky(jnp.cov(x) + 0.1 * jnp.eye(sensors))
        whitening = lib.scipy.linalg.solve_triangular(root, jnp.eye(sensors), lower=True)
        white = whitening @ x

        def update(w, _):
            u = w @ white
            kurtosis = jnp.mean(u**4, 1) / jnp.mean(u**2, 1) ** 2 - 3
            score = u + jnp.tanh(kurtosis)[:, None] * jnp.tanh(u)
            return w + 0.1 * (jnp.eye(sensors) - score @ u.T / samples) @ w, kurtosis

        w, history = lib.lax.scan(update, jnp.eye(sensors), length=steps)
        return w @ whitening, history

    sources = uniform(subjects, sensors, samples, low=-1.5, high=1.5)
    sources *= sources * sources
    sources[:, 1:] += 0.3 * sources[:, :-1]
    return lib.vmap(unmix), (sources,)


@workload
def potts_pseudolikelihood_grad(lib, jnp, big):
    """Contacts in a protein from its family's alignment: a Potts model, with similar sequences weighted down."""
    sequences, length, letters = (9300, 237, 21) if big else (430, 31, 21)

    def loss(p, x, weights):
        couplings = (p["couplings"] + p["couplings"].transpose(2, 3, 0, 1)) / 2
        couplings *= (1 - jnp.eye(length))[:, None, :, None]
        logits = jnp.tensordot(x, couplings, 2) + p["fields"]
        surprise = -jnp.sum(x * lib.nn.log_softmax(logits), (1, 2))
        strength = jnp.sqrt(jnp.sum(couplings[:, :-1, :, :-1] ** 2, (1, 3)) + 1e-8)
        contacts = strength - strength.sum(0) * strength.sum(1, keepdims=True) / strength.sum()
        return jnp.average(surprise, weights=weights) + 0.01 * jnp.sum(couplings**2), contacts

    def run(p, alignment):
        x = lib.nn.one_hot(alignment, letters)
        matches = jnp.tensordot(x, x, ((1, 2), (1, 2)))
        return lib.value_and_grad(loss, has_aux=True)(p, x, 1 / jnp.sum(matches > int(0.6 * length) + 0.5, 1))

    params = {"couplings": normal(length, letters, length, letters, scale=0.05), "fields": normal(length, letters)}
    relatives = integers(letters, 40, length)[integers(40, sequences)]
    return run, (params, np.where(uniform(sequences, length) < 0.25, integers(letters, sequences, length), relatives))


@workload
def stellarator_coils_grad(lib, jnp, big):
    """Coils, as Fourier curves, are shaped so that their Biot-Savart field is tangent to a plasma's boundary."""
    coils, segments, toroidal, poloidal = (50, 210, 330, 130) if big else (10, 34, 35, 18)
    phi, theta = np.meshgrid(*(np.linspace(0, 2 * np.pi, n, endpoint=False) for n in (toroidal, poloidal)))
    outward = np.stack([np.cos(theta) * np.cos(phi), np.cos(theta) * np.sin(phi), np.sin(theta)], -1).reshape(-1, 3)
    axis = np.stack([3 * np.cos(phi), 3 * np.sin(phi), 0.1 * np.sin(5 * phi)], -1).reshape(-1, 3)

    def curve(modes, t):
        k = jnp.arange(modes.shape[1])
        return jnp.sum(modes[0] * jnp.cos(k * t)[:, None] + modes[1] * jnp.sin(k * t)[:, None], 0)

    def loss(p, surface, normals):
        t = jnp.linspace(0, 2 * jnp.pi, segments, endpoint=False)
        places, tangents = (
            lib.vmap(lib.vmap(f, (None, 0)), (0, None))(p["modes"], t) for f in (curve, lib.jacfwd(curve, 1))
        )

        def field(point):
            r = point - places
            pieces = jnp.cross(tangents, r) / jnp.linalg.norm(r, axis=-1, keepdims=True) ** 3
            return jnp.sum(p["currents"][:, None] * pieces.mean(1), 0)

        b = lib.vmap(field)(surface)
        leak = jnp.mean(jnp.sum(b * normals, 1) ** 2 / jnp.sum(b**2, 1))
        return leak + 1e-3 * jnp.linalg.norm(tangents, axis=-1).mean()

    angle = 2 * np.pi * np.arange(coils) / coils
    radial = np.stack([np.cos(angle), np.sin(angle), 0 * angle], 1)
    modes = normal(coils, 2, 6, 3, scale=0.03)
    modes[:, 0, 0] += 3 * radial
    modes[:, 0, 1] += 1.3 * radial
    modes[:, 1, 1, 2] += 1.3
    params = {"modes": modes, "currents": uniform(coils, low=0.8, high=1.2)}
    return lib.value_and_grad(loss), (params, (axis + 0.5 * outward).astype(np.float32), outward.astype(np.float32))


@workload
def bilateral_grid_enhancement(lib, jnp, big):
    """Local tone mapping: a photograph is splatted into a grid of place and brightness, blurred, and sliced again."""
    batch, height, width, cell, levels = (5, 1836, 3264, 17, 12) if big else (2, 170, 255, 17, 12)

    def enhance(photo):
        rgb = (photo / 255.0) ** 2.2
        light = jnp.log(jnp.sum(rgb * jnp.array([0.2126, 0.7152, 0.0722]), -1) + 0.01)
        z = jnp.clip((light + 4.7) / 4.8, 0, 0.999) * (levels - 1)
        level, above = z.astype(jnp.int32), z % 1
        y, x = jnp.arange(height)[:, None], jnp.arange(width)
        values = jnp.stack([light, jnp.ones_like(light)], -1)
        grid = jnp.zeros((height // cell + 1, width // cell + 1, levels, 2))
        grid = grid.at[y // cell, x // cell, level].add((1 - above)[..., None] * values)
        grid = grid.at[y // cell, x // cell, level + 1].add(above[..., None] * values)
        for axis in range(3):
            grid = jnp.apply_along_axis(jnp.convolve, axis, grid, jnp.array([1.0, 4.0, 6.0, 4.0, 1.0]), mode="same")
        sliced = 0
        for dy, dx, dz in np.ndindex(2, 2, 2):
            share = jnp.abs((1 - dy - y % cell / cell) * (1 - dx - x % cell / cell) * (1 - dz - above))
            sliced += share[..., None] * grid[y // cell + dy, x // cell + dx, level + dz]
        base = sliced[..., 0] / sliced[..., 1]
        return jnp.clip(rgb * jnp.exp(0.3 * light - 0.7 * base - 0.7)[..., None], 0, 1) ** (1 / 2.2)

    return lib.vmap(enhance), (rng.integers(1, 256, (batch, height, width, 3), dtype=np.uint8),)


@workload
def diffusion_tensor_fit(lib, jnp, big):
    """White matter from diffusion MRI: reweighted least squares in each voxel, then the tensor's invariants."""
    shape, directions = ((96, 114, 70), 67) if big else ((10, 13, 9), 37)
    g = normal(directions, 3)
    g /= np.linalg.norm(g, axis=1, keepdims=True)
    strength = np.float32([0, 1, 1, 2])[np.arange(directions) % 4]
    rows, columns = np.triu_indices(3)
    design = np.c_[-strength[:, None] * g[:, rows] * g[:, columns] * (2 - (rows == columns)), np.ones(directions)]
    design = design.astype(np.float32)

    @functools.partial(jnp.vectorize, signature="(n)->(),(),(k)")
    def fit(signal):
        y, weights = jnp.log(signal), signal**2
        for _ in range(3):
            weighted = design * weights[:, None]
            beta = jnp.linalg.solve(jnp.sum(weighted[:, :, None] * design[:, None], 0), jnp.sum(weighted.T * y, 1))
            predicted = jnp.sum(design * beta, 1)
            weights = jnp.exp(2 * predicted) / (1 + ((y - predicted) / 0.2) ** 2)
        tensor = jnp.zeros((3, 3)).at[rows, columns].set(beta[:6]).at[columns, rows].set(beta[:6])
        mean = jnp.trace(tensor) / 3
        return mean, 1.5**0.5 * jnp.linalg.norm(tensor - mean * jnp.eye(3)) / jnp.linalg.norm(tensor), beta

    signal = np.exp(design @ np.float32([1.4, 0.2, 0.1, 0.5, 0.0, 0.4, 0.0]))
    return fit, (signal * uniform(*shape, directions, low=0.8, high=1.2),)


@workload
def aftershock_process_grad(lib, jnp, big):
    """The likelihood of an earthquake catalogue in which every event raises the rate of later ones near it."""
    regions, events = (7, 9700) if big else (3, 310)

    def log_likelihood(theta, times, places, magnitudes):
        background, productivity, alpha, c, p, d, q = jnp.exp(theta)
        offspring, reach = productivity * jnp.exp(alpha * magnitudes), d * jnp.exp(0.5 * magnitudes)
        lag = times[:, None] - times
        omori = p / c * (1 + jnp.where(lag > 0, lag, 1.0) / c) ** (-1 - p)
        spatial = q / (jnp.pi * reach) * (1 + jnp.sum((places[:, None] - places) ** 2, -1) / reach) ** (-1 - q)
        rate = background + jnp.sum(jnp.where(lag > 0, offspring * omori * spatial, 0.0), axis=1)
        expected = 100 * background + jnp.sum(offspring * (1 - (1 + (100 - times) / c) ** -p))
        return jnp.log(rate).sum() - expected

    theta = np.log(np.float32([1.0, 0.3, 0.9, 0.05, 0.2, 0.01, 0.7])) + normal(regions, 7, scale=0.1)
    times, magnitudes = np.sort(uniform(regions, events, high=100.0)), -np.log1p(-uniform(regions, events)) / 2.3
    return lib.vmap(lib.value_and_grad(log_likelihood)), (theta, times, uniform(regions, events, 2), magnitudes)


@workload
def arm_inverse_kinematics(lib, jnp, big):
    """A seven-jointed arm reaches for many targets by damped least squares, with Jacobians from forward mode."""
    targets, steps = (230000, 16) if big else (900, 10)
    twists = np.pi / 2 * np.float32([0, -1, 1, 1, -1, 1, 1])
    links = np.float32([[0, 0, 0.33], [0, 0, 0], [0, 0, 0.32], [0.08, 0, 0], [-0.08, 0, 0.38], [0, 0, 0], [0.09, 0, 0]])

    def turn(v, angle, i, j):
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return v.at[i].set(cos * v[i] - sin * v[j]).at[j].set(sin * v[i] + cos * v[j])

    def tool_tip(angles):
        tip = jnp.array([0.05, 0.0, 0.2])
        for joint in reversed(range(7)):
            tip = turn(turn(tip, angles[joint], 0, 1) + links[joint], twists[joint], 1, 2)
        return tip

    def solve(start, offset):
        goal = tool_tip(start) + offset

        def improve(_, angles):
            jacobian = lib.jacfwd(tool_tip)(angles)
            system = jnp.sum(jacobian[:, None] * jacobian, -1) + 0.1 * jnp.eye(3)
            move = jnp.sum(jacobian.T * jnp.linalg.solve(system, goal - tool_tip(angles)), 1)
            return jnp.clip(angles + move + 0.02 * (start - angles), -2.8, 2.8)

        angles = lib.lax.fori_loop(0, steps, improve, start)
        return angles, tool_tip(angles)

    return lib.vmap(solve), (uniform(targets, 7, low=-2.0, high=2.0), normal(targets, 3, scale=0.08))


@workload
def personalised_pagerank(lib, jnp, big):
    """Disease genes by network propagation: random walks with restart on a weighted graph that has hubs."""
    nodes, edges, diseases, steps = (310000, 4300000, 22, 15) if big else (3100, 43000, 11, 12)

    def run(sources, targets, confidence, seeds):
        degree = jnp.bincount(sources, confidence, length=nodes)
        transition = confidence / degree[sources]
        restart = jnp.zeros((nodes, diseases)).at[seeds, jnp.arange(diseases)].add(1 / len(seeds))

        def walk(rank, _):
            spread = lib.ops.segment_sum(transition[:, None] * rank[sources], targets, num_segments=nodes)
            stranded = jnp.sum(rank, 0, where=(degree == 0)[:, None])
            new = 0.85 * spread + (0.15 + 0.85 * stranded) * restart
            return new, jnp.abs(new - rank).sum(0)

        rank, changes = lib.lax.scan(walk, restart, None, length=steps)
        return rank, lib.lax.top_k(jnp.where(restart > 0, 0, rank).T, 50)[0], changes

    sources, targets = (((nodes - 1) * uniform(edges) ** 2).astype(np.int32) for _ in range(2))
    return run, (sources, targets, uniform(edges, low=0.4), integers(nodes, 30, diseases))


@workload
def holt_winters_grad(lib, jnp, big):
    """Exponential smoothing of shops' daily sales, with a damped trend and a weekly season, under a Huber loss."""
    series, days = (30490, 450) if big else (610, 190)

    def loss(p, sales):
        alpha, beta, gamma, damping = lib.nn.sigmoid(p["rates"]).T

        def smooth(state, today):
            level, trend, season = state
            expected = level + damping * trend
            new_level = alpha * today / season[:, 0] + (1 - alpha) * expected
            trend = 0.2 * beta * (new_level - level) + (1 - 0.2 * beta) * damping * trend
            latest = season[:, 0] + 0.3 * gamma * (today / new_level - season[:, 0])
            return (new_level, trend, jnp.column_stack([season[:, 1:], latest])), expected * season[:, 0]

        start = sales[:, :7].mean(1), jnp.zeros(series), jnp.exp(p["season"])
        error = jnp.abs(lib.lax.scan(smooth, start, sales.T)[1].T - sales) / sales.mean(1, keepdims=True)
        return jnp.where(error < 0.2, error**2 / 2, 0.2 * (error - 0.1)).mean(1).sum()

    params = {"rates": normal(series, 4, scale=0.5) - 0.5, "season": normal(series, 7, scale=0.1)}
    week = 1 + 0.2 * np.sin(2 * np.pi / 7 * np.arange(days, dtype=np.float32))
    sales = uniform(series, days, low=0.7, high=1.3) * week * uniform(series, 1, low=2.0, high=50.0)
    return lib.value_and_grad(loss), (params, sales)


@workload
def lens_design_grad(lib, jnp, big):
    """Rays of three colours are traced through aspheric surfaces, to shrink the spot at each angle of view."""
    fields, rays, surfaces = (11, 77000, 8) if big else (5, 530, 6)

    def sag(s, r2):
        return s["curvature"] * r2 / (1 + jnp.sqrt(1 - s["curvature"] ** 2 * r2)) + s["asphere"] * r2**2

    def trace(lens, colour, angle, pupil):
        def refract(ray, s):
            origin, direction, before = ray

            def height(point):
                return point[2] - s["gap"] - sag(s, point[0] ** 2 + point[1] ** 2)

            point = origin + (s["gap"] - origin[2]) / direction[2] * direction
            for _ in range(2):
                miss, slope = lib.value_and_grad(height)(point)
                point -= miss / jnp.sum(slope * direction) * direction
            facing = lib.grad(height)(point)
            facing /= jnp.linalg.norm(facing)
            after = s["index"] + 0.02 * (s["index"] - 1) * colour
            ratio, cosine = before / after, jnp.sum(facing * direction)
            direction = ratio * direction + (jnp.sqrt(1 - ratio**2 * (1 - cosine**2)) - ratio * cosine) * facing
            return (point.at[2].add(-s["gap"]), direction, after), None

        start = jnp.append(pupil, 0.0), jnp.array([0.0, jnp.sin(angle), jnp.cos(angle)]), jnp.float32(1)
        (point, direction, _), _ = lib.lax.scan(refract, start, lens)
        return point[:2] + (2.0 - point[2]) / direction[2] * direction[:2]

    def loss(lens, angles, pupil):
        over_rays = lib.vmap(trace, (None, None, None, 0))
        over_colours = lib.vmap(over_rays, (None, 0, None, None))
        hits = lib.vmap(over_colours, (None, None, 0, None))(lens, jnp.array([-1.0, 0.0, 1.0]), angles, pupil)
        return jnp.sqrt(hits.var((1, 2)).sum(-1)).mean()

    glass = np.arange(surfaces) % 2 == 0
    lens = {
        "curvature": np.float32(np.where(glass, 0.07, -0.04)) + normal(surfaces, scale=0.01),
        "asphere": normal(surfaces, scale=1e-3),
        "gap": uniform(surfaces, low=0.2, high=0.4),
        "index": np.where(glass, uniform(surfaces, low=1.5, high=1.7), np.float32(1)),
    }
    return lib.value_and_grad(loss), (lens, uniform(fields, high=0.2), uniform(rays, 2, low=-0.6, high=0.6))


@workload
def resonance_fingerprints(lib, jnp, big):
    """A dictionary for MR fingerprinting: extended phase graphs of many tissues under a train of varying pulses."""
    tissues, orders, pulses = (41000, 30, 330) if big else (410, 14, 130)

    def simulate(t1, t2, transmit, flips, waits):
        def pulse(state, setting):
            flip, wait = transmit * setting[0], setting[1]
            plus, minus, z = state
            keep, swap, tip = jnp.cos(flip / 2) ** 2, jnp.sin(flip / 2) ** 2, jnp.sin(flip)
            plus, minus, z = (
                keep * plus + swap * minus - 1j * tip * z,
                swap * plus + keep * minus + 1j * tip * z,
                0.5j * tip * (minus - plus) + jnp.cos(flip) * z,
            )
            e1, e2 = jnp.exp(-wait / t1), jnp.exp(-wait / t2)
            echo, minus = plus[0].imag, e2 * jnp.append(minus[1:], 0)
            plus = jnp.concatenate([minus[:1].conj(), e2 * plus[:-1]])
            return (plus, minus, (e1 * z).at[0].add(1 - e1)), echo

        empty = jnp.zeros(orders, jnp.complex64)
        _, signal = lib.lax.scan(pulse, (empty, empty, empty.at[0].set(-1)), (flips, waits))
        return signal / jnp.linalg.norm(signal)

    tissue = [uniform(tissues, low=low, high=high) for low, high in [(300.0, 3000.0), (20.0, 250.0), (0.8, 1.2)]]
    flips = 0.15 + np.abs(np.sin(np.arange(pulses, dtype=np.float32) / 37))
    return lib.vmap(simulate, (0, 0, 0, None, None)), (*tissue, flips, uniform(pulses, low=11.0, high=15.0))


@workload
def ensemble_calibration_grad(lib, jnp, big):
    """Weather ensembles are shifted and stretched member by member, to minimise their ranked probability score."""
    days, latitudes, longitudes, members = (46, 121, 240, 51) if big else (5, 19, 36, 21)

    def loss(p, forecasts, analysis):
        mean, spread = forecasts.mean(-1, keepdims=True), forecasts.std(-1, keepdims=True)
        shift, slope, floor, gain = jnp.split(p, 4, -1)
        stretch = jnp.sqrt(lib.nn.softplus(floor) + lib.nn.softplus(gain) * spread**2) / spread
        ordered = shift + (1 + slope) * mean + stretch * (jnp.sort(forecasts, -1) - mean)
        skill = jnp.sqrt((ordered - analysis[..., None]) ** 2 + 1e-3).mean(-1)
        dispersion = jnp.sum((2 * jnp.arange(members) - members + 1) * ordered, -1) / (members * (members - 1))
        area = jnp.cos(jnp.deg2rad(jnp.linspace(-89, 89, latitudes)))[:, None]
        ranks = jnp.sum(forecasts < analysis[..., None], -1)
        return jnp.mean(area / area.mean() * (skill - dispersion)), jnp.bincount(ranks.ravel(), length=members + 1)

    analysis = normal(days, latitudes, longitudes)
    forecasts = uniform(days, latitudes, longitudes, members, low=-1.0)
    forecasts += 0.7 * analysis[..., None]
    return lib.value_and_grad(loss, has_aux=True), (normal(latitudes, longitudes, 4, scale=0.3), forecasts, analysis)
