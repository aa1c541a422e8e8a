"""What the devices of a `Group` do together. These occur only in the per-device programs of the partitioner.

Each moves whole arrays or their slices along a leading axis, one for each rank, so a transport needs no strides.
"""

from typing import Any

from ofx.core.ir.types import ArrayType
from ofx.core.sharding.mesh import Group
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Primitive


class Site(int):
    """Numbers an exchange. Its `reason` is for reports, and is no part of the program's structure."""

    reason = ""


class Collective(Primitive):
    """An exchange within `group`. `site` tells apart exchanges that must not be merged into one."""

    is_collective = True

    def infer(self, x: ArrayType, *, group: Group, site: int, **_: Any) -> ArrayType:
        return x

    def expand_complex(self, parts: tuple[Array, Array], **params: Any) -> tuple[Array, ...]:
        return tuple(self.bind(part, **params) for part in parts)


class AllGather(Collective):
    def infer(self, x: ArrayType, *, group: Group, site: int, **_: Any) -> ArrayType:
        return x.with_shape((group.size, *x.shape))


class ReduceScatter(Collective):
    def infer(self, x: ArrayType, *, group: Group, site: int, **_: Any) -> ArrayType:
        return x.with_shape(x.shape[1:])


# Every rank gets the operands combined by the parameter `operation`: add, mul, max or min. On booleans add is or.
all_reduce_p = Collective("all_reduce")
# Every rank gets all the operands, stacked in order of rank.
all_gather_p = AllGather("all_gather")
# Rank r gets the sum of every rank's x[r].
reduce_scatter_p = ReduceScatter("reduce_scatter")
# Rank r gets every rank's x[r], stacked in order of rank.
all_to_all_p = Collective("all_to_all")
# For each (source, destination) of ranks in the parameter `pairs`, the destination gets the source's operand.
# The result on any other rank is arbitrary.
permute_p = Collective("permute")
