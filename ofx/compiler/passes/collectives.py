"""Collectives in a plan: the forms that every transport can carry out, and when each starts and is waited for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Var
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import convert_p, select_p
from ofx.core.tracing.primitive import Params, Primitive
from ofx.lax.primitives import elementwise
from ofx.lax.primitives.bits import bitcast
from ofx.lax.primitives.collectives import all_gather_p, all_reduce_p, reduce_scatter_p

if TYPE_CHECKING:
    from ofx.compiler.passes.legalize import Legalizer

# Up to this size a collective costs its latency, so it is merged with others, and its memory does not matter.
_SMALL_BYTES = 2**20
# The most that one merged collective moves. With no limit, a model of many small arrays would be gathered whole.
MERGED_BYTES = 2**22
# Each large collective that is under way keeps its operand alive as well as its result.
_LARGE_UNDER_WAY = 2


def lower_collective(trace: "Legalizer", primitive: Primitive, x: Array, params: Params) -> Array:
    """Records a collective that only moves bytes, or combines in a way that NCCL and RCCL define."""

    def exchange(x: Array, **changed: Any) -> Array:
        return trace.record(primitive, trace.in_memory([x]), params | changed)

    def converted(x: Array, dtype: dtypes.DType) -> Array:
        return convert_p.bind(x, dtype=dtype, weak_type=False)

    if primitive not in (all_reduce_p, reduce_scatter_p):
        return exchange(x)
    operation = params.get("operation", "add")
    if x.dtype == dtypes.key:  # All but one of the terms are zero.
        return bitcast(exchange(bitcast(x, dtypes.uint64)), dtypes.key)
    if x.dtype in (dtypes.int16, dtypes.uint16) or (x.dtype == dtypes.bool_ and primitive is reduce_scatter_p):
        return converted(exchange(converted(x, dtypes.int32)), x.dtype)
    if x.dtype == dtypes.bool_:
        extreme = "max" if operation in ("add", "max") else "min"
        return converted(exchange(converted(x, dtypes.uint8), operation=extreme), x.dtype)
    if x.dtype in dtypes.FLOATS and operation in ("max", "min"):
        # The libraries drop NaN, and between two zeros may choose differently on each rank. Integers have neither.
        wide = converted(x, dtypes.accumulator(x.dtype))
        integer = np.dtype(f"i{wide.dtype.itemsize}")
        winner = constant(getattr(np.iinfo(integer), operation), integer)
        ordered = select_p.bind(elementwise.ne_p.bind(wide, wide), winner, _mirror_negatives(bitcast(wide, integer)))
        return converted(bitcast(_mirror_negatives(exchange(ordered)), wide.dtype), x.dtype)
    return exchange(x)


def _mirror_negatives(bits: Array) -> Array:
    """Turns the bits of floats into integers in the same order, and back. Both ends of the range are NaN."""
    mirrored = elementwise.bitwise_xor(bits, np.iinfo(bits.dtype).max)
    return select_p.bind(elementwise.lt_p.bind(bits, constant(0, bits.dtype)), mirrored, bits)


def size_of(equation: Equation) -> int:
    return max(equation.inputs[0].type.nbytes, equation.outputs[0].type.nbytes)


def is_small(equation: Equation) -> bool:
    return size_of(equation) <= _SMALL_BYTES


def family(equation: Equation) -> tuple[Any, ...]:
    """Small collectives of one family are merged when they are ready together."""
    params = [pair for pair in sorted(equation.params.items()) if pair[0] != "site"]
    return equation.primitive, equation.inputs[0].type.dtype, *params


class Exchange(NamedTuple):
    """Collectives of one family as one step, with the variable that holds the operand of each."""

    equations: list[Equation]
    operands: list[Var]

    @property
    def results(self) -> list[Var]:
        return [equation.outputs[0] for equation in self.equations]

    @property
    def is_large(self) -> bool:
        return sum(map(size_of, self.equations)) > _SMALL_BYTES


class Arrival(NamedTuple):
    """The end of an `Exchange`, which until then runs beside other steps."""

    exchange: Exchange


class Access(NamedTuple):
    reads: Sequence[Var]
    writes: Sequence[Var]


def overlapped(steps: Sequence[Any], accesses: Sequence[Access]) -> list[Any]:
    """`steps`, with each `Exchange` moved as early as it can be, and its `Arrival` as late.

    Exchanges keep their order, since they run in turn. A large gather is fetched only one ahead of its use, or a
    fully sharded model would be gathered whole at the start.
    """
    written_at = {var: time for time, access in enumerate(accesses) for var in access.writes}
    first_read = {var: time for time in reversed(range(len(steps))) for var in accesses[time].reads}
    # The exchanges to start, and to wait for, just before each step and at the end.
    before: list[list[Exchange | Arrival]] = [[] for _ in range(len(steps) + 1)]
    ends: dict[int, int] = {}
    large: list[int] = []
    start = last_gather_used = 0
    for time, step in enumerate(steps):
        if not isinstance(step, Exchange):
            continue
        start = max(start, *[written_at.get(var, -1) + 1 for var in step.operands])
        ends[time] = min(first_read.get(var, len(steps)) for var in step.results)
        if step.is_large and step.equations[0].primitive is all_gather_p:
            start, last_gather_used = max(start, min(last_gather_used, time)), ends[time]
        due = [earlier for earlier in ends if not set(steps[earlier].results).isdisjoint(step.operands)]
        if step.is_large:
            if len(large) >= _LARGE_UNDER_WAY:
                due.append(large[-_LARGE_UNDER_WAY])
            large.append(time)
        for earlier in dict.fromkeys(due):
            if earlier in ends:
                before[min(ends.pop(earlier), start)].append(Arrival(steps[earlier]))
        before[start].append(step)
        written_at.update(dict.fromkeys(step.results, start - 1))
    for time, end in ends.items():
        before[end].append(Arrival(steps[time]))
    ordered: list[Any] = []
    for waiting, step in zip(before, steps):
        ordered += waiting if isinstance(step, Exchange) else [*waiting, step]
    return ordered + before[-1]
