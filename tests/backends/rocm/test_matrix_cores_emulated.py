"""Attention and convolution on emulated MFMA and WMMA. Each kind of card takes a different sample of the cases."""

import os
import re
from functools import partial

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from tests.backends.gpu import matrix_programs as programs

SAMPLES = {
    "gfx942": ["causal", "masked_row", "convolution_in_groups"],
    "gfx90a": ["cross", "padding_rows_get_zeros"],
    "gfx1100": ["library_call", "convolution_of_images"],
    "gfx1201": ["learned_bias_and_scale"],
    "gfx950": ["grouped_heads"],
}


def check_cases(names):
    for name in names:
        programs.check(programs.CASES[name] if isinstance(name, str) else programs.random_case(name))


@pytest.mark.parametrize("card", SAMPLES)
def test_results_and_gradients_equal_the_interpreters(emulate, card):
    """With two processors, these small cases get the large tiles that fill a real card."""
    names = [*programs.CASES, *range(12)] if os.environ.get("OFX_TEST_EVERYTHING") else SAMPLES[card]
    emulate(check_cases, names, cards=card, timeout=None, variables={"EMULATED_PROCESSORS": "2"})


def attend_to_extremes():
    q, k, v = programs.CASES["causal"].arguments()
    k[0, 100, 3] = np.nan

    def with_maximum(q, k, v):
        scores = (q @ k.mT).astype(np.float32)
        return ofx.nn.softmax(scores).astype(v.dtype) @ v, scores.max(-1)

    assert ofx.explain(with_maximum)(q, k, v).kernels[0].name.startswith("sweep")
    for result in ofx.jit(with_maximum)(q, k, v):
        assert np.isnan(result[0]).all() and np.isfinite(result[1]).all()
    q, k, _ = programs.CASES["cross"].arguments()
    tiny = np.full((2, 133, 24), 2**-20, np.float16)
    np.testing.assert_array_equal(ofx.jit(programs.attend)(q, k, tiny), tiny[:, :70])


def test_a_nan_reaches_the_maximum_and_subnormal_values_are_kept(emulate):
    emulate(attend_to_extremes, cards="gfx90a")


def attend_with_wrong_lanes():
    from ofx.backends.gpu.codegen import tiles

    read = tiles.read_header
    tiles.read_header = lambda name: read(name).replace("AS(T, other), AS(T, own)", "AS(T, own), AS(T, other)")
    with pytest.warns(RuntimeWarning, match="attention in float16 on the matrix cores is off by"):
        q, k, v = programs.CASES["cross"].arguments()
        got = ofx.jit(programs.attend)(q, k, v)
    with ofx.default_device("cpu"):
        np.testing.assert_allclose(got, programs.attend(q, k, v), atol=2e-3)


def test_a_path_that_fails_its_check_is_not_used(emulate, tmp_path):
    emulate(attend_with_wrong_lanes, variables={"OFX_CACHE_DIR": str(tmp_path)})


@pytest.mark.parametrize(("target", "instruction"), [("gfx942", "mfma"), ("gfx1100", "wmma")])
def test_the_widest_heads_do_not_spill(target, instruction):
    x = ofx.ShapeDtypeStruct((4, 1000, 128), jnp.bfloat16)
    report = ofx.explain(programs.CASES["causal"].with_gradient, target=target)(x, x, x)
    assert sum(instruction in kernel.source for kernel in report.kernels) >= 3
    assert not any(kernel.spills for kernel in report.kernels)


def test_a_product_whose_scales_would_spill_gets_a_narrower_tile():
    codes, scales = (ofx.ShapeDtypeStruct((1, 4096, n), x) for n, x in ((4096, jnp.float8_e4m3fn), (1, np.float32)))
    (kernel,) = ofx.explain(ofx.nn.scaled_matmul, target="gfx1201")(codes, codes, scales, scales).kernels
    assert not kernel.spills


def multiply_with_tiles(dtype, tiles):
    from ofx.compiler import tile_search
    from ofx.kernel.tiling import Staging
    from tests.compiler.tile_programs import generate_products

    generate_products(setattr, staged=True)
    x, y = (np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32) for shape in [(264, 88), (88, 136)])
    # The first product of a dtype runs the self-check, which must have its own tiles.
    ofx.jit(jnp.matmul)(x[:64].astype(dtype), y.astype(dtype))
    for sizes, spelling in zip(tiles, ["ik,kj", "ik,jk", "ki,kj", "ki,jk"]):
        tile_search.stagings = lambda *_, sizes=sizes: [Staging(*sizes, stages=2)]
        operands = [np.array(x if spelling[0] == "i" else x.T, dtype, order="C")]
        operands.append(np.array(y if spelling[3] == "k" else y.T, dtype, order="C"))
        product = ofx.jit(partial(jnp.einsum, f"{spelling}->ij", preferred_element_type=np.float32))
        source = ofx.explain(product)(*operands).kernels[0].source
        assert f"[{sizes[0]}][{sizes[1] // 16}] = " in source
        np.testing.assert_array_equal(product(*operands), x @ y)


@pytest.mark.parametrize(
    ("card", "dtype", "tiles"),
    [
        ("gfx942", "bfloat16", [(4, 64, 32), (2, 128, 32), (2, 96, 16), (1, 48, 64)]),
        ("gfx942", "float32", [(2, 128, 16), (1, 64, 32), (4, 32, 16), (1, 48, 16)]),
        ("gfx942", "float8_e4m3fnuz", [(2, 64, 64), (1, 48, 32), (1, 96, 128), (2, 32, 96)]),
        ("gfx950", "float16", [(2, 128, 64), (4, 64, 16), (1, 48, 32), (2, 64, 64)]),
        ("gfx1100", "float16", [(2, 96, 32), (1, 64, 16), (1, 128, 32), (2, 48, 32)]),
        ("gfx1201", "bfloat16", [(2, 128, 32), (4, 64, 32), (1, 96, 16), (1, 48, 64)]),
    ],
)
def test_staged_products_are_exact_in_every_orientation(emulate, card, dtype, tiles):
    emulate(multiply_with_tiles, dtype, tiles, cards=card, blas=False)


def multiply_codes(names, seeds):
    from tests.compiler.interpreted import check
    from tests.compiler.tile_programs import generate_products, random_coded_product

    kinds = [jnp.dtype(f"float8_{name}") for name in names]
    for seed in seeds:
        generate_products(setattr, staged=seed % 2)
        function, arguments = random_coded_product(seed, kinds)
        sources = [kernel.source for kernel in ofx.explain(function)(*arguments).kernels]
        assert any(re.search(r"Tile<E\dM\d" if seed % 2 else r"_f8_E\dM\d_E\dM\d\(sums", text) for text in sources)
        check(function, arguments)
    for kind in kinds:  # Every byte, times one.
        codes, ones = np.zeros((256, 256), np.uint8), np.ones((16, 256), kind)
        np.fill_diagonal(codes, range(256))
        got = ofx.jit(partial(jnp.matmul, preferred_element_type=np.float32))(ones, codes.view(kind))
        np.testing.assert_array_equal(got[3], codes.view(kind).diagonal().astype(np.float32))


@pytest.mark.parametrize(
    ("card", "kinds", "seeds"),
    [
        ("gfx942", ("e4m3fnuz", "e5m2fnuz"), [2, 5]),
        ("gfx942", ("e4m3fn",), [1]),
        ("gfx950", ("e4m3fn", "e5m2"), [3]),
        ("gfx1201", ("e4m3fn", "e5m2"), [4, 3]),
    ],
)
def test_eight_bit_floats_are_multiplied_by_their_own_instructions(emulate, card, kinds, seeds):
    seeds = list(range(24)) if os.environ.get("OFX_TEST_EVERYTHING") else seeds
    emulate(multiply_codes, kinds, seeds, cards=card, variables={"EMULATED_PROCESSORS": "1"})


def sweep_at_random(seeds):
    from tests.compiler import tile_programs as drawn
    from tests.compiler.interpreted import check

    drawn.sweep_every_chain(setattr)
    for seed in seeds:
        drawn.split_every_sweep(setattr, 1 + seed % 4)
        for draw, tolerance in ((drawn.random_search, 0), (drawn.random_decoding, 2e-7), (drawn.random_table, 0)):
            check(*draw(seed), tolerance=tolerance, has_nan=True)


@pytest.mark.parametrize(("card", "seed"), [("gfx942", 1), ("gfx1100", 2), ("gfx1201", 10)])
def test_searches_and_sweeps_in_parts_are_exact(emulate, card, seed):
    emulate(sweep_at_random, list(range(18)) if os.environ.get("OFX_TEST_EVERYTHING") else [seed], cards=card)
