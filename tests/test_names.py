"""docs/from-jax.md lists exactly the names of JAX that ofx lacks."""

import importlib
import re
from pathlib import Path
from types import ModuleType

import jax
import jax.scipy.stats
import pytest

PAGE = (Path(__file__).parents[1] / "docs" / "from-jax.md").read_text()
PARTS = """numpy numpy.linalg numpy.fft lax lax.linalg nn nn.initializers random tree tree_util image ops debug sharding
flatten_util dtypes errors typing test_util scipy.special scipy.linalg scipy.stats scipy.signal scipy.ndimage
scipy.optimize scipy.sparse.linalg scipy.fft"""
DISTRIBUTIONS = [name for name, value in vars(jax.scipy.stats).items() if isinstance(value, ModuleType)]
MODULES = ["", *[f".{part}" for part in PARTS.split()], *[f".scipy.stats.{name}" for name in DISTRIBUTIONS]]
# Older names of the process functions.
DEPRECATED = {"host_count", "host_id", "host_ids"}


def public(module):
    """The names of a module of JAX, without submodules and the objects of its primitives."""
    members = vars(importlib.import_module(f"jax{module}")).items()
    names = {name for name, value in members if not isinstance(value, ModuleType)}
    return {name for name in names - DEPRECATED if not name.startswith("_") and not name.endswith("_p")}


def lacking(module):
    ours = importlib.import_module(f"ofx{module}")
    return {name for name in public(module) if not hasattr(ours, name)}


@pytest.mark.skipif(not jax.__version__.startswith("0.10."), reason="the list is for JAX 0.10")
def test_list_of_what_is_left_out_is_true():
    rows = re.findall(r"^\| `jax([\w.]*)` \|(.*?)\|", PAGE.partition("## What is left out")[2], re.MULTILINE)
    listed = {f"jax{module}.{name}" for module, names in rows for name in re.findall(r"`(\w+)`", names)}
    assert listed == {f"jax{module}.{name}" for module in MODULES for name in lacking(module)}
    assert len(listed) < sum(len(public(module)) for module in MODULES) * 0.055  # The docs say 95%.
