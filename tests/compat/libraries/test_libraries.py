"""JAX's libraries give JAX's numbers on ofx. `make test-compat` installs them and runs this."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

PROGRAMS = str(Path(__file__).with_name("programs.py"))
# `make test-compat-sample` installs and runs only these.
SAMPLE = """optax equinox linen nnx einops_and_chex blackjax tutorials chexify diffrax lineax optimistix numpyro quax
jaxtyping"""
OTHERS = "keras distrax e3nn jax_md gymnax mjx dynamax tinygp pennylane grain haiku jaxopt ott jraph"
LIBRARIES = SAMPLE.split() + ([] if os.environ.get("OFX_COMPAT_SAMPLE") else OTHERS.split())


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    files = [tmp_path_factory.mktemp("numbers") / name for name in ("ofx.npz", "jax.npz")]
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax"}
    runs = [
        subprocess.Popen([sys.executable, *runner, PROGRAMS, file, *LIBRARIES], env=variables)
        for runner, file in zip((["-m", "ofx.compat"], []), files)
    ]
    assert [run.wait() for run in runs] == [0, 0]
    return list(map(np.load, files))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_program_gives_the_same_numbers(numbers, library):
    ours, theirs = (found[library] for found in numbers)
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, equal_nan=False)


def test_xla_is_never_loaded(numbers):
    assert [bool(found["xla_loaded"]) for found in numbers] == [False, True]
