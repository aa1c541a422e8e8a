"""Device memory, cached once it has been allocated.

All of a card's work runs in order on one stream, so memory can be handed out again the moment that its last
reference dies, although kernels that use it may still be queued. Collectives have another stream, but
the first waits for them before a call ends.
"""

from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from typing import TYPE_CHECKING

from ofx.compiler.planning.plan import ALIGNMENT

if TYPE_CHECKING:
    from ofx.backends.gpu.runtime.context import Context


class Memory:
    """An allocation, which returns to its pool with its last reference."""

    __slots__ = ("address", "pool", "viewed")

    address: int
    pool: "Pool"
    viewed: bool

    def view(self) -> "Memory":
        """This memory for a second array. Donating either array then leaves it alone."""
        self.viewed = True
        return self

    def __del__(self, push: Callable[[list[int], int], None] = heappush) -> None:
        push(self.pool.free, self.address)


class Pool:
    """The allocations of one size.

    It gives out the lowest free address, so that a training loop settles on a few sets of addresses, for which
    graphs can be kept. Memory comes back without a lock: a heap operation on integers is atomic.
    """

    __slots__ = ("context", "free", "nbytes")

    def __init__(self, context: "Context", nbytes: int) -> None:
        self.context = context
        self.nbytes = nbytes
        self.free: list[int] = []

    def take(self) -> Memory:
        address = heappop(self.free) if self.free else self.context.allocate(self.nbytes)
        memory = Memory()
        memory.address, memory.pool, memory.viewed = address, self, False
        return memory


def take_each(pools: Iterable[Pool]) -> list[Memory]:
    """Memory from each of `pools`. An optimizer step takes hundreds, so this calls no Python function for each."""
    taken: list[Memory] = []
    for pool in pools:
        try:
            address = heappop(pool.free) if pool.free else pool.context.allocate(pool.nbytes)
        except MemoryError:
            memory = taken = None  # type: ignore[assignment]  # A notebook keeps the traceback, and with it this frame.
            raise
        memory = Memory()
        memory.address, memory.pool, memory.viewed = address, pool, False
        taken.append(memory)
    return taken


def size_class(nbytes: int) -> int:
    """`nbytes` rounded up, to one of sixteen sizes for each power of two so that similar requests share memory."""
    granule = max(1 << nbytes.bit_length() >> 5, ALIGNMENT)
    return max(-(-nbytes // granule), 1) * granule
