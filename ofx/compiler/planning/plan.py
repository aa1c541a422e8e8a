"""A plan: the steps that a backend runs for one program, with every buffer placed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import ArrayType
from ofx.core.runtime.backend import Note
from ofx.core.sharding.mesh import Group
from ofx.kernel.loop_ir import Nest

ALIGNMENT = 256


class Buffer(NamedTuple):
    """Dense memory: the `place`-th argument or result, or the arena from byte `place` (a multiple of `ALIGNMENT`)."""

    space: Literal["argument", "result", "arena"]
    place: int
    nbytes: int


class Call(NamedTuple):
    """A kernel, and the buffer in each of its slots."""

    kernel: Nest
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Launch:
    """Kernels that do not depend on each other, to be started together. Many may share one `Kernel`."""

    calls: tuple[Call, ...]
    lines: tuple[str, ...]
    operands: tuple[ArrayType, ...] = ()
    results: tuple[ArrayType, ...] = ()
    # How many schedules with better estimates a plain kernel passes over, because timing showed them to be slower.
    rank: int = field(default=0, kw_only=True)


class Matrices(NamedTuple):
    """A stack of matrices as BLAS takes them. Offsets and strides count elements.

    Element (b, i, j) is at `offset + b * batch_stride + i * leading + j`, with i and j swapped if
    `transposed`. `leading` is at least the length of a contiguous line; `batch_stride` may be 0.
    """

    buffer: Buffer
    offset: int
    batch_stride: int
    leading: int
    transposed: bool


@dataclass(frozen=True)
class Product:
    """`result[batch, m, n] = left[batch, m, k] @ right[batch, k, n]`, the result dense. No size is 0.

    `result_dtype` is `dtype`, or float32 for narrow floats, which always accumulate in float32.
    Unless `exact`, float32 operands may be rounded to TensorFloat-32 where the hardware has it.
    Operands of one byte run along the depth, and every line starts at a multiple of 16 bytes. int8 is summed in int32.
    With `codings`, `dtype` is uint8 and the operands are 8-bit floats of those two dtypes.
    """

    result: Buffer
    left: Matrices
    right: Matrices
    batch: int
    m: int
    n: int
    k: int
    dtype: DType
    result_dtype: DType
    exact: bool
    lines: tuple[str, ...]
    codings: tuple[DType, ...] = ()


class Dense(NamedTuple):
    """A whole array, in row-major order."""

    buffer: Buffer
    type: ArrayType


@dataclass(frozen=True)
class Routine:
    """The primitive `name`, which `is_routine`, for the backend to carry out by its own means.

    It only reads its operands, and its results overlap nothing. Some of its arrays may be empty.
    """

    name: str
    params: dict[str, Any]
    operands: tuple[Dense, ...]
    results: tuple[Dense, ...]
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Copy:
    """Copies a whole buffer to another of its size, which does not overlap it."""

    destination: Buffer
    source: Buffer


class Transfer(NamedTuple):
    """One array of a collective. The two buffers do not overlap."""

    result: Buffer
    source: Buffer


@dataclass(frozen=True)
class Collective:
    """The primitive `kind` of `ofx.lax.primitives.collectives`, on each of `transfers`. `number` is unique in the plan.

    Where elements are combined, by `operation`, `dtype` is no bool, key or 16-bit integer, and for max and min no
    float. If the target overlaps collectives this only starts one, and its buffers are in use until its `Await`.
    """

    number: int
    kind: str
    group: Group
    dtype: DType
    operation: str
    pairs: tuple[tuple[int, int], ...]
    transfers: tuple[Transfer, ...]
    lines: tuple[str, ...]

    def __str__(self) -> str:
        return f"the {self.kind} over {', '.join(self.group.names)}" + "".join(f" at {at}" for at in self.lines[:1])


@dataclass(frozen=True)
class Await:
    """Makes later steps wait for the collective `number`, an earlier one of the same list, which uses `buffers`."""

    number: int
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Repeat:
    """Runs `body` `count` times. Its kernels read the iteration, from 0, as the int32 in `counter`.

    Only `Launch` steps use `counter`, and none writes it, so a backend may point them elsewhere for it.
    """

    count: int
    counter: Buffer
    body: tuple["Step", ...]


@dataclass(frozen=True)
class While:
    """Runs `body` for as long as the first byte of `flag` is set. Earlier steps set it first, and the body anew.

    The flag is an int32, 0 or 1. Of what the body writes, only `carries` outlast an iteration.
    """

    flag: Buffer
    body: tuple["Step", ...]
    carries: tuple[Buffer, ...]


@dataclass(frozen=True)
class Branch:
    """Runs the branch that the int32 in `index` names, which is in range. Of what it writes, only `results` last."""

    index: Buffer
    branches: tuple[tuple["Step", ...], ...]
    results: tuple[Buffer, ...]


Step = Launch | Product | Routine | Copy | Collective | Await | Repeat | While | Branch


class Intermediate(NamedTuple):
    """An array in the arena, and the line that makes it. A spare copy has neither that nor a type."""

    nbytes: int
    type: ArrayType | None
    line: str


@dataclass(frozen=True)
class Plan:
    """Steps to run in order. Only a `Routine` may be given a buffer of 0 bytes.

    The caller provides the arena and the results, uninitialised, except that result `r` of each pair
    `(r, a)` in `donations` is the memory of argument `a`. Steps name that memory as the argument, and no
    other argument is written.
    """

    argument_bytes: tuple[int, ...]
    result_bytes: tuple[int, ...]
    arena_bytes: int
    donations: tuple[tuple[int, int], ...]
    steps: tuple[Step, ...]
    notes: tuple[Note, ...] = ()
    # What the arena holds when it holds the most.
    at_peak: tuple[Intermediate, ...] = ()

    @property
    def peak_bytes(self) -> int:
        reused = sum(self.result_bytes[result] for result, _ in self.donations)
        return sum(self.argument_bytes) + sum(self.result_bytes) + self.arena_bytes - reused


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Each of `steps`, followed by the steps inside it."""
    for step in steps:
        yield step
        if isinstance(step, Repeat | While):
            yield from walk(step.body)
        elif isinstance(step, Branch):
            for branch in step.branches:
                yield from walk(branch)


def has_collectives(steps: Sequence[Step]) -> bool:
    return any(isinstance(step, Collective) for step in walk(steps))


def count_launches(steps: Sequence[Step]) -> int | None:
    """Kernel launches and library calls in one run, or None if that depends on data."""
    total = 0
    for step in steps:
        match step:
            case Launch() | Product() | Routine() | Collective():
                total += 1
            case Repeat():
                if (inner := count_launches(step.body)) is None:
                    return None
                total += inner * step.count
            case Branch():
                counts = set(map(count_launches, step.branches))
                if len(counts) > 1 or (inner := counts.pop()) is None:
                    return None
                total += inner
            case While():
                return None
    return total


def bytes_touched(step: Launch | Product | Routine) -> int:
    """The size of the buffers that a step uses."""
    if isinstance(step, Product):
        operands = sum(
            lines * step.k * (step.batch if side.batch_stride else 1)
            for lines, side in ((step.m, step.left), (step.n, step.right))
        )
        return step.result.nbytes + operands * step.dtype.itemsize
    if isinstance(step, Routine):
        return sum(array.buffer.nbytes for array in (*step.operands, *step.results))
    return sum(buffer.nbytes for call in step.calls for buffer in call.buffers)


def buffers_written(step: Launch | Routine) -> frozenset[Buffer]:
    if isinstance(step, Routine):
        return frozenset(array.buffer for array in step.results)
    return frozenset(buffers[slot] for kernel, buffers in step.calls for slot in kernel.written_slots)


def launch_sites(plan: Plan) -> list[Launch | Product | Routine]:
    """The steps that compute, in the order in which reports list them."""
    return [step for step in walk(plan.steps) if isinstance(step, Launch | Product | Routine)]
