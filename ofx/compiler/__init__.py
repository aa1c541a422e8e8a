"""From a program to a plan of fused kernels, for any target. docs/architecture.md follows one through.

This package is internal: `ofx.explain` is how programs look at its work.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ofx.compiler.arrange import arrange
from ofx.compiler.blocks.chains import fuse_chains
from ofx.compiler.blocks.loops import plan_loop
from ofx.compiler.cache import cached
from ofx.compiler.passes.complex_parts import without_complex
from ofx.compiler.passes.legalize import legalize
from ofx.compiler.passes.simplify import simplify
from ofx.compiler.passes.sliced_updates import with_slices_in_place
from ofx.compiler.passes.small_types import without_small_types
from ofx.compiler.planning.memory import assign_buffers
from ofx.compiler.planning.plan import Plan
from ofx.compiler.planning.schedule import schedule
from ofx.compiler.sweeps.refusals import Refusal, with_refusals
from ofx.compiler.target import Target
from ofx.core.ir.program import Program
from ofx.core.runtime.garbage import no_garbage_collection
from ofx.core.runtime.progress import reached
from ofx.core.runtime.threads import quick_switches

__all__ = ["Plan", "Target", "build", "lower"]

T = TypeVar("T")


@no_garbage_collection()
def lower(program: Program, target: Target, donated: frozenset[int] = frozenset()) -> Plan:
    """The steps that compute `program`, which may overwrite the arguments at `donated`."""
    return _plan(simplify(without_small_types(program, target)), target, donated)


def build(program: Program, target: Target, donated: frozenset[int], finish: Callable[[Plan], T]) -> T:
    """`finish(lower(...))`, unless the cache on disk has that for a program of the same structure."""
    with no_garbage_collection(), quick_switches():
        program = simplify(without_small_types(program, target))
        key = f"{program.fingerprint} {target.key} {sorted(donated)}"
        return cached(key, lambda: finish(_plan(program, target, donated)))


def _plan(simplified: Program, target: Target, donated: frozenset[int]) -> Plan:
    reached(f"fusing {len(simplified.equations):,} operations")
    program = with_slices_in_place(without_complex(simplified, target))
    refusals: list[Refusal] = []
    program = legalize(fuse_chains(arrange(program, target, refusals), target), target, partial(plan_loop, {}))
    types = simplified.input_types, simplified.output_types
    plan = assign_buffers(schedule(program, target), *types, donated, rests=target.overlaps_launches)
    reached("writing the code")
    return with_refusals(plan, refusals)
