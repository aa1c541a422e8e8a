"""Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ofx.core.ir import scalar
from ofx.core.ir.dtypes import DType, uint32, uint64
from ofx.core.ir.scalar import Scalar
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.basics import Elementwise

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_IN_NUMPY = {"add": np.add, "xor": np.bitwise_xor, "or": np.bitwise_or, "shl": np.left_shift, "shr": np.right_shift}


def _encrypt(
    key: Any,
    counter: Any,
    dtype: DType,
    apply: Callable[..., Any],
    convert: Callable[..., Any],
    const: Callable[..., Any],
) -> Any:
    """The cipher on 64-bit operands, in terms of the operations on scalars or on NumPy arrays."""

    def words(x: Any) -> tuple[Any, Any]:
        if x.dtype == uint32:
            return const(0, uint32), x
        return convert(apply("shr", x, const(32, uint64)), uint32), convert(x, uint32)

    schedule = [*words(key)]
    schedule.append(apply("xor", apply("xor", *schedule), const(_PARITY, uint32)))
    high, low = (apply("add", *pair) for pair in zip(words(counter), schedule))
    for block in range(1, 6):
        for distance in _ROTATIONS[(block - 1) % 2]:
            high = apply("add", high, low)
            left, right = apply("shl", low, const(distance, uint32)), apply("shr", low, const(32 - distance, uint32))
            low = apply("xor", apply("or", left, right), high)
        high = apply("add", high, schedule[block % 3])
        low = apply("add", low, apply("add", schedule[(block + 1) % 3], const(block, uint32)))
    if dtype == uint32:
        return apply("xor", high, low)
    return apply("or", apply("shl", convert(high, uint64), const(32, uint64)), convert(low, uint64))


class Threefry(Elementwise):
    """The block for a key and a uint32 or uint64 counter: whole as a key or uint64, or its halves xored as uint32."""

    def __init__(self) -> None:
        super().__init__("threefry2x32", "k", np.asarray)

    def infer(self, key: ArrayType, counter: ArrayType, *, dtype: DType) -> ArrayType:
        return ArrayType(self.common_shape([key, counter]), dtype)

    def evaluate(self, key: np.ndarray, counter: np.ndarray, *, dtype: DType) -> np.ndarray:
        def apply(operation: str, x: Any, y: Any) -> Any:
            return _IN_NUMPY[operation](x, y)

        block = _encrypt(key.view(uint64), counter, dtype, apply, lambda x, to: x.astype(to), np.array)
        return np.asarray(block).view(dtype)

    def render(self, key: Scalar, counter: Scalar, *, dtype: DType) -> Scalar:
        return _encrypt(key, counter, dtype, scalar.apply, scalar.convert, scalar.const)


threefry_p = Threefry()
