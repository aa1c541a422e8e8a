"""JAX's ways to state the layout of a result: the keyword `out_sharding`, and `with_sharding_constraint`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from ofx.core import tree
from ofx.core.late import LateModule
from ofx.core.sharding.layout import NamedSharding, Sbp, SingleDeviceSharding, Spec
from ofx.core.sharding.mesh import current_mesh
from ofx.core.tracing.array import as_array
from ofx.lax.primitives.constraint import constrain

_Result = TypeVar("_Result")
_layouts = LateModule("ofx.transforms.layouts")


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


def with_out_sharding(
    function: Callable[..., _Result], module: str | None = None, keyword: str = "out_sharding"
) -> Callable[..., _Result]:
    """`function` with one more keyword. Unless this decorates it, `module` is where pickle will find the result."""

    @functools.wraps(function)
    def extended(*args: Any, **kwargs: Any) -> Any:
        if not kwargs or (sharding := kwargs.pop(keyword, None)) is None:
            return function(*args, **kwargs)
        return tree.tree_map(lambda x: laid_out(x, sharding), function(*args, **kwargs))

    signature = inspect.signature(function)
    added = inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), added], key=lambda parameter: parameter.kind)
    extended.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    extended.__module__ = module or function.__module__
    return extended


def with_sharding_constraint(x: Any, shardings: Any) -> Any:
    """JAX's name for `ofx.reshard`: the same values, in the layouts `shardings`."""
    return _layouts.reshard(x, shardings)
