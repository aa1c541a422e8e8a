"""Describing a kernel with passes to the cost model, under each way of dealing it to threads."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ofx.backends.gpu.codegen import effort
from ofx.backends.gpu.codegen.effort import Effort, Grid
from ofx.backends.gpu.codegen.online import online_sums
from ofx.compiler.estimates import bytes_moved
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Load, Scalar
from ofx.kernel.loop_ir import Kernel, Pass, Store
from ofx.kernel.sizes import ceil_div

if TYPE_CHECKING:
    from ofx.backends.gpu.codegen.row_layout import Deal, Lifetime, RowLayout

# Memory gives so many bytes at a time. Blocks that each take a part of them need this much longer.
_BURST_BYTES, _PART_BURSTS = 64, 1.2


class _Step(NamedTuple):
    """One step of a pass: its work, the loads that it waits for in turn, and the bytes that it has read before."""

    effort: Effort
    reductions: int
    depth: int
    reread_bytes: int
    loaded_words: int


class RowEffort:
    def __init__(self, layout: "RowLayout") -> None:
        self.layout, self.kernel, self.lanes = layout, layout.kernel, layout.lane.extent
        self.totals = sum(len(each.totals) for each in layout.passes)
        self.nbytes = bytes_moved(self.kernel.nodes) + 4 * self.totals * self.kernel.splits * self.kernel.column_count
        nodes = in_order([*layout.passes, *map(layout.rewrite, self.kernel.stores)])
        self.once = [node for node in nodes if layout.column not in node.axes]
        streamed = [node for node in nodes if isinstance(node, Load) and layout.is_streamed(node)]
        self.itemsize = max((load.dtype.itemsize for load in streamed), default=_BURST_BYTES)
        self._steps: dict[tuple[object, ...], list[_Step]] = {}

    def grid(self, deal: "Deal") -> Grid:
        (team, threads, storage, kept), layout, lanes = deal, self.layout, self.lanes
        wavefront, down, in_registers = layout.hardware.wavefront, threads // team, storage == "registers"
        tiles = 1 if layout.reduces else ceil_div(layout.column_count, team)
        steps = ceil_div(layout.column_count, team * tiles)
        groups = self.kernel.splits if self.totals else ceil_div(layout.row_count, down)
        turns, rolled = ceil_div(layout.row_count, groups * down), unrolling(self.kernel, lanes)
        unroll = steps if in_registers else min(rolled, steps)
        # The threads of one wavefront that share a row.
        across = wavefront // min(down, wavefront) if layout.rows_first else min(team, wavefront)
        if (key := (across, *kept.items())) not in self._steps:
            self._steps[key] = self._measure(across, kept)
        *passes, ending = self._steps[key]

        parts = [ending.effort, Effort(loads=ending.depth / 2)]
        for each in passes:
            # A thread that has a whole row written out knows each of its columns beforehand.
            parts.append((each.effort._replace(digits=0) if team == 1 and in_registers else each.effort).times(steps))
            waits = ceil_div(steps, unroll) if layout.reduces else 1 / min(rolled, turns)
            waits = 1 if storage == "shared" and each is passes[0] else waits
            folds = each.reductions * (lanes if layout.rows_first else 1)
            exchanges = folds * (math.log2(across) + min(team // across - 1, 8) / 2)
            parts.append(
                Effort(loads=waits * each.depth, exchanges=exchanges, barriers=2 * (team > across and folds > 0))
            )
        if not in_registers:
            moves, totals = 2 * steps * (self.totals * down + len(kept)), steps * self.totals
            parts.append(Effort(requests=moves, lines=4 * moves, loads=totals * down, barriers=totals * (down - 1)))
        merging = self.totals * lanes * steps * in_registers * math.log2(down)
        merged = Effort(exchanges=merging, barriers=2 * steps * (merging > 0))
        run = down * lanes * self.itemsize if groups > 1 else _BURST_BYTES
        return Grid(
            blocks=groups * tiles,
            threads=threads,
            effort=effort.total([effort.total(parts).times(turns), merged]),
            nbytes=int(self.nbytes * (_PART_BURSTS if layout.rows_first and run < _BURST_BYTES else 1)),
            unrolled=unroll * max(each.effort.operations for each in passes),
            loading=unroll * max(each.loaded_words for each in passes),
            held=layout.held(kept) * steps * lanes * in_registers,
            shared_bytes=layout.kept_bytes(kept, team) if storage == "shared" else 0,
            reread_bytes=sum(each.reread_bytes for each in passes) * steps * threads,
        )

    def _measure(self, across: int, kept: Mapping[Scalar, "Lifetime"]) -> list[_Step]:
        """A step of each pass, and then the rest of a row's work."""
        layout, lane, wavefront = self.layout, self.layout.lane, self.layout.hardware.wavefront
        thread = np.arange(wavefront)
        x, y = divmod(thread, wavefront // across) if layout.rows_first else divmod(thread, across)[::-1]
        addresses = effort.Addresses({layout.row: layout.row_count // 2 // wavefront * wavefront + y, layout.column: x})
        found, seen = [], set[Node]()

        def step(nodes: Sequence[Node], reductions: int) -> _Step:
            accesses = [node for node in nodes if isinstance(node, Load | Store)]
            loads = [node for node in accesses if isinstance(node, Load) and layout.is_streamed(node)]
            nbytes = {load: load.dtype.itemsize * (self.lanes if lane in load.axes else 1) for load in loads}
            accessing = addresses.accessing(accesses, lane, returns=not layout.rows_first)
            work = effort.total([effort.computing(nodes, lane), accessing, Effort(additions=reductions * self.lanes)])
            reread = sum(each for load, each in nbytes.items() if load in seen)
            words = sum(ceil_div(each, 4) for each in nbytes.values())
            seen.update(loads)
            return _Step(work, reductions, effort.depth(loads), reread, words)

        for number, each in enumerate(layout.passes):
            ready = {value for value, life in kept.items() if life.first < number}
            if number and not kept and online_sums(layout.passes[number - 1], each):
                ready = {node for node in seen if isinstance(node, Load)}
            roots = [*roots_of(each), *[value for value, life in kept.items() if life.first == number]]
            nodes = in_order(roots, lambda node, ready=ready: layout.column not in node.axes or node in ready)  # type: ignore[misc]
            found.append(step([x for x in nodes if layout.column in x.axes and x not in ready], len(each.reductions)))
        return [*found, step(self.once, 0)]


def roots_of(each: Pass) -> list[Node]:
    return [*[reduce.value for reduce in each.reductions], *each.stores, *[total.value for total in each.totals]]


def unrolling(kernel: Kernel, lanes: int) -> int:
    """The steps of a rolled loop whose loads are in flight together."""
    operations = len(kernel.nodes) * lanes
    return 8 if operations < 30 else 4 if operations < 400 else 2 if operations < 1000 else 1
