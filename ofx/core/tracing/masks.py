"""Cotangents that remember where `select` passed them over.

Multiplying a zero cotangent by an infinite or NaN slope gives NaN. A cotangent with a mask is set to
zero after such multiplications instead, so the branch of a `where` that was not taken leaves no trace.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ofx.core import tree
from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import add, broadcast_to, convert, reduce_sum, select, zero_like
from ofx.core.tracing.primitive import Linear, Params, Primitive


class Masked(NamedTuple):
    """A cotangent that is `value` where `mask` holds, and zero elsewhere. If `clean`, so is `value` itself.

    The mask is 0-d or has the value's shape.
    """

    value: Array
    mask: Array
    clean: bool


Cotangent = Array | Masked | None

tree.register(Masked, lambda x: (x[:2], x.clean), lambda clean, arrays: Masked(arrays[0], arrays[1], clean))


def unmask(cotangent: Any) -> Any:
    """The cotangent as a plain array, or None."""
    if type(cotangent) is not Masked:
        return cotangent
    value, mask, clean = cotangent
    return value if clean else select(mask, value, zero_like(value))


def add_cotangents(x: Array | Masked, y: Array | Masked) -> Array | Masked:
    if not (isinstance(x, Masked) and isinstance(y, Masked)):
        return add(unmask(x), unmask(y))
    if x.mask is y.mask:
        return Masked(add(x.value, y.value), x.mask, x.clean and y.clean)
    return Masked(add(unmask(x), unmask(y)), add(x.mask, y.mask), True)


def sum_to_scalar(cotangent: Array | Masked) -> Array | Masked:
    """The cotangent of a 0-d operand that an elementwise operation repeated."""
    if not isinstance(cotangent, Masked):
        return reduce_sum(cotangent, tuple(range(cotangent.ndim)))
    if not cotangent.value.shape:
        return cotangent
    total = reduce_sum(unmask(cotangent), tuple(range(cotangent.value.ndim)))
    return Masked(total, reduce_sum(cotangent.mask, tuple(range(cotangent.mask.ndim))), True)


def through_select(cotangent: Array | Masked, condition: Array, if_true: Any, if_false: Any) -> list[Cotangent]:
    never = constant(False, dtypes.bool_)
    value, mask = cotangent[:2] if isinstance(cotangent, Masked) else (cotangent, None)
    results: list[Cotangent] = [None, None, None]
    if isinstance(if_true, Linear):
        results[1] = Masked(value, condition if mask is None else select(condition, mask, never), False)
    if isinstance(if_false, Linear):
        before = constant(True, dtypes.bool_) if mask is None else mask
        results[2] = Masked(value, select(condition, never, before), False)
    return results


def through_elementwise(primitive: Primitive, cotangent: Masked, operands: Sequence[Any], params: Params) -> list[Any]:
    value, mask, clean = cotangent
    results = primitive.transpose(value, *operands, **params)
    return [None if result is None else Masked(result, mask, clean and result is value) for result in results]


def through_movement(
    primitive: Primitive, cotangents: Sequence[Cotangent], operands: Sequence[Any], params: Params
) -> list[Any]:
    """Takes a cotangent for each result. Transposing a mask as numbers counts the selected copies of each element."""

    def move(arrays: Iterable[Array | None]) -> Any:
        arrays = list(arrays)
        return primitive.transpose(arrays if primitive.multiple_results else arrays[0], *operands, **params)

    return [
        None if result is None else Masked(result, convert(count, dtypes.bool_), True)
        for result, count in zip(move(map(unmask, cotangents)), move(map(_as_numbers, cotangents)))
    ]


def _as_numbers(cotangent: Cotangent) -> Array | None:
    """One where the cotangent counts, and zero elsewhere."""
    if cotangent is None:
        return None
    value, mask = cotangent[:2] if isinstance(cotangent, Masked) else (cotangent, constant(True, dtypes.bool_))
    return broadcast_to(convert(mask, value.dtype), value.shape)
