"""The cost model of kernels without products: what a schedule asks of each wavefront, and how long that takes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ofx.backends.gpu.codegen.access import alignment
from ofx.backends.gpu.driver import Hardware
from ofx.backends.gpu.machines import machine_of
from ofx.backends.gpu.occupancy import occupancy
from ofx.compiler import cost
from ofx.compiler.cost import LINE_BYTES, SECTOR_BYTES, soft_maximum
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis, Digit, Dynamic, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Apply, InRange, Load, Position
from ofx.kernel.loop_ir import Store
from ofx.kernel.sizes import ceil_div

T = TypeVar("T")

# A processor's own cache with its shared memory, and its share of the card's cache.
_OWN_CACHE_BYTES, _CACHE_BYTES = 2**18, 2**18
# Spreads the positions that a gather reads.
_HASH = 2654435761


class Effort(NamedTuple):
    """What one wavefront does. Memory is counted in the units that the caches handle."""

    additions: float = 0
    # Operations that take many instructions, and the terms and digits of addresses.
    functions: float = 0
    divisions: float = 0
    addressing: float = 0
    digits: float = 0
    requests: float = 0
    lines: float = 0
    # Sectors: those that loads leave partly to a later step, or to another block, and that gathers and stores touch.
    wasted: float = 0
    strewn: float = 0
    gathered: float = 0
    stored: float = 0
    # What it waits for, one after another: memory, a value from another lane, and the rest of its block.
    loads: float = 0
    exchanges: float = 0
    barriers: float = 0

    @property
    def operations(self) -> float:
        return self.additions + self.functions + self.divisions + self.addressing + self.digits

    def times(self, count: float) -> "Effort":
        return Effort(*[each * count for each in self])


def total(efforts: Iterable[Effort]) -> Effort:
    return Effort(*map(sum, zip(*efforts)))


class Grid(NamedTuple):
    blocks: int
    threads: int
    effort: Effort
    # The bytes that must pass to or from memory.
    nbytes: int
    # What takes a thread's registers: the operations of its longest straight code, and words on their way or kept.
    unrolled: float
    loading: float
    held: float = 0
    # What a block keeps in shared memory, and what it reads a second time.
    shared_bytes: int = 0
    reread_bytes: float = 0


class Rates(NamedTuple):
    """The constants that are fitted to timings."""

    # In instructions.
    function: float = 0.61
    division: float = 9.0
    addressing: float = 0.38
    digit: float = 2.5
    request: float = 2.8
    exchange: float = 6.8
    start: float = 1.27
    # In a processor's cycles: for an instruction with it full and from one wavefront alone, and in the caches.
    issue: float = 0.25
    lone_issue: float = 2.4
    line: float = 0.54
    wasted: float = 0.0031
    strewn: float = 0.43
    gathered: float = 0.38
    stored: float = 0.912
    reread: float = 0.0016
    # Waits, in cycles.
    latency: float = 180.0
    exchange_latency: float = 23.0
    barrier: float = 57.0
    block: float = 600.0
    dispatch: float = 190.0
    # Registers: for any thread, for each word that it holds, and for the square root of the size of its code.
    registers: float = 12.0
    holding: float = 0.54
    unrolling: float = 1.4
    loading: float = 0.61
    # The share of the bandwidth that is reached, that of the last wave which is lost, and how well resources overlap.
    bandwidth_share: float = 1.17
    tail: float = 0.096
    straggling: float = 0.22
    last_wave: float = 0.63
    overlap: float = 2.4


RATES = Rates()


def choose(hardware: Hardware, options: Iterable[T], grid: Callable[[T], Grid]) -> tuple[T, float]:
    """The option with the least estimate, unless `hardware` asks for a later one, and that estimate."""
    ranked = sorted(((option, seconds(hardware, grid(option))) for option in options), key=lambda pair: pair[1])
    return ranked[min(hardware.rank, len(ranked) - 1)]


def seconds(hardware: Hardware, grid: Grid, rates: Rates = RATES) -> float:
    machine, e = machine_of(hardware, matrix_cores=False), grid.effort
    instructions = e.additions + e.functions * rates.function + e.divisions * rates.division + rates.start
    instructions += e.addressing * rates.addressing + e.digits * rates.digit + e.requests * rates.request
    instructions += e.exchanges * rates.exchange
    registers = min(registers_of(grid, rates), cost.REGISTERS // grid.threads, 255)
    each = grid.blocks / machine.processors
    room = min(max(occupancy(hardware, grid.threads, int(registers), grid.shared_bytes), 1), math.ceil(each))
    waves = ceil_div(grid.threads, hardware.wavefront)

    # What a block reads again has often left its processor's cache by then, and sometimes the card's.
    reread = grid.reread_bytes * room
    own_misses = reread / (reread + max(_OWN_CACHE_BYTES - room * grid.shared_bytes, 1))
    misses = reread**2 / (reread**2 + _CACHE_BYTES**2)
    caching = e.lines * rates.line + e.wasted * rates.wasted
    fetching = (
        waves * (e.strewn * rates.strewn + e.gathered * rates.gathered + e.stored * rates.stored)
        + grid.reread_bytes * own_misses * rates.reread
    )
    moving = (grid.nbytes / grid.blocks + grid.reread_bytes * misses) * machine.processors
    moving *= machine.clock / (machine.bandwidth * rates.bandwidth_share)
    issuing = waves * instructions * rates.issue * hardware.wavefront / 32
    alone = rates.block + instructions * rates.lone_issue + e.loads * rates.latency
    alone += e.exchanges * rates.exchange_latency + e.barriers * rates.barrier
    # A block keeps its place until its last wavefront ends, and a large one has few others to fill the gap.
    alone *= 1 + rates.straggling / room
    rounds = math.ceil(each)
    busy = rounds * soft_maximum(issuing, waves * caching, fetching, rates.dispatch, power=rates.overlap)
    waiting = alone * (max(rounds / room, 1) * (1 - rates.last_wave) + ceil_div(rounds, room) * rates.last_wave)
    cycles = soft_maximum(busy, each * moving, waiting, power=rates.overlap) + rates.tail * alone
    return machine.launch + cycles / machine.clock


def registers_of(grid: Grid, rates: Rates = RATES) -> float:
    return (
        rates.registers
        + grid.held * rates.holding
        + math.sqrt(grid.unrolled) * rates.unrolling
        + min(grid.loading, 96) * rates.loading
    )


def computing(nodes: Iterable[Node], lane: Axis | None = None) -> Effort:
    """The arithmetic among `nodes`, for each step of `lane` that it depends on. Addresses are left to `accessing`."""
    additions = functions = divisions = 0.0
    for node in nodes:
        count = lane.extent if lane and lane in node.axes else 1
        if isinstance(node, Apply):
            count *= 2 if node.dtype == dtypes.float64 else 1
            if node.operation in ("div", "rem", "sqrt"):
                divisions += count
            elif (each := cost.operation_cost(node.operation)) > 1:
                functions += count * each
            else:
                additions += count * (each if node.operation != "convert" else 0.5)
        elif isinstance(node, InRange):
            additions += count
    return Effort(additions, functions, divisions)


class Addresses:
    """Evaluates indices at the `positions` of one wavefront, in its first lane."""

    def __init__(self, positions: Mapping[Axis, np.ndarray]) -> None:
        self._values: dict[Node, np.ndarray | int] = {**positions}  # type: ignore[dict-item]
        self._varying = frozenset(positions)

    def accessing(self, accesses: Sequence[Load | Store], lane: Axis, *, returns: bool = True) -> Effort:
        """If the wavefront `returns`, it soon reads the rest of the sectors that it has touched."""
        efforts, offsets = [Effort()], [access.offset for access in accesses]
        for access in accesses:
            is_store, offset = isinstance(access, Store), access.offset
            itemsize = (access.value if isinstance(access, Store) else access).dtype.itemsize
            width, phase = alignment(offset, lane, itemsize)
            requests = ceil_div(lane.extent + phase, width) if lane in offset.axes else 1
            places = set((np.ravel(self._at(offset)) * itemsize).tolist())
            sectors = {place // SECTOR_BYTES for place in places}
            lines = len({sector * SECTOR_BYTES // LINE_BYTES for sector in sectors})
            gathers = any(isinstance(x, Dynamic) and self._is_gather(x) for x, _ in offset.terms)
            is_near = gathers and (offset.high - offset.low) * itemsize < _OWN_CACHE_BYTES // 2
            wasted = max(len(sectors) - len(places) * width * itemsize / SECTOR_BYTES, 0)
            kind = (
                "stored" if is_store else "gathered" if gathers and not is_near else "wasted" if returns else "strewn"
            )
            memory = {kind: len(sectors) if kind in ("stored", "gathered") else wasted}
            efforts.append(Effort(addressing=bool(access.guard), requests=1, lines=lines, **memory).times(requests))
        for node in in_order(offsets, lambda node: isinstance(node, Dynamic)):
            if isinstance(node, Digit):
                is_shift = node.divisor.bit_count() == (node.modulus or 1).bit_count() == 1
                efforts.append(Effort(digits=(lane.extent if lane in node.axes else 1) / (1 + 2 * is_shift)))
            elif isinstance(node, Index):
                is_alike = lane not in node.axes or node.stride(lane) is not None
                efforts.append(Effort(addressing=len(node.terms) * (1 if is_alike else lane.extent)))
        return total(efforts)

    def _is_gather(self, node: Dynamic) -> bool:
        return any(isinstance(x, Load) and not self._varying.isdisjoint(x.axes) for x in in_order([node.value]))

    def _at(self, root: Index) -> np.ndarray | int:
        values = self._values
        for node in in_order([root], lambda node: node in values or isinstance(node, Dynamic)):
            if node in values:
                continue
            if isinstance(node, Index):
                values[node] = sum((weight * values[atom] for atom, weight in node.terms), node.offset)
            elif isinstance(node, Digit):
                values[node] = values[node.number] // node.divisor % (node.modulus or 2**62)
            elif isinstance(node, Dynamic):
                nodes = in_order([node.value], lambda x: isinstance(x, Index))
                sources = [x for x in nodes if isinstance(x, Index)][:4]
                # What is loaded lands anywhere, but what is only counted from there stays in a row.
                counts = {x.index for x in nodes if isinstance(x, Position)}
                loaded = sum(self._at(x) for x in sources if x not in counts)
                counted = sum(self._at(x) for x in sources if x in counts)
                values[node] = ((loaded * _HASH >> 7 if self._is_gather(node) else loaded) + counted) % node.extent
            else:
                values[node] = 0
        return values[root]


def depth(loads: Sequence[Load]) -> int:
    """How many of `loads` must wait for one another: none, one, or a gather and its indices."""
    return max(
        (1 + any(isinstance(atom, Dynamic) and bool(atom.axes) for atom, _ in x.offset.terms) for x in loads), default=0
    )
