"""The public names, which every later release has to keep."""

import inspect
import subprocess
import sys
from types import ModuleType

import ofx
from ofx.core.debug import errors


def public_modules(module, found):
    found[module.__name__] = module
    for value in (getattr(module, name) for name in module.__all__):
        if isinstance(value, ModuleType) and value.__name__ not in found:
            public_modules(value, found)
    return found


def test_every_public_name_resolves_and_says_what_it_is():
    silent = [
        f"{module.__name__}.{name}"
        for module in public_modules(ofx, {}).values()
        for name in module.__all__
        if (inspect.isroutine(value := getattr(module, name)) or inspect.isclass(value)) and not value.__doc__
    ]
    assert not silent


def test_every_error_can_be_caught_by_name():
    raised = {name for name in vars(errors) if name.endswith("Error")}
    assert raised <= set(ofx.errors.__all__)


def test_completion_offers_the_modules_that_load_late():
    assert set(ofx.__all__) <= set(dir(ofx))


def test_everything_can_be_listed_without_the_onnx_package():
    program = "import inspect, sys; sys.modules['onnx'] = None; import ofx; from ofx import *; inspect.getmembers(ofx)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
