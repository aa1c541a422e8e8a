"""A plan as object code and a table of steps: all that the compile cache keeps of it."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ofx.backends.cpu import estimates
from ofx.backends.cpu.codegen import lapack, llvm, panel_blocking, products, thin_blocking
from ofx.backends.cpu.codegen.block_program import render_block_program
from ofx.backends.cpu.codegen.builder import Function, module
from ofx.backends.cpu.codegen.fourier import render_fourier
from ofx.backends.cpu.codegen.helpers import Rendered
from ofx.backends.cpu.codegen.lanes import SCRATCH_BYTES
from ofx.backends.cpu.codegen.objects import Objects
from ofx.backends.cpu.codegen.panels import render_panels
from ofx.backends.cpu.codegen.pieces import sweeps
from ofx.backends.cpu.codegen.render import render
from ofx.backends.cpu.codegen.running_sums import render_running_sums
from ofx.backends.cpu.codegen.small_matrices import render_small_matrices
from ofx.backends.cpu.codegen.spectra import render_spectra
from ofx.backends.cpu.codegen.steps import CANCEL_FLAG, PYTHON, WORKSPACE, Encoder, Job, Word, Work
from ofx.backends.cpu.codegen.thin import render_thin
from ofx.backends.cpu.codegen.triangular import render_solve
from ofx.backends.cpu.runtime.memory import POOLED_BYTES, cache_share, capacity
from ofx.backends.cpu.runtime.pool import thread_count
from ofx.compiler.estimates import bytes_moved
from ofx.compiler.planning.plan import (
    ALIGNMENT,
    Branch,
    Call,
    Launch,
    Plan,
    Product,
    Repeat,
    Routine,
    Step,
    While,
    bytes_touched,
    launch_sites,
)
from ofx.compiler.planning.reports import Arithmetic, compilation
from ofx.compiler.planning.routines import as_written, report
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.scalar import Load
from ofx.core.runtime.backend import Compilation, KernelReport
from ofx.kernel.loop_ir import Kernel, Nest, Store
from ofx.kernel.sizes import round_up
from ofx.kernel.tile_ir import BlockProgram, Contraction, OrderedDot

# A launch that moves more than this is taken to flush the caches.
_CACHED_BYTES = 20 * 2**20
# For each routine, the kernels that may take its place.
_RENDERERS: dict[str, list[Callable[[Routine], Rendered | None]]] = {
    "fourier_lines": [render_fourier],
    "running_sums": [render_running_sums],
    "potrf": [render_small_matrices],
    "getrf": [render_small_matrices],
    "trsm": [render_small_matrices, render_solve],
    "syevd": [render_spectra],
    "gesvd": [render_spectra],
}
_TYPICAL_ITERATIONS = 100
# Scratch memory that is worth doubling a chain's time to save, however much the machine has.
_DEAR_BYTES = 2**28


@cache
def target() -> Target:
    threads = thread_count()
    return Target(
        name=f"cpu: {llvm.host().name}, {threads} threads",
        product_dtypes=frozenset({dtypes.float32, dtypes.float64}),
        busy_rows=4 * threads,
        short_row=2**15,
        max_splits=4 * threads,
        max_total_columns=2**13,
        recompute_budget=12,
        transposes_before_windows=True,
        largest_intermediate=min(capacity() // 32, _DEAR_BYTES),
        cache_bytes=threads * cache_share(),
        thin_rows=48,
        vector_bytes=llvm.host().vector_bytes,
        threads=threads,
        tile_bytes=SCRATCH_BYTES,
    )


@dataclass(frozen=True)
class Part:
    """A `steps.Table` as arrays: what one native call runs."""

    frames: np.ndarray
    steps: np.ndarray
    functions: dict[str, list[int]]


@dataclass(frozen=True)
class CompiledModule:
    """The workspace holds the frames of the part that is running, and from `arena_start` the arena."""

    objects: tuple[bytes, ...]
    parts: tuple[Part, ...]
    # What the objects need of OpenBLAS, and the steps that are left to Python.
    symbols: frozenset[str]
    routines: tuple[Routine, ...]
    is_threaded: bool
    argument_count: int
    arena_start: int
    workspace_bytes: int
    donations: tuple[tuple[int, int], ...]


class _Kernels:
    """Renders each distinct kernel of a plan once, and gives its functions to `take`."""

    def __init__(self, plan: Plan, take: Callable[[str, Function], None]) -> None:
        self._take, self._numbers = take, itertools.count()
        self._routines: dict[Hashable, Work | None] = {}
        self._works: dict[Nest, list[Work]] = {}
        calls: dict[Nest, list[Call]] = defaultdict(list)
        runs: Counter[Nest] = Counter()
        for call, count in _calls(plan.steps, 1):
            calls[call.kernel].append(call)
            runs[call.kernel] += count
        uncached = _streams(plan)
        for kernel in calls:
            if isinstance(kernel, BlockProgram):
                code, cost = render_block_program(kernel, name := f"kernel{next(self._numbers)}")
                take(name, code)
                self._works[kernel] = [Work(name, (), kernel.block.extent, cost)]
                continue
            in_place = _any_in_place(kernel, calls[kernel])
            if isinstance(kernel, Contraction):
                self._works[kernel] = [self._contraction(kernel, runs[kernel], in_place)]
                continue
            assert isinstance(kernel, Kernel)
            streamed = frozenset.intersection(*[uncached.get(call, frozenset()) for call in calls[kernel]])
            self._works[kernel] = []
            for sweep in sweeps(kernel, runs[kernel]):
                name = self._named("kernel", render(sweep, in_place=in_place, streamed=streamed))
                finest = not any(each.serial_first for each in sweep.schedules)
                self._works[kernel].append(Work(name, (), sweep.units, sweep.cost, finest))

    def _named(self, kind: str, code: Function) -> str:
        self._take(name := f"{kind}{next(self._numbers)}", code)
        return name

    def _contraction(self, product: Contraction, runs: int, in_place: bool) -> Work:
        if thin_blocking.is_streamed(product, target()) and not isinstance(product.dots[0], OrderedDot):
            thin = thin_blocking.choose_blocking(product)
            name = self._named("product", render_thin(product, thin, in_place=in_place))
            return Work(name, (), thin.units, thin.cost)
        blocking = panel_blocking.choose_blocking(product, runs)
        name = self._named("product", render_panels(product, blocking, in_place=in_place))
        return Work(name, (), blocking.units, blocking.cost)

    def routine(self, step: Routine) -> Work | None:
        """A generated kernel for `step`, if there is one. Its frame is the operands and then the results."""
        if not (renderers := _RENDERERS.get(step.name)):
            return None
        if (key := (step.name, *[x.type for x in step.operands], *step.params.items())) not in self._routines:
            self._routines[key] = None
            if rendered := next(filter(None, (render(step) for render in renderers)), None):
                self._routines[key] = Work(self._named("kernel", rendered.code), (), rendered.units, rendered.cost)
        return self._routines[key]

    def works(self, call: Call) -> list[Work]:
        return [work._replace(frame=(*call.buffers, Word(CANCEL_FLAG, 0))) for work in self._works[call.kernel]]


def _calls(steps: Sequence[Step], count: int) -> Iterator[tuple[Call, int]]:
    """Each call, with a guess at how often it runs."""
    for step in steps:
        match step:
            case Launch():
                yield from ((call, count) for call in step.calls)
            case Repeat():
                yield from _calls(step.body, count * max(step.count, 1))
            case While():
                yield from _calls(step.body, count * _TYPICAL_ITERATIONS)
            case Branch():
                for branch in step.branches:
                    yield from _calls(branch, count)


def _streams(plan: Plan) -> dict[Call, frozenset[int]]:
    """The slots whose contents would be out of the caches before anything reads them. An ordinary store first
    fetches the line that it overwrites, which for these is wasted."""
    found: dict[Call, frozenset[int]] = {}
    least = {"result": POOLED_BYTES, "arena": _CACHED_BYTES, "argument": math.inf}
    for calls in (step.calls for step in plan.steps if isinstance(step, Launch)):
        touched = {buffer for call in calls for buffer in call.buffers}
        if sum(buffer.nbytes for buffer in touched) <= _CACHED_BYTES:
            continue
        for call in calls:
            written = {node.slot for node in call.kernel.nodes if isinstance(node, Store) and not node.combine}
            large = {slot for slot, buffer in enumerate(call.buffers) if buffer.nbytes >= least[buffer.space]}
            found[call] = frozenset(written & large)
    return found


def _any_in_place(kernel: Nest, calls: list[Call]) -> bool:
    read = {node.slot for node in kernel.nodes if isinstance(node, Load)}
    written = {node.slot for node in kernel.nodes if isinstance(node, Store)}
    return any({call.buffers[s][:2] for s in read} & {call.buffers[s][:2] for s in written} for call in calls)


def assemble(plan: Plan, stretches: Sequence[Sequence[Step]] | None = None, *, timed: bool = False) -> CompiledModule:
    """A compiled module with a part for each of `stretches` of the plan's steps: by default, one for all of them."""
    objects = Objects()
    kernels = _Kernels(plan, objects.add)
    routines: list[Routine] = []
    natives: list[lapack.Native] = []

    def works_of(job: Job) -> list[Work]:
        if isinstance(job, Routine):
            frame = [array.buffer for array in (*job.operands, *job.results)]
            if generated := kernels.routine(as_written(job)):
                return [generated._replace(frame=frame)]
            if native := lapack.native(as_written(job), name := f"kernel.lapack{len(natives)}"):
                natives.append(native)
                return [Work(name, frame, native.units, native.cost)]
            start = Word(CANCEL_FLAG, 0), Word(PYTHON, len(routines))
            routines.append(job)
            # One unit of work stays on the calling thread.
            return [Work("ofx_python", [*start, *frame], units=1, cost=1)]
        return kernels.works(job) if isinstance(job, Call) else [products.work(plan, job)]

    sites = {id(step): site for site, step in enumerate(launch_sites(plan))} if timed else {}
    stretches = [plan.steps] if stretches is None else stretches
    tables = [Encoder(plan, steps, works_of, sites).table for steps in stretches]
    arena_start = round_up(8 * max((len(table.frames) for table in tables), default=0), ALIGNMENT)
    parts = []
    for table in tables:
        frames = np.array(table.frames, np.int64).reshape(-1, 2)
        frames[frames[:, 0] == WORKSPACE, 1] += arena_start
        parts.append(Part(frames, np.array(table.steps, np.int64), table.functions))
    return CompiledModule(
        objects=objects.finish() + ((llvm.compile_module(lapack.module(natives)),) if natives else ()),
        parts=tuple(parts),
        symbols=frozenset(symbol for native in natives for symbol in native.symbols),
        routines=tuple(routines),
        is_threaded=any(table.is_threaded for table in tables),
        argument_count=len(plan.argument_bytes),
        arena_start=arena_start,
        workspace_bytes=arena_start + plan.arena_bytes,
        donations=plan.donations,
    )


def _tiles(nest: Nest) -> set[int]:
    return {tile.slot for tile in nest.tiles} if isinstance(nest, BlockProgram) else set()


def describe(plan: Plan, peak_rate: Callable[[Arithmetic], float] | None = None) -> Compilation:
    code: dict[str, Function] = {}
    kernels, reports = _Kernels(plan, code.__setitem__), []
    for step in launch_sites(plan):
        if isinstance(step, Launch):
            works = [work for call in step.calls for work in kernels.works(call)]
            functions = {work.function: code[work.function] for work in works}
            kernel = KernelReport("+".join(functions), "fused", module(functions), step.lines)
            nbytes = sum(bytes_moved(call.kernel.nodes, _tiles(call.kernel)) for call in step.calls)
        elif isinstance(step, Product):
            sizes = f"{dtypes.short_name(step.dtype)} batch={step.batch} m={step.m} n={step.n} k={step.k}"
            kernel = KernelReport("gemm", "library", f"; gemm {sizes}", step.lines)
            works, nbytes = [products.work(plan, step)], bytes_touched(step)
        else:
            generated = kernels.routine(as_written(step))
            kernel, works, nbytes = report(step), [generated] if generated else [], bytes_touched(step)
        reports.append(replace(kernel, estimate=estimates.seconds(works, nbytes)) if works else kernel)
    return compilation(plan, reports, peak_rate)
