"""`tanh` and `logistic`, whose slopes can be taken from their results, or more exactly from their arguments."""

import enum
from collections.abc import Callable

from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.lax.control.custom import custom_call
from ofx.lax.primitives.elementwise import logistic_p, tanh_p
from ofx.lax.primitives.operation import Operation


class AccuracyMode(enum.Enum):
    """An `accuracy`. With HIGHEST, `tanh` and `logistic` keep their slopes where their results have rounded to one."""

    DEFAULT = 1
    HIGHEST = 2


def _saturating(primitive: Operation, x: ArrayLike, accuracy: object, slope: Callable[[Array], Array]) -> Array:
    x = as_array(x)
    if accuracy is not AccuracyMode.HIGHEST:
        return primitive.bind(x)
    return custom_call(
        lambda x: [primitive.bind(x)],
        lambda xs, ts: ([_saturating(primitive, xs[0], accuracy, slope)], [slope(xs[0]) * ts[0]]),
        [x],
    )[0]


def _bell(x: Array) -> Array:
    return logistic(x, accuracy=AccuracyMode.HIGHEST) * logistic(-x, accuracy=AccuracyMode.HIGHEST)


def tanh(x: ArrayLike, *, accuracy: AccuracyMode | None = None) -> Array:
    """The hyperbolic tangent."""
    return _saturating(tanh_p, x, accuracy, lambda x: 4 * _bell(2 * x))


def logistic(x: ArrayLike, *, accuracy: AccuracyMode | None = None) -> Array:
    """`1 / (1 + exp(-x))`."""
    return _saturating(logistic_p, x, accuracy, _bell)
