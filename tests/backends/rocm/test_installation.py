"""Finding ROCm's files."""

import os
from pathlib import Path

import pytest

from ofx.backends.rocm import installation
from ofx.core.runtime.backend import BackendUnavailable


@pytest.fixture
def lib(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr(installation, "_SYSTEM_FOLDERS", ())
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    (tmp_path / "lib").mkdir()
    return tmp_path / "lib"


def test_a_missing_runtime_says_where_it_was_looked_for(lib):
    with pytest.raises(BackendUnavailable, match=f"no libamdhip64.so under ROCM_PATH={lib.parent}"):
        installation.require("amdhip64")


def test_a_conda_environment_is_found(lib, monkeypatch):
    if Path("/opt/rocm/lib/libamdhip64.so").exists():
        pytest.skip("/opt/rocm comes first")
    (lib / "libamdhip64.so").touch()
    monkeypatch.delenv("ROCM_PATH")
    monkeypatch.setattr("sys.prefix", str(lib.parent))
    assert installation.require("amdhip64") == lib / "libamdhip64.so"
    assert "ROCM_PATH" not in os.environ


@pytest.mark.parametrize("index", ["TensileLibrary_lazy_gfx90a.dat", "gfx90a/TensileLibrary_lazy_gfx90a.dat.zlib"])
def test_blas_serves_the_cards_that_it_has_kernels_for(lib, index):
    assert "not installed" in installation.why_no_blas("gfx90a")
    (lib / "rocblas/library/gfx90a").mkdir(parents=True)
    for name in ("libhipblas.so.2", "librocblas.so.4", f"rocblas/library/{index}"):
        (lib / name).touch()
    assert installation.why_no_blas("gfx90a") is None
    assert "no kernels for gfx90c" in installation.why_no_blas("gfx90c")
