"""A compiled module loaded onto a card, ready to be called."""

import ctypes
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ofx.backends.gpu.codegen.entry import CANCEL_FLAG, KernelLaunch
from ofx.backends.gpu.codegen.gates import GATE, INNER_GATES, REPORT
from ofx.backends.gpu.compiled_module import CompiledModule
from ofx.backends.gpu.driver import TENSOR_MAP_BYTES, Grid, Stream
from ofx.backends.gpu.gating import GatedBranch, GatedCopy, GatedWhile
from ofx.backends.gpu.machines import machine_of
from ofx.backends.gpu.runtime.branches import Extent, Footprint
from ofx.backends.gpu.runtime.context import Context
from ofx.backends.gpu.runtime.control_flow import CountedLoop, GatedLoop, Pace, WaitingBranch, WaitingLoop
from ofx.backends.gpu.runtime.memory import Memory, take_each
from ofx.backends.gpu.runtime.replay import Addresses, Pointer, Work, with_graphs
from ofx.compiler import estimates
from ofx.compiler.planning.plan import Branch, Buffer, Copy, Product, Repeat, Routine, While, walk
from ofx.core.runtime.backend import Executable
from ofx.core.runtime.memory import note_started, out_of_memory

_FIXED = -1
# Stands for the memory that all of the library's products share.
_WORKSPACE = Extent(_FIXED, 0, 1)
# A counted loop is unrolled into graphs of about this many launches.
_GRAPH_LAUNCHES = 256
# A call that uses this much memory keeps the card busy for much longer than it takes to queue.
_HEAVY_BYTES = 2**28
# Wraps the work of a step that computes.
Wrapper = Callable[[Any, list[Work]], list[Work]]
# Buffers that lie at some offset in memory of the linker's own: the counters of enclosing loops, and gates.
Placed = dict[Buffer, tuple[Memory, int]]


class LoadedModule:
    """A compiled module on one card: where its buffers are, and the memory that each call needs.

    A call that `has_long_loops` must not return before they end, and must cancel them if it raises. So a cancelled
    kernel never leaves an array behind. Unless the card works `alone`, nothing here waits just to hold the host back.
    """

    def __init__(self, compiled: CompiledModule, context: Context, *, alone: bool = True) -> None:
        plan, self.compiled, self.context, self.alone = compiled.plan, compiled, context, alone
        self.has_long_loops = any(isinstance(s, KernelLaunch) and CANCEL_FLAG in s.buffers for s in walk(plan.steps))
        self._donations = [(*pair, plan.argument_bytes[pair[1]]) for pair in sorted(plan.donations)]
        reused = dict(plan.donations)
        fresh = [nbytes for result, nbytes in enumerate(plan.result_bytes) if result not in reused]
        self._has_arena = plan.arena_bytes > 0
        self._pools = [context.pool(nbytes) for nbytes in fresh + [plan.arena_bytes] * self._has_arena]

    def link(self, parts: Sequence[Sequence[Any]], wrap: Wrapper | None = None) -> list[list[Work]]:
        """The work for each list of steps."""
        linker = _Linker(self, wrap)
        with self.context as context:
            # An array that can never fit is the fault to report, not the huge grid that would fill it.
            largest = max((pool.nbytes for pool in self._pools), default=0)
            if largest >= _HEAVY_BYTES and largest > context.driver.memory_size():
                context.release_cache()
                raise out_of_memory(context.device, largest)
            return [with_graphs(context, linker.link(steps, {})) for steps in parts]

    def locate(self, buffer: Buffer, offset: int = 0) -> Pointer:
        arguments, results = len(self.compiled.plan.argument_bytes), len(self.compiled.plan.result_bytes)
        if buffer == CANCEL_FLAG:
            return _FIXED, self.context.cancel_address
        if buffer == GATE:  # Where the host does the waiting after all.
            return _FIXED, self.context.open_gate.address
        if buffer == REPORT:
            return _FIXED, self.context.report_address
        if buffer.space == "arena":
            return arguments + results, buffer.place + offset
        return buffer.place + arguments * (buffer.space == "result"), offset

    def prepare(self, arguments: Sequence[Memory]) -> tuple[list[Memory], Memory | None, Addresses]:
        """The results, the arena, which must be held until all the work is queued, and every address."""
        results = take_each(self._pools)
        arena = results.pop() if self._has_arena else None
        if self._donations:
            arguments = self._donate(arguments, results)
        addresses = [memory.address for memory in (*arguments, *results)]
        addresses += (arena.address if arena else 0, 0)
        return results, arena, addresses

    def _donate(self, arguments: Sequence[Memory], results: list[Memory]) -> tuple[Memory, ...]:
        """Puts donated memory among `results`, after copying any that another array, or another argument, can see."""
        context, private, uses = self.context, list(arguments), Counter(arguments)
        for result, position, nbytes in self._donations:
            given = arguments[position]
            if given.viewed or uses[given] > 1:
                private[position] = context.pool(nbytes).take()
                context.driver.copy_on_device(private[position].address, given.address, nbytes, context.stream)
            results.insert(result, private[position])
        return tuple(private)


class GpuExecutable(LoadedModule):
    """Takes the memory of each argument, queues the plan's steps and returns the memory of each result."""

    def __init__(self, compiled: CompiledModule, context: Context) -> None:
        super().__init__(compiled, context)
        [self._works] = self.link([compiled.plan.steps])
        if compiled.plan.peak_bytes >= _HEAVY_BYTES:
            self._works.append(Pace(context))

    def __call__(self, *arguments: Memory) -> list[Memory]:
        context = self.context
        with context.lock:
            context.driver.activate(context.ordinal)
            results, _arena, addresses = self.prepare(arguments)
            try:
                for work in self._works:
                    work.run(addresses, context.stream)
            except BaseException as error:
                context.cancel()
                note_started(error)
                raise
            finally:
                context.busy = True
        return results


def executable_for(compiled: CompiledModule, context: Context) -> Executable:
    """Most eager operations are one plain launch, and spend most of their time on the host. Those take a short way."""
    plan = compiled.plan
    launch = plan.steps[0] if len(plan.steps) == 1 else None
    is_light = not (plan.arena_bytes or plan.donations) and plan.peak_bytes < _HEAVY_BYTES
    if not (is_light and isinstance(launch, KernelLaunch)) or launch.takes_table or launch.tensor_maps:
        return GpuExecutable(compiled, context)
    if CANCEL_FLAG in launch.buffers or len(plan.result_bytes) != 1:
        return GpuExecutable(compiled, context)
    with context:
        launcher = _Launcher(context, launch, compiled.binaries[launch.name].code)
    pool, words, start = context.pool(plan.result_bytes[0]), launcher.words, launcher.start
    reads = [(slot, buffer.place) for slot, buffer in enumerate(launch.buffers) if buffer.space == "argument"]
    [written] = [slot for slot, buffer in enumerate(launch.buffers) if buffer.space == "result"]

    def execute(*arguments: Memory) -> list[Memory]:
        with context.lock:
            context.driver.activate(context.ordinal)
            for slot, place in reads:
                words[slot] = arguments[place].address
            result = pool.take()
            words[written], context.busy = result.address, True
            start(context.stream)
        return [result]

    return execute


class _Linker:
    """Turns steps into work. Work that is wrapped, to be timed, runs only if it is needed."""

    def __init__(self, loaded: LoadedModule, wrap: Wrapper | None) -> None:
        self._alone, self._wrap = loaded.alone, wrap
        self.compiled, self.context, self._locate = loaded.compiled, loaded.context, loaded.locate
        self._launchers: dict[tuple[Any, ...], _Launcher] = {}
        self._gates: dict[int, Memory] = {}
        self._machine = machine_of(self.context.card.hardware, matrix_cores=True)

    def link(self, steps: Sequence[Any], placed: Placed) -> list[Work]:
        context = self.context
        works: list[Work] = []
        for step in steps:
            first = len(works)
            match step:
                case KernelLaunch():
                    kernel = self._kernel(step, placed)
                    works.append(_Long(context, kernel, self._alone) if CANCEL_FLAG in step.buffers else kernel)
                case Product():
                    works.append(self._product(step))
                case Routine():
                    from ofx.backends.gpu.runtime import routines

                    works += routines.link(step, context, self._locate)
                case GatedCopy() if GATE in placed:
                    works.append(self._kernel(step.launch, placed))
                case Copy():
                    ends = [self._locate(step.destination), self._locate(step.source)]
                    seconds = estimates.of_step(self._machine, step)
                    footprint = self._footprint([step.source], [step.destination], seconds)
                    works.append(_Call(context.driver.copy_on_device, ends, footprint, step.source.nbytes))
                case Repeat():
                    works += self._link_repeat(step, placed)
                case GatedWhile() if not self._wrap:
                    works.append(self._link_gated_loop(step, placed))
                case GatedBranch() if not self._wrap:
                    gates = self._gates_of(step, len(step.branches))
                    works.append(self._kernel(step.latch, {**placed, INNER_GATES: (gates, 0)}))
                    for number, branch in enumerate(step.branches):
                        works += self.link(branch, {**placed, GATE: (gates, number)})
                case While():
                    body = with_graphs(context, self.link(step.body, placed))
                    works.append(WaitingLoop(context, self._locate(step.flag), body))
                case Branch():
                    branches = [with_graphs(context, self.link(branch, placed)) for branch in step.branches]
                    works.append(WaitingBranch(context, self._locate(step.index), branches))
            if self._wrap and isinstance(step, KernelLaunch | Product | Routine):
                works[first:] = self._wrap(step, works[first:])
        return works

    def _kernel(self, launch: KernelLaunch, placed: Placed) -> "_Kernel":
        held = [placed[buffer][0] for buffer in launch.buffers if buffer in placed]
        pointers = [
            (_FIXED, placed[buffer][0].address + placed[buffer][1]) if buffer in placed else self._locate(buffer)
            for buffer in launch.buffers
        ]
        # What is placed is written only by work that runs alone.
        reads = [buffer for buffer in launch.buffers if buffer not in placed]
        footprint = None if launch.written is None else self._footprint(reads, launch.written, launch.seconds)
        return _Kernel(self._launcher(launch), pointers, held, footprint)

    def _product(self, product: Product) -> Work:
        blas, sides = self.context.blas, (product.left, product.right)
        operands = [self._locate(side.buffer, side.offset * product.dtype.itemsize) for side in sides]
        seconds = estimates.of_step(self._machine, product)
        footprint = self._footprint([side.buffer for side in sides], [product.result], seconds)
        footprint = footprint._replace(writes=footprint.writes + (_WORKSPACE,) * blas.needs_workspace(product))
        return _Call(blas.prepare(product), [self._locate(product.result), *operands], footprint)

    def _footprint(self, reads: Iterable[Buffer], writes: Iterable[Buffer], seconds: float) -> Footprint:
        def extent(buffer: Buffer) -> Extent:
            place, start = self._locate(buffer)
            return Extent(place, start, start + buffer.nbytes)

        return Footprint(tuple(map(extent, reads)), tuple(map(extent, writes)), seconds)

    def _gates_of(self, step: GatedWhile | GatedBranch, count: int) -> Memory:
        """The copies of a step in an unrolled loop share theirs."""
        if id(step) not in self._gates:
            self._gates[id(step)] = self.context.pool(count).take()
        return self._gates[id(step)]

    def _link_gated_loop(self, loop: GatedWhile, placed: Placed) -> Work:
        gate = self._gates_of(loop, 1), 0
        body = self.link(loop.body, {**placed, GATE: gate})
        # A write to the host's memory is slow, so only a batch's last latch makes it.
        latch = self._kernel(loop.latch, {INNER_GATES: gate, REPORT: gate})
        last = self._kernel(loop.latch, {INNER_GATES: gate})
        return GatedLoop(self.context, latch, [*[*body, latch] * (loop.batch - 1), *body, last])

    def _launcher(self, launch: KernelLaunch) -> "_Launcher":
        key = launch.name, launch.blocks, launch.numbers, launch.tensor_maps, launch.starts_early
        if key not in self._launchers:
            self._launchers[key] = _Launcher(self.context, launch, self.compiled.binaries[launch.name].code)
        return self._launchers[key]

    def _link_repeat(self, loop: Repeat, placed: Placed) -> list[Work]:
        """Unrolls the loop. Each copy of its body reads its own element of a table of iteration numbers."""
        table = self.context.upload(np.arange(_GRAPH_LAUNCHES, dtype=np.int32))
        first = self.link(loop.body, {**placed, loop.counter: (table, 0)})
        if not first or loop.count <= 0:
            return []
        capturable = all(work.capturable for work in first)
        copies = min(max(_GRAPH_LAUNCHES // len(first), 1), loop.count) if capturable else 1
        works = list(first)
        for copy in range(1, copies):
            works += self.link(loop.body, {**placed, loop.counter: (table, 4 * copy)})
        if copies == loop.count:
            return works
        return [CountedLoop(self.context, loop.count, copies, table, works, self._alone)]


class _Launcher:
    """A kernel, with a buffer for its arguments that is filled in before each launch."""

    def __init__(self, context: Context, launch: KernelLaunch, code: bytes) -> None:
        self.context, self.takes_table = context, launch.takes_table
        count, self.tensor_maps = len(launch.buffers) + len(launch.numbers), launch.tensor_maps
        self.words = (ctypes.c_int64 * (count + len(launch.tensor_maps) * TENSOR_MAP_BYTES // 8))()
        self.words[len(launch.buffers) : count] = list(launch.numbers)
        self._maps = ctypes.addressof(self.words) + 8 * count
        self.fill = struct.Struct(f"{len(launch.buffers)}Q").pack_into
        self.arguments = (ctypes.c_int64 * 1)() if launch.takes_table else self.words
        grid = Grid(launch.blocks, launch.threads, launch.dynamic_shared_bytes, launch.starts_early)
        self.start = context.launcher(code, launch.name, grid, self.arguments)

    def fill_maps(self) -> None:
        encoded = b"".join(self.context.driver.encode(each, self.words[each.slot]) for each in self.tensor_maps)
        ctypes.memmove(self._maps, encoded, len(encoded))


class _Kernel(Work):
    def __init__(
        self, launcher: _Launcher, pointers: Sequence[Pointer], held: Sequence[Memory], footprint: Footprint | None
    ) -> None:
        self._launcher, self._pointers, self._held, self.footprint = launcher, pointers, held, footprint
        self.places = frozenset(place for place, _ in pointers)

    def run(self, addresses: Addresses, stream: Stream) -> Memory | None:
        launcher, table = self._launcher, None
        launcher.fill(launcher.words, 0, *[addresses[place] + offset for place, offset in self._pointers])
        if launcher.tensor_maps:
            launcher.fill_maps()
        if launcher.takes_table:
            table = launcher.context.upload(np.asarray(launcher.words))
            launcher.arguments[0] = table.address
        launcher.start(stream)
        return table


class _Long(Work):
    """A kernel with a long loop. Loading code or allocating behind it would block where Ctrl-C is not heard."""

    capturable = False

    def __init__(self, context: Context, kernel: Work, waits: bool) -> None:
        self._context, self._kernel, self._waits = context, kernel, waits

    def run(self, addresses: Addresses, stream: Stream) -> None:
        self._context.resume()
        self._kernel.run(addresses, stream)
        if self._waits:
            self._context.wait()


class _Call(Work):
    """A driver function that takes addresses, then `extras` and a stream."""

    def __init__(self, function: Any, pointers: Sequence[Pointer], footprint: Footprint, *extras: int) -> None:
        self._function, self._pointers, self._extras, self.footprint = function, pointers, extras, footprint
        self.places = frozenset(place for place, _ in pointers)

    def run(self, addresses: Addresses, stream: Stream) -> None:
        self._function(*[addresses[place] + offset for place, offset in self._pointers], *self._extras, stream)
