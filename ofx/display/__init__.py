"""How arrays, meshes, layouts and reports look in a notebook: plain HTML, with no script and nothing to fetch."""

import importlib
from collections.abc import Callable
from typing import Any

from ofx.core.sharding.layout import NamedSharding
from ofx.core.sharding.mesh import AbstractMesh
from ofx.core.tracing.array import StoredArray
from ofx.transforms.jit.explain import Report
from ofx.transforms.jit.profiling import Profile


def _drawn_by(module: str, function: str) -> Callable[[Any], str | None]:
    return lambda value: getattr(importlib.import_module(f"ofx.display.{module}"), function)(value)


def attach() -> None:
    """Gives the classes the method that notebooks look for. The drawing code loads at its first use."""
    drawers = {
        StoredArray: ("arrays", "array_html"),
        AbstractMesh: ("layouts", "mesh_html"),
        NamedSharding: ("layouts", "sharding_html"),
        Report: ("reports", "report_html"),
        Profile: ("profiles", "profile_html"),
    }
    for cls, drawer in drawers.items():
        cls._repr_html_ = _drawn_by(*drawer)  # type: ignore[attr-defined]
