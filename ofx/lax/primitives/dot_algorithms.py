"""Products that name the dtypes to round their factors to, and to add in."""

import enum
from typing import Any, NamedTuple

from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType


class DotAlgorithm(NamedTuple):
    """A `precision` that rounds each factor to a dtype, and adds in another or in a wider one.

    A factor of several components is as exact as their sum would be. The last two fields change nothing.
    """

    lhs_precision_type: Any
    rhs_precision_type: Any
    accumulation_type: Any
    lhs_component_count: int = 1
    rhs_component_count: int = 1
    num_primitive_operations: int = 1
    allow_imprecise_accumulation: bool = False


class DotAlgorithmPreset(enum.Enum):
    """A `precision` that is named after the types of its two factors and of its sums. So is its name, as a string.

    >>> third = jnp.full(1, 1 / 3)
    >>> float(lax.dot(third, jnp.ones(1), precision="BF16_BF16_F32"))
    0.333984375
    """

    DEFAULT = enum.auto()
    ANY_F8_ANY_F8_F32 = enum.auto()
    ANY_F8_ANY_F8_F32_FAST_ACCUM = enum.auto()
    ANY_F8_ANY_F8_ANY = enum.auto()
    ANY_F8_ANY_F8_ANY_FAST_ACCUM = enum.auto()
    F16_F16_F16 = enum.auto()
    F16_F16_F32 = enum.auto()
    BF16_BF16_BF16 = enum.auto()
    BF16_BF16_F32 = enum.auto()
    BF16_BF16_F32_X3 = enum.auto()
    BF16_BF16_F32_X6 = enum.auto()
    BF16_BF16_F32_X9 = enum.auto()
    TF32_TF32_F32 = enum.auto()
    TF32_TF32_F32_X3 = enum.auto()
    F32_F32_F32 = enum.auto()
    F64_F64_F64 = enum.auto()


class Recipe(NamedTuple):
    """The dtypes that the two factors are rounded to, if any, and whether a float32 product must then be exact."""

    factors: tuple[DType, DType] | None
    exact: bool


_FACTORS = {"F16": dtypes.float16, "BF16": dtypes.bfloat16, "F32": dtypes.float32, "F64": dtypes.float64}


def recipe(precision: Any) -> Recipe | None:
    """What `precision` asks for, if it is an algorithm."""
    if isinstance(precision, DotAlgorithm):
        left, right = (
            dtypes.named(dtype) if count == 1 else dtypes.float32 for dtype, count in zip(precision[:2], precision[3:5])
        )
        return Recipe((left, right), True)
    name = precision.name if isinstance(precision, DotAlgorithmPreset) else precision
    if not (isinstance(name, str) and name in DotAlgorithmPreset.__members__):
        return None
    if "_X" in name:
        return Recipe((dtypes.float32, dtypes.float32), True)
    dtype = _FACTORS.get(name.partition("_")[0])
    return Recipe(None, False) if dtype is None else Recipe((dtype, dtype), True)
