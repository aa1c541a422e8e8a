"""The costly parts of compiling are done once for layers that differ only in their arrays."""

from collections import Counter

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import compiler, lax
from ofx.backends.cpu import compiled_module
from ofx.compiler.blocks import loops
from ofx.compiler.fusion import assemble, roots


def loss(weights, x):
    for wide, narrow, recurrent in weights:
        x = x + ofx.nn.gelu(ofx.nn.standardize(x) @ wide) @ narrow
        x = lax.scan(lambda state, row, w=recurrent: (jnp.tanh(state @ w + row),) * 2, x[0], x)[1]
    return x.sum()


def target_for(name):
    if name == "cpu":
        return compiled_module.target()
    pytest.importorskip("cuda.bindings.nvrtc")
    from ofx.backends.cuda import backend

    return backend.toolchain(backend.driver.hardware(name)).target()


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_more_layers_take_no_more_lowering_or_searching(target, monkeypatch):
    calls = Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: calls.update([name]) or function(*arguments))

    count(roots.Root, "_lowered_alone")
    count(assemble, "_assembled")
    count(loops, "_choose")

    def work(layers):
        calls.clear()
        weights = [[jnp.zeros(shape) for shape in ((32, 64), (64, 32), (32, 32))]] * layers
        compiler.lower(ofx.make_jaxpr(ofx.grad(loss))(weights, jnp.zeros((16, 8, 32))), target_for(target))
        return Counter(calls)

    few = work(3)
    assert few["_assembled"] > 10
    assert work(6) <= few


def test_layers_that_differ_in_a_constant_or_in_what_they_share_stay_apart():
    def layers(a, b):
        pairs = [(a, b, 0.0), (a, b, -0.0), (a, a, 0.0), (b, a, 0.0), (a, b, 2.0)]
        return [(1 / (x * scale), (x - y * y).sum(1)) for x, y, scale in pairs]

    a, b = np.random.default_rng(0).integers(1, 9, (2, 5, 40)).astype(np.float32)
    with np.errstate(divide="ignore"):
        ofx.tree.map(np.testing.assert_array_equal, ofx.jit(layers)(a, b), layers(a, b))


def test_each_layer_keeps_its_own_lines():
    def layers(x, v, w):
        x = jnp.sin(jnp.sort(x * v))
        x = jnp.sin(jnp.sort(x * w))
        return jnp.sin(jnp.sort(x * v))

    first = layers.__code__.co_firstlineno
    kernels = ofx.explain(layers, "cpu")(*[jnp.ones(4096)] * 3).kernels
    starts = [int(kernel.lines[0].rpartition(":")[2]) - first for kernel in kernels]
    assert starts == sorted(starts)
    assert set(starts) == {1, 2, 3}
