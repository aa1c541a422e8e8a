"""Running a one-device function across a mesh."""

from collections.abc import Callable
from typing import Any

from ofx.core.debug.errors import ArgumentTypeError
from ofx.core.sharding.mesh import AbstractMesh
from ofx.transforms.arguments import require_callable
from ofx.transforms.jit.jitted import jit
from ofx.transforms.layouts import with_layouts


def shard(f: Callable[..., Any], mesh: AbstractMesh, in_specs: Any = None, out_specs: Any = None) -> Callable[..., Any]:
    """`f`, compiled to run across `mesh`. It sees whole arrays and gives the answer that one device would.

    The specs are pytree prefixes, of the positional arguments and of the result, made of `sbp(...)` or `ofx.P(...)`.
    None leaves a layout to the partitioner, which returns a result that updates an argument in that argument's layout.

    >>> from ofx.parallel import Split, sbp
    >>> mesh = ofx.make_mesh((ofx.device_count(),), ("data",))
    >>> float(ofx.shard(lambda x: (x * x).sum(), mesh, sbp(data=Split(0)))(ofx.numpy.arange(4.0)))
    14.0
    """
    require_callable(f, "shard")
    if not isinstance(mesh, AbstractMesh):
        raise ArgumentTypeError(f"shard takes a mesh, as from ofx.make_mesh, not {mesh!r:.60}.")
    return jit(with_layouts(f, mesh, in_specs, out_specs))
