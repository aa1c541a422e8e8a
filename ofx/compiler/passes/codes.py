"""Traced conversions between the value of a small number, its code in a byte, and packed memory."""

import ml_dtypes
import numpy as np

from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.packing import is_packed, stored
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import convert
from ofx.lax.primitives.bits import bitcast

_MANTISSA, _QUIET_NAN = 23, 0x7FC00000


def _code(value: float, dtype: DType) -> int:
    """The byte that `value` becomes. Formats differ in what they do with NaN, infinity and negative zero."""
    return int(np.float32(value).astype(dtype).view(np.uint8))


def unpacked(memory: Array, type: ArrayType) -> Array:
    """The codes of the array of this `type` that `memory` stores."""
    if not is_packed(type):
        return memory
    halves = [lax.expand_dims(x, (-1,)) for x in (lax.bitwise_and(memory, 15), lax.shift_right_logical(memory, 4))]
    codes = lax.concatenate(halves, memory.ndim)
    if codes.size > type.size:
        codes = lax.slice(lax.reshape(codes, (codes.size,)), (0,), (type.size,))
    return lax.reshape(codes, type.shape)


def packed(codes: Array, type: ArrayType) -> Array:
    if not is_packed(type):
        return codes
    if type.size % 2:
        codes = lax.pad(lax.reshape(codes, (type.size,)), constant(0, dtypes.uint8), [(0, 1, 0)])
    pairs = lax.reshape(codes, (*stored(type).shape, 2))
    low, high = (lax.index_in_dim(pairs, half, -1, keepdims=False) for half in (0, 1))
    return lax.bitwise_or(lax.bitwise_and(low, 15), lax.shift_left(high, 4))


def decoded(byte: Array, dtype: DType) -> Array:
    code = convert(byte, dtypes.int32)
    if dtypes.is_integer(dtype):
        spare = 32 - ml_dtypes.iinfo(dtype).bits
        shift = lax.shift_right_arithmetic if dtypes.kind(dtype) == "i" else lax.shift_right_logical
        return shift(lax.shift_left(code, spare), spare)
    info = ml_dtypes.finfo(dtype)
    sign, largest = 1 << (info.nexp + info.nmant), _code(float(info.max), dtype)
    size = lax.bitwise_and(code, sign - 1)
    value = _by_float16(code, dtype) if info.nexp < 5 or dtype == ml_dtypes.float8_e5m2 else _by_float32(code, dtype)
    if largest < sign - 1 and dtype != ml_dtypes.float8_e5m2:
        if np.isinf(np.uint8(largest + 1).view(dtype)):
            value = lax.select(lax.eq(size, largest + 1), lax.mul(value, np.inf), value)
            largest += 1
        # A NaN keeps its sign, by which `top_k` orders it.
        nan_bits = lax.select(lax.gt(size, largest), constant(_QUIET_NAN, dtypes.int32), 0)
        value = bitcast(lax.bitwise_or(bitcast(value, dtypes.int32), nan_bits), dtypes.float32)
    return lax.select(lax.eq(code, sign), -np.nan, value) if sign == 128 == _code(np.nan, dtype) else value


def as_halved_fnuz(code: Array) -> Array:
    """The float8_e4m3fnuz code of half a float8_e4m3fn. It is the same byte, but for NaN and negative zero."""
    is_nan, zero, nan = lax.eq(lax.bitwise_or(code, 128), 255), constant(0, dtypes.uint8), constant(128, dtypes.uint8)
    return lax.select(is_nan, nan, lax.select(lax.eq(code, nan), zero, code))


def _by_float16(code: Array, dtype: DType) -> Array:
    """With its fields where float16 has them, a number is off only by a power of two, even if it is subnormal."""
    info = ml_dtypes.finfo(dtype)
    shift, mask = 10 - info.nmant, (1 << info.nexp + info.nmant) - 1
    extended = lax.shift_right_arithmetic(lax.shift_left(code, 32 - info.bits), 32 - info.bits - shift)
    half = bitcast(convert(lax.bitwise_and(extended, 0x8000 | mask << shift), dtypes.uint16), dtypes.float16)
    return lax.mul(convert(half, dtypes.float32), 2.0 ** (14 + info.minexp))


def _by_float32(code: Array, dtype: DType) -> Array:
    info = ml_dtypes.finfo(dtype)
    sign = 1 << (info.nexp + info.nmant)
    size = lax.bitwise_and(code, sign - 1)
    normal = bitcast(lax.shift_left(lax.add(size, _rebias(dtype)), _MANTISSA - info.nmant), dtypes.float32)
    tiny = lax.mul(convert(lax.max(size, int(not info.nmant)), dtypes.float32), float(info.smallest_subnormal))
    value = lax.select(lax.lt(size, 1 << info.nmant), tiny, normal)
    return lax.select(lax.ge(code, sign), lax.neg(value), value)


def _rebias(dtype: DType) -> int:
    """What to add to a code for float32's exponent, in units of the last place."""
    return int(np.float32(1).view(np.int32) >> (_MANTISSA - ml_dtypes.finfo(dtype).nmant)) - _code(1, dtype)


def encoded(x: Array, dtype: DType) -> Array:
    if dtypes.is_integer(dtype):
        return convert(lax.bitwise_and(x, (1 << ml_dtypes.iinfo(dtype).bits) - 1), dtypes.uint8)
    info, size = ml_dtypes.finfo(dtype), lax.abs(x)
    sign, dropped = 1 << (info.nexp + info.nmant), _MANTISSA - info.nmant
    bits, is_negative = bitcast(size, dtypes.int32), lax.lt(bitcast(x, dtypes.int32), 0)

    def special(value: float) -> Array:
        return lax.select(is_negative, constant(_code(-value, dtype), dtypes.int32), _code(value, dtype))

    # To the nearest, and of two the even one. Without a mantissa, the larger, but the least code is no tie.
    kept = lax.shift_right_logical(bits, dropped)
    odd = lax.bitwise_and(kept, 1) if info.nmant else lax.min(kept, 1)
    rounded = lax.shift_right_logical(lax.add(lax.add(bits, odd), (1 << (dropped - 1)) - 1), dropped)
    code = lax.sub(rounded, _rebias(dtype))
    if info.nmant:
        steps = lax.round(lax.div(size, float(info.smallest_subnormal)), lax.RoundingMethod.TO_NEAREST_EVEN)
        code = lax.select(lax.lt(size, float(info.smallest_normal)), convert(steps, dtypes.int32), code)
    signed = lax.select(is_negative, lax.add(code, sign) if sign < 256 else _code(np.nan, dtype), code)
    signed = lax.select(lax.eq(code, 0) if info.nmant else lax.eq(size, 0), special(0.0), signed)
    signed = lax.select(lax.gt(code, _code(float(info.max), dtype)), special(np.inf), signed)
    return convert(lax.select(lax.ne(x, x), special(np.nan), signed), dtypes.uint8)
