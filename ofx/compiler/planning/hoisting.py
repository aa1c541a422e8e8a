"""Running before a loop those of its kernels that give the same at every step, such as the copy of a weight."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ofx.compiler.fusion.assemble import Fused
from ofx.compiler.fusion.readings import HOISTED_BYTES
from ofx.core.ir.program import Var

if TYPE_CHECKING:
    from ofx.compiler.planning.schedule import Region, RegionStep

_LARGEST_KEPT = 2**31


def hoisted(
    body: "Region", consts: Sequence[Var], overwritten: set[Var], count: int | None
) -> tuple[list[list[Fused]], "Region"]:
    """The launches to make on the loop's operands `consts`, and the rest of `body`, which takes their results first.

    What is `overwritten` in the body is made anew for each step, which is no slower than copying it.
    Without a `count` the loop may take no step, so a kernel that may never end stays in it.
    """
    # The body needs room for its largest array anyway, so keeping as much at most doubles its memory.
    sizes = [var.type.nbytes for step in body.steps if isinstance(step, list) for x in step for var in x.written]
    room = HOISTED_BYTES + min(max(sizes, default=0), _LARGEST_KEPT)
    outside, made = dict(zip(body.inputs, consts)), list[Var]()
    before: list[list[Fused]] = []
    steps: list[RegionStep] = []
    for step in body.steps:
        moved, kept = [], []
        for fused in step if isinstance(step, list) else ():
            nbytes = sum(var.type.nbytes for var in fused.written)
            may_move = nbytes <= room and _is_invariant(fused, outside) and overwritten.isdisjoint(fused.written)
            if may_move and (count or not fused.kernel.may_never_end):
                room, made = room - nbytes, [*made, *fused.written]
                outside |= {var: var for var in fused.written}
                moved.append(fused._replace(variables=tuple(outside[var] for var in fused.variables)))
            else:
                kept.append(fused)
        before += [moved] * bool(moved)
        steps += [kept] * bool(kept) if moved else [step]
    return before, body._replace(inputs=(*made, *body.inputs), steps=steps)


def _is_invariant(fused: Fused, outside: Mapping[Var, Var]) -> bool:
    return not any(fused.written.values()) and all(var in outside or var in fused.written for var in fused.variables)
