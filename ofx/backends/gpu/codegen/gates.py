"""Giving a kernel a gate, and the kernels that set gates. `gpu/gating.py` says what those are for."""

from ofx.backends.gpu.codegen.entry import PROLOGUE, Entry, KernelLaunch, kernel_source, named
from ofx.backends.gpu.driver import MAX_ARGUMENT_BYTES, Hardware
from ofx.compiler.planning.plan import Branch, Buffer, Copy, While
from ofx.kernel.sizes import ceil_div

# These stand among the buffers of a launch: its own gate, the gates that a latch sets, and a byte for the host to read.
GATE, INNER_GATES, REPORT = (Buffer("arena", place, 1) for place in (-2, -3, -4))
_COPY_THREADS, _COPY_BLOCKS = 256, 8
_COPY = """const i64 first = (i64)blockIdx.x * blockDim.x + threadIdx.x, whole = nbytes / 16;
_Pragma("unroll 4")
for (i64 i = first; i < whole; i += (i64)gridDim.x * blockDim.x) store<16>(to + 16 * i, load<16>(from + 16 * i));
if (first < nbytes % 16) to[16 * whole + first] = from[16 * whole + first];"""


def may_take_a_gate(launch: KernelLaunch) -> bool:
    """Not if its arguments are in a table, or so many that another schedule of it might put them there."""
    return 16 * (len(launch.buffers) + len(launch.numbers)) < MAX_ARGUMENT_BYTES


def with_gate(entry: Entry) -> Entry:
    launch, source = entry
    head, _, rest = source.replace(launch.name, "KERNEL").rpartition(" KERNEL(")
    rest = rest.replace(PROLOGUE, f"{PROLOGUE}\n  if (!*gate) return;", 1)
    name, source = named(launch.name.rpartition("_")[0], f"{head} KERNEL(const u8* gate, {rest}")
    maps = tuple(each._replace(slot=each.slot + 1) for each in launch.tensor_maps)
    return Entry(launch._replace(name=name, buffers=(GATE, *launch.buffers), tensor_maps=maps), source)


def render_control(step: While | Branch | Copy, hardware: Hardware) -> Entry:
    """The latch of a loop or a branch, or a copy that has a gate."""
    if isinstance(step, While):
        parameters = ["const u8* flag", "u8* gate", "u8* report"]
        return _entry("latch", parameters, "*report = *gate = *flag;", (step.flag, INNER_GATES, REPORT))
    if isinstance(step, Branch):
        parameters = ["const u8* outer", "const i32* index", "u8* gates", "i64 count"]
        body = "for (i32 i = 0; i < count; i++) gates[i] = *outer && *index == i;"
        return _entry("latch", parameters, body, (GATE, step.index, INNER_GATES), (len(step.branches),))
    parameters, nbytes = ["u8* __restrict__ to", "const u8* __restrict__ from", "i64 nbytes"], step.source.nbytes
    blocks = min(ceil_div(nbytes, 16 * _COPY_THREADS), _COPY_BLOCKS * hardware.processors)
    ends = step.destination, step.source
    return with_gate(_entry("copy", parameters, _COPY, ends, (nbytes,), blocks, _COPY_THREADS))


def _entry(
    kind: str,
    parameters: list[str],
    body: str,
    buffers: tuple[Buffer, ...],
    numbers: tuple[int, ...] = (),
    blocks: int = 1,
    threads: int = 1,
) -> Entry:
    name, source = named(kind, kernel_source(threads, parameters, [body]))
    return Entry(KernelLaunch(name, blocks, threads, 0, buffers, numbers, starts_early=blocks == 1), source)
