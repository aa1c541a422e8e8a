"""The schedule of a large scatter, which combines updates of one element before they reach memory.

Atomic updates of one address run one after another, so a few hot rows can take longer than all the rest. A thread
first combines neighbours in its run of updates, which serves sorted indices. Each block then has a direct-mapped cache
in shared memory, whose entries go to whichever elements come first, as hot ones are likely to. Updates that miss go to
memory, and so does the cache at the end.
"""

import itertools
import math
from typing import NamedTuple

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.access import alignment, find_accesses, in_memory_order
from ofx.backends.gpu.codegen.flat import choose_layout
from ofx.backends.gpu.codegen.writer import Procedure, Writer
from ofx.backends.gpu.driver import Hardware
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import Axis, Dynamic
from ofx.core.ir.interning import in_order
from ofx.kernel.loop_ir import Kernel, Loop, Store, identity
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.sizes import ceil_div, round_up

_THREADS, _RESIDENTS, _RUN = 256, 4, 4
# A cache's bytes: if it can hold the whole array, and otherwise. Then blocks are more, and share the work out evenly.
_WHOLE_BYTES, _PARTIAL_BYTES, _ROUNDS = 40 * 1024, 20 * 1024, 4
# A cache is worth having from this many updates on, and an entry for every few that a block makes.
_MANY_UPDATES, _UPDATES_PER_ENTRY = 2**17, 4


class _Update(NamedTuple):
    """The names of variables: whether to make it, the number of its vector in the array, and its values."""

    wanted: str
    key: str
    values: list[str]


def gains_from_a_cache(kernel: Kernel) -> bool:
    combines = any(store.combine not in (None, "set") for store in kernel.stores)
    is_plain = not kernel.needs_wide_indices and not any(isinstance(node, Loop) for node in in_order(kernel.stores))
    return combines and is_plain and kernel.row_count >= _MANY_UPDATES


def schedule_scatter(kernel: Kernel, hardware: Hardware) -> Procedure:
    (unit, count, rewrite, period), _ = choose_layout(kernel, hardware, False)
    writer = Writer(kernel, rewrite.lane, hardware, False)
    update, *_ = stores = list(map(rewrite, kernel.stores))
    assert update.combine
    dtype, lanes, type = update.value.dtype, rewrite.lane.extent, syntax.type_name(update.value.dtype)
    is_vector = all(alignment(x.offset, rewrite.lane, dtype.itemsize) == (lanes, 0) for x in stores)
    width = lanes if is_vector and not any(x.guard and rewrite.lane in x.guard.axes for x in stores) else 1
    across = period or _units_across(kernel, lanes)
    run = max(_RUN * width // lanes // len(stores), 1)
    runs = ceil_div(count, across * run) * across
    vectors, entry_bytes = max(x.offset.high for x in kernel.stores) // width + 1, width * dtype.itemsize + 4
    holds_all = vectors * entry_bytes <= _WHOLE_BYTES
    blocks = min((1 if holds_all else _ROUNDS) * _RESIDENTS * hardware.processors, ceil_div(runs, _THREADS))
    each = round_up(ceil_div(runs, blocks), period or 1)
    room = min(_PARTIAL_BYTES // entry_bytes, max(each * run * len(stores) * lanes // width // _UPDATES_PER_ENTRY, 1))
    entries = vectors if holds_all else 1 << room.bit_length() - 1

    # Adding -0.0 changes nothing, where adding 0.0 would change -0.0.
    is_float_sum = update.combine == "add" and dtypes.is_inexact(dtype)
    start = syntax.literal(scalar.const(-0.0, dtype) if is_float_sum else identity(update.combine, dtype))
    each_entry = f"u32 entry = threadIdx.x; entry < {entries}; entry += {_THREADS}"
    cached = [f"cache[{lane * entries} + entry]" for lane in range(width)]
    writer.line(f"{type}* const cache = ({type}*)scratch;")
    writer.line(f"u32* const owners = (u32*)(cache + {entries * width});")
    with writer.loop(each_entry, 1):
        writer.line(" ".join(["owners[entry] = ~0u;", *(f"{place} = {start};" for place in cached)]))
    writer.line("__syncthreads();")

    writer.line(f"const i32 stop = block < {runs // each} ? (block + 1) * {each} : {runs};")
    with writer.loop(f"i32 run = block * {each} + threadIdx.x; run < stop; run += {_THREADS}", 1):
        writer.line(f"const i32 first = (u32)run / {across} * {across * run} + (u32)run % {across};")
        # Loads do not move above an atomic instruction, so those of the whole run come first.
        steps = [_load(writer, stores, unit, step * across, count, width) for step in range(run)]
        updates = [x for each_store in zip(*steps) for loaded in each_store for x in loaded]
        for earlier, later in zip(updates, updates[1 if across == 1 else lanes // width :]):
            with writer.block(f"if ({earlier.wanted} && {later.wanted} && {earlier.key} == {later.key})"):
                writer.line(f"{earlier.wanted} = false;")
                for a, b in zip(earlier.values, later.values):
                    writer.line(f"{b} = {syntax.operation(update.combine, [a, b], dtype, dtype)};")
        for is_wanted, key, values in updates:
            with writer.block(f"if ({is_wanted})"):
                writer.line(f"const u32 entry = {key} % {entries};")
                with writer.block(f"if (claim(owners + entry, {key}))"):
                    for place, value in zip(cached, values):
                        writer.line(syntax.atomic(update.combine, f"&{place}", value, dtype))
                with writer.block("else"):
                    _to_memory(writer, update, key, values)

    writer.line("__syncthreads();")
    with writer.loop(each_entry, 1), writer.block("if (owners[entry] != ~0u)"):
        _to_memory(writer, update, "owners[entry]", cached)
    return writer.finish("scatter", blocks, _THREADS, entries * entry_bytes, _RESIDENTS)


def _units_across(kernel: Kernel, lanes: int) -> int:
    """How many threads' worth of points share one index, as the columns of a row do."""
    picks = [atom for atom, _ in kernel.stores[0].offset.terms if isinstance(atom, Dynamic)]
    axes = in_memory_order(kernel.rows, find_accesses(kernel.nodes))
    inner = itertools.takewhile(lambda axis: not any(axis in pick.axes for pick in picks), reversed(axes))
    points = math.prod(axis.extent for axis in inner)
    return points // math.gcd(points, lanes)


def _load(writer: Writer, stores: list[Store], unit: Axis, step: int, count: int, width: int) -> list[list[_Update]]:
    """For each of `stores`, the updates of the unit that is `step` after the first."""
    own, inside = Axis(f"unit{step}", unit.extent), f"first + {step} < {count}"
    writer.bind_axis(own, own.name, f"{inside} ? first + {step} : 0")
    return [_updates(writer, store, inside, width) for store in map(Rewriter({unit: own.as_index()}), stores)]


def _updates(writer: Writer, store: Store, inside: str, width: int) -> list[_Update]:
    offsets, values, guards = map(writer.lanes, (store.offset, store.value, store.guard or scalar.TRUE))
    updates = []
    for first in range(0, len(values), width):
        name = writer.name("")
        updates.append(_Update(f"wanted{name}", f"key{name}", [f"value{name}_{at}" for at in range(width)]))
        writer.line(f"bool wanted{name} = {inside} && {guards[first]};")
        writer.line(f"const u32 key{name} = (u32){offsets[first]} / {width};")
        for variable, value in zip(updates[-1].values, values[first:]):
            writer.line(f"{syntax.type_name(store.value.dtype)} {variable} = {value};")
    return updates


def _to_memory(writer: Writer, update: Store, key: str, values: list[str]) -> None:
    """Several values come only where one instruction adds them."""
    assert update.combine
    into = f"b{update.slot} + {key} * {len(values)}"
    if len(values) > 1:
        writer.line(syntax.atomic_vector(into, values))
    else:
        writer.line(syntax.atomic(update.combine, into, values[0], update.value.dtype))
