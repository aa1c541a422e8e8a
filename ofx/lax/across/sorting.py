"""Sorting across devices: a bitonic network in which each comparison merges two devices' pieces."""

from collections.abc import Callable, Sequence

from ofx.core.sharding.factors import Shard
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement


def stages(count: int) -> list[int]:
    """For each stage, the bits in which partners' ranks differ. The lower rank always keeps the smaller half."""
    levels = range((count - 1).bit_length())
    return [bits for level in levels for bits in ((2 << level) - 1, *(1 << i for i in reversed(range(level))))]


def sort_across(
    shard: Shard, pieces: Sequence[Array], axis: int, num_keys: int, sort: Callable[..., list[Array]]
) -> list[Array]:
    start, rank, count, length = shard.start(axis), shard.rank(axis), shard.count(axis), pieces[0].shape[axis]
    assert start is not None
    # The network is not stable, so positions break ties. Padding goes last, whatever it holds.
    positions = movement.broadcasted_iota(start.dtype, pieces[0].shape, axis) + start
    is_padding = [positions >= shard.size(axis)] if shard.size(axis) % count else []
    keys = [*is_padding, *pieces[:num_keys], positions]
    rows = [*keys, *pieces[num_keys:]]
    for bits in stages(count):
        pairs = tuple((i, i ^ bits) for i in range(count) if i ^ bits < count)
        both = [movement.concatenate([x, shard.permute(x, axis, pairs)], axis) for x in rows]
        if len(pairs) < count:  # A device without a partner keeps its own, as if the other's were infinite.
            is_absent = (rank ^ bits >= count) & (movement.broadcasted_iota(start.dtype, both[0].shape, axis) >= length)
            _, *both = sort(is_absent, *both, axis=axis, num_keys=len(keys) + 1)
        else:
            both = sort(*both, axis=axis, num_keys=len(keys))
        halves = [movement.split(x, (length, length), axis) for x in both]
        rows = [basics.select(lax.lt(rank, rank ^ bits), *pair) for pair in halves]
    return [*rows[len(is_padding) : len(keys) - 1], *rows[len(keys) :]]
