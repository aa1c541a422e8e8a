"""The code that other processors would get: run here where that is possible, and otherwise only compiled."""

import dataclasses

import numpy as np
import pytest
from llvmlite import binding

import ofx
import ofx.numpy as jnp
from ofx import compiler
from ofx.backends.cpu import compiled_module
from ofx.backends.cpu.codegen import builder, gemm, llvm, packing, pieces, render, schedule
from ofx.backends.cpu.runtime import pool
from tests.backends.cpu import test_contraction, test_fourier, test_kernels, test_matrices, test_panels, test_scans


def pretend(monkeypatch, **changes):
    pool.runtime()
    other = dataclasses.replace(llvm.host(), **changes)
    monkeypatch.setattr(llvm, "host", lambda: other)
    monkeypatch.setattr(compiled_module, "target", compiled_module.target.__wrapped__)


@pytest.mark.parametrize(
    "features", [(), ("fma",), ("fma", "avx2"), ("fma", "avx512bw")], ids=["plain", "128", "256", "512"]
)
def test_other_vector_widths(features, monkeypatch):
    pretend(monkeypatch, features=frozenset(features))
    test_kernels.test_softmax(301, 259, False)
    test_kernels.test_totals(5, 17, 5)
    test_kernels.test_guarded_loads_pad(5, 17, 1)
    test_kernels.test_gather_and_scatter_with_duplicates(301, 259, "add")
    test_panels.test_few_columns_take_the_left_operand_in_groups(3, np.float32, monkeypatch)
    test_panels.test_every_layout(2, 101, 401, 53, monkeypatch)
    test_panels.test_narrow_operands_are_not_copied(np.int8, "km,nk")
    test_scans.test_running_sums_of_rows_are_numpys("float32", 45)
    test_fourier.test_lines_of_any_length(84, "float32")
    test_matrices.test_triangular_solves_are_exact(1, 101, 37, np.float32)
    test_matrices.test_many_small_matrices_factorise_as_in_lapack(7, np.float64)
    test_contraction.test_every_layout(13, 131, 517)
    test_contraction.test_four_bit_weights_are_unpacked_as_they_are_read(3, 16, bool(features))


@pytest.mark.skipif(llvm.host().is_arm, reason="it compiles for x86")
def test_bytes_that_do_not_fill_a_register_compile_for_intel(monkeypatch):
    """LLVM would never finish some shuffles of them."""
    pretend(monkeypatch, cpu="icelake-server", features=frozenset({"fma", "avx512bw"}), feature_text="")
    program = ofx.make_jaxpr(lambda x: jnp.tile(x + x[:, :1], (1, 2)))(ofx.ShapeDtypeStruct((7, 49), "int8"))
    assert compiled_module.assemble(compiler.lower(program, compiled_module.target())).objects


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-macosx"])
def test_arm_code_generation(triple, monkeypatch):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        binding.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip("this build of llvmlite has no Arm target")
    pretend(monkeypatch, triple=triple, cpu="generic", features=frozenset(), feature_text="")
    planned = schedule.schedule(test_kernels.softmax_kernel(301, 259, False))
    kernel = render.render(pieces.Sweep((planned,), planned.units), in_place=False, streamed=frozenset({1}))
    assert b"kernel" in llvm.compile_module(builder.module({"kernel": kernel}))
    helpers = gemm.microkernel("float", gemm.Tile(6, 4), True), packing.Packing("float", True)
    assert b"transpose" in llvm.compile_module(builder.module({each.name: each.function() for each in helpers}))
    assert b"ofx_run" in llvm.compile_module(pool.source())


@pytest.mark.parametrize(("feature", "kind"), [("avx2", "library"), ("avx512bw", "fused")])
def test_large_products_go_to_the_library_unless_vectors_are_wide(feature, kind, monkeypatch):
    pretend(monkeypatch, features=frozenset({"fma", feature}))
    x = np.random.default_rng(0).integers(-3, 4, (770, 801)).astype(np.float32)
    with ofx.default_device(ofx.devices("cpu")[0]):
        assert [kernel.kind for kernel in ofx.explain(lambda x, y: x @ y.T, "cpu")(x, x).kernels] == [kind]
        np.testing.assert_array_equal(ofx.jit(lambda x, y: x @ y.T)(x, x[::-1]), x @ x[::-1].T)
