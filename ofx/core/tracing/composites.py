"""Running a small composition of primitives as one eager operation on a GPU, where each launch takes microseconds."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ofx.core.ir import dtypes
from ofx.core.ir.program import Program
from ofx.core.ir.types import ArrayType
from ofx.core.runtime.config import config
from ofx.core.tracing.array import Array, ConcreteArray
from ofx.core.tracing.primitive import EAGER, Primitive, current_trace
from ofx.core.tracing.staging import stage_closed

# A function, what it takes after the arrays, and the options of `config`, on which its trace may depend.
Recipe = tuple[Callable[..., Array], tuple[Hashable, ...], Hashable]


def composed(function: Callable[..., Array], arrays: Sequence[Array], *options: Hashable) -> Array:
    """`function(*arrays, *options)`, which must be pure and close over nothing."""
    for x in arrays:
        if type(x) is not ConcreteArray or x.device.backend.name == "cpu" or x.type.dtype in dtypes.SMALL:
            return function(*arrays, *options)
    if current_trace() is not EAGER or config.checks_calls:
        return function(*arrays, *options)
    return EAGER.process(_composite_p, arrays, {"recipe": (function, options, config.state)})


class _Composite(Primitive):
    """No transformation meets it."""

    def _program(self, types: Sequence[ArrayType], recipe: Recipe) -> Program:
        return stage_closed(lambda *arrays: [self.expand(*arrays, recipe=recipe)], types)

    def infer(self, *operands: ArrayType, recipe: Recipe) -> ArrayType:
        return self._program(operands, recipe).output_types[0]

    def evaluate(self, *operands: np.ndarray, recipe: Recipe) -> Any:
        return self._program([ArrayType(x.shape, x.dtype) for x in operands], recipe).interpret(*operands)[0]

    def expand(self, *operands: Array, recipe: Recipe) -> Array:
        function, options, _ = recipe
        return function(*operands, *options)


_composite_p = _Composite("composite")
