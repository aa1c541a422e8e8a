"""What every backend needs to know of a plan's routines."""

import dataclasses

from ofx.compiler.planning.plan import Dense, Routine
from ofx.core.runtime.backend import KernelReport


def as_written(step: Routine) -> Routine:
    """`step` with its complex arrays typed as such again."""
    if "written" not in step.params:
        return step
    params = dict(step.params)
    operands, results = (
        tuple(Dense(array.buffer, type) for array, type in zip(arrays, types))
        for arrays, types in zip((step.operands, step.results), params.pop("written"))
    )
    return dataclasses.replace(step, params=params, operands=operands, results=results)


def report(step: Routine) -> KernelReport:
    step = as_written(step)
    operands, results = (", ".join(str(array.type) for array in side) for side in (step.operands, step.results))
    source = step.params.get("source") or f"{step.name}({operands}) -> {results}"
    return KernelReport(step.name, "library", source, step.lines)
