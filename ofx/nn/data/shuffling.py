"""A shuffled order that is computed where it is needed, and so takes no memory however long it is."""

import numpy as np

_ROUNDS = 8


def round_keys(seed: int, epoch: int) -> np.ndarray:
    return np.random.SeedSequence(seed, spawn_key=(epoch,)).generate_state(_ROUNDS, np.uint64)


def shuffled(places: np.ndarray, length: int, keys: np.ndarray) -> np.ndarray:
    """The elements at `places` of a permutation of `range(length)`.

    A Feistel network permutes a power of four, and is applied again to whatever falls outside (cycle walking).
    """
    half = max(((length - 1).bit_length() + 1) // 2, 3)
    values, is_outside = places.astype(np.uint64), np.ones(len(places), bool)
    while is_outside.any():
        left, right = np.divmod(values[is_outside], 2**half)
        for key in keys:
            mixed = (right ^ key) * 0x9E3779B97F4A7C15
            left, right = right, left ^ ((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> 64 - half)
        values[is_outside] = left << half | right
        is_outside = values >= length
    return values.astype(np.int64)
