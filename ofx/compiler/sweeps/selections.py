"""Writing `top_k`, `argmin` and `argmax` of a table as searches for the lowest keys of its lines."""

import numpy as np

from ofx.compiler.sweeps.algebra import at_each_point, is_sum
from ofx.compiler.sweeps.refusals import Unsuited
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import ZERO, Axis
from ofx.core.ir.scalar import Scalar
from ofx.kernel.loop_ir import Reduce
from ofx.kernel.rewriting import Rewriter, operands_if
from ofx.kernel.sweep_ir import Lowest


def top_k(value: Scalar, axis: Axis, count: int) -> tuple[Scalar, Scalar]:
    """The largest values along `axis`, which their keys give back bit for bit, and their positions."""
    is_float, integers = dtypes.is_inexact(value.dtype), np.dtype(f"i{value.dtype.itemsize}")
    bits = scalar.convert(scalar.bitcast(value, integers), dtypes.int32)
    keys = scalar.apply("not", _in_total_order(bits, integers) if is_float else bits)
    positions = Lowest(dtypes.int32, "position", keys, (axis,), Axis("place", count))
    found = scalar.apply("not", positions.giving("key"))
    found = scalar.convert(_in_total_order(found, integers) if is_float else found, integers)
    return scalar.bitcast(found, value.dtype), positions


def mirrored(value: Scalar, axis: Axis) -> Scalar:
    """`value` from the other end of `axis`. The sums in it stay as they are."""
    sums = {node: node for node in at_each_point([value]) if is_sum(node)}
    if any(axis in node.axes for node in sums):
        raise Unsuited("it is searched from the far end, after a reduction of it along the other axis")
    return Rewriter({**sums, axis: ZERO + (axis.extent - 1) - axis.as_index()})(value)


def _in_total_order(bits: Scalar, integers: DType) -> Scalar:
    """Turns the bits of a float into an integer that is ordered alike, and back."""
    reversed_bits = scalar.apply("xor", bits, scalar.const(np.iinfo(integers).max, bits.dtype))
    return scalar.select(scalar.apply("lt", bits, scalar.zero(bits.dtype)), reversed_bits, bits)


def first_extreme(fold: Reduce) -> Lowest | None:
    """`fold` as a search, if it is the least position of a line's extreme or of a NaN, which takes two sweeps."""
    (axis,), choice = fold.columns, operands_if(fold.value, "select")
    places = tuple(scalar.from_index(index, dtypes.int32) for index in (axis.as_index(), ZERO + (axis.extent - 1)))
    if fold.operation != "min" or choice[1:] != places or not (tests := operands_if(choice[0], "or")):
        return None
    equal, unequal = operands_if(tests[0], "eq"), operands_if(tests[1], "ne")
    if not equal or unequal != (equal[0], equal[0]) or equal[0].dtype != dtypes.float32:
        return None
    value, extreme = equal
    while converted := operands_if(extreme, "convert"):  # A narrow float's extreme is narrowed and widened again.
        (extreme,) = converted
        if extreme.dtype not in (dtypes.float32, *[x.dtype for x in operands_if(value, "convert")]):
            return None
    if (
        type(extreme) is not Reduce
        or extreme.operation == "add"
        or (extreme.value, extreme.columns) != (value, (axis,))
    ):
        return None
    keys = value if extreme.operation == "min" else scalar.apply("neg", value)
    return Lowest(dtypes.int32, "position", keys, (axis,), Axis("place", 1))
