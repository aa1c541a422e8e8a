"""Quantised weights: small integers that lie in words become floats by way of the low bits of a larger float."""

from typing import NamedTuple

from ofx.backends.gpu.codegen.unrolling import Part
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.interning import Node
from ofx.core.ir.scalar import Apply, Const, Scalar
from ofx.kernel.rewriting import operands_if

# The bits of the power of two whose last place is 1, and the width of its fraction.
_UNITS = {dtypes.float32: (0x4B000000, 23), dtypes.float16: (0x6400, 10), dtypes.bfloat16: (0x4300, 7)}


class Field(NamedTuple):
    """The integer in `width` bits of `part`, from bit `start`."""

    part: Part
    start: int
    width: int
    is_signed: bool


class Widened(Scalar):
    """One field as a float32, or two of one kind as a pair of narrow floats."""

    dtype: DType
    sources: tuple[Field, ...]

    def find_inputs(self) -> tuple[Node, ...]:
        return tuple(field.part.vector for field in self.sources)

    @property
    def zero(self) -> int:
        """The bits of the float that stands for 0. A field is joined to them by exclusive or."""
        return _UNITS[self.dtype][0] | self.sources[0].is_signed << self.sources[0].width - 1


def widened(*values: Scalar) -> Widened | None:
    """`values`, if they are conversions of fields that fit in their fractions."""
    dtype, found = values[0].dtype, []
    if dtype not in _UNITS or len(values) * dtype.itemsize != 4:
        return None
    for value in values:
        sources = operands_if(value, "convert")
        if sources and sources[0].dtype == dtypes.float32:
            sources = operands_if(sources[0], "convert")
        field = _field_of(sources[0]) if sources else None
        # A sign that does not fit is taken away afterwards.
        if not field or field.width > min(_UNITS[dtype][1] + field.is_signed, 8):
            return None
        found.append(field)
    is_regular = all(x[2:] == found[0][2:] for x in found)
    return Widened(dtype, tuple(found)) if is_regular else None


def _field_of(value: Scalar) -> Field | None:
    bits, is_signed = 8 * value.dtype.itemsize, value.dtype in dtypes.SIGNED
    if not dtypes.is_integer(value.dtype) or bits > 32:
        return None
    if isinstance(value, Part):
        return Field(value, 0, bits, is_signed)
    if not isinstance(value, Apply):
        return None
    source, last = value.operands[0], value.operands[-1]
    number = last.bits if isinstance(last, Const) else -1
    raised = operands_if(source, "shl")
    if value.operation == "sar" and is_signed and raised and isinstance(raised[1], Const):
        field, by = _field_of(raised[0]), raised[1].bits
        extends_sign = field and by <= number < bits <= field.width + by
        return Field(field.part, field.start + number - by, bits - number, True) if field and extends_sign else None
    if not (field := _field_of(source)):
        return None
    match value.operation:
        case "convert" | "bitcast" if field.width >= bits:
            return field._replace(width=bits, is_signed=is_signed)
        case "convert" | "bitcast" if is_signed or not field.is_signed:
            return field
        case "and" if 0 < number < min(2**field.width, 2 ** (bits - 1)) and number & number + 1 == 0:
            return field._replace(width=number.bit_length(), is_signed=False)
        case "shr" if 0 < number < field.width and (field.width == bits or not field.is_signed):
            return Field(field.part, field.start + number, field.width - number, False)
        case "sar" if 0 < number < field.width and is_signed:
            return field._replace(start=field.start + number, width=field.width - number)
    return None
