"""The kinds of elementwise primitive that `elementwise` makes its table from."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ofx.core.debug.errors import DTypeError
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.scalar import Scalar
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.core.tracing.basics import Elementwise
from ofx.core.tracing.primitive import Tangent
from ofx.lax.operands import aligned

Rule = Callable[..., Any]
Unary = Callable[[ArrayLike], Array]
Binary = Callable[[ArrayLike, ArrayLike], Array]


class Operation(Elementwise):
    """An elementwise primitive that renders as `formula`: a scalar operation's name, or a function of scalars."""

    def __init__(
        self,
        name: str,
        accepts: str,
        reference: Rule,
        derivatives: Sequence[Rule | None] = (),
        transposed: Callable[..., Sequence[Tangent]] | None = None,
        formula: str | Rule | None = None,
    ) -> None:
        super().__init__(name, accepts, reference, derivatives, transposed)
        self.formula = formula or name

    def render(self, *operands: Scalar, **params: Any) -> Scalar:
        if isinstance(self.formula, str):
            return scalar.apply(self.formula, *operands)
        # Narrow floats are rounded once, after the whole formula.
        dtype = operands[0].dtype
        result = self.formula(*[scalar.convert(x, dtypes.accumulator(dtype)) for x in operands], **params)
        return result if result.dtype == dtypes.bool_ else scalar.convert(result, dtype)

    def expand_complex(self, *operands: Any, **params: Any) -> Any:
        from ofx.lax.primitives.complex_parts import RULES  # They are written in these primitives.

        return RULES.get(self, super().expand_complex)(*operands, **params)


class Comparison(Operation):
    """Gives booleans."""

    def infer(self, *operands: ArrayType) -> ArrayType:
        return super().infer(*operands).with_dtype(dtypes.bool_)


class RealValued(Operation):
    """Gives real numbers, also of complex ones."""

    def infer(self, *operands: ArrayType) -> ArrayType:
        shape, dtype, weak_type = super().infer(*operands)
        return ArrayType(shape, dtypes.real_part(dtype), weak_type)


class ComplexValued(Operation):
    """Gives complex numbers of real ones."""

    def infer(self, *operands: ArrayType) -> ArrayType:
        shape, dtype, weak_type = super().infer(*operands)
        if dtype not in (dtypes.float32, dtypes.float64):
            raise DTypeError(f"{self.name} takes float32 or float64, not {operands[0]}.")
        return ArrayType(shape, np.dtype(f"c{2 * dtype.itemsize}"), weak_type)


def named(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def unary(primitive: Elementwise, doc: str, name: str | None = None) -> Unary:
    """The function of `ofx.lax` for a primitive with one operand, by default of the same name."""

    def function(x: ArrayLike, *, accuracy: Any = None) -> Array:
        return primitive.bind(x if isinstance(x, Array) else as_array(x))

    function.__module__ = "ofx.lax"  # where pickle finds it
    return named(function, name or primitive.name, doc)


def binary(primitive: Elementwise, doc: str, name: str | None = None) -> Binary:
    """As `unary`, for a primitive with two operands, which it broadcasts."""
    name = name or primitive.name

    def function(x: ArrayLike, y: ArrayLike) -> Array:
        return primitive.bind(*aligned(name, x, y))

    function.__module__ = "ofx.lax"
    return named(function, name, doc)
