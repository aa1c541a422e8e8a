"""Finding the work that is done in tiles on a GPU's matrix cores. docs/matrix-cores.md describes it."""

from collections.abc import Callable

from ofx.compiler.graph import Graph
from ofx.compiler.passes.concatenations import split_concatenations
from ofx.compiler.passes.layouts import assign_layouts
from ofx.compiler.passes.padding import pad_dimensions
from ofx.compiler.spellings import respell
from ofx.compiler.target import Target
from ofx.compiler.tiled.attention import fuse_attention
from ofx.compiler.tiled.convolution import fuse_convolutions
from ofx.compiler.tiled.loops import with_local_matrices
from ofx.core.ir.program import Equation, Program, with_programs

__all__ = ["tile"]


def tile(program: Program, target: Target) -> Program:
    """`program`, which is simplified, with a `tiled` equation for each kernel of attention and convolution.

    Other products are respelled and layouts are assigned in between, since attention is matched as it was written and
    a convolution reads its operands in place.
    """
    program = split_concatenations(program)
    if target.tile_dtypes:
        program = with_local_matrices(program)
    equations = [_with_tiled_bodies(equation, target) for equation in program.equations]
    program = _fused(fuse_attention, Program(program.inputs, equations, program.outputs), target)
    program = _fused(fuse_convolutions, assign_layouts(respell(program, target)), target)
    return pad_dimensions(program) if target.machine and not target.any_size else program


def _fused(fuse: Callable[[Graph, Target], None], program: Program, target: Target) -> Program:
    if not target.tile_dtypes:
        return program
    fuse(graph := Graph(program), target)
    return graph.rewritten()


def _with_tiled_bodies(equation: Equation, target: Target) -> Equation:
    if not equation.primitive.holds_programs:
        return equation
    return equation._replace(params=with_programs(equation.params, lambda body: tile(body, target)))
