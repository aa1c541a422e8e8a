"""What `python -m ofx doctor` prints. Nothing here is public."""

import os
import platform
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from itertools import groupby

from ofx.core.runtime.backend import BackendUnavailable, Device
from ofx.core.runtime.devices import BACKENDS, load_backend
from ofx.core.version import __version__
from ofx.doctor import checks, libraries

__all__: list[str] = []

_TITLES = {"rocm": "AMD (ROCm)", "cuda": "NVIDIA (CUDA)", "cpu": "CPU"}
_LINES_OF_FAILURE = 12


def examine() -> bool:
    """Reports on each backend and tests those that have a device. Says whether all is well."""
    print(f"ofx {__version__}, Python {platform.python_version()}, {platform.platform()}")
    wanted = os.environ.get("OFX_BACKEND")
    usable, is_well = [], True
    for name in BACKENDS:
        print(f"\n{_TITLES[name]}", flush=True)
        try:
            devices = load_backend(name).devices()
        except (RuntimeError, ValueError, OSError) as reason:
            matters = name == wanted or not isinstance(reason, BackendUnavailable) or reason.has_hardware
            _say("UNUSABLE" if matters else "no device", str(reason))
            is_well &= not matters
            if matters or libraries.has_bindings(name):
                _list_libraries(name, ())
        else:
            usable.append(name)
            _list_devices(devices)
            _list_libraries(name, devices)
            is_well &= all([_passes(check, name) for check in checks.CHECKS])  # noqa: C419  (every check runs)

    chosen = wanted or next(iter(usable), None)
    if chosen in usable:
        print(f"\nPrograms run on {chosen}{', as OFX_BACKEND says' if wanted else ''}.", end=" ")
    elif wanted:
        print(
            f"\nOFX_BACKEND={wanted} names no usable backend. Unset it, or choose from: {', '.join(usable)}.", end=" "
        )
    is_well &= chosen in usable
    print("All is well." if is_well else "Something needs attention.")
    return is_well


def _say(label: str, text: str) -> None:
    lines = [part for line in text.splitlines() for part in textwrap.wrap(line, 100, break_long_words=False)]
    print(f"  {label:<17} " + f"\n{'':20}".join(lines), flush=True)


def _list_devices(devices: Sequence[Device]) -> None:
    for description, group in groupby(devices, libraries.describe_device):
        first, *others = group
        _say(f"{first} to {others[-1].id}" if others else str(first), description)


def _list_libraries(backend: str, devices: Sequence[Device]) -> None:
    for label, text in libraries.find(backend, devices):
        _say(label, text)


def _passes(check: checks.Check, backend: str) -> bool:
    """Runs a check in a process of its own, since a faulty driver may end it or never return."""
    program = f"from ofx.doctor import checks; checks.perform({checks.CHECKS.index(check)})"
    environment = {**os.environ, "OFX_BACKEND": backend, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen([sys.executable, "-uc", program], env=environment, stdout=output, stderr=output)
        try:
            status = process.wait(check.seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            # It is not waited for, as a process that is stuck in a driver may outlive even this.
            process.kill()
        output.seek(0)
        lines = output.read().strip().splitlines()[-_LINES_OF_FAILURE:]
    if status == 0:
        _say(check.name, lines[-1])
    else:
        if status is None:
            verdict = f"FAILED: no answer in {check.seconds:g} s"
        else:
            verdict = f"FAILED: signal {-status}" if status < 0 else "FAILED"
        _say(check.name, "\n".join([verdict, *lines, check.advice.get(backend, "")]))
    return status == 0
