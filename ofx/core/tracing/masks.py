"""Cotangents that remember where `select` passed them over.

Multiplying a zero cotangent by an infinite or NaN slope gives NaN. A cotangent with a mask is set to
zero after such multiplications instead, so the branch of a `where` that was not taken leaves no trace.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ofx.core import tree
from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType, Shape
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import add, broadcast_to, reduce_sum, select, zero_like, zeros
from ofx.core.tracing.primitive import Linear, Params, Primitive
from ofx.core.tracing.subprograms import placeholder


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


def with_mask(cotangent: Cotangent) -> Masked | None:
    """A plain cotangent gets a mask that holds everywhere."""
    return Masked(cotangent, constant(True, dtypes.bool_), True) if isinstance(cotangent, Array) else cotangent


def is_masked(cotangents: Iterable[Cotangent]) -> tuple[bool, ...]:
    return tuple([type(cotangent) is Masked for cotangent in cotangents])


def in_form(cotangent: Cotangent, masked: bool, type: ArrayType) -> Array | Masked:
    """A cotangent of `type` as a plain array, or clean and with a whole mask: a loop or a branch needs one form."""
    value = zeros(type) if cotangent is None else unmask(cotangent)
    return Masked(value, _whole_mask(cotangent, type.shape), True) if masked else value


def stand_in(masked: bool, type: ArrayType) -> Array | Masked:
    """A placeholder for what `in_form` gives."""
    return Masked(placeholder(type), placeholder(type.with_dtype(dtypes.bool_)), True) if masked else placeholder(type)


def _whole_mask(cotangent: Cotangent, shape: Shape) -> Array:
    mask = cotangent.mask if isinstance(cotangent, Masked) else constant(cotangent is not None, dtypes.bool_)
    return broadcast_to(mask, shape)


def add_cotangents(x: Cotangent, y: Cotangent) -> Cotangent:
    if x is None or y is None:
        return y if x is None else x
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


def onto_total(primitive: Primitive, cotangent: Any, operands: Sequence[Any], params: Params) -> list[Any]:
    """The transpose of a read of a part of the first operand, which comes with its `total`."""
    (type, total), *others = operands
    value, *rest = primitive.transpose(unmask(cotangent), Linear(type, unmask(total)), *others, **params)
    if not (isinstance(total, Masked) and isinstance(cotangent, Masked)):
        return [value, *rest]
    whole, part = _whole_mask(total, type.shape), _whole_mask(cotangent, cotangent.value.shape)
    return [Masked(value, primitive.transpose(part, Linear(whole.type, whole), *others, **params)[0], True), *rest]


def through_movement(
    primitive: Primitive, cotangents: Sequence[Cotangent], operands: Sequence[Any], params: Params
) -> list[Any]:
    """Takes a cotangent for each result of a primitive that `only_adds`.

    A mask is transposed as the values are. Booleans add by `or`, so it holds wherever a selected result has a term.
    """

    def move(arrays: Iterable[Array | None], operands: Sequence[Any]) -> Any:
        arrays = list(arrays)
        return primitive.transpose(arrays if primitive.multiple_results else arrays[0], *operands, **params)

    values = list(map(unmask, cotangents))
    masks = [None if x is None else _whole_mask(cotangent, x.shape) for x, cotangent in zip(values, cotangents)]
    booleans = [Linear(x.type.with_dtype(dtypes.bool_)) if isinstance(x, Linear) else x for x in operands]
    pairs = zip(move(values, operands), move(masks, booleans))
    return [None if value is None else Masked(value, mask, True) for value, mask in pairs]
