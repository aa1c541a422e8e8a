"""Compiling a plan: each launch becomes source, and each distinct source a binary, once."""

import dataclasses
import itertools
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ofx.backends.gpu.codegen.algorithms import RENDERERS
from ofx.backends.gpu.codegen.entry import Entry, KernelLaunch, estimate, module_source, render_launch
from ofx.backends.gpu.codegen.gates import render_control, with_gate
from ofx.backends.gpu.codegen.matrix_cores import MatrixCores, matrix_cores
from ofx.backends.gpu.codegen.row_layout import THREADS
from ofx.backends.gpu.codegen.staged import render_staged
from ofx.backends.gpu.codegen.sweep import render_sweep
from ofx.backends.gpu.driver import Binary, Driver, Hardware
from ofx.backends.gpu.gating import GatedBranch, GatedCopy, GatedWhile, Gating, batch_size
from ofx.backends.gpu.machines import machine_of
from ofx.backends.gpu.occupancy import occupancy
from ofx.backends.host import usable_cores
from ofx.compiler import cost, estimates
from ofx.compiler.cache import cached
from ofx.compiler.planning.plan import (
    Branch,
    Buffer,
    Copy,
    Launch,
    Plan,
    Product,
    Repeat,
    Routine,
    Step,
    While,
    buffers_written,
    launch_sites,
    walk,
)
from ofx.compiler.planning.reports import Arithmetic, compilation
from ofx.compiler.planning.routines import report
from ofx.compiler.target import Machine, Target
from ofx.core.ir import dtypes
from ofx.core.runtime.backend import Compilation, KernelReport
from ofx.core.runtime.config import config
from ofx.core.runtime.threads import Task
from ofx.kernel.loop_ir import Kernel
from ofx.kernel.sweep_ir import Sweep
from ofx.kernel.tile_ir import Contraction, DotOfCodes, dots_in, is_staged
from ofx.kernel.tiling import Staging

_MOST_BINARIES = 2048
# A kernel that starts early crowds its blocks onto the processors that fall free first. Only a short one gains by it,
# or one with a block for each processor.
_SHORT_SECONDS = 12e-6


class MatrixPath(NamedTuple):
    """One use of the matrix cores: "attention", "convolution" or "product", in one dtype."""

    kind: str
    dtype: dtypes.DType


class CompiledModule(NamedTuple):
    """A plan with a `KernelLaunch` for each generated kernel, and their code by name. It pickles."""

    plan: Plan
    binaries: dict[str, Binary]
    paths: tuple[MatrixPath, ...]


class Toolchain:
    """Compiles for one kind of card, from any thread."""

    def __init__(self, driver: Driver, hardware: Hardware) -> None:
        self.driver, self.hardware = driver, hardware
        self.cores = matrix_cores(hardware.architecture)
        self._name = f"{driver.name} {driver.compiler_version()} {hardware}"
        self._binaries: dict[str, Binary] = {}

    def target(self, *, any_size: bool = False, plain: bool = False) -> Target:
        """A `plain` target leaves the matrix cores to BLAS."""
        cores, machine = None if plain else self.cores, machine_of(self.hardware, matrix_cores=not plain)
        return Target(
            name=self._name,
            product_dtypes=frozenset(dtypes.FLOATS if self.hardware.has_blas else ()),
            byte_product_dtypes=tuple(map(dtypes.named, self.hardware.blas_bytes)),
            library_lacks=self.hardware.blas_lacks,
            busy_rows=4 * self.hardware.processors,
            short_row=16384,
            max_splits=4 * self.hardware.processors,
            max_total_columns=8192,
            recompute_budget=cost.recompute_budget(machine),
            any_size=any_size,
            overlaps_collectives=True,
            overlaps_launches=self.hardware.runs_branches and not any_size,
            has_algorithms=True,
            orders_scatters=config.deterministic,
            product_alignment=16 if self.hardware.has_blas else 1,
            tile_dtypes=cores.dtypes if cores else (),
            tile_line_bytes=cores.line_bytes if cores else 0,
            machine=machine,
        )

    def assemble(self, plan: Plan, *, any_size: bool = False) -> CompiledModule:
        entries, binaries = self._build(plan, any_size)
        machine = machine_of(self.hardware, matrix_cores=True)
        for step in (step for step in walk(plan.steps) if id(step) in entries):
            (launch, source), seconds = entries[id(step)], 0.0 if any_size else estimates.of_step(machine, step)
            written = buffers_written(step) if isinstance(step, Launch | Routine) else None
            early = launch.starts_early or seconds < _SHORT_SECONDS or self._room(launch, binaries) == 1
            entries[id(step)] = Entry(launch._replace(starts_early=early, written=written, seconds=seconds), source)
        steps = _replace_kernels(plan.steps, entries, machine)
        return CompiledModule(dataclasses.replace(plan, steps=steps), binaries, matrix_paths(plan))

    def _room(self, launch: KernelLaunch, binaries: dict[str, Binary]) -> int:
        """The blocks that fit a processor."""
        registers, _, declared = binaries[launch.name].kernels[launch.name]
        return occupancy(self.hardware, launch.threads, registers, declared + launch.dynamic_shared_bytes)

    def describe(self, plan: Plan) -> Compilation:
        entries, binaries = self._build(plan, False)
        reports = []
        for step in walk(plan.steps):
            if isinstance(step, Launch | Product | Routine) and id(step) in entries:
                launch, source = entries[id(step)]
                binary, source = binaries[launch.name], module_source([source], self.hardware)
                registers, spills, declared = binary.kernels[launch.name]
                shared = declared + launch.dynamic_shared_bytes
                resources = registers, spills, shared, occupancy(self.hardware, launch.threads, registers, shared)
                reports.append(KernelReport(launch.name, "fused", source, step.lines, binary.code, *resources))
            elif isinstance(step, Product):
                dtype, batch = dtypes.short_name(step.dtype), f"{step.batch}," if step.batch > 1 else ""
                call = f"{dtype}[{batch}{step.m},{step.k}] @ {dtype}[{batch}{step.k},{step.n}]"
                reports.append(KernelReport("product", "library", call, step.lines))
            elif isinstance(step, Routine):
                reports.append(report(step))
        reports = [dataclasses.replace(x, estimate=self._seconds(step)) for x, step in zip(reports, launch_sites(plan))]
        return compilation(plan, reports, self._peak_rate)

    def _seconds(self, step: Step) -> float:
        """A plain kernel's estimate is closer once it has a schedule."""
        is_plain = isinstance(step, Launch) and all(isinstance(call.kernel, Kernel) for call in step.calls)
        closer = estimate(step, self.hardware) if isinstance(step, Launch) and is_plain else None
        return closer or estimates.of_step(machine_of(self.hardware, matrix_cores=True), step)

    def _peak_rate(self, work: Arithmetic) -> float:
        machine = machine_of(self.hardware, matrix_cores=work.is_product)
        return 2 * machine.library_rate(work.dtype, work.exact) * machine.processors * machine.clock

    def _build(self, plan: Plan, any_size: bool) -> tuple[dict[int, Entry], dict[str, Binary]]:
        """The generated kernel of each step that has one, by the step's id, and their code.

        Only the compiler can tell whether a kernel spills. If one does, the next for its step is tried.
        """
        entries: dict[int, Entry] = {}
        binaries: dict[str, Binary] = {}
        machine = machine_of(self.hardware, matrix_cores=True)
        gating = Gating(plan.steps, machine, lambda step: next(self._render(step, any_size), None))
        waiting = list(walk(plan.steps))
        offers = {id(x): (self._render_gated if x in gating else self._render)(x, any_size) for x in waiting}

        def spills(entry: Entry) -> int:
            return binaries[entry.launch.name].kernels[entry.launch.name].spills

        while waiting:
            fresh, compiling, places = dict[int, Entry](), list[Task](), threading.Semaphore(usable_cores())
            # Tiled kernels are quick to write and slow to compile, so the others are written meanwhile.
            for steps in (filter(_is_tiled, waiting), itertools.filterfalse(_is_tiled, waiting)):
                written = {id(step): entry for step in steps if (entry := next(offers[id(step)], None))}
                compiling += self._start_compiling(list(written.values()), binaries, places)
                fresh |= written
            for binary in (task.result() for task in compiling):
                binaries |= dict.fromkeys(binary.kernels, binary)
            entries |= {key: min(entries.get(key, entry), entry, key=spills) for key, entry in fresh.items()}
            waiting = [step for step in waiting if id(step) in fresh and spills(entries[id(step)])]
        if len(self._binaries) > _MOST_BINARIES:
            self._binaries = {}
        self._binaries |= binaries
        return entries, {launch.name: binaries[launch.name] for launch, _ in entries.values()}

    def _render(self, step: Step, any_size: bool) -> Iterator[Entry]:
        """The kernels that could do `step`, best first."""
        if isinstance(step, Launch) and _is_tiled(step):
            [(nest, buffers)] = step.calls
            yield from self._render_tiled(nest, buffers)
        elif isinstance(step, Launch):
            yield render_launch(step.calls, dataclasses.replace(self.hardware, rank=step.rank), any_size)
            # AMD's compiler keeps the values of all the steps of an unrolled loop at once, even if it must spill them.
            if self.hardware.architecture.startswith("gfx"):
                frugal = dataclasses.replace(self.hardware, block_threads=THREADS, saves_registers=True)
                yield render_launch(step.calls, frugal, any_size)
            else:
                roomy = dataclasses.replace(self.hardware, rank=step.rank, spends_registers=True)
                yield render_launch(step.calls, roomy, any_size)
        elif isinstance(step, Routine) and step.name in RENDERERS:
            yield RENDERERS[step.name](step, self.hardware, any_size)

    def _render_gated(self, step: Step, any_size: bool) -> Iterator[Entry]:
        if isinstance(step, While | Branch | Copy):
            return iter([render_control(step, self.hardware)])
        return map(with_gate, self._render(step, any_size))

    def _render_tiled(self, nest: Any, buffers: tuple[Buffer, ...]) -> Iterator[Entry]:
        for choice in itertools.count():
            if not (entry := _tiled_kernel(nest, self.hardware, self.cores, choice)):
                return
            yield Entry(entry.launch._replace(buffers=buffers), entry.source)

    def _start_compiling(
        self, entries: Sequence[Entry], known: dict[str, Binary], places: threading.Semaphore
    ) -> list[Task]:
        """Adds the kernels that were compiled before to `known`, and starts on the others.

        Starting the compiler costs as much as a few kernels, so each core gets one batch of them.
        """
        known |= {launch.name: binary for launch, _ in entries if (binary := self._binaries.get(launch.name))}
        missing = {launch.name: source for launch, source in entries if launch.name not in known}
        batches: list[list[str]] = [[] for _ in range(min(len(missing), usable_cores()))]
        for source in sorted(missing.values(), key=len, reverse=True):
            min(batches, key=lambda batch: sum(map(len, batch))).append(source)
        return [Task(partial(self._compile_batch, batch, places)) for batch in batches]

    def _compile_batch(self, sources: Sequence[str], places: threading.Semaphore) -> Binary:
        source = module_source(sources, self.hardware)
        with places:
            return cached(f"{self._name}\n{source}", lambda: self.driver.compile(source, self.hardware.architecture))


def _is_tiled(step: Step) -> bool:
    return isinstance(step, Launch) and (is_staged(nest := step.calls[0].kernel) or isinstance(nest, Sweep))


def matrix_paths(plan: Plan) -> tuple[MatrixPath, ...]:
    kernels = {call.kernel: None for step in walk(plan.steps) if isinstance(step, Launch) for call in step.calls}
    paths = [MatrixPath("attention", dot.right.dtype) for x in kernels if isinstance(x, Sweep) for dot in dots_in([x])]
    for product in (x for kernel in kernels for x in (kernel, *kernel.nodes) if isinstance(x, Contraction)):
        if isinstance(product.tiling, Staging) or (product.tiling and product.tiling.instruction.family != "scalar"):
            is_windowed = is_staged(product) and not isinstance(product.dots[0], DotOfCodes)
            paths += [MatrixPath("convolution" if is_windowed else "product", x) for x in product.dots[0].factor_dtypes]
    return tuple(dict.fromkeys(paths))


@lru_cache(maxsize=256)
def _tiled_kernel(nest: Sweep | Contraction, hardware: Hardware, cores: MatrixCores, choice: int) -> Entry | None:
    kernels = render_sweep(nest, hardware, cores) if isinstance(nest, Sweep) else render_staged(nest, hardware, cores)
    return next(itertools.islice(kernels, choice, None), None)


def _replace_kernels(steps: Sequence[Step], entries: dict[int, Entry], machine: Machine) -> tuple[Any, ...]:
    def replaced(step: Step) -> Any:
        launch = entries[id(step)].launch if id(step) in entries else None
        match step:
            case Repeat() | While():
                body = tuple(map(replaced, step.body))
                if launch and isinstance(step, While):
                    return GatedWhile(step.flag, body, step.carries, launch, batch_size(machine, step))
                return dataclasses.replace(step, body=body)
            case Branch():
                fields = step.index, tuple(tuple(map(replaced, branch)) for branch in step.branches), step.results
                return GatedBranch(*fields, launch) if launch else Branch(*fields)
            case Copy() if launch:
                return GatedCopy(step.destination, step.source, launch)
        return launch or step

    return tuple(map(replaced, steps))
