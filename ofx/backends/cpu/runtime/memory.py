"""Host memory for results and arenas.

The page faults of a fresh block cost as much as the kernel that fills it, so large blocks are recycled.
Every array in a block has one `owner` array as its base, and the block is free once that has died.
"""

import contextlib
import gc
import itertools
import math
import mmap
import os
import sys
import weakref
from pathlib import Path

import numpy as np

from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import Shape
from ofx.core.runtime import devices
from ofx.core.runtime.backend import MemoryUse
from ofx.core.runtime.memory import out_of_memory

# Below this, malloc recycles well enough.
POOLED_BYTES = 2**15
_TYPICAL_CACHE, _MOST_CACHE = 2**21, 2**23
_HUGE_PAGE = 2**21
# Smaller blocks are mapped without counting the others first.
_WORTH_COUNTING = 2**22
# Arrays start at different places in a page, or those that a kernel walks in step would fight over cache sets.
_STARTS = range(0, 4096, 256)
_BYTE = np.dtype(np.uint8)


class BlockCache:
    """Keeps freed blocks, up to `limit` bytes, dropping first the sizes that were asked for longest ago.

    It refuses to hold more than `capacity` in all. The system would grant that, and kill the process on first use.
    It takes no lock, as a block may come back at any moment: each change is one atomic list or dict operation.
    """

    def __init__(self, limit: int, capacity: float = math.inf) -> None:
        self.limit, self.capacity = limit, capacity
        self._peak = 0
        self._free: dict[int, list[mmap.mmap]] = {}
        self._lent: dict[int, tuple[weakref.ref[np.ndarray], mmap.mmap]] = {}
        self._last_asked: dict[int, int] = {}
        self._clock = itertools.count()
        self._room = limit  # An estimate: `_trim` counts afresh.

    @property
    def free_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._free.copy().items())

    @property
    def lent_bytes(self) -> int:
        return sum(len(block) for _, block in self._lent.copy().values())

    def use(self) -> MemoryUse:
        lent, free = self.lent_bytes, self.free_bytes
        self._peak = max(self._peak, lent + free)
        return MemoryUse(lent + free, free, self._peak, int(min(self.capacity, sys.maxsize)))

    def release(self) -> int:
        held = self.free_bytes
        self._trim(0)
        return held

    def lend(self, nbytes: int) -> np.ndarray:
        """At least `nbytes` bytes, aligned to 256."""
        # Eight sizes for each power of two, so that similar requests share blocks.
        granule = 1 << max(nbytes.bit_length() - 4, 12)
        size = -(-nbytes // granule) * granule + _STARTS.stop
        self._last_asked[size] = now = next(self._clock)
        try:
            block: mmap.mmap | None = self._free[size].pop()
            self._room += size
        except (KeyError, IndexError):
            block = None
        if block is None:  # Outside the handler, or a MemoryError would be shown below the KeyError.
            block = self._map_or_refuse(size, nbytes)
        owner = np.ndarray(nbytes, _BYTE, block, _STARTS[now * 5 % len(_STARTS)])
        watch = weakref.ref(owner, self._take_back)
        self._lent[id(watch)] = watch, block
        return owner

    def _take_back(self, watch: "weakref.ref[np.ndarray]") -> None:
        block = self._lent.pop(id(watch))[1]
        if len(block) <= self.limit:
            self._free.setdefault(len(block), []).append(block)
            self._room -= len(block)
            if self._room < 0:
                self._trim(self.limit)

    def _trim(self, limit: int) -> None:
        excess = self.free_bytes - limit
        for size in sorted(self._free.copy(), key=self._last_asked.__getitem__):
            with contextlib.suppress(IndexError):
                while excess > 0:
                    excess -= len(self._free[size].pop())
        self._room = self.limit - self.free_bytes

    def _map_or_refuse(self, size: int, nbytes: int) -> mmap.mmap:
        if (block := self._map(size)) is None:
            gc.collect()
            self.release()
            if (block := self._map(size)) is None:
                raise out_of_memory(devices.host(), nbytes)
        return block

    def _map(self, size: int) -> mmap.mmap | None:
        total = size + self.use().reserved if size >= _WORTH_COUNTING else size
        if total > self.capacity:
            return None
        try:
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            return None
        self._peak = max(self._peak, total)
        if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                block.madvise(mmap.MADV_HUGEPAGE)
        return block


def capacity() -> int:
    """The machine's memory and swap, or the container's limit if that is less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, IndexError):
        sizes[0] += 1024 * int(Path("/proc/meminfo").read_text().partition("SwapTotal:")[2].split()[0])
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(file).read_text()))
    return min(sizes)


def cache_share() -> int:
    """The bytes of the second- and third-level caches that a thread can count on."""

    def share(cache: Path) -> int:
        sharers = int((cache / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count()
        return 1024 * int((cache / "size").read_text().strip().removesuffix("K")) // sharers

    with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
        caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index[23]")
        # A virtual machine sees the whole of a cache that it shares with others.
        return min(sum(map(share, caches)), _MOST_CACHE) or _TYPICAL_CACHE
    return _TYPICAL_CACHE


blocks = BlockCache(capacity() // 8, capacity())


def empty(shape: Shape, dtype: DType) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    return np.empty(shape, dtype) if nbytes < POOLED_BYTES else np.ndarray(shape, dtype, blocks.lend(nbytes))


def copy_of(value: np.ndarray) -> np.ndarray:
    """A dense, writable copy."""
    if value.nbytes < POOLED_BYTES:
        return np.array(value, order="C")
    copy = empty(value.shape, value.dtype)
    copy[...] = value
    return copy


def _count_views(array: np.ndarray) -> int:
    return sys.getrefcount(array.base)


_ONE_VIEW = _count_views(np.empty(1).view())


def is_only_view(array: np.ndarray) -> bool:
    """Whether `array` lies in a block of ours that no other NumPy array can see."""
    in_block = type(array.base) is np.ndarray and type(array.base.base) is mmap.mmap
    return in_block and array.flags.carray and _count_views(array) == _ONE_VIEW
