"""Theses written by a model that had not read the compiler. The first ten are bound by products or convolutions.

    python benchmarks/race.py --suite benchmarks/theses.py [--big]

The workloads have the form of those in workloads.py.
"""

import functools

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
def sharpness_aware_mixer_grad(lib, jnp, big):
    """An MLP-Mixer's gradient, taken at the worst point of a small ball around its weights."""
    batch, side, patch, width, dtype = (56, 14, 12, 640, BF16) if big else (5, 7, 4, 96, np.float32)
    tokens, classes = side * side, 397

    def block(x, p):
        y = jnp.swapaxes(layer_norm(jnp, x), 1, 2)
        x = x + jnp.swapaxes(lib.nn.gelu(y @ p["token_in"]) @ p["token_out"], 1, 2)
        return x + lib.nn.gelu(layer_norm(jnp, x) @ p["channel_in"]) @ p["channel_out"], None

    def loss(params, images, labels):
        p = lib.tree.map(lambda a: a.astype(dtype), params)
        x = lib.lax.conv_general_dilated(
            images, p["stem"], (patch, patch), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x, _ = lib.lax.scan(block, x.reshape(batch, tokens, width), p["blocks"])
        logits = (layer_norm(jnp, x).mean(1) @ p["head"]).astype(jnp.float32)
        targets = 0.9 * lib.nn.one_hot(labels, classes) + 0.1 / classes
        return -jnp.sum(targets * lib.nn.log_softmax(logits)) / batch

    def run(params, images, labels):
        ascent = lib.grad(loss)(params, images, labels)
        norm = jnp.sqrt(sum(jnp.sum(g**2) for g in lib.tree.leaves(ascent)))
        return lib.value_and_grad(loss)(lib.tree.map(lambda p, g: p + 0.05 * g / norm, params, ascent), images, labels)

    blocks = stacked(
        4,
        token_in=(tokens, width // 2),
        token_out=(width // 2, tokens),
        channel_in=(width, 4 * width),
        channel_out=(4 * width, width),
    )
    params = {"stem": weight(patch, patch, 3, width), "blocks": blocks, "head": weight(width, classes)}
    return run, (params, normal(batch, side * patch, side * patch, 3, dtype=dtype), integers(classes, batch))


@workload
def masked_autoencoder_grad(lib, jnp, big):
    """Pretraining on spectrograms: an encoder sees a quarter of the patches, and a narrow decoder fills in the rest."""
    batch, patches, pixels, head, dtype = (72, 404, 256, 64, BF16) if big else (4, 101, 64, 12, np.float32)
    seen, wide, narrow = patches // 4, 12 * head, 6 * head

    def block(x, p):
        n, length, width = x.shape
        q, k, v = (layer_norm(jnp, x) @ p["qkv"]).reshape(n, length, 3, -1, head).transpose(2, 0, 3, 1, 4)
        attention = lib.nn.softmax((q @ k.swapaxes(-2, -1)).astype(jnp.float32) * head**-0.5).astype(dtype)
        x += (attention @ v).swapaxes(1, 2).reshape(n, length, width) @ p["out"]
        return x + lib.nn.gelu(layer_norm(jnp, x) @ p["up"], approximate=False) @ p["down"], None

    def loss(params, spectra, shuffle):
        p = lib.tree.map(lambda a: a.astype(dtype), params)
        restore = jnp.argsort(shuffle, axis=1)
        x = jnp.take_along_axis(spectra.astype(dtype) @ p["embed"] + p["position"], shuffle[:, :seen, None], axis=1)
        x = layer_norm(jnp, lib.lax.scan(block, x, p["encoder"])[0]) @ p["bridge"]
        blanks = jnp.broadcast_to(params["blank"], (batch, patches - seen, narrow)).astype(dtype)
        x = jnp.take_along_axis(jnp.concatenate([x, blanks], 1), restore[..., None], axis=1) + p["query"]
        predicted = layer_norm(jnp, lib.lax.scan(block, x, p["decoder"])[0]) @ p["pixels"]
        error, hidden = jnp.mean((predicted - layer_norm(jnp, spectra)) ** 2, -1), restore >= seen
        return (error * hidden).sum() / hidden.sum()

    def layers(depth, d):
        return stacked(depth, qkv=(d, 3 * d), out=(d, d), up=(d, 4 * d), down=(4 * d, d))

    params = {
        "embed": weight(pixels, wide),
        "position": normal(patches, wide, scale=0.3),
        "encoder": layers(4, wide),
        "bridge": weight(wide, narrow),
        "blank": normal(narrow, scale=0.3),
        "query": normal(patches, narrow, scale=0.3),
        "decoder": layers(2, narrow),
        "pixels": weight(narrow, pixels),
    }
    shuffle = np.argsort(uniform(batch, patches), 1).astype(np.int32)
    return lib.value_and_grad(loss), (params, normal(batch, patches, pixels), shuffle)


@workload
def perceiver_point_queries(lib, jnp, big):
    """Scattered sensor readings are attended into a few latents, which are then queried anywhere in space."""
    batch, sensors, queries, latents, d, dtype = (
        (14, 10100, 7300, 600, 768, BF16) if big else (2, 1010, 730, 60, 96, np.float32)
    )

    def fourier(points):
        angles = (points[..., None] * jnp.linspace(1.0, 30.0, 16)).reshape(*points.shape[:-1], -1)
        return jnp.concatenate([points, jnp.sin(angles), jnp.cos(angles)], -1).astype(dtype)

    def attend(p, x, context, heads, valid=None):
        q = (layer_norm(jnp, x) @ p["q"]).reshape(batch, -1, heads, d // heads)
        k, v = ((layer_norm(jnp, context) @ p[name]).reshape(batch, -1, heads, d // heads) for name in "kv")
        logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) / (d // heads) ** 0.5
        if valid is not None:
            logits = jnp.where(valid[:, None, None], logits, -1e9)
        x = x + jnp.einsum("bhqk,bkhd->bqhd", lib.nn.softmax(logits), v).reshape(x.shape) @ p["o"]
        return x + lib.nn.gelu(layer_norm(jnp, x) @ p["up"]) @ p["down"]

    def run(params, places, readings, counts, targets):
        p = lib.tree.map(lambda a: a.astype(dtype), params)
        inputs = jnp.concatenate([fourier(places), readings.astype(dtype)], -1)
        z = attend(p["read"], jnp.tile(p["latents"], (batch, 1, 1)), inputs, 2, jnp.arange(sensors) < counts[:, None])
        z, _ = lib.lax.scan(lambda z, layer: (attend(layer, z, z, 8), None), z, p["process"])
        return attend(p["write"], fourier(targets) @ p["query"], z, 2) @ p["head"]

    def shapes(context):
        return {"q": (d, d), "k": (context, d), "v": (context, d), "o": (d, d), "up": (d, 2 * d), "down": (2 * d, d)}

    params = {
        "latents": normal(latents, d),
        "read": {name: weight(*shape) for name, shape in shapes(104).items()},
        "process": stacked(6, **shapes(d)),
        "write": {name: weight(*shape) for name, shape in shapes(d).items()},
        "query": weight(99, d),
        "head": weight(d, 5),
    }
    counts = sensors - integers(sensors // 3, batch)
    return run, (params, uniform(batch, sensors, 3), normal(batch, sensors, 5), counts, uniform(batch, queries, 3))


@workload
def stochastic_reconfiguration(lib, jnp, big):
    """A natural-gradient step for a neural wavefunction of the transverse-field Ising ring, solved in sample space."""
    samples, sites, first, second = (2900, 90, 270, 130) if big else (170, 22, 44, 26)

    def log_psi(p, spins):
        h = jnp.tanh(spins @ p["w1"] + p["b1"]) @ p["w2"]
        return jnp.sum(jnp.logaddexp(h, -h))

    def local_energy(p, spins):
        flipped = spins * (1 - 2 * jnp.eye(sites))
        ratios = jnp.exp(lib.vmap(log_psi, (None, 0))(p, flipped) - log_psi(p, spins))
        return -jnp.sum(spins * jnp.roll(spins, 1)) - 0.9 * ratios.sum()

    def run(p, spins):
        energies = lib.vmap(local_energy, (None, 0))(p, spins)
        scores = lib.vmap(lib.grad(log_psi), (None, 0))(p, spins)
        jacobian = jnp.concatenate([leaf.reshape(samples, -1) for leaf in lib.tree.leaves(scores)], axis=1)
        jacobian = (jacobian - jacobian.mean(0)) / samples**0.5
        kernel = jacobian @ jacobian.T
        kernel += jnp.trace(kernel) / samples * jnp.eye(samples)
        force = (energies - energies.mean()) / samples**0.5
        return energies.mean(), jacobian.T @ lib.scipy.linalg.cho_solve(lib.scipy.linalg.cho_factor(kernel), force)

    params = {"w1": weight(sites, first), "b1": normal(first, scale=0.1), "w2": 0.4 * weight(first, second)}
    return run, (params, 2 * integers(2, samples, sites).astype(np.float32) - 1)


@workload
def stereo_cost_volume(lib, jnp, big):
    """Depth from two views: shifted features are stacked, filtered in three dimensions and read by a soft argmin."""
    batch, height, width, shifts, c = (2, 368, 616, 24, 32) if big else (1, 56, 104, 10, 12)

    def conv(x, w, stride=1):
        return lib.lax.conv(x, w, (stride,) * (x.ndim - 2), "SAME")

    def features(p, image):
        x = lib.nn.relu(conv(lib.nn.relu(conv(image, p["stem"], 2)), p["down"], 2))
        for w in p["residual"]:
            x = lib.nn.relu(x + 0.5 * conv(x, w))
        return x

    def run(p, left, right):
        left, right = features(p, left), features(p, right)
        moved = [jnp.pad(right, ((0, 0), (0, 0), (0, 0), (s, 0)))[..., : width // 4] for s in range(shifts)]
        volume = jnp.stack([jnp.concatenate([left, m], 1) for m in moved], 2)
        x = lib.nn.relu(conv(volume, p["fuse"]))
        for inner, outer in p["filter"]:
            x = x + conv(lib.nn.relu(conv(x, inner)), outer)
        chance = lib.nn.softmax(-conv(x, p["cost"])[:, 0], axis=1)
        return jnp.sum(chance * jnp.arange(shifts)[:, None, None], 1), chance.max(1)

    def kernel(*shape):
        return normal(*shape, scale=np.prod(shape[1:]) ** -0.5)

    params = {
        "stem": kernel(c, 3, 5, 5),
        "down": kernel(c, c, 3, 3),
        "residual": [kernel(c, c, 3, 3) for _ in range(2)],
        "fuse": kernel(c, 2 * c, 3, 3, 3),
        "filter": [(kernel(c, c, 3, 3, 3), kernel(c, c, 3, 3, 3)) for _ in range(3)],
        "cost": kernel(1, c, 3, 3, 3),
    }
    return run, (params, normal(batch, 3, height, width), normal(batch, 3, height, width))


@workload
def deep_equilibrium_grad(lib, jnp, big):
    """A layer iterated to its fixed point, and differentiated there by the implicit function theorem."""
    batch, inputs, width, classes = (5500, 784, 1100, 47) if big else (150, 196, 220, 47)

    def cell(w, drive, z):
        return jnp.tanh(lib.nn.silu(z @ w[0]) @ w[1] + drive)

    def iterate(f, start):
        return lib.lax.fori_loop(0, 14, lambda _, z: 0.2 * z + 0.8 * f(z), start)

    @lib.custom_vjp
    def equilibrium(w, drive):
        return iterate(functools.partial(cell, w, drive), jnp.zeros_like(drive))

    def forward(w, drive):
        z = equilibrium(w, drive)
        return z, (w, drive, z)

    def backward(saved, cotangent):
        _, pull = lib.vjp(cell, *saved)
        return pull(iterate(lambda u: cotangent + pull(u)[2], cotangent))[:2]

    equilibrium.defvjp(forward, backward)

    def loss(p, x, labels):
        logits = equilibrium(p["cell"], x @ p["inject"] + p["bias"]) @ p["head"]
        return jnp.mean(lib.nn.logsumexp(logits, 1) - logits[jnp.arange(batch), labels])

    params = {
        "cell": (weight(width, 3 * width // 2), 0.6 * weight(3 * width // 2, width)),
        "inject": weight(inputs, width),
        "bias": normal(width, scale=0.1),
        "head": weight(width, classes),
    }
    return lib.value_and_grad(loss), (params, normal(batch, inputs), integers(classes, batch))


@workload
def localised_ensemble_smoother(lib, jnp, big):
    """History matching of a reservoir: repeated Kalman updates of an ensemble, tapered by distance from the wells."""
    cells, members, wells, rounds = (61000, 450, 1900, 4) if big else (2100, 70, 130, 4)

    def gaspari_cohn(r):
        near = 1 - 5 / 3 * r**2 + 5 / 8 * r**3 + r**4 / 2 - r**5 / 4
        far = 4 - 5 * r + 5 / 3 * r**2 + 5 / 8 * r**3 - r**4 / 2 + r**5 / 12 - 2 / (3 * jnp.maximum(r, 1))
        return jnp.where(r < 1, near, jnp.where(r < 2, far, 0))

    def run(prior, places, drilled, observed, noise):
        taper = gaspari_cohn(jnp.linalg.norm(places[:, None] - places[drilled], axis=-1) / 0.15)

        def assimilate(field, perturbation):
            predicted = lib.nn.softplus(field[drilled])
            state_spread = field - field.mean(1, keepdims=True)
            data_spread = predicted - predicted.mean(1, keepdims=True)
            cross = taper * (state_spread @ data_spread.T) / (members - 1)
            auto = taper[drilled] * (data_spread @ data_spread.T) / (members - 1) + rounds * 0.25 * jnp.eye(wells)
            innovation = observed[:, None] + 0.5 * rounds**0.5 * perturbation - predicted
            return field + cross @ jnp.linalg.solve(auto, innovation), jnp.mean(innovation**2)

        posterior, misfit = lib.lax.scan(assimilate, prior, noise)
        return posterior.mean(1), posterior.std(1), misfit

    drilled = rng.choice(cells, wells, replace=False).astype(np.int32)
    observed = uniform(wells, high=2.0)
    return run, (normal(cells, members), uniform(cells, 2), drilled, observed, normal(rounds, wells, members))


@workload
def mesh_simulator_grad(lib, jnp, big):
    """A learned cloth simulator: perceptrons on the edges and nodes of a triangle mesh, with recomputed layers."""
    rows, columns, width, depth = (131, 97, 256, 5) if big else (21, 17, 48, 3)
    grid = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)
    tails = np.concatenate([grid[1:].ravel(), grid[:, 1:].ravel(), grid[1:, 1:].ravel()])
    tips = np.concatenate([grid[:-1].ravel(), grid[:, :-1].ravel(), grid[:-1, :-1].ravel()])

    def mlp(layers, *inputs):
        x = jnp.concatenate(inputs, -1)
        for w, b in layers[:-1]:
            x = lib.nn.swish(x @ w + b)
        return x @ layers[-1][0] + layers[-1][1]

    def loss(p, position, velocity, acceleration, senders, receivers):
        @lib.checkpoint
        def process(graph, layer):
            nodes, edges = graph
            edges += layer_norm(jnp, mlp(layer["edge"], edges, nodes[senders], nodes[receivers]))
            inbox = lib.ops.segment_sum(edges, receivers, grid.size)
            return (nodes + layer_norm(jnp, mlp(layer["node"], nodes, inbox / 6)), edges), None

        offset = position[senders] - position[receivers]
        edges = mlp(p["edge"], offset, jnp.linalg.norm(offset, axis=-1, keepdims=True))
        (nodes, _), _ = lib.lax.scan(process, (mlp(p["node"], velocity), edges), p["process"])
        return jnp.mean((mlp(p["decode"], nodes) - acceleration) ** 2)

    def init(inputs, outputs, *lead):
        sizes = [(inputs, width), (width, width), (width, outputs)]
        return [(normal(*lead, m, n, scale=m**-0.5), normal(*lead, n, scale=0.1)) for m, n in sizes]

    process = {"edge": init(3 * width, width, depth), "node": init(2 * width, width, depth)}
    params = {"edge": init(4, width), "node": init(3, width), "process": process, "decode": init(width, 3)}
    state = [normal(grid.size, 3) for _ in range(3)]
    return lib.value_and_grad(loss), (params, *state, np.r_[tails, tips], np.r_[tips, tails])


@workload
def density_fitted_mp2(lib, jnp, big):
    """A molecule's second-order correlation energy and virtual density, from three-index integrals."""
    basis, occupied, auxiliary = (322, 58, 790) if big else (74, 13, 170)

    def run(integrals, orbitals, filled, empty):
        half = jnp.einsum("Pmn,mi->Pin", integrals, orbitals[:, :occupied])
        fitted = jnp.einsum("Pin,na->iaP", half, orbitals[:, occupied:])

        def one_orbital(density, row):
            b, level = row
            coulomb = jnp.einsum("aP,jbP->jab", b, fitted)
            amplitude = coulomb / (level + filled[:, None, None] - empty[:, None] - empty)
            mixed = 2 * amplitude - amplitude.transpose(0, 2, 1)
            return density + 2 * jnp.einsum("jac,jbc->ab", mixed, amplitude), jnp.sum(mixed * coulomb, (1, 2))

        density, pairs = lib.lax.scan(one_orbital, jnp.zeros((basis - occupied,) * 2), (fitted, filled))
        return pairs.sum(), pairs, density

    levels = -uniform(occupied, low=0.3, high=2.0), uniform(basis - occupied, low=0.1, high=4.0)
    return run, (normal(auxiliary, basis, basis, scale=0.01), weight(basis, basis), *levels)


@workload
def inverted_bottleneck_grad(lib, jnp, big):
    """A plant-disease classifier of depthwise blocks with squeeze-and-excitation and batch normalisation."""
    batch, side, c, dtype = (88, 150, 48, BF16) if big else (3, 38, 8, np.float32)
    stages = [(c, c, 3, 1), (c, 2 * c, 5, 2), (2 * c, 2 * c, 3, 1), (2 * c, 4 * c, 5, 2)]

    def conv_norm(p, x, stride=1):
        x = lib.lax.conv_general_dilated(
            x,
            p["kernel"].astype(dtype),
            (stride, stride),
            "SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=x.shape[-1] // p["kernel"].shape[2],
        ).astype(jnp.float32)
        return ((x - x.mean((0, 1, 2))) * lib.lax.rsqrt(x.var((0, 1, 2)) + 1e-3) * p["gain"]).astype(dtype)

    def loss(p, images, labels):
        x = lib.nn.silu(conv_norm(p["stem"], images, 2))
        for block, (*_, stride) in zip(p["blocks"], stages):
            h = lib.nn.silu(conv_norm(block["expand"], x))
            h = lib.nn.silu(conv_norm(block["depthwise"], h, stride))
            gate = lib.nn.sigmoid(lib.nn.silu(h.mean((1, 2), dtype=jnp.float32) @ block["squeeze"]) @ block["excite"])
            h = conv_norm(block["project"], h * gate[:, None, None].astype(dtype))
            x = x + h if stride == 1 else h
        logits = lib.nn.silu(conv_norm(p["top"], x)).mean((1, 2), dtype=jnp.float32) @ p["head"]
        return -jnp.take_along_axis(lib.nn.log_softmax(logits), labels[:, None], 1).mean()

    def unit(size, inputs, outputs):
        return {"kernel": weight(size, size, inputs, outputs), "gain": uniform(outputs, low=0.8, high=1.2)}

    blocks = [
        {
            "expand": unit(1, inputs, 4 * inputs),
            "depthwise": unit(size, 1, 4 * inputs),
            "squeeze": weight(4 * inputs, inputs // 4),
            "excite": weight(inputs // 4, 4 * inputs),
            "project": unit(1, 4 * inputs, outputs),
        }
        for inputs, outputs, size, _ in stages
    ]
    params = {"stem": unit(3, 3, c), "blocks": blocks, "top": unit(1, 4 * c, 20 * c), "head": weight(20 * c, 38)}
    # Each image has its own tint and contrast, as photographs do, so the pooled features differ.
    images = normal(batch, side, side, 3) * uniform(batch, 1, 1, 1, low=0.5) + normal(batch, 1, 1, 3, scale=0.5)
    return lib.value_and_grad(loss), (params, images.astype(dtype), integers(38, batch))


@workload
def smoothed_particle_fluid(lib, jnp, big):
    """Weakly compressible water in a periodic box, with a fixed list of neighbours for each particle."""
    side, steps = (83, 6) if big else (15, 3)
    count, h = side**3, 0.9
    lattice = np.indices((side,) * 3, np.int32).reshape(3, -1).T
    offsets = [offset for offset in np.indices((3, 3, 3)).reshape(3, -1).T - 1 if offset.any()]
    grid = np.arange(count, dtype=np.int32).reshape(side, side, side)
    # The race rolls every argument by one row, so the list holds distances in the numbering, which survive that.
    strides = np.stack([(np.roll(grid, offset, (0, 1, 2)) - grid).ravel() for offset in offsets], 1)

    def run(position, velocity, strides):
        neighbours = (jnp.arange(count)[:, None] + strides) % count

        def step(_, state):
            x, v, _ = state
            dx = x[:, None] - x[neighbours]
            dx -= side * jnp.round(dx / side)
            r = jnp.sqrt(jnp.sum(dx**2, -1))
            support, norm = jnp.maximum(1 - r / (2 * h), 0), 21 / (16 * np.pi * h**3)
            density = norm * (1 + jnp.sum(support**4 * (2 * r / h + 1), 1))
            pressure = 3.0 * (density**7 - 1) / density**2
            approach = jnp.minimum(jnp.sum((v[:, None] - v[neighbours]) * dx, -1), 0) / (r**2 + 0.01 * h**2)
            pair = pressure[:, None] + pressure[neighbours] - approach / (density[:, None] + density[neighbours])
            v = v + 0.01 * jnp.sum((pair * 5 * norm / h**2 * support**3)[..., None] * dx, 1)
            return x + 0.01 * v, v, density

        return lib.lax.fori_loop(0, steps, step, (position, velocity, jnp.ones(count)))

    return run, (lattice.astype(np.float32) + normal(count, 3, scale=0.05), normal(count, 3, scale=0.5), strides)


@workload
def total_variation_deblurring(lib, jnp, big):
    """Chambolle and Pock's primal-dual method on colour photographs, with the data term solved in Fourier space."""
    batch, height, width, steps = (3, 1080, 1440, 20) if big else (1, 90, 120, 12)
    tau, sigma, fidelity = 0.3, 0.4, 40.0

    def gradient(u):
        return jnp.stack([jnp.roll(u, -1, -2) - u, jnp.roll(u, -1, -1) - u])

    def divergence(p):
        return p[0] - jnp.roll(p[0], 1, -2) + p[1] - jnp.roll(p[1], 1, -1)

    def restore(blurred, spread):
        padded = jnp.zeros((height, width)).at[:13, :13].set(spread / spread.sum())
        transfer = jnp.fft.rfft2(jnp.roll(padded, (-6, -6), (0, 1)))
        data = tau * fidelity * jnp.conj(transfer) * jnp.fft.rfft2(blurred)

        def step(state, _):
            u, ahead, p = state
            p = p + sigma * gradient(ahead)
            p = p / jnp.maximum(1, jnp.sqrt(jnp.sum(p**2, (0, 1))))
            spectrum = (jnp.fft.rfft2(u + tau * divergence(p)) + data) / (1 + tau * fidelity * jnp.abs(transfer) ** 2)
            new = jnp.fft.irfft2(spectrum, (height, width))
            return (new, 2 * new - u, p), jnp.linalg.norm(new - u)

        (u, _, _), changes = lib.lax.scan(step, (blurred, blurred, gradient(blurred)), None, steps)
        return jnp.clip(u, 0, 1), changes

    return lib.vmap(restore), (uniform(batch, 3, height, width), uniform(batch, 13, 13) ** 4)


@workload
def graded_response_grad(lib, jnp, big):
    """A questionnaire's marginal likelihood: ordered answers, some missing, with the trait integrated by quadrature."""
    people, items, levels, nodes = (190000, 87, 5, 41) if big else (1500, 29, 5, 21)
    points, masses = (a.astype(np.float32) for a in np.polynomial.hermite_e.hermegauss(nodes))

    def person(p, answers, covariates):
        trait = points + jnp.sum(covariates * p["regression"])
        cuts = p["first"][:, None] + jnp.cumsum(jnp.pad(lib.nn.softplus(p["gaps"]), ((0, 0), (1, 0))), 1)
        cuts = jnp.pad(cuts, ((0, 0), (1, 1)), constant_values=(-30.0, 30.0))
        item, chosen = jnp.arange(items), jnp.maximum(answers, 0)
        lower, upper = cuts[item, chosen], cuts[item, chosen + 1]
        eta = trait[:, None] * jnp.exp(p["log_slope"])
        log_chance = lib.nn.log_sigmoid(eta - lower) + lib.nn.log_sigmoid(upper - eta)
        log_chance += jnp.log(-jnp.expm1(lower - upper))
        return lib.nn.logsumexp(jnp.where(answers >= 0, log_chance, 0).sum(1) + np.log(masses / masses.sum()))

    def loss(p, answers, covariates):
        return -lib.vmap(person, (None, 0, 0))(p, answers, covariates).mean()

    params = {
        "regression": normal(6, scale=0.3),
        "first": normal(items, scale=0.4) - 1.5,
        "gaps": normal(items, levels - 2, scale=0.4),
        "log_slope": normal(items, scale=0.3),
    }
    return lib.value_and_grad(loss), (params, integers(levels + 1, people, items) - 1, normal(people, 6))


@workload
def debye_scattering_grad(lib, jnp, big):
    """Refinement of a protein's bead model against small-angle X-ray scattering, by Debye's sum over pairs."""
    conformers, beads, angles = (5, 1730, 75) if big else (3, 90, 21)
    q = np.linspace(0.01, 0.35, angles, dtype=np.float32)

    def profile(positions, form):
        distance = jnp.sqrt(jnp.sum((positions[:, None] - positions) ** 2, -1) + 1e-2)
        return jnp.sum(form[:, :, None] * form[:, None] * jnp.sinc(q[:, None, None] * distance / jnp.pi), (1, 2))

    def loss(p, kinds, measured):
        form = (p["electrons"] * jnp.exp(-((q[:, None] * p["radius"]) ** 2) / 2))[:, kinds]
        curves = lib.vmap(profile, (0, None))(p["positions"], form)
        mixture = jnp.sum(lib.nn.softmax(p["population"])[:, None] * curves, 0)
        bonds = jnp.linalg.norm(jnp.diff(p["positions"], axis=1), axis=-1)
        return jnp.sum((jnp.log(mixture) - measured) ** 2) + 1e-4 * jnp.mean((bonds - 3.8) ** 2)

    params = {
        "positions": normal(conformers, beads, 3) * uniform(conformers, 1, 1, low=8.0, high=24.0),
        "electrons": uniform(20, low=0.5, high=1.5),
        "radius": uniform(20, low=1.5, high=3.0),
        "population": normal(conformers, scale=0.3),
    }
    return lib.value_and_grad(loss), (params, integers(20, beads), np.log(beads / (q + 0.02)).astype(np.float32) - 4)


@workload
def dendrite_phase_field(lib, jnp, big):
    """Kobayashi's model of crystals that grow with sixfold anisotropy into an undercooled melt."""
    height, width, steps = (2250, 2750, 50) if big else (150, 190, 16)
    dx, dt, tau = 0.03, 5e-5, 3e-4

    def slopes(f):
        f = jnp.pad(f, 1, mode="edge")
        return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * dx), (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * dx)

    def laplacian(f):
        g = jnp.pad(f, 1, mode="edge")
        return (g[1:-1, 2:] + g[1:-1, :-2] + g[2:, 1:-1] + g[:-2, 1:-1] - 4 * f) / dx**2

    def step(state, _):
        phase, heat = state
        px, py = slopes(phase)
        angle = 6 * (jnp.arctan2(py, px) - 0.2)
        eps, turn = 0.01 * (1 + 0.02 * jnp.cos(angle)), -0.0012 * jnp.sin(angle)
        ex, ey = slopes(eps**2)
        surface = slopes(eps * turn * px)[1] - slopes(eps * turn * py)[0] + ex * px + ey * py
        drive = 0.9 / jnp.pi * jnp.arctan(10 * (1 - heat))
        change = dt / tau * (surface + eps**2 * laplacian(phase) + phase * (1 - phase) * (phase - 0.5 + drive))
        return (phase + change, heat + dt * laplacian(heat) + 1.6 * change), phase.mean()

    def run(phase, heat):
        return lib.lax.scan(step, (phase, heat), length=steps)

    seeds = np.outer(np.sin(np.arange(height) / 11.3), np.sin(np.arange(width) / 13.7)).astype(np.float32)
    return run, (0.5 + 0.5 * np.tanh(9 * (seeds - 0.7)), uniform(height, width, high=0.1))


@workload
def path_integral_quadrotor(lib, jnp, big):
    """Model-predictive control by sampling: noisy plans are flown among obstacles, and averaged by their cost."""
    samples, horizon, obstacles, dt = (61000, 150, 23, 0.01) if big else (1300, 50, 23, 0.02)
    inertia = np.float32([0.8, 0.9, 1.5])

    def dynamics(state, u):
        velocity, (w, x, y, z), spin = state[3:6], state[6:10], state[10:]
        up = jnp.array([2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)])
        push = (9.81 + 3 * u[0]) * up - jnp.array([0, 0, 9.81]) - 0.2 * velocity
        vector = state[7:10]
        turn = 0.5 * jnp.append(-jnp.sum(vector * spin), w * spin + jnp.cross(vector, spin))
        return jnp.concatenate([velocity, push, turn, (4 * u[1:] - jnp.cross(spin, inertia * spin)) / inertia - spin])

    def fly(controls, goal, centres):
        def step(state, u):
            state = state + dt * dynamics(state + dt / 2 * dynamics(state, u), u)
            state = state.at[6:10].divide(jnp.linalg.norm(state[6:10]))
            danger = jnp.exp(-4 * jnp.sum((state[:3] - centres) ** 2, 1)).sum()
            return state, jnp.sum((state[:3] - goal) ** 2) + 3 * danger + 0.1 * jnp.sum(u**2)

        return dt * lib.lax.scan(step, jnp.zeros(13).at[6].set(1.0), controls)[1].sum()

    def run(plan, noise, goal, centres):
        controls = jnp.clip(plan + noise, -1.5, 1.5)
        costs = lib.vmap(fly, (0, None, None))(controls, goal, centres)
        return jnp.sum(lib.nn.softmax(-costs / 0.5)[:, None, None] * controls, 0), costs

    noise = normal(samples, horizon, 4, scale=0.7)
    return run, (normal(horizon, 4, scale=0.3), noise, normal(3), normal(obstacles, 3))


@workload
def asymmetric_garch_grad(lib, jnp, big):
    """Volatility of many shares: the Student-t likelihood of a GARCH model in which losses count for more."""
    shares, days = (4700, 755) if big else (470, 505)

    def negative_log_likelihood(theta, returns):
        mean, omega, nu = 0.1 * theta[0], 0.1 * jnp.exp(theta[1]), 4 + lib.nn.softplus(theta[2])
        alpha, gamma, beta, _ = lib.nn.softmax(theta[3:] + jnp.array([0.0, 0.0, 2.5, 0.0]))
        shocks = returns - mean

        def update(variance, shock):
            return omega + (alpha + gamma * (shock < 0)) * shock**2 + beta * variance, variance

        _, variance = lib.lax.scan(update, jnp.var(returns), shocks)
        constant = lib.scipy.special.gammaln((nu + 1) / 2) - lib.scipy.special.gammaln(nu / 2)
        spread = (nu - 2) * variance
        return jnp.mean(0.5 * jnp.log(jnp.pi * spread) + (nu + 1) / 2 * jnp.log1p(shocks**2 / spread)) - constant

    returns = normal(shares, days) * uniform(shares, 1, low=0.5, high=2.5)
    return lib.vmap(lib.value_and_grad(negative_log_likelihood)), (normal(shares, 7, scale=0.4), returns)


@workload
def diffeomorphic_registration_grad(lib, jnp, big):
    """Two brain scans are aligned by a velocity field, integrated by scaling and squaring, under local correlation."""
    shape = (145, 174, 141) if big else (19, 23, 17)

    def warp(volume, displacement):
        grid = jnp.stack(jnp.meshgrid(*(jnp.arange(n, dtype=jnp.float32) for n in shape), indexing="ij"))
        return lib.scipy.ndimage.map_coordinates(volume, list(grid + displacement), order=1, mode="nearest")

    def box(x):
        return lib.lax.reduce_window(x, 0.0, lib.lax.add, (5, 5, 5), (1, 1, 1), "SAME") / 125

    def loss(velocity, moving, fixed):
        def square(u, _):
            return u + lib.vmap(warp, (0, None))(u, u), None

        moved = warp(moving, lib.lax.scan(square, velocity / 16, None, 4)[0])
        a, b = box(moved), box(fixed)
        correlation = (box(moved * fixed) - a * b) ** 2 / ((box(moved**2) - a**2) * (box(fixed**2) - b**2) + 1e-2)
        return -correlation.sum() + 0.1 * sum(jnp.sum(jnp.diff(velocity, axis=axis) ** 2) for axis in (1, 2, 3))

    # The shifts stay well inside one voxel, away from the kinks of linear interpolation.
    velocity = uniform(3, *shape, low=0.3, high=0.7) * np.float32([1, -1, 1]).reshape(3, 1, 1, 1)
    fixed = normal(*shape)
    return lib.value_and_grad(loss), (velocity, fixed + normal(*shape, scale=0.5), fixed)


@workload
def demand_share_inversion(lib, jnp, big):
    """Berry, Levinsohn and Pakes' contraction: the mean utilities that explain market shares, and elasticities."""
    markets, products, consumers, steps = (940, 53, 1250, 30) if big else (23, 27, 310, 25)

    def market(spread, traits, price, tastes, shares, offered):
        deviation = jnp.sum(traits[:, None] * (spread * tastes[:, 1:]), -1)
        sensitivity = jnp.exp(0.3 * tastes[:, 0])
        deviation -= price[:, None] * sensitivity

        def choices(delta):
            odds = offered[:, None] * jnp.exp(delta[:, None] + deviation)
            return odds / (1 + odds.sum(0))

        def contract(_, delta):
            return delta + jnp.where(offered, jnp.log(shares) - jnp.log(choices(delta).mean(1) + 1e-30), 0)

        delta = lib.lax.fori_loop(0, steps, contract, jnp.log(shares) - jnp.log1p(-shares.sum()))
        chance = choices(delta)
        return delta, -price / shares * jnp.mean(sensitivity * chance * (1 - chance), 1)

    data = (
        normal(markets, products, 4),
        uniform(markets, products, low=0.5, high=2.0),
        normal(markets, consumers, 5),
        uniform(markets, products, low=0.1) / products,
        uniform(markets, products) < 0.85,
    )
    return lib.vmap(market, (None, 0, 0, 0, 0, 0)), (uniform(4, low=0.2, high=0.6), *data)


@workload
def inspiral_matched_filter(lib, jnp, big):
    """A search for merging black holes: two detectors' strain is whitened and correlated with a bank of chirps."""
    templates, seconds, rate = (1150, 48, 2048) if big else (23, 12, 1024)
    length = seconds * rate

    def spectrum_of(strain):
        segments = strain.reshape(-1, rate) * jnp.hanning(rate)
        power = jnp.mean(jnp.abs(jnp.fft.rfft(segments)) ** 2, 0) / (0.375 * rate)
        return jnp.interp(jnp.fft.rfftfreq(length, 1 / rate), jnp.fft.rfftfreq(rate, 1 / rate), power)

    def chirp(masses):
        f = jnp.fft.rfftfreq(length, 1 / rate)
        total = masses.sum()
        eta = masses.prod() / total**2
        v = jnp.cbrt(jnp.pi * total * 4.925e-6 * jnp.maximum(f, 30.0))
        phase = 3 / (128 * eta * v**5) * (1 + (3715 / 756 + 55 / 9 * eta) * v**2 - 16 * jnp.pi * v**3)
        return jnp.where(f >= 30, v**-3.5 * lib.nn.sigmoid(60 * (0.41 - v)) * jnp.exp(-1j * phase), 0)

    def run(strain, bank):
        noise, data = lib.vmap(spectrum_of)(strain), jnp.fft.rfft(strain)
        waves = lib.vmap(chirp)(bank)[:, None]
        norm = jnp.sqrt(jnp.sum(jnp.abs(waves) ** 2 / noise, -1, keepdims=True) / length)
        ratio = jnp.fft.ifft(data * waves.conj() / noise, n=length) / norm
        network = jnp.sqrt(jnp.sum(ratio.real**2 + ratio.imag**2, 1))
        return network.reshape(templates, seconds, rate).max(-1)

    return run, (normal(2, length), uniform(templates, 2, low=12.0, high=35.0))
