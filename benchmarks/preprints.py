"""Preprints written by a model that had not read the compiler. The first ten are bound by products or convolutions.

    python benchmarks/race.py --suite benchmarks/preprints.py [--big]

The workloads have the form of those in workloads.py.
"""

import itertools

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


def weight(*shape):
    """A matrix or a convolution kernel whose last axis is the output, scaled by its fan-in."""
    return normal(*shape, scale=np.prod(shape[:-1]) ** -0.5)


def standardise(jnp, x, axis=-1):
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(axis, keepdims=True)
    return (centred / jnp.sqrt(wide.var(axis, keepdims=True) + 1e-5)).astype(x.dtype)


def conv(lib, x, kernel, stride=1, padding="SAME", rate=1):
    return lib.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, rhs_dilation=(rate, rate), dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


@workload
def kolmogorov_arnold_grad(lib, jnp, big):
    """A network with a learnt cubic spline on every edge, evaluated by the Cox-de Boor recursion."""
    batch, widths = (11000, (93, 900, 900, 900, 17)) if big else (210, (29, 170, 170, 7))
    intervals, degree = 5, 3

    def basis(x):
        knots = jnp.arange(-degree, intervals + degree + 1) * (2 / intervals) - 1
        x = x[..., None]
        b = ((x >= knots[:-1]) & (x < knots[1:])).astype(x.dtype)
        for k in range(1, degree + 1):
            rising = (x - knots[: -k - 1]) / (knots[k:-1] - knots[: -k - 1])
            falling = (knots[k + 1 :] - x) / (knots[k + 1 :] - knots[1:-k])
            b = rising * b[..., :-1] + falling * b[..., 1:]
        return b

    def loss(layers, x, y):
        for p in layers:
            splines = p["coefficients"] * p["gain"][..., None]
            x = lib.nn.silu(x) @ p["base"] + jnp.einsum("bik,iok->bo", basis(x), splines)
        return jnp.mean((x - y) ** 2) + 1e-3 * sum(jnp.mean(jnp.diff(p["coefficients"], 2) ** 2) for p in layers)

    layers = [
        {
            "base": weight(i, o),
            "coefficients": normal(i, o, intervals + degree, scale=0.5 * i**-0.5),
            "gain": uniform(i, o, low=0.5, high=1.5),
        }
        for i, o in itertools.pairwise(widths)
    ]
    return lib.value_and_grad(loss), (layers, uniform(batch, widths[0], low=-1.0), normal(batch, widths[-1]))


@workload
def capsule_routing_grad(lib, jnp, big):
    """Convolutional capsules vote for classes, and three rounds of routing by agreement weigh the votes."""
    batch, side, channels = (300, 34, 256) if big else (6, 26, 48)
    classes, capsules = 11, ((side - 17) // 2 + 1) ** 2 * channels // 8

    def squash(s):
        squared = jnp.sum(s**2, -1, keepdims=True)
        return squared / (1 + squared) * s / jnp.sqrt(squared + 1e-7)

    def loss(p, images, labels):
        x = lib.nn.silu(conv(lib, images, p["features"], padding="VALID") + p["bias"])
        primary = squash(conv(lib, x, p["primary"], 2, "VALID").reshape(batch, capsules, 8))
        votes = jnp.einsum("ijde,bie->bijd", p["pose"], primary)
        logits = jnp.zeros((batch, capsules, classes))
        for _ in range(3):
            out = squash(jnp.einsum("bij,bijd->bjd", lib.nn.softmax(logits, axis=2), votes))
            logits += jnp.einsum("bijd,bjd->bij", votes, out)
        length, present = jnp.linalg.norm(out, axis=-1), lib.nn.one_hot(labels, classes)
        margin = present * lib.nn.relu(0.9 - length) ** 2 + 0.5 * (1 - present) * lib.nn.relu(length - 0.1) ** 2
        decoded = lib.nn.silu((out * present[..., None]).reshape(batch, -1) @ p["hidden"]) @ p["pixels"]
        return margin.sum(1).mean() + 0.4 * jnp.mean((lib.nn.sigmoid(decoded) - images.reshape(batch, -1)) ** 2)

    params = {
        "features": weight(9, 9, 1, channels),
        "bias": normal(channels, scale=0.1),
        "primary": weight(9, 9, channels, channels),
        "pose": normal(capsules, classes, 16, 8, scale=2 * capsules**-0.5),
        "hidden": weight(classes * 16, 500),
        "pixels": weight(500, side * side),
    }
    return lib.value_and_grad(loss), (params, normal(batch, side, side, 1), integers(classes, batch))


@workload
def atrous_land_cover_grad(lib, jnp, big):
    """A pyramid of dilated convolutions labels multispectral tiles, with unlabelled pixels left out of the loss."""
    batch, side, width, dtype = (22, 321, 256, BF16) if big else (2, 73, 32, np.float32)
    bands, classes, rates = 13, 9, (3, 6, 9)

    def unit(x, p, stride=1, rate=1):
        y = standardise(jnp, conv(lib, x, p["kernel"], stride, rate=rate), (0, 1, 2))
        return lib.nn.silu(y * p["scale"] + p["shift"])

    def loss(params, tiles, labels):
        p = lib.tree.map(lambda a: a.astype(dtype), params)
        fine = unit(unit(tiles, p["stem"], 2), p["down"], 2)
        x = unit(fine, p["deep"], 2)
        pooled = lib.nn.silu(x.mean((1, 2), keepdims=True) @ p["pool"])
        branches = [unit(x, q, rate=rate) for q, rate in zip(p["pyramid"], rates)]
        x = unit(jnp.concatenate([*branches, jnp.broadcast_to(pooled, branches[0].shape)], -1), p["merge"])
        x = lib.image.resize(x, (*fine.shape[:3], width), "bilinear")
        x = unit(jnp.concatenate([x, unit(fine, p["skip"])], -1), p["refine"])
        logits = lib.image.resize((x @ p["head"]).astype(jnp.float32), (batch, side, side, classes), "bilinear")
        labelled = labels < classes
        picked = jnp.take_along_axis(lib.nn.log_softmax(logits), jnp.where(labelled, labels, 0)[..., None], -1)
        return -jnp.sum(picked[..., 0] * labelled) / labelled.sum()

    def layer(size, i, o):
        return {"kernel": weight(size, size, i, o), "scale": 1 + normal(o, scale=0.1), "shift": normal(o, scale=0.1)}

    params = {
        "stem": layer(5, bands, width // 4),
        "down": layer(3, width // 4, width),
        "deep": layer(3, width, 3 * width),
        "pool": weight(3 * width, width),
        "pyramid": [layer(3, 3 * width, width) for _ in rates],
        "merge": layer(1, 4 * width, width),
        "skip": layer(1, width, 48),
        "refine": layer(3, width + 48, width),
        "head": weight(width, classes),
    }
    tiles = normal(batch, side, side, bands, dtype=dtype)
    return lib.value_and_grad(loss), (params, tiles, np.digitize(tiles[..., 0], np.linspace(-2, 1, 9)).astype(np.int32))


@workload
def atomic_cluster_expansion_grad(lib, jnp, big):
    """Many-body site energies: neighbour densities in a harmonic basis, coupled to third order channel by channel."""
    atoms, neighbours, channels = (5300, 46, 192) if big else (130, 22, 40)
    degrees = np.repeat(np.arange(3), [1, 3, 5])

    def harmonics(unit):
        x, y, z = jnp.moveaxis(unit, -1, 0)
        quadrupole = [x * y, y * z, (3 * z**2 - 1) / 12**0.5, x * z, (x**2 - y**2) / 2]
        return jnp.stack([jnp.ones_like(x), *(3**0.5 * c for c in (x, y, z)), *(15**0.5 * c for c in quadrupole)], -1)

    def loss(params, coupling, bonds, senders, species, energies):
        r = jnp.linalg.norm(bonds, axis=-1, keepdims=True)
        envelope = jnp.where(r < 5, 0.5 + 0.5 * jnp.cos(jnp.pi * r / 5), 0)
        bessel, angular = jnp.sin(jnp.arange(1, 11) * jnp.pi * r / 5) / r * envelope, harmonics(bonds / r)
        h = params["embedding"][species]
        for p in params["layers"]:
            radial = lib.nn.silu(lib.nn.silu(4 * bessel @ p["radial_in"]) @ p["radial_mid"]) @ p["radial_out"]
            radial = radial.reshape(atoms, neighbours, 3, channels) * (h @ p["send"])[senders][:, :, None]
            density = jnp.concatenate(
                [
                    jnp.einsum("anc,anm,cd->adm", radial[:, :, order], angular[..., degrees == order], p["mix"][order])
                    for order in range(3)
                ],
                axis=-1,
            ) / np.float32(neighbours**0.5)
            pairs = jnp.einsum("ijk,aci,acj->ack", coupling, density, density)
            invariants = jnp.concatenate([density[..., 0], pairs[..., 0], jnp.sum(pairs * density, -1)], -1)
            h = h + (invariants * p["element"][species]) @ p["update"]
        return jnp.mean((lib.nn.silu(h) @ params["readout"] - energies) ** 2)

    def layer():
        return {
            "radial_in": weight(10, 2 * channels),
            "radial_mid": weight(2 * channels, 2 * channels),
            "radial_out": weight(2 * channels, 3 * channels),
            "send": weight(channels, channels),
            "mix": normal(3, channels, channels, scale=channels**-0.5),
            "element": normal(7, 3 * channels),
            "update": weight(3 * channels, channels),
        }

    params = {"embedding": normal(7, channels), "layers": [layer(), layer()], "readout": normal(channels, scale=0.1)}
    directions = normal(atoms, neighbours, 3)
    bonds = (
        directions / np.linalg.norm(directions, axis=-1, keepdims=True) * uniform(atoms, neighbours, 1, low=1, high=5.3)
    )
    graph = bonds, integers(atoms, atoms, neighbours), integers(7, atoms)
    return lib.value_and_grad(loss), (params, weight(9, 9, 9), *graph, normal(atoms))


@workload
def fluorescence_parafac(lib, jnp, big):
    """Ridged alternating least squares splits samples by excitation by emission into a sum of rank-one terms."""
    shape, rank = ((1450, 301, 421), 150) if big else ((170, 61, 85), 22)
    contractions = "ijk,jr,kr->ir", "ijk,ir,kr->jr", "ijk,ir,jr->kr"

    def run(factors, spectra):
        def sweep(factors, _):
            factors = list(factors)
            for mode, contraction in enumerate(contractions):
                a, b = factors[:mode] + factors[mode + 1 :]
                gram = (a.T @ a) * (b.T @ b)
                gram += 0.02 * jnp.trace(gram) / rank * jnp.eye(rank)
                projected = jnp.einsum(contraction, spectra, a, b)
                factors[mode] = lib.scipy.linalg.solve(gram, projected.T, assume_a="pos").T
            return tuple(factors), None

        factors, _ = lib.lax.scan(sweep, factors, None, length=5)
        residual = spectra - jnp.einsum("ir,jr,kr->ijk", *factors)
        return factors, jnp.sqrt(jnp.mean(residual**2, axis=(1, 2)))

    a, b, c = (normal(n, rank) for n in shape)
    spectra = (a @ (b[:, None] * c).reshape(-1, rank).T).reshape(shape) + normal(*shape)
    # The start is blurred along each axis, so it stays near the answer when the inputs are rolled.
    start = tuple(f + np.roll(f, -1, 0) + normal(*f.shape, scale=0.3) for f in (a, b, c))
    return run, (start, spectra)


@workload
def discontinuous_galerkin_acoustics(lib, jnp, big):
    """Low-storage Runge-Kutta steps of sound on high-order tetrahedra, with random matrices as reference operators."""
    elements, nodes, face_nodes = (41000, 165, 45) if big else (330, 56, 21)
    stages = [(0.0, 1 / 3), (-5 / 9, 15 / 16), (-153 / 128, 8 / 15)]

    def run(fields, derivative, lift, metric, normals, speed, inside, outside):
        def rate(q):
            gradient = jnp.einsum("erx,rmn,fen->fxem", metric, derivative, q)
            jump = q[:, :, inside] - q.reshape(4, -1)[:, outside]
            n = jnp.repeat(normals, face_nodes, axis=1).transpose(2, 0, 1)
            upwind = 0.5 * (jnp.sum(n * jump[1:], 0) - jump[0])
            flux = jnp.concatenate([upwind[None], -n * upwind])
            volume = jnp.concatenate([jnp.trace(gradient[1:])[None], gradient[0]])
            return speed[:, None] * (flux @ lift - volume)

        def step(q, _):
            residual = jnp.zeros_like(q)
            for a, b in stages:
                residual = a * residual + 0.05 * rate(q)
                q = q + b * residual
            return q, 0.5 * jnp.mean(jnp.sum(q**2, 0))

        return lib.lax.scan(step, fields, None, length=3)

    normals = normal(elements, 4, 3)
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
    inside = np.concatenate([rng.permutation(nodes)[:face_nodes] for _ in range(4)]).astype(np.int32)
    adjacent = (np.arange(elements)[:, None] + rng.integers(-200, 200, (elements, 4))) % elements
    outside = (np.repeat(adjacent, face_nodes, 1) * nodes + inside[::-1]).astype(np.int32)
    operators = normal(3, nodes, nodes, scale=nodes**-0.5), weight(4 * face_nodes, nodes)
    geometry = normal(elements, 3, 3, scale=0.5), normals, uniform(elements, low=0.7, high=1.3)
    return run, (normal(4, elements, nodes), *operators, *geometry, inside, outside)


@workload
def voxel_encoding_ridge(lib, jnp, big):
    """Ridge maps from delayed stimulus features to brain voxels, averaged over penalties by their held-out fit."""
    times, features, voxels = (7300, 385, 41000) if big else (620, 45, 1300)
    split = times * 4 // 5

    def run(stimulus, bold, penalties):
        design = jnp.hstack([jnp.pad(stimulus, ((delay, 0), (0, 0)))[:times] for delay in (1, 2, 3, 4)])
        design, bold = standardise(jnp, design, 0), standardise(jnp, bold, 0)
        gram, cross = design[:split].T @ design[:split], design[:split].T @ bold[:split]

        def fit(penalty):
            identity = jnp.eye(len(gram))
            factor = lib.scipy.linalg.cho_factor(gram + penalty * split * identity)
            weights = lib.scipy.linalg.cho_solve(factor, identity) @ cross
            predicted = design[split:] @ weights
            return weights, jnp.mean(standardise(jnp, predicted, 0) * standardise(jnp, bold[split:], 0), 0)

        weights, correlations = lib.vmap(fit)(penalties)
        blended = jnp.einsum("av,afv->fv", lib.nn.softmax(20 * correlations, axis=0), weights)
        return jnp.linalg.norm(blended.reshape(4, features, voxels), axis=0), correlations.max(0)

    stimulus = normal(times, features)
    bold = np.roll(stimulus, 2, 0) @ weight(features, voxels) + normal(times, voxels)
    return run, (stimulus, bold, np.logspace(-1, 1.5, 6, dtype=np.float32))


@workload
def alignment_axial_attention_grad(lib, jnp, big):
    """A language model of protein families: attention along rows, tied across sequences, and then down columns."""
    depth, length, heads, size, dtype = (94, 283, 12, 64, BF16) if big else (11, 43, 4, 18, np.float32)
    width, letters = heads * size, 23

    def project(x, w):
        return jnp.split((standardise(jnp, x) @ w).reshape(depth, length, 3 * heads, size), 3, axis=2)

    def loss(params, alignment, hidden, present):
        params = lib.tree.map(lambda a: a.astype(dtype), params)
        x = params["letters"][jnp.where(hidden, letters, alignment)] + params["position"]
        for p in params["layers"]:
            q, k, v = project(x, p["row"])
            tied = jnp.einsum("sihd,sjhd->hij", q, k).astype(jnp.float32) / (depth * size) ** 0.5
            x += jnp.einsum("hij,sjhd,hde->sie", lib.nn.softmax(tied).astype(dtype), v, p["row_out"])
            q, k, v = project(x, p["column"])
            scores = jnp.einsum("sihd,tihd->hist", q, k).astype(jnp.float32) / size**0.5
            attention = lib.nn.softmax(jnp.where(present, scores, -1e9)).astype(dtype)
            x += jnp.einsum("hist,tihd->sihd", attention, v).reshape(x.shape) @ p["column_out"]
            x += lib.nn.gelu(standardise(jnp, x) @ p["up"]) @ p["down"]
        logits = (standardise(jnp, x) @ params["letters"][:letters].T).astype(jnp.float32) / width**0.5
        surprise = -jnp.sum(lib.nn.one_hot(alignment, letters) * lib.nn.log_softmax(logits), -1)
        return jnp.mean(surprise, where=hidden & present[:, None])

    def layer():
        return {
            "row": weight(width, 3 * width),
            "row_out": weight(heads, size, width) / 4,
            "column": weight(width, 3 * width),
            "column_out": weight(width, width),
            "up": weight(width, 4 * width),
            "down": weight(4 * width, width),
        }

    params = {
        "letters": normal(letters + 1, width),
        "position": normal(length, width, scale=0.3),
        "layers": [layer() for _ in range(3)],
    }
    masks = uniform(depth, length) < 0.15, np.arange(depth) < depth - 2
    return lib.value_and_grad(loss), (params, integers(letters, depth, length), *masks)


@workload
def probabilistic_circuit_em(lib, jnp, big):
    """A step of EM for a tree of sums and products, whose expected counts are the gradient of the likelihood."""
    batch, levels, units = (470, 7, 56) if big else (75, 5, 22)
    variables = 3 * 2**levels

    def likelihood(p, x, observed, order):
        leaves = lib.scipy.stats.norm.logpdf(x[..., None], p["mean"], 1.5)
        h = jnp.where(observed[..., None], leaves, 0)[:, order].reshape(batch, -1, 3, units).sum(2)
        for w in p["sums"]:
            peak = lib.lax.stop_gradient(h.max(-1, keepdims=True))
            scaled = jnp.exp(h - peak)
            mixed = jnp.einsum("bri,brj,rijo->bro", scaled[:, 0::2], scaled[:, 1::2], w)
            h = jnp.log(mixed) + peak[:, 0::2] + peak[:, 1::2]
        return lib.scipy.special.logsumexp(h[:, 0] - jnp.log(units), axis=-1).mean()

    def run(p, x, observed, order):
        value, grads = lib.value_and_grad(likelihood)(p, x, observed, order)
        counts = [w * g + 1e-12 for w, g in zip(p["sums"], grads["sums"])]
        return value, grads["mean"], [c / c.sum((1, 2), keepdims=True) for c in counts]

    sums = [uniform(2**level, units, units, units) ** 4 for level in reversed(range(levels))]
    params = {"mean": normal(variables, units), "sums": [w / w.sum((1, 2), keepdims=True) for w in sums]}
    data = normal(batch, variables), uniform(batch, variables) < 0.9
    return run, (params, *data, rng.permutation(variables).astype(np.int32))


@workload
def traffic_graph_forecast_grad(lib, jnp, big):
    """Gated convolutions in time around Chebyshev filters on a road graph, with a Huber loss on the working sensors."""
    batch, sensors, width = (50, 883, 96) if big else (3, 107, 24)
    history, horizon = 12, 9

    def gated(x, kernel):
        value, gate = jnp.split(conv(lib, x, kernel, padding="VALID"), 2, axis=-1)
        return value * lib.nn.sigmoid(gate)

    def loss(params, places, readings, future, working):
        distance = jnp.sum((places[:, None] - places) ** 2, -1)
        learnt = lib.nn.softmax(params["source"] @ params["target"].T)
        adjacency = jnp.exp(-distance / 0.01) * (1 - jnp.eye(sensors)) + learnt
        scale = adjacency.sum(1) ** -0.5
        laplacian = -scale[:, None] * adjacency * scale
        x = readings
        for p in params["blocks"]:
            x = gated(x, p["before"])
            terms = [x, jnp.einsum("mn,btnc->btmc", laplacian, x)]
            for _ in range(2):
                terms.append(2 * jnp.einsum("mn,btnc->btmc", laplacian, terms[-1]) - terms[-2])
            x = lib.nn.elu(x + jnp.einsum("kbtnc,kcd->btnd", jnp.stack(terms), p["filter"]))
            x = standardise(jnp, gated(x, p["after"]), (2, 3))
        error = jnp.abs(jnp.einsum("btnc,tch->bhn", x, params["head"]) - future)
        return jnp.sum(jnp.where(error < 1, 0.5 * error**2, error - 0.5) * working) / working.sum()

    blocks = [
        {
            "before": weight(3, 1, i, 2 * width),
            "filter": weight(4, width, width),
            "after": weight(3, 1, width, 2 * width),
        }
        for i in (3, width)
    ]
    params = {
        "source": normal(sensors, 10, scale=0.6),
        "target": normal(sensors, 10, scale=0.6),
        "blocks": blocks,
        "head": weight(history - 8, width, horizon),
    }
    targets = normal(batch, horizon, sensors), uniform(batch, horizon, sensors) < 0.92
    return lib.value_and_grad(loss), (params, uniform(sensors, 2), normal(batch, history, sensors, 3), *targets)


@workload
def strong_lens_fit_grad(lib, jnp, big):
    """Sersic galaxies seen through cored isothermal ellipsoids with shear, binned, blurred and compared with images."""
    lenses, side = (1300, 87) if big else (14, 45)

    def rotate(x, y, angle):
        return x * jnp.cos(angle) + y * jnp.sin(angle), y * jnp.cos(angle) - x * jnp.sin(angle)

    def sersic(x, y, p):
        u, v = rotate(x - 0.2 * p[0], y - 0.2 * p[1], p[2])
        index, radius = 1.5 + 0.5 * jnp.tanh(p[3]), jnp.sqrt(u**2 + (v / 0.7) ** 2 + 0.01)
        return jnp.exp(0.3 * p[4] - (2 * index - 1 / 3) * ((radius / 0.4) ** (1 / index) - 1))

    def misfit(p, image, psf):
        x, y = jnp.meshgrid(*[jnp.linspace(-2.5, 2.5, 3 * side)] * 2)
        einstein, q, angle = 1.2 + 0.1 * p["mass"][0], 0.7 + 0.15 * jnp.tanh(p["mass"][1]), p["mass"][2]
        u, v = rotate(x, y, angle)
        psi, e = jnp.sqrt(q**2 * (u**2 + 0.05**2) + v**2), jnp.sqrt(1 - q**2)
        along, across = jnp.arctan(e * u / (psi + 0.05)), jnp.arctanh(e * v / (psi + 0.05 * q**2))
        ax, ay = rotate(einstein * q / e * along, einstein * q / e * across, -angle)
        g1, g2 = 0.05 * p["shear"]
        light = sersic(x - ax - g1 * x - g2 * y, y - ay - g2 * x + g1 * y, p["source"]) + sersic(x, y, p["galaxy"])
        binned = light.reshape(side, 3, side, 3).mean((1, 3))
        model = lib.scipy.signal.fftconvolve(binned, psf / psf.sum(), mode="same")
        variance = 0.3 + 0.1 * model
        return 0.5 * jnp.mean((model - image) ** 2 / variance + jnp.log(variance))

    params = {name: normal(lenses, n) for name, n in {"mass": 3, "shear": 2, "source": 5, "galaxy": 5}.items()}
    offsets = np.arange(-6, 7, dtype=np.float32) ** 2
    psf = np.exp(-(offsets[:, None] + offsets) / uniform(lenses, 1, 1, low=3.0, high=7.0))
    return lib.vmap(lib.value_and_grad(misfit)), (params, uniform(lenses, side, side, high=2.0), psf)


@workload
def optical_coating_grad(lib, jnp, big):
    """The reflectance of absorbing thin-film stacks, by a product of complex transfer matrices, one for each layer."""
    designs, colours, angles, layers = (90, 401, 17, 37) if big else (5, 91, 7, 23)

    def reflectance(thickness, index, wavelength, angle):
        def layer(fields, film):
            d, n = film
            n = n + 0.004 / wavelength**2 - 0.003j
            cosine = jnp.sqrt(1 - (jnp.sin(angle) / n) ** 2)
            admittance, phase = jnp.array([n * cosine, n / cosine]), 2 * jnp.pi * n * d * cosine / wavelength
            e, h = fields
            c, s = jnp.cos(phase), 1j * jnp.sin(phase)
            return (c * e + s * h / admittance, s * admittance * e + c * h), None

        inside = jnp.sqrt(1 - (jnp.sin(angle) / 1.52) ** 2)
        substrate = jnp.ones(2) + 0j, 1.52 * jnp.array([inside, 1 / inside]) + 0j
        (e, h), _ = lib.lax.scan(layer, substrate, (thickness, index), reverse=True)
        air = jnp.array([jnp.cos(angle), 1 / jnp.cos(angle)])
        r = (air * e - h) / (air * e + h)
        return jnp.mean(jnp.real(r * jnp.conj(r)))

    def merit(thickness, index):
        wavelengths, tilts = jnp.linspace(0.4, 0.9, colours), jnp.linspace(0, 0.8, angles)
        over_angles = lib.vmap(reflectance, (None, None, None, 0))
        spectrum = lib.vmap(over_angles, (None, None, 0, None))(thickness, index, wavelengths, tilts)
        return jnp.mean((spectrum - lib.nn.sigmoid((wavelengths[:, None] - 0.63) * 60)) ** 2)

    index = np.where(np.arange(layers) % 2, 1.46, 2.05).astype(np.float32) + normal(designs, layers, scale=0.02)
    return lib.vmap(lib.value_and_grad(merit, (0, 1))), (uniform(designs, layers, low=0.05, high=0.13), index)


@workload
def terrain_gravity_correction(lib, jnp, big):
    """The vertical pull on airborne stations of a landscape of prisms, in closed form from the corners of each."""
    stations, rows, columns = (5100, 151, 173) if big else (85, 37, 43)

    def run(positions, elevation, density):
        east, north = jnp.linspace(-1, 1, columns + 1), jnp.linspace(-1, 1, rows + 1)

        def pull(station):
            xs = jnp.stack([east[:-1], east[1:]])[:, None, None, None, :] - station[0]
            ys = jnp.stack([north[:-1], north[1:]])[None, :, None, :, None] - station[1]
            zs = station[2] - jnp.stack([elevation, jnp.full_like(elevation, -0.5)])
            r = jnp.sqrt(xs**2 + ys**2 + zs**2)
            corners = zs * jnp.arctan2(xs * ys, zs * r)
            corners -= xs * jnp.arcsinh(ys / jnp.hypot(xs, zs)) + ys * jnp.arcsinh(xs / jnp.hypot(ys, zs))
            signs = jnp.array([-1.0, 1.0])
            return jnp.sum(
                density * jnp.sum(corners * jnp.einsum("i,j,k->ijk", *[signs] * 3)[..., None, None], (0, 1, 2))
            )

        return lib.lax.map(pull, positions, batch_size=stations // 17)

    positions = np.hstack([uniform(stations, 2, low=-0.9, high=0.9), uniform(stations, 1, low=0.25, high=0.35)])
    return run, (positions, uniform(rows, columns, high=0.2), uniform(rows, columns, low=2.2, high=2.9))


@workload
def wind_farm_layout_grad(lib, jnp, big):
    """Annual energy under Gaussian wakes, over a wind rose with Weibull speeds, and its gradient in the layout."""
    layouts, turbines, directions, speeds = (12, 175, 120, 23) if big else (2, 39, 36, 11)

    def objective(xy, rose, weibull):
        theta, wind = jnp.linspace(0, 2 * jnp.pi, directions, endpoint=False), jnp.linspace(4, 24, speeds)
        thrust = 0.82 / (1 + (wind / 13) ** 4)
        dx, dy = jnp.moveaxis(xy[:, None] - xy[None], -1, 0)

        def power(angle):
            down, cross = dx * jnp.cos(angle) + dy * jnp.sin(angle), dy * jnp.cos(angle) - dx * jnp.sin(angle)
            sigma = 0.04 * lib.nn.softplus(down) + 8**-0.5
            centre = 1 - jnp.sqrt(1 - thrust[:, None, None] / (8 * sigma**2))
            deficit = centre * jnp.exp(-0.5 * (cross / sigma) ** 2) * lib.nn.sigmoid(4 * (down - 1))
            deficit = jnp.where(jnp.eye(turbines, dtype=bool), 0, deficit)
            local = wind[:, None] * (1 - jnp.sqrt(jnp.sum(deficit**2, -1) + 1e-6))
            return jnp.tanh((local / 11) ** 3).mean(-1)

        scaled = wind / weibull[:, None]
        frequency = rose[:, None] * scaled / weibull[:, None] * jnp.exp(-(scaled**2))
        crowding = jnp.triu(lib.nn.relu(16 - dx**2 - dy**2) ** 2, 1).sum()
        return 1e-5 * crowding - jnp.sum(frequency * lib.vmap(power)(theta)) / frequency.sum()

    grid = 5 * np.stack(np.divmod(np.arange(turbines), int(turbines**0.5)), -1).astype(np.float32)
    climate = uniform(directions, low=0.2), uniform(directions, low=8.0, high=12.0)
    run = lib.vmap(lib.value_and_grad(objective), (0, None, None))
    return run, (grid + normal(layouts, turbines, 2, scale=0.7), *climate)


@workload
def gene_set_enrichment(lib, jnp, big):
    """For each sample and gene set, the extremes of a weighted random walk down the ranked genes."""
    samples, genes, sets = (110, 18700, 186) if big else (9, 2900, 37)

    def run(expression, membership):
        def sample(levels):
            order = jnp.argsort(-levels)
            hits = membership[:, order]
            weights = jnp.where(hits, jnp.abs(jnp.arange(genes) - genes / 2) ** 0.75, 0)
            found = jnp.cumsum(weights, 1) / weights.sum(1, keepdims=True)
            missed = jnp.cumsum(~hits, 1) / (genes - hits.sum(1, keepdims=True))
            walk = found - missed
            return walk.max(1) + walk.min(1), walk.mean(1)

        scores, areas = lib.vmap(sample)(expression)
        low, middle, high = jnp.percentile(scores, jnp.array([25.0, 50.0, 75.0]), axis=0)
        return (scores - middle) / (high - low + 0.01), areas / jnp.ptp(areas), jnp.corrcoef(scores.T)

    # Every sample is a permutation of distinct levels, so no ranks are tied.
    expression = rng.permuted(np.tile(np.linspace(0, 14, genes, dtype=np.float32), (samples, 1)), axis=1)
    return run, (expression, uniform(sets, genes) < uniform(sets, 1, low=0.005, high=0.03))


@workload
def spatial_capture_recapture_grad(lib, jnp, big):
    """Animal density from camera traps, with each animal's unknown home summed out over a habitat grid."""
    animals, traps, cells = (410, 187, 9700) if big else (43, 47, 950)

    def loss(p, captures, effort, trait, cameras, homes, habitat):
        squared = jnp.sum((cameras[:, None] - homes) ** 2, -1)
        log_density = habitat @ p["habitat"] - jnp.log(cells)

        def hazard(size):
            reach = 0.2 * jnp.exp(p["reach"][0] + p["reach"][1] * size)
            return 0.1 * jnp.exp(p["camera"][:, None] - squared / (2 * reach**2)) + 1e-4

        def animal(counts, size):
            rate = hazard(size)
            history = counts[:, None] * jnp.log(-jnp.expm1(-rate)) - (effort - counts)[:, None] * rate
            gammaln = lib.scipy.special.gammaln
            ways = gammaln(effort + 1) - gammaln(counts + 1) - gammaln(effort - counts + 1)
            joint = history.sum(0) + ways.sum() + log_density
            return lib.scipy.special.logsumexp(joint), lib.nn.softmax(joint) @ homes

        marginal, centres = lib.vmap(animal)(captures, trait)
        seen = -jnp.expm1(-effort @ hazard(0.0))
        return animals * jnp.sum(jnp.exp(log_density) * seen) - marginal.sum(), centres

    params = {"habitat": normal(5, scale=0.3), "reach": normal(2, scale=0.15), "camera": normal(traps, scale=0.3)}
    cameras = uniform(traps, 2)
    nearness = np.exp(-np.sum((uniform(animals, 1, 2) - cameras) ** 2, -1) / 0.05)
    survey = rng.binomial(6, 0.15 * nearness).astype(np.float32), 6 + integers(6, traps).astype(np.float32)
    landscape = cameras, uniform(cells, 2, low=-0.2, high=1.2), normal(cells, 5)
    return lib.value_and_grad(loss, has_aux=True), (params, *survey, normal(animals), *landscape)


@workload
def vesicle_bending_forces(lib, jnp, big):
    """Forces on toroidal membranes from the Helfrich energy, by the cotangent Laplacian of their triangle mesh."""
    vesicles, around, across = (2300, 58, 27) if big else (26, 46, 21)
    count = around * across
    i, j = np.divmod(np.arange(count), across)
    a, b, c, d = ((i + di) % around * across + (j + dj) % across for di, dj in [(0, 0), (1, 0), (1, 1), (0, 1)])
    faces = np.concatenate([np.stack([a, b, c], 1), np.stack([a, c, d], 1)]).astype(np.int32)
    u, v = 2 * np.pi * i / around, 2 * np.pi * j / across
    torus = np.stack([(2 + np.cos(v)) * np.cos(u), (2 + np.cos(v)) * np.sin(u), np.sin(v)], 1).astype(np.float32)

    def energy(points, spontaneous, faces):
        corners = points[faces]
        ahead, behind = jnp.roll(corners, -1, 1) - corners, jnp.roll(corners, 1, 1) - corners
        cross = jnp.cross(ahead[:, 0], behind[:, 0])
        doubled = jnp.linalg.norm(cross, axis=-1)
        pull = (jnp.sum(ahead * behind, -1) / doubled[:, None])[..., None] * (ahead - behind) / 2
        laplacian = jnp.zeros_like(points).at[jnp.roll(faces, -1, 1)].add(pull).at[jnp.roll(faces, 1, 1)].add(-pull)
        area = jnp.zeros(count).at[faces].add(doubled[:, None] / 6)
        normals = jnp.zeros_like(points).at[faces].add(cross[:, None])
        curvature = jnp.sum(laplacian * normals, -1) / (2 * area * jnp.linalg.norm(normals, axis=-1))
        volume = jnp.sum(corners[:, 0] * cross) / 6
        bending = 2 * jnp.sum(area * (curvature - spontaneous) ** 2)
        return bending + 50 * (area.sum() / 75 - 1) ** 2 + 50 * (volume / 35 - 1) ** 2

    run = lib.vmap(lib.value_and_grad(energy), (0, 0, None))
    return run, (torus + normal(vesicles, count, 3, scale=0.012), normal(vesicles, scale=0.3), faces)


@workload
def event_camera_focus_grad(lib, jnp, big):
    """A camera's spin, from the sharpness of the image that its events form when they are warped back in time."""
    windows, events, height, width = (150, 61000, 260, 346) if big else (5, 13000, 65, 87)

    def spline(position):
        nearest = jnp.round(position)
        f = (position - nearest)[:, None]
        weights = jnp.hstack([0.5 * (0.5 - f) ** 2, 0.75 - f**2, 0.5 * (0.5 + f) ** 2])
        return nearest.astype(jnp.int32)[:, None] + jnp.arange(-1, 2), weights

    def sharpness(spin, pixels, times, polarity):
        centre = jnp.array([width / 2, height / 2])
        rays = jnp.column_stack([(pixels - centre) / width, jnp.ones(events)])
        rays += times[:, None] * jnp.cross(spin, rays)
        warped = rays[:, :2] / rays[:, 2:] * width + centre
        (xs, wx), (ys, wy) = spline(warped[:, 0]), spline(warped[:, 1])
        wx, wy = jnp.where((xs >= 0) & (xs < width), wx, 0), jnp.where((ys >= 0) & (ys < height), wy, 0)
        votes = jnp.where(polarity, 1.0, -1.0)[:, None, None] * wy[:, :, None] * wx[:, None]
        rows, columns = jnp.clip(ys, 0, height - 1)[:, :, None], jnp.clip(xs, 0, width - 1)[:, None]
        image = jnp.zeros((height, width)).at[rows, columns].add(votes)
        dy, dx = jnp.gradient(image)
        return image.var() + jnp.mean(dx**2 + dy**2)

    pixels = np.stack([integers(width, windows, events), integers(height, windows, events)], -1).astype(np.int16)
    polarity = (pixels[..., 0] // 7 + pixels[..., 1] // 5) % 2 == 0
    stream = pixels, np.sort(uniform(windows, events), 1), polarity
    return lib.vmap(lib.value_and_grad(sharpness)), (normal(windows, 3, scale=4 / width), *stream)


@workload
def radio_burst_dedispersion(lib, jnp, big):
    """A search for fast radio bursts: clean the channels, undo each trial delay, and slide boxcars along the sums."""
    channels, samples, trials, longest = (336, 21000, 470, 2400) if big else (84, 2300, 57, 300)
    span = samples - longest

    def run(power, delays):
        power = power / jnp.median(power[:, ::7], axis=1, keepdims=True)
        power = standardise(jnp, power - power.mean(0))
        kurtosis = jnp.mean(power**4, 1, keepdims=True)
        power = jnp.where(kurtosis < 30, jnp.clip(power, -6, 6), 0)

        def trial(delay):
            series = lib.vmap(lambda row, start: lib.lax.dynamic_slice(row, (start,), (span,)))(power, delay).sum(0)
            running = jnp.pad(jnp.cumsum(standardise(jnp, series)), (1, 0))
            boxcars = [(running[w:] - running[:-w])[: span - 50] / w**0.5 for w in (1, 2, 4, 7, 12, 20, 33, 50)]
            best = jnp.stack(boxcars).max(0)
            return lib.lax.reduce_window(best, -jnp.inf, lib.lax.max, (25,), (25,), "VALID")

        plane = lib.vmap(trial)(delays)
        return plane, lib.lax.top_k(plane.max(0), 10)[0]

    sweep = np.linspace(1.2, 1.53, channels) ** -2
    delays = np.outer(np.linspace(0, longest, trials), (sweep - sweep[-1]) / np.ptp(sweep)).astype(np.int32)
    power = uniform(channels, 1, low=5.0, high=9.0) + normal(channels, samples)
    power[::19, ::211] += 60
    return run, (power, delays)


@workload
def population_pharmacokinetics_grad(lib, jnp, big):
    """An importance-sampled likelihood of drug levels in patients: repeated doses, two compartments, saturable loss."""
    patients, draws, visits, substeps = (1900, 150, 14, 6) if big else (70, 30, 14, 6)
    dt = 2 / substeps

    def levels(log_rates, doses):
        absorb, vmax, km, out, back, volume = jnp.exp(log_rates)

        def rate(y):
            gut, blood, tissue = y
            exchange = out * blood - back * tissue
            return jnp.array([-absorb * gut, absorb * gut - exchange - vmax * blood / (km * volume + blood), exchange])

        def midpoint(_, y):
            return y + dt * rate(y + 0.5 * dt * rate(y))

        def visit(y, dose):
            y = lib.lax.fori_loop(0, substeps, midpoint, y.at[0].add(dose))
            return y, y[1] / volume

        return lib.lax.scan(visit, jnp.zeros(3), doses)[1]

    def loss(p, covariates, noise, doses, measured):
        def patient(x, eta, dose, y):
            typical = jnp.log(jnp.array([0.6, 1.5, 2.0, 0.25, 0.15, 3.0])) + x @ p["effects"]
            predicted = lib.vmap(levels, (0, None))(typical + eta @ jnp.tril(p["spread"]).T, dose)
            sd = jnp.hypot(0.5 * jnp.exp(p["error"][0]), 0.3 * jnp.exp(p["error"][1]) * predicted)
            censored = lib.scipy.stats.norm.logcdf((0.4 - predicted) / sd)
            fit = jnp.where(y < 0.4, censored, lib.scipy.stats.norm.logpdf(y, predicted, sd))
            return lib.scipy.special.logsumexp(fit.sum(1)) - jnp.log(draws)

        return -lib.vmap(patient)(covariates, noise, doses, measured).mean()

    spread = 0.2 * np.eye(6, dtype=np.float32) + normal(6, 6, scale=0.03)
    params = {"effects": normal(4, 6, scale=0.05), "spread": spread, "error": normal(2, scale=0.1)}
    doses = uniform(patients, 1, low=5.0, high=10.0) * (np.arange(visits) % 4 == 0)
    data = normal(patients, 4), normal(patients, draws, 6), doses, uniform(patients, visits, high=2.0)
    return lib.value_and_grad(loss), (params, *data)
