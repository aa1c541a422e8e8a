"""Finding the work that is done in tiles on a GPU's matrix cores. docs/matrix-cores.md describes it."""

from ofx.compiler.graph import Graph
from ofx.compiler.target import Target
from ofx.compiler.tiled.attention import fuse_attention
from ofx.compiler.tiled.convolution import fuse_convolutions
from ofx.compiler.tiled.loops import with_local_matrices
from ofx.core.ir.program import Equation, Program, with_programs

__all__ = ["tile"]


def tile(program: Program, target: Target) -> Program:
    """`program`, which is simplified, with a `tiled` equation for each kernel of attention and convolution."""
    if not target.tile_dtypes:
        return program
    program = with_local_matrices(program)
    equations = [_with_tiled_bodies(equation, target) for equation in program.equations]
    program = Program(program.inputs, equations, program.outputs)
    for fuse in (fuse_attention, fuse_convolutions):
        fuse(graph := Graph(program), target)
        program = graph.rewritten()
    return program


def _with_tiled_bodies(equation: Equation, target: Target) -> Equation:
    if not equation.primitive.holds_programs:
        return equation
    return equation._replace(params=with_programs(equation.params, lambda body: tile(body, target)))
