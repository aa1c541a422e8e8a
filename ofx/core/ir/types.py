"""The type of an array: all that a transformation may know about it."""

import math
from typing import NamedTuple

from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType

Shape = tuple[int, ...]
Axes = tuple[int, ...]


class ArrayType(NamedTuple):
    """A shape and a dtype. A weak type came from a Python number, and gives way in promotion."""

    shape: Shape
    dtype: DType
    weak_type: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Shape) -> "ArrayType":
        return ArrayType(shape, self.dtype, self.weak_type)

    def with_dtype(self, dtype: DType) -> "ArrayType":
        return ArrayType(self.shape, dtype)

    def matches(self, other: "ArrayType") -> bool:
        """Whether the two differ in weakness at most."""
        return self.shape == other.shape and self.dtype == other.dtype

    def __repr__(self) -> str:
        return f"{dtypes.short_name(self.dtype)}[{','.join(map(str, self.shape))}]"
