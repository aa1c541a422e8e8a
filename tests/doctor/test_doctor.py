"""What a user is told about their machine."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ofx
from ofx import doctor
from ofx.backends.rocm import installation
from ofx.doctor import checks


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "OFX_BACKEND"} | variables
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


without_a_gpu = pytest.mark.skipif(ofx.default_backend() == "gpu", reason="is about a machine that has no GPU")


@without_a_gpu
def test_a_machine_without_a_gpu_is_well():
    process = python("-m", "ofx", "doctor", OFX_CPU_DEVICES="1")
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count(" ok\n") >= 3
    assert "Programs run on cpu. All is well." in process.stdout


@without_a_gpu
@pytest.mark.parametrize("wanted", ["rocm", "tpu"])
def test_asking_for_a_backend_that_is_not_there_needs_attention(wanted, monkeypatch, capsys):
    monkeypatch.setenv("OFX_BACKEND", wanted)
    monkeypatch.setattr(checks, "CHECKS", [])
    assert not doctor.examine()
    assert f"OFX_BACKEND={wanted} names no usable backend" in capsys.readouterr().out


def test_a_check_that_does_not_end_fails(monkeypatch, capsys):
    check = checks.CHECKS[0]._replace(seconds=0.01, advice={"cpu": "Try this."})
    monkeypatch.setattr(checks, "CHECKS", [check])
    assert not doctor._passes(check, "cpu")
    assert " ".join(capsys.readouterr().out.split()) == "fused kernel FAILED: no answer in 0.01 s Try this."


@pytest.mark.parametrize("wrong", [1.001, np.nan])
def test_a_wrong_number_fails(wrong):
    with pytest.raises(ArithmeticError, match="differs from NumPy"):
        checks.compare(ofx.numpy.array([1, wrong]), np.ones(2))


@without_a_gpu
def test_a_gpu_that_cannot_be_used_is_reported_once(tmp_path):
    program = f"""
import pathlib, sys, warnings
warnings.simplefilter("always")
sys.modules["rocm"] = None
import ofx
from ofx.backends.rocm import installation
installation.DEVICE_FILE = pathlib.Path({str(tmp_path)!r})
print(ofx.devices()[0], ofx.numpy.ones(3).sum(), ofx.default_backend())
"""
    process = python("-c", program)
    assert process.stdout == "cpu:0 3.0 cpu\n"
    assert process.stderr.count("cannot use, and runs on cpu instead. ROCm needs hip-python") == 1
    assert python("-c", program, OFX_BACKEND="cpu").stderr == ""


def test_the_reason_for_seeing_no_card_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "KERNEL_DRIVER", tmp_path / "driver")
    monkeypatch.setattr(installation, "DEVICE_FILE", tmp_path / "kfd")
    for name in ("HIP", "ROCR", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)

    def told(advice):
        reason = installation.why_no_card()
        assert advice in str(reason)
        return reason.has_hardware

    assert not told("no AMD card")
    (tmp_path / "driver").touch()
    assert told("--device=/dev/kfd")
    (tmp_path / "kfd").touch()
    assert told("rocminfo")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    assert not told("HIP_VISIBLE_DEVICES=''")
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert told(f"usermod -aG {(tmp_path / 'kfd').group()}")
