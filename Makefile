# Each target makes its own environment in .venv, with the bindings for whichever GPUs this machine has.
PYTHON ?= python3
BIN := .venv/bin
COMMA := ,
# A processor's own AMD graphics often sit beside an NVIDIA card. The second file is NVIDIA's driver under WSL.
AMD_FILES := /dev/kfd
NVIDIA_FILES := /dev/nvidiactl /usr/lib/wsl/lib/libcuda.so.1
GPU_EXTRAS := $(if $(wildcard $(AMD_FILES)),$(COMMA)rocm)$(if $(wildcard $(NVIDIA_FILES)),$(COMMA)cuda)
# The emulated card needs AMD's compiler: the one under ROCM_PATH, or else conda-forge's.
ROCM := $(or $(ROCM_PATH),$(CURDIR)/.venv/rocm)
# LLVM compiles for the cards that are later than that hiprtc, and reads machine code.
LLVM := $(CURDIR)/.venv/llvm
ARM := $(CURDIR)/.venv/arm
QEMU := $(ARM)/qemu/bin/qemu-execve-aarch64
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda || true)
CREATE = $(or $(CONDA),$(error Install micromamba: this needs programs from conda-forge)) \
	create --yes --quiet --channel conda-forge --prefix
# These train or partition whole models, or start processes of their own.
SLOW_TESTS := tests/test_demo.py tests/doctor tests/survival tests/models/test_training.py \
	$(addprefix tests/parallel/,test_training.py test_automatic.py test_long_sequences.py)

.PHONY: demo test test-slow test-rocm verify-rocm test-arm test-mpi test-nccl test-compat test-compat-sample test-models test-notebooks reference test-routines test-accuracy test-onnx test-soak lint bench

demo: .venv/has-demo
	$(BIN)/python examples/char_gpt.py $(ARGS) $(if $(value TEXT),-- '$(subst ','\'',$(value TEXT))')

test: .venv/has-test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(addprefix --ignore=,$(SLOW_TESTS)) $(ARGS)

test-slow: .venv/has-test
	$(BIN)/python -m pytest -q -n 2 $(SLOW_TESTS) $(ARGS)

test-mpi: .venv/has-test-mpi
	$(BIN)/python -m pytest -q -rs tests/mpi $(ARGS)

# For a machine with an NVIDIA card, which four processes share if there is only one.
test-nccl: .venv/has-test .venv/has-test-mpi
	OFX_BACKEND=cuda $(BIN)/python -m pytest -q -n 3 tests/mpi -k split_work $(ARGS)

test-compat: .venv/has-test-compat
	$(BIN)/python -m pytest -q tests/compat/libraries $(ARGS)

test-compat-sample: .venv/has-test-compat-sample
	OFX_COMPAT_SAMPLE=1 $(BIN)/python -m pytest -q tests/compat/libraries $(ARGS)

test-routines: .venv/has-test
	OFX_TEST_EVERYTHING=1 $(BIN)/python -m pytest -q -n 2 tests/lax/linalg tests/scipy tests/random tests/accuracy $(ARGS)

test-accuracy: .venv/has-test
	OFX_SWEEP_SIZE=9999 $(BIN)/python -m pytest -q -n 2 tests/accuracy $(ARGS)

test-soak: .venv/has-test
	$(BIN)/python -m pytest -q -n 2 -rP tests/soak $(ARGS)

# These download published weights, about 3 GB in all.
test-models: .venv/has-test-models
	$(BIN)/python -m pytest -q tests/models/libraries $(ARGS)

test-onnx: .venv/has-test-onnx
	$(BIN)/python -m tests.onnx.node_cases $(ARGS)
	$(BIN)/python -m pytest -q tests/onnx/published.py
	OFX_TEST_EVERYTHING=1 $(BIN)/python -m pytest -q tests/onnx/test_corners.py

test-notebooks: .venv/has-notebooks
	$(BIN)/python -m pytest -q tests/notebooks $(ARGS)

# The API reference, as build/reference/index.html.
reference: .venv/has-notebooks .venv/has-onnx
	$(BIN)/python -m pdoc --no-show-source --template-directory docs/reference --output-directory build/reference ofx

test-rocm: .venv/has-test .venv/has-rocm .venv/has-llvm $(if $(ROCM_PATH),,.venv/has-hiprtc)
	ROCM_PATH="$(ROCM)" PATH="$(LLVM)/bin:$$PATH" $(BIN)/python -m pytest -q -n 2 --dist worksteal tests/backends/rocm $(ARGS)

# The CPU backend on an emulated Arm processor. This QEMU also takes over the processes that a test starts, but
# aborts if one that has threads forks.
test-arm: .venv/has-arm
	QEMU_LD_PREFIX="$(ARM)/python/aarch64-conda-linux-gnu/sysroot" QEMU_CPU=neoverse-n1 QEMU_EXECVE="$(QEMU)" \
		PYTHONPATH="$(ARM)/packages" OFX_BACKEND=cpu "$(QEMU)" "$(ARM)/python/bin/python" -m pytest -q tests/backends/cpu \
		-k "not forked_child" $(ARGS)

# For a machine with an AMD card.
verify-rocm: .venv/has-test .venv/has-rocm
	OFX_BACKEND=rocm $(BIN)/python benchmarks/verify.py --report build/verify-rocm.md $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --module tests.typed_program
	$(BIN)/lint-imports

bench: .venv/has-test
	$(BIN)/python benchmarks/race.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-hiprtc: | $(BIN)/python
	$(CREATE) "$(ROCM)" hip-runtime-amd=6.3.3
	touch $@

.venv/has-llvm: | $(BIN)/python
	$(CREATE) "$(LLVM)" clang-22 lld=22 llvm-tools=22
	$(CONDA) install --yes --quiet --channel conda-forge --prefix "$(LLVM)" --no-deps rocm-device-libs=6.4.3
	touch $@

.venv/has-arm: pyproject.toml | $(BIN)/python
	$(CREATE) "$(ARM)/qemu" qemu-execve-aarch64
	CONDA_SUBDIR=linux-aarch64 $(CREATE) "$(ARM)/python" python=3.11 sysroot_linux-aarch64=2.28 libstdcxx
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
		> "$(ARM)/requirements.txt"
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade --target "$(ARM)/packages" --only-binary :all: \
		--python-version 3.11 $(foreach glibc,_2_28 _2_27 2014,--platform manylinux$(glibc)_aarch64) \
		--requirement "$(ARM)/requirements.txt" pytest
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*$(GPU_EXTRAS)]"
	$(BIN)/python -m compileall -q ofx
	touch $@
