"""A sort as kernels of its own: one for rows that a block can hold, and for longer ones a few for each byte of key."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

from ofx.compiler.algorithms import host
from ofx.compiler.passes.movement import as_rows, from_rows, reshape
from ofx.compiler.passes.simplify import Simplifier
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import convert
from ofx.core.tracing.primitive import Primitive
from ofx.kernel.sizes import ceil_div, round_up
from ofx.lax.primitives.cumulative import cumsum
from ofx.lax.primitives.indexing import take_along
from ofx.lax.primitives.sorting import by_network

# The values of a digit, which is a byte.
DIGITS = 256
# Kernels count positions in 32 bits, and step a little past the end.
LONGEST_ROW = 2**31 - 2**16
# The longest rows for no kernel of their own and for the lanes of a wavefront, and the bytes that a block exchanges.
_WRITTEN_OUT, _LANES_LENGTH = 3, 512
_TILE_BYTES = 2**15
_SMALLEST_TILE = 1024
# Up to this many tiles in a row, each adds up their counts for itself, which saves a launch.
_FEW_TILES = 32
# Without kernels, a sort of up to this many elements is over before a library could be called.
_TINY = 128


class Order(Primitive):
    """The positions that sort axis 1 of the keys."""

    is_routine = True

    def infer(self, keys: ArrayType) -> ArrayType:
        return ArrayType(keys.shape, dtypes.int32)


class CountDigits(Primitive):
    """For each `tile` of each row of keys, how many have each value in the byte at `shift` of their rank."""

    is_routine = True

    def infer(self, keys: ArrayType, *, tile: int, shift: int) -> ArrayType:
        return ArrayType((keys.shape[0], ceil_div(keys.shape[1], tile), DIGITS), dtypes.int32)


class MoveByDigit(Primitive):
    """Sorts rows by one byte, given its counts, which may be `summed` along the tiles.

    It `gives` some of "keys" and "payload". The payload is a third operand, or else the positions.
    """

    is_routine = True
    multiple_results = True

    def infer(
        self, keys: ArrayType, counts: ArrayType, *payload: ArrayType, gives: tuple[str, ...], **_: Any
    ) -> list[ArrayType]:
        types = {"keys": keys, "payload": payload[0] if payload else ArrayType(keys.shape, dtypes.int32)}
        return [types[name] for name in gives]

    def prune(self, equation: Equation, used: Sequence[bool]) -> Equation:
        gives = tuple(compress(equation.params["gives"], used))
        return equation._replace(
            inputs=equation.inputs if "payload" in gives else equation.inputs[:2],
            params=equation.params | {"gives": gives},
            outputs=tuple(compress(equation.outputs, used)),
        )


order_in_lanes_p = Order("order_in_lanes")
order_in_block_p = Order("order_in_block")
count_digits_p = CountDigits("count_digits")
move_by_digit_p = MoveByDigit("move_by_digit")


def lower_sort(
    trace: Simplifier, target: Target, operands: Sequence[Array], *, axis: int, num_keys: int
) -> list[Array]:
    first, *others = operands
    length, has_kernels = first.shape[axis], target.has_algorithms and not target.is_block
    # Exchanges that are written out fuse with their neighbours, and need no loop.
    is_written_out = length <= (_WRITTEN_OUT if has_kernels else host.WRITTEN_OUT)
    if is_written_out and all(x.itemsize <= 4 for x in operands[:num_keys]):
        has_kernels = False
    elif target.is_block or (length > LONGEST_ROW if has_kernels else first.size <= _TINY):
        return by_network(operands, axis, num_keys)
    elif not has_kernels and host.sorts_directly(operands, axis, num_keys):
        return host.sort(operands, axis, num_keys)
    are_positions = [trace.counted_axis(x) == axis for x in others]
    # One payload is quicker carried along than gathered afterwards.
    if has_kernels and num_keys == 1 and length > _largest_tile(first) and are_positions == [False]:
        return _by_radix(target, first, others, axis)
    order = None
    # Each sort is stable, so the least significant key goes first.
    for key in reversed(operands[:num_keys]):
        key = key if order is None else take_along(key, order, axis)
        if has_kernels and length > _largest_tile(key):
            key, order = _by_radix(target, key, [] if order is None else [order], axis)
        else:
            step = (_order_of_short_rows if has_kernels else host.order)(key, axis)
            key, order = take_along(key, step, axis), step if order is None else take_along(order, step, axis)
    assert order is not None
    moved = zip(others, are_positions)
    return [key, *[convert(order, x.dtype) if is_order else take_along(x, order, axis) for x, is_order in moved]]


def _largest_tile(*arrays: Array) -> int:
    return _TILE_BYTES // max(4, *[x.itemsize for x in arrays])


def _order_of_short_rows(keys: Array, axis: int) -> Array:
    if keys.shape[axis] > _LANES_LENGTH:
        return from_rows(order_in_block_p.bind(as_rows(keys, axis)), keys, axis)
    shape = math.prod(keys.shape[:axis]), keys.shape[axis], math.prod(keys.shape[axis + 1 :])
    return reshape(order_in_lanes_p.bind(reshape(keys, shape)), keys.shape)


def _by_radix(target: Target, keys: Array, payload: Sequence[Array], axis: int) -> list[Array]:
    """The sorted keys, and with them the one array of `payload`, or if there is none their positions."""
    tile, length = _largest_tile(keys, *payload), keys.shape[axis]
    # Smaller tiles spread a small sort over more of the card.
    while tile > _SMALLEST_TILE and 4 * keys.size < tile * target.busy_rows and 2 * length <= tile * _FEW_TILES:
        tile //= 2
    if not target.any_size:  # Equal tiles leave fewer threads idle in the last of a row.
        tile = round_up(ceil_div(length, ceil_div(length, tile)), 2 * DIGITS)
    summed = length > tile * _FEW_TILES
    rows = [as_rows(x, axis) for x in (keys, *payload)]
    for shift in range(0, 8 * keys.itemsize, 8):
        counts = count_digits_p.bind(rows[0], tile=tile, shift=shift)
        operands = rows[0], cumsum(counts, 1) if summed else counts, *rows[1:]
        rows = move_by_digit_p.bind(*operands, tile=tile, shift=shift, summed=summed, gives=("keys", "payload"))
    return [from_rows(x, keys, axis) for x in rows]
