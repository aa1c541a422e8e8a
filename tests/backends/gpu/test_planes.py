import numpy as np
import pytest

import ofx.numpy as jnp
from ofx.backends.gpu.codegen import entry, planes
from ofx.kernel import interpreter
from tests.backends.gpu.test_schedules import on_a_gpu
from tests.compiler.interpreted import check


def curl(field):
    def slope(component, axis):
        return jnp.roll(field[component], -1, axis) - field[component]

    return field + jnp.stack([slope(2, 1) - slope(1, 2), slope(0, 2) - slope(2, 0), slope(1, 0) - slope(0, 1)])


def interleaved(field):
    return jnp.stack([field[0] + field[1], field[0] - field[1]], 2).reshape(5, -1, 13)


def watch(rewrite, monkeypatch):
    """Has the interpreter apply `rewrite` as a card does. The list tells of each kernel whether it changed."""
    run, write_out, changed = interpreter.run, getattr(planes, rewrite), []

    def noting(kernel):
        changed.append((written := write_out(kernel)) is not kernel)
        return written

    monkeypatch.setattr(entry, rewrite, noting)
    monkeypatch.setattr(interpreter, "run", lambda nest, buffers: run(noting(nest), buffers))
    return changed


@pytest.mark.parametrize("card", ["sm_90", pytest.param(None, marks=on_a_gpu)])
@pytest.mark.parametrize("function", [curl, interleaved])
def test_planes_that_are_written_out_keep_their_values(function, card, monkeypatch):
    monkeypatch.setattr(planes, "MANY_POINTS", 0)
    changed = watch("with_planes_written_out", monkeypatch)
    check(function, [np.random.default_rng(0).integers(-9, 9, (3, 5, 7, 13)).astype(np.float32)], card)
    assert any(changed)


def torques(points, places):
    apart = points[:, None] - places
    return (jnp.cross(places, apart) * abs(apart).max(-1, keepdims=True)).sum(1)


@pytest.mark.parametrize("card", ["sm_90", pytest.param(None, marks=on_a_gpu)])
def test_components_that_are_written_out_keep_their_sums(card, monkeypatch):
    monkeypatch.setattr(planes, "_MANY_TERMS", 0)
    changed = watch("with_components_written_out", monkeypatch)
    rng = np.random.default_rng(0)
    check(torques, [rng.integers(-4, 5, (count, 3)).astype(np.float32) for count in (301, 53)], card)
    assert any(changed)
