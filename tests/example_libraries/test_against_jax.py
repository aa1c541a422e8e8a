"""The optimizers and layers give JAX's numbers."""

import functools

import jax
import jax.example_libraries.optimizers
import jax.example_libraries.stax
import numpy as np
import pytest

import ofx

PARAMS = {"w": np.arange(6, dtype=np.float32).reshape(2, 3) - 2, "b": [np.float32(1.5)]}
OPTIMIZERS = {
    "sgd": lambda o: o.sgd(o.exponential_decay(0.1, 2, 0.5)),
    "momentum": lambda o: o.momentum(o.inverse_time_decay(0.1, 2, 0.5, staircase=True), 0.9),
    "nesterov": lambda o: o.nesterov(o.polynomial_decay(0.1, 2, 0.01, 2), 0.9),
    "adagrad": lambda o: o.adagrad(o.piecewise_constant([1], [0.1, 0.01])),
    **{name: lambda o, name=name: getattr(o, name)(0.1) for name in ("rmsprop", "rmsprop_momentum", "adam", "adamax")},
    "sm3": lambda o: o.sm3(0.1),
}


def assert_same(run):
    ours, theirs = (library.tree.leaves(run(library)) for library in (ofx, jax))
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_take_the_same_steps(name):
    def run(library):
        optimizers = library.example_libraries.optimizers
        init, update, get_params = OPTIMIZERS[name](optimizers)

        def step(state, i):
            grads = optimizers.clip_grads(library.tree.map(library.numpy.sin, get_params(state)), 1.0)
            return optimizers.pack_optimizer_state(optimizers.unpack_optimizer_state(update(i, grads, state)))

        return library.jit(lambda: get_params(functools.reduce(step, range(4), init(PARAMS))))()

    assert_same(run)


def test_a_network_has_the_same_shapes_and_outputs():
    def run(library):
        stax, rng = library.example_libraries.stax, np.random.default_rng(0)

        def drawn(key, shape):
            return rng.standard_normal(shape).astype(np.float32)

        given = {"W_init": drawn, "b_init": drawn}
        pools = stax.parallel(stax.MaxPool((2, 2), (2, 2), "SAME"), stax.AvgPool((3, 3), (2, 2), "SAME"))
        init, apply = stax.serial(
            *[stax.Conv(3, (2, 2), **given), stax.BatchNorm(), stax.Relu, stax.FanOut(2), pools, stax.FanInConcat()],
            *[stax.ConvTranspose(2, (2, 2), (2, 1), **given), stax.Flatten, stax.Dropout(0.8), stax.Dense(3)],
            stax.LogSoftmax,
        )
        shape, params = init(library.random.key(0), (2, 6, 6, 2))
        return shape, library.jit(apply)(params, drawn(None, (2, 6, 6, 2)), rng=library.random.key(1))

    assert_same(run)
