"""Arranging a program around its products: their chains, their spellings, their layouts and their index maps."""

from collections.abc import Callable

from ofx.compiler.fusion.index_maps import fuse_convolutions
from ofx.compiler.graph import Graph
from ofx.compiler.passes.concatenations import split_concatenations
from ofx.compiler.passes.layouts import assign_layouts
from ofx.compiler.passes.padding import pad_dimensions
from ofx.compiler.spellings import respell
from ofx.compiler.sweeps.loops import with_local_matrices
from ofx.compiler.sweeps.planning import fuse_sweeps
from ofx.compiler.target import Target
from ofx.core.ir.program import Equation, Program, with_programs


def arrange(program: Program, target: Target) -> Program:
    """`program`, which is simplified, with a ready kernel for each sweep and each convolution.

    Other products are respelled and layouts are assigned in between, since a chain is followed as it was written and
    a convolution reads its operands in place.
    """
    program = split_concatenations(program)
    if target.tile_dtypes:
        program = with_local_matrices(program)
    equations = [_with_arranged_bodies(equation, target) for equation in program.equations]
    program = _fused(fuse_sweeps, Program(program.inputs, equations, program.outputs), target)
    program = _fused(fuse_convolutions, assign_layouts(respell(program, target)), target)
    return pad_dimensions(program) if target.machine and not target.any_size else program


def _fused(fuse: Callable[[Graph, Target], None], program: Program, target: Target) -> Program:
    if not target.tile_dtypes:
        return program
    fuse(graph := Graph(program), target)
    return graph.rewritten()


def _with_arranged_bodies(equation: Equation, target: Target) -> Equation:
    if not equation.primitive.holds_programs:
        return equation
    return equation._replace(params=with_programs(equation.params, lambda body: arrange(body, target)))
