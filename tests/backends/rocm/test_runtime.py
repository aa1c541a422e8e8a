"""Whole programs on emulated cards."""

import dataclasses
import os
import runpy
import sys
import threading
from unittest import mock

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from tests.emulator.build import REPOSITORY


def train_the_demo():
    sys.path.insert(0, str(REPOSITORY / "examples"))
    demo = runpy.run_path(str(REPOSITORY / "examples" / "char_gpt.py"))["train"].__globals__
    demo.update(LAYERS=1, WIDTH=32, HEADS=2, CONTEXT=16, BATCH=4, WARM_UP=1)
    tokens = np.arange(300, dtype=np.int32) ** 2 % 23

    def train(device):
        with ofx.default_device(device):
            steps = list(demo["train"](tokens, 23, 8, 0))
            assert steps[-1][1].device == ofx.devices(device)[0]
            return [float(loss) for _, loss in steps]

    on_card = train("rocm")
    assert on_card[-1] < 0.9 * on_card[0]
    np.testing.assert_allclose(on_card, train("cpu"), rtol=2e-3)


@pytest.mark.parametrize(("cards", "blas"), [("gfx942", True), ("gfx1100", False)])
def test_the_demo_trains_as_on_the_cpu(emulate, cards, blas):
    assert "emulator:" not in emulate(train_the_demo, cards=cards, blas=blas).stderr


def test_a_composition_is_one_eager_operation(emulate):
    emulate(
        [
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "tests/core/tracing/test_composites.py",
            "-k",
            "not (bf or int8)",
        ]
    )


def replay_in_branches():
    """AMD's cards are given one branch, but only emulated streams make a missing wait show every time."""
    from ofx.backends.gpu.runtime import branches
    from tests.backends.gpu import test_branches

    context, deal, used = ofx.devices()[0].backend.context(ofx.devices()[0]), branches.deal, set()
    context.card = context.card._replace(hardware=dataclasses.replace(context.card.hardware, runs_branches=True))

    def noting(footprints):
        used.update(turn.branch for turn in deal(footprints))
        return deal(footprints)

    with mock.patch.multiple(branches, deal=noting, CROSSING=0):
        test_branches.test_replayed_calls_give_the_bits_of_the_first()
    assert len(used) > 1


def test_branches_of_a_graph_wait_for_each_other(emulate):
    assert "emulator:" not in emulate(replay_in_branches).stderr


def multiply(kind):
    large = np.float32(1 + 2**-12) * np.eye(1024, dtype=np.float32)
    assert ofx.explain(jnp.matmul)(large, large).kernels[-1].kind == kind
    x = large if kind == "library" else large[:70, :70]
    np.testing.assert_array_equal(jnp.matmul(x, x, precision="highest"), x @ x)
    np.testing.assert_allclose(jnp.matmul(x, x), x @ x, rtol=1e-3)
    np.testing.assert_array_equal(jnp.matmul(x, x, precision="highest"), x @ x)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("library", {"release": 6}),
        ("library", {"release": 7}),
        ("fused", {"blas": False}),
        ("fused", {"cards": "gfx900"}),
        ("fused", {"variables": {"OFX_ROCM_BLAS": "0"}}),
    ],
)
def test_products_use_hipblas_where_it_serves_the_card(emulate, kind, options):
    assert "emulator:" not in emulate(multiply, kind, **options).stderr


def route(dtype, result, wanted):
    """Who multiplies: "lt", "rocblas" or "ofx". The operands of the last product are subnormal in float16."""
    from tests.emulator import libhipblaslt

    def product(x, y):
        return jnp.matmul(x, y, preferred_element_type=result)

    large = ofx.ShapeDtypeStruct((4096, 4096), dtype)
    assert any(kernel.kind == "library" for kernel in ofx.explain(product)(large, large).kernels) == (wanted != "ofx")
    x, y = (np.random.default_rng(seed).integers(-2, 3, (2, 48, 48)).astype(np.float32) for seed in range(2))
    # An eager product goes to the library whatever its size.
    np.testing.assert_array_equal(product(x.astype(dtype), y.astype(dtype)), x @ y)
    assert bool(libhipblaslt.calls) == (wanted == "lt")
    np.testing.assert_array_equal(jnp.einsum("bki,bjk->bij", x.astype(dtype), y.astype(dtype)), x.mT @ y.mT)
    for run in (product, ofx.jit(product)):
        np.testing.assert_array_equal(run((x * 2**-20).astype(dtype), y.astype(dtype)), x @ y * 2**-20)


@pytest.mark.parametrize(
    ("cards", "dtype", "result", "wanted"),
    [
        ("gfx942", "bfloat16", "bfloat16", "lt"),
        ("gfx1201", "float16", "float32", "lt"),
        ("gfx1201", "float32", "float32", "rocblas"),
        ("gfx1100", "bfloat16", "bfloat16", "rocblas"),
        ("gfx1100", "bfloat16", "float32", "ofx"),
        ("gfx1030", "bfloat16", "bfloat16", "ofx"),
        ("gfx90a", "float16", "float16", "ofx"),
    ],
)
def test_a_product_goes_where_there_are_tuned_kernels_that_keep_subnormals(emulate, cards, dtype, result, wanted):
    assert "emulator:" not in emulate(route, dtype, result, wanted, cards=cards).stderr


def count_replays(wanted):
    from ofx.backends.rocm.driver import HipDriver
    from ofx.doctor.checks import long_chain

    replays, replay = [], HipDriver.replay
    HipDriver.replay = lambda *arguments: replays.append(replay(*arguments))
    x, function = np.ones((2, 24), np.float32), ofx.jit(long_chain)
    assert len(ofx.explain(long_chain)(x).kernels) > 200
    assert len({np.asarray(function(x)).tobytes() for _ in range(4)}) == 1
    assert bool(replays) == wanted


@pytest.mark.parametrize(
    ("cards", "variables", "wanted"),
    [
        ("gfx942", {}, True),
        ("gfx942", {"OFX_GRAPHS": "0"}, False),
        ("gfx942", {"EMULATED_LATER_MINORS": "2"}, False),
        ("gfx1201", {}, False),
        ("gfx1201", {"OFX_GRAPHS": "1"}, True),
    ],
)
def test_graphs_are_off_where_they_have_given_wrong_results(emulate, cards, variables, wanted):
    emulate(count_replays, wanted, cards=cards, release=7, variables=variables)


def check_with_lost_replays():
    from ofx.backends.rocm.driver import HipDriver
    from ofx.doctor import checks

    HipDriver.replay = lambda *_: None
    with pytest.raises(ArithmeticError, match="replays differ from plain launches"):
        checks._replay()
    HipDriver.replay, os.environ["OFX_GRAPHS"] = lambda *_: os.abort(), "0"
    assert checks._replay() == "OFX_GRAPHS is 0"


def test_the_doctor_sees_a_stale_replay(emulate):
    emulate(check_with_lost_replays)


def check_with_a_wrong_operand():
    from ofx.backends.rocm import hiprtc
    from ofx.doctor import checks

    build = hiprtc._build
    hiprtc._build = lambda source, card: build(source.replace("AS_MANY(int, left)", "AS_MANY(int, right)"), card)
    with pytest.raises(ArithmeticError, match="product in int8 is off by"):
        checks._matrix_cores()


def test_the_doctor_sees_a_wrong_generated_product(emulate, tmp_path):
    emulate(check_with_a_wrong_operand, cards="gfx1201", variables={"OFX_CACHE_DIR": str(tmp_path)})


def compute_after_spills():
    from ofx.backends.gpu import compiled_module
    from ofx.backends.rocm import code_object

    second_tries, render, resources = set(), compiled_module.render_launch, code_object.resources

    def noting(calls, hardware, any_size):
        entry = render(calls, hardware, any_size)
        second_tries.update([entry.launch.name] * hardware.saves_registers)
        return entry

    def spilling(code):
        return {name: each._replace(spills=int(name not in second_tries)) for name, each in resources(code).items()}

    def f(x, w):
        return ofx.nn.softmax(x) * x.std(0), (x * x).sum(1), ofx.nn.standardize(x.reshape(-1, 100)), x[:4] @ w

    compiled_module.render_launch, code_object.resources = noting, spilling
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(12, 6000), (6000, 64)])
    assert second_tries.issuperset([kernel.name for kernel in ofx.explain(f)(x, w).kernels])
    with ofx.debug_compiler():
        ofx.jit(f)(x, w)


def test_the_second_try_at_a_kernel_that_spills_gives_the_same_results(emulate, tmp_path):
    emulate(compute_after_spills, blas=False, variables={"OFX_CACHE_DIR": str(tmp_path)})


def use_every_card():
    devices, results = ofx.devices(), {}
    x = np.arange(70 * 70, dtype=np.float32).reshape(70, 70) % 5
    function = ofx.jit(lambda x: (x @ x.T + 1).sum(1))

    def work(device):
        moved = ofx.device_put(ofx.device_put(x, devices[0]), device)
        results[device] = [function(moved) for _ in range(3)][-1]

    threads = [threading.Thread(target=work, args=(device,)) for device in devices]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [ofx.devices()[0].backend.hardware(device).wavefront for device in devices] == [64, 32, 64]
    for device in devices:
        assert results[device].device == device
        np.testing.assert_array_equal(results[device], (x @ x.T + 1).sum(1))


def test_cards_of_different_kinds_work_from_their_own_threads(emulate):
    assert "emulator:" not in emulate(use_every_card, cards="gfx90a,gfx1201,gfx90a").stderr


def exhaust_memory():
    with pytest.raises(MemoryError, match=r"rocm:0 has no room for .* \(4\.5 GiB\)"):
        ofx.jit(lambda x: jnp.broadcast_to(x, (1024, 1024, 1152)) + 1)(1.0)
    assert jnp.arange(10).sum() == 45


def test_a_program_goes_on_after_running_out_of_memory(emulate):
    assert "emulator:" not in emulate(exhaust_memory).stderr


def test_the_doctor_finds_the_cards_well(emulate):
    report = " ".join(emulate(["-m", "ofx", "doctor"], cards="gfx90a,gfx90a", release=7).stdout.split())
    assert "rocm:0 to 1 Emulated gfx90a" in report
    assert "HIP 7.0" in report
    assert "skipped" not in report.partition("NVIDIA")[0]


def test_a_card_that_the_compiler_does_not_know_is_reported(emulate):
    process = emulate("import ofx; print(ofx.numpy.ones(2).device)", cards="gfx1234", variables={"OFX_BACKEND": ""})
    assert process.stdout == "cpu:0\n"
    assert process.stderr.count("does not compile for 'gfx1234'") == 1
