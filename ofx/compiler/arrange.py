"""Arranging a program around its products: their chains, their spellings, their layouts and their index maps."""

from functools import partial

from ofx.compiler.fusion.index_maps import fuse_convolutions
from ofx.compiler.graph import Graph
from ofx.compiler.passes.concatenations import split_concatenations
from ofx.compiler.passes.layouts import assign_layouts
from ofx.compiler.passes.padding import pad_dimensions
from ofx.compiler.spellings import respell, respell_for_sweeps
from ofx.compiler.sweeps.loops import with_local_matrices
from ofx.compiler.sweeps.planning import fuse_sweeps
from ofx.compiler.sweeps.refusals import Refusal
from ofx.compiler.target import Target
from ofx.core.ir.program import Equation, Program, with_programs


def arrange(program: Program, target: Target, refusals: list[Refusal], owner: Equation | None = None) -> Program:
    """`program`, which is simplified, with a ready kernel for each sweep and each convolution.

    Other products are respelled and layouts are assigned in between, since a chain is followed as it was written and
    a convolution reads its operands in place. `refusals` gains the reasons why tables of scores are stored, and
    `owner` is the equation whose body this is.
    """
    program = split_concatenations(program)
    if target.tile_dtypes:
        program = with_local_matrices(program)
    equations = [_with_arranged_bodies(equation, target, refusals) for equation in program.equations]
    program = Program(program.inputs, equations, program.outputs)
    if target.tile_dtypes:
        refusals += fuse_sweeps(graph := Graph(respell_for_sweeps(program, target)), target, owner)
        program = graph.rewritten()
    program = assign_layouts(respell(program, target))
    if target.tile_dtypes:
        fuse_convolutions(graph := Graph(program), target)
        program = graph.rewritten()
    return pad_dimensions(program) if target.machine and not target.any_size else program


def _with_arranged_bodies(equation: Equation, target: Target, refusals: list[Refusal]) -> Equation:
    if not equation.primitive.holds_programs:
        return equation
    arranged = partial(arrange, target=target, refusals=refusals, owner=equation)
    return equation._replace(params=with_programs(equation.params, arranged))
