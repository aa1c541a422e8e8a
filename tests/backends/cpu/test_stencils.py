"""Filters and paddings on awkward shapes, with the rewrites that only large arrays would otherwise get."""

import os

import numpy as np
import pytest

import ofx
import ofx.compiler.cache
import ofx.numpy as jnp
from ofx import lax
from ofx.backends.cpu import compiled_module
from ofx.backends.cpu.codegen import pieces
from ofx.compiler.spellings import rules
from ofx.core.ir.scalar import Load
from ofx.scipy.signal import convolve2d

SEEDS = int(os.environ.get("OFX_TEST_SEEDS", "14"))
MODES = ["constant", "wrap", "reflect", "edge"]


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(ofx.compiler.cache, "_private_folder", lambda: None)
    monkeypatch.setattr(pieces, "_SAVING", 0)
    monkeypatch.setattr(rules, "_FEWEST_MULTIPLICATIONS", 1)
    with ofx.default_device(ofx.devices("cpu")[0]):
        yield


@pytest.fixture
def schedules(monkeypatch):
    found = []

    def recording(*arguments):
        made = pieces.sweeps(*arguments)
        found.extend(each for sweep in made for each in sweep.schedules)
        return made

    monkeypatch.setattr(compiled_module, "sweeps", recording)
    return found


def filtered(padded, weights):
    return np.einsum(
        "cijkl,ckl->cij", np.lib.stride_tricks.sliding_window_view(padded, weights.shape[1:], (1, 2)), weights
    )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_filters_match_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 1, 3, 17]), rng.choice([4, 6, 7, 15, 20]), rng.choice([5, 16, 37, 200, 259])
    window, mode, dtype = rng.choice([1, 2, 3, 3, 4], 2), MODES[seed % 4], rng.choice(["f4", "f4", "i4"])
    margins = [(0, 0), *[(size // 2, (size - 1) // 2) for size in window.tolist()]]
    x, weights = (rng.integers(-9, 10, each).astype(dtype) for each in (shape, (shape[0], *window)))
    if dtype == "f4":
        x.flat[rng.integers(x.size)] = np.inf

    def residual(x, weights):
        padded = jnp.pad(x, margins, mode)[None]
        return x + lax.conv_general_dilated(padded, weights[:, None], (1, 1), "VALID", feature_group_count=len(x))[0]

    with np.errstate(invalid="ignore"):
        want = x + filtered(np.pad(x, margins, mode), weights)
    np.testing.assert_array_equal(ofx.jit(residual, donate_argnums=0)(jnp.array(x), weights), want, strict=True)


@pytest.mark.parametrize("width", [225, 256, 259])
def test_gradient_of_a_periodic_padding_has_an_interior_without_masks(monkeypatch, schedules, width):
    monkeypatch.setattr(pieces, "_SAVING", 10**9)
    sources = np.pad(np.arange(23 * width).reshape(23, width), (2, 3), "wrap")
    cotangent = np.random.default_rng(0).integers(-9, 10, sources.shape).astype("f4")
    pulled = ofx.jit(lambda g: ofx.vjp(lambda x: jnp.pad(x, (2, 3), "wrap"), jnp.zeros((23, width)))[1](g)[0])
    np.testing.assert_array_equal(np.ravel(pulled(cotangent)), np.bincount(sources.ravel(), cotangent.ravel()))
    assert [node.guard for node in schedules[-1].interior.lanes.kernel.nodes if isinstance(node, Load)] == [None]


@pytest.mark.parametrize(("boundary", "side"), [("wrap", 3), ("fill", 3), ("fill", 4)])
def test_rows_of_a_filter_share_their_loads_in_one_kernel(schedules, boundary, side):
    filtering = ofx.explain(lambda x, weights: convolve2d(x, weights, "same", boundary), "cpu")
    assert len(filtering(np.ones((400, 400), "f4"), np.ones((side, side), "f4")).kernels) == 1
    costliest = max(schedules, key=lambda each: each.cost)
    kernel = (costliest.interior or costliest).lanes.kernel
    loads = [node for node in kernel.nodes if isinstance(node, Load) and node.axes]
    assert not kernel.passes and len(loads) <= 2 / 3 * side**2 * len(kernel.stores)
