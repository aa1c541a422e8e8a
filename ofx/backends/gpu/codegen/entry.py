"""The `__global__` function for a launch: one procedure, or many behind a search for the block's call."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.block_program import schedule_block_program
from ofx.backends.gpu.codegen.contraction import schedule_contraction
from ofx.backends.gpu.codegen.flat import THREADS, schedule_flat
from ofx.backends.gpu.codegen.patches import choose_patch, schedule_patches
from ofx.backends.gpu.codegen.planes import with_components_written_out, with_planes_written_out
from ofx.backends.gpu.codegen.rows import schedule_rows
from ofx.backends.gpu.codegen.scatter import gains_from_a_cache, schedule_scatter
from ofx.backends.gpu.codegen.writer import MARK, Procedure, runs_long
from ofx.backends.gpu.driver import MAX_ARGUMENT_BYTES, Hardware, TensorMap
from ofx.backends.gpu.machines import machine_of
from ofx.compiler.blocks.gathers import from_lines_in_tiles
from ofx.compiler.blocks.reordering import through_tiles
from ofx.compiler.cost import soft_maximum
from ofx.compiler.planning.plan import Buffer, Call, Launch
from ofx.kernel.loop_ir import Kernel, Nest
from ofx.kernel.sizes import ceil_div
from ofx.kernel.tile_ir import BlockProgram, Contraction

_MARKED = re.compile(f"{MARK}([0-9]+){MARK}")
# Fewer kernels than this that differ only in size each keep code for their own size, which is quicker.
_ALIKE = 3
# A plain kernel leaves registers for this many threads on a processor, unless it would spill.
_RESIDENT_THREADS = 512
# Stands among the buffers of a launch for the byte that cancels its long loops.
CANCEL_FLAG = Buffer("arena", -1, 1)
PROLOGUE = "AWAIT_EARLIER_LAUNCHES;"


class KernelLaunch(NamedTuple):
    """How to start a compiled kernel. It takes the addresses of `buffers` and then `numbers`, all 8 bytes wide.

    If they are too many to be arguments, it takes the address of a table of them. `tensor_maps` are its last argument.
    One that `starts_early` may do so before the one before has ended.
    """

    name: str
    blocks: int
    threads: int
    dynamic_shared_bytes: int
    buffers: tuple[Buffer, ...]
    numbers: tuple[int, ...]
    tensor_maps: tuple[TensorMap, ...] = ()
    starts_early: bool = False
    # If they are known: those of the buffers that it writes, and its estimated time.
    written: frozenset[Buffer] | None = None
    seconds: float = 0.0

    @property
    def takes_table(self) -> bool:
        return _needs_table(len(self.buffers) + len(self.numbers))


class Entry(NamedTuple):
    """A launch and its kernel's source, which `module_source` completes. Equal names mean equal sources."""

    launch: KernelLaunch
    source: str


def module_source(sources: Sequence[str], hardware: Hardware) -> str:
    headers = ["prelude.h", *(["words.h"] if any("Words<" in source for source in sources) else [])]
    return "\n".join([f"#define WAVEFRONT {hardware.wavefront}", *map(read_header, headers), *sources])


@lru_cache
def read_header(name: str) -> str:
    return (Path(__file__).parent / name).read_text()


def named(kind: str, source: str) -> tuple[str, str]:
    """A name made from `source`, and `source` with that in place of KERNEL."""
    name = f"{kind}_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    return name, source.replace("KERNEL", name)


def render_launch(calls: Sequence[Call], hardware: Hardware, any_size: bool) -> Entry:
    if len(calls) == 1:
        procedure = _schedule(calls[0].kernel, hardware, None, any_size)
        if not _needs_table(len(procedure.parameters) + len(procedure.numbers)):
            return _single(procedure, calls[0], hardware)
    kernels = list(dict.fromkeys(call.kernel for call in calls))
    procedures = {}
    if any_size or len(kernels) >= _ALIKE:
        alike: defaultdict[object, dict[Nest, Procedure]] = defaultdict(dict)
        for kernel in kernels:
            procedure = _schedule(kernel, hardware, THREADS, True)
            alike[procedure.code][kernel] = procedure
        for group in alike.values():
            if any_size or len(group) >= _ALIKE:
                procedures.update(group)
    procedures |= {
        kernel: _schedule(kernel, hardware, THREADS, False) for kernel in kernels if kernel not in procedures
    }
    return _packed([(procedures[call.kernel], call) for call in calls], hardware, any_size)


def estimate(launch: Launch, hardware: Hardware) -> float | None:
    """The seconds by which the schedules of its kernels were chosen, if they all were."""
    threads, start = THREADS if launch.calls[1:] else None, machine_of(hardware, matrix_cores=False).launch
    times = [_schedule(call.kernel, hardware, threads, False).seconds for call in launch.calls]
    return None if None in times else start + soft_maximum(*[(each or 0) - start for each in times], power=1.2)


def _buffers(call: Call) -> tuple[Buffer, ...]:
    return call.buffers + (CANCEL_FLAG,) * runs_long(call.kernel)


@lru_cache(maxsize=1024)
def _schedule(kernel: Nest, hardware: Hardware, threads: int | None, any_size: bool) -> Procedure:
    if isinstance(kernel, Contraction):
        return schedule_contraction(kernel, hardware)
    if isinstance(kernel, BlockProgram):
        return schedule_block_program(kernel, hardware)
    assert isinstance(kernel, Kernel)
    if not any_size:
        if threads is None and gains_from_a_cache(kernel):
            return schedule_scatter(with_planes_written_out(kernel), hardware)
        if patch := choose_patch(kernel, hardware):
            return schedule_patches(kernel, hardware, patch)
        # A line's tile would take shared memory from all the other kernels of a pack.
        room = 0 if threads else hardware.shared_bytes // 2 - 1024
        if program := from_lines_in_tiles(kernel, hardware.processors, room) or through_tiles(kernel):
            return schedule_block_program(program, hardware)
        kernel = with_planes_written_out(kernel)
        if (written := with_components_written_out(kernel)) is not kernel:
            procedures = [schedule_rows(each, hardware, threads, False) for each in (kernel, written)]
            return min(procedures, key=lambda procedure: procedure.seconds or 0)
    return (schedule_rows if kernel.passes else schedule_flat)(kernel, hardware, threads, any_size)


def _needs_table(words: int) -> bool:
    return words * 8 > MAX_ARGUMENT_BYTES


def _single(procedure: Procedure, call: Call, hardware: Hardware) -> Entry:
    names = [f"n{position}" for position in range(len(procedure.numbers))]
    dynamic = procedure.scratch_bytes > hardware.static_shared_bytes
    scratch = ["extern __shared__ Pack<u8, 16> memory[];"] if dynamic else _declare_shared(procedure.scratch_bytes)
    lines = [*scratch, *["u8* const scratch = (u8*)memory;"] * bool(scratch), "const u32 block = blockIdx.x;"]
    parameters = [*procedure.parameters, *[f"i64 {name}" for name in names]]
    lines.append(_fill(procedure.body, names))
    residents = _residents(procedure, hardware)
    name, source = named(procedure.kind, kernel_source(procedure.threads, parameters, lines, residents))
    shape = procedure.blocks, procedure.threads, procedure.scratch_bytes * dynamic
    return Entry(KernelLaunch(name, *shape, _buffers(call), procedure.numbers), source)


def _packed(calls: Sequence[tuple[Procedure, Call]], hardware: Hardware, any_size: bool) -> Entry:
    """Calls with the same code lie together. The numbers start with the first block of each call."""
    groups = defaultdict(list)
    for procedure, call in calls:
        groups[procedure.code].append((procedure, call))
    starts, functions, cases = [0], [], []
    buffers: list[Buffer] = []
    numbers: list[int] = []
    for number, group in enumerate(groups.values()):
        first = group[0][0]
        columns = list(zip(*[procedure.numbers for procedure, _ in group]))
        varying = [at for at, values in enumerate(columns) if any_size or len(set(values)) > 1]
        spelled = [f"n{at}" if at in varying else syntax.integer(values[0]) for at, values in enumerate(columns)]
        parameters = ["u32 block", "u8* scratch", *first.parameters, *[f"i64 n{at}" for at in varying]]
        functions.append(_function(f"INLINE void KERNEL_{number}", parameters, [_fill(first.body, spelled)]))

        skipped, pointers, extras = len(starts) - 1, len(first.parameters), len(varying)
        arguments = ["block", "scratch"]
        for slot, parameter in enumerate(first.parameters):
            at = f"{len(buffers) + slot} + (call - {skipped}) * {pointers}"
            arguments.append(f"({parameter.partition('*')[0]}*)table.buffers[{at}]")
        for extra in range(extras):
            arguments.append(f"table.numbers[{len(numbers) + extra} + (call - {skipped}) * {extras}]")
        cases.append(f"if (call < {skipped + len(group)}) return KERNEL_{number}({', '.join(arguments)});")
        for procedure, call in group:
            starts.append(starts[-1] + procedure.blocks)
            buffers += _buffers(call)
            numbers += [procedure.numbers[at] for at in varying]

    blocks = starts.pop()
    numbers = numbers or [0]
    fields = f"void* buffers[{len(buffers)}]; i64 starts[{len(starts)}], numbers[{len(numbers)}];"
    indirect = _needs_table(len(buffers) + len(starts) + len(numbers))
    shared = _declare_shared(max(procedure.scratch_bytes for procedure, _ in calls))
    lines = [
        *["const KERNEL_table& table = *address;"] * indirect,
        *shared,
        f"u8* const scratch = {'(u8*)memory' if shared else 'nullptr'};",
        "u32 call = 0;",
        f"for (u32 leap = {1 << (len(starts) - 1).bit_length() >> 1}; leap; leap /= 2)",
        f"  if (call + leap < {len(starts)} && (u32)table.starts[call + leap] <= blockIdx.x) call += leap;",
        "const u32 block = blockIdx.x - (u32)table.starts[call];",
        *cases,
    ]
    parameter = "const KERNEL_table* __restrict__ address" if indirect else "const IN_PLACE KERNEL_table table"
    residents = min(_residents(procedure, hardware) for procedure, _ in calls)
    kernel = kernel_source(THREADS, [parameter], lines, residents)
    parts = [f"struct KERNEL_table {{ {fields} }};\n", *functions, kernel]
    name, source = named("pack", "\n".join(parts))
    return Entry(KernelLaunch(name, blocks, THREADS, 0, tuple(buffers), (*starts, *numbers)), source)


def _residents(procedure: Procedure, hardware: Hardware) -> int:
    # The estimate of registers is fitted to NVIDIA's compiler. AMD's would spill to meet it.
    if hardware.architecture.startswith("gfx"):
        return 1
    is_plain = procedure.kind in ("map", "rows", "patches") and not hardware.spends_registers
    return max(procedure.residents, _RESIDENT_THREADS // procedure.threads * is_plain)


def _declare_shared(nbytes: int) -> list[str]:
    return [f"__shared__ Pack<u8, 16> memory[{ceil_div(nbytes, 16)}];"] * bool(nbytes)


def _fill(body: str, numbers: Sequence[str]) -> str:
    return _MARKED.sub(lambda mark: numbers[int(mark[1])], body)


def kernel_source(threads: int, parameters: Sequence[str], lines: Sequence[str], residents: int = 1) -> str:
    # Asking for only one block on a processor stops the compiler from spilling in order to fit more.
    head = f'extern "C" __global__ void __launch_bounds__({threads}, {residents}) KERNEL'
    return _function(head, parameters, [PROLOGUE, *lines])


def _function(head: str, parameters: Sequence[str], lines: Sequence[str]) -> str:
    body = "\n".join(lines).replace("\n", "\n  ")
    return f"{head}({', '.join(parameters)}) {{\n  {body}\n}}\n"
