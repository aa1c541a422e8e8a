"""The seconds that a step takes on a CPU, from the instructions by which its schedule was chosen, and its bytes."""

from collections.abc import Sequence

from ofx.backends.cpu.codegen.steps import Work, threads_for
from ofx.compiler.cost import soft_maximum

# In seconds: to start a step, and for one thread to run an instruction or move a byte. docs/cpu.md gives the fit.
_START, _INSTRUCTION, _BYTE = 4e-8, 1.2e-10, 1.1e-11


def seconds(works: Sequence[Work], nbytes: int) -> float:
    instructions = sum(work.cost for work in works)
    threads = min(threads_for(instructions), sum(work.units for work in works)) or 1
    return _START + soft_maximum(instructions * _INSTRUCTION, nbytes * _BYTE, power=2) / threads
