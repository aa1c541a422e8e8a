"""The schedule of a kernel without passes: each thread takes a few points, its lanes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ofx.backends.gpu.codegen import access, effort
from ofx.backends.gpu.codegen.access import Access
from ofx.backends.gpu.codegen.effort import Effort, Grid
from ofx.backends.gpu.codegen.substitution import Substitution, within
from ofx.backends.gpu.codegen.writer import Procedure, Writer
from ofx.backends.gpu.driver import Hardware
from ofx.compiler.estimates import bytes_moved
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import ZERO, Axis, Digit, unflatten
from ofx.core.ir.scalar import InRange, Load
from ofx.kernel.loop_ir import Kernel, Loop, Store, spread
from ofx.kernel.sizes import ceil_div

THREADS = 256
# Below this many points a kernel waits on latency, not bandwidth, and one lane compiles soonest.
_FEW_POINTS = 2**16


class _Layout(NamedTuple):
    """Which points each of `threads` takes."""

    thread: Axis
    threads: int
    rewrite: Substitution
    # In patches: how many threads on there is one with the same places along the innermost axis.
    period: int | None = None


def schedule_flat(kernel: Kernel, hardware: Hardware, threads: int | None, any_size: bool) -> Procedure:
    (thread, count, rewrite, _), seconds = choose_layout(kernel, hardware, any_size)
    threads = threads or (THREADS if any_size else _block_size(count, hardware))
    writer = Writer(kernel, rewrite.lane, hardware, any_size)
    writer.bind_axis(thread, "thread", f"({writer.index})block * {threads} + threadIdx.x")
    if any_size or count % threads:
        writer.line(f"if (thread >= {writer.number(count)}) return;")
    for loop in kernel.loops:
        writer.value(rewrite(loop))
    writer.store_all(map(rewrite, kernel.stores))
    return writer.finish("loop" if kernel.loops else "map", ceil_div(count, threads), threads, seconds=seconds)


def _block_size(count: int, hardware: Hardware) -> int:
    """Smaller blocks spread a small kernel over more processors."""
    return THREADS if count >= THREADS * hardware.processors else 64


def choose_layout(kernel: Kernel, hardware: Hardware, any_size: bool) -> tuple[_Layout, float | None]:
    """The quickest layout, with its estimate if there was a choice."""
    found = list(layouts(kernel, hardware, any_size))
    return effort.choose(hardware, found, partial(grid, kernel, hardware)) if found[1:] else (found[0], None)


def grid(kernel: Kernel, hardware: Hardware, layout: _Layout) -> Grid:
    """What the cost model needs to know of `kernel` in `layout`. Only its addresses are rewritten."""
    thread, count, rewrite, _ = layout
    lane, threads = rewrite.lane, _block_size(count, hardware)
    loads = [Load(x.dtype, x.slot, rewrite(x.offset), x.guard) for x in kernel.nodes if isinstance(x, Load)]
    stores = [Store(x.slot, rewrite(x.offset), x.value, x.guard, None) for x in kernel.stores]
    middle = count // 2 // THREADS * THREADS + np.arange(hardware.wavefront)
    accessing = effort.Addresses({thread: middle}).accessing([*loads, *stores], lane)
    varying = {axis for axis in kernel.rows if lane in rewrite(axis.as_index()).axes}
    shared, own = ([x for x in kernel.nodes if varying.isdisjoint(x.axes) == side] for side in (True, False))
    computing = effort.computing(own).times(lane.extent)
    work = effort.total([accessing, computing, effort.computing(shared), Effort(loads=effort.depth(loads))])
    words = sum(max(x.dtype.itemsize * lane.extent // 4, 1) if lane in x.offset.axes else 1 for x in loads)
    return Grid(ceil_div(count, threads), threads, work, bytes_moved(kernel.nodes), work.operations, words)


def layouts(kernel: Kernel, hardware: Hardware, any_size: bool) -> Iterator[_Layout]:
    accesses = access.find_accesses(kernel.nodes)
    axes, points = access.in_memory_order(kernel.rows, accesses), kernel.row_count
    lane = Axis("lane", access.best_lanes(accesses, len(kernel.nodes)))
    atomic = next((store for store in kernel.stores if store.combine not in (None, "set")), None)
    vector_add = atomic and atomic.combine == "add" and atomic.value.dtype == dtypes.float32
    # With several updates for each point, lanes that are no vector would only crowd the registers.
    vector_add = vector_add and (len(kernel.stores) == 1 or 1 in map(kernel.stores[0].offset.stride, axes[-1:]))
    if (
        not axes
        or lane.extent == 1
        or (points < _FEW_POINTS and not any_size)
        or (atomic and not (vector_add and hardware.vector_atomics))
        or any(isinstance(node, Loop) for node in kernel.nodes)
    ):
        yield _adjacent(axes, points, Axis("lane", 1))
        return
    if atomic and not any_size and (window := _crossed_window(axes, atomic)):
        yield _tiled([*[axis for axis in axes if axis is not window], window], axes[-1], points, Axis("lane", 4))
        return
    across = _transposed_axis(axes, accesses)
    if any_size:
        yield _tiled(axes, across, points, lane) if across else _for_any_size(axes, points, lane, accesses)
        return
    for lanes in (Axis("lane", count) for count in (8, 4, 2) if count <= lane.extent):
        yield from _vector_layouts(axes, points, lanes, accesses)
        if across:
            yield _tiled(axes, across, points, lanes)
        yield _interleaved(axes, points, lanes)
    yield _adjacent(axes, points, Axis("lane", 1))


def _vector_layouts(axes: Sequence[Axis], points: int, lane: Axis, accesses: Sequence[Access]) -> Iterator[_Layout]:
    yield _adjacent(axes, points, lane)
    *outer, inner = axes
    start = access.line_start(accesses, inner)
    if (
        start is not None
        and inner.extent >= 4 * lane.extent
        and (inner.extent % lane.extent or start % lane.extent is not ZERO)
    ):
        # Lines of odd length, or cut out of longer ones: each starts at the vector that holds its first element.
        vectors = ceil_div(inner.extent + (start % lane.extent).high, lane.extent)
        thread = Axis("thread", points // inner.extent * vectors)
        indices = spread(thread.as_index() // vectors, outer)
        shift = Substitution(indices, lane)(start) % lane.extent
        along = thread.as_index() % vectors * lane.extent + lane.as_index() - shift
        inside = within(along, inner.extent, lane)
        yield _Layout(thread, thread.extent, Substitution({**indices, inner: along}, lane, inside, axes))


def _adjacent(axes: Sequence[Axis], points: int, lane: Axis, *, check_end: bool = False) -> _Layout:
    """A thread's lanes are neighbours."""
    count = ceil_div(points, lane.extent)
    thread = Axis("thread", max(count, 2))
    position = thread.as_index() * lane.extent + lane.as_index()
    inside = InRange(dtypes.bool_, position, points) if check_end or points % lane.extent else scalar.TRUE
    return _Layout(thread, count, Substitution(spread(position, axes), lane, inside, axes))


def _for_any_size(axes: Sequence[Axis], points: int, lane: Axis, accesses: Sequence[Access]) -> _Layout:
    """One of three layouts, so that few distinct sources serve every shape."""
    layout = _adjacent(axes, points, lane, check_end=True)
    offsets = [found.offset for found in layout.rewrite.accesses(accesses)]
    if not any(isinstance(atom, Digit) for offset in offsets for atom, _ in offset.terms):
        return layout
    whole_vectors = axes[-1].extent % lane.extent == 0 and points >= _FEW_POINTS
    return _adjacent(axes, points, lane if whole_vectors else Axis("lane", 1))


def _interleaved(axes: Sequence[Axis], points: int, lane: Axis) -> _Layout:
    """Neighbouring threads take neighbouring points, so that single loads coalesce, with several in flight."""
    thread = Axis("thread", ceil_div(points, THREADS * lane.extent) * THREADS)
    number = thread.as_index()
    position = (number // THREADS * lane.extent + lane.as_index()) * THREADS + number % THREADS
    inside = scalar.in_range(position, points)
    return _Layout(thread, thread.extent, Substitution(spread(position, axes), lane, inside, axes))


def _transposed_axis(axes: Sequence[Axis], accesses: Sequence[Access]) -> Axis | None:
    """An axis along which a large access is contiguous, although it is strided along the innermost."""
    inner = axes[-1]
    for found in accesses:
        strided = access.usual_stride(found.offset, inner) * found.itemsize >= access.SECTOR_BYTES
        if strided and inner.extent >= 16 and found.nbytes * 4 >= accesses[0].nbytes:
            for axis in axes[:-1]:
                if axis.extent >= 16 and access.usual_stride(found.offset, axis) == 1:
                    return axis
    return None


def _crossed_window(axes: Sequence[Axis], scatter: Store) -> Axis | None:
    """The axis along which a scatter adds whole vectors, if its updates lie along another."""
    wide = [axis for axis in axes[:-1] if axis.extent >= 16 and axis.extent % 4 == 0]
    return next((axis for axis in wide if scatter.offset.stride(axis) == 1), None) if axes[-1].extent >= 16 else None


def _tiled(axes: Sequence[Axis], across: Axis, points: int, lane: Axis) -> _Layout:
    """Each 32 threads take a patch that is whole sectors of memory both along the innermost axis and `across` it."""
    inner, others = axes[-1], [axis for axis in axes[:-1] if axis is not across]
    wide, tall = (4, 8) if lane.extent <= 4 else (2, 16)
    tiles = ceil_div(across.extent, 4 * tall), ceil_div(inner.extent, 2 * wide * lane.extent)
    shape = (points // (inner.extent * across.extent), *tiles, 4, 2, tall, wide)
    thread = Axis("thread", shape[0] * tiles[0] * tiles[1] * THREADS)
    rest, tile_y, tile_x, patch_y, patch_x, y, x = unflatten(thread.as_index(), shape)
    down = (tile_y * 4 + patch_y) * tall + y
    along = ((tile_x * 2 + patch_x) * wide + x) * lane.extent + lane.as_index()
    inside = scalar.all_of(scalar.in_range(down, across.extent), within(along, inner.extent, lane))
    indices = {**spread(rest, others), across: down, inner: along}
    return _Layout(thread, thread.extent, Substitution(indices, lane, inside, axes), 2 * tall * wide)
