"""Keeping what lies between the products of a chain out of memory.

A chain of narrow products, such as a small network with its gradient, runs in one kernel if that is estimated to be
quicker. One whose intermediates dwarf its arguments and results, such as a table of scores, runs in chunks.
"""

from ofx.compiler import estimates
from ofx.compiler.blocks.chunking import chunk_chains
from ofx.compiler.blocks.planning import Unsuited, in_blocks, planned
from ofx.compiler.blocks.regions import Chain
from ofx.compiler.blocks.seeds import products_of, saving, with_chains_changed
from ofx.compiler.target import Target
from ofx.core.ir.program import Program
from ofx.core.tracing.staging import stage_closed

# A smaller result stays in the cache, or is over before its launch is.
_WORTH_FUSING_BYTES = 2**22
# The share of shared memory that one product's weights may take, and the gain that is worth the longer compile.
_WEIGHTS_SHARE, _LEAST_GAIN = 1 / 6, 1.1


def fuse_chains(program: Program, target: Target) -> Program:
    if target.any_size:
        return program
    if machine := target.machine:
        room = machine.shared_bytes * _WEIGHTS_SHARE
        seeds = [x for x in products_of(program) if x.outputs[0].type.nbytes >= _WORTH_FUSING_BYTES]
        program = with_chains_changed(
            program, seeds, lambda _, whole: whole <= room, lambda x: _fused(x, target), rereads=False
        )
    return chunk_chains(program, target)


def _fused(chain: Chain, target: Target) -> Program | None:
    machine, program = target.machine, chain.program
    assert machine
    if len(chain.products) < 2 or saving(chain) < _WORTH_FUSING_BYTES:
        return None
    try:
        kernel = in_blocks(program, target, machine)
    except Unsuited:
        return None
    if _LEAST_GAIN * kernel.seconds >= estimates.of_steps(machine, planned(program, target).steps):
        return None
    return stage_closed(lambda *arguments: kernel.emit(arguments, program.output_types), program.input_types)
