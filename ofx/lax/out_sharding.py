"""Giving functions JAX's keyword `out_sharding`, which states the layout of the result."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ofx.core import tree
from ofx.core.sharding.layout import NamedSharding, Sbp, SingleDeviceSharding, Spec
from ofx.core.sharding.mesh import current_mesh
from ofx.core.tracing.array import as_array
from ofx.lax.primitives.constraint import constrain


def laid_out(value: Any, sharding: Any) -> Any:
    """`value` in a layout. What `typeof` gives for a sharding states nothing, since its mesh has no devices."""
    if sharding is None or isinstance(sharding, SingleDeviceSharding):
        return value
    if not isinstance(sharding, NamedSharding | Spec):
        raise TypeError(f"out_sharding is ofx.P(...), sbp(...) or a NamedSharding, not {sharding!r:.60}.")
    mesh, spec = (sharding.mesh, sharding.spec) if isinstance(sharding, NamedSharding) else (current_mesh(), sharding)
    if not hasattr(mesh, "devices"):
        if not spec.axis_names():
            return value
        mesh = current_mesh()
    x = as_array(value)
    return constrain(x, mesh, spec.layout(x.type, mesh), mesh_order=isinstance(spec, Sbp))


def with_out_sharding(function: Callable[..., Any], keyword: str = "out_sharding") -> Callable[..., Any]:
    @functools.wraps(function)
    def extended(*args: Any, **kwargs: Any) -> Any:
        if not kwargs or (sharding := kwargs.pop(keyword, None)) is None:
            return function(*args, **kwargs)
        return tree.tree_map(lambda x: laid_out(x, sharding), function(*args, **kwargs))

    signature = inspect.signature(function)
    added = inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), added], key=lambda parameter: parameter.kind)
    extended.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return extended


def add_out_sharding(namespace: dict[str, Any], names: str, keyword: str = "out_sharding") -> None:
    """Extends the functions `names` of a package, whose globals are `namespace`."""
    for name in names.split():
        namespace[name] = with_out_sharding(namespace[name], keyword)
        namespace[name].__module__ = namespace["__name__"]  # where pickle finds it
