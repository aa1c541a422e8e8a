"""A call of a jitted function that is traced but not made, as `lower`, `explain` and `profile` need."""

from typing import Any, NamedTuple

from ofx.core.runtime.backend import Device
from ofx.core.sharding.layout import SingleDeviceSharding
from ofx.core.tracing.array import ConcreteArray, placement
from ofx.core.tracing.subprograms import Staged
from ofx.core.tree import PyTreeDef
from ofx.parallel.launch import is_on_mesh
from ofx.transforms.arguments import ShapeDtypeStruct


class PlannedCall(NamedTuple):
    """`operands` has an array or a `ShapeDtypeStruct` for each input of the program, and `donated` their positions."""

    staged: Staged
    operands: list[Any]
    donated: frozenset[int]
    argument_tree: PyTreeDef

    @property
    def is_on_mesh(self) -> bool:
        return is_on_mesh(self.staged.program, self.operands)

    @property
    def donated_on_mesh(self) -> frozenset[int]:
        """The positions in the program of one device, whose first input is that device's place."""
        return frozenset(position + 1 for position in self.donated)

    @property
    def device(self) -> Device:
        """Where it would run, if not on a mesh."""
        for x in self.operands:
            if isinstance(x, ShapeDtypeStruct) and isinstance(x.sharding, SingleDeviceSharding):
                return x.sharding.device
        return placement([x for x in self.operands if type(x) is ConcreteArray])[0]
