"""Primitives that compiled code hands to a library or to Python, on whole arrays in memory."""

import math
from typing import Any

from ofx.core.ir.types import ArrayType
from ofx.core.sharding.factors import Factors
from ofx.core.tracing.basics import batch_size, move_batch
from ofx.core.tracing.primitive import Batched, Primitive

# A plan names its routines, so that it can be stored.
ROUTINES: dict[str, "Routine"] = {}


class Routine(Primitive):
    """On a CPU, compiled code calls `evaluate`. A GPU backend needs its own way for each routine, by name."""

    is_routine = True
    eager_limit = math.inf

    def __init__(self, name: str) -> None:
        super().__init__(name)
        ROUTINES[name] = self

    def batch_rank(self, *operands: ArrayType, **params: Any) -> int:
        """How many leading dimensions, of every operand and result, only count independent problems."""
        return 0

    def batch(self, *operands: Batched, **params: Any) -> Any:
        result = self.bind(*[move_batch(x, batch_size(operands)) for x in operands], **params)
        return [Batched(x, 0) for x in result] if self.multiple_results else Batched(result, 0)

    def factors(self, *operands: ArrayType, **params: Any) -> Factors:
        """With several results, the labels given are those that all of them start with."""
        leading = tuple(range(self.batch_rank(*operands, **params)))

        def labels(x: ArrayType) -> tuple[int | None, ...]:
            return leading + (None,) * (x.ndim - len(leading))

        result = leading if self.multiple_results else labels(self.infer(*operands, **params))
        return Factors(list(map(labels, operands)), result)
